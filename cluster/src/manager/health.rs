//! Probes every member of etcd. It speaks HTTPS itself, because starting etcdctl so often would load a small machine.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use billet_api::config::{Certificates, Endpoint};
use billet_api::enrol::control_plane::endpoint;
use billet_api::release::update::EtcdHealth;
use billet_wire::{ApiServer, Proof};
use nix::time::{ClockId, clock_gettime};
use serde::Deserialize;
use serde_json::Value;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{Manager, stored_config};
use crate::pki::{DAY, Subject};
use crate::protocol::{ControlPlaneConfig, PEER_PORT};

const PACE: Duration = Duration::from_secs(10);
const DEADLINE: Duration = Duration::from_secs(10);

/// As a member lists them for its peers, which it does without a majority too.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Member {
    /// Empty until it has started, like `client_urls`.
    name: String,
    #[serde(rename = "peerURLs")]
    peer_urls: Vec<String>,
    #[serde(rename = "clientURLs")]
    client_urls: Vec<String>,
}

#[derive(Clone)]
struct Access {
    authority: Certificates,
    proof: Proof,
}

impl Access {
    fn new(config: &ControlPlaneConfig) -> Result<Self> {
        let etcd = &config.authorities.etcd;
        let end = billet_server::now() + DAY;
        let own = etcd.issue(Subject { user: "billet-steward", group: None, serves: None }, end, end)?;
        let authority = etcd.certificate.parse().ok().context("etcd's authority is damaged")?;
        Ok(Self { authority, proof: Proof::Certificate(own.issued.certificate + &own.key) })
    }

    async fn get(&self, server: &Endpoint, path: &str) -> Result<Value> {
        let ask = async {
            let mut link = ApiServer::connect(server, &self.authority, &self.proof).await?;
            link.get(path).await?.next(DEADLINE).await
        };
        let line = timeout(DEADLINE, ask).await?.map_err(|error| anyhow!("{error}"))?;
        Ok(serde_json::from_slice(&line.unwrap_or_default())?)
    }

    /// etcd says so only if it has a leader, has no alarm, and can read with the majority.
    async fn is_healthy(&self, member: &Member) -> bool {
        let Some(server) = member.client_urls.first().and_then(|url| url.parse().ok()) else { return false };
        self.get(&server, "/health").await.is_ok_and(|answer| answer["health"] == "true")
    }
}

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

/// While this host's member is silent, the `members` that it listed last stand.
async fn probe(config: &ControlPlaneConfig, members: &mut Vec<Member>) -> Result<EtcdHealth> {
    let access = Access::new(config)?;
    if let Ok(list) = access.get(&endpoint(config.address, PEER_PORT), "/members").await {
        *members = serde_json::from_value(list)?;
    }
    let mut probes = JoinSet::new();
    for member in members.iter().cloned() {
        let access = access.clone();
        probes.spawn(async move {
            let is_healthy = access.is_healthy(&member).await;
            (member, is_healthy)
        });
    }
    Ok(summary(config.name.as_str(), &probes.join_all().await))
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
            outcome.etcd = health;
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
