//! As much of a Node, a Pod or a list of them as a host needs. The rest is never held in memory.

use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Object {
    pub metadata: Metadata,
    pub spec: Spec,
    pub status: Status,
    pub items: Vec<Object>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    name: String,
    namespace: String,
    pub uid: String,
    pub annotations: Annotations,
    pub resource_version: String,
    pub r#continue: String,
}

#[derive(Default, Deserialize)]
pub struct Annotations {
    /// The UID by which kubelet runs the static pod that this one stands for.
    #[serde(rename = "kubernetes.io/config.mirror")]
    pub mirrored: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    #[serde(rename = "podCIDRs")]
    pub pod_cidrs: Vec<String>,
    pub taints: Vec<Item>,
    pub priority: i32,
    pub termination_grace_period_seconds: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Status {
    pub addresses: Vec<Item>,
    pub conditions: Vec<Item>,
}

/// A taint, an address or a condition.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Item {
    pub key: String,
    pub r#type: String,
    pub address: String,
    pub status: String,
    pub message: String,
}

impl Metadata {
    pub fn key(&self) -> String {
        if self.namespace.is_empty() { self.name.clone() } else { format!("{}/{}", self.namespace, self.name) }
    }
}
