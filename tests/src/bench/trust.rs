//! What Secure Boot, the seal, encryption and attestation add to a boot.

use std::time::Instant;

use anyhow::Result;
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, output};

use super::report::Runs;
use super::{IDLE, MEMORY_MIB, Measure, RESIDENT_MIB, agent_resident, measure, target};
use crate::support::{Host, Kit, Site, pods};

const ROUNDS: usize = 3;

pub fn run(kit: &Kit, lab: &Lab) -> Result<Vec<Measure>> {
    let site = Site::start(kit, lab)?;
    site.secure("report")?;
    let signed = site.sign("1.0.0", "disk")?;
    site.list("1.0.0")?;
    let flash = |number: u8, folder: &std::path::Path| {
        let machine = Machine::flashed(lab, number, &folder.join("billet.img"))?;
        anyhow::Ok(Machine { memory_mib: MEMORY_MIB, secure_boot: true, ..machine })
    };
    // The second shows what the firmware spends on a TPM whatever it boots.
    let unsigned = lab.path("1.0.0");
    let machines = [flash(1, &unsigned)?, site.with_tpm(flash(2, &unsigned)?)?, site.with_tpm(flash(3, &signed)?)?];
    let mut names = Vec::new();
    for machine in &machines {
        let host = Host::join(&site, machine)?;
        names.push(host.name.clone());
        host.vm.power_off()?;
    }
    let (mut times, mut resident) = (<[[Runs; 2]; 3]>::default(), 0.0);
    for round in 1..=ROUNDS {
        for ((machine, name), [firmware, system]) in machines.iter().zip(&names).zip(&mut times) {
            // With the Node gone, Ready is news again.
            site.kubectl(&["delete", "node", name])?;
            let vm = machine.start(lab)?;
            vm.expect("billet: phase kubelet")?;
            for condition in ["--for=create", "--for=condition=Ready"] {
                output(site.cluster.kubectl().args(["wait", "--timeout=300s", condition, "node", name]))?;
            }
            let (ready, init) = (Instant::now(), vm.expect("billet: version")?.at);
            firmware.add_time(init - vm.started);
            system.add_time(ready - vm.started);
            if round == ROUNDS && machine.number == 3 {
                site.attested(&Host::read_fingerprint(&vm)?, "")?;
                let mut probe = pods::probe("probe");
                probe["spec"]["nodeName"] = name.as_str().into();
                site.run(&probe)?;
                std::thread::sleep(IDLE);
                resident = agent_resident(&site)?;
            } else {
                vm.power_off()?;
            }
        }
    }
    let [[plain_init, plain], [unused_init, unused], [trusted_init, trusted]] =
        times.map(|pair| pair.map(|runs| runs.median()));
    Ok(vec![
        measure("trust_plain_init", plain_init, "s", None),
        measure("trust_plain_ready", plain, "s", None),
        measure("trust_unsigned_init", unused_init, "s", None),
        measure("trust_unsigned_ready", unused, "s", None),
        measure("trust_sealed_init", trusted_init, "s", None),
        measure("trust_sealed_ready", trusted, "s", None),
        target("trust_added", (trusted / plain - 1.0) * 100.0, "%", 15.0),
        target("trust_added_to_unsigned", (trusted / unused - 1.0) * 100.0, "%", 5.0),
        measure("trust_agent_resident", resident, "MiB", Some(RESIDENT_MIB)),
    ])
}
