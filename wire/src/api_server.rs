//! Reads from the Kubernetes API with a token: a list, or a watch, which is a line per event.

use std::sync::Arc;
use std::time::Duration;

use billet_api::config::{Certificates, Endpoint};
use billet_api::text;
use http_body_util::{BodyExt, Empty};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{AUTHORIZATION, HOST};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;

use crate::client::{CONNECT_DEADLINE, within};
use crate::{LinkError, tls};

/// The longest line: a page of a list, or one event.
const MAX_LINE: usize = 16 << 20;

pub struct ApiServer {
    sender: SendRequest<Empty<Bytes>>,
    authority: String,
    /// The connection's task, which ends with this.
    _task: JoinSet<hyper::Result<()>>,
}

pub struct Lines {
    body: Incoming,
    buffer: Vec<u8>,
}

impl ApiServer {
    pub async fn connect(server: &Endpoint, authorities: &Certificates) -> Result<Self, LinkError> {
        within(CONNECT_DEADLINE, async {
            let stream = TcpStream::connect((server.host(), server.port)).await?;
            let connector = TlsConnector::from(Arc::new(tls::verifying(authorities)?));
            let stream = connector.connect(server.host().try_into()?, stream).await?;
            let ((sender, connection), mut task) = (http1::handshake(TokioIo::new(stream)).await?, JoinSet::new());
            task.spawn(connection);
            Ok(Self { sender, authority: server.to_string().replace("https://", ""), _task: task })
        })
        .await
    }

    pub async fn get(&mut self, path: &str, token: &str) -> Result<Lines, LinkError> {
        let response = within(Duration::from_secs(60), async {
            let request = hyper::Request::get(path)
                .header(HOST, &self.authority)
                .header(AUTHORIZATION, format!("Bearer {token}"));
            self.sender.ready().await?;
            Ok(self.sender.send_request(request.body(Empty::new())?).await?)
        });
        let (head, body) = response.await?.into_parts();
        let mut lines = Lines { body, buffer: Vec::new() };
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
