//! What add-ons and workloads expect of a host. The cases share one node, whose image has the sets that they need.

mod add_ons;
mod runtime;
mod volumes;

use std::fs::File;

use anyhow::{Result, ensure};
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, wait_for};
use serde_json::{Value, json};

use crate::support::{Host, Kit, Site, pods};

/// Those of the sets, and one for a pod.
pub const PACKAGES: [&str; 6] =
    ["dmsetup", "libopeniscsiusr", "lvm2", "open-iscsi", "thin-provisioning-tools", "xfsprogs"];
/// `host PROGRAM...` runs one of the host's own programs, as add-ons do from a pod that shares its processes.
const HOST: &str = r#"host() { program=$1; shift; nsenter -t 1 -m /usr/bin/$program "$@"; }"#;
/// More at once would miss kubelet's deadlines on an emulated CPU.
const AT_ONCE: usize = 4;

type Case = fn(&Site, &Host) -> Result<()>;

pub fn one_node(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let additions = "[image]\nsets = ['cni', 'iscsi', 'kvm', 'lvm']\n[kernel]\nmodules = ['dm-snapshot']";
    let image = site.image(Some(&format!("{}\n{additions}", site.config)))?;
    let mut machine = Machine::flashed(lab, 1, &image)?;
    for serial in ["FILES", "RAW", "LVM"] {
        File::create(lab.path(serial))?.set_len(512 << 20)?;
        machine.attach(&lab.path(serial), &format!("virtio-blk-pci,serial={serial}"));
    }
    let host = Host::join(&site, &machine)?;
    site.run(&pods::probe("probe"))?;
    let cases: [(&str, Case); 6] = [
        ("runtime", runtime::features),
        ("handlers", runtime::handlers),
        ("add-ons", add_ons::contracts),
        ("mirrors", add_ons::mirrors),
        ("local volumes", volumes::local),
        ("a reboot", volumes::kept),
    ];
    // The boot is the costly part, so one case that fails hides no other.
    let faults = cases.into_iter().filter_map(|(name, case)| Some(format!("{name}: {:#}", case(&site, &host).err()?)));
    let faults: Vec<String> = faults.collect();
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    host.untroubled()
}

/// A pod that runs a script once, and fails at the first command that does.
fn job(name: &str, script: &str) -> Value {
    let mut pod = pods::web(name);
    pod["spec"]["restartPolicy"] = json!("Never");
    pod["spec"]["containers"][0]["args"] = json!([format!("{HOST}; set -ex; {script}")]);
    pod
}

/// Runs such pods to their ends, and removes them.
fn run_jobs(site: &Site, jobs: &[Value]) -> Result<()> {
    let mut faults = Vec::new();
    for some in jobs.chunks(AT_ONCE) {
        site.apply(&json!({ "apiVersion": "v1", "kind": "List", "items": some }))?;
        for name in some.iter().filter_map(|job| job["metadata"]["name"].as_str()) {
            let status = wait_for(&format!("the pod {name} to end"), 180, || {
                let status = site.get("pod", name)?["status"].take();
                let waiting = status["containerStatuses"][0]["state"]["waiting"]["reason"].as_str();
                let is_stuck = waiting.is_some_and(|reason| reason.contains("Err"));
                Ok((is_stuck || status["phase"] == "Succeeded" || status["phase"] == "Failed").then_some(status))
            });
            if !status.is_ok_and(|status| status["phase"] == "Succeeded") {
                let log = site.kubectl(&["logs", "--tail=8", name]).unwrap_or_default();
                faults.push(format!("{name}:\n{log}{}", site.events(name)));
            }
            site.kubectl(&["delete", "pod", name, "--wait=false"])?;
        }
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}
