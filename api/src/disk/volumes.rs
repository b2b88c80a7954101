//! Which disks hold the declared volumes, and which may be written to for them.
//!
//! A volume has one partition on each of its disks, and the partition's name says whose it is.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Contents, Drive, one_path_each};
use crate::config::{DiskSelector, Volume, Volumes};
use crate::text;

/// What comes before the volume's name in its partition's.
pub const PREFIX: &str = "BILLET-VOL-";
const MIB: u64 = 1 << 20;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Partition {
    pub number: u32,
    /// `None` if it is somebody else's.
    pub volume: Option<String>,
    /// Its GUID.
    pub id: String,
    pub size: u64,
    /// Whether the host has yet to make it a part of its volume.
    pub is_unfinished: bool,
}

/// What a host remembers of a volume that it has opened. So a disk that has gone is missed, and no other is taken.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Known {
    pub members: Vec<KnownMember>,
    pub encrypted: bool,
    /// The claim on a pool's host under which it was opened.
    pub claim: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KnownMember {
    /// As [`DiskSelector::summary`] gives it.
    pub selector: String,
    /// The partition's GUID.
    pub id: String,
    /// Whether its array has run without it.
    pub stale: bool,
}

/// What one selector has come to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Member<'a> {
    Found(&'a Drive, &'a Partition),
    /// A partition of this size is to be made. `erases` gives up all that the disk holds.
    New {
        drive: &'a Drive,
        size: u64,
        erases: bool,
    },
    /// With the cause.
    Missing(String),
}

/// A member for each selector, or why the volume can be neither opened nor made. A share has no member.
pub type Plan<'a> = Result<Vec<Member<'a>>, String>;

/// The machine, as far as volumes go.
pub struct Machine<'a> {
    pub drives: &'a [Drive],
    pub system_disk: Option<&'a Drive>,
    pub known: &'a BTreeMap<String, Known>,
}

impl DiskSelector {
    /// The same for two selectors that say the same. Hosts store it.
    pub fn summary(&self) -> String {
        let sizes = [("min_size", self.min_size), ("max_size", self.max_size)];
        let sizes = sizes.into_iter().filter_map(|(key, size)| Some(format!("{key}={}", size?.0)));
        text::list(self.patterns().map(|(key, pattern)| format!("{key}={}", pattern.trim())).chain(sizes))
    }
}

impl Drive {
    fn volumes(&self) -> impl Iterator<Item = &str> {
        self.partitions.iter().filter_map(|partition| partition.volume.as_deref())
    }

    fn partition_of(&self, volume: &str) -> Option<&Partition> {
        self.partitions.iter().find(|partition| partition.volume.as_deref() == Some(volume))
    }

    pub(super) fn fits(&self, selector: &DiskSelector) -> bool {
        // A stick, or a disk that a storage driver has attached, is never meant by chance.
        let is_foreign_body = self.is_portable() || ["fc", "iscsi"].contains(&&*self.transport);
        self.mismatch(selector).is_none() && !self.boot_medium && (!is_foreign_body || selector.names_one_disk())
    }
}

impl Known {
    pub fn member(&self, selector: &DiskSelector) -> Option<&KnownMember> {
        self.members.iter().find(|member| member.selector == selector.summary())
    }
}

impl Member<'_> {
    /// Whether it has the volume's data.
    pub fn is_finished(&self) -> bool {
        matches!(self, Self::Found(_, partition) if !partition.is_unfinished)
    }

    pub fn drive(&self) -> Option<&Drive> {
        match self {
            Self::Found(drive, _) | Self::New { drive, .. } => Some(drive),
            Self::Missing(_) => None,
        }
    }
}

