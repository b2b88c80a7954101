//! All that touches rtnetlink.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result};
use billet_api::config::Mac;
use billet_api::node_ip::Origin;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use ipnet::IpNet;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{self, AddressAttribute, AddressMessage, AddressProtocol, CacheInfo};
use rtnetlink::packet_route::link::{LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage};
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use rtnetlink::{Handle, LinkUnspec, MulticastGroup, RouteMessageBuilder};
use tokio::task::JoinSet;

use super::model::{Address, AddressFlags, Change, FOREVER, Link, Observed, Route};

/// The protocol numbers with which the agent marks what it creates. It removes nothing else.
const OURS: u8 = 177;
const OURS_LEASED: u8 = 178;

pub struct Kernel {
    handle: Handle,
    events: BoxStream<'static, ()>,
    /// The sockets' tasks, which end with this.
    _tasks: JoinSet<()>,
}

impl Kernel {
    pub fn connect() -> Result<Self> {
        use MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route, Link};
        // Events have a socket of their own, so that a flood of them cannot crowd out an answer.
        let (listener, _, events) =
            rtnetlink::new_multicast_connection(&[Link, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route])?;
        let (connection, handle, _) = rtnetlink::new_connection()?;
        let mut tasks = JoinSet::new();
        tasks.spawn(listener);
        tasks.spawn(connection);
        Ok(Self { handle, events: events.map(drop).boxed(), _tasks: tasks })
    }

    pub async fn changed(&mut self) -> Result<()> {
        self.events.next().await.context("the kernel's events have stopped")
    }

    pub async fn observe(&mut self) -> Result<Observed> {
        while let Some(Some(())) = self.events.next().now_or_never() {}
        let mut observed = Observed {
            links: self.handle.link().get().execute().map_ok(link).try_collect().await?,
            ..Observed::default()
        };
        let mut addresses = self.handle.address().get().execute();
        while let Some(message) = addresses.try_next().await? {
            observed.addresses.extend(address(&message));
        }
        for family in [RouteMessageBuilder::<Ipv4Addr>::new().build(), RouteMessageBuilder::<Ipv6Addr>::new().build()] {
            let mut all = self.handle.route().get(family).execute();
            while let Some(message) = all.try_next().await? {
                observed.routes.extend(routes(&message));
            }
        }
        Ok(observed)
    }

    pub async fn apply(&self, change: &Change) -> Result<()> {
        let add =
            |address: &Address| self.handle.address().add(address.link, address.net.addr(), address.net.prefix_len());
        match change {
            Change::Raise(link) => {
                self.handle.link().set(LinkUnspec::new_with_index(*link).up().build()).execute().await?
            }
            Change::SetMtu(link, mtu) => {
                self.handle.link().set(LinkUnspec::new_with_index(*link).mtu(*mtu).build()).execute().await?
            }
            Change::PutAddress(address) => {
                let (mut request, mut lifetimes) = (add(address).replace(), CacheInfo::default());
                (lifetimes.ifa_valid, lifetimes.ifa_preferred) = (address.lifetime, address.lifetime);
                let mark = AddressProtocol::Other(if address.origin == Origin::Dhcp { OURS_LEASED } else { OURS });
                request
                    .message_mut()
                    .attributes
                    .extend([AddressAttribute::CacheInfo(lifetimes), AddressAttribute::Protocol(mark)]);
                request.execute().await?;
            }
            Change::RemoveAddress(address) => {
                self.handle.address().del(add(address).message_mut().clone()).execute().await?
            }
            Change::AddRoute(route) => self.handle.route().add(route_message(route)?).execute().await?,
            Change::RemoveRoute(route) => self.handle.route().del(route_message(route)?).execute().await?,
        }
        Ok(())
    }
}

