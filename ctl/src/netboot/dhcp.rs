//! The proxyDHCP sockets. What they answer is decided in `billet_api::net::netboot`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::sync::Arc;

use anyhow::Result;
use billet_api::arch::Arch;
use billet_api::config::Mac;
use billet_api::net::netboot::{BOOT_SERVER_PORT, Client, Offer, v4, v6};
use socket2::Type;
use tokio::net::UdpSocket;
use tokio::task::JoinSet;

use super::links::Link;
use super::{Site, bind};

const ALL_SERVERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 1, 2);

/// The DHCP ports take only what is sent to everyone, and so never a renewal that is meant for another server.
pub fn start(link: &Link, site: &Arc<Site>, servers: &mut JoinSet<Result<()>>) -> Result<()> {
    for own in link.addresses() {
        let everyone: SocketAddr = match own {
            IpAddr::V4(_) => (Ipv4Addr::BROADCAST, 67).into(),
            IpAddr::V6(_) => SocketAddrV6::new(ALL_SERVERS, 547, 0, link.index).into(),
        };
        for address in [everyone, (own, BOOT_SERVER_PORT).into()] {
            // What is sent to everyone reaches every socket, so a DHCP server on this machine can share those ports.
            let socket = bind(Type::DGRAM, address, Some(&link.name), address == everyone)?;
            if address.ip() == ALL_SERVERS {
                socket.join_multicast_v6(&ALL_SERVERS, link.index)?;
            }
            servers.spawn(serve(UdpSocket::from_std(socket.into())?, own, site.clone()));
        }
    }
    Ok(())
}

async fn serve(socket: UdpSocket, own: IpAddr, site: Arc<Site>) -> Result<()> {
    let (mut packet, is_boot_server) = (vec![0; 2048], socket.local_addr()?.port() == BOOT_SERVER_PORT);
    loop {
        let (length, from) = socket.recv_from(&mut packet).await?;
        // On the DHCP port, all that follows the first question is between a machine and the site's server.
        let is_ours = |is_discovery: bool| is_discovery || is_boot_server;
        let answer = || match (own, from.ip()) {
            (IpAddr::V6(server), IpAddr::V6(source)) => {
                let request =
                    v6::Request::read(&packet[..length], source).filter(|request| is_ours(request.is_discovery))?;
                Some((request.answer(server, &site.offer(request.client, request.arch, request.mac?, own)?), from))
            }
            (IpAddr::V4(server), _) => {
                let request = v4::Request::read(&packet[..length]).filter(|request| is_ours(request.is_discovery))?;
                let to = if is_boot_server { from } else { (Ipv4Addr::BROADCAST, 68).into() };
                Some((request.answer(server, &site.offer(request.client, request.arch, request.mac, own)?)?, to))
            }
            _ => None,
        };
        if let Some((answer, to)) = answer() {
            // The machine asks again.
            let _ = socket.send_to(&answer, to).await;
        }
    }
}

impl Site {
    fn offer(&self, client: Client, arch: Arch, mac: Mac, own: IpAddr) -> Option<Offer> {
        let family = if own.is_ipv4() { "IPv4" } else { "IPv6" };
        let is_allowed = self.allowed.as_ref().is_none_or(|allowed| allowed.contains(&mac));
        let is_served = self.folder.serves(arch);
        let event = match client {
            _ if !is_allowed => "ignored: it is not on the allow list".into(),
            Client::Other(number) => format!("ignored: its firmware is of type {number}, for which there is no image"),
            _ if !is_served => format!("ignored: it needs an image for {arch}; give that one's folder too"),
            Client::Bios => format!("asks by BIOS PXE over {family}; it can run from memory, but not be installed"),
            Client::UefiPxe => format!("asks by UEFI PXE over {family}"),
            Client::UefiHttp => format!("asks by UEFI HTTP over {family}"),
            Client::Ipxe => format!("asks by iPXE over {family}"),
            Client::Agent => "has started Billet's kernel".into(),
        };
        self.journal.note(&mac.to_string(), &event);
        client.offer(arch, mac, own, self.http_port).filter(|_| is_allowed && is_served)
    }
}
