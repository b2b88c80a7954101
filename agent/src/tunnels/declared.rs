//! The links of `[network.wireguard]`.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use billet_api::config::{WireGuardLink, tunnel_mtu};
use billet_api::mesh;
use billet_api::ops::{PeerState, TunnelState};

use super::link::{self, Device, Link, Peer};
use super::resolve;
use crate::model::channel::{Input, Output};
use crate::model::config::EffectiveConfig;
use crate::model::network::View;
use crate::model::signer::Signer;
use crate::model::status;

/// Between looks. It is also how often a peer that is called gets a packet, which keeps a NAT open.
const INTERVAL: u16 = 25;
/// WireGuard gives a session up at this age, in seconds.
const SESSION: u64 = 180;

pub struct Declared {
    pub signer: Signer,
    pub config: Input<EffectiveConfig>,
    pub network: Input<View>,
    pub states: Output<Vec<TunnelState>>,
}

pub async fn run(component: &Declared) -> Result<Infallible> {
    let (mut configs, mut network) = (component.config.clone(), component.network.clone());
    let mut before = BTreeMap::new();
    let mut turn = 0;
    loop {
        let wanted = configs.latest().config.network.wireguard.clone();
        for name in link::names()
            .iter()
            .filter(|name| *name != mesh::LINK && wanted.keys().all(|own| own.to_string() != **name))
        {
            link::remove(name).await?;
            status::note(name, "");
        }
        let mut states = Vec::new();
        for (name, settings) in &wanted {
            let is_new = turn > 0 && before.get(name) != Some(settings);
            states.push(converge(component, &name.to_string(), settings, is_new, turn).await?);
        }
        component.states.set(states);
        (before, turn) = (wanted, turn + 1);
        tokio::select! {
            () = configs.changed() => {}
            () = network.changed(), if !before.is_empty() => {}
            () = tokio::time::sleep(Duration::from_secs(INTERVAL.into())), if !before.is_empty() => {}
        }
    }
}

async fn converge(
    component: &Declared,
    name: &str,
    settings: &WireGuardLink,
    is_new: bool,
    turn: usize,
) -> Result<TunnelState> {
    let link = Link {
        name: name.into(),
        private_key: component.signer.tunnel_key(name),
        port: settings.port,
        mtu: tunnel_mtu(settings.mtu, component.network.get().least_mtu()),
        addresses: settings.addresses.iter().copied().collect(),
        routes: settings.peers.values().flat_map(|peer| peer.allowed_ips.clone()).collect(),
    };
    link.converge().await?;
    let device = Device::read(name)?;
    let (mut peers, mut shown) = (BTreeMap::new(), Vec::new());
    for (label, peer) in &settings.peers {
        let (present, traffic) = device.peers.get(&peer.public_key).cloned().unwrap_or_default();
        let is_up = billet_sys::now().abs_diff(traffic.last_handshake) < SESSION;
        // While it is silent, its name is looked up again, and each of its addresses has a turn.
        let mut endpoint = None;
        if let Some(given) = peer.endpoint.as_ref().filter(|_| is_new || !is_up) {
            let all = resolve(given).await;
            endpoint = all.get(turn % all.len().max(1)).copied();
        }
        let keepalive = if peer.endpoint.is_some() { INTERVAL } else { 0 };
        peers
            .insert(peer.public_key, Peer { allowed: peer.allowed_ips.iter().copied().collect(), endpoint, keepalive });
        let path = if is_up { "direct" } else { "none" }.into();
        shown.push(PeerState { name: label.to_string(), path, endpoint: endpoint.or(present.endpoint) });
    }
    device.set_peers(&peers)?;
    status::fine(name, format!("its public key is {}", device.public_key));
    Ok(TunnelState { link: name.into(), public_key: device.public_key.to_string(), peers: shown })
}
