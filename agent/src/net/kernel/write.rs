//! From a change to netlink's requests.

use std::net::IpAddr;

use anyhow::Result;
use billet_api::config::{BondMode, HashPolicy, LacpRate};
use billet_api::net::node_ip::Origin;
use futures_util::StreamExt;
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::packet_route::address::{AddressAttribute, AddressFlags, AddressMessage, AddressProtocol, CacheInfo};
use rtnetlink::packet_route::link::{
    self, BondLacpRate, BondXmitHashPolicy, BridgeStpState, LinkAttribute, LinkMessage,
};
use rtnetlink::packet_route::route::{RouteMessage, RouteProtocol, RouteScope};
use rtnetlink::{Handle, LinkBond, LinkBridge, LinkUnspec, LinkVlan, RouteMessageBuilder};

use super::{OURS, OURS_ADVERTISED, OURS_LEASED, OURS_NEIGHBOURS, OURS_PEERS};
use crate::net::model::{Address, Change, NEIGHBOUR_METRIC, Owner, Route, Shape};

/// Milliseconds between looks at the carrier of a bond's members.
const MONITOR: u32 = 100;

pub async fn apply(mut handle: Handle, change: &Change) -> Result<()> {
    use RouteNetlinkMessage::{DelAddress, DelLink, DelRoute, NewAddress, NewLink, NewRoute, SetLink};

    let link = |index: &u32| LinkUnspec::new_with_index(*index);
    let (message, flags) = match change {
        Change::Create(name, shape) => (NewLink(new_link(name, *shape)), NLM_F_CREATE | NLM_F_EXCL),
        Change::Delete(index) => (DelLink(link(index).build()), 0),
        Change::SetMaster(index, master) => (SetLink(link(index).controller(master.unwrap_or(0)).build()), 0),
        Change::SetMac(index, mac) => (SetLink(link(index).address(mac.0.into()).build()), 0),
        Change::SetMtu(index, mtu) => (SetLink(link(index).mtu(*mtu).build()), 0),
        Change::SetUp(index, true) => (SetLink(link(index).up().build()), 0),
        Change::SetUp(index, false) => (SetLink(link(index).down().build()), 0),
        Change::PutAddress(address) => (NewAddress(address_message(&handle, address)), NLM_F_CREATE | NLM_F_REPLACE),
        Change::RemoveAddress(address) => (DelAddress(address_message(&handle, address)), 0),
        // Appending lets two links have the same route at the same metric, and displaces nobody else's.
        Change::AddRoute(route) => (NewRoute(route_message(route)?), NLM_F_CREATE | NLM_F_APPEND),
        Change::RemoveRoute(route) => (DelRoute(route_message(route)?), 0),
    };
    let mut request = NetlinkMessage::from(message);
    request.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
    let mut answers = handle.request(request)?;
    while let Some(answer) = answers.next().await {
        if let NetlinkPayload::Error(error) = answer.payload {
            return Err(error.to_io().into());
        }
    }
    Ok(())
}

fn new_link(name: &str, shape: Shape) -> LinkMessage {
    let mut message = match shape {
        Shape::Bond { mode: BondMode::ActiveBackup, .. } => {
            LinkBond::new(name).mode(link::BondMode::ActiveBackup).miimon(MONITOR).build()
        }
        Shape::Bond { mode: BondMode::Lacp, rate, hash } => LinkBond::new(name)
            .mode(link::BondMode::Ieee8023Ad)
            .miimon(MONITOR)
            .ad_lacp_rate(if rate == LacpRate::Fast { BondLacpRate::Fast } else { BondLacpRate::Slow })
            .xmit_hash_policy(match hash {
                HashPolicy::Layer2 => BondXmitHashPolicy::Layer2,
                HashPolicy::Layer23 => BondXmitHashPolicy::Layer23,
                HashPolicy::Layer34 => BondXmitHashPolicy::Layer34,
            })
            .build(),
        Shape::Vlan { id, parent } => LinkVlan::new(name, parent, id).build(),
        Shape::Bridge { stp } => LinkBridge::new(name)
            .stp_state(if stp { BridgeStpState::KernelStp } else { BridgeStpState::Disabled })
            .build(),
    };
    // It stays down until it has its address and its settings.
    (message.header.flags, message.header.change_mask) = Default::default();
    message.attributes.push(LinkAttribute::Group(OURS.into()));
    message
}

fn address_message(handle: &Handle, address: &Address) -> AddressMessage {
    let mut message =
        handle.address().add(address.link, address.net.addr(), address.net.prefix_len()).message_mut().clone();
    let mut lifetimes = CacheInfo::default();
    (lifetimes.ifa_valid, lifetimes.ifa_preferred) = (address.valid, address.preferred);
    let mark = match address.origin {
        Origin::Dhcp => OURS_LEASED,
        Origin::Slaac => OURS_ADVERTISED,
        _ => OURS,
    };
    message
        .attributes
        .extend([AddressAttribute::CacheInfo(lifetimes), AddressAttribute::Protocol(AddressProtocol::Other(mark))]);
    // In IPv6 it is for the router to say what is on the link (RFC 5942).
    if address.net.addr().is_ipv6() && address.origin != Origin::Static {
        message.attributes.push(AddressAttribute::Flags(AddressFlags::Noprefixroute));
    } else {
        message.attributes.push(AddressAttribute::RoutePriority(NEIGHBOUR_METRIC + 1));
    }
    message
}

fn route_message(route: &Route) -> Result<RouteMessage> {
    let builder = RouteMessageBuilder::<IpAddr>::new().destination_prefix(route.to.addr(), route.to.prefix_len())?;
    let mark = match route.owner {
        Owner::Peers => OURS_PEERS,
        Owner::Neighbours => OURS_NEIGHBOURS,
        Owner::Agent | Owner::Other => OURS,
    };
    let mut builder = builder.output_interface(route.link).priority(route.metric).protocol(RouteProtocol::Other(mark));
    if let Some(source) = route.source {
        builder = builder.pref_source(source)?;
    }
    Ok(match route.via {
        // A gateway is a neighbour, even where the address's own prefix does not cover it, as with a /32 lease.
        Some(via) => builder.gateway(via)?.onlink(),
        None => builder.scope(RouteScope::Link),
    }
    .build())
}
