//! What the agent and the steward of a control-plane host tell each other. Both are of the same release.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};

use crate::config::{Endpoint, Peer};
use crate::identity::PublicKey;
use crate::message::{ClusterInfo, Credential};
use crate::name::HostName;

/// In the root of a control-plane image: `billet`, which is run as the steward, and the programs that it runs.
pub const PROGRAMS: &str = "usr/lib/billet";
/// The name of the steward's service, its log and its command.
pub const STEWARD: &str = "steward";
pub const BRIEF_FILE: &str = "/run/billet/control-plane/brief.json";
pub const OUTCOME_FILE: &str = "/run/billet/control-plane/outcome.json";
/// On DATA. A reset spares it.
pub const ETCD_FOLDER: &str = "/var/lib/etcd";
/// The made-up registry of the images that are built for the control plane.
pub const REGISTRY: &str = "control-plane.billet.localhost";
/// On a Host that `billet cluster init` has put in the control plane: its address.
pub const ADDRESS_ANNOTATION: &str = "billet.dev/control-plane";
/// On each static pod: stands for the charter and the certificates that it was started with.
pub const STAMP_ANNOTATION: &str = "billet.dev/stamp";
pub const ROLE_LABEL: &str = "node-role.kubernetes.io/control-plane";
pub const API_PORT: u16 = 6443;
/// Where every host with `cluster.api_servers` relays to one that is ready.
pub const RELAY: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 7482);

pub fn endpoint(ip: impl Into<IpAddr>, port: u16) -> Endpoint {
    Endpoint { peer: Peer::Ip(ip.into()), port }
}

/// From the agent.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Brief {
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

/// From the steward.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// `None` unless the host is in a control plane.
    pub credentials: Option<Credentials>,
    pub state: String,
    pub is_problem: bool,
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
}
