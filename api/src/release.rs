//! What the builder tells the agent: the files that it puts in the image, and the release that they belong to.

use serde::{Deserialize, Serialize};

use crate::config::Cluster;

/// In the initramfs: the [`Release`], as JSON.
pub const RELEASE_FILE: &str = "billet/release.json";
/// In the initramfs: the built-in site config, if there is one.
pub const CONFIG_FILE: &str = "billet/site.toml";
/// In the root: the pause image, as an OCI layout.
pub const PAUSE_LAYOUT: &str = "usr/share/billet/pause";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Release {
    pub version: String,
    pub kubernetes: String,
    /// The dm-verity root hash, and the number of blocks that it covers.
    pub root_hash: String,
    pub root_blocks: u64,
    /// When the inputs were pinned, in Unix seconds. No host's clock starts earlier.
    pub built: u64,
}

impl Release {
    /// Says so if this release's kubelet is newer than the cluster, which Kubernetes does not support.
    pub fn skew(&self, cluster: &Cluster) -> Option<String> {
        let theirs = cluster.kubernetes_version.as_deref()?;
        (minor_version(&self.kubernetes)? > minor_version(theirs)?).then(|| {
            format!("kubelet {} is newer than the cluster's {theirs}; build with `--kubernetes`", self.kubernetes)
        })
    }
}

/// The 34 of `1.34.3` or `v1.34.3`.
pub fn minor_version(version: &str) -> Option<u32> {
    version.strip_prefix('v').unwrap_or(version).strip_prefix("1.")?.split('.').next()?.parse().ok()
}
