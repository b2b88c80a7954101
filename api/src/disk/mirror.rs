//! Which disk may join the mirror of the system disk.

use super::{Contents, Drive, one_path_each};
use crate::config::{Config, DiskSelector};
use crate::text;

/// The one disk that fits `install.mirror`, other than those that the host is on. It must have `size` bytes.
pub fn choose<'a>(config: &Config, drives: &'a [Drive], own: &[&Drive], size: u64) -> Result<&'a Drive, String> {
    let selector = config.install.mirror.as_ref().ok_or("install.mirror names no disk")?;
    let is_other = |drive: &&Drive| own.iter().all(|own| !own.is_same_disk(drive));
    let mut fitting = one_path_each(drives.iter().filter(is_other).filter(|drive| drive.fits(selector)).collect());
    // The disk that has failed may still be in its bay, and others may have data.
    if fitting.iter().any(|drive| is_free(drive)) {
        fitting.retain(|drive| is_free(drive));
    }
    match fitting[..] {
        [] => Err("no other disk fits install.mirror".into()),
        [drive] => objection(config, selector, drive, size).map_or(Ok(drive), Err),
        _ => Err(format!(
            "several disks fit install.mirror ({}); name one by its serial or wwn",
            text::list(fitting.iter().map(|drive| &drive.path))
        )),
    }
}

fn is_free(drive: &Drive) -> bool {
    matches!(drive.contents, Contents::Blank | Contents::Image) && !drive.read_only
}

fn objection(config: &Config, selector: &DiskSelector, drive: &Drive, size: u64) -> Option<String> {
    let Drive { path, contents, .. } = drive;
    let rival = config.volumes.iter().find(|(_, volume)| volume.selectors().iter().any(|(_, one)| drive.fits(one)));
    let is_wiped = config.install.wipe && selector.names_one_disk();
    Some(match rival {
        Some((name, _)) => format!("{path} is also chosen for the volume {name}"),
        None if drive.read_only => format!("{path} cannot be written to"),
        None if drive.size < size => format!("{path} has {} MiB, and {} MiB are needed", drive.size >> 20, size >> 20),
        None if drive.has_state() || !drive.partitions.is_empty() => {
            format!("{path} holds {contents}, which is never wiped for a mirror")
        }
        None if !is_free(drive) && !is_wiped => {
            format!("{path} holds data ({contents}); to erase it, name it by serial or wwn and set install.wipe = true")
        }
        None => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_disk_that_is_blank_or_named_for_wiping_joins() {
        let drive = |name: &str, serial: &str, gib: u64, contents: Contents| Drive {
            path: format!("/dev/{name}"),
            serial: serial.into(),
            size: gib << 30,
            transport: "sata".into(),
            contents,
            ..Drive::default()
        };
        let drives = [
            drive("sda", "SSD-OWN", 8, Contents::Installed),
            drive("sdb", "SSD-NEW", 8, Contents::Blank),
            drive("sdc", "SSD-USED", 8, Contents::Foreign("a Ceph OSD".into())),
            drive("sdd", "SMALL", 7, Contents::Blank),
            drive("sde", "HOST", 8, Contents::Installed),
        ];
        for (settings, outcome) in [
            ("install.mirror.serial = 'SSD-*'", "/dev/sdb"),
            ("install.mirror.serial = 'SSD-OWN'", "no other disk fits"),
            ("install.mirror.transport = 'sata'", "several disks fit install.mirror (/dev/sdb, /dev/sdd)"),
            ("install.mirror.serial = 'SMALL'", "has 7168 MiB, and 8192 MiB are needed"),
            ("install.mirror.serial = 'SSD-USED'", "holds data (a Ceph OSD)"),
            ("install = { mirror.serial = 'SSD-US*', wipe = true }", "holds data (a Ceph OSD)"),
            ("install = { mirror.serial = 'SSD-USED', wipe = true }", "/dev/sdc"),
            ("install = { mirror.serial = 'HOST', wipe = true }", "never wiped"),
            ("install.mirror.serial = 'SSD-*'\nvolumes.db.disk.serial = 'SSD-NEW'", "also chosen for the volume db"),
            ("", "names no disk"),
        ] {
            let config: Config = toml::from_str(&format!("version = 1\n{settings}")).unwrap();
            match choose(&config, &drives, &[&drives[0]], 8 << 30) {
                Ok(drive) => assert_eq!(drive.path, outcome),
                Err(cause) => assert!(cause.contains(outcome) && !outcome.starts_with('/'), "{settings}: {cause}"),
            }
        }
    }
}
