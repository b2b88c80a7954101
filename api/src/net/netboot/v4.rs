//! ProxyDHCP (PXE 2.1, and UEFI 24.7): an answer that names a boot file and gives no address.

use std::net::Ipv4Addr;

use dhcproto::Encodable;
use dhcproto::v4::{DhcpOption, Flags, Message, MessageType, Opcode, OptionCode, UnknownOption, borrowed};

use super::{AGENT_CLASS, Client, OWN_HTTP_TYPE, Offer, folder_of, http_class};
use crate::arch::Arch;
use crate::config::Mac;
use crate::net::dhcp::Options;

const KIND: u8 = 53;
const VENDOR_CLASS: u8 = 60;
const BOOT_FILE: u8 = 67;
const USER_CLASS: u8 = 77;
const ARCHITECTURE: u8 = 93;
const MACHINE_ID: u8 = 97;
/// iPXE's own options, and the two features among them that the script needs.
const IPXE: u8 = 175;
const IPXE_HTTP: u8 = 19;
const IPXE_BZIMAGE: u8 = 24;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Request {
    pub client: Client,
    pub arch: Arch,
    pub mac: Mac,
    /// Whether it is the first, broadcast question, as opposed to one that follows it.
    pub is_discovery: bool,
    xid: u32,
    own: Ipv4Addr,
    machine_id: Vec<u8>,
}

fn raw(code: u8, body: &[u8]) -> DhcpOption {
    DhcpOption::Unknown(UnknownOption::new(OptionCode::from(code), body.into()))
}

fn finish(mut message: Message, options: impl IntoIterator<Item = DhcpOption>) -> Option<Vec<u8>> {
    message.set_flags(Flags::default().set_broadcast());
    options.into_iter().for_each(|option| drop(message.opts_mut().insert(option)));
    let mut bytes = message.to_vec().ok()?;
    bytes.resize(bytes.len().max(300), 0);
    Some(bytes)
}

impl Request {
    /// Nothing unless the packet asks for something to boot.
    pub fn read(packet: &[u8]) -> Option<Self> {
        let (message, options) = (borrowed::Message::new(packet).ok()?, Options::of(packet)?);
        if message.opcode() != Opcode::BootRequest || message.hlen() != 6 || !matches!(options.get(KIND), [1 | 3 | 8]) {
            return None;
        }
        let ipxe = Options::within(options.get(IPXE));
        let is_able = [IPXE_HTTP, IPXE_BZIMAGE].iter().all(|feature| !ipxe.get(*feature).is_empty());
        let [vendor, architecture, user] = [VENDOR_CLASS, ARCHITECTURE, USER_CLASS].map(|code| options.get(code));
        let (client, arch) = Client::classify(vendor, architecture, user, is_able)?;
        Some(Self {
            client,
            arch,
            mac: Mac(message.chaddr().try_into().ok()?),
            is_discovery: options.get(KIND) == [1],
            xid: message.xid(),
            own: message.ciaddr(),
            machine_id: options.get(MACHINE_ID).iter().copied().take(17).collect(),
        })
    }

    pub fn answer(&self, server: Ipv4Addr, offer: &Offer) -> Option<Vec<u8>> {
        let none = Ipv4Addr::UNSPECIFIED;
        let own = if self.is_discovery { none } else { self.own };
        let mut message = Message::new_with_id(self.xid, own, none, server, none, &self.mac.0);
        message.set_opcode(Opcode::BootReply);
        let mut options = vec![
            DhcpOption::MessageType(if self.is_discovery { MessageType::Offer } else { MessageType::Ack }),
            DhcpOption::ServerIdentifier(server),
            DhcpOption::ClassIdentifier(self.client.class().into()),
        ];
        options.extend((!self.machine_id.is_empty()).then(|| raw(MACHINE_ID, &self.machine_id)));
        let (Offer::Tftp(file) | Offer::Http(file)) = offer;
        message.set_fname(Some(file.as_bytes()).filter(|file| file.len() < 128)?);
        match self.client {
            // "Show no menu, look for no other server, and take this file." UEFI wants none, and asks again instead.
            Client::Bios | Client::Ipxe => options.push(DhcpOption::VendorExtensions(vec![6, 1, 8, 255])),
            Client::UefiHttp | Client::Agent => options.push(raw(BOOT_FILE, file.as_bytes())),
            _ => {}
        }
        finish(message, options)
    }
}

/// The agent's question: where would this machine boot from by HTTP? It takes no lease.
pub fn probe(mac: Mac, xid: u32) -> Option<Vec<u8>> {
    let none = Ipv4Addr::UNSPECIFIED;
    let options = [
        DhcpOption::MessageType(MessageType::Discover),
        DhcpOption::ClientIdentifier([&[1][..], &mac.0].concat()),
        DhcpOption::ParameterRequestList([VENDOR_CLASS, BOOT_FILE].map(OptionCode::from).into()),
        DhcpOption::ClassIdentifier(http_class()),
        raw(USER_CLASS, AGENT_CLASS),
        raw(ARCHITECTURE, &OWN_HTTP_TYPE.to_be_bytes()),
    ];
    finish(Message::new_with_id(xid, none, none, none, none, &mac.0), options)
}

/// The folder that an answer to [`probe`] names.
pub fn probed(packet: &[u8], xid: u32) -> Option<String> {
    let message = borrowed::Message::new(packet).ok()?;
    let options = Options::of(packet).filter(|_| message.opcode() == Opcode::BootReply && message.xid() == xid)?;
    let field = packet.get(108..236)?.split(|byte| *byte == 0).next()?;
    [options.get(BOOT_FILE), field].into_iter().find_map(|url| folder_of(str::from_utf8(url).ok()?))
}
