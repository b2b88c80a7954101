//! A simulated fleet under a real server and control plane: a bad release and then a good one, while hosts lose their
//! power and the server is restarted.

mod host;
mod witness;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use billet_api::config::Source;
use billet_api::release::update;
use billet_qemu::{Lab, Process, output, wait_for};
use serde_json::json;
use tokio::sync::watch::Sender;

use self::host::{BAD, Member};
use self::witness::{CONTROL_PLANE, Witness};
use crate::support::crowd::Tasks;
use crate::support::{Kit, Plan, Simulated, Site};

const HOSTS: u16 = 1000;
const FIRST: &str = "1.0.0";
const GOOD: &str = "2.0.1";
/// The chances, in each second, that a worker or a member of etcd loses its power, and that the server is restarted.
const OUTAGE: f64 = 1.0 / 15.0;
const MEMBER_OUTAGE: f64 = 1.0 / 90.0;
const RESTART: f64 = 1.0 / 150.0;

struct Stage<'a> {
    site: &'a Site<'a>,
    witness: Arc<Witness>,
    /// The control plane's first.
    switches: Vec<Sender<bool>>,
    /// Hosts that are off, with when their power comes back.
    outages: Vec<(usize, Instant)>,
    server: Option<Process>,
    random: fastrand::Rng,
    power_cuts: usize,
    server_restarts: usize,
}

fn name_of(number: u16) -> String {
    let group = if number < 3 { CONTROL_PLANE } else { ["a", "b"][usize::from(number % 2)] };
    format!("{group}{number}")
}

