//! Files on the ESP. It is never mounted for writing, because the kernel's FAT keeps no order among its writes.

use std::fs::File;
use std::io::{self, Read};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use billet_api::input::MAX_FILE;
use billet_disk::esp::Esp;
use billet_disk::layout::Part;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::mount::MsFlags;

use crate::disks::partition_device;
use crate::modules::Index;
use crate::paths::ESP_MOUNT;
use crate::{busy, files};

pub const MODULES: [&str; 3] = ["vfat", "nls_cp437", "nls_ascii"];

fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn device(disk: &str) -> Result<String> {
    partition_device(disk, Part::Esp).context("the disk has no ESP")
}

/// It stays mounted if a child dies while it reads.
fn release() -> Result<()> {
    if files::is_mount_point(ESP_MOUNT) { busy::unmount(ESP_MOUNT).context("cannot unmount the ESP") } else { Ok(()) }
}

/// Reads a file, if it is there, to just past the size limit.
pub fn read(disk: &str, name: &str) -> Result<Option<Vec<u8>>> {
    let _turn = turn();
    release()?;
    let modules = Index::open()?;
    MODULES.iter().try_for_each(|name| modules.require(name))?;
    let (device, flags) = (device(disk)?, MsFlags::MS_RDONLY | MsFlags::MS_NOEXEC);
    busy::outwait(|| files::mount(&device, ESP_MOUNT, "vfat", flags, "iocharset=ascii,utf8=0"))?;
    let mut bytes = Vec::new();
    let read = File::open(format!("{ESP_MOUNT}/{name}"))
        .and_then(|file| file.take(MAX_FILE as u64 + 1).read_to_end(&mut bytes));
    // What was read still counts: a host that lost its config over this might have no address.
    if let Err(error) = release() {
        tracing::warn!("{error:#}");
    }
    match read {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(|_| Some(bytes)).with_context(|| format!("cannot read {name} on the ESP")),
    }
}

/// This fails while a pod has it mounted.
fn open(disk: &str) -> Result<File> {
    release()?;
    busy::take(&device(disk)?)
}

pub fn write(disk: &str, name: &str, text: &str) -> Result<()> {
    let _turn = turn();
    let written = open(disk).and_then(|file| Ok(Esp::rewrite(&file, name, text)?));
    written.with_context(|| format!("cannot write {name} on the ESP"))
}

/// Whatever `work` writes is on the disk when this returns, and is read from there the next time.
pub fn with<T>(disk: &str, work: impl FnOnce(&Esp<'_>) -> io::Result<T>) -> Result<T> {
    let (_turn, partition) = (turn(), open(disk)?);
    let esp = Esp::in_order(&partition)?;
    let outcome = work(&esp).and_then(|outcome| esp.close().map(|()| outcome))?;
    posix_fadvise(&partition, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
    Ok(outcome)
}
