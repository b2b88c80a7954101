//! DHCP packets.

use std::net::Ipv4Addr;
use std::time::Duration;

use billet_api::config::Mac;
use billet_api::config::kernel_arguments::class_prefix;
use billet_api::ip::is_routable;
use billet_api::net::dhcp;
use dhcproto::Encodable;
use dhcproto::v4::{DhcpOption, Message, MessageType, Opcode, OptionCode, borrowed};
use ipnet::Ipv4Net;

use super::lease::{Lease, LeaseRoute};
use crate::net::dns_names;

const MASK: u8 = 1;
const ROUTERS: u8 = 3;
const DNS: u8 = 6;
const HOST_NAME: u8 = 12;
const DOMAIN: u8 = 15;
const MTU: u8 = 26;
const NTP: u8 = 42;
const LEASE_TIME: u8 = 51;
const KIND: u8 = 53;
const SERVER: u8 = 54;
const T1: u8 = 58;
const T2: u8 = 59;
const SEARCH: u8 = 119;
const CLASSLESS_ROUTES: u8 = 121;

pub const MAX_ROUTES: usize = 64;
pub const MAX_SERVERS: usize = 8;
/// A shorter lease would have the client do little else but renew.
const MIN_LEASE: u32 = 20;
/// For servers that leave the lease time out, although RFC 2131 requires it.
const ASSUMED_LEASE: u32 = 3600;

#[derive(Clone, Copy)]
pub enum Query {
    Discover { hint: Option<Ipv4Addr> },
    Request { address: Option<Ipv4Addr>, server: Option<Ipv4Addr> },
    Decline { address: Ipv4Addr, server: Ipv4Addr },
}

#[derive(Debug, PartialEq, Eq)]
pub enum Reply {
    Offer(Lease),
    Ack(Lease),
    /// With its sender, if it says.
    Nak(Option<Ipv4Addr>),
    /// An offer or an acknowledgement, and what is wrong with it.
    Unusable(String),
}

pub fn encode(mac: Mac, xid: u32, elapsed: Duration, own: Ipv4Addr, query: Query) -> Option<Vec<u8>> {
    let none = Ipv4Addr::UNSPECIFIED;
    let mut message = Message::new_with_id(xid, own, none, none, none, &mac.0);
    message.set_secs(elapsed.as_secs().try_into().unwrap_or(u16::MAX));
    let (kind, address, server) = match query {
        Query::Discover { hint } => (MessageType::Discover, hint, None),
        Query::Request { address, server } => (MessageType::Request, address, server),
        Query::Decline { address, server } => (MessageType::Decline, Some(address), Some(server)),
    };
    // RFC 3442 wants classless routes asked for before routers.
    let wanted = [MASK, CLASSLESS_ROUTES, ROUTERS, DNS, HOST_NAME, DOMAIN, MTU, NTP, SEARCH];
    let options = [
        DhcpOption::MessageType(kind),
        // As PXE firmware identifies itself, so that a machine has one lease however it boots.
        DhcpOption::ClientIdentifier([&[1][..], &mac.0].concat()),
        DhcpOption::ParameterRequestList(wanted.map(OptionCode::from).into()),
        DhcpOption::MaxMessageSize(1472),
        DhcpOption::ClassIdentifier(b"billet".into()),
    ];
    // A refusal carries nothing but who refuses what (RFC 2131, table 5).
    for option in options
        .into_iter()
        .take(if kind == MessageType::Decline { 2 } else { usize::MAX })
        .chain(address.map(DhcpOption::RequestedIpAddress))
        .chain(server.map(DhcpOption::ServerIdentifier))
    {
        message.opts_mut().insert(option);
    }
    let mut bytes = message.to_vec().ok()?;
    // Some relays drop anything shorter than BOOTP's fixed size.
    bytes.resize(bytes.len().max(300), 0);
    Some(bytes)
}

/// The reply, if it is one to this client's current exchange.
pub fn decode(bytes: &[u8], mac: Mac, xid: u32) -> Option<Reply> {
    let message = borrowed::Message::new(bytes).ok()?;
    if message.opcode() != Opcode::BootReply || message.xid() != xid || message.hlen() != 6 || message.chaddr() != mac.0
    {
        return None;
    }
    let options = Options(dhcp::Options::of(bytes)?);
    match options.get(KIND) {
        [2] => Some(options.lease(message.yiaddr()).map_or_else(Reply::Unusable, Reply::Offer)),
        [5] => Some(options.lease(message.yiaddr()).map_or_else(Reply::Unusable, Reply::Ack)),
        [6] => Some(Reply::Nak(options.addresses(SERVER).first().copied())),
        _ => None,
    }
}

