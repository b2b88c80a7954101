//! The Cluster API provider: a Machine claims a Host from a pool, and gives it back. It runs on the replica that
//! leads, once the CRDs are there.
//!
//! A claim is a HostConfig that is named for its host, so the API server lets only one Machine create it. The Machine
//! notes the host on itself first, so it never holds two. When the Machine is deleted, the same HostConfig becomes a
//! release that names the claim, and stays until the next claim.

mod control_plane;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::net::IpAddr;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use billet_api::config::host_config::{self, HostConfig, Scope};
use billet_api::labels::POOL_LABEL;
use billet_api::text;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams, PostParams};
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use tokio::time::sleep;

use crate::client::mirror::{Mirror, Source};
use crate::client::view::View;
use crate::client::{Cluster, drain};
use crate::crds::capi::{Address, BilletCluster, BilletConfig, BilletControlPlane, BilletMachine, NAMESPACE, Status};
use crate::now;
use crate::rules::capi::{self, Claimant, PoolHost, Step};
use crate::rules::claim::Claims;

const GROUP: &str = "cluster.x-k8s.io";
const CLUSTER_LABEL: &str = "cluster.x-k8s.io/cluster-name";
const HOST_ANNOTATION: &str = "billet.dev/host";
const FINALIZER: &str = "billet.dev/claim";
/// Of a claim, and of the release that takes its place. It sorts before the operator's own HostConfigs for that host,
/// which therefore win.
const PREFIX: &str = "0-machine.";
const TICK: Duration = Duration::from_secs(1);
/// Between looks for the CRDs, and after a failure.
const PAUSE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Provider {
    mirrors: OnceCell<Mirrors>,
    /// Apart, since an installation from the first release lacks this kind.
    control_planes: OnceCell<Mirror<BilletControlPlane>>,
}

/// What counts of Cluster API's own Cluster.
#[derive(Clone, PartialEq)]
struct CoreCluster {
    is_paused: bool,
    /// Whether a Machine of it is deleted with no drain, though the Cluster goes on.
    skips_drain: bool,
}

#[derive(Clone, PartialEq)]
struct CoreMachine {
    bootstrap_secret: Option<String>,
    /// The Node that Cluster API deletes along with it, after the BilletMachine has gone.
    node: Option<String>,
}

struct Mirrors {
    core_clusters: Mirror<CoreCluster>,
    owners: Mirror<CoreMachine>,
    clusters: Mirror<BilletCluster>,
    configs: Mirror<BilletConfig>,
    machines: Mirror<BilletMachine>,
}

struct Round<'a> {
    cluster: &'a Cluster,
    view: &'a View,
    mirrors: &'a Mirrors,
    /// Since when the API server has answered without a break, in Unix seconds.
    since: u64,
}

trait Kind: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + DeserializeOwned + Debug {
    fn api(cluster: &Cluster) -> Api<Self> {
        Api::namespaced(cluster.client.clone(), NAMESPACE)
    }

    /// The name of the object of Cluster API that has adopted it.
    fn owner(&self, kind: &str) -> Option<String> {
        let mut owners = self.meta().owner_references.iter().flatten();
        owners.find(|owner| owner.kind == kind && owner.api_version.starts_with(GROUP)).map(|owner| owner.name.clone())
    }
}

impl<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + DeserializeOwned + Debug> Kind for K {}

async fn own<K: Kind + PartialEq + Send + 'static>(cluster: &Cluster) -> Result<Mirror<K>> {
    let source = Source { api: K::api(cluster), kind: "the provider's kinds", only: None, read: K::clone };
    Mirror::start(cluster, source, |_, _, _| {}).await
}

