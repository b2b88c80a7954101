//! Secure Boot, sealed disks and attestation.

pub mod option_roms;
pub mod quotes;
pub mod rotation;
pub mod theft;
pub mod updates;

use std::fs;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use billet_api::trust::Digest;
use billet_disk::layout::Part;
use billet_qemu::vm::{Machine, Netboot};
use billet_qemu::{Lab, output, system_command};
use billet_tpm::measure;
use data_encoding::BASE64;
use nix::unistd::{Whence, lseek};
use serde_json::{Value, json};

use crate::support::{Host, Kit, Site, media, pods, refused};

/// What a search of a disk must not find. The probe writes the last.
const SECRETS: [&str; 3] = ["PRIVATE KEY", "\"seed\"", "a pod's secret"];

fn write_secret(site: &Site) -> Result<()> {
    site.run(&pods::probe("probe"))?;
    site.eventually("probe", &format!("echo \"{}\" > /host/var/mark && sync", SECRETS[2])).map(drop)
}

/// Those of the secrets that are in the raw bytes of both STATE partitions and DATA.
pub fn exposed(machine: &Machine) -> Result<Vec<&'static str>> {
    let (disk, mut at, mut used) = (machine.open_disk()?, Part::State.start().cast_signed(), Vec::new());
    while let Ok(start) = lseek(&disk, at, Whence::SeekData) {
        at = lseek(&disk, start, Whence::SeekHole)?;
        let mut bytes = vec![0; (at - start).try_into()?];
        disk.read_exact_at(&mut bytes, start.cast_unsigned())?;
        used.extend(bytes);
    }
    ensure!(used.len() > 1 << 20, "the disk has hardly been written to");
    Ok(SECRETS.into_iter().filter(|secret| memchr::memmem::find(&used, secret.as_bytes()).is_some()).collect())
}

/// A signed image enrols its keys, encrypts its disk, and joins under `require` once its release is listed. Its ESP
/// names another server key and a privileged pod, to no effect.
pub fn join(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    site.secure("require")?;
    refused(&mut site.trust(&["keys", "keys", "--offline"]), "never overwritten")?;
    for apart in ["PK.key", "KEK.key", "recovery.key"] {
        fs::rename(lab.path("keys").join(apart), lab.path(apart))?;
    }
    let signed = site.sign("1.0.0", "disk")?;
    refused(&mut site.trust(&["sign", "1.0.0/signed", "--offline"]), "is signed already")?;
    for (certificate, file, is_good) in [
        ("db", "signed/billet.efi", true),
        ("db", "signed/boot-loader.efi", true),
        ("KEK", "signed/billet.efi", false),
        ("db", "billet.efi", false),
    ] {
        let mut sbverify = system_command("sbverify", "sbsigntool")?;
        sbverify.arg("--cert").args([lab.path(&format!("keys/{certificate}.crt")), lab.path("1.0.0").join(file)]);
        assert_eq!(output(&mut sbverify).is_ok(), is_good, "{file}");
    }

    let machine = site.with_tpm(Machine::flashed(lab, 1, &signed.join("billet.img"))?)?;
    let stranger = billet_api::identity::SecretKey::for_server(&[1; 32]).public();
    let edited =
        format!("version = 1\nnode.name = 'sealed'\nenrol.server_keys = ['{stranger}']\nstatic_pods.a = 'kind: Pod'");
    Site::put_config(&machine, &edited)?;
    let mut host = Host::enrol_keys(&site, &machine)?;
    host.vm.expect("only the image may set enrol.server_keys, static_pods.a in billet.toml on the ESP")?;
    host.approve(&site)?;
    host.vm.expect("the site requires attestation, and no TrustPolicy lists its release")?;
    assert!(site.billet(&["host", "show", "sealed"])?.contains("FAILED: no TrustPolicy lists its release"));
    assert!(host.vm.find("phase enrolled").is_none());
    site.list("1.0.0")?;
    host.ready(&site)?;

    let (entry, chip) = (site.attested(&host.fingerprint, "")?, machine.tpm.as_ref().context("no TPM")?);
    let (trust, certificate) = (&entry["facts"]["trust"], BASE64.encode(&fs::read(chip.certificate(lab))?));
    assert_eq!([&trust["secureBoot"], &trust["encryption"], &trust["tpm"]["certificate"]], ["on", "all", &certificate]);
    assert_eq!(entry["attestation"]["endorsementKey"], json!(site.endorsement_key(chip)?));

    write_secret(&site)?;
    let read = |path: &str| site.exec("probe", &format!("base64 /host/{path}"));
    let log = BASE64.decode(read("sys/kernel/security/tpm0/binary_bios_measurements")?.replace('\n', "").as_bytes())?;
    let replayed = output(system_command("tpm2_eventlog", "tpm2-tools")?.arg(lab.write("events", log)?))?;
    let policy: Value = serde_json::from_slice(&fs::read(signed.join("trust.yaml"))?)?;
    let predicted: Digest = serde_json::from_value(policy["spec"]["releases"][0]["pcr11"][0].clone())?;
    for line in
        [format!("11 : 0x{predicted}"), format!("7  : 0x{}", entry["attestation"]["pcr7"].as_str().unwrap_or("?"))]
    {
        ensure!(replayed.contains(&line), "tpm2_eventlog does not come to {line}:\n{replayed}");
    }
    let inside = site.exec(
        "probe",
        "cat /sys/class/tpm/tpm0/pcr-sha256/11 /host/sys/kernel/security/lockdown; ls /host/run/billet/seal",
    )?;
    let closed = measure::after(predicted, measure::LEAVE_INITRD);
    assert_eq!(inside.to_lowercase(), format!("{closed}\nnone [integrity] confidentiality"));
    host.vm.power_off()?;
    assert_eq!(exposed(&machine)?, [""; 0]);
    Ok(())
}

/// A machine with no disk is approved by the hash of its endorsement key, and comes back as itself.
pub fn diskless(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    site.secure("require")?;
    let _server = media::serve(kit, lab, &site.sign("1.0.0", "netboot")?, &[])?;
    site.list("1.0.0")?;
    let machine = site.with_tpm(Machine { controller: &[], ..media::machine(lab, 1, Netboot::Pxe4)? })?;
    let key = site.endorsement_key(machine.tpm.as_ref().context("no TPM")?)?;
    site.billet(&["install", "--admit-listed"])?;
    site.policy(
        "delivery",
        &json!({ "machines": [{ "endorsementKey": key, "name": "ordered", "instanceGroup": "edge" }] }),
    )?;

    let host = Host { name: "ordered".into(), ..Host::enrol_keys(&site, &machine)? };
    let (node, entry) = (host.ready(&site)?, site.attested(&host.fingerprint, "")?);
    assert_eq!((&entry["instanceGroup"], &entry["facts"]["volatileKey"]), (&json!("edge"), &json!(false)));
    refused(&mut site.command(&["reset", "ordered", "--identity", "--yes"]), "comes from its TPM")?;
    host.vm.expect("the key comes from the TPM")?;
    host.untroubled()?;
    let fingerprint = host.fingerprint.clone();
    drop(host);

    site.policy("delivery", &json!({}))?;
    let again = Host { name: "ordered".into(), ..Host::boot(lab, &machine)? };
    again.ready_after(&site, &node)?;
    assert_eq!((again.fingerprint, site.hosts()?.len()), (fingerprint, 1));
    Ok(())
}
