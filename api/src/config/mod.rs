//! The site config: its keys. `docs/config.md` describes each one.

mod check;
mod check_network;
mod extras;
pub mod host_config;
mod install;
pub mod kernel_arguments;
mod kubernetes;
mod network;
mod source;
mod value;

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use self::extras::{Image, ImageFile, RootPath, Sysctls};
pub use self::host_config::{HostConfig, Layer};
pub use self::install::{DiskSelector, Install, InstallMode, Netboot};
pub use self::kubernetes::{Fields, Kops, overlay};
pub use self::network::{
    BondMode, Declared, Hardware, HashPolicy, Kind, LacpRate, Link, LinkName, LinkRef, LinkSelector, Network, PciPath,
    Route,
};
pub use self::source::{Setting, Source};
use self::value::cidrs;
pub use self::value::{Bypass, Certificates, Endpoint, Mac, Mirror, Peer, Registry, Size, Subnet};
use crate::identity::PublicKey;
use crate::marks::Taint;
use crate::name::{DnsName, HostName};

/// The one format version so far.
pub const VERSION: u32 = 1;
/// Where `billet serve` listens unless told otherwise.
pub const ENROL_PORT: u16 = 7443;

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub version: u32,
    pub cluster: Cluster,
    pub enrol: Enrol,
    pub kops: Kops,
    pub node: Node,
    pub kubelet: Fields,
    pub kube_proxy: Fields,
    pub network: Network,
    pub pods: Pods,
    pub time: Time,
    pub proxy: Proxy,
    pub trust: Trust,
    pub registries: BTreeMap<Registry, RegistrySettings>,
    pub install: Install,
    pub netboot: Netboot,
    pub image: Image,
    pub sysctls: Sysctls,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Cluster {
    pub api_server: Option<Endpoint>,
    pub kubernetes_version: Option<String>,
    #[serde(deserialize_with = "cidrs", skip_serializing_if = "Vec::is_empty")]
    pub pod_cidrs: Vec<IpNet>,
    #[serde(deserialize_with = "cidrs", skip_serializing_if = "Vec::is_empty")]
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
#[serde(rename_all = "kebab-case")]
pub enum Cni {
    #[default]
    Builtin,
    None,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Enrol {
    pub servers: Vec<Endpoint>,
    pub server_keys: Vec<PublicKey>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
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
#[serde(rename_all = "kebab-case")]
pub enum IpFamilies {
    DualStack,
    Ipv6Primary,
    Ipv4,
    Ipv6,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Pods {
    pub masquerade_ipv4: bool,
    pub masquerade_ipv6: bool,
    /// Whether to tell the segment of the node's IPv6 pod range, by a route option in router advertisements.
    pub announce: bool,
}

impl Default for Pods {
    fn default() -> Self {
        Self { masquerade_ipv4: true, masquerade_ipv6: false, announce: false }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Proxy {
    pub url: Option<Mirror>,
    pub bypass: Vec<Bypass>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Trust {
    /// Authorities that may vouch for any registry or proxy, beside the public ones.
    pub ca: Option<Certificates>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Time {
    pub servers: Vec<Peer>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct RegistrySettings {
    pub mirrors: Vec<Mirror>,
    /// Authorities that may vouch for this registry and its mirrors.
    pub ca: Option<Certificates>,
}

impl Cluster {
    pub fn runs_kube_proxy(&self) -> bool {
        self.kube_proxy.unwrap_or(true)
    }

    pub fn domain(&self) -> String {
        self.domain.as_ref().map_or_else(|| "cluster.local".into(), DnsName::to_string)
    }
}
