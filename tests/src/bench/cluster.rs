//! What one host needs to be a whole cluster.

use std::time::Instant;

use anyhow::{Result, ensure};
use billet_qemu::Lab;

use super::{IDLE, Measure, builds, capacity, measure};
use crate::support::{Kit, Site, pods};

/// Of all containers so far. It shows why each has ended, and fails if that was for want of memory.
fn restarts(site: &Site) -> Result<f64> {
    let form = r#"jsonpath={range .items[*]}{.metadata.name} {.status.containerStatuses[0].restartCount} {.status.containerStatuses[0].lastState.terminated.reason}{"\n"}{end}"#;
    let (all, mut sum) = (site.kubectl(&["get", "pods", "-n", "kube-system", "-o", form])?, 0.0);
    ensure!(!all.is_empty() && !all.contains("OOMKilled"), "the control plane does not fit:\n{all}");
    for line in all.lines() {
        if let [pod, count, _] = line.split_whitespace().collect::<Vec<&str>>()[..] {
            let last = site.kubectl(&["logs", "-n", "kube-system", pod, "--previous", "--tail=2"]);
            eprintln!("{pod} was started again after: {}", last.unwrap_or_default());
            sum += count.parse::<f64>()?;
        }
    }
    Ok(sum)
}

pub fn run(kit: &Kit, lab: &Lab) -> Result<Vec<Measure>> {
    let site = Site::planned(kit, lab, &[1], "")?;
    let (host, begun) = (site.review_manager(&site.control_plane_machine(1)?)?, Instant::now());
    site.tend(&["init"])?;
    let (node, time) = (host.ready(&site)?, begun.elapsed());
    let at_first = restarts(&site)?;
    site.allow_probes()?;
    site.run(&pods::probe("probe"))?;
    std::thread::sleep(IDLE);
    let available: f64 = site.exec("probe", "awk '/MemAvailable/ { print $2 }' /proc/meminfo")?.parse()?;
    Ok(vec![
        measure("cluster_node_memory", capacity(&node)?, "MiB", Some(1024.0)),
        measure("cluster_memory_left", available / 1024.0, "MiB", None),
        measure("cluster_start_restarts", at_first, "count", None),
        measure("cluster_restarts", restarts(&site)? - at_first, "count", Some(0.0)),
        measure("cluster_init", time.as_secs_f64(), "s", None),
        measure("cluster_image_size", builds::image_size(&lab.path("control-plane"))?, "MB", None),
    ])
}
