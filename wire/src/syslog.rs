//! A connection to a syslog server over TLS (RFC 5425).

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use billet_api::config::{Certificates, HostPort};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::link::{CONNECT_DEADLINE, Failure, within};
use crate::{LinkError, authority, web};

const GLANCE: Duration = Duration::from_millis(50);

nix::ioctl_read_bad!(unacknowledged, nix::libc::TIOCOUTQ, nix::libc::c_int);

pub struct Syslog(TlsStream<TcpStream>);

impl Syslog {
    pub async fn connect(HostPort(peer, port): &HostPort, authorities: &Certificates) -> Result<Self, LinkError> {
        let open = async {
            let (tls, host) = (TlsConnector::from(Arc::new(authority::client(authorities, None)?)), peer.to_string());
            let stream = TcpStream::connect((&*host, *port)).await?;
            Ok(Self(tls.connect(host.try_into()?, stream).await?))
        };
        within(CONNECT_DEADLINE, open).await
    }

    /// Syslog has no receipts, so this returns when the server's TCP has acknowledged all, and has not hung up.
    pub async fn send(&mut self, messages: &[String]) -> Result<(), LinkError> {
        let frames: String = messages.iter().map(|message| format!("{} {message}", message.len())).collect();
        let send = async {
            self.0.write_all(frames.as_bytes()).await?;
            self.0.flush().await?;
            loop {
                let is_acknowledged = self.unacknowledged()? == 0;
                if let Ok(read) = tokio::time::timeout(GLANCE, self.0.read(&mut [0; 64])).await {
                    read?;
                    return Err("the server has hung up".into());
                } else if is_acknowledged {
                    return Ok(());
                }
            }
        };
        within(web::PATIENCE, send).await
    }

    fn unacknowledged(&self) -> Result<i32, Failure> {
        let mut bytes = 0;
        // SAFETY: the call writes one number.
        unsafe { unacknowledged(self.0.get_ref().0.as_raw_fd(), &mut bytes) }?;
        Ok(bytes)
    }
}
