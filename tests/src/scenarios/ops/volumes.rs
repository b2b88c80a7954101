//! Declared volumes of every kind on one node, with PostgreSQL on one of them.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use billet_disk::contents::{self, Found};
use billet_disk::layout::MIN_DISK;
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, wait_for};
use serde_json::{Value, json};

use crate::support::debian::Recipe;
use crate::support::jobs::{HOST, job, job_with, run_jobs};
use crate::support::{Host, Kit, Site, pods};

const POSTGRES: Recipe = Recipe {
    name: "postgres",
    packages: &["postgresql-17", "postgresql-client-17"],
    paths: &[
        "usr/lib/postgresql/17/bin/initdb",
        "usr/lib/postgresql/17/bin/pg_ctl",
        "usr/lib/postgresql/17/bin/postgres",
        "usr/lib/postgresql/17/bin/psql",
        "usr/lib/postgresql/17/lib/dict_snowball.so",
        "usr/lib/postgresql/17/lib/plpgsql.so",
        "usr/share/postgresql/17/",
    ],
};
const PSQL: &str = "/usr/lib/postgresql/17/bin/psql -h 127.0.0.1 -qAt -v ON_ERROR_STOP=1";
/// Each disk's serial number and size in MiB.
const DISKS: [(&str, u64); 10] = [
    ("DB", 256),
    ("PARTS", 512),
    ("LEFT", 64),
    ("RIGHT", 64),
    ("SPARE", 64),
    ("GROUP", 64),
    ("OLD", 64),
    ("USED", 64),
    ("TWIN-1", 64),
    ("TWIN-2", 64),
];
/// These are in the image, which so gets the sets that they need.
const VOLUMES: &str = "
[volumes]
db.disk.serial = 'DB'
logs = { disk.serial = 'PARTS', size = '400MiB', format = 'xfs', link = '/var/lib/longhorn' }
block = { disk.serial = 'PARTS', size = '64MiB', format = 'raw' }
mirror = { raid = 1, disks = [{ serial = 'LEFT' }, { serial = 'RIGHT' }] }
pool = { disk.serial = 'GROUP', format = 'lvm' }
scratch.size = '64MiB'
";
const MISTAKES: &str = "volumes.used.disk.serial = 'USED'\nvolumes.twin.disk.serial = 'TWIN-*'";
const LATER: &str = "volumes.later = { disk.serial = 'OLD', wipe = true }";

pub fn fetch(kit: &Kit) -> Result<()> {
    kit.packages(&["dmsetup", "lvm2", "mdadm", "thin-provisioning-tools", "xfsprogs"])?;
    kit.packages(POSTGRES.packages).map(drop)
}

/// The machine with all of its disks but some.
fn without(bare: &Machine, lab: &Lab, missing: &[&str]) -> Machine {
    let mut machine = bare.clone();
    machine.extra.extend(["-device", "virtio-scsi-pci"].map(String::from));
    for (serial, _) in DISKS.iter().filter(|(serial, _)| !missing.contains(serial)) {
        machine.attach(&lab.path(serial), &format!("scsi-hd,serial={serial}"));
    }
    machine
}

fn plug_in(lab: &Lab, host: &Host, serial: &str) -> Result<()> {
    let file = json!({ "driver": "file", "filename": lab.path(serial) });
    host.vm.qmp("blockdev-add", json!({ "driver": "raw", "node-name": serial, "file": file }))?;
    host.vm.qmp("device_add", json!({ "driver": "scsi-hd", "drive": serial, "serial": serial }))
}

/// What `billet status` says of a volume, once it is as `expected`.
fn volume(site: &Site, host: &Host, name: &str, expected: impl Fn(&Value) -> bool) -> Result<Value> {
    let mut last = Value::Null;
    let found = wait_for(&format!("the volume {name}"), 120, || {
        let Ok(status) = site.billet(&["status", &host.name, "--json"]) else { return Ok(None) };
        let status: Value = serde_json::from_str(&status)?;
        let mut all = status["volumes"].as_array().into_iter().flatten();
        last = all.find(|volume| volume["name"] == name).cloned().unwrap_or_default();
        Ok(expected(&last).then(|| last.clone()))
    });
    found.with_context(|| last.to_string())
}

fn is_sound(volume: &Value) -> bool {
    volume["open"] == true && volume["problem"].is_null()
}

fn complains(is_open: bool, words: &str) -> impl Fn(&Value) -> bool {
    move |volume| volume["open"] == is_open && volume["problem"].as_str().is_some_and(|text| text.contains(words))
}

