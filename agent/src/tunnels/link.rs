//! A WireGuard link in the kernel, with its addresses, routes and peers. Each call changes only what differs.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result};
use billet_api::mesh::WireGuardKey;
use billet_sys::files;
use billet_sys::modules::Index;
use futures_util::TryStreamExt;
use ipnet::IpNet;
use rtnetlink::packet_route::address::AddressAttribute;
use rtnetlink::packet_route::link::LinkAttribute;
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteProtocol, RouteScope};
use rtnetlink::{Handle, LinkUnspec, LinkWireguard, RouteMessageBuilder};
use tokio::task::JoinSet;
use wireguard_uapi::set::{self, WgPeerF};
use wireguard_uapi::{DeviceInterface, WgSocket};

/// The group of these links, and the protocol of their routes.
const OURS: u8 = 182;
/// Ahead of the routes to other nodes' pods by way of the uplink.
const METRIC: u32 = 400;

#[derive(Clone, PartialEq)]
pub struct Link {
    pub name: String,
    pub private_key: [u8; 32],
    pub port: Option<u16>,
    pub mtu: u32,
    pub addresses: BTreeSet<IpNet>,
    pub routes: BTreeSet<IpNet>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Peer {
    pub allowed: BTreeSet<IpNet>,
    /// In what is wanted, `None` leaves it where the peer last called from.
    pub endpoint: Option<SocketAddr>,
    /// In seconds, or 0.
    pub keepalive: u16,
}

/// A link as the kernel has it.
#[derive(Default)]
pub struct Device {
    pub index: u32,
    pub public_key: WireGuardKey,
    pub peers: BTreeMap<WireGuardKey, (Peer, Traffic)>,
}

#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub received: u64,
    /// In Unix seconds, or 0.
    pub last_handshake: u64,
}

/// The names of the links that were made here.
pub fn names() -> Vec<String> {
    let is_ours = |name: &String| files::attribute(format!("/sys/class/net/{name}/netdev_group")) == OURS.to_string();
    files::names("/sys/class/net").into_iter().filter(is_ours).collect()
}

fn index(name: &str) -> Option<u32> {
    nix::net::if_::if_nametoindex(name).ok()
}

/// The socket's task ends with the second value.
fn connect() -> Result<(Handle, JoinSet<()>)> {
    let ((connection, handle, _), mut task) = (rtnetlink::new_connection()?, JoinSet::new());
    task.spawn(connection);
    Ok((handle, task))
}

pub async fn remove(name: &str) -> Result<()> {
    let Some(index) = index(name) else { return Ok(()) };
    let (handle, _task) = connect()?;
    handle.link().del(index).execute().await.with_context(|| format!("cannot remove {name}"))
}

impl Link {
    pub async fn converge(&self) -> Result<()> {
        self.attempt().await.with_context(|| format!("cannot set up {}", self.name))
    }

    async fn attempt(&self) -> Result<()> {
        let (handle, _task) = connect()?;
        if index(&self.name).is_none() {
            tokio::task::spawn_blocking(|| Index::open()?.require("wireguard")).await??;
            let mut message = LinkWireguard::new(&self.name).down().build();
            message.attributes.push(LinkAttribute::Group(OURS.into()));
            handle.link().add(message).execute().await?;
        }
        let index = index(&self.name).context("it has gone")?;
        let mut device = set::Device::from_ifindex(index).private_key(&self.private_key);
        device.listen_port = self.port;
        WgSocket::connect()?.set_device(device)?;
        handle.link().set(LinkUnspec::new_with_index(index).mtu(self.mtu).up().build()).execute().await?;
        self.converge_addresses(&handle, index).await?;
        self.converge_routes(&handle, index).await
    }

    async fn converge_addresses(&self, handle: &Handle, index: u32) -> Result<()> {
        let mut missing = self.addresses.clone();
        let present: Vec<_> = handle.address().get().set_link_index_filter(index).execute().try_collect().await?;
        for message in present {
            let ip = message
                .attributes
                .iter()
                .find_map(|one| if let AddressAttribute::Address(ip) = one { Some(*ip) } else { None });
            if !ip.is_some_and(|ip| missing.remove(&IpNet::new_assert(ip, message.header.prefix_len))) {
                handle.address().del(message).execute().await?;
            }
        }
        for net in missing {
            handle.address().add(index, net.addr(), net.prefix_len()).replace().execute().await?;
        }
        Ok(())
    }

