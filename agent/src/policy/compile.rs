//! From the cluster's policies to the nftables rules of one host. Nothing is touched here.
//!
//! An isolated pod has a chain for each direction, which tries the chain of each of its policies and then drops. Pods
//! that are peers are elements of sets, so one that comes or goes changes no rule.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;

use billet_api::text::list;
use billet_sys::nft::{FAMILIES, Family, Table, Tables};
use ipnet::IpNet;

use super::bridge;
use super::objects::{ByKey, Labels, Pod, Policy, within};
use crate::model::attachment::Attachment;
use crate::probe::network_policy::{Block, Peer, Port, PortId, Protocol, Rule, Selector};

/// Of one host.
pub const MAX_RULES: usize = 100_000;
pub const MAX_ELEMENTS: usize = 2_000_000;

pub struct Cluster<'a> {
    pub policies: &'a ByKey<Policy>,
    pub namespaces: &'a ByKey<Labels>,
    pub pods: &'a ByKey<Pod>,
    /// The pods of this host.
    pub attachments: &'a [Attachment],
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    /// The field of a packet that has the isolated pod's address, and the one that has its peer's.
    fn fields(self) -> (&'static str, &'static str) {
        if self == Self::Ingress { ("daddr", "saddr") } else { ("saddr", "daddr") }
    }

    fn name(self) -> &'static str {
        if self == Self::Ingress { "ingress" } else { "egress" }
    }

    fn rules(self, policy: &Policy) -> Option<&[Rule]> {
        if self == Self::Ingress { policy.ingress.as_deref() } else { policy.egress.as_deref() }
    }
}

/// Names in the cluster can be too long for nftables, and none of their text gets into a script.
fn name(kind: &str, what: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    what.hash(&mut hasher);
    format!("{kind}_{:016x}", hasher.finish())
}

fn labels(selector: &Selector) -> impl Iterator<Item = String> {
    selector.match_labels.iter().map(|(key, value)| format!("{key}={value}"))
}

struct Compiler<'a> {
    cluster: &'a Cluster<'a>,
    /// Whose each address on this host is. A pod's status tells that late, and goes on telling it after a reboot.
    local: BTreeMap<IpAddr, &'a Attachment>,
    by_key: BTreeMap<String, Vec<&'a Attachment>>,
    /// The pods by each label that a peer's selector asks for, so that no selector is tried on all.
    by_label: HashMap<String, Vec<(&'a String, &'a Pod)>>,
    table: Table,
    rules: usize,
    elements: usize,
}

/// The error says which limit has been passed.
pub fn compile(cluster: &Cluster<'_>) -> Result<Tables, String> {
    if cluster.policies.is_empty() {
        return Ok(Tables::new());
    }
    let mut compiler = Compiler::new(cluster);
    let isolated = compiler.isolate(Direction::Ingress)?;
    compiler.isolate(Direction::Egress)?;
    Ok(Tables::from([("inet", compiler.table), ("bridge", bridge::table(cluster.attachments, &isolated))]))
}

/// Rules that let no pod of this host reach or be reached by anything but the host.
pub fn closed(attachments: &[Attachment]) -> Tables {
    let denial = || Policy { ingress: Some(Vec::new()), egress: Some(Vec::new()), ..Policy::default() }.into();
    let policies = attachments.iter().map(|one| (format!("{}/closed", one.namespace), denial())).collect();
    let cluster = Cluster { policies: &policies, namespaces: &ByKey::new(), pods: &ByKey::new(), attachments };
    compile(&cluster).unwrap_or_default()
}

impl<'a> Compiler<'a> {
    fn new(cluster: &'a Cluster<'a>) -> Self {
        let (mut local, mut by_key) = (BTreeMap::new(), BTreeMap::<String, Vec<&Attachment>>::new());
        for attachment in cluster.attachments {
            local.extend(attachment.ips.iter().map(|ip| (*ip, attachment)));
            by_key.entry(attachment.key()).or_default().push(attachment);
        }
        let rules = cluster.policies.values().flat_map(|policy| policy.ingress.iter().chain(&policy.egress)).flatten();
        let selectors = rules.flat_map(|rule| &rule.peers).flat_map(|peer| &peer.pod_selector);
        let mut by_label: HashMap<String, Vec<_>> = selectors.flat_map(labels).map(|one| (one, Vec::new())).collect();
        for (key, pod) in cluster.pods.iter().filter(|_| !cluster.attachments.is_empty()) {
            for label in pod.labels.pairs() {
                by_label.get_mut(label).into_iter().for_each(|pods| pods.push((key, &**pod)));
            }
        }
        Self { cluster, local, by_key, by_label, table: Table::default(), rules: 0, elements: 0 }
    }

