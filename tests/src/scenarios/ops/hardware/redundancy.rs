//! Disks and paths are pulled from a host while a pod writes.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Result, ensure};
use billet_disk::layout::MIN_DISK;
use billet_qemu::vm::{Machine, Netboot};
use billet_qemu::{Lab, wait_for};
use serde_json::{Value, json};

use crate::scenarios::trust::exposed;
use crate::support::shop::marked;
use crate::support::{Host, Kit, Site, media, pods};

pub const SIZE: u64 = MIN_DISK + (256 << 20);
pub const WHOLE: &str = "mirror: the system is on sd";
const HALF: &str = "mirror: PROBLEM: only sd";

/// A pod that counts in a file in each of these folders, and ends at the first write that fails.
fn writer(folders: &[&str]) -> Value {
    let script = "trap 'exit 0' TERM; while sleep 0.2; do for file in /data*; do touch $file/log; \
                  echo $(($(wc -l < $file/log) + 1)) | dd of=$file/log oflag=append conv=notrunc,fsync 2> /dev/null \
                  || exit 1; done; done";
    pods::with_folders("writer", script, folders)
}

/// Waits until every file has passed `earlier` by ten, and returns the least count. No number may be missing.
fn keeps_writing(site: &Site, earlier: u32) -> Result<u32> {
    let script =
        "for file in /data*/log; do awk '$1 != NR { exit 1 } END { print NR }' $file || echo 0; done | sort -n";
    let least = |counts: String| counts.lines().next()?.parse().ok().filter(|count| *count >= earlier + 10);
    wait_for("the pod to write on", 120, || Ok(site.exec("writer", script).ok().and_then(least)))
}

/// The same from now, though `change` happens, and with no write that fails.
fn writes_through(site: &Site, change: impl FnOnce() -> Result<()>) -> Result<u32> {
    let restarts = site.restarts("writer")?;
    change()?;
    let count = keeps_writing(site, keeps_writing(site, 0)?)?;
    ensure!(site.restarts("writer")? == restarts, "a write has failed");
    Ok(count)
}

/// Does something to a disk, and waits for what the console then says.
fn after(host: &Host, command: &str, device: Value, words: &str) -> Result<()> {
    host.vm.forget();
    host.vm.qmp(command, device)?;
    host.vm.expect(words).map(drop)
}

fn pull(host: &Host, id: &str, words: &str) -> Result<()> {
    after(host, "device_del", json!({ "id": id }), words)
}

/// `device` has the disk's `id`, which must be new, and what it says of itself.
fn plug(host: &Host, file: &Path, mut device: Value, words: &str) -> Result<()> {
    let node = format!("{}-file", device["id"].as_str().unwrap_or_default());
    let file = json!({ "driver": "file", "filename": file, "locking": "off" });
    let cache = json!({ "no-flush": true });
    let options = json!({ "driver": "raw", "node-name": node, "file": file, "cache": cache, "discard": "unmap", "detect-zeroes": "unmap" });
    host.vm.qmp("blockdev-add", options)?;
    (device["driver"], device["drive"]) = (json!("scsi-hd"), json!(node));
    after(host, "device_add", device, words)
}

/// The system disk and a declared volume, each by two paths.
pub fn paths(kit: &Kit, lab: &Lab) -> Result<()> {
    const SYSTEM: &str = "scsi-hd,id=system1,wwn=0x5000c500aa000001,share-rw=on";
    let site = Site::start(kit, lab)?;
    let mut machine =
        Machine { controller: &["virtio-scsi-pci", SYSTEM], ..site.machine(1, "[volumes]\ndb.disk.serial = 'DB'")? };
    let (system, volume) = (machine.disk.clone(), lab.path("db"));
    File::create(&volume)?.set_len(64 << 20)?;
    machine.attach(&system, &format!("{},serial=DISK-1", SYSTEM.replace("system1", "system2")));
    for id in ["db1", "db2"] {
        machine.attach(&volume, &format!("scsi-hd,id={id},wwn=0x5000c500aa000002,serial=DB,share-rw=on"));
    }
    let host = Host::join(&site, &machine)?;
    site.run(&writer(&["/var/written", "/volumes/db"]))?;
    host.untroubled()?;

    let mut count = 0;
    for (name, file, serial, wwn) in
        [("system", &system, "DISK-1", 0x5000_c500_aa00_0001_u64), ("db", &volume, "DB", 0x5000_c500_aa00_0002)]
    {
        writes_through(&site, || pull(&host, &format!("{name}1"), "PROBLEM: 1 of 2 work"))?;
        site.diagnosed(&host.name, "agent", "1 of 2 work")?;
        let path = json!({ "id": format!("{name}3"), "serial": serial, "wwn": wwn, "share-rw": true });
        plug(&host, file, path, ", sd")?;
        count = writes_through(&site, || pull(&host, &format!("{name}2"), "PROBLEM: 1 of 2 work"))?;
    }
    host.vm.power_off()?;
    let name = host.name.clone();
    drop(host);

    let host = Host::wake(&site, &machine, &name)?;
    keeps_writing(&site, count)?;
    host.untroubled()
}

