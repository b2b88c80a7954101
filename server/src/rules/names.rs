//! Which key may use which name. One name has one key, and one key one name.

use billet_api::identity::{Fingerprint, PublicKey};
use billet_api::name::HostName;
use billet_api::record::Record;
use billet_api::text;

use crate::objects::{ByName, Host, NodeFacts};

/// The Hosts and Nodes of a cluster.
#[derive(Clone, Copy)]
pub struct Names<'a> {
    pub hosts: &'a ByName<Host>,
    pub nodes: &'a ByName<NodeFacts>,
}

impl<'a> Names<'a> {
    /// The valid Hosts that hold a key. More than one is an operator's mistake.
    pub fn hosts_of(self, key: PublicKey) -> impl Iterator<Item = &'a Record> {
        self.hosts.values().flatten().filter(move |record| record.statement.key == key)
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
            Some(Err(error)) => Some(format!("the name {name} is held by a Host that does not verify ({error})")),
            _ => self.foreign_node(name, fingerprint).then(|| format!("the Node {name} belongs to another machine")),
        }
    }

    pub fn foreign_node(self, name: &HostName, fingerprint: Fingerprint) -> bool {
        self.nodes.get(name.as_str()).is_some_and(|node| node.owner != Some(fingerprint))
    }
}

#[cfg(test)]
mod tests {
    use billet_api::input::InputError;

    use super::*;
    use crate::rules::statement;

    #[test]
    fn a_key_joins_only_under_a_name_that_is_its_own() {
        let (ours, theirs) = (statement(1, "a"), statement(2, "a"));
        let named = |name: &str| (name.to_owned(), Ok(Record { name: name.parse().unwrap(), ..ours.clone().into() }));
        let node = |owner| ("a".to_owned(), NodeFacts { owner, ..NodeFacts::default() });
        for (hosts, nodes, expected) in [
            (vec![], vec![], Ok(None)),
            (vec![("a".into(), Ok(theirs.clone().into()))], vec![], Ok(None)),
            (vec![named("b")], vec![node(None)], Ok(Some("b"))),
            (vec![named("a")], vec![node(Some(ours.fingerprint))], Ok(Some("a"))),
            (vec![named("a")], vec![node(None)], Err("the Node a belongs to another machine")),
            (vec![named("a")], vec![node(Some(theirs.fingerprint))], Err("the Node a belongs")),
            (vec![named("a"), named("b")], vec![], Err("several names (a, b)")),
        ] {
            let (hosts, nodes) = (hosts.into_iter().collect(), nodes.into_iter().collect());
            match (Names { hosts: &hosts, nodes: &nodes }.approval(ours.key), expected) {
                (Ok(found), Ok(name)) => assert_eq!(found.map(|record| record.name.as_str()), name),
                (Err(cause), Err(part)) => assert!(cause.contains(part), "{cause}"),
                other => panic!("{other:?}"),
            }
        }
    }

    #[test]
    fn any_other_host_takes_the_name_even_one_that_does_not_verify() {
        let ours = statement(1, "a");
        for (host, cause) in [
            (Ok(ours.clone().into()), None),
            (Ok(statement(2, "a").into()), Some("the name a is already approved for another key")),
            (
                Err(InputError::new("Host a", "", "x")),
                Some("the name a is held by a Host that does not verify (Host a: x)"),
            ),
        ] {
            let names = Names { hosts: &[("a".into(), host)].into(), nodes: &ByName::new() };
            assert_eq!(names.taken(&ours.name, ours.fingerprint).as_deref(), cause);
        }
    }
}