impl<'a> Machine<'a> {
    pub fn plan(&self, volumes: &Volumes) -> BTreeMap<String, Plan<'a>> {
        let wishes: BTreeMap<&String, Vec<Member<'a>>> =
            volumes.iter().map(|(name, volume)| (name, self.members(name, volume))).collect();
        // What the volumes so far leave of the disks that they write to.
        let mut rooms: BTreeMap<&str, u64> = BTreeMap::new();
        let mut plans = BTreeMap::new();
        for (name, volume) in volumes {
            let mut members = wishes[name].clone();
            for member in &mut members {
                let Member::New { drive, erases, .. } = *member else { continue };
                let wants_it = |(other, theirs): &(&&String, &Vec<Member<'_>>)| {
                    let is_exclusive = volume.size.is_none() || volumes[**other].size.is_none();
                    let is_rival = |theirs: &Member<'_>| matches!(theirs, Member::New { drive: d, .. } if *d == drive);
                    **other != name && is_exclusive && theirs.iter().any(is_rival)
                };
                let left = rooms.get(&*drive.path).copied();
                let size = allot(volume, drive, left.unwrap_or_else(|| room(drive, erases)));
                *member = match (wishes.iter().find(wants_it), size) {
                    (Some((other, _)), _) => Member::Missing(format!(
                        "{} is also chosen for {other}; to share it, give both a size",
                        drive.path
                    )),
                    (None, Ok(size)) => Member::New { drive, size, erases: erases && left.is_none() },
                    (None, Err(cause)) => Member::Missing(cause),
                };
            }
            let plan = self.conclude(name, volume, members);
            for member in plan.iter().flatten() {
                if let Member::New { drive, size, erases } = *member {
                    *rooms.entry(&drive.path).or_insert_with(|| room(drive, erases)) -= size;
                }
            }
            plans.insert(name.clone(), plan);
        }
        plans
    }

    /// The disks that can have a volume.
    fn others(&self) -> Vec<&'a Drive> {
        let is_other = |drive: &&Drive| !self.system_disk.is_some_and(|own| own.is_same_disk(drive));
        one_path_each(self.drives.iter().filter(is_other).collect())
    }

    fn with_id(&self, id: &str) -> Vec<(&'a Drive, &'a Partition)> {
        let find = |drive: &'a Drive| Some((drive, drive.partitions.iter().find(|partition| partition.id == id)?));
        self.others().into_iter().filter_map(find).collect()
    }

    /// Sizes are filled in later, when it is known what else each disk is to hold.
    fn members(&self, name: &str, volume: &Volume) -> Vec<Member<'a>> {
        let mut members: Vec<Member<'a>> = Vec::new();
        for (key, selector) in volume.selectors() {
            let member = self.member(name, volume, selector).and_then(|member| match member.drive() {
                Some(drive) if members.iter().any(|other| other.drive() == Some(drive)) => {
                    Err(format!("{} is already one of its disks", drive.path))
                }
                _ => Ok(member),
            });
            members.push(member.unwrap_or_else(|cause| Member::Missing(format!("{key}: {cause}"))));
        }
        members
    }

    fn member(&self, name: &str, volume: &Volume, selector: &DiskSelector) -> Result<Member<'a>, String> {
        if let Some(known) = self.known.get(name).and_then(|known| known.member(selector)) {
            return match self.with_id(&known.id)[..] {
                [(drive, partition)] => Ok(Member::Found(drive, partition)),
                [] => {
                    Err("its disk is missing, or was erased; to give it up, name another disk or rename the volume"
                        .into())
                }
                ref copies => Err(format!("{} are copies of its disk", text::list(copies.iter().map(|c| &c.0.path)))),
            };
        }
        let mut fitting: Vec<&Drive> = self.others().into_iter().filter(|drive| drive.fits(selector)).collect();
        if fitting.iter().any(|drive| drive.partition_of(name).is_some()) {
            fitting.retain(|drive| drive.partition_of(name).is_some());
        }
        match fitting[..] {
            [] if self.system_disk.is_some_and(|own| selector.patterns().count() > 0 && own.fits(selector)) => {
                Err("only the system disk fits; for a share of that, give a size and no disk".into())
            }
            [] => Err("no disk fits".into()),
            [drive] => match drive.partition_of(name) {
                Some(partition) => Ok(Member::Found(drive, partition)),
                None => may_take(volume, selector, drive).map(|erases| Member::New { drive, size: 0, erases }),
            },
            _ => Err(format!(
                "several disks fit ({}); name one by its serial or wwn",
                text::list(fitting.iter().map(|drive| &drive.path))
            )),
        }
    }

    /// A volume that is there is opened with what it has. A new one is made only whole, and not beside its old self.
    fn conclude(&self, name: &str, volume: &Volume, members: Vec<Member<'a>>) -> Plan<'a> {
        if members.is_empty() || members.iter().any(Member::is_finished) {
            return Ok(members);
        }
        let is_dropped =
            |member: &&KnownMember| volume.selectors().iter().all(|(_, one)| one.summary() != member.selector);
        let mut dropped = self.known.get(name).into_iter().flat_map(|known| &known.members).filter(is_dropped);
        if let Some((drive, _)) = dropped.find_map(|member| self.with_id(&member.id).into_iter().next()) {
            return Err(format!("it is on {}, which no longer fits; a new volume needs another name", drive.path));
        }
        let causes = missing(&members);
        if causes.is_empty() { Ok(members) } else { Err(causes.join("; ")) }
    }
}

