//! How soon a pod runs, and what an idle one costs its node, on Billet and on the stock system.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use billet_qemu::Lab;
use billet_qemu::network::{DHCP4, SLAAC};

use super::report::Runs;
use super::{Measure, measure, stock, target};
use crate::support::{Host, Kit, Plan, Site, is_ready, pods};

const PODS: u8 = 11;
const STEPS: [&str; 3] = ["pod_sandbox", "pod_container", "pod_start"];
/// For kubelet and containerd to be through with the last pod.
const PAUSE: Duration = Duration::from_secs(2);
/// How often kubelet looks for containers that have started. It has just looked when it calls a pod Running, so equal
/// pauses would give every pod the same wait, long or short by chance.
const RELIST: Duration = Duration::from_secs(1);
const SETTLING: Duration = Duration::from_secs(30);
/// Prints the proportional set size of each of containerd's shims, in KiB.
const SHIMS: &str = "for p in /proc/[0-9]*; do read name < $p/comm; [ $name = containerd-shim ] || continue; \
    while read key size rest; do [ $key = Pss: ] && echo $size; done < $p/smaps_rollup; done 2> /dev/null; true";

/// A field of the objects that a selector picks, as it changes.
struct Watch {
    kubectl: Child,
    values: Receiver<(String, Instant)>,
}

impl Watch {
    fn new(site: &Site, resource: &str, selector: &str, field: &str) -> Result<Self> {
        let mut kubectl = site.cluster.kubectl();
        kubectl.args(["get", resource, "--watch", "--request-timeout=300s", "--field-selector", selector]);
        let mut kubectl =
            kubectl.arg(format!(r#"--output=jsonpath={{{field}}}{{"\n"}}"#)).stdout(Stdio::piped()).spawn()?;
        let mut lines = BufReader::new(kubectl.stdout.take().context("no pipe")?).lines().map_while(Result::ok);
        let (sender, values) = mpsc::channel();
        std::thread::spawn(move || lines.try_for_each(|line| sender.send((line, Instant::now()))));
        Ok(Self { kubectl, values })
    }

    /// When it next had this value.
    fn until(&self, wanted: &str) -> Result<Instant> {
        let found = self.values.iter().find(|(value, _)| value == wanted);
        Ok(found.with_context(|| format!("the watch ended before {wanted}"))?.1)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = self.kubectl.kill().and_then(|()| self.kubectl.wait());
    }
}

/// From the API server's word that the pod exists, until its word of each of the [`STEPS`].
fn start(site: &Site, node: &str, number: u8) -> Result<[Duration; 3]> {
    let name = &format!("{node}-{number}");
    let phase = Watch::new(site, "pods", &format!("metadata.name={name}"), ".status.phase")?;
    let event = Watch::new(site, "events", &format!("involvedObject.name={name}"), ".reason")?;
    std::thread::sleep(PAUSE + RELIST * u32::from(number) / u32::from(PODS));
    let mut pod = pods::web(name);
    pod["spec"]["nodeName"] = node.into();
    site.apply(&pod)?;
    let (created, running) = (phase.until("Pending")?, phase.until("Running").with_context(|| site.events(name))?);
    // kubelet looks for the image once the sandbox stands.
    Ok([event.until("Pulled")?, event.until("Started")?, running].map(|at| at - created))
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
    let mut times: [[Runs; 3]; 2] = Default::default();
    for number in 1..=PODS {
        for (steps, node) in times.iter_mut().zip(nodes) {
            for (runs, time) in steps.iter_mut().zip(start(&site, node, number)?) {
                runs.add_time(time);
            }
        }
    }
    std::thread::sleep(SETTLING);
    let each = |at: usize| shims(&site, nodes[at], PODS + 1).map(|after| (after - before[at]) / f64::from(PODS));
    let (ours, theirs) = (each(0)?, each(1)?);
    let mut measures = Vec::new();
    for (system, steps) in ["", "stock_"].into_iter().zip(&times) {
        measures
            .extend(STEPS.iter().zip(steps).map(|(step, runs)| runs.measure(&format!("{system}{step}"), "s", None)));
    }
    let [[.., our_start], [.., their_start]] = &times;
    measures.extend([
        target("pod_start_to_stock", our_start.median() / their_start.median(), "ratio", 0.7),
        measure("pod_memory", ours, "MiB", None),
        measure("stock_pod_memory", theirs, "MiB", None),
        target("pod_memory_to_stock", ours / theirs, "ratio", 1.0),
    ]);
    Ok(measures)
}
