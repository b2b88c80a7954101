//! Router discovery on one link, and DHCPv6 where routers or the config ask for it.

use std::net::IpAddr;
use std::task::Context;
use std::time::Duration;

use anyhow::Result;
use billet_api::{config, text};
use billet_sys::files;
use billet_sys::paths::ROUTERS;

use super::{BATCH, Pass, lease_key, seed, tag};
use crate::model::status;
use crate::net::dhcp6::{Client, Held, Identity};
use crate::net::model::Link;
use crate::net::ra::packet::{self, ALL_NODES, ALL_ROUTERS, SOLICITATION};
use crate::net::ra::{Announcer, Learnt};
use crate::net::saved::Saved;
use crate::net::sockets::{Dhcp6Socket, RouterSocket};

pub struct Routers {
    socket: RouterSocket,
    pub learnt: Learnt,
    /// What the next child would find, which may have a long wait for the next advertisement.
    stored: Learnt,
    announcer: Announcer,
    dhcp: Option<Dhcp>,
    /// Whether the link can send, and whether it listens to routers.
    ready: bool,
    listens: bool,
    /// Whether it has solicited before it was ready.
    was_early: bool,
}

struct Dhcp {
    client: Client,
    socket: Dhcp6Socket,
    /// Which answer the saved lease stems from.
    saved: u64,
}

fn learnt_file(link: &Link) -> String {
    format!("{ROUTERS}/{}.json", link.index)
}

impl Routers {
    pub fn open(link: &Link) -> Result<Self> {
        let learnt: Learnt = files::read_json(learnt_file(link)).unwrap_or_default();
        let (socket, stored, announcer) = (RouterSocket::open(link)?, learnt.clone(), Announcer::default());
        Ok(Self { socket, learnt, stored, announcer, dhcp: None, ready: false, listens: false, was_early: false })
    }

    pub fn lease(&self) -> Option<&Held> {
        self.dhcp.as_ref()?.client.lease()
    }

    pub fn is_stateful(&self) -> bool {
        self.dhcp.as_ref().is_some_and(|dhcp| dhcp.client.stateful)
    }

    pub fn advance(&mut self, link: &Link, settings: &config::Link, plugged_in: bool, pass: &mut Pass<'_>) {
        let now = pass.now;
        (self.ready, self.listens) = (link.carrier && pass.observed.has_link_local(link.index), settings.uses_slaac());
        self.learnt.expire(now);
        if plugged_in {
            self.learnt.confirm(now);
        }
        // A solicitation that is lost is sent again.
        if self.ready && self.listens && self.learnt.solicit(now) {
            let _ = self.socket.send(&packet::solicitation(link.mac), ALL_ROUTERS);
        }
        let is_here = |(ip, _): &(IpAddr, _)| {
            pass.observed.addresses.iter().any(|(own, _)| own.link == link.index && own.net.addr() == *ip)
        };
        let range = pass.announce.filter(|_| self.ready).filter(is_here).map(|(_, range)| range);
        if let Some(announcement) = self.announcer.poll(range, link.mac, now) {
            let _ = self.socket.send(&announcement, ALL_NODES);
        }
        if let Some(mtu) =
            self.learnt.mtu.filter(|mtu| self.listens && settings.mtu.is_none() && (1280..=link.mtu).contains(mtu))
        {
            let _ = files::sysctl(&format!("net/ipv6/conf/{}/mtu", link.name), &mtu.to_string());
        }
        if let Err(error) = self.start_dhcp(link, settings, pass) {
            status::problem(&format!("{} dhcp6", link.name), format!("{error:#}"));
        }
        self.give_up_duplicates(link, pass);
        if let Some(dhcp) = &mut self.dhcp {
            dhcp.advance(link, plugged_in, self.ready, pass);
        }
        if self.learnt != self.stored {
            self.stored = self.learnt.clone();
            let _ = serde_json::to_vec(&self.stored).map(|json| files::write(learnt_file(link), json, files::PUBLIC));
        }
    }

    /// Lets the routers' addresses be tested for duplicates at the same time as the link-local one.
    pub fn solicit_early(&mut self) {
        if self.listens && !self.ready && !self.was_early {
            self.was_early = self.socket.send(&packet::EARLY_SOLICITATION, ALL_ROUTERS).is_ok();
        }
    }

