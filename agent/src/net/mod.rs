//! The network: look at the kernel, work out what should be there, apply the difference. An event only says "look
//! again".

mod arp;
mod dhcp;
mod dhcp6;
mod dns_names;
mod interface;
mod jitter;
mod kernel;
mod model;
mod plan;
mod ra;
mod report;
mod resolver;
mod saved;
mod sockets;
mod summary;
mod topology;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::convert::Infallible;
use std::net::IpAddr;
use std::task::Poll;
use std::time::Duration;

use anyhow::Result;
use billet_api::config::{self, Mac};
use billet_api::net::node_ip;
use billet_sys::{files, uptime};
use ipnet::Ipv6Net;

use self::interface::{Interface, Pass};
use self::kernel::Kernel;
use self::model::{Change, Link, Observed};
use self::plan::Wanted;
use self::report::Reporter;
use self::resolver::Resolver;
pub use self::saved::Leases;
use self::sockets::ArpSocket;
use self::topology::Topology;
use crate::model::channel::{Input, Output};
use crate::model::config::EffectiveConfig;
use crate::model::network::{Floating, PodRoutes, View};
use crate::model::state::State;
use crate::model::status;

/// A pass is charged four times its duration, and at least this. That bounds the work that a flood can cause.
const LEAST_CHARGE: Duration = Duration::from_millis(20);
/// What may be spent without a pause, so that a new link is not held up.
const CREDIT: Duration = Duration::from_secs(3);
/// How long a look at the kernel serves for answering packets, and how long events then wait for the next packet.
const FRESH: Duration = Duration::from_millis(500);
const EXCHANGE: Duration = Duration::from_millis(30);
/// A fresh look, in case an event was lost or a change failed.
const RECHECK: Duration = Duration::from_secs(30);
/// The most passes in a row that change something or await DHCP, before what there is gets published anyway.
const MAX_ROUNDS: u32 = 8;

struct Manager {
    kernel: Kernel,
    leases: Leases,
    interfaces: BTreeMap<u32, Interface>,
    /// The links whose settings in `/proc/sys` have been made, and whether as members.
    prepared: BTreeMap<u32, bool>,
}

/// It touches no disk, and has a thread of its own, so that nothing else in the agent can hold up a lease's renewal.
pub struct Network {
    pub config: Input<EffectiveConfig>,
    /// `None` until the cluster's Nodes are known.
    pub pod_routes: Input<Option<PodRoutes>>,
    /// Empty until they are chosen.
    pub node_ips: Input<Vec<IpAddr>>,
    pub floating: Input<Option<Floating>>,
    /// It starts with those from STATE, and [`save_leases`] puts changes there.
    pub leases: Output<Leases>,
    pub view: Output<View>,
}

/// For another thread than the network's.
pub async fn save_leases(mut leases: Input<Leases>, state: &State) -> Infallible {
    loop {
        leases.changed().await;
        state.remember(&*leases.latest());
    }
}

