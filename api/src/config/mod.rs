//! The site config: its keys. `docs/config.md` describes each one.

mod addresses;
mod check;
mod check_network;
mod components;
mod containerd;
mod extras;
mod fault;
pub mod firewall;
pub mod host_config;
mod install;
pub mod kernel_arguments;
mod kubernetes;
mod nesting;
mod network;
pub mod policy;
mod remote;
#[cfg(feature = "schema")]
pub mod schema;
mod source;
mod strict;
mod table;
mod update;
mod value;
mod volumes;
mod wireguard;

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use self::addresses::{cluster_range, families};
pub use self::components::{ComponentFault, check_feature_gate, feature_gates};
pub use self::containerd::{Containerd, Runtime};
pub use self::extras::{Image, ImageFile, Kernel, RootPath, Set, Sysctls};
use self::firewall::Firewall;
pub use self::host_config::HostConfig;
pub use self::install::{BY_ID, DiskSelector, Install, InstallMode, Netboot};
pub use self::kubernetes::{Fields, Kops, overlay};
pub use self::nesting::parse_toml;
pub use self::network::{
    BondMode, Declared, Hardware, HashPolicy, Kind, LacpRate, Link, LinkName, LinkRef, LinkSelector, Network, PciPath,
    Route,
};
pub use self::remote::{Layer, Login, MAX_RESPONSE, RemoteConfig};
pub use self::source::{Setting, Source, read_toml};
pub use self::update::Update;
use self::value::cidrs;
pub use self::value::{Bypass, Certificates, Endpoint, HostPort, Mac, Mirror, Peer, Registry, Size, Subnet};
pub use self::volumes::{Format, KEPT_FOLDERS, VOLUMES_FOLDER, Volume, Volumes};
pub use self::wireguard::{Mesh, WireGuardLink, WireGuardPeer, tunnel_mtu};
use crate::identity::PublicKey;
use crate::labels::Taint;
use crate::name::{DnsName, HostName};

/// The one format version so far.
pub const VERSION: u32 = 1;
/// Where `billet serve` listens unless told otherwise.
pub const ENROL_PORT: u16 = 7443;

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The format's version, which is 1.
    pub version: u32,
    /// The cluster to join. `billet serve` fills in what is left out.
    pub cluster: Cluster,
    /// Where `billet serve` is, and its public keys.
    pub enrol: Enrol,
    /// Joining through kops-controller.
    pub kops: Kops,
    /// The Node's name, addresses, labels and taints.
    pub node: Node,
    /// Fields of a KubeletConfiguration.
    pub kubelet: Fields,
    /// Fields of a KubeProxyConfiguration.
    pub kube_proxy: Fields,
    /// Runtime handlers, and containerd's own settings.
    pub containerd: Containerd,
    /// Manifests of pods that kubelet runs by itself, in YAML or JSON, by name. An empty one takes the pod away.
    pub static_pods: BTreeMap<HostName, String>,
    /// Ports, bonds, VLANs, bridges and resolvers.
    pub network: Network,
    /// The built-in pod network.
    pub pods: Pods,
    /// What may come in to the host.
    pub firewall: Firewall,
    /// An encrypted network among the nodes, wherever they are.
    pub mesh: Mesh,
    /// NTP servers.
    pub time: Time,
    /// Where the logs of the agent, the kernel and the services are sent.
    pub logs: Logs,
    /// An HTTP proxy for pulling images.
    pub proxy: Proxy,
    /// Private certificate authorities.
    pub trust: Trust,
    /// Mirrors and authorities, by registry.
    pub registries: BTreeMap<Registry, RegistrySettings>,
    /// What a host that starts from the network or the ISO does with its disks.
    pub install: Install,
    /// Disks, partitions, arrays and groups for pods, by name.
    pub volumes: Volumes,
    /// Where a netbooted host fetches its root.
    pub netboot: Netboot,
    /// What `billet image` adds to the root.
    pub image: Image,
    /// Modules to load though nothing has asked for them.
    pub kernel: Kernel,
    /// Kernel settings, such as `vm.max_map_count`.
    pub sysctls: Sysctls,
    /// How long pods may hold up a reboot or a power-off.
    pub shutdown: Shutdown,
    /// Whose releases to take, and what a new one must pass.
    pub update: Update,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Shutdown {
    /// The most that all pods together are given to stop.
    pub grace_seconds: u32,
}

