//! What a host and the server tell each other about updates, with each announcement and its answer.

use serde::{Deserialize, Serialize};

use crate::config::Mirror;
use crate::identity::PublicKey;
use crate::version::{Version, Versions};

/// Below this, `billet serve` answers GET with the files of its folder of releases.
pub const FILES: &str = "/v1/releases/";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Wanted {
    pub rollout: u64,
    pub release: Version,
    /// Where its folder is, unless that is at the server.
    pub url: Option<Mirror>,
    pub allow_downgrade: bool,
    /// A release that has failed is tried again only once this has changed.
    pub retry: u64,
    /// Whether to boot it, or only to fetch it.
    pub restart: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub running: Versions,
    /// What it waits for, if it is on trial.
    pub trial: Option<String>,
    /// What a rollback would bring back.
    pub previous: Option<Version>,
    /// The release keys that it trusts.
    #[serde(default)]
    pub keys: Vec<PublicKey>,
    /// Why it takes no updates at all.
    pub unable: Option<String>,
    pub work: Option<Work>,
    #[serde(default)]
    pub failed: Vec<Failure>,
    /// How etcd's members answer this host, if it is in a control plane.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub etcd: Option<EtcdHealth>,
    /// Stands for the cluster's authorities as it last took them from the server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub authorities: Option<crate::trust::Digest>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Work {
    /// As in the [`Wanted`] that it is for.
    pub rollout: u64,
    #[serde(flatten)]
    pub progress: Progress,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(tag = "state", rename_all = "kebab-case")]
pub enum Progress {
    Fetching {
        percent: u8,
    },
    /// It is in the idle slot, and verified.
    Staged,
    /// The host tries again by itself.
    Stuck {
        cause: String,
    },
    /// The same, but a signature, a hash or a version rule stands in the way.
    Refused {
        cause: String,
    },
    /// From a later release.
    #[serde(other)]
    Other,
}

/// A release that the host has gone back from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Failure {
    pub release: Version,
    /// As in the [`Wanted`] that it was tried for.
    pub retry: u64,
    pub cause: String,
}

impl Report {
    pub fn progress(&self, rollout: u64) -> Option<&Progress> {
        self.work.as_ref().filter(|work| work.rollout == rollout).map(|work| &work.progress)
    }
}

impl Failure {
    /// The one that stands in the way of an attempt.
    pub fn find<'a>(all: &'a [Self], release: &Version, retry: u64) -> Option<&'a Self> {
        all.iter().find(|failure| failure.release == *release && failure.retry == retry)
    }
}

/// How etcd's members answered one control-plane host.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct EtcdHealth {
    pub members: usize,
    /// The names of the members that are down.
    pub unhealthy: Vec<String>,
}
