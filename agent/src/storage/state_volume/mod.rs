//! STATE's partition: making it, opening it, resetting it, and encrypting one that was not.

mod backup;
mod salvage;
mod snapshot;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result};
use billet_disk::esp::RECORD;
use billet_disk::ext4;
use billet_disk::layout::{Part, Table};
use billet_disk::luks::Header;
use billet_sys::boot::{Boot, Start};
use billet_sys::disks::{self, device, partition_device};
use billet_sys::files::{self, STATE};
use billet_sys::modules::Index;
use billet_sys::paths::STATE_SCRATCH;
use billet_sys::trust::seal::{self, Purpose};
use billet_sys::{busy, esp, firmware, mirror, trust};
use nix::mount::MsFlags;

use self::backup::Backup;
pub use self::backup::refresh as refresh_backup;
use self::snapshot::{Listing, Snapshot};
use super::e2fs;
use super::note::Data;
use super::vault::{self, Vault};
use crate::model::state::State;
use crate::model::{events, status};

const COMPONENT: &str = "encryption";

/// Completes the table and writes it. A new STATE starts with the files in `seed`.
pub fn lay_out(disk: &str, file: &File, mut table: Table, seed: Option<&str>) -> Result<()> {
    let mut guids = files::random::<256>()?.as_chunks::<16>().0.to_vec();
    let changed = table.complete(|| guids.pop().unwrap_or_default()).with_context(|| disk.to_owned())?;
    for part in Part::ALL.into_iter().filter(|part| changed.contains(part) || partition_device(disk, *part).is_none()) {
        disks::tell_kernel(file, disk, part.number(), table.extent(part).context("the table lost a partition")?)?;
    }
    // STATE is formatted before the table lists it. So a listed STATE that will not mount is damaged, not new.
    if changed.contains(&Part::State) {
        status::fine("disk", format!("first boot: laying out {disk}"));
        create(disk, seed)?;
    }
    // This also mends a copy that is torn or bad. If only that fails, the other copy serves.
    match table.write(file) {
        Err(error) if changed.is_empty() => {
            status::problem("partitions", format!("cannot repair the partition table of {disk}: {error}"));
        }
        result => result?,
    }
    Ok(())
}

/// The files on the mounted STATE. Each change to them is backed up.
pub fn state() -> State {
    State::with_hook(Path::new(STATE), backup::refresh)
}

/// Lays out what the disk lacks, and mounts its STATE. Returns false if that is locked or beyond repair, and then
/// changes no file in it.
pub fn mount(boot: &Boot, disk: &str) -> Result<bool> {
    backup::stop()?;
    // A mirror has no table of its own, and was laid out before it was made.
    if disk != mirror::ARRAY {
        let file = disks::open(disk)?;
        lay_out(disk, &file, Table::read(&file)?, None)?;
    }
    renew_if_condemned(disk)?;
    Index::open()?.require("ext4")?;
    let partition = device(disk, Part::State)?;
    let spare = device(disk, Part::StateSpare)?;
    finish_encrypting(&spare, &partition)?;
    if matches!(vault::header(&partition), Ok(None)) {
        seal::inherit()?;
        let backup = Backup::new(&spare, None);
        if !mount_or_restore(disk, &partition, &backup)? {
            return leave_closed(disk);
        }
        if !begin_encrypting(boot, &spare) {
            backup.start();
            return seal::forget_all().map(|()| true);
        }
        busy::unmount(STATE)?;
        finish_encrypting(&spare, &partition)?;
    }
    let opened = vault::header(&partition).and_then(|header| {
        let header = header.context("its header is gone")?;
        Ok((Vault::unseal(&header)?, header))
    });
    let (vault, mut header) = match opened {
        Ok(opened) => opened,
        Err(error) => {
            let message = format!("STATE is locked, and is left as it is: {error:#}; see `billet trust unlock`");
            status::problem(COMPONENT, message);
            return leave_closed(disk);
        }
    };
    vault.disk.inherited.then(seal::inherit).transpose()?;
    vault.note_open()?;
    let mapped = vault.map(Part::State.label(), &header, &partition)?;
    vault::repair_header(&header, &partition);
    // A host that runs from memory boots what it is served, and has no other release to give up.
    let give_up_former = || match (&boot.start, firmware::booted_side()) {
        (Start::Disk(disk), Some(booted)) => esp::keep_only(disk, booted),
        (start, _) => Ok(!matches!(start, Start::Disk(_))),
    };
    if let Err(error) = vault.follow_rotation(&mut header, &partition, give_up_former) {
        status::problem("keys", format!("cannot seal STATE to the new keys: {error:#}"));
    }
    let backup = Backup::new(&spare, Some(&vault.disk));
    if !mount_or_restore(disk, &mapped, &backup)? {
        return leave_closed(disk);
    }
    backup.start();
    status::fine(COMPONENT, "the TPM has opened STATE");
    // A host that runs from memory may yet be told to move to another disk.
    if matches!(boot.start, Start::Disk(_)) { seal::forget_all() } else { Purpose::Identity.forget() }.map(|()| true)
}