/// Why members are missing.
pub fn missing(members: &[Member<'_>]) -> Vec<String> {
    let cause = |member: &Member<'_>| if let Member::Missing(cause) = member { Some(cause.clone()) } else { None };
    members.iter().filter_map(cause).collect()
}

/// Whether a disk may get a new partition, and if so whether it must be erased first.
fn may_take(volume: &Volume, selector: &DiskSelector, drive: &Drive) -> Result<bool, String> {
    let path = &drive.path;
    let is_named = |other: &&str| volume.wipe_volumes.iter().any(|name| name == other);
    let (named, spared): (Vec<&str>, Vec<&str>) = drive.volumes().partition(is_named);
    let has_strangers = drive.partitions.iter().any(|partition| partition.volume.is_none());
    if drive.read_only {
        Err(format!("{path} cannot be written to ({})", drive.contents))
    } else if drive.has_state() {
        Err(format!("{path} holds {}, which is never wiped for a volume", drive.contents))
    } else if drive.added_later && !selector.names_one_disk() {
        Err(format!("{path} was added while the host ran; name it by its serial or wwn"))
    } else if !spared.is_empty() && volume.size.is_some() && !has_strangers {
        Ok(false)
    } else if !spared.is_empty() {
        let names = text::list(spared);
        Err(format!("{path} holds other volumes ({names}); to erase them, remove them and list them in wipe_volumes"))
    } else if drive.contents == Contents::Blank {
        Ok(false)
    } else if volume.wipe || (!named.is_empty() && !has_strangers) {
        Ok(true)
    } else {
        Err(format!(
            "{path} holds data ({}); to erase it, name it by serial or wwn and set wipe = true",
            drive.contents
        ))
    }
}

/// What a disk has for new partitions. The table takes a MiB at either end.
fn room(drive: &Drive, erases: bool) -> u64 {
    let kept = drive.partitions.iter().filter(|_| !erases).fold(0, |sum: u64, other| sum.saturating_add(other.size));
    (drive.size / MIB * MIB).saturating_sub(2 * MIB).saturating_sub(kept)
}

/// The size of a new partition.
fn allot(volume: &Volume, drive: &Drive, room: u64) -> Result<u64, String> {
    let size = volume.size.map_or(room, |size| size.0.div_ceil(MIB).saturating_mul(MIB)).max(volume.format.min_size());
    if size > room {
        return Err(format!("{} has {} MiB free, and {} MiB are needed", drive.path, room / MIB, size / MIB));
    }
    Ok(size)
}
