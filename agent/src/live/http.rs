//! Fetches over plain HTTP. Nothing that arrives is secret, and the root is checked by its hash.

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use billet_api::input::MAX_FILE;
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::{HOST, LOCATION, RANGE};
use hyper::{Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::timeout;

/// How long a server may be silent.
const PATIENCE: Duration = Duration::from_secs(20);
const MAX_REDIRECTS: usize = 5;

async fn get(url: &str, from: u64) -> Result<Response<Incoming>> {
    let mut uri: Uri = url.parse()?;
    for _ in 0..=MAX_REDIRECTS {
        let authority = uri.authority().filter(|_| uri.scheme_str() == Some("http"));
        let authority = authority.with_context(|| format!("it leads to {uri}, which is not http://"))?.clone();
        let exchange = async {
            let address = (authority.host().trim_matches(['[', ']']).to_owned(), authority.port_u16().unwrap_or(80));
            let stream = TokioIo::new(TcpStream::connect(address).await?);
            let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
            tokio::spawn(connection);
            let request = Request::get(uri.path_and_query().map_or("/", |path| path.as_str()));
            let request = if from > 0 { request.header(RANGE, format!("bytes={from}-")) } else { request };
            anyhow::Ok(
                sender.send_request(request.header(HOST, authority.as_str()).body(Full::<Bytes>::default())?).await?,
            )
        };
        let response = timeout(PATIENCE, exchange).await.ok().context("the server does not answer")??;
        uri = match response.headers().get(LOCATION).filter(|_| response.status().is_redirection()) {
            Some(path) if path.as_bytes().starts_with(b"/") => {
                format!("http://{authority}{}", path.to_str()?).parse()?
            }
            Some(location) => location.to_str()?.parse()?,
            None => return Ok(response),
        };
    }
    bail!("it is redirected more than {MAX_REDIRECTS} times")
}

/// Writes the body out, and stops once that is more than `limit`. Returns how much it was.
async fn receive(mut body: Incoming, limit: u64, target: &mut dyn Write) -> Result<u64> {
    let mut length = 0;
    while length <= limit
        && let Some(frame) = timeout(PATIENCE, body.frame()).await.ok().context("the server has gone silent")?
    {
        let bytes = frame.context("the transfer broke off")?.into_data().unwrap_or_default();
        target.write_all(&bytes).context("it does not fit in memory")?;
        length += bytes.len() as u64;
    }
    Ok(length)
}

/// A config, to just past the size limit. Only a server that says so plainly has none.
pub async fn small(url: &str) -> Result<Option<Vec<u8>>> {
    let attempt = async {
        let (response, mut bytes) = (get(url, 0).await?, Vec::new());
        match response.status() {
            StatusCode::OK => receive(response.into_body(), MAX_FILE as u64, &mut bytes).await.map(|_| Some(bytes)),
            StatusCode::NOT_FOUND | StatusCode::GONE => Ok(None),
            status => bail!("the server answers {status}"),
        }
    };
    attempt.await.with_context(|| url.to_owned())
}

/// Appends what `file` lacks of `size` bytes.
pub async fn resume(url: &str, size: u64, file: &mut File) -> Result<()> {
    let response = get(url, file.metadata()?.len()).await?;
    match response.status() {
        StatusCode::PARTIAL_CONTENT => {}
        StatusCode::OK => file.set_len(0)?,
        status => bail!("the server answers {status}"),
    }
    let missing = size - file.metadata()?.len();
    ensure!(receive(response.into_body(), missing, file).await? >= missing, "the file is cut short");
    Ok(())
}
