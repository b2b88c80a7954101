//! TrustPolicies: whether hosts must attest, to which releases, and which machines need no review.

use serde::{Deserialize, Serialize};

use super::Digest;
use crate::name::HostName;

pub const KIND: &str = "TrustPolicy";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase")]
pub struct Policy {
    /// Whether hosts must attest. The strictest of all TrustPolicies counts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attestation: Option<Mode>,
    /// What `billet trust sign` has predicted.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[cfg_attr(feature = "schema", schemars(length(max = 256)))]
    pub releases: Vec<Reference>,
    /// Machines that the server approves once they have attested. See `billet install --admit-listed`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[cfg_attr(feature = "schema", schemars(length(max = 5000)))]
    #[cfg_attr(feature = "schema", schemars(extend("x-kubernetes-list-type" = "map")))]
    #[cfg_attr(feature = "schema", schemars(extend("x-kubernetes-list-map-keys" = ["name"])))]
    pub machines: Vec<Machine>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    Off,
    Report,
    Require,
}

/// What `billet trust sign` predicts for a release.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Reference {
    #[cfg_attr(feature = "schema", schemars(length(max = 128)))]
    pub name: String,
    /// For each of its kernel images, as the kernel starts.
    #[cfg_attr(feature = "schema", schemars(length(max = 16), inner(pattern("^[0-9a-fA-F]{64}$"))))]
    pub pcr11: Vec<Digest>,
    /// The hashes of the certificates by which firmware may have verified what it ran.
    #[cfg_attr(feature = "schema", schemars(length(max = 16), inner(pattern("^[0-9a-fA-F]{64}$"))))]
    pub authorities: Vec<Digest>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct Machine {
    /// The SHA-256 hash of the TPM's RSA-2048 endorsement key, as a SubjectPublicKeyInfo in DER.
    #[cfg_attr(feature = "schema", schemars(pattern("^(sha256:|0x)?([0-9a-fA-F]{2}:?){32}$")))]
    pub endorsement_key: Digest,
    #[cfg_attr(feature = "schema", schemars(length(max = 63), pattern(crate::name::PATTERN)))]
    pub name: HostName,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(length(max = 63), pattern(crate::name::PATTERN)))]
    pub instance_group: Option<HostName>,
}
