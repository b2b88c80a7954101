//! The leader's work on the Rollout: observe, decide, write the state, and only then do what the state says.

mod leases;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use billet_api::identity::record::NAMESPACE;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams};
use serde_json::json;
use tokio::time::{sleep, timeout};

use self::leases::Leases;
use crate::client::view::View;
use crate::client::{Cluster, discover, drain};
use crate::crds::fleet::{Check, NAME};
use crate::crds::rollout::{Phase, Rollout, RolloutSpec, State, Step, Turn};
use crate::now;
use crate::rules::drain::Outcome;
use crate::rules::rollout::member::{Member, Objects, config_name};
use crate::rules::rollout::step;
use crate::rules::rollout::world::World;

const TICK: Duration = Duration::from_secs(1);
/// While no host is having its turn.
const IDLE_TICK: Duration = Duration::from_secs(5);
const DEADLINE: Duration = Duration::from_secs(60);
const CHECK_DEADLINE: Duration = Duration::from_secs(10);

struct Runner<'a> {
    cluster: &'a Cluster,
    view: &'a View,
    watching_since: u64,
    undrained: BTreeMap<String, Outcome>,
    leases: &'a Leases,
}

/// Never returns.
pub async fn run(cluster: &Cluster, view: &View) {
    let leases = Leases::default();
    let runner = Runner { cluster, view, watching_since: now(), undrained: BTreeMap::new(), leases: &leases };
    tokio::join!(tick_for_ever(runner), leases.poll(cluster));
}

async fn tick_for_ever(mut runner: Runner<'_>) {
    let mut told = None;
    loop {
        let fault =
            timeout(DEADLINE, runner.tick()).await.ok().context("the API server does not answer").flatten().err();
        let fault = fault.map(|error| format!("{error:#}"));
        if let Some(cause) = fault.as_ref().filter(|_| fault != told) {
            tracing::warn!("the rollout waits: {cause}");
        }
        runner.watching_since = if fault.is_some() { now() } else { runner.watching_since };
        told = fault;
        let is_busy = runner.view.rollout().is_some_and(|rollout| !rollout.is_seen || !rollout.state.turns.is_empty());
        sleep(if is_busy { TICK } else { IDLE_TICK }).await;
    }
}

