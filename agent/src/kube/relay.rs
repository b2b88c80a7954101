//! Relays connections from loopback to one of `cluster.api_servers`, and moves on when that one is not ready.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use billet_api::config::Endpoint;
use billet_api::enrol::control_plane::RELAY;
use billet_api::identity::Fingerprint;
use billet_wire::ApiServer;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use crate::model::channel::Output;
use crate::model::status;
use crate::probe::access::ApiAccess;

const COMPONENT: &str = "api server";
/// Twice the one and once the other are well within the 50 s after which the cluster gives a Node up.
const DEADLINE: Duration = Duration::from_secs(10);
const PACE: Duration = Duration::from_secs(5);

pub struct Relay {
    pub api: ApiAccess,
    pub fingerprint: Fingerprint,
}

pub async fn run(component: &Relay) -> Result<Infallible> {
    let mut configs = component.api.config.clone();
    let first = loop {
        if let Some(first) = candidates(component).into_iter().next() {
            break first;
        }
        configs.changed().await;
    };
    let (listener, chosen) = (TcpListener::bind(RELAY).await?, Output::new(first));
    tokio::select! {
        never = relay(&listener, &chosen) => match never {},
        never = choose(component, &chosen) => match never {},
    }
}

/// A control-plane host starts with its own, and the others spread out by their keys.
fn candidates(component: &Relay) -> Vec<Endpoint> {
    let mut all = component.api.config.get().config.cluster.api_servers.clone();
    if component.api.config.get().control_plane().is_none() {
        let spread: usize = component.fingerprint.label().bytes().map(usize::from).sum();
        let turn = spread.checked_rem(all.len()).unwrap_or(0);
        all.rotate_left(turn);
    }
    all
}

/// A connection ends when another server is chosen: a dead one would not end it.
async fn relay(listener: &TcpListener, chosen: &Output<Endpoint>) -> Infallible {
    loop {
        let (mut near, _) = billet_wire::accept(listener).await;
        let mut choices = chosen.input();
        let server = choices.get();
        let copy = async move {
            let mut far = TcpStream::connect((server.host(), server.port)).await?;
            far.set_nodelay(true).and(near.set_nodelay(true))?;
            tokio::io::copy_bidirectional(&mut near, &mut far).await
        };
        tokio::spawn(async move {
            tokio::select! {
                _ = copy => {}
                () = choices.changed() => {}
            }
        });
    }
}

/// While none is ready, the last one stays.
async fn choose(component: &Relay, chosen: &Output<Endpoint>) -> Infallible {
    loop {
        for server in candidates(component) {
            let mut link = None;
            while candidates(component).contains(&server) && is_ready(component, &server, &mut link).await {
                chosen.set(server.clone());
                status::fine(COMPONENT, format!("using {server}"));
                sleep(PACE).await;
            }
        }
        if component.api.as_kubelet().is_some() {
            status::waiting(COMPONENT, "waiting for one of cluster.api_servers to be ready");
        }
        sleep(PACE / 2).await;
    }
}

/// A `link` that has failed gets one more chance, on a new connection.
async fn is_ready(component: &Relay, server: &Endpoint, link: &mut Option<ApiServer>) -> bool {
    for kept in link.take().map(Some).into_iter().chain([None]) {
        let ask = async {
            let mut open = match kept {
                Some(open) => open,
                None => component.api.as_kubelet()?.at(server.clone()).connect().await.ok()?,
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
