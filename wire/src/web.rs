//! Talks to any web server. Whoever fetches a file checks it by hash or signature.

use std::time::Duration;

use billet_api::config::Certificates;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper::header::{CONTENT_TYPE, HOST, LOCATION, RANGE};
use hyper::http::request::Builder;
use hyper::http::uri::Authority;
use hyper::{Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::link::{Failure, Pipe, within};
use crate::{LinkError, Stream, authority};

/// How long a server may be silent.
pub(crate) const PATIENCE: Duration = Duration::from_secs(20);
const MAX_REDIRECTS: usize = 5;

/// From a first byte to the one after the last, or to the end.
pub type Span = (u64, Option<u64>);
pub const WHOLE: Span = (0, None);

/// A file, or part of one, as it arrives.
pub struct Download {
    body: Incoming,
    /// Where in the file the next byte is. A server that knows no ranges starts at 0, whatever was asked for.
    pub position: u64,
    /// Whether it goes on to the end of the file, though less may have been asked for.
    pub is_whole: bool,
    buffer: Vec<u8>,
}

pub(crate) fn request(path: &str, span: Span) -> Builder {
    let last = span.1.map(|end| end.saturating_sub(1).to_string()).unwrap_or_default();
    if span == WHOLE {
        Request::get(path)
    } else {
        Request::get(path).header(RANGE, format!("bytes={}-{last}", span.0))
    }
}

/// Follows redirections. Without `authorities`, https:// is refused.
pub async fn get(url: &str, span: Span, authorities: Option<&Certificates>) -> Result<Download, LinkError> {
    let mut url = url.to_owned();
    for _ in 0..=MAX_REDIRECTS {
        let uri: Uri = url.parse().map_err(Failure::from)?;
        let response =
            within(PATIENCE, ask(&uri, request(path_of(&uri), span), Vec::new(), authorities)).await.map_err(
                |error| LinkError::Unreachable(error.to_string().replace("cluster.ca", "trust.ca, or a public one")),
            )?;
        let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
        url = match location.map(|location| location.to_str()).transpose().map_err(Failure::from)? {
            Some(path) if path.starts_with('/') => url.splitn(4, '/').take(3).collect::<Vec<&str>>().join("/") + path,
            Some(location) => location.into(),
            None => return Download::of(response, span),
        };
    }
    Err(LinkError::Unreachable(format!("it is redirected more than {MAX_REDIRECTS} times")))
}

/// Posts JSON, and follows no redirection.
pub async fn post(url: &str, json: Vec<u8>, authorities: Option<&Certificates>) -> Result<(), LinkError> {
    let uri: Uri = url.parse().map_err(Failure::from)?;
    let request = Request::post(path_of(&uri)).header(CONTENT_TYPE, "application/json");
    Download::of(within(PATIENCE, ask(&uri, request, json, authorities)).await?, WHOLE).map(drop)
}

fn path_of(uri: &Uri) -> &str {
    uri.path_and_query().map_or("/", |path| path.as_str())
}

async fn ask(
    uri: &Uri,
    request: Builder,
    body: Vec<u8>,
    authorities: Option<&Certificates>,
) -> Result<Response<Incoming>, Failure> {
    let (place, tls) = match (uri.authority(), uri.scheme_str(), authorities) {
        (Some(place), Some("http"), _) => (place, None),
        (Some(place), Some("https"), Some(authorities)) => (place, Some(authority::client(authorities, None)?)),
        _ => return Err(format!("it leads to {uri}, which is not http://").into()),
    };
    send(place, tls, request.header(HOST, place.as_str()), body).await
}

/// Sends a request on a connection of its own.
pub(crate) async fn send(
    place: &Authority,
    tls: Option<ClientConfig>,
    request: Builder,
    body: Vec<u8>,
) -> Result<Response<Incoming>, Failure> {
    let host = place.host().trim_matches(['[', ']']).to_owned();
    let port = place.port_u16().unwrap_or(if tls.is_some() { 443 } else { 80 });
    let stream = TcpStream::connect((host.clone(), port)).await?;
    let stream: Box<dyn Pipe> = match tls {
        Some(tls) => Box::new(TlsConnector::from(std::sync::Arc::new(tls)).connect(host.try_into()?, stream).await?),
        None => Box::new(stream),
    };
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender.send_request(request.body(Stream::from(body))?).await?)
}

impl Download {
    pub(crate) fn of(response: Response<Incoming>, span: Span) -> Result<Self, LinkError> {
        let (status, is_whole) = (response.status(), response.status() != StatusCode::PARTIAL_CONTENT);
        if !status.is_success() {
            return Err(LinkError::Refused { status: status.as_u16(), cause: status.to_string() });
        }
        let position = if is_whole { 0 } else { span.0 };
        Ok(Self { body: response.into_body(), position, is_whole, buffer: Vec::new() })
    }

    /// The next `length` bytes, or fewer at the end.
    pub async fn take(&mut self, length: usize) -> Result<Vec<u8>, LinkError> {
        while self.buffer.len() < length
            && let Some(frame) = within(PATIENCE, async { Ok(self.body.frame().await.transpose()?) }).await?
        {
            self.buffer.extend_from_slice(&frame.into_data().unwrap_or_default());
        }
        let bytes: Vec<u8> = self.buffer.drain(..length.min(self.buffer.len())).collect();
        self.position += bytes.len() as u64;
        Ok(bytes)
    }
}
