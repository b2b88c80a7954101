//! Router discovery and SLAAC, with no sockets and no clock inside. Times are uptimes.
//!
//! The kernel could do most of this, but it puts no bound on routes, and it depends on settings that plugins change.

mod announce;
pub mod packet;

use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use billet_api::config::Mac;
use billet_api::name::DnsName;
use ipnet::Ipv6Net;
use serde::{Deserialize, Serialize};

pub use self::announce::{Announcer, configured_range};
use self::packet::Advertisement;
use super::resolver::Resolver;

/// The most prefixes to form addresses in, resolvers, domains and gateways that are remembered for a link.
pub const MAX_LEARNT: usize = 8;
/// The most other routes, and the most from one router or on the link itself.
pub const MAX_ROUTES: usize = 256;
const MAX_ROUTES_EACH: usize = 32;
/// No unauthenticated packet can cut an address's life shorter than this (RFC 4862, 5.5.3).
const PROTECTED: Duration = Duration::from_secs(7200);
/// How long what was learnt before a cable was plugged in lasts, once a router has spoken and has not repeated it.
const GRACE: Duration = Duration::from_secs(30);
/// How long an address that another machine has is left alone.
const SHUNNED: Duration = Duration::from_secs(300);
const SOLICIT_INTERVAL: Duration = Duration::from_secs(4);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
const FIRST_SOLICITATIONS: u32 = 3;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Entry<K, V> {
    key: K,
    value: V,
    heard: Duration,
    until: Duration,
}

/// What routers have said, in the order first heard.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Learnt {
    /// Whether any router has said that DHCPv6 gives addresses, or other settings.
    pub managed: bool,
    pub other: bool,
    pub mtu: Option<u32>,
    /// With the time until which each is preferred.
    prefixes: Vec<Entry<Ipv6Net, Duration>>,
    /// With their preferences.
    routes: Vec<Entry<(Ipv6Net, Option<Ipv6Addr>), u8>>,
    servers: Vec<Entry<Ipv6Addr, ()>>,
    search: Vec<Entry<DnsName, ()>>,
    duplicates: Vec<Entry<Ipv6Addr, ()>>,
    /// When the cable was plugged in, until a router has answered.
    plugged_in: Option<Duration>,
    solicitations: u32,
    due: Duration,
}

/// Renews an entry, or adds it if there is room. A full list keeps what it has, so a flood displaces nothing.
fn merge<K: PartialEq, V>(known: &mut Vec<Entry<K, V>>, has_room: bool, new: Entry<K, V>) {
    match known.iter_mut().find(|entry| entry.key == new.key) {
        Some(entry) => *entry = new,
        None if has_room && new.until > new.heard => known.push(new),
        None => {}
    }
}

fn entry<K, V>(key: K, value: V, now: Duration, seconds: u32) -> Entry<K, V> {
    Entry { key, value, heard: now, until: now + Duration::from_secs(seconds.into()) }
}

fn merge_all<K: Clone + PartialEq>(known: &mut Vec<Entry<K, ()>>, heard: &[(K, u32)], now: Duration) {
    for (key, lifetime) in heard {
        merge(known, known.len() < MAX_LEARNT, entry(key.clone(), (), now, *lifetime));
    }
}

impl Learnt {
    pub fn hear(&mut self, advertisement: &Advertisement, now: Duration) {
        self.expire(now);
        let is_gateway = advertisement.routes.iter().any(|route| route.to.prefix_len() == 0 && route.lifetime > 0);
        if let Some(plugged_in) = self.plugged_in.take_if(|_| is_gateway) {
            self.times()
                .filter(|(heard, _)| *heard < plugged_in)
                .for_each(|(_, until)| *until = (now + GRACE).min(*until));
        }
        self.managed |= advertisement.managed;
        self.other |= advertisement.other;
        self.mtu = advertisement.mtu.or(self.mtu);
        for (net, valid, preferred) in &advertisement.autonomous {
            let mut new = entry(*net, now + Duration::from_secs((*preferred).into()), now, *valid);
            if let Some(old) = self.prefixes.iter().find(|old| old.key == *net) {
                new.until = new.until.max(old.until.min(now + PROTECTED));
            }
            let has_room = self.prefixes.len() < MAX_LEARNT;
            merge(&mut self.prefixes, has_room, new);
        }
        for route in &advertisement.routes {
            let alike =
                || self.routes.iter().filter(|old| (old.key.0.prefix_len() == 0) == (route.to.prefix_len() == 0));
            let has_room = match route.to.prefix_len() {
                0 => alike().count() < MAX_LEARNT,
                _ => {
                    let routed = alike().filter(|old| old.key.1.is_some()).count();
                    (route.via.is_none() || routed < MAX_ROUTES)
                        && alike().filter(|old| old.key.1 == route.via).count() < MAX_ROUTES_EACH
                }
            };
            merge(&mut self.routes, has_room, entry((route.to, route.via), route.preference, now, route.lifetime));
        }
        merge_all(&mut self.servers, &advertisement.servers, now);
        merge_all(&mut self.search, &advertisement.search, now);
        self.expire(now);
    }

