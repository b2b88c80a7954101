//! `/dev/disk/by-id`, and `by-path` for iSCSI, under the names that udev gives and storage drivers expect.

use std::fs;
use std::path::Path;

use billet_api::disk::Drive;

use crate::{disks, files};

const FOLDER: &str = "/dev/disk";

/// Brings the links in line with the disks. Where two have one name, the first keeps it.
pub fn converge() {
    let mut wanted: Vec<(String, String)> = Vec::new();
    for drive in disks::list() {
        let name = disks::name(&drive);
        let attribute = |file: &str| files::label(&format!("/sys/block/{name}/{file}"));
        let ids = ids(&drive, &attribute("device/vendor"), &attribute("nsid"));
        let partitions = files::names(format!("/sys/block/{name}")).into_iter().filter(|entry| entry.starts_with(name));
        let partitions = partitions.map(|entry| (format!("-part{}", attribute(&format!("{entry}/partition"))), entry));
        let targets: Vec<(String, String)> = [(String::new(), name.into())].into_iter().chain(partitions).collect();
        for link in ids.iter().map(|id| format!("by-id/{id}")).chain(iscsi_path(name)) {
            wanted.extend(
                targets.iter().map(|(end, device)| (format!("{FOLDER}/{link}{end}"), format!("../../{device}"))),
            );
        }
    }
    for folder in ["by-id", "by-path"].map(|kind| format!("{FOLDER}/{kind}")) {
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

/// A device chooses these words, so none may lead out of the folder.
fn as_name(words: &[&str]) -> String {
    let joined = words.iter().flat_map(|text| text.split_whitespace()).collect::<Vec<&str>>().join("_");
    joined.replace(|c: char| !c.is_ascii_alphanumeric() && !"#+-.:=@".contains(c), "_")
}

fn ids(drive: &Drive, vendor: &str, namespace: &str) -> Vec<String> {
    let Drive { model, serial, wwn, transport, .. } = drive;
    let by_serial = match transport.as_str() {
        _ if serial.is_empty() => vec![],
        "virtio" => vec![format!("virtio-{}", as_name(&[serial]))],
        "nvme" => ["", namespace].map(|end| format!("nvme-{}", as_name(&[model, serial, end]))).into(),
        "sata" => vec![format!("ata-{}", as_name(&[model, serial]))],
        "mmc" => vec![format!("mmc-{}", as_name(&[model, serial]))],
        "usb" => vec![format!("usb-{}-0:0", as_name(&[vendor, model, serial]))],
        _ => ["0", "S"].map(|kind| format!("scsi-{kind}{}", as_name(&[vendor, model, serial]))).into(),
    };
    let by_wwn = match as_name(&[wwn]).split_once('.') {
        Some((kind, id)) if transport == "nvme" => vec![format!("nvme-{kind}.{id}")],
        Some(("naa", id)) => vec![format!("wwn-0x{id}"), format!("scsi-3{id}")],
        Some(("eui", id)) => vec![format!("scsi-2{id}")],
        _ => vec![],
    };
    [by_serial, by_wwn].concat()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn disks_have_udevs_names() {
        for (transport, model, serial, wwn, names) in [
            ("virtio", "", "vol-1", "", "virtio-vol-1"),
            ("virtio", "", "../../x y", "", "virtio-.._.._x_y"),
            ("virtio", "", "", "", ""),
            ("nvme", "SSD  970", "S4", "eui.0025", "nvme-SSD_970_S4 nvme-SSD_970_S4_1 nvme-eui.0025"),
            ("sata", "WDC WD40", "WD-1", "naa.50014ee", "ata-WDC_WD40_WD-1 wwn-0x50014ee scsi-350014ee"),
            ("", "QEMU HARDDISK", "a", "", "scsi-0QEMU_QEMU_HARDDISK_a scsi-SQEMU_QEMU_HARDDISK_a"),
        ] {
            let [transport, model, serial, wwn] = [transport, model, serial, wwn].map(String::from);
            assert_eq!(ids(&Drive { transport, model, serial, wwn, ..Drive::default() }, "QEMU", "1").join(" "), names);
        }
    }
}
