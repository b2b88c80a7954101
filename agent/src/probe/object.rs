//! As much of a Kubernetes object, a list of them or the API server's version as a host needs. The rest is never held in
//! memory.

use std::collections::BTreeMap;
use std::time::Duration;

use billet_api::text;
use billet_wire::{ApiServer, LinkError};
use serde::{Deserialize, Deserializer};

use super::network_policy::{Protocol, Rule, Selector};

const PATIENCE: Duration = Duration::from_secs(60);
const MAX_ANSWER: usize = 16 << 20;

/// A list that an object must have is `null` where it is empty, as in a watch's bookmark.
fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de>>(list: D) -> Result<Vec<T>, D::Error> {
    Option::deserialize(list).map(Option::unwrap_or_default)
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Object {
    pub metadata: Metadata,
    pub spec: Spec,
    pub status: Status,
    #[serde(deserialize_with = "or_empty")]
    pub items: Vec<Object>,
    pub git_version: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    name: String,
    namespace: String,
    pub uid: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: Annotations,
    pub creation_timestamp: Option<String>,
    owner_references: Vec<Owner>,
    pub resource_version: String,
    pub r#continue: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Owner {
    kind: String,
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Annotations {
    /// The UID by which kubelet runs the static pod that this one stands for.
    #[serde(rename = "kubernetes.io/config.mirror")]
    pub mirrored: Option<String>,
    /// On the bookmark that follows a watch's initial events.
    #[serde(rename = "k8s.io/initial-events-end")]
    pub ends_list: Option<String>,
    #[serde(rename = "billet.dev/mesh")]
    pub mesh: String,
    #[serde(rename = "billet.dev/statement")]
    pub statement: String,
    #[serde(rename = "billet.dev/signature")]
    pub signature: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    #[serde(rename = "podCIDRs")]
    pub pod_cidrs: Vec<String>,
    pub taints: Vec<Item>,
    pub priority: i32,
    pub termination_grace_period_seconds: Option<i64>,
    pub init_containers: Vec<ContainerSpec>,
    #[serde(deserialize_with = "or_empty")]
    pub containers: Vec<ContainerSpec>,
    pub host_network: bool,
    pub pod_selector: Selector,
    pub policy_types: Vec<String>,
    pub ingress: Vec<Rule>,
    pub egress: Vec<Rule>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerSpec {
    pub name: String,
    pub restart_policy: String,
    pub ports: Vec<ContainerPort>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerPort {
    pub name: String,
    pub protocol: Protocol,
    pub container_port: u16,
}

#[derive(Deserialize)]
pub struct PodIp {
    pub ip: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub phase: String,
    pub addresses: Vec<Item>,
    pub conditions: Vec<Item>,
    pub node_info: NodeInfo,
    pub container_statuses: Vec<Container>,
    #[serde(rename = "hostIP")]
    pub host_ip: String,
    #[serde(rename = "podIPs")]
    pub pod_ips: Vec<PodIp>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    /// As `containerd://ID`.
    #[serde(rename = "containerID")]
    pub container_id: String,
    pub restart_count: u32,
    pub state: ContainerState,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ContainerState {
    pub waiting: Option<Item>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeInfo {
    #[serde(rename = "bootID")]
    pub boot_id: String,
}

/// A taint, an address, a condition, or why a container waits.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Item {
    pub key: String,
    pub r#type: String,
    pub address: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub last_transition_time: Option<String>,
}

impl Object {
    pub async fn read(server: &mut ApiServer, path: &str) -> Result<Self, LinkError> {
        let (mut lines, mut json) = (server.get(path).await?, Vec::new());
        while let Some(line) = lines.next(PATIENCE).await?.filter(|_| json.len() < MAX_ANSWER) {
            json.extend(line);
        }
        serde_json::from_slice(&json).map_err(|error| LinkError::Unreachable(error.to_string()))
    }

    /// Why a Node or a pod is not Ready, if it is not.
    pub fn unready(&self) -> Option<String> {
        match self.status.conditions.iter().find(|item| item.r#type == "Ready") {
            Some(ready) => (ready.status != "True").then(|| text::brief(&ready.message, 300)),
            None => Some("kubelet has not reported yet".into()),
        }
    }
}

impl Metadata {
    /// The DaemonSet that a pod belongs to, as `NAMESPACE/NAME`.
    pub fn daemon_set(&self) -> Option<String> {
        let owner = self.owner_references.iter().find(|owner| owner.kind == "DaemonSet")?;
        Some(format!("{}/{}", self.namespace, owner.name))
    }

    /// The UID by which kubelet runs a pod.
    pub fn running_uid(&self) -> &str {
        self.annotations.mirrored.as_ref().unwrap_or(&self.uid)
    }

    pub fn key(&self) -> String {
        if self.namespace.is_empty() { self.name.clone() } else { format!("{}/{}", self.namespace, self.name) }
    }
}
