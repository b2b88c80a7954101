//! The top layer of a volume: a file system, a volume group or nothing.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use billet_api::config::Format;
use billet_disk::ext4;
use billet_sys::volumes;

use super::{member, program};
use crate::model::status;
use crate::storage::{e2fs, vault};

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
            if ext4::has_errors(&File::open(device)?) {
                mend_ext4(device).with_context(left)?;
                status::fine("repair", format!("the volume {name} had errors, and was repaired"));
            }
            volumes::mount(name, device, "ext4", "errors=remount-ro").with_context(left)
        }
    }
}

/// The journal covers a power cut, unless that tears the superblock.
fn mend_ext4(device: &str) -> Result<()> {
    let file = vault::writable(device)?;
    if ext4::mend_torn_superblock(&file)? {
        file.sync_all()?;
    }
    drop(file);
    e2fs::preen(device)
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::images::{self, Image, Tree, noise};

    /// With one file, which only the journal has whole, as after a cut.
    fn volume(mib: u64) -> (Image, Tree) {
        let (image, logged) = (Image::blank(mib), Image::blank(1));
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "stale").unwrap();
        e2fs::format_volume(image.path(), "db").unwrap();
        image.debugfs(&format!("write {} table", file.path().display()));
        logged.write(0, b"newer");
        let block = image.block_of("table") / 4096;
        image.debugfs(&format!("journal_open -c\njournal_write -b {block} {}\njournal_close", logged.path()));
        (image, [("table".into(), "newer".into())].into())
    }

    #[test]
    fn either_half_of_a_write_to_the_superblock_costs_no_file() {
        // The smaller is one block group, and so has no second superblock.
        for (mib, lost) in [(64, 1024), (64, 1536), (300, 1024), (300, 1536)] {
            let (image, files) = volume(mib);
            let old = image.blocks()[&0][lost..lost + 512].to_vec();
            image.debugfs("set_super_value mnt_count 9");
            image.write(lost as u64, &old);
            assert!(ext4::has_errors(image.file()) && e2fs::preen(image.path()).is_err());
            mend_ext4(image.path()).unwrap();
            assert!(!ext4::has_errors(image.file()));
            assert_eq!((image.errors(), images::tree(image.extract().path())), (None, files), "{mib} {lost}");
        }
    }

    #[test]
    fn a_superblock_with_a_sector_that_is_not_its_own_is_left_as_it_is() {
        let (whole, other) = (volume(64).0, volume(64).0.blocks());
        for offset in [1024, 1536] {
            for bytes in [noise(1, 512), vec![0; 512], other[&0][offset..offset + 512].to_vec()] {
                let image = whole.copy();
                image.write(offset as u64, &bytes);
                let before = image.blocks();
                assert!(mend_ext4(image.path()).is_err() && image.blocks() == before, "{offset}");
            }
        }
    }
}
