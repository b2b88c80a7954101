//! What an operator does with hosts: look at them, approve them, reject them.

pub mod approval;
pub mod assign;

use std::net::IpAddr;

use anyhow::{Context, Result, anyhow, bail};
use billet_api::identity::Fingerprint;
use billet_api::identity::record::Record;
use billet_api::identity::statement::Statement;
use billet_api::name::HostName;
use billet_api::net::pod_ranges::check_unchanged;
use billet_api::ops::Via;
use billet_api::trust::Attestation;
use ipnet::IpNet;
use kube::api::{Api, DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams};
use kube::{Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::{Cluster, discover};
use crate::crds::objects::{self, ByName, Host, NodeFacts, Report, Unverified};
use crate::rules::access;
use crate::rules::names::Names;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Pending,
    Rejected,
    Conflict,
    Approved,
    /// A Host with no valid statement, such as one that kOps wrote.
    Unverified,
}

/// A machine that has a Host, or has announced itself, or both.
#[derive(Debug, Clone)]
pub struct Entry {
    /// The approved name, or else the proposed one.
    pub name: String,
    pub state: State,
    pub cause: Option<String>,
    /// Whether a Host object stands behind this entry.
    pub has_host: bool,
    /// With the newest statement that the machine has made.
    pub record: Option<Record>,
    /// What there is of a Host that has no record.
    pub unverified: Option<Unverified>,
    pub source: Option<IpAddr>,
    pub last_seen: Option<u64>,
    pub via: Option<Via>,
    /// Whether its Node is Ready, if it has one.
    pub ready: Option<bool>,
    pub attestation: Option<Attestation>,
}

impl Entry {
    pub fn has_fingerprint(&self, fingerprint: Fingerprint) -> bool {
        self.record.as_ref().is_some_and(|record| record.fingerprint() == fingerprint)
    }

    /// Its Host with another machine's key. That gets all that the cluster has granted, and nothing that it asks for.
    pub fn with_new_key(&self, new: Statement) -> Result<Record> {
        if let Some(old) = self.record.clone() {
            return Ok(old.with_new_key(new));
        }
        let old = self.unverified.clone().context("the Host cannot be read")?;
        Ok(Record {
            name: self.name.parse().map_err(|cause| anyhow!("{cause}"))?,
            labels: old.labels,
            instance_group: old.instance_group,
            pod_cidrs: old.pod_cidrs,
            ..new.into()
        })
    }
}

/// One reading of a cluster's Hosts, reports and Nodes.
pub struct Review<'a> {
    pub(crate) cluster: &'a Cluster,
    hosts: ByName<Host>,
    /// The resource version of each Host, so that a replacement cannot overwrite a change that it has not seen.
    versions: ByName<Option<String>>,
    reports: ByName<Option<Report>>,
    nodes: ByName<NodeFacts>,
    services: Vec<IpNet>,
}

async fn list<K>(cluster: &Cluster, api: Api<K>, what: &str) -> Result<Vec<K>>
where
    K: Resource + Clone + DeserializeOwned + std::fmt::Debug,
{
    Ok(api.list(&ListParams::default()).await.map_err(cluster.failed(what))?.items)
}

/// For Billet's own kinds, which a kOps cluster can do without.
pub(crate) async fn list_if_defined(
    cluster: &Cluster,
    api: Api<DynamicObject>,
    what: &str,
) -> Result<Vec<DynamicObject>> {
    match api.list(&ListParams::default()).await {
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
        let hosts = list(cluster, cluster.hosts(), "list Hosts").await?;
        Ok(Self {
            cluster,
            versions: by_name(&hosts, DynamicObject::resource_version),
            hosts: by_name(&hosts, objects::host),
            reports: by_name(&list_if_defined(cluster, cluster.reports(), "list HostReports").await?, objects::report),
            nodes: by_name(&list(cluster, cluster.nodes(), "list Nodes").await?, objects::node),
            // They only add to what is said of a Host, and a reviewer may lack the right to read them.
            services: discover::service_ranges(cluster).await.unwrap_or_default(),
        })
    }

    pub(crate) fn names(&self) -> Names<'_> {
        Names { hosts: &self.hosts, nodes: &self.nodes }
    }

    pub fn entries(&self) -> Vec<Entry> {
        let unapproved = |report: &&Report| self.names().hosts_of(report.statement.key).next().is_none();
        let announced = self.reports.values().flatten().filter(unapproved).map(|report| self.announced(report));
        let mut entries: Vec<Entry> =
            self.hosts.iter().map(|(name, host)| self.hosted(name, host)).chain(announced).collect();
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        entries
    }

    /// The hosts with a Ready Node that have said that they go by other `authorities` than these.
    pub fn lagging(&self, authorities: billet_api::trust::Digest) -> Vec<&str> {
        let lags = |(name, host): &(&String, &Host)| {
            let report = host.as_ref().ok().and_then(|host| self.reports.get(&host.fingerprint().label())?.as_ref());
            let taken = report.and_then(|report| report.update.as_ref()?.authorities);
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

    fn hosted(&self, name: &str, host: &Host) -> Entry {
        let fault = |record: &Record| self.names().check_ranges(record, &self.services).and(record.taints()).err();
        let (state, cause) = match host.as_ref().map(|record| self.names().approval(record.statement.key)) {
            Ok(Ok(record)) => (State::Approved, record.and_then(fault)),
            Ok(Err(cause)) => (State::Conflict, Some(cause)),
            Err(unverified) => (State::Unverified, Some(unverified.cause.clone())),
        };
        let mut record = host.clone().ok();
        let report = record.as_ref().and_then(|record| self.reports.get(&record.fingerprint().label())?.as_ref());
        if let (Some(record), Some(report)) = (&mut record, report) {
            record.statement = report.statement.clone();
        }
        Entry {
            name: name.into(),
            state,
            cause,
            has_host: true,
            record,
            unverified: host.clone().err(),
            source: report.map(|report| report.source),
            last_seen: report.map(|report| report.last_seen),
            via: report.and_then(|report| report.via.clone()),
            ready: self.nodes.get(name).filter(|_| state != State::Conflict).map(|node| node.ready),
            attestation: report.and_then(|report| report.attestation.clone()),
        }
    }

    fn announced(&self, report: &Report) -> Entry {
        let statement = &report.statement;
        let locked = || "its TPM does not open its disk; see `billet trust unlock`".into();
        let cause = statement.facts.is_locked().then(locked);
        let cause = cause.or_else(|| self.names().taken(&statement.name, statement.fingerprint));
        Entry {
            name: statement.name.to_string(),
            state: match cause {
                _ if report.rejected => State::Rejected,
                Some(_) => State::Conflict,
                None => State::Pending,
            },
            cause,
            has_host: false,
            record: Some(statement.clone().into()),
            unverified: None,
            source: Some(report.source),
            last_seen: Some(report.last_seen),
            via: report.via.clone(),
            ready: None,
            attestation: report.attestation.clone(),
        }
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
            bail!("{cause}; choose another name with --name, or take it over with `billet host replace`");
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
