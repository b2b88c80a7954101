//! What follows when the API server has been away.

use std::time::{Duration, Instant};

use anyhow::Result;
use billet_qemu::{Lab, wait_for};
use serde_json::json;

use super::{Measure, measure};
use crate::support::{Host, Kit, Site, get};

const OUTAGE: Duration = Duration::from_secs(60);
const NODES: usize = 1000;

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
    Ok(vec![delay, measure("node_lists_after_outage", lists(&mut site, &host)?, "count", Some(10.0))])
}

fn lists(site: &mut Site, host: &Host) -> Result<f64> {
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
    site.cluster.restart(site.lab, &[])?;
    until_cut_off(false)?;
    super::lists(site, "nodes")
}
