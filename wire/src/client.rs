//! A host's connection to one enrolment server.

use std::error::Error;
use std::time::Duration;

use billet_api::config::Endpoint;
use billet_api::identity::{PublicKey, SecretKey};
use billet_api::message::{self, Announce, CertificateRequest, ConfigReport, Issued, Provision, Refusal, Welcome};
use billet_api::statement::Statement;
use billet_api::text;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{CONTENT_TYPE, HOST};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::tls;

pub(crate) const CONNECT_DEADLINE: Duration = Duration::from_secs(15);
/// Longer than the server waits for the cluster's signer.
const ANSWER_DEADLINE: Duration = Duration::from_secs(45);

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

/// Runs one step under a deadline.
pub(crate) async fn within<T>(
    deadline: Duration,
    step: impl Future<Output = Result<T, Failure>>,
) -> Result<T, LinkError> {
    let cause = match timeout(deadline, step).await {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error.to_string().replace("unexpected error: ", ""),
        Err(_) => format!("no answer within {} s", deadline.as_secs()),
    };
    Err(LinkError::Unreachable(text::brief(&cause, 300)))
}

pub struct Client {
    sender: SendRequest<Full<Bytes>>,
}

impl Client {
    pub async fn connect(server: &Endpoint, key: &SecretKey, pinned: &[PublicKey]) -> Result<Self, LinkError> {
        within(CONNECT_DEADLINE, async {
            let stream = TcpStream::connect((server.host(), server.port)).await?;
            stream.set_nodelay(true)?;
            let connector = TlsConnector::from(std::sync::Arc::new(tls::client(key, pinned)?));
            let stream = connector.connect(server.host().try_into()?, stream).await?;
            let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
            // This task ends when `sender` is dropped.
            tokio::spawn(connection);
            Ok(Self { sender })
        })
        .await
    }

    pub async fn announce(&mut self, statement: &Statement) -> Result<Welcome, LinkError> {
        self.post(message::ANNOUNCE, &Announce { record: statement.signed.clone() }).await
    }

    pub async fn certificate(&mut self, request: &CertificateRequest) -> Result<Issued, LinkError> {
        self.post(message::CERTIFICATE, request).await
    }

    pub async fn config(&mut self, report: &ConfigReport) -> Result<Provision, LinkError> {
        self.post(message::CONFIG, report).await
    }

    async fn post<T: DeserializeOwned>(&mut self, route: &str, body: &impl Serialize) -> Result<T, LinkError> {
        within(ANSWER_DEADLINE, async {
            let request = hyper::Request::post(route).header(HOST, "billet").header(CONTENT_TYPE, "application/json");
            self.sender.ready().await?;
            let response = self.sender.send_request(request.body(serde_json::to_vec(body)?.into())?).await?;
            let status = response.status();
            let body = Limited::new(response.into_body(), message::MAX_RESPONSE).collect().await?.to_bytes();
            if status.is_success() {
                return Ok(Ok(serde_json::from_slice(&body)?));
            }
            let cause =
                serde_json::from_slice(&body).map_or_else(|_| status.to_string(), |refusal: Refusal| refusal.cause);
            Ok(Err(LinkError::Refused { status: status.as_u16(), cause: text::brief(&cause, 400) }))
        })
        .await?
    }
}
