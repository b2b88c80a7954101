//! One device for all paths to a disk. It uses one path at a time, and with none it fails as a disk would.

use std::fs::{self, File};

use anyhow::Result;
use billet_api::disk::Drive;
use billet_api::trust::Digest;
use billet_disk::layout::Table;

use crate::modules::Index;
use crate::{disks, files, mapper, scsi, volumes};

const PREFIX: &str = "billet-paths-";
const MAX_PATHS: usize = 32;

fn name(drive: &Drive) -> String {
    let facts = format!("{}\n{}\n{}", drive.wwn, drive.serial, drive.size);
    format!("{PREFIX}{:.16}", Digest::of(&[facts.as_bytes()]).to_string())
}

/// Whether a path may come long after the first. Such a disk gets the device even while it has one.
pub fn is_on_a_fabric(drive: &Drive) -> bool {
    ["fc", "sas"].contains(&&*drive.transport)
}

/// Returns the kernel's name for the device by which to use a disk, which for most is the disk's own.
pub fn open(drive: &Drive) -> Result<String> {
    if !drive.may_have_paths() {
        return Ok(disks::name(drive).into());
    }
    let name = name(drive);
    let device = match (mapper::find(&name), paths_to(&name, &disks::list())) {
        (Some(device), _) => device,
        (None, paths) if paths.len() > 1 || is_on_a_fabric(drive) => create(&name, drive, &paths)?,
        (None, _) => drive.path.clone(),
    };
    Ok(device.trim_start_matches("/dev/").into())
}

fn paths_to(device: &str, drives: &[Drive]) -> Vec<String> {
    let own = drives.iter().filter(|drive| drive.may_have_paths() && name(drive) == device);
    own.map(|drive| disks::name(drive).into()).take(MAX_PATHS).collect()
}

fn create(name: &str, drive: &Drive, paths: &[String]) -> Result<String> {
    let index = Index::open()?;
    ["dm-multipath", "dm-round-robin", "scsi_dh_alua"].into_iter().try_for_each(|module| index.require(module))?;
    let device = mapper::open(name, "multipath", drive.size, &parameters(paths))?;
    let (disk, file) = (device.trim_start_matches("/dev/"), File::open(&device)?);
    let mut entries = Table::read(&file).map(|table| table.entries()).unwrap_or_default().into_iter();
    let mapped = entries.try_for_each(|entry| disks::tell_kernel(&file, disk, entry.number, entry.extent));
    drop(file);
    mapped.inspect_err(|_| volumes::take_down_disk(disks::name(drive)))?;
    hide_partitions(paths);
    Ok(device)
}

/// Else LVM would find each volume once on every path.
fn hide_partitions(paths: &[String]) {
    paths.iter().for_each(|path| drop(disks::forget_partitions(path)));
}

/// Each path is a group of its own. An array whose ports take turns says so in its answer to INQUIRY.
fn parameters(paths: &[String]) -> String {
    let has_port_groups = |path: &String| {
        let inquiry = fs::read(format!("/sys/block/{path}/device/inquiry")).unwrap_or_default();
        inquiry.get(5).is_some_and(|flags| flags & 0x30 != 0)
    };
    let handler = if paths.iter().any(has_port_groups) { "1 alua" } else { "0" };
    let groups: String = paths.iter().map(|path| format!(" round-robin 0 1 0 /dev/{path}")).collect();
    format!("0 {handler} {} 1{groups}", paths.len())
}

/// The kernel's names for these devices.
pub fn devices() -> Vec<String> {
    let is_ours = |name: String| name.strip_prefix(PREFIX).is_some_and(|rest| !rest.contains('-'));
    files::names("/sys/block").into_iter().filter(|device| is_ours(mapper::name_of(device))).collect()
}

/// Gives a device the paths that have come or recovered, and returns all that work.
pub fn mend(device: &str) -> Result<Vec<String>> {
    let name = mapper::name_of(device);
    let mut paths = paths_to(&name, &disks::list());
    paths.retain(|path| scsi::is_reachable(path));
    let known = disks::below(device);
    if paths.iter().all(|path| known.contains(path)) {
        paths.iter().try_for_each(|path| mapper::tell(&name, &format!("reinstate_path /dev/{path}")))?;
    } else {
        mapper::set_target(&name, "multipath", disks::size(device)?, &parameters(&paths))?;
        hide_partitions(&paths);
    }
    Ok(paths)
}
