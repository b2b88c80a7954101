//! Resolvers and search domains from router advertisements (RFC 8106). The kernel handles addresses and routes.

use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use billet_api::name::DnsName;
use serde::{Deserialize, Serialize};

use super::dns_names;
use super::resolver::Resolver;

const RDNSS: u8 = 25;
const DNSSL: u8 = 31;
/// The most resolvers, and the most domains, that are remembered for a port.
const MAX_LEARNT: usize = 8;

/// Values, each with its lifetime in seconds.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Advertisement {
    servers: Vec<(Ipv6Addr, u32)>,
    search: Vec<(DnsName, u32)>,
}

/// `None` for a packet that RFC 4861 says to discard.
pub fn parse(packet: &[u8]) -> Option<Advertisement> {
    let ([134, 0, ..], mut options) = packet.split_first_chunk::<16>()? else { return None };
    let mut advertisement = Advertisement::default();
    while let [kind, units, ..] = *options {
        let (option, rest) = options.split_at_checked(usize::from(units) * 8)?;
        let ([_, _, _, _, lifetime @ ..], body) = option.split_first_chunk::<8>()?;
        let lifetime = u32::from_be_bytes(*lifetime);
        if kind == RDNSS {
            let servers = body.as_chunks::<16>().0.iter().map(|bytes| Ipv6Addr::from(*bytes));
            let usable = servers.filter(|ip| !ip.is_multicast() && !ip.is_unspecified() && !ip.is_loopback());
            advertisement.servers.extend(usable.map(|ip| (ip, lifetime)));
        } else if kind == DNSSL {
            advertisement.search.extend(dns_names::parse(body).into_iter().map(|name| (name, lifetime)));
        }
        options = rest;
    }
    Some(advertisement)
}

/// Values in the order first heard, each with the uptime at which it lapses.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Learnt {
    servers: Vec<(Ipv6Addr, Duration)>,
    search: Vec<(DnsName, Duration)>,
}

impl Learnt {
    pub fn hear(&mut self, advertisement: &Advertisement, now: Duration) {
        merge(&mut self.servers, &advertisement.servers, now);
        merge(&mut self.search, &advertisement.search, now);
        self.expire(now);
    }

    pub fn expire(&mut self, now: Duration) {
        self.servers.retain(|(_, until)| *until > now);
        self.search.retain(|(_, until)| *until > now);
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.servers.iter().map(|(_, until)| *until).chain(self.search.iter().map(|(_, until)| *until)).min()
    }

    pub fn resolver(&self) -> Resolver {
        Resolver {
            servers: self.servers.iter().map(|(ip, _)| IpAddr::from(*ip)).collect(),
            search: self.search.iter().map(|(name, _)| name.clone()).collect(),
            ..Resolver::default()
        }
    }
}

fn merge<T: Clone + PartialEq>(known: &mut Vec<(T, Duration)>, heard: &[(T, u32)], now: Duration) {
    for (value, lifetime) in heard {
        let (until, has_room) = (now + Duration::from_secs((*lifetime).into()), known.len() < MAX_LEARNT);
        match known.iter_mut().find(|(other, _)| other == value) {
            Some(entry) => entry.1 = until,
            None if has_room => known.push((value.clone(), until)),
            None => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn packet(options: &[&[u8]]) -> Vec<u8> {
        [&[134][..], &[0; 15], &options.concat()].concat()
    }

    fn rdnss(host: u16, lifetime: u32) -> Vec<u8> {
        [&[RDNSS, 3, 0, 0][..], &lifetime.to_be_bytes(), &Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host).octets()]
            .concat()
    }

    #[test]
    fn resolvers_last_their_own_lifetime_and_zero_withdraws_them() {
        let (mut learnt, at) = (Learnt::default(), Duration::from_secs);
        let search = b"\x1f\x02\0\0\0\0\0\x64\x03lab\0\0\0\0";
        learnt.hear(
            &parse(&packet(&[&rdnss(1, 50), b"\x05\x01\0\0\0\0\x05\xdc", &rdnss(2, 600), search])).unwrap(),
            at(0),
        );
        assert_eq!(learnt.resolver().to_string(), "nameserver 2001:db8::1\nnameserver 2001:db8::2\nsearch lab\n");
        assert_eq!(learnt.deadline(), Some(at(50)));
        learnt.hear(&parse(&packet(&[&rdnss(2, 0)])).unwrap(), at(10));
        assert_eq!(learnt.resolver().to_string(), "nameserver 2001:db8::1\nsearch lab\n");
        learnt.expire(at(100));
        assert_eq!(learnt.resolver().to_string(), "");
    }

    #[test]
    fn a_malformed_option_discards_the_packet() {
        assert_eq!(parse(&packet(&[&rdnss(1, 50), &[5, 0, 0, 0, 0, 0, 0, 0]])), None);
        assert_eq!(parse(&packet(&[&rdnss(1, 50)[..20]])), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn no_packet_crashes_or_grows_the_lists(
            options in prop::collection::vec((prop::sample::select(&[RDNSS, DNSSL, 3][..]), prop::collection::vec(any::<[u8; 8]>(), 0..9)), 0..12),
            cut in 0..4_usize,
        ) {
            let encode = |(kind, body): &(u8, Vec<[u8; 8]>)| [&[*kind, u8::try_from(body.len()).unwrap() + 1, 0, 0, 0, 0, 1, 0][..], &body.concat()].concat();
            let packet = packet(&[&options.iter().flat_map(encode).collect::<Vec<u8>>()]);
            let (mut learnt, parsed) = (Learnt::default(), parse(&packet[..packet.len() - cut]));
            prop_assert_eq!(parsed.is_some(), cut == 0);
            learnt.hear(&parsed.unwrap_or_default(), Duration::ZERO);
            prop_assert!(learnt.servers.len() <= MAX_LEARNT && learnt.search.len() <= MAX_LEARNT);
        }
    }
}
