//! Follows the cluster's Nodes, as kube-proxy: kubelet's own identity may read only its own Node.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use billet_api::config::{Certificates, Cni, Endpoint};
use billet_wire::{ApiServer, Proof};
use ipnet::IpNet;
use serde::Deserialize;

use crate::node::{Node, status, update};

pub const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
/// How long the API server keeps a watch open. A connection that has died is noticed a little after that.
const WATCH: Duration = Duration::from_secs(120);
/// An outage that is shorter is not worth a line.
const TOLERANCE: Duration = Duration::from_secs(60);
const MAX_NODES: usize = 10_000;

pub type Nodes = BTreeMap<String, Facts>;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Facts {
    pub pod_ranges: Vec<IpNet>,
    /// Its InternalIPs.
    pub ips: Vec<IpAddr>,
    /// Whether it waits for a cloud controller.
    pub uninitialized: bool,
}

/// As much of a Node, a list of them or a watch's event as is needed. The rest is never held in memory.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    metadata: Metadata,
    spec: Spec,
    status: Status,
    items: Vec<Object>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    resource_version: String,
    r#continue: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Vec<String>,
    taints: Vec<Item>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    addresses: Vec<Item>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Item {
    key: String,
    r#type: String,
    address: String,
}

#[derive(Deserialize)]
struct Event {
    r#type: String,
    object: Object,
}

impl Object {
    fn facts(&self) -> Facts {
        let internal = self.status.addresses.iter().filter(|item| item.r#type == "InternalIP");
        Facts {
            pod_ranges: self.spec.pod_cidrs.iter().filter_map(|range| range.parse().ok()).take(2).collect(),
            ips: internal.filter_map(|item| item.address.parse().ok()).take(8).collect(),
            uninitialized: self.spec.taints.iter().any(|taint| taint.key == UNINITIALIZED),
        }
    }
}

/// What a connection depends on. A change to any of it starts a new one.
#[derive(PartialEq)]
struct Access {
    server: Endpoint,
    ca: Certificates,
    proof: Proof,
    /// Narrows the list to the host's own Node, where the built-in network does not need the others.
    filter: String,
    ips: Vec<IpAddr>,
}

fn access(node: &Node) -> Option<Access> {
    let (cluster, enrolment) = (node.config().cluster, node.enrolment.borrow().clone()?);
    let of_proxy = enrolment.more.proxy.map(|own| Proof::Certificate(own.pem()));
    let of_proxy = of_proxy.or(enrolment.client.issued.token.clone().map(Proof::Token));
    let filter = if cluster.cni == Cni::Builtin && of_proxy.is_some() {
        String::new()
    } else {
        format!("&fieldSelector=metadata.name%3D{}", enrolment.name)
    };
    let proof = of_proxy.unwrap_or_else(|| Proof::Certificate(enrolment.client.pem()));
    let ips = Some(node.node_ips.borrow().clone()).filter(|ips| !ips.is_empty() && !enrolment.more.revoked)?;
    Some(Access { server: cluster.api_server?, ca: cluster.ca?, proof, filter, ips })
}

pub async fn run(node: &Node) -> Result<Infallible> {
    let (mut enrolments, mut configs, mut ips) =
        (node.enrolment.subscribe(), node.site_config.subscribe(), node.node_ips.subscribe());
    loop {
        let current = access(node);
        let mut following = Box::pin(persevere(node, current.as_ref()));
        while access(node) == current {
            tokio::select! {
                () = &mut following => {}
                changed = enrolments.changed() => changed?,
                changed = configs.changed() => changed?,
                changed = ips.changed() => changed?,
            }
        }
    }
}

/// Never returns. What is known of the Nodes stays in force through an outage.
async fn persevere(node: &Node, access: Option<&Access>) {
    let Some(access) = access else { return std::future::pending().await };
    let mut last_heard = Instant::now();
    loop {
        if let (Err(error), true) = (follow(node, access, &mut last_heard).await, last_heard.elapsed() > TOLERANCE) {
            status::problem(
                "nodes",
                format!("cannot read Nodes from {}: {error:#}; pod routes stay as they are", access.server),
            );
        }
        tokio::time::sleep((last_heard.elapsed() / 4).clamp(Duration::from_secs(1), Duration::from_secs(20))).await;
    }
}

/// Returns when the watch has fallen too far behind.
async fn follow(node: &Node, access: &Access, last_heard: &mut Instant) -> Result<()> {
    let mut server = ApiServer::connect(&access.server, &access.ca, &access.proof).await?;
    let mut get = async |query: String| server.get(&format!("/api/v1/nodes?{query}{}", access.filter)).await;
    let (mut all, mut page) = (Nodes::new(), Metadata::default());
    while page.resource_version.is_empty() || (!page.r#continue.is_empty() && all.len() < MAX_NODES) {
        let line = get(format!("limit=50&continue={}", page.r#continue)).await?.next(WATCH).await?;
        let list: Object = serde_json::from_slice(&line.context("the list is empty")?)?;
        anyhow::ensure!(!list.metadata.resource_version.is_empty(), "the list has no version");
        all.extend(list.items.iter().map(|item| (item.metadata.name.clone(), item.facts())));
        page = list.metadata;
    }
    update(&node.nodes, Some(all));
    status::clear("nodes");
    let mut version = page.resource_version;
    loop {
        *last_heard = Instant::now();
        let query =
            format!("watch=1&allowWatchBookmarks=1&timeoutSeconds={}&resourceVersion={version}", WATCH.as_secs());
        let mut lines = get(query).await?;
        while let Some(line) = lines.next(WATCH + Duration::from_secs(15)).await? {
            // An error is a Status, whose own `status` is text.
            let Ok(Event { r#type, object }) = serde_json::from_slice(&line) else { return Ok(()) };
            let (name, facts) = (&object.metadata.name, object.facts());
            node.nodes.send_if_modified(|all| match (all, &*r#type) {
                (Some(all), "DELETED") => all.remove(name).is_some(),
                (Some(all), "ADDED" | "MODIFIED") if all.len() < MAX_NODES || all.contains_key(name) => {
                    all.insert(name.clone(), facts.clone()) != Some(facts)
                }
                _ => false,
            });
            (version, *last_heard) = (object.metadata.resource_version, Instant::now());
        }
        // A server that ends every watch at once must not be asked without pause.
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
