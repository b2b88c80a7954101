//! 10,000 hosts: approving them, giving them ranges, and serving them.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use billet_api::enrol::message::{Announce, ConfigReport, Standing};
use billet_api::identity::record::Record;
use billet_qemu::{Lab, output, wait_for};
use billet_wire::Request;

use super::{Measure, measure, peak, target};
use crate::support::crowd::Tasks;
use crate::support::{Kit, Plan, Simulated, Site, get, words};

const FEW: u16 = 1000;
const MANY: u16 = 10_000;
const ARRIVAL: Duration = Duration::from_millis(7);
/// Long enough for every host to call twice more.
const SERVING: Duration = Duration::from_secs(150);
/// In how many of its calls a host has something new to report, and renews its certificate.
const NEWS: f64 = 0.1;
const RENEWALS: f64 = 0.02;

/// For each host, in milliseconds.
#[derive(Clone, Copy)]
pub struct Pace {
    approval: f64,
    ranges: f64,
}

#[derive(Default)]
struct Counts {
    renewals: AtomicU32,
    errors: AtomicU32,
}

fn start<'a>(kit: &'a Kit, lab: &'a Lab) -> Result<Site<'a>> {
    let mut site = Site::with(kit, lab, &Plan { pods: "", ..Plan::DUAL })?;
    // These would work through Nodes that no kubelet looks after.
    site.cluster.restart(lab, &["--controllers=*,-node-lifecycle-controller,-ttl-controller"])?;
    site.serve(&["--health=127.0.0.1:7444"])?;
    Ok(site)
}

/// Each has the facts of a lab's VM.
fn admit(site: &Site, count: u16) -> Result<(Pace, Vec<Simulated>)> {
    let facts = Record::parse("host.yaml", include_bytes!("../../fixtures/v1/host.yaml"))?.statement.facts;
    let hosts = (0..count).map(|number| Simulated::with_facts(site, &format!("host-{number}"), &facts));
    let hosts = hosts.collect::<Result<Vec<Simulated>>>()?;
    let each = |begun: Instant| begun.elapsed().as_secs_f64() * 1000.0 / f64::from(count);

    let mut approve = site.command(&[]);
    approve.args(site.approval_of(hosts.iter().map(|host| (host, "")))?);
    let begun = Instant::now();
    output(approve.arg("--pod-pool=10.128.0.0/9,fd00:10:244::/64"))?;
    let approval = each(begun);

    let (begun, server) = (Instant::now(), site.server.as_ref().context("no server")?);
    site.create_all(&Vec::from_iter(hosts.iter().map(Simulated::node)))?;
    let given = || server.log().matches("gave the Node 10.").count();
    wait_for("every Node to have its ranges", 1200, || {
        // Reading the log takes longer as it grows.
        std::thread::sleep(Duration::from_micros(50) * count.into());
        Ok((given() >= count.into()).then_some(()))
    })?;
    let pace = Pace { approval, ranges: each(begun) };
    let ranges = site.kubectl(&words("get nodes -o jsonpath={.items[*].spec.podCIDRs[*]}"))?;
    ensure!(BTreeSet::from_iter(words(&ranges)).len() == 2 * hosts.len(), "some Nodes lack ranges, or share them");
    Ok((pace, hosts))
}

/// As an approved agent does, on one connection.
async fn call_for_ever(host: &Simulated, number: u16, counts: &Counts) -> Result<()> {
    let update = Some(Simulated::running("1.0.0")?);
    let mut announce = Announce { update, ..host.statement.signed.clone().into() };
    let mut client = host.connect_as(number).await?;
    loop {
        let Standing::Approved { name, .. } = client.announce_with(&announce).await?.standing else {
            bail!("it is not approved");
        };
        client.config(&ConfigReport::default()).await?;
        if fastrand::f64() < RENEWALS {
            client.certificate(&Request::client(&name)?.message).await?;
            counts.renewals.fetch_add(1, Relaxed);
        }
        if fastrand::f64() < NEWS {
            announce.boot = Some(fastrand::u64(..).to_string());
        }
        client.wait().await?;
    }
}

fn metric(name: &str) -> Result<f64> {
    let page = get("http://127.0.0.1:7444/metrics")?;
    let value = page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    Ok(value.with_context(|| format!("the server has no metric {name}"))?.parse()?)
}

pub fn few(kit: &Kit, lab: &Lab, baseline: &OnceLock<Pace>) -> Result<Vec<Measure>> {
    let (pace, _) = admit(&start(kit, lab)?, FEW)?;
    baseline.get_or_init(|| pace);
    Ok(vec![measure("approval_1000", pace.approval, "ms", None), measure("ranges_1000", pace.ranges, "ms", None)])
}

pub fn many(kit: &Kit, lab: &Lab, baseline: Pace) -> Result<Vec<Measure>> {
    let site = start(kit, lab)?;
    let (pace, hosts) = admit(&site, MANY)?;

    let (tasks, counts) = (Tasks::start()?, Arc::<Counts>::default());
    for (number, host) in (1..).zip(hosts) {
        let counts = counts.clone();
        tasks.spawn(async move {
            while let Err(error) = call_for_ever(&host, number, &counts).await {
                if counts.errors.fetch_add(1, Relaxed) < 10 {
                    eprintln!("host {number}: {error:#}");
                }
                tokio::time::sleep(Duration::from_secs(fastrand::u64(1..30))).await;
            }
        });
        std::thread::sleep(ARRIVAL);
    }
    // The others are between two waits.
    let nearly_all = 0.99 * f64::from(MANY);
    wait_for("the hosts to connect", 600, || Ok((metric("billet_hosts_connected")? >= nearly_all).then_some(())))?;
    let (worked, renewed) = (metric("process_cpu_seconds_total")?, counts.renewals.load(Relaxed));
    std::thread::sleep(SERVING);
    ensure!(metric("billet_hosts_connected")? >= nearly_all, "the hosts have not stayed");
    let cpu = 100.0 * (metric("process_cpu_seconds_total")? - worked) / SERVING.as_secs_f64();
    Ok(vec![
        measure("approval_10000", pace.approval, "ms", None),
        measure("ranges_10000", pace.ranges, "ms", None),
        measure("approval_ratio", pace.approval / baseline.approval, "ratio", Some(1.3)),
        measure("ranges_ratio", pace.ranges / baseline.ranges, "ratio", Some(1.3)),
        target("crowd_server_peak", peak(site.server.as_ref().context("no server")?)?, "MiB", 400.0),
        measure("crowd_server_cpu", cpu, "%", None),
        measure("crowd_renewals", (counts.renewals.load(Relaxed) - renewed).into(), "count", None),
        measure("crowd_errors", counts.errors.load(Relaxed).into(), "count", Some(0.0)),
    ])
}