/// The host goes on with a stand-in key, by which an operator can still reach it.
fn leave_closed(disk: &str) -> Result<bool> {
    Purpose::Identity.forget()?;
    vault::note_locked(disk)?;
    Ok(false)
}

fn mount_device(device: &str) -> Result<()> {
    files::mount(device, STATE, "ext4", files::HARDENED | MsFlags::MS_NOATIME, "data=journal,errors=remount-ro")
}

/// Any damage has STATE made anew, from what can be read of it and from its backup. Returns false if neither has the
/// host key.
fn mount_or_restore(disk: &str, device: &str, backup: &Backup) -> Result<bool> {
    let saved = backup.read();
    if !ext4::has_errors(&File::open(device)?) && mount_device(device).is_ok() {
        if Listing::of(Path::new(STATE)).is_ok_and(|found| found.is_sound(saved.as_ref())) {
            return Ok(true);
        }
        busy::unmount(STATE)?;
    }
    status::fine("repair", "STATE is damaged; looking for its files");
    let record = esp::read(disk, RECORD).ok().flatten();
    let rescue = match with_scratch(|folder| salvage::rescue(device, saved.as_ref(), record.as_deref(), folder)) {
        Ok(rescue) => rescue,
        Err(error) => {
            let remedy = "this key is a stand-in, and `billet reset FINGERPRINT --identity` erases STATE and DATA";
            status::problem("STATE", format!("it is damaged, and is left as it is: {error:#}; {remedy}"));
            return Ok(false);
        }
    };
    let restored = with_scratch(|folder| restore(device, backup, &rescue.snapshot, folder));
    if let Err(error) = restored.and_then(|()| mount_device(device)) {
        // The backup goes on taking every change, and the next boot tries again.
        files::mount("tmpfs", STATE, "tmpfs", files::HARDENED, "mode=700,size=16m")?;
        rescue.snapshot.unpack(Path::new(STATE))?;
        status::problem("STATE", format!("it cannot be made anew, so its files are in memory: {error:#}"));
        return Ok(true);
    }
    let mut message = "STATE was made anew, with the same host key".to_owned();
    if !rescue.lost.is_empty() {
        message = format!("{message}, and without {}", billet_api::text::list(&rescue.lost));
    }
    events::warning("StateRepaired", &message);
    status::fine("repair", message);
    Ok(true)
}

/// The backup is written first, so the files are whole in one place at every moment.
fn restore(device: &str, backup: &Backup, snapshot: &Snapshot, scratch: &Path) -> Result<()> {
    backup.write(snapshot)?;
    snapshot.unpack(scratch)?;
    e2fs::format(device, Part::State, scratch.to_str())
}

/// Gives `work` an empty folder, and leaves no key behind in it.
fn with_scratch<T>(work: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let _ = fs::remove_dir_all(STATE_SCRATCH);
    fs::create_dir_all(STATE_SCRATCH)?;
    let outcome = work(Path::new(STATE_SCRATCH));
    let _ = fs::remove_dir_all(STATE_SCRATCH);
    outcome
}

