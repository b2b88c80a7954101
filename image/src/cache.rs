//! Notes and folders in the cache. Each is stored with a checksum, and one that fails it counts as missing.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use billet_files::note;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{scratch_in, sha256, sha256_file, tree, write_file};

/// In a folder, the checksum of all else that it holds.
const FOLDER_SUM: &str = ".sha256";

pub fn read_note<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let json = fs::read(path).ok()?;
    // Earlier releases wrote no checksum, and their notes say which versions a site's builds take.
    if fs::read(path.with_added_extension("sha256")).is_ok_and(|sum| sum != sha256(&json).as_bytes()) {
        return None;
    }
    serde_json::from_slice(&json).ok()
}

pub fn write_note(path: &Path, value: &impl Serialize) -> Result<()> {
    let json = serde_json::to_vec(value)?;
    path.parent().map(fs::create_dir_all).transpose()?;
    write_file(&path.with_added_extension("sha256"), sha256(&json).as_bytes(), 0o644)?;
    write_file(path, &json, 0o644)
}

/// Keeps other builds from adding to a folder for as long as the file is open.
pub fn lock(folder: &Path) -> Result<File> {
    let opened = fs::create_dir_all(folder).and_then(|()| File::create(folder.join(".lock")));
    let lock = opened.with_context(|| format!("cannot write in {}", folder.display()))?;
    if lock.try_lock().is_err() {
        note!("Waiting for another build that is adding to {}", folder.display());
        lock.lock()?;
    }
    Ok(lock)
}

/// Removes whatever has this name.
pub fn remove(path: &Path) -> Result<()> {
    let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    match removed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Covers each file's name, its bytes or its link's target, and whether it can be run.
fn folder_sum(folder: &Path) -> Result<String> {
    let mut list = String::new();
    for name in tree::files_below(folder)?.iter().filter(|name| *name != FOLDER_SUM) {
        let path = folder.join(name);
        let about = path.symlink_metadata()?;
        let sum = if about.is_symlink() {
            sha256(fs::read_link(&path)?.as_os_str().as_bytes())
        } else {
            sha256_file(&File::open(&path)?)?
        };
        list += &format!("{sum} {:o} {name:?}\n", about.permissions().mode() & 0o170_100);
    }
    Ok(sha256(list.as_bytes()))
}

fn is_whole(folder: &Path) -> bool {
    let Ok(stored) = fs::read_to_string(folder.join(FOLDER_SUM)) else { return false };
    folder_sum(folder).is_ok_and(|sum| sum == stored)
}

/// Has `fill` make a folder, unless it is there and whole. It needs no sync: the checksum finds what a power cut
/// leaves.
pub fn ensure_folder(folder: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    if is_whole(folder) {
        return Ok(());
    }
    let above = folder.parent().context("a folder in the cache needs a name")?;
    let _lock = lock(above)?;
    if is_whole(folder) {
        return Ok(());
    }
    if folder.join(FOLDER_SUM).exists() {
        note!("{} is damaged; making it again", folder.display());
    }
    let scratch = scratch_in(above)?;
    let staged = scratch.path().join("new");
    fill(&staged)?;
    write_file(&staged.join(FOLDER_SUM), folder_sum(&staged)?.as_bytes(), 0o644)?;
    // Another build may be running programs from the old one, so the name is left empty only between two renames.
    if folder.symlink_metadata().is_ok() {
        fs::rename(folder, scratch.path().join("old"))?;
    }
    fs::rename(staged, folder).with_context(|| format!("cannot create {}", folder.display()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use billet_files::Scratch;

    use super::*;
    use crate::tree::Tree;

    #[test]
    fn a_note_that_has_changed_is_missing_even_if_it_still_parses() {
        let cache = Scratch::new().unwrap();
        let path = cache.path().join("notes/a.json");
        write_note(&path, &"1.2").unwrap();
        assert_eq!(read_note::<String>(&path).unwrap(), "1.2");
        fs::write(&path, "\"1.3\"").unwrap();
        assert_eq!(read_note::<String>(&path), None);
        // As an earlier release left it.
        fs::remove_file(cache.path().join("notes/a.json.sha256")).unwrap();
        assert_eq!(read_note::<String>(&path).unwrap(), "1.3");
    }

    #[test]
    fn a_folder_is_made_again_after_any_damage_and_only_then() {
        let cache = Scratch::new().unwrap();
        let folder = cache.path().join("tools/a");
        let is_made = || {
            let mut is_made = false;
            let fill = |staged: &Path| {
                is_made = true;
                let tree = Tree::create(staged)?;
                tree.file("bin/tool", b"abc", 0o755)?;
                tree.link("link", "bin/tool")
            };
            ensure_folder(&folder, fill).unwrap();
            is_made
        };
        assert!(is_made() && !is_made());
        let damages: [fn(&Path) -> std::io::Result<()>; 7] = [
            |folder| fs::write(folder.join("bin/tool"), "abd"),
            |folder| fs::remove_file(folder.join("bin/tool")),
            |folder| fs::write(folder.join("bin/stray"), ""),
            |folder| fs::set_permissions(folder.join("bin/tool"), fs::Permissions::from_mode(0o644)),
            |folder| fs::remove_file(folder.join("link")).and_then(|()| symlink("bin", folder.join("link"))),
            |folder| fs::remove_file(folder.join(FOLDER_SUM)),
            |folder| fs::remove_dir_all(folder).and_then(|()| fs::write(folder, "")),
        ];
        for (number, damage) in damages.into_iter().enumerate() {
            damage(&folder).unwrap();
            assert!(is_made() && !is_made(), "{number}");
            assert_eq!(fs::read(folder.join("link")).unwrap(), b"abc");
        }
        assert_eq!(fs::read_dir(cache.path().join("tools")).unwrap().count(), 2, "only it and the lock");
    }
}
