//! Where a host keeps its key, and how one that runs from memory gets onto a disk.
//!
//! The key reaches the disk first and the boot sector last. So a power cut at any moment leaves a disk that is blank,
//! or one that has the key and on which the next boot finishes the install.

mod plan;
mod wipe;
mod write;

use std::convert::Infallible;
use std::fs;
use std::sync::Arc;

use anyhow::{Result, ensure};
use billet_api::config::{Install, InstallMode};
use billet_api::disk::{self, Choice, Drive};
use billet_api::input::InputError;
use billet_init::services;
use billet_sys::boot::{Boot, Live, Start};
use billet_sys::files::{self, STATE};
use billet_sys::paths::{INSTALL_CAME_BACK, INSTALL_HANDLED, INSTALL_STATE, INSTALL_UKI, SYSTEM_DISK};
use billet_sys::trust::seal::Purpose;
use billet_sys::{boot_entry, disks, system_disk};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use self::plan::Situation;
use super::note::Data;
use super::publish::Storage;
use super::{state_volume, survey, vault};
use crate::model::channel::Input;
use crate::model::config::EffectiveConfig;
use crate::model::state::{State, Stored};
use crate::model::{medium, status};

const COMPONENT: &str = "install";

/// Set when a host that runs from memory restarts into its disk, and cleared by the next boot, wherever that is from.
#[derive(Default, Serialize, Deserialize)]
pub struct HandOver {
    pub pending: bool,
}

impl Stored for HandOver {
    const FILE: &str = "hand-over.json";
}

/// What an install takes from the config sources on the host itself.
pub struct LocalSettings {
    pub install: Install,
    pub has_faults: bool,
    /// What an installed disk must have on its ESP, for its host to get the same config.
    pub for_esp: Result<String, InputError>,
}

pub struct Installer {
    pub boot: Arc<Boot>,
    pub local: LocalSettings,
    pub config: Input<EffectiveConfig>,
    pub storage: Storage,
}

/// Mounts STATE, and returns the disk that it is on. `settings` is asked only by a host that runs from memory.
pub fn mount_state(boot: &Boot, state: &State, settings: impl Fn() -> LocalSettings) -> Result<Option<String>> {
    if !files::is_mount_point(STATE) {
        let system_disk = match &boot.start {
            Start::Disk(disk) => Some(disk.clone()),
            Start::Live(live) => take_disk(live, settings()).map(|disk| open(&disk)).transpose()?,
        };
        files::write(SYSTEM_DISK, system_disk.as_deref().unwrap_or_default(), files::PUBLIC)?;
        if !system_disk.map_or(Ok(false), |disk| state_volume::mount(boot, &disk))? {
            files::write(SYSTEM_DISK, "", files::PUBLIC)?;
            files::mount("tmpfs", STATE, "tmpfs", files::HARDENED, "mode=700,size=16m")?;
        }
    }
    if state.recall::<HandOver>().pending {
        files::write(INSTALL_CAME_BACK, "", files::PUBLIC)?;
        state.remember(&HandOver { pending: false });
    }
    let system_disk = Some(files::attribute(SYSTEM_DISK)).filter(|disk| !disk.is_empty());
    if system_disk.is_some() || vault::locked().is_some() {
        wipe::disarm();
    }
    Ok(system_disk)
}

fn open(disk: &str) -> Result<String> {
    system_disk::open(disk, false, &mut || ())
}

/// The disk that has the key, or else one that is made ready for it. Why there is none is for [`run`] to tell.
fn take_disk(live: &Live, LocalSettings { install, has_faults, .. }: LocalSettings) -> Option<String> {
    if install.mode(live.medium.is_iso) == InstallMode::Ram {
        return None;
    }
    disks::wait_until_settled();
    let drives = survey(&install);
    let drive = match disk::homes(&install, &drives)[..] {
        [system_disk] => system_disk,
        [] if !has_faults => {
            let chosen = disk::choose(&install, &drives).disk.ok()?;
            write::claim(chosen, None).ok().map(|()| chosen)?
        }
        _ => return None,
    };
    Some(disks::name(drive).into())
}

