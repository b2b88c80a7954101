//! One pass over the declared volumes: surveys the disks, and makes or opens each volume as the plan says.

use anyhow::{Context, Result, bail, ensure};
use billet_api::config::{DiskSelector, Format, Volume, Volumes};
use billet_api::disk::Drive;
use billet_api::disk::volumes::{Known, KnownMember, Machine, Member, Partition, missing};
use billet_api::ops::VolumeState;
use billet_api::trust::Encryption;
use billet_sys::{disks, trust, volumes};

use super::note::Note;
use super::{format, link, member, program, raid, share};
use crate::model::config::EffectiveConfig;
use crate::model::status;
use crate::storage::publish::Storage;
use crate::storage::survey;
use crate::storage::vault::Vault;

/// What lasts from one pass to the next.
#[derive(Default)]
pub struct Pass {
    /// The declarations, and the disks that the machine had when it met them.
    first_met: Option<(Volumes, Vec<Drive>)>,
}

/// One volume's turn in a pass.
struct Turn<'a> {
    name: &'a str,
    volume: &'a Volume,
    claim: Option<String>,
    encryption: Encryption,
    known: Option<Known>,
    state: VolumeState,
    /// What is amiss, though the volume may be open.
    flaws: Vec<String>,
}

/// A member that is there.
struct Part<'a> {
    selector: &'a DiskSelector,
    drive: &'a Drive,
    partition: Partition,
    /// The partition's device, and later the one with its plain bytes.
    device: String,
}

impl Pass {
    pub fn run(&mut self, storage: &Storage, effective: &EffectiveConfig) -> Result<Vec<VolumeState>> {
        let (declared, host) = (&effective.config.volumes, storage.volumes.get());
        volumes::prepare()?;
        // These come first, since a disk may hang, and pods must not begin to write at such a path meanwhile.
        let make_link = |(name, volume): (&String, &Volume)| link::make(volume.link.as_ref()?.as_ref(), name).err();
        let link_faults: Vec<Option<anyhow::Error>> = declared.iter().map(make_link).collect();

        // Without the note, a disk that has gone would not be missed.
        let mut note: Note = storage.state.load()?.unwrap_or_default();
        let own_disks = host.own_disks();
        let is_own = |drive: &Drive| own_disks.iter().any(|disk| disk == disks::name(drive));
        let (own, drives): (Vec<Drive>, Vec<Drive>) = self.survey(declared, &note).into_iter().partition(is_own);
        let system_disk = own.first();
        let known = note.volumes.clone();
        let plans = Machine { drives: &drives, system_disk, known: &known }.plan(declared);
        let mut states = Vec::new();
        for (((name, volume), plan), link_fault) in declared.iter().zip(plans.into_values()).zip(link_faults) {
            let mut turn = Turn {
                name,
                volume,
                claim: effective.enrolment.as_ref().and_then(|held| held.claim.clone()),
                encryption: host.encryption,
                known: known.get(name).cloned(),
                state: VolumeState {
                    name: name.clone(),
                    kind: volume.kind(),
                    share: volume.is_share(),
                    ..VolumeState::default()
                },
                flaws: link_fault.iter().map(|error| format!("{error:#}")).collect(),
            };
            let mut remember = |known: Known| {
                note.volumes.retain(|other, _| !volume.wipe_volumes.contains(other));
                note.volumes.insert(name.clone(), known);
                storage.state.remember(&note);
            };
            if let Err(error) = plan.map_err(anyhow::Error::msg).and_then(|members| turn.open(&members, &mut remember))
            {
                volumes::withdraw(name);
                turn.flaws.insert(0, format!("{error:#}"));
            }
            states
                .push(VolumeState { problem: Some(turn.flaws.join("; ")).filter(|all| !all.is_empty()), ..turn.state });
        }
        Ok(states)
    }

    /// Waits for late disks, unless each one that the volumes need is known and there.
    fn survey(&mut self, declared: &Volumes, note: &Note) -> Vec<Drive> {
        if declared.values().all(Volume::is_share) {
            return Vec::new();
        }
        // An iSCSI disk is a pod's, and reading it can take minutes.
        let list =
            || -> Vec<Drive> { survey::drives().into_iter().filter(|drive| drive.transport != "iscsi").collect() };
        let mut listed = list();
        let mut drives: Vec<Drive> = listed.iter().cloned().map(survey::look_at).collect();
        let is_there = |name: &String, selector: &DiskSelector| {
            let known = note.volumes.get(name).and_then(|known| known.member(selector));
            known.is_some_and(|known| drives.iter().flat_map(|drive| &drive.partitions).any(|one| one.id == known.id))
        };
        if !declared.iter().all(|(name, volume)| volume.selectors().iter().all(|(_, one)| is_there(name, one))) {
            disks::wait_until_settled();
            listed = list();
            drives = listed.iter().cloned().map(survey::look_at).collect();
        }
        self.first_met.take_if(|(met, _)| met != declared);
        let (_, first) = self.first_met.get_or_insert_with(|| (declared.clone(), listed.clone()));
        drives.iter_mut().zip(&listed).for_each(|(drive, bare)| drive.added_later = !first.contains(bare));
        drives
    }
}