impl Mirrors {
    async fn start(cluster: &Cluster) -> Result<Self> {
        // Nothing is watched before all can be, because a watch never ends.
        let one = ListParams::default().limit(1);
        BilletMachine::api(cluster).list(&one).await?;
        BilletConfig::api(cluster).list(&one).await?;
        let groups = cluster.client.list_api_groups().await?.groups;
        let version = groups.into_iter().find(|group| group.name == GROUP).and_then(|group| group.preferred_version);
        let version = version.context("Cluster API is not installed")?.version;
        let [clusters, machines] = ["Cluster", "Machine"].map(|kind| {
            let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, &version, kind));
            Api::<DynamicObject>::namespaced_with(cluster.client.clone(), NAMESPACE, &resource)
        });
        machines.list(&one).await?;
        let read = |cluster: &DynamicObject| CoreCluster {
            is_paused: cluster.data["spec"]["paused"] == true,
            skips_drain: cluster.data["spec"]["controlPlaneRef"].is_null()
                && cluster.metadata.deletion_timestamp.is_none(),
        };
        let clusters = Source { api: clusters, kind: "Clusters", only: None, read };
        let read = |machine: &DynamicObject| CoreMachine {
            bootstrap_secret: machine.data["spec"]["bootstrap"]["dataSecretName"].as_str().map(Into::into),
            node: machine.data["status"]["nodeRef"]["name"].as_str().map(Into::into),
        };
        let owners = Source { api: machines, kind: "Machines", only: None, read };
        Ok(Self {
            core_clusters: Mirror::start(cluster, clusters, |_, _, _| {}).await?,
            owners: Mirror::start(cluster, owners, |_, _, _| {}).await?,
            clusters: own(cluster).await?,
            configs: own(cluster).await?,
            machines: own(cluster).await?,
        })
    }
}

impl Provider {
    /// Never returns.
    pub async fn run(&self, cluster: &Cluster, view: &View) {
        let mut since = now();
        let mirrors = loop {
            match self.mirrors.get_or_try_init(|| Mirrors::start(cluster)).await {
                Ok(mirrors) => break mirrors,
                Err(_) => sleep(PAUSE).await,
            }
        };
        tracing::info!("serving the Machines of {NAMESPACE}");
        let mut looked = 0;
        loop {
            if view.outage.load(Ordering::Relaxed) {
                since = now();
            }
            let round = Round { cluster, view, mirrors, since };
            let mut faults = round.run().await;
            if now().abs_diff(looked) >= PAUSE.as_secs() {
                faults.extend(round.control_planes(&self.control_planes).await);
                looked = now();
            }
            faults.iter().for_each(|fault| tracing::warn!("{}", text::brief(&format!("{fault:#}"), 400)));
            sleep(if faults.is_empty() { TICK } else { PAUSE }).await;
        }
    }
}

/// A conflict means that the watch has news, which the next round will have.
fn settled<T>(result: kube::Result<T>) -> kube::Result<()> {
    match result {
        Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => Ok(()),
        result => result.map(drop),
    }
}

/// The status with its Ready condition, which is true if the `reason` is "Ready".
fn conditioned(mut status: Status, generation: Option<i64>, reason: &str, message: &str) -> Status {
    let value = if reason == "Ready" { "True" } else { "False" };
    let since = status.conditions.pop().filter(|old| old.status == value).map(|old| old.last_transition_time);
    status.conditions = vec![Condition {
        type_: "Ready".into(),
        status: value.into(),
        reason: reason.into(),
        message: text::brief(message, 400),
        observed_generation: generation,
        last_transition_time: since.unwrap_or_else(|| Time(jiff::Timestamp::now())),
    }];
    // Cluster API takes this for a thing that has happened, not for a state.
    status.ready |= reason == "Ready";
    status
}

