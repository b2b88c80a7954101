//! The rules by which one of a machine's disks is chosen, and may be erased.

use wildmatch::WildMatch;

use super::{Contents, Drive, MIN_SIZE, bare_wwn, fold, is_placeholder, one_path_each};
use crate::config::{BY_ID, DiskSelector, Install};
use crate::text;

/// What came of looking at a machine's disks.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Choice<'a> {
    /// The disk, or why there is none.
    pub disk: Result<&'a Drive, String>,
    /// Every disk, with what counts for or against it.
    pub verdicts: Vec<(&'a Drive, String)>,
}

impl Drive {
    pub(super) fn matches(&self, key: &str, pattern: &str) -> bool {
        let compare = |pattern: &str, value: &str, tidy: fn(&str) -> String| {
            // Not even `*` matches what a disk does not tell.
            !value.trim().is_empty() && WildMatch::new(&tidy(pattern)).matches(&tidy(value))
        };
        match key {
            "serial" => compare(pattern, &self.serial, fold),
            "wwn" => compare(pattern, &self.wwn, bare_wwn),
            "model" => compare(pattern, &self.model, fold),
            "transport" => compare(pattern, &self.transport, fold),
            _ => match pattern.trim().strip_prefix(BY_ID) {
                Some(pattern) => self.ids.iter().any(|id| compare(pattern, id, fold)),
                None => compare(pattern, &self.path, |path| path.trim().trim_start_matches("/dev/").into()),
            },
        }
    }

    /// The first key of the selector that the disk does not match.
    pub(super) fn mismatch(&self, selector: &DiskSelector) -> Option<&'static str> {
        let small = selector.min_size.filter(|min| self.size < min.0).map(|_| "min_size");
        let large = selector.max_size.filter(|max| self.size > max.0).map(|_| "max_size");
        selector.patterns().find(|(key, pattern)| !self.matches(key, pattern)).map(|(key, _)| key).or(small).or(large)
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

    /// The kernel also calls a disk in a hot-swap bay removable.
    pub(super) fn is_portable(&self) -> bool {
        match self.transport.as_str() {
            "usb" => true,
            "sata" | "sas" | "nvme" | "fc" | "iscsi" => false,
            _ => self.removable,
        }
    }

    fn objection(&self, selector: &DiskSelector) -> Option<String> {
        let is_loose = self.is_portable() && selector.patterns().next().is_none();
        self.bar()
            .or_else(|| self.mismatch(selector).map(|key| format!("it does not match install.disk.{key}")))
            .or((is_loose && !self.has_state()).then(|| "it is removable, and install.disk does not name it".into()))
    }
}

impl DiskSelector {
    /// The patterns for what belongs to a disk wherever it is plugged in.
    fn identifiers(&self) -> impl Iterator<Item = &str> {
        let by_id = self.path.as_deref().and_then(|path| path.trim().strip_prefix(BY_ID));
        [self.serial.as_deref(), self.wwn.as_deref(), by_id].into_iter().flatten()
    }

    /// Whether it names one disk, which no disk that comes later can be taken for.
    pub fn names_one_disk(&self) -> bool {
        self.identifiers().any(|id| !id.contains(['*', '?']) && !is_placeholder(id))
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
    one_path_each(homes)
}

/// A disk that has the host's key stays in use, unless a serial number or WWN names another. A pattern can move the
/// host to an empty disk, but not to one with data, which may have been added since.
fn candidates<'a>(install: &Install, selector: &DiskSelector, drives: &'a [Drive]) -> Vec<&'a Drive> {
    let mut fitting = one_path_each(drives.iter().filter(|drive| drive.objection(selector).is_none()).collect());
    // Of two disks, one is left for the mirror. If either could be, that is the larger.
    if let (Some(mirror), [_, _]) = (&install.mirror, &fitting[..])
        && let Some(left) = fitting.iter().copied().filter(|drive| drive.fits(mirror)).max_by_key(|drive| drive.size)
    {
        fitting.retain(|drive| *drive != left);
    }
    let homes = homes(install, drives);
    let may_move = selector.names_one_disk()
        || (selector.identifiers().next().is_some() && !fitting.iter().any(|d| d.is_foreign()));
    let names_another = may_move && !fitting.is_empty() && !homes.iter().any(|home| fitting.contains(home));
    if homes.is_empty() || names_another { fitting } else { homes }
}

/// The one disk that fits.
pub fn choose<'a>(install: &Install, drives: &'a [Drive]) -> Choice<'a> {
    let selector = install.disk.clone().unwrap_or_default();
    let fitting = candidates(install, &selector, drives);
    let disk = match fitting[..] {
        [] if drives.is_empty() => Err("the machine has no disk".into()),
        [] => Err("no disk fits".into()),
        [Drive { path, contents: Contents::Foreign(what), .. }] if !install.wipe => {
            Err(format!("{path} holds data that is not Billet's ({what}); set install.wipe = true to erase it"))
        }
        [Drive { path, contents: Contents::Foreign(what), added_later: true, .. }] if !selector.names_one_disk() => {
            Err(format!(
                "{path} holds data ({what}) that may have come after install.wipe was set; to erase it, give its whole \
                 serial or wwn in install.disk"
            ))
        }
        [only] => Ok(only),
        _ => Err(format!(
            "several disks fit ({}); name one with install.disk, by serial or wwn",
            text::list(fitting.iter().map(|drive| &drive.path))
        )),
    };
    let verdict = |drive: &'a Drive| match &disk {
        _ if !fitting.contains(&drive) => match fitting.iter().find(|other| other.is_same_disk(drive)) {
            Some(other) => format!("it is another path to {}", other.path),
            None if install.mirror.as_ref().is_some_and(|mirror| drive.fits(mirror)) => "it fits install.mirror".into(),
            None => drive.objection(&selector).unwrap_or_else(|| "another disk holds the host's key".into()),
        },
        Err(_) => "it fits".into(),
        Ok(_) if drive.is_foreign() => "chosen, and will be erased".into(),
        Ok(_) if drive.has_state() => "chosen; its key and data are kept".into(),
        Ok(_) => "chosen".into(),
    };
    Choice { verdicts: drives.iter().map(|drive| (drive, verdict(drive))).collect(), disk }
}
