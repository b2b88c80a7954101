//! Keeps the mesh's link and peers in step with the cluster, and with what the beacons show.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use anyhow::{Context, Result};
use billet_api::config::{Config, tunnel_mtu};
use billet_api::mesh::{self, Advert, LINK, MAX_LISTED, WireGuardKey};
use billet_api::ops::{PeerState, TunnelState};
use billet_api::{stored, text};
use billet_sys::uptime;
use ipnet::IpNet;
use tokio::net::UdpSocket;
use tokio::time::{Instant, sleep_until};

use super::contact::{self, Beacon, Contact, INTERVAL};
use super::members::{self, Hosts, MAX_MEMBERS, Member, Members, Proofs};
use super::{COMPONENT, Mesh, MeshRanges, rules};
use crate::model::channel::Input;
use crate::model::config::EffectiveConfig;
use crate::model::kube::{Nodes, is_plausible, own_node};
use crate::model::ruleset::Ruleset;
use crate::model::status;
use crate::tunnels::link::{Device, Link, Peer};
use crate::tunnels::resolve;

/// News that comes within this time is dealt with together.
const BATCH: Duration = Duration::from_millis(200);
/// How soon the link is put right if somebody has changed it, and `mesh.endpoint` is looked up again.
const RECHECK: Duration = Duration::from_secs(60);
/// How long a Ready node may be out of reach before that is a problem.
const TOLERANCE: Duration = Duration::from_secs(120);

pub struct Session<'a> {
    mesh: &'a Mesh,
    ruleset: &'a Ruleset,
    proofs: Proofs,
    own_ranges: Vec<IpNet>,
    /// As it was last set up, and when.
    link: Option<(Link, Duration)>,
    device: Device,
    /// By the peer's link-local address.
    contacts: BTreeMap<Ipv6Addr, (WireGuardKey, Contact)>,
    /// The addresses of `mesh.endpoint`.
    given: Vec<SocketAddr>,
    /// Since when each has had no way to it.
    lost: BTreeMap<String, Duration>,
}

impl<'a> Session<'a> {
    pub async fn run(mesh: &'a Mesh, mut hosts: Input<Option<Hosts>>, ruleset: &'a Ruleset) -> Result<Infallible> {
        let mut session = Self {
            mesh,
            ruleset,
            proofs: Proofs::default(),
            own_ranges: mesh.state.recall::<MeshRanges>().ranges,
            link: None,
            device: Device::read(LINK).unwrap_or_default(),
            contacts: BTreeMap::new(),
            given: Vec::new(),
            lost: BTreeMap::new(),
        };
        let (mut api, mut nodes) = (mesh.api.clone(), mesh.nodes.clone());
        if session.device.peers.is_empty() {
            session.set_up_link(&api.config.get().config, BTreeSet::new()).await?;
            session.device = Device::read(LINK)?;
        }
        let socket = session.listen()?;
        mesh.ranges.set(Some(session.own_ranges.clone()));
        // An earlier child's peers get the time to answer, before any is taken for lost.
        let (mut next_beacons, mut next_look) = (Instant::now(), Instant::now() + Duration::from_secs(1));
        let mut packet = [0; 256];
        loop {
            tokio::select! {
                () = sleep_until(next_beacons) => {
                    session.device = Device::read(LINK)?;
                    session.device.peers.keys().for_each(|key| session.send(&socket, key));
                    next_beacons = Instant::now() + INTERVAL;
                }
                () = sleep_until(next_look) => {
                    session.look(&socket, &api.config.latest(), &nodes.latest(), &hosts.latest()).await?;
                    next_look = Instant::now() + INTERVAL;
                }
                received = socket.recv_from(&mut packet) => {
                    if received.is_ok_and(|(length, from)| session.receive(&socket, packet.get(..length), from)) {
                        next_look = next_look.min(Instant::now() + BATCH);
                    }
                }
                () = nodes.changed() => next_look = next_look.min(Instant::now() + BATCH),
                () = hosts.changed() => next_look = next_look.min(Instant::now() + BATCH),
                () = api.changed() => next_look = next_look.min(Instant::now() + BATCH),
            }
        }
    }

    fn listen(&self) -> Result<UdpSocket> {
        let own = SocketAddrV6::new(contact::address(&self.device.public_key), contact::PORT, 0, self.device.index);
        let socket = socket2::Socket::new(socket2::Domain::IPV6, socket2::Type::DGRAM.nonblocking(), None)?;
        // The link gets the address only now that its key is known.
        socket.set_freebind_v6(true)?;
        socket.bind(&own.into()).context("cannot listen for beacons")?;
        Ok(UdpSocket::from_std(socket.into())?)
    }

