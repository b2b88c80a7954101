//! A host's connection to one enrolment server.

use std::time::Duration;

use billet_api::config::{Endpoint, RemoteConfig};
use billet_api::enrol::message::{
    self, Announce, CertificateRequest, Claim, ConfigReport, Issued, Keys, Refusal, Welcome,
};
use billet_api::identity::statement::Statement;
use billet_api::identity::{PublicKey, SecretKey, succession};
use billet_api::ops::{self, Call, Delivery};
use billet_api::release::update;
use billet_api::text;
use billet_api::trust::{self, Challenge, Digest, Evidence};
use hyper::StatusCode;
use hyper::body::Bytes;
use hyper::http::request::Builder;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;

use crate::link::{CONNECT_DEADLINE, Failure, Link, within};
use crate::web::{self, Download, Span};
use crate::{Lines, LinkError, Stream, tls};

/// Longer than the server waits for its turn and for the cluster's signer.
const ANSWER_DEADLINE: Duration = Duration::from_secs(50);
/// Longer than the server keeps any connection.
const LONGEST_ANSWER: Duration = Duration::from_secs(1260);
/// How often a host asks for a certificate while the server says that others come first.
const TURNS: usize = 50;

/// Why there is no connection to the enrolment server.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("{0}")]
    NoRoute(String),
    #[error("the server's key {0} is not one that this host trusts")]
    UnknownKey(Box<PublicKey>),
    #[error(transparent)]
    Link(#[from] LinkError),
}

impl From<ConnectError> for LinkError {
    fn from(error: ConnectError) -> Self {
        match error {
            ConnectError::Link(error) => error,
            ConnectError::NoRoute(_) | ConnectError::UnknownKey(_) => Self::Unreachable(error.to_string()),
        }
    }
}

pub struct Client {
    link: Link,
    trusted: Vec<PublicKey>,
}

impl Client {
    /// Succeeds only with a server that holds a `pinned` key, or one that succeeds such a key.
    pub async fn connect(server: &Endpoint, key: &SecretKey, pinned: &[PublicKey]) -> Result<Self, ConnectError> {
        let connect = async { Ok(TcpStream::connect((server.host(), server.port)).await) };
        match within(CONNECT_DEADLINE, connect).await? {
            Ok(stream) => Self::over(stream, server, key, pinned).await,
            Err(error) if error.kind() == std::io::ErrorKind::NetworkUnreachable => {
                Err(ConnectError::NoRoute(error.to_string()))
            }
            Err(error) => Err(LinkError::from(Failure::from(error)).into()),
        }
    }

    /// The same, over a connection that is already open.
    pub async fn over(
        stream: TcpStream,
        server: &Endpoint,
        key: &SecretKey,
        pinned: &[PublicKey],
    ) -> Result<Self, ConnectError> {
        let link = within(CONNECT_DEADLINE, async { Link::over(stream, server, tls::client(key)?).await }).await?;
        let shown = link.peer_key.ok_or_else(|| LinkError::Unreachable("the server showed no key".into()))?;
        let mut client = Self { link, trusted: pinned.into() };
        if !pinned.contains(&shown) {
            // Nothing that an unknown server says is shown or believed, unless a trusted key has signed it.
            let keys: Keys = client.post(message::KEYS, &()).await.unwrap_or_default();
            client.trusted = succession::follow(pinned, &keys.successions).into();
        }
        if !client.trusted.contains(&shown) {
            return Err(ConnectError::UnknownKey(shown.into()));
        }
        Ok(client)
    }

    pub fn local_address(&self) -> std::net::SocketAddr {
        self.link.local
    }

    /// The keys to pin from now on.
    pub fn trusted(&self) -> &[PublicKey] {
        &self.trusted
    }

    pub async fn announce(&mut self, statement: &Statement) -> Result<Welcome, LinkError> {
        self.announce_with(&statement.signed.clone().into()).await
    }

    pub async fn announce_with(&mut self, announce: &Announce) -> Result<Welcome, LinkError> {
        self.post(message::ANNOUNCE, announce).await
    }

    /// A file in the server's folder of releases. It can be read for as long as this connection is kept.
    pub async fn file(&mut self, path: &str, span: Span) -> Result<Download, LinkError> {
        let request = web::request(&format!("{}{path}", update::FILES), span);
        self.download(request, Vec::new().into(), web::PATIENCE, span).await
    }

