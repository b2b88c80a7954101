//! Files on the ESP. It is never mounted for writing, because the kernel's FAT keeps no order among its writes.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use billet_api::input::MAX_FILE;
use billet_disk::esp::Esp;
use billet_disk::layout::Part;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::mount::{MsFlags, umount};

use crate::disks::partition_device;
use crate::files;
use crate::modules::Index;

pub const MODULES: [&str; 3] = ["vfat", "nls_cp437", "nls_ascii"];
const FOLDER: &str = "/run/billet/esp";

fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn device(disk: &str) -> Result<String> {
    partition_device(disk, Part::Esp).context("the disk has no ESP")
}

/// Reads a file, if it is there, to just past the size limit.
pub fn read(disk: &str, name: &str) -> Result<Option<Vec<u8>>> {
    let _turn = turn();
    // An earlier child may have died with it mounted.
    if files::is_mount_point(FOLDER) {
        umount(FOLDER)?;
    }
    let modules = Index::open()?;
    MODULES.iter().try_for_each(|name| modules.require(name))?;
    files::mount(&device(disk)?, FOLDER, "vfat", MsFlags::MS_RDONLY | MsFlags::MS_NOEXEC, "iocharset=ascii,utf8=0")?;
    let mut bytes = Vec::new();
    let read =
        File::open(format!("{FOLDER}/{name}")).and_then(|file| file.take(MAX_FILE as u64 + 1).read_to_end(&mut bytes));
    umount(FOLDER).context("cannot unmount the ESP")?;
    match read {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(|_| Some(bytes)).with_context(|| format!("cannot read {name} on the ESP")),
    }
}

/// This fails while a pod has it mounted.
fn open(disk: &str) -> Result<File> {
    Ok(File::options().read(true).write(true).custom_flags(nix::libc::O_EXCL).open(device(disk)?)?)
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
