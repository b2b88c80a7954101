//! The same over DHCPv6 (RFC 5970): an answer with a boot file's URL and no address.

use std::net::Ipv6Addr;

use super::{AGENT_CLASS, Client, OWN_HTTP_TYPE, Offer, folder_of, http_class};
use crate::arch::Arch;
use crate::config::Mac;
use crate::net::dhcp::{option6, options6};

const SOLICIT: u8 = 1;
const ADVERTISE: u8 = 2;
const REQUEST: u8 = 3;
const REPLY: u8 = 7;
const INFORM: u8 = 11;

const CLIENT: u16 = 1;
const SERVER: u16 = 2;
const ASSOCIATION: u16 = 3;
const REQUESTED: u16 = 6;
const ELAPSED: u16 = 8;
const USER_CLASS: u16 = 15;
const VENDOR_CLASS: u16 = 16;
const BOOT_URL: u16 = 59;
const ARCHITECTURE: u16 = 61;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Request {
    pub client: Client,
    pub arch: Arch,
    /// DHCPv6 has no field for it. Firmware gives it away in its link-local address, or else in its DUID.
    pub mac: Option<Mac>,
    pub is_discovery: bool,
    xid: [u8; 3],
    duid: Vec<u8>,
}

/// A class as both class options hold it.
fn counted(class: &[u8]) -> Vec<u8> {
    option6(0, class).split_off(2)
}

/// UEFI's classes go under Intel's enterprise number.
fn vendor_class(class: &[u8]) -> Vec<u8> {
    option6(VENDOR_CLASS, &[&343_u32.to_be_bytes()[..], &counted(class)].concat())
}

/// The MAC address that an address was formed from, if it was.
pub fn mac_in(address: Ipv6Addr) -> Option<Mac> {
    let [.., a, b, c, 0xff, 0xfe, d, e, f] = address.octets() else { return None };
    Some(Mac([a ^ 2, b, c, d, e, f]))
}

impl Request {
    /// Nothing unless the packet asks for something to boot.
    pub fn read(packet: &[u8], source: Ipv6Addr) -> Option<Self> {
        let (&[kind @ (SOLICIT | REQUEST | INFORM), a, b, c], body) = packet.split_first_chunk::<4>()? else {
            return None;
        };
        let first = |code: u16| options6(body, code).next().unwrap_or_default();
        let duid = Some(first(CLIENT)).filter(|duid| (3..=130).contains(&duid.len()))?;
        let in_duid = match duid {
            [0, 3, 0, 1, mac @ ..] | [0, 1, 0, 1, _, _, _, _, mac @ ..] => mac.try_into().ok().map(Mac),
            _ => None,
        };
        let (vendor, user) = (first(VENDOR_CLASS).get(6..)?, first(USER_CLASS));
        let (client, arch) = Client::classify(vendor, first(ARCHITECTURE), user, true)?;
        Some(Self {
            client,
            arch,
            mac: mac_in(source).or(in_duid),
            is_discovery: kind == SOLICIT,
            xid: [a, b, c],
            duid: duid.into(),
        })
    }

    pub fn answer(&self, server: Ipv6Addr, offer: &Offer) -> Vec<u8> {
        let url = match offer {
            Offer::Tftp(path) => format!("tftp://[{server}]/{path}"),
            Offer::Http(url) => url.clone(),
        };
        let kind = if self.is_discovery { ADVERTISE } else { REPLY };
        // A DUID of the kind that holds a UUID, for which the address stands in.
        let own = option6(SERVER, &[&[0, 4][..], &server.octets()].concat());
        let rest =
            [option6(CLIENT, &self.duid), own, vendor_class(self.client.class()), option6(BOOT_URL, url.as_bytes())];
        [&[kind][..], &self.xid, &rest.concat()].concat()
    }
}

/// The agent's question: where would this machine boot from by HTTP? It takes no lease.
pub fn probe(mac: Mac, xid: u32) -> Vec<u8> {
    let [_, a, b, c] = xid.to_be_bytes();
    let options = [
        option6(CLIENT, &[&[0, 3, 0, 1][..], &mac.0].concat()),
        option6(ELAPSED, &[0, 0]),
        option6(ASSOCIATION, &[0; 12]),
        option6(REQUESTED, [BOOT_URL, VENDOR_CLASS].map(u16::to_be_bytes).as_flattened()),
        option6(USER_CLASS, &counted(AGENT_CLASS)),
        vendor_class(&http_class()),
        option6(ARCHITECTURE, &OWN_HTTP_TYPE.to_be_bytes()),
    ];
    [&[SOLICIT, a, b, c][..], &options.concat()].concat()
}

/// The folder that an answer to [`probe`] names.
pub fn probed(packet: &[u8], xid: u32) -> Option<String> {
    let (&[ADVERTISE | REPLY, a, b, c], body) = packet.split_first_chunk::<4>()? else { return None };
    let url = options6(body, BOOT_URL).next().filter(|_| u32::from_be_bytes([0, a, b, c]) == xid & 0xff_ffff)?;
    folder_of(str::from_utf8(url).ok()?)
}
