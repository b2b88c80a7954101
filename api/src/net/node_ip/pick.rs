//! The rules for one family.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::time::Duration;

use super::{Address, Awaited, Network, Origin, PATIENCE, Route, SHORT_PATIENCE};
use crate::config::{Config, Endpoint, cluster_range};
use crate::ip::{Family, Role, is_routable};
use crate::text;

/// The most addresses that one reason lists.
const MAX_LISTED: usize = 12;

/// The outcome for one family.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pick {
    pub family: Family,
    pub ip: Option<IpAddr>,
    /// Why this address, or why none.
    pub reason: String,
    /// A better address that may still come, and how long that is worth waiting for.
    pub doubt: Option<(String, Duration)>,
    /// The other addresses of the family, each with why it was not taken.
    pub passed_over: Vec<String>,
}

/// How firmly a rule tells one link from the others.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ground {
    /// Named, or chosen before.
    Settled,
    Route,
    Elimination,
}

pub(super) fn pick(config: &Config, network: &Network, previous: &[IpAddr], family: Family) -> Pick {
    let mut present: Vec<&Address> = network
        .addresses
        .iter()
        .filter(|address| Family::of(address.ip()) == family && is_routable(address.ip()))
        .collect();
    present.sort_by_key(|address| (address.role == Role::Overlay, address.origin, address.ip(), &address.link));
    let objection = |address: &Address| {
        let in_range = || cluster_range(config, address.ip()).map(|range| format!("is in the cluster's range {range}"));
        // A cable that is pulled does not renumber a node.
        let unplugged = || (!address.carrier && !previous.contains(&address.ip())).then(|| "has no carrier".into());
        address.objection().or_else(in_range).or_else(|| unselected(config, address.ip())).or_else(unplugged)
    };
    let candidates: Vec<&Address> = present.iter().copied().filter(|address| objection(address).is_none()).collect();
    let outcome = match config.node.ips.iter().find(|ip| Family::of(**ip) == family) {
        Some(named) => {
            match present.iter().filter(|address| address.ip() == *named).min_by_key(|address| address.tentative) {
                Some(address) if address.tentative => {
                    Err(format!("node.ips names {address}, which has not passed duplicate detection"))
                }
                Some(address) => Ok((*address, "is named in node.ips".into(), Ground::Settled)),
                None => Err(format!("node.ips names {named}, which no link has yet")),
            }
        }
        None if present.is_empty() => Err("no link has one yet".into()),
        None if candidates.is_empty() => {
            Err(text::list(listed(present.iter().filter_map(|a| Some(format!("{a} {}", objection(a)?))))))
        }
        None => rank(config, network, previous, family, &candidates),
    };
    let awaited = || network.awaited.iter().filter(|awaited| awaited.family == family);
    match outcome {
        Ok((chosen, why, ground)) => {
            let why_not = |other: &&Address| match objection(other) {
                Some(objection) => format!("{other} {objection}"),
                None if other.origin == Origin::Spare => format!("{other} looks like a floating or secondary address"),
                None if other.link == chosen.link => {
                    format!("{other} ranks lower on the same link, but a network plugin may pick it by itself")
                }
                None => format!("{other} ranks lower; node.ip_subnets or node.ips can select it"),
            };
            Pick {
                family,
                ip: Some(chosen.ip()),
                reason: format!("{chosen} {why}"),
                doubt: awaited()
                    .filter_map(|awaited| Some((awaited.to_string(), worth(awaited, chosen, ground)?)))
                    .max_by_key(|(_, wait)| *wait),
                passed_over: listed(present.iter().filter(|other| other.ip() != chosen.ip()).map(why_not)),
            }
        }
        Err(why) => {
            let coming = Some(text::list(listed(awaited().map(ToString::to_string)))).filter(|list| !list.is_empty());
            let coming = coming.map(|list| format!(" (waiting for {list})")).unwrap_or_default();
            Pick {
                family,
                ip: None,
                reason: format!("no {family} address: {why}{coming}"),
                doubt: None,
                passed_over: Vec::new(),
            }
        }
    }
}

fn listed(items: impl Iterator<Item = String>) -> Vec<String> {
    let mut all: Vec<String> = items.collect();
    if all.len() > MAX_LISTED {
        let more = all.split_off(MAX_LISTED).len();
        all.push(format!("and {more} more"));
    }
    all
}

/// Whichever link answers first must not decide what a node is called for good.
fn worth(awaited: &Awaited, chosen: &Address, ground: Ground) -> Option<Duration> {
    match (ground, awaited.link == chosen.link) {
        (Ground::Settled, _) => None,
        (_, true) => (awaited.origin < chosen.origin).then_some(PATIENCE),
        (Ground::Route, false) => awaited.carrier.then_some(SHORT_PATIENCE),
        (Ground::Elimination, false) => Some(PATIENCE),
    }
}

impl std::fmt::Display for Awaited {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let what = match (self.carrier, self.origin, self.family) {
            (false, ..) => "a cable",
            (_, Origin::Dhcp, Family::V4) => "DHCP",
            (_, Origin::Dhcp, Family::V6) => "DHCPv6",
            (_, Origin::Slaac, _) => "a router advertisement",
            _ => "duplicate detection",
        };
        write!(f, "{what} on {}", self.link)
    }
}