impl Default for Shutdown {
    fn default() -> Self {
        Self { grace_seconds: 300 }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Cluster {
    pub api_server: Option<Endpoint>,
    /// In place of `api_server`: the host uses whichever of these is ready.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub api_servers: Vec<Endpoint>,
    /// Whose `billet cluster init` may put a host with a control-plane image in a control plane.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub operator_keys: Vec<PublicKey>,
    pub kubernetes_version: Option<String>,
    #[serde(deserialize_with = "cidrs", skip_serializing_if = "Vec::is_empty")]
    #[cfg_attr(feature = "schema", schemars(with = "Vec<String>"))]
    pub pod_cidrs: Vec<IpNet>,
    #[serde(deserialize_with = "cidrs", skip_serializing_if = "Vec::is_empty")]
    #[cfg_attr(feature = "schema", schemars(with = "Vec<String>"))]
    pub service_cidrs: Vec<IpNet>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub dns: Vec<IpAddr>,
    pub domain: Option<DnsName>,
    pub kube_proxy: Option<bool>,
    pub cni: Cni,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub cloud_controller: bool,
    pub ca: Option<Certificates>,
    pub client_ca: Option<Certificates>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Cni {
    #[default]
    Builtin,
    None,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Enrol {
    pub servers: Vec<Endpoint>,
    pub server_keys: Vec<PublicKey>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Node {
    pub name: Option<HostName>,
    pub ip_families: Option<IpFamilies>,
    pub ip_subnets: Vec<Subnet>,
    pub ips: Vec<IpAddr>,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum IpFamilies {
    DualStack,
    Ipv6Primary,
    Ipv4,
    Ipv6,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Pods {
    pub masquerade_ipv4: bool,
    pub masquerade_ipv6: bool,
    /// Whether to tell the segment of the node's IPv6 pod range, by a route option in router advertisements.
    pub announce: bool,
    /// Whether NetworkPolicies are enforced.
    pub network_policy: bool,
}

impl Default for Pods {
    fn default() -> Self {
        Self { masquerade_ipv4: true, masquerade_ipv6: false, announce: false, network_policy: true }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Proxy {
    pub url: Option<Mirror>,
    pub bypass: Vec<Bypass>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Trust {
    /// Authorities that may vouch for any registry or proxy, beside the public ones.
    pub ca: Option<Certificates>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Logs {
    /// `HOST:PORT` of a server for syslog over TLS.
    pub syslog: Option<HostPort>,
    /// The address of a collector for OTLP over HTTP, to which `/v1/logs` is added.
    pub otlp: Option<Mirror>,
    /// The only authorities that may vouch for them, in place of the public ones and `trust.ca`.
    pub ca: Option<Certificates>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Time {
    pub servers: Vec<Peer>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct RegistrySettings {
    pub mirrors: Vec<Mirror>,
    /// Authorities that may vouch for this registry and its mirrors.
    pub ca: Option<Certificates>,
}

impl Config {
    pub fn enforces_policies(&self) -> bool {
        self.cluster.cni == Cni::Builtin && self.pods.network_policy
    }

    /// Those of the API servers that are given by address.
    pub fn api_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let all = self.cluster.api_server.iter().chain(&self.cluster.api_servers);
        all.filter(|server| !server.is_local()).filter_map(Endpoint::ip)
    }
}

impl Cluster {
    pub fn runs_kube_proxy(&self) -> bool {
        self.kube_proxy.unwrap_or(true)
    }

    pub fn domain(&self) -> String {
        self.domain.as_ref().map_or_else(|| "cluster.local".into(), DnsName::to_string)
    }
}
