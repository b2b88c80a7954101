//! The addresses and routes that the kernel should have, and the changes that get it there.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use billet_api::config;
use billet_api::ip::Role;
use billet_api::net::node_ip::Origin;
use ipnet::IpNet;

use super::model::{Address, Change, FOREVER, Link, NEIGHBOUR_METRIC, Observed, Owner, Route, lifetime};
use super::{dhcp, dhcp6, ra};
use crate::model::network::Floating;

/// Default metrics. The link's index is added, so that the earlier of two links wins.
const STATIC_METRIC: u32 = 512;
const LEARNT_METRIC: u32 = 1024;
const PEER_METRIC: u32 = 500;
/// By how many seconds the kernel's count of a lifetime may differ from ours.
const LIFETIME_SLACK: u32 = 5;

#[derive(Debug, Default)]
pub struct Wanted {
    /// Links to bring up, each with its MTU if that is set.
    links: Vec<(u32, Option<u32>)>,
    addresses: Vec<Address>,
    routes: BTreeSet<Route>,
}

/// What a link has been given by servers and routers.
#[derive(Default)]
pub struct Given<'a> {
    pub lease: Option<&'a dhcp::Held>,
    pub lease6: Option<&'a dhcp6::Held>,
    pub routers: Option<&'a ra::Learnt>,
}

impl Wanted {
    pub fn add_link(&mut self, link: &Link, settings: &config::Link, given: &Given<'_>, now: Duration) {
        let (index, lease) = (link.index, given.lease);
        self.links.push((index, settings.mtu.or(lease.and_then(|held| held.lease.mtu).map(u32::from))));

        // The kernel drops an address when its time is up, even if the agent is not there to do so.
        let timed = |origin: Origin, net: IpNet, valid: Duration, preferred: Duration| {
            let valid = lifetime(valid, now).max(1);
            Address { link: index, net, origin, valid, preferred: lifetime(preferred, now).min(valid) }
        };
        let fixed = |net: &IpNet| Address {
            link: index,
            net: *net,
            origin: Origin::Static,
            valid: FOREVER,
            preferred: FOREVER,
        };
        let leased = lease.map(|held| {
            timed(Origin::Dhcp, held.lease.address.into(), held.expires, held.expires + Duration::from_secs(1))
        });
        let leased6 = given.lease6.iter().flat_map(|held| held.addresses(now));
        let leased6 =
            leased6.map(|(ip, valid, preferred)| timed(Origin::Dhcp, IpAddr::from(ip).into(), valid, preferred));
        let formed = given.routers.iter().flat_map(|learnt| learnt.addresses(link.mac));
        let formed = formed.map(|(net, valid, preferred)| timed(Origin::Slaac, net.into(), valid, preferred));
        for address in settings.addresses.iter().map(fixed).chain(leased).chain(leased6).chain(formed) {
            if !self.addresses.iter().any(|other| other.link == index && other.net.addr() == address.net.addr()) {
                self.addresses.push(address);
            }
        }

        // IPv6 would silently turn a metric of 0 into 1024.
        let route = |to: IpNet, via: Option<IpAddr>, metric: u32| Route {
            link: index,
            to,
            via,
            metric: metric.max(to.addr().is_ipv6().into()),
            source: None,
            owner: Owner::Agent,
        };
        let (own, learnt) = (
            settings.metric.unwrap_or(STATIC_METRIC + index),
            settings.metric.map_or(LEARNT_METRIC + index, |metric| metric + 1),
        );
        self.routes.extend(settings.all_routes().map(|fixed| route(fixed.to, fixed.via, fixed.metric.unwrap_or(own))));
        let leased = lease.iter().flat_map(|held| &held.lease.routes);
        self.routes.extend(leased.map(|leased| route(leased.to.into(), leased.via.map(Into::into), learnt)));
        let advertised = given.routers.iter().flat_map(|learnt| learnt.routes());
        self.routes
            .extend(advertised.map(|(to, via, penalty)| route(to.into(), via.map(Into::into), learnt + penalty)));
    }

    /// Has neighbours called from the node IPs, which is how they know the node. The kernel would take the address that
    /// came first in IPv4, and last in IPv6. While the node IPs are unknown, the routes stay.
    pub fn add_neighbours(&mut self, node_ips: &[IpAddr], observed: &Observed) {
        let (own, others): (Vec<&Route>, Vec<&Route>) =
            observed.routes.iter().partition(|route| route.owner == Owner::Neighbours);
        let kept = own.iter().filter(|_| node_ips.is_empty()).filter_map(|route| route.source);
        for ip in node_ips.iter().copied().chain(kept) {
            let has_it = |route: &&&Route| observed.usable(route.link).any(|address| address.net.addr() == ip);
            let is_segment = |to: &IpNet| to.contains(&ip) && (1..to.max_prefix_len()).contains(&to.prefix_len());
            let segments = others.iter().filter(|route| route.via.is_none() && is_segment(&route.to)).filter(has_it);
            let route = |route: &&Route| Route {
                metric: NEIGHBOUR_METRIC,
                source: Some(ip),
                owner: Owner::Neighbours,
                ..**route
            };
            self.routes.extend(segments.map(route));
        }
    }

