//! From netlink's messages to the model.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use billet_api::config::{BondMode, HashPolicy, LacpRate, Mac};
use billet_api::net::node_ip::Origin;
use ipnet::IpNet;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{self, AddressAttribute, AddressMessage, AddressProtocol};
use rtnetlink::packet_route::link::{
    self, BondLacpRate, BondXmitHashPolicy, BridgeStpState, InfoBond, InfoBondPort, InfoBridge, InfoData, InfoPortData,
    InfoVlan, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage,
};
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteType,
};

use super::{OURS, OURS_ADVERTISED, OURS_LEASED, OURS_NEIGHBOURS, OURS_PEERS};
use crate::net::model::{Address, AddressFlags, FOREVER, Link, Owner, Route, Shape};

/// The link, and its permanent address if it may be a port. It is one if a device stands behind it.
pub fn link(message: LinkMessage) -> (Link, Option<Mac>) {
    let flags = message.header.flags;
    let mut link = Link {
        index: message.header.index,
        up: flags.contains(LinkFlags::Up),
        // Until the link runs, what is sent on it is dropped.
        carrier: flags.contains(LinkFlags::LowerUp | LinkFlags::Running),
        ..Link::default()
    };
    let (mut permanent, mut parent, mut ours, mut infos) = (None, 0, false, Vec::new());
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::Mtu(mtu) => link.mtu = mtu,
            LinkAttribute::Address(bytes) => link.mac = Mac(bytes.try_into().unwrap_or_default()),
            LinkAttribute::PermAddress(bytes) => permanent = bytes.try_into().ok(),
            LinkAttribute::Controller(master) => link.master = Some(master),
            LinkAttribute::Link(index) => parent = index,
            LinkAttribute::Group(group) => ours = group == u32::from(OURS),
            LinkAttribute::LinkInfo(all) => infos = all,
            _ => {}
        }
    }
    for info in infos {
        match info {
            LinkInfo::Kind(kind) => link.kind = Some(kind.to_string()),
            LinkInfo::Data(data) if ours => link.shape = shape(&data, parent),
            // A port without a permanent address has, in a bond, the one that it came with.
            LinkInfo::PortData(InfoPortData::BondPort(all)) => {
                let own = |info: &InfoBondPort| {
                    if let InfoBondPort::PermHwaddr(mac) = info { mac.clone().try_into().ok() } else { None }
                };
                permanent = permanent.or_else(|| all.iter().find_map(own));
            }
            _ => {}
        }
    }
    let is_ethernet = message.header.link_layer_type == LinkLayerType::Ether;
    let permanent = is_ethernet.then(|| permanent.map_or(link.mac, Mac));
    (link, permanent)
}

fn shape(data: &InfoData, parent: u32) -> Option<Shape> {
    Some(match data {
        InfoData::Bond(all) => {
            let (mut mode, mut rate, mut hash) = Default::default();
            for info in all {
                match info {
                    InfoBond::Mode(link::BondMode::Ieee8023Ad) => mode = BondMode::Lacp,
                    InfoBond::AdLacpRate(BondLacpRate::Fast) => rate = LacpRate::Fast,
                    InfoBond::XmitHashPolicy(BondXmitHashPolicy::Layer23) => hash = HashPolicy::Layer23,
                    InfoBond::XmitHashPolicy(BondXmitHashPolicy::Layer34) => hash = HashPolicy::Layer34,
                    _ => {}
                }
            }
            Shape::Bond { mode, rate, hash }
        }
        InfoData::Vlan(all) => Shape::Vlan {
            id: all.iter().find_map(|info| if let InfoVlan::Id(id) = info { Some(*id) } else { None })?,
            parent,
        },
        InfoData::Bridge(all) => Shape::Bridge { stp: !all.contains(&InfoBridge::StpState(BridgeStpState::Disabled)) },
        _ => return None,
    })
}

pub fn address(message: &AddressMessage) -> Option<(Address, AddressFlags)> {
    let (mut ip, mut origin, mut bits) = (None, Origin::Foreign, address::AddressFlags::empty());
    let (mut valid, mut preferred) = (FOREVER, FOREVER);
    for attribute in &message.attributes {
        match attribute {
            // Where there is a local address, the other one is the peer's.
            AddressAttribute::Local(local) => ip = Some(*local),
            AddressAttribute::Address(address) => ip = ip.or(Some(*address)),
            AddressAttribute::CacheInfo(lifetimes) => {
                (valid, preferred) = (lifetimes.ifa_valid, lifetimes.ifa_preferred)
            }
            AddressAttribute::Flags(flags) => bits = *flags,
            AddressAttribute::Protocol(AddressProtocol::Other(OURS)) => origin = Origin::Static,
            AddressAttribute::Protocol(AddressProtocol::Other(OURS_LEASED)) => origin = Origin::Dhcp,
            AddressAttribute::Protocol(AddressProtocol::Other(OURS_ADVERTISED)) => origin = Origin::Slaac,
            _ => {}
        }
    }
    let net = IpNet::new(ip?, message.header.prefix_len).ok()?;
    let flags = AddressFlags {
        tentative: bits.intersects(address::AddressFlags::Tentative | address::AddressFlags::Dadfailed),
        duplicate: bits.contains(address::AddressFlags::Dadfailed),
        deprecated: bits.contains(address::AddressFlags::Deprecated),
        // IPv6 uses the bit of IPv4's "secondary" for this.
        temporary: net.addr().is_ipv6() && bits.contains(address::AddressFlags::Secondary),
    };
    Some((Address { link: message.header.index, net, origin, valid, preferred }, flags))
}

/// One route for each next hop.
pub fn routes(message: &RouteMessage) -> Vec<Route> {
    let ip = |address: &RouteAddress| match address {
        RouteAddress::Inet(ip) => Some(IpAddr::from(*ip)),
        RouteAddress::Inet6(ip) => Some(IpAddr::from(*ip)),
        _ => None,
    };
    let gateway = |all: &[RouteAttribute]| {
        all.iter().find_map(|a| if let RouteAttribute::Gateway(via) = a { ip(via) } else { None })
    };
    let header = &message.header;
    let mut to: IpAddr = if header.address_family == AddressFamily::Inet {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let (mut metric, mut source, mut hops) = (0, None, Vec::new());
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(address) => to = ip(address).unwrap_or(to),
            RouteAttribute::Priority(priority) => metric = *priority,
            RouteAttribute::PrefSource(address) => source = ip(address),
            RouteAttribute::Oif(link) => hops.push((*link, gateway(&message.attributes))),
            RouteAttribute::MultiPath(all) => {
                hops.extend(all.iter().map(|hop| (hop.interface_index, gateway(&hop.attributes))))
            }
            _ => {}
        }
    }
    let counts = header.table == RouteHeader::RT_TABLE_MAIN && header.kind == RouteType::Unicast;
    let Some(to) = IpNet::new(to, header.destination_prefix_length).ok().filter(|_| counts) else { return Vec::new() };
    let owner = match header.protocol {
        RouteProtocol::Other(OURS) => Owner::Agent,
        RouteProtocol::Other(OURS_PEERS) => Owner::Peers,
        RouteProtocol::Other(OURS_NEIGHBOURS) => Owner::Neighbours,
        _ => Owner::Other,
    };
    hops.into_iter().map(|(link, via)| Route { link, to, via, metric, source, owner }).collect()
}
