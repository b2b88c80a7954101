//! Mends what would keep a node down until someone drove out to it: a full DATA, and torn files of its services.

use std::convert::Infallible;
use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::statfs::{EXT4_SUPER_MAGIC, statfs};

use super::kube::containerd;
use super::{Node, status};
use crate::{files, services};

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
const CHECKPOINTS_DONE: &str = "/run/billet/checkpoints-set-aside";

/// Once in each boot, before kubelet starts.
pub fn set_checkpoints_aside() -> Result<()> {
    if fs::exists(CHECKPOINTS_DONE)? {
        return Ok(());
    }
    let place = |name: &&str| Path::new("/var/lib/kubelet").join(name);
    let torn = LASTING.iter().map(place).filter(|path| files::read_json::<serde_json::Value>(path).is_err());
    for path in PER_BOOT.iter().map(place).chain(torn) {
        // Even a new name needs room.
        let _ = fs::rename(&path, path.with_added_extension("aside")).or_else(|_| fs::remove_file(&path));
    }
    files::write(CHECKPOINTS_DONE, "", files::PUBLIC)
}

/// Gives up the reserve when DATA is full, and takes it again when there is room to spare.
pub fn make_room() {
    let Some(data) = statfs(files::DATA).ok().filter(|data| data.filesystem_type() == EXT4_SUPER_MAGIC) else { return };
    let free = data.blocks_available() * u64::try_from(data.block_size()).unwrap_or(0);
    if free < RESERVE_SIZE / 8 {
        let _ = (fs::remove_file(RESERVE), fs::remove_dir_all(DAMAGED_IMAGES));
        status::problem("space", "DATA is full, and its reserve is given up; kubelet evicts pods until there is room");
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

pub async fn run(node: &Node) -> Result<Infallible> {
    node.data.subscribe().wait_for(|mounted| *mounted).await?;
    let log = format!("{}/{}.log", files::LOGS, containerd::NAME);
    loop {
        tokio::time::sleep(Duration::from_secs(5)).await;
        make_room();
        if tokio::net::UnixStream::connect(containerd::SOCKET).await.is_ok()
            || !has_broken_database(&files::attribute(&log))
        {
            continue;
        }
        let _ = tokio::task::spawn_blocking(|| fs::remove_dir_all(DAMAGED_IMAGES)).await;
        fs::rename(IMAGES, DAMAGED_IMAGES).context("cannot set containerd's state aside")?;
        fs::rename(&log, format!("{log}.1"))?;
        status::fine("containerd", "its database is damaged, so its state is set aside; images will be pulled again");
        // Containers that still run would belong to nobody.
        if files::attribute("/sys/fs/cgroup/kubepods/cgroup.events").contains("populated 1") {
            services::tell_init(services::REBOOT)?;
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
