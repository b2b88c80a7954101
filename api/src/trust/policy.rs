//! TrustPolicies: whether hosts must attest, to which releases, and which machines need no review.

use serde::{Deserialize, Serialize};

use super::Digest;
use crate::name::HostName;

pub const KIND: &str = "TrustPolicy";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Policy {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attestation: Option<Mode>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub releases: Vec<Reference>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub machines: Vec<Machine>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    Off,
    Report,
    Require,
}

/// What `billet trust sign` predicts for a release.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reference {
    pub name: String,
    /// For each of its kernel images, as the kernel starts.
    pub pcr11: Vec<Digest>,
    /// The hashes of the certificates by which firmware may have verified what it ran.
    pub authorities: Vec<Digest>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Machine {
    pub endorsement_key: Digest,
    pub name: HostName,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance_group: Option<HostName>,
}
