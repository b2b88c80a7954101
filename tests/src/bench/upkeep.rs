//! What the agent costs while idle, before and after much has happened on its node. kubelet is the baseline.

use std::time::Duration;

use anyhow::{Context, Result};
use billet_qemu::{Lab, wait_for};
use serde_json::json;

use super::{Measure, RESIDENT_MIB, measure};
use crate::support::{Host, Kit, Site, pods};

const POD_STARTS: u32 = 200;
const FLAPS: u32 = 50;
const SANDBOXES: &str = "/var/lib/containerd/io.containerd.grpc.v1.cri/sandboxes";
/// Long enough to have each of the agent's rounds in it.
const IDLE: Duration = Duration::from_secs(120);

/// Percent of one core while nothing is done, and the MiB that are resident after that: for the agent, and for kubelet.
fn idle(site: &Site) -> Result<[(f64, f64); 2]> {
    let pid = |command: &str| {
        site.pids("probe", command)?.first().copied().with_context(|| format!("no process is {command}"))
    };
    let files = [1, pid("/usr/bin/billet-agent node")?, pid("/usr/bin/kubelet")?]
        .map(|pid| format!("/proc/{pid}/stat"))
        .join(" ");
    // The processor's ticks are hundredths of a second, and the pages have 4 KiB.
    let read = format!("awk '{{ print $14 + $15, $24 / 256 }}' {files}");
    let (script, seconds) = (format!("sleep 10; {read}; sleep {}; {read}", IDLE.as_secs()), IDLE.as_secs_f64());
    let text = billet_qemu::output(site.cluster.kubectl().args(["exec", "probe", "--", "sh", "-c", &script]))?;
    let numbers = text.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    let [init, child, kubelet] = [0, 2, 4].map(|at| ((numbers[at + 6] - numbers[at]) / seconds, numbers[at + 7]));
    Ok([(init.0 + child.0, init.1 + child.1), kubelet])
}

pub fn run(kit: &Kit, lab: &Lab) -> Result<Vec<Measure>> {
    let site = Site::start(kit, lab)?;
    let host = Host::join(&site, &site.machine(1, "")?)?;
    site.run(&pods::probe("probe"))?;
    let [before, kubelet_before] = idle(&site)?;

    let mut spec = pods::web("brief")["spec"].take();
    (spec["containers"][0]["args"], spec["restartPolicy"]) = (json!(["true"]), json!("Never"));
    let spec = json!({ "completions": POD_STARTS, "parallelism": 8, "template": { "spec": spec } });
    site.apply(&json!({ "apiVersion": "batch/v1", "kind": "Job", "metadata": { "name": "brief" }, "spec": spec }))?;
    wait_for("the pods to have run", 3600, || {
        Ok((site.get("job", "brief")?["status"]["succeeded"] == POD_STARTS).then_some(()))
    })?;
    site.kubectl(&["delete", "job", "brief", "--cascade=foreground", "--timeout=600s"])?;
    for _ in 0..FLAPS {
        for plugged_in in [false, true] {
            host.vm.cable(0, plugged_in)?;
            // The kernel passes on one change of carrier a second.
            std::thread::sleep(Duration::from_millis(1100));
        }
    }
    let flaps: u32 = site.eventually("probe", "cat /sys/class/net/eth0/carrier_down_count")?.parse()?;
    anyhow::ensure!(flaps >= FLAPS, "the host saw only {flaps} flaps");
    // kubelet clears up after the pods for minutes, and the agent takes down its log. That is not idling.
    wait_for("the pods' sandboxes to be removed", 900, || {
        Ok(site.exec("probe", &format!("ls /host{SANDBOXES} | wc -l")).ok().filter(|count| count == "1"))
    })?;
    wait_for("the host to be well", 300, || Ok(site.billet(&["doctor", &host.name]).ok()))?;
    anyhow::ensure!(host.vm.find("restarting it").is_none(), "a service was restarted, so its memory means nothing");

    let listed = super::lists(&site, "pods")?;
    let [after, kubelet] = idle(&site)?;
    Ok(vec![
        measure("agent_idle_cpu", before.0, "%", Some(0.5)),
        measure("agent_idle_cpu_after", after.0, "%", Some(0.5)),
        measure("idle_pod_lists", super::lists(&site, "pods")? - listed, "count", Some(0.0)),
        measure("kubelet_idle_cpu", kubelet_before.0, "%", None),
        measure("kubelet_idle_cpu_after", kubelet.0, "%", None),
        measure("agent_resident_before", before.1, "MiB", Some(RESIDENT_MIB)),
        measure("agent_resident_after", after.1, "MiB", Some(RESIDENT_MIB)),
        measure("agent_resident_growth", after.1 - before.1, "MiB", Some(1.0)),
    ])
}
