//! Connects one port's protocols to their sockets.

use std::task::Context;
use std::time::Duration;

use anyhow::Result;
use billet_api::config;

use super::dhcp::{Client, Held, SavedLease};
use super::model::Link;
use super::plan::LEARNT_METRIC;
use super::ra::{self, Learnt};
use super::resolver::Resolver;
use super::sockets::{DhcpSocket, RouterSocket};
use super::uptime;
use crate::files;
use crate::node::status;

/// Packets taken from one socket before the others get their turn.
const BATCH: usize = 32;

pub struct Port {
    pub name: String,
    pub settings: config::Link,
    carrier: bool,
    dhcp: Option<Dhcp>,
    routers: Option<(RouterSocket, Learnt)>,
}

struct Dhcp {
    client: Client,
    /// Open only while an answer is expected, because its filter sees every packet on the port.
    socket: Option<DhcpSocket>,
    /// Which acknowledgement the saved lease stems from.
    saved: u64,
}

impl Port {
    /// Called before the link is brought up, so that the kernel solicits routers by the right settings.
    pub fn open(link: &Link, settings: config::Link, saved: Option<&SavedLease>) -> Result<Self> {
        let name = link.name.clone();
        // A link with an MTU below 1280 has no IPv6 at all.
        if link.mtu >= 1280 {
            // 2 keeps advertisements in force once the node forwards.
            files::sysctl(&format!("net/ipv6/conf/{name}/accept_ra"), if settings.uses_slaac() { "2" } else { "0" })?;
            files::sysctl(
                &format!("net/ipv6/conf/{name}/ra_defrtr_metric"),
                &(LEARNT_METRIC + link.index).to_string(),
            )?;
        }
        files::sysctl(&format!("net/ipv4/conf/{name}/promote_secondaries"), "1")?;

        let mut client = Client::new(link.mac, u64::from_ne_bytes(files::random()?));
        if let Some(saved) = saved {
            let (held, same_boot) = saved.restore(uptime());
            client.resume(held, same_boot, uptime());
        }
        let routers = match settings.uses_slaac() {
            true => Some((RouterSocket::open(&name)?, files::read_json(learnt_file(&name)).unwrap_or_default())),
            false => None,
        };
        let dhcp = settings.uses_dhcp4().then_some(Dhcp { client, socket: None, saved: 0 });
        Ok(Self { name, settings, carrier: link.carrier, dhcp, routers })
    }

    /// Sends what is due. Returns the lease to save, or `Some(None)` to forget it, if that has changed.
    pub fn advance(&mut self, link: &Link, now: Duration) -> Option<Option<SavedLease>> {
        let plugged_in = link.carrier && !std::mem::replace(&mut self.carrier, true);
        self.carrier = link.carrier;
        if let Some((_, learnt)) = &mut self.routers {
            learnt.expire(now);
            // For the next child, which may have a long wait for the next advertisement.
            let _ = serde_json::to_vec(learnt).map(|json| files::write(learnt_file(&self.name), json, files::PUBLIC));
        }

        let Dhcp { client, socket, saved } = self.dhcp.as_mut()?;
        if plugged_in {
            client.confirm(now);
        }
        if let Some(transmit) = client.poll(now).filter(|_| link.carrier) {
            let sent = socket
                .take()
                .map_or_else(|| DhcpSocket::open(link), Ok)
                .and_then(|open| socket.insert(open).send(&transmit));
            let _ = sent.inspect_err(|error| tracing::warn!("{}: cannot send DHCP: {error:#}", self.name));
        }
        if client.is_bound() {
            *socket = None;
        }
        if std::mem::replace(saved, client.answers()) == client.answers() {
            return None;
        }
        if let Some(held) = client.lease() {
            let remark = if held.lease.routes.iter().any(|route| route.to.prefix_len() == 0) {
                ""
            } else {
                ", with no default route"
            };
            status::fine(
                &format!("{} dhcp", self.name),
                format!("{} from {}{remark}", held.lease.address, held.lease.server),
            );
            tracing::info!("{}: leased for {} s", self.name, held.lease.seconds);
        }
        Some(client.lease().map(|held| SavedLease::new(held, now)))
    }

    /// Takes in what has arrived, and returns whether there was anything.
    pub fn receive(&mut self, context: &mut Context<'_>, now: Duration) -> bool {
        let mut heard = false;
        if let Some(Dhcp { client, socket: Some(socket), .. }) = &mut self.dhcp {
            for payload in std::iter::from_fn(|| socket.receive(context)).take(BATCH) {
                client.receive(now, &payload);
                heard = true;
            }
        }
        if let Some((socket, learnt)) = &mut self.routers {
            for packet in std::iter::from_fn(|| socket.receive(context)).take(BATCH) {
                ra::parse(&packet).into_iter().for_each(|advertisement| learnt.hear(&advertisement, now));
                heard = true;
            }
        }
        heard
    }

    pub fn deadline(&self) -> Option<Duration> {
        let routers = self.routers.as_ref().and_then(|(_, learnt)| learnt.deadline());
        self.dhcp.iter().map(|dhcp| dhcp.client.deadline()).chain(routers).min()
    }

    pub fn lease(&self) -> Option<&Held> {
        self.dhcp.as_ref()?.client.lease()
    }

    /// What DHCP and routers offer on this port, unless it is unplugged.
    pub fn resolvers(&self) -> impl Iterator<Item = (&str, Resolver)> {
        let leased = self.lease().map(|held| Resolver {
            servers: held.lease.dns.iter().map(|ip| (*ip).into()).collect(),
            search: held.lease.search.clone(),
            ..Resolver::default()
        });
        let advertised = self.routers.as_ref().map(|(_, learnt)| learnt.resolver());
        leased.into_iter().chain(advertised).filter(|_| self.carrier).map(|offer| (self.name.as_str(), offer))
    }
}

fn learnt_file(port: &str) -> String {
    format!("/run/billet/routers/{port}.json")
}