    /// Posts a body of any size, and gives the answer as it comes. The `deadline` is for its beginning.
    pub async fn transfer(&mut self, route: &str, body: Stream, deadline: Duration) -> Result<Download, LinkError> {
        self.download(hyper::Request::post(route), body, deadline, web::WHOLE).await
    }

    async fn download(
        &mut self,
        request: Builder,
        body: Stream,
        deadline: Duration,
        span: Span,
    ) -> Result<Download, LinkError> {
        let response = within(deadline, self.link.send(request, body)).await?;
        if response.status().is_success() {
            return Download::of(response, span);
        }
        let (status, mut lines) = (response.status(), Lines::of(response.into_body()));
        Err(refusal(status, &lines.next(CONNECT_DEADLINE).await?.unwrap_or_default()))
    }

    /// Returns when the server has news since [`Self::announce`], or has held the question long enough. If the news
    /// is a command, this connection is the one for its answer.
    pub async fn wait(&mut self) -> Result<Option<Delivery>, LinkError> {
        let deadline = Duration::from_secs(message::HOLD) + CONNECT_DEADLINE;
        Ok(serde_json::from_slice(&self.send(message::WAIT, b"null".into(), deadline).await?).map_err(Failure::from)?)
    }

    /// Returns when the operator has had the whole answer, or has gone.
    pub async fn answer(mut self, answer: Result<Stream, String>) -> Result<(), LinkError> {
        let route = if answer.is_ok() { ops::ANSWER } else { ops::DECLINE };
        let body = answer.unwrap_or_else(|cause| serde_json::to_vec(&Refusal { cause }).unwrap_or_default().into());
        within(LONGEST_ANSWER, self.link.send(hyper::Request::post(route), body)).await.map(drop)
    }

    /// For an operator. The answer can be read for as long as this connection is kept.
    pub async fn call(&mut self, call: &Call) -> Result<Lines, LinkError> {
        let json = serde_json::to_vec(call).map_err(Failure::from)?;
        let response = within(ANSWER_DEADLINE, self.link.send(hyper::Request::post(ops::CALL), json)).await?;
        let (status, mut lines) = (response.status(), Lines::of(response.into_body()));
        match status {
            StatusCode::OK => Ok(lines),
            _ => Err(refusal(status, &lines.next(CONNECT_DEADLINE).await?.unwrap_or_default())),
        }
    }

    pub async fn certificate(&mut self, request: &CertificateRequest) -> Result<Issued, LinkError> {
        let mut turns = 1..TURNS;
        loop {
            match self.post(message::CERTIFICATE, request).await {
                Err(LinkError::Refused { status: 202, .. }) if turns.next().is_some() => {}
                result => return result,
            }
        }
    }

    /// Also returns what the quote must be bound to.
    pub async fn challenge(
        &mut self,
        statement: &Statement,
        key: trust::Bytes,
    ) -> Result<(Challenge, Digest), LinkError> {
        let claim = Claim { record: statement.signed.clone(), attestation_key: key };
        Ok((self.post(trust::CHALLENGE, &claim).await?, tls::connection(self.link.exported, statement.key)))
    }

    pub async fn attest(&mut self, evidence: &Evidence) -> Result<(), LinkError> {
        self.post(trust::ATTEST, evidence).await
    }

    pub async fn config(&mut self, report: &ConfigReport) -> Result<RemoteConfig, LinkError> {
        self.post(message::CONFIG, report).await
    }

    async fn post<T: DeserializeOwned>(&mut self, route: &str, body: &impl Serialize) -> Result<T, LinkError> {
        let answer = self.send(route, serde_json::to_vec(body).map_err(Failure::from)?, ANSWER_DEADLINE).await?;
        Ok(serde_json::from_slice(&answer).map_err(Failure::from)?)
    }

    async fn send(&mut self, route: &str, json: Vec<u8>, deadline: Duration) -> Result<Bytes, LinkError> {
        let (head, body) = self.link.exchange(hyper::Request::post(route), json, deadline).await?.into_parts();
        if head.status == StatusCode::OK {
            return Ok(body);
        }
        Err(refusal(head.status, &body))
    }
}

fn refusal(status: StatusCode, body: &[u8]) -> LinkError {
    let cause = serde_json::from_slice(body).map_or_else(|_| status.to_string(), |no: Refusal| no.cause);
    LinkError::Refused { status: status.as_u16(), cause: text::brief(&cause, 400) }
}
