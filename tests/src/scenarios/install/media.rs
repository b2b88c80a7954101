//! The ISO and `billet flash`, and the disks that must come to no harm.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Result;
use billet_disk::contents::{self, Found};
use billet_disk::layout::Table;
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, output, system_command};
use serde_json::{Value, json};

use super::{bare_network, billet, comes_back_from_disk};
use crate::support::media::build;
use crate::support::{Host, Kit, Site, refused};

/// A CD drive that the firmware tries first, as a BMC's virtual media is.
pub const CD: &str = "ide-cd,bootindex=0";

fn copy(from: &Path, to: &Path) -> Result<()> {
    output(system_command("cp", "coreutils")?.arg("--sparse=always").args([from, to])).map(drop)
}

fn are_equal(a: &Path, b: &Path) -> Result<bool> {
    Ok(system_command("cmp", "diffutils")?.arg("--silent").args([a, b]).status()?.success())
}

/// The ISO installs on the only disk, and its QR code gives the fingerprint to approve with.
pub fn iso(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let mut machine = Machine { controller: &["ide-hd,bus=ide.1"], ..Machine::blank(lab, 1)? };
    machine.attach(&build(kit, lab, "iso", Some(&site.config))?, &format!("{CD},bus=ide.0"));
    let mut host = Host::boot(lab, &machine)?;
    assert_eq!(host.scan_qr_code()?, host.fingerprint);
    comes_back_from_disk(&host, "installed on /dev/sda")?;
    host.approve(&site)?;
    host.ready(&site)?;
    host.untroubled()
}

/// NVMe with sectors of 4096 bytes (DISK-4): flashed, and installed from a stick, which is itself left alone (DISK-3).
pub fn nvme(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let config = lab.write("site.toml", &site.config)?;
    let machine = |number: u8| {
        let controller = &["nvme,logical_block_size=4096,physical_block_size=4096"];
        anyhow::Ok(Machine { controller, nics: vec!["e1000e"], ..Machine::blank(lab, number)? })
    };
    let flashed = machine(1)?;
    output(
        billet(kit, &["flash", "--yes", "--sector-size=4096", "--config", &config])
            .arg(site.image(None)?)
            .arg(&flashed.disk),
    )?;
    let host = Host::join(&site, &flashed)?;
    assert_eq!(host.listed(&site)?["facts"]["nics"][0]["driver"], "e1000e");
    host.untroubled()?;
    drop(host);

    let (mut blank, stick) = (machine(2)?, Machine::blank(lab, 3)?.disk);
    output(billet(kit, &["flash", "--yes", "--config", &config]).arg(build(kit, lab, "iso", None)?).arg(&stick))?;
    copy(&stick, &lab.path("stick-before"))?;
    blank.extra.extend(["-device".into(), "qemu-xhci".into()]);
    blank.attach(&stick, "usb-storage,bootindex=0");
    let mut host = Host::boot(lab, &blank)?;
    comes_back_from_disk(&host, "installed on /dev/nvme0n1")?;
    host.approve(&site)?;
    host.ready(&site)?;
    assert_eq!(Table::read(&blank.open_disk()?)?.sector_size(), 4096);
    assert!(are_equal(&stick, &lab.path("stick-before"))?);
    host.untroubled()
}

/// Two disks with data: nothing is written until one is named and given up, and then only to that one.
pub fn two_disks(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let (mut machine, data) = (Machine::blank(lab, 1)?, lab.path("data.img"));
    for disk in [&machine.disk, &data] {
        let file = File::create(disk)?;
        file.set_len(4 << 30)?;
        [0, 3 << 30, (4 << 30) - 8192]
            .iter()
            .try_for_each(|offset| file.write_all_at(&b"XFSB".repeat(2048), *offset))?;
        copy(disk, &disk.with_extension("before"))?;
    }
    let is_untouched = |disk: &Path| are_equal(disk, &disk.with_extension("before"));
    machine.attach(&data, "virtio-blk-pci,serial=PRECIOUS");
    machine.attach(&build(kit, lab, "iso", Some(&site.config))?, CD);

    let mut host = Host::boot(lab, &machine)?;
    host.vm.expect("several disks fit (/dev/vda, /dev/vdb)")?;
    host.vm.expect("/dev/vdb (4.3 GB, virtio, serial PRECIOUS; an XFS file system)")?;
    assert_eq!(host.listed(&site)?["facts"]["volatileKey"], true);
    site.host_config("install", json!({}), "install.disk.serial = 'DISK-1'")?;
    host.approve(&site)?;
    host.vm.expect("/dev/vda holds data that is not Billet's")?;
    let node = host.ready(&site)?;
    assert!(is_untouched(&machine.disk)?);

    site.host_config("install", json!({}), "install = { disk.serial = 'DISK-1', wipe = true }")?;
    comes_back_from_disk(&host, "installed on /dev/vda")?;
    host.ready_after(&site, &node)?;
    host.untroubled()?;
    drop(host);
    assert!(is_untouched(&data)? && !is_untouched(&machine.disk)?);
    Ok(())
}

