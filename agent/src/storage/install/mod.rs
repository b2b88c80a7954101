//! Where a host keeps its key, and how one that runs from memory gets onto a disk.
//!
//! The key reaches the disk first and the boot sector last. So a power cut at any moment leaves a disk that is blank,
//! or one that has the key and on which the next boot finishes the install.

mod boot_entry;
mod plan;
mod wipe;
mod write;

use std::convert::Infallible;
use std::fs::{self, File};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use billet_api::config::{Install, InstallMode};
use billet_api::disk::{self, Choice, Contents, Drive};
use billet_disk::contents::{self, Found};
use tokio::task::spawn_blocking;

use self::plan::Situation;
use super::state::{HandOver, State};
use super::{Node, settings, state_volume, status, update, vault};
use crate::files::{self, STATE};
use crate::init::{Boot, Start};
use crate::live::Live;
use crate::trust::seal::Purpose;
use crate::{disks, services};

const PART: &str = "install";
/// Notes for the next child: the disk that STATE is on, the settings that were dealt with, and a hand-over that failed.
const HOME: &str = "/run/billet/install/home";
const HANDLED: &str = "/run/billet/install/handled";
const CAME_BACK: &str = "/run/billet/install/came-back";
const SEED: &str = "/run/billet/install/state";
const UKI: &str = "/run/billet/install/disk.efi";
/// The disks count as all there once none has come for this long.
const SETTLING: Duration = Duration::from_secs(3);

/// Mounts STATE, and returns the disk that it is on.
pub fn find_home(boot: &Boot, state: &State) -> Result<Option<String>> {
    if !files::is_mount_point(STATE) {
        let home = match &boot.start {
            Start::Disk(disk) => Some(disk.clone()),
            Start::Live(live) => take_disk(boot, live),
        };
        files::write(HOME, home.as_deref().unwrap_or_default(), files::PUBLIC)?;
        if !home.map_or(Ok(false), |disk| state_volume::mount(boot, &disk))? {
            files::write(HOME, "", files::PUBLIC)?;
            files::mount("tmpfs", STATE, "tmpfs", files::HARDENED, "mode=700,size=16m")?;
        }
    }
    if state.recall::<HandOver>().pending {
        files::write(CAME_BACK, "", files::PUBLIC)?;
        state.remember(&HandOver { pending: false });
    }
    let home = Some(files::attribute(HOME)).filter(|disk| !disk.is_empty());
    if home.is_some() || vault::locked().is_some() {
        wipe::disarm();
    }
    Ok(home)
}

/// The disk that has the key, or else one that is made ready for it. Why there is none is for [`run`] to tell.
fn take_disk(boot: &Boot, live: &Live) -> Option<String> {
    let local = settings::peek(boot);
    let install = local.config().install;
    if install.mode(live.medium.is_iso) == InstallMode::Ram {
        return None;
    }
    let (start, mut seen, mut since) = (Instant::now(), disks::list(), Instant::now());
    while since.elapsed() < SETTLING && start.elapsed() < 10 * SETTLING {
        std::thread::sleep(SETTLING / 12);
        if std::mem::replace(&mut seen, disks::list()) != seen {
            since = Instant::now();
        }
    }
    let drives = survey(&install);
    let drive = match disk::homes(&install, &drives)[..] {
        [home] => home,
        [] if local.faults.is_empty() => {
            let chosen = disk::choose(&install, &drives).disk.ok()?;
            write::claim(chosen, None).ok().map(|()| chosen)?
        }
        _ => return None,
    };
    Some(disks::name(drive).into())
}

fn survey(install: &Install) -> Vec<Drive> {
    let look = |drive: Drive| {
        let found = File::open(&drive.path).and_then(|file| contents::examine(&file));
        let boot_medium = matches!(found, Ok(Found::Iso(_)));
        let contents = match found {
            Ok(Found::Blank) => Contents::Blank,
            Ok(Found::Image) => Contents::Image,
            Ok(Found::Host { bootable: false }) => Contents::Identity,
            Ok(Found::Host { bootable: true }) => Contents::Installed,
            Ok(Found::Iso(label)) => Contents::Foreign(format!("the ISO {label}")),
            Ok(Found::Foreign(what)) => Contents::Foreign(what),
            // It may hold a key, so not even `wipe` gets at it.
            Err(error) => return Drive { read_only: true, contents: Contents::Foreign(error.to_string()), ..drive },
        };
        Drive { boot_medium, contents, ..drive }
    };
    let mut drives: Vec<Drive> =
        disks::list().into_iter().filter(|drive| disk::is_disk(disks::name(drive))).map(look).collect();
    wipe::mark_late_disks(install, &mut drives);
    drives
}

