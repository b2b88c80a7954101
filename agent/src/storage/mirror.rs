//! Makes a mirror of the system disk, reports a lost disk, and rebuilds onto one that comes back or replaces it.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fs::File;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use billet_api::config::Config;
use billet_api::disk::{self, Contents, Drive};
use billet_api::text;
use billet_disk::layout::{MARGIN, Part, Table};
use billet_disk::mirror::{Member, extent};
use billet_init::services;
use billet_sys::boot::{Boot, Start};
use billet_sys::mirror::{self, ARRAY, Standing};
use billet_sys::{boot_entry, disks, esp, files, firmware};
use tokio::task::spawn_blocking;

use super::publish::Storage;
use super::{erase, survey};
use crate::model::channel::Input;
use crate::model::config::EffectiveConfig;
use crate::model::volumes::Volumes;
use crate::model::{events, status};

const COMPONENT: &str = "mirror";
const INTERVAL: Duration = Duration::from_secs(5);
/// So many looks pass before the disks are read again, though nothing seems to have changed.
const RETRY: u32 = 24;

pub async fn run(boot: &Boot, storage: &Storage, mut configs: Input<EffectiveConfig>) -> Result<Infallible> {
    let is_new_host = configs.get().enrolment.is_none();
    let (Start::Disk(disk), None) = (&boot.start, storage.volumes.get().locked_disk.clone()) else {
        return std::future::pending().await;
    };
    storage.volumes.input().wait_for(Volumes::has_data).await;
    let mut keeper = Keeper { disk: disk.clone(), is_new_host, ..Keeper::default() };
    loop {
        let effective = configs.latest();
        if erase::has_begun() || (disk != ARRAY && effective.config.install.mirror.is_none()) {
            status::note(COMPONENT, "");
            configs.changed().await;
            continue;
        }
        keeper = spawn_blocking(move || keeper.look(&effective.config).map(|()| keeper)).await??;
        let _ = tokio::time::timeout(INTERVAL, configs.changed()).await;
    }
}

#[derive(Default)]
struct Keeper {
    disk: String,
    /// Whether it was not approved when it started, and so has no pods that a reboot would disturb.
    is_new_host: bool,
    /// The disks and the config at the last try, and the looks since.
    tried: Option<(Vec<Drive>, Config, u32)>,
    /// The disks that have failed in this boot. One that is pulled and put back gets another chance.
    failed: Vec<Drive>,
    /// The members that the firmware has been told of.
    bootable: BTreeSet<String>,
}

impl Keeper {
    fn look(&mut self, config: &Config) -> Result<()> {
        let (listed, members) = (survey::drives(), mirror::members());
        let with = |standing: Standing| members.iter().filter(move |(_, own)| *own == standing).map(|(disk, _)| disk);
        self.failed.retain(|drive| listed.contains(drive));
        if self.disk == ARRAY {
            for disk in with(Standing::Failed).filter(|disk| mirror::drop_member(disk).is_ok()) {
                events::warning("MirrorDegraded", &format!("the system disk's mirror has lost {disk}"));
                self.failed.extend(listed.iter().find(|drive| disks::name(drive) == disk).cloned());
                self.tried = None;
            }
            if let Some(disk) = with(Standing::Rebuilding).next() {
                let done = mirror::progress().unwrap_or(0) / 10 * 10;
                status::waiting(COMPONENT, format!("rebuilding onto {disk}: {done} %"));
                return Ok(());
            } else if with(Standing::InSync).count() == 2 {
                self.make_bootable(config, with(Standing::InSync).cloned().collect());
                return Ok(());
            }
        }
        if self.is_due(&listed, config) {
            let own: Vec<String> = with(Standing::InSync).cloned().collect();
            match self.disk == ARRAY {
                true => self.complete(config, &own).unwrap_or_else(|error| {
                    status::problem(COMPONENT, format!("only {} has the system: {error:#}", text::list(&own)));
                }),
                false => self.begin(config).unwrap_or_else(|error| {
                    status::problem(COMPONENT, format!("the system disk has none: {error:#}"));
                }),
            }
        }
        Ok(())
    }

    /// Reading disks wakes them, so that waits for a change.
    fn is_due(&mut self, listed: &[Drive], config: &Config) -> bool {
        match &mut self.tried {
            Some((drives, old, looks)) if drives == listed && old == config && *looks < RETRY => *looks += 1,
            tried => *tried = Some((listed.into(), config.clone(), 0)),
        }
        matches!(self.tried, Some((.., 0)))
    }

