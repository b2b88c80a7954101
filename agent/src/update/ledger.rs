//! What a host remembers of its releases, and what it makes of a boot.

use std::collections::BTreeMap;

use billet_api::identity::PublicKey;
use billet_api::release::update::Failure;
use billet_api::trust::Digest;
use billet_api::version::{Version, Versions};
use billet_disk::entries::{Entry, Side, TRIES};
use serde::{Deserialize, Serialize};

use super::workloads::Baseline;
use crate::model::state::Stored;

/// How often a release is started when no trial of it comes to a verdict.
const MAX_STARTS: u32 = 3;
const MAX_FAILURES: usize = 8;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Ledger {
    /// Once there are any, only they can name others.
    pub keys: Vec<PublicKey>,
    /// The sides whose kernel images and roots are whole.
    pub sides: BTreeMap<Side, Versions>,
    pub attempt: Option<Attempt>,
    pub failed: Vec<Failure>,
    /// That of the last rollout that the host heard of.
    pub retry: u64,
    /// The hash of the boot loader that was last put on trial.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loader: Option<Digest>,
    /// How often the release has restarted the host to change its keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restarts_for_keys: Option<u8>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attempt {
    pub release: Version,
    pub retry: u64,
    pub starts: u32,
    /// Until the release is kept, or the older one has taken note.
    pub is_open: bool,
    /// A Node that was not Ready before need not be Ready afterwards.
    pub was_ready: bool,
    /// `None` if the release before did not note it, or could not ask the cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Baseline>,
    /// Why the release gave up, if it got far enough to say.
    pub fault: Option<Fault>,
    /// Who ordered it, if it is a rollback.
    #[serde(rename = "order")]
    pub rollback_cause: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Fault {
    pub cause: String,
    /// Whether an outage would have looked the same.
    pub is_silence: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Finding {
    Settled,
    OnTrial,
    /// The other side was meant to run. Without a fault, it was never started.
    Returned(Option<Fault>),
}

impl Stored for Ledger {
    const FILE: &str = "update.json";
}

impl Ledger {
    /// The ESP says whether a side is good. STATE only adds the reasons.
    pub fn examine(&self, entries: &[Entry], booted: Side, running: &Version) -> Finding {
        let has = |side: Side, test: fn(&Entry) -> bool| entries.iter().any(|entry| entry.side == side && test(entry));
        if !has(booted, Entry::is_good) && has(booted.other(), Entry::is_good) {
            return Finding::OnTrial;
        }
        let Some(attempt) = self.attempt.as_ref().filter(|attempt| attempt.is_open && attempt.release != *running)
        else {
            return Finding::Settled;
        };
        let cause = format!("it was started {TRIES} times, and never came as far as a verdict; see the host's console");
        let is_spent = has(booted.other(), |entry| entry.tries_left == Some(0));
        Finding::Returned(attempt.fault.clone().or(is_spent.then_some(Fault { cause, is_silence: false })))
    }

    pub fn begin(
        &mut self,
        release: &Version,
        was_ready: bool,
        baseline: Option<Baseline>,
        rollback_cause: Option<String>,
    ) {
        self.restarts_for_keys = None;
        let earlier = self.attempt.take().filter(|old| (&old.release, old.retry) == (release, self.retry));
        let (release, starts) = (release.clone(), earlier.map_or(1, |earlier| earlier.starts + 1));
        self.attempt = Some(Attempt {
            release,
            retry: self.retry,
            starts,
            is_open: true,
            was_ready,
            baseline,
            fault: None,
            rollback_cause,
        });
    }

    /// The running release has proved itself.
    pub fn keep(&mut self, booted: Side, running: &Versions) {
        self.sides.insert(booted, running.clone());
        let Some(attempt) = self.attempt.take_if(|attempt| attempt.release == running.release) else { return };
        self.failed.retain(|failure| failure.release != running.release);
        // So that the rollout does not bring back what a person has just taken away.
        if let Some((cause, left)) = attempt.rollback_cause.zip(self.sides.get(&booted.other())) {
            self.fail(Failure { release: left.release.clone(), retry: attempt.retry, cause });
        }
    }

    /// Closes the attempt on the other side, and returns what is held against its release.
    ///
    /// Silence is, only if this side can reach the control plane where the other could not.
    pub fn give_up(&mut self, booted: Side, fault: Option<Fault>, is_reached: bool) -> Option<Failure> {
        let attempt = self.attempt.as_mut()?;
        attempt.is_open = false;
        let cause = match fault {
            Some(fault) if is_reached || !fault.is_silence => fault.cause,
            _ if attempt.starts < MAX_STARTS => return None,
            Some(fault) => format!("{}, in each of {MAX_STARTS} trials", fault.cause),
            None => format!("the boot loader passed it over {MAX_STARTS} times"),
        };
        let failure = Failure { release: attempt.release.clone(), retry: attempt.retry, cause };
        self.sides.remove(&booted.other());
        self.fail(failure.clone());
        Some(failure)
    }

    fn fail(&mut self, failure: Failure) {
        self.failed.retain(|old| old.release != failure.release);
        self.failed.insert(0, failure);
        self.failed.truncate(MAX_FAILURES);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn versions(release: &str) -> Versions {
        Versions {
            release: release.parse().unwrap(),
            billet: "0.1.0".parse().unwrap(),
            kubernetes: None,
            control_plane: false,
            architecture: Default::default(),
            without_kubernetes: false,
        }
    }

    fn trying() -> Ledger {
        let mut ledger = Ledger::default();
        ledger.keep(Side::A, &versions("1.0"));
        ledger.begin(&versions("2.0").release, true, None, None);
        ledger
    }

    fn fault(is_silence: bool) -> Option<Fault> {
        Some(Fault { cause: "why".into(), is_silence })
    }

    #[test]
    fn a_boot_is_judged_by_the_esp_whatever_a_power_cut_left_on_state() {
        let examine = |ledger: &Ledger, names: &str, booted: Side| {
            let entries: Vec<Entry> =
                names.split(' ').map(|name| Entry::parse(&format!("billet-{name}.conf")).unwrap()).collect();
            ledger.examine(&entries, booted, &versions(if booted == Side::A { "1.0" } else { "2.0" }).release)
        };
        for ledger in [trying(), Ledger::default()] {
            assert_eq!(examine(&ledger, "1-a 2-b+1-1", Side::B), Finding::OnTrial);
            assert_eq!(examine(&ledger, "1-a 2-b+0-2", Side::B), Finding::OnTrial);
            assert_eq!(examine(&ledger, "1-a 2-b+1-1 3-b", Side::B), Finding::Settled);
            assert_eq!(examine(&ledger, "2-b+0-2", Side::B), Finding::Settled);
        }
        assert_eq!(examine(&trying(), "1-a", Side::A), Finding::Returned(None));
        assert_eq!(examine(&trying(), "1-a 2-b+2", Side::A), Finding::Returned(None));
        assert!(matches!(examine(&trying(), "1-a 2-b+0-2", Side::A), Finding::Returned(Some(_))));
    }

    #[test]
    fn an_attempt_opens_whole_with_its_baseline_and_without() {
        let fixture = include_str!("../../../tests/fixtures/v2/release-trial/update.json");
        let mut stored: serde_json::Value = serde_json::from_str(fixture).unwrap();
        let read = |stored: &serde_json::Value| Ledger::deserialize(stored).unwrap().attempt.unwrap();
        let baseline = read(&stored).baseline.unwrap();
        assert!(baseline.daemon_sets.contains("kube-system/cilium") && baseline.broken_services.contains("kube-proxy"));
        stored["attempt"].as_object_mut().unwrap().remove("baseline");
        assert_eq!(read(&stored).baseline, None);
    }

    #[test]
    fn an_outage_is_not_held_against_a_release_but_nothing_is_tried_for_ever() {
        for (fault, is_reached, starts) in
            [(fault(false), false, 1), (fault(true), true, 1), (fault(true), false, 3), (None, true, 3)]
        {
            let (mut ledger, release) = (trying(), versions("2.0").release);
            while ledger.give_up(Side::A, fault.clone(), is_reached).is_none() {
                ledger.begin(&release, true, None, None);
            }
            assert_eq!(ledger.attempt.as_ref().unwrap().starts, starts);
            assert!(Failure::find(&ledger.failed, &release, 0).is_some());
            assert!(Failure::find(&ledger.failed, &release, 1).is_none());
        }
    }

    #[test]
    fn a_rollback_holds_the_release_that_was_left_until_it_is_kept_again() {
        let mut ledger = trying();
        ledger.keep(Side::B, &versions("2.0"));
        assert_eq!((&ledger.attempt, ledger.failed.len()), (&None, 0));
        ledger.begin(&versions("1.0").release, true, None, Some("ordered".into()));
        ledger.keep(Side::A, &versions("1.0"));
        assert_eq!(ledger.failed[0].release, versions("2.0").release);
        ledger.begin(&versions("2.0").release, true, None, None);
        ledger.keep(Side::B, &versions("2.0"));
        assert_eq!(ledger.failed, []);
    }
}
