//! Links, addresses and routes, free of netlink's types.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use billet_api::config::{BondMode, Hardware, HashPolicy, LacpRate, Mac};
use billet_api::identity::statement::Nic;
use billet_api::ip::Role;
use billet_api::net::node_ip::{self, Origin, bmc};
use ipnet::IpNet;

/// A lifetime without end, as the kernel writes it.
pub const FOREVER: u32 = u32::MAX;

/// Of the route to a node IP's segment. It is just behind the kernel's own metric, so that the pods' bridge wins where the
/// prefix is the node's pod range. The routes that come with addresses are behind it in turn.
pub const NEIGHBOUR_METRIC: u32 = 257;

/// The seconds from `now` to `until`. Decades are for ever.
pub fn lifetime(until: Duration, now: Duration) -> u32 {
    u32::try_from(until.saturating_sub(now).as_secs()).ok().filter(|left| *left < FOREVER / 4).unwrap_or(FOREVER)
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// The address in use, which on a bond's member is not its own.
    pub mac: Mac,
    /// Only a wired Ethernet device has this.
    pub port: Option<Hardware>,
    /// `VENDOR:PRODUCT` of a port that is a USB device.
    pub usb_id: Option<String>,
    /// Whether it is a port that is left alone unless the config names it.
    pub is_reserved: bool,
    pub kind: Option<String>,
    /// Only a link that the agent created has this.
    pub shape: Option<Shape>,
    /// The bond or bridge that it is a member of.
    pub master: Option<u32>,
    pub up: bool,
    pub carrier: bool,
    pub mtu: u32,
}

