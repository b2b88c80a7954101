//! What an operator does with hosts: look at them, approve them, reject them.

pub mod approval;
pub mod assign;
mod entry;
pub mod selector;

use anyhow::{Context, Result, bail};
use billet_api::config::HostConfig;
use billet_api::identity::Fingerprint;
use billet_api::identity::record::Record;
use billet_api::input::InputError;
use billet_api::name::HostName;
use billet_api::net::pod_ranges::check_unchanged;
use ipnet::IpNet;
use kube::api::{Api, DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams};
use kube::{Resource, ResourceExt};
use serde_json::json;

pub use self::entry::{Entry, State};
use super::view::View;
use super::{Cluster, discover};
use crate::crds::objects::{self, ByName, Host, NodeFacts, Report};
use crate::rules::access;
use crate::rules::names::{KeyIndex, Names};

/// One reading of a cluster's Hosts, reports and Nodes.
pub struct Review<'a> {
    pub(crate) cluster: &'a Cluster,
    hosts: ByName<Host>,
    keys: KeyIndex,
    /// The resource version of each Host, so that a replacement cannot overwrite a change that it has not seen.
    versions: ByName<Option<String>>,
    reports: ByName<Option<Report>>,
    nodes: ByName<NodeFacts>,
    services: Vec<IpNet>,
    configs: Option<ByName<Result<HostConfig, InputError>>>,
}

fn named(name: Option<&str>) -> ListParams {
    name.map_or_else(ListParams::default, |name| ListParams::default().fields(&format!("metadata.name={name}")))
}

/// For Billet's own kinds, which a kOps cluster can do without. With a `name`, it takes only that object.
pub(crate) async fn list_if_defined(
    cluster: &Cluster,
    api: Api<DynamicObject>,
    name: Option<&str>,
    what: &str,
) -> Result<Vec<DynamicObject>> {
    match api.list(&named(name)).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(Vec::new()),
        result => Ok(result.map_err(cluster.failed(what))?.items),
    }
}

/// A host with no report, or a cluster with no such kind, has nothing to mark.
pub async fn mark_rejected(cluster: &Cluster, fingerprint: Fingerprint, rejected: bool) -> Result<()> {
    let patch = Patch::Merge(json!({ "spec": { "rejected": rejected } }));
    match cluster.reports().patch(&fingerprint.label(), &PatchParams::default(), &patch).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
        result => result.map(drop).map_err(cluster.failed("update the HostReport")),
    }
}

fn by_name<K: Resource, T>(objects: &[K], read: impl Fn(&K) -> T) -> ByName<T> {
    objects.iter().map(|object| (object.name_any(), read(object))).collect()
}

impl<'a> Review<'a> {
    pub async fn read(cluster: &'a Cluster) -> Result<Self> {
        Self::read_part(cluster, None).await
    }

    /// It has all that is needed to reach the host of this name or fingerprint, and may have no other. Where the word is
    /// the name of a Host, that takes no longer in a large cluster.
    pub async fn read_about(cluster: &'a Cluster, word: &str) -> Result<Self> {
        if word.parse::<HostName>().is_ok() {
            let part = Self::read_part(cluster, Some(word)).await?;
            if part.host(word).is_some() {
                return Ok(part);
            }
        }
        Self::read(cluster).await
    }

    async fn read_part(cluster: &'a Cluster, name: Option<&str>) -> Result<Self> {
        let listed = cluster.hosts().list(&named(name)).await.map_err(cluster.failed("list Hosts"))?.items;
        let (versions, hosts) = (by_name(&listed, DynamicObject::resource_version), by_name(&listed, objects::host));
        drop(listed);
        let label =
            name.map(|_| hosts.values().flatten().map(|host| host.fingerprint().label()).next().unwrap_or_default());
        let reports = list_if_defined(cluster, cluster.reports(), label.as_deref(), "list HostReports").await?;
        let reports = by_name(&{ reports }, objects::report);
        let nodes = cluster.nodes().list(&named(name)).await.map_err(cluster.failed("list Nodes"))?.items;
        // They only add to what is said of a Host, and a reviewer may lack the right to read them.
        let services = discover::service_ranges(cluster).await.unwrap_or_default();
        let (keys, nodes) = (KeyIndex::of(&hosts), by_name(&nodes, objects::node));
        Ok(Self { cluster, hosts, keys, versions, reports, nodes, services, configs: None })
    }

