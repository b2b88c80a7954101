//! What processes hold, and the smallest VM that serves as a node.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, Process};
use serde_json::Value;

use super::{Measure, RESIDENT_MIB, measure};
use crate::support::{Host, Kit, Site, is_ready, pods};

/// In MiB.
const SIZES: [u32; 4] = [320, 384, 448, 512];
const BUDGET: f64 = 320.0;
const ENDURANCE: Duration = Duration::from_secs(300);

pub fn run(kit: &Kit, lab: &Lab) -> Result<Vec<Measure>> {
    let site = Site::start(kit, lab)?;
    for (number, memory_mib) in (1..).zip(SIZES) {
        match endure(&site, &Machine { memory_mib, ..site.machine(number, "")? }) {
            Ok(mut measures) => {
                measures.insert(0, measure("smallest_vm", memory_mib.into(), "MiB", Some(BUDGET)));
                return Ok(measures);
            }
            Err(error) => eprintln!("In {memory_mib} MiB: {error:#}"),
        }
        site.kubectl(&["delete", "pods,nodes", "--all", "--force"])?;
    }
    bail!("no VM was large enough")
}

fn endure(site: &Site, machine: &Machine) -> Result<Vec<Measure>> {
    let host = Host::join(site, machine)?;
    let before = site.run(&pods::probe("probe"))?;
    std::thread::sleep(ENDURANCE);
    let (after, node) = (site.get("pod", "probe")?, site.get("node", &host.name)?);
    ensure!(after["status"] == before["status"], "the pod did not stay as it was: {}", after["status"]);
    ensure!(is_ready(&node) && node["spec"]["taints"].is_null(), "the Node is in trouble: {}", node["spec"]);
    host.untroubled()?;
    Ok(vec![
        measure("ready_node_memory", capacity(&node)?, "MiB", None),
        measure("agent_resident", agent_resident(site)?, "MiB", Some(RESIDENT_MIB)),
        measure("kubelet_resident", resident(site, "/usr/bin/kubelet")?, "MiB", None),
    ])
}

/// In MiB, as the probe sees it.
fn resident(site: &Site, command: &str) -> Result<f64> {
    let pid = *site.pids("probe", command)?.first().with_context(|| format!("no process is {command}"))?;
    Ok(site.exec("probe", &format!("awk '/VmRSS/ {{ print $2 }}' /proc/{pid}/status"))?.parse::<f64>()? / 1024.0)
}

pub fn agent_resident(site: &Site) -> Result<f64> {
    Ok(resident(site, "/init")? + resident(site, "/usr/bin/billet-agent node")?)
}

/// The most that a process has held resident, in MiB.
pub fn peak(process: &Process) -> Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.id()))?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
    Ok(kib.context("no VmHWM")?.parse::<f64>()? / 1024.0)
}

/// A Node's memory, in MiB.
pub fn capacity(node: &Value) -> Result<f64> {
    let kib = node["status"]["capacity"]["memory"].as_str().and_then(|text| text.strip_suffix("Ki"));
    Ok(kib.context("the Node shows no memory")?.parse::<f64>()? / 1024.0)
}
