//! What `net` publishes, and what `kube` asks of it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use billet_api::config;
use billet_api::identity::statement::Nic;
use billet_api::ip::Role;
use billet_api::net::node_ip::{self, Origin};
use billet_api::ops::NetState;
use billet_sys::uptime;
use ipnet::{IpNet, Ipv6Net};

use super::channel::Input;

/// What the rest of the agent needs to know of the network.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct View {
    /// The config that all this is the outcome of.
    pub applied: Option<config::Network>,
    pub network: node_ip::Network,
    pub nics: Vec<Nic>,
    /// The names of the machine's own network ports.
    pub ports: Vec<String>,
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

    /// The least of the links that have these addresses.
    pub fn mtu_of(&self, ips: &[IpAddr]) -> Option<u32> {
        let links = self.network.addresses.iter().filter(|address| ips.contains(&address.ip()));
        links.filter_map(|address| self.mtus.get(&address.link).copied()).min()
    }

    /// The same of all that lead to other machines.
    pub fn least_mtu(&self) -> Option<u32> {
        self.mtu_of(&self.reachable().collect::<Vec<IpAddr>>())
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

/// Returns once the host has given up one of the addresses that it has now. A lost carrier does not count.
pub async fn loses_address(views: &Input<View>) {
    let own = |view: &View| -> Vec<IpAddr> {
        let addresses = view.network.addresses.iter().filter(|address| address.origin != Origin::Foreign);
        addresses.map(node_ip::Address::ip).collect()
    };
    let before = own(&views.get());
    let lacks_one = |view: &View| {
        let now = own(view);
        before.iter().any(|ip| !now.contains(ip))
    };
    views.wait_for(lacks_one).await;
}

/// The address that a control plane's hosts share, while this one holds it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Floating {
    pub ip: IpAddr,
    /// The host's own address, on whose link it goes.
    pub beside: IpAddr,
    /// In time since the boot. The kernel takes it away then, whatever has become of the agent.
    pub until: Duration,
}

/// What the built-in pod network needs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PodRoutes {
    /// Other nodes' ranges, each with its node's address.
    pub peers: Vec<(IpNet, IpAddr)>,
    /// This node's address, and the range to announce on its link.
    pub announce: Option<(IpAddr, Ipv6Net)>,
}
