//! What a host does to its machine: to the disks, if it starts from the network or the ISO, and to the firmware.

use serde::Deserialize;
use wildmatch::WildMatch;

use super::fault::{Fault, require};
use super::{Mirror, Size};
use crate::trust::KeyEnrolment;

pub const BY_ID: &str = "/dev/disk/by-id/";

const TRANSPORTS: [&str; 8] = ["nvme", "sata", "sas", "usb", "mmc", "virtio", "fc", "iscsi"];

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Install {
    pub mode: Option<InstallMode>,
    pub disk: Option<DiskSelector>,
    /// The disk that joins the system disk's mirror whenever that lacks one.
    pub mirror: Option<DiskSelector>,
    /// Whether the chosen disk may hold data that is not Billet's.
    pub wipe: bool,
    /// Whether to leave the firmware's boot order as it is, and name the disk only for the next boot.
    pub keep_boot_order: bool,
    /// When a signed image gives its Secure Boot keys to firmware in setup mode.
    pub secure_boot: Option<KeyEnrolment>,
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
        let names_a_disk = self.selectors().next().is_some();
        self.mode.unwrap_or(if from_iso || names_a_disk { InstallMode::Disk } else { InstallMode::Identity })
    }

    pub(super) fn check(&self) -> Result<(), Fault> {
        self.selectors().try_for_each(|(key, disk)| disk.check(key))
    }

    fn selectors(&self) -> impl Iterator<Item = (&str, &DiskSelector)> {
        let all = [("install.disk", &self.disk), ("install.mirror", &self.mirror)];
        all.into_iter().filter_map(|(key, selector)| Some((key, selector.as_ref()?)))
    }

    /// Refuses a selector that no disk can match. Only the operator's tools do: a host that has been given one must
    /// not lose the rest of its config.
    pub fn check_selector(&self) -> Result<(), Fault> {
        self.selectors().try_for_each(|(key, disk)| disk.check_can_match(key))
    }
}

/// As `sda1`, `nvme0n1p1` and `wwn-0x5000-part1` are.
fn is_partition(name: &str) -> bool {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let starts = |starts: &[&str]| starts.iter().any(|start| stem.starts_with(start));
    let is_numbered = starts(&["sd", "vd", "xvd"]) || (starts(&["nvme", "mmcblk"]) && stem.ends_with('p'));
    stem != name && (stem.ends_with("-part") || (is_numbered && !stem.contains('-')))
}

impl DiskSelector {
    /// The patterns that are given, each with its key.
    pub fn patterns(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let Self { serial, wwn, model, path, transport, .. } = self;
        let all = [("serial", serial), ("wwn", wwn), ("model", model), ("path", path), ("transport", transport)];
        all.into_iter().filter_map(|(key, pattern)| Some((key, pattern.as_deref()?)))
    }

    /// `at` is the selector's own field.
    pub(super) fn check(&self, at: &str) -> Result<(), Fault> {
        for (key, pattern) in self.patterns() {
            require(!pattern.trim().is_empty(), format!("{at}.{key}"), || "the pattern is empty".into())?;
            require(pattern.len() <= 256, format!("{at}.{key}"), || "the limit is 256 characters".into())?;
        }
        let in_order = self.min_size.zip(self.max_size).is_none_or(|(min, max)| min <= max);
        require(in_order, format!("{at}.min_size"), || "is larger than max_size".into())
    }

    pub(super) fn check_can_match(&self, at: &str) -> Result<(), Fault> {
        if let Some(pattern) = &self.transport {
            let pattern = WildMatch::new(&pattern.trim().to_lowercase());
            require(TRANSPORTS.iter().any(|name| pattern.matches(name)), format!("{at}.transport"), || {
                format!("expected one of {}", crate::text::list(TRANSPORTS))
            })?;
        }
        let Some(path) = self.path.as_deref().map(str::trim) else { return Ok(()) };
        let name = path.strip_prefix(BY_ID).unwrap_or_else(|| path.trim_start_matches("/dev/"));
        require(!name.contains('/'), format!("{at}.path"), || format!("expected /dev/NAME or {BY_ID}NAME"))?;
        require(!is_partition(name), format!("{at}.path"), || "this is a partition; give its whole disk".into())
    }
}

impl Netboot {
    pub(super) fn check(&self) -> Result<(), Fault> {
        require(self.url.as_ref().is_none_or(|url| url.to_string().starts_with("http://")), "netboot.url", || {
            "a host fetches by http:// only; it has no clock yet, and checks the root by its hash".into()
        })
    }
}
