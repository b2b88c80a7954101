//! The two steps that write to a disk.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use billet_api::disk::Drive;
use billet_api::trust::{KEYS_ON_ESP, VARIABLES};
use billet_disk::esp::{CONFIG, Esp};
use billet_disk::layout::{Part, Table};
use billet_sys::{disks, files, trust};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use crate::model::status;
use crate::storage::{state_volume, survey};

const _: () = assert!(billet_api::disk::MIN_SIZE == billet_disk::layout::MIN_DISK);

/// Erases a disk, and gives it Billet's layout and a STATE with the files in `seed`.
pub fn claim(drive: &Drive, seed: Option<&str>) -> Result<()> {
    let disk = disks::name(drive);
    let sector = disks::sector_size(disk)?;
    status::fine(disk, format!("taking {drive}"));
    drop(survey::take(drive, true)?);
    let file = disks::open(disk)?;
    // Laying out replaces these GUIDs.
    state_volume::lay_out(disk, &file, Table::for_image(&file, sector, || [0; 16])?, seed)
}

/// Writes root A from the device `slot`, and then the ESP.
pub fn system(disk: &str, slot: &str, uki: &str, config: &str) -> Result<()> {
    let file = disks::open(disk)?;
    let each_chunk = |work: &mut dyn FnMut(&[u8], u64) -> Result<()>| -> Result<()> {
        let (mut root, mut chunk, mut offset) = (File::open(slot)?, vec![0; 1 << 18], Part::RootA.start());
        while let length @ 1.. = root.read(&mut chunk)? {
            work(chunk.get(..length).unwrap_or_default(), offset)?;
            offset += length as u64;
        }
        Ok(())
    };
    let forget =
        || anyhow::Ok(file.sync_all().map(|()| posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED))??);
    each_chunk(&mut |bytes, offset| Ok(file.write_all_at(bytes, offset)?)).context("cannot write the root")?;
    forget()?;
    let mut back = Vec::new();
    each_chunk(&mut |bytes, offset| {
        back.resize(bytes.len(), 0);
        file.read_exact_at(&mut back, offset)?;
        ensure!(back == bytes, "{disk} gives back other bytes than were written to it; replace it");
        Ok(())
    })?;

    let esp = Esp::format(&file, disks::sector_size(disk)?, u32::from_ne_bytes(files::random()?))?;
    let loader = trust::boot_loader()?;
    esp.make_bootable(&loader, &fs::read(uki)?)?;
    for name in VARIABLES.map(|name| format!("{name}.auth")) {
        trust::signing_file(&name).map(|bytes| esp.write(&format!("{KEYS_ON_ESP}/{name}"), &bytes)).transpose()?;
    }
    esp.write(CONFIG, config.as_bytes())?;
    esp.close().context("cannot write the ESP")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_preview_knows_the_layout_that_is_written() {
        let mut written = Part::ALL.map(|part| (part.label(), part.start() >> 20));
        written.sort_by_key(|(_, start)| *start);
        assert_eq!(written, billet_api::disk::LAYOUT);
    }
}
