//! A crowd of simulated hosts, each with a key, a source address and a connection of its own.

use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use billet_api::enrol::message::{ConfigReport, Standing};
use billet_qemu::{Lab, wait_for};
use billet_wire::Request;
use serde_json::Value;

use super::{Measure, measure, peak};
use crate::support::crowd::Tasks;
use crate::support::{Kit, Plan, Simulated, Site, words};

/// The pace at which the server takes strangers' records.
const ARRIVAL: Duration = Duration::from_millis(45);
const LATECOMERS: u16 = 21;

enum Event {
    Pending,
    Enrolled(Instant),
    Failed(String),
}

struct Crowd<'a> {
    site: Site<'a>,
    tasks: Tasks,
    tell: Sender<Event>,
    events: Receiver<Event>,
    errors: u32,
}

/// What the agent does: calls, gets what it lacks, and waits for news until its next call is due.
async fn live(host: Simulated, number: u16, tell: Sender<Event>) {
    let ([high, low], mut told) = (number.to_be_bytes(), [false; 2]);
    let mut round = async || -> Result<()> {
        let mut client = host.connect_as(number).await?;
        match client.announce(&host.statement).await?.standing {
            Standing::Pending if std::mem::replace(&mut told[0], true) => {}
            Standing::Pending => tell.send(Event::Pending)?,
            Standing::Approved { name, .. } => {
                client.config(&ConfigReport::default()).await?;
                if !told[1] {
                    client.certificate(&Request::client(&name)?.message).await?;
                    client.certificate(&Request::serving(&name, &[[10, 200, high, low].into()])?.message).await?;
                    told[1] = tell.send(Event::Enrolled(Instant::now())).is_ok();
                }
            }
            other => anyhow::bail!("{other:?}"),
        }
        tokio::time::timeout(Duration::from_secs(fastrand::u64(48..60)), client.wait()).await.unwrap_or(Ok(None))?;
        Ok(())
    };
    loop {
        if let Err(error) = round().await {
            let _ = tell.send(Event::Failed(format!("host {number}: {error:#}")));
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}

impl<'a> Crowd<'a> {
    fn gather(kit: &'a Kit, lab: &'a Lab) -> Result<Self> {
        let site = Site::with(kit, lab, &Plan { pods: "", ..Plan::DUAL })?;
        let (tell, events) = mpsc::channel();
        Ok(Self { site, tasks: Tasks::start()?, tell, events, errors: 0 })
    }

    fn next(&mut self) -> Result<Event> {
        loop {
            match self.events.recv_timeout(Duration::from_secs(120)).context("the hosts have come to a halt")? {
                Event::Failed(cause) => {
                    eprintln!("{cause}");
                    self.errors += 1;
                }
                event => return Ok(event),
            }
            ensure!(self.errors < 1000, "the hosts keep failing");
        }
    }

    /// Switches a host on. Returns its record's file, its fingerprint and its Node.
    fn switch_on(&self, number: u16) -> Result<(String, String, Value)> {
        let host = Simulated::new(&self.site, &format!("host-{number}"))?;
        let facts = (host.file(&self.site)?, host.fingerprint(), host.node());
        self.tasks.spawn(live(host, number, self.tell.clone()));
        Ok(facts)
    }

    /// Approves waiting hosts from one list. Returns the milliseconds for each until all have both certificates, and
    /// their Nodes.
    fn enrol(&mut self, count: u16) -> Result<(f64, Vec<Value>)> {
        let (mut list, mut nodes) = (String::from("fingerprint\n"), Vec::new());
        for number in 1..=count {
            let (_, fingerprint, node) = self.switch_on(number)?;
            list += &format!("{fingerprint}\n");
            nodes.push(node);
            std::thread::sleep(ARRIVAL);
        }
        (0..count).try_for_each(|_| self.next().map(drop))?;
        let (list, start) = (self.site.lab.write("hosts.csv", list)?, Instant::now());
        self.site.billet(&["host", "approve", &list, "--pod-pool=10.128.0.0/12,fd00:10:244::/64"])?;
        (0..count).try_for_each(|_| self.next().map(drop))?;
        Ok((start.elapsed().as_secs_f64() * 1000.0 / f64::from(count), nodes))
    }
}

pub fn few(kit: &Kit, lab: &Lab, baseline: &OnceLock<f64>) -> Result<Vec<Measure>> {
    let mut crowd = Crowd::gather(kit, lab)?;
    let each = crowd.enrol(100)?.0;
    baseline.get_or_init(|| each);
    ensure!(crowd.errors == 0, "{} calls failed", crowd.errors);
    Ok(vec![measure("enrol_per_host_100", each, "ms", None)])
}

pub fn many(kit: &Kit, lab: &Lab, baseline: f64) -> Result<Vec<Measure>> {
    const COUNT: u16 = 1000;
    let mut crowd = Crowd::gather(kit, lab)?;
    let (each, nodes) = crowd.enrol(COUNT)?;

    let mut delays = Vec::new();
    for number in COUNT + 1..=COUNT + LATECOMERS {
        let (file, ..) = crowd.switch_on(number)?;
        crowd.next()?;
        let start = Instant::now();
        crowd.site.kubectl(&["create", "--validate=false", "-f", &file])?;
        let Event::Enrolled(at) = crowd.next()? else { anyhow::bail!("a host went back to waiting") };
        delays.push((at - start).as_secs_f64());
    }
    delays.sort_by(f64::total_cmp);

    let site = &crowd.site;
    site.create_all(&nodes)?;
    let ranges = wait_for("every Node to have its ranges", 600, || {
        let ranges = site.kubectl(&words("get nodes -o jsonpath={.items[*].spec.podCIDRs[*]}"))?;
        Ok(Some(ranges).filter(|ranges| words(ranges).len() == usize::from(2 * COUNT)))
    })?;
    let duplicates = usize::from(2 * COUNT) - BTreeSet::from_iter(words(&ranges)).len();
    let errors = crowd.errors as usize + crowd.events.try_iter().count();
    Ok(vec![
        measure("enrol_per_host_1000", each, "ms", None),
        measure("enrol_per_host_ratio", each / baseline, "ratio", Some(1.5)),
        measure("enrol_errors", errors as f64, "count", Some(0.0)),
        measure("enrol_duplicate_ranges", duplicates as f64, "count", Some(0.0)),
        measure("enrol_server_peak", peak(site.server.as_ref().context("no server")?)?, "MiB", Some(100.0)),
        measure("approval_to_credentials", delays[delays.len() / 2], "s", Some(1.0)),
    ])
}