    async fn converge_routes(&self, handle: &Handle, index: u32) -> Result<()> {
        let mut missing = self.routes.clone();
        let mut stale = Vec::new();
        for family in [RouteMessageBuilder::<Ipv4Addr>::new().build(), RouteMessageBuilder::<Ipv6Addr>::new().build()] {
            let mut all = handle.route().get(family).execute();
            while let Some(route) = all.try_next().await? {
                stale.extend(own_route(&route, index).filter(|to| !missing.remove(to)));
            }
        }
        let message = |to: IpNet| -> Result<RouteMessage> {
            let builder = RouteMessageBuilder::<IpAddr>::new().destination_prefix(to.addr(), to.prefix_len())?;
            Ok(builder
                .output_interface(index)
                .priority(METRIC)
                .protocol(RouteProtocol::Other(OURS))
                .scope(RouteScope::Link)
                .build())
        };
        for to in missing {
            handle.route().add(message(to)?).replace().execute().await.with_context(|| format!("the route to {to}"))?;
        }
        for to in stale {
            handle.route().del(message(to)?).execute().await.with_context(|| format!("the route to {to}"))?;
        }
        Ok(())
    }
}

fn own_route(route: &RouteMessage, index: u32) -> Option<IpNet> {
    let is_own =
        route.header.protocol == RouteProtocol::Other(OURS) && route.attributes.contains(&RouteAttribute::Oif(index));
    let to = route.attributes.iter().filter(|_| is_own).find_map(|attribute| match attribute {
        RouteAttribute::Destination(RouteAddress::Inet(ip)) => Some(IpAddr::from(*ip)),
        RouteAttribute::Destination(RouteAddress::Inet6(ip)) => Some(IpAddr::from(*ip)),
        _ => None,
    });
    IpNet::new(to?, route.header.destination_prefix_length).ok()
}

impl Device {
    pub fn read(name: &str) -> Result<Self> {
        let device = WgSocket::connect()?.get_device(DeviceInterface::from_name(name))?;
        let peer = |peer: wireguard_uapi::get::Peer| {
            let allowed =
                peer.allowed_ips.iter().filter_map(|one| IpNet::new(one.ipaddr, one.cidr_mask).ok()).collect();
            let traffic = Traffic { received: peer.rx_bytes, last_handshake: peer.last_handshake_time.as_secs() };
            let keepalive = peer.persistent_keepalive_interval;
            (WireGuardKey(peer.public_key), (Peer { allowed, endpoint: peer.endpoint, keepalive }, traffic))
        };
        Ok(Self {
            index: device.ifindex,
            public_key: WireGuardKey(device.public_key.unwrap_or_default()),
            peers: device.peers.into_iter().map(peer).collect(),
        })
    }

    pub fn set_peers(&self, wanted: &BTreeMap<WireGuardKey, Peer>) -> Result<()> {
        let differs = |(key, peer): &(&WireGuardKey, &Peer)| {
            let present = self.peers.get(*key).map(|(present, _)| present);
            present.is_none_or(|present| {
                *present != Peer { endpoint: peer.endpoint.or(present.endpoint), ..(*peer).clone() }
            })
        };
        let changed: Vec<(_, _, Vec<(IpAddr, u8)>)> = (wanted.iter().filter(differs))
            .map(|(key, peer)| (key, peer, peer.allowed.iter().map(|net| (net.addr(), net.prefix_len())).collect()))
            .collect();
        let gone = self.peers.keys().filter(|key| !wanted.contains_key(key));
        let mut peers: Vec<set::Peer<'_>> =
            gone.map(|key| set::Peer::from_public_key(&key.0).flags(vec![WgPeerF::RemoveMe])).collect();
        peers.extend(changed.iter().map(|(key, peer, allowed)| set::Peer {
            flags: vec![WgPeerF::ReplaceAllowedIps],
            endpoint: peer.endpoint.as_ref(),
            persistent_keepalive_interval: Some(peer.keepalive),
            allowed_ips:
                allowed.iter().map(|(ipaddr, length)| set::AllowedIp { ipaddr, cidr_mask: Some(*length) }).collect(),
            ..set::Peer::from_public_key(&key.0)
        }));
        if !peers.is_empty() {
            WgSocket::connect()?.set_device(set::Device::from_ifindex(self.index).peers(peers))?;
        }
        Ok(())
    }
}
