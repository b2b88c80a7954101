//! Which key may use which name. One name has one key, and one key one name.

use std::collections::{BTreeSet, HashMap};

use billet_api::identity::record::Record;
use billet_api::identity::{Fingerprint, PublicKey};
use billet_api::name::HostName;
use billet_api::net::pod_ranges::{self, Claims, Space};
use billet_api::text;
use ipnet::IpNet;

use crate::crds::objects::{self, ByName, Host, NodeFacts};

/// The names of the valid Hosts that hold each key.
#[derive(Default)]
pub struct KeyIndex(HashMap<PublicKey, BTreeSet<String>>);

impl KeyIndex {
    pub fn of(hosts: &ByName<Host>) -> Self {
        let mut index = Self::default();
        hosts.iter().for_each(|(name, host)| index.change(name, None, Some(host)));
        index
    }

    pub fn change(&mut self, name: &str, old: Option<&Host>, new: Option<&Host>) {
        if let Some(Ok(old)) = old
            && let Some(names) = self.0.get_mut(&old.statement.key)
            && names.remove(name)
            && names.is_empty()
        {
            self.0.remove(&old.statement.key);
        }
        if let Some(Ok(new)) = new {
            self.0.entry(new.statement.key).or_default().insert(name.into());
        }
    }
}

/// The pod ranges that Hosts have, and those that Nodes have.
#[derive(Default)]
pub struct RangeIndex {
    hosts: Claims,
    nodes: Claims,
}

impl RangeIndex {
    pub fn change_host(&mut self, name: &str, old: Option<&Host>, new: Option<&Host>) {
        self.hosts.change(name, old.map_or(&[], objects::ranges), new.map_or(&[], objects::ranges));
    }

    pub fn change_node(&mut self, name: &str, old: Option<&NodeFacts>, new: Option<&NodeFacts>) {
        let [old, new] = [old, new].map(|node| node.map_or(&[][..], |node| &node.pod_cidrs));
        self.nodes.change(name, old, new);
    }

    pub fn check(&self, name: &str, ranges: &[IpNet], services: &[IpNet]) -> Result<(), String> {
        let rivals = [&self.hosts, &self.nodes]
            .into_iter()
            .flat_map(|claims| ranges.iter().flat_map(|range| claims.overlapping(*range)));
        pod_ranges::check(name, ranges, services, rivals)
    }
}

/// The Hosts and Nodes of a cluster.
#[derive(Clone, Copy)]
pub struct Names<'a> {
    pub hosts: &'a ByName<Host>,
    pub keys: &'a KeyIndex,
    pub nodes: &'a ByName<NodeFacts>,
}

impl<'a> Names<'a> {
    /// The valid Hosts that hold a key. More than one is an operator's mistake.
    pub fn hosts_of(self, key: PublicKey) -> impl Iterator<Item = &'a Record> {
        let named = self.keys.0.get(&key).into_iter().flatten().filter_map(|name| self.hosts.get(name));
        named.flatten().filter(move |record| record.statement.key == key)
    }

    /// How many seconds this host lets others go first. Up to ten go one at a time, and more a tenth at a time.
    pub fn turn(self, name: &str) -> u64 {
        20 * (self.hosts.keys().take_while(|other| *other != name).count() % 10) as u64
    }

    /// The Host that lets a key join: `None` if there is none, an error if there is one that cannot be honoured.
    pub fn approval(self, key: PublicKey) -> Result<Option<&'a Record>, String> {
        match self.hosts_of(key).collect::<Vec<&Record>>()[..] {
            [] => Ok(None),
            [record] => self.taken(&record.name, record.fingerprint()).map_or(Ok(Some(record)), Err),
            ref several => {
                let names = text::list(several.iter().map(|record| &record.name));
                Err(format!("this key is approved under several names ({names}); delete all but one of those Hosts"))
            }
        }
    }

    /// Why the host with this fingerprint cannot have this name, if it cannot.
    pub fn taken(self, name: &HostName, fingerprint: Fingerprint) -> Option<String> {
        match self.hosts.get(name.as_str()) {
            Some(Ok(record)) if record.fingerprint() != fingerprint => {
                Some(format!("the name {name} is already approved for another key"))
            }
            Some(Err(host)) => Some(format!("the name {name} is held by a Host that does not verify ({})", host.cause)),
            _ => self.foreign_node(name, fingerprint).then(|| format!("the Node {name} belongs to another machine")),
        }
    }

    /// Whether the name's Node is neither this key's, nor left to it by the key that its Host replaces.
    pub fn foreign_node(self, name: &HostName, fingerprint: Fingerprint) -> bool {
        let own = self.hosts.get(name.as_str()).into_iter().flatten().find(|host| host.fingerprint() == fingerprint);
        let is_ours = |owner: Fingerprint| owner == fingerprint || own.and_then(Record::replaces) == Some(owner);
        self.nodes.get(name.as_str()).is_some_and(|node| !node.owner.is_some_and(is_ours))
    }

    /// Every pod range that a Host or a Node has.
    pub fn space(self, services: Vec<IpNet>) -> Space {
        let mut space = Space::new(services);
        self.hosts.iter().for_each(|(name, host)| space.claim(name, objects::ranges(host)));
        self.nodes.iter().for_each(|(name, node)| space.claim(name, &node.pod_cidrs));
        space
    }

    /// Why a Host's ranges cannot go to its Node. Of two that overlap, only one whose Node has them already is sound.
    /// `check` knows the ranges of the others.
    pub fn check_ranges(
        self,
        host: &Record,
        check: impl FnOnce(&str, &[IpNet]) -> Result<(), String>,
    ) -> Result<(), String> {
        let name = host.name.as_str();
        match self.nodes.get(name).map_or(&[][..], |node| &node.pod_cidrs) {
            _ if host.pod_cidrs.is_empty() => Ok(()),
            [] => check(name, &host.pod_cidrs),
            set => pod_ranges::check_unchanged(&format!("the Node {name}"), set, &host.pod_cidrs),
        }
    }
}

