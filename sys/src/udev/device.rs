//! What udev would know of one block device.

use std::collections::BTreeMap;
use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use billet_api::disk::Drive;
use billet_api::disk::links::as_name;

use crate::{disks, files};

const DEADLINE: Duration = Duration::from_secs(30);
/// blkid's exit status for a device on which it finds nothing.
const BLANK: i32 = 2;
/// Each folder in `/dev/disk` whose names come from what a device holds, and the property that has the name.
pub const LINKS: [(&str, &str); 4] = [
    ("by-label", "ID_FS_LABEL_ENC"),
    ("by-partlabel", "ID_PART_ENTRY_NAME"),
    ("by-partuuid", "ID_PART_ENTRY_UUID"),
    ("by-uuid", "ID_FS_UUID_ENC"),
];

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Device {
    /// The kernel's.
    pub name: String,
    /// Whether it is a disk inside this machine, or a partition of one.
    pub is_local: bool,
    /// As `MAJOR:MINOR`.
    pub(super) number: String,
    /// Its names in `/dev/disk/by-id`.
    ids: Vec<String>,
    properties: BTreeMap<String, String>,
}

impl Device {
    /// `None` if it is gone or empty, or is an inner layer of LVM, which nothing else may open.
    pub(super) fn probe(name: &str, drives: &[Drive]) -> Result<Option<Self>> {
        let attribute = |file: &str| files::attribute(format!("/sys/class/block/{name}/{file}"));
        let (mapping, uuid) = (attribute("dm/name"), attribute("dm/uuid"));
        let is_inner_layer = uuid.strip_prefix("LVM-").is_some_and(|rest| rest.contains('-'));
        if ["", "0"].contains(&&*attribute("size")) || is_inner_layer {
            return Ok(None);
        }
        let mut device = Self { name: name.into(), number: attribute("dev"), ..Self::default() };
        for (key, value) in blkid(name)?.lines().filter_map(|line| line.split_once('=')) {
            device.set(key, value);
        }
        device.describe_mapping(&mapping, &uuid);
        let holds_it = |drive: &&Drive| {
            let disk = disks::name(drive);
            disk == name || fs::exists(format!("/sys/block/{disk}/{name}")).unwrap_or(false)
        };
        if let Some(drive) = drives.iter().find(holds_it) {
            device.describe_drive(drive, &attribute("partition"));
        }
        Ok(Some(device))
    }

    fn set(&mut self, key: &str, value: &str) {
        if !value.is_empty() {
            self.properties.insert(key.into(), value.replace(char::is_control, "_"));
        }
    }

    /// Empty if it has none of this name.
    pub fn property(&self, key: &str) -> &str {
        self.properties.get(key).map_or("", String::as_str)
    }

    fn describe_mapping(&mut self, name: &str, uuid: &str) {
        self.set("DM_NAME", name);
        self.set("DM_UUID", uuid);
        // LVM joins the two names by a dash, and doubles the dashes within them.
        if let Some((group, volume)) = name.replace("--", "/").split_once('-').filter(|_| uuid.starts_with("LVM-")) {
            self.set("DM_VG_NAME", &group.replace('/', "-"));
            self.set("DM_LV_NAME", &volume.replace('/', "-"));
        }
    }

    /// `partition` is its number, or empty for the whole disk.
    fn describe_drive(&mut self, drive: &Drive, partition: &str) {
        let end = if partition.is_empty() { String::new() } else { format!("-part{partition}") };
        self.ids = drive.ids.iter().map(|id| format!("{id}{end}")).collect();
        self.is_local = !["fc", "iscsi"].contains(&&*drive.transport);
        self.set("ID_MODEL", &as_name(&[&drive.model]));
        self.set("ID_SERIAL", &as_name(&[&drive.model, &drive.serial]));
        self.set("ID_SERIAL_SHORT", &as_name(&[&drive.serial]));
        self.set("ID_WWN", &drive.wwn.replace("naa.", "0x"));
    }

    /// The paths below `/dev/disk` that it has by its contents. blkid has escaped any slash in them.
    pub(super) fn links(&self) -> impl Iterator<Item = String> {
        LINKS.into_iter().filter_map(move |(folder, key)| Some(format!("{folder}/{}", self.properties.get(key)?)))
    }

    /// In the format of udev's database.
    pub(super) fn record(&self) -> String {
        let links = self.ids.iter().map(|id| format!("by-id/{id}")).chain(self.links());
        let links = links.map(|link| format!("S:disk/{link}\n"));
        let properties = self.properties.iter().map(|(key, value)| format!("E:{key}={value}\n"));
        links.chain(properties).chain(["V:1\n".into()]).collect()
    }
}

/// Its few lines fit in the pipe, so they are read after it has ended.
fn blkid(name: &str) -> Result<String> {
    let mut command = Command::new("/usr/bin/blkid");
    command.args(["--probe", "--output", "udev", &format!("/dev/{name}")]);
    let (mut child, begun) = (command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?, Instant::now());
    while child.try_wait()?.is_none() {
        if begun.elapsed() > DEADLINE {
            let _ = child.kill();
            std::thread::spawn(move || child.wait());
            bail!("it cannot be read within {} s", DEADLINE.as_secs());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    let output = child.wait_with_output()?;
    let is_blank = output.status.code() == Some(BLANK) && output.stderr.is_empty();
    ensure!(output.status.success() || is_blank, "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_has_its_disks_names_and_its_own_and_no_name_makes_a_line() {
        let mut device = Device::default();
        device.set("ID_FS_LABEL_ENC", r"a\x2fb");
        let (model, serial, wwn) = ("Big Disk".into(), "S1".into(), "naa.50\nE:X=1".into());
        device.describe_drive(&Drive { model, serial, wwn, ids: vec!["ata-A".into()], ..Drive::default() }, "2");
        assert_eq!(
            device.record(),
            "S:disk/by-id/ata-A-part2\nS:disk/by-label/a\\x2fb\nE:ID_FS_LABEL_ENC=a\\x2fb\nE:ID_MODEL=Big_Disk\n\
             E:ID_SERIAL=Big_Disk_S1\nE:ID_SERIAL_SHORT=S1\nE:ID_WWN=0x50_E:X=1\nV:1\n"
        );
    }

    #[test]
    fn a_logical_volume_has_its_group_and_its_name() {
        for (name, uuid, expected) in [
            ("data-thin", "LVM-a", ["data", "thin"]),
            ("ceph--1-osd--block", "LVM-a", ["ceph-1", "osd-block"]),
            ("billet-root", "", ["", ""]),
        ] {
            let mut device = Device::default();
            device.describe_mapping(name, uuid);
            assert_eq!(["DM_VG_NAME", "DM_LV_NAME"].map(|key| device.property(key)), expected, "{name}");
        }
    }
}