impl Stage<'_> {
    fn serve(&mut self) -> Result<()> {
        self.server = None;
        let name = format!("billet-serve-{}", self.server_restarts);
        self.server = Some(self.site.replica(&name, &["--releases", "releases"])?);
        Ok(())
    }

    fn gather(&mut self, tasks: &Tasks) -> Result<()> {
        let (site, names) = (self.site, Vec::from_iter((0..HOSTS).map(name_of)));
        let hosts = names.iter().map(|name| Simulated::new(site, name)).collect::<Result<Vec<Simulated>>>()?;
        output(site.command(&[]).args(site.approval_of(hosts.iter().zip(names.iter().map(|name| &name[..1])))?))?;
        let lease = |name: &String| {
            let metadata = json!({ "name": name, "namespace": "kube-node-lease" });
            let spec = json!({ "leaseDurationSeconds": 40 });
            json!({ "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec })
        };
        site.create_all(&Vec::from_iter(hosts.iter().map(Simulated::node).chain(names.iter().map(lease))))?;

        let keys = Source::parse("site", site.config.as_bytes())?.config().update.keys.clone();
        let fragile = self.random.u16(3..HOSTS - 1);
        for ((number, host), name) in (0..).zip(hosts).zip(&names) {
            let report = update::Report { keys: keys.clone(), ..Simulated::running(FIRST)? };
            let (switch, random, witness) = (Sender::new(true), self.random.fork(), self.witness.clone());
            witness.note_kept(name, FIRST);
            let member = Member { host, number, report, is_fragile: number == fragile, retry: 0, random, witness };
            tasks.spawn(member.live(switch.subscribe()));
            self.switches.push(switch);
        }
        let has_called = |entry: &serde_json::Value| entry["release"] == FIRST && entry["ready"] == true;
        wait_for("every host to call", 300, || Ok(site.hosts()?.iter().all(has_called).then_some(())))
    }

    /// One second's worth. The last host is left alone, and so is etcd while a member is down.
    fn meddle(&mut self) -> Result<()> {
        for (host, _) in self.outages.extract_if(.., |(_, until)| *until < Instant::now()) {
            self.switches[host].send_replace(true);
        }
        let is_etcd_whole = self.witness.members_down().borrow().is_empty();
        for (chance, hosts) in [(OUTAGE, 3..self.switches.len() - 1), (MEMBER_OUTAGE, 0..3)] {
            if self.random.f64() < chance && (hosts.start > 0 || is_etcd_whole) {
                let (host, seconds) = (self.random.usize(hosts), self.random.u64(5..70));
                self.switches[host].send_replace(false);
                self.outages.push((host, Instant::now() + Duration::from_secs(seconds)));
                self.power_cuts += 1;
            }
        }
        if self.random.f64() < RESTART {
            self.server_restarts += 1;
            self.serve()?;
        }
        std::thread::sleep(Duration::from_secs(1));
        Ok(())
    }

    /// Returns whether `billet reconcile` has succeeded, and its last line.
    fn roll_out(&mut self, release: &str) -> Result<(bool, String)> {
        let site = self.site;
        let workers = ["a", "b"].map(|name| json!({ "name": name, "maxUnavailable": self.witness.limit }));
        let groups = json!([{ "name": CONTROL_PLANE, "controlPlane": true }, workers[0], workers[1]]);
        let folder = site.lab.path("releases").display().to_string();
        let flags = ["--yes", "--retry", "--releases", &folder];
        let mut reconcile = site.reconcile(&json!({ "release": release, "groups": groups }), &flags)?;
        let (is_done, said) = std::thread::scope(|scope| {
            let operator = scope.spawn(|| site.to_its_end("reconcile", &mut reconcile, 2400));
            while !operator.is_finished() {
                self.meddle()?;
            }
            operator.join().expect("an operator does not panic")
        })?;
        let last = said.lines().last().unwrap_or_default();
        println!("  {}", billet_api::text::brief(last, 150));
        self.witness.check().map(|()| (is_done, last.into()))
    }

    fn behind(&self) -> usize {
        self.witness.truth().releases.values().filter(|release| *release != GOOD).count()
    }
}

pub fn rollout(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::with(kit, lab, &Plan { pods: "", ..Plan::DUAL })?;
    site.open_shop()?;
    for release in [BAD, GOOD] {
        site.publish(release, "", &[])?;
    }
    site.server = None;
    let (tasks, witness) = (Tasks::start()?, Arc::new(Witness::new(&site, usize::from(HOSTS) / 4)?));
    let mut stage = Stage {
        site: &site,
        witness: witness.clone(),
        switches: Vec::new(),
        outages: Vec::new(),
        server: None,
        random: crate::support::seeded()?,
        power_cuts: 0,
        server_restarts: 0,
    };
    stage.serve()?;
    stage.gather(&tasks)?;
    let watcher = witness.clone();
    tasks.spawn(async move { watcher.watch().await });
    let absent = stage.switches[usize::from(HOSTS) - 1].clone();
    absent.send_replace(false);

    let (is_done, said) = stage.roll_out(BAD)?;
    ensure!(!is_done && said.contains("has gone back from 2.0.0") && witness.truth().trials == 1, "{said}");
    // The fragile host stops it, and so may a long outage.
    for _ in 0..8 {
        let (is_done, said) = stage.roll_out(GOOD)?;
        ensure!(!is_done, "a host is off, and it says: {said}");
        if stage.behind() == 1 && said.contains("left behind") {
            break;
        }
    }
    ensure!(stage.behind() == 1, "{} hosts are behind", stage.behind());
    absent.send_replace(true);
    wait_for("the last host to catch up", 600, || {
        stage.meddle().and_then(|()| witness.check())?;
        Ok((witness.truth().times_done > 0).then_some(()))
    })?;
    let (outages, restarts, truth) = (stage.power_cuts, stage.server_restarts, witness.truth());
    println!(
        "  {} trials, {outages} outages, {restarts} restarts, at most {} cordoned",
        truth.trials, truth.most_cordoned
    );
    ensure!(outages > 0 && restarts > 0 && truth.most_cordoned > 1, "this seed has tried too little");
    drop(truth);
    witness.check()
}
