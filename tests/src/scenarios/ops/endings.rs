//! Shutting down, starting afresh, and leaving for good.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use billet_disk::layout::{MIN_DISK, Part, Table};
use billet_qemu::{Lab, wait_for};
use serde_json::{Value, json};

use crate::support::{Host, Kit, Site, pods, refused};

/// A pod that tells the serial port of SIGTERM, and ends after `needs` seconds.
fn slow_pod(name: &str, class: &str, grace: u32, needs: u32) -> Value {
    let mut pod = pods::probe(name);
    let say = |what: &str| format!("echo pod {name} {what} > /host/dev/ttyS0");
    let script =
        format!("trap '{}; sleep {needs}; {}; exit' TERM; sleep 100000 & wait", say("has SIGTERM"), say("is done"));
    let spec = &mut pod["spec"];
    (spec["priorityClassName"], spec["terminationGracePeriodSeconds"]) = (json!(class), json!(grace));
    (spec["containers"][0]["args"], spec["hostPID"]) = (json!([script]), json!(false));
    pod
}

/// UPD-2: the power button gives each pod SIGTERM and its own grace period, by priority, with no cluster to ask.
pub fn in_order(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::start(kit, lab)?;
    let host = Host::join(&site, &site.machine(1, "")?)?;
    site.kubectl(&["create", "priorityclass", "batch", "--value=-5"])?;
    let all = [
        slow_pod("stubborn", "batch", 3, 600),
        slow_pod("patient", "", 60, 33),
        slow_pod("vital", "system-node-critical", 30, 1),
    ];
    all.iter().try_for_each(|pod| site.apply(pod))?;
    ["stubborn", "patient", "vital"].iter().try_for_each(|name| site.running(name).map(drop))?;
    site.cluster.stop();
    host.vm.power_off()?;
    let said: Vec<String> =
        host.vm.console().into_iter().filter_map(|line| Some(line.text.strip_prefix("pod ")?.into())).collect();
    assert_eq!(
        said,
        ["stubborn has SIGTERM", "patient has SIGTERM", "patient is done", "vital has SIGTERM", "vital is done"]
    );
    assert!(host.vm.find("gave up").is_none());
    Ok(())
}

/// A reset of DATA keeps the identity, and one of the identity keeps only the site's config.
pub fn reset(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let host = Host::join(&site, &site.machine(1, "")?)?;
    let mut node = host.ready(&site)?;
    site.run(&pods::probe("probe"))?;
    refused(&mut site.command(&["reset", &host.name]), "Give --yes")?;
    for flags in [&["--yes"][..], &["--yes", "--identity"]] {
        site.eventually("probe", "test ! -e /host/var/left && touch /host/var/left")?;
        host.vm.forget();
        site.billet(&[&["reset", &host.name], flags].concat())?;
        host.vm.expect("BdsDxe: starting")?;
        let fingerprint = Host::read_fingerprint(&host.vm)?;
        assert_eq!(fingerprint == host.fingerprint, flags.len() == 1);
        if fingerprint != host.fingerprint {
            host.vm.expect("waiting for `billet host approve")?;
            site.billet(&["host", "replace", &host.name, "--fingerprint", &fingerprint])?;
        }
        node = host.ready_after(&site, &node)?;
    }
    site.eventually("probe", "test ! -e /host/var/left").map(drop)
}

fn is_blank(disk: &File, range: Range<u64>) -> Result<bool> {
    let (mut block, zeros) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    for at in range.clone().step_by(block.len()) {
        let length = block.len().min((range.end - at).try_into()?);
        disk.read_exact_at(&mut block[..length], at)?;
        if block[..length] != zeros[..length] {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Drain, erase, confirm, revoke and power off; and of two other disks, only the one that is named.
pub fn retire(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let mut machine = site.machine(1, "")?;
    machine.open_disk()?.set_len(MIN_DISK + (1 << 30))?;
    for serial in ["named", "spared"] {
        lab.write(serial, vec![7; 3 << 20])?;
        machine.attach(&lab.path(serial), &format!("virtio-blk-pci,serial={serial}"));
    }
    let host = Host::join(&site, &machine)?;
    site.run(&pods::web("web"))?;
    refused(&mut site.command(&["host", "retire", &host.name, "--yes"]), "--force to evict default/web")?;
    assert_eq!(site.get("node", &host.name)?["spec"]["unschedulable"], Value::Null);
    let retire = |more: &[&str]| site.command(&[&["host", "retire", &host.name, "--yes", "--force"], more].concat());
    refused(&mut retire(&["--disk", "nmaed"]), "no disk is called \"nmaed\"")?;
    site.kubectl(&["create", "poddisruptionbudget", "web", "--selector=app=web", "--min-available=1"])?;
    refused(&mut retire(&["--drain-timeout=5"]), "default/web (its disruption budget)")?;
    site.running("web")?;

    site.kubectl(&["delete", "poddisruptionbudget", "web"])?;
    assert!(billet_qemu::output(&mut retire(&["--disk", "named"]))?.contains("confirms that it has erased /dev/vd"));
    host.vm.until_off()?;
    assert!(site.get("pod", "web")?.is_null() && site.get("node", &host.name)?.is_null());
    assert_eq!(site.hosts()?[0]["state"], "rejected");
    let disk = machine.open_disk()?;
    for part in [Part::State, Part::Data] {
        assert!(is_blank(&disk, Table::read(&disk)?.extent(part).context("no such partition")?)?, "{part:?}");
    }
    assert!(
        is_blank(&File::open(lab.path("named"))?, 0..3 << 20)?
            && std::fs::read(lab.path("spared"))? == vec![7; 3 << 20]
    );

    let next = Host::boot(lab, &machine)?;
    assert_ne!(next.fingerprint, host.fingerprint);
    wait_for("the machine to await review", 120, || Ok((next.listed(&site)?["state"] == "pending").then_some(())))
}
