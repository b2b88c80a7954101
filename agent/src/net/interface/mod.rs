//! Connects the protocols of one link to their sockets.

mod v4;
mod v6;

use std::net::IpAddr;
use std::task::Context;
use std::time::Duration;

use anyhow::Result;
use billet_api::config::{self, Mac};
use billet_api::ip::Family;
use billet_api::net::node_ip::{Awaited, Origin};
use billet_sys::files;
use ipnet::Ipv6Net;

use super::model::{Link, Observed, Shape};
use super::plan::Given;
use super::resolver::Resolver;
use super::saved::Leases;

/// Packets taken from one socket before the others get their turn.
const BATCH: usize = 32;
/// The longest that other work waits for DHCPv4 on a link that has just been plugged in.
const HEAD_START: Duration = Duration::from_millis(100);

pub struct Interface {
    name: String,
    mac: Mac,
    pub settings: config::Link,
    carrier: bool,
    /// When DHCPv4's head start ends.
    head_start: Option<Duration>,
    v4: Option<v4::Dhcp>,
    v6: Option<v6::Routers>,
}

/// What one pass knows, beside the link.
pub struct Pass<'a> {
    pub now: Duration,
    pub observed: &'a Observed,
    /// Addresses that have just failed duplicate detection, with their links.
    pub duplicates: &'a [(u32, IpAddr)],
    /// The pod range to announce, on the link that has this address.
    pub announce: Option<(IpAddr, Ipv6Net)>,
    pub leases: &'a mut Leases,
    pub keeps_leases: bool,
}

/// Before a link comes up: the agent listens to routers, not the kernel, and a member has no IPv6 of its own.
pub fn prepare(link: &Link, is_member: bool) {
    let name = &link.name;
    let disabled = if is_member { "1" } else { "0" };
    // Duplicate detection begins with no random pause, and the link-local address may solicit routers meanwhile.
    let haste = [("router_solicitation_delay", "0"), ("optimistic_dad", "1")];
    for (key, value) in haste.into_iter().chain([("accept_ra", "0"), ("disable_ipv6", disabled)]) {
        // A link with an MTU below 1280 has no IPv6 at all.
        let _ = files::sysctl(&format!("net/ipv6/conf/{name}/{key}"), value);
    }
    let _ = files::sysctl(&format!("net/ipv4/conf/{name}/promote_secondaries"), "1");
}

/// What tells a link from others with the same MAC address.
fn tag(link: &Link) -> &str {
    if matches!(link.shape, Some(Shape::Vlan { .. } | Shape::Bridge { .. })) { &link.name } else { "" }
}

/// Its place in [`Leases`].
fn lease_key(link: &Link) -> String {
    format!("{}.{}", link.mac, tag(link)).trim_end_matches('.').into()
}

fn seed() -> Result<u64> {
    files::random().map(u64::from_ne_bytes)
}

impl Interface {
    pub fn open(link: &Link, settings: &config::Link, leases: &Leases, now: Duration) -> Result<Self> {
        Ok(Self {
            name: link.name.clone(),
            mac: link.mac,
            carrier: link.carrier,
            head_start: None,
            v4: settings.uses_dhcp4().then(|| v4::Dhcp::open(link, leases, now)).transpose()?,
            v6: link.is_managed().then(|| v6::Routers::open(link)).transpose()?,
            settings: settings.clone(),
        })
    }

    /// Whether this can go on as it is. If not, a new one takes up its leases.
    pub fn suits(&self, link: &Link, settings: &config::Link) -> bool {
        (&self.name, self.mac, &self.settings) == (&link.name, link.mac, settings)
    }

