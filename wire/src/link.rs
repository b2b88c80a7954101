//! One HTTPS connection, with a deadline on every step.

use std::error::Error;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use billet_api::config::Endpoint;
use billet_api::identity::PublicKey;
use billet_api::text;
use http_body_util::{BodyExt, Limited};
use hyper::Response;
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{CONTENT_TYPE, HOST};
use hyper::http::request::Builder;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::{Stream, tls};

pub(crate) const CONNECT_DEADLINE: Duration = Duration::from_secs(15);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum LinkError {
    /// There was no usable answer.
    #[error("{0}")]
    Unreachable(String),
    /// The server answered, and said no.
    #[error("the server refused: {cause}")]
    Refused { status: u16, cause: String },
}

pub(crate) type Failure = Box<dyn Error + Send + Sync>;

impl From<Failure> for LinkError {
    fn from(error: Failure) -> Self {
        Self::Unreachable(text::brief(&error.to_string().replace("unexpected error: ", ""), 300))
    }
}

/// Runs one step under a deadline.
pub(crate) async fn within<T>(
    deadline: Duration,
    step: impl Future<Output = Result<T, Failure>>,
) -> Result<T, LinkError> {
    let late = |_| Err(format!("no answer within {} s", deadline.as_secs()).into());
    Ok(timeout(deadline, step).await.unwrap_or_else(late)?)
}

pub(crate) struct Link {
    sender: SendRequest<Stream>,
    authority: String,
    /// This end's address.
    pub local: SocketAddr,
    /// The bare key that the server has proved, if it showed one.
    pub peer_key: Option<PublicKey>,
    /// What only the two ends of this connection know.
    pub exported: [u8; 32],
    /// The connection's task, which ends with this.
    _task: JoinSet<hyper::Result<()>>,
}

impl Link {
    /// With an `address`, the server's name is not looked up.
    pub async fn open(server: &Endpoint, address: Option<IpAddr>, tls: ClientConfig) -> Result<Self, LinkError> {
        within(CONNECT_DEADLINE, async {
            let host = address.map_or_else(|| server.host(), |address| address.to_string());
            Self::over(TcpStream::connect((host, server.port)).await?, server, tls).await
        })
        .await
    }

    pub async fn over(stream: TcpStream, server: &Endpoint, tls: ClientConfig) -> Result<Self, Failure> {
        stream.set_nodelay(true)?;
        let local = stream.local_addr()?;
        let stream = TlsConnector::from(std::sync::Arc::new(tls)).connect(server.host().try_into()?, stream).await?;
        let peer_key = tls::peer_key(stream.get_ref().1);
        let exported = stream.get_ref().1.export_keying_material([0; 32], tls::BINDING, None)?;
        let stream: Box<dyn Pipe> = Box::new(stream);
        let ((sender, connection), mut task) = (http1::handshake(TokioIo::new(stream)).await?, JoinSet::new());
        task.spawn(connection);
        Ok(Self {
            sender,
            authority: server.to_string().replace("https://", ""),
            local,
            peer_key,
            exported,
            _task: task,
        })
    }

    pub async fn send(&mut self, request: Builder, body: impl Into<Stream>) -> Result<Response<Incoming>, Failure> {
        self.sender.ready().await?;
        Ok(self.sender.send_request(request.header(HOST, &self.authority).body(body.into())?).await?)
    }

    /// Sends JSON, and reads the whole answer.
    pub async fn exchange(
        &mut self,
        request: Builder,
        json: Vec<u8>,
        deadline: Duration,
    ) -> Result<Response<Bytes>, LinkError> {
        within(deadline, async {
            let (head, body) = self.send(request.header(CONTENT_TYPE, "application/json"), json).await?.into_parts();
            Ok(Response::from_parts(
                head,
                Limited::new(body, billet_api::config::MAX_RESPONSE).collect().await?.to_bytes(),
            ))
        })
        .await
    }
}

/// A connection with TLS or without. One type for both keeps a second HTTP client out of the agent.
pub(crate) trait Pipe: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Pipe for T {}