fn survey(install: &Install) -> Vec<Drive> {
    let mut drives: Vec<Drive> = survey::drives().into_iter().map(survey::look_at).collect();
    // A mirror is one home.
    let firsts = system_disk::one_each(drives.clone());
    drives.retain(|drive| firsts.iter().any(|first| first.is_same_disk(drive)));
    wipe::mark_late_disks(install, &mut drives);
    drives
}

/// Acts at the start, and again only when `[install]` changes: a disk that is attached later is somebody's volume.
pub async fn run(installer: &Installer) -> Result<Infallible> {
    let Start::Live(live) = &installer.boot.start else { return std::future::pending().await };
    let mut configs = installer.config.clone();
    loop {
        let install = configs.latest().config.install.clone();
        let stamp = format!("{install:?}");
        // A disk that is locked is neither written nor booted.
        let is_settled = files::attribute(INSTALL_HANDLED) == stamp || vault::locked().is_some();
        let restarts = if is_settled { Ok(false) } else { act(installer, live, &install).await };
        if let Ok(true) = restarts {
            services::shut_down(services::REBOOT, "it was installed on its disk")?;
            return std::future::pending().await;
        }
        // Even an install that fails leaves a node that runs.
        installer.storage.start_data();
        restarts?;
        files::write(INSTALL_HANDLED, stamp, files::PUBLIC)?;
        configs.changed().await;
    }
}

/// Returns whether the machine should restart.
async fn act(installer: &Installer, live: &Live, install: &Install) -> Result<bool> {
    let mode = install.mode(live.medium.is_iso);
    let settings = install.clone();
    let drives = if mode == InstallMode::Ram { Vec::new() } else { spawn_blocking(move || survey(&settings)).await? };
    let Choice { disk: chosen, verdicts } = disk::choose(install, &drives);
    let below = installer.storage.volumes.get().own_disks();
    // Of several paths to the disk, the one that STATE is mounted by stays in use.
    let in_use = drives.iter().find(|drive| below.iter().any(|disk| disk == disks::name(drive)));
    let system_disk = in_use.map(|drive| disks::name(drive).to_owned()).or(below.first().cloned());
    let chosen = chosen.map(|chosen| in_use.filter(|own| own.is_same_disk(chosen)).unwrap_or(chosen));
    let plan = plan::plan(&Situation {
        mode,
        chosen: chosen.clone(),
        system_disk: system_disk.as_deref(),
        has_tpm_key: Purpose::Identity.key().is_ok(),
        is_uefi: files::is_mount_point(files::EFI_VARIABLES),
        came_back: fs::exists(INSTALL_CAME_BACK)?,
        has_faults: installer.local.has_faults,
    });
    let Ok(drive) = chosen else {
        verdicts.iter().for_each(|(drive, verdict)| status::fine(disks::name(drive), format!("{drive}: {verdict}")));
        plan.tell(COMPONENT);
        return Ok(false);
    };
    let disk = disks::name(drive).to_owned();
    if plan.claims {
        // This blocks every component that writes to STATE, and so none can write to the old STATE once it has been
        // copied.
        installer.storage.state.copy_to(INSTALL_STATE, Data::FILE)?;
        write::claim(drive, Some(INSTALL_STATE))?;
        fs::remove_dir_all(INSTALL_STATE)?;
        let device = open(&disk)?;
        ensure!(state_volume::mount(&installer.boot, &device)?, "the new STATE does not open");
        files::write(SYSTEM_DISK, &device, files::PUBLIC)?;
        installer.storage.publish(Some(device));
        wipe::disarm();
    }
    if plan.installs {
        status::fine(COMPONENT, format!("installing on {}", drive.path));
        medium::complete(&live.source, &live.medium.disk_uki, INSTALL_UKI).await?;
        let (disk, slot, config) = (disk.clone(), installer.boot.slot.clone(), installer.local.for_esp.clone()?);
        spawn_blocking(move || write::system(&disk, &slot, INSTALL_UKI, &config)).await??;
        fs::remove_file(INSTALL_UKI)?;
    }
    if plan.restarts {
        // Most firmware finds the disk's loader without an entry.
        if let Err(error) = boot_entry::make_next(&disk, install.keep_boot_order) {
            status::problem("firmware", format!("cannot add a boot entry: {error:#}; make {disk} the first to boot"));
        }
        installer.storage.state.save(&HandOver { pending: true })?;
    }
    plan.tell(COMPONENT);
    Ok(plan.restarts)
}
