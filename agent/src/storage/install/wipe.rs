//! Keeps `install.wipe` from erasing a disk that came after it.
//!
//! The setting stays in the config, and a machine meets it again at each netboot, also after its own disk has died. The
//! only memory that such a machine has is its firmware's. So a variable there lists the disks that the machine had when
//! it first met the setting, and lists none once it has a disk of its own.

use anyhow::Result;
use billet_api::config::Install;
use billet_api::disk::Drive;
use billet_api::stored;
use billet_api::trust::Digest;
use billet_sys::files::{self, EFI_VARIABLES};
use billet_sys::firmware;
use serde::{Deserialize, Serialize};

const VARIABLE: &str = "BilletWipe-7c1d0b6e-5a43-4f0e-9b52-d3a8e61f24c9";

#[derive(Serialize, Deserialize)]
struct Erasable {
    version: u32,
    disks: Vec<String>,
}

/// Short, since firmware has little room, and the same under any of the kernel's names.
fn id(drive: &Drive) -> String {
    let facts = format!("{}\n{}\n{}\n{}", drive.serial, drive.wwn, drive.model, drive.size);
    Digest::of(&[facts.as_bytes()]).to_string().chars().take(16).collect()
}

fn list(drives: &[Drive]) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&Erasable { version: stored::VERSION, disks: drives.iter().map(id).collect() })?)
}

/// A list that is missing or cannot be read permits nothing.
fn mark(list: Option<&[u8]>, drives: &mut [Drive]) {
    let erasable = list.and_then(|list| stored::read::<Erasable>(VARIABLE, list).ok());
    let ids = erasable.map(|erasable| erasable.disks).unwrap_or_default();
    for drive in drives {
        drive.added_later = !ids.contains(&id(drive));
    }
}

fn save(drives: &[Drive]) {
    // A BIOS has no variables, and so erases only a disk that is named.
    if files::is_mount_point(EFI_VARIABLES)
        && let Err(error) = list(drives).and_then(|list| firmware::store(VARIABLE, &list))
    {
        tracing::warn!("cannot note in the firmware which disks install.wipe may erase: {error:#}");
    }
}

/// Sets `added_later`, and makes the list if the machine meets `install.wipe` for the first time.
pub fn mark_late_disks(install: &Install, drives: &mut [Drive]) {
    if install.wipe && firmware::read(VARIABLE).is_none() {
        save(drives);
    }
    mark(firmware::read(VARIABLE).as_deref(), drives);
}

/// For a machine that has a disk of its own: from now on, only a disk that is named is erased.
pub fn disarm() {
    save(&[]);
}

#[cfg(test)]
mod tests {
    use billet_api::disk::{Contents, choose};

    use super::*;

    fn used(path: &str, serial: &str) -> Drive {
        let contents = Contents::Foreign("a Ceph OSD".into());
        Drive { path: path.into(), serial: serial.into(), size: 1 << 40, contents, ..Drive::default() }
    }

    #[test]
    fn only_a_disk_that_was_there_from_the_start_is_erased() {
        let stored = include_bytes!("../../../../tests/fixtures/v2/install/wipe.json").trim_ascii_end();
        assert_eq!(list(&[used("/dev/sda", "OLD")]).unwrap(), stored);
        let spent = list(&[]).unwrap();
        let later = String::from_utf8_lossy(stored).replace("\"version\":1", "\"version\":2");
        for (list, drive, is_erased) in [
            (Some(stored), used("/dev/sda", "OLD"), true),
            (Some(stored), used("/dev/sdb", "OLD"), true),
            (Some(stored), used("/dev/sda", "NEW"), false),
            (Some(&spent), used("/dev/sda", "OLD"), false),
            (Some(later.as_bytes()), used("/dev/sda", "OLD"), false),
            (Some(b"{"), used("/dev/sda", "OLD"), false),
            (None, used("/dev/sda", "OLD"), false),
        ] {
            let mut drives = [drive];
            mark(list, &mut drives);
            assert_eq!(choose(&Install { wipe: true, ..Install::default() }, &drives).disk.is_ok(), is_erased);
        }
    }
}