fn rank<'a>(
    config: &Config,
    network: &Network,
    previous: &[IpAddr],
    family: Family,
    all: &[&'a Address],
) -> Result<(&'a Address, String, Ground), String> {
    if let Some(kept) = previous.iter().find_map(|ip| all.iter().find(|address| address.ip() == *ip)) {
        return Ok((kept, "was chosen before and is still valid".into(), Ground::Settled));
    }
    let has_own = all.iter().any(|address| address.origin != Origin::Spare);
    let candidates: Vec<&Address> = all.iter().copied().filter(|a| a.origin != Origin::Spare || !has_own).collect();
    let selected =
        config.node.ip_subnets.iter().any(|subnet| !subnet.excluded && Family::of(subnet.net.addr()) == family);
    let because = |address: &'a Address, why: &str, ground: Ground| {
        Ok((address, if selected { format!("is inside node.ip_subnets and {why}") } else { why.into() }, ground))
    };
    let defaults =
        || network.routes.iter().filter(|route| route.to.prefix_len() == 0 && Family::of(route.to.addr()) == family);
    if let Some(address) = best_routed(&candidates, defaults()) {
        return because(address, "has the best default route", Ground::Route);
    }
    for server in config.cluster.api_server.iter().chain(&config.enrol.servers).filter_map(Endpoint::ip) {
        let routes = network.routes.iter().filter(|route| route.to.contains(&server));
        let on_link = || candidates.iter().copied().find(|address| address.net.contains(&server));
        if let Some(address) = best_routed(&candidates, routes).or_else(on_link) {
            return because(
                address,
                &format!("is on the link that reaches the control plane at {server}"),
                Ground::Route,
            );
        }
    }
    // Uplinks with no address of their own, as with BGP unnumbered, carry the traffic of one on the loopback.
    let is_unnumbered = |route: &Route| {
        let mut own =
            network.addresses.iter().filter(|address| address.link == route.link && Family::of(address.ip()) == family);
        Role::of(&route.link, None) == Role::Uplink && !own.any(|address| is_routable(address.ip()))
    };
    let (loopback, others): (Vec<&Address>, Vec<&Address>) =
        candidates.iter().partition(|address| address.role == Role::Loopback);
    if let Some(address) = loopback.first().filter(|_| defaults().any(is_unnumbered)) {
        return because(
            address,
            "is on a loopback, and the links of the default route have no address",
            Ground::Elimination,
        );
    }
    let other_family = network.routes.iter().filter(|route| route.to.prefix_len() == 0);
    let is_open = others.iter().any(|address| others.iter().take(1).any(|first| first.link != address.link));
    if let Some(address) = best_routed(&others, other_family).filter(|_| is_open && !selected) {
        return because(address, "is on the link with the other family's default route", Ground::Elimination);
    }
    match if others.is_empty() { &loopback[..] } else { &others[..] } {
        [first, rest @ ..] if rest.iter().all(|address| address.link == first.link) => {
            because(first, "is on the only link with a candidate", Ground::Elimination)
        }
        [first, ..] if selected => {
            let place = |address: &&&Address| {
                config.node.ip_subnets.iter().position(|subnet| subnet.net.contains(&address.ip()))
            };
            let address = candidates.iter().min_by_key(place).unwrap_or(first);
            Ok((address, "is the first address inside node.ip_subnets".into(), Ground::Elimination))
        }
        [first, ..] if config.cluster.cloud_controller => {
            because(first, "stands in until the cloud controller chooses", Ground::Elimination)
        }
        _ => Err(format!(
            "no route tells which of {} to use; set node.ip_subnets or node.ips",
            text::list(listed(candidates.iter().map(ToString::to_string)))
        )),
    }
}

/// A candidate for the most specific, then cheapest, route that has one: its source, or else one on its link.
fn best_routed<'a, 'r>(candidates: &[&'a Address], routes: impl Iterator<Item = &'r Route>) -> Option<&'a Address> {
    let mut routes: Vec<&Route> = routes.collect();
    routes.sort_by_key(|route| (Reverse(route.to.prefix_len()), route.metric, &route.link, route.via, route.source));
    routes.iter().find_map(|route| {
        let source = candidates.iter().find(|address| Some(address.ip()) == route.source);
        // Where a link has several subnets, traffic leaves from the gateway's.
        let neighbour = route.via.unwrap_or(route.to.addr());
        let on_link = candidates.iter().filter(|address| address.link == route.link);
        let rank = |address: &&&Address| {
            let is_apart = !address.net.contains(&neighbour);
            // An address from DHCPv6 has no subnet.
            (is_apart && address.ip().is_ipv4(), address.origin, is_apart)
        };
        source.or_else(|| on_link.min_by_key(rank)).copied()
    })
}

/// Why the operator's selection rules an address out.
pub(super) fn unselected(config: &Config, ip: IpAddr) -> Option<String> {
    if let Some(named) = config.node.ips.iter().find(|named| Family::of(**named) == Family::of(ip)) {
        return (*named != ip).then(|| "is not the one in node.ips, but a network plugin may pick it by itself".into());
    }
    let subnets = || config.node.ip_subnets.iter().filter(|subnet| Family::of(subnet.net.addr()) == Family::of(ip));
    if let Some(subnet) = subnets().find(|subnet| subnet.excluded && subnet.net.contains(&ip)) {
        return Some(format!("is excluded by {subnet} in node.ip_subnets"));
    }
    let restricted = subnets().any(|subnet| !subnet.excluded);
    (restricted && !subnets().any(|subnet| subnet.net.contains(&ip))).then(|| "is outside node.ip_subnets".into())
}
