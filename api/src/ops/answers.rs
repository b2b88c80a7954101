//! What a host says of itself. `billet` prints these as they are for `--json`.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::health::Health;
use super::volume::{Space, VolumeState};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub name: String,
    pub fingerprint: String,
    pub version: String,
    pub kubernetes: String,
    pub phase: String,
    pub uptime_seconds: u64,
    pub boot_id: String,
    /// Why the boot before this one ended.
    pub last_shutdown: String,
    pub addresses: Vec<IpAddr>,
    #[serde(rename = "nodeIPs")]
    pub node_ips: Vec<IpAddr>,
    pub data: Option<Space>,
    pub volumes: Vec<VolumeState>,
    pub health: Health,
    pub services: Vec<ServiceState>,
    pub parts: Vec<Part>,
    pub update: Option<crate::release::update::Report>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceState {
    pub name: String,
    /// Unless it is not running.
    pub pid: Option<i32>,
    /// How often it has ended unasked in this boot.
    pub restarts: u32,
    /// The same since it last ran for a minute.
    pub failures: u32,
    /// The host's uptime at its last start.
    pub started_seconds: u64,
    pub last_exit: Option<String>,
}

impl ServiceState {
    pub fn is_crash_looping(&self, uptime_seconds: u64) -> bool {
        self.failures >= 3 && (self.pid.is_none() || uptime_seconds < self.started_seconds + 60)
    }
}

/// One of the things that the agent looks after.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub name: String,
    pub level: Level,
    pub message: String,
    /// For how long it has been so.
    pub seconds: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Level {
    Fine,
    /// For something that is expected to come.
    Waiting,
    Problem,
    /// The part itself has stopped, and is being started again.
    #[serde(other)]
    Failed,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NetState {
    pub links: Vec<LinkState>,
    pub leases: Vec<Lease>,
    pub routes: Vec<RouteState>,
    pub dns: Vec<IpAddr>,
    #[serde(rename = "nodeIPs")]
    pub node_ips: Vec<IpAddr>,
    pub reasons: Vec<String>,
    /// In the order in which they are tried.
    pub firewall: Vec<FirewallState>,
    pub tunnels: Vec<TunnelState>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct FirewallState {
    pub name: String,
    /// In words.
    pub rule: String,
    /// The packets that it has let in, and those that it has dropped, since the rules last changed.
    pub admitted: u64,
    pub dropped: u64,
}

/// The mesh, or a declared WireGuard link.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TunnelState {
    pub link: String,
    pub public_key: String,
    pub peers: Vec<PeerState>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PeerState {
    pub name: String,
    /// `direct`, `through NODE` or `none`.
    pub path: String,
    pub endpoint: Option<std::net::SocketAddr>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LinkState {
    pub name: String,
    pub mac: String,
    /// A port's driver, or the kind of another link.
    pub kind: String,
    pub carrier: bool,
    pub mtu: u32,
    pub master: Option<String>,
    pub addresses: Vec<IpNet>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Lease {
    pub link: String,
    pub address: IpNet,
    /// DHCPv6 does not give its server's address.
    pub server: Option<IpAddr>,
    pub seconds_left: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RouteState {
    pub to: IpNet,
    pub via: Option<IpAddr>,
    pub link: String,
    pub metric: u32,
}

/// What a working node needs, each resting on those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Step {
    Link,
    Address,
    Route,
    Dns,
    Clock,
    Server,
    Approval,
    Credentials,
    Runtime,
    Cni,
    Node,
    /// Only on a control-plane host.
    Etcd,
    Config,
    /// Any other problem that the agent reports.
    Agent,
    /// From a later release.
    #[serde(other)]
    Other,
}

impl Step {
    pub const ALL: [Self; 14] = [
        Self::Link,
        Self::Address,
        Self::Route,
        Self::Dns,
        Self::Clock,
        Self::Server,
        Self::Approval,
        Self::Credentials,
        Self::Runtime,
        Self::Cni,
        Self::Node,
        Self::Etcd,
        Self::Config,
        Self::Agent,
    ];

    pub fn name(self) -> &'static str {
        let names = [
            "link",
            "address",
            "route",
            "dns",
            "clock",
            "server",
            "approval",
            "credentials",
            "runtime",
            "cni",
            "node",
            "etcd",
            "config",
            "agent",
        ];
        names.get(self as usize).unwrap_or(&"other")
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Ok,
    /// For something that a person or the cluster has yet to bring.
    Waiting,
    Broken,
    /// An earlier step keeps this one from being judged.
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub step: Step,
    pub verdict: Verdict,
    pub detail: String,
    /// Empty if there is nothing to do.
    pub fix: String,
}

impl Finding {
    /// The step to deal with first.
    pub fn first_open(findings: &[Self]) -> Option<&Self> {
        findings.iter().find(|finding| matches!(finding.verdict, Verdict::Waiting | Verdict::Broken))
    }
}

/// A host's first open [`Finding`], as it tells the server unasked.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Problem {
    pub step: String,
    pub detail: String,
}

impl Problem {
    /// Cut to a size that every host's report has room for.
    pub fn new(step: &str, detail: &str) -> Self {
        Self { step: crate::text::brief(step, 32), detail: crate::text::brief(detail, 300) }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Erasure {
    Running(String),
    Failed(String),
    /// With what was erased.
    Done(Vec<String>),
}
