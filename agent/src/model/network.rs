//! What `net` publishes, and what `kube` asks of it.

use std::collections::BTreeMap;
use std::net::IpAddr;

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

/// What the built-in pod network needs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PodRoutes {
    /// Other nodes' ranges, each with its node's address.
    pub peers: Vec<(IpNet, IpAddr)>,
    /// This node's address, and the range to announce on its link.
    pub announce: Option<(IpAddr, Ipv6Net)>,
}
