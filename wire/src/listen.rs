//! Listening and accepting, for every TCP server of Billet's.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// On a machine with IPv6 switched off, `[::]` stands for all of its IPv4 addresses.
pub async fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let bound = match TcpListener::bind(address).await {
        Err(error) if address.ip().is_unspecified() && error.kind() != ErrorKind::AddrInUse => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await
        }
        result => result,
    };
    bound.map_err(|error| io::Error::new(error.kind(), format!("cannot listen on {address}: {error}")))
}

/// The next connection and its source. A failure, such as too many open files, passes, so this tries again.
pub async fn accept(listener: &TcpListener) -> (TcpStream, IpAddr) {
    loop {
        // A connection that the last one has pushed out must close before the next is let in.
        tokio::task::yield_now().await;
        match listener.accept().await {
            Ok((stream, peer)) => return (stream, peer.ip().to_canonical()),
            Err(error) => tracing::warn!("cannot accept a connection: {error}"),
        }
        tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
    }
}
