//! The network: look at the kernel, work out what should be there, apply the difference. An event only says "look again".

mod arp;
mod dhcp;
mod dhcp6;
mod dns_names;
#[cfg(test)]
pub mod fuzz;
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
use billet_api::config::{self, Config, Mac};
use billet_api::node_ip::{self, Origin, Role};
use billet_api::ops::NetState;
use billet_api::statement::Nic;
use ipnet::{IpNet, Ipv6Net};
use tokio::sync::watch::{Receiver, Sender};

use self::interface::{Interface, Pass};
use self::kernel::Kernel;
use self::model::{Change, Observed};
use self::plan::Wanted;
use self::report::Reporter;
use self::resolver::Resolver;
pub use self::saved::Leases;
use self::topology::Topology;
use crate::node::state::State;
use crate::node::{status, update};
use crate::{files, uptime};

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

/// What the rest of the agent needs to know of the network.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct View {
    /// The config that all this is the outcome of.
    pub applied: Option<config::Network>,
    pub network: node_ip::Network,
    pub nics: Vec<Nic>,
    pub mtus: BTreeMap<String, u32>,
    /// As DHCP offers them.
    pub host_name: Option<String>,
    pub time_servers: Vec<IpAddr>,
    /// For `billet net`, with leases as they were at the boot, so that it does not change by the second.
    pub state: NetState,
}

impl View {
    pub fn state_now(&self) -> NetState {
        let mut state = self.state.clone();
        state
            .leases
            .iter_mut()
            .for_each(|lease| lease.seconds_left = lease.seconds_left.saturating_sub(uptime().as_secs()));
        state
    }

    pub fn is_online(&self) -> bool {
        self.reachable().next().is_some()
    }

    /// The host's own addresses on links that have carrier, and lead to other machines.
    pub fn reachable(&self) -> impl Iterator<Item = IpAddr> {
        let is_live = |address: &&node_ip::Address| {
            address.carrier && !address.tentative && address.origin != Origin::Foreign && address.role != Role::Bmc
        };
        self.network.addresses.iter().filter(is_live).map(node_ip::Address::ip)
    }
}

/// What the built-in pod network needs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PodRoutes {
    /// Other nodes' ranges, each with its node's address.
    pub peers: Vec<(IpNet, IpAddr)>,
    /// This node's address, and the range to announce on its link.
    pub announce: Option<(IpAddr, Ipv6Net)>,
}

struct Manager {
    kernel: Kernel,
    leases: Leases,
    interfaces: BTreeMap<u32, Interface>,
    /// The links whose settings in `/proc/sys` have been made, and whether as members.
    prepared: BTreeMap<u32, bool>,
}

/// `pods` holds `None` until the cluster's Nodes are known.
pub async fn run(
    mut config: Receiver<Config>,
    mut pods: Receiver<Option<PodRoutes>>,
    state: &State,
    view: &Sender<View>,
) -> Result<Infallible> {
    for (name, value) in [
        // A pod must not become the node's gateway.
        ("net/ipv6/conf/default/accept_ra", "0"),
        ("net/ipv4/conf/all/ignore_routes_with_linkdown", "1"),
        ("net/ipv6/conf/all/ignore_routes_with_linkdown", "1"),
    ] {
        files::sysctl(name, value)?;
    }
    let mut stored: Leases = state.recall();
    let mut manager = Manager {
        kernel: Kernel::connect()?,
        leases: stored.clone(),
        interfaces: BTreeMap::new(),
        prepared: BTreeMap::new(),
    };
    let (mut rounds, mut paid_until, mut reporter) = (0, Duration::ZERO, Reporter::default());
    let (mut observed, mut observed_at, mut for_packet) = (Observed::default(), Duration::ZERO, false);
    loop {
        tokio::time::sleep(paid_until.saturating_sub(uptime())).await;
        let (began, network) = (uptime(), config.borrow_and_update().network.clone());
        let configured = ra::configured_range(&config.borrow());
        // Looking is most of a pass, and a packet changes nothing in the kernel.
        let answers_packet = std::mem::take(&mut for_packet) && began < observed_at + FRESH;
        if !answers_packet {
            (observed, observed_at) = (manager.kernel.observe().await?, began);
        }
        let topology = topology::arrange(&network, &observed);
        let (changes, mut faults) =
            manager.plan(&topology, &observed, pods.borrow_and_update().as_ref(), configured, network.keep_leases);
        let mut changed = false;
        for change in &changes {
            match manager.kernel.apply(change).await {
                Ok(()) => changed = true,
                Err(error) => faults.push(format!("cannot {}: {error:#}", change.describe(&observed))),
            }
        }
        paid_until =
            paid_until.max(began.saturating_sub(CREDIT)) + (4 * uptime().saturating_sub(began)).max(LEAST_CHARGE);
        // What was observed is out of date, and a failure may only be the effect of another change.
        if changed && rounds < MAX_ROUNDS {
            rounds += 1;
            continue;
        }
        // Publishing wakes the rest of the agent, behind which the server's answer would have to wait.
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
        update(view, current);
        if manager.leases != stored {
            stored = manager.leases.clone();
            state.remember(&stored);
        }
        tokio::select! {
            woken = manager.wait(&observed, answers_packet) => for_packet = woken?,
            changed = config.changed() => changed?,
            changed = pods.changed() => changed?,
        }
    }
}

impl Manager {
    /// Moves each link's protocols on. Returns what to change in the kernel, and what has gone wrong.
    /// `configured` is announced for as long as the host knows of no range of its Node.
    fn plan(
        &mut self,
        topology: &Topology,
        observed: &Observed,
        pods: Option<&PodRoutes>,
        configured: Option<(IpAddr, Ipv6Net)>,
        keeps_leases: bool,
    ) -> (Vec<Change>, Vec<String>) {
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
        ([topology.changes.clone(), wanted.changes(observed)].concat(), faults)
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
