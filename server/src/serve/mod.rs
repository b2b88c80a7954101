//! `billet serve`: takes hosts' announcements, and has the cluster sign certificates for the approved ones.
//! Operators' commands and rollouts reach hosts through it.

mod files;
mod health;
mod http;
mod limiter;
mod metrics;
pub mod page;
mod patience;
mod router;
mod service;
mod signer;

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::Result;
use billet_api::identity::PublicKey;
use billet_wire::{accept, listen};
use ipnet::IpNet;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use self::limiter::{ConnectionLimiter, Pass};
use self::patience::Patience;
use self::service::{Caller, Service};
use crate::client::Cluster;
use crate::rules::limits::MAX_PENDING;

/// Connections that have not proved an approved key, and those that have. Each host keeps one open.
const MAX_STRANGERS: usize = MAX_PENDING + 256;
const MAX_MEMBERS: usize = 16_000;
const MAX_PER_MEMBER: usize = 8;
/// The open files that the server can come to need.
pub const OPEN_FILES: u64 = (MAX_STRANGERS + MAX_MEMBERS + 256) as u64;
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Settings {
    pub listen: SocketAddr,
    /// Where to answer probes, and give metrics.
    pub health: Option<SocketAddr>,
    /// How long a client certificate and its token last, if the cluster's signer allows that long.
    pub client_lifetime: Duration,
    pub serving_lifetime: Duration,
    /// Further ranges that no serving certificate may name.
    pub reserved: Vec<IpNet>,
    /// A folder of releases to serve.
    pub releases: Option<std::path::PathBuf>,
}

pub struct Server {
    listener: TcpListener,
    shared: Arc<Shared>,
}

struct Shared {
    service: Service,
    strangers: ConnectionLimiter<IpAddr>,
    members: ConnectionLimiter<PublicKey>,
}

impl Server {
    /// Reads the cluster and starts to listen.
    pub async fn start(cluster: Cluster, settings: Settings) -> Result<Self> {
        let (address, ready) = (settings.listen, Arc::new(OnceLock::new()));
        if let Some(address) = settings.health {
            tokio::spawn(health::serve(listen(address).await?, ready.clone()));
        }
        let service = Service::start(cluster, settings).await?;
        let shared = Shared {
            service,
            strangers: ConnectionLimiter::new(MAX_STRANGERS, MAX_STRANGERS),
            members: ConnectionLimiter::new(MAX_MEMBERS, MAX_PER_MEMBER),
        };
        let listener = listen(address).await?;
        Ok(Self { listener, shared: ready.get_or_init(|| shared.into()).clone() })
    }

    pub fn key(&self) -> PublicKey {
        self.shared.service.view.identity.borrow().key
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    pub(crate) fn service(&self) -> &Service {
        &self.shared.service
    }

    /// Never returns.
    pub(crate) async fn run(&self) {
        tokio::join!(self.admit(), self.shared.service.sweep());
    }

    async fn admit(&self) {
        loop {
            let (stream, source) = accept(&self.listener).await;
            let pass = self.shared.strangers.enter(source);
            let shared = self.shared.clone();
            tokio::spawn(async move {
                let patience = Patience::default();
                tokio::select! {
                    _ = shared.converse(stream, source, pass, &patience) => {}
                    () = patience.run_out() => {}
                }
            });
        }
    }
}

impl Shared {
    /// A connection ends when its Host goes, and when the server's key changes, so that the host learns the new one.
    async fn converse(&self, stream: TcpStream, source: IpAddr, mut pass: Pass, patience: &Patience) -> Option<()> {
        stream.set_nodelay(true).ok()?;
        let (view, mut identities) = (&self.service.view, self.service.view.identity.subscribe());
        let identity = identities.borrow_and_update().clone();
        // The handshake, the stream and the talk are boxed, so that each takes up room once, and only while it lasts.
        let handshake = Box::pin(timeout(HANDSHAKE_DEADLINE, identity.acceptor.accept(stream)));
        let stream = Box::new(pass.guard(handshake).await?.ok()?.ok()?);
        let key = billet_wire::tls::peer_key(stream.get_ref().1)?;
        let mut news = view.news.subscribe(key);
        let exported = stream.get_ref().1.export_keying_material([0; 32], billet_wire::tls::BINDING, None).ok()?;
        let (connection, attestation) = (billet_wire::tls::connection(exported, key), Mutex::default());
        let caller = Caller { key, source, connection, attestation, news: news.clone().into(), reply: None.into() };
        let (mut talk, mut is_member) = (Box::pin(http::serve(&self.service, stream, &caller, patience)), false);
        loop {
            match (is_member, view.knows(key)) {
                (false, true) => (pass, is_member) = (self.members.enter(key), true),
                (true, false) => return None,
                _ => {}
            }
            tokio::select! {
                biased;
                changed = news.changed() => changed.ok()?,
                _ = identities.changed() => return None,
                ended = pass.guard(&mut talk) => return ended,
            }
        }
    }
}
