//! One pinned input: where it is, and its hash.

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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Archive {
    Debian,
    DebianSecurity,
    CondaForge,
    /// A file or URL given with `--input`.
    User,
}

impl Archive {
    pub(super) fn is_debian(self) -> bool {
        matches!(self, Self::Debian | Self::DebianSecurity)
    }
}
