//! What PID 1 and its children need of the kernel and the firmware. Nothing here knows of a cluster or a runtime.

#![warn(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

pub mod boot;
pub mod boot_entry;
pub mod busy;
pub mod console;
pub mod device_nodes;
pub mod disk_links;
pub mod disks;
pub mod drivers;
pub mod esp;
pub mod files;
pub mod firmware;
pub mod hardware;
pub mod health;
pub mod logs;
pub mod loops;
pub mod mapper;
pub mod mirror;
pub mod modules;
pub mod multipath;
pub mod nft;
pub mod paths;
mod scsi;
mod serial;
pub mod system_disk;
pub mod trust;
pub mod udev;
mod uevents;
pub mod volumes;

use std::time::{Duration, UNIX_EPOCH};

/// The present, in Unix seconds.
pub fn now() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}

/// Time since boot, which means the same to every process.
pub fn uptime() -> Duration {
    nix::time::ClockId::CLOCK_MONOTONIC.now().map(Duration::from).unwrap_or_default()
}

/// Differs from one boot to the next.
pub fn boot_id() -> String {
    files::attribute("/proc/sys/kernel/random/boot_id")
}
