//! What the agent and the control-plane manager of a control-plane host tell each other. Both are of the same release.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::message::{ClusterInfo, Credential};
use crate::config::{Endpoint, Peer};
use crate::identity::PublicKey;
use crate::labels::Taint;
use crate::name::HostName;
use crate::release::update::EtcdHealth;

/// In the root of a control-plane image: `billet`, which is run as the control-plane manager, and the programs that it
/// runs.
pub const PROGRAMS: &str = "usr/lib/billet";
/// The name of the control-plane manager's service, its log and its command.
pub const MANAGER: &str = "steward";
pub const HOST_INFO_FILE: &str = "/run/billet/control-plane/brief.json";
pub const OUTCOME_FILE: &str = "/run/billet/control-plane/outcome.json";
/// On DATA. A reset spares it.
pub const ETCD_FOLDER: &str = "/var/lib/etcd";
/// On DATA. The API server writes `audit.log` there, and puts the time in the names of the earlier ones.
pub const AUDIT_FOLDER: &str = "/var/log/audit";
/// The made-up registry of the images that are built for the control plane.
pub const REGISTRY: &str = "control-plane.billet.localhost";
/// On a Host that `billet cluster init` has put in the control plane: its address.
pub const ADDRESS_ANNOTATION: &str = "billet.dev/control-plane";
/// On each static pod: stands for the config and the certificates that it was started with.
pub const STAMP_ANNOTATION: &str = "billet.dev/stamp";
pub const ROLE_LABEL: &str = "node-role.kubernetes.io/control-plane";
pub const API_PORT: u16 = 6443;
/// Where the control-plane manager takes the operator's requests.
pub const MANAGER_PORT: u16 = 7446;
/// Where every host with `cluster.api_servers` relays to one that is ready.
pub const RELAY: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 7482);

pub fn endpoint(ip: impl Into<IpAddr>, port: u16) -> Endpoint {
    Endpoint { peer: Peer::Ip(ip.into()), port }
}

/// From the agent.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostInfo {
    /// The host's signing key, in PKCS #8.
    pub key: Vec<u8>,
    /// Who may put the host in a control plane.
    pub operator_keys: Vec<PublicKey>,
    pub kubernetes: String,
    /// The digests of the preloaded images, by name.
    pub images: BTreeMap<String, String>,
    pub addresses: Vec<IpAddr>,
    /// None are chosen before the host has credentials.
    pub node_ips: Vec<IpAddr>,
    pub resolvers: Vec<IpAddr>,
}

/// From the control-plane manager.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// `None` if the host is in no control plane, but also if the control-plane manager has failed to make them.
    pub credentials: Option<Credentials>,
    /// Whether an operator has taken the host out of the control plane.
    pub is_dismissed: bool,
    pub state: String,
    pub is_problem: bool,
    /// `None` until etcd has been probed. The agent reads it through [`Self::etcd_at`].
    pub etcd: Option<EtcdHealth>,
    /// When those probes began, in seconds of `CLOCK_BOOTTIME`, which nobody can set.
    pub probed_at: u64,
    /// The cluster's floating address, and until when by `CLOCK_MONOTONIC` this host may have it.
    pub floating: Option<(IpAddr, Duration)>,
    pub upkeep: Upkeep,
}

/// How this host's etcd is kept, for a person to read.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Upkeep {
    /// Its size and its last snapshot, as the end of a sentence.
    pub summary: String,
    pub is_full: bool,
    /// Why the last scheduled snapshot has failed.
    pub snapshot_fault: Option<String>,
}

impl Outcome {
    /// The seconds for which a probe counts. The control-plane manager begins one at least every 30.
    const PROBE_LIFE: u64 = 45;

    /// etcd's health at `uptime`. Without a fresh probe, the member of this `host` counts as down.
    pub fn etcd_at(&self, uptime: u64, host: &HostName) -> EtcdHealth {
        let is_fresh = uptime.checked_sub(self.probed_at).is_some_and(|age| age <= Self::PROBE_LIFE);
        let Some(mut health) = self.etcd.clone() else {
            return EtcdHealth { members: 1, unhealthy: vec![host.to_string()] };
        };
        if !is_fresh && !health.unhealthy.contains(&host.to_string()) {
            health.unhealthy.push(host.to_string());
        }
        health
    }
}

/// Signed on the host, by the cluster's own authority.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credentials {
    pub name: HostName,
    pub address: IpAddr,
    pub cluster: ClusterInfo,
    pub client: Credential,
    pub proxy: Credential,
    pub serving: Option<Credential>,
    /// Those that its Node is to be made with.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub taints: Vec<Taint>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_fresh_probe_shows_etcd_healthy() {
        let host = "a".parse().unwrap();
        let probed = |unhealthy: &[&str]| Outcome {
            etcd: Some(EtcdHealth { members: 3, unhealthy: unhealthy.iter().map(ToString::to_string).collect() }),
            probed_at: 100,
            ..Outcome::default()
        };
        for (outcome, uptime, down) in [
            (probed(&[]), 145, ""),
            (probed(&["b"]), 100, "b"),
            (probed(&[]), 146, "a"),
            (probed(&[]), 99, "a"),
            (probed(&["b"]), 900, "b a"),
            (probed(&["a"]), 900, "a"),
            (Outcome::default(), 0, "a"),
        ] {
            assert_eq!(outcome.etcd_at(uptime, &host).unhealthy.join(" "), down, "at {uptime}");
        }
    }
}
