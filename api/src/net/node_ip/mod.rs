//! Chooses the addresses that kubelet reports for its Node, and says why.

pub mod bmc;
pub mod iproute;
mod network;
mod pick;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use ipnet::IpNet;

pub use self::network::{Address, Awaited, Network, Origin, Route};
pub use self::pick::Pick;
use crate::config::{Config, families};
use crate::ip::Family;

/// How long kubelet waits for a second family that should come, or for an address that the node had before.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// How long it waits for a second family when nothing says whether there is one.
pub const SHORT_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Choice {
    /// One per family, the primary first.
    pub picks: Vec<Pick>,
    /// The families that the config or the cluster asks for, as opposed to using whatever is there.
    pub required: Vec<Family>,
    /// Earlier node IPs that are still wanted but not usable now.
    pub lost: Vec<IpAddr>,
    /// What will be out of reach with these addresses.
    pub warnings: Vec<String>,
}

impl Choice {
    pub fn ips(&self) -> Vec<IpAddr> {
        self.picks.iter().filter_map(|pick| pick.ip).collect()
    }

    /// Whether a family that is asked for has no address.
    pub fn is_short(&self) -> bool {
        self.picks.iter().any(|pick| pick.ip.is_none() && self.required.contains(&pick.family))
    }

    /// How long this choice must stand before kubelet gets it; `None` if it will never do.
    pub fn patience(&self) -> Option<Duration> {
        let primary_missing =
            self.picks.first().is_none_or(|pick| pick.ip.is_none() && self.required.contains(&pick.family));
        if primary_missing || self.ips().is_empty() {
            return None;
        }
        let doubts = self.picks.iter().map(|pick| match (&pick.ip, &pick.doubt) {
            (None, _) => SHORT_PATIENCE,
            (_, doubt) => doubt.as_ref().map(|(_, wait)| *wait).unwrap_or_default(),
        });
        if !self.lost.is_empty() || self.is_short() { Some(PATIENCE) } else { doubts.max() }
    }
}

/// Picks at most one address per family. `previous` is the last choice, which is kept while it stays valid.
pub fn choose(config: &Config, network: &Network, previous: &[IpAddr]) -> Choice {
    let wanted = families(config);
    let order = wanted.clone().unwrap_or_else(|| vec![Family::V4, Family::V6]);
    let picks: Vec<Pick> = order.iter().map(|family| pick::pick(config, network, previous, *family)).collect();
    let lost = previous.iter().copied().filter(|ip| {
        let still_wanted = order.contains(&Family::of(*ip)) && pick::unselected(config, *ip).is_none();
        still_wanted && picks.iter().all(|pick| pick.ip != Some(*ip))
    });
    // What the operator has selected is waited for, even where nothing else asks for its family.
    let subnets = config.node.ip_subnets.iter().filter(|subnet| !subnet.excluded).map(|subnet| subnet.net.addr());
    let selected: Vec<Family> = subnets.chain(config.node.ips.iter().copied()).map(Family::of).collect();
    Choice {
        required: wanted.unwrap_or(selected),
        lost: lost.collect(),
        warnings: picks.iter().filter_map(|pick| unreachable(config, network, pick.ip?)).collect(),
        picks,
    }
}

/// What a node cannot reach for want of a default route.
fn unreachable(config: &Config, network: &Network, ip: IpAddr) -> Option<String> {
    let family = Family::of(ip);
    let routed = |range: IpNet| network.routes.iter().any(|route| route.to.contains(&range));
    if routed(IpNet::new_assert(ip, 0).trunc()) {
        return None;
    }
    let mut services = config.cluster.service_cidrs.iter().filter(|range| Family::of(range.addr()) == family);
    let services = match services.next() {
        Some(range) if routed(*range) => String::new(),
        Some(range) => {
            format!(", and the host's own ClusterIP traffic needs a route that covers the service range {range}")
        }
        None => ", and the host's own ClusterIP traffic needs a route that covers the service range".into(),
    };
    Some(format!(
        "there is no {family} default route, so networks without a route of their own are not reachable from {ip}{services}"
    ))
}

/// What kubelet is told of the node's addresses, given those that were chosen.
pub fn kubelet_flags(config: &Config, ips: &[IpAddr]) -> Vec<String> {
    let flag = |ips: &[IpAddr]| {
        format!("--node-ip={}", ips.iter().map(ToString::to_string).collect::<Vec<String>>().join(","))
    };
    if !config.cluster.cloud_controller {
        return vec![flag(ips)];
    }
    // A controller refuses a Node that claims an address which it does not know, so only a selection is passed on.
    let selectors =
        || config.node.ips.iter().copied().chain(config.node.ip_subnets.iter().map(|subnet| subnet.net.addr()));
    let is_selected = |ip: &IpAddr| selectors().any(|other| Family::of(other) == Family::of(*ip));
    let primary = families(config).and_then(|all| all.first().copied()).or(ips.first().copied().map(Family::of));
    let passed = match ips.iter().rposition(is_selected) {
        Some(last) => flag(&ips[..=last]),
        None if primary == Some(Family::V6) => flag(&[Ipv6Addr::UNSPECIFIED.into()]),
        None => flag(&[Ipv4Addr::UNSPECIFIED.into()]),
    };
    vec!["--cloud-provider=external".into(), passed]
}
