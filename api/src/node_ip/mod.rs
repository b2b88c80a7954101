//! Chooses the addresses that kubelet reports for its Node, and says why.

mod network;

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

pub use self::network::{Address, Network, Origin, Route};
use crate::config::{Config, Endpoint, IpFamilies};
use crate::text;

/// How long kubelet waits for a second family that should come, or for an address that the node had before.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// How long it waits for a second family when nothing says whether there is one.
pub const SHORT_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::V4 { "IPv4" } else { "IPv6" })
    }
}

/// The outcome for one family.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pick {
    pub family: Family,
    pub ip: Option<IpAddr>,
    /// Why this address, or why none.
    pub reason: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Choice {
    /// One per family, the primary first.
    pub picks: Vec<Pick>,
    /// Whether the config or the cluster asks for these families, as opposed to using whatever is there.
    pub required: bool,
    /// Earlier node IPs that are still wanted but not usable now.
    pub lost: Vec<IpAddr>,
}

impl Choice {
    pub fn ips(&self) -> Vec<IpAddr> {
        self.picks.iter().filter_map(|pick| pick.ip).collect()
    }

    /// How long this choice must stand before kubelet gets it; `None` if it will never do.
    pub fn patience(&self) -> Option<Duration> {
        let missing = self.picks.iter().any(|pick| pick.ip.is_none());
        let primary_missing = self.required && self.picks.first().is_none_or(|pick| pick.ip.is_none());
        if primary_missing || self.ips().is_empty() {
            None
        } else if !self.lost.is_empty() || (missing && self.required) {
            Some(PATIENCE)
        } else {
            Some(if missing { SHORT_PATIENCE } else { Duration::ZERO })
        }
    }
}

/// The families that the node must have, primary first, if the config or the service ranges say.
pub fn families(config: &Config) -> Option<Vec<Family>> {
    Some(match config.node.ip_families {
        Some(IpFamilies::DualStack) => vec![Family::V4, Family::V6],
        Some(IpFamilies::Ipv6Primary) => vec![Family::V6, Family::V4],
        Some(IpFamilies::Ipv4) => vec![Family::V4],
        Some(IpFamilies::Ipv6) => vec![Family::V6],
        None => {
            let mut all = config.cluster.service_cidrs.iter().map(|range| Family::of(range.addr()));
            let primary = all.next()?;
            [primary].into_iter().chain(all.find(|family| *family != primary)).collect()
        }
    })
}

/// Whether an address can mean this machine to another one.
pub fn is_routable(ip: IpAddr) -> bool {
    let special = match ip {
        IpAddr::V4(ip) => ip.is_link_local() || ip.is_broadcast(),
        IpAddr::V6(ip) => ip.is_unicast_link_local() || ip.to_ipv4_mapped().is_some(),
    };
    !(special || ip.is_loopback() || ip.is_multicast() || ip.is_unspecified())
}

/// The pod or service range that holds an address. A pod range of `::/0` says nothing about any address.
pub fn cluster_range(config: &Config, ip: IpAddr) -> Option<IpNet> {
    let ranges = config.cluster.pod_cidrs.iter().chain(&config.cluster.service_cidrs);
    ranges.copied().find(|range| range.prefix_len() > 0 && range.contains(&ip))
}

/// Picks at most one address per family. `previous` is the last choice, which is kept while it stays valid.
pub fn choose(config: &Config, network: &Network, previous: &[IpAddr]) -> Choice {
    let wanted = families(config);
    let order = wanted.clone().unwrap_or_else(|| vec![Family::V4, Family::V6]);
    let picks: Vec<Pick> = order.iter().map(|family| pick(config, network, previous, *family)).collect();
    let lost = previous.iter().copied().filter(|ip| {
        let still_wanted = order.contains(&Family::of(*ip)) && unselected(config, *ip).is_none();
        still_wanted && picks.iter().all(|pick| pick.ip != Some(*ip))
    });
    // An address that the operator named is waited for, even where nothing else asks for its family.
    let named_missing = config.node.ips.iter().filter(|ip| picks.iter().all(|pick| pick.ip != Some(**ip)));
    let mut lost: Vec<IpAddr> = lost.chain(named_missing.copied()).collect();
    lost.sort();
    lost.dedup();
    Choice { picks, required: wanted.is_some(), lost }
}

