//! The sockets of DHCP, ARP and router discovery. Each hands over an empty packet in place of one that it refuses.

use std::io::{self, IoSliceMut, Read};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV4, SocketAddrV6};
use std::os::fd::AsRawFd;
use std::task::{Context, Poll};

use anyhow::Result;
use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use nix::libc;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrIn6, recvmsg, setsockopt, sockopt};
use socket2::{Domain, Protocol, SockAddr, SockAddrStorage, SockFilter, Socket, Type};
use tokio::io::unix::AsyncFd;

use super::dhcp::Transmit;
use super::model::Link;

const CLIENT_PORT: u16 = 68;
const SERVER_PORT: u16 = 67;
const CLIENT_PORT_6: u16 = 546;
const SERVER_PORT_6: u16 = 547;
const ALL_DHCP_SERVERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 1, 2);
const ETH_P_IP: u16 = 0x0800;
const ETH_P_ARP: u16 = 0x0806;
const SKF_AD_PKTTYPE: u32 = 0xffff_f004;
const SKF_AD_IFINDEX: u32 = 0xffff_f008;
const MAX_PACKET: usize = 9216;

fn register(socket: Socket) -> io::Result<AsyncFd<Socket>> {
    // SAFETY: a `Socket` owns its descriptor, which stays open and the same until it is dropped.
    Ok(unsafe { AsyncFd::register(socket) }?)
}

/// The next packet, or `None` with a wake-up arranged.
fn next<T: Default>(
    socket: &AsyncFd<Socket>,
    context: &mut Context<'_>,
    read: impl Fn(&Socket) -> io::Result<T>,
) -> Option<T> {
    loop {
        let Poll::Ready(Ok(mut ready)) = socket.poll_read_ready(context) else { return None };
        if let Ok(result) = ready.try_io(|socket| read(socket.get_ref())) {
            return Some(result.unwrap_or_default());
        }
    }
}

fn read(mut socket: &Socket) -> io::Result<Vec<u8>> {
    let mut packet = vec![0; MAX_PACKET];
    let length = socket.read(&mut packet)?;
    packet.truncate(length);
    Ok(packet)
}

/// Everyone on a link, for one Ethernet protocol.
fn broadcast(link: &Link, protocol: u16) -> Result<SockAddr> {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: the storage is large enough for any address, and is given the family and length of this one.
    unsafe {
        *storage.view_as() = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET.try_into()?,
            sll_protocol: protocol.to_be(),
            sll_ifindex: link.index.try_into()?,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 6,
            sll_addr: [0xff; 8],
        };
        Ok(SockAddr::new(storage, size_of::<libc::sockaddr_ll>().try_into()?))
    }
}

/// Works below IP, because a host without an address must send from 0.0.0.0 and hear answers sent to its future one.
pub struct DhcpSocket {
    raw: AsyncFd<Socket>,
    everyone: SockAddr,
    /// Sends renewals, which need routing. Being bound, it also stops the kernel from refusing their answers.
    udp: Socket,
}

impl DhcpSocket {
    pub fn open(link: &Link) -> Result<Self> {
        let everyone = broadcast(link, ETH_P_IP)?;
        let raw = Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), None)?;
        // A bond or a port also sees what is tagged for its VLANs, with the tag already taken off.
        raw.attach_filter(&[
            SockFilter::new(0x20, 0, 0, SKF_AD_IFINDEX), // load the link that it is for
            SockFilter::new(0x15, 0, 8, link.index),     // is it this one?
            SockFilter::new(0x20, 0, 0, SKF_AD_PKTTYPE), // load whom it is for
            SockFilter::new(0x15, 6, 0, libc::PACKET_OTHERHOST.into()), // someone else?
            SockFilter::new(0x30, 0, 0, 9),              // load the IP protocol
            SockFilter::new(0x15, 0, 4, 17),             // is it UDP?
            SockFilter::new(0xb1, 0, 0, 0),              // load the length of the IP header
            SockFilter::new(0x48, 0, 0, 2),              // load the destination port
            SockFilter::new(0x15, 0, 1, CLIENT_PORT.into()), // is it ours?
            SockFilter::new(0x06, 0, 0, u32::MAX),       // keep
            SockFilter::new(0x06, 0, 0, 0),              // drop
        ])?;
        raw.bind(&everyone)?;

        let udp = Socket::new(Domain::IPV4, Type::DGRAM.nonblocking(), None)?;
        udp.set_reuse_address(true)?;
        udp.set_recv_buffer_size(0)?;
        udp.bind_device(Some(link.name.as_bytes()))?;
        udp.bind(&SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, CLIENT_PORT).into())?;
        Ok(Self { raw: register(raw)?, everyone, udp })
    }

    pub fn send(&self, transmit: &Transmit) -> Result<()> {
        if transmit.to.is_broadcast() {
            let mut packet = Vec::new();
            let headers =
                PacketBuilder::ipv4(transmit.from.octets(), transmit.to.octets(), 64).udp(CLIENT_PORT, SERVER_PORT);
            headers.write(&mut packet, &transmit.payload)?;
            self.raw.get_ref().send_to(&packet, &self.everyone)?;
        } else {
            self.udp.send_to(&transmit.payload, &SocketAddrV4::new(transmit.to, SERVER_PORT).into())?;
        }
        Ok(())
    }

    /// The UDP payload. Its checksum is not looked at: virtual NICs leave it unfinished.
    pub fn receive(&self, context: &mut Context<'_>) -> Option<Vec<u8>> {
        next(&self.raw, context, |socket| {
            let packet = read(socket)?;
            Ok(match SlicedPacket::from_ip(&packet).map(|sliced| sliced.transport) {
                Ok(Some(TransportSlice::Udp(udp))) => udp.payload().into(),
                _ => Vec::new(),
            })
        })
    }
}

