//! The network: look at the kernel, work out what should be there, apply the difference. An event only says "look again".

mod dhcp;
mod dns_names;
mod kernel;
mod model;
mod plan;
mod port;
mod ra;
mod resolver;
mod sockets;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::convert::Infallible;
use std::net::IpAddr;
use std::task::Poll;
use std::time::Duration;

use anyhow::Result;
use billet_api::statement::Nic;
use billet_api::{config, node_ip, text};
use tokio::sync::watch::Sender;

pub use self::dhcp::SavedLease;
use self::kernel::Kernel;
use self::model::Observed;
use self::port::Port;
use self::resolver::Resolver;
use crate::files;
use crate::node::state::{Leases, State};
use crate::node::{status, update};

/// Events come in bursts. This gathers them, and bounds the work that a flood of packets can cause.
const BREATH: Duration = Duration::from_millis(20);
/// A fresh look, in case an event was lost or a change failed.
const RECHECK: Duration = Duration::from_secs(30);

/// What the rest of the agent needs to know of the network.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct View {
    pub network: node_ip::Network,
    pub nics: Vec<Nic>,
    /// As DHCP offers them.
    pub host_name: Option<String>,
    pub time_servers: Vec<IpAddr>,
}

impl View {
    pub fn is_online(&self) -> bool {
        self.nics.iter().any(|nic| !nic.addresses.is_empty())
    }
}

/// Time since boot, which means the same to the next child.
fn uptime() -> Duration {
    nix::time::ClockId::CLOCK_MONOTONIC.now().map(Duration::from).unwrap_or_default()
}

pub async fn run(config: &config::Network, state: &State, view: &Sender<View>) -> Result<Infallible> {
    for (name, value) in [
        // Only ports listen to routers. A pod must not become the node's gateway.
        ("net/ipv6/conf/default/accept_ra", "0"),
        ("net/ipv4/conf/all/ignore_routes_with_linkdown", "1"),
        ("net/ipv6/conf/all/ignore_routes_with_linkdown", "1"),
    ] {
        files::sysctl(name, value)?;
    }
    let mut kernel = Kernel::connect()?;
    let mut leases: Leases = state.recall();
    let mut ports: BTreeMap<u32, Port> = BTreeMap::new();
    loop {
        let observed = kernel.observe().await?;
        ports.retain(|index, port| observed.link(*index).is_some_and(|link| link.name == port.name));
        for link in observed.links.iter().filter(|link| link.is_port) {
            let port = match ports.entry(link.index) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    new.insert(Port::open(link, plan::settings(config, link), leases.leases.get(&link.mac))?)
                }
            };
            if let Some(saved) = port.advance(link, uptime()) {
                leases.leases.retain(|mac, _| *mac != link.mac);
                leases.leases.extend(saved.map(|saved| (link.mac, saved)));
                state.remember(&leases);
            }
        }

        let now = uptime();
        let wanted = plan::wanted(ports.iter().map(|(index, port)| (*index, &port.settings, port.lease())), now);
        let mut faults = Vec::new();
        for change in plan::changes(&wanted, &observed) {
            faults.extend(kernel.apply(&change).await.err().map(|error| format!("cannot {change}: {error:#}")));
        }
        let resolver = Resolver::gather(config, ports.values().flat_map(Port::resolvers), &observed);
        files::write("/etc/resolv.conf", resolver.to_string(), files::PUBLIC)?;

        let offered = || ports.values().filter_map(Port::lease).map(|held| &held.lease);
        let current = View {
            network: observed.for_node_ip(),
            nics: observed.nics(),
            host_name: offered().find_map(|lease| lease.host_name.clone()),
            time_servers: offered().flat_map(|lease| &lease.time_servers).map(|ip| IpAddr::from(*ip)).collect(),
        };
        report(config, &observed, &current, &resolver, faults);
        update(view, current);

        let due = ports.values().filter_map(Port::deadline).min().map_or(RECHECK, |at| at.saturating_sub(uptime()));
        let packet = std::future::poll_fn(|context| {
            let heard = ports.values_mut().map(|port| port.receive(context, uptime())).filter(|heard| *heard).count();
            if heard > 0 { Poll::Ready(()) } else { Poll::Pending }
        });
        tokio::select! {
            changed = kernel.changed() => changed?,
            () = packet => {}
            () = tokio::time::sleep(due.min(RECHECK)) => {}
        }
        tokio::time::sleep(BREATH).await;
    }
}

fn report(config: &config::Network, observed: &Observed, view: &View, resolver: &Resolver, mut faults: Vec<String>) {
    // Drivers and cables take a moment, and that is not worth a line.
    let overdue = uptime() > Duration::from_secs(30);
    for (link, nic) in observed.links.iter().filter(|link| link.is_port).zip(&view.nics) {
        match (link.carrier, nic.addresses.is_empty()) {
            (true, false) => status::fine(&link.name, text::list(&nic.addresses)),
            (false, _) if overdue => status::fine(&link.name, format!("{} has no carrier", link.mac)),
            (true, true) if overdue => status::fine(&link.name, format!("{} has carrier but no address", link.mac)),
            _ => {}
        }
    }
    if !resolver.servers.is_empty() {
        status::fine("dns", text::list(&resolver.servers));
    }
    if overdue {
        faults.extend(
            plan::unmatched(config, observed).map(|index| format!("network.links[{index}].match fits no port")),
        );
    }
    if !faults.is_empty() {
        status::problem("network", faults.join("; "));
    } else if overdue && view.nics.is_empty() {
        status::problem("network", "there is no Ethernet port; this image may lack its driver");
    } else if overdue && !view.is_online() {
        status::waiting("network", "waiting for a cable, and for DHCP or a router to give an address");
    } else {
        status::clear("network");
    }
}
