//! One pinned input: where it is, and its hash.

use billet_api::version::Version;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pin {
    pub archive: Archive,
    /// Debian's, if it is not that of the lock file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suite: Option<String>,
    pub package: String,
    pub version: String,
    /// Relative to the top of the archive, whose address comes from the machine that builds.
    pub path: String,
    pub sha256: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Archive {
    Debian,
    DebianSecurity,
    CondaForge,
    /// Kubernetes's own downloads.
    Kubernetes,
    /// Other projects' releases.
    Github,
    /// A file or URL given with `--input`.
    User,
}

impl Pin {
    /// The project's own version, without what a packager has added.
    pub(super) fn upstream_version(&self) -> Option<Version> {
        self.version.rsplit(':').next()?.split(['+', '~', '-']).next()?.parse().ok()
    }
}

impl Archive {
    pub(crate) fn is_official(self) -> bool {
        matches!(self, Self::Kubernetes | Self::Github)
    }

    pub(super) fn is_debian(self) -> bool {
        matches!(self, Self::Debian | Self::DebianSecurity)
    }
}
