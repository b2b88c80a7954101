//! Asks DHCP where the machine would boot from by HTTP, because firmware does not pass on what it was told.
//!
//! Raw sockets get a copy of each answer, so the clients that hold the DHCP ports are not disturbed.

use std::io::Read;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::{Context, Result};
use billet_api::config::Mac;
use billet_api::net::netboot::{v4, v6};
use billet_sys::files;
use nix::libc;
use socket2::{Domain, Protocol, Socket, Type};

use crate::model::network::View;

/// How long answers are waited for, in steps. A proxy may be slower than the DHCP server.
const STEP: Duration = Duration::from_millis(50);
const STEPS: usize = 40;

/// The folders that servers name, on every link with an address.
pub async fn ask(view: &View) -> Vec<String> {
    let xid = u32::from_ne_bytes(files::random().unwrap_or_default());
    let mut asked: Vec<(&str, bool)> =
        view.network.addresses.iter().map(|address| (address.link.as_str(), address.ip().is_ipv6())).collect();
    asked.sort_unstable();
    asked.dedup();
    let sockets: Vec<(Socket, bool)> =
        asked.into_iter().filter_map(|(link, is_v6)| Some((send(link, is_v6, xid).ok()?, is_v6))).collect();
    let (mut folders, mut packet) = (Vec::new(), vec![0; 2048]);
    for _ in 0..STEPS {
        tokio::time::sleep(STEP).await;
        for (mut socket, is_v6) in sockets.iter().map(|(socket, is_v6)| (socket, *is_v6)) {
            for _ in 0..256 {
                let Ok(length) = socket.read(&mut packet) else { break };
                // Only IPv4 hands over its own header.
                let header = if is_v6 { 0 } else { packet.first().map_or(0, |byte| usize::from(byte & 15) * 4) };
                let payload = packet.get(header + 8..length).unwrap_or_default();
                let folder = if is_v6 { v6::probed(payload, xid) } else { v4::probed(payload, xid) };
                folders.extend(folder.filter(|folder| !folders.contains(folder)));
            }
        }
        if !folders.is_empty() {
            break;
        }
    }
    folders.truncate(8);
    folders
}

fn send(link: &str, is_v6: bool, xid: u32) -> Result<Socket> {
    let mac: Mac = files::attribute(format!("/sys/class/net/{link}/address")).parse().map_err(anyhow::Error::msg)?;
    let domain = if is_v6 { Domain::IPV6 } else { Domain::IPV4 };
    let socket = Socket::new(domain, Type::RAW.nonblocking(), Some(Protocol::UDP))?;
    socket.bind_device(Some(link.as_bytes()))?;
    let (payload, ports, to): (Vec<u8>, [u16; 2], SocketAddr) = if is_v6 {
        let offset: libc::c_int = 6;
        // SAFETY: the option is an int, which outlives the call. It has the kernel fill in UDP's checksum.
        nix::errno::Errno::result(unsafe {
            libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_IPV6, libc::IPV6_CHECKSUM, (&raw const offset).cast(), 4)
        })?;
        let servers =
            SocketAddrV6::new(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 1, 2), 0, 0, nix::net::if_::if_nametoindex(link)?);
        (v6::probe(mac, xid), [546, 547], servers.into())
    } else {
        socket.set_broadcast(true)?;
        (v4::probe(mac, xid).context("cannot encode")?, [68, 67], (Ipv4Addr::BROADCAST, 0).into())
    };
    let [from, to_port] = ports;
    let header = [from, to_port, u16::try_from(8 + payload.len())?, 0].map(u16::to_be_bytes);
    socket.send_to(&[header.as_flattened(), &payload].concat(), &to.into())?;
    Ok(socket)
}
