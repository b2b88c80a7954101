//! Looks after the mounted volumes: DATA's reserve, the copy of the logs, STATE's backup and the index of DATA.

use std::fs::{self, File};
use std::time::Duration;

use anyhow::Result;
use billet_api::ops::Space;
use billet_disk::entries::LOADER_SETTINGS;
use billet_sys::paths::LAST_SHUTDOWN;
use billet_sys::{esp, files, firmware, logs, uptime};
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::statfs::{EXT4_SUPER_MAGIC, FsType, TMPFS_MAGIC, statfs};

use super::{data, panic_trace, state_volume, trim};
use crate::model::{events, status};

/// Space that is held back, so that kubelet can still start on a full DATA, and evict what filled it.
const RESERVE: &str = "/var/lib/billet/reserve";
const RESERVE_SIZE: u64 = 128 << 20;
const XFS: FsType = FsType(0x5846_5342);
const INTERVAL: Duration = Duration::from_secs(10);

/// Once in each boot, when DATA is mounted.
pub fn begin_boot() -> Result<()> {
    if fs::exists(LAST_SHUTDOWN)? {
        return Ok(());
    }
    logs::turn_over();
    let cause = logs::last_shutdown();
    if !cause.is_empty() {
        status::fine("last boot", &cause);
        events::normal("Booted", &format!("the boot before ended because {cause}"));
    }
    files::write(LAST_SHUTDOWN, cause, files::PUBLIC)
}

pub fn last_shutdown() -> String {
    files::attribute(LAST_SHUTDOWN)
}

/// Of DATA, once it is mounted.
pub fn space() -> Option<Space> {
    space_of(files::DATA)
}

/// `None` unless one of the host's own kinds of file system is mounted there.
pub fn space_of(folder: &str) -> Option<Space> {
    let data =
        statfs(folder).ok().filter(|data| [EXT4_SUPER_MAGIC, TMPFS_MAGIC, XFS].contains(&data.filesystem_type()))?;
    let block = u64::try_from(data.block_size()).ok()?;
    Some(Space { free_bytes: data.blocks_available() * block, total_bytes: data.blocks() * block })
}

/// Gives up the reserve when DATA is full, and takes it again when there is room to spare.
pub fn make_room() {
    let is_disk = statfs(files::DATA).is_ok_and(|data| data.filesystem_type() == EXT4_SUPER_MAGIC);
    let Some(Space { free_bytes: free, .. }) = space().filter(|_| is_disk) else { return };
    if free < RESERVE_SIZE / 8 {
        let line = "DATA is full, and its reserve is given up; kubelet evicts pods until there is room";
        let _ = (
            fs::remove_file(RESERVE).map(|()| events::warning("DataFull", line)),
            fs::remove_dir_all(files::DAMAGED_IMAGES),
        );
        status::problem("space", line);
    } else if free > 4 * RESERVE_SIZE {
        if !fs::metadata(RESERVE).is_ok_and(|file| file.len() == RESERVE_SIZE) {
            let file = fs::create_dir_all("/var/lib/billet").and_then(|()| File::create(RESERVE));
            let _ = file.map(|file| fallocate(file, FallocateFlags::empty(), 0, RESERVE_SIZE.cast_signed()));
        }
        status::clear("space");
    }
}

/// Brings the boot loader's settings up to date, unless somebody has edited them.
fn disable_boot_menu(disk: &str) -> Result<()> {
    let (name, text) = LOADER_SETTINGS;
    if esp::read(disk, name)?.is_some_and(|old| old == text.replace("menu-disabled", "0").as_bytes()) {
        esp::write(disk, name, text)?;
    }
    Ok(())
}

/// What can wait until the node is up. It never returns.
fn after_boot(disk: Option<&str>) {
    std::thread::sleep(Duration::from_secs(30).saturating_sub(uptime()));
    if let Some(cause) = panic_trace::collect() {
        status::fine("last boot", &cause);
        events::warning("KernelFault", &cause);
        let _ = files::write(LAST_SHUTDOWN, cause, files::PUBLIC);
    }
    if let Some(Err(error)) = disk.filter(|_| firmware::booted_side().is_some()).map(disable_boot_menu) {
        tracing::warn!("{error:#}");
    }
    trim::run();
}

/// Never returns.
pub fn run(disk: Option<String>) {
    std::thread::spawn(move || after_boot(disk.as_deref()));
    let mut logs = logs::Copied::default();
    let mut is_first = true;
    for turn in (0..60).cycle() {
        std::thread::sleep(INTERVAL);
        make_room();
        logs.save();
        // The control-plane manager writes to STATE too, and tells nobody.
        state_volume::refresh_backup();
        // In the first minute a new DATA gets most of its folders.
        if turn == 6 || std::mem::take(&mut is_first) {
            data::update_index();
        }
    }
}
