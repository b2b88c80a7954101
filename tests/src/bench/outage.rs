//! What follows when the API server has been away.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use billet_qemu::{Lab, wait_for};
use serde_json::{Value, json};

use super::{Measure, lists, measure, target};
use crate::support::{Host, Kit, Site, get};

const OUTAGE: Duration = Duration::from_secs(60);
const NODES: usize = 5000;
/// Longer than any pause of the agent between two tries.
const SETTLING: Duration = Duration::from_secs(25);

pub fn run(kit: &Kit, lab: &Lab) -> Result<Vec<Measure>> {
    let mut site = Site::start(kit, lab)?;
    let mut host = Host::boot(lab, &site.machine(1, "")?)?;
    host.listed(&site)?;
    site.cluster.stop();
    std::thread::sleep(OUTAGE);
    site.cluster.restart(lab, &[])?;
    let begun = Instant::now();
    host.approve(&site)?;
    host.vm.expect("billet: phase enrolled")?;
    let delay = measure("approval_after_outage", begun.elapsed().as_secs_f64(), "s", Some(5.0));
    Ok([delay].into_iter().chain(requests(&mut site, &host)?).collect())
}

/// What one host asks of an API server that has come back.
fn requests(site: &mut Site, host: &Host) -> Result<Vec<Measure>> {
    let metrics = format!("http://{}:7480/metrics", Host::ips(&host.ready(site)?)[0]);
    // It has lists of its own.
    site.server = None;
    let node = |number| json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": format!("far-{number}") } });
    site.create_all(&Vec::from_iter((0..NODES).map(node)))?;
    let until_cut_off = |is: bool| {
        let line = "billet_part_problem{part=\"nodes\"} 1";
        wait_for("the host to notice", 180, || Ok((get(&metrics)?.contains(line) == is).then_some(())))
    };
    site.cluster.stop();
    until_cut_off(true)?;
    let rules = json!([
        { "level": "Metadata", "users": ["system:kube-proxy"] },
        { "level": "Metadata", "userGroups": ["system:nodes"] },
    ]);
    let policy = json!({ "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules });
    let (policy, log) = (site.lab.write("audit.json", policy.to_string())?, site.lab.path("audit.log"));
    site.cluster.add_flag(format!("--audit-policy-file={policy}"));
    site.cluster.add_flag(format!("--audit-log-path={}", log.display()));
    site.cluster.restart(site.lab, &["--controllers=*,-node-lifecycle-controller,-ttl-controller"])?;
    until_cut_off(false)?;
    let lists = lists(site, "nodes")?;
    std::thread::sleep(SETTLING);
    site.cluster.stop();

    let events: Vec<Value> = std::fs::read_to_string(log)?.lines().flat_map(serde_json::from_str).collect();
    let all: Vec<&Value> = events.iter().filter(|event| event["stage"] == "RequestReceived").collect();
    // kubelet and kube-proxy name themselves, and the agent does not.
    let own = all.iter().filter(|event| event["userAgent"].is_null()).count();
    ensure!(own > 0, "the audit log has no request of the agent");
    Ok(vec![
        measure("node_lists_after_outage", lists, "count", Some(10.0)),
        target("requests_after_outage", own as f64, "count", 10.0),
        measure("kubernetes_after_outage", (all.len() - own) as f64, "count", None),
    ])
}