    fn send(&self, socket: &UdpSocket, key: &WireGuardKey) {
        let address = contact::address(key);
        let hears = self.contacts.get(&address).is_some_and(|(_, contact)| contact.hears(uptime()));
        let sees = self.device.peers.get(key).and_then(|(peer, _)| peer.endpoint).filter(|_| hears);
        let beacon = serde_json::to_vec(&Beacon { hears, sees }).unwrap_or_default();
        // This fails for a peer that has no endpoint yet.
        let _ = socket2::SockRef::from(socket)
            .send_to(&beacon, &SocketAddrV6::new(address, contact::PORT, 0, self.device.index).into());
    }

    /// Returns whether the peer has just come into direct reach. WireGuard has checked who sent it.
    fn receive(&mut self, socket: &UdpSocket, packet: Option<&[u8]>, from: SocketAddr) -> bool {
        let (IpAddr::V6(from), Some(Ok(beacon))) = (from.ip(), packet.map(serde_json::from_slice)) else {
            return false;
        };
        if !self.contacts.contains_key(&from) {
            let key = self.device.peers.keys().find(|key| contact::address(key) == from);
            self.contacts.extend(key.map(|key| (from, (*key, Contact::default()))));
        }
        let Some((key, contact)) = self.contacts.get_mut(&from) else { return false };
        let (key, was_direct) = (*key, contact.is_direct(uptime()));
        let (answers, is_direct) = (contact.receive(beacon, uptime()), contact.is_direct(uptime()));
        if answers {
            self.send(socket, &key);
        }
        is_direct && !was_direct
    }

    fn is_direct(&self, member: &Member) -> bool {
        self.contacts.get(&contact::address(&member.advert.key)).is_some_and(|(_, contact)| contact.is_direct(uptime()))
    }

    async fn set_up_link(&mut self, config: &Config, routes: BTreeSet<IpNet>) -> Result<()> {
        let beacons =
            (self.device.index > 0).then(|| IpNet::new_assert(contact::address(&self.device.public_key).into(), 64));
        let link = Link {
            name: LINK.into(),
            private_key: self.mesh.signer.tunnel_key(LINK),
            port: Some(config.mesh.port),
            mtu: tunnel_mtu(config.mesh.mtu, self.mesh.network.get().mtu_of(&self.mesh.api.node_ips.get())),
            addresses: self.own_ranges.iter().map(|range| mesh::address(range).into()).chain(beacons).collect(),
            routes,
        };
        if self.link.as_ref().is_none_or(|(last, at)| *last != link || uptime() > *at + RECHECK) {
            link.converge().await?;
            self.link = Some((link, uptime()));
            self.given = match &config.mesh.endpoint {
                Some(endpoint) => resolve(endpoint).await,
                None => Vec::new(),
            };
        }
        Ok(())
    }

    /// While the cluster's lists are not known, the kernel's peers stay as they are.
    async fn look(
        &mut self,
        socket: &UdpSocket,
        effective: &EffectiveConfig,
        nodes: &Option<Nodes>,
        hosts: &Option<Hosts>,
    ) -> Result<()> {
        let (Some(all), Some(hosts), Some(name)) = (nodes, hosts, effective.name()) else {
            status::waiting(COMPONENT, "waiting for the cluster's Nodes and Hosts");
            return Ok(());
        };
        let config = &effective.config;
        if let Some(own) =
            own_node(nodes, effective).filter(|own| !own.pod_ranges.is_empty() && own.pod_ranges != self.own_ranges)
        {
            self.own_ranges.clone_from(&own.pod_ranges);
            self.mesh.state.remember(&MeshRanges { ranges: own.pod_ranges.clone() });
        }
        let mut members = self.proofs.members(all, hosts, |range| is_plausible(config, range));
        let is_too_large = members.len() > MAX_MEMBERS;
        members.retain(|_, _| !is_too_large);

        // A node that says it is in the mesh gets nothing in clear, whether or not it is believed.
        let (inside, outside): (Vec<_>, Vec<_>) = all.iter().partition(|(_, node)| node.advert.is_some());
        let others = inside.iter().filter(|(other, _)| *other != name.as_str()).flat_map(|(_, node)| &node.pod_ranges);
        let whole =
            config.cluster.pod_cidrs.iter().filter(|_| outside.iter().all(|(_, node)| node.pod_ranges.is_empty()));
        let is_fit =
            |range: &&IpNet| is_plausible(config, range) && !self.own_ranges.iter().any(|own| own.contains(*range));
        let routes = others.chain(whole).filter(is_fit).map(IpNet::trunc).collect();
        let outsiders: Vec<IpAddr> =
            outside.iter().flat_map(|(_, node)| node.ips.clone()).chain(config.api_addresses()).collect();
        self.ruleset.load(rules::tables(&self.own_ranges, &outsiders)).await?;
        self.set_up_link(config, routes).await?;
        self.mesh.ranges.set(Some(self.own_ranges.clone()));

        self.device = Device::read(LINK)?;
        let peers = self.peers(&members, name.as_str());
        self.device.set_peers(&peers)?;
        peers.iter().filter(|(_, peer)| peer.endpoint.is_some()).for_each(|(key, _)| self.send(socket, key));
        let key = self.device.public_key;
        let (relays, rank) = members::offer(&members, name.as_str(), |member| self.is_direct(member));
        let (addresses, proof) = (self.mesh.api.node_ips.get().to_vec(), self.mesh.signer.vouch_for(&key, name));
        let endpoints = self.endpoints(config, &addresses, relays.iter().filter_map(|name| members.get(name)));
        self.mesh.advert.set(Some(Some(Advert {
            version: stored::VERSION,
            key,
            proof,
            addresses,
            endpoints,
            relays,
            rank,
        })));
        self.report(&members, name.as_str(), is_too_large);
        Ok(())
    }

