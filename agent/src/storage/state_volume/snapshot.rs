//! STATE's files as values, and the choice between those on STATE and those in its backup.
//!
//! STATE decides wherever it is whole, because an older release writes to it and not to the backup.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use anyhow::Result;
use billet_api::trust::Bytes;
use billet_sys::files;
use serde::{Deserialize, Serialize};

use crate::model::key_file::{self, IDENTITY};
use crate::model::state::{CONTROL_PLANE, Stored};
use crate::storage::index::FILE as INDEX_FILE;
use crate::storage::note::Data;

/// On STATE. It is raised before each backup, so a STATE that has a lower number than its backup has lost writes.
const GENERATION: &str = "backup.json";
const ENROLMENT: &str = "enrolment.json";
const LEASES: &str = "leases.json";
/// Files that a host writes only once it has a key.
const AFTER_KEY: [&str; 6] = [ENROLMENT, CONTROL_PLANE, LEASES, "node-ips.json", "provision.json", "update.json"];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub mode: u32,
    /// Seconds and nanoseconds. Other bytes with the same time are damage, since ext4 has no checksum of contents.
    pub modified: (i64, i64),
    pub bytes: Bytes,
}

pub type Files = BTreeMap<String, Saved>;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub generation: u64,
    pub files: Files,
}

#[derive(Serialize, Deserialize)]
struct Generation {
    version: u32,
    generation: u64,
}

pub fn write_generation(folder: &Path, generation: u64) -> Result<()> {
    let bytes = serde_json::to_vec_pretty(&Generation { version: 1, generation })?;
    files::write(folder.join(GENERATION), bytes, files::SECRET)
}

impl Snapshot {
    pub fn unpack(&self, folder: &Path) -> Result<()> {
        for (name, file) in &self.files {
            files::write(folder.join(name), &file.bytes.0, file.mode)?;
        }
        write_generation(folder, self.generation)
    }
}

/// Drafts are not backed up, nor the index of DATA, which is large and is soon made again.
pub fn is_backed_up(name: &str) -> bool {
    !name.starts_with('.') && !name.contains('/') && !name.ends_with(".new") && name != INDEX_FILE
}

/// What a file's inode says: its number, its size, and when it last changed.
pub type Stamp = (u64, u64, i64, i64);

/// They are the same for as long as no file is written, added or deleted, and cost far less than a [`Listing`].
/// The leases do not count: they may be renewed every minute, and an older one serves to ask for the same address.
pub fn stamps(folder: &Path) -> io::Result<Vec<Stamp>> {
    let stamp = |file: fs::Metadata| (file.ino(), file.len(), file.ctime(), file.ctime_nsec());
    let entries = fs::read_dir(folder)?.filter(|entry| !entry.as_ref().is_ok_and(|entry| entry.file_name() == LEASES));
    entries.map(|entry| entry?.metadata().map(stamp)).collect()
}

pub fn has_had_key(files: &Files) -> bool {
    AFTER_KEY.iter().any(|name| files.contains_key(*name))
}

pub fn has_key(files: &Files) -> bool {
    files.get(IDENTITY).is_some_and(|file| !is_damaged(IDENTITY, &file.bytes.0))
}

fn data_note(file: &Saved) -> Option<Data> {
    serde_json::from_slice(&file.bytes.0).ok()
}

/// What was found on STATE.
#[derive(Default, Clone)]
pub struct Listing {
    /// A file that cannot be read has only its name.
    pub files: BTreeMap<String, Option<Saved>>,
    /// Whether the root folder was whole, so that a name which is not here was deleted.
    pub is_complete: bool,
}

