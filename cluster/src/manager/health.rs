//! Probes every member of etcd.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use billet_api::release::update::EtcdHealth;
use nix::time::{ClockId, clock_gettime};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::members::{Access, Member};
use super::{Manager, stored_config};
use crate::protocol::{ControlPlaneConfig, Health};

const PACE: Duration = Duration::from_secs(10);

/// `own` is down unless it is among the members, and healthy.
fn summary(own: &str, probed: &[(Member, bool)]) -> EtcdHealth {
    let label = |member: &Member| if member.name.is_empty() { member.peer_urls.concat() } else { member.name.clone() };
    let mut unhealthy: Vec<String> =
        probed.iter().filter(|(_, is_healthy)| !is_healthy).map(|(member, _)| label(member)).collect();
    let mut members = probed.len();
    if probed.iter().all(|(member, _)| member.name != own) {
        unhealthy.push(own.into());
        members += 1;
    }
    unhealthy.sort();
    EtcdHealth { members, unhealthy }
}

/// While this host's member is silent, the `members` that it listed last stand. Also returns whether etcd is full.
async fn probe(config: &ControlPlaneConfig, members: &mut Vec<Member>) -> Result<(EtcdHealth, bool)> {
    let access = Access::new(config)?;
    if let Ok(listed) = access.members().await {
        *members = listed;
    }
    let mut probes = JoinSet::new();
    for member in members.iter().cloned() {
        let access = access.clone();
        probes.spawn(async move {
            match member.server() {
                Some(server) => (member, access.health(&server).await),
                None => (member, Health::Down),
            }
        });
    }
    let probed = probes.join_all().await;
    let is_full = probed.iter().any(|(_, health)| *health == Health::Full);
    let probed = Vec::from_iter(probed.into_iter().map(|(member, health)| (member, health == Health::Healthy)));
    Ok((summary(config.name.as_str(), &probed), is_full))
}

/// It takes no lock, so a long request does not hold it up.
pub async fn keep(manager: &Manager) -> Infallible {
    let mut members = Vec::new();
    loop {
        let pause = sleep(PACE);
        let begun = clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(0, |time| Duration::from(time).as_secs());
        let health = match stored_config() {
            Ok(Some(config)) => probe(&config, &mut members).await.ok(),
            _ => None,
        };
        // What cannot be written goes stale, which the agent takes for a member that is down.
        let _ = manager.publish(|outcome| {
            outcome.upkeep.is_full = health.as_ref().is_some_and(|(_, is_full)| *is_full);
            outcome.etcd = health.map(|(health, _)| health);
            outcome.probed_at = begun;
        });
        pause.await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_member_that_has_not_shown_itself_healthy_is_named() {
        let member = |name: &str| Member { name: name.into(), peer_urls: vec!["url".into()], ..Member::default() };
        for (probed, members, unhealthy) in [
            (&[("a", true), ("b", true), ("c", true)][..], 3, ""),
            (&[("c", false), ("a", true), ("b", false)], 3, "b c"),
            (&[("a", true), ("", false)], 2, "url"),
            (&[("b", true)], 2, "a"),
            (&[], 1, "a"),
        ] {
            let probed: Vec<_> = probed.iter().map(|(name, is_healthy)| (member(name), *is_healthy)).collect();
            let health = summary("a", &probed);
            assert_eq!((health.members, &*health.unhealthy.join(" ")), (members, unhealthy));
        }
    }
}
