//! `/volumes`, where pods find the declared volumes.
//!
//! The folder is read-only, and has an entry only for a volume that is open. So a pod that names any other cannot start,
//! and there is no bare mount point to write to.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use anyhow::{Context, Result, ensure};
use billet_api::config::VOLUMES_FOLDER;
use nix::mount::{MntFlags, MsFlags, umount2};

use crate::{disks, files, logs, loops, mapper, paths};

/// A share of the system disk is a file in this folder on DATA.
pub const SHARES: &str = "/var/lib/billet/volumes";

pub fn path(name: &str) -> String {
    format!("{VOLUMES_FOLDER}/{name}")
}

fn writable_path(name: &str) -> String {
    format!("{}/{name}", paths::VOLUMES)
}

pub fn prepare() -> Result<()> {
    if !files::is_mount_point(VOLUMES_FOLDER) {
        fs::create_dir_all(paths::VOLUMES)?;
        files::mount(paths::VOLUMES, VOLUMES_FOLDER, "", MsFlags::MS_BIND, "")?;
        files::stop_mirroring(VOLUMES_FOLDER)?;
    }
    files::mount("", VOLUMES_FOLDER, "", MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY, "")
}

/// Whether this device is mounted as the volume. It is an error if another is.
pub fn is_mounted(name: &str, device: &str) -> Result<bool> {
    if !files::is_mount_point(&path(name)) {
        return Ok(false);
    }
    let is_same = fs::metadata(path(name))?.dev() == fs::metadata(device)?.rdev();
    ensure!(is_same, "it is still mounted from another device than {device}; reboot the host");
    Ok(true)
}

pub fn mount(name: &str, device: &str, kind: &str, options: &str) -> Result<()> {
    withdraw(name);
    fs::create_dir(writable_path(name))?;
    files::mount(device, &path(name), kind, MsFlags::MS_NOATIME, options).inspect_err(|_| withdraw(name))
}

/// Has the volume's entry lead to a block device.
pub fn offer_device(name: &str, device: &str) -> Result<()> {
    if fs::read_link(path(name)).is_ok_and(|target| target.as_os_str() == device) {
        return Ok(());
    }
    withdraw(name);
    symlink(device, writable_path(name)).context("it is still mounted; reboot the host")
}

/// Removes an entry, unless something is mounted on it.
pub fn withdraw(name: &str) {
    if !files::is_mount_point(&path(name)) {
        let _ = fs::remove_file(writable_path(name)).or_else(|_| fs::remove_dir(writable_path(name)));
    }
}

/// Making a file system read-only writes it out and marks it clean, however many mounts of it remain.
pub fn write_out(path: &str) {
    if let Err(error) = files::mount("", path, "", MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY, "") {
        logs::announce(&format!("{path} stays writable, and its journal will be replayed: {}", error.root_cause()));
    }
}

fn close(name: &str) {
    let path = path(name);
    if files::is_mount_point(&path) {
        if fs::symlink_metadata(&path).is_ok_and(|entry| entry.is_dir()) {
            write_out(&path);
        }
        let _ = umount2(path.as_str(), MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW);
    }
}

/// Writes out the volumes that are files on DATA, and lets go of those. The pods must have ended.
pub fn close_shares() {
    for (_, file) in loops::attached() {
        if let Some(name) = file.strip_prefix(SHARES) {
            close(name.trim_start_matches('/'));
            release_file(&file);
        }
    }
}

/// The same for every volume.
pub fn close_all() {
    close_shares();
    files::names(VOLUMES_FOLDER).iter().for_each(|name| close(name));
}

/// Removes a file's loop devices, and what is built on them.
pub fn release_file(path: &str) {
    for (device, _) in loops::attached().into_iter().filter(|(_, file)| file == path) {
        take_down(&device);
        loops::detach(&device);
    }
}

/// Removes the arrays and mappings that are built on a disk or its partitions, as far as they are not in use.
pub fn take_down_disk(disk: &str) {
    let partitions = files::names(format!("/sys/block/{disk}")).into_iter().filter(|name| name.starts_with(disk));
    partitions.chain([disk.into()]).for_each(|device| take_down(&device));
}

/// The same for one device.
pub fn take_down(device: &str) {
    for holder in disks::holders(device) {
        take_down(&holder);
        match &*mapper::name_of(&holder) {
            "" => drop(fs::write(format!("/sys/block/{holder}/md/array_state"), "clear")),
            name => mapper::remove(name),
        }
    }
}
