//! What an operator and a control-plane manager say to each other, over TLS in which the host proves the key in its
//! record.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;

use billet_api::enrol::control_plane::endpoint;
use billet_api::identity::PublicKey;
use billet_api::labels::Taint;
use billet_api::name::HostName;
use billet_api::stored::VERSION;
use data_encoding::HEXLOWER;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::file::Settings;
use crate::pki::{Authorities, Trusted};
use crate::s3;
use crate::upkeep::Usage;

pub const PEER_PORT: u16 = 2380;
/// From 1 on, a manager keeps all that it sets aside, and knows [`ControlPlaneRequest::Hold`] and
/// [`ControlPlaneRequest::Revocations`]. From 2 on, it knows all of a [`ControlPlaneConfig`].
pub const REVISION: u32 = 2;
/// Of a request, which has room for the cluster file's `files`.
pub const MAX_REQUEST: usize = 1 << 20;
/// Takes an [`ControlPlaneRequest`], and gives JSON.
pub const REQUEST: &str = "/v1/order";
/// Gives a snapshot of etcd.
pub const SNAPSHOT: &str = "/v1/snapshot";
/// Takes the name of a scheduled one, and gives its file.
pub const SAVED: &str = "/v1/saved";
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
    /// Gives a [`MemberReport`].
    Report,
    /// If its member leads, has every member drop what was overwritten. Gives whether it has.
    Scrub,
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
    /// Those that sign.
    pub authorities: Authorities,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overlap: Option<Overlap>,
    /// The API server shows these after its own certificate, for pods that were started before a rotation.
    #[serde(default, rename = "crossCertificates", skip_serializing_if = "Vec::is_empty")]
    pub cross_certificates: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encryption: Option<Encryption>,
    /// Contents by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub files: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshots: Option<Schedule>,
    /// Its Host's. The Node is made before `billet serve` could add them, and pods would come meanwhile.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub taints: Vec<Taint>,
}

/// During a rotation: the authorities that do not sign, and are trusted too.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Overlap {
    pub others: Trusted,
    /// Whether hosts and pods are told to know the API server by those.
    pub is_published: bool,
}

/// Of Secrets in etcd.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Encryption {
    /// In base64, the oldest first. Earlier ones are kept for the sake of earlier snapshots.
    pub keys: Vec<String>,
    /// The place of the key that Secrets are written with. With none, they are written in clear.
    pub in_use: Option<usize>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Schedule {
    pub every_minutes: u32,
    pub keep: usize,
    pub folder: PathBuf,
    /// The operator's public key for age.
    pub recipient: String,
    pub s3: Option<s3::Store>,
}

impl ControlPlaneConfig {
    pub fn trusted(&self) -> Trusted {
        self.overlap.iter().fold(self.authorities.public(), |own, overlap| own.and(&overlap.others))
    }

    /// The authority by which hosts and pods are to know the API server.
    pub fn published(&self) -> &str {
        let overlap = self.overlap.as_ref().filter(|overlap| overlap.is_published);
        overlap.map_or(&self.authorities.cluster.certificate, |overlap| &overlap.others.cluster)
    }

    /// What it has that a manager before [`REVISION`] 2 would pass over in silence.
    pub fn novelties(&self) -> Vec<&'static str> {
        let all = [
            (self.encryption.is_some(), "encrypted Secrets"),
            (self.settings.pod_security.is_some(), "pod_security"),
            (self.settings.audit, "audit"),
            (!self.files.is_empty(), "files"),
            (self.snapshots.is_some(), "snapshots"),
        ];
        all.into_iter().filter(|(is_there, _)| *is_there).map(|(_, name)| name).collect()
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Health {
    Healthy,
    /// It answers, but takes no writes.
    Full,
    #[default]
    Down,
}

/// How one host's etcd stands.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MemberReport {
    pub health: Health,
    pub usage: Option<Usage>,
    /// The names of the scheduled snapshots in its folder, the newest last.
    pub snapshots: Vec<String>,
    /// When that was taken, in Unix seconds.
    pub last_snapshot: Option<u64>,
    pub snapshot_fault: Option<String>,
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
    /// Whether etcd takes no writes for want of room.
    pub is_full: bool,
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