/// A used disk with two paths is erased, installed and booted (DISK-8). A disk that takes its place is left alone,
/// although the ISO still says `wipe`.
pub fn two_paths(kit: &Kit, lab: &Lab) -> Result<()> {
    const PATH: &str = "scsi-hd,wwn=0x5000c500aa000001,share-rw=on";
    let _dnsmasq = bare_network(lab)?;
    let iso = build(kit, lab, "iso", Some("version = 1\ninstall.wipe = true"))?;
    let mut machine = Machine { controller: &["virtio-scsi-pci", PATH], ..Machine::blank(lab, 1)? };
    machine.open_disk()?.write_all_at(b"XFSB", 0)?;
    machine.attach(&machine.disk.clone(), &format!("{PATH},serial=DISK-1"));
    machine.attach(&iso, CD);
    let host = Host::boot(lab, &machine)?;
    comes_back_from_disk(&host, "installed on /dev/sda")?;
    host.vm.expect("the record is on the ESP")?;
    host.untroubled()?;
    drop(host);

    // The same firmware, and another disk.
    let mut machine = Machine::blank(lab, 1)?;
    machine.open_disk()?.write_all_at(b"XFSB", 0)?;
    machine.attach(&iso, CD);
    let host = Host::boot(lab, &machine)?;
    host.vm.expect("/dev/vda holds data (an XFS file system) that may have come after install.wipe was set")?;
    assert_eq!(contents::examine(&machine.open_disk()?)?, Found::Foreign("an XFS file system".into()));
    Ok(())
}

/// A loop device over a file of the lab's.
struct Loop(String);

impl Loop {
    fn new(file: &Path, size: u64, sector: u32) -> Result<Self> {
        File::create(file)?.set_len(size)?;
        let mut losetup = system_command("losetup", "mount")?;
        Ok(Self(
            output(losetup.args(["--find", "--show", &format!("--sector-size={sector}")]).arg(file))?.trim().into(),
        ))
    }
}

impl Drop for Loop {
    fn drop(&mut self) {
        let _ = system_command("losetup", "mount").and_then(|mut losetup| output(losetup.args(["--detach", &self.0])));
    }
}

/// `billet flash` and `billet disk explain` on real block devices. This needs root.
pub fn device(kit: &Kit, lab: &Lab) -> Result<()> {
    billet_qemu::network::create_bridge()?;
    let image = build(kit, lab, "disk", None)?;
    let flash = |target: &str| {
        let mut command = billet(kit, &["flash", "--yes"]);
        command.arg(&image).arg(target);
        command
    };
    refused(&mut flash(&Loop::new(&lab.path("small"), 2 << 30, 512)?.0), "it has 2048 MiB, and needs 3714 MiB")?;

    let machine = Machine {
        controller: &["virtio-blk-pci,logical_block_size=4096,physical_block_size=4096"],
        ..Machine::blank(lab, 1)?
    };
    let disk = Loop::new(&machine.disk, 8 << 30, 4096)?;
    output(system_command("mke2fs", "e2fsprogs")?.args(["-q", "-t", "ext4", &disk.0]))?;
    refused(&mut flash(&machine.disk.to_string_lossy()), "it is in use by loop")?;
    refused(billet(kit, &["flash"]).arg(&image).arg(&disk.0), "8.6 GB, which holds an ext4 file system")?;
    // The mount ends with its namespace.
    fs::create_dir(lab.path("mounted"))?;
    let mut mounted = system_command("unshare", "util-linux")?;
    mounted.args([
        "--mount",
        "sh",
        "-c",
        "mount \"$1\" \"$2\" && exec \"$3\" flash --yes \"$4\" \"$1\"",
        "sh",
        &disk.0,
    ]);
    refused(mounted.args([&lab.path("mounted"), &kit.billet, &image]), "is mounted on")?;

    let mut list: Value =
        serde_json::from_str(&output(system_command("lsblk", "util-linux")?.args(["-J", "-O", "-b", &disk.0]))?)?;
    (list["blockdevices"][0]["type"], list["blockdevices"][0]["name"]) = (json!("disk"), json!("sdx"));
    let verdict = billet(kit, &["disk", "explain", "--lsblk", &lab.write("lsblk.json", list.to_string())?]).output()?;
    assert!(String::from_utf8(verdict.stdout)?.contains("/dev/sdx (8.6 GB; "));

    output(&mut flash(&disk.0))?;
    drop(disk);
    let host = Host::boot(lab, &machine)?;
    refused(&mut flash(&machine.disk.to_string_lossy()), "another program has locked it")?;
    host.vm.expect("the record is on the ESP").map(drop)
}
