//! Keeps a copy of a list of Kubernetes objects, cut down to what a host needs of each.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use billet_api::config::{Certificates, Endpoint};
use billet_api::name::HostName;
use billet_wire::{ApiServer, LinkError, Proof};
use serde::Deserialize;
use tokio::sync::watch::Sender;

use super::object::{Metadata, Object};
use crate::node::{Node, update};

/// How long the API server keeps a watch open. A connection that has died is noticed a little after that.
const WATCH: Duration = Duration::from_secs(120);
const MAX_OBJECTS: usize = 10_000;

/// What a connection depends on. A change to any of it starts a new one.
#[derive(PartialEq)]
pub struct Access {
    pub name: HostName,
    pub server: Endpoint,
    ca: Certificates,
    pub proof: Proof,
    ips: Vec<IpAddr>,
}

impl Access {
    pub fn as_kubelet(node: &Node) -> Option<Self> {
        let (cluster, enrolment) = (node.config().cluster, node.enrolment.borrow().clone()?);
        let ips = Some(node.node_ips.borrow().clone()).filter(|ips| !ips.is_empty() && !enrolment.more.revoked)?;
        let proof = Proof::Certificate(enrolment.client.pem());
        Some(Self { name: enrolment.name, server: cluster.api_server?, ca: cluster.ca?, proof, ips })
    }

    pub fn at(self, server: Endpoint) -> Self {
        Self { server, ..self }
    }

    pub async fn connect(&self) -> Result<ApiServer, LinkError> {
        ApiServer::connect(&self.server, &self.ca, &self.proof).await
    }
}

pub struct Watch<'a, T> {
    /// How to read the list, and its path with a query or just `?`.
    pub source: fn(&Node) -> Option<(Access, String)>,
    pub digest: fn(&Object) -> T,
    /// By the object's namespace, if it has one, and its name.
    pub copy: &'a Sender<Option<BTreeMap<String, T>>>,
    /// Is given each failure with the length of the outage, and `None` when that is over.
    pub outage: fn(&Node, Option<(String, Duration)>),
}

#[derive(Deserialize)]
struct Event {
    r#type: String,
    object: Object,
}

impl<T: Clone + PartialEq> Watch<'_, T> {
    pub async fn run(&self, node: &Node) -> Result<Infallible> {
        let (mut enrolments, mut configs, mut ips) =
            (node.enrolment.subscribe(), node.site_config.subscribe(), node.node_ips.subscribe());
        loop {
            let current = (self.source)(node);
            let mut following = Box::pin(self.persevere(node, current.as_ref()));
            while (self.source)(node) == current {
                tokio::select! {
                    () = &mut following => {}
                    changed = enrolments.changed() => changed?,
                    changed = configs.changed() => changed?,
                    changed = ips.changed() => changed?,
                }
            }
        }
    }

    /// Never returns. What is known stays in force through an outage.
    async fn persevere(&self, node: &Node, source: Option<&(Access, String)>) {
        let Some((access, path)) = source else { return std::future::pending().await };
        let mut last_heard = Instant::now();
        loop {
            if let Err(error) = self.follow(node, access, path, &mut last_heard).await {
                (self.outage)(node, Some((format!("{}: {error:#}", access.server), last_heard.elapsed())));
            }
            tokio::time::sleep((last_heard.elapsed() / 4).clamp(Duration::from_secs(1), Duration::from_secs(20))).await;
        }
    }

    /// Returns when the watch has fallen too far behind.
    async fn follow(&self, node: &Node, access: &Access, path: &str, last_heard: &mut Instant) -> Result<()> {
        let mut server = access.connect().await?;
        let mut get = async |query: String| server.get(&format!("{path}&{query}")).await;
        let (mut all, mut page) = (BTreeMap::new(), Metadata::default());
        while page.resource_version.is_empty() || (!page.r#continue.is_empty() && all.len() < MAX_OBJECTS) {
            let line = get(format!("limit=50&continue={}", page.r#continue)).await?.next(WATCH).await?;
            let list: Object = serde_json::from_slice(&line.context("the list is empty")?)?;
            anyhow::ensure!(!list.metadata.resource_version.is_empty(), "the list has no version");
            all.extend(list.items.iter().map(|item| (item.metadata.key(), (self.digest)(item))));
            page = list.metadata;
        }
        update(self.copy, Some(all));
        (self.outage)(node, None);
        let mut version = page.resource_version;
        loop {
            *last_heard = Instant::now();
            let query =
                format!("watch=1&allowWatchBookmarks=1&timeoutSeconds={}&resourceVersion={version}", WATCH.as_secs());
            let mut lines = get(query).await?;
            while let Some(line) = lines.next(WATCH + Duration::from_secs(15)).await? {
                // An error is a Status, whose own `status` is text.
                let Ok(Event { r#type, object }) = serde_json::from_slice(&line) else { return Ok(()) };
                let (key, value) = (object.metadata.key(), (self.digest)(&object));
                self.copy.send_if_modified(|all| match (all, &*r#type) {
                    (Some(all), "DELETED") => all.remove(&key).is_some(),
                    (Some(all), "ADDED" | "MODIFIED") if all.len() < MAX_OBJECTS || all.contains_key(&key) => {
                        all.insert(key, value.clone()) != Some(value)
                    }
                    _ => false,
                });
                (version, *last_heard) = (object.metadata.resource_version, Instant::now());
            }
            // A server that ends every watch at once must not be asked without pause.
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}
