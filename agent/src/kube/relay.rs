//! Relays connections from loopback to one of `cluster.api_servers`, and moves on when that one is not ready.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use billet_api::config::Endpoint;
use billet_api::control_plane::RELAY;
use billet_wire::ApiServer;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch::Sender;
use tokio::time::{sleep, timeout};

use super::watch::Access;
use crate::node::{Node, status, update};

const PART: &str = "api server";
/// Twice the one and once the other are well within the 50 s after which the cluster gives a Node up.
const DEADLINE: Duration = Duration::from_secs(10);
const PACE: Duration = Duration::from_secs(5);

pub async fn run(node: &Node) -> Result<Infallible> {
    let (mut configs, mut enrolments) = (node.site_config.subscribe(), node.enrolment.subscribe());
    let first = loop {
        if let Some(first) = candidates(node).into_iter().next() {
            break first;
        }
        tokio::select! {
            changed = configs.changed() => changed?,
            changed = enrolments.changed() => changed?,
        }
    };
    let (listener, chosen) = (TcpListener::bind(RELAY).await?, Sender::new(first));
    tokio::select! {
        failed = relay(&listener, &chosen) => failed,
        never = choose(node, &chosen) => match never {},
    }
}

/// A control-plane host starts with its own, and the others spread out by their keys.
fn candidates(node: &Node) -> Vec<Endpoint> {
    let mut all = node.config().cluster.api_servers;
    if node.control_plane().is_none() {
        let spread: usize = node.key.fingerprint().label().bytes().map(usize::from).sum();
        let turn = spread.checked_rem(all.len()).unwrap_or(0);
        all.rotate_left(turn);
    }
    all
}

/// A connection ends when another server is chosen: a dead one would not end it.
async fn relay(listener: &TcpListener, chosen: &Sender<Endpoint>) -> Result<Infallible> {
    loop {
        let ((mut near, _), mut choices) = (listener.accept().await?, chosen.subscribe());
        let server = choices.borrow().clone();
        let copy = async move {
            let mut far = TcpStream::connect((server.host(), server.port)).await?;
            far.set_nodelay(true).and(near.set_nodelay(true))?;
            tokio::io::copy_bidirectional(&mut near, &mut far).await
        };
        tokio::spawn(async move {
            tokio::select! {
                _ = copy => {}
                _ = choices.changed() => {}
            }
        });
    }
}

/// While none is ready, the last one stays.
async fn choose(node: &Node, chosen: &Sender<Endpoint>) -> Infallible {
    loop {
        for server in candidates(node) {
            let mut link = None;
            while candidates(node).contains(&server) && is_ready(node, &server, &mut link).await {
                update(chosen, server.clone());
                status::fine(PART, format!("using {server}"));
                sleep(PACE).await;
            }
        }
        if Access::as_kubelet(node).is_some() {
            status::waiting(PART, "waiting for one of cluster.api_servers to be ready");
        }
        sleep(PACE / 2).await;
    }
}

/// A `link` that has failed gets one more chance, on a new connection.
async fn is_ready(node: &Node, server: &Endpoint, link: &mut Option<ApiServer>) -> bool {
    for kept in link.take().map(Some).into_iter().chain([None]) {
        let ask = async {
            let mut open = match kept {
                Some(open) => open,
                None => Access::as_kubelet(node)?.at(server.clone()).connect().await.ok()?,
            };
            open.get("/readyz").await.ok()?.next(DEADLINE).await.ok().map(|_| open)
        };
        *link = timeout(DEADLINE, ask).await.ok().flatten();
        if link.is_some() {
            break;
        }
    }
    link.is_some()
}
