//! WireGuard: the mesh among the cluster's nodes, and the links that the site declares.

pub mod declared;
mod link;
pub mod mesh;

use std::net::SocketAddr;
use std::time::Duration;

use billet_api::config::HostPort;

/// None if its name does not resolve.
async fn resolve(HostPort(peer, port): &HostPort) -> Vec<SocketAddr> {
    let lookup = tokio::time::timeout(Duration::from_secs(10), tokio::net::lookup_host((peer.to_string(), *port)));
    lookup.await.ok().and_then(Result::ok).into_iter().flatten().collect()
}
