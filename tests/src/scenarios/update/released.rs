//! Hosts and cluster objects that the last release made, under this tree and back.

use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use billet_disk::layout::Part;
use billet_disk::luks;
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, output};
use serde_json::json;

use crate::support::{Host, Kit, Site, pods};

/// A plain and an encrypted host keep their keys, DATA and images through an update, a rollback and the update again.
/// Then each has the superblocks torn that the release wrote.
pub fn and_back(kit: &Kit, lab: &Lab) -> Result<()> {
    let released = kit.released();
    let mut site = Site::start(&released, lab)?;
    let key = output(&mut site.release(&["key", "release.key"]))?;
    site.config += &format!("\n[update]\nkeys = ['{}']\n", key.trim());
    site.open_shop()?;
    site.serve(&["--releases", "releases"])?;
    site.secure("report")?;
    publish(&site, "1.0.0")?;

    let image = lab.path("1.0.0/signed/billet.img");
    let machines = [Machine::flashed(lab, 1, &image)?, site.with_tpm(Machine::flashed(lab, 2, &image)?)?];
    let mut hosts = [Host::boot(lab, &machines[0])?, Host::enrol_keys(&site, &machines[1])?];
    for host in &mut hosts {
        host.approve(&site)?;
    }
    for (host, encryption) in hosts.iter().zip(["none", "all"]) {
        host.ready(&site)?;
        site.settled_on(&host.fingerprint, "1.0.0")?;
        let entry = site.hosts()?.into_iter().find(|entry| entry["fingerprint"] == host.fingerprint);
        let facts = entry.unwrap_or_default()["facts"].take();
        assert_eq!(facts["trust"]["encryption"].as_str().unwrap_or("none"), encryption);
        let mut probe = pods::probe(&host.name);
        probe["spec"]["nodeName"] = json!(host.name);
        site.run(&probe)?;
    }
    mark(&site, &hosts, "", "released")?;
    // From here on, each containerd must start the pods from the image that the first has pulled.
    site.block(Some(5000))?;

    site.kit = kit;
    site.billet(&["install"])?;
    site.serve(&["--releases", "releases"])?;
    publish(&site, "1.1.0")?;
    update(&site, &hosts, &[])?;
    mark(&site, &hosts, "released", "updated")?;

    for host in &hosts {
        site.billet(&["rollback", &host.name])?;
    }
    settle(&site, &hosts, "1.0.0")?;
    mark(&site, &hosts, "updated", "rolled back")?;

    update(&site, &hosts, &["--retry"])?;
    mark(&site, &hosts, "rolled back", "updated again")?;

    let mut woken = Vec::new();
    for ((host, machine), start) in hosts.into_iter().zip(&machines).zip([0, luks::OFFSET]) {
        ensure!(host.vm.find("made anew").is_none() && host.vm.find("repaired").is_none(), "a sound disk was repaired");
        host.vm.power_off()?;
        let Host { name, fingerprint, .. } = host;
        drop(host.vm);
        for part in [Part::State, Part::Data] {
            machine.open_disk()?.write_all_at(&[0x55; 512], part.start() + start + 1536)?;
        }
        let host = Host::wake(&site, machine, &name)?;
        assert_eq!(host.fingerprint, fingerprint);
        host.vm.expect("STATE was made anew, with the same host key")?;
        host.vm.expect("DATA had errors, and was repaired")?;
        woken.push(host);
    }
    mark(&site, &woken, "updated again", "repaired")?;
    assert_eq!(site.hosts()?.len(), 2);
    Ok(())
}

fn publish(site: &Site, release: &str) -> Result<()> {
    site.sign(release, "disk")?;
    site.list(release)?;
    output(&mut site.release(&["add", &format!("{release}/signed")])).map(drop)
}

fn update(site: &Site, hosts: &[Host], flags: &[&str]) -> Result<()> {
    let fleet = json!({ "release": "1.1.0", "groups": [{ "name": "*", "drain": false, "maxUnavailable": 2 }] });
    let (is_done, said) = site.roll_out(site.reconcile(&fleet, flags)?)?;
    ensure!(is_done, "{said}");
    settle(site, hosts, "1.1.0")
}

fn settle(site: &Site, hosts: &[Host], release: &str) -> Result<()> {
    hosts.iter().try_for_each(|host| site.settled_on(&host.fingerprint, release).map(drop))
}

/// Checks that a file on each host's DATA says `old`, and has it say `new`.
fn mark(site: &Site, hosts: &[Host], old: &str, new: &str) -> Result<()> {
    for host in hosts {
        assert_eq!(site.eventually(&host.name, "touch /host/var/mark && cat /host/var/mark")?, old);
        site.eventually(&host.name, &format!("echo {new} > /host/var/mark && sync"))?;
    }
    Ok(())
}
