//! The `[network]` table: ports, and the bonds, VLANs and bridges that are built on them.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use wildmatch::WildMatch;

use super::WireGuardLink;
use super::value::{Mac, cidr, cidrs};
use crate::name::DnsName;
use crate::text::serde_as_text;

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Network {
    /// Unset means "what DHCP and routers offer"; an empty list means none.
    pub dns: Option<Vec<IpAddr>>,
    pub search: Option<Vec<DnsName>>,
    pub hosts: BTreeMap<DnsName, Vec<IpAddr>>,
    /// Whether a DHCPv4 lease is used past its end, for as long as no server answers.
    pub keep_leases: bool,
    #[serde(deserialize_with = "links")]
    #[cfg_attr(feature = "schema", schemars(with = "LinksSchema"))]
    pub links: Vec<Link>,
    pub bonds: BTreeMap<LinkName, Link>,
    pub vlans: BTreeMap<LinkName, Link>,
    pub bridges: BTreeMap<LinkName, Link>,
    pub wireguard: BTreeMap<LinkName, WireGuardLink>,
}

/// The settings of a link of any kind. The default is what an undeclared port gets.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Link {
    /// The entry's key, where `network.links` is a table.
    #[serde(skip)]
    pub label: Option<String>,
    #[serde(rename = "match")]
    pub selector: LinkSelector,
    pub dhcp4: Option<bool>,
    pub dhcp6: Option<bool>,
    pub slaac: Option<bool>,
    #[serde(deserialize_with = "cidrs")]
    #[cfg_attr(feature = "schema", schemars(with = "Vec<String>"))]
    pub addresses: Vec<IpNet>,
    pub gateways: Vec<IpAddr>,
    pub routes: Vec<Route>,
    pub metric: Option<u32>,
    pub mtu: Option<u32>,
    /// Of a bond or a bridge.
    pub members: Vec<LinkRef>,
    pub mode: Option<BondMode>,
    pub lacp_rate: Option<LacpRate>,
    pub hash: Option<HashPolicy>,
    /// Of a VLAN.
    pub id: Option<u16>,
    pub parent: Option<LinkRef>,
    /// Of a bridge.
    pub stp: Option<bool>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Port,
    Bond,
    Vlan,
    Bridge,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub enum BondMode {
    #[default]
    #[serde(rename = "active-backup")]
    ActiveBackup,
    #[serde(rename = "802.3ad")]
    Lacp,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum LacpRate {
    #[default]
    Slow,
    Fast,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub enum HashPolicy {
    #[default]
    #[serde(rename = "layer2")]
    Layer2,
    #[serde(rename = "layer2+3")]
    Layer23,
    #[serde(rename = "layer3+4")]
    Layer34,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct LinkSelector {
    pub mac: Option<Mac>,
    pub pci: Option<PciPath>,
    pub name: Option<String>,
    pub driver: Option<String>,
}

/// What a selector is matched against.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Hardware {
    /// The permanent address, where there is one.
    pub mac: Mac,
    pub pci: Option<PciPath>,
    /// The kernel's name, and those that other systems would give the port.
    pub names: Vec<String>,
    pub driver: String,
}

/// A member or a parent. Text is a MAC address, a PCI path, or else the name of a declared link or of ports.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LinkRef(pub LinkSelector);

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Route {
    #[serde(deserialize_with = "cidr")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub to: IpNet,
    pub via: Option<IpAddr>,
    pub metric: Option<u32>,
}

/// An entry of `links`, `bonds`, `vlans` or `bridges`.
#[derive(Debug, Clone)]
pub struct Declared<'a> {
    pub kind: Kind,
    /// Empty for ports.
    pub name: &'a str,
    /// Its path in the config.
    pub field: String,
    pub link: &'a Link,
}

impl Network {
    pub fn declared(&self) -> Vec<Declared<'_>> {
        let ports = self.links.iter().enumerate().map(|(index, link)| {
            let place = link.label.as_ref().map_or_else(|| format!("[{index}]"), |label| format!(".{label}"));
            Declared { kind: Kind::Port, name: "", field: format!("network.links{place}"), link }
        });
        let tables = [
            (Kind::Bond, "bonds", &self.bonds),
            (Kind::Vlan, "vlans", &self.vlans),
            (Kind::Bridge, "bridges", &self.bridges),
        ];
        let built = tables.into_iter().flat_map(|(kind, key, table)| {
            table.iter().map(move |(name, link)| Declared {
                kind,
                name: &name.0,
                field: format!("network.{key}.{name}"),
                link,
            })
        });
        ports.chain(built).collect()
    }
}