/// A flashed host gets a mirror, loses each disk in turn, is updated with both and with one, and gets a replacement.
pub fn mirror(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::start(kit, lab)?;
    site.open_shop()?;
    site.serve(&["--releases", "releases"])?;
    for release in ["1.0.0", "1.1.0", "1.2.0"] {
        site.publish(release, &marked(release), &[])?;
    }
    let bare = site.machine_on(1, "1.0.0", "[install]\nmirror.serial = 'DISK-*'")?;
    let [first, second, third] = [bare.disk.clone(), lab.path("second"), lab.path("third")];
    for disk in [&first, &second, &third] {
        File::options().create(true).append(true).open(disk)?.set_len(SIZE)?;
    }
    let with = |booted: &Path, other: Option<&Path>| {
        let controller = &["virtio-scsi-pci", "scsi-hd,id=first"];
        let mut machine = Machine { disk: booted.into(), controller, memory_mib: 768, ..bare.clone() };
        other.inspect(|disk| machine.attach(disk, "scsi-hd,id=second,serial=DISK-2,bootindex=3"));
        machine
    };
    let update = |host: &Host, release: &str| {
        let fleet = json!({ "release": release, "groups": [{ "name": "*", "drain": false }] });
        let (is_done, said) = site.roll_out(site.reconcile(&fleet, &[])?)?;
        ensure!(is_done, "{said}");
        site.settled_on(&host.fingerprint, release).map(drop)
    };

    let mut host = Host::boot(lab, &with(&first, Some(&second)))?;
    host.vm.expect("restarting, to mirror the system disk")?;
    host.vm.expect(WHOLE)?;
    host.approve(&site)?;
    host.ready(&site)?;
    site.run(&writer(&["/var/written"]))?;
    update(&host, "1.1.0")?;
    host.vm.expect("copying changes to the ESP")?;
    host.untroubled()?;

    writes_through(&site, || pull(&host, "second", HALF))?;
    site.diagnosed(&host.name, "agent", "no other disk fits install.mirror")?;
    site.agent_event("MirrorDegraded", "has lost sd")?;
    plug(&host, &second, json!({ "id": "back", "serial": "DISK-2", "bootindex": 3 }), WHOLE)?;
    ensure!(host.vm.find("taking /dev").is_none(), "a disk that came back was written anew");
    writes_through(&site, || pull(&host, "first", HALF))?;
    update(&host, "1.2.0")?;
    let count = keeps_writing(&site, 0)?;
    let name = host.name.clone();
    drop(host);

    // The firmware starts the disk that has missed the update.
    let host = Host::wake(&site, &with(&first, Some(&second)), &name)?;
    host.vm.expect("had missed an update")?;
    host.vm.expect("release 1.2.0")?;
    host.vm.expect(WHOLE)?;
    keeps_writing(&site, count)?;
    pull(&host, "second", HALF)?;
    plug(&host, &third, json!({ "id": "new", "serial": "DISK-3" }), WHOLE)?;
    let count = keeps_writing(&site, 0)?;
    drop(host);

    fs::remove_file(&first)?;
    let host = Host::wake(&site, &with(&third, None), &name)?;
    host.vm.expect("release 1.2.0")?;
    host.vm.expect(HALF)?;
    keeps_writing(&site, count).map(drop)
}

/// A rented server, which always netboots first, is installed on an encrypted mirror. Then each disk runs alone.
pub fn rented(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::start(kit, lab)?;
    site.config += "[install]\ndisk.serial = 'DISK-1'\nmirror.serial = 'DISK-*'\nkeep_boot_order = true\n";
    site.secure("require")?;
    let _server = media::serve(kit, lab, &site.sign("1.0.0", "netboot")?, &[])?;
    site.list("1.0.0")?;
    let controller = &["virtio-scsi-pci", "scsi-hd"];
    let bare = site.with_tpm(Machine { controller, ..media::machine(lab, 1, Netboot::Pxe4)? })?;
    let [first, second] = [bare.disk.clone(), lab.path("second")];
    [&first, &second].into_iter().try_for_each(|disk| File::create(disk)?.set_len(SIZE))?;
    let alone = |disk: &Path| Machine { disk: disk.into(), netboot: None, ..bare.clone() };
    let both = |mut machine: Machine| {
        machine.attach(&second, "scsi-hd,serial=DISK-2");
        machine
    };

    let mut host = Host::enrol_keys(&site, &both(bare.clone()))?;
    host.vm.expect("installed on /dev/sd")?;
    host.vm.expect("restarting, to mirror the system disk")?;
    host.vm.forget();
    // The order was kept, so this boot is from the network, and must find its key on the array.
    host.vm.expect("PXEv4")?;
    assert_eq!(Host::read_fingerprint(&host.vm)?, host.fingerprint);
    host.vm.expect(WHOLE)?;
    host.approve(&site)?;
    host.ready(&site)?;
    assert_eq!(site.attested(&host.fingerprint, "")?["facts"]["trust"]["encryption"], "all");
    site.run(&writer(&["/var/written"]))?;
    let count = keeps_writing(&site, 0)?;
    host.vm.power_off()?;
    let name = host.name.clone();
    drop(host);
    for disk in [&first, &second] {
        assert_eq!(exposed(&alone(disk))?, [""; 0]);
    }

    for disk in [&second, &first] {
        let host = Host::boot(lab, &alone(disk))?;
        host.vm.expect(HALF)?;
        host.vm.power_off()?;
    }
    let written = || fs::metadata(&second)?.modified();
    let (before, host) = (written()?, Host::wake(&site, &both(alone(&first)), &name)?);
    host.vm.expect("has run without it and has data of its own")?;
    keeps_writing(&site, count)?;
    assert_eq!(written()?, before, "the disk with data of its own was written to");

    // The manual's way to give that data up.
    let disk = File::options().write(true).open(&second)?;
    [0, SIZE - (1 << 20)].into_iter().try_for_each(|offset| disk.write_all_at(&vec![0; 1 << 20], offset))?;
    host.vm.expect(WHOLE).map(drop)
}
