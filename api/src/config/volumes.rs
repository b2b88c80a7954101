//! `[volumes]`: the disks, partitions, arrays and groups that a node keeps for its pods.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use super::fault::{Fault, require, within_limit};
use super::{Config, DiskSelector, Image, Set, Size};

/// Each volume appears here under its name, for as long as it is open.
pub const VOLUMES_FOLDER: &str = "/volumes";
/// The folders outside `/var` whose contents are kept on DATA.
pub const KEPT_FOLDERS: [&str; 8] =
    ["/home", "/media", "/mnt", "/opt", "/root", "/srv", "/usr/libexec/kubernetes", "/usr/local"];
/// What the host itself writes to, before any volume is open or without regard to one.
const OWN_FOLDERS: [&str; 8] = [
    "/opt/cni",
    "/var/lib/billet",
    "/var/lib/cni",
    "/var/lib/containerd",
    "/var/lib/etcd",
    "/var/lib/kubelet",
    "/var/log",
    "/var/run",
];
const MAX_VOLUMES: usize = 128;
const MAX_DISKS: usize = 64;
/// A partition's name has room for this many characters after its prefix.
const MAX_NAME: usize = 24;
/// Each level of RAID, with the fewest disks that it takes.
const LEVELS: [(u8, usize); 5] = [(0, 2), (1, 2), (5, 3), (6, 4), (10, 2)];

pub type Volumes = BTreeMap<String, Volume>;

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Volume {
    /// With neither this nor `disks`, the volume is a share of the system disk.
    pub disk: Option<DiskSelector>,
    /// A selector for each disk of an array or an LVM group.
    pub disks: Vec<DiskSelector>,
    /// How much to take of each disk, if not all.
    pub size: Option<Size>,
    /// The level of the md array that joins the disks.
    pub raid: Option<u8>,
    pub format: Format,
    /// A further path that leads to the volume, such as `/var/lib/longhorn`.
    pub link: Option<String>,
    /// Whether a new volume is encrypted if DATA is.
    pub encrypt: bool,
    /// Whether the disks may hold data that is not Billet's.
    pub wipe: bool,
    /// Volumes, no longer declared, that the disks may hold.
    pub wipe_volumes: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    Ext4,
    Xfs,
    /// A block device.
    Raw,
    /// A volume group with the volume's name.
    Lvm,
}

impl Default for Volume {
    fn default() -> Self {
        Self {
            disk: None,
            disks: Vec::new(),
            size: None,
            raid: None,
            format: Format::Ext4,
            link: None,
            encrypt: true,
            wipe: false,
            wipe_volumes: Vec::new(),
        }
    }
}

impl Format {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ext4 => "ext4",
            Self::Xfs => "xfs",
            Self::Raw => "raw",
            Self::Lvm => "lvm",
        }
    }

    pub fn min_size(self) -> u64 {
        // mkfs.xfs refuses less than 300 MiB, and headers come on top.
        if self == Self::Xfs { 320 << 20 } else { 32 << 20 }
    }
}

impl Volume {
    /// Each with its key within the volume's table.
    pub fn selectors(&self) -> Vec<(String, &DiskSelector)> {
        let several = self.disks.iter().enumerate().map(|(index, selector)| (format!("disks[{index}]"), selector));
        self.disk.iter().map(|selector| ("disk".into(), selector)).chain(several).collect()
    }

    pub fn is_share(&self) -> bool {
        self.disk.is_none() && self.disks.is_empty()
    }

    /// The sets that an image needs for it.
    pub fn sets(&self) -> Vec<Set> {
        let of_format = match self.format {
            Format::Xfs => Some(Set::Xfs),
            Format::Lvm => Some(Set::Lvm),
            Format::Ext4 | Format::Raw => None,
        };
        of_format.into_iter().chain(self.raid.map(|_| Set::Raid)).collect()
    }

    /// Such as "xfs on RAID 1".
    pub fn kind(&self) -> String {
        let base = match (self.raid, self.disks.len(), self.size) {
            _ if self.is_share() => "a share of the system disk".into(),
            (Some(level), ..) => format!("RAID {level}"),
            (None, 0 | 1, None) => "a disk".into(),
            (None, 0 | 1, Some(_)) => "a partition".into(),
            (None, count, _) => format!("{count} disks"),
        };
        format!("{} on {base}", self.format.name())
    }