#[cfg(test)]
mod tests {
    use billet_api::identity::record::REPLACES_ANNOTATION;
    use billet_api::input::InputError;
    use serde_json::json;

    use super::*;
    use crate::crds::objects::Unverified;
    use crate::rules::statement;

    #[test]
    fn a_key_joins_only_under_a_name_that_is_its_own() {
        let (ours, theirs) = (statement(1, "a"), statement(2, "a"));
        let named = |name: &str| (name.to_owned(), Ok(Record { name: name.parse().unwrap(), ..ours.clone().into() }));
        let node = |owner| ("a".to_owned(), NodeFacts { owner, ..NodeFacts::default() });
        let annotations = [(REPLACES_ANNOTATION.into(), theirs.fingerprint.to_string())].into();
        let heir = ("a".to_owned(), Ok(Record { annotations, ..ours.clone().into() }));
        for (hosts, nodes, expected) in [
            (vec![heir.clone()], vec![node(Some(theirs.fingerprint))], Ok(Some("a"))),
            (vec![heir], vec![node(None)], Err("the Node a belongs")),
            (vec![], vec![], Ok(None)),
            (vec![("a".into(), Ok(theirs.clone().into()))], vec![], Ok(None)),
            (vec![named("b")], vec![node(None)], Ok(Some("b"))),
            (vec![named("a")], vec![node(Some(ours.fingerprint))], Ok(Some("a"))),
            (vec![named("a")], vec![node(None)], Err("the Node a belongs to another machine")),
            (vec![named("a")], vec![node(Some(theirs.fingerprint))], Err("the Node a belongs")),
            (vec![named("a"), named("b")], vec![], Err("several names (a, b)")),
        ] {
            let (hosts, nodes) = (hosts.into_iter().collect(), nodes.into_iter().collect());
            match (Names { hosts: &hosts, keys: &KeyIndex::of(&hosts), nodes: &nodes }.approval(ours.key), expected) {
                (Ok(found), Ok(name)) => assert_eq!(found.map(|record| record.name.as_str()), name),
                (Err(cause), Err(part)) => assert!(cause.contains(part), "{cause}"),
                other => panic!("{other:?}"),
            }
        }
    }

    #[test]
    fn the_index_follows_a_host_that_gets_another_key_or_goes() {
        let [first, second]: [Host; 2] = [1, 2].map(|seed| Ok(statement(seed, "a").into()));
        let mut index = KeyIndex::of(&[("a".into(), first.clone()), ("b".into(), first.clone())].into());
        index.change("a", Some(&first), Some(&second));
        index.change("b", Some(&first), None);
        assert_eq!(index.0, [(statement(2, "a").key, ["a".into()].into())].into());
    }

    #[test]
    fn of_two_hosts_that_overlap_only_one_whose_node_has_the_range_keeps_it() {
        let ranges = |text: &str| Vec::from_iter(text.parse().ok());
        let host = |seed, name| Record { pod_cidrs: ranges("10.1.0.0/24"), ..statement(seed, name).into() };
        let hosts: ByName<Host> = [("a".into(), Ok(host(1, "a"))), ("b".into(), Ok(host(2, "b")))].into();
        for (on_node, fault) in [
            ("", Some("the pod range 10.1.0.0/24 of a overlaps 10.1.0.0/24 of b")),
            ("10.1.0.0/24", None),
            (
                "10.2.0.0/24",
                Some("the pod ranges of the Node a are set to 10.2.0.0/24, and cannot change to 10.1.0.0/24"),
            ),
        ] {
            let nodes: ByName<NodeFacts> =
                [("a".into(), NodeFacts { pod_cidrs: ranges(on_node), ..NodeFacts::default() })].into();
            let names = Names { hosts: &hosts, keys: &KeyIndex::of(&hosts), nodes: &nodes };
            let mut index = RangeIndex::default();
            hosts.iter().for_each(|(name, host)| index.change_host(name, None, Some(host)));
            index.change_node("a", None, nodes.get("a"));
            let check =
                |index: &RangeIndex, host| names.check_ranges(&host, |name, own| index.check(name, own, &[])).err();
            assert_eq!(check(&index, host(1, "a")).as_deref(), fault);
            assert!(check(&index, host(2, "b")).is_some());
            // A Node keeps its ranges from others when its Host has gone.
            index.change_host("a", hosts.get("a"), None);
            assert_eq!(check(&index, host(2, "b")).is_some(), on_node == "10.1.0.0/24");
        }
    }

    #[test]
    fn any_other_host_takes_the_name_even_one_that_does_not_verify() {
        let ours = statement(1, "a");
        for (host, cause) in [
            (Ok(ours.clone().into()), None),
            (Ok(statement(2, "a").into()), Some("the name a is already approved for another key")),
            (
                Err(Unverified::of(
                    &json!({ "metadata": { "annotations": { "billet.dev/statement": "" } } }),
                    &InputError::new("Host a", "", "x"),
                )),
                Some("the name a is held by a Host that does not verify (Host a: x)"),
            ),
        ] {
            let names =
                Names { hosts: &[("a".into(), host)].into(), keys: &KeyIndex::default(), nodes: &ByName::new() };
            assert_eq!(names.taken(&ours.name, ours.fingerprint).as_deref(), cause);
        }
    }
}