fn link(message: LinkMessage) -> Link {
    let flags = message.header.flags;
    let mut link = Link {
        index: message.header.index,
        up: flags.contains(LinkFlags::Up),
        carrier: flags.contains(LinkFlags::LowerUp),
        ..Link::default()
    };
    let (mut current, mut permanent) = (None, None);
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::Mtu(mtu) => link.mtu = mtu,
            LinkAttribute::Address(bytes) => current = bytes.try_into().ok(),
            LinkAttribute::PermAddress(bytes) => permanent = bytes.try_into().ok(),
            LinkAttribute::LinkInfo(all) => {
                link.kind = all
                    .iter()
                    .find_map(|info| if let LinkInfo::Kind(kind) = info { Some(kind.to_string()) } else { None });
            }
            _ => {}
        }
    }
    link.mac = Mac(permanent.or(current).unwrap_or_default());
    if link.kind.is_none()
        && message.header.link_layer_type == LinkLayerType::Ether
        && let Ok(driver) = std::fs::read_link(format!("/sys/class/net/{}/device/driver", link.name))
    {
        link.is_port = true;
        link.driver = driver.file_name().unwrap_or_default().to_string_lossy().into_owned();
    }
    link
}

fn address(message: &AddressMessage) -> Option<(Address, AddressFlags)> {
    let (mut ip, mut origin, mut lifetime, mut bits) = (None, Origin::Foreign, FOREVER, address::AddressFlags::empty());
    for attribute in &message.attributes {
        match attribute {
            // Where there is a local address, the other one is the peer's.
            AddressAttribute::Local(local) => ip = Some(*local),
            AddressAttribute::Address(address) => ip = ip.or(Some(*address)),
            AddressAttribute::CacheInfo(lifetimes) => lifetime = lifetimes.ifa_valid,
            AddressAttribute::Flags(flags) => bits = *flags,
            AddressAttribute::Protocol(AddressProtocol::Other(OURS)) => origin = Origin::Static,
            AddressAttribute::Protocol(AddressProtocol::Other(OURS_LEASED)) => origin = Origin::Dhcp,
            AddressAttribute::Protocol(AddressProtocol::RouterAnnouncement) => origin = Origin::Slaac,
            _ => {}
        }
    }
    let net = IpNet::new(ip?, message.header.prefix_len).ok()?;
    let flags = AddressFlags {
        tentative: bits.intersects(address::AddressFlags::Tentative | address::AddressFlags::Dadfailed),
        deprecated: bits.contains(address::AddressFlags::Deprecated),
        // IPv6 uses the bit of IPv4's "secondary" for this.
        temporary: net.addr().is_ipv6() && bits.contains(address::AddressFlags::Secondary),
    };
    Some((Address { link: message.header.index, net, origin, lifetime }, flags))
}

/// One route for each next hop.
fn routes(message: &RouteMessage) -> Vec<Route> {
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
    let (mut metric, mut hops) = (0, Vec::new());
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(address) => to = ip(address).unwrap_or(to),
            RouteAttribute::Priority(priority) => metric = *priority,
            RouteAttribute::Oif(link) => hops.push((*link, gateway(&message.attributes))),
            RouteAttribute::MultiPath(all) => {
                hops.extend(all.iter().map(|hop| (hop.interface_index, gateway(&hop.attributes))))
            }
            _ => {}
        }
    }
    let counts = header.table == RouteHeader::RT_TABLE_MAIN && header.kind == RouteType::Unicast;
    let Some(to) = IpNet::new(to, header.destination_prefix_length).ok().filter(|_| counts) else { return Vec::new() };
    let ours = header.protocol == RouteProtocol::Other(OURS);
    hops.into_iter().map(|(link, via)| Route { link, to, via, metric, ours }).collect()
}

fn route_message(route: &Route) -> Result<RouteMessage> {
    let builder = RouteMessageBuilder::<IpAddr>::new().destination_prefix(route.to.addr(), route.to.prefix_len())?;
    let builder = builder.output_interface(route.link).priority(route.metric).protocol(RouteProtocol::Other(OURS));
    Ok(match route.via {
        // A gateway is a neighbour, even where the address's own prefix does not cover it, as with a /32 lease.
        Some(via) => builder.gateway(via)?.onlink(),
        None => builder.scope(RouteScope::Link),
    }
    .build())
}