pub async fn run(component: &Network) -> Result<Infallible> {
    let mut config = component.config.clone();
    let mut pods = component.pod_routes.clone();
    let mut node_ips = component.node_ips.clone();
    let mut floating = component.floating.clone();
    for (name, value) in [
        // A pod must not become the node's gateway.
        ("net/ipv6/conf/default/accept_ra", "0"),
        ("net/ipv4/conf/all/ignore_routes_with_linkdown", "1"),
        ("net/ipv6/conf/all/ignore_routes_with_linkdown", "1"),
    ] {
        files::sysctl(name, value)?;
    }
    let mut manager = Manager {
        kernel: Kernel::connect()?,
        leases: Leases::clone(&component.leases.get()),
        interfaces: BTreeMap::new(),
        prepared: BTreeMap::new(),
    };
    let (mut rounds, mut paid_until, mut reporter) = (0, Duration::ZERO, Reporter::default());
    let (mut observed, mut observed_at, mut for_packet) = (Observed::default(), Duration::ZERO, false);
    loop {
        tokio::time::sleep(paid_until.saturating_sub(uptime())).await;
        let began = uptime();
        let effective = config.latest();
        let network = effective.config.network.clone();
        let configured = ra::configured_range(&effective.config);
        // Looking is most of a pass, and a packet changes nothing in the kernel.
        let answers_packet = std::mem::take(&mut for_packet) && began < observed_at + FRESH;
        if !answers_packet {
            (observed, observed_at) = (manager.kernel.observe().await?, began);
        }
        let topology = topology::arrange(&network, &observed);
        let (mut wanted, mut faults) =
            manager.plan(&topology, &observed, Option::as_ref(&pods.latest()), configured, network.keep_leases);
        wanted.add_neighbours(&node_ips.latest(), &observed);
        let held = *floating.latest();
        held.into_iter().for_each(|held| wanted.add_floating(held, uptime()));
        let changes = [topology.changes.clone(), wanted.changes(&observed)].concat();
        let mut changed = false;
        for change in &changes {
            match manager.kernel.apply(change).await {
                Ok(()) => changed = true,
                Err(error) => faults.push(format!("cannot {}: {error:#}", change.describe(&observed))),
            }
            if let Change::PutAddress(address) = change
                && let Some(link) =
                    observed.link(address.link).filter(|_| held.is_some_and(|held| held.ip == address.net.addr()))
            {
                faults.extend(
                    announce(link, address.net.addr())
                        .err()
                        .map(|error| format!("cannot announce {}: {error:#}", address.net)),
                );
            }
        }
        paid_until =
            paid_until.max(began.saturating_sub(CREDIT)) + (4 * uptime().saturating_sub(began)).max(LEAST_CHARGE);
        // What was observed is out of date, and a failure may only be the effect of another change.
        if changed && rounds < MAX_ROUNDS {
            rounds += 1;
            continue;
        }
        // Publishing wakes the rest of the agent, which would compete with the server's answer for the processor.
        if rounds < MAX_ROUNDS && manager.interfaces.values().any(Interface::has_head_start) {
            (rounds, for_packet) = (rounds + 1, manager.wait(&observed, true).await?);
            continue;
        }
        rounds = 0;

        let resolver =
            Resolver::gather(&network, manager.interfaces.values().flat_map(Interface::resolvers), &observed);
        files::write("/etc/resolv.conf", resolver.to_string(), files::PUBLIC)?;
        let current = manager.view(network, &observed, &resolver);
        reporter.show(&observed, &current, &resolver, &topology.missing, faults);
        component.view.set(current);
        component.leases.set(manager.leases.clone());
        tokio::select! {
            woken = manager.wait(&observed, answers_packet) => for_packet = woken?,
            () = config.changed() => {}
            () = pods.changed() => {}
            () = node_ips.changed() => {}
            () = floating.changed() => {}
        }
    }
}

/// Tells the neighbours that an address is now here. In IPv6 the kernel does, once it has found no duplicate.
fn announce(link: &Link, ip: IpAddr) -> Result<()> {
    match ip {
        IpAddr::V4(ip) => ArpSocket::open(link)?.send(&arp::announcement(link.mac, ip)),
        IpAddr::V6(_) => files::sysctl(&format!("net/ipv6/conf/{}/ndisc_notify", link.name), "1"),
    }
}

