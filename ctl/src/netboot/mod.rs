//! `billet netboot`: proxyDHCP, TFTP and HTTP for netboot folders. It hands out no address, and writes no file.

mod allow;
mod dhcp;
mod folder;
mod http;
mod journal;
mod links;
mod tftp;
mod wipe;

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use billet_api::config::Mac;
use billet_api::text;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

use self::folder::Folder;
use self::journal::Journal;
use crate::io;

#[derive(clap::Args)]
pub struct Args {
    /// The `netboot` folder that `billet image` made, or the folder above it
    ///
    /// A second is that of the other architecture. The configs for both are in the first.
    #[arg(value_name = "DIR", num_args = 1..=2, required = true)]
    folders: Vec<PathBuf>,
    /// Serve only this interface; may be repeated [default: every Ethernet interface that is up]
    #[arg(short, long, value_name = "NAME")]
    interface: Vec<String>,
    /// Boot only this machine, or those whose MAC addresses start the lines of this file; may be repeated
    #[arg(long, value_name = "MAC-or-FILE")]
    allow: Vec<String>,
    /// Boot any machine, even though the image or the site's config erases disks
    #[arg(long, conflicts_with = "allow")]
    allow_all: bool,
    /// Leave all of DHCP to the site's own server
    #[arg(long, conflicts_with = "allow")]
    no_dhcp: bool,
    /// The port that serves the image and the configs
    #[arg(long, value_name = "PORT", default_value_t = 8480, value_parser = clap::value_parser!(u16).range(1..))]
    http_port: u16,
    /// Firmware asks only on the default; 0 turns TFTP off
    #[arg(long, value_name = "PORT", default_value_t = 69)]
    tftp_port: u16,
}

/// What the servers share.
struct Site {
    folder: Folder,
    /// Everyone, if there is no list.
    allowed: Option<BTreeSet<Mac>>,
    http_port: u16,
    journal: Journal,
}

pub fn run(args: Args) -> Result<()> {
    let allowed = (!args.allow.is_empty()).then(|| allow::read(&args.allow)).transpose()?;
    let folder = Folder::open(&args.folders, allowed.is_some() || args.allow_all)?;
    let links = links::find(&args.interface)?;
    let site = Arc::new(Site { folder, allowed, http_port: args.http_port, journal: Journal::start()? });
    // Each transfer holds a socket and a file.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let open_files = most.min(1 << 16);
    setrlimit(Resource::RLIMIT_NOFILE, open_files, most)?;
    let connections = Arc::new(http::Connections::within(open_files.try_into()?));

    crate::runtime()?.block_on(async {
        let mut servers: JoinSet<Result<()>> = JoinSet::new();
        let devices: Vec<Option<&str>> =
            if args.interface.is_empty() { vec![None] } else { links.iter().map(|link| Some(&*link.name)).collect() };
        for device in devices {
            let listener = listen(Type::STREAM, args.http_port, device)?;
            listener.listen(4096)?;
            servers.spawn(http::serve(listener, site.clone(), connections.clone()));
            if args.tftp_port != 0 {
                servers.spawn(tftp::Servers::start(args.tftp_port, device, &site)?.run());
            }
        }
        for link in links.iter().filter(|_| !args.no_dhcp) {
            dhcp::start(link, &site, &mut servers)?;
            say!("{}: proxyDHCP from {}", link.name, text::list(link.addresses()));
        }
        if links.is_empty() && !args.no_dhcp {
            io::remark("warning", "no Ethernet interface has an address, so no machine will hear of this server");
        }
        let whom = site.allowed.as_ref().map_or("any machine".into(), |list| format!("{} allowed", list.len()));
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        say!("Serving {} to {whom}; HTTP is on port {}", text::plain(&site.folder.name()), args.http_port);
        tokio::select! {
            Some(ended) = servers.join_next() => ended?,
            _ = interrupt.recv() => Ok(()),
            _ = terminate.recv() => Ok(()),
        }
    })
}

/// On every address of both families, or of IPv4 where there is no other.
fn listen(kind: Type, port: u16, device: Option<&str>) -> Result<Socket> {
    let both = Socket::new(Domain::IPV6, kind, None).is_ok();
    let address = if both { (Ipv6Addr::UNSPECIFIED, port).into() } else { ([0; 4], port).into() };
    bind(kind, address, device, kind == Type::STREAM)
}

/// `reuse` is `SO_REUSEADDR`, by which UDP sockets share a port.
fn bind(kind: Type, address: SocketAddr, device: Option<&str>, reuse: bool) -> Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    socket.set_reuse_address(reuse)?;
    if address.is_ipv6() {
        // An address that has just been given is still being checked for duplicates.
        socket.set_freebind_v6(true)?;
        socket.set_only_v6(!address.ip().is_unspecified())?;
    } else if kind == Type::DGRAM {
        socket.set_broadcast(true)?;
    }
    let pinned = device.map_or(Ok(()), |device| socket.bind_device(Some(device.as_bytes())));
    pinned.and_then(|()| socket.bind(&address.into())).map_err(|error| {
        let advice = match error.kind() {
            ErrorKind::PermissionDenied => "; run it with sudo",
            ErrorKind::AddrInUse => "; stop the program that has it, or see --no-dhcp, --http-port and --tftp-port",
            _ => "",
        };
        anyhow!("cannot listen on port {}: {error}{advice}", address.port())
    })?;
    Ok(socket)
}