    fn make_bootable(&mut self, config: &Config, members: BTreeSet<String>) {
        if self.bootable != members && !config.install.keep_boot_order {
            let mut places = (1..).zip(&members);
            if let Err(error) = places.try_for_each(|(place, disk)| boot_entry::add_fallback(disk, place)) {
                tracing::warn!("cannot add boot entries for the mirror: {error:#}");
            }
        }
        status::fine(COMPONENT, format!("the system is on {}", text::list(&members)));
        self.bootable = members;
    }

    /// Gives the disk a header, with which the next boot takes it for a mirror that lacks a disk.
    fn begin(&self, config: &Config) -> Result<()> {
        let file = disks::open(&self.disk)?;
        if Member::read(&file).is_none() {
            let member = Member::first(&Table::read(&file)?, files::random()?).context("it is not laid out")?;
            disks::wait_until_settled();
            self.choose(config, &disks::below(&self.disk), &member)?;
            // The release on the other side may be one that would write to a member as if it were alone.
            let booted = firmware::booted_side().context("its boot loader did not start this host")?;
            ensure!(esp::keep_only(&self.disk, booted)?, "a release is on trial");
            member.write(&file)?;
            if self.is_new_host {
                status::fine(COMPONENT, "restarting, to mirror the system disk");
                return services::shut_down(services::REBOOT, "its system disk was to be mirrored");
            }
        }
        bail!("it begins with the next boot; run `billet reboot`")
    }

    /// Adds a disk: one that has been a member, or else the one that the config names.
    fn complete(&self, config: &Config, own: &[String]) -> Result<()> {
        let member = own.iter().find_map(|disk| mirror::read(disk)).context("its header cannot be read")?;
        let mut cause = None;
        for drive in self.others(own) {
            let disk = disks::name(&drive);
            match mirror::read(disk).filter(|other| other.array == member.array) {
                Some(other) if other.ran_alone() => {
                    cause =
                        Some(format!("{disk} has run without it and has data of its own; erase that disk to use it"));
                }
                Some(_) => return mirror::add(disk, member.size).or_else(|_| join(&drive, &member)),
                None => {}
            }
        }
        let failed = self.failed.first().map(|drive| format!("{} has failed", drive.path));
        match (self.choose(config, own, &member), cause.or(failed)) {
            (Ok(drive), _) => join(&drive, &member),
            (Err(error), None) => Err(error),
            (Err(error), Some(cause)) => bail!("{cause}; {error}"),
        }
    }

    /// Those that have not failed, and are no path to one of `own`.
    fn others(&self, own: &[String]) -> Vec<Drive> {
        let (own, mut others): (Vec<Drive>, Vec<Drive>) =
            survey::drives().into_iter().partition(|drive| own.iter().any(|disk| disk == disks::name(drive)));
        // An iSCSI disk is a pod's.
        others.retain(|drive| {
            drive.transport != "iscsi" && !own.iter().chain(&self.failed).any(|one| one.is_same_disk(drive))
        });
        others
    }

    fn choose(&self, config: &Config, own: &[String], member: &Member) -> Result<Drive> {
        let look_at = |drive: Drive| match is_half_joined(&drive, member) {
            true => Drive { contents: Contents::Blank, ..drive },
            false => survey::look_at(drive),
        };
        let drives: Vec<Drive> = self.others(own).into_iter().map(look_at).collect();
        let drive = disk::mirror::choose(config, &drives, &[], extent(member.size).end + MARGIN)
            .map_err(|cause| anyhow!(cause))?;
        let (ours, theirs) = (disks::sector_size(&self.disk)?, disks::sector_size(disks::name(drive))?);
        ensure!(ours == theirs, "{} has sectors of {theirs} bytes, and the system disk of {ours}", drive.path);
        Ok(drive.clone())
    }
}

/// Whether the power failed between [`join`]'s two writes.
fn is_half_joined(drive: &Drive, member: &Member) -> bool {
    let Ok(file) = File::open(&drive.path) else { return false };
    let is_new = |header: Member| header.array == member.array && header.events == 0;
    Member::read_header(&file).is_some_and(is_new) && Table::read(&file).is_err()
}

/// Erases a disk, and makes it a member. The table goes last: without the header it would pass for another host's.
fn join(drive: &Drive, member: &Member) -> Result<()> {
    let disk = disks::name(drive);
    status::fine(COMPONENT, format!("taking {drive}"));
    let file = survey::take(drive, true)?;
    let mut table = Table::for_image(&file, disks::sector_size(disk)?, || [0; 16])?;
    let mut guids = files::random::<256>()?.as_chunks::<16>().0.to_vec();
    table.complete(|| guids.pop().unwrap_or_default())?;
    member.successor(table.guid(Part::Esp).context("the table has no ESP")?).write(&file)?;
    table.write(&file)?;
    drop(file);
    mirror::add(disk, member.size)
}