/// Acts at the start, and again only when `[install]` changes: a disk that is attached later is somebody's volume.
pub async fn run(node: &Node) -> Result<Infallible> {
    let Start::Live(live) = &node.boot.start else { return std::future::pending().await };
    let mut configs = node.site_config.subscribe();
    loop {
        let install = configs.borrow_and_update().install.clone();
        let stamp = format!("{install:?}");
        // A disk that is locked is neither written nor booted.
        let is_settled = files::attribute(HANDLED) == stamp || vault::locked().is_some();
        let restarts = if is_settled { Ok(false) } else { act(node, live, &install).await };
        if let Ok(true) = restarts {
            services::shut_down(services::REBOOT, "it was installed on its disk")?;
            return std::future::pending().await;
        }
        // Even an install that fails leaves a node that runs.
        super::mount_data(node.home.borrow().clone(), &node.state, &node.data);
        restarts?;
        files::write(HANDLED, stamp, files::PUBLIC)?;
        configs.changed().await?;
    }
}

/// Returns whether the machine should restart.
async fn act(node: &Node, live: &Live, install: &Install) -> Result<bool> {
    let mode = install.mode(live.medium.is_iso);
    let settings = install.clone();
    let drives = if mode == InstallMode::Ram { Vec::new() } else { spawn_blocking(move || survey(&settings)).await? };
    let Choice { disk: chosen, verdicts } = disk::choose(install, &drives);
    let home = node.home.borrow().clone();
    // Of several paths to the disk, the one that STATE is mounted by stays in use.
    let in_use = drives.iter().find(|drive| Some(disks::name(drive)) == home.as_deref());
    let chosen = chosen.map(|chosen| in_use.filter(|own| own.is_same_disk(chosen)).unwrap_or(chosen));
    let plan = plan::plan(&Situation {
        mode,
        chosen: chosen.clone(),
        home: home.as_deref(),
        has_tpm_key: Purpose::Identity.key().is_ok(),
        is_uefi: files::is_mount_point(files::EFI_VARIABLES),
        came_back: fs::exists(CAME_BACK)?,
        has_faults: !node.provision.borrow().local().faults.is_empty(),
    });
    let Ok(drive) = chosen else {
        verdicts.iter().for_each(|(drive, verdict)| status::fine(disks::name(drive), format!("{drive}: {verdict}")));
        plan.tell(PART);
        return Ok(false);
    };
    let disk = disks::name(drive).to_owned();
    if plan.claims {
        // This blocks every other part, and so none can write to the old STATE once it has been copied.
        node.state.copy_to(SEED)?;
        write::claim(drive, Some(SEED))?;
        fs::remove_dir_all(SEED)?;
        ensure!(state_volume::mount(&node.boot, &disk)?, "the new STATE does not open");
        files::write(HOME, &disk, files::PUBLIC)?;
        update(&node.home, Some(disk.clone()));
        wipe::disarm();
    }
    if plan.installs {
        status::fine(PART, format!("installing on {}", drive.path));
        live.source.fetch(&live.medium.disk_uki, UKI).await?;
        let (disk, slot, config) = (disk.clone(), node.boot.slot.clone(), node.provision.borrow().local().for_esp()?);
        spawn_blocking(move || write::system(&disk, &slot, UKI, &config)).await??;
        fs::remove_file(UKI)?;
    }
    if plan.restarts {
        // Most firmware finds the disk's loader without an entry.
        if let Err(error) = boot_entry::make_first(&disk) {
            status::problem("firmware", format!("cannot add a boot entry: {error:#}; make {disk} the first to boot"));
        }
        node.state.save(&HandOver { pending: true })?;
    }
    plan.tell(PART);
    Ok(plan.restarts)
}
