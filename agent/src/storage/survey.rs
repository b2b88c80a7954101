//! Looks at what the machine's disks hold, and takes one over.

use std::fs::File;

use anyhow::{Context, Result};
use billet_api::disk::volumes::Partition;
use billet_api::disk::{self, Contents, Drive};
use billet_disk::contents::{self, Found};
use billet_disk::volumes::{self, Entry};
use billet_sys::{busy, disks};

/// Those that could hold a host or a volume. None is opened.
pub fn drives() -> Vec<Drive> {
    disks::list().into_iter().filter(|drive| disk::is_disk(disks::name(drive))).collect()
}

/// Fills in the contents.
pub fn look_at(drive: Drive) -> Drive {
    let found = File::open(&drive.path).and_then(|file| contents::examine(&file));
    let boot_medium = matches!(found, Ok(Found::Iso(_)));
    let contents = match found {
        Ok(Found::Blank) => Contents::Blank,
        Ok(Found::Image) => Contents::Image,
        Ok(Found::Host { bootable: false }) => Contents::Identity,
        Ok(Found::Host { bootable: true }) => Contents::Installed,
        Ok(Found::Iso(label)) => Contents::Foreign(format!("the ISO {label}")),
        Ok(Found::Foreign(what)) => Contents::Foreign(what),
        Ok(Found::Volumes(entries)) => {
            let contents = Contents::Foreign(volumes::describe(&entries));
            return Drive { contents, partitions: entries.iter().map(partition).collect(), ..drive };
        }
        // It may hold a key, so not even `wipe` gets at it.
        Err(error) => return Drive { read_only: true, contents: Contents::Foreign(error.to_string()), ..drive },
    };
    Drive { boot_medium, contents, ..drive }
}

pub fn partition(Entry { number, volume, id, extent, is_unfinished }: &Entry) -> Partition {
    let size = extent.end - extent.start;
    Partition { number: *number, volume: volume.clone(), id: id.clone(), size, is_unfinished: *is_unfinished }
}

/// Opens a disk that nothing else uses, and has the kernel forget its partitions.
pub fn take(drive: &Drive, erases: bool) -> Result<File> {
    billet_sys::volumes::take_down_disk(disks::name(drive));
    let alone = busy::take(&drive.path).with_context(|| format!("{} is in use", drive.path))?;
    if erases {
        contents::erase(&alone).with_context(|| format!("cannot erase {}", drive.path))?;
    }
    busy::outwait(|| disks::rescan(&alone))?;
    Ok(alone)
}
