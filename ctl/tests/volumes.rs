//! `billet disk explain` for declared volumes.

#![cfg(test)]

mod common;

use serde_json::{Value, json};

use self::common::billet;

fn explain(volumes: &str, more: &[&str]) -> (i32, String, String) {
    let disk = |name: &str, serial: &str, fstype: Value, children: Value| json!({ "name": name, "type": "disk", "size": 100_000_000_000_u64, "serial": serial, "fstype": fstype, "children": children });
    let kept = json!([{ "type": "part", "partlabel": "BILLET-VOL-old", "size": 60_000_000_000_u64, "fstype": "ext4" }]);
    let disks = [
        disk("sda", "OWN", Value::Null, json!([])),
        disk("sdb", "USED", json!("xfs"), json!([])),
        disk("sdc", "OURS", Value::Null, kept),
    ];
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("site.toml");
    std::fs::write(&config, format!("version = 1\ninstall.disk.serial = 'OWN'\n[volumes]\n{volumes}")).unwrap();
    let arguments = [&["disk", "explain", "--lsblk", "-", "--config", config.to_str().unwrap()], more].concat();
    billet(&arguments, json!({ "blockdevices": disks }).to_string().as_bytes())
}

#[test]
fn each_volume_is_shown_with_what_it_does_to_which_disk() {
    let volumes = "db = { disk.serial = 'USED', wipe = true }\nold.disk.serial = 'OURS'\n\
                   logs = { disk.serial = 'OURS', size = '30GB', format = 'xfs' }\nscratch.size = '5GB'";
    let (status, said, _) = explain(volumes, &[]);
    assert_eq!(status, 0);
    for lines in [
        "Volume db: ext4 on a disk\n  /dev/sdb: ERASED, and then given a partition of 100.0 GB\n",
        "Volume logs: xfs on a partition\n  /dev/sdc: given a partition of 30.0 GB\n",
        "Volume old: ext4 on a disk\n  /dev/sdc: it is there already, and is kept\n",
        "Volume scratch: ext4 on a share of the system disk\n",
    ] {
        assert!(said.contains(lines), "{said}");
    }
    let all: Value = serde_json::from_str(&explain(volumes, &["--json"]).1).unwrap();
    assert_eq!((&all["volumes"][0]["erases"], &all["volumes"][1]["erases"]), (&json!(["/dev/sdb"]), &json!([])));
}

#[test]
fn a_volume_that_would_not_be_made_is_an_error() {
    for (volumes, cause) in [
        ("db.disk.serial = 'USED'", "volumes.db: disk: /dev/sdb holds data (xfs)"),
        ("db.disk.min_size = '50GB'", "volumes.db: disk: several disks fit (/dev/sdb, /dev/sdc)"),
        ("db = { disk.serial = 'OURS', size = '50GB' }", "volumes.db: /dev/sdc has 38144 MiB free"),
    ] {
        let (status, said, error) = explain(volumes, &[]);
        assert!(status == 1 && error.contains(cause) && said.contains("nothing is written"), "{error}");
    }
}
