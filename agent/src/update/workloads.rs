//! What worked on the host before an update, and so must work after it: its services, and its DaemonSets' pods.

use std::collections::BTreeSet;

use billet_api::ops::ServiceState;
use billet_api::text;
use serde::{Deserialize, Serialize};

use super::health::Health;
use crate::probe::liveness::{CONTAINERD, KUBELET, STEADY};
use crate::probe::object::Object;

/// In seconds. A service or a pod that has crashed must run for this long to count as working.
const RECOVERY: u64 = 60;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Baseline {
    /// Those with a Ready pod on the host, as `NAMESPACE/NAME`.
    pub daemon_sets: BTreeSet<String>,
    pub broken_services: BTreeSet<String>,
}

/// Each pod that belongs to a DaemonSet, with the name of that.
fn of_daemon_sets(pods: &[Object]) -> impl Iterator<Item = (String, &Object)> {
    pods.iter().filter_map(|pod| Some((pod.metadata.daemon_set()?, pod)))
}

/// When the pod last became Ready, or ceased to be. The API's times are in UTC, and so compare as text.
fn changed_at(pod: &Object) -> &str {
    let ready = pod.status.conditions.iter().find(|condition| condition.r#type == "Ready");
    ready.and_then(|ready| ready.last_transition_time.as_deref()).unwrap_or_default()
}

/// The DaemonSets that work at `now`. A pod that keeps crashing is Ready for a moment after each start.
pub fn ready_now(pods: &[Object], now: u64) -> BTreeSet<String> {
    let settled = text::timestamp(now.saturating_sub(RECOVERY));
    let works = |pod: &Object| {
        let has_crashed = pod.status.container_statuses.iter().any(|container| container.restart_count >= 3);
        pod.unready().is_none() && (!has_crashed || changed_at(pod) <= settled.as_str())
    };
    of_daemon_sets(pods).filter(|(_, pod)| works(pod)).map(|(name, _)| name).collect()
}

/// What worked `then`, for when the release before has not noted it. The pods are as the API server has them just
/// after the boot: one that was Ready still is, or has ceased to be since then.
pub fn reconstruct(pods: &[Object], then: u64, was_ready: bool) -> Baseline {
    let then = text::timestamp(then);
    let worked = |pod: &Object| {
        let is_backing_off = pod.status.container_statuses.iter().any(|container| {
            container.state.waiting.as_ref().is_some_and(|waiting| waiting.reason == "CrashLoopBackOff")
        });
        pod.unready().is_none() || (changed_at(pod) >= then.as_str() && !is_backing_off)
    };
    let existed = |pod: &Object| pod.metadata.creation_timestamp.as_ref().is_some_and(|created| *created <= then);
    let daemon_sets = of_daemon_sets(pods).filter(|(_, pod)| existed(pod) && worked(pod)).map(|(name, _)| name);
    // A Node that was not Ready is the only sign that these were broken. There is none for kube-proxy.
    let broken = if was_ready { &[][..] } else { &[CONTAINERD, KUBELET][..] };
    Baseline { daemon_sets: daemon_sets.collect(), broken_services: broken.iter().map(|name| (*name).into()).collect() }
}

/// A DaemonSet that has no pod here any more is passed over. `runs` says whether a container of this boot has the id,
/// for a pod's status stays as the last boot left it until kubelet comes to it.
pub fn check_pods(before: &Baseline, pods: &[Object], runs: impl Fn(&str) -> bool) -> Result<(), String> {
    // Pods outlive a kubelet that fails, but none starts without it.
    if before.broken_services.contains(KUBELET) {
        return Ok(());
    }
    let is_back = |pod: &Object| {
        pod.unready().is_none() && pod.status.container_statuses.iter().all(|container| runs(&container.container_id))
    };
    let mut missing: BTreeSet<String> = of_daemon_sets(pods).map(|(name, _)| name).collect();
    missing.retain(|name| before.daemon_sets.contains(name));
    for (name, _) in of_daemon_sets(pods).filter(|(_, pod)| is_back(pod)) {
        missing.remove(&name);
    }
    if missing.is_empty() {
        return Ok(());
    }
    Err(format!("the pod of the DaemonSet {} was Ready before, and is not Ready again", text::list(missing)))
}

/// `check` is the outcome of the service's health check.
pub fn judge_service(state: &ServiceState, check: Result<(), String>, uptime: u64) -> Health {
    let name = &state.name;
    if state.is_crash_looping(uptime) {
        return Health::Ill(format!("{name} keeps crashing: it {}", state.last_exit.as_deref().unwrap_or_default()));
    }
    let needed = if state.failures > 0 { RECOVERY } else { STEADY.as_secs() };
    match check {
        Err(cause) => Health::Ill(format!("{name} {cause}")),
        Ok(()) if uptime < state.started_seconds + needed => Health::Settling(format!("{name} has only just started")),
        Ok(()) => Health::Well,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// When the update was begun.
    const THEN: u64 = 1_800_000_000;

    fn pod(owner: &str, name: &str, is_ready: bool, since: u64, container: Value) -> Object {
        let ready = json!({
            "type": "Ready",
            "status": if is_ready { "True" } else { "False" },
            "lastProbeTime": null,
            "lastTransitionTime": text::timestamp(since),
        });
        let metadata = json!({
            "name": format!("{name}-x7k2p"),
            "namespace": "kube-system",
            "creationTimestamp": text::timestamp(THEN - 9000),
            "ownerReferences": [{ "apiVersion": "apps/v1", "kind": owner, "name": name, "controller": true }],
        });
        let status = json!({ "conditions": [ready], "containerStatuses": [container] });
        serde_json::from_value(json!({ "metadata": metadata, "status": status })).unwrap()
    }

    fn running(id: &str, restarts: u32) -> Value {
        json!({ "containerID": id, "restartCount": restarts, "state": { "running": {} } })
    }

    #[test]
    fn only_daemon_sets_that_work_are_noted() {
        let pods = [
            pod("DaemonSet", "cni", true, THEN - 5, running("a", 0)),
            pod("DaemonSet", "csi", true, THEN - 500, running("b", 7)),
            pod("DaemonSet", "flapping", true, THEN - 5, running("c", 7)),
            pod("DaemonSet", "broken", false, THEN - 500, running("d", 0)),
            pod("ReplicaSet", "web", true, THEN - 500, running("e", 0)),
        ];
        assert_eq!(text::list(ready_now(&pods, THEN)), "kube-system/cni, kube-system/csi");
    }

    #[test]
    fn what_an_earlier_agent_did_not_note_is_read_from_the_pods() {
        let backing_off = json!({ "restartCount": 9, "state": { "waiting": { "reason": "CrashLoopBackOff" } } });
        let mut new = pod("DaemonSet", "new", false, THEN + 9, json!({}));
        new.metadata.creation_timestamp = Some(text::timestamp(THEN + 9));
        let pods = [
            pod("DaemonSet", "stale", true, THEN - 500, running("a", 0)),
            pod("DaemonSet", "stopped", false, THEN + 50, running("b", 0)),
            pod("DaemonSet", "broken", false, THEN - 500, running("c", 0)),
            pod("DaemonSet", "flapping", false, THEN + 2, backing_off),
            new,
        ];
        let Baseline { daemon_sets, broken_services } = reconstruct(&pods, THEN, true);
        assert_eq!((&*text::list(daemon_sets), broken_services.len()), ("kube-system/stale, kube-system/stopped", 0));
        assert_eq!(text::list(reconstruct(&[], THEN, false).broken_services), "containerd, kubelet");
    }

    #[test]
    fn a_pod_must_be_ready_again_in_this_boot() {
        let before = Baseline { daemon_sets: ["kube-system/cni".into()].into(), ..Baseline::default() };
        let cni = |is_ready, id| pod("DaemonSet", "cni", is_ready, THEN, running(id, 1));
        let other = || pod("DaemonSet", "other", false, THEN, running("old", 0));
        for (pods, passes) in [
            (vec![cni(true, "new"), other()], true),
            (vec![cni(false, "new")], false),
            (vec![cni(true, "old")], false),
            (vec![cni(false, "old"), cni(true, "new")], true),
            (vec![other()], true),
        ] {
            let outcome = check_pods(&before, &pods, |id| id == "new");
            assert_eq!(outcome.is_ok(), passes);
            assert!(outcome.err().is_none_or(|cause| cause.contains("kube-system/cni")));
        }
        let without_kubelet = Baseline { broken_services: [KUBELET.into()].into(), ..before };
        assert_eq!(check_pods(&without_kubelet, &[cni(false, "old")], |_| false), Ok(()));
    }

    #[test]
    fn kube_proxy_must_have_stayed_up() {
        let judge = |failures, age: u64, check| {
            let last_exit = Some("exited with status 1".into());
            let name = "kube-proxy".into();
            let state = ServiceState { name, pid: Some(9), failures, last_exit, ..ServiceState::default() };
            judge_service(&state, check, age)
        };
        assert_eq!(judge(3, 1, Ok(())), Health::Ill("kube-proxy keeps crashing: it exited with status 1".into()));
        assert_eq!(judge(0, 90, Err("hangs".into())), Health::Ill("kube-proxy hangs".into()));
        assert!(matches!((judge(0, 29, Ok(())), judge(1, 59, Ok(()))), (Health::Settling(_), Health::Settling(_))));
        assert_eq!((judge(0, 30, Ok(())), judge(3, 60, Ok(()))), (Health::Well, Health::Well));
    }
}
