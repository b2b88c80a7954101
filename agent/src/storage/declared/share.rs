//! A share of the system disk: a file on DATA with all its room set aside, as a loop device.
//!
//! A partition would need DATA to shrink, and would keep the releases that know only six from booting.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use billet_api::config::Volume;
use billet_api::ops::Space;
use billet_sys::modules::Index;
use billet_sys::volumes::{self, SHARES};
use billet_sys::{files, loops};
use nix::fcntl::{FallocateFlags, fallocate};

use super::format;
use crate::storage::upkeep;

const MIB: u64 = 1 << 20;

/// The most that a new share may take. kubelet evicts pods when less than 15 % of DATA is free.
fn room(Space { free_bytes, total_bytes }: Space) -> u64 {
    free_bytes.saturating_sub(total_bytes / 5)
}

/// Returns its size.
pub fn open(name: &str, volume: &Volume) -> Result<u64> {
    let path = format!("{SHARES}/{name}");
    if !fs::exists(&path)? {
        make(name, volume, &path)?;
    }
    format::open(name, volume.format, &attach(&path)?)?;
    Ok(fs::metadata(path)?.len())
}

/// The file gets its name only when it is whole.
fn make(name: &str, volume: &Volume, path: &str) -> Result<()> {
    let draft = format!("{path}.new");
    volumes::release_file(&draft);
    let _ = fs::remove_file(&draft);
    let size = volume.size.map_or(0, |size| size.0.div_ceil(MIB));
    let room = upkeep::space().map_or(0, room) / MIB;
    ensure!(size <= room, "DATA can spare {room} MiB, and {size} MiB are needed");
    fs::create_dir_all(SHARES)?;
    let file = File::options().write(true).create_new(true).mode(files::SECRET).open(&draft)?;
    fallocate(&file, FallocateFlags::empty(), 0, (size * MIB).cast_signed()).context("cannot set its room aside")?;
    format::make(name, volume.format, &[&attach(&draft)?])?;
    // Zeroing a range may have made a hole of it.
    fallocate(&file, FallocateFlags::empty(), 0, (size * MIB).cast_signed())?;
    file.sync_all()?;
    fs::rename(&draft, path)?;
    Ok(Path::new(SHARES).ancestors().take(2).try_for_each(|folder| File::open(folder)?.sync_all())?)
}

fn attach(path: &str) -> Result<String> {
    let device = loops::attach_writable(&Index::open()?, path)?;
    // A trim would give the room back to DATA, which may have none when it is needed again.
    fs::write(format!("/sys/block/{}/queue/discard_max_bytes", device.trim_start_matches("/dev/")), "0")?;
    Ok(device)
}
