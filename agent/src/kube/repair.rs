//! Mends what would keep a node down until someone drove out to it: a full DATA, and torn files of its services.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use billet_api::ops::Space;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::statfs::{EXT4_SUPER_MAGIC, TMPFS_MAGIC, statfs};
use serde::de::IgnoredAny;
use tokio::sync::Notify;

use super::kube::containerd;
use super::kube::pods::PLUGINS;
use super::{events, state_volume, status, storage};
use crate::{files, logs, services, workloads};

/// Space that is held back, so that kubelet can still start on a full DATA, and evict what filled it.
const RESERVE: &str = "/var/lib/billet/reserve";
const RESERVE_SIZE: u64 = 128 << 20;
const IMAGES: &str = "/var/lib/containerd";
const DAMAGED_IMAGES: &str = "/var/lib/containerd.damaged";
/// What kubelet notes of running containers. After a boot there are none, and a stale or torn note stops kubelet.
const PER_BOOT: [&str; 5] = [
    "actuated_pods_state",
    "allocated_pods_state",
    "cpu_manager_state",
    "memory_manager_state",
    "pod_status_manager_state",
];
/// These still mean something after a boot, unless they are torn.
const LASTING: [&str; 2] = ["device-plugins/kubelet_internal_checkpoint", "dra_manager_state"];
const BEGUN: &str = "/run/billet/last-shutdown";
/// What CNI has noted of each pod's network. One that is torn keeps its pod from ever being deleted.
const CNI_RESULTS: &str = "/run/cni/results";
const INTERVAL: Duration = Duration::from_secs(10);

/// Has the built-in network's file written again.
pub static CNI_MENDED: Notify = Notify::const_new();

/// Once in each boot, when DATA is mounted and before kubelet starts.
pub fn begin_boot() -> Result<()> {
    if fs::exists(BEGUN)? {
        return Ok(());
    }
    set_checkpoints_aside();
    logs::turn_over();
    let cause = logs::last_shutdown();
    if !cause.is_empty() {
        status::fine("last boot", &cause);
        events::normal("Booted", &format!("the boot before ended because {cause}"));
    }
    files::write(BEGUN, cause, files::PUBLIC)
}

pub fn last_shutdown() -> String {
    files::attribute(BEGUN)
}

/// Returns whether there were any.
fn set_checkpoints_aside() -> bool {
    let place = |name: &&str| Path::new("/var/lib/kubelet").join(name);
    let torn = LASTING.iter().map(place).filter(|path| is_torn(path));
    // Even a new name needs room.
    let put_aside =
        |path: &PathBuf| fs::rename(path, path.with_added_extension("aside")).or_else(|_| fs::remove_file(path));
    PER_BOOT.iter().map(place).chain(torn).filter(|path| put_aside(path).is_ok()).count() > 0
}

fn is_torn(path: &Path) -> bool {
    fs::read(path).is_ok_and(|bytes| serde_json::from_slice::<IgnoredAny>(&bytes).is_err())
}

/// Of DATA, once it is mounted.
pub fn space() -> Option<Space> {
    let data =
        statfs(files::DATA).ok().filter(|data| [EXT4_SUPER_MAGIC, TMPFS_MAGIC].contains(&data.filesystem_type()))?;
    let block = u64::try_from(data.block_size()).ok()?;
    Some(Space { free_bytes: data.blocks_available() * block, total_bytes: data.blocks() * block })
}

/// Gives up the reserve when DATA is full, and takes it again when there is room to spare.
pub fn make_room() {
    let is_disk = statfs(files::DATA).is_ok_and(|data| data.filesystem_type() == EXT4_SUPER_MAGIC);
    let Some(Space { free_bytes: free, .. }) = space().filter(|_| is_disk) else { return };
    if free < RESERVE_SIZE / 8 {
        let line = "DATA is full, and its reserve is given up; kubelet evicts pods until there is room";
        let _ =
            (fs::remove_file(RESERVE).map(|()| events::warning("DataFull", line)), fs::remove_dir_all(DAMAGED_IMAGES));
        status::problem("space", line);
    } else if free > 4 * RESERVE_SIZE {
        if !fs::metadata(RESERVE).is_ok_and(|file| file.len() == RESERVE_SIZE) {
            let file = fs::create_dir_all("/var/lib/billet").and_then(|()| File::create(RESERVE));
            let _ = file.map(|file| fallocate(file, FallocateFlags::empty(), 0, RESERVE_SIZE.cast_signed()));
        }
        status::clear("space");
    }
}

