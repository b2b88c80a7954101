//! New keys, and a new boot loader, for a sealed host that the last release has installed.

use std::fs;

use anyhow::{Result, ensure};
use billet_disk::esp::{Esp, LOADER};
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, output};
use serde_json::json;

use super::{SECRETS, write_secret};
use crate::support::{Host, Kit, Site, refused, words};

fn roll_out(site: &Site, release: &str, signing: &str) -> Result<(bool, String)> {
    site.sign(release, "disk")?;
    output(site.trust(&["sign", release, "--offline"]).args(words(signing)))?;
    site.list(release)?;
    output(&mut site.release(&["add", &format!("{release}/signed")]))?;
    let fleet = json!({ "release": release, "groups": [{ "name": "*", "drain": false }] });
    site.roll_out(site.reconcile(&fleet, &["--retry"])?)
}

fn update(site: &Site, host: &Host, release: &str, signing: &str) -> Result<()> {
    let (is_done, said) = roll_out(site, release, signing)?;
    ensure!(is_done, "{said}");
    host.vm.expect("STATE is sealed to the new keys")?;
    host.vm.forget();
    site.settled_on(&host.fingerprint, release)?;
    assert_eq!(site.attested(&host.fingerprint, "")?["attestation"]["release"], release);
    refused(&mut site.command(&["rollback", &host.name]), "holds no release")?;
    assert_eq!(site.eventually("probe", "cat /host/var/mark")?, SECRETS[2]);
    Ok(())
}

/// Does as a thief would who has the machine and a withdrawn release, and returns the machine's console.
fn boot_withdrawn(site: &Site, machine: &Machine, release: &str) -> Result<billet_qemu::vm::Vm> {
    let (disk, image) = (machine.open_disk()?, fs::read(site.lab.path(&format!("{release}/signed/billet.efi")))?);
    let esp = Esp::open(&disk)?;
    esp.write(LOADER, &image).and_then(|()| esp.close())?;
    machine.start(site.lab)
}

/// First the key in the firmware changes with the policy key, and then the policy key alone.
pub fn keys(kit: &Kit, lab: &Lab) -> Result<()> {
    let released = kit.released();
    let mut site = Site::start(&released, lab)?;
    let key = output(&mut site.release(&["key", "release.key"]))?;
    site.config += &format!("\n[update]\nkeys = ['{}']\n", key.trim());
    site.open_shop()?;
    site.secure("require")?;
    let image = site.sign("1.0.0", "disk")?.join("billet.img");
    site.list("1.0.0")?;
    output(&mut site.release(&["add", "1.0.0/signed"]))?;
    site.kit = kit;
    site.billet(&["install"])?;
    site.serve(&["--releases", "releases"])?;
    let machine = site.with_tpm(Machine::flashed(lab, 1, &image)?)?;
    let mut host = Host::enrol_keys(&site, &machine)?;
    host.approve(&site)?;
    host.ready(&site)?;
    site.settled_on(&host.fingerprint, "1.0.0")?;
    write_secret(&site)?;

    output(&mut site.trust(&words("rotate second --offline")))?;
    refused(&mut site.trust(&words("sign 1.0.0 --offline --out wrong --former second")), "are newer")?;
    update(&site, &host, "1.1.0", "--keys second --former keys")?;
    let loader = Esp::open(&machine.open_disk()?)?.read(LOADER)?;
    assert!(loader == fs::read(lab.path("1.1.0/signed/boot-loader.efi"))?);
    let (is_done, said) = roll_out(&site, "1.1.1", "--keys keys")?;
    ensure!(!is_done && said.contains("could not boot or unseal here"), "{said}");

    output(&mut site.trust(&words("rotate third --keys second --keep-firmware --offline")))?;
    update(&site, &host, "1.2.0", "--keys third --former second")?;
    host.vm.power_off()?;
    drop(host);
    boot_withdrawn(&site, &machine, "1.1.0")?.expect("STATE is locked")?;
    boot_withdrawn(&site, &machine, "1.1.1")?.expect("Access Denied").map(drop)
}
