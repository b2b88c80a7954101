//! Files on the ESP. It is never mounted, because the kernel's FAT keeps no order among its writes.

use std::fs::File;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use billet_api::input::MAX_FILE;
use billet_disk::entries::{Entry, Side};
use billet_disk::esp::Esp;
use billet_disk::layout::Part;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use crate::busy;
use crate::disks::partition_device;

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
    let partition = File::open(device(disk)?).context("cannot open the ESP")?;
    // A pod may have it mounted, and what that writes to a file bypasses the device's cache.
    posix_fadvise(&partition, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
    let file = Esp::open_partition(&partition).and_then(|esp| esp.read_up_to(MAX_FILE, name));
    file.with_context(|| format!("cannot read {name} on the ESP"))
}

/// This fails while a pod has it mounted.
fn open(disk: &str) -> Result<File> {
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

/// Gives up the release on the other side, unless one is on trial. Returns whether it has.
pub fn keep_only(disk: &str, booted: Side) -> Result<bool> {
    with(disk, |esp| match esp.entries()?.iter().all(Entry::is_good) {
        true => esp.drop_side(booted.other()).map(|()| true),
        false => Ok(false),
    })
}
