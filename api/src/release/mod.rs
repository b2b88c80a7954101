//! What the builder tells the agent: the files that it puts in the image, and the release that they belong to.

pub mod signed;
pub mod update;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::arch::Arch;
use crate::config::Cluster;
use crate::version::{self, Version, Versions};

/// In the initramfs: the [`Release`], as JSON.
pub const RELEASE_FILE: &str = "billet/release.json";
/// In the initramfs: the built-in site config, if there is one.
pub const CONFIG_FILE: &str = "billet/site.toml";
/// In the initramfs of the ISO and of a netboot: the [`Medium`], as JSON.
pub const MEDIUM_FILE: &str = "billet/medium.json";
pub const NO_KUBERNETES: &str = "none";
/// On the kernel's command line of an image for amd64, unless the site names a console.
pub const DEFAULT_CONSOLE: &str = "console=ttyS0,115200";
/// In the root: systemd-boot, for a host that installs itself.
pub const BOOT_LOADER: &str = "usr/share/billet/boot-loader.efi";
/// In the root: the pause image, as an OCI layout.
pub const PAUSE_LAYOUT: &str = "usr/share/billet/pause";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Release {
    /// Billet's own.
    pub version: String,
    /// The operator's version for this image, if they gave one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<Version>,
    /// Its version, or [`NO_KUBERNETES`].
    pub kubernetes: String,
    #[serde(default, skip_serializing_if = "Arch::is_default")]
    pub architecture: Arch,
    /// The dm-verity root hash, and the number of blocks that it covers.
    pub root_hash: String,
    pub root_blocks: u64,
    /// When the inputs were pinned, in Unix seconds. No host's clock starts earlier.
    pub built: u64,
    /// Where the [`Preload`] is, as JSON, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preload: Option<Extent>,
    /// Where the file system with the site's `[image]` additions is, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub extension: Option<Extent>,
    /// Whether it has what a control plane needs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub control_plane: bool,
}

/// What a host that runs from memory fetches from where it was started.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Medium {
    pub is_iso: bool,
    pub root: Blob,
    /// The UKI that an installed disk boots.
    pub disk_uki: Blob,
}

/// A file that has its hash in its name, so that releases can share a folder.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    pub name: String,
    pub sha256: String,
    pub size: u64,
}

impl Blob {
    /// How the names of a root and of a disk's UKI start and end.
    pub const ROOT: [&str; 2] = ["root-", ".erofs"];
    pub const DISK_UKI: [&str; 2] = ["disk-", ".efi"];

    pub fn new([start, end]: [&str; 2], sha256: String, size: u64) -> Self {
        Self { name: format!("{start}{sha256}{end}"), sha256, size }
    }

    /// The hash in the name of a file, if that is a blob's.
    pub fn hash_in(name: &str) -> Option<&str> {
        let inner = |[start, end]: [&str; 2]| name.strip_prefix(start)?.strip_suffix(end);
        let hash = inner(Self::ROOT).or_else(|| inner(Self::DISK_UKI))?;
        (hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(hash)
    }
}

/// Bytes of the verified root device that lie behind its file system.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub offset: u64,
    pub size: u64,
}

/// The container images that were built in.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Preload {
    /// From `REGISTRY/REPOSITORY:TAG`, or `REGISTRY/REPOSITORY@DIGEST` for an image with no tag, to a digest.
    pub images: BTreeMap<String, String>,
    /// By digest.
    pub blobs: BTreeMap<String, Extent>,
    /// Of the blobs that are manifests.
    pub media_types: BTreeMap<String, String>,
}

/// The registry of an image whose name has none, and the host that serves it.
pub const DEFAULT_REGISTRY: (&str, &str) = ("docker.io", "registry-1.docker.io");

impl Release {
    pub fn has_kubernetes(&self) -> bool {
        self.kubernetes != NO_KUBERNETES
    }

    /// An image that has no name of its own goes by Billet's version.
    pub fn versions(&self) -> Result<Versions, String> {
        let billet: Version = self.version.parse()?;
        let release = self.name.clone().unwrap_or_else(|| billet.clone());
        Ok(Versions {
            release,
            billet,
            kubernetes: self.kubernetes.parse().ok(),
            control_plane: self.control_plane,
            architecture: self.architecture,
            without_kubernetes: !self.has_kubernetes(),
        })
    }

    /// Says so if this release's kubelet does not suit the version that the config gives for the cluster.
    pub fn skew(&self, cluster: &Cluster) -> Option<String> {
        let theirs = cluster.kubernetes_version.as_deref()?.parse().ok()?;
        let broken = version::check_skew(&self.kubernetes.parse().ok()?, &theirs).err()?;
        Some(format!("{broken}, or build with `--kubernetes`"))
    }
}
