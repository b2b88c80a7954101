//! The network as `billet net` shows it. The links of single pods are left out.

use std::collections::BTreeMap;
use std::net::IpAddr;

use billet_api::ops::{Lease, LinkState, NetState, RouteState};
use billet_sys::uptime;

use super::interface::Interface;
use super::model::{Link, Observed, Owner};
use super::resolver::Resolver;

const MAX_ROUTES: usize = 512;

pub fn summarise(observed: &Observed, interfaces: &BTreeMap<u32, Interface>, resolver: &Resolver) -> NetState {
    let is_shown = |link: &&Link| link.name != "lo" && (link.is_managed() || link.kind.as_deref() != Some("veth"));
    let name = |index: u32| observed.link(index).filter(is_shown).map(|link| link.name.clone());
    let link = |link: &Link| LinkState {
        name: link.name.clone(),
        mac: link.mac.to_string(),
        kind: link.port.as_ref().map(|port| port.driver.clone()).or(link.kind.clone()).unwrap_or_default(),
        carrier: link.carrier,
        mtu: link.mtu,
        master: link.master.and_then(name),
        addresses: observed.usable(link.index).map(|address| address.net).collect(),
    };
    let mut leases = Vec::new();
    for (link, given) in interfaces.iter().filter_map(|(index, interface)| Some((name(*index)?, interface.given()))) {
        leases.extend(given.lease.map(|held| Lease {
            link: link.clone(),
            address: held.lease.address.into(),
            server: Some(held.lease.server.into()),
            seconds_left: held.expires.as_secs(),
        }));
        for (ip, valid, _) in given.lease6.iter().flat_map(|held| held.addresses(uptime())) {
            let seconds_left = valid.as_secs();
            leases.push(Lease { link: link.clone(), address: IpAddr::from(ip).into(), server: None, seconds_left });
        }
    }
    let routes = observed.routes.iter().filter(|route| route.owner != Owner::Neighbours).filter_map(|route| {
        Some(RouteState { to: route.to, via: route.via, link: name(route.link)?, metric: route.metric })
    });
    NetState {
        links: observed.links.iter().filter(is_shown).map(link).collect(),
        leases,
        routes: routes.take(MAX_ROUTES).collect(),
        dns: resolver.servers.clone(),
        ..NetState::default()
    }
}
