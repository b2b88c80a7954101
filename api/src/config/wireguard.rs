//! The `[mesh]` table, and the WireGuard links that a site declares.

use std::collections::BTreeMap;

use ipnet::IpNet;
use serde::Deserialize;

use super::fault::{Fault, require, within_limit};
use super::value::cidrs;
use super::{Cni, Config, HostPort, Peer};
use crate::mesh::{LINK, WireGuardKey};
use crate::name::HostName;

const MAX_LINKS: usize = 16;
const MAX_PEERS: usize = 256;
const MAX_RANGES: usize = 256;
/// WireGuard's own, and the headers of UDP and IPv6.
const OVERHEAD: u32 = 80;
/// The least that IPv6 works with.
const MIN_MTU: u32 = 1280;

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Mesh {
    pub enabled: bool,
    /// The UDP port that the host listens on.
    pub port: u16,
    /// Where a router forwards that port from, if no peer would see it.
    pub endpoint: Option<HostPort>,
    pub mtu: Option<u32>,
}

impl Default for Mesh {
    fn default() -> Self {
        Self { enabled: false, port: 51820, endpoint: None, mtu: None }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct WireGuardLink {
    #[serde(deserialize_with = "cidrs")]
    #[cfg_attr(feature = "schema", schemars(with = "Vec<String>"))]
    pub addresses: Vec<IpNet>,
    /// Unset leaves the choice to the kernel, which suits a host that only calls out.
    pub port: Option<u16>,
    pub mtu: Option<u32>,
    pub peers: BTreeMap<HostName, WireGuardPeer>,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct WireGuardPeer {
    pub public_key: WireGuardKey,
    pub endpoint: Option<HostPort>,
    /// What is routed to it, and what it may send from.
    #[serde(deserialize_with = "cidrs")]
    #[cfg_attr(feature = "schema", schemars(with = "Vec<String>"))]
    pub allowed_ips: Vec<IpNet>,
}

/// What fits in a tunnel over a link with this MTU. The way between two sites is not taken to have more than 1500.
pub fn tunnel_mtu(given: Option<u32>, link: Option<u32>) -> u32 {
    given.unwrap_or(link.unwrap_or(1500).min(1500).saturating_sub(OVERHEAD)).max(MIN_MTU)
}

fn check_mtu(field: String, mtu: Option<u32>) -> Result<(), Fault> {
    require(mtu.is_none_or(|mtu| (MIN_MTU..=65_000).contains(&mtu)), field, || {
        format!("must be from {MIN_MTU} to 65000")
    })
}

impl Config {
    pub(super) fn check_wireguard(&self) -> Result<(), Fault> {
        let (mesh, cluster) = (&self.mesh, &self.cluster);
        require(mesh.port > 0, "mesh.port", || "must be from 1 to 65535".into())?;
        check_mtu("mesh.mtu".into(), mesh.mtu)?;
        require(!mesh.enabled || cluster.cni == Cni::Builtin, "mesh.enabled", || {
            "the mesh carries the built-in network, and cluster.cni is \"none\"".into()
        })?;
        require(!mesh.enabled || !cluster.cloud_controller, "mesh.enabled", || {
            "the mesh chooses the node's addresses, and so does cluster.cloud_controller".into()
        })?;
        within_limit("network.wireguard", self.network.wireguard.len(), MAX_LINKS)?;
        let others = self.network.declared();
        let (mut ports, mut routed) = (Vec::from_iter(mesh.enabled.then_some(mesh.port)), Vec::new());
        for (name, link) in &self.network.wireguard {
            let (field, name) = (format!("network.wireguard.{name}"), name.to_string());
            require(name != LINK && others.iter().all(|other| other.name != name), &field, || {
                "another link has this name".into()
            })?;
            let is_free = link.port.is_none_or(|port| port > 0 && !ports.contains(&port));
            require(is_free, format!("{field}.port"), || {
                "this is 0, or the port of the mesh or of another link".into()
            })?;
            ports.extend(link.port);
            check_mtu(format!("{field}.mtu"), link.mtu)?;
            within_limit(&format!("{field}.addresses"), link.addresses.len(), MAX_RANGES)?;
            within_limit(&format!("{field}.peers"), link.peers.len(), MAX_PEERS)?;
            for (label, peer) in &link.peers {
                let field = format!("{field}.peers.{label}");
                let twin =
                    link.peers.iter().find(|(other, theirs)| *other < label && theirs.public_key == peer.public_key);
                require(twin.is_none(), format!("{field}.public_key"), || "another peer has this key".into())?;
                within_limit(&format!("{field}.allowed_ips"), peer.allowed_ips.len(), MAX_RANGES)?;
                for (index, range) in peer.allowed_ips.iter().enumerate() {
                    self.check_allowed(range, peer, &routed)
                        .map_err(|cause| (format!("{field}.allowed_ips[{index}]"), cause))?;
                    routed.push(*range);
                }
            }
        }
        Ok(())
    }

    fn check_allowed(&self, range: &IpNet, peer: &WireGuardPeer, routed: &[IpNet]) -> Result<(), String> {
        let mut of_cluster = self.cluster.pod_cidrs.iter().chain(&self.cluster.service_cidrs);
        if *range != range.trunc() {
            Err(format!("{range} has host bits set: {}?", range.trunc()))
        } else if range.prefix_len() == 0
            || matches!(&peer.endpoint, Some(HostPort(Peer::Ip(ip), _)) if range.contains(ip))
        {
            Err(format!("{range} would lead the tunnel's own packets into it; list the ranges behind the peer"))
        } else if routed.contains(range) {
            Err(format!("{range} is already routed to a peer"))
        } else if let Some(own) = of_cluster.find(|own| own.prefix_len() > 0 && own.contains(range)) {
            Err(format!("{range} lies in the pod or service range {own}"))
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::config::Source;

    #[test]
    fn a_tunnel_that_cannot_work_is_refused() {
        let key = format!("{}=", "A".repeat(43));
        let peer = |rest: &str| format!("[network.wireguard.vpn.peers.hq]\npublic_key = '{key}'\n{rest}");
        for (text, fault) in [
            (peer("endpoint = '[2001:db8::1]:443'\nallowed_ips = ['10.8.0.0/24']"), ""),
            (peer("endpoint = 'vpn.example.com'\nallowed_ips = []"), "HOST:PORT"),
            (peer("allowed_ips = ['0.0.0.0/0']"), "own packets"),
            (peer("endpoint = '10.8.0.1:5'\nallowed_ips = ['10.8.0.0/24']"), "own packets"),
            (peer("allowed_ips = ['10.8.0.0/24', '10.8.0.0/24']"), "already routed"),
            (peer("allowed_ips = []").replace("AA=", "="), "44 characters"),
            ("mesh.enabled = true\nnetwork.wireguard.vpn.port = 51820".into(), "port of the mesh"),
            ("mesh.enabled = true\ncluster.cni = 'none'".into(), "built-in network"),
            ("mesh.mtu = 1000".into(), "from 1280"),
        ] {
            let cause = Source::parse("f", format!("version = 1\n{text}").as_bytes()).err().map(|error| error.cause);
            assert!(
                cause.as_ref().map_or(fault.is_empty(), |cause| !fault.is_empty() && cause.contains(fault)),
                "{text}: {cause:?}"
            );
        }
    }

    #[test]
    fn the_mtu_leaves_room_for_the_headers() {
        assert_eq!(
            [None, Some(9000), Some(1492), Some(1300)].map(|link| super::tunnel_mtu(None, link)),
            [1420, 1420, 1412, 1280]
        );
    }
}
