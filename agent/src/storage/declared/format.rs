//! The top layer of a volume: a file system, a volume group or nothing.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use billet_api::config::Format;
use billet_disk::ext4;
use billet_sys::volumes;

use super::{member, program};
use crate::storage::e2fs;

/// Only a group has more than one device.
pub fn make(name: &str, format: Format, devices: &[&str]) -> Result<()> {
    devices.iter().try_for_each(|device| member::clear_device(device))?;
    match (format, devices) {
        (Format::Ext4, [device]) => e2fs::format_volume(device, name)?,
        // Discarding would give a share's room back to DATA.
        (Format::Xfs, [device]) => drop(program::run("mkfs.xfs", &["-q", "-f", "-K", device])?),
        (Format::Lvm, _) => drop(program::run("lvm", &[&["vgcreate", "--yes", name], devices].concat())?),
        _ => {}
    }
    devices.iter().try_for_each(|device| Ok(File::open(device)?.sync_all()?))
}

/// Makes it available to pods, unless it is.
pub fn open(name: &str, format: Format, device: &str) -> Result<()> {
    let left = || format!("it does not open as {}, and is left as it is", format.name());
    match format {
        Format::Raw => volumes::offer_device(name, device),
        Format::Lvm => {
            ensure!(group_of(device) == name, "{device} is not in the group {name}, and is left as it is");
            program::run("lvm", &["vgchange", "--activate", "ay", "--activationmode", "complete", name]).map(drop)
        }
        _ if volumes::is_mounted(name, device)? => Ok(()),
        Format::Xfs => volumes::mount(name, device, "xfs", "").with_context(left),
        Format::Ext4 => {
            // The journal covers a power cut.
            if ext4::has_errors(&File::open(device)?) {
                e2fs::preen(device).with_context(left)?;
            }
            volumes::mount(name, device, "ext4", "errors=remount-ro").with_context(left)
        }
    }
}

/// Empty if it is in none.
fn group_of(device: &str) -> String {
    program::run("lvm", &["pvs", "--noheadings", "--options", "vg_name", device]).unwrap_or_default().trim().into()
}

/// Adds a new device to a group, unless it is in it.
pub fn extend_group(name: &str, device: &str) -> Result<()> {
    if group_of(device) != name {
        member::clear_device(device)?;
        program::run("lvm", &["vgextend", "--yes", name, device])?;
    }
    Ok(())
}
