//! What a host that starts from the network or the ISO does with its disks.

use serde::Deserialize;

use super::check::{Fault, require};
use super::{Mirror, Size};

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Install {
    pub mode: Option<InstallMode>,
    pub disk: Option<DiskSelector>,
    /// Whether the chosen disk may hold data that is not Billet's.
    pub wipe: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum InstallMode {
    /// No disk is touched.
    Ram,
    /// The root stays in memory, and a disk keeps STATE and DATA.
    Identity,
    /// The whole system goes on a disk.
    Disk,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct DiskSelector {
    pub serial: Option<String>,
    pub wwn: Option<String>,
    pub model: Option<String>,
    pub path: Option<String>,
    pub transport: Option<String>,
    pub min_size: Option<Size>,
    pub max_size: Option<Size>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Netboot {
    /// Where the `netboot` folder is served.
    pub url: Option<Mirror>,
}

impl Install {
    /// Naming a disk asks for an install, and so does starting the ISO.
    pub fn mode(&self, from_iso: bool) -> InstallMode {
        self.mode.unwrap_or(if from_iso || self.disk.is_some() { InstallMode::Disk } else { InstallMode::Identity })
    }

    pub(super) fn check(&self) -> Result<(), Fault> {
        let Some(disk) = &self.disk else { return Ok(()) };
        for (key, pattern) in disk.patterns() {
            require(!pattern.trim().is_empty(), format!("install.disk.{key}"), || "the pattern is empty".into())?;
            require(pattern.len() <= 256, format!("install.disk.{key}"), || "the limit is 256 characters".into())?;
        }
        let in_order = disk.min_size.zip(disk.max_size).is_none_or(|(min, max)| min <= max);
        require(in_order, "install.disk.min_size", || "is larger than max_size".into())
    }
}

impl DiskSelector {
    /// The patterns that are given, each with its key.
    pub fn patterns(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let Self { serial, wwn, model, path, transport, .. } = self;
        let all = [("serial", serial), ("wwn", wwn), ("model", model), ("path", path), ("transport", transport)];
        all.into_iter().filter_map(|(key, pattern)| Some((key, pattern.as_deref()?)))
    }
}

impl Netboot {
    pub(super) fn check(&self) -> Result<(), Fault> {
        require(self.url.as_ref().is_none_or(|url| url.to_string().starts_with("http://")), "netboot.url", || {
            "a host fetches by http:// only; it has no clock yet, and checks the root by its hash".into()
        })
    }
}
