//! The provider's kinds, from which its CRDs are generated. They follow Cluster API's contracts v1beta1 and v1beta2.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The one namespace whose Machines are served. Whoever can write there can run anything on the pool's hosts.
pub const NAMESPACE: &str = "billet-machines";

/// There: the ServiceAccount as which Cluster API drains and deletes Nodes.
pub const ACCOUNT: &str = "billet-cluster-api";

macro_rules! kinds {
    ($($(#[$about:meta])* $group:literal $kind:literal $(($($more:tt)*))? struct $spec:ident $fields:tt)*) => { $(
        $(#[$about])*
        #[derive(CustomResource, Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[kube(group = $group, version = "v1alpha1", kind = $kind, namespaced, category = "cluster-api")]
        #[kube(derive = "PartialEq" $(, $($more)*)?)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $spec $fields
    )* };
}

kinds! {
    /// The cluster that `billet serve` runs for.
    "infrastructure.cluster.x-k8s.io" "BilletCluster" (status = "Status") struct ClusterSpec {
        /// Filled in if it is left out.
        pub control_plane_endpoint: Option<Endpoint>,
    }

    /// Makes BilletClusters.
    "infrastructure.cluster.x-k8s.io" "BilletClusterTemplate" struct ClusterTemplateSpec {
        pub template: Template<ClusterSpec>,
    }

    /// Stands for that cluster's control plane, which Cluster API does not manage. Without it, Cluster API drains no
    /// Node and finds no Machine Ready.
    "controlplane.cluster.x-k8s.io" "BilletControlPlane" (status = "Status") struct ControlPlaneSpec {}

    /// One host out of a pool.
    "infrastructure.cluster.x-k8s.io" "BilletMachine" (
        status = "Status",
        printcolumn(name = "Host", type_ = "string", json_path = ".metadata.annotations.billet\\.dev/host"),
        printcolumn(name = "State", type_ = "string", json_path = ".status.conditions[0].reason")
    ) struct MachineSpec {
        /// Which Hosts will do, of those that have the label billet.dev/pool.
        pub host_selector: Option<LabelSelector>,
        /// Set by the controller, and the same as the Node's.
        #[serde(rename = "providerID")]
        pub provider_id: Option<String>,
    }

    /// Makes BilletMachines.
    "infrastructure.cluster.x-k8s.io" "BilletMachineTemplate" struct MachineTemplateSpec {
        pub template: Template<MachineSpec>,
    }

    /// The config of one Machine's host.
    "bootstrap.cluster.x-k8s.io" "BilletConfig" (status = "Status") struct ConfigSpec {
        /// A site config in TOML, as in a HostConfig.
        pub config: Option<String>,
    }

    /// Makes BilletConfigs.
    "bootstrap.cluster.x-k8s.io" "BilletConfigTemplate" struct ConfigTemplateSpec {
        pub template: Template<ConfigSpec>,
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Template<T: Default> {
    pub metadata: Metadata,
    pub spec: T,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Metadata {
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Endpoint {
    pub host: String,
    pub port: i32,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    /// For the contract v1beta1.
    pub ready: bool,
    /// Of a BilletControlPlane, for the contract v1beta1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub initialized: Option<bool>,
    pub initialization: Initialization,
    /// Of a BilletControlPlane: it has no Machines.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub external_managed_control_plane: Option<bool>,
    /// Of a BilletConfig.
    pub data_secret_name: Option<String>,
    /// Of a BilletMachine.
    pub addresses: Vec<Address>,
    pub conditions: Vec<Condition>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Initialization {
    pub provisioned: Option<bool>,
    pub data_secret_created: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub control_plane_initialized: Option<bool>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Address {
    pub r#type: String,
    pub address: String,
}
