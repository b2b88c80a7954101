//! A disk's names in `/dev/disk/by-id`, as udev gives them and as storage drivers and `install.disk.path` expect them.

use super::Drive;

/// Joins words into one file name. A device chooses them, so none may lead out of the folder.
pub fn as_name(words: &[&str]) -> String {
    let joined = words.iter().flat_map(|text| text.split_whitespace()).collect::<Vec<&str>>().join("_");
    joined.replace(|c: char| !c.is_ascii_alphanumeric() && !"#+-.:=@".contains(c), "_")
}

/// `vendor` is a SCSI or USB disk's, and `namespace` the number of an NVMe one.
pub fn ids(drive: &Drive, vendor: &str, namespace: &str) -> Vec<String> {
    let Drive { model, serial, wwn, transport, .. } = drive;
    let ata = format!("ata-{}", as_name(&[model, serial]));
    let scsi = ["0", "S"].map(|kind| format!("scsi-{kind}{}", as_name(&[vendor, model, serial])));
    let by_serial = match transport.as_str() {
        _ if serial.is_empty() => vec![],
        "virtio" => vec![format!("virtio-{}", as_name(&[serial]))],
        "nvme" => ["", namespace].map(|end| format!("nvme-{}", as_name(&[model, serial, end]))).into(),
        "sata" => vec![ata],
        "mmc" => vec![format!("mmc-{}", as_name(&[model, serial]))],
        "usb" => vec![format!("usb-{}-0:0", as_name(&[vendor, model, serial]))],
        // A SATA disk behind a SAS controller.
        _ if vendor == "ATA" => [ata].into_iter().chain(scsi).collect(),
        _ => scsi.into(),
    };
    // lsblk writes `0x5000...` where the kernel writes `naa.5000...`.
    let wwn = wwn.strip_prefix("0x").map_or_else(|| wwn.clone(), |id| format!("naa.{id}"));
    let by_wwn = match as_name(&[&wwn]).split_once('.') {
        Some((kind, id)) if transport == "nvme" => vec![format!("nvme-{kind}.{id}")],
        Some(("naa", id)) => vec![format!("wwn-0x{id}"), format!("scsi-3{id}")],
        Some(("eui", id)) => vec![format!("scsi-2{id}")],
        _ => vec![],
    };
    [by_serial, by_wwn].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn disks_have_udevs_names() {
        for (transport, vendor, model, serial, wwn, names) in [
            ("virtio", "", "", "vol-1", "", "virtio-vol-1"),
            ("virtio", "", "", "../../x y", "", "virtio-.._.._x_y"),
            ("virtio", "", "", "", "", ""),
            ("nvme", "", "SSD  970", "S4", "eui.0025", "nvme-SSD_970_S4 nvme-SSD_970_S4_1 nvme-eui.0025"),
            ("sata", "ATA", "WDC WD40", "WD-1", "naa.50014ee", "ata-WDC_WD40_WD-1 wwn-0x50014ee scsi-350014ee"),
            ("sata", "ATA", "WDC WD40", "WD-1", "0x50014ee", "ata-WDC_WD40_WD-1 wwn-0x50014ee scsi-350014ee"),
            ("sas", "ATA", "WD40", "WD-1", "", "ata-WD40_WD-1 scsi-0ATA_WD40_WD-1 scsi-SATA_WD40_WD-1"),
            ("", "QEMU", "QEMU HARDDISK", "a", "", "scsi-0QEMU_QEMU_HARDDISK_a scsi-SQEMU_QEMU_HARDDISK_a"),
        ] {
            let [transport, model, serial, wwn] = [transport, model, serial, wwn].map(String::from);
            assert_eq!(ids(&Drive { transport, model, serial, wwn, ..Drive::default() }, vendor, "1").join(" "), names);
        }
    }
}
