//! The sockets of DHCP and router discovery. Each hands over an empty packet in place of one that it refuses.

use std::io::{self, IoSliceMut, Read};
use std::net::{Ipv4Addr, SocketAddrV4};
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
const ETH_P_IP: u16 = 0x0800;
const MAX_PACKET: usize = 9216;

fn register(socket: Socket) -> io::Result<AsyncFd<Socket>> {
    // SAFETY: a `Socket` owns its descriptor, which stays open and the same until it is dropped.
    Ok(unsafe { AsyncFd::register(socket) }?)
}

/// The next packet, or `None` with a wake-up arranged.
fn next(
    socket: &AsyncFd<Socket>,
    context: &mut Context<'_>,
    read: impl Fn(&Socket) -> io::Result<Vec<u8>>,
) -> Option<Vec<u8>> {
    loop {
        let Poll::Ready(Ok(mut ready)) = socket.poll_read_ready(context) else { return None };
        if let Ok(result) = ready.try_io(|socket| read(socket.get_ref())) {
            return Some(result.unwrap_or_default());
        }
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
        let mut storage = SockAddrStorage::zeroed();
        // SAFETY: the storage is large enough for any address, and is given the family and length of this one.
        let everyone = unsafe {
            *storage.view_as() = libc::sockaddr_ll {
                sll_family: libc::AF_PACKET.try_into()?,
                sll_protocol: ETH_P_IP.to_be(),
                sll_ifindex: link.index.try_into()?,
                sll_hatype: 0,
                sll_pkttype: 0,
                sll_halen: 6,
                sll_addr: [0xff; 8],
            };
            SockAddr::new(storage, size_of::<libc::sockaddr_ll>().try_into()?)
        };
        let raw = Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), None)?;
        raw.attach_filter(&[
            SockFilter::new(0x30, 0, 0, 9),                  // load the IP protocol
            SockFilter::new(0x15, 0, 4, 17),                 // is it UDP?
            SockFilter::new(0xb1, 0, 0, 0),                  // load the length of the IP header
            SockFilter::new(0x48, 0, 0, 2),                  // load the destination port
            SockFilter::new(0x15, 0, 1, CLIENT_PORT.into()), // is it ours?
            SockFilter::new(0x06, 0, 0, u32::MAX),           // keep
            SockFilter::new(0x06, 0, 0, 0),                  // drop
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
        next(&self.raw, context, |mut socket| {
            let mut packet = vec![0; MAX_PACKET];
            let length = socket.read(&mut packet)?;
            packet.truncate(length);
            Ok(match SlicedPacket::from_ip(&packet).map(|sliced| sliced.transport) {
                Ok(Some(TransportSlice::Udp(udp))) => udp.payload().into(),
                _ => Vec::new(),
            })
        })
    }
}

/// Hears the router advertisements that the kernel acts on, for the options that it ignores.
pub struct RouterSocket(AsyncFd<Socket>);

impl RouterSocket {
    pub fn open(port: &str) -> Result<Self> {
        let socket = Socket::new(Domain::IPV6, Type::RAW.nonblocking(), Some(Protocol::ICMPV6))?;
        socket.attach_filter(&[
            SockFilter::new(0x30, 0, 0, 0),        // load the ICMPv6 type
            SockFilter::new(0x15, 0, 1, 134),      // is it an advertisement?
            SockFilter::new(0x06, 0, 0, u32::MAX), // keep
            SockFilter::new(0x06, 0, 0, 0),        // drop
        ])?;
        socket.bind_device(Some(port.as_bytes()))?;
        setsockopt(&socket, sockopt::Ipv6RecvHopLimit, &true)?;
        Ok(Self(register(socket)?))
    }

    /// Only from a neighbour: with a link-local source, and a hop limit that no router has lowered (RFC 4861, 6.1.2).
    pub fn receive(&self, context: &mut Context<'_>) -> Option<Vec<u8>> {
        next(&self.0, context, |socket| {
            let (mut packet, mut control) = (vec![0; MAX_PACKET], nix::cmsg_space!(i32));
            let mut buffers = [IoSliceMut::new(&mut packet)];
            let message =
                recvmsg::<SockaddrIn6>(socket.as_raw_fd(), &mut buffers, Some(&mut control), MsgFlags::empty())?;
            let direct = message.cmsgs()?.any(|item| item == ControlMessageOwned::Ipv6HopLimit(255));
            let length = if direct && message.address.is_some_and(|from| from.ip().is_unicast_link_local()) {
                message.bytes
            } else {
                0
            };
            packet.truncate(length);
            Ok(packet)
        })
    }
}
