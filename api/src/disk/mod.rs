//! Which disk a host may write to. A host and `billet disk explain` both decide here.

mod choice;
pub mod links;
pub mod lsblk;
pub mod mirror;
mod preview;
pub mod volumes;

use std::fmt;

pub use self::choice::{Choice, choose, homes};
pub use self::preview::{Preview, preview};

/// The smallest disk that Billet's layout fits on.
pub const MIN_SIZE: u64 = 3714 << 20;
/// The partitions of that layout, each with the MiB at which it starts.
pub const LAYOUT: [(&str, u64); 6] = [
    ("BILLET-ESP", 1),
    ("BILLET-ROOT-A", 513),
    ("BILLET-ROOT-B", 1537),
    ("BILLET-STATE", 2561),
    ("BILLET-STATE-B", 2625),
    ("BILLET-DATA", 2689),
];

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Drive {
    /// Such as `/dev/sda`.
    pub path: String,
    pub size: u64,
    pub model: String,
    pub serial: String,
    pub wwn: String,
    /// As lsblk names it: `nvme`, `sata`, `sas`, `usb`, `virtio`, `mmc`.
    pub transport: String,
    /// Its names in `/dev/disk/by-id`.
    pub ids: Vec<String>,
    pub removable: bool,
    pub read_only: bool,
    /// Whether the whole disk is an ISO 9660 volume. Billet starts from no other medium.
    pub boot_medium: bool,
    /// Whether the host cannot tell that the disk was there when it first met `install.wipe`, or its volumes.
    pub added_later: bool,
    pub contents: Contents,
    /// All that it has, if any of them is of a volume.
    pub partitions: Vec<volumes::Partition>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Contents {
    #[default]
    Blank,
    /// Billet's image, never booted, and so with no key.
    Image,
    /// Billet's STATE and DATA, with nothing to boot.
    Identity,
    Installed,
    /// With a few words on what it is.
    Foreign(String),
}

impl Drive {
    /// Whether a host's key may be on it.
    pub fn has_state(&self) -> bool {
        matches!(self.contents, Contents::Identity | Contents::Installed)
    }

    pub fn is_foreign(&self) -> bool {
        matches!(self.contents, Contents::Foreign(_))
    }

    /// Whether these are one path, or two paths to one disk.
    ///
    /// Different disks can share a made-up WWN, the volumes of a RAID controller a serial number, and USB bridges
    /// both. So all must agree, on a transport that can have several paths.
    pub fn is_same_disk(&self, other: &Self) -> bool {
        self.path == other.path || (self.looks_like(other) && self.may_have_paths())
    }

    /// Whether another path to it could be told for one.
    pub fn may_have_paths(&self) -> bool {
        self.looks_like(self) && !is_placeholder(&self.wwn) && !self.serial.is_empty()
    }

    /// Whether nothing tells the two apart. A path that cannot be read says nothing of the contents.
    fn looks_like(&self, other: &Self) -> bool {
        (self.size, &self.wwn, &self.serial, &self.model) == (other.size, &other.wwn, &other.serial, &other.model)
            && [self, other].iter().all(|drive| matches!(drive.transport.as_str(), "sas" | "fc" | "iscsi" | ""))
            && (self.contents == other.contents || self.read_only || other.read_only)
    }
}

/// Of several paths to a disk, keeps the one that the kernel found first.
pub fn one_path_each(drives: Vec<&Drive>) -> Vec<&Drive> {
    let is_before = |a: &Drive, b: &Drive| (a.path.len(), &a.path) < (b.path.len(), &b.path);
    let is_first = |drive: &&Drive| !drives.iter().any(|other| is_before(other, drive) && other.is_same_disk(drive));
    drives.iter().copied().filter(is_first).collect()
}

/// Whether the kernel's name is that of a device to install on, and not of memory, a drive or a network volume.
pub fn is_disk(name: &str) -> bool {
    let is_boot_area = name.starts_with("mmcblk") && (name.contains("boot") || name.contains("rpmb"));
    !is_boot_area
        && !["fd", "loop", "nbd", "pmem", "ram", "rbd", "sr", "zram"].iter().any(|start| name.starts_with(start))
}

/// Whether a WWN or serial number is one that makers fill in when they have none: zeros after at most one digit of
/// format, or all ones.
fn is_placeholder(id: &str) -> bool {
    let id = bare_wwn(id);
    id.is_empty() || (id.len() >= 4 && (id.bytes().skip(1).all(|c| c == b'0') || id.bytes().all(|c| c == b'f')))
}

/// Tools differ in case, and in whether they show spaces as underscores.
fn fold(text: &str) -> String {
    text.replace('_', " ").split_whitespace().collect::<Vec<&str>>().join(" ").to_lowercase()
}

/// lsblk writes `0x5000...` where the kernel writes `naa.5000...`.
fn bare_wwn(text: &str) -> String {
    let text = text.trim().to_lowercase();
    ["wwn-", "nvme-", "0x", "naa.", "eui."].iter().fold(&*text, |rest, start| rest.trim_start_matches(start)).into()
}

impl fmt::Display for Contents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Blank => "blank",
            Self::Image => "a Billet image that was never booted",
            Self::Identity => "a Billet host's key and data",
            Self::Installed => "an installed Billet host, with its key",
            Self::Foreign(what) => what,
        })
    }
}

impl fmt::Display for Drive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:.1} GB", self.path, self.size as f64 / 1e9)?;
        for (key, value) in [("", &self.transport), ("", &self.model), ("serial ", &self.serial), ("wwn ", &self.wwn)] {
            if !value.is_empty() {
                write!(f, ", {key}{value}")?;
            }
        }
        write!(f, "; {})", self.contents)
    }
}
