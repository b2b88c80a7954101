//! Repairs torn files of containerd, kubelet and CNI, which would keep a node down until someone drove out to it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use billet_init::{services, workloads};
use billet_sys::paths::{self, CHECKPOINTS_CLEARED};
use billet_sys::{files, uptime};
use serde::de::IgnoredAny;
use tokio::sync::Notify;

use super::cni::PLUGINS;
use crate::model::{events, status};
use crate::probe::liveness::CONTAINERD;

const IMAGES: &str = "/var/lib/containerd";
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
/// What CNI has noted of each pod's network. One that is torn keeps its pod from ever being deleted.
const CNI_RESULTS: &str = "/run/cni/results";
const INTERVAL: Duration = Duration::from_secs(10);

/// Has the built-in network's file written again.
pub static CNI_REPAIRED: Notify = Notify::const_new();

/// Once in each boot, when DATA is mounted and before kubelet starts.
pub fn begin_boot() -> Result<()> {
    if !fs::exists(CHECKPOINTS_CLEARED)? {
        set_checkpoints_aside();
    }
    files::write(CHECKPOINTS_CLEARED, "", files::PUBLIC)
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
    for turn in (0..6).cycle() {
        std::thread::sleep(INTERVAL);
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
        for state in known.iter().filter(|state| state.is_crash_looping(uptime().as_secs())) {
            match repair(&state.name) {
                Ok(()) => status::clear("recovery"),
                Err(error) => status::problem("recovery", format!("{error:#}")),
            }
        }
        if turn == 0 {
            repair_cni();
        }
    }
}

fn repair(service: &str) -> Result<()> {
    let log = format!("{}/{service}.log", paths::LOGS);
    if service == "kubelet" && has_broken_checkpoint(&files::attribute(&log)) && set_checkpoints_aside() {
        repaired(service, "a checkpoint is damaged, so its checkpoints are set aside");
    } else if service == CONTAINERD && has_broken_database(&files::attribute(&log)) {
        let _ = fs::remove_dir_all(files::DAMAGED_IMAGES);
        fs::rename(IMAGES, files::DAMAGED_IMAGES).context("cannot set containerd's state aside")?;
        fs::rename(&log, format!("{log}.1"))?;
        repaired(service, "its database is damaged, so its state is set aside; images will be pulled again");
        // Containers that still run would belong to nobody.
        if workloads::is_populated("kubepods") {
            services::shut_down(services::REBOOT, "containerd's damaged state was set aside")?;
        }
    }
    Ok(())
}

fn repair_cni() {
    let is_settled = |path: &Path| {
        path.metadata().and_then(|file| file.modified()).is_ok_and(|at| at.elapsed().is_ok_and(|age| age > INTERVAL))
    };
    let notes = files::names(CNI_RESULTS).into_iter().map(|name| Path::new(CNI_RESULTS).join(name));
    for path in notes.chain([PLUGINS.into()]).filter(|path| is_torn(path) && is_settled(path)) {
        if fs::remove_file(&path).is_ok() {
            repaired("cni", &format!("{} is damaged, and is removed", path.display()));
            CNI_REPAIRED.notify_one();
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
