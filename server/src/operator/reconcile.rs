//! What `billet reconcile` reads from a cluster, and writes to it.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail};
use billet_api::ops::Via;
use billet_api::release::signed::Keys;
use billet_api::version::{Variant, Version};
use kube::ResourceExt;
use kube::api::{Api, DynamicObject, ListParams, PostParams};
use serde_json::{Value, json};

use crate::client::{Cluster, discover, drain};
use crate::crds::fleet::{Fleet, KIND, NAME};
use crate::crds::objects::{self, ByName, Host, NodeFacts, Report};
use crate::crds::rollout::{Rollout, RolloutSpec};
use crate::now;
use crate::rules::drain::Loss;
use crate::rules::rollout::member::{Configs, Member, Objects};
use crate::rules::rollout::plan::Plan;

pub struct Snapshot {
    hosts: ByName<Host>,
    nodes: ByName<NodeFacts>,
    reports: ByName<Option<Report>>,
    configs: Configs,
    api_servers: Vec<Version>,
    losses: ByName<Vec<Loss>>,
}

async fn all<T>(
    cluster: &Cluster,
    api: Api<DynamicObject>,
    what: &str,
    read: fn(&DynamicObject) -> T,
) -> Result<ByName<T>> {
    let list = api.list(&ListParams::default()).await.map_err(cluster.failed(what))?;
    Ok(list.iter().map(|object| (object.name_any(), read(object))).collect())
}

impl Snapshot {
    pub async fn read(cluster: &Cluster) -> Result<Self> {
        let nodes = cluster.nodes().list(&ListParams::default()).await.map_err(cluster.failed("list Nodes"))?;
        Ok(Self {
            hosts: all(cluster, cluster.hosts(), "list Hosts", objects::host).await?,
            nodes: nodes.iter().map(|node| (node.name_any(), objects::node(node))).collect(),
            reports: all(cluster, cluster.reports(), "list HostReports", objects::report).await?,
            configs: all(cluster, cluster.host_configs(), "list HostConfigs", objects::host_config).await?,
            api_servers: discover::api_versions(cluster).await?,
            losses: ByName::new(),
        })
    }

    /// Where approved hosts have found `billet serve`.
    pub fn servers(&self) -> Vec<Via> {
        let reports =
            self.hosts.values().flatten().filter_map(|host| self.reports.get(&host.fingerprint().label())?.as_ref());
        let mut found: Vec<Via> = Vec::new();
        for via in reports.filter_map(|report| report.via.clone()) {
            found.extend((!found.contains(&via)).then_some(via));
        }
        found
    }

    /// The images that hosts run.
    pub fn variants(&self) -> BTreeSet<Variant> {
        let reports = self.hosts.values().flatten().filter_map(|host| self.reports.get(&host.fingerprint().label()));
        let updates = reports.flatten().filter_map(|report| report.update.as_ref());
        updates.map(|update| update.running.variant()).collect()
    }

    fn objects(&self) -> Objects<'_> {
        Objects { hosts: &self.hosts, nodes: &self.nodes, reports: &self.reports, configs: &self.configs }
    }

    fn members(&self, spec: &RolloutSpec) -> Vec<Member> {
        self.objects().members(spec, now(), |_, report| report.fault.is_some())
    }

    /// Finds out what drains would destroy, if the spec takes any.
    pub async fn read_pods(&mut self, cluster: &Cluster, spec: &RolloutSpec) -> Result<()> {
        if self.members(spec).iter().any(|member| member.needs_drain(spec)) {
            let what = "a plan shows what drains would destroy; `billet install` gives billet-releaser the right";
            self.losses = drain::all_losses(cluster).await.context(what)?;
        }
        Ok(())
    }

    pub fn plan(&self, spec: &RolloutSpec, keys: Option<&Keys>) -> Plan {
        let prune = self.objects().prunable();
        Plan::new(spec, &self.members(spec), keys, self.api_servers.clone(), prune, &self.losses)
    }
}

/// The cluster's Fleet, if it has one.
pub async fn declared(cluster: &Cluster) -> Result<Option<Fleet>> {
    let object = cluster.fleets().get_opt(NAME).await.map_err(cluster.failed("read the Fleet"))?;
    Ok(object.map(|object| Fleet::from_spec("the cluster's Fleet", &object.data["spec"])).transpose()?)
}

pub async fn rollout(cluster: &Cluster) -> Result<Option<Rollout>> {
    let object = cluster.rollouts().get_opt(NAME).await.map_err(cluster.failed("read the Rollout"))?;
    object.map(|object| Rollout::read(&object).map_err(|cause| anyhow!(cause))).transpose()
}

pub async fn declare(cluster: &Cluster, spec: Value) -> Result<()> {
    put(cluster, cluster.fleets(), KIND, spec).await
}

pub async fn give(cluster: &Cluster, spec: &RolloutSpec) -> Result<()> {
    put(cluster, cluster.rollouts(), "Rollout", json!(spec)).await
}

/// Replaces the whole `spec`, unless it is the same.
async fn put(cluster: &Cluster, api: Api<DynamicObject>, kind: &str, spec: Value) -> Result<()> {
    let what = format!("write the {kind}");
    for _ in 0..10 {
        let written = match api.get_opt(NAME).await.map_err(cluster.failed(&what))? {
            Some(object) if object.data["spec"] == spec => return Ok(()),
            Some(mut object) => {
                object.data["spec"] = spec.clone();
                api.replace(NAME, &PostParams::default(), &object).await
            }
            None => {
                let object =
                    json!({ "apiVersion": "billet.dev/v1", "kind": kind, "metadata": { "name": NAME }, "spec": spec });
                api.create(&PostParams::default(), &serde_json::from_value(object)?).await
            }
        };
        match written {
            // The controller has written its status meanwhile.
            Err(kube::Error::Api(status)) if status.code == 409 => {}
            result => return result.map(drop).map_err(cluster.failed(&what)),
        }
    }
    bail!("cannot {what}: it keeps changing")
}