impl Round<'_> {
    async fn run(&self) -> Vec<anyhow::Error> {
        let mut outcomes = Vec::new();
        for cluster in self.unpaused(&self.mirrors.clusters) {
            outcomes.push(self.cluster(&cluster).await.with_context(|| cluster.name_any()));
        }
        for config in self.unpaused(&self.mirrors.configs) {
            outcomes.push(self.config(&config).await.with_context(|| config.name_any()));
        }
        let (machines, pool) = (self.unpaused(&self.mirrors.machines), self.pool());
        let noted = |machine: &BilletMachine| machine.annotations().get(HOST_ANNOTATION).cloned();
        let mut wanted: Vec<String> = self.mirrors.machines.lock().values().filter_map(noted).collect();
        wanted.extend(self.mirrors.owners.lock().values().filter_map(|machine| machine.node.clone()));
        for machine in machines {
            outcomes.push(self.machine(&machine, &pool, &mut wanted).await.with_context(|| machine.name_any()));
        }
        outcomes.into_iter().filter_map(Result::err).collect()
    }

    fn core_cluster<K: Kind>(&self, object: &K) -> Option<CoreCluster> {
        let name = object.labels().get(CLUSTER_LABEL).cloned().or_else(|| object.owner("Cluster"))?;
        self.mirrors.core_clusters.lock().get(&name).cloned()
    }

    fn unpaused<K: Kind + PartialEq + Send + 'static>(&self, mirror: &Mirror<K>) -> Vec<K> {
        let is_paused = |object: &K| {
            object.annotations().contains_key("cluster.x-k8s.io/paused")
                || self.core_cluster(object).is_some_and(|cluster| cluster.is_paused)
        };
        mirror.lock().values().filter(|object| !is_paused(object)).cloned().collect()
    }

    /// With the Hosts that were claimed and have left their pool or the cluster since.
    fn pool(&self) -> BTreeMap<String, PoolHost> {
        let mut pool = BTreeMap::<String, PoolHost>::new();
        let mut by_host = BTreeMap::<String, Vec<HostConfig>>::new();
        for config in self.view.configs.lock().values().flatten() {
            if let Scope::Host(name) = &config.scope
                && (config.claim.is_some() || config.released.is_some())
            {
                by_host.entry(name.clone()).or_default().push(config.clone());
            }
        }
        for (name, configs) in by_host {
            let Claims { assigned, released } = Claims::of(configs.iter(), &name);
            pool.insert(name, PoolHost { claim: assigned, released, ..PoolHost::default() });
        }
        self.view.with_names(|names| {
            // A release outlasts its claim, and does not keep a Host in the pool.
            let is_in_pool =
                |name: &str| matches!(names.hosts.get(name), Some(Ok(host)) if host.labels.contains_key(POOL_LABEL));
            pool.retain(|name, host| host.claim.is_some() || is_in_pool(name));
            let reports = self.view.reports.lock();
            for (name, host) in names.hosts.iter().filter_map(|(name, host)| Some((name, host.as_ref().ok()?))) {
                if is_in_pool(name) || pool.contains_key(name) {
                    let report = reports.get(&host.fingerprint().label()).and_then(Option::as_ref);
                    let entry = pool.entry(name.clone()).or_default();
                    entry.labels.clone_from(&host.labels);
                    entry.is_idle = report
                        .is_some_and(|report| report.idle && capi::is_recent(report.last_seen, self.since, now()));
                    entry.holds = report.and_then(|report| report.claim.clone());
                    // A Node may be left over from the claim before.
                    entry.is_ready = !report.is_some_and(|report| report.idle)
                        && names.nodes.get(name).is_some_and(|node| node.ready);
                }
            }
        });
        pool
    }

    /// Fails on an object that has changed since it was read.
    async fn patch<K: Kind>(&self, object: &K, mut patch: Value) -> Result<()> {
        patch["metadata"]["resourceVersion"] = json!(object.resource_version());
        Ok(settled(
            K::api(self.cluster).patch(&object.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await,
        )?)
    }

    async fn set_status<K: Kind>(&self, object: &K, old: &Option<Status>, new: Status) -> Result<()> {
        if old.as_ref() != Some(&new) {
            let patch = json!({ "metadata": { "resourceVersion": object.resource_version() }, "status": new });
            settled(
                K::api(self.cluster)
                    .patch_status(&object.name_any(), &PatchParams::default(), &Patch::Merge(patch))
                    .await,
            )?;
        }
        Ok(())
    }

    async fn cluster(&self, cluster: &BilletCluster) -> Result<()> {
        if cluster.owner("Cluster").is_none() || cluster.labels().contains_key("cluster.x-k8s.io/managed-by") {
            return Ok(());
        } else if cluster.spec.control_plane_endpoint.is_none() {
            let server = self.view.info.borrow().api_server.clone().context("set spec.controlPlaneEndpoint")?;
            let endpoint = json!({ "host": server.host(), "port": server.port });
            return self.patch(cluster, json!({ "spec": { "controlPlaneEndpoint": endpoint } })).await;
        }
        let mut status =
            conditioned(cluster.status.clone().unwrap_or_default(), cluster.metadata.generation, "Ready", "");
        status.initialization.provisioned = Some(true);
        self.set_status(cluster, &cluster.status, status).await
    }

    async fn config(&self, config: &BilletConfig) -> Result<()> {
        let (old, name) = (config.status.clone().unwrap_or_default(), config.name_any());
        if old.ready || config.owner("Machine").is_none() {
            return Ok(());
        }
        let text = config.spec.config.as_deref().unwrap_or("version = 1");
        let status = match capi::check_config("spec.config", text) {
            Err(error) => conditioned(old, config.metadata.generation, "InvalidConfig", &error.to_string()),
            Ok(source) => {
                let labels = json!({ CLUSTER_LABEL: config.labels().get(CLUSTER_LABEL) });
                let secret = serde_json::from_value(json!({
                    "metadata": { "name": name, "labels": labels, "ownerReferences": [config.controller_owner_ref(&())] },
                    "type": "cluster.x-k8s.io/secret",
                    "stringData": { "value": source.to_text() },
                }))?;
                settled(Secret::api(self.cluster).create(&PostParams::default(), &secret).await)?;
                let mut status = conditioned(old, config.metadata.generation, "Ready", "");
                (status.data_secret_name, status.initialization.data_secret_created) = (Some(name), Some(true));
                status
            }
        };
        self.set_status(config, &config.status, status).await
    }

    async fn machine(
        &self,
        machine: &BilletMachine,
        pool: &BTreeMap<String, PoolHost>,
        wanted: &mut Vec<String>,
    ) -> Result<()> {
        let owner = machine.owner("Machine").and_then(|owner| self.mirrors.owners.lock().get(&owner).cloned());
        let secret = owner.and_then(|owner| owner.bootstrap_secret);
        let deleted = machine.metadata.deletion_timestamp.as_ref();
        let Ok(selector) = machine.spec.host_selector.clone().unwrap_or_default().try_into() else {
            return self
                .tell(machine, "InvalidSelector", "spec.hostSelector has an unknown operator, or lacks values")
                .await;
        };
        let claimant = Claimant {
            uid: machine.uid().unwrap_or_default(),
            selector,
            host: machine.annotations().get(HOST_ANNOTATION).cloned(),
            has_provider_id: machine.spec.provider_id.is_some(),
            has_bootstrap_data: secret.is_some(),
            deleted: deleted.map(|since| now().saturating_sub(since.0.as_second().unsigned_abs())),
        };
        let name = claimant.host.clone().unwrap_or_default();
        let mut finalizers = machine.finalizers().to_vec();
        finalizers.retain(|other| other != FINALIZER);
        match capi::next(&claimant, pool, wanted) {
            Step::Choose(host) => {
                wanted.extend(host.clone());
                finalizers.push(FINALIZER.into());
                let metadata = json!({ "finalizers": finalizers, "annotations": { HOST_ANNOTATION: host } });
                self.patch(machine, json!({ "metadata": metadata })).await
            }
            Step::Claim => match self.node_config(&secret.unwrap_or_default(), &name).await {
                Err(error) => self.tell(machine, "InvalidBootstrapData", &format!("{error:#}")).await,
                Ok(config) => {
                    let live = self.live_claim(&name).await?;
                    let spec = live.as_ref().map_or(&Value::Null, |live| &live.data["spec"]);
                    let has_ended =
                        |claim: &str| pool.get(&name).is_some_and(|host| host.released.iter().any(|r| r == claim));
                    if spec["claim"].as_str().is_some_and(|claim| !has_ended(claim)) {
                        return Ok(());
                    }
                    self.write_claim(&name, live, json!({ "config": config, "claim": claimant.uid, "released": null }))
                        .await
                }
            },
            Step::Confirm => self.patch(machine, json!({ "spec": { "providerID": self.provider_id(&name)? } })).await,
            // The watch may lag behind a claim that was just made, so the last word is the API server's.
            step @ (Step::Release | Step::Finish) => {
                let live = self.live_claim(&name).await?;
                let must_release = match live.as_ref().and_then(|live| live.data["spec"]["claim"].as_str()) {
                    Some(claim) => claim == claimant.uid,
                    None => step == Step::Release,
                };
                let is_seen = pool.get(&name).is_some_and(|host| host.claim.as_ref() == Some(&claimant.uid));
                if must_release && let Some(cause) = self.undrained(machine, &name).await? {
                    self.tell(machine, "NotDrained", &cause).await
                } else if must_release {
                    self.write_claim(&name, live, json!({ "config": null, "claim": null, "released": claimant.uid }))
                        .await
                } else if is_seen || finalizers == machine.finalizers() {
                    Ok(())
                } else {
                    self.patch(machine, json!({ "metadata": { "finalizers": finalizers } })).await
                }
            }
            Step::Wait(reason, message) => self.tell(machine, reason, &message).await,
            Step::Ready => self.tell(machine, "Ready", "").await,
        }
    }

    /// Why the host must not be reset yet, if Cluster API has not drained its Node.
    async fn undrained(&self, machine: &BilletMachine, host: &str) -> Result<Option<String>> {
        if !self.core_cluster(machine).is_some_and(|cluster| cluster.skips_drain) {
            return Ok(None);
        }
        let pods = text::list(drain::remaining(self.cluster, host).await?);
        let advice = format!("run `kubectl drain {host}`, and give the Cluster a BilletControlPlane");
        Ok((!pods.is_empty()).then(|| format!("its Cluster has no controlPlaneRef; {advice}. It still runs {pods}")))
    }

    /// The HostConfig with the host's claim or last release, as the API server has it now.
    async fn live_claim(&self, host: &str) -> Result<Option<DynamicObject>> {
        let only = ListParams::default().fields(&format!("metadata.name={PREFIX}{host}"));
        Ok(self.cluster.host_configs().list(&only).await?.items.pop())
    }

    /// Does nothing if the object is no longer as it was found, `live` or absent.
    async fn write_claim(&self, host: &str, live: Option<DynamicObject>, mut spec: Value) -> Result<()> {
        let api = self.cluster.host_configs();
        let name = format!("{PREFIX}{host}");
        spec["host"] = host.into();
        let written = match live {
            Some(live) => {
                let patch = json!({ "metadata": { "resourceVersion": live.resource_version() }, "spec": spec });
                // An older CRD would drop the release in silence.
                api.patch(&name, &PatchParams::default().validation_strict(), &Patch::Merge(patch)).await
            }
            None => {
                let object = serde_json::from_value(json!({
                    "apiVersion": host_config::API_VERSION,
                    "kind": host_config::KIND,
                    "metadata": { "name": name },
                    "spec": spec,
                }))?;
                api.create(&PostParams::default(), &object).await
            }
        };
        settled(written).with_context(|| format!("cannot write the HostConfig {name}; has `billet install` been run?"))
    }

    fn provider_id(&self, host: &str) -> Result<String> {
        let fingerprint = self.view.hosts.lock().get(host).and_then(|host| Some(host.as_ref().ok()?.fingerprint()));
        Ok(format!("billet://{}", fingerprint.with_context(|| format!("the Host {host} is gone"))?.label()))
    }

    async fn node_config(&self, secret: &str, host: &str) -> Result<String> {
        let (found, origin) = (Secret::api(self.cluster).get(secret).await?, format!("Secret {secret}"));
        let value = found.data.and_then(|mut data| data.remove("value")).unwrap_or_default();
        Ok(capi::node_config(&origin, &String::from_utf8_lossy(&value.0), &self.provider_id(host)?)?)
    }

    async fn tell(&self, machine: &BilletMachine, reason: &str, message: &str) -> Result<()> {
        let mut status =
            conditioned(machine.status.clone().unwrap_or_default(), machine.metadata.generation, reason, message);
        status.initialization.provisioned = status.ready.then_some(true);
        if let Some(name) = machine.annotations().get(HOST_ANNOTATION).filter(|_| reason == "Ready") {
            let kind = |address: &str| if address.parse::<IpAddr>().is_ok() { "InternalIP" } else { "Hostname" };
            let all = self.view.nodes.lock().get(name).map(|node| node.addresses.clone()).unwrap_or_default();
            status.addresses =
                all.into_iter().map(|address| Address { r#type: kind(&address).into(), address }).collect();
        }
        self.set_status(machine, &machine.status, status).await
    }
}
