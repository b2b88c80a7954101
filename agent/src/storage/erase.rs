//! Writes zeros over all that a host has stored, while it stays in reach by the key in its memory.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use billet_api::disk::Drive;
use billet_api::ops::Erasure;
use billet_api::text;
use billet_disk::ext4::BLOCK;
use billet_disk::layout::Part;
use billet_init::services;
use billet_init::workloads::{self, Waiter};
use billet_sys::{busy, disks, files};

use super::publish::Storage;
use super::{data, declared, state_volume};
use crate::model::state::State;
use crate::model::status;

const COMPONENT: &str = "erase";
const STEP: u64 = 64 << 20;
/// How long an operator's question is held for the end.
const HOLD: Duration = Duration::from_secs(15);
/// How long an erased host waits to be revoked before it powers off anyway.
const LINGER: Duration = Duration::from_secs(600);

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);

nix::ioctl_write_ptr_bad!(zero_out, nix::request_code_none!(0x12, 127), [u64; 2]);
nix::ioctl_write_ptr_bad!(halt_file_system, nix::request_code_read!(b'X', 125, 4), u32);

/// The disks that were named, and how it stands.
fn job() -> MutexGuard<'static, Option<(Vec<String>, Erasure)>> {
    static JOB: Mutex<Option<(Vec<String>, Erasure)>> = Mutex::new(None);
    JOB.lock().unwrap_or_else(PoisonError::into_inner)
}

fn note(state: Erasure) {
    job().iter_mut().for_each(|(_, old)| *old = state.clone());
}

/// From then on DATA may be unreadable, even if the erasure has failed.
pub fn has_begun() -> bool {
    HAS_BEGUN.load(Ordering::Relaxed)
}

/// The paths of the disks that an operator names by path, kernel name, serial number or WWN.
pub fn plan(system_disk: Option<&str>, names: &[String]) -> Result<Vec<String>> {
    choose(&disks::list(), &system_disk.map(disks::below).unwrap_or_default(), names)
}

fn choose(drives: &[Drive], own: &[String], names: &[String]) -> Result<Vec<String>> {
    let own: Vec<&Drive> = drives.iter().filter(|drive| own.iter().any(|disk| disk == disks::name(drive))).collect();
    let mut paths: Vec<String> = Vec::new();
    for name in names {
        let fits = |d: &&Drive| !name.is_empty() && [&*d.path, disks::name(d), &d.serial, &d.wwn].contains(&&**name);
        match billet_api::disk::one_path_each(drives.iter().filter(fits).collect())[..] {
            [drive] if own.iter().any(|own| own.is_same_disk(drive)) => {
                bail!("{name} is the host's own disk, which needs no naming")
            }
            [drive] if drive.read_only => bail!("{name} is read-only"),
            [drive] => paths.extend((!paths.contains(&drive.path)).then(|| drive.path.clone())),
            [] => bail!("no disk is called {name:?}; there are {}", text::list(drives.iter().map(|drive| &drive.path))),
            _ => bail!("several disks are called {name:?}; give a path"),
        }
    }
    Ok(paths)
}

/// Returns whether it began just now.
pub fn begin(storage: &Storage, names: &[String]) -> Result<bool> {
    let storage = storage.clone();
    let system_disk = storage.volumes.get().system_disk.clone();
    let mut job = job();
    if let Some((named, _)) = &*job {
        ensure!(named == names, "an erasure with other disks has begun: {named:?}");
        return Ok(false);
    }
    let others = plan(system_disk.as_deref(), names)?;
    HAS_BEGUN.store(true, Ordering::Relaxed);
    std::thread::Builder::new().spawn(move || match erase(&storage.state, system_disk.as_deref(), others) {
        Err(error) => {
            status::problem(COMPONENT, format!("{error:#}; no pod runs until the next boot"));
            note(Erasure::Failed(format!("{error:#}")));
        }
        Ok(erased) => {
            status::fine(COMPONENT, "done; this host powers off once it is revoked");
            storage.volumes.modify(|volumes| volumes.is_erased = true);
            note(Erasure::Done(erased));
            std::thread::sleep(LINGER);
            let _ = services::shut_down(services::POWER_OFF, "it was erased");
        }
    })?;
    *job = Some((names.into(), Erasure::Running("stopping pods".into())));
    Ok(true)
}

