//! The lab's one way out: a proxy through which hosts pull images over HTTPS.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use billet_qemu::network::{self, DOMAIN, IPV4};

const PORT: u16 = 3128;
const DEADLINE: Duration = Duration::from_secs(15);
const MAX_HEAD: usize = 8192;

pub struct Proxy(Sender<TcpStream>);

impl Proxy {
    /// To be called outside the lab, since a thread stays in the network of the one that starts it.
    pub fn outside() -> Self {
        let (sender, clients) = mpsc::channel::<TcpStream>();
        std::thread::spawn(move || {
            clients.into_iter().for_each(|client| drop(std::thread::spawn(move || serve(client))))
        });
        Self(sender)
    }

    /// To be called inside. Returns the part of a site config that leads hosts to it.
    pub fn listen(self) -> Result<String> {
        let listener = TcpListener::bind((IPV4, PORT))?;
        std::thread::spawn(move || listener.incoming().flatten().try_for_each(|client| self.0.send(client)));
        Ok(format!("\n[proxy]\nurl = 'http://{IPV4}:{PORT}'\nbypass = ['{DOMAIN}']\n"))
    }
}

/// What listens only on this machine, or tells a cloud's credentials, is not for pods.
fn is_open_to_the_lab(address: &SocketAddr) -> bool {
    match address.ip().to_canonical() {
        ip if ip.is_loopback() || ip.is_unspecified() || address.port() != 443 => false,
        IpAddr::V4(ip) => !ip.is_link_local(),
        IpAddr::V6(ip) => !ip.is_unicast_link_local(),
    }
}

fn serve(mut client: TcpStream) -> std::io::Result<()> {
    match connect(&mut client) {
        Ok(server) => {
            client.write_all(b"HTTP/1.1 200 Connected\r\n\r\n").and_then(|()| network::join(&client, &server))
        }
        Err(error) => write!(client, "HTTP/1.1 502 {}\r\n\r\n", billet_api::text::brief(&format!("{error:#}"), 200)),
    }
}

fn connect(client: &mut TcpStream) -> Result<TcpStream> {
    client.set_read_timeout(Some(DEADLINE))?;
    let (mut head, mut byte) = (Vec::new(), [0]);
    while !head.ends_with(b"\r\n\r\n") {
        ensure!(head.len() < MAX_HEAD, "the request is too long");
        client.read_exact(&mut byte)?;
        head.extend(byte);
    }
    client.set_read_timeout(None)?;
    let place = str::from_utf8(&head)?.strip_prefix("CONNECT ").and_then(|rest| rest.split(' ').next());
    let place = place.context("the lab's proxy is only for HTTPS")?;
    let addresses: Vec<SocketAddr> = place.to_socket_addrs()?.filter(is_open_to_the_lab).collect();
    ensure!(!addresses.is_empty(), "the lab's proxy leads only to port 443 of other machines");
    let reached = addresses.iter().find_map(|address| TcpStream::connect_timeout(address, DEADLINE).ok());
    reached.with_context(|| format!("cannot reach {place}"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_other_machines_are_open_to_the_lab() {
        for (address, expected) in [
            ("198.51.100.1:443", true),
            ("[2001:db8::1]:443", true),
            ("198.51.100.1:22", false),
            ("127.0.0.2:443", false),
            ("0.0.0.0:443", false),
            ("[::ffff:127.0.0.1]:443", false),
            ("169.254.0.1:443", false),
            ("[fe80::1]:443", false),
        ] {
            assert_eq!(super::is_open_to_the_lab(&address.parse().unwrap()), expected, "{address}");
        }
    }
}
