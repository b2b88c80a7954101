//! What `kube` publishes, and the reasons that others give it to hold kubelet.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use billet_api::config::Config;
use billet_api::mesh::Advert;
use ipnet::IpNet;

use crate::model::channel::{Input, Output};
use crate::model::config::EffectiveConfig;

/// Of the built-in network.
pub const BRIDGE: &str = "cni0";

/// By name.
pub type Nodes = BTreeMap<String, NodeFacts>;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodeFacts {
    pub pod_ranges: Vec<IpNet>,
    /// Its InternalIPs.
    pub ips: Vec<IpAddr>,
    /// Whether it waits for a cloud controller.
    pub uninitialized: bool,
    /// Why it is not Ready, if it is not.
    pub unready: Option<String>,
    /// If it is in the mesh. One that cannot be read is empty, and proves nothing.
    pub advert: Option<Arc<Advert>>,
}

#[derive(Clone, Default, PartialEq)]
pub struct KubeStatus {
    pub applied: Option<Applied>,
    /// What the start of the services waits for, or has failed on.
    pub obstacle: Option<String>,
    pub version_skew: VersionSkew,
    /// How the node IPs were chosen, or what their choice waits for.
    pub node_ip_summary: String,
    /// Why other addresses were not chosen.
    pub passed_over_ips: String,
    pub route_warnings: String,
    /// What the built-in pod network waits for, or has failed on.
    pub pod_network_obstacle: String,
    /// Whether it has stepped aside for a plugin that was installed in the cluster.
    pub has_other_plugin: bool,
    /// Whether the watch of the Nodes is broken.
    pub is_api_away: bool,
}

/// The effective config and the node IPs that the services' settings were last written for.
#[derive(Clone, PartialEq)]
pub struct Applied {
    pub config: Config,
    pub ips: Vec<IpAddr>,
    pub kubelet: Kubelet,
}

/// Whether that goes for kubelet and kube-proxy too, or only for containerd.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kubelet {
    /// It is paused, or the host lacks credentials, node IPs or a fitting API server.
    Held,
    /// The image has none.
    Absent,
    Starting,
    Declared,
}

/// Whether the API server's version lets this kubelet start.
#[derive(Clone, Default, PartialEq)]
pub enum VersionSkew {
    #[default]
    Unchecked,
    Fits,
    TooNew(String),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hold {
    /// kops-controller renews nothing while the Node is Ready.
    KopsRenewal,
    /// kubelet registers only when it starts.
    Rejoin,
    VersionSkew,
}

/// kubelet is stopped while there is any reason. Each has one writer, so none can lift another's.
#[derive(Clone, Default)]
pub struct KubeletHolds(Output<BTreeSet<Hold>>);

impl KubeletHolds {
    pub fn set(&self, reason: Hold, is_held: bool) {
        self.0.edit(|reasons| if is_held { reasons.insert(reason) } else { reasons.remove(&reason) });
    }

    pub fn has(&self, reason: Hold) -> bool {
        self.0.get().contains(&reason)
    }

    pub fn input(&self) -> Input<BTreeSet<Hold>> {
        self.0.input()
    }
}

/// The host's own Node, if it is known to have one.
pub fn own_node<'a>(nodes: &'a Option<Nodes>, effective: &EffectiveConfig) -> Option<&'a NodeFacts> {
    nodes.as_ref()?.get(effective.name()?.as_str())
}

/// A Node's range counts if it is no wider than a /8 and lies in the cluster's, where that is known.
pub fn is_plausible(config: &Config, range: &IpNet) -> bool {
    let mut known =
        config.cluster.pod_cidrs.iter().filter(|all| all.addr().is_ipv4() == range.addr().is_ipv4()).peekable();
    range.prefix_len() >= 8 && (known.peek().is_none() || known.any(|all| all.contains(range)))
}
