//! What a spec would do, and whether it may be given.

use std::collections::{BTreeMap, BTreeSet};

use billet_api::identity::succession;
use billet_api::release::signed::Keys;
use billet_api::text;
use billet_api::version::{Version, Versions};
use serde::Serialize;

use super::member::Member;
use crate::crds::rollout::RolloutSpec;
use crate::rules::drain::{self, Loss};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    pub target: Option<Versions>,
    pub api_servers: Vec<Version>,
    /// In the order of their turns.
    pub hosts: Vec<Line>,
    /// HostConfigs that the controller wrote, and will delete.
    pub prune: Vec<String>,
    /// Names in the Fleet that match no host, where that does no harm now.
    pub warnings: Vec<String>,
    /// Why it cannot be carried out.
    pub refusal: Option<String>,
    /// Whether that is only for the pods in `blockers`.
    #[serde(skip)]
    pub is_blocked_by_pods: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Line {
    pub name: String,
    pub group: String,
    pub control_plane: bool,
    pub running: Option<Versions>,
    pub new_release: bool,
    pub new_config: bool,
    pub remark: Option<String>,
    /// Whether the spec cannot get it to where the Fleet wants it. The remark says why.
    pub left_behind: bool,
    /// What its drain would destroy, and may.
    pub losses: Vec<Loss>,
    /// The same, where neither the Fleet nor the command allows it.
    pub blockers: Vec<Loss>,
}

/// Each name in the Fleet that matches no host, and whether a host that it may be meant for is about to change.
fn unmatched_names(spec: &RolloutSpec, members: &[Member]) -> Vec<(String, bool)> {
    let pending = || members.iter().filter(|member| member.is_pending(spec));
    let unlisted = pending().filter(|member| member.settings(spec).is_fallback());
    let unlisted: BTreeSet<&str> =
        unlisted.map(|member| if member.group.is_empty() { "(none)" } else { &member.group }).collect();
    let mut found = Vec::new();
    for name in spec.fleet.unmatched(members.iter().map(|member| &*member.group)) {
        let mut cause = format!("spec.groups: no host is in the group `{name}`");
        if !unlisted.is_empty() {
            cause += &format!(
                ", while hosts of these groups would go without its settings: {}. Correct the name, or give it \
                 `optional: true`",
                text::brief(&text::list(&unlisted), 200)
            );
        }
        found.push((cause, !unlisted.is_empty()));
    }
    let names: BTreeSet<&str> = members.iter().map(|member| &*member.name).collect();
    for name in spec.fleet.skip.iter().filter(|name| !names.contains(name.as_str())) {
        let cause = format!("spec.skip: no host is called `{name}`; correct the name, or take it out");
        found.push((cause, pending().next().is_some()));
    }
    found
}

impl Plan {
    /// `keys` is from the folder that the spec's release was read from. `losses` is by Node.
    pub fn new(
        spec: &RolloutSpec,
        members: &[Member],
        keys: Option<&Keys>,
        api_servers: Vec<Version>,
        prune: Vec<String>,
        losses: &BTreeMap<String, Vec<Loss>>,
    ) -> Self {
        let trusts = |member: &Member| {
            let mut pairs = member.update.iter().zip(keys);
            pairs.all(|(report, keys)| succession::follow(&report.keys, &keys.successions).contains(&keys.signer))
        };
        let line = |member: &Member| {
            let on_node = losses.get(&member.name).filter(|_| member.needs_drain(spec)).into_iter().flatten();
            let (losses, blockers) = on_node.cloned().partition(|loss| member.allowed(spec).covers(loss));
            let shortfall = member.shortfall(spec);
            Line {
                name: member.name.clone(),
                group: member.group.clone(),
                control_plane: member.is_control_plane,
                running: member.update.as_ref().map(|report| report.running.clone()),
                new_release: member.needs_release(spec),
                new_config: member.needs_config(spec),
                left_behind: shortfall.is_some(),
                remark: match shortfall.or_else(|| member.exemption(spec)) {
                    None if member.is_off() && member.is_pending(spec) => {
                        Some("it is off, and catches up later".into())
                    }
                    None if member.needs_release(spec) && !trusts(member) => {
                        Some("it does not trust the signer".into())
                    }
                    None if member.is_calling => Some("its kubelet is down".into()),
                    remark => remark,
                },
                losses,
                blockers,
            }
        };
        let moving: Vec<&Member> = members.iter().filter(|member| member.needs_release(spec)).collect();
        let refusal = spec.target.iter().find_map(|target| {
            let downgrade = moving.iter().filter(|_| !spec.allow_downgrade).find_map(|member| {
                Some(format!("{}: {}", member.name, member.update.as_ref()?.running.check_order(target).err()?))
            });
            let failure = moving.iter().find_map(|member| {
                let (name, cause) = (&member.name, &member.failure(spec)?.cause);
                Some(format!("{name} has gone back from {}: {cause}. --retry tries it again", target.release))
            });
            let stranger = keys.filter(|_| !moving.is_empty() && !moving.iter().any(|member| trusts(member)));
            let may_change = members.iter().any(|member| member.is_control_plane && member.needs_config(spec));
            let skew = target
                .check_fit(&api_servers, moving.iter().any(|member| member.runs_api_server))
                .err()
                .filter(|_| !may_change && !moving.is_empty());
            let stranger = stranger.map(|keys| format!("no host trusts {}, which signed the release", keys.signer));
            stranger.or(skew.map(|broken| broken.to_string())).or(downgrade).or(failure)
        });
        let hosts: Vec<Line> = members.iter().map(line).collect();
        let blockers: Vec<Loss> = hosts.iter().flat_map(|line| line.blockers.clone()).collect();
        let loss = (!blockers.is_empty()).then(|| {
            format!("{}; a group's `force` and `deleteEmptyDirData` allow the same", drain::refusal(&blockers))
        });
        let unmatched = unmatched_names(spec, members);
        let slip = unmatched.iter().find(|(_, is_harmful)| *is_harmful).map(|(cause, _)| cause.clone());
        let warnings = unmatched.into_iter().filter(|(_, is_harmful)| !is_harmful).map(|(cause, _)| cause).collect();
        let refusal = refusal.or(slip);
        let is_blocked_by_pods = refusal.is_none() && loss.is_some();
        let target = spec.target.clone();
        Self { target, api_servers, hosts, prune, warnings, refusal: refusal.or(loss), is_blocked_by_pods }
    }

    pub fn changes(&self) -> usize {
        self.hosts.iter().filter(|line| line.new_release || line.new_config).count()
    }
}
