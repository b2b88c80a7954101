//! Pods that run a script to its end, and cases that share one node.

use anyhow::{Result, ensure};
use billet_qemu::wait_for;
use serde_json::{Value, json};

use super::{Host, Site, pods};

/// `host PROGRAM...` runs one of the host's own programs, as add-ons do from a pod that shares its processes.
pub const HOST: &str = r#"host() { program=$1; shift; nsenter -t 1 -m /usr/bin/$program "$@"; }"#;
/// More at once would miss kubelet's deadlines on an emulated CPU.
const AT_ONCE: usize = 4;

pub type Case = fn(&Site, &Host) -> Result<()>;

/// The boot is the costly part, so one case that fails hides no other.
pub fn run_cases(site: &Site, host: &Host, cases: &[(&str, Case)]) -> Result<()> {
    let faults = cases.iter().filter_map(|(name, case)| Some(format!("{name}: {:#}", case(site, host).err()?)));
    let faults: Vec<String> = faults.collect();
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    host.untroubled()
}

/// A pod that runs a script once, and fails at the first command that does.
pub fn job(name: &str, script: &str) -> Value {
    let mut pod = pods::web(name);
    pod["spec"]["restartPolicy"] = json!("Never");
    pod["spec"]["containers"][0]["args"] = json!([format!("{HOST}; set -ex; {script}")]);
    pod
}

/// A job with more in its spec, and in its container.
pub fn job_with(name: &str, spec: Value, container: Value, script: &str) -> Value {
    let mut pod = job(name, script);
    billet_api::config::overlay(&mut pod["spec"], &spec);
    billet_api::config::overlay(&mut pod["spec"]["containers"][0], &container);
    pod
}

/// Runs such pods to their ends, and removes them.
pub fn run_jobs(site: &Site, jobs: &[Value]) -> Result<()> {
    let mut faults = Vec::new();
    for some in jobs.chunks(AT_ONCE) {
        site.apply(&json!({ "apiVersion": "v1", "kind": "List", "items": some }))?;
        for name in some.iter().filter_map(|job| job["metadata"]["name"].as_str()) {
            let status = wait_for(&format!("the pod {name} to end"), 300, || {
                let status = site.get("pod", name)?["status"].take();
                let waiting = status["containerStatuses"][0]["state"]["waiting"]["reason"].as_str();
                let is_stuck = waiting.is_some_and(|reason| reason.contains("Err"));
                Ok((is_stuck || status["phase"] == "Succeeded" || status["phase"] == "Failed").then_some(status))
            });
            if !status.is_ok_and(|status| status["phase"] == "Succeeded") {
                let log = site.kubectl(&["logs", "--tail=25", name]).unwrap_or_default();
                faults.push(format!("{name}:\n{log}{}", site.events(name)));
            }
            site.kubectl(&["delete", "pod", name, "--wait=false"])?;
        }
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}