/// As the manual has it: a `local` PersistentVolume, whose path is the volume's.
fn postgres(site: &Site, host: &Host) -> Result<Value> {
    let script = "export PATH=/usr/lib/postgresql/17/bin:/bin PGDATA=/data/17; \
                  test -e $PGDATA || initdb --locale=C -c shared_buffers=8MB -c max_connections=9; \
                  exec postgres -k /data -h '*'";
    let container = json!({
        "image": POSTGRES.push(site.kit)?,
        "volumeMounts": [{ "name": "db", "mountPath": "/data" }],
        "readinessProbe": { "tcpSocket": { "port": 5432 }, "periodSeconds": 2 },
        // SIGTERM alone would have it wait for its clients, until it is killed.
        "lifecycle": { "preStop": { "exec": { "command": ["/usr/lib/postgresql/17/bin/pg_ctl", "stop", "-D", "/data/17"] } } },
    });
    let spec = json!({
        "restartPolicy": "Always",
        // As process 1, it would take the end of a client that we leave behind for a crash of its own.
        "shareProcessNamespace": true,
        "securityContext": { "runAsUser": 999, "runAsGroup": 999, "fsGroup": 999, "fsGroupChangePolicy": "OnRootMismatch" },
        "volumes": [site.local_claim(host, "db", "/volumes/db", "Filesystem")?],
    });
    Ok(job_with("postgres", spec, container, script))
}

fn sql(site: &Site, statement: &str) -> Result<String> {
    site.eventually("postgres", &format!("{PSQL} -c '{statement}'"))
}

/// A pod with the other volumes: by the link, by the volumes' own paths, and as a block device.
fn with_the_others(site: &Site, host: &Host, name: &str, script: &str) -> Result<Value> {
    let folders = [("logs", "/var/lib/longhorn"), ("mirror", "/volumes/mirror"), ("scratch", "/volumes/scratch")];
    let mut volumes = folders.map(|(name, path)| json!({ "name": name, "hostPath": { "path": path } })).to_vec();
    volumes.push(site.local_claim(host, "block", "/volumes/block", "Block")?);
    let container = json!({
        "volumeMounts": folders.map(|(name, _)| json!({ "name": name, "mountPath": format!("/{name}") })),
        "volumeDevices": [{ "name": "block", "devicePath": "/dev/block" }],
    });
    Ok(job_with(name, json!({ "volumes": volumes }), container, script))
}

pub fn one_node(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let bare = Machine::flashed(lab, 1, &site.image(Some(&format!("{}{VOLUMES}", site.config)))?)?;
    bare.open_disk()?.set_len(MIN_DISK + (1 << 30))?;
    for (serial, mib) in DISKS {
        let disk = File::create(lab.path(serial))?;
        disk.set_len(mib << 20)?;
        disk.write_all_at(if ["OLD", "USED"].contains(&serial) { b"XFSB" } else { b"" }, 0)?;
    }
    let mut host = Host::boot(lab, &without(&bare, lab, &[]))?;
    host.listed(&site)?;
    ensure!(contents::examine(&File::open(lab.path("DB"))?)? == Found::Blank, "a disk was written before the approval");
    host.approve(&site)?;
    host.ready(&site)?;
    first_boot(&site, &host)?;
    reboot(&site, &host)?;
    let host = power_cut(&site, host, &without(&bare, lab, &["DB", "RIGHT"]))?;
    endings(&site, &host)
}

fn first_boot(site: &Site, host: &Host) -> Result<()> {
    let said: Vec<String> = host.vm.console().into_iter().map(|line| line.text).collect();
    let place = |text: &str| said.iter().position(|line| line.contains(text)).with_context(|| format!("no {text:?}"));
    for name in ["block", "db", "logs", "mirror", "pool", "scratch"] {
        ensure!(place(&format!("volume {name}: open"))? < place("phase kubelet")?, "{name} came after kubelet");
    }
    site.apply(&postgres(site, host)?)?;
    site.run(&pods::probe("probe"))?;
    let write = "grep ' /logs xfs ' /proc/mounts; grep '^/dev/dm-.* /mirror ext4 ' /proc/mounts; \
                 for name in logs mirror scratch; do echo $name > /$name/note; done; echo block > /dev/block; sync";
    run_jobs(site, &[with_the_others(site, host, "writer", write)?])?;
    site.exec(
        "probe",
        &format!("{HOST}; host lvcreate --name one --size 8m pool && echo pool > /host/dev/mapper/pool-one; sync"),
    )?;
    host.untroubled()?;

    let untouched = |serial: &str| fs::read(site.lab.path(serial));
    let before = ["USED", "TWIN-1", "TWIN-2"].map(|serial| untouched(serial).ok());
    site.host_config("more", json!({}), &format!("{MISTAKES}\n{LATER}"))?;
    volume(site, host, "used", complains(false, "holds data (an XFS file system)"))?;
    volume(site, host, "twin", complains(false, "several disks fit"))?;
    ensure!(volume(site, host, "later", is_sound)?["space"]["freeBytes"].as_u64() > Some(40 << 20), "it has no room");
    ensure!(
        before == ["USED", "TWIN-1", "TWIN-2"].map(|serial| untouched(serial).ok()),
        "a refused disk was written to"
    );
    site.exec("probe", "echo later > /proc/1/root/volumes/later/note")?;
    site.kubectl(&["delete", "hostconfig", "-n", "kops-system", "more"])?;
    volume(site, host, "later", Value::is_null).map(drop)
}

