//! Knows how each host truly stands, watches the API server, and notes each promise that a rollout breaks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use billet_api::config::{Certificates, Endpoint};
use billet_qemu::control_plane::ADDRESS;
use billet_wire::{ApiServer, Proof};
use serde_json::Value;
use tokio::sync::watch::{Receiver, Sender};

use crate::support::Site;

/// A host's group is the first letter of its name.
pub const CONTROL_PLANE: &str = "c";
/// No rollout can know of a member that has gone down more lately than this.
const NOTICE: Duration = Duration::from_secs(3);
const FOR_EVER: Duration = Duration::from_secs(7200);

#[derive(Default)]
pub struct Truth {
    /// What each host runs for good.
    pub releases: BTreeMap<String, String>,
    on_trial: BTreeSet<String>,
    cordoned: BTreeSet<String>,
    pub most_cordoned: usize,
    pub trials: usize,
    pub times_done: usize,
    broken: Vec<String>,
}

pub struct Witness {
    /// The most workers of one group that may be out.
    pub limit: usize,
    truth: Mutex<Truth>,
    /// The members of etcd that are down, and since when.
    down: Sender<BTreeMap<String, Instant>>,
    api: (Endpoint, Certificates, Proof),
}

fn in_group_of(name: &str, all: &BTreeSet<String>) -> usize {
    all.iter().filter(|other| other[..1] == name[..1]).count()
}

impl Witness {
    pub fn new(site: &Site, limit: usize) -> Result<Self> {
        let server = format!("https://{ADDRESS}").parse().map_err(anyhow::Error::msg)?;
        let authorities = std::fs::read_to_string(site.lab.path("ca.crt"))?.parse().map_err(anyhow::Error::msg)?;
        let proof = Proof::Certificate(site.cluster.issue("witness", "system:masters", &[])?);
        Ok(Self { limit, truth: Mutex::default(), down: Sender::default(), api: (server, authorities, proof) })
    }

    pub fn truth(&self) -> MutexGuard<'_, Truth> {
        self.truth.lock().expect("no witness panics")
    }

    pub fn check(&self) -> Result<()> {
        let broken = self.truth().broken.join("\n");
        ensure!(broken.is_empty(), "{broken}");
        Ok(())
    }

    pub async fn connect(&self) -> Result<ApiServer> {
        Ok(ApiServer::connect(&self.api.0, &self.api.1, &self.api.2).await?)
    }

    pub fn members_down(&self) -> Receiver<BTreeMap<String, Instant>> {
        self.down.subscribe()
    }

    pub fn note_up(&self, name: &str, is_up: bool) {
        if name.starts_with(CONTROL_PLANE) {
            self.down.send_modify(|down| {
                _ = if is_up { down.remove(name) } else { down.insert(name.into(), Instant::now()) }
            });
        }
    }

    pub fn note_kept(&self, name: &str, release: &str) {
        let mut truth = self.truth();
        truth.on_trial.remove(name);
        truth.releases.insert(name.into(), release.into());
    }

    fn limit_for(&self, name: &str) -> usize {
        if name.starts_with(CONTROL_PLANE) { 1 } else { self.limit }
    }

    /// The host has been told to boot a new release.
    pub async fn note_restart(&self, name: &str) -> Result<()> {
        let down = self.down.borrow().iter().find(|(_, since)| since.elapsed() > NOTICE).map(|(name, _)| name.clone());
        let mut api = self.connect().await?;
        let node = api.get(&format!("/api/v1/nodes/{name}")).await?.next(FOR_EVER).await?;
        let node: Value = serde_json::from_slice(&node.context("there is no Node")?)?;
        let mut truth = self.truth();
        truth.trials += 1;
        truth.on_trial.insert(name.into());
        if node["spec"]["unschedulable"] != true {
            truth.broken.push(format!("{name} restarts, and is not cordoned"));
        } else if in_group_of(name, &truth.on_trial) > self.limit_for(name) {
            truth.broken.push(format!("{name} restarts, and too many of its group are on trial"));
        } else if let Some(other) = down.filter(|_| name.starts_with(CONTROL_PLANE)) {
            truth.broken.push(format!("{name} restarts while {other} is down, which costs etcd its quorum"));
        }
        Ok(())
    }

    fn note_node(&self, node: &Value) {
        let (mut truth, name) = (self.truth(), node["metadata"]["name"].as_str().unwrap_or_default());
        if node["spec"]["unschedulable"] != true {
            truth.cordoned.remove(name);
        } else if truth.cordoned.insert(name.into()) {
            let count = in_group_of(name, &truth.cordoned);
            truth.most_cordoned = truth.most_cordoned.max(count);
            if count > self.limit_for(name) {
                truth.broken.push(format!("with {name}, {count} of its group are cordoned"));
            }
        }
    }

    fn note_rollout(&self, rollout: &Value) {
        let status = &rollout["status"];
        if status["phase"] == "Done" && status["observedGeneration"] == rollout["metadata"]["generation"] {
            let (mut truth, target) = (self.truth(), &rollout["spec"]["target"]["release"]);
            let behind = truth.releases.iter().find(|(_, release)| *target != **release).map(|(name, _)| name.clone());
            truth.broken.extend(behind.map(|name| format!("the rollout is Done, and {name} is behind")));
            truth.times_done += 1;
        }
    }

    async fn follow(&self, path: &str, note: fn(&Self, &Value)) -> Result<()> {
        let mut api = self.connect().await?;
        let mut events = api.get(&format!("{path}?watch=1&timeoutSeconds={}", FOR_EVER.as_secs())).await?;
        while let Some(line) = events.next(FOR_EVER).await? {
            note(self, &serde_json::from_slice::<Value>(&line)?["object"]);
        }
        Ok(())
    }

    pub async fn watch(&self) {
        let ended = tokio::select! {
            ended = self.follow("/api/v1/nodes", Self::note_node) => ended,
            ended = self.follow("/apis/billet.dev/v1/namespaces/kops-system/rollouts", Self::note_rollout) => ended,
        };
        self.truth().broken.push(format!("a watch has ended: {ended:?}"));
    }
}
