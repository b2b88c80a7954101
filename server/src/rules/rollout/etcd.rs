//! Whether etcd has all its members, so that one may be taken out. A member whose health is unknown counts as down.
//!
//! Each error completes "waiting for".

use billet_api::release::update::Report;

use super::member::Member;
use super::world::World;

/// The members that a control-plane host's own probes find down. What a host said before it went off is stale.
pub fn reported_down(members: &[Member]) -> impl Iterator<Item = &String> {
    members.iter().filter(|member| !member.is_off()).filter_map(Member::etcd).flat_map(|etcd| &etcd.unhealthy)
}

pub fn down(name: &str) -> String {
    format!("etcd's member {name} to be healthy")
}

/// Of the member on one control-plane host, if it has one.
pub fn check_member(member: &Member, members: &[Member], world: &World) -> Result<(), String> {
    let name = &member.name;
    if reported_down(members).any(|other| other == name) {
        return Err(down(name));
    }
    let heartbeat = world.heartbeats.get(name);
    let has_kubelet = heartbeat.is_some_and(|heartbeat| heartbeat.is_on_time(world.now));
    if member.etcd().is_some() && (has_kubelet || member.is_calling) {
        return Ok(());
    }
    // Earlier agents do not report on etcd. Its pod's readiness stands in, which is only as fresh as kubelet is.
    let pods = world.etcd_pods.as_ref().map_err(|cause| format!("etcd's pods: {cause}"))?;
    match (pods.get(name), heartbeat.and_then(|heartbeat| heartbeat.fault.as_ref())) {
        (None, _) if !member.runs_api_server => Ok(()),
        (None | Some(false), _) => Err(down(name)),
        (Some(true), _) if has_kubelet => Ok(()),
        (Some(true), Some(cause)) => Err(format!("a heartbeat of {name}: {cause}")),
        (Some(true), None) => Err(format!("a heartbeat of {name}")),
    }
}

/// Of every member, on Billet's hosts or on others.
pub fn check_all(members: &[Member], world: &World) -> Result<(), String> {
    if let Some(name) = reported_down(members).next() {
        return Err(down(name));
    }
    let hosts = || members.iter().filter(|member| member.is_control_plane);
    hosts().try_for_each(|member| check_member(member, members, world))?;
    let pods = world.etcd_pods.as_ref().map_err(|cause| format!("etcd's pods: {cause}"))?;
    match pods.iter().find(|(node, is_ready)| !**is_ready && hosts().all(|member| member.name != **node)) {
        Some((node, _)) => Err(down(node)),
        None => Ok(()),
    }
}

/// Whether a host that has its turn may restart at this very call, by what it `says` in it and `said` before. The turn
/// may be from before a member went down, if the host or the server has been away since.
pub fn allows_restart(says: Option<&Report>, said: Option<&Report>) -> bool {
    match says.and_then(|report| report.etcd.as_ref()) {
        Some(etcd) => etcd.unhealthy.is_empty(),
        None => said.is_none_or(|report| report.etcd.is_none()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_member_of_etcd_restarts_only_when_it_has_just_seen_all_members_well() {
        let report = |etcd| -> Report {
            let running = json!({ "release": "1.0.0", "billet": "0.1.0", "kubernetes": "1.34.0" });
            serde_json::from_value(json!({ "running": running, "etcd": etcd })).unwrap()
        };
        let worker = report(json!(null));
        let [whole, short] = [json!([]), json!(["c2"])].map(|down| report(json!({ "members": 3, "unhealthy": down })));
        for (says, said, expected) in [
            (Some(&whole), Some(&short), true),
            (Some(&short), Some(&whole), false),
            (None, Some(&whole), false),
            (Some(&worker), Some(&whole), false),
            (Some(&worker), Some(&worker), true),
            (None, None, true),
        ] {
            assert_eq!(allows_restart(says, said), expected, "{says:?} {said:?}");
        }
    }
}
