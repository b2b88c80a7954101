//! The md array of a mirrored system disk (`linux/raid/md_u.h`). It has Billet's partitions, as a disk would.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use billet_disk::layout::Part;
use billet_disk::mirror::{self, Member};
use nix::sys::stat::{major, minor};

use crate::modules::Index;
use crate::{console, disks, files, volumes};

/// The kernel's name for it.
pub const ARRAY: &str = "md0";
const MODULES: [&str; 2] = ["raid1", "dm-mod"];
/// A partition that only the kernel knows of, in place of a member's own.
const MEMBER_PARTITION: u32 = 7;
/// For a disk that was in the array at its last write.
const PATIENCE: Duration = Duration::from_secs(20);
/// In KiB/s. On a node that is never idle, the kernel's own would rebuild a terabyte in twelve days.
const LEAST_SPEED: &str = "20000";

nix::ioctl_write_ptr!(add_disk, 9, 0x21, [u32; 5]);
nix::ioctl_write_ptr!(set_format, 9, 0x23, [u32; 18]);
nix::ioctl_write_ptr!(run_array, 9, 0x30, [u32; 3]);

pub fn read(disk: &str) -> Option<Member> {
    Member::read(&File::open(format!("/dev/{disk}")).ok()?)
}

/// The disks with the header of this array. Of several paths to one, the first.
fn found(array: [u8; 16]) -> Vec<(String, Member)> {
    let mut found: Vec<(String, Member)> = Vec::new();
    for disk in disks::list().iter().map(disks::name) {
        let is_new = |member: &Member| member.array == array && found.iter().all(|(_, other)| other.esp != member.esp);
        found.extend(read(disk).filter(is_new).map(|member| (disk.into(), member)));
    }
    found
}

/// The disks to start the array with, for a boot from `own`. The one with the latest data is the first.
pub fn gather(disk: &str, own: &Member, meanwhile: &mut dyn FnMut()) -> Vec<String> {
    let (start, mut told) = (Instant::now(), false);
    loop {
        let mut all = found(own.array);
        all.retain(|(_, other)| other.esp != own.esp);
        all.push((disk.into(), own.clone()));
        let latest = own.freshest(all.iter().map(|(_, member)| member)).clone();
        all.retain(|(_, member)| *member == latest || (latest.counts(member) && member.counts(&latest)));
        all.sort_by_key(|(_, member)| *member != latest);
        if all.len() >= latest.active.len() || start.elapsed() > PATIENCE {
            return all.into_iter().map(|(disk, _)| disk).collect();
        } else if start.elapsed() > PATIENCE / 10 && !std::mem::replace(&mut told, true) {
            console::line(&format!("waiting up to {} s for the other disk of the mirror", PATIENCE.as_secs()));
        }
        std::thread::sleep(Duration::from_millis(100));
        meanwhile();
    }
}

pub fn is_running() -> bool {
    disks::partition_device(ARRAY, Part::Data).is_some()
}

/// Clears what an earlier attempt has left. The kernel then deletes that device in the background, and until it is
/// through will neither open it nor make another.
fn open_anew() -> Result<File> {
    volumes::take_down(ARRAY);
    let _ = set("array_state", "clear");
    let start = Instant::now();
    loop {
        let _ = fs::write("/sys/module/md_mod/parameters/new_array", ARRAY);
        match disks::open(ARRAY) {
            Err(_) if start.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(20)),
            opened => return opened,
        }
    }
}

/// It does without any disk but the first.
pub fn start(members: &[String], size: u64) -> Result<()> {
    let index = Index::open()?;
    MODULES.into_iter().try_for_each(|module| index.require(module))?;
    let array = open_anew()?;
    // With no number of disks, this says only which headers to look for.
    let version = std::array::from_fn(|index| [1, 2].get(index).copied().unwrap_or(0));
    // SAFETY: the call only reads the structure that it is given.
    unsafe { set_format(array.as_raw_fd(), &version) }?;
    for (place, disk) in members.iter().enumerate() {
        match add(disk, size) {
            Err(error) if place > 0 => console::line(&format!("mirror: {error:#}")),
            outcome => outcome?,
        }
    }
    // SAFETY: as above.
    unsafe { run_array(array.as_raw_fd(), &[0; 3]) }.context("no disk of the mirror has all of its data")?;
    set("sync_speed_min", LEAST_SPEED)?;
    Part::ALL
        .into_iter()
        .try_for_each(|part| disks::tell_kernel(&array, ARRAY, part.number(), mirror::partition(part, size)))
}

/// The kernel brings the disk up to date, by the bitmap where it can.
pub fn add(disk: &str, size: u64) -> Result<()> {
    let attempt = || -> Result<()> {
        disks::forget_partitions(disk)?;
        disks::tell_kernel(&disks::open(disk)?, disk, MEMBER_PARTITION, mirror::extent(size))?;
        let device = fs::metadata(disks::numbered_device(disk, MEMBER_PARTITION).context("it has gone")?)?.rdev();
        let numbers = [0, major(device).try_into()?, minor(device).try_into()?, 0, 0];
        // SAFETY: the call only reads the structure that it is given.
        unsafe { add_disk(disks::open(ARRAY)?.as_raw_fd(), &numbers) }?;
        Ok(())
    };
    attempt().with_context(|| format!("cannot add {disk}"))
}

fn attribute(name: &str) -> String {
    files::attribute(format!("/sys/block/{ARRAY}/md/{name}"))
}

fn set(name: &str, value: &str) -> Result<()> {
    fs::write(format!("/sys/block/{ARRAY}/md/{name}"), value).with_context(|| format!("cannot set the mirror's {name}"))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    InSync,
    Rebuilding,
    Failed,
}

/// The array's disks. One that has been pulled is among them until [`drop_member`].
pub fn members() -> Vec<(String, Standing)> {
    let member = |folder: String| {
        let partition = folder.strip_prefix("dev-")?.strip_suffix(&MEMBER_PARTITION.to_string())?;
        let disk = partition.strip_suffix('p').filter(|rest| rest.ends_with(|c: char| c.is_ascii_digit()));
        let state = attribute(&format!("{folder}/state"));
        let is_gone = attribute(&format!("{folder}/block/dev")).is_empty();
        let standing = match () {
            () if state.contains("faulty") || is_gone => Standing::Failed,
            () if state.contains("in_sync") => Standing::InSync,
            () => Standing::Rebuilding,
        };
        Some((disk.unwrap_or(partition).into(), standing))
    };
    files::names(format!("/sys/block/{ARRAY}/md")).into_iter().filter_map(member).collect()
}

/// The kernel refuses if it is the last, and for a moment after it has failed.
pub fn drop_member(disk: &str) -> Result<()> {
    let state = format!("dev-{}/state", disks::partition_name(disk, MEMBER_PARTITION));
    set(&state, "faulty").and_then(|()| set(&state, "remove"))
}

/// Of a rebuild, in percent.
pub fn progress() -> Option<u64> {
    let text = attribute("sync_completed");
    let (done, all) = text.split_once(" / ")?;
    (done.parse::<u64>().ok()? * 100).checked_div(all.parse().ok()?)
}
