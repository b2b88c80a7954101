//! Repairs DATA, but only once it is known that e2fsck's answers will cost no more than the damage has.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use billet_api::enrol::control_plane::ETCD_FOLDER;
use billet_api::text;
use billet_disk::ext4::{self, Volume};
use billet_sys::files::{self, DATA};

use super::index::{self, Index, LOST_AND_FOUND, Survey};
use super::{e2fs, vault};

/// The inodes in a sector of 4 KiB.
const MAX_DAMAGED: usize = 16;

/// Returns the files whose own inodes were destroyed. After an error no file or folder has been changed, unless
/// e2fsck itself has failed.
pub fn repair(device: &str, index: &Index) -> Result<Vec<String>> {
    let file = vault::writable(device)?;
    let backup = ext4::Backup::within(&file).or_else(|| ext4::Backup::primary(&file).ok());
    let backup = backup.context("no file system is found on it")?;
    let rebuild = || -> Result<()> {
        ext4::rebuild(&file, &backup, u32::from_ne_bytes(files::random()?))?;
        Ok(file.sync_all()?)
    };
    rebuild()?;
    e2fs::replay_journal(device)?;
    // The journal may have brought an earlier superblock back.
    rebuild()?;
    let volume = Volume::open(&file)?;
    let survey = index::survey(&volume, index, usize::MAX);
    check_safety(&survey, |folder| index.folder(&volume, folder).is_some())?;
    e2fs::repair(device)?;
    Ok(survey.damaged_files.iter().map(|path| on_host(path)).collect())
}

fn on_host(path: &str) -> String {
    index::join(DATA, path).trim_end_matches('/').into()
}

/// An error says what a repair would cost.
pub fn check_safety(survey: &Survey, is_indexed: impl Fn(&str) -> bool) -> Result<()> {
    let count = survey.damaged_folders.len() + survey.damaged_files.len();
    ensure!(count <= MAX_DAMAGED, "a repair would delete or displace {count} files and folders");
    for folder in &survey.damaged_folders {
        ensure!(is_indexed(folder), "a repair would empty the folder {}", text::brief(&on_host(folder), 200));
    }
    // A member that lacks a part of its log may forget what it has voted for, or found a new cluster. The index may
    // be too old to name the log's newest file.
    let logs = survey.damaged_folders.iter().filter(|folder| folder.ends_with("/wal"));
    for path in survey.damaged_files.iter().chain(logs).map(|path| on_host(path)) {
        ensure!(!Path::new(&path).starts_with(ETCD_FOLDER), "a repair would cost etcd {}", text::brief(&path, 200));
    }
    Ok(())
}

/// What e2fsck has put in `lost+found`.
#[derive(Default)]
pub struct Orphans {
    /// Their names there, by the paths that they had. A folder sorts before what is in it.
    known: BTreeMap<String, String>,
    pub unknown: usize,
}

impl Orphans {
    pub fn find(volume: &Volume<'_>, index: &Index) -> Result<Self> {
        let mut orphans = Self::default();
        let top = volume.list(&volume.inode(ext4::ROOT)?)?;
        let Some(folder) = top.iter().find(|entry| entry.name == LOST_AND_FOUND.as_bytes()) else { return Ok(orphans) };
        for orphan in volume.list(&volume.inode(folder.inode)?)? {
            let identity = (orphan.inode, volume.inode(orphan.inode)?.generation);
            let path = index.folders.keys().find_map(|path| {
                let mut entries = index.folder(volume, path)?.entries.iter();
                Some(index::join(path, &entries.find(|entry| (entry.inode, entry.generation) == identity)?.name))
            });
            match path {
                Some(path) => drop(orphans.known.insert(path, String::from_utf8(orphan.name)?)),
                None => orphans.unknown += 1,
            }
        }
        Ok(orphans)
    }

    /// Moves each back to its place below `root`, unless that is taken. A power cut leaves the rest to the next boot.
    pub fn put_back(&mut self, root: &Path, index: &Index) -> Result<()> {
        for (path, name) in &self.known {
            let place = root.join(path);
            if fs::symlink_metadata(&place).is_ok() {
                self.unknown += 1;
                continue;
            }
            for (end, _) in path.match_indices('/') {
                make_folder(root, path.get(..end).unwrap_or_default(), index)?;
            }
            fs::rename(root.join(LOST_AND_FOUND).join(name), place)
                .with_context(|| format!("cannot put {path} back"))?;
        }
        if !self.known.is_empty() {
            nix::unistd::syncfs(File::open(root)?)?;
        }
        Ok(())
    }
}

/// A folder whose own inode was destroyed gets its owner and mode back.
fn make_folder(root: &Path, path: &str, index: &Index) -> Result<()> {
    let place = root.join(path);
    if let Ok(metadata) = fs::symlink_metadata(&place) {
        // A pod may have put a link there since.
        ensure!(metadata.is_dir(), "{path} is no longer a folder");
        return Ok(());
    }
    fs::create_dir(&place)?;
    if let Some(folder) = index.folders.get(path) {
        chown(&place, Some(folder.user), Some(folder.group))?;
        fs::set_permissions(&place, Permissions::from_mode(folder.mode))?;
    }
    Ok(())
}