/// Asks and hears who has an IPv4 address.
pub struct ArpSocket(AsyncFd<Socket>, SockAddr);

impl ArpSocket {
    pub fn open(link: &Link) -> Result<Self> {
        let (socket, everyone) =
            (Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), None)?, broadcast(link, ETH_P_ARP)?);
        socket.bind(&everyone)?;
        Ok(Self(register(socket)?, everyone))
    }

    pub fn send(&self, packet: &[u8]) -> Result<()> {
        Ok(self.0.get_ref().send_to(packet, &self.1).map(drop)?)
    }

    pub fn receive(&self, context: &mut Context<'_>) -> Option<Vec<u8>> {
        next(&self.0, context, read)
    }
}

pub struct Dhcp6Socket(AsyncFd<Socket>, SockAddr);

impl Dhcp6Socket {
    pub fn open(link: &Link) -> Result<Self> {
        let socket = Socket::new(Domain::IPV6, Type::DGRAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        socket.set_only_v6(true)?;
        socket.bind_device(Some(link.name.as_bytes()))?;
        socket.bind(&SocketAddrV6::new(Ipv6Addr::UNSPECIFIED, CLIENT_PORT_6, 0, 0).into())?;
        Ok(Self(register(socket)?, SocketAddrV6::new(ALL_DHCP_SERVERS, SERVER_PORT_6, 0, link.index).into()))
    }

    pub fn send(&self, packet: &[u8]) -> Result<()> {
        Ok(self.0.get_ref().send_to(packet, &self.1).map(drop)?)
    }

    pub fn receive(&self, context: &mut Context<'_>) -> Option<Vec<u8>> {
        next(&self.0, context, read)
    }
}

/// Router solicitations and advertisements, both ways.
pub struct RouterSocket(AsyncFd<Socket>, u32);

impl RouterSocket {
    pub fn open(link: &Link) -> Result<Self> {
        let socket = Socket::new(Domain::IPV6, Type::RAW.nonblocking(), Some(Protocol::ICMPV6))?;
        socket.attach_filter(&[
            SockFilter::new(0x30, 0, 0, 0),        // load the ICMPv6 type
            SockFilter::new(0x15, 1, 0, 133),      // is it a solicitation?
            SockFilter::new(0x15, 0, 1, 134),      // or an advertisement?
            SockFilter::new(0x06, 0, 0, u32::MAX), // keep
            SockFilter::new(0x06, 0, 0, 0),        // drop
        ])?;
        socket.bind_device(Some(link.name.as_bytes()))?;
        socket.set_multicast_hops_v6(255)?;
        socket.set_multicast_loop_v6(false)?;
        setsockopt(&socket, sockopt::Ipv6RecvHopLimit, &true)?;
        Ok(Self(register(socket)?, link.index))
    }

    pub fn send(&self, packet: &[u8], group: Ipv6Addr) -> Result<()> {
        Ok(self.0.get_ref().send_to(packet, &SocketAddrV6::new(group, 0, 0, self.1).into()).map(drop)?)
    }

    /// With its sender. Only from a neighbour: with a hop limit that no router has lowered (RFC 4861, 6.1).
    pub fn receive(&self, context: &mut Context<'_>) -> Option<(Vec<u8>, Option<Ipv6Addr>)> {
        next(&self.0, context, |socket| {
            let (mut packet, mut control) = (vec![0; MAX_PACKET], nix::cmsg_space!(i32));
            let mut buffers = [IoSliceMut::new(&mut packet)];
            let message =
                recvmsg::<SockaddrIn6>(socket.as_raw_fd(), &mut buffers, Some(&mut control), MsgFlags::empty())?;
            let direct = message.cmsgs()?.any(|item| item == ControlMessageOwned::Ipv6HopLimit(255));
            let (length, sender) = (if direct { message.bytes } else { 0 }, message.address.map(|from| from.ip()));
            packet.truncate(length);
            Ok((packet, sender))
        })
    }
}
