//! All that touches rtnetlink.

mod ports;
mod read;
mod write;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result};
use billet_api::config::Hardware;
use billet_api::net::node_ip::bmc;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use rtnetlink::packet_core::NetlinkPayload;
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::{Handle, MulticastGroup, RouteMessageBuilder};
use tokio::task::JoinSet;

use super::model::{Change, Observed};

/// The protocol numbers, and the link group, with which the agent marks what it creates. It removes nothing else.
const OURS: u8 = 177;
const OURS_LEASED: u8 = 178;
const OURS_ADVERTISED: u8 = 179;
const OURS_PEERS: u8 = 180;
const OURS_NEIGHBOURS: u8 = 181;

pub struct Kernel {
    handle: Handle,
    /// An event has a value if it says that an address on a link is a duplicate.
    events: BoxStream<'static, Option<(u32, IpAddr)>>,
    duplicates: Vec<(u32, IpAddr)>,
    /// What sysfs says of each port, with its USB id, by index and name.
    ports: BTreeMap<(u32, String), (Hardware, Option<String>, bool)>,
    /// The sockets' tasks, which end with this.
    _tasks: JoinSet<()>,
}

impl Kernel {
    pub fn connect() -> Result<Self> {
        use MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route, Link};
        // Events have a socket of their own, so that a flood of them cannot crowd out an answer.
        let (listener, _, events) =
            rtnetlink::new_multicast_connection(&[Link, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route])?;
        let (connection, handle, _) = rtnetlink::new_connection()?;
        let mut tasks = JoinSet::new();
        tasks.spawn(listener);
        tasks.spawn(connection);
        // The kernel deletes a duplicate that has a lifetime, so only this event tells of it.
        let events = events.map(|(message, _)| match message.payload {
            NetlinkPayload::InnerMessage(RouteNetlinkMessage::DelAddress(message)) => {
                let (address, _) = read::address(&message).filter(|(_, flags)| flags.duplicate)?;
                Some((address.link, address.net.addr()))
            }
            _ => None,
        });
        Ok(Self { handle, events: events.boxed(), duplicates: Vec::new(), ports: BTreeMap::new(), _tasks: tasks })
    }

    pub async fn changed(&mut self) -> Result<()> {
        let event = self.events.next().await.context("the kernel's events have stopped")?;
        self.duplicates.extend(event);
        Ok(())
    }

    /// The addresses, with their links, that have failed duplicate detection since the last call.
    pub fn duplicates(&mut self) -> Vec<(u32, IpAddr)> {
        std::mem::take(&mut self.duplicates)
    }

    pub async fn observe(&mut self) -> Result<Observed> {
        while let Some(Some(event)) = self.events.next().now_or_never() {
            self.duplicates.extend(event);
        }
        let (mut observed, mut known) = (Observed::default(), std::mem::take(&mut self.ports));
        let mut links = self.handle.link().get().execute();
        while let Some(message) = links.try_next().await? {
            let (mut link, permanent) = read::link(message);
            if let Some(mac) = permanent {
                let key = (link.index, link.name.clone());
                let describe = || {
                    Some((
                        ports::describe(&link.name, mac)?,
                        ports::usb_id(&link.name),
                        ports::is_virtual_function(&link.name),
                    ))
                };
                if let Some(port) = known.remove(&key).or_else(describe) {
                    link.port = Some(port.0.clone());
                    link.usb_id.clone_from(&port.1);
                    link.is_reserved = port.2 || port.1.as_deref().is_some_and(bmc::is_bmc_device);
                    self.ports.insert(key, port);
                }
            }
            observed.links.push(link);
        }
        let mut addresses = self.handle.address().get().execute();
        while let Some(message) = addresses.try_next().await? {
            observed.addresses.extend(read::address(&message));
        }
        for family in [RouteMessageBuilder::<Ipv4Addr>::new().build(), RouteMessageBuilder::<Ipv6Addr>::new().build()] {
            let mut all = self.handle.route().get(family).execute();
            while let Some(message) = all.try_next().await? {
                observed.routes.extend(read::routes(&message));
            }
        }
        Ok(observed)
    }

    pub async fn apply(&self, change: &Change) -> Result<()> {
        write::apply(self.handle.clone(), change).await
    }
}