struct Options(dhcp::Options);

impl Options {
    fn get(&self, code: u8) -> &[u8] {
        self.0.get(code)
    }

    fn number(&self, code: u8) -> Option<u32> {
        self.get(code).first_chunk().copied().map(u32::from_be_bytes)
    }

    fn addresses(&self, code: u8) -> Vec<Ipv4Addr> {
        let all = self.get(code).as_chunks::<4>().0.iter().map(|bytes| Ipv4Addr::from(*bytes));
        // Link-local gateways and resolvers are common in clouds.
        all.filter(|ip| is_routable((*ip).into()) || ip.is_link_local()).take(MAX_SERVERS).collect()
    }

    /// Some servers end text with a NUL.
    fn text(&self, code: u8) -> Option<String> {
        let text = String::from_utf8_lossy(self.get(code));
        Some(text.trim_end_matches('\0').chars().take(255).collect::<String>()).filter(|text| !text.is_empty())
    }

    fn lease(&self, address: Ipv4Addr) -> Result<Lease, String> {
        if !is_routable(address.into()) {
            return Err(format!("{address} is no address for a node"));
        }
        let subnet = match self.number(MASK) {
            Some(mask) => Ipv4Net::with_netmask(address, mask.into()),
            None => Ipv4Net::new(address, class_prefix(address)),
        };
        let subnet = subnet.ok().filter(|subnet| subnet.prefix_len() > 0).ok_or("its subnet mask is not valid")?;
        let server = *self.addresses(SERVER).first().ok_or("it does not name its server in option 54")?;
        let seconds = self.number(LEASE_TIME).unwrap_or(ASSUMED_LEASE).max(MIN_LEASE);
        let rebind_seconds =
            self.number(T2).filter(|t2| (MIN_LEASE / 2..seconds).contains(t2)).unwrap_or(seconds - seconds / 8);
        let t1 = self.number(T1).filter(|t1| (MIN_LEASE / 2..=rebind_seconds).contains(t1));
        let mut search = dns_names::parse(self.get(SEARCH));
        if search.is_empty() {
            let domains = self.text(DOMAIN).unwrap_or_default();
            search =
                domains.split_whitespace().filter_map(|name| name.parse().ok()).take(dns_names::MAX_NAMES).collect();
        }
        let default =
            || self.addresses(ROUTERS).first().map(|via| LeaseRoute { to: Ipv4Net::default(), via: Some(*via) });
        Ok(Lease {
            address: subnet,
            server,
            // Where there are classless routes, the routers option must be ignored (RFC 3442).
            routes: classless_routes(self.get(CLASSLESS_ROUTES)).unwrap_or_else(|| default().into_iter().collect()),
            dns: self.addresses(DNS),
            search,
            time_servers: self.addresses(NTP),
            host_name: self.text(HOST_NAME),
            // Below 1280 the kernel would switch IPv6 off, and 576 is a known mistake of home routers.
            mtu: self.get(MTU).first_chunk().copied().map(u16::from_be_bytes).filter(|mtu| *mtu >= 1280),
            seconds,
            renew_seconds: t1.unwrap_or(rebind_seconds.min(seconds / 2)),
            rebind_seconds,
        })
    }
}

/// One route per destination, those on the link itself first. `None` if the option is absent or malformed.
fn classless_routes(mut bytes: &[u8]) -> Option<Vec<LeaseRoute>> {
    let mut routes: Vec<LeaseRoute> = Vec::new();
    while let Some((prefix, rest)) = bytes.split_first() {
        let (network, rest) = rest.split_at_checked(usize::from(prefix.div_ceil(8)))?;
        let (via, rest) = rest.split_first_chunk::<4>()?;
        let network: [u8; 4] = std::array::from_fn(|index| network.get(index).copied().unwrap_or(0));
        let to = Ipv4Net::new(network.into(), *prefix).ok()?.trunc();
        if routes.len() < MAX_ROUTES && routes.iter().all(|route| route.to != to) {
            routes.push(LeaseRoute { to, via: Some(Ipv4Addr::from(*via)).filter(|via| !via.is_unspecified()) });
        }
        bytes = rest;
    }
    routes.sort_by_key(|route| route.via.is_some());
    Some(routes).filter(|routes| !routes.is_empty())
}
