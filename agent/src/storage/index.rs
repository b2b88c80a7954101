//! The names in DATA's upper folders, kept on STATE, and the walk that finds them and any damage among them.
//!
//! ext4 has each name once. When a folder is damaged, e2fsck moves what was in it to `lost+found` under a number, and
//! to a pod or to etcd it is then gone. The index gives the names back.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::io;

use billet_api::trust::Bytes;
use billet_disk::ext4::{self, Inode, Volume};
use serde::{Deserialize, Serialize};

use crate::model::state::Stored;

pub const FILE: &str = "data-index.json";
pub const MAX_NAMES: usize = 5000;
pub const LOST_AND_FOUND: &str = "lost+found";
/// Folders whose contents are pulled or written again. They hold most of the inodes, and are not entered.
const EXPENDABLE: [&str; 5] = ["lib/containerd", "lib/containerd.damaged", "lib/billet/logs", "log", LOST_AND_FOUND];

#[derive(Default, Serialize, Deserialize)]
pub struct Index {
    /// Of the file system.
    pub uuid: Bytes,
    /// By their paths below DATA. A folder is here with all of its entries, or not at all.
    pub folders: BTreeMap<String, Folder>,
}

impl Stored for Index {
    const FILE: &str = FILE;
}

#[derive(Serialize, Deserialize)]
pub struct Folder {
    pub mode: u32,
    pub user: u32,
    pub group: u32,
    pub entries: Vec<Entry>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub inode: u32,
    /// Tells the file from a later one that has its inode.
    pub generation: u32,
    pub is_folder: bool,
}

impl Index {
    /// Nothing, if the index is of an earlier DATA.
    pub fn folder(&self, volume: &Volume<'_>, path: &str) -> Option<&Folder> {
        self.folders.get(path).filter(|_| self.uuid.0 == volume.uuid())
    }
}

pub fn join(folder: &str, name: &str) -> String {
    if folder.is_empty() { name.into() } else { format!("{folder}/{name}") }
}

#[derive(Default)]
pub struct Survey {
    pub index: Index,
    pub damaged_folders: Vec<String>,
    pub damaged_files: Vec<String>,
}

/// Walks DATA from the top down, and passes over each folder that would take it past `max_names`. Below a damaged
/// folder it goes by `known`.
pub fn survey(volume: &Volume<'_>, known: &Index, max_names: usize) -> Survey {
    let mut survey = Survey::default();
    survey.index.uuid = Bytes(volume.uuid().into());
    let mut queue = VecDeque::from([(String::new(), ext4::ROOT)]);
    let mut visited = HashSet::new();
    let mut names = 0;
    while let Some((path, number)) = queue.pop_front() {
        if names >= max_names || EXPENDABLE.contains(&path.as_str()) || !visited.insert(number) {
            continue;
        }
        let (inode, mut entries) = match list(volume, number, max_names - names) {
            Ok(None) => continue,
            Ok(Some((inode, entries))) => (Some(inode), entries),
            Err(_) => {
                survey.damaged_folders.push(path.clone());
                (None, known.folder(volume, &path).map(|folder| folder.entries.clone()).unwrap_or_default())
            }
        };
        names += entries.len();
        for entry in &mut entries {
            let child = join(&path, &entry.name);
            match volume.inode(entry.inode) {
                Ok(now) if inode.is_none() && now.generation != entry.generation => continue,
                Ok(now) => entry.generation = now.generation,
                Err(_) if entry.is_folder => {}
                Err(_) => survey.damaged_files.push(child.clone()),
            }
            if entry.is_folder {
                queue.push_back((child, entry.inode));
            }
        }
        // JSON cannot hold a name that is not UTF-8.
        let is_text = |name: &str| !name.contains(char::REPLACEMENT_CHARACTER);
        let fits = names <= MAX_NAMES && is_text(&path) && entries.iter().all(|entry| is_text(&entry.name));
        if let Some(Inode { mode, user, group, .. }) = inode.filter(|_| fits) {
            survey.index.folders.insert(path, Folder { mode: mode & 0o7777, user, group, entries });
        }
    }
    survey
}

/// Nothing if the folder has more than `max_names`.
fn list(volume: &Volume<'_>, number: u32, max_names: usize) -> io::Result<Option<(Inode, Vec<Entry>)>> {
    let inode = volume.inode(number)?;
    // A huge folder is passed over unread.
    if inode.size / 4096 > max_names as u64 {
        return Ok(None);
    }
    let entry = |entry: ext4::Entry| Entry {
        name: String::from_utf8_lossy(&entry.name).into_owned(),
        inode: entry.inode,
        generation: 0,
        is_folder: entry.is_folder,
    };
    let entries: Vec<Entry> = volume.list(&inode)?.into_iter().map(entry).collect();
    Ok((entries.len() <= max_names).then_some((inode, entries)))
}
