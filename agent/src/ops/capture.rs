//! Captures packets for an operator.

use std::io::{ErrorKind, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result};
use billet_api::ops::probe::{Capture, Captured, MAX_SNAP};
use billet_api::trust::Bytes;
use billet_wire::Stream;
use etherparse::{EtherType, LaxNetSlice, LaxSlicedPacket, TransportSlice};
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{ControlMessageOwned, LinkAddr, MsgFlags, recvmsg, setsockopt, sockopt};
use nix::sys::time::{TimeVal, TimeValLike};
use socket2::{Domain, Socket, Type};
use tokio::sync::mpsc::{self, Sender};

/// Packets are sent on in pieces of this size, or after this long.
const PIECE: usize = 32 * 1024;
const BATCH: Duration = Duration::from_millis(200);
const QUIET: Duration = Duration::from_secs(5);
const KERNEL_BUFFER: usize = 2 << 20;

/// `own` is this end of the connection that carries the capture, whose packets would feed on themselves.
pub fn open(capture: &Capture, own: SocketAddr) -> Result<Stream> {
    let find =
        |link: &String| nix::net::if_::if_nametoindex(&**link).with_context(|| format!("there is no link {link:?}"));
    let link = capture.link.as_ref().map(find).transpose()?;
    let every_protocol = i32::from(u16::try_from(libc::ETH_P_ALL)?.to_be());
    let socket = Socket::new(Domain::PACKET, Type::DGRAM, Some(every_protocol.into()))?;
    socket.set_read_timeout(Some(BATCH))?;
    setsockopt(&socket, sockopt::RcvBufForce, &KERNEL_BUFFER)
        .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &KERNEL_BUFFER))?;
    setsockopt(&socket, sockopt::ReceiveTimestamp, &true)?;
    setsockopt(&socket, sockopt::RxqOvfl, &1)?;
    let (pieces, stream) = mpsc::channel(2);
    let tap = Tap { socket, link, capture: capture.clone(), own, pieces };
    std::thread::Builder::new().spawn(move || tap.run())?;
    Ok(Stream::Pieces(stream))
}

/// A packet's source and destination. Their ports are `None` if it has none.
fn ends(protocol: u16, bytes: &[u8]) -> Option<[(IpAddr, Option<u16>); 2]> {
    let packet = LaxSlicedPacket::from_ether_type(EtherType(protocol), bytes);
    let (from, to): (IpAddr, IpAddr) = match packet.net? {
        LaxNetSlice::Ipv4(ip) => (ip.header().source_addr().into(), ip.header().destination_addr().into()),
        LaxNetSlice::Ipv6(ip) => (ip.header().source_addr().into(), ip.header().destination_addr().into()),
        LaxNetSlice::Arp(arp) => {
            let address = |bytes: &[u8]| <[u8; 4]>::try_from(bytes).ok().map(IpAddr::from);
            (address(arp.sender_protocol_addr())?, address(arp.target_protocol_addr())?)
        }
    };
    let ports = match packet.transport {
        Some(TransportSlice::Tcp(tcp)) => Some((tcp.source_port(), tcp.destination_port())),
        Some(TransportSlice::Udp(udp)) => Some((udp.source_port(), udp.destination_port())),
        _ => None,
    };
    let (source, destination) = ports.unzip();
    Some([(from, source), (to, destination)])
}

fn is_wanted(capture: &Capture, own: SocketAddr, protocol: u16, bytes: &[u8]) -> bool {
    let Some(ends) = ends(protocol, bytes) else { return capture.address.is_none() && capture.port.is_none() };
    !ends.contains(&(own.ip().to_canonical(), Some(own.port())))
        && capture.address.is_none_or(|wanted| ends.iter().any(|(ip, _)| *ip == wanted))
        && capture.port.is_none_or(|wanted| ends.iter().any(|(_, port)| *port == Some(wanted)))
}

/// That of LINKTYPE_LINUX_SLL2.
fn header(link: &libc::sockaddr_ll) -> Vec<u8> {
    let kind = link.sll_hatype.to_be_bytes();
    let rest = [link.sll_pkttype, link.sll_halen];
    [&link.sll_protocol.to_ne_bytes()[..], &[0, 0], &link.sll_ifindex.to_be_bytes(), &kind, &rest, &link.sll_addr]
        .concat()
}