impl Link {
    fn has_static(&self, ipv4: bool) -> bool {
        self.addresses.iter().any(|net| net.addr().is_ipv4() == ipv4)
    }

    /// DHCP is on unless the link has a static IPv4 address.
    pub fn uses_dhcp4(&self) -> bool {
        self.dhcp4.unwrap_or_else(|| !self.has_static(true))
    }

    /// Whether to ask DHCPv6 for an address, given whether a router says to.
    pub fn uses_dhcp6(&self, managed: bool) -> bool {
        self.dhcp6.unwrap_or_else(|| managed && !self.has_static(false))
    }

    pub fn uses_slaac(&self) -> bool {
        self.slaac.unwrap_or(true)
    }

    /// `routes`, and a default route for each of `gateways`.
    pub fn all_routes(&self) -> impl Iterator<Item = Route> {
        let default = |via: &IpAddr| Route { to: IpNet::new_assert(*via, 0).trunc(), via: Some(*via), metric: None };
        self.routes.iter().cloned().chain(self.gateways.iter().map(default))
    }

    /// The links that this one is built on.
    pub fn lower(&self) -> impl Iterator<Item = &LinkRef> {
        self.members.iter().chain(&self.parent)
    }
}

impl LinkSelector {
    /// Whether every key that is given fits the port.
    pub fn matches(&self, port: &Hardware) -> bool {
        let fits = |pattern: &Option<String>, texts: &[String]| {
            pattern.as_ref().is_none_or(|pattern| texts.iter().any(|text| WildMatch::new(pattern).matches(text)))
        };
        self.mac.is_none_or(|mac| mac == port.mac)
            && self.pci.is_none_or(|pci| Some(pci) == port.pci)
            && fits(&self.name, &port.names)
            && fits(&self.driver, std::slice::from_ref(&port.driver))
    }

    /// The name, if that is all there is.
    pub fn only_name(&self) -> Option<&str> {
        self.name.as_deref().filter(|_| self.mac.is_none() && self.pci.is_none() && self.driver.is_none())
    }

    /// Whether this certainly fits every port that `other` fits.
    pub(super) fn covers(&self, other: &Self) -> bool {
        let wider = |own: &Option<String>, other: &Option<String>| match (own.as_deref(), other.as_deref()) {
            (None | Some("*"), _) => true,
            (Some(own), Some(other)) => {
                own == other || (!other.contains(['*', '?']) && WildMatch::new(own).matches(other))
            }
            (Some(_), None) => false,
        };
        self.mac.is_none_or(|mac| other.mac == Some(mac))
            && self.pci.is_none_or(|pci| other.pci == Some(pci))
            && wider(&self.name, &other.name)
            && wider(&self.driver, &other.driver)
    }
}

impl fmt::Display for LinkSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mac, pci) = (self.mac.map(|mac| mac.to_string()), self.pci.map(|pci| pci.to_string()));
        let parts: Vec<String> = [mac, pci, self.name.clone(), self.driver.clone()].into_iter().flatten().collect();
        f.write_str(&if parts.is_empty() { "any port".into() } else { parts.join(" ") })
    }
}

impl<'de> Deserialize<'de> for LinkRef {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct TextOrTable;