    fn peers(&mut self, members: &Members, own: &str) -> BTreeMap<WireGuardKey, Peer> {
        let own_ips: Vec<IpAddr> = self.mesh.network.get().reachable().collect();
        // Another site may have this host's own address.
        let is_worth_trying = |endpoint: &&SocketAddr| {
            !own_ips.contains(&endpoint.ip()) && own_ips.iter().any(|ip| ip.is_ipv4() == endpoint.is_ipv4())
        };
        let (mut earlier, mut peers) = (std::mem::take(&mut self.contacts), BTreeMap::new());
        let others = || members.iter().filter(|(name, _)| *name != own);
        for Advert { key, endpoints, .. } in others().map(|(_, member)| &*member.advert) {
            let address = contact::address(key);
            let (_, mut contact) = earlier.remove(&address).unwrap_or_default();
            let received = self.device.peers.get(key).map_or(0, |(_, traffic)| traffic.received);
            let candidates: Vec<SocketAddr> = endpoints.iter().filter(is_worth_trying).copied().collect();
            let endpoint = contact.next_endpoint(&candidates, received, uptime());
            peers.insert(*key, Peer { allowed: [IpAddr::from(address).into()].into(), endpoint, keepalive: 0 });
            self.contacts.insert(address, (*key, contact));
        }
        for (name, member) in others() {
            let hop = members::next_hop(members, own, name, |member| self.is_direct(member));
            let carrier = hop.and_then(|hop| members.get(hop)).unwrap_or(member);
            peers.entry(carrier.advert.key).and_modify(|peer| peer.allowed.extend(&member.ranges));
        }
        peers
    }

    /// What the config gives, the host's own addresses, and where its best relays see it.
    fn endpoints<'m>(
        &self,
        config: &Config,
        own: &[IpAddr],
        relays: impl Iterator<Item = &'m Member>,
    ) -> Vec<SocketAddr> {
        let own = own.iter().map(|ip| SocketAddr::new(*ip, config.mesh.port));
        let seen = relays.filter_map(|relay| self.contacts.get(&contact::address(&relay.advert.key))?.1.sees);
        let mut all: Vec<SocketAddr> = Vec::new();
        for endpoint in self.given.iter().copied().chain(own).chain(seen.take(2)) {
            all.extend((all.len() < MAX_LISTED && !all.contains(&endpoint)).then_some(endpoint));
        }
        all
    }

    fn report(&mut self, members: &Members, own: &str, is_too_large: bool) {
        let (mut peers, mut lost, mut counts) = (Vec::new(), BTreeMap::new(), (0, 0));
        for (name, member) in members.iter().filter(|(name, _)| *name != own) {
            let hop = members::next_hop(members, own, name, |member| self.is_direct(member));
            let path =
                hop.map_or("none".into(), |hop| if hop == name { "direct".into() } else { format!("through {hop}") });
            match hop {
                Some(hop) if hop == name => counts.0 += 1,
                Some(_) => counts.1 += 1,
                None if member.is_ready => {
                    lost.insert(name.clone(), self.lost.get(name).copied().unwrap_or(uptime()));
                }
                None => {}
            }
            let endpoint = self.device.peers.get(&member.advert.key).and_then(|(peer, _)| peer.endpoint);
            peers.push(PeerState { name: name.clone(), path, endpoint: endpoint.filter(|_| self.is_direct(member)) });
        }
        let overdue =
            text::list(lost.iter().filter(|(_, since)| uptime() > **since + TOLERANCE).map(|(name, _)| name).take(5));
        if is_too_large {
            status::problem(COMPONENT, format!("it has more than {MAX_MEMBERS} nodes, so this host reaches none"));
        } else if overdue.is_empty() {
            status::fine(COMPONENT, format!("{} peers direct, and {} through another", counts.0, counts.1));
        } else {
            status::problem(
                COMPONENT,
                format!("there is no way to {overdue}; one node must be open to all on its UDP port"),
            );
        }
        self.lost = lost;
        self.mesh.shown.set(Some(TunnelState {
            link: LINK.into(),
            public_key: self.device.public_key.to_string(),
            peers,
        }));
    }
}