    /// Has the entries say how their configs stand, if the user may list HostConfigs.
    pub async fn with_configs(self) -> Result<Self> {
        let configs = match self.cluster.host_configs().list(&ListParams::default()).await {
            Err(kube::Error::Api(status)) if [403, 404].contains(&status.code) => None,
            listed => {
                Some(by_name(&listed.map_err(self.cluster.failed("list HostConfigs"))?.items, objects::host_config))
            }
        };
        Ok(Self { configs, ..self })
    }

    /// From a server's copy of the cluster, for looking only.
    pub(crate) fn of_view(cluster: &'a Cluster, view: &View, with_configs: bool) -> Self {
        let (hosts, services) = (view.hosts.copy(), view.info.borrow().service_cidrs.clone());
        Self {
            cluster,
            keys: KeyIndex::of(&hosts),
            hosts,
            versions: ByName::new(),
            reports: view.reports.copy(),
            nodes: view.nodes.copy(),
            services,
            configs: with_configs.then(|| view.configs.copy()),
        }
    }

    pub(crate) fn names(&self) -> Names<'_> {
        Names { hosts: &self.hosts, keys: &self.keys, nodes: &self.nodes }
    }

    fn report_of(&self, host: &Host) -> Option<&Report> {
        self.reports.get(&host.as_ref().ok()?.fingerprint().label())?.as_ref()
    }

    /// The hosts with a Ready Node that have said that they go by other `authorities` than these.
    pub fn lagging(&self, authorities: billet_api::trust::Digest) -> Vec<&str> {
        let lags = |(name, host): &(&String, &Host)| {
            let taken = self.report_of(host).and_then(|report| report.update.as_ref()?.authorities);
            taken.is_some_and(|taken| taken != authorities) && self.nodes.get(*name).is_some_and(|node| node.ready)
        };
        self.hosts.iter().filter(lags).map(|(name, _)| name.as_str()).collect()
    }

    /// The machine that an order for this name or fingerprint goes to.
    pub fn addressee(&self, word: &str) -> Result<Entry> {
        let wanted = access::addressee(word, &self.hosts, &self.reports).map_err(anyhow::Error::msg)?.fingerprint;
        let mut own = self.entries();
        own.retain(|entry| entry.has_fingerprint(wanted));
        own.into_iter().max_by_key(|entry| entry.name == word).context("the host has no entry")
    }

    pub(crate) fn host_ranges(&self, name: &HostName) -> &[IpNet] {
        self.hosts.get(name.as_str()).map_or(&[], objects::ranges)
    }

    /// The ranges that a record's name has, and would go on having if the record were approved.
    pub(crate) fn set_ranges(&self, record: &Record) -> &[IpNet] {
        match (self.host_ranges(&record.name), self.kept_node(record)) {
            ([], Some(node)) => &node.pod_cidrs,
            (ranges, _) => ranges,
        }
    }

    fn kept_node(&self, record: &Record) -> Option<&NodeFacts> {
        let is_own = |owner: Fingerprint| owner == record.fingerprint() || Some(owner) == record.replaces();
        self.nodes.get(record.name.as_str()).filter(|node| node.owner.is_some_and(is_own))
    }

    pub fn host(&self, name: &str) -> Option<&Record> {
        self.hosts.get(name)?.as_ref().ok()
    }

    /// The key that registered the Node of this name.
    pub fn node_owner(&self, name: &str) -> Option<Fingerprint> {
        self.nodes.get(name)?.owner
    }

    /// Whether [`Self::approve`] would write a Host. It is an error if it would refuse.
    pub(crate) fn admits(&self, record: &Record, replace: bool) -> Result<bool> {
        let (name, mut own) = (&record.name, self.names().hosts_of(record.statement.key));
        if record.statement.facts.is_locked() {
            bail!("this machine is locked, and its key only a stand-in; see `billet trust unlock`");
        } else if replace {
            return Ok(true);
        } else if let Some(cause) = self.names().taken(name, record.fingerprint()) {
            bail!("{cause}; choose another name, or take it over with `billet host replace`; --name gives another");
        }
        let Some(held) = own.next() else { return Ok(true) };
        if let Some(other) = own.chain([held]).find(|host| host.name != *name) {
            bail!("this key is already approved as {}; --replace renames it", other.name);
        }
        let lacks = |given: &ByName<String>, held: &ByName<String>| given.iter().any(|(k, v)| held.get(k) != Some(v));
        if record.instance_group.is_some() && record.instance_group != held.instance_group {
            bail!("{name} is already approved in another instance group; --replace moves it");
        } else if !record.pod_cidrs.is_empty() {
            check_unchanged(name.as_str(), &held.pod_cidrs, &record.pod_cidrs).map_err(anyhow::Error::msg)?;
        }
        let gains_ranges = record.pod_cidrs.len() > held.pod_cidrs.len();
        if gains_ranges || lacks(&record.labels, &held.labels) || lacks(&record.annotations, &held.annotations) {
            bail!("{name} is already approved with other labels, taints or pod ranges; --replace changes them");
        }
        Ok(false)
    }

    /// Creates the Host, and returns false if it was already there. With `replace`, it takes the name from whatever
    /// holds it, and the key from any other name. Unlike [`approval::approve`], it reserves nothing.
    pub async fn approve(&self, record: &Record, replace: bool) -> Result<bool> {
        if !self.admits(record, replace)? {
            return Ok(false);
        }
        self.write_host(record).await.map_err(self.cluster.failed("write the Host"))?;
        self.clear_way(record).await?;
        Ok(true)
    }

    fn note_written(&mut self, record: &Record) {
        let (name, host) = (record.name.as_str(), Ok(record.clone()));
        self.keys.change(name, self.hosts.get(name), Some(&host));
        self.hosts.insert(name.into(), host);
    }

    async fn write_host(&self, record: &Record) -> kube::Result<()> {
        let name = record.name.as_str();
        let mut object: DynamicObject = serde_json::from_value(record.to_value()).map_err(kube::Error::SerdeError)?;
        let written = match self.versions.get(name) {
            Some(version) => {
                object.metadata.resource_version.clone_from(version);
                self.cluster.hosts().replace(name, &PostParams::default(), &object).await
            }
            None => self.cluster.hosts().create(&PostParams::default(), &object).await,
        };
        written.map(drop)
    }

    /// Removes what would keep a Host that has just been written from its name.
    async fn clear_way(&self, record: &Record) -> Result<()> {
        let (cluster, name, fingerprint) = (self.cluster, record.name.as_str(), record.fingerprint());
        let delete = DeleteParams::default();
        let is_foreign = self.nodes.contains_key(name) && self.kept_node(record).is_none();
        let mut stale_nodes = Vec::from_iter(is_foreign.then_some(name));
        let others = self.names().hosts_of(record.statement.key).map(|other| other.name.as_str());
        for other in others.filter(|other| *other != name) {
            cluster.hosts().delete(other, &delete).await.map_err(cluster.failed("delete the old Host"))?;
            stale_nodes.extend(self.nodes.get(other).filter(|node| node.owner == Some(fingerprint)).map(|_| other));
        }
        for node in stale_nodes {
            cluster.nodes().delete(node, &delete).await.map_err(cluster.failed("delete the old Node"))?;
        }
        // Revoking a host that never announced itself leaves a report with nothing but that mark.
        if self.reports.get(&fingerprint.label()).is_some_and(|report| report.as_ref().is_none_or(|r| r.rejected)) {
            mark_rejected(cluster, fingerprint, false).await?;
        }
        // The key that had the name still has a certificate for it. This tells its machine to stand down.
        if let Some(Ok(old)) = self.hosts.get(name)
            && old.fingerprint() != fingerprint
        {
            mark_rejected(cluster, old.fingerprint(), true).await?;
        }
        Ok(())
    }
}
