//! `billet serve`: takes hosts' announcements, and has the cluster sign certificates for the approved ones.

mod gate;
mod http;
mod mirror;
mod service;
mod signer;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use billet_api::identity::PublicKey;
use ipnet::IpNet;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use self::gate::{Gate, Pass};
use self::service::Service;
use crate::{Cluster, key};

/// Connections that have not proved an approved key, and those that have. Together they fit in 1,024 open files.
const MAX_STRANGERS: usize = 256;
const MAX_MEMBERS: usize = 640;
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
const CONNECTION_DEADLINE: Duration = Duration::from_secs(120);

pub struct Settings {
    pub listen: SocketAddr,
    /// How long certificates and tokens last, if the cluster's signer allows that long.
    pub lifetime: Duration,
    /// Further ranges that no serving certificate may name.
    pub reserved: Vec<IpNet>,
}

pub struct Server {
    listener: TcpListener,
    key: PublicKey,
    shared: Arc<Shared>,
}

struct Shared {
    acceptor: TlsAcceptor,
    service: Service,
    strangers: Gate<IpAddr>,
    members: Gate<PublicKey>,
}

impl Server {
    /// Reads the cluster and starts to listen.
    pub async fn start(cluster: Cluster, settings: Settings) -> Result<Self> {
        let key = key::ensure(&cluster).await?;
        let listen = settings.listen;
        let shared = Shared {
            acceptor: Arc::new(billet_wire::tls::server(&key)?).into(),
            service: Service::start(cluster, settings).await?,
            strangers: Gate::new(MAX_STRANGERS),
            members: Gate::new(MAX_MEMBERS),
        };
        let listener = match TcpListener::bind(listen).await {
            // A machine with IPv6 switched off.
            Err(error) if listen.ip().is_unspecified() && error.kind() != std::io::ErrorKind::AddrInUse => {
                TcpListener::bind(("0.0.0.0", listen.port())).await
            }
            result => result,
        };
        let listener = listener.with_context(|| format!("cannot listen on {listen}"))?;
        Ok(Self { listener, key: key.public(), shared: shared.into() })
    }

    pub fn key(&self) -> PublicKey {
        self.key
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    pub async fn run(self) {
        loop {
            match self.listener.accept().await {
                Ok((stream, peer)) => {
                    let source = peer.ip().to_canonical();
                    let (shared, pass) = (self.shared.clone(), self.shared.strangers.enter(source));
                    tokio::spawn(timeout(
                        CONNECTION_DEADLINE,
                        async move { shared.converse(stream, source, pass).await },
                    ));
                    // Whoever that pushed out must close before the next is let in.
                    tokio::task::yield_now().await;
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }
}

impl Shared {
    async fn converse(&self, stream: TcpStream, source: IpAddr, mut pass: Pass) -> Option<()> {
        stream.set_nodelay(true).ok()?;
        let stream = pass.guard(timeout(HANDSHAKE_DEADLINE, self.acceptor.accept(stream))).await?.ok()?.ok()?;
        let key = billet_wire::tls::peer_key(stream.get_ref().1)?;
        if self.service.knows(key) {
            pass = self.members.enter(key);
        }
        pass.guard(http::serve(&self.service, stream, service::Caller { key, source })).await
    }
}
