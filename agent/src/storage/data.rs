//! Opens, mounts and grows DATA. It is erased only on an order in `data.json`: damage or a missing file is never one.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use billet_api::enrol::control_plane::ETCD_FOLDER;
use billet_api::text;
use billet_disk::ext4::{self, BLOCK, Volume};
use billet_disk::layout::Part;
use billet_disk::luks::Header;
use billet_sys::boot::Boot;
use billet_sys::files::{self, DATA, STATE};
use billet_sys::paths::{self, DATA_STAGING};
use billet_sys::{busy, logs};
use nix::mount::MsFlags;

use super::e2fs;
use super::index::{self, Index, LOST_AND_FOUND};
use super::note::Data;
use super::repair::{self, Orphans};
use super::vault::{self, Vault};
use crate::model::state::{CONTROL_PLANE, State};
use crate::model::{events, status};

const LEFT: &str = "DATA is damaged, and is left as it is";
/// How many names from the top are checked at each boot. The kernel finds deeper damage, and notes it for the next.
const NAMES_AT_BOOT: usize = 300;
/// A damaged DATA is looked at again after this long, in case the disk was only out of reach.
const RETRY: Duration = Duration::from_secs(600);

nix::ioctl_write_ptr!(resize_ext4, b'f', 16, u64);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Erase {
    Nothing,
    AllButEtcd,
    All,
}

impl Erase {
    pub fn ordered_by(note: Option<&Data>) -> Self {
        match note {
            Some(Data { to_empty: true, with_etcd: true, .. }) => Self::All,
            Some(Data { to_empty: true, .. }) => Self::AllButEtcd,
            _ => Self::Nothing,
        }
    }

