//! Which Nodes are in the mesh, and through which of them each is reached. Nothing is touched here.

use std::collections::BTreeMap;
use std::sync::Arc;

use billet_api::identity::PublicKey;
use billet_api::identity::statement::Signed;
use billet_api::ip::overlap;
use billet_api::mesh::{Advert, MAX_LISTED, WireGuardKey};
use billet_api::trust::Bytes;
use ipnet::IpNet;

use crate::model::kube::Nodes;
use crate::probe::object::Object;

/// Kubernetes is made for 5,000 nodes.
pub const MAX_MEMBERS: usize = 10_000;

/// The key that each Host approves, by its namespace and name.
pub type Hosts = BTreeMap<String, Option<PublicKey>>;
/// By name.
pub type Members = BTreeMap<String, Member>;

#[derive(Debug, Clone, PartialEq)]
pub struct Member {
    pub advert: Arc<Advert>,
    pub ranges: Vec<IpNet>,
    pub is_ready: bool,
}

pub fn host_key(host: &Object) -> Option<PublicKey> {
    let annotations = &host.metadata.annotations;
    let signed = Signed { statement: annotations.statement.clone(), signature: annotations.signature.clone() };
    signed.verify().ok().map(|statement| statement.key)
}

/// The proofs that have been checked, which is the costly part.
#[derive(Default)]
pub struct Proofs(BTreeMap<String, (WireGuardKey, Bytes, PublicKey)>);

impl Proofs {
    /// The Nodes whose key their Host vouches for, this host's among them.
    pub fn members(&mut self, nodes: &Nodes, hosts: &Hosts, is_plausible: impl Fn(&IpNet) -> bool) -> Members {
        let mut earlier = std::mem::take(&mut self.0);
        let mut members = Members::new();
        for (name, node) in nodes {
            let host_key = hosts.get(&format!("{}/{name}", billet_api::identity::record::NAMESPACE)).copied().flatten();
            let Some((advert, host_key)) = node.advert.clone().zip(host_key) else { continue };
            let proof = (advert.key, advert.proof.clone(), host_key);
            if earlier.remove(name).as_ref() == Some(&proof) || advert.is_proved(name, &host_key) {
                self.0.insert(name.clone(), proof);
                let ranges = node.pod_ranges.iter().filter(|range| is_plausible(range)).map(IpNet::trunc).collect();
                members.insert(name.clone(), Member { advert, ranges, is_ready: node.unready.is_none() });
            }
        }
        drop_rivals(&mut members);
        members
    }
}

/// No node can draw another's traffic to itself: a key or a range that two claim goes to neither.
fn drop_rivals(members: &mut Members) {
    let mut keys: BTreeMap<WireGuardKey, usize> = BTreeMap::new();
    members.values().for_each(|member| *keys.entry(member.advert.key).or_default() += 1);
    members.retain(|_, member| keys.get(&member.advert.key) == Some(&1));
    let mut ranges: Vec<IpNet> = members.values().flat_map(|member| member.ranges.clone()).collect();
    ranges.sort();
    // Of two that are not equal, the wider is the one that reaches into the other.
    let contested: Vec<IpNet> =
        ranges.iter().zip(ranges.iter().skip(1)).filter(|(a, b)| overlap(a, b)).map(|(a, _)| *a).collect();
    members.values_mut().for_each(|member| member.ranges.retain(|range| contested.binary_search(range).is_err()));
}

/// The relays and the rank for the advert of a host that reaches these members directly.
pub fn offer(members: &Members, own: &str, is_direct: impl Fn(&Member) -> bool) -> (Vec<String>, u32) {
    let (mut reached, missed): (Vec<_>, Vec<_>) =
        members.iter().filter(|(name, _)| *name != own).partition(|(_, member)| is_direct(member));
    reached.sort_by_key(|(name, member)| (member.advert.rank, *name));
    let missed = missed.iter().filter(|(_, member)| member.is_ready).count();
    (reached.into_iter().take(MAX_LISTED).map(|(name, _)| name.clone()).collect(), usize::BITS - missed.leading_zeros())
}

/// The member to send another's traffic to, if there is a way. WireGuard takes a range only from the peer that it sends
/// it to, so both ends must come to the same relay. They do, because both go by the same two adverts.
pub fn next_hop<'a>(
    members: &'a Members,
    own: &str,
    to: &'a str,
    is_direct: impl Fn(&Member) -> bool,
) -> Option<&'a str> {
    let theirs = members.get(to)?;
    if is_direct(theirs) {
        return Some(to);
    }
    let ours = &members.get(own)?.advert.relays;
    let shared = theirs.advert.relays.iter().filter(|name| ours.contains(name));
    let relays = shared.filter_map(|name| members.get_key_value(name)).filter(|(_, relay)| is_direct(relay));
    relays.min_by_key(|(name, relay)| (relay.advert.rank, *name)).map(|(name, _)| name.as_str())
}

