//! What `billet reconcile` asks of the controller, given the Rollout that the cluster has.

use anyhow::{Result, ensure};
use billet_api::release::signed::Channel;
use billet_api::version::Version;

use crate::crds::fleet::Allowed;
use crate::crds::rollout::{Rollout, RolloutSpec};

/// What the command line adds to a Fleet.
#[derive(Debug, Clone, Copy, Default)]
pub struct Flags {
    pub allow_downgrade: bool,
    pub retry: bool,
    pub allowed: Allowed,
}

/// The release that the spec's Fleet means on its channel, which was read from `path`. The channel's serial is noted.
pub fn follow_channel(spec: &mut RolloutSpec, path: &str, channel: Channel) -> Result<Version> {
    let Channel { name, serial, recommended, required } = channel;
    let seen = spec.serials.insert(name.to_string(), serial).unwrap_or(0);
    ensure!(
        serial >= seen,
        "{path}: serial: {serial} is older than the {seen} that was seen before; is this an old copy?"
    );
    let chosen = spec.fleet.release.clone().unwrap_or(recommended);
    if let Some(required) = required {
        ensure!(chosen >= required, "spec.release: the channel {name} requires {required} or later, not {chosen}");
    }
    Ok(chosen)
}

/// Completes a spec that has its Fleet and target, and is otherwise the cluster's.
pub fn complete(mut spec: RolloutSpec, before: &Rollout, flags: Flags, now: u64) -> RolloutSpec {
    let Rollout { spec: old, state, .. } = before;
    spec.paused = false;
    spec.allow_downgrade = flags.allow_downgrade || (old.allow_downgrade && spec.target == old.target);
    // What was allowed for one rollout lasts while that is paused or stopped, and is not carried over to the next.
    let is_same_rollout = spec.fleet == old.fleet && spec.target == old.target;
    spec.allowed = if is_same_rollout { flags.allowed.union(old.allowed) } else { flags.allowed };
    let is_troubled = state.stopped.is_some() || state.late.values().any(|late| late.is_fault);
    let is_changed = spec != RolloutSpec { paused: false, ..old.clone() };
    if old.id == 0 || flags.retry || is_troubled || is_changed {
        spec.id = now.max(old.id + 1);
    }
    if flags.retry {
        spec.retry = spec.id;
    }
    spec
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORCE: Allowed = Allowed { force: true, delete_empty_dir_data: false };

    fn paused() -> Rollout {
        Rollout {
            spec: RolloutSpec { id: 50, paused: true, allowed: FORCE, ..Default::default() },
            ..Default::default()
        }
    }

    #[test]
    fn a_paused_rollout_goes_on_with_its_id_and_what_it_was_allowed() {
        let spec = complete(paused().spec, &paused(), Flags::default(), 100);
        assert_eq!((spec.id, spec.paused, spec.allowed), (50, false, FORCE));
    }

    #[test]
    fn another_fleet_is_a_new_rollout_and_is_allowed_nothing() {
        let mut spec = paused().spec;
        spec.fleet.release = "2.0.0".parse().ok();
        let spec = complete(spec, &paused(), Flags::default(), 100);
        assert_eq!((spec.id, spec.allowed), (100, Allowed::default()));
    }

    #[test]
    fn a_stop_and_a_retry_take_a_later_id_even_by_a_slow_clock() {
        let mut stopped = paused();
        stopped.state.stopped = Some("a host has failed".into());
        let resumed = complete(paused().spec, &stopped, Flags::default(), 10);
        let retried = complete(paused().spec, &paused(), Flags { retry: true, ..Flags::default() }, 10);
        assert_eq!([resumed, retried].map(|spec| (spec.id, spec.retry)), [(51, 0), (51, 51)]);
    }

    #[test]
    fn a_channel_cannot_go_back_or_be_undercut() {
        let channel = |serial| Channel {
            name: "stable".parse().unwrap(),
            serial,
            recommended: "1.2.0".parse().unwrap(),
            required: "1.1.0".parse().ok(),
        };
        let mut spec = RolloutSpec::default();
        assert_eq!(follow_channel(&mut spec, "f", channel(5)).unwrap().to_string(), "1.2.0");
        assert!(follow_channel(&mut spec.clone(), "f", channel(4)).unwrap_err().to_string().contains("an old copy"));
        spec.fleet.release = "1.0.0".parse().ok();
        assert!(follow_channel(&mut spec, "f", channel(5)).unwrap_err().to_string().contains("requires 1.1.0"));
    }
}
