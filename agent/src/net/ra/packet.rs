//! Router solicitations and advertisements (RFC 4861), with route options (RFC 4191) and resolvers (RFC 8106).

use std::net::Ipv6Addr;

use billet_api::config::Mac;
use billet_api::ip::is_routable;
use billet_api::name::DnsName;
use ipnet::Ipv6Net;

use crate::net::dns_names;

pub const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
pub const ALL_ROUTERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 2);
pub const SOLICITATION: u8 = 133;
const ADVERTISEMENT: u8 = 134;
const SOURCE: u8 = 1;
const PREFIX: u8 = 3;
const MTU: u8 = 5;
const ROUTE: u8 = 24;
const RDNSS: u8 = 25;
const DNSSL: u8 = 31;

/// Lifetimes are in seconds.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Advertisement {
    pub managed: bool,
    pub other: bool,
    pub mtu: Option<u32>,
    /// Prefixes to form an address in, with the valid and the preferred lifetime.
    pub autonomous: Vec<(Ipv6Net, u32, u32)>,
    /// The default route comes first, whatever its lifetime.
    pub routes: Vec<Offered>,
    pub servers: Vec<(Ipv6Addr, u32)>,
    pub search: Vec<(DnsName, u32)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Offered {
    pub to: Ipv6Net,
    /// `None` for a prefix that is on the link.
    pub via: Option<Ipv6Addr>,
    /// 0 for high, 1 for medium and 2 for low.
    pub preference: u8,
    pub lifetime: u32,
}

fn preference(flags: u8) -> Option<u8> {
    [Some(1), Some(0), None, Some(2)].get(usize::from(flags >> 3 & 3)).copied()?
}

/// `None` for a packet that RFC 4861 says to discard. An option that makes no sense is left out.
pub fn parse(packet: &[u8], router: Ipv6Addr) -> Option<Advertisement> {
    let (&[ADVERTISEMENT, 0, _, _, _, flags, high, low, ..], mut options) = packet.split_first_chunk::<16>()? else {
        return None;
    };
    let (via, lifetime) = (Some(router), u16::from_be_bytes([high, low]).into());
    let mut all = Advertisement {
        managed: flags & 0x80 != 0,
        other: flags & 0x40 != 0,
        routes: vec![Offered { to: Ipv6Net::default(), via, preference: preference(flags).unwrap_or(1), lifetime }],
        ..Advertisement::default()
    };
    while !options.is_empty() {
        let (option, rest) = options.split_at_checked(usize::from(*options.get(1)?) * 8)?;
        let (&[kind, _, length, flags, number @ ..], body) = option.split_first_chunk::<8>()?;
        let lifetime = u32::from_be_bytes(number);
        let prefix = |bytes: &[u8]| {
            let octets: [u8; 16] = std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0));
            let net = Ipv6Net::new(octets.into(), length).ok()?.trunc();
            let sane = is_routable(net.addr().into()) || (kind == ROUTE && length == 0);
            (sane && bytes.len() * 8 >= length.into()).then_some(net)
        };
        match (kind, body.split_first_chunk::<8>()) {
            (PREFIX, Some((&[a, b, c, d, ..], bytes))) if bytes.len() == 16 => {
                let preferred = u32::from_be_bytes([a, b, c, d]);
                if let Some(to) = prefix(bytes).filter(|_| preferred <= lifetime) {
                    all.routes.extend((flags & 0x80 != 0).then_some(Offered {
                        to,
                        via: None,
                        preference: 0,
                        lifetime,
                    }));
                    all.autonomous.extend((flags & 0x40 != 0 && length == 64).then_some((to, lifetime, preferred)));
                }
            }
            (MTU, _) => all.mtu = Some(lifetime),
            (ROUTE, _) if body.len() <= 16 => {
                all.routes.extend(prefix(body).zip(preference(flags)).map(|(to, preference)| Offered {
                    to,
                    via,
                    preference,
                    lifetime,
                }));
            }
            (RDNSS, _) => all.servers.extend(servers(body).map(|ip| (ip, lifetime))),
            (DNSSL, _) => all.search.extend(dns_names::parse(body).into_iter().map(|name| (name, lifetime))),
            _ => {}
        }
        options = rest;
    }
    router.is_unicast_link_local().then_some(all)
}

/// The addresses in a list that can be a server's.
pub fn servers(list: &[u8]) -> impl Iterator<Item = Ipv6Addr> {
    let all = list.as_chunks::<16>().0.iter().map(|bytes| Ipv6Addr::from(*bytes));
    all.filter(|ip| is_routable((*ip).into()) || ip.is_unicast_link_local())
}

/// For an address that may yet prove to be another's, so it names no MAC address for a router to note (RFC 4429).
pub const EARLY_SOLICITATION: [u8; 8] = [SOLICITATION, 0, 0, 0, 0, 0, 0, 0];

/// The kernel fills in the checksum.
pub fn solicitation(mac: Mac) -> Vec<u8> {
    [&EARLY_SOLICITATION[..], &[SOURCE, 1], &mac.0].concat()
}

/// Says "this range is behind me", and nothing else: with a router lifetime of 0, the sender is nobody's gateway.
pub fn announcement(mac: Mac, range: Ipv6Net, lifetime: u32) -> Vec<u8> {
    let route = [&[ROUTE, 3, range.prefix_len(), 0][..], &lifetime.to_be_bytes(), &range.network().octets()].concat();
    [&[ADVERTISEMENT][..], &[0; 15], &[SOURCE, 1], &mac.0, &route].concat()
}
