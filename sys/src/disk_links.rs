//! `/dev/disk/by-id`, and `by-path` for iSCSI, under the names that udev gives and storage drivers expect.

use std::fs;
use std::path::Path;

use billet_api::disk::links::as_name;

use crate::{disks, files};

const FOLDER: &str = "/dev/disk";

/// Brings the links in line with the disks. Where two have one name, the first keeps it.
pub fn converge() {
    let mut wanted: Vec<(String, String)> = Vec::new();
    for drive in disks::list() {
        let name = disks::name(&drive);
        let attribute = |file: &str| files::label(&format!("/sys/block/{name}/{file}"));
        let partitions = files::names(format!("/sys/block/{name}")).into_iter().filter(|entry| entry.starts_with(name));
        let partitions = partitions.map(|entry| (format!("-part{}", attribute(&format!("{entry}/partition"))), entry));
        let targets: Vec<(String, String)> = [(String::new(), name.into())].into_iter().chain(partitions).collect();
        for link in drive.ids.iter().map(|id| format!("by-id/{id}")).chain(iscsi_path(name)) {
            wanted.extend(targets.iter().map(|(end, device)| (format!("{link}{end}"), device.clone())));
        }
    }
    replace(&["by-id", "by-path"], &wanted);
}

/// Gives these folders the `wanted` links, and no others. Each is a path below `/dev/disk` and a device's name.
pub(crate) fn replace(kinds: &[&str], wanted: &[(String, String)]) {
    let wanted: Vec<(String, String)> =
        wanted.iter().map(|(link, device)| (format!("{FOLDER}/{link}"), format!("../../{device}"))).collect();
    for folder in kinds.iter().map(|kind| format!("{FOLDER}/{kind}")) {
        let _ = fs::create_dir_all(&folder);
        for link in files::names(&folder).iter().map(|name| format!("{folder}/{name}")) {
            let target = fs::read_link(&link).unwrap_or_default();
            if !wanted.iter().any(|(path, device)| *path == link && target == Path::new(device)) {
                let _ = fs::remove_file(link);
            }
        }
    }
    wanted.iter().for_each(|(link, device)| drop(std::os::unix::fs::symlink(device, link)));
}

fn iscsi_path(disk: &str) -> Option<String> {
    let device = fs::canonicalize(format!("/sys/block/{disk}/device")).ok()?;
    let device = device.to_str()?;
    let (session, lun) = (device.split('/').find_map(|part| part.strip_prefix("session"))?, device.rsplit(':').next()?);
    let target = files::attribute(format!("/sys/class/iscsi_session/session{session}/targetname"));
    let [address, port] = ["address", "port"]
        .map(|what| files::attribute(format!("/sys/class/iscsi_connection/connection{session}:0/persistent_{what}")));
    Some(format!("by-path/{}", as_name(&[&format!("ip-{address}:{port}-iscsi-{target}-lun-{lun}")])))
}