    /// When each entry was last heard, and when it lapses.
    fn times(&mut self) -> impl Iterator<Item = (Duration, &mut Duration)> {
        fn of<K, V>(list: &mut [Entry<K, V>]) -> impl Iterator<Item = (Duration, &mut Duration)> {
            list.iter_mut().map(|entry| (entry.heard, &mut entry.until))
        }
        let lists = of(&mut self.prefixes).chain(of(&mut self.routes)).chain(of(&mut self.servers));
        lists.chain(of(&mut self.search)).chain(of(&mut self.duplicates))
    }

    pub fn expire(&mut self, now: Duration) {
        let had_gateway = self.has_gateway();
        self.prefixes.retain(|entry| entry.until > now);
        self.routes.retain(|entry| entry.until > now);
        self.servers.retain(|entry| entry.until > now);
        self.search.retain(|entry| entry.until > now);
        self.duplicates.retain(|entry| entry.until > now);
        if had_gateway && !self.has_gateway() {
            self.solicitations = 0;
            self.due = self.due.min(now + SOLICIT_INTERVAL);
        }
    }

    /// The cable was plugged in, perhaps into another network. What is known stays in use meanwhile.
    pub fn confirm(&mut self, now: Duration) {
        (self.plugged_in, self.solicitations, self.due) = (Some(now), 0, now);
    }

    /// Another machine has this address.
    pub fn shun(&mut self, ip: Ipv6Addr, now: Duration) {
        let has_room = self.duplicates.len() < MAX_LEARNT;
        merge(&mut self.duplicates, has_room, Entry { key: ip, value: (), heard: now, until: now + SHUNNED });
    }

    fn has_gateway(&self) -> bool {
        self.routes.iter().any(|entry| entry.key.0.prefix_len() == 0)
    }

    /// Solicitations go on for as long as there is no gateway (RFC 7559).
    fn is_soliciting(&self) -> bool {
        !self.has_gateway() || self.plugged_in.is_some()
    }

    /// Whether to send a solicitation now.
    pub fn solicit(&mut self, now: Duration) -> bool {
        let is_due = self.is_soliciting() && now >= self.due;
        if is_due {
            let doublings = (self.solicitations + 1).saturating_sub(FIRST_SOLICITATIONS - 1).min(8);
            (self.due, self.solicitations) =
                (now + (SOLICIT_INTERVAL * (1 << doublings)).min(LONGEST_PAUSE), self.solicitations + 1);
        }
        is_due
    }

    pub fn deadline(&mut self, can_send: bool) -> Option<Duration> {
        let solicitation = (can_send && self.is_soliciting()).then_some(self.due);
        self.times().map(|(_, until)| *until).chain(solicitation).min()
    }

    /// Each with the times until which it is valid and preferred. They are formed from the MAC address (RFC 4291).
    pub fn addresses(&self, Mac([a, b, c, d, e, f]): Mac) -> impl Iterator<Item = (Ipv6Net, Duration, Duration)> {
        let id = u128::from(u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f]));
        self.prefixes.iter().filter_map(move |prefix| {
            let ip = Ipv6Addr::from(prefix.key.network().to_bits() | id);
            let net = Ipv6Net::new(ip, 64).ok().filter(|_| self.duplicates.iter().all(|taken| taken.key != ip))?;
            Some((net, prefix.until, prefix.value))
        })
    }

    /// Each with what to add to its metric: by preference, and then so that no two routers share one.
    pub fn routes(&self) -> impl Iterator<Item = (Ipv6Net, Option<Ipv6Addr>, u32)> {
        self.routes.iter().enumerate().map(|(index, Entry { key: (to, via), value, .. })| {
            let earlier = self.routes.iter().take(index).filter(|other| other.key.0 == *to && other.value == *value);
            (*to, *via, 1000 * u32::from(*value) + earlier.map(|_| 100).sum::<u32>())
        })
    }

    pub fn resolver(&self) -> Resolver {
        Resolver {
            servers: self.servers.iter().map(|entry| IpAddr::from(entry.key)).collect(),
            search: self.search.iter().map(|entry| entry.key.clone()).collect(),
            ..Resolver::default()
        }
    }
}

#[cfg(test)]
mod tests;