/// A failure is told once, and the next order tries again.
pub async fn progress() -> Option<Erasure> {
    let asked = Instant::now();
    while matches!(*job(), Some((_, Erasure::Running(_)))) && asked.elapsed() < HOLD {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    let mut job = job();
    job.take_if(|(_, state)| matches!(state, Erasure::Failed(_))).or_else(|| job.clone()).map(|(_, state)| state)
}

struct Idle;

impl Waiter for Idle {}

/// The key goes last, so that a host whose erasure is cut short can still be told to finish it.
fn erase(state: &State, system_disk: Option<&str>, mut erased: Vec<String>) -> Result<Vec<String>> {
    services::hold(&["containerd", "iscsid", "kube-proxy"])?;
    ensure!(Idle.until_stopped(&["kubelet"], Duration::from_secs(30)), "kubelet does not stop");
    workloads::stop(&mut Idle);
    services::hold(&[])?;
    ensure!(Idle.until_stopped(&["containerd"], Duration::from_secs(30)), "containerd does not stop");
    workloads::kill_group("system/containerd");
    declared::release(&erased);
    for path in &erased {
        zero(path, &busy::take(path).with_context(|| format!("cannot have {path} to itself; it may be mounted"))?, 0)?;
    }
    let Some(disk) = system_disk else { return Ok(erased) };
    // If the power fails now, the next boot finds a half-erased DATA, and needs an order to make it anew.
    if files::is_mount_point(files::DATA)
        && let Err(error) = data::order_data_erasure(state)
    {
        tracing::warn!("{error:#}");
    }
    let open = |part| anyhow::Ok(File::options().write(true).open(disks::device(disk, part)?)?);
    for (name, part, folder) in [("DATA", Part::Data, files::DATA), ("STATE", Part::State, files::STATE)] {
        if part == Part::State {
            state_volume::condemn(disk)?;
        }
        // Containers leave mounts that keep it from being unmounted. This writes it out, and ends all writing.
        // SAFETY: the call only reads the one number that it is given.
        let _ = File::open(folder).map(|mount| unsafe { halt_file_system(mount.as_raw_fd(), &0) });
        zero(name, &open(part)?, 0)?;
        erased.push(name.into());
    }
    // The first block keeps the mark that has the next boot make STATE anew.
    zero("the backup of STATE", &open(Part::StateSpare)?, BLOCK as u64)?;
    Ok(erased)
}

fn zero(name: &str, mut device: &File, from: u64) -> Result<()> {
    status::fine(COMPONENT, format!("writing zeros over {name}"));
    let (size, zeros) = (device.seek(SeekFrom::End(0))?, vec![0; 1 << 20]);
    for start in (from..size).step_by(usize::try_from(STEP)?) {
        note(Erasure::Running(format!("{name}: {} %", start * 100 / size)));
        let end = size.min(start + STEP);
        // SAFETY: the call only reads the two numbers that it is given.
        if unsafe { zero_out(device.as_raw_fd(), &[start, end - start]) }.is_err() {
            // The kernel refuses where a file system has blocks in its cache.
            for at in (start..end).step_by(zeros.len()) {
                let piece = zeros.get(..usize::try_from(end - at)?).unwrap_or(&zeros);
                device.write_all_at(piece, at).with_context(|| format!("cannot write to {name}"))?;
            }
        }
    }
    device.sync_all().with_context(|| format!("cannot write to {name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_disk_that_is_named_beyond_doubt_is_chosen() {
        let drives = [("sda", "OWN"), ("sdb", "B"), ("sdc", "TWIN"), ("sdd", "TWIN"), ("sde", "")]
            .map(|(name, serial)| Drive { path: format!("/dev/{name}"), serial: serial.into(), ..Drive::default() });
        for (names, outcome) in [
            (&[][..], "[]"),
            (&["B", "/dev/sdb", "sdc"], "[\"/dev/sdb\", \"/dev/sdc\"]"),
            (&["B", "OWN"], "the host's own disk"),
            (&["TWIN"], "several disks"),
            (&[""], "no disk is called"),
            (&["sd*"], "no disk is called"),
        ] {
            let chosen = choose(&drives, &["sda".into()], &names.iter().map(ToString::to_string).collect::<Vec<_>>());
            assert!(chosen.map_or_else(|e| e.to_string(), |paths| format!("{paths:?}")).contains(outcome), "{names:?}");
        }
    }
}
