//! Whether a folder of secrets has had a cluster. A copy that was made before the cluster began cannot know.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use billet_api::stored::VERSION;
use serde::{Deserialize, Serialize};

use crate::files;

pub const SECRETS_FILE: &str = "cluster.json";
/// Is there once the cluster has had data.
pub const FOUNDED: &str = "founded";
/// Is there until then.
pub const UNUSED: &str = "unused.json";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Unused {
    version: u32,
    /// The inode of the secrets' file and the time of its last change, which no copy of it has.
    original: (u64, i64, i64),
    /// Whether `init` has begun to send hosts the secrets.
    is_begun: bool,
}

fn identify(folder: &Path) -> Result<(u64, i64, i64)> {
    let file = folder.join(SECRETS_FILE).metadata()?;
    Ok((file.ino(), file.ctime(), file.ctime_nsec()))
}

pub fn mark_unused(folder: &Path, is_begun: bool) -> Result<()> {
    let note = Unused { version: VERSION, original: identify(folder)?, is_begun };
    files::write(folder.join(UNUSED), serde_json::to_vec(&note)?)
}

/// Whether these secrets have surely had no cluster. `is_known` says that a host already holds them.
pub fn is_unused(folder: &Path, is_known: bool) -> bool {
    let Ok(Some(note)) = files::load::<Unused>(folder.join(UNUSED)) else { return false };
    let is_original = identify(folder).is_ok_and(|file| file == note.original);
    is_original && !is_founded(folder) && (note.is_begun || !is_known)
}

pub fn is_founded(folder: &Path) -> bool {
    folder.join(FOUNDED).exists()
}

pub fn mark_founded(folder: &Path) -> Result<()> {
    files::write(folder.join(FOUNDED), "This cluster has had data. Delete this file only to begin again with none.\n")?;
    files::remove(folder.join(UNUSED))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn only_the_original_of_secrets_that_have_had_no_cluster_is_unused() {
        let top = tempfile::tempdir().unwrap();
        let (folder, copy) = (top.path().join("secrets"), top.path().join("copy"));
        crate::operator::secrets::Secrets::create(&folder, &"a".parse().unwrap()).unwrap();
        assert!(Command::new("cp").arg("-a").args([&folder, &copy]).status().unwrap().success());
        assert!(is_unused(&folder, false) && !is_unused(&copy, false));

        // A host that knows them got them from another copy, unless this one was interrupted.
        assert!(!is_unused(&folder, true));
        mark_unused(&folder, true).unwrap();
        assert!(is_unused(&folder, true));

        mark_founded(&folder).unwrap();
        files::remove(folder.join(FOUNDED)).unwrap();
        assert!(!is_unused(&folder, false));
    }

    #[test]
    fn a_note_of_version_1_opens_whole() {
        let note: Unused = files::load("../tests/fixtures/v2/cluster/unused.json").unwrap().unwrap();
        assert_eq!((note.original, note.is_begun), ((12, 1_790_000_000, 5), true));
    }
}