impl Runner<'_> {
    /// Asks nobody.
    fn observe(&self, Rollout { spec, state, .. }: &Rollout) -> (Vec<Member>, Vec<String>, World) {
        let View { hosts, nodes, reports, configs, .. } = self.view;
        let objects =
            Objects { hosts: &hosts.lock(), nodes: &nodes.lock(), reports: &reports.lock(), configs: &configs.lock() };
        let prunable = objects.prunable();
        let world = World {
            now: now(),
            watching_since: self.watching_since,
            api_servers: Err(String::new()),
            failing_checks: BTreeMap::new(),
            undrained: self.undrained.clone(),
            heartbeats: self.leases.heartbeats(),
            etcd_pods: Err(String::new()),
            has_prunable: !prunable.is_empty(),
        };
        (objects.members(spec, now(), |name, _| state.turns.contains_key(name)), prunable, world)
    }

    async fn tick(&mut self) -> Result<()> {
        let Some(known) = self.view.rollouts.lock().get(NAME).cloned() else { return Ok(()) };
        let known = known.map_err(|cause| anyhow!(cause))?;
        let (members, _, world) = self.observe(&known);
        self.leases.follow(step::watched(&known.state, &members));
        let is_at_rest = known.is_seen && known.state.is_at_rest();
        if is_at_rest && step::next(&known.spec, &known.state, &members, &world) == known.state {
            return Ok(());
        }

        let api = self.cluster.rollouts();
        let Some(mut object) = api.get_opt(NAME).await.map_err(self.cluster.failed("read the Rollout"))? else {
            return Ok(());
        };
        let rollout = Rollout::read(&object).map_err(|cause| anyhow!(cause))?;
        let api_servers = discover::ready_api_versions(self.cluster).await.map_err(|error| format!("{error:#}"));
        let failing_checks = self.failing_checks(&rollout.spec).await;
        let has_control_plane = members.iter().any(|member| member.is_control_plane);
        let etcd_pods = if has_control_plane { self.etcd_pods().await } else { Ok(BTreeMap::new()) };
        let (members, prunable, world) = self.observe(&rollout);
        let world = World { api_servers, failing_checks, etcd_pods, ..world };
        let state = step::next(&rollout.spec, &rollout.state, &members, &world);
        let state = State { observed_generation: object.metadata.generation.unwrap_or(0), ..state };
        if state != rollout.state {
            object.data["status"] = json!(state);
            match api.replace_status(NAME, &PostParams::default(), &object).await {
                // The spec has changed, or another replica leads.
                Err(kube::Error::Api(status)) if status.code == 409 => return Ok(()),
                result => result.map_err(self.cluster.failed("write the Rollout's status"))?,
            };
            state.news_since(&rollout.state).iter().for_each(|line| tracing::info!("rollout: {line}"));
        }

        self.undrained.clear();
        for (member, turn) in members.iter().filter_map(|member| Some((member, state.turns.get(&member.name)?))) {
            self.act(&rollout.spec, member, turn).await?;
        }
        for name in prunable.iter().filter(|_| state.phase == Phase::Pruning) {
            match self.cluster.host_configs().delete(name, &DeleteParams::default()).await {
                Err(kube::Error::Api(status)) if status.code == 404 => {}
                result => drop(result.map_err(self.cluster.failed("delete a HostConfig"))?),
            }
        }
        Ok(())
    }

    /// kubeadm, which also writes the static pods of Billet's own control planes, gives them this label.
    async fn etcd_pods(&self) -> Result<BTreeMap<String, bool>, String> {
        let api = Api::<Pod>::namespaced(self.cluster.client.clone(), "kube-system");
        let listed = api.list(&ListParams::default().labels("component=etcd")).await;
        let readiness = |pod: Pod| {
            let conditions = pod.status.and_then(|status| status.conditions).unwrap_or_default();
            let is_ready = conditions.iter().any(|condition| condition.type_ == "Ready" && condition.status == "True");
            Some((pod.spec?.node_name?, is_ready && pod.metadata.deletion_timestamp.is_none()))
        };
        let pods = listed.map_err(|error| self.cluster.failed("list them")(error).to_string())?;
        Ok(pods.into_iter().filter_map(readiness).collect())
    }

    async fn failing_checks(&self, spec: &RolloutSpec) -> BTreeMap<String, String> {
        let ask = async |check: &Check| {
            let request = hyper::Request::get(&check.path).body(Vec::new()).map_err(|error| error.to_string())?;
            match timeout(CHECK_DEADLINE, self.cluster.client.request_text(request)).await {
                Ok(Ok(answer)) => check.judge(&answer),
                Ok(Err(kube::Error::Api(status))) if status.code == 403 => Err("billet-server may not read it".into()),
                Ok(Err(kube::Error::Api(status))) => Err(format!("it answers with status {}", status.code)),
                _ => Err("it does not answer".into()),
            }
        };
        let checks = spec.fleet.groups.iter().filter_map(|group| Some((&group.name, group.check.as_ref()?)));
        let asked = checks
            .map(async |(name, check)| Some((name.clone(), format!("{}: {}", check.path, ask(check).await.err()?))));
        futures_util::future::join_all(asked).await.into_iter().flatten().collect()
    }

    /// Doing any of this twice does no harm.
    async fn act(&mut self, spec: &RolloutSpec, member: &Member, turn: &Turn) -> Result<()> {
        let (cluster, name) = (self.cluster, &member.name);
        match turn.step {
            Step::Drain => {
                if member.node.is_some() && !member.is_cordoned() {
                    cluster.nodes().cordon(name).await.map_err(cluster.failed("cordon a Node"))?;
                }
                let outcome = if member.node.is_some() && member.settings(spec).drain {
                    let evicted = drain::evict(cluster, name, member.allowed(spec), turn.was_ready).await;
                    evicted.unwrap_or_else(|error| Outcome::Waiting(format!("{error:#}")))
                } else {
                    Outcome::Drained
                };
                self.undrained.insert(name.clone(), outcome);
            }
            Step::Configure => self.configure(member, &member.declared_config).await?,
            Step::Unconfigure => self.configure(member, &turn.config_before).await?,
            Step::Uncordon if !turn.was_cordoned && member.is_cordoned() => {
                cluster.nodes().uncordon(name).await.map_err(cluster.failed("uncordon a Node"))?;
            }
            _ => {}
        }
        Ok(())
    }

    async fn configure(&self, member: &Member, text: &str) -> Result<()> {
        if member.config != text {
            let name = config_name(&member.name);
            let object: DynamicObject = serde_json::from_value(json!({
                "apiVersion": "billet.dev/v1",
                "kind": "HostConfig",
                "metadata": { "name": name, "namespace": NAMESPACE },
                "spec": { "host": member.name, "config": text },
            }))?;
            let (api, params) = (self.cluster.host_configs(), PatchParams::apply("billet-serve").force());
            api.patch(&name, &params, &Patch::Apply(object))
                .await
                .map_err(self.cluster.failed("write a HostConfig"))?;
        }
        Ok(())
    }
}
