//! One Node, for an operator who reboots its host.

use anyhow::Result;
use kube::api::ListParams;

use super::Cluster;
use crate::crds::objects;

pub struct NodeState {
    /// Of the boot in which kubelet last reported.
    pub boot_id: String,
    pub is_ready: bool,
    pub is_cordoned: bool,
}

/// It takes no more than the right to list Nodes, which each of Billet's roles has.
pub async fn read(cluster: &Cluster, name: &str) -> Result<Option<NodeState>> {
    let named = ListParams::default().fields(&format!("metadata.name={name}"));
    let nodes = cluster.nodes().list(&named).await.map_err(cluster.failed("list Nodes"))?;
    let Some(node) = nodes.items.first() else { return Ok(None) };
    let info = node.status.as_ref().and_then(|status| status.node_info.as_ref());
    let boot_id = info.map(|info| info.boot_id.clone()).unwrap_or_default();
    let facts = objects::node(node);
    Ok(Some(NodeState { boot_id, is_ready: facts.ready, is_cordoned: facts.is_cordoned }))
}

pub async fn uncordon(cluster: &Cluster, name: &str) -> Result<()> {
    cluster.nodes().uncordon(name).await.map(drop).map_err(cluster.failed("uncordon the Node"))
}
