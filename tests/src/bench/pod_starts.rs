//! How soon a pod runs, and what an idle one costs its node, on Billet and on the stock system.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use billet_qemu::Lab;
use billet_qemu::network::{DHCP4, SLAAC};

use super::report::Runs;
use super::{Measure, measure, stock, target};
use crate::support::{Host, Kit, Plan, Site, is_ready, pods};

const PODS: u8 = 11;
/// For kubelet and containerd to be through with the last pod.
const PAUSE: Duration = Duration::from_secs(2);
const SETTLING: Duration = Duration::from_secs(30);
/// Prints the proportional set size of each of containerd's shims, in KiB.
const SHIMS: &str = "for p in /proc/[0-9]*; do read name < $p/comm; [ $name = containerd-shim ] || continue; \
    while read key size rest; do [ $key = Pss: ] && echo $size; done < $p/smaps_rollup; done 2> /dev/null; true";

/// From the API server's word that the pod exists, until its word that it runs.
fn start(site: &Site, name: &str, node: &str) -> Result<Duration> {
    let mut kubectl = site.cluster.kubectl();
    kubectl.args(["get", "pods", "--watch", "--request-timeout=300s", "--field-selector"]);
    kubectl.args([&format!("metadata.name={name}"), "-o", r#"jsonpath={.status.phase}{"\n"}"#]);
    let mut watch = kubectl.stdout(Stdio::piped()).spawn()?;
    let mut phases = BufReader::new(watch.stdout.take().context("no pipe")?).lines().map_while(Result::ok);
    let reader = std::thread::spawn(move || {
        let created = phases.next().map(|_| Instant::now())?;
        phases.find(|phase| phase == "Running").map(|_| created.elapsed())
    });
    std::thread::sleep(PAUSE);
    let mut pod = pods::web(name);
    pod["spec"]["nodeName"] = node.into();
    let time = site.apply(&pod).and_then(|()| reader.join().ok().flatten().with_context(|| site.events(name)));
    watch.kill().and_then(|()| watch.wait())?;
    time
}

/// In MiB.
fn shims(site: &Site, node: &str, count: u8) -> Result<f64> {
    let sizes = site.exec(&format!("probe-{node}"), SHIMS)?;
    ensure!(sizes.lines().count() == usize::from(count), "{node} has not {count} shims: {sizes}");
    Ok(sizes.lines().map(str::parse::<f64>).sum::<Result<f64, _>>()? / 1024.0)
}

/// `tree` is the stock system's.
pub fn run(kit: &Kit, lab: &Lab, tree: &Path) -> Result<Vec<Measure>> {
    let site = Site::with(kit, lab, &Plan { dnsmasq: &[DHCP4, SLAAC, stock::RESERVATION], ..Plan::DUAL })?;
    let _stock = stock::machine(&site, tree)?.start(lab)?;
    let host = Host::join(&site, &site.machine(1, "")?)?;
    site.node_when(stock::NAME, "to be Ready", is_ready)?;
    let nodes = [host.name.as_str(), stock::NAME];
    let mut before = Vec::new();
    for node in nodes {
        // This also brings the image.
        let mut probe = pods::probe(&format!("probe-{node}"));
        probe["spec"]["nodeName"] = node.into();
        site.run(&probe)?;
        before.push(shims(&site, node, 1)?);
    }
    let mut times: [Runs; 2] = Default::default();
    for number in 1..=PODS {
        for (runs, node) in times.iter_mut().zip(nodes) {
            runs.add_time(start(&site, &format!("{node}-{number}"), node)?);
        }
    }
    std::thread::sleep(SETTLING);
    let each = |at: usize| shims(&site, nodes[at], PODS + 1).map(|after| (after - before[at]) / f64::from(PODS));
    let (ours, theirs) = (each(0)?, each(1)?);
    Ok(vec![
        times[0].measure("pod_start", "s", None),
        times[1].measure("stock_pod_start", "s", None),
        target("pod_start_to_stock", times[0].median() / times[1].median(), "ratio", 0.7),
        measure("pod_memory", ours, "MiB", None),
        measure("stock_pod_memory", theirs, "MiB", None),
        target("pod_memory_to_stock", ours / theirs, "ratio", 1.0),
    ])
}