    /// The first release gave the order by deleting `data.json`. What tells that from a loss is the cause of the
    /// reboot, which it left on DATA in these words.
    pub fn ordered_by_first_release(cause: &str) -> Self {
        if cause.ends_with(" ordered a reset of DATA and etcd") || cause == "its claim ended" {
            Self::All
        } else if cause.ends_with(" ordered a reset of DATA") {
            Self::AllButEtcd
        } else {
            Self::Nothing
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Action {
    Keep,
    /// Delete all but etcd's folder.
    Empty,
    Format,
}

pub fn decide(order: Erase, may_hold_etcd: bool) -> Action {
    match order {
        Erase::Nothing => Action::Keep,
        Erase::AllButEtcd if may_hold_etcd => Action::Empty,
        Erase::AllButEtcd | Erase::All => Action::Format,
    }
}

/// Has the next boot erase DATA, all but etcd's data. The order is on the disk when this returns.
pub fn order_data_reset(state: &State) -> Result<()> {
    order(state, false)
}

/// The same, with etcd's data.
pub fn order_data_erasure(state: &State) -> Result<()> {
    order(state, true)
}

fn order(state: &State, with_etcd: bool) -> Result<()> {
    let note = state.load::<Data>().ok().flatten();
    let note = note.unwrap_or_else(|| Data { formatted: true, encrypted: Vault::open().is_some(), ..Data::default() });
    state.save(&Data { to_empty: true, with_etcd: with_etcd || note.with_etcd, ..note })
}

/// Whether etcd has data on the disk's DATA. If that is not mounted, whether this could be such a host.
pub fn may_hold_etcd() -> bool {
    if mounted_device().is_some() { holds_etcd(Path::new(DATA)) } else { could_run_etcd() }
}

fn etcd_folder(root: &Path) -> PathBuf {
    root.join(ETCD_FOLDER.trim_start_matches(DATA).trim_start_matches('/'))
}

/// A folder that cannot be read counts as full.
pub fn holds_etcd(root: &Path) -> bool {
    match fs::read_dir(etcd_folder(root)) {
        Ok(mut entries) => entries.next().is_some(),
        Err(error) => ![io::ErrorKind::NotFound, io::ErrorKind::NotADirectory].contains(&error.kind()),
    }
}

fn could_run_etcd() -> bool {
    let is_worker_image = files::read_json::<Boot>(paths::BOOT).is_ok_and(|boot| !boot.release.control_plane);
    !is_worker_image || Path::new(STATE).join(CONTROL_PLANE).exists()
}

fn mounted_device() -> Option<String> {
    let mounts = files::attribute("/proc/self/mounts");
    let device = mounts.lines().find_map(|line| line.split_once(&format!(" {DATA} ext4 ")))?.0;
    Some(device.into())
}

pub fn mount(partition: &str, state: &State) -> Result<()> {
    static LAST_REFUSAL: Mutex<Option<(Instant, String)>> = Mutex::new(None);
    let mut refusal = LAST_REFUSAL.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, cause)) = refusal.as_ref().filter(|(at, _)| at.elapsed() < RETRY) {
        bail!("{cause}");
    }
    unstage()?;
    let note = state.load::<Data>().inspect_err(|error| tracing::warn!("{error:#}")).ok().flatten();
    let mut order = Erase::ordered_by(note.as_ref());
    if order == Erase::All {
        return finish(&make_new(partition, state)?);
    }
    let staged = open(partition, note.as_ref()).and_then(|device| stage(&device, state).map(|()| device));
    let device = match staged {
        Ok(device) => device,
        Err(error) => {
            unstage()?;
            // The first release wrote no note until it had made DATA, and a power cut may have come before.
            let is_unmade = note.is_none() && is_blank(&File::open(partition)?);
            if is_unmade || decide(order, could_run_etcd()) == Action::Format {
                return finish(&make_new(partition, state)?);
            }
            let cause = format!("{LEFT}: {error:#}; `billet reset NAME` erases it");
            *refusal = Some((Instant::now(), cause.clone()));
            bail!("{cause}");
        }
    };
    let staging = Path::new(DATA_STAGING);
    let in_order = Data { formatted: true, encrypted: device != partition, ..Data::default() };
    if note.is_none() {
        order = Erase::ordered_by_first_release(&logs::cause_on(staging));
        if order == Erase::Nothing {
            let message = "STATE has lost its note of DATA, which is kept as it is; repeat any reset that was ordered";
            events::warning("StateRepaired", message);
            status::fine("volume", message);
        }
        // The cause is among what the order erases.
        state.remember(&Data { to_empty: order != Erase::Nothing, with_etcd: order == Erase::All, ..in_order });
    }
    match decide(order, holds_etcd(staging)) {
        Action::Keep => {}
        Action::Empty => {
            status::fine("volume", "this host was reset: deleting all but etcd's data");
            empty_but_for_etcd(staging).context("cannot empty DATA")?;
            nix::unistd::syncfs(File::open(staging)?)?;
            state.save(&in_order)?;
        }
        Action::Format => {
            unstage()?;
            return finish(&make_new(partition, state)?);
        }
    }
    finish(&device)
}

/// Whether the partition has nothing where a file system or an encrypted volume would begin, and no backup of that.
pub fn is_blank(partition: &File) -> bool {
    let is_zero = |number| ext4::read_block(partition, number).is_ok_and(|block| block == [0; BLOCK]);
    (0..4096).all(is_zero) && ext4::Backup::within(partition).is_none()
}

/// Returns the device with DATA's file system. A DATA from before STATE was encrypted stays as it is.
fn open(partition: &str, note: Option<&Data>) -> Result<String> {
    match (vault::header(partition)?, Vault::open()) {
        (None, None) => Ok(partition.into()),
        (Some(_), None) => bail!("it is encrypted, and STATE is not"),
        (Some(header), Some(vault)) => {
            let device = vault.map(Part::Data.label(), &header, partition)?;
            vault::repair_header(&header, partition);
            Ok(device)
        }
        // Anyone with the disk can write a plain DATA, so only STATE can say that it is one.
        (None, Some(vault)) if note.map_or(vault.disk.inherited, |note| !note.encrypted) => Ok(partition.into()),
        (None, Some(_)) => bail!("its LUKS header is gone"),
    }
}

/// It is encrypted if STATE is. The order goes last, so that after a power cut this is done again.
fn make_new(partition: &str, state: &State) -> Result<String> {
    let file = vault::writable(partition)?;
    let vault = Vault::open();
    let encrypted = vault.is_some();
    let formatted = state.recall::<Data>().formatted;
    // It is decided, and a half-made DATA could not show again that it holds nothing of etcd's.
    state.save(&Data { formatted, to_empty: true, with_etcd: true, encrypted })?;
    let device = match vault {
        Some(vault) => {
            let mut header = vault.header(Part::Data.label())?;
            header.write(&file)?;
            vault.map(Part::Data.label(), &header, partition)?
        }
        None => {
            Header::erase(&file)?;
            partition.into()
        }
    };
    e2fs::format(&device, Part::Data, None)?;
    state.forget::<Index>()?;
    state.save(&Data { formatted: true, encrypted, ..Data::default() })?;
    status::fine("volume", "made a new DATA");
    Ok(device)
}

fn mount_device(device: &str, target: &str) -> Result<()> {
    files::mount(device, target, "ext4", MsFlags::MS_NOATIME, "errors=remount-ro")
}

fn unstage() -> Result<()> {
    if files::is_mount_point(DATA_STAGING) { busy::unmount(DATA_STAGING) } else { Ok(()) }
}

/// The journal covers a power cut. DATA is repaired only if the kernel or a look at its top finds damage.
fn stage(device: &str, state: &State) -> Result<()> {
    let file = File::open(device)?;
    let index: Index = state.recall();
    let is_sound = !ext4::has_errors(&file) && mount_device(device, DATA_STAGING).is_ok() && !shows_damage(&file);
    if !is_sound {
        unstage()?;
        status::waiting("repair", format!("checking the file system on {device}"));
        let repaired = repair::repair(device, &index);
        status::clear("repair");
        let lost = repaired?;
        let mut message = "DATA had errors, and was repaired".to_owned();
        if !lost.is_empty() {
            message = format!("{message}; the damage has cost {}", text::brief(&text::list(&lost), 600));
        }
        events::warning("StateRepaired", &message);
        status::fine("repair", message);
        mount_device(device, DATA_STAGING)?;
    }
    let staging = Path::new(DATA_STAGING);
    if !files::names(staging.join(LOST_AND_FOUND)).is_empty() {
        let mut orphans = Orphans::find(&Volume::open(&file)?, &index)?;
        orphans.put_back(staging, &index)?;
        if orphans.unknown > 0 {
            let count = orphans.unknown;
            status::fine(LOST_AND_FOUND, format!("{count} files or folders in {DATA}/{LOST_AND_FOUND} have no name"));
        }
    }
    Ok(())
}

pub fn shows_damage(device: &File) -> bool {
    let Ok(volume) = Volume::open(device) else { return false };
    let survey = index::survey(&volume, &Index::default(), NAMES_AT_BOOT);
    !survey.damaged_folders.is_empty() || !survey.damaged_files.is_empty()
}

fn finish(device: &str) -> Result<()> {
    mount_device(device, DATA)?;
    unstage()?;
    let blocks = File::open(device)?.seek(SeekFrom::End(0))? / BLOCK as u64;
    // SAFETY: the call only reads the one number that it is given.
    if let Err(error) = unsafe { resize_ext4(File::open(DATA)?.as_raw_fd(), &blocks) } {
        tracing::warn!("cannot grow DATA: {error}");
    }
    Ok(())
}

pub fn empty_but_for_etcd(root: &Path) -> io::Result<()> {
    empty(root, &etcd_folder(root))
}

fn empty(folder: &Path, spared: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let (path, is_folder) = entry.and_then(|entry| Ok((entry.path(), entry.file_type()?.is_dir())))?;
        match is_folder {
            _ if path == spared => {}
            true if spared.starts_with(&path) => empty(&path, spared)?,
            true => fs::remove_dir_all(path)?,
            false => fs::remove_file(path)?,
        }
    }
    Ok(())
}

/// Notes the names on the mounted DATA. The kernel keeps ext4's metadata in the device's cache, so they are current,
/// and reading them there enters no pod's mount.
pub fn update_index() {
    let Some(Ok(device)) = mounted_device().map(File::open) else { return };
    let Ok(volume) = Volume::open(&device) else { return };
    let survey = index::survey(&volume, &Index::default(), index::MAX_NAMES);
    // A folder may just have been deleted. If it is damaged, the old index is the one that is needed.
    if survey.damaged_folders.is_empty()
        && let Err(error) = State::at(Path::new(STATE)).save(&survey.index)
    {
        tracing::warn!("{error:#}");
    }
}
