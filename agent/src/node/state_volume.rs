//! STATE's partition: making it, opening it, resetting it, and encrypting one that was not.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use billet_disk::layout::{Part, Table};
use billet_disk::luks::Header;

use super::storage::{self, device};
use super::vault::{self, Vault};
use super::{esp, status, update};
use crate::files::{self, STATE};
use crate::init::{Boot, Start};
use crate::modules::Index;
use crate::trust::seal::{self, Purpose};
use crate::{busy, disks, trust};

const PART: &str = "encryption";
/// At the start of the spare STATE, this has the next boot make STATE anew.
const CONDEMNED: [u8; 24] = *b"billet: reset STATE, v1\n";

/// Lays out what the disk lacks, and mounts its STATE. Returns false if that is locked, and then changes nothing in it.
pub fn mount(boot: &Boot, disk: &str) -> Result<bool> {
    let file = disks::open(disk)?;
    storage::lay_out(disk, &file, Table::read(&file)?, None)?;
    renew_if_condemned(disk)?;
    Index::open()?.require("ext4")?;
    let (partition, spare) = (device(disk, Part::State)?, device(disk, Part::StateSpare)?);
    finish_encrypting(&spare, &partition)?;
    let mount = |device: &str| {
        storage::mount_repaired(device, STATE, files::HARDENED, "data=journal,errors=remount-ro").with_context(|| {
            format!("STATE on {disk}, which holds the host key, is beyond repair; flash the disk again")
        })
    };
    if matches!(vault::header(&partition), Ok(None)) {
        seal::inherit()?;
        mount(&partition)?;
        if !begin_encrypting(boot, &spare) {
            return seal::forget_all().map(|()| true);
        }
        busy::unmount(STATE)?;
        finish_encrypting(&spare, &partition)?;
    }
    let opened = vault::header(&partition).and_then(|header| {
        let header = header.context("its header is gone")?;
        Ok((Vault::unseal(&header)?, header))
    });
    match opened {
        Ok((vault, header)) => {
            vault.disk.inherited.then(seal::inherit).transpose()?;
            vault.note_open()?;
            mount(&vault.map(Part::State, &header, &partition)?)?;
            status::fine(PART, "the TPM has opened STATE");
            // A host that runs from memory may yet be told to move to another disk.
            if matches!(boot.start, Start::Disk(_)) { seal::forget_all() } else { Purpose::Identity.forget() }
                .map(|()| true)
        }
        Err(error) => {
            status::problem(
                PART,
                format!("STATE is locked, and is left as it is: {error:#}; see `billet trust unlock`"),
            );
            Purpose::Identity.forget().and_then(|()| vault::note_locked(disk)).map(|()| false)
        }
    }
}

/// It is encrypted if this boot can seal it. It starts with the files in `seed`.
pub fn create(disk: &str, seed: Option<&str>) -> Result<()> {
    let (partition, earlier) = (&device(disk, Part::State)?, Vault::open());
    match Vault::new(earlier.as_ref().is_some_and(|earlier| earlier.disk.inherited)) {
        Ok(vault) => create_encrypted(&vault, partition, seed)?,
        Err(error) if earlier.is_some() => return Err(error),
        Err(_) => {
            Header::erase(&vault::writable(partition)?)?;
            storage::format(partition, Part::State, seed)?;
        }
    }
    // Neither the mark of a reset nor an earlier host's copy may outlast this.
    Ok(Header::erase(&vault::writable(&device(disk, Part::StateSpare)?)?)?)
}

/// The header goes last, so a volume that has one is whole.
fn create_encrypted(vault: &Vault, partition: &str, seed: Option<&str>) -> Result<()> {
    let mut header = vault.header(Part::State)?;
    storage::format(&vault.map(Part::State, &header, partition)?, Part::State, seed)?;
    vault::close(partition);
    Ok(header.write(&vault::writable(partition)?)?)
}

/// Puts an encrypted copy of the mounted STATE in the spare, and returns whether it has. The release in the other slot
/// may not be able to read that, so this waits for a boot that is not on trial, and gives that release up.
fn begin_encrypting(boot: &Boot, spare: &str) -> bool {
    let attempt = || -> Result<bool> {
        let (Start::Disk(disk), Some(booted)) = (&boot.start, update::booted()) else { return Ok(false) };
        let vault = Vault::new(true)?;
        let is_settled = esp::with(disk, |esp| match esp.entries()?.iter().all(|entry| entry.is_good()) {
            true => esp.drop_side(booted.other()).map(|()| true),
            false => Ok(false),
        })?;
        if is_settled {
            status::fine(PART, "encrypting STATE");
            create_encrypted(&vault, spare, Some(STATE))?;
        }
        Ok(is_settled)
    };
    let tell = |error: &anyhow::Error| status::problem(PART, format!("STATE stays unencrypted: {error:#}"));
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
    let spare = File::options().write(true).open(device(disk, Part::StateSpare)?)?;
    Ok(spare.write_all_at(&CONDEMNED, 0).and_then(|()| spare.sync_all())?)
}

/// The mark goes last, so that after a power cut this is done again.
fn renew_if_condemned(disk: &str) -> Result<()> {
    let mut mark = [0; CONDEMNED.len()];
    if File::open(device(disk, Part::StateSpare)?)?.read_exact_at(&mut mark, 0).is_err() || mark != CONDEMNED {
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