impl Listing {
    /// Of a mounted STATE.
    pub fn of(folder: &Path) -> io::Result<Self> {
        let mut files = BTreeMap::new();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let name = entry.file_name().into_string().map_err(|_| io::Error::other("a name is damaged"))?;
            if !is_backed_up(&name) || !entry.file_type()?.is_file() {
                continue;
            }
            match read_file(&entry.path()) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                read => drop(files.insert(name, read.ok())),
            }
        }
        Ok(Self { files, is_complete: true })
    }

    fn generation(&self) -> Option<u64> {
        let file = self.files.get(GENERATION)?.as_ref()?;
        Some(serde_json::from_slice::<Generation>(&file.bytes.0).ok()?.generation)
    }

    fn readable(&self) -> Files {
        let named = self.files.iter().filter(|(name, _)| *name != GENERATION);
        named.filter_map(|(name, file)| Some((name.clone(), file.clone()?))).collect()
    }

    /// The names of the files that were found and are not among `kept`.
    pub fn lost(&self, kept: &Files) -> Vec<String> {
        self.files.keys().filter(|name| *name != GENERATION && !kept.contains_key(*name)).cloned().collect()
    }

    /// Whether STATE can be used as it is.
    pub fn is_sound(&self, backup: Option<&Snapshot>) -> bool {
        let files = self.readable();
        let merged = self.merge(backup).files;
        let is_same = merged.len() == files.len()
            && merged.iter().all(|(name, file)| files.get(name).is_some_and(|own| own.bytes == file.bytes));
        let is_new = files.get(Data::FILE).and_then(data_note).is_some_and(|data| !data.formatted);
        let awaits_key = is_new && !files.contains_key(IDENTITY) && !has_had_key(&files);
        is_same && self.files.values().all(Option::is_some) && (has_key(&files) || awaits_key)
    }

    /// The best of each file, as the next backup. A damaged file that the backup lacks stays as it is.
    pub fn merge(&self, backup: Option<&Snapshot>) -> Snapshot {
        let mut files = self.readable();
        let own = self.generation();
        let generation = own.max(backup.map(|backup| backup.generation)).unwrap_or(0).saturating_add(1);
        let key = |files: &Files| key_file::key_in(&files.get(IDENTITY)?.bytes.0);
        let Some(backup) = backup else { return Snapshot { generation, files } };
        if key(&files).zip(key(&backup.files)).is_some_and(|(own, other)| own != other) {
            return Snapshot { generation, files };
        }
        if own.is_some_and(|own| own < backup.generation) {
            return Snapshot { generation, files: backup.files.clone() };
        }
        let has_joined = [ENROLMENT, CONTROL_PLANE]
            .iter()
            .any(|name| self.files.contains_key(*name) || backup.files.contains_key(*name));
        for (name, saved) in &backup.files {
            let is_whole = match self.files.get(name) {
                Some(Some(file)) => {
                    let has_changed_unwritten = file.modified == saved.modified && file.bytes != saved.bytes;
                    !has_changed_unwritten && !is_damaged(name, &file.bytes.0)
                }
                Some(None) => false,
                None => self.is_complete && self.files.contains_key(GENERATION) && name != IDENTITY,
            };
            if is_whole {
                continue;
            }
            // An older release may have carried out the order since, and DATA been filled again.
            let is_stale_order = name == Data::FILE
                && data_note(saved).is_some_and(|data| data.to_empty && (data.formatted || has_joined));
            if is_stale_order {
                files.remove(name);
            } else {
                files.insert(name.clone(), saved.clone());
            }
        }
        Snapshot { generation, files }
    }
}

/// Through one descriptor, since the file may be replaced meanwhile.
fn read_file(path: &Path) -> io::Result<Saved> {
    let mut file = fs::File::open(path)?;
    let metadata = file.metadata()?;
    let mut bytes = Vec::new();
    io::Read::read_to_end(&mut file, &mut bytes)?;
    let modified = (metadata.mtime(), metadata.mtime_nsec());
    Ok(Saved { mode: metadata.mode() & 0o777, modified, bytes: Bytes(bytes) })
}

/// Whether no release can have written these bytes under this name.
fn is_damaged(name: &str, bytes: &[u8]) -> bool {
    if !name.ends_with(".json") {
        return false;
    }
    let Ok(json) = serde_json::from_slice::<serde_json::Value>(bytes) else { return true };
    let is_later = json.get("version").and_then(serde_json::Value::as_u64) > Some(billet_api::stored::VERSION.into());
    name == IDENTITY && !is_later && key_file::key_in(bytes).is_none()
}
