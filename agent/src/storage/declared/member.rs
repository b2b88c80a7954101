//! A volume's partition on one disk, with its encryption.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail};
use billet_api::disk::Drive;
use billet_api::disk::volumes::Partition;
use billet_disk::contents::{self, Found};
use billet_disk::layout::{MARGIN, Table};
use billet_disk::volumes::PREFIX;
use billet_sys::{busy, disks, files, multipath};

use crate::storage::vault::{self, Vault};
use crate::storage::{paths, survey};

/// Adds an unfinished partition to the disk's table.
pub fn make(name: &str, drive: &Drive, size: u64, erases: bool) -> Result<Partition> {
    let disk = disks::name(drive);
    let sector = disks::sector_size(disk)?;
    // Earlier volumes of this pass may have changed the disk since it was surveyed.
    let (file, mut table) = match contents::examine(&File::open(&drive.path)?)? {
        Found::Volumes(_) if !erases => {
            let file = disks::open(disk)?;
            let table = Table::read(&file)?;
            (file, table)
        }
        found if erases || found == Found::Blank => {
            let file = survey::take(drive, erases)?;
            let table = Table::empty(&file, sector, files::random()?)?;
            (file, table)
        }
        _ => bail!("{} has just been written to by something else", drive.path),
    };
    let entry = table.add_volume(name, size, files::random()?)?;
    clear(&file, entry.extent.clone())?;
    table.write(&file)?;
    Ok(survey::partition(&entry))
}

/// Zeroes both ends, where formats leave their marks.
fn clear(file: &File, extent: Range<u64>) -> Result<()> {
    let zeros = vec![0; usize::try_from(MARGIN)?];
    for offset in [extent.start, extent.start + MARGIN, extent.end.saturating_sub(MARGIN)] {
        file.write_all_at(&zeros, offset)?;
    }
    Ok(file.sync_all()?)
}

/// The same for a whole device that nothing else uses.
pub fn clear_device(device: &str) -> Result<()> {
    let mut file = &busy::take(device).with_context(|| format!("{device} is in use"))?;
    let size = file.seek(SeekFrom::End(0))?;
    clear(file, 0..size)
}

/// The partition's own device. The kernel is told of it if need be.
pub fn device(drive: &Drive, partition: &Partition) -> Result<String> {
    // A partition that was opened while the disk had one path stays on that.
    let disk = &multipath::open(drive).unwrap_or_else(|_| disks::name(drive).into());
    paths::watch();
    if disks::numbered_device(disk, partition.number).is_none() {
        let file = File::open(&drive.path)?;
        let entry = Table::read(&file)?.entries().into_iter().find(|entry| entry.id == partition.id);
        disks::tell_kernel(&file, disk, partition.number, entry.context("its partition has gone")?.extent)?;
    }
    disks::numbered_device(disk, partition.number).with_context(|| format!("{disk} shows no such partition"))
}

pub fn is_encrypted(device: &str) -> Result<bool> {
    Ok(vault::mapping(device).is_some() || vault::header(device)?.is_some())
}

/// Returns the device with the plain bytes. A partition that is not yet in use gets its header here.
pub fn decrypt(vault: &Vault, name: &str, device: &str, is_unfinished: bool) -> Result<String> {
    if let Some(mapped) = vault::mapping(device) {
        return Ok(mapped);
    }
    let label = format!("{PREFIX}{name}");
    let header = match vault::header(device) {
        Ok(Some(header)) => header,
        _ if is_unfinished => {
            let mut header = vault.header(&label)?;
            header.write(&vault::writable(device)?)?;
            header
        }
        found => found?.with_context(|| format!("the LUKS header of {device} is gone"))?,
    };
    let mapped = vault.map(&label, &header, device)?;
    vault::repair_header(&header, device);
    Ok(mapped)
}

/// From now on it is never formatted.
pub fn finish(drive: &Drive, partition: &Partition) -> Result<()> {
    let file = disks::open(disks::name(drive))?;
    let mut table = Table::read(&file)?;
    table.finish_volume(partition.number);
    Ok(table.write(&file)?)
}
