//! One host with an NVMe disk and an igb NIC: its health, an image that is made for it, and how its kernel ends it.

use std::fs;

use anyhow::{Result, ensure};
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, wait_for};
use serde_json::{Value, json};

use crate::support::{Host, Kit, Site, get, pods};

pub fn one_host(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::start(kit, lab)?;
    site.open_shop()?;
    site.serve(&["--releases", "releases"])?;
    site.publish("1.0.0", "", &[])?;
    let machine = Machine { controller: &["nvme,id=flash"], nics: vec!["igb"], ..site.machine_on(1, "1.0.0", "")? };
    let mut host = Host::boot(lab, &machine)?;
    host.listed(&site)?;
    let record = lab.write("host.yaml", host.record_with_hardware()?.to_yaml())?;
    host.approve(&site)?;
    let node = host.ready(&site)?;
    site.settled_on(&host.fingerprint, "1.0.0")?;

    let roll_out = |release: &str| {
        site.roll_out(site.reconcile(&json!({ "release": release, "groups": [{ "name": "*", "drain": false }] }), &[])?)
    };
    let explain = |image: &str| {
        site.command(&["hardware", "explain", "--record", &record, "--image", image]).current_dir(lab.path("")).output()
    };
    site.publish("2.0.0", "", &["--drivers=virtual"])?;
    let warned = explain("2.0.0")?;
    ensure!(
        warned.status.code() == Some(1) && String::from_utf8(warned.stderr)?.contains("\"igb\""),
        "it did not warn"
    );
    let (is_done, said) = roll_out("2.0.0")?;
    ensure!(!is_done && said.contains("it lacks igb, which this host's disk or uplink needs"), "{said}");
    assert_eq!(site.get("node", &host.name)?["status"]["nodeInfo"]["bootID"], node["status"]["nodeInfo"]["bootID"]);
    host.vm.forget();

    site.publish("3.0.0", "", &["--for", &record])?;
    let manifest: Value = serde_json::from_slice(&fs::read(lab.path("3.0.0/manifest.json"))?)?;
    let has = |module: &str| manifest["modules"].as_array().is_some_and(|all| all.contains(&json!(module)));
    assert_eq!(["igb", "nvme", "ixgbe", "e1000", "lpfc"].map(has), [true, true, false, false, false]);
    ensure!(explain("3.0.0")?.status.success(), "the image for one VM lacks a driver");
    let (is_done, said) = roll_out("3.0.0")?;
    ensure!(is_done, "{said}");
    site.settled_on(&host.fingerprint, "3.0.0")?;
    host.untroubled()?;

    health(&site, &host)?;
    endings(&site, &host)
}

fn health(site: &Site, host: &Host) -> Result<()> {
    let ip = Host::ips(&host.ready(site)?)[0];
    let sample = "billet_temperature_celsius{sensor=\"nvme0\"} 49";
    let page = wait_for(sample, 90, || {
        Ok(Some(get(&format!("http://{ip}:7480/metrics"))?).filter(|page| page.contains(sample)))
    })?;
    ensure!(page.contains("billet_disk_wear_ratio{disk=\"nvme0\"} 0"), "{page}");
    let said = site.billet(&["status", &host.name])?;
    ensure!(["nvme0 49 °C", "nvme0 0 %", "Microcode"].iter().all(|text| said.contains(text)), "{said}");
    host.vm.qmp(
        "qom-set",
        json!({ "path": "/machine/peripheral/flash", "property": "smart_critical_warning", "value": 4 }),
    )?;
    site.diagnosed(&host.name, "agent", "nvme0 says that it is no longer reliable").map(drop)
}

/// A panic's trace outlasts the reboot, and the program that the kernel runs for a thermal trip stops the pods first.
fn endings(site: &Site, host: &Host) -> Result<()> {
    site.run(&pods::probe("probe"))?;
    let node = site.get("node", &host.name)?;
    site.exec("probe", "sync; (sleep 1; echo c > /proc/sysrq-trigger) > /dev/null 2>&1 &")?;
    host.vm.expect("Kernel panic")?;
    host.vm.forget();
    host.vm.expect("last boot: the kernel panicked: sysrq triggered crash")?;
    site.lab.forgive_panics();
    host.ready_after(site, &node)?;
    let trace = site.billet(&["logs", &host.name, "panic", "--previous"])?;
    ensure!(trace.contains("sysrq_handle_crash"), "{trace}");
    // efivarfs lists what was there when it was mounted, but reads from the firmware.
    assert_eq!(site.eventually("probe", "cat /host/sys/firmware/efi/efivars/dump-* | wc -c")?, "0");

    site.exec("probe", "nsenter -t 1 -m /sbin/poweroff")?;
    host.vm.expect("pods of priority 0")?;
    host.vm.until_off()
}
