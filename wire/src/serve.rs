//! A read-only HTTP server whose connections are bounded in number, size and time.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;

use crate::{Document, accept, listen};

const MAX_CONNECTIONS: usize = 32;

/// Answers GET and HEAD with what `find` has for the path.
pub async fn serve(
    address: SocketAddr,
    deadline: Duration,
    find: impl Fn(&Uri) -> Option<Document> + Clone + Send + 'static,
) -> io::Result<Infallible> {
    let listener = listen(address).await?;
    let mut connections: Vec<tokio::task::JoinHandle<_>> = Vec::new();
    loop {
        let (stream, _) = accept(&listener).await;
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
