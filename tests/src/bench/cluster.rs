//! What one host needs to be a whole cluster.

use std::time::Instant;

use anyhow::{Context, Result};
use billet_qemu::Lab;

use super::{IDLE, Measure, capacity, measure};
use crate::support::{Kit, Site, pods};

pub fn run(kit: &Kit, lab: &Lab) -> Result<Vec<Measure>> {
    let site = Site::planned(kit, lab, &[1], "")?;
    let (host, begun) = (site.review_steward(&site.control_plane_machine(1)?)?, Instant::now());
    site.tend(&["init"])?;
    let (node, time) = (host.ready(&site)?, begun.elapsed());
    site.run(&pods::probe("probe"))?;
    std::thread::sleep(IDLE);
    let available: f64 = site.exec("probe", "awk '/MemAvailable/ { print $2 }' /proc/meminfo")?.parse()?;
    let counts = "jsonpath={.items[*].status.containerStatuses[*].restartCount}";
    let restarts = site.kubectl(&["get", "pods", "-A", "-o", counts])?;
    let restarts = restarts.split(' ').map(str::parse::<f64>).sum::<Result<f64, _>>().context("no pod runs")?;
    let size = |name: &str| anyhow::Ok(lab.path("control-plane").join(name).metadata()?.len() as f64 / 1e6);
    Ok(vec![
        measure("cluster_node_memory", capacity(&node)?, "MiB", Some(1024.0)),
        measure("cluster_memory_left", available / 1024.0, "MiB", None),
        measure("cluster_restarts", restarts, "count", Some(0.0)),
        measure("cluster_init", time.as_secs_f64(), "s", None),
        measure("cluster_image_size", size("billet.efi")? + size("root.erofs")?, "MB", None),
    ])
}
