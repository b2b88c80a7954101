//! Which disk a host may write to. A host and `billet disk explain` both decide here.

pub mod lsblk;

use std::fmt;

use wildmatch::WildMatch;

use crate::config::{DiskSelector, Install};
use crate::text;

/// The smallest disk that Billet's layout fits on.
pub const MIN_SIZE: u64 = 3714 << 20;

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
    pub removable: bool,
    pub read_only: bool,
    pub boot_medium: bool,
    pub contents: Contents,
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

/// What came of looking at a machine's disks.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Choice<'a> {
    /// The disk, or why there is none.
    pub disk: Result<&'a Drive, String>,
    /// Every disk, with what counts for or against it.
    pub verdicts: Vec<(&'a Drive, String)>,
}

impl Drive {
    /// Whether a host's key may be on it.
    pub fn has_state(&self) -> bool {
        matches!(self.contents, Contents::Identity | Contents::Installed)
    }

    /// The first key of the selector that the disk does not match.
    fn mismatch(&self, selector: &DiskSelector) -> Option<&'static str> {
        let fails = |(key, pattern): &(&str, &str)| {
            let (value, tidy): (&str, fn(&str) -> String) = match *key {
                "serial" => (&self.serial, fold),
                "wwn" => (&self.wwn, bare_wwn),
                "model" => (&self.model, fold),
                "transport" => (&self.transport, fold),
                _ => (&self.path, |path| path.trim().trim_start_matches("/dev/").into()),
            };
            // Not even `*` matches what a disk does not tell.
            value.trim().is_empty() || !WildMatch::new(&tidy(pattern)).matches(&tidy(value))
        };
        let small = selector.min_size.filter(|min| self.size < min.0).map(|_| "min_size");
        let large = selector.max_size.filter(|max| self.size > max.0).map(|_| "max_size");
        selector.patterns().find(fails).map(|(key, _)| key).or(small).or(large)
    }

    /// Why the disk is out of the question, whatever the selector says.
    fn bar(&self) -> Option<String> {
        if self.boot_medium {
            Some("it is the boot medium".into())
        } else if self.read_only {
            Some("it is read-only".into())
        } else {
            (self.size < MIN_SIZE).then(|| format!("it is smaller than the {} MiB that Billet needs", MIN_SIZE >> 20))
        }
    }

    fn objection(&self, selector: &DiskSelector) -> Option<String> {
        let is_loose = (self.removable || self.transport == "usb") && selector.patterns().next().is_none();
        self.bar()
            .or_else(|| self.mismatch(selector).map(|key| format!("it does not match install.disk.{key}")))
            .or((is_loose && !self.has_state()).then(|| "it is removable, and install.disk does not name it".into()))
    }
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

/// The disks that may hold this host's key. More than one is for a person to settle.
///
/// The selector only breaks a tie: names and sizes can come to mean another disk, and the key must still be found.
pub fn homes<'a>(install: &Install, drives: &'a [Drive]) -> Vec<&'a Drive> {
    let mut homes: Vec<&Drive> = drives.iter().filter(|drive| drive.has_state() && drive.bar().is_none()).collect();
    let is_selected = |drive: &&Drive| install.disk.as_ref().is_some_and(|selector| drive.mismatch(selector).is_none());
    let is_installed = |drive: &&Drive| drive.contents == Contents::Installed;
    for preferred in [&is_selected as &dyn Fn(&&Drive) -> bool, &is_installed] {
        if homes.iter().any(preferred) {
            homes.retain(preferred);
        }
    }
    homes
}

/// The one disk that fits. A disk that has the host's key stays in use, unless a serial number or WWN names another.
pub fn choose<'a>(install: &Install, drives: &'a [Drive]) -> Choice<'a> {
    let selector = install.disk.clone().unwrap_or_default();
    let mut fitting: Vec<&Drive> = drives.iter().filter(|drive| drive.objection(&selector).is_none()).collect();
    let homes = homes(install, drives);
    let names_another = (selector.serial.is_some() || selector.wwn.is_some())
        && !fitting.is_empty()
        && !homes.iter().any(|home| fitting.contains(home));
    let stays = !homes.is_empty() && !names_another;
    if stays {
        fitting = homes;
    }
    let disk = match fitting[..] {
        [] if drives.is_empty() => Err("the machine has no disk".into()),
        [] => Err("no disk fits".into()),
        [Drive { path, contents: Contents::Foreign(what), .. }] if !install.wipe => {
            Err(format!("{path} holds data that is not Billet's ({what}); set install.wipe = true to erase it"))
        }
        [only] => Ok(only),
        _ => Err(format!(
            "several disks fit ({}); name one with install.disk, by serial or wwn",
            text::list(fitting.iter().map(|drive| &drive.path))
        )),
    };
    let verdict = |drive: &'a Drive| match (&disk, &drive.contents) {
        _ if !fitting.contains(&drive) => {
            drive.objection(&selector).unwrap_or_else(|| "another disk holds the host's key".into())
        }
        (Err(_), _) => "it fits".into(),
        (Ok(_), Contents::Foreign(_)) => "chosen, and will be erased".into(),
        (Ok(_), _) if drive.has_state() => "chosen; its key and data are kept".into(),
        (Ok(_), _) => "chosen".into(),
    };
    Choice { verdicts: drives.iter().map(|drive| (drive, verdict(drive))).collect(), disk }
}
