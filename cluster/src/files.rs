//! Files that only their owner may read, and that a power cut cannot tear.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result};
use billet_api::stored;
use billet_files::Draft;
use serde::de::DeserializeOwned;

pub const SECRET: u32 = 0o600;
pub const DAMAGED: &str = "it is damaged; restore it from a copy";

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}

/// A hidden file beside `path`. kubelet passes over those.
pub fn draft(path: &Path) -> Result<Draft> {
    let made = fs::create_dir_all(folder_of(path)).and_then(|()| Draft::beside(path));
    made.with_context(|| format!("cannot write {}", path.display()))
}

/// Equal contents are left alone.
pub fn write(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> Result<()> {
    let (path, bytes) = (path.as_ref(), bytes.as_ref());
    if fs::read(path).is_ok_and(|old| old == bytes) {
        return Ok(());
    }
    let mut draft = draft(path)?;
    let written = draft.write_all(bytes).and_then(|()| draft.replace(SECRET));
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// A file or a folder, if it is there.
pub fn remove(path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.and_then(|()| File::open(folder_of(path))?.sync_all()),
    }
    .with_context(|| format!("cannot remove {}", path.display()))
}

pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// JSON with a `version`. Errors never quote it, because it may hold secrets.
pub fn load<T: DeserializeOwned>(path: impl AsRef<Path>) -> Result<Option<T>> {
    let name = path.as_ref().display().to_string();
    Ok(read(path.as_ref())?.map(|bytes| stored::read_secret(&name, &bytes, DAMAGED)).transpose()?)
}
