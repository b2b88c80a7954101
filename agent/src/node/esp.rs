//! Files on the ESP. It is mounted only for the moment of each access, because FAT has no journal.

use std::fs::File;
use std::io::{self, Read};

use anyhow::{Context, Result};
use billet_api::input::MAX_FILE;
use billet_disk::layout::Part;
use nix::mount::{MsFlags, umount};

use crate::disks::partition_device;
use crate::files;
use crate::modules::Index;

const FOLDER: &str = "/run/billet/esp";

fn with_mounted<T>(disk: &str, access: MsFlags, work: impl FnOnce() -> Result<T>) -> Result<T> {
    // An earlier child may have died with it mounted.
    if files::is_mount_point(FOLDER) {
        umount(FOLDER)?;
    }
    let modules = Index::open()?;
    ["vfat", "nls_cp437", "nls_ascii"].iter().try_for_each(|name| modules.require(name))?;
    let device = partition_device(disk, Part::Esp).context("the disk has no ESP")?;
    files::mount(&device, FOLDER, "vfat", access | MsFlags::MS_NOEXEC | MsFlags::MS_NOATIME, "iocharset=ascii,utf8=0")?;
    let result = work();
    umount(FOLDER).context("cannot unmount the ESP")?;
    result
}

/// Reads a file, if it is there, to just past the size limit.
pub fn read(disk: &str, name: &str) -> Result<Option<Vec<u8>>> {
    with_mounted(disk, MsFlags::MS_RDONLY, || {
        let mut bytes = Vec::new();
        match File::open(format!("{FOLDER}/{name}"))
            .and_then(|file| file.take(MAX_FILE as u64 + 1).read_to_end(&mut bytes))
        {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            result => result.map(|_| Some(bytes)).with_context(|| format!("cannot read {name} on the ESP")),
        }
    })
}

pub fn write(disk: &str, name: &str, text: &str) -> Result<()> {
    with_mounted(disk, MsFlags::empty(), || files::write(format!("{FOLDER}/{name}"), text, files::PUBLIC))
}
