//! The host's choice, foreseen from what lsblk shows. That can be less than the host will see, so a disk counts as
//! left alone only if no value of the missing facts would have it chosen.

use super::{Choice, Contents, Drive, bare_wwn, choose, fold};
use crate::config::{BY_ID, DiskSelector, Install, InstallMode};

pub struct Preview<'a> {
    pub choice: Choice<'a>,
    /// Disks that are not chosen on these facts, and that the host may still choose. Their verdicts say why.
    pub uncertain: Vec<&'a Drive>,
}

pub fn preview<'a>(install: &Install, drives: &'a [Drive]) -> Preview<'a> {
    if install.mode == Some(InstallMode::Ram) {
        let verdicts = drives.iter().map(|drive| (drive, "it is left alone".into())).collect();
        let choice = Choice { disk: Err("install.mode is \"ram\"".into()), verdicts };
        return Preview { choice, uncertain: Vec::new() };
    }
    let mut choice = choose(install, drives);
    let chosen = choice.disk.as_ref().ok().copied();
    let mut uncertain = Vec::new();
    for (index, (drive, verdict)) in choice.verdicts.iter_mut().enumerate() {
        if chosen.is_some_and(|chosen| chosen.is_same_disk(drive)) {
            if chosen == Some(drive) && drive.contents == Contents::Blank && install.wipe {
                *verdict += ", and anything on it that lsblk does not know will be erased";
            }
        } else if let Some(cause) = doubt(install, drives, index) {
            let fate = if install.wipe { "choose and erase" } else { "choose" };
            *verdict += &format!(", but {cause}, so the host may {fate} it");
            uncertain.push(*drive);
        }
    }
    Preview { choice, uncertain }
}

/// What lsblk leaves open about one disk, if the host could choose that disk because of it.
fn doubt(install: &Install, drives: &[Drive], index: usize) -> Option<String> {
    let selector = install.disk.clone().unwrap_or_default();
    let mut others = drives.to_vec();
    let mut drive = others.remove(index);
    let mut causes = Vec::new();
    // These two are about how disks stand to each other, and are worth a word only where data is at stake.
    if install.wipe && drop_possible_paths(&drive, &mut others) {
        causes.push("lsblk does not show whether the disks like it are paths to it".into());
    }
    if install.wipe && assume_renamed(&selector, &mut drive, &mut others) {
        causes.push("the kernel's names for disks can change from boot to boot".into());
    }
    causes.extend(assume_matching(&selector, &mut drive).iter().map(|fact| format!("lsblk does not show its {fact}")));
    if causes.is_empty() {
        return None;
    }
    others.push(drive);
    let chosen = choose(install, &others).disk.ok()?;
    // A disk with a key is never erased.
    (Some(chosen) == others.last() && !chosen.has_state()).then(|| causes.join(" and "))
}

/// Gives the disk the selector's value for each fact that is missing or cut short, and returns their names.
fn assume_matching(selector: &DiskSelector, drive: &mut Drive) -> Vec<&'static str> {
    let lacks_ids = [&drive.serial, &drive.wwn, &drive.model].iter().any(|fact| fact.is_empty());
    let mut assumed = Vec::new();
    for (key, pattern) in selector.patterns() {
        if drive.matches(key, pattern) {
            continue;
        }
        // Without udev's help, and in older releases, lsblk cuts a model and a WWN after 16 characters.
        let is_open = |value: String, pattern: String| {
            value.is_empty() || (matches!(value.len(), 15 | 16) && pattern.starts_with(&value))
        };
        match (key, pattern.trim().strip_prefix(BY_ID)) {
            ("serial", _) if drive.serial.is_empty() => drive.serial = pattern.into(),
            ("transport", _) if drive.transport.is_empty() => drive.transport = pattern.into(),
            ("model", _) if is_open(fold(&drive.model), fold(pattern)) => drive.model = pattern.into(),
            ("wwn", _) if is_open(bare_wwn(&drive.wwn), bare_wwn(pattern)) => drive.wwn = pattern.into(),
            ("path", Some(id)) if lacks_ids => drive.ids.push(id.into()),
            _ => continue,
        }
        assumed.push(if key == "path" { "names in /dev/disk/by-id" } else { key });
    }
    assumed
}

/// Has the disk trade names with the one that `path` means, if the kernel names both from one series.
fn assume_renamed(selector: &DiskSelector, drive: &mut Drive, others: &mut [Drive]) -> bool {
    let series = |path: &str| {
        let name = path.trim().trim_start_matches("/dev/");
        ["sd", "vd", "xvd", "nvme", "mmcblk"].into_iter().find(|start| name.starts_with(start))
    };
    let Some(pattern) = &selector.path else { return false };
    if series(pattern).is_none() || series(pattern) != series(&drive.path) || drive.matches("path", pattern) {
        return false;
    }
    let own = std::mem::replace(&mut drive.path, pattern.clone());
    for other in others.iter_mut().filter(|other| other.matches("path", pattern)) {
        other.path.clone_from(&own);
    }
    true
}

/// Leaves out the disks that the host may find to be further paths to this one. Returns whether there were any.
fn drop_possible_paths(drive: &Drive, others: &mut Vec<Drive>) -> bool {
    let before = others.len();
    if drive.wwn.is_empty() || drive.serial.is_empty() {
        others.retain(|other| !drive.looks_like(other));
    }
    others.len() < before
}
