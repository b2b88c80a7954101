//! DHCPv4 on one link, with its check for address conflicts.

use std::task::Context;
use std::time::Duration;

use anyhow::Result;
use billet_api::config::Mac;

use super::{BATCH, Pass, lease_key, seed};
use crate::model::status;
use crate::net::arp::Probe;
use crate::net::dhcp::{Client, Held, Transmit};
use crate::net::model::Link;
use crate::net::saved::{Leases, Saved};
use crate::net::sockets::{ArpSocket, DhcpSocket};

/// Some routers answer for every address. After this many refusals in a row, a doubtful address is better than none.
const MAX_DECLINES: u32 = 3;

pub struct Dhcp {
    pub client: Client,
    /// Open only while an answer is expected, because its filter sees every packet on the link.
    socket: Option<DhcpSocket>,
    probe: Option<(Probe, ArpSocket)>,
    declines: u32,
    /// Which answer the saved lease stems from.
    saved: u64,
}

impl Dhcp {
    pub fn open(link: &Link, leases: &Leases, now: Duration) -> Result<Self> {
        let mut client = Client::new(link.mac, seed()?);
        if let Some(saved) = leases.leases.get(&lease_key(link)) {
            client.resume(Held::new(saved.lease.clone(), now, saved.age(now)), saved.is_from_this_boot(), now);
        }
        Ok(Self { client, socket: None, probe: None, declines: 0, saved: 0 })
    }

    fn send(&mut self, link: &Link, transmit: &Transmit) {
        let sent = self
            .socket
            .take()
            .map_or_else(|| DhcpSocket::open(link), Ok)
            .and_then(|open| self.socket.insert(open).send(transmit));
        let _ = sent.inspect_err(|error| tracing::warn!("{}: cannot send DHCP: {error:#}", link.name));
    }

    pub fn advance(&mut self, link: &Link, plugged_in: bool, pass: &mut Pass<'_>) {
        let (now, part) = (pass.now, format!("{} dhcp", link.name));
        if plugged_in {
            self.client.confirm(now);
        }
        if pass.keeps_leases {
            self.client.prolong(now);
        }
        if let Some(transmit) = self.client.poll(now).filter(|_| link.carrier) {
            self.send(link, &transmit);
        }
        self.look_for_rival(link, now);
        // This need not be the host's uplink, so it is no problem by itself.
        if let Some(fault) = self.client.fault() {
            status::fine(&part, format!("ignoring a server's answer: {fault}"));
        }
        if self.client.is_bound() && self.probe.is_none() {
            self.socket = None;
        }
        if std::mem::replace(&mut self.saved, self.client.answers()) == self.client.answers() {
            return;
        }
        let Some(held) = self.client.lease() else {
            pass.leases.leases.remove(&lease_key(link));
            return;
        };
        let remark =
            match (held.lease.routes.iter().any(|route| route.to.prefix_len() == 0), held.lease.routes.is_empty()) {
                (true, _) => "",
                (false, true) => ", with no default route",
                (false, false) => {
                    ", with no default route: its classless routes have none, and they override the routers option"
                }
            };
        status::fine(&part, format!("{} from {}{remark}", held.lease.address, held.lease.server));
        let before = pass.leases.leases.insert(lease_key(link), Saved::new(held.lease.clone(), now, held.age(now)));
        if before.is_none_or(|before| before.lease != held.lease || !before.is_from_this_boot()) {
            tracing::info!("{}: leased for {} s", link.name, held.lease.seconds);
        }
    }

    fn look_for_rival(&mut self, link: &Link, now: Duration) {
        if let Some(address) =
            self.client.candidate().filter(|ip| self.probe.as_ref().is_none_or(|(probe, _)| probe.address != *ip))
        {
            self.probe = ArpSocket::open(link).ok().map(|socket| (Probe::new(address, now), socket));
        }
        let Some((probe, socket)) = &mut self.probe else { return };
        if let Some(packet) = probe.poll(link.mac, now) {
            let _ = socket.send(&packet);
        }
        let (address, part) = (probe.address, format!("{} conflict", link.name));
        let is_leased = self.client.lease().is_some_and(|held| held.lease.address.addr() == address);
        match probe.rival {
            Some(rival) if is_leased && self.declines < MAX_DECLINES => {
                status::problem(&part, format!("DHCP gave {address}, which {rival} has; asking for another"));
                self.declines += 1;
                self.client.decline(now).into_iter().for_each(|transmit| self.send(link, &transmit));
            }
            Some(rival) if is_leased => {
                status::problem(&part, format!("{rival} answers for every address that DHCP gives; using {address}"))
            }
            None if is_leased && probe.is_over(now) => {
                status::clear(&part);
                self.declines = 0;
            }
            _ if !probe.is_over(now) => return,
            _ => {}
        }
        self.probe = None;
    }

    pub fn receive(&mut self, context: &mut Context<'_>, now: Duration, own: &[Mac]) -> bool {
        let mut heard = false;
        if let Some(socket) = &self.socket {
            for payload in std::iter::from_fn(|| socket.receive(context)).take(BATCH) {
                self.client.receive(now, &payload);
                heard = true;
            }
        }
        if let Some((probe, socket)) = &mut self.probe {
            for packet in std::iter::from_fn(|| socket.receive(context)).take(BATCH) {
                probe.receive(&packet, own);
                heard = true;
            }
        }
        heard
    }

    pub fn deadline(&self) -> Duration {
        self.probe.as_ref().map_or(Duration::MAX, |(probe, _)| probe.due).min(self.client.deadline())
    }
}
