//! A host's connection to one enrolment server.

use std::time::Duration;

use billet_api::config::Endpoint;
use billet_api::identity::{PublicKey, SecretKey};
use billet_api::message::{
    self, Announce, CertificateRequest, ConfigReport, Issued, Keys, Provision, Refusal, Welcome,
};
use billet_api::statement::Statement;
use billet_api::{succession, text};
use hyper::StatusCode;
use hyper::body::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;

use crate::link::{CONNECT_DEADLINE, Failure, Link, within};
use crate::{LinkError, tls};

/// Longer than the server waits for its turn and for the cluster's signer.
const ANSWER_DEADLINE: Duration = Duration::from_secs(50);
/// How often a host asks for a certificate while the server says that others come first.
const TURNS: usize = 50;

pub struct Client {
    link: Link,
    trusted: Vec<PublicKey>,
}

impl Client {
    /// Succeeds only with a server that holds a `pinned` key, or one that succeeds such a key.
    pub async fn connect(server: &Endpoint, key: &SecretKey, pinned: &[PublicKey]) -> Result<Self, LinkError> {
        let stream = within(CONNECT_DEADLINE, async { Ok(TcpStream::connect((server.host(), server.port)).await?) });
        Self::over(stream.await?, server, key, pinned).await
    }

    /// The same, over a connection that is already open.
    pub async fn over(
        stream: TcpStream,
        server: &Endpoint,
        key: &SecretKey,
        pinned: &[PublicKey],
    ) -> Result<Self, LinkError> {
        let link = within(CONNECT_DEADLINE, async { Link::over(stream, server, tls::client(key)?).await }).await?;
        let shown = link.peer_key.ok_or_else(|| Failure::from("the server showed no key"))?;
        let mut client = Self { link, trusted: pinned.into() };
        if !pinned.contains(&shown) {
            // Nothing that an unknown server says is shown or believed, unless a trusted key has signed it.
            let keys: Keys = client.post(message::KEYS, &()).await.unwrap_or_default();
            client.trusted = succession::follow(pinned, &keys.successions).into();
        }
        match client.trusted.contains(&shown) {
            true => Ok(client),
            false => Err(LinkError::Unreachable(format!("the server's key {shown} is not one that this host trusts"))),
        }
    }

    /// The keys to pin from now on.
    pub fn trusted(&self) -> &[PublicKey] {
        &self.trusted
    }

    pub async fn announce(&mut self, statement: &Statement) -> Result<Welcome, LinkError> {
        self.post(message::ANNOUNCE, &Announce { record: statement.signed.clone() }).await
    }

    /// Returns when the server has news since [`Self::announce`], or has held the question long enough.
    pub async fn wait(&mut self) -> Result<(), LinkError> {
        self.send(message::WAIT, b"null".into(), Duration::from_secs(message::HOLD) + CONNECT_DEADLINE).await.map(drop)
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

    pub async fn config(&mut self, report: &ConfigReport) -> Result<Provision, LinkError> {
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
        let cause = serde_json::from_slice(&body).map_or_else(|_| head.status.to_string(), |no: Refusal| no.cause);
        Err(LinkError::Refused { status: head.status.as_u16(), cause: text::brief(&cause, 400) })
    }
}