impl<'a> Turn<'a> {
    fn open(&mut self, members: &[Member<'a>], remember: &mut impl FnMut(Known)) -> Result<()> {
        let (name, volume) = (self.name, self.volume);
        self.state.disks = members.iter().filter_map(Member::drive).map(|drive| drive.path.clone()).collect();
        self.flaws.extend(missing(members));
        program::check_sets(volume)?;
        if volume.is_share() {
            ensure!(self.encryption != Encryption::NoDisk, "this host has no system disk");
            self.state.encrypted = self.encryption == Encryption::All;
            let size = share::open(name, volume)?;
            self.state.open = true;
            self.check_size(size);
            return Ok(());
        }
        let is_new = !members.iter().any(Member::is_finished);
        let is_others = !is_new && self.known.as_ref().is_some_and(|known| known.claim != self.claim);
        ensure!(!is_others, "it is from another claim on this host; to erase it, see wipe_volumes");
        let vault = self.vault(members)?;
        self.state.encrypted = vault.is_some();
        let parts = self.parts(members, vault.as_ref(), is_new)?;
        let device = if is_new { self.build(&parts)? } else { self.join(&parts)? };
        remember(self.to_remember(&parts, &device));
        format::open(name, volume.format, &self.top(&device)?)?;
        self.state.open = true;
        if !is_new {
            self.extend(&parts, &device);
        }
        self.flaws.extend(volume.raid.and_then(|_| raid::shortfall(&device)));
        parts.first().inspect(|part| self.check_size(part.partition.size));
        Ok(())
    }

    /// The device that pods use. LVM lays mappings of its own over an array.
    fn top(&self, device: &str) -> Result<String> {
        match (self.volume.raid, self.volume.format) {
            (None, _) | (_, Format::Lvm) => Ok(device.into()),
            _ => disks::in_order(device),
        }
    }

    fn check_size(&mut self, size: u64) {
        if self.volume.size.is_some_and(|wanted| wanted.0.div_ceil(1 << 20) != size >> 20) {
            self.flaws.push(format!("it keeps the size of {} MiB that it was made with", size >> 20));
        }
    }

    /// The vault, if the volume is encrypted or is to be.
    fn vault(&self, members: &[Member<'_>]) -> Result<Option<Vault>> {
        let (vault, wants_it) = (Vault::open(), self.volume.encrypt);
        let finished = members.iter().find_map(|member| match member {
            Member::Found(drive, partition) if member.is_finished() => Some((drive, partition)),
            _ => None,
        });
        let Some((drive, partition)) = finished else {
            let has_no_key = self.encryption == Encryption::NoDisk && trust::signer().is_some();
            ensure!(!(wants_it && has_no_key), "a host with no system disk cannot keep a key; set encrypt = false");
            return Ok(vault.filter(|_| wants_it));
        };
        let is_remembered = |known: &&Known| known.members.iter().any(|member| member.id == partition.id);
        let is_encrypted = match self.known.as_ref().filter(is_remembered) {
            Some(known) => known.encrypted,
            None if member::is_encrypted(&member::device(drive, partition)?)? => true,
            // Anyone with the disk can write a plain volume, so only STATE or the config can say that it is one.
            None if wants_it && vault.is_some() => bail!("it is not encrypted; to use it so, set encrypt = false"),
            None => false,
        };
        is_encrypted.then(|| vault.context("it is encrypted, and this host has no key")).transpose()
    }

    /// Makes the partitions that are new, and opens all. A volume that has its data can do without one that fails.
    fn parts(&mut self, members: &[Member<'a>], vault: Option<&Vault>, is_new: bool) -> Result<Vec<Part<'a>>> {
        let mut parts = Vec::new();
        for ((_, selector), member) in self.volume.selectors().into_iter().zip(members) {
            match self.part(selector, member, vault) {
                Ok(part) => parts.extend(part),
                Err(error) if is_new || members.len() == 1 => return Err(error),
                Err(error) => self.flaws.push(format!("{error:#}")),
            }
        }
        Ok(parts)
    }

    fn part(&self, selector: &'a DiskSelector, member: &Member<'a>, vault: Option<&Vault>) -> Result<Option<Part<'a>>> {
        let (drive, partition) = match *member {
            Member::Missing(_) => return Ok(None),
            Member::Found(drive, partition) => (drive, partition.clone()),
            Member::New { drive, size, erases } => {
                let verb = if erases { "erasing" } else { "making a partition on" };
                status::waiting(&format!("volume {}", self.name), format!("{verb} {drive}"));
                (drive, member::make(self.name, drive, size, erases)?)
            }
        };
        let mut device = member::device(drive, &partition)?;
        if let Some(vault) = vault {
            device = member::decrypt(vault, self.name, &device, partition.is_unfinished)?;
        }
        Ok(Some(Part { selector, drive, partition, device }))
    }

    /// Formats a new volume, and returns its device. If this is cut short, it is all done again.
    fn build(&self, parts: &[Part<'_>]) -> Result<String> {
        let devices: Vec<&str> = parts.iter().map(|part| &*part.device).collect();
        let top = match self.volume.raid {
            None => devices.iter().map(ToString::to_string).collect(),
            Some(level) => {
                devices.iter().for_each(|device| volumes::take_down(device));
                devices.iter().try_for_each(|device| member::clear_device(device))?;
                vec![raid::create(self.name, level, &devices)?]
            }
        };
        format::make(self.name, self.volume.format, &top.iter().map(String::as_str).collect::<Vec<&str>>())?;
        parts.iter().try_for_each(|part| member::finish(part.drive, &part.partition))?;
        top.into_iter().next().context("it has no disk")
    }

    /// The device of a volume that has been built. For a group, that is any of its members.
    fn join(&self, parts: &[Part<'_>]) -> Result<String> {
        let finished = parts.iter().filter(|part| !part.partition.is_unfinished);
        let first = finished.clone().next().context("none of its disks opens")?;
        if self.volume.raid.is_none() {
            return Ok(first.device.clone());
        }
        let all: Vec<&str> = parts.iter().map(|part| &*part.device).collect();
        if let Some(array) = raid::find(&all) {
            return Ok(array);
        }
        let remembered = |selector: &DiskSelector| self.known.as_ref().and_then(|known| known.member(selector));
        let is_stale = |selector: &DiskSelector| remembered(selector).is_some_and(|member| member.stale);
        let has_newer =
            self.volume.disks.iter().any(|selector| remembered(selector).is_some_and(|member| !member.stale));
        ensure!(
            !has_newer || !finished.clone().all(|part| is_stale(part.selector)),
            "the disks that are there have missed writes; to use them anyway, name another disk for the missing one"
        );
        // A power cut may have come when some members of a new array had been marked, and others not.
        let marked: Vec<&str> = finished.map(|part| &*part.device).collect();
        raid::assemble(self.name, &all).or_else(|_| raid::assemble(self.name, &marked))
    }

    /// Takes in the disks that are new to an open volume, or have come back.
    fn extend(&mut self, parts: &[Part<'_>], device: &str) {
        for part in parts {
            let is_new = part.partition.is_unfinished;
            let outcome = match (self.volume.raid, self.volume.format) {
                (Some(_), _) => raid::include(device, &part.device, is_new),
                (None, Format::Lvm) if is_new => format::extend_group(self.name, &part.device),
                _ => Ok(()),
            };
            let finish = || if is_new { member::finish(part.drive, &part.partition) } else { Ok(()) };
            if let Err(error) = outcome.and_then(|()| finish()) {
                self.flaws.push(format!("{}: {error:#}", part.drive.path));
            }
        }
    }

    fn to_remember(&self, parts: &[Part<'_>], device: &str) -> Known {
        let is_array = self.volume.raid.is_some();
        let member = |(_, selector): (String, &DiskSelector)| match parts.iter().find(|part| part.selector == selector)
        {
            Some(part) => Some(KnownMember {
                selector: selector.summary(),
                id: part.partition.id.clone(),
                stale: is_array && !raid::is_in_sync(device, &part.device),
            }),
            None => Some(KnownMember { stale: is_array, ..self.known.as_ref()?.member(selector)?.clone() }),
        };
        let members = self.volume.selectors().into_iter().filter_map(member).collect();
        Known { members, encrypted: self.state.encrypted, claim: self.claim.clone() }
    }
}