    /// Sends what is due, and notes in `pass.leases` what has been granted or withdrawn.
    pub fn advance(&mut self, link: &Link, pass: &mut Pass<'_>) {
        let plugged_in = link.carrier && !self.carrier;
        self.carrier = link.carrier;
        if let Some(v4) = &mut self.v4 {
            v4.advance(link, plugged_in, pass);
            let has_address = pass.observed.usable(link.index).any(|address| address.net.addr().is_ipv4());
            let end = if plugged_in { Some(pass.now + HEAD_START) } else { self.head_start };
            self.head_start = end.filter(|end| link.carrier && !has_address && pass.now < *end);
        }
        if let Some(v6) = &mut self.v6 {
            v6.advance(link, &self.settings, plugged_in, pass);
            if link.carrier && self.head_start.is_none() {
                v6.solicit_early();
            }
        }
    }

    pub fn has_head_start(&self) -> bool {
        self.head_start.is_some()
    }

    /// Takes in what has arrived, and returns whether there was anything. `own` are the MAC addresses of all links.
    pub fn receive(&mut self, context: &mut Context<'_>, now: Duration, own: &[Mac]) -> bool {
        let v4 = self.v4.as_mut().is_some_and(|v4| v4.receive(context, now, own));
        v4 | self.v6.as_mut().is_some_and(|v6| v6.receive(context, &self.settings, now))
    }

    pub fn deadline(&mut self) -> Option<Duration> {
        let v4 = self.v4.iter().map(v4::Dhcp::deadline).chain(self.head_start);
        v4.chain(self.v6.as_mut().and_then(v6::Routers::deadline)).min()
    }

    pub fn given(&self) -> Given<'_> {
        Given {
            lease: self.v4.as_ref().and_then(|v4| v4.client.lease()),
            lease6: self.v6.as_ref().and_then(v6::Routers::lease),
            routers: self.v6.as_ref().filter(|_| self.settings.uses_slaac()).map(|v6| &v6.learnt),
        }
    }

    /// What DHCP and routers offer on this link, unless it is unplugged.
    pub fn resolvers(&self) -> impl Iterator<Item = (&str, Resolver)> {
        let Given { lease, lease6, routers } = self.given();
        let offer =
            |servers: Vec<IpAddr>, search: &[_]| Resolver { servers, search: search.into(), ..Resolver::default() };
        let offers = [
            lease.map(|held| offer(held.lease.dns.iter().map(|ip| (*ip).into()).collect(), &held.lease.search)),
            lease6.map(|held| offer(held.lease.dns.iter().map(|ip| (*ip).into()).collect(), &held.lease.search)),
            routers.map(|learnt| learnt.resolver()),
        ];
        offers.into_iter().flatten().filter(|_| self.carrier).map(|offer| (self.name.as_str(), offer))
    }

    pub fn time_servers(&self) -> impl Iterator<Item = IpAddr> {
        let Given { lease, lease6, .. } = self.given();
        let v4 = lease.into_iter().flat_map(|held| &held.lease.time_servers).map(|ip| IpAddr::from(*ip));
        v4.chain(lease6.into_iter().flat_map(|held| &held.lease.time_servers).map(|ip| IpAddr::from(*ip)))
    }

    /// For each family, the best kind of address that the link should get and does not have.
    pub fn awaited(&self, index: u32, observed: &Observed) -> impl Iterator<Item = Awaited> {
        [Family::V4, Family::V6].into_iter().filter_map(move |family| {
            let expected = [
                (Origin::Static, self.settings.addresses.iter().any(|net| Family::of(net.addr()) == family)),
                (
                    Origin::Dhcp,
                    if family == Family::V4 {
                        self.v4.is_some()
                    } else {
                        self.v6.as_ref().is_some_and(v6::Routers::is_stateful)
                    },
                ),
                (Origin::Slaac, family == Family::V6 && self.settings.uses_slaac()),
            ];
            let (origin, _) = expected.into_iter().find(|(_, expected)| *expected)?;
            let has = observed
                .usable(index)
                .any(|address| Family::of(address.net.addr()) == family && address.origin <= origin);
            (!has || !self.carrier).then(|| Awaited { link: self.name.clone(), family, origin, carrier: self.carrier })
        })
    }
}