    fn start_dhcp(&mut self, link: &Link, settings: &config::Link, pass: &Pass<'_>) -> Result<()> {
        let (managed, other) = (self.listens && self.learnt.managed, self.listens && self.learnt.other);
        let stateful = settings.uses_dhcp6(managed);
        let wanted = settings.dhcp6.unwrap_or(managed || other).then_some(stateful);
        if wanted.is_none() || wanted == self.dhcp.as_ref().map(|dhcp| dhcp.client.stateful) {
            return Ok(());
        }
        let mut client = Client::new(Identity::new(link.mac, tag(link)), stateful, seed()?);
        match pass.leases.leases6.get(&lease_key(link)) {
            Some(saved) => {
                client.resume(
                    Held { lease: saved.lease.clone(), at: pass.now, age: saved.age(pass.now) },
                    saved.is_from_this_boot(),
                );
            }
            None if stateful => {
                status::waiting(&format!("{} dhcp6", link.name), format!("asking as {}", client.identity))
            }
            None => {}
        }
        self.dhcp = Some(Dhcp { client, socket: Dhcp6Socket::open(link)?, saved: 0 });
        Ok(())
    }

    fn give_up_duplicates(&mut self, link: &Link, pass: &Pass<'_>) {
        for (_, ip) in pass.duplicates.iter().filter(|(index, _)| *index == link.index) {
            let IpAddr::V6(ip) = *ip else { continue };
            status::fine(&format!("{} duplicate", link.name), format!("another machine has {ip}, so it is not used"));
            match self.dhcp.as_mut().and_then(|dhcp| Some((dhcp.client.decline(ip, pass.now)?, &dhcp.socket))) {
                Some((decline, socket)) => drop(socket.send(&decline)),
                None => self.learnt.shun(ip, pass.now),
            }
        }
    }

    pub fn receive(&mut self, context: &mut Context<'_>, settings: &config::Link, now: Duration) -> bool {
        let mut heard = false;
        for (bytes, sender) in std::iter::from_fn(|| self.socket.receive(context)).take(BATCH) {
            if bytes.first() == Some(&SOLICITATION) {
                self.announcer.solicited();
            } else if let Some(advertisement) =
                sender.filter(|_| settings.uses_slaac()).and_then(|router| packet::parse(&bytes, router))
            {
                self.learnt.hear(&advertisement, now);
            }
            heard = true;
        }
        if let Some(Dhcp { client, socket, .. }) = &mut self.dhcp {
            for payload in std::iter::from_fn(|| socket.receive(context)).take(BATCH) {
                client.receive(now, &payload);
                heard = true;
            }
        }
        heard
    }

    pub fn deadline(&mut self) -> Option<Duration> {
        let dhcp = self.dhcp.as_ref().filter(|_| self.ready).map(|dhcp| dhcp.client.deadline());
        [self.learnt.deadline(self.ready && self.listens), self.announcer.deadline(), dhcp].into_iter().flatten().min()
    }
}

impl Dhcp {
    fn advance(&mut self, link: &Link, plugged_in: bool, ready: bool, pass: &mut Pass<'_>) {
        if plugged_in {
            self.client.confirm(pass.now);
        }
        if let Some(packet) = ready.then(|| self.client.poll(pass.now)).flatten() {
            let _ = self
                .socket
                .send(&packet)
                .inspect_err(|error| tracing::warn!("{}: cannot send DHCPv6: {error:#}", link.name));
        }
        if std::mem::replace(&mut self.saved, self.client.answers()) == self.client.answers() {
            return;
        }
        let Some(held) = self.client.lease() else {
            pass.leases.leases6.remove(&lease_key(link));
            return;
        };
        let addresses = text::list(held.lease.addresses.iter().map(|leased| leased.ip));
        let what = if addresses.is_empty() { "settings, and no address," } else { &addresses };
        status::fine(&format!("{} dhcp6", link.name), format!("{what} for {}", self.client.identity));
        pass.leases.leases6.insert(lease_key(link), Saved::new(held.lease.clone(), held.at, held.age));
    }
}
