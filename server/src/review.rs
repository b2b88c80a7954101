//! What an operator does with hosts: look at them, approve them, reject them.

use std::net::IpAddr;

use anyhow::{Result, bail};
use billet_api::identity::Fingerprint;
use billet_api::record::Record;
use kube::api::{Api, DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams};
use kube::{Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::Cluster;
use crate::objects::{self, ByName, Host, NodeFacts, Report};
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
    pub source: Option<IpAddr>,
    pub last_seen: Option<u64>,
    /// Whether its Node is Ready, if it has one.
    pub ready: Option<bool>,
}

/// One reading of a cluster's Hosts, reports and Nodes.
pub struct Review<'a> {
    cluster: &'a Cluster,
    hosts: ByName<Host>,
    /// The resource version of each Host, so that a replacement cannot overwrite a change that it has not seen.
    versions: ByName<Option<String>>,
    reports: ByName<Option<Report>>,
    nodes: ByName<NodeFacts>,
}

async fn list<K>(cluster: &Cluster, api: Api<K>, what: &str) -> Result<Vec<K>>
where
    K: Resource + Clone + DeserializeOwned + std::fmt::Debug,
{
    Ok(api.list(&ListParams::default()).await.map_err(cluster.failed(what))?.items)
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
            reports: by_name(&list(cluster, cluster.reports(), "list HostReports").await?, objects::report),
            nodes: by_name(&list(cluster, cluster.nodes(), "list Nodes").await?, objects::node),
        })
    }

    fn names(&self) -> Names<'_> {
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

    fn hosted(&self, name: &str, host: &Host) -> Entry {
        let (state, cause) = match host.as_ref().map(|record| self.names().approval(record.statement.key)) {
            Ok(Ok(_)) => (State::Approved, None),
            Ok(Err(cause)) => (State::Conflict, Some(cause)),
            Err(error) => (State::Unverified, Some(error.to_string())),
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
            source: report.map(|report| report.source),
            last_seen: report.map(|report| report.last_seen),
            ready: self.nodes.get(name).filter(|_| state != State::Conflict).map(|node| node.ready),
        }
    }

    fn announced(&self, report: &Report) -> Entry {
        let statement = &report.statement;
        let cause = self.names().taken(&statement.name, statement.fingerprint);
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
            source: Some(report.source),
            last_seen: Some(report.last_seen),
            ready: None,
        }
    }

    /// Creates the Host, and returns false if it was already there. With `replace`, it takes the name from whatever
    /// holds it, and the key from any other name.
    pub async fn approve(&self, record: &Record, replace: bool) -> Result<bool> {
        let (cluster, name, fingerprint) = (self.cluster, record.name.as_str(), record.fingerprint());
        let hosts = self.names().hosts_of(record.statement.key);
        let (same, others): (Vec<&Record>, Vec<&Record>) = hosts.partition(|host| host.name == record.name);
        if !replace {
            if let Some(cause) = self.names().taken(&record.name, fingerprint) {
                bail!("{cause}; choose another name with --name, or take it over with --replace");
            } else if let Some(other) = others.first() {
                bail!("this key is already approved as {}; --replace renames it", other.name);
            } else if let Some(same) = same.first() {
                let differs = record.instance_group.is_some() && record.instance_group != same.instance_group;
                anyhow::ensure!(!differs, "{name} is already approved in another instance group; --replace moves it");
                return Ok(false);
            }
        }

        let mut object: DynamicObject = serde_json::from_value(record.to_value())?;
        let written = match self.versions.get(name) {
            Some(version) => {
                object.metadata.resource_version.clone_from(version);
                cluster.hosts().replace(name, &PostParams::default(), &object).await
            }
            None => cluster.hosts().create(&PostParams::default(), &object).await,
        };
        written.map_err(cluster.failed("write the Host"))?;

        let delete = DeleteParams::default();
        let mut stale_nodes = Vec::from_iter(self.names().foreign_node(&record.name, fingerprint).then_some(name));
        for other in others.iter().map(|other| other.name.as_str()) {
            cluster.hosts().delete(other, &delete).await.map_err(cluster.failed("delete the old Host"))?;
            stale_nodes.extend(self.nodes.get(other).filter(|node| node.owner == Some(fingerprint)).map(|_| other));
        }
        for node in stale_nodes {
            cluster.nodes().delete(node, &delete).await.map_err(cluster.failed("delete the old Node"))?;
        }
        if self.reports.get(&fingerprint.label()).is_some_and(|report| report.as_ref().is_some_and(|r| r.rejected)) {
            self.mark_rejected(fingerprint, false).await?;
        }
        Ok(true)
    }

    pub async fn mark_rejected(&self, fingerprint: Fingerprint, rejected: bool) -> Result<()> {
        let patch = Patch::Merge(json!({ "spec": { "rejected": rejected } }));
        let written = self.cluster.reports().patch(&fingerprint.label(), &PatchParams::default(), &patch).await;
        written.map(drop).map_err(self.cluster.failed("update the HostReport"))
    }
}