/// Whether each of containerd's last three starts has foundered on its database.
fn has_broken_database(log: &str) -> bool {
    let signs = ["go.etcd.io/bbolt.", "invalid database", "checksum error", "version mismatch", "file size too small"];
    let runs: Vec<&str> = log.rsplit("msg=\"starting containerd\"").take(4).collect();
    runs.len() == 4 && runs.iter().take(3).all(|run| signs.iter().any(|sign| run.contains(sign)))
}

/// Whether kubelet's last start has foundered on a checkpoint.
fn has_broken_checkpoint(log: &str) -> bool {
    let last_run = log.rsplit("\"Kubelet version\"").next().unwrap_or_default();
    ["could not restore state from checkpoint", "checkpoint is corrupted"].iter().any(|sign| last_run.contains(sign))
}

fn repaired(part: &str, line: &str) {
    status::fine(part, line);
    events::warning("StateRepaired", &format!("{part}: {line}"));
}

/// Never returns. It has a thread of its own, because DATA may hang.
pub fn watch() {
    let mut known = services::states();
    for turn in (0..60).cycle() {
        std::thread::sleep(INTERVAL);
        make_room();
        logs::save();
        // The control-plane manager writes to STATE too, and tells nobody.
        state_volume::refresh_backup();
        let states = services::states();
        for state in states
            .iter()
            .filter(|state| known.iter().all(|old| (&old.name, old.restarts) != (&state.name, state.restarts)))
        {
            state
                .last_exit
                .iter()
                .for_each(|how| events::warning("ServiceRestarted", &format!("{} {how}", state.name)));
        }
        known = states;
        for state in known.iter().filter(|state| state.is_crash_looping(crate::uptime().as_secs())) {
            match mend(&state.name) {
                Ok(()) => status::clear("recovery"),
                Err(error) => status::problem("recovery", format!("{error:#}")),
            }
        }
        if turn % 6 == 0 {
            mend_cni();
        }
        // In the first minute a new DATA gets most of its folders.
        if turn == 0 || turn == 6 {
            storage::update_index();
        }
    }
}

fn mend(service: &str) -> Result<()> {
    let log = format!("{}/{service}.log", files::LOGS);
    if service == "kubelet" && has_broken_checkpoint(&files::attribute(&log)) && set_checkpoints_aside() {
        repaired(service, "a checkpoint is damaged, so its checkpoints are set aside");
    } else if service == containerd::NAME && has_broken_database(&files::attribute(&log)) {
        let _ = fs::remove_dir_all(DAMAGED_IMAGES);
        fs::rename(IMAGES, DAMAGED_IMAGES).context("cannot set containerd's state aside")?;
        fs::rename(&log, format!("{log}.1"))?;
        repaired(service, "its database is damaged, so its state is set aside; images will be pulled again");
        // Containers that still run would belong to nobody.
        if workloads::is_populated("kubepods") {
            services::shut_down(services::REBOOT, "containerd's damaged state was set aside")?;
        }
    }
    Ok(())
}

fn mend_cni() {
    let is_settled = |path: &Path| {
        path.metadata().and_then(|file| file.modified()).is_ok_and(|at| at.elapsed().is_ok_and(|age| age > INTERVAL))
    };
    let notes = files::names(CNI_RESULTS).into_iter().map(|name| Path::new(CNI_RESULTS).join(name));
    for path in notes.chain([PLUGINS.into()]).filter(|path| is_torn(path) && is_settled(path)) {
        if fs::remove_file(&path).is_ok() {
            repaired("cni", &format!("{} is damaged, and is removed", path.display()));
            CNI_MENDED.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn disk_5_only_repeated_failures_of_the_database_count() {
        let (bad, panic, other) = ("error=\"invalid database\"", "panic\ngo.etcd.io/bbolt.(*DB).page", "no space left");
        for (runs, broken) in [
            (&[bad, bad][..], false),
            (&[bad, bad, bad], true),
            (&[other, panic, bad, panic], true),
            (&[bad, bad, bad, other], false),
            (&[other, other, other], false),
        ] {
            let log: String =
                runs.iter().map(|end| format!("level=info msg=\"starting containerd\"\n{end}\n")).collect();
            assert_eq!(super::has_broken_database(&log), broken, "{runs:?}");
        }
    }
}
