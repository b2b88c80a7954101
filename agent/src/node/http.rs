//! A read-only HTTP server whose connections are bounded in number, size and time.

use std::convert::Infallible;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

const MAX_CONNECTIONS: usize = 32;
const CHUNK: u64 = 128 * 1024;

/// A body that is read as it is sent, so that a large one takes no memory.
pub struct Document {
    pub media_type: String,
    pub size: u64,
    pub reader: Box<dyn Read + Send>,
}

impl Document {
    pub fn new(media_type: &str, bytes: Vec<u8>) -> Self {
        Self { media_type: media_type.into(), size: bytes.len() as u64, reader: Box::new(io::Cursor::new(bytes)) }
    }
}

impl Body for Document {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut std::task::Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let mut chunk = vec![0; usize::try_from(self.size.min(CHUNK)).unwrap_or(0)];
        self.size -= chunk.len() as u64;
        Poll::Ready((!chunk.is_empty()).then(|| self.reader.read_exact(&mut chunk).map(|()| Frame::data(chunk.into()))))
    }
}

/// Answers GET and HEAD with what `find` has for the path.
pub async fn serve(
    address: SocketAddr,
    deadline: Duration,
    find: impl Fn(&Uri) -> Option<Document> + Clone + Send + 'static,
) -> Result<Infallible> {
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    let mut connections: Vec<tokio::task::JoinHandle<_>> = Vec::new();
    loop {
        let (stream, _) = listener.accept().await?;
        // The oldest makes way, so that idle connections cannot lock a reader out.
        connections.retain(|task| !task.is_finished());
        if connections.len() >= MAX_CONNECTIONS {
            connections.remove(0).abort();
        }
        let find = find.clone();
        let handler = hyper::service::service_fn(move |request| std::future::ready(answer(&request, &find)));
        let connection =
            http1::Builder::new().max_buf_size(8192).keep_alive(false).serve_connection(TokioIo::new(stream), handler);
        connections.push(tokio::spawn(tokio::time::timeout(deadline, connection)));
        tokio::task::yield_now().await;
    }
}

fn answer(
    request: &Request<Incoming>,
    find: impl Fn(&Uri) -> Option<Document>,
) -> hyper::http::Result<Response<Document>> {
    let refusal = |status: StatusCode| (status, Document::new("text/plain", format!("{status}\n").into_bytes()));
    let (status, body) = match *request.method() {
        Method::GET | Method::HEAD => {
            find(request.uri()).map_or_else(|| refusal(StatusCode::NOT_FOUND), |found| (StatusCode::OK, found))
        }
        _ => refusal(StatusCode::METHOD_NOT_ALLOWED),
    };
    let response =
        Response::builder().status(status).header(CONTENT_TYPE, &body.media_type).header(CONTENT_LENGTH, body.size);
    response.header(X_CONTENT_TYPE_OPTIONS, "nosniff").body(body)
}