/// What is fixed when a link is created.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Bond { mode: BondMode, rate: LacpRate, hash: HashPolicy },
    Vlan { id: u16, parent: u32 },
    Bridge { stp: bool },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Address {
    pub link: u32,
    pub net: IpNet,
    /// The kernel stores this with the address, which is how the agent knows its own after a restart.
    pub origin: Origin,
    /// Seconds left.
    pub valid: u32,
    pub preferred: u32,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct AddressFlags {
    pub tentative: bool,
    /// Another machine has it.
    pub duplicate: bool,
    pub deprecated: bool,
    pub temporary: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    /// From the config, DHCP or a router.
    Agent,
    /// To another node's pods.
    Peers,
    /// To the machines on a node IP's segment, so that they are called from that address.
    Neighbours,
    Other,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub via: Option<IpAddr>,
    pub link: u32,
    pub to: IpNet,
    pub metric: u32,
    /// The address to send from.
    pub source: Option<IpAddr>,
    pub owner: Owner,
}

#[derive(Debug, Clone, Default)]
pub struct Observed {
    pub links: Vec<Link>,
    pub addresses: Vec<(Address, AddressFlags)>,
    /// Of the main table.
    pub routes: Vec<Route>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Change {
    Create(String, Shape),
    Delete(u32),
    /// Makes the first link a member of the second, or of nothing.
    SetMaster(u32, Option<u32>),
    SetMac(u32, Mac),
    SetMtu(u32, u32),
    SetUp(u32, bool),
    /// Adds an address, or renews it in place.
    PutAddress(Address),
    RemoveAddress(Address),
    AddRoute(Route),
    RemoveRoute(Route),
}

impl Change {
    pub fn describe(&self, observed: &Observed) -> impl fmt::Display {
        let name = |index: &u32| observed.link(*index).map_or("a link that is gone", |link| &link.name);
        match self {
            Self::Create(name, _) => format!("create {name}"),
            Self::Delete(link) => format!("delete {}", name(link)),
            Self::SetMaster(link, Some(master)) => format!("make {} a member of {}", name(link), name(master)),
            Self::SetMaster(link, None) => format!("release {}", name(link)),
            Self::SetMac(link, mac) => format!("give {} the address {mac}", name(link)),
            Self::SetMtu(link, mtu) => format!("set the MTU of {} to {mtu}", name(link)),
            Self::SetUp(link, up) => format!("bring {} {}", name(link), if *up { "up" } else { "down" }),
            Self::PutAddress(address) => format!("add {} to {}", address.net, name(&address.link)),
            Self::RemoveAddress(address) => format!("remove {} from {}", address.net, name(&address.link)),
            Self::AddRoute(route) => format!("add the route to {} on {}", route.to, name(&route.link)),
            Self::RemoveRoute(route) => format!("remove the route to {} on {}", route.to, name(&route.link)),
        }
    }
}

impl Link {
    /// A port, or a link that the agent has built on ports.
    pub fn is_managed(&self) -> bool {
        self.port.is_some() || self.shape.is_some()
    }

    pub fn permanent_mac(&self) -> Mac {
        self.port.as_ref().map_or(self.mac, |port| port.mac)
    }

    pub fn role(&self) -> Role {
        Role::of(&self.name, self.kind.as_deref())
    }
}

impl Observed {
    pub fn link(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    pub fn leads_to_bmc(&self, link: &Link) -> bool {
        if link.port.is_none() {
            return false;
        }
        let own = self.addresses.iter().filter(|(address, _)| address.link == link.index);
        let evidence = bmc::Evidence {
            name: &link.name,
            is_virtual: false,
            is_usb: link.usb_id.is_some(),
            usb_id: link.usb_id.as_deref(),
            addresses: own.map(|(address, _)| address.net.addr()).collect(),
            has_default_route: self.routes.iter().any(|route| route.link == link.index && route.to.prefix_len() == 0),
        };
        evidence.is_bmc_link()
    }

    pub fn for_node_ip(&self) -> node_ip::Network {
        let address = |(address, flags): &(Address, AddressFlags)| {
            let link = self.link(address.link).filter(|_| billet_api::ip::is_routable(address.net.addr()))?;
            Some(node_ip::Address {
                net: address.net,
                link: link.name.clone(),
                role: if self.leads_to_bmc(link) { Role::Bmc } else { link.role() },
                carrier: link.carrier,
                origin: address.origin,
                tentative: flags.tentative,
                deprecated: flags.deprecated,
                temporary: flags.temporary,
            })
        };
        let route = |route: &Route| {
            let link = self
                .link(route.link)
                .filter(|link| link.carrier && matches!(route.owner, Owner::Agent | Owner::Other))?;
            Some(node_ip::Route {
                to: route.to,
                link: link.name.clone(),
                metric: route.metric,
                via: route.via,
                source: None,
            })
        };
        node_ip::Network {
            addresses: self.addresses.iter().filter_map(address).collect(),
            routes: self.routes.iter().filter_map(route).collect(),
            awaited: Vec::new(),
        }
    }

    /// The addresses on a link that are the host's own and ready for use.
    pub fn usable(&self, link: u32) -> impl Iterator<Item = &Address> {
        let own = self
            .addresses
            .iter()
            .filter(move |(a, flags)| a.link == link && a.origin != Origin::Foreign && !flags.tentative);
        own.map(|(address, _)| address).filter(|address| billet_api::ip::is_routable(address.net.addr()))
    }

    /// Whether the link can speak to its IPv6 neighbours.
    pub fn has_link_local(&self, link: u32) -> bool {
        let is_local = |ip: IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        self.addresses
            .iter()
            .any(|(address, flags)| address.link == link && !flags.tentative && is_local(address.net.addr()))
    }

    /// The ports and the links built on them, for the record.
    pub fn nics(&self) -> Vec<Nic> {
        let nic = |link: &Link| {
            let mut addresses: Vec<IpNet> = self.usable(link.index).map(|address| address.net).collect();
            addresses.sort();
            addresses.truncate(16);
            let driver = link.port.as_ref().map(|port| port.driver.clone()).or(link.kind.clone()).unwrap_or_default();
            Nic { name: link.name.clone(), mac: link.permanent_mac().to_string(), driver, addresses }
        };
        let counts = |link: &&Link| link.is_managed() || self.usable(link.index).next().is_some();
        self.links.iter().filter(counts).map(nic).collect()
    }
}

#[cfg(test)]
mod tests {
    use billet_api::config::Config;

    use super::*;
    use crate::net::topology::tests::port;

    #[test]
    fn the_link_to_the_bmc_gives_no_node_ip() {
        for (usb_id, given) in
            [(None, "fde1:53ba:e9a0:de11::5/64"), (None, "16.1.15.2/30"), (Some("046b:ffb0"), "fd00:7::5/64")]
        {
            let link = Link { carrier: true, usb_id: usb_id.map(Into::into), ..port(1) };
            let net = given.parse().unwrap();
            let address = Address { link: link.index, net, origin: Origin::Dhcp, valid: 60, preferred: 60 };
            let observed =
                Observed { links: vec![link], addresses: vec![(address, AddressFlags::default())], routes: Vec::new() };
            let choice = node_ip::choose(&Config::default(), &observed.for_node_ip(), &[net.addr()]);
            assert!(
                choice.ips().is_empty() && choice.picks.iter().any(|pick| pick.reason.contains("BMC")),
                "{choice:?}"
            );
        }
    }
}