    /// What holds of any part of a declaration.
    fn check(&self, at: &str) -> Result<(), Fault> {
        within_limit(&format!("{at}.disks"), self.disks.len(), MAX_DISKS)?;
        within_limit(&format!("{at}.wipe_volumes"), self.wipe_volumes.len(), MAX_VOLUMES)?;
        require(self.disk.is_none() || self.disks.is_empty(), format!("{at}.disks"), || {
            "give either disk or disks".into()
        })?;
        for (index, (key, selector)) in self.selectors().into_iter().enumerate() {
            let field = format!("{at}.{key}");
            selector.check(&field)?;
            selector.check_can_match(&field)?;
            require(!self.disks.iter().take(index).any(|other| other == selector), &field, || {
                "it is the same as an earlier one; each must fit one disk of its own".into()
            })?;
            require(selector.names_one_disk() || (!self.wipe && self.wipe_volumes.is_empty()), &field, || {
                "a disk that may be wiped must be named by its whole serial, wwn or path in /dev/disk/by-id".into()
            })?;
        }
        let least = self.format.min_size();
        require(self.size.is_none_or(|size| size.0 >= least), format!("{at}.size"), || {
            format!("the least for {} is {} MiB; give a unit, as in \"20GB\"", self.format.name(), least >> 20)
        })?;
        require(
            self.raid.is_none_or(|level| LEVELS.iter().any(|known| known.0 == level)),
            format!("{at}.raid"),
            || "expected one of 0, 1, 5, 6, 10".into(),
        )?;
        self.link.as_deref().map_or(Ok(()), check_link).map_err(|cause| (format!("{at}.link"), cause))
    }

    fn check_complete(&self, at: &str) -> Result<(), Fault> {
        if self.is_share() {
            require(self.size.is_some(), at, || "give a disk, or a size for a share of the system disk".into())?;
            require(!self.wipe && self.wipe_volumes.is_empty(), at, || "it has no disk to wipe".into())?;
            require(self.encrypt, format!("{at}.encrypt"), || "a share is part of DATA, and encrypted with it".into())?;
        }
        match LEVELS.iter().find(|(level, _)| Some(*level) == self.raid) {
            Some((level, fewest)) => require(self.disks.len() >= *fewest, format!("{at}.raid"), || {
                format!("RAID {level} takes at least {fewest} selectors in disks")
            })?,
            None => require(self.disks.len() < 2 || self.format == Format::Lvm, format!("{at}.disks"), || {
                "several disks need a level in raid, or format = \"lvm\"".into()
            })?,
        }
        let is_mounted = matches!(self.format, Format::Ext4 | Format::Xfs);
        require(self.link.is_none() || is_mounted, format!("{at}.link"), || "only a file system can have one".into())
    }
}

impl Config {
    /// With the sets that its volumes need, and with the modules, packages and files that all sets stand for.
    pub fn expanded_image(&self) -> Image {
        let mut image = self.image.clone();
        image.sets.extend(self.volumes.values().flat_map(Volume::sets));
        image.expanded()
    }
}

fn check_link(link: &str) -> Result<(), String> {
    let is_name = |part: &str| !matches!(part, "" | "." | "..") && part.len() < 256 && !part.contains(char::is_control);
    if !link.strip_prefix('/').is_some_and(|rest| rest.split('/').all(is_name)) || link.len() > 1024 {
        return Err(format!("{link:?} is not a full path such as /var/lib/longhorn, with no slash at its end"));
    }
    let is_below = |folder: &&str| link != *folder && Path::new(link).starts_with(folder);
    if !KEPT_FOLDERS.iter().chain(&["/var"]).any(is_below) {
        return Err(format!("it must lie below one of /var, {}", crate::text::list(KEPT_FOLDERS)));
    }
    match OWN_FOLDERS.iter().find(|own| are_nested(link, own)) {
        Some(own) => Err(format!("the host needs {own} on DATA")),
        None => Ok(()),
    }
}

fn are_nested(one: &str, other: &str) -> bool {
    Path::new(one).starts_with(other) || Path::new(other).starts_with(one)
}

pub(super) fn check(volumes: &Volumes) -> Result<(), Fault> {
    within_limit("volumes", volumes.len(), MAX_VOLUMES)?;
    for (name, volume) in volumes {
        let at = format!("volumes.{name}");
        let is_word = name.starts_with(|c: char| c.is_ascii_lowercase())
            && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
        require(is_word && name.len() <= MAX_NAME, &at, || {
            format!("a name has up to {MAX_NAME} small letters, digits and dashes, and starts with a letter")
        })?;
        volume.check(&at)?;
        if let Some(declared) = volume.wipe_volumes.iter().find(|other| volumes.contains_key(*other)) {
            return Err((format!("{at}.wipe_volumes"), format!("{declared} is still declared")));
        }
        for (other, earlier) in volumes.iter().take_while(|(other, _)| *other != name) {
            let links = volume.link.as_deref().zip(earlier.link.as_deref());
            require(links.is_none_or(|(own, theirs)| !are_nested(own, theirs)), format!("{at}.link"), || {
                format!("it overlaps the link of {other}")
            })?;
        }
    }
    Ok(())
}

/// For when all sources have been laid over each other.
pub(super) fn check_complete(volumes: &Volumes) -> Result<(), Fault> {
    volumes.iter().try_for_each(|(name, volume)| volume.check_complete(&format!("volumes.{name}")))
}
