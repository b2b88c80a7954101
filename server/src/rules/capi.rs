//! What to do next for a BilletMachine, and the config that its host gets.

use std::collections::BTreeMap;

use billet_api::config::{Layer, Source};
use billet_api::enrol::message::HOLD;
use billet_api::input::InputError;
use kube::core::{Selector, SelectorExt};

use crate::rules::limits::REFRESH;

/// How long a deleted Machine waits for its host to reset, in seconds. One that is off does so when it comes back.
const RESET: u64 = 600;

/// An approved Host of any pool.
#[derive(Debug, Clone, Default)]
pub struct PoolHost {
    pub labels: BTreeMap<String, String>,
    /// The claim that the cluster gives it.
    pub claim: Option<String>,
    /// The claim whose data it last said that it has.
    pub holds: Option<String>,
    /// Claims on it that have ended.
    pub released: Vec<String>,
    /// Whether it has lately said that it runs nothing.
    pub is_idle: bool,
    pub is_ready: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Claimant {
    pub uid: String,
    pub selector: Selector,
    /// The host that it has, or is about to claim.
    pub host: Option<String>,
    /// Once it has one, it never moves to another host.
    pub has_provider_id: bool,
    pub has_bootstrap_data: bool,
    /// For how many seconds.
    pub deleted: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step {
    /// Note this host on the BilletMachine, or none.
    Choose(Option<String>),
    Claim,
    /// Set the providerID.
    Confirm,
    /// Replace the claim by its release, at which the host erases its DATA.
    Release,
    /// Let the BilletMachine go.
    Finish,
    /// A reason and a message.
    Wait(&'static str, String),
    Ready,
}

/// `wanted` are the hosts that other Machines have noted.
pub fn next(machine: &Claimant, pool: &BTreeMap<String, PoolHost>, wanted: &[String]) -> Step {
    let Some(name) = &machine.host else {
        let matching = || pool.iter().filter(|(_, host)| machine.selector.matches(&host.labels));
        let free = matching().find(|(name, host)| host.claim.is_none() && host.is_idle && !wanted.contains(name));
        return match free {
            _ if machine.deleted.is_some() => Step::Finish,
            _ if !machine.has_bootstrap_data => {
                Step::Wait("WaitingForBootstrapData", "its Machine has none yet".into())
            }
            Some((name, _)) => Step::Choose(Some(name.clone())),
            None => {
                let cause = match matching().count() {
                    0 => "no approved Host of a pool matches hostSelector".into(),
                    count => format!("each of the {count} Hosts that match is claimed, off or not yet reset"),
                };
                Step::Wait("NoHostFree", cause)
            }
        };
    };
    let host = pool.get(name);
    let is_ours = host.is_some_and(|host| host.claim.as_ref() == Some(&machine.uid));
    // The claim's object is lost, as when etcd is restored, and the host still has this Machine's data.
    let is_orphaned = host.is_some_and(|host| {
        host.claim.is_none() && host.holds.as_ref() == Some(&machine.uid) && !host.released.contains(&machine.uid)
    });
    match (host, machine.deleted) {
        (_, Some(_)) if is_ours || is_orphaned => Step::Release,
        (Some(PoolHost { holds: Some(other), .. }), Some(_)) if *other != machine.uid => Step::Finish,
        (Some(PoolHost { claim: None, is_idle: false, .. }), Some(..RESET)) => {
            Step::Wait("Resetting", format!("waiting for {name} to reset"))
        }
        (_, Some(_)) => Step::Finish,
        (Some(PoolHost { holds: Some(other), .. }), _) if is_ours && *other != machine.uid => {
            Step::Wait("HostInUse", format!("{name} has the data of the claim {other}; see `billet doctor {name}`"))
        }
        _ if is_orphaned => Step::Claim,
        _ if is_ours && !machine.has_provider_id => Step::Confirm,
        (Some(PoolHost { is_ready: true, .. }), _) if is_ours => Step::Ready,
        _ if is_ours => {
            Step::Wait("WaitingForNode", format!("the Node {name} is not Ready; see `billet doctor {name}`"))
        }
        _ if machine.has_provider_id => Step::Wait("HostLost", format!("it no longer has {name}; delete the Machine")),
        (Some(PoolHost { claim: None, is_idle: true, .. }), _) => Step::Claim,
        _ => Step::Choose(None),
    }
}

/// Whether a host's report that it is idle can be believed. `since` is when this server last found the API server
/// again, perhaps with an older etcd: a report from before that counts only once its host has had time to correct it.
pub fn is_recent(last_seen: u64, since: u64, now: u64) -> bool {
    last_seen + 2 * REFRESH > now && (last_seen >= since || now > since + 2 * HOLD)
}

/// The Machine's bootstrap data, if it is a config that the cluster may give a host.
pub fn check_config(origin: &str, text: &str) -> Result<Source, InputError> {
    Layer { origin: origin.into(), text: text.into() }.parse_remote()
}

pub fn node_config(origin: &str, text: &str, provider_id: &str) -> Result<String, InputError> {
    let own = check_config("", &format!("version = 1\nkubelet.providerID = '{provider_id}'"))?;
    Ok(Source::stack_parts(&[(origin, &check_config(origin, text)?), ("the provider", &own)])?.to_text())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn free() -> PoolHost {
        PoolHost { is_idle: true, ..PoolHost::default() }
    }

    fn claimant(uid: usize) -> Claimant {
        Claimant { uid: uid.to_string(), has_bootstrap_data: true, ..Claimant::default() }
    }

    #[test]
    fn a_machine_says_what_it_waits_for() {
        let taken = PoolHost { claim: Some("9".into()), ..free() };
        let with_host = Claimant { host: Some("a".into()), has_provider_id: true, ..claimant(0) };
        let picky = Claimant { selector: [("rack", "7")].into_iter().collect(), ..claimant(0) };
        for (machine, host, expected) in [
            (Claimant { has_bootstrap_data: false, ..claimant(0) }, free(), "WaitingForBootstrapData"),
            (picky, free(), "no approved Host"),
            (claimant(0), taken.clone(), "each of the 1"),
            (claimant(0), PoolHost::default(), "each of the 1"),
            (with_host.clone(), taken, "HostLost"),
            (with_host.clone(), free(), "HostLost"),
            (Claimant { deleted: Some(0), ..with_host.clone() }, PoolHost::default(), "Resetting"),
            (Claimant { deleted: Some(RESET), ..with_host }, PoolHost::default(), "Finish"),
        ] {
            let step = next(&machine, &[("a".into(), host)].into(), &[]);
            assert!(format!("{step:?}").contains(expected), "{step:?}");
        }
    }

    #[test]
    fn a_machine_neither_uses_nor_releases_the_data_of_another_claim() {
        let host = |claim: Option<&str>, holds: &str| PoolHost {
            claim: claim.map(Into::into),
            holds: Some(holds.into()),
            is_ready: true,
            ..PoolHost::default()
        };
        let chosen = Claimant { host: Some("a".into()), ..claimant(0) };
        let running = Claimant { has_provider_id: true, ..chosen.clone() };
        let deleted = Claimant { deleted: Some(0), ..running.clone() };
        for (machine, host, expected) in [
            (&running, host(Some("0"), "0"), "Ready"),
            (&running, host(Some("0"), "9"), "HostInUse"),
            (&chosen, host(Some("0"), "9"), "HostInUse"),
            (&chosen, host(None, "9"), "Choose(None)"),
            (&running, host(None, "0"), "Claim"),
            (&running, PoolHost { released: vec!["0".into()], ..host(None, "0") }, "HostLost"),
            (&deleted, host(None, "0"), "Release"),
            (&deleted, PoolHost { released: vec!["0".into()], ..host(None, "0") }, "Resetting"),
            (&deleted, host(None, "9"), "Finish"),
            (&deleted, host(Some("9"), "9"), "Finish"),
        ] {
            let step = next(machine, &[("a".into(), host)].into(), &[]);
            assert!(format!("{step:?}").contains(expected), "{step:?} is not {expected}");
        }
    }

    #[test]
    fn a_report_from_before_an_outage_waits_for_its_host_to_correct_it() {
        assert!(is_recent(1001, 1000, 1002) && is_recent(990, 1000, 1200));
        assert!(!is_recent(990, 1000, 1002) && !is_recent(1001, 1000, 1001 + 2 * REFRESH));
    }

    #[test]
    fn the_providers_id_wins_and_a_machine_cannot_choose_whom_a_host_trusts() {
        let text = node_config("s", "version = 1\nkubelet = { providerID = 'x', maxPods = 9 }", "billet://a").unwrap();
        assert!(text.contains("providerID = \"billet://a\"") && text.contains("maxPods = 9"), "{text}");
        assert_eq!(node_config("s", "version = 1\nnode.name = 'a'", "").unwrap_err().field, "node.name");
        assert!(node_config("s", "#cloud-config\nruncmd: []", "").is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// Each step is taken on a view of any age, as by two leaders with lagging watches.
        #[test]
        fn no_host_serves_two_machines_and_all_are_used(turns in prop::collection::vec((0..4_usize, 0..9_usize), 0..60)) {
            let mut pool: BTreeMap<String, PoolHost> = ["a", "b", "c"].map(|name| (name.into(), free())).into();
            let (mut machines, mut views) = ([0, 1, 2, 3].map(claimant), Vec::new());
            for (index, age) in turns.into_iter().chain((0..32).map(|turn| (turn % 4, 0))) {
                views.push(pool.clone());
                let machine = &mut machines[index];
                match next(machine, &views[views.len().saturating_sub(1 + age)], &[]) {
                    Step::Choose(host) => machine.host = host,
                    Step::Claim => _ = pool.get_mut(machine.host.as_ref().unwrap()).unwrap().claim.get_or_insert(machine.uid.clone()),
                    Step::Confirm => machine.has_provider_id = true,
                    _ => {}
                }
            }
            let served: Vec<&Claimant> = machines.iter().filter(|machine| machine.has_provider_id).collect();
            prop_assert_eq!(served.len(), 3);
            for machine in served {
                prop_assert_eq!(pool[machine.host.as_ref().unwrap()].claim.as_ref(), Some(&machine.uid));
            }
        }
    }
}
