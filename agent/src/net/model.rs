//! Links, addresses and routes, free of netlink's types.

use std::fmt;
use std::net::IpAddr;

use billet_api::config::Mac;
use billet_api::node_ip::{self, Origin};
use billet_api::statement::Nic;
use ipnet::IpNet;

/// A lifetime without end, as the kernel writes it.
pub const FOREVER: u32 = u32::MAX;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// The permanent address, where there is one.
    pub mac: Mac,
    pub driver: String,
    pub kind: Option<String>,
    /// A wired Ethernet device, as opposed to a virtual link.
    pub is_port: bool,
    pub up: bool,
    pub carrier: bool,
    pub mtu: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Address {
    pub link: u32,
    pub net: IpNet,
    /// The kernel stores this with the address, which is how the agent knows its own after a restart.
    pub origin: Origin,
    /// Seconds left.
    pub lifetime: u32,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct AddressFlags {
    pub tentative: bool,
    pub deprecated: bool,
    pub temporary: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Route {
    pub link: u32,
    pub to: IpNet,
    pub via: Option<IpAddr>,
    pub metric: u32,
    pub ours: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Observed {
    pub links: Vec<Link>,
    pub addresses: Vec<(Address, AddressFlags)>,
    /// Of the main table.
    pub routes: Vec<Route>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Raise(u32),
    SetMtu(u32, u32),
    /// Adds an address, or renews it in place.
    PutAddress(Address),
    RemoveAddress(Address),
    AddRoute(Route),
    RemoveRoute(Route),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Raise(link) => write!(f, "bring up link {link}"),
            Self::SetMtu(link, mtu) => write!(f, "set the MTU of link {link} to {mtu}"),
            Self::PutAddress(address) => write!(f, "add the address {}", address.net),
            Self::RemoveAddress(address) => write!(f, "remove the address {}", address.net),
            Self::AddRoute(route) => write!(f, "add the route to {}", route.to),
            Self::RemoveRoute(route) => write!(f, "remove the route to {}", route.to),
        }
    }
}

impl Observed {
    pub fn link(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    pub fn for_node_ip(&self) -> node_ip::Network {
        let address = |(address, flags): &(Address, AddressFlags)| {
            let link = self.link(address.link).filter(|_| node_ip::is_routable(address.net.addr()))?;
            Some(node_ip::Address {
                net: address.net,
                link: link.name.clone(),
                link_kind: link.kind.clone(),
                origin: address.origin,
                tentative: flags.tentative,
                deprecated: flags.deprecated,
                temporary: flags.temporary,
            })
        };
        let route = |route: &Route| {
            let link = self.link(route.link).filter(|link| link.carrier)?;
            Some(node_ip::Route { to: route.to, link: link.name.clone(), metric: route.metric })
        };
        node_ip::Network {
            addresses: self.addresses.iter().filter_map(address).collect(),
            routes: self.routes.iter().filter_map(route).collect(),
        }
    }

    /// The addresses on a link that are the host's own and ready for use.
    pub fn usable(&self, link: u32) -> impl Iterator<Item = IpNet> {
        let own = self
            .addresses
            .iter()
            .filter(move |(a, flags)| a.link == link && a.origin != Origin::Foreign && !flags.tentative);
        own.map(|(address, _)| address.net).filter(|net| node_ip::is_routable(net.addr()))
    }

    /// The ports, for the record.
    pub fn nics(&self) -> Vec<Nic> {
        let nic = |link: &Link| {
            let mut addresses: Vec<IpNet> = self.usable(link.index).collect();
            addresses.sort();
            addresses.truncate(16);
            Nic { name: link.name.clone(), mac: link.mac.to_string(), driver: link.driver.clone(), addresses }
        };
        self.links.iter().filter(|link| link.is_port).map(nic).collect()
    }
}