    fn pod(&self, attachment: &Attachment) -> Option<&'a Pod> {
        self.cluster.pods.get(&attachment.key()).map(|pod| &**pod).filter(|pod| *pod.uid == attachment.uid)
    }

    fn ips(&self, key: &str, pod: &Pod) -> Vec<IpAddr> {
        let attached = self.by_key.get(key).into_iter().flatten().filter(|attachment| attachment.uid == *pod.uid);
        let elsewhere = pod.ips.iter().filter(|ip| !self.local.contains_key(ip));
        attached.flat_map(|attachment| &attachment.ips).chain(elsewhere).copied().collect()
    }

    /// Returns the ports of the pods that are isolated.
    fn isolate(&mut self, direction: Direction) -> Result<BTreeSet<&'a str>, String> {
        let (cluster, (own, peer)) = (self.cluster, direction.fields());
        let (mut verdicts, mut isolated) = (BTreeMap::new(), BTreeSet::new());
        for attachment in cluster.attachments {
            // A pod whose labels are not known may be one that any policy of its namespace selects, and none admits.
            let pod = self.pod(attachment);
            let selects = |policy: &Policy| pod.is_none_or(|pod| pod.labels.fit(&policy.selector));
            let policies = within(cluster.policies, &attachment.namespace).filter(|(_, policy)| selects(policy));
            let policies: Vec<(&String, &[Rule])> =
                policies.filter_map(|(key, policy)| Some((key, direction.rules(policy)?))).collect();
            if policies.is_empty() {
                continue;
            }
            // No pod can be kept from reaching itself through a Service.
            let itself = |family: Family| {
                let ip = attachment.ips.iter().find(|ip| family.has(ip))?;
                Some(format!("{} {peer} {ip} accept", family.header))
            };
            let mut rules: Vec<String> = FAMILIES.into_iter().filter_map(itself).collect();
            for (key, allowed) in policies.into_iter().filter(|(_, allowed)| pod.is_some() && !allowed.is_empty()) {
                rules.push(format!("jump {}", self.policy(key, &attachment.namespace, direction, allowed)?));
            }
            let chain = name("pod", (direction, &attachment.port));
            verdicts.extend(attachment.ips.iter().map(|ip| (*ip, chain.clone())));
            isolated.insert(attachment.port.as_str());
            self.spend(rules.len(), 0)?;
            self.table.add_chain(&chain, "", rules.into_iter().chain(["drop".into()]));
        }
        // Each packet is judged but for answers, so a new policy also ends the connections that it forbids.
        let mut rules: Vec<String> = ["ct direction reply accept", "ct state related accept"].map(String::from).into();
        rules.push("icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } ip6 hoplimit 255 accept".into());
        for family @ Family { header, address, version } in FAMILIES {
            let map = format!("{}{version}", direction.name());
            let elements =
                verdicts.iter().filter(|(ip, _)| family.has(ip)).map(|(ip, chain)| format!("{ip} : jump {chain}"));
            self.table.add_set(&map, &format!("{address} : verdict"), elements);
            rules.push(format!("{header} {own} vmap @{map}"));
        }
        // kube-proxy has by then put a Service's pod in its place, and has yet to hide any sender.
        self.table.add_chain(direction.name(), "type filter hook forward priority 0", rules);
        Ok(isolated)
    }

    fn spend(&mut self, rules: usize, elements: usize) -> Result<(), String> {
        (self.rules, self.elements) = (self.rules.saturating_add(rules), self.elements + elements);
        match () {
            () if self.rules > MAX_RULES => Err(format!("this host's pods need more than {MAX_RULES} rules")),
            () if self.elements > MAX_ELEMENTS => Err(format!("their rules name more than {MAX_ELEMENTS} addresses")),
            () => Ok(()),
        }
    }

    /// Returns the name of its chain.
    fn policy(&mut self, key: &str, namespace: &str, direction: Direction, allowed: &[Rule]) -> Result<String, String> {
        let chain = name("policy", (direction, key));
        if self.table.chains.contains_key(&chain) {
            return Ok(chain);
        }
        let mut rules = Vec::new();
        for (rule, family) in allowed.iter().flat_map(|rule| FAMILIES.map(|family| (rule, family))) {
            let field = format!("{} {}", family.header, direction.fields().1);
            let mut peers: Vec<String> =
                Vec::from_iter(rule.peers.is_empty().then(|| format!("meta nfproto ipv{}", family.version)));
            for peer in &rule.peers {
                peers.extend(self.peer(peer, namespace, family, &field)?);
            }
            let ports = self.ports(&rule.ports, direction, family)?;
            self.spend(peers.len().saturating_mul(ports.len()), 0)?;
            rules.extend(peers.iter().flat_map(|peer| ports.iter().map(move |ports| format!("{peer} {ports}accept"))));
        }
        self.table.add_chain(&chain, "", rules);
        Ok(chain)
    }

    /// A match, unless the peer has nothing of this family. One with no field that is known has nothing.
    fn peer(&mut self, peer: &Peer, namespace: &str, family: Family, field: &str) -> Result<Option<String>, String> {
        let (pods, namespaces) = match peer {
            Peer { ip_block: Some(block), .. } => return Ok(ip_block(block, family, field)),
            Peer { pod_selector: None, namespace_selector: None, .. } => return Ok(None),
            Peer { pod_selector, namespace_selector, .. } => {
                (pod_selector.clone().unwrap_or_default(), namespace_selector)
            }
        };
        let set = format!("{}_{}", name("peers", (&pods, namespaces.as_ref().ok_or(namespace))), family.version);
        if !self.table.sets.contains_key(&set) {
            let known = self.cluster.namespaces.iter();
            let chosen: BTreeSet<&str> = match namespaces {
                Some(selector) => known.filter(|(_, labels)| labels.fit(selector)).map(|(name, _)| &**name).collect(),
                None => [namespace].into(),
            };
            let is_chosen = |key: &str| key.split_once('/').is_some_and(|(own, _)| chosen.contains(own));
            let candidates: Vec<(&String, &Pod)> =
                match labels(&pods).filter_map(|label| self.by_label.get(&label)).min_by_key(|all| all.len()) {
                    Some(fewest) => fewest.iter().copied().filter(|(key, _)| is_chosen(key)).collect(),
                    None => {
                        let all = chosen.iter().flat_map(|namespace| within(self.cluster.pods, namespace));
                        all.map(|(key, pod)| (key, &**pod)).collect()
                    }
                };
            let members = candidates.into_iter().filter(|(_, pod)| pod.labels.fit(&pods));
            let ips = members.flat_map(|(key, pod)| self.ips(key, pod));
            let ips: Vec<IpAddr> = ips.filter(|ip| family.has(ip)).collect();
            self.spend(0, ips.len())?;
            self.table.add_set(&set, family.address, ips);
        }
        Ok(Some(format!("{field} @{set}")))
    }

    /// Matches of which any will do. Each is empty, or ends in a space.
    fn ports(&mut self, ports: &[Port], direction: Direction, family: Family) -> Result<BTreeSet<String>, String> {
        let mut matches = BTreeSet::from_iter(ports.is_empty().then(String::new));
        for (protocol, word) in [(Protocol::Tcp, "tcp"), (Protocol::Udp, "udp"), (Protocol::Sctp, "sctp")] {
            let mut ranges = Vec::new();
            for Port { port, end_port, .. } in ports.iter().filter(|port| port.protocol == protocol) {
                match port {
                    None => ranges.push((0, u16::MAX)),
                    Some(PortId::Number(first)) => ranges.push((*first, end_port.unwrap_or(0).max(*first))),
                    Some(PortId::Name(name)) => {
                        let set = self.named_port(name, protocol, direction, family)?;
                        matches.insert(format!("meta l4proto {word} {} daddr . th dport @{set} ", family.header));
                    }
                }
            }
            if !ranges.is_empty() {
                matches.insert(format!("meta l4proto {word} th dport {{ {} }} ", billet_api::ip::port_list(ranges)));
            }
        }
        Ok(matches)
    }

    /// A name means what the pod that is called says it does. Returns the set of those pods' addresses and ports.
    fn named_port(
        &mut self,
        port: &str,
        protocol: Protocol,
        direction: Direction,
        family: Family,
    ) -> Result<String, String> {
        let set = format!("{}_{}", name("port", (port, protocol, direction)), family.version);
        if !self.table.sets.contains_key(&set) {
            let may_be_called = |key: &String| direction == Direction::Egress || self.by_key.contains_key(key);
            let mut elements = Vec::new();
            for (key, pod) in self.cluster.pods.iter().filter(|(key, _)| may_be_called(key)) {
                for (.., number) in pod.named_ports.iter().filter(|(own, kind, _)| (&**own, *kind) == (port, protocol))
                {
                    elements.extend(
                        self.ips(key, pod).iter().filter(|ip| family.has(ip)).map(|ip| format!("{ip} . {number}")),
                    );
                }
            }
            self.spend(0, elements.len())?;
            self.table.add_set(&set, &format!("{} . inet_service", family.address), elements);
        }
        Ok(set)
    }
}

/// One with an exception that cannot be read has nothing.
fn ip_block(block: &Block, family: Family, field: &str) -> Option<String> {
    let read =
        |text: &String| text.parse::<IpNet>().ok().map(|range| range.trunc()).filter(|range| family.has(&range.addr()));
    let (range, except) = (read(&block.cidr)?, block.except.iter().map(read).collect::<Option<Vec<IpNet>>>()?);
    let except = list(IpNet::aggregate(&except));
    Some(if except.is_empty() {
        format!("{field} {range}")
    } else {
        format!("{field} {range} {field} != {{ {except} }}")
    })
}
