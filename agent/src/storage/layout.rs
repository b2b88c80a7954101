//! Lays out the host's disk, and makes DATA ready for use.

mod data;
pub mod e2fs;
#[cfg(test)]
pub mod images;
mod index;
mod repair;
#[cfg(test)]
mod tests;

use std::fs::{self, File};

use anyhow::{Context, Result};
use billet_disk::layout::{Part, Table};
use nix::mount::MsFlags;

pub use self::data::{may_hold_etcd, order_data_erasure, order_data_reset, update_index};
pub use self::index::FILE as INDEX_FILE;
use super::state::State;
use super::{recover, state_volume, status};
use crate::disks::{self, partition_device};
use crate::files::{self, DATA};

/// Completes the table and writes it. A new STATE starts with the files in `seed`.
pub fn lay_out(disk: &str, file: &File, mut table: Table, seed: Option<&str>) -> Result<()> {
    let mut guids = files::random::<256>()?.as_chunks::<16>().0.to_vec();
    let changed = table.complete(|| guids.pop().unwrap_or_default()).with_context(|| disk.to_owned())?;
    for part in Part::ALL.into_iter().filter(|part| changed.contains(part) || partition_device(disk, *part).is_none()) {
        disks::tell_kernel(file, disk, part, table.extent(part).context("the table lost a partition")?)?;
    }
    // STATE is formatted before the table lists it. So a listed STATE that will not mount is damaged, not new.
    if changed.contains(&Part::State) {
        status::fine("disk", format!("first boot: laying out {disk}"));
        state_volume::create(disk, seed)?;
    }
    // This also mends a copy that is torn or bad. If only that fails, the other copy serves.
    match table.write(file) {
        Err(error) if changed.is_empty() => {
            status::problem("partitions", format!("cannot repair the partition table of {disk}: {error}"));
        }
        result => result?,
    }
    Ok(())
}

/// With no disk, DATA is in memory.
pub fn prepare_data(disk: Option<&str>, state: &State) -> Result<()> {
    match disk {
        _ if files::is_mount_point(DATA) => {}
        Some(disk) => data::mount(&device(disk, Part::Data)?, state)?,
        None => files::mount("tmpfs", DATA, "tmpfs", MsFlags::empty(), "mode=755,size=50%")?,
    }
    recover::make_room();
    recover::begin_boot()?;
    ["/run/cni", "/var/log", "/var/lib/billet/opt/upper", "/var/lib/billet/opt/work"]
        .iter()
        .try_for_each(fs::create_dir_all)?;
    // CNI's notes are about pods, none of which outlives a boot, and one torn by a power cut blocks its pod for good.
    for (link, target) in [("/var/run", "/run"), ("/var/lib/cni", "/run/cni")] {
        if fs::symlink_metadata(link).is_err() {
            std::os::unix::fs::symlink(target, link)?;
        }
    }
    // kubelet serves /var/log to those whom the cluster allows.
    if !files::is_mount_point("/var/log/billet") {
        files::mount(files::LOGS, "/var/log/billet", "", MsFlags::MS_BIND, "")?;
    }
    // Other network plugins install themselves beside ours. With no index, the root below may change between boots.
    if !files::is_mount_point("/opt") {
        let layers =
            "lowerdir=/opt,upperdir=/var/lib/billet/opt/upper,workdir=/var/lib/billet/opt/work,index=off,xino=off";
        files::mount("overlay", "/opt", "overlay", MsFlags::MS_NODEV, layers)?;
    }
    Ok(())
}

pub fn device(disk: &str, part: Part) -> Result<String> {
    partition_device(disk, part).with_context(|| format!("{disk} has no partition {}", part.label()))
}