#[cfg(test)]
mod tests {
    use billet_api::identity::SecretKey;

    use super::*;
    use crate::model::kube::NodeFacts;

    #[test]
    fn a_member_needs_a_host_that_vouches_for_its_key_and_keeps_only_ranges_of_its_own() {
        let secret = |seed: u8| SecretKey::for_server(&[seed; 32]);
        // The name, the key, who signs it and for which name, the Host's key, and the range.
        let cases = [
            ("good", 1, 1, "good", Some(1), "10.244.1.0/24"),
            ("revoked", 2, 2, "revoked", None, "10.244.2.0/24"),
            ("replaced", 3, 3, "replaced", Some(9), "10.244.3.0/24"),
            ("renamed", 4, 4, "other", Some(4), "10.244.4.0/24"),
            ("greedy", 5, 5, "greedy", Some(5), "10.244.0.0/16"),
            ("twin-a", 6, 6, "twin-a", Some(6), "10.245.6.0/24"),
            ("twin-b", 7, 7, "twin-b", Some(7), "10.245.6.0/24"),
        ];
        let (mut nodes, mut hosts) = (Nodes::new(), Hosts::new());
        for (name, key, signer, signed_name, host, range) in cases {
            let key = WireGuardKey([key; 32]);
            let advert = Advert { key, proof: key.prove(signed_name, &secret(signer)), ..Advert::default() };
            let pod_ranges = vec![range.parse().unwrap()];
            nodes.insert(name.into(), NodeFacts { advert: Some(advert.into()), pod_ranges, ..NodeFacts::default() });
            hosts.extend(host.map(|seed| (format!("kops-system/{name}"), Some(secret(seed).public()))));
        }
        let mut proofs = Proofs::default();
        let mut summary = |hosts: &Hosts| {
            let members = proofs.members(&nodes, hosts, |_| true);
            billet_api::text::list(members.iter().map(|(name, member)| format!("{name} {}", member.ranges.len())))
        };
        assert_eq!(summary(&hosts), "good 1, greedy 0, twin-a 0, twin-b 0");
        hosts.insert("kops-system/good".into(), Some(secret(9).public()));
        assert_eq!(summary(&hosts), "greedy 1, twin-a 0, twin-b 0");
    }

    #[test]
    fn an_advert_of_version_1_opens_whole() {
        let advert = Advert::read(include_str!("../../../../tests/fixtures/v2/mesh/advert.json")).unwrap();
        assert_eq!((advert.endpoints.len(), &advert.relays[..], advert.rank), (2, &["hub".to_owned()][..], 1));
    }

    #[test]
    fn both_ends_find_the_same_way_wherever_one_node_reaches_all() {
        for seed in 0..40 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (count, sites) = (rng.usize(3..60), rng.usize(2..6));
            let hubs = [rng.usize(..count), rng.usize(..count)];
            let site: Vec<usize> = (0..count).map(|_| rng.usize(..sites)).collect();
            let is_direct = |a: usize, member: &Member| {
                let b = usize::from(member.advert.key.0[0]);
                site[a] == site[b] || hubs.contains(&a) || hubs.contains(&b)
            };
            let member = |number: usize, (relays, rank): (Vec<String>, u32)| {
                let advert = Advert {
                    key: WireGuardKey([u8::try_from(number).unwrap(); 32]),
                    relays,
                    rank,
                    ..Advert::default()
                };
                (number.to_string(), Member { advert: advert.into(), ranges: Vec::new(), is_ready: true })
            };
            let mut members: Members = (0..count).map(|number| member(number, (Vec::new(), 0))).collect();
            for _ in 0..2 {
                members = (0..count).map(|a| member(a, offer(&members, &a.to_string(), |b| is_direct(a, b)))).collect();
            }
            let hop = |a: usize, b: usize| -> usize {
                next_hop(&members, &a.to_string(), &b.to_string(), |other| is_direct(a, other))
                    .unwrap()
                    .parse()
                    .unwrap()
            };
            for (a, b) in (0..count).flat_map(|a| (0..a).map(move |b| (a, b))) {
                let (there, back) = (hop(a, b), hop(b, a));
                assert!(
                    (there, back) == (b, a) || (there == back && (hop(there, a), hop(there, b)) == (a, b)),
                    "{seed}"
                );
            }
        }
    }
}
