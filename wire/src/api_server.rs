//! The little that a host needs of the Kubernetes API: a list, a watch, which is a line per event, a new object and a
//! patch.

use std::time::Duration;

use billet_api::config::{Certificates, Endpoint};
use billet_api::text;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE};
use hyper::http::request::Builder;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

use crate::link::{CONNECT_DEADLINE, Link, within};
use crate::{LinkError, authority};

/// The longest line: a page of a list, or one event.
const MAX_LINE: usize = 16 << 20;

/// A watch can be silent for minutes. So long it would go unnoticed that a NAT on the way has got another address.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(15)).with_interval(Duration::from_secs(5)).with_retries(4);

/// How a reader says who it is.
#[derive(Clone, PartialEq, Eq)]
pub enum Proof {
    Token(String),
    /// With its key, in PEM.
    Certificate(String),
}

pub struct ApiServer {
    link: Link,
    proof: Proof,
}

pub struct Lines {
    body: Incoming,
    buffer: Vec<u8>,
}

impl ApiServer {
    pub async fn connect(server: &Endpoint, authorities: &Certificates, proof: &Proof) -> Result<Self, LinkError> {
        let own = if let Proof::Certificate(pem) = proof { Some(pem.as_str()) } else { None };
        let tls = authority::client(authorities, own)?;
        let open = async {
            let stream = TcpStream::connect((server.host(), server.port)).await?;
            SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
            Link::over(stream, server, tls).await
        };
        Ok(Self { link: within(CONNECT_DEADLINE, open).await?, proof: proof.clone() })
    }

    pub async fn get(&mut self, path: &str) -> Result<Lines, LinkError> {
        self.send(hyper::Request::get(path), Vec::new()).await
    }

    pub async fn create(&mut self, path: &str, json: Vec<u8>) -> Result<(), LinkError> {
        self.write(hyper::Request::post(path).header(CONTENT_TYPE, "application/json"), json).await
    }

    /// A strategic merge patch.
    pub async fn patch(&mut self, path: &str, json: Vec<u8>) -> Result<(), LinkError> {
        let request = hyper::Request::patch(path).header(CONTENT_TYPE, "application/strategic-merge-patch+json");
        self.write(request, json).await
    }

    async fn write(&mut self, request: Builder, json: Vec<u8>) -> Result<(), LinkError> {
        let mut answer = self.send(request, json).await?;
        // An answer that is left unread would close the connection.
        while answer.next(CONNECT_DEADLINE).await?.is_some() {}
        Ok(())
    }

    async fn send(&mut self, mut request: Builder, body: Vec<u8>) -> Result<Lines, LinkError> {
        if let Proof::Token(token) = &self.proof {
            request = request.header(AUTHORIZATION, format!("Bearer {token}"));
        }
        let (head, body) = within(Duration::from_secs(60), self.link.send(request, body)).await?.into_parts();
        let mut lines = Lines::of(body);
        if head.status.is_success() {
            return Ok(lines);
        }
        let status: Option<serde_json::Value> =
            lines.next(CONNECT_DEADLINE).await?.and_then(|line| serde_json::from_slice(&line).ok());
        let cause = status.as_ref().and_then(|status| status["message"].as_str()).unwrap_or(head.status.as_str());
        Err(LinkError::Refused { status: head.status.as_u16(), cause: text::brief(cause, 300) })
    }
}

impl Lines {
    pub(crate) fn of(body: Incoming) -> Self {
        Self { body, buffer: Vec::new() }
    }

    /// `None` at the end.
    pub async fn next(&mut self, deadline: Duration) -> Result<Option<Vec<u8>>, LinkError> {
        within(deadline, async {
            let mut searched = 0;
            loop {
                if let Some(end) = self.buffer[searched..].iter().position(|byte| *byte == b'\n') {
                    let rest = self.buffer.split_off(searched + end + 1);
                    return Ok(Some(std::mem::replace(&mut self.buffer, rest)));
                } else if self.buffer.len() > MAX_LINE {
                    return Err(format!("an answer is longer than {} MiB", MAX_LINE >> 20).into());
                }
                searched = self.buffer.len();
                match self.body.frame().await.transpose()? {
                    Some(frame) => self.buffer.extend_from_slice(&frame.into_data().unwrap_or_default()),
                    None => return Ok(Some(std::mem::take(&mut self.buffer)).filter(|rest| !rest.is_empty())),
                }
            }
        })
        .await
    }
}