fn pick(config: &Config, network: &Network, previous: &[IpAddr], family: Family) -> Pick {
    let of_family = |ip: IpAddr| Family::of(ip) == family;
    let mut present: Vec<&Address> =
        network.addresses.iter().filter(|address| of_family(address.ip()) && is_routable(address.ip())).collect();
    present.sort_by_key(|address| (address.origin, address.ip(), &address.link));
    let chosen = |address: &Address, why: &str| Pick {
        family,
        ip: Some(address.ip()),
        reason: format!("{} on {} {why}", address.ip(), address.link),
    };
    let none = |why: String| Pick { family, ip: None, reason: format!("no {family} address: {why}") };

    if let Some(named) = config.node.ips.iter().find(|ip| of_family(**ip)) {
        return match present.iter().find(|address| address.ip() == *named && !address.tentative) {
            Some(address) => chosen(address, "is named in node.ips"),
            None => none(format!("node.ips names {named}, which no link has yet")),
        };
    }

    let objection = |address: &Address| {
        let in_range = || cluster_range(config, address.ip()).map(|range| format!("is in the cluster's range {range}"));
        address.objection().or_else(in_range).or_else(|| unselected(config, address.ip()))
    };
    let candidates: Vec<&Address> = present.iter().copied().filter(|address| objection(address).is_none()).collect();
    let Some(first) = candidates.first() else {
        let refused = present.iter().filter_map(|a| Some(format!("{} on {} {}", a.ip(), a.link, objection(a)?)));
        return none(if present.is_empty() { "no link has one yet".into() } else { text::list(refused) });
    };

    if let Some(kept) = candidates.iter().find(|address| previous.contains(&address.ip())) {
        return chosen(kept, "was chosen before and is still valid");
    }
    let selected = config.node.ip_subnets.iter().any(|subnet| !subnet.excluded && of_family(subnet.net.addr()));
    let because = |why: &str| if selected { format!("is inside node.ip_subnets and {why}") } else { why.into() };
    let default_routes = network.routes.iter().filter(|route| route.to.prefix_len() == 0 && of_family(route.to.addr()));
    if let Some(address) = best_routed(&candidates, default_routes) {
        return chosen(address, &because("has the best default route"));
    }
    let servers = config.cluster.api_server.iter().chain(&config.enrol.servers).filter_map(Endpoint::ip);
    for server in servers {
        let routes = network.routes.iter().filter(|route| route.to.contains(&server));
        if let Some(address) = best_routed(&candidates, routes) {
            return chosen(address, &because(&format!("is on the link that reaches the control plane at {server}")));
        }
    }
    if candidates.iter().all(|address| address.link == first.link) {
        chosen(first, &because("is on the only link with a candidate"))
    } else if selected {
        chosen(first, "is the first address inside node.ip_subnets")
    } else {
        let all = text::list(candidates.iter().map(|address| format!("{} on {}", address.ip(), address.link)));
        none(format!("no route tells which of {all} to use; set node.ip_subnets or node.ips"))
    }
}

/// The first candidate on the link of the most specific, then cheapest, route whose link has one.
fn best_routed<'a>(candidates: &[&'a Address], routes: impl Iterator<Item = &'a Route>) -> Option<&'a Address> {
    let mut routes: Vec<&Route> = routes.collect();
    routes.sort_by_key(|route| (std::cmp::Reverse(route.to.prefix_len()), route.metric, &route.link));
    routes.iter().find_map(|route| candidates.iter().copied().find(|address| address.link == route.link))
}

/// Why the operator's selection rules an address out.
fn unselected(config: &Config, ip: IpAddr) -> Option<String> {
    if config.node.ips.iter().any(|named| Family::of(*named) == Family::of(ip) && *named != ip) {
        return Some("is not the one in node.ips".into());
    }
    let subnets = || config.node.ip_subnets.iter().filter(|subnet| Family::of(subnet.net.addr()) == Family::of(ip));
    if let Some(subnet) = subnets().find(|subnet| subnet.excluded && subnet.net.contains(&ip)) {
        return Some(format!("is excluded by {subnet} in node.ip_subnets"));
    }
    let restricted = subnets().any(|subnet| !subnet.excluded);
    (restricted && !subnets().any(|subnet| subnet.net.contains(&ip))).then(|| "is outside node.ip_subnets".into())
}
