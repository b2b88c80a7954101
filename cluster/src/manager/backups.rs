//! Takes the scheduled snapshots. One gets its name only after a store has been restored from it.

use std::convert::Infallible;
use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use age::pq::{Identity, Recipient};
use anyhow::{Context, Result, anyhow, ensure};
use billet_api::text;
use billet_files::note;
use billet_server::now;
use nix::sys::statvfs::statvfs;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::{Manager, etcd, stored_config};
use crate::protocol::{ControlPlaneConfig, Schedule};
use crate::{archive, files, snapshot};

const PACE: Duration = Duration::from_secs(5);
/// After a failure, and after etcd's start, when the host is busy enough.
const PAUSE: Duration = Duration::from_secs(300);
/// In etcd's folder, which a reset or a dismissal deals with. What a power cut leaves there goes at the next snapshot.
const WORK: &str = "snapshot-work";

fn owner(config: &ControlPlaneConfig) -> String {
    format!("{}_{}", config.settings.name, config.name)
}

/// Times and names, the newest last.
pub fn saved(config: &ControlPlaneConfig) -> Vec<(u64, String)> {
    let entries = config.snapshots.iter().flat_map(|schedule| fs::read_dir(&schedule.folder)).flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let mut all: Vec<_> = names.filter_map(|name| Some((archive::time(&owner(config), &name)?, name))).collect();
    all.sort();
    all
}

pub fn open(config: &ControlPlaneConfig, name: &str) -> Result<File> {
    let schedule = config.snapshots.as_ref().filter(|_| saved(config).iter().any(|(_, own)| own == name));
    Ok(File::open(schedule.context("it has no such snapshot")?.folder.join(name))?)
}

/// kubelet evicts pods when less than a tenth is free.
fn check_room(folder: &Path, needed: u64) -> Result<()> {
    let disk = statvfs(folder).with_context(|| folder.display().to_string())?;
    let spare = disk.blocks_available().saturating_sub(disk.blocks() / 10) * disk.fragment_size();
    ensure!(spare > needed, "{} lacks room: it takes {} MiB", folder.display(), needed >> 20);
    Ok(())
}

async fn take(config: &ControlPlaneConfig, schedule: &Schedule) -> Result<()> {
    let (work, name) = (etcd::path(WORK), archive::name(&owner(config), now()));
    let (plain, target) = (work.join("snapshot.db"), schedule.folder.join(&name));
    fs::create_dir(&work)?;
    let draft = files::draft(&target)?;
    check_room(&work, 3 * etcd::size())?;
    check_room(&schedule.folder, etcd::size())?;
    etcd::save(&plain).await?;
    // The host cannot open what is for the operator alone, so it adds a key that it forgets after the check.
    let (own, path) = (Identity::generate(), plain.clone());
    let operator: Recipient = schedule.recipient.parse().map_err(|cause: &str| anyhow!(cause))?;
    let there_and_back = move || {
        archive::pack(File::open(&path)?, &[operator, own.to_public()], draft.file())?;
        archive::unpack(File::open(draft.path())?, &[own], File::create(&path)?)?;
        snapshot::verify(&File::open(&path)?).map(|()| draft)
    };
    let draft = spawn_blocking(there_and_back).await??;
    let keys = etcd::try_restore(&plain, &work.join("restored")).await?;
    draft.replace(files::SECRET).with_context(|| format!("cannot write {}", target.display()))?;
    note!("saved {name}, from which {keys} keys were restored");
    Ok(())
}

/// Leaves the newest `keep`. One with a time in the future counts as the oldest.
fn prune(config: &ControlPlaneConfig, schedule: &Schedule) -> Result<Vec<String>> {
    let mut all = saved(config);
    all.sort_by_key(|(time, _)| *time <= now());
    all.truncate(all.len().saturating_sub(schedule.keep));
    all.into_iter().map(|(_, name)| files::remove(schedule.folder.join(&name)).map(|()| name)).collect()
}

#[derive(Default)]
struct Uploads {
    /// The last file that was sent, and under which schedule.
    sent: Option<(String, Schedule)>,
    /// Files that have left the folder. They leave the store only once it has a newer one.
    outdated: Vec<String>,
}

async fn pass(config: &ControlPlaneConfig, schedule: &Schedule, uploads: &mut Uploads) -> Result<()> {
    let times: Vec<u64> = saved(config).into_iter().map(|(time, _)| time).collect();
    if archive::is_due(&times, 60 * u64::from(schedule.every_minutes), now()) {
        files::remove(etcd::path(WORK))?;
        take(config, schedule).await.and(files::remove(etcd::path(WORK)))?;
        let pruned = prune(config, schedule)?;
        uploads.outdated.extend(pruned.into_iter().filter(|_| schedule.s3.is_some()));
    }
    let newest = saved(config).into_iter().rfind(|(time, _)| *time <= now()).map(|(_, name)| (name, schedule.clone()));
    let (Some(store), Some((name, _))) = (schedule.s3.clone(), newest.clone()) else { return Ok(()) };
    if uploads.sent != newest {
        let (path, outdated) = (schedule.folder.join(&name), uploads.outdated.clone());
        let send = move || {
            store.upload(&path, &name)?;
            // A login that may not delete is a good one for backups.
            for (old, error) in outdated.iter().filter_map(|old| Some((old, store.delete(old).err()?))) {
                note!("{old} stays in the store: {error:#}");
            }
            anyhow::Ok(())
        };
        spawn_blocking(send).await??;
        *uploads = Uploads { sent: newest, outdated: Vec::new() };
    }
    Ok(())
}

pub async fn keep(manager: &Manager) -> Infallible {
    let (mut uploads, mut since, mut last) = (Uploads::default(), Instant::now(), None);
    loop {
        sleep(PACE).await;
        let config = stored_config().ok().flatten().filter(|config| config.snapshots.is_some());
        let schedule = config.as_ref().and_then(|config| config.snapshots.clone());
        // A new schedule is tried at once, so that its fault shows while the operator is there.
        let is_changed = last.is_some() && last != schedule;
        let fault = match (&config, &schedule) {
            (Some(config), Some(schedule)) => {
                let pause = PAUSE.min(Duration::from_secs(15 * u64::from(schedule.every_minutes)));
                if etcd::is_held() || !etcd::is_listening(etcd::PORT).await {
                    since = Instant::now();
                    continue;
                } else if !is_changed && since.elapsed() < pause {
                    last = Some(schedule.clone());
                    continue;
                }
                pass(config, schedule, &mut uploads).await.err().map(|error| text::brief(&format!("{error:#}"), 400))
            }
            _ => None,
        };
        if let Some(fault) = &fault {
            note!("a scheduled snapshot has failed: {fault}");
            since = Instant::now();
        }
        last = schedule;
        let _ = manager.publish(|outcome| outcome.upkeep.snapshot_fault = fault);
    }
}