impl Manager {
    /// Moves each link's protocols on. Returns what the kernel should have, and what has gone wrong.
    /// `configured` is announced for as long as the host knows of no range of its Node.
    fn plan(
        &mut self,
        topology: &Topology,
        observed: &Observed,
        pods: Option<&PodRoutes>,
        configured: Option<(IpAddr, Ipv6Net)>,
        keeps_leases: bool,
    ) -> (Wanted, Vec<String>) {
        self.prepared.retain(|index, _| observed.link(*index).is_some());
        for link in observed.links.iter().filter(|link| link.is_managed()) {
            let is_member = topology.members.contains(&link.index);
            if self.prepared.insert(link.index, is_member) != Some(is_member) {
                interface::prepare(link, is_member);
            }
        }
        let wanted_as = |index: &u32| observed.link(*index).zip(topology.addressed.get(index));
        self.interfaces
            .retain(|index, open| wanted_as(index).is_some_and(|(link, settings)| open.suits(link, settings)));

        let (now, duplicates) = (uptime(), self.kernel.duplicates());
        let announce = pods.and_then(|pods| pods.announce).or(configured);
        let mut pass =
            Pass { now, observed, duplicates: &duplicates, announce, leases: &mut self.leases, keeps_leases };
        let (mut wanted, mut faults) = (Wanted::default(), Vec::new());
        for (link, settings) in topology.addressed.keys().filter_map(wanted_as) {
            let interface = match self.interfaces.entry(link.index) {
                Entry::Occupied(open) => Ok(open.into_mut()),
                Entry::Vacant(place) => Interface::open(link, settings, pass.leases, now).map(|new| place.insert(new)),
            };
            match interface {
                Ok(interface) => {
                    interface.advance(link, &mut pass);
                    wanted.add_link(link, settings, &interface.given(), now);
                }
                Err(error) => faults.push(format!("cannot use {}: {error:#}", link.name)),
            }
        }
        let elsewhere = wanted.add_peers(pods.map(|pods| &pods.peers[..]), observed);
        if let Some(count) = pods.map(|pods| pods.peers.len()).filter(|count| *count > 0) {
            let rest = if elsewhere > 0 {
                "; the site's routers must know the others, whose nodes are no neighbours"
            } else {
                ""
            };
            status::fine("pod routes", format!("{} of {count} ranges of other nodes{rest}", count - elsewhere));
        }
        (wanted, faults)
    }

    fn view(&self, applied: config::Network, observed: &Observed, resolver: &Resolver) -> View {
        let leads_out = |index: u32| observed.link(index).is_none_or(|link| !observed.leads_to_bmc(link));
        let uplinks = self.interfaces.iter().filter(|(index, _)| leads_out(**index));
        let awaited = uplinks.flat_map(|(index, interface)| interface.awaited(*index, observed)).collect();
        View {
            applied: Some(applied),
            network: node_ip::Network { awaited, ..observed.for_node_ip() },
            state: summary::summarise(observed, &self.interfaces, resolver),
            nics: observed.nics(),
            ports: observed.links.iter().filter(|link| link.port.is_some()).map(|link| link.name.clone()).collect(),
            mtus: observed
                .links
                .iter()
                .filter(|link| link.is_managed())
                .map(|link| (link.name.clone(), link.mtu))
                .collect(),
            host_name: self.interfaces.values().find_map(|interface| interface.given().lease?.lease.host_name.clone()),
            time_servers: self.interfaces.values().flat_map(Interface::time_servers).collect(),
        }
    }

    /// Until there is an event, a packet or a deadline. Returns whether it was a packet.
    async fn wait(&mut self, observed: &Observed, in_exchange: bool) -> Result<bool> {
        let due = self
            .interfaces
            .values_mut()
            .filter_map(Interface::deadline)
            .min()
            .map_or(RECHECK, |at| at.saturating_sub(uptime()));
        let own: Vec<Mac> = observed
            .links
            .iter()
            .filter(|link| link.is_managed())
            .flat_map(|link| [link.mac, link.permanent_mac()])
            .collect();
        let packet = std::future::poll_fn(|context| {
            let heard = self
                .interfaces
                .values_mut()
                .fold(false, |heard, interface| heard | interface.receive(context, uptime(), &own));
            if heard { Poll::Ready(()) } else { Poll::Pending }
        });
        let event = async {
            if in_exchange {
                tokio::time::sleep(EXCHANGE).await;
            }
            self.kernel.changed().await
        };
        // Packets come first, so that a stream of events cannot keep an answer from being read.
        tokio::select! {
            biased;
            () = packet => Ok(true),
            changed = event => changed.map(|()| false),
            () = tokio::time::sleep(due.min(RECHECK)) => Ok(false),
        }
    }
}