/// It is encrypted if this boot can seal it. It starts with the files in `seed`, and with the order for a new DATA.
pub fn create(disk: &str, seed: Option<&str>) -> Result<()> {
    let partition = &device(disk, Part::State)?;
    let earlier = Vault::open();
    let vault = match Vault::new(earlier.as_ref().is_some_and(|earlier| earlier.disk.inherited)) {
        Err(error) if earlier.is_some() => return Err(error),
        vault => vault.ok(),
    };
    with_scratch(|scratch| {
        let folder = seed.map_or(scratch, Path::new);
        add_first_files(folder, vault.is_some())?;
        if let Some(vault) = &vault {
            return create_encrypted(vault, partition, folder.to_str());
        }
        Header::erase(&vault::writable(partition)?)?;
        e2fs::format(partition, Part::State, folder.to_str())
    })?;
    // Neither the mark of a reset nor an earlier host's backup may outlast this.
    Ok(Header::erase(&vault::writable(&device(disk, Part::StateSpare)?)?)?)
}

/// Whoever flashes, installs or resets a disk has given up its DATA. mke2fs puts that order on STATE as it makes it.
fn add_first_files(folder: &Path, encrypted: bool) -> Result<()> {
    snapshot::write_generation(folder, 0)?;
    State::at(folder).save(&Data { formatted: false, to_empty: true, with_etcd: true, encrypted })
}

/// The header goes last, so a volume that has one is whole.
fn create_encrypted(vault: &Vault, partition: &str, seed: Option<&str>) -> Result<()> {
    let mut header = vault.header(Part::State.label())?;
    e2fs::format(&vault.map(Part::State.label(), &header, partition)?, Part::State, seed)?;
    vault::close(partition);
    Ok(header.write(&vault::writable(partition)?)?)
}

/// Puts an encrypted copy of the mounted STATE in the spare, and returns whether it has. The release in the other slot
/// may not be able to read that, so this waits for a boot that is not on trial, and gives that release up.
fn begin_encrypting(boot: &Boot, spare: &str) -> bool {
    let attempt = || -> Result<bool> {
        let (Start::Disk(disk), Some(booted)) = (&boot.start, firmware::booted_side()) else { return Ok(false) };
        let vault = Vault::new(true)?;
        let is_settled = esp::keep_only(disk, booted)?;
        if is_settled {
            status::fine(COMPONENT, "encrypting STATE");
            create_encrypted(&vault, spare, Some(STATE))?;
        }
        Ok(is_settled)
    };
    let tell = |error: &anyhow::Error| status::problem(COMPONENT, format!("STATE stays unencrypted: {error:#}"));
    trust::has_tpm() && trust::signer().is_some() && attempt().inspect_err(tell).unwrap_or(false)
}

/// The copy goes over every plain byte. Its header in the spare goes last, so after a power cut this is done again.
fn finish_encrypting(spare: &str, partition: &str) -> Result<()> {
    if matches!(vault::header(spare), Ok(Some(_))) {
        vault::copy(spare, partition)?;
        Header::erase(&vault::writable(spare)?)?;
    }
    Ok(())
}

/// From the next boot on the host has a new key, and with it a new DATA.
pub fn condemn(disk: &str) -> Result<()> {
    backup::mark_reset(&device(disk, Part::StateSpare)?)
}

/// The mark goes last, so that after a power cut this is done again.
fn renew_if_condemned(disk: &str) -> Result<()> {
    if !backup::has_reset_mark(&device(disk, Part::StateSpare)?) {
        return Ok(());
    }
    status::fine("disk", "this host was reset: erasing its identity");
    let state = device(disk, Part::State)?;
    let mut file = File::options().write(true).open(&state)?;
    let size = file.seek(SeekFrom::End(0)).and_then(|size| file.rewind().map(|()| size))?;
    std::io::copy(&mut std::io::repeat(0).take(size), &mut std::io::BufWriter::with_capacity(1 << 20, &file))?;
    file.sync_all()?;
    create(disk, None)
}
