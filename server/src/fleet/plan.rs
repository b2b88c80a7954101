//! What an order would do, and whether it may be given.

use billet_api::signed::Keys;
use billet_api::succession;
use billet_api::version::{Version, Versions};
use serde::Serialize;

use super::{Member, Order};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    pub target: Option<Versions>,
    pub api_servers: Vec<Version>,
    /// In the order of their turns.
    pub hosts: Vec<Line>,
    /// HostConfigs that the controller wrote, and will delete.
    pub prune: Vec<String>,
    /// Why it cannot be carried out.
    pub refusal: Option<String>,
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
}

impl Plan {
    /// `keys` is from the folder that the order's release was read from.
    pub fn new(
        order: &Order,
        members: &[Member],
        keys: Option<&Keys>,
        api_servers: Vec<Version>,
        prune: Vec<String>,
    ) -> Self {
        let trusts = |member: &Member| {
            let mut pairs = member.update.iter().zip(keys);
            pairs.all(|(report, keys)| succession::follow(&report.keys, &keys.successions).contains(&keys.signer))
        };
        let line = |member: &Member| Line {
            name: member.name.clone(),
            group: member.group.clone(),
            control_plane: member.is_control_plane,
            running: member.update.as_ref().map(|report| report.running.clone()),
            new_release: member.needs_release(order),
            new_config: member.needs_config(order),
            remark: match member.exemption(order) {
                None if member.is_silent() && member.is_pending(order) => {
                    Some("it is off, and catches up later".into())
                }
                None if member.needs_release(order) && !trusts(member) => Some("it does not trust the signer".into()),
                exemption => exemption,
            },
        };
        let moving: Vec<&Member> = members.iter().filter(|member| member.needs_release(order)).collect();
        let refusal = order.target.iter().find_map(|target| {
            let downgrade = moving.iter().filter(|_| !order.allow_downgrade).find_map(|member| {
                Some(format!("{}: {}", member.name, member.update.as_ref()?.running.check_order(target).err()?))
            });
            let failure = moving.iter().find_map(|member| {
                let (name, cause) = (&member.name, &member.failure(order)?.cause);
                Some(format!("{name} has gone back from {}: {cause}. --retry tries it again", target.release))
            });
            let stranger = keys.filter(|_| !moving.is_empty() && !moving.iter().any(|member| trusts(member)));
            let may_change = members.iter().any(|member| member.is_control_plane && member.needs_config(order));
            let skew = target
                .check_fit(&api_servers, moving.iter().any(|member| member.runs_api_server))
                .err()
                .filter(|_| !may_change && !moving.is_empty());
            let stranger = stranger.map(|keys| format!("no host trusts {}, which signed the release", keys.signer));
            stranger.or(skew.map(|broken| broken.to_string())).or(downgrade).or(failure)
        });
        Self { target: order.target.clone(), api_servers, hosts: members.iter().map(line).collect(), prune, refusal }
    }

    pub fn changes(&self) -> usize {
        self.hosts.iter().filter(|line| line.new_release || line.new_config).count()
    }
}