    /// It is deprecated from the start, so that it is neither sent from nor taken for a node IP.
    pub fn add_floating(&mut self, Floating { ip, beside, until }: Floating, now: Duration) {
        let link = self.addresses.iter().find(|address| address.net.addr() == beside).map(|address| address.link);
        let valid = lifetime(until, now);
        let address = |link: u32| Address { link, net: ip.into(), origin: Origin::Static, valid, preferred: 0 };
        self.addresses.extend(link.filter(|_| valid > 0).map(address));
    }

    /// Routes each pod range to its node, where that is a neighbour. While the peers are unknown, their routes stay.
    /// Returns how many ranges are left to the site's routers.
    pub fn add_peers(&mut self, peers: Option<&[(IpNet, IpAddr)]>, observed: &Observed) -> usize {
        let Some(peers) = peers else {
            self.routes.extend(observed.routes.iter().filter(|route| route.owner == Owner::Peers));
            return 0;
        };
        let is_live = |index: u32| observed.link(index).is_some_and(|link| link.carrier && link.role() == Role::Uplink);
        let mut segments: Vec<&Route> = observed
            .routes
            .iter()
            .filter(|route| route.via.is_none() && route.to.prefix_len() > 0 && is_live(route.link))
            .collect();
        segments.sort_by_key(|route| (std::cmp::Reverse(route.to.prefix_len()), route.metric, route.link));
        let route = |(to, node): &(IpNet, IpAddr)| {
            let segment = segments.iter().find(|route| route.to.contains(node))?;
            // No Node can draw the traffic of the machines on that segment to itself.
            let harmless = !to.contains(node) && !observed.usable(segment.link).any(|own| to.contains(&own.net.addr()));
            harmless.then_some(Route {
                link: segment.link,
                to: to.trunc(),
                via: Some(*node),
                metric: PEER_METRIC,
                source: segment.source.filter(|_| segment.owner == Owner::Neighbours),
                owner: Owner::Peers,
            })
        };
        let routes: Vec<Route> = peers.iter().filter_map(route).collect();
        self.routes.extend(routes);
        // A node may announce its range instead.
        let mut routed = BTreeSet::new();
        routed.extend(self.routes.iter().map(|route| route.to));
        peers.iter().filter(|(range, _)| !routed.contains(range)).count()
    }

    /// Touches only what is wanted and missing, or the agent's own and no longer wanted.
    pub fn changes(&self, observed: &Observed) -> Vec<Change> {
        let same = |a: &Address, b: &Address| (a.link, a.net) == (b.link, b.net);
        let present = || observed.addresses.iter().map(|(address, _)| address);
        let routes: BTreeSet<Route> =
            observed.routes.iter().copied().filter(|route| route.owner != Owner::Other).collect();
        let mut changes: Vec<Change> = routes.difference(&self.routes).copied().map(Change::RemoveRoute).collect();
        let is_stale = |a: &&Address| a.origin != Origin::Foreign && !self.addresses.iter().any(|b| same(a, b));
        changes.extend(present().filter(is_stale).copied().map(Change::RemoveAddress));

        for (link, mtu) in self.links.iter().filter_map(|(index, mtu)| Some((observed.link(*index)?, *mtu))) {
            changes.extend(mtu.filter(|mtu| *mtu != link.mtu).map(|mtu| Change::SetMtu(link.index, mtu)));
            changes.extend((!link.up).then_some(Change::SetUp(link.index, true)));
        }
        let close = |a: u32, b: u32| a.abs_diff(b) <= LIFETIME_SLACK;
        let in_place =
            |a: &Address| present().any(|b| same(a, b) && close(a.valid, b.valid) && close(a.preferred, b.preferred));
        changes.extend(self.addresses.iter().filter(|address| !in_place(address)).copied().map(Change::PutAddress));
        // Those without a gateway sort first, so a route to a gateway comes before those through it.
        let taken: BTreeSet<Route> =
            observed.routes.iter().map(|route| Route { owner: Owner::Other, ..*route }).collect();
        let is_new = |route: &&Route| !taken.contains(&Route { owner: Owner::Other, ..**route });
        changes.extend(self.routes.iter().filter(is_new).copied().map(Change::AddRoute));
        changes
    }
}

#[cfg(test)]
mod tests;