        impl<'de> Visitor<'de> for TextOrTable {
            type Value = LinkSelector;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a name, a MAC address, a PCI path, or a table like `match`")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<LinkSelector, E> {
                let (text, none) = (text.trim(), LinkSelector::default());
                match (text.parse(), text.parse()) {
                    (Ok(pci), _) => Ok(LinkSelector { pci: Some(pci), ..none }),
                    (_, Ok(mac)) => Ok(LinkSelector { mac: Some(mac), ..none }),
                    // No link has a colon in its name.
                    _ if text.contains(':') => Err(E::custom(format!("{text:?} is no MAC address and no PCI path"))),
                    _ => Ok(LinkSelector { name: Some(text.into()), ..none }),
                }
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<LinkSelector, A::Error> {
                LinkSelector::deserialize(MapAccessDeserializer::new(map))
            }
        }

        deserializer.deserialize_any(TextOrTable).map(Self)
    }
}

/// A list is replaced by a later source; a table merges with it, and is taken in the order of its keys.
fn links<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Link>, D::Error> {
    struct ListOrTable;

    impl<'de> Visitor<'de> for ListOrTable {
        type Value = Vec<Link>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("[[network.links]] entries, or [network.links.LABEL] tables")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Vec<Link>, A::Error> {
            Vec::deserialize(SeqAccessDeserializer::new(list))
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Vec<Link>, A::Error> {
            let mut all = Vec::new();
            while let Some(label) = map.next_key::<String>()? {
                if ["match", "addresses", "gateways", "routes", "dhcp4", "dhcp6", "slaac", "mtu"].contains(&&*label) {
                    return Err(de::Error::custom(
                        "write [[network.links]] with two brackets, or [network.links.LABEL]",
                    ));
                }
                all.push(Link { label: Some(label), ..map.next_value()? });
            }
            all.sort_by(|a, b| a.label.cmp(&b.label));
            Ok(all)
        }
    }

    deserializer.deserialize_any(ListOrTable)
}

/// The name of a link that the agent creates.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkName(String);

impl FromStr for LinkName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_port = text.strip_prefix("eth").is_some_and(|rest| rest.parse::<u32>().is_ok());
        if text.len() > 15 {
            Err(format!("{text:?} has {} bytes, and the kernel's limit for a link's name is 15", text.len()))
        } else if !text.starts_with(|c: char| c.is_ascii_alphanumeric())
            || !text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        {
            Err(format!(
                "{text:?} is no name for a link: start with a letter or digit, and use those, '-', '_' and '.'"
            ))
        } else if is_port || ["all", "default", "lo"].contains(&text) {
            Err(format!("the kernel uses the name {text} itself"))
        } else {
            Ok(Self(text.into()))
        }
    }
}

impl fmt::Display for LinkName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The place of a PCI device, as `lspci` prints it: `[DOMAIN:]BUS:SLOT.FUNCTION`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciPath {
    pub domain: u32,
    pub bus: u8,
    pub slot: u8,
    pub function: u8,
}

impl FromStr for PciPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = || {
            let (device, function) = text.strip_prefix("pci-").unwrap_or(text).split_once('.')?;
            let (domain, bus, slot) = match device.split(':').collect::<Vec<&str>>()[..] {
                [bus, slot] => ("0", bus, slot),
                [domain, bus, slot] => (domain, bus, slot),
                _ => return None,
            };
            let hex = |text: &str, limit: u8| u8::from_str_radix(text, 16).ok().filter(|number| *number <= limit);
            let domain = u32::from_str_radix(domain, 16).ok()?;
            Some(Self { domain, bus: hex(bus, 255)?, slot: hex(slot, 31)?, function: hex(function, 7)? })
        };
        read().ok_or_else(|| format!("{text:?} is not a PCI path such as 0000:03:00.1"))
    }
}

impl fmt::Display for PciPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{}", self.domain, self.bus, self.slot, self.function)
    }
}

serde_as_text!(LinkName);
serde_as_text!(PciPath);

/// Stands for `network.links` in the schema, which may be a list or a table by label.
#[cfg(feature = "schema")]
pub(super) struct LinksSchema;