/// The database stops cleanly though a client is connected. A volume that was not declared for a boot has lost nothing.
fn reboot(site: &Site, host: &Host) -> Result<()> {
    site.running("postgres")?;
    sql(site, "create table rows as select generate_series(1, 1000) as n")?;
    site.exec("postgres", &format!("{PSQL} -c 'select pg_sleep(9999)' > /dev/null 2>&1 &"))?;
    host.vm.forget();
    site.billet(&["reboot", &host.name, "--wait", "--timeout=300"])?;
    assert_eq!(sql(site, "select count(*) from rows")?, "1000");
    let log = site.kubectl(&["logs", "postgres"])?;
    ensure!(log.contains("database system was shut down at") && !log.contains("recovery"), "{log}");
    ensure!(host.vm.find("stays writable").is_none(), "a file system was not closed");

    site.eventually(
        "probe",
        "test ! -e /proc/1/root/volumes/later && head -c 4 /host/dev/mapper/pool-one | grep pool",
    )?;
    site.host_config("more", json!({}), LATER)?;
    site.eventually("probe", "grep later /proc/1/root/volumes/later/note")?;
    host.untroubled()
}

/// The power fails while rows are being written, and two disks do not come back with it.
fn power_cut(site: &Site, host: Host, machine: &Machine) -> Result<Host> {
    let insert = "insert into rows select max(n) + 1 from rows returning n;";
    site.exec("postgres", &format!("(yes '{insert}' | {PSQL} > /dev/shm/committed) > /dev/null 2>&1 &"))?;
    let committed =
        site.eventually("postgres", "tail -n 2 /dev/shm/committed | head -n 1 | grep -E '^(1[2-9]|[2-9])'")?;
    let name = host.name.clone();
    drop(host);

    let host = Host::wake(site, machine, &name)?;
    volume(site, &host, "db", complains(false, "its disk is missing"))?;
    volume(site, &host, "mirror", complains(true, "its array lacks 1 of 2 disks"))?;
    let read = "for name in logs mirror scratch; do grep $name /$name/note; done; head -c 5 /dev/block | grep block";
    run_jobs(site, &[with_the_others(site, &host, "reader", read)?])?;
    let mut eager = job("eager", "true");
    eager["spec"]["volumes"] =
        json!([{ "name": "db", "hostPath": { "path": "/volumes/db", "type": "DirectoryOrCreate" } }]);
    eager["spec"]["containers"][0]["volumeMounts"] = json!([{ "name": "db", "mountPath": "/db" }]);
    site.apply(&eager)?;
    for (pod, cause) in [("eager", "read-only file system"), ("postgres", "/volumes/db\" does not exist")] {
        let is_told = || Ok(site.events(pod).contains(cause).then_some(()));
        wait_for(&format!("{pod} to be held back"), 60, is_told).with_context(|| site.events(pod))?;
    }

    plug_in(site.lab, &host, "DB")?;
    site.host_config("spare", json!({}), "volumes.mirror.disks = [{ serial = 'LEFT' }, { serial = 'SPARE' }]")?;
    volume(site, &host, "mirror", is_sound)?;
    assert_eq!(sql(site, &format!("select count(*) from rows where n <= {committed}"))?, committed);
    ensure!(site.kubectl(&["logs", "postgres"])?.contains("automatic recovery in progress"), "the power was not cut");
    Ok(host)
}

/// What reset and retire say of each volume comes true.
fn endings(site: &Site, host: &Host) -> Result<()> {
    let notes = |arguments: &[&str]| -> Result<String> {
        let output = site.command(arguments).output()?;
        let said = String::from_utf8(output.stderr)?;
        ensure!(output.status.success(), "{said}");
        Ok(said)
    };
    site.kubectl(&["delete", "pod", "postgres", "eager", "--wait=false"])?;
    let node = site.get("node", &host.name)?;
    host.vm.forget();
    let said = notes(&["reset", &host.name, "--yes"])?;
    ensure!(said.contains("volume logs is kept") && said.contains("volume scratch is erased"), "{said}");
    host.ready_after(site, &node)?;
    let check = "cd /proc/1/root/volumes; grep logs logs/note && grep mirror mirror/note && ls scratch/lost+found && ! ls scratch/note";
    site.eventually("probe", check)?;
    host.untroubled()?;

    let said = notes(&["host", "retire", &host.name, "--yes", "--no-drain", "--disk=LEFT", "--disk=GROUP"])?;
    for fate in ["pool is erased with its disks", "mirror stays on /dev/sd", "db stays on /dev/sd"] {
        ensure!(said.contains(fate), "{said}");
    }
    host.vm.until_off()?;
    for (serial, is_erased) in [("LEFT", true), ("GROUP", true), ("SPARE", false), ("DB", false)] {
        assert_eq!(fs::read(site.lab.path(serial))?.iter().all(|byte| *byte == 0), is_erased, "{serial}");
    }
    Ok(())
}
