//! A host's leaving the control plane: the note that an operator ordered it, and the erasing of the cluster's keys.
//!
//! A deleted file's blocks stay on STATE. So do those of each earlier version of it, and copies in the journal, which
//! holds data too. Filling the free space with zeros overwrites them all, since the zeros pass through the journal.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use billet_api::stored::VERSION;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::sys::stat::{major, minor};
use nix::unistd::syncfs;
use serde::{Deserialize, Serialize};

use super::{CONFIG_FILE, STATE};
use crate::{files, revocations};

/// It counts only while the host has no config, and never has anything deleted.
const FILE: &str = "/state/dismissal.json";
/// How the names of this release's drafts begin, and those of the first one's. A power cut can leave one behind.
const DRAFTS: [&str; 2] = [".billet-", ".tmp"];
/// What stands beside the keys in a config, and before those in the revocations.
const TRACES: [&[u8]; 5] =
    [b"\"authorities\":{", b"\"serviceAccountKey\":", b"\"inUse\":", b"\"secretAccessKey\":", b"\"keyrings\":["];
const BLOCK: usize = 4096;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Dismissal {
    version: u32,
    /// Whether STATE has been read back, and had no trace of the keys.
    pub is_erased: bool,
}

pub fn read() -> Result<Option<Dismissal>> {
    files::load(FILE)
}

fn note(is_erased: bool) -> Result<()> {
    files::write(FILE, serde_json::to_vec(&Dismissal { version: VERSION, is_erased })?)
}

/// For a host that has a config again.
pub fn forget() -> Result<()> {
    files::remove(FILE)
}

/// Deletes the files with the cluster's keys. The note goes first, so that a power cut cannot leave their absence
/// unexplained.
pub fn begin() -> Result<()> {
    note(false)?;
    for entry in fs::read_dir(STATE)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name == revocations::FILE || DRAFTS.iter().any(|prefix| name.starts_with(prefix)) {
            files::remove(&path)?;
        }
    }
    files::remove(CONFIG_FILE)
}

/// Erases what [`begin`] has deleted, unless that is done.
pub async fn finish() -> Result<()> {
    if Path::new(CONFIG_FILE).exists() || read()?.is_none_or(|dismissal| dismissal.is_erased) {
        return Ok(());
    }
    tokio::task::spawn_blocking(erase).await?.context("cannot erase the cluster's keys from STATE")?;
    note(true)
}

fn erase() -> Result<()> {
    let number = fs::metadata(STATE)?.dev();
    let link = fs::read_link(format!("/sys/dev/block/{}:{}", major(number), minor(number)))?;
    let device = link.file_name().context("it is on no disk")?.to_string_lossy();
    // ext4 keeps some free blocks even from root, and the keys may be in those.
    let setting = format!("/sys/fs/ext4/{device}/reserved_clusters");
    let reserved = fs::read_to_string(&setting).context(setting.clone())?;
    fs::write(&setting, "0").context(setting.clone())?;
    let filled = fill();
    fs::write(&setting, reserved.trim()).context(setting)?;
    filled?;
    let disk = File::open(format!("/dev/{device}"))?;
    posix_fadvise(&disk, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
    ensure!(!has_trace(disk)?, "they can still be read after its free space was overwritten");
    Ok(())
}

fn fill() -> Result<()> {
    // The file has no name, so not even a power cut leaves STATE full.
    let mut file = tempfile::tempfile_in(STATE)?;
    // Blocks that were freed lately can be had only after a sync, so there may be room again after one.
    loop {
        let before = file.metadata()?.len();
        loop {
            match file.write_all(&[0; BLOCK]) {
                Err(error) if error.kind() == ErrorKind::StorageFull => break,
                written => written?,
            }
        }
        // The first puts the zeros in the journal, and the second in their places.
        syncfs(&file)?;
        syncfs(&file)?;
        if file.metadata()?.len() == before {
            return Ok(());
        }
    }
}

fn has_trace(mut disk: impl Read) -> Result<bool> {
    let mut block = [0; BLOCK];
    loop {
        match disk.read_exact(&mut block) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(false),
            read => read?,
        }
        let holds = |trace: &&[u8]| block.windows(trace.len()).any(|window| window == *trace);
        if block != [0; BLOCK] && TRACES.iter().any(holds) {
            return Ok(true);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::ControlPlaneConfig;

    #[test]
    fn either_end_of_the_clusters_keys_is_found_on_a_disk() {
        let config: ControlPlaneConfig =
            files::load("../tests/fixtures/v1/cluster/control-plane.json").unwrap().unwrap();
        let stored = serde_json::to_vec(&config).unwrap();
        let record = serde_json::to_vec(&revocations::Saved::default()).unwrap();
        let (head, tail) = stored.split_at(stored.len() / 2);
        for (piece, is_found) in [(head, true), (tail, true), (&record, true), (b"{\"seed\":1}", false)] {
            let mut disk = vec![0; 3 * BLOCK];
            disk[BLOCK..][..piece.len()].copy_from_slice(piece);
            assert_eq!(has_trace(&disk[..]).unwrap(), is_found);
        }
    }

    #[test]
    fn a_note_of_version_1_opens_whole() {
        let note: Dismissal = files::load("../tests/fixtures/v2/cluster/dismissal.json").unwrap().unwrap();
        assert!(note.is_erased);
    }
}
