//! What an operator and a control-plane manager say to each other, over TLS in which the host proves the key in its
//! record.

use std::net::IpAddr;

use billet_api::enrol::control_plane::endpoint;
use billet_api::identity::PublicKey;
use billet_api::name::HostName;
use billet_api::stored::VERSION;
use data_encoding::HEXLOWER;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::file::Settings;
use crate::pki::Authorities;

pub const PEER_PORT: u16 = 2380;
/// From 1 on, a manager keeps all that it sets aside, and knows [`ControlPlaneRequest::Hold`] and
/// [`ControlPlaneRequest::Revocations`].
pub const REVISION: u32 = 1;
/// Takes an [`ControlPlaneRequest`], and gives JSON.
pub const REQUEST: &str = "/v1/order";
/// Gives a snapshot of etcd.
pub const SNAPSHOT: &str = "/v1/snapshot";
/// Takes one, and makes a store of it for [`ControlPlaneRequest::Adopt`].
pub const RESTORE: &str = "/v1/restore";
/// The largest snapshot, which is past what etcd is meant to hold.
pub const MAX_SNAPSHOT: u64 = 16 << 30;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ControlPlaneRequest {
    /// Gives a [`MemberStatus`].
    #[serde(rename = "survey")]
    Status,
    /// Sets it to the operator's, in seconds since 1970.
    Clock(u64),
    #[serde(rename = "charter")]
    Configure(Box<ControlPlaneConfig>),
    #[serde(rename = "seat")]
    StartEtcd(EtcdBootstrap),
    /// Stops etcd, and sets its data aside.
    #[serde(rename = "unseat")]
    StopEtcd,
    /// The same, and starts it on the snapshot that was sent.
    Adopt,
    /// Keeps `billet serve` from running on the snapshot that was sent, which trusts what was revoked since.
    Hold,
    /// Lets it run.
    Release,
    /// Gives the host's copy of what the cluster has stopped trusting, if it has one.
    Revocations,
    /// Deletes the config and all of etcd's data. Gives `true` if the keys in the config were overwritten too.
    Dismiss,
    /// Gives the [`Member`]s, if a majority of them answers.
    Members,
    AddLearner(HostName, IpAddr),
    Promote(u64),
    Move(u64, IpAddr),
    Remove(u64),
}

/// All that a host needs to run its part of the control plane. It is kept on STATE.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ControlPlaneConfig {
    pub version: u32,
    /// From now on, the host obeys this key alone.
    pub operator: PublicKey,
    pub name: HostName,
    pub address: IpAddr,
    pub settings: Settings,
    pub authorities: Authorities,
}

/// How a host's etcd begins. It is kept beside etcd's data, so a host that loses the data starts no empty cluster.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EtcdBootstrap {
    pub version: u32,
    /// Each as `NAME=URL`.
    pub peers: Vec<String>,
    /// Set on the host that begins a cluster. It tells that cluster from every other.
    pub token: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MemberStatus {
    /// The manager's [`REVISION`].
    pub revision: u32,
    pub kubernetes: String,
    pub time: u64,
    pub addresses: Vec<IpAddr>,
    /// The digest of its config, and the settings in it.
    #[serde(rename = "charter")]
    pub config: Option<(String, Settings)>,
    /// What its static pods are marked with.
    pub stamp: String,
    #[serde(rename = "hasSeat")]
    pub has_bootstrap: bool,
    /// Whether it awaits [`ControlPlaneRequest::Release`].
    pub is_held: bool,
    /// The ids of etcd's cluster and member, if it answers.
    pub etcd: Option<(u64, u64)>,
}

/// As etcdctl prints it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Member {
    #[serde(rename = "ID")]
    pub id: u64,
    /// Empty until it has started.
    pub name: String,
    #[serde(rename = "peerURLs")]
    pub urls: Vec<String>,
    #[serde(rename = "isLearner")]
    pub is_learner: bool,
}

pub fn peer_url(address: IpAddr) -> String {
    endpoint(address, PEER_PORT).to_string()
}

pub fn digest(value: &impl Serialize) -> String {
    HEXLOWER.encode(&Sha256::digest(serde_json::to_vec(value).unwrap_or_default())[..16])
}

impl EtcdBootstrap {
    /// For a cluster of this one host.
    pub fn founding(name: &HostName, address: IpAddr) -> anyhow::Result<Self> {
        let (peers, token) =
            (vec![format!("{name}={}", peer_url(address))], digest(&billet_server::client::key::random_seed()?));
        Ok(Self { version: VERSION, peers, token: Some(token) })
    }
}
