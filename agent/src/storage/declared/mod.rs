//! The volumes that the site config declares. Each pass looks at what is there, and adds what is missing.
//!
//! A volume is built in layers: a partition on each disk, or a file on DATA; encryption; an array; and its format.

mod format;
mod link;
mod member;
mod note;
mod pass;
mod program;
mod raid;
mod share;

use std::convert::Infallible;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use billet_api::disk::Drive;
use billet_api::ops::VolumeState;
use billet_api::text;
use billet_sys::volumes;
use tokio::task::spawn_blocking;

use self::pass::Pass;
use super::publish::Storage;
use super::{survey, upkeep};
use crate::model::channel::Input;
use crate::model::config::EffectiveConfig;
use crate::model::status;
use crate::model::volumes::Volumes;

/// Between looks at what the kernel says of the disks, which wake none of them.
const GLANCE: Duration = Duration::from_secs(5);
/// A volume that has a problem is tried again after this long, though nothing seems to have changed.
const RETRY: Duration = Duration::from_secs(120);

/// Whether the volumes have been given up for this boot. A pass holds the lock.
static IS_RELEASED: Mutex<bool> = Mutex::new(false);

/// Acts only once the host is approved. Until then, its disks may be another system's.
pub async fn run(storage: &Storage, mut configs: Input<EffectiveConfig>) -> Result<Infallible> {
    storage.volumes.input().wait_for(Volumes::has_data).await;
    configs.wait_for(|effective| effective.enrolment.as_ref().is_some_and(|held| !held.revoked)).await;
    let (mut pass, mut passed) = (Pass::default(), Instant::now());
    let mut seen = None;
    loop {
        let effective = configs.latest();
        if effective.config.volumes.is_empty() {
            publish(storage, Vec::new());
            seen = None;
            configs.changed().await;
            continue;
        }
        let now = Some((effective.config.volumes.clone(), spawn_blocking(glance).await?));
        let has_problem = storage.volumes.get().declared.iter().flatten().any(|volume| volume.problem.is_some());
        if seen != now || (has_problem && passed.elapsed() > RETRY) {
            let own = storage.clone();
            let work = move || {
                let is_released = IS_RELEASED.lock().unwrap_or_else(PoisonError::into_inner);
                let states = (!*is_released).then(|| pass.run(&own, &effective));
                (pass, states)
            };
            let (returned, states) = spawn_blocking(work).await?;
            let Some(states) = states else { return std::future::pending().await };
            (pass, passed, seen) = (returned, Instant::now(), now);
            publish(storage, states?);
        }
        let _ = tokio::time::timeout(GLANCE, configs.changed()).await;
    }
}

fn glance() -> (Vec<Drive>, Vec<String>) {
    (survey::drives(), raid::health())
}

fn publish(storage: &Storage, states: Vec<VolumeState>) {
    let component = |volume: &VolumeState| format!("volume {}", volume.name);
    for old in storage.volumes.get().declared.iter().flatten() {
        if states.iter().all(|new| new.name != old.name) {
            status::note(&component(old), "");
        }
    }
    for volume in &states {
        let place = if volume.disks.is_empty() { String::new() } else { format!(" ({})", text::list(&volume.disks)) };
        match &volume.problem {
            None => status::fine(&component(volume), format!("open: {}{place}", volume.kind)),
            Some(cause) if volume.open => status::problem(&component(volume), format!("open, but {cause}")),
            Some(cause) => status::problem(&component(volume), format!("no pod can use it: {cause}")),
        }
    }
    storage.volumes.modify(|volumes| volumes.declared = Some(states));
}

/// With the room that is left on each file system.
pub fn states(volumes: &Volumes) -> Vec<VolumeState> {
    let measure = |state: &VolumeState| {
        let path = Some(volumes::path(&state.name)).filter(|path| state.open && std::path::Path::new(path).is_dir());
        VolumeState { space: path.and_then(|path| upkeep::space_of(&path)), ..state.clone() }
    };
    volumes.declared.iter().flatten().map(measure).collect()
}

/// Closes all volumes until the next boot, and takes down whatever is built on these disks. The pods must have ended.
pub fn release(paths: &[String]) {
    *IS_RELEASED.lock().unwrap_or_else(PoisonError::into_inner) = true;
    volumes::close_all();
    paths.iter().for_each(|path| volumes::take_down_disk(path.trim_start_matches("/dev/")));
}
