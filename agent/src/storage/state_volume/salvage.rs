//! Finds the files of a damaged STATE. It works on a copy in memory, so a STATE that yields no key stays as it was.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use billet_api::trust::Bytes;
use billet_disk::ext4::{self, BLOCK, Inode, Volume};
use billet_sys::files;

use super::snapshot::{self, Listing, Saved, Snapshot};
use crate::model::key_file::{self, IDENTITY};
use crate::model::state::CONTROL_PLANE;
use crate::storage::e2fs;

const MAX_FILE: usize = 16 << 20;
/// A field that only one kind of file has, by which a file is known that has lost its name.
const TELLTALES: [(&str, &str); 9] = [
    ("seed", IDENTITY),
    ("client", "enrolment.json"),
    ("authorities", CONTROL_PLANE),
    ("sides", "update.json"),
    ("layers", "provision.json"),
    ("formatted", "data.json"),
    ("leases", "leases.json"),
    ("ips", "node-ips.json"),
    ("time", "clock.json"),
];

pub struct Rescue {
    pub snapshot: Snapshot,
    /// Files that neither STATE nor its backup has whole.
    pub lost: Vec<String>,
}

/// Fails if the host has had a key, or may have, and none is found. `record` is the host's record from the ESP.
pub fn rescue(device: &str, backup: Option<&Snapshot>, record: Option<&[u8]>, scratch: &Path) -> Result<Rescue> {
    let mut device = File::open(device)?;
    let blocks = device.seek(SeekFrom::End(0))? / BLOCK as u64;
    rescue_from(&device, blocks, backup, record, scratch)
}

pub fn rescue_from(
    device: &dyn FileExt,
    blocks: u64,
    backup: Option<&Snapshot>,
    record: Option<&[u8]>,
    scratch: &Path,
) -> Result<Rescue> {
    let found = list(device, blocks, scratch).unwrap_or_else(|error| {
        tracing::warn!("cannot read STATE: {error:#}");
        Listing::default()
    });
    let mut snapshot = found.merge(backup);
    if !snapshot::has_key(&snapshot.files) {
        let has_had_key = found.files.contains_key(IDENTITY) || snapshot::has_had_key(&snapshot.files);
        match search_key(device, blocks, record, has_had_key) {
            Some(bytes) => {
                let file = Saved { mode: files::SECRET, modified: (0, 0), bytes: Bytes(bytes) };
                snapshot.files.insert(IDENTITY.into(), file);
            }
            None => {
                let is_all_seen = found.is_complete || backup.is_some();
                ensure!(is_all_seen && !has_had_key, "the host key is neither on it nor in a backup");
            }
        }
    }
    Ok(Rescue { lost: found.lost(&snapshot.files), snapshot })
}

fn list(device: &dyn FileExt, blocks: u64, scratch: &Path) -> Result<Listing> {
    let path = |name: &str| scratch.join(name).display().to_string();
    let create = |name: &str| -> Result<File> {
        let file = File::options().read(true).write(true).create(true).truncate(true).open(path(name))?;
        file.set_len(blocks * BLOCK as u64)?;
        Ok(file)
    };
    // What cannot be read stays a hole, as do zeros, which would only cost memory.
    let copy = create("copy")?;
    for number in 0..blocks {
        if let Some(block) = ext4::read_block(device, number).ok().filter(|block| *block != [0; BLOCK]) {
            copy.write_all_at(&block, number * BLOCK as u64)?;
        }
    }
    // STATE is one block group, and so has no second superblock. An empty twin of it stands in for that.
    let twin = create("twin")?;
    e2fs::format_twin(&path("twin"), &ext4::find_uuid(&copy, blocks).context("it holds no file system")?)?;
    ext4::rebuild(&copy, &ext4::Backup::primary(&twin)?, 0)?;
    if let Err(error) = e2fs::replay_journal(&path("copy")) {
        tracing::warn!("{error:#}");
    }
    let volume = Volume::open(&copy)?;
    Ok(list_by_name(&volume).unwrap_or_else(|_| list_by_contents(&volume)))
}

fn read(volume: &Volume<'_>, inode: &Inode) -> Option<Saved> {
    let bytes = volume.read(inode, MAX_FILE).ok()?;
    inode.is_file().then_some(Saved { mode: inode.mode & 0o777, modified: inode.modified, bytes: Bytes(bytes) })
}

fn list_by_name(volume: &Volume<'_>) -> Result<Listing> {
    let mut files = BTreeMap::new();
    for entry in volume.list(&volume.inode(ext4::ROOT)?)? {
        let name = String::from_utf8(entry.name)?;
        if !entry.is_folder && snapshot::is_backed_up(&name) {
            files.insert(name, volume.inode(entry.inode).ok().and_then(|inode| read(volume, &inode)));
        }
    }
    Ok(Listing { files, is_complete: true })
}

/// For when the root folder is lost. Of a file and a draft that a power cut has left, the newer is taken.
fn list_by_contents(volume: &Volume<'_>) -> Listing {
    let inodes = volume.inode_numbers().filter_map(|number| volume.inode(number).ok());
    let mut nameless: Vec<Saved> = inodes.filter_map(|inode| read(volume, &inode)).collect();
    nameless.sort_by_key(|file| file.modified);
    let name = |file: Saved| {
        let json: serde_json::Value = serde_json::from_slice(&file.bytes.0).ok()?;
        let (_, name) = TELLTALES.into_iter().find(|(field, _)| json.get(field).is_some())?;
        Some((name.to_owned(), Some(file)))
    };
    Listing { files: nameless.into_iter().filter_map(name).collect(), is_complete: false }
}

/// Looks at every block: the key's own outlasts its inode, and the journal may have a copy. So may a key from before
/// the disk was flashed, which the record tells apart. With no record, only a key that has no rival is taken.
fn search_key(device: &dyn FileExt, blocks: u64, record: Option<&[u8]>, has_had_key: bool) -> Option<Vec<u8>> {
    let mut keys = BTreeSet::new();
    for mut block in (0..blocks).filter_map(|number| ext4::read_block(device, number).ok()) {
        if block.starts_with(b"{") {
            block.truncate(block.iter().position(|byte| *byte == 0).unwrap_or(BLOCK));
            keys.extend(key_file::key_in(&block).map(|key| (key.to_string(), block)));
        }
    }
    match record.map(String::from_utf8_lossy) {
        Some(record) => keys.retain(|(key, _)| record.contains(key)),
        None if has_had_key && keys.len() == 1 => {}
        None => return None,
    }
    keys.pop_first().map(|(_, bytes)| bytes)
}
