//! DHCPv6 packets. Only the options that the client uses are opened, so nesting has a fixed depth.

use std::net::Ipv6Addr;
use std::time::Duration;

use billet_api::ip::is_routable;
use billet_api::net::dhcp::{option6 as option, options6 as all};

use super::{Identity, Lease, Leased};
use crate::net::dns_names;
use crate::net::ra::packet::servers;

const CLIENT: u16 = 1;
const SERVER: u16 = 2;
const ASSOCIATION: u16 = 3;
const ADDRESS: u16 = 5;
const REQUESTED: u16 = 6;
const PREFERENCE: u16 = 7;
const ELAPSED: u16 = 8;
const STATUS: u16 = 13;
const RAPID_COMMIT: u16 = 14;
const DNS: u16 = 23;
const SEARCH: u16 = 24;
const SNTP: u16 = 31;
const REFRESH: u16 = 32;
const NTP: u16 = 56;
const NTP_ADDRESS: u16 = 1;
/// RFC 8415 has every client ask for these. This one keeps to its own, shorter pauses.
const SOLICIT_PAUSE: u16 = 82;
const INFORM_PAUSE: u16 = 83;

pub const MAX_ADDRESSES: usize = 4;
pub const MAX_SERVERS: usize = 8;
const MAX_DUID: usize = 130;
/// Shorter times would have the client do little else but renew.
pub const MIN_RENEWAL: u32 = 10;
const MIN_REFRESH: u32 = 600;
const DEFAULT_REFRESH: u32 = 86_400;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Query {
    Solicit = 1,
    Request = 3,
    Renew = 5,
    Rebind = 6,
    Decline = 9,
    Inform = 11,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Kind {
    /// With the server's preference.
    Advertise(u8),
    Reply {
        rapid: bool,
    },
}

#[derive(Debug, PartialEq, Eq)]
pub struct Answer {
    pub kind: Kind,
    /// Whether it speaks of this client's addresses at all. If so, and it gives none, they are refused.
    pub has_association: bool,
    /// Whether it ends the life of an address, as opposed to not knowing of one.
    pub withdraws: bool,
    pub lease: Lease,
}

fn number(bytes: &[u8], at: usize) -> Option<u32> {
    bytes.get(at..)?.first_chunk().copied().map(u32::from_be_bytes)
}

fn has_failed(bytes: &[u8]) -> bool {
    all(bytes, STATUS).any(|status| !status.starts_with(&[0, 0]))
}

pub fn encode(
    query: Query,
    own: &Identity,
    xid: u32,
    elapsed: Duration,
    server: &[u8],
    addresses: &[Ipv6Addr],
) -> Vec<u8> {
    let hundredths = u16::try_from(elapsed.as_millis() / 10).unwrap_or(u16::MAX);
    let mut packet = ((query as u32) << 24 | xid & 0xff_ffff).to_be_bytes().to_vec();
    packet.extend([option(CLIENT, &own.duid), option(ELAPSED, &hundredths.to_be_bytes())].concat());
    if matches!(query, Query::Request | Query::Renew | Query::Decline) {
        packet.extend(option(SERVER, server));
    }
    if query != Query::Inform {
        let inner = addresses.iter().flat_map(|ip| option(ADDRESS, &[&ip.octets()[..], &[0; 8]].concat()));
        packet.extend(option(
            ASSOCIATION,
            &own.iaid.to_be_bytes().into_iter().chain([0; 8]).chain(inner).collect::<Vec<u8>>(),
        ));
    }
    let requested: &[u16] = match query {
        Query::Decline => return packet,
        Query::Inform => &[DNS, SEARCH, SNTP, NTP, REFRESH, INFORM_PAUSE],
        _ => &[DNS, SEARCH, SNTP, NTP, SOLICIT_PAUSE],
    };
    packet.extend(option(REQUESTED, &requested.iter().flat_map(|code| code.to_be_bytes()).collect::<Vec<u8>>()));
    packet.extend((query == Query::Solicit).then(|| option(RAPID_COMMIT, &[])).into_iter().flatten());
    packet
}

/// The answer, if it is one to this client's current exchange and reports no failure of the server.
pub fn decode(bytes: &[u8], own: &Identity, xid: u32) -> Option<Answer> {
    let (&[kind, a, b, c], body) = bytes.split_first_chunk::<4>()?;
    let first = |code: u16| all(body, code).next();
    if u32::from_be_bytes([0, a, b, c]) != xid & 0xff_ffff || first(CLIENT)? != own.duid {
        return None;
    }
    let kind = match kind {
        2 => Kind::Advertise(first(PREFERENCE).and_then(|body| body.first().copied()).unwrap_or(0)),
        7 => Kind::Reply { rapid: first(RAPID_COMMIT).is_some() },
        _ => return None,
    };
    let association = all(body, ASSOCIATION).find(|inner| number(inner, 0) == Some(own.iaid));
    if has_failed(body) && association.is_none() {
        return None;
    }
    let inner = association.and_then(|inner| inner.get(12..)).filter(|inner| !has_failed(inner)).unwrap_or_default();
    let mut addresses: Vec<Leased> = Vec::new();
    for leased in all(inner, ADDRESS).filter_map(leased) {
        if addresses.len() < MAX_ADDRESSES && addresses.iter().all(|other| other.ip != leased.ip) {
            addresses.push(leased);
        }
    }
    // A time of 0 is left to the client. An address that is being phased out does not set the pace.
    let pace = addresses.iter().map(|leased| leased.preferred).filter(|time| *time > 0).min();
    let (renew_seconds, rebind_seconds) =
        match (pace.or(addresses.iter().map(|leased| leased.valid).min()), association) {
            (Some(pace), Some(inner)) => {
                let longest = addresses.iter().map(|leased| leased.valid).max().unwrap_or(pace);
                let t2 =
                    number(inner, 8).filter(|t2| (1..longest).contains(t2)).unwrap_or(pace - pace / 5).max(MIN_RENEWAL);
                (number(inner, 4).filter(|t1| (1..=t2).contains(t1)).unwrap_or(t2.min(pace / 2)).max(MIN_RENEWAL), t2)
            }
            _ => {
                (first(REFRESH).and_then(|body| number(body, 0)).unwrap_or(DEFAULT_REFRESH).max(MIN_REFRESH), u32::MAX)
            }
        };
    let withdraws = all(inner, ADDRESS).any(|body| number(body, 20) == Some(0));
    let time_servers = all(body, NTP).flat_map(|inner| all(inner, NTP_ADDRESS)).chain(first(SNTP)).flat_map(servers);
    let lease = Lease {
        server: first(SERVER).filter(|duid| (3..=MAX_DUID).contains(&duid.len()))?.into(),
        addresses,
        dns: servers(first(DNS).unwrap_or_default()).take(MAX_SERVERS).collect(),
        search: dns_names::parse(first(SEARCH).unwrap_or_default()),
        time_servers: time_servers.take(MAX_SERVERS).collect(),
        renew_seconds,
        rebind_seconds,
    };
    Some(Answer { kind, has_association: association.is_some(), withdraws, lease })
}

fn leased(body: &[u8]) -> Option<Leased> {
    let (ip, preferred, valid) = (Ipv6Addr::from(*body.first_chunk::<16>()?), number(body, 16)?, number(body, 20)?);
    (is_routable(ip.into()) && valid > 0 && preferred <= valid).then_some(Leased {
        ip,
        preferred,
        valid: valid.max(2 * MIN_RENEWAL),
    })
}
