//! Sealed hosts through updates, and a host from before there was a seal.

use std::fs::{self, File};

use anyhow::{Result, ensure};
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, output};
use serde_json::json;

use super::{SECRETS, exposed, write_secret};
use crate::support::{Host, Kit, Site, refused};

fn shop<'a>(kit: &'a Kit, lab: &'a Lab, attestation: &str) -> Result<Site<'a>> {
    let mut site = Site::start(kit, lab)?;
    site.open_shop()?;
    site.serve(&["--releases", "releases"])?;
    site.secure(attestation).map(|()| site)
}

fn reconcile(site: &Site, release: &str) -> Result<(bool, String)> {
    site.roll_out(site.reconcile(&json!({ "release": release, "groups": [{ "name": "*", "drain": false }] }), &[])?)
}

fn update(site: &Site, host: &Host, release: &str) -> Result<()> {
    site.sign(release, "disk").and_then(|_| site.list(release))?;
    output(&mut site.release(&["add", &format!("{release}/signed")]))?;
    let (is_done, said) = reconcile(site, release)?;
    ensure!(is_done, "{said}");
    site.settled_on(&host.fingerprint, release).map(drop)
}

/// An update and a rollback both unseal DATA and the declared volumes, and a release that would not boot is never tried.
pub fn sealed(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = shop(kit, lab, "require")?;
    let image = site.sign("1.0.0", "disk")?.join("billet.img");
    site.list("1.0.0")?;
    let mut machine = site.with_tpm(Machine::flashed(lab, 1, &image)?)?;
    for serial in ["SAFE", "PLAIN"] {
        File::create(lab.path(serial))?.set_len(64 << 20)?;
        machine.attach(&lab.path(serial), &format!("virtio-blk-pci,serial={serial}"));
    }
    let volumes = "[volumes]\nsafe.disk.serial = 'SAFE'\nplain = { disk.serial = 'PLAIN', encrypt = false }\n\
                   share.size = '64MiB'";
    site.host_config("volumes", json!({}), volumes)?;
    let mut host = Host::enrol_keys(&site, &machine)?;
    host.approve(&site)?;
    host.ready(&site)?;
    site.settled_on(&host.fingerprint, "1.0.0")?;
    write_secret(&site)?;
    let each =
        |command: &str| format!("set -e; for name in safe plain share; do cd /host/volumes/$name; {command}; done");
    site.exec("probe", &each("cp /host/var/mark .; sync"))?;
    for (serial, is_exposed) in [("SAFE", false), ("PLAIN", true)] {
        assert_eq!(memchr::memmem::find(&fs::read(lab.path(serial))?, SECRETS[2].as_bytes()).is_some(), is_exposed);
    }
    assert_eq!(exposed(&machine)?, [""; 0]);

    update(&site, &host, "1.1.0")?;
    assert_eq!(site.attested(&host.fingerprint, "")?["attestation"]["release"], "1.1.0");
    site.billet(&["rollback", &host.name])?;
    site.settled_on(&host.fingerprint, "1.0.0")?;
    assert_eq!(site.attested(&host.fingerprint, "")?["attestation"]["release"], "1.0.0");
    assert_eq!(site.eventually("probe", "cat /host/var/mark")?, SECRETS[2]);

    site.exec("probe", &each("cmp mark /host/var/mark"))?;

    site.publish("1.2.0", "", &[])?;
    let (is_done, said) = reconcile(&site, "1.2.0")?;
    ensure!(!is_done && said.contains("could not boot or unseal here"), "{said}");
    Ok(())
}

/// A host that was installed unencrypted keeps its key, and its DATA until it is reset.
pub fn earlier(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = shop(kit, lab, "report")?;
    site.publish("1.0.0", "", &[])?;
    let machine = Machine { secure_boot: false, ..site.with_tpm(site.machine_on(1, "1.0.0", "")?)? };
    let host = Host::join(&site, &machine)?;
    site.attested(&host.fingerprint, "Secure Boot is off")?;
    assert!(site.billet(&["host", "show", &host.name])?.contains("none: the image is not signed"));
    site.settled_on(&host.fingerprint, "1.0.0")?;
    write_secret(&site)?;

    // While a release is on trial, the one before it must still be able to read STATE.
    update(&site, &host, "1.1.0")?;
    assert_eq!(exposed(&machine)?, SECRETS);
    let name = host.name.clone();
    host.vm.power_off()?;
    let fingerprint = host.fingerprint.clone();
    drop(host);
    let host = Host::wake(&site, &machine, &name)?;
    assert!(host.fingerprint == fingerprint && host.vm.find("encrypting STATE").is_some());
    assert_eq!(site.eventually("probe", "cat /host/var/mark")?, SECRETS[2]);
    let entry = site.attested(&fingerprint, "Secure Boot is off")?;
    assert_eq!(
        (&entry["facts"]["trust"]["encryption"], &entry["attestation"]["inherited"]),
        (&json!("state"), &json!(true))
    );
    assert!(!exposed(&machine)?.contains(&SECRETS[1]));
    refused(&mut site.command(&["rollback", &name]), "holds no release")?;

    let node = site.get("node", &name)?;
    host.vm.forget();
    site.billet(&["reset", &name, "--yes"])?;
    host.ready_after(&site, &node)?;
    site.eventually("probe", "test ! -e /host/var/mark && grep '^/dev/dm-.* /host/var ' /proc/mounts")?;
    assert!(site.billet(&["host", "show", &name])?.contains("STATE and DATA"));
    Ok(())
}
