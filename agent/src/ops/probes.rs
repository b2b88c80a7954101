//! Pings, looks up names and opens connections for an operator, as the host's own programs would.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use billet_api::ops::probe::{Attempt, Method, Probe};
use billet_api::text;
use billet_sys::files;
use futures_util::future::join_all;
use socket2::{Domain, Protocol, Socket, Type};
use tokio::net::{TcpStream, UdpSocket, lookup_host};

/// A look-up and the tries together end before the server stops waiting.
const LOOKUP_DEADLINE: Duration = Duration::from_secs(12);
const DEADLINE: Duration = Duration::from_secs(4);
const PINGS: u8 = 3;
const MAX_ADDRESSES: usize = 8;

async fn attempt(target: String, deadline: Duration, work: impl Future<Output = Result<String>>) -> Attempt {
    let begun = Instant::now();
    let late = || format!("no answer within {} s", deadline.as_secs());
    let outcome = tokio::time::timeout(deadline, work).await.ok().with_context(late).flatten();
    let milliseconds = (begun.elapsed().as_secs_f64() * 1e4).round() / 10.0;
    Attempt { target, ok: outcome.is_ok(), milliseconds, detail: outcome.unwrap_or_else(|error| format!("{error:#}")) }
}

pub async fn run(probe: &Probe, resolvers: &[IpAddr]) -> Result<Vec<Attempt>> {
    let mut addresses: Vec<IpAddr> = Vec::new();
    let find = async {
        addresses.extend(lookup_host((&*probe.target, 0)).await?.map(|found| found.ip()));
        Ok(text::list(&addresses))
    };
    let mut lookup = attempt(probe.target.clone(), LOOKUP_DEADLINE, find).await;
    lookup.detail += &if resolvers.is_empty() {
        "; there is no resolver".into()
    } else {
        format!("; the resolvers are {}", text::list(resolvers))
    };
    addresses.truncate(MAX_ADDRESSES);
    match probe.method {
        Method::Ping if lookup.ok => Ok(join_all(addresses.into_iter().map(pings)).await.concat()),
        Method::Tcp if lookup.ok => {
            let port = probe.port.context("give a port")?;
            let ends = addresses.into_iter().map(|ip| SocketAddr::new(ip, port));
            Ok(join_all(ends.map(|end| attempt(end.to_string(), 3 * DEADLINE, connect(end)))).await)
        }
        _ => Ok(vec![lookup]),
    }
}

async fn connect(end: SocketAddr) -> Result<String> {
    Ok(format!("connected from {}", TcpStream::connect(end).await?.local_addr()?.ip()))
}

async fn pings(ip: IpAddr) -> Vec<Attempt> {
    let mut attempts = Vec::new();
    for _ in 0..PINGS {
        attempts.push(attempt(ip.to_string(), DEADLINE, ping(ip)).await);
    }
    attempts
}

async fn ping(ip: IpAddr) -> Result<String> {
    let (domain, protocol) =
        if ip.is_ipv4() { (Domain::IPV4, Protocol::ICMPV4) } else { (Domain::IPV6, Protocol::ICMPV6) };
    let socket = Socket::new(domain, Type::RAW.nonblocking(), Some(protocol))?;
    socket.connect(&SocketAddr::new(ip, 0).into())?;
    let (socket, mark) = (UdpSocket::from_std(socket.into())?, files::random::<16>()?);
    // The kernel fills in the checksum for IPv6.
    let (head, reply) = match ip {
        IpAddr::V4(_) => {
            let echo = etherparse::Icmpv4Type::EchoRequest(etherparse::IcmpEchoHeader { id: 0, seq: 0 });
            (etherparse::Icmpv4Header::with_checksum(echo, &mark).to_bytes().to_vec(), 0)
        }
        IpAddr::V6(_) => (vec![128, 0, 0, 0, 0, 0, 0, 0], 129),
    };
    socket.send(&[&head, &mark[..]].concat()).await?;
    let mut buffer = [0; 256];
    loop {
        let length = socket.recv(&mut buffer).await?;
        // In IPv4 the packet's header comes first.
        let echo = buffer.get(..length).and_then(|packet| packet.strip_suffix(&mark)?.last_chunk::<8>());
        if echo.is_some_and(|[kind, ..]| *kind == reply) {
            return Ok(format!("a reply to {}", socket.local_addr()?.ip()));
        }
    }
}
