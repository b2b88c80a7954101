//! Makes one device of a system disk that has a mirror or several paths.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Result, bail, ensure};
use billet_api::disk::{Drive, one_path_each};
use billet_disk::entries::Entry;
use billet_disk::esp::{CONFIG, Esp};
use billet_disk::layout::{IMAGE_SIZE, Part};
use billet_disk::mirror::Member;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use crate::{console, disks, firmware, mirror, multipath};

/// Of the paths to a disk keeps the first, and of a mirror's members the one that was written last.
pub fn one_each(drives: Vec<Drive>) -> Vec<Drive> {
    let firsts = one_path_each(drives.iter().collect());
    let members: Vec<Option<Member>> = firsts.iter().map(|drive| mirror::read(disks::name(drive))).collect();
    let is_later = |a: &Member, b: &Member| a.array == b.array && (a.events, b.number) > (b.events, a.number);
    let is_kept =
        |own: &Option<Member>| own.iter().all(|own| !members.iter().flatten().any(|other| is_later(other, own)));
    firsts.into_iter().zip(&members).filter(|(_, own)| is_kept(own)).map(|(drive, _)| drive.clone()).collect()
}

/// Returns the kernel's name for the device that has the disk's partitions. `meanwhile` is called during each wait.
pub fn open(disk: &str, was_booted: bool, meanwhile: &mut dyn FnMut()) -> Result<String> {
    if let Some(own) = mirror::read(disk) {
        if !mirror::is_running() {
            let members = mirror::gather(disk, &own, meanwhile);
            if was_booted && firmware::booted_side().is_some() {
                agree_on_esp(disk, &own, &members)?;
            }
            mirror::start(&members, own.size)?;
        }
        return Ok(mirror::ARRAY.into());
    }
    let find = || disks::list().into_iter().find(|drive| disks::name(drive) == disk);
    let Some(drive) = find().filter(Drive::may_have_paths) else { return Ok(disk.into()) };
    if was_booted && !multipath::is_on_a_fabric(&drive) {
        disks::settle(meanwhile);
    }
    Ok(multipath::open(&drive).unwrap_or_else(|error| {
        console::line(&format!("{disk} is used by one path: {error:#}"));
        disk.into()
    }))
}

/// What on an ESP is changed behind the array's back: the boot loader counts tries, and a person edits the config.
fn outline(disk: &str) -> Option<(BTreeSet<String>, Option<Vec<u8>>)> {
    let file = File::open(format!("/dev/{disk}")).ok()?;
    let esp = Esp::open(&file).ok()?;
    Some((esp.entries().ok()?.into_iter().map(|entry| entry.name).collect(), esp.read(CONFIG).ok()))
}

/// Carries such changes from the disk that was booted to the other. If the booted one has missed an update, it gets
/// that instead, and the error has the machine start again.
fn agree_on_esp(booted: &str, own: &Member, members: &[String]) -> Result<()> {
    let Some(other) = members.iter().find(|disk| *disk != booted) else { return Ok(()) };
    let Some(theirs) = mirror::read(other) else { return Ok(()) };
    let (ours, others) = (outline(booted), outline(other));
    if ours == others {
        return Ok(());
    }
    // The kernel allows the same difference, for a power cut between its two writes.
    let is_current = own.counts(own) && theirs.counts(own) && own.events + 1 >= theirs.events;
    let releases = |outline: &Option<(BTreeSet<String>, _)>| -> BTreeSet<_> {
        let entries = outline.iter().flat_map(|(names, _)| names).filter_map(|name| Entry::parse(name));
        entries.map(|entry| (entry.sequence, entry.side)).collect()
    };
    let is_behind = !is_current && others.is_some() && releases(&ours) != releases(&others);
    let copied = match (is_current, is_behind) {
        (true, _) => copy_esp(booted, other),
        (_, true) => copy_esp(other, booted),
        _ => Ok(()),
    };
    match copied {
        Ok(()) if is_behind => bail!("{booted} had missed an update, and has been given it from {other}"),
        Ok(()) => {}
        Err(error) => console::line(&format!("mirror: the ESPs of {booted} and {other} differ: {error:#}")),
    }
    Ok(())
}

fn copy_esp(from: &str, to: &str) -> Result<()> {
    const PIECE: usize = 1 << 20;
    console::line(&format!("mirror: copying changes to the ESP from {from} to {to}"));
    let (source, target) = (File::open(format!("/dev/{from}"))?, disks::open(to)?);
    let forget = |file: &File| posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
    let (mut new, mut old) = (vec![0; PIECE], vec![0; PIECE]);
    // Backwards, so that a file's data is there before the table that leads to it.
    for offset in Part::Esp.extent(IMAGE_SIZE).step_by(PIECE).collect::<Vec<u64>>().into_iter().rev() {
        source.read_exact_at(&mut new, offset)?;
        if target.read_exact_at(&mut old, offset).is_err() || new != old {
            target.write_all_at(&new, offset)?;
            target.sync_data()?;
        }
        forget(&source).and(forget(&target))?;
    }
    ensure!(outline(from) == outline(to), "{to} gives back other bytes than were written to it");
    Ok(())
}