struct Tap {
    socket: Socket,
    link: Option<u32>,
    capture: Capture,
    own: SocketAddr,
    pieces: Sender<Vec<u8>>,
}

impl Tap {
    /// Ends when the operator has gone.
    fn run(&self) -> Result<()> {
        let (mut buffer, mut piece, mut sent) = (vec![0; MAX_SNAP as usize], Vec::new(), Instant::now());
        let (mut dropped, mut told) = (0_u32, None);
        while !self.pieces.is_closed() {
            let mut lines = Vec::from_iter(self.receive(&mut buffer, &mut dropped)?);
            if told != Some(dropped) || (piece.is_empty() && sent.elapsed() > QUIET) {
                lines.push(Captured::Dropped(dropped.wrapping_sub(told.replace(dropped).unwrap_or(0))));
            }
            for line in lines {
                serde_json::to_writer(&mut piece, &line)?;
                piece.push(b'\n');
            }
            if piece.len() >= PIECE || (!piece.is_empty() && sent.elapsed() >= BATCH) {
                self.pieces.blocking_send(std::mem::take(&mut piece))?;
                sent = Instant::now();
            }
        }
        Ok(())
    }

    /// `dropped` becomes the kernel's count for this socket.
    fn receive(&self, buffer: &mut [u8], dropped: &mut u32) -> Result<Option<Captured>> {
        let (mut parts, mut notes) = ([IoSliceMut::new(buffer)], nix::cmsg_space!(TimeVal, u32));
        let message =
            match recvmsg::<LinkAddr>(self.socket.as_raw_fd(), &mut parts, Some(&mut notes), MsgFlags::MSG_TRUNC) {
                Err(Errno::EAGAIN | Errno::EINTR) => return Ok(None),
                result => result?,
            };
        let mut microseconds = u64::try_from(UNIX_EPOCH.elapsed()?.as_micros())?;
        for note in message.cmsgs()? {
            match note {
                ControlMessageOwned::ScmTimestamp(at) => microseconds = at.num_microseconds().cast_unsigned(),
                ControlMessageOwned::RxqOvfl(count) => *dropped = count,
                _ => {}
            }
        }
        let (length, from) =
            (message.bytes, *message.address.ok_or(std::io::Error::from(ErrorKind::InvalidData))?.as_ref());
        let bytes = buffer.get(..length).unwrap_or(buffer);
        // The loopback link shows each packet as it leaves and as it arrives.
        let is_twin = from.sll_hatype == libc::ARPHRD_LOOPBACK && from.sll_pkttype == libc::PACKET_OUTGOING;
        let is_on_link = self.link.is_none_or(|index| index == from.sll_ifindex.cast_unsigned());
        if is_twin || !is_on_link || !is_wanted(&self.capture, self.own, u16::from_be(from.sll_protocol), bytes) {
            return Ok(None);
        }
        let (head, kept) = (header(&from), bytes.get(..self.capture.snap as usize).unwrap_or(bytes));
        let length = u32::try_from(head.len() + length)?;
        Ok(Some(Captured::Packet { microseconds, length, bytes: Bytes([&head, kept].concat()) }))
    }
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;

    use super::*;

    #[test]
    fn a_packet_must_fit_all_that_is_given_and_not_be_of_the_capture_itself() {
        let udp = |port: u16| {
            let mut bytes = Vec::new();
            PacketBuilder::ipv4([192, 0, 2, 1], [192, 0, 2, 9], 9).udp(53, port).write(&mut bytes, b"x").unwrap();
            bytes
        };
        let own = "192.0.2.9:40000".parse().unwrap();
        for (address, port, protocol, bytes, expected) in [
            ("", None, 0x0800, udp(5), true),
            ("", None, 0x0800, udp(40000), false),
            ("192.0.2.1", Some(5), 0x0800, udp(5), true),
            ("192.0.2.2", Some(5), 0x0800, udp(5), false),
            ("192.0.2.1", Some(6), 0x0800, udp(5), false),
            ("", None, 0x88cc, vec![1, 2], true),
            ("", Some(5), 0x0800, vec![0x45], false),
        ] {
            let capture = Capture { address: address.parse().ok(), port, ..Capture::default() };
            assert_eq!(is_wanted(&capture, own, protocol, &bytes), expected, "{address} {port:?} {bytes:?}");
        }
    }
}
