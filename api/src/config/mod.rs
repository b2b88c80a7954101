//! The site config: its keys. `docs/config.md` describes each one.

mod check;
mod source;
mod value;

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use self::source::Source;
pub use self::value::{Certificates, Endpoint, Mac, Mirror, Peer, Registry, Size, Subnet};
use self::value::{cidr, cidrs};
use crate::identity::PublicKey;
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
    pub node: Node,
    pub network: Network,
    pub time: Time,
    pub registries: BTreeMap<Registry, RegistrySettings>,
    pub install: Install,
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
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum IpFamilies {
    DualStack,
    Ipv6Primary,
    Ipv4,
    Ipv6,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Network {
    /// Unset means "what DHCP and routers offer"; an empty list means none.
    pub dns: Option<Vec<IpAddr>>,
    pub search: Option<Vec<DnsName>>,
    pub links: Vec<Link>,
}

/// Settings for the ports that `match` selects. The default is what an undeclared port gets.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Link {
    #[serde(rename = "match")]
    pub selector: LinkSelector,
    pub dhcp4: Option<bool>,
    pub slaac: Option<bool>,
    #[serde(deserialize_with = "cidrs")]
    pub addresses: Vec<IpNet>,
    pub routes: Vec<Route>,
    pub mtu: Option<u32>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct LinkSelector {
    pub mac: Option<Mac>,
    pub name: Option<String>,
    pub driver: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Route {
    #[serde(deserialize_with = "cidr")]
    pub to: IpNet,
    pub via: Option<IpAddr>,
    pub metric: Option<u32>,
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
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Install {
    pub disk: Option<DiskSelector>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct DiskSelector {
    pub serial: Option<String>,
    pub wwn: Option<String>,
    pub model: Option<String>,
    pub path: Option<String>,
    pub transport: Option<String>,
    pub min_size: Option<Size>,
    pub max_size: Option<Size>,
}

impl Cluster {
    pub fn runs_kube_proxy(&self) -> bool {
        self.kube_proxy.unwrap_or(true)
    }

    pub fn domain(&self) -> String {
        self.domain.as_ref().map_or_else(|| "cluster.local".into(), DnsName::to_string)
    }
}

impl Link {
    /// DHCP is on unless the link has a static IPv4 address.
    pub fn uses_dhcp4(&self) -> bool {
        self.dhcp4.unwrap_or_else(|| !self.addresses.iter().any(|net| net.addr().is_ipv4()))
    }

    pub fn uses_slaac(&self) -> bool {
        self.slaac.unwrap_or(true)
    }
}

impl LinkSelector {
    /// Whether every key that is given fits the port.
    pub fn matches(&self, name: &str, mac: Mac, driver: &str) -> bool {
        let fits = |pattern: &Option<String>, text: &str| {
            pattern.as_ref().is_none_or(|pattern| wildmatch::WildMatch::new(pattern).matches(text))
        };
        self.mac.is_none_or(|wanted| wanted == mac) && fits(&self.name, name) && fits(&self.driver, driver)
    }
}
