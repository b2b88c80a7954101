//! What a thief can do with a machine or its disk, and what its owner can after a change of firmware.

use std::fs;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use billet_disk::entries::Side;
use billet_disk::esp::Esp;
use billet_disk::layout::Part;
use billet_qemu::vm::{Machine, Netboot};
use billet_qemu::{Lab, output};

use super::{SECRETS, exposed, write_secret};
use crate::scenarios::update::in_order;
use crate::support::{Host, Kit, Site, media, refused};

fn put(machine: &Machine, path: &str, bytes: &[u8]) -> Result<()> {
    let disk = machine.open_disk()?;
    let esp = Esp::open(&disk)?;
    Ok(esp.write(path, bytes).and_then(|()| esp.close())?)
}

fn state(machine: &Machine) -> Result<Vec<u8>> {
    let mut bytes = vec![0; (Part::Data.start() - Part::State.start()).try_into()?];
    Ok(machine.open_disk()?.read_exact_at(&mut bytes, Part::State.start()).map(|()| bytes)?)
}

/// A host that a signed netboot has installed.
pub fn stolen(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::start(kit, lab)?;
    site.config += "\n[install]\nmode = 'disk'\n";
    site.secure("require")?;
    let signed = site.sign("1.0.0", "netboot")?;
    site.list("1.0.0")?;
    let (server, machine) = (media::serve(kit, lab, &signed, &[])?, media::machine(lab, 1, Netboot::Pxe4)?);
    let machine = site.with_tpm(machine)?;
    let installer = Host::enrol_keys(&site, &machine)?;
    installer.vm.expect("installed on /dev/vda").and_then(|_| installer.vm.expect("billet: rebooting"))?;
    let fingerprint = installer.fingerprint.clone();
    drop((installer, server));
    let machine = Machine { netboot: None, ..machine };
    let mut host = Host::boot(lab, &machine)?;
    assert_eq!(host.fingerprint, fingerprint);
    host.approve(&site)?;
    let (node, name) = (host.ready(&site)?, host.name.clone());
    write_secret(&site)?;
    refused(&mut site.trust(&["unlock", &name]), "no locked machine has proved")?;
    host.vm.power_off()?;
    drop(host);
    assert_eq!(exposed(&machine)?, [""; 0]);

    // Neither an unsigned kernel image starts, nor one with another command line.
    let own = fs::read(signed.join("billet.efi"))?;
    let mut altered = own.clone();
    altered[memchr::memmem::find(&own, b"quiet panic=10").context("no command line")?] = b'Q';
    for image in [fs::read(lab.path("1.0.0/billet.efi"))?, altered] {
        put(&machine, &Side::A.image(), &image)?;
        let vm = machine.start(lab)?;
        vm.expect("Access denied")?;
        assert!(vm.find("billet: ").is_none());
    }
    put(&machine, &Side::A.image(), &own)?;

    // A clone, in a machine with the same firmware settings and another TPM.
    let (clone, before) = (site.with_tpm(Machine::flashed(lab, 2, &machine.disk)?)?, state(&machine)?);
    fs::copy(lab.path("vm1.vars"), lab.path("vm2.vars"))?;
    let thief = Host::boot(lab, &clone)?;
    thief.vm.expect("STATE is locked, and is left as it is: it was sealed by another TPM")?;
    let entry = site.attested(&thief.fingerprint, "")?;
    assert!(thief.fingerprint != fingerprint && entry["state"] == "conflict");
    let approve = ["host", "approve", entry["name"].as_str().unwrap_or("?"), "--fingerprint", &thief.fingerprint];
    refused(&mut site.command(&approve), "only a stand-in")?;
    refused(&mut site.trust(&["unlock", &name, "--yes", "--despite-faults"]), "no locked machine has proved")?;
    drop(thief);
    assert!(state(&clone)? == before);

    // The owner's firmware is reset, and gets a `db` with one more certificate.
    output(&mut site.trust(&["keys", "other", "--offline", "--also", "keys/db.crt"]))?;
    for name in ["db.auth", "KEK.auth", "PK.auth"] {
        put(&machine, &format!("EFI/billet/keys/{name}"), &fs::read(lab.path("other").join(name))?)?;
    }
    fs::remove_file(lab.path("vm1.vars"))?;
    let host = Host { name, ..Host::enrol_keys(&site, &machine)? };
    site.attested(&host.fingerprint, "")?;
    refused(&mut site.command(&["reset", &host.fingerprint, "--yes"]), "this host is locked")?;
    refused(&mut site.trust(&["unlock", &host.name, "--keys", "other"]), "is not the recovery key")?;
    let review = output(&mut site.trust(&["unlock", &host.name]))?;
    in_order(&review, &["as before", "PCR 7 then", "PCR 7 now", "passed: release 1.0.0", "--yes"])?;
    assert!(state(&machine)? == before);
    host.vm.forget();
    output(&mut site.trust(&["unlock", &host.name, "--yes"]))?;
    host.vm.expect("the TPM has opened STATE")?;
    host.vm.expect(&format!("fingerprint {fingerprint}"))?;
    host.ready_after(&site, &node)?;
    assert_eq!(site.eventually("probe", "cat /host/var/mark")?, SECRETS[2]);
    Ok(())
}
