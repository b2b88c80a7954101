//! The routes, and JSON in and out of them.

use std::convert::Infallible;
use std::time::Duration;

use billet_api::message::{self, MAX_CONFIG_REPORT, MAX_REQUEST, Refusal};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};

use super::service::{Caller, Refused, Service};

pub async fn serve(service: &Service, stream: impl AsyncRead + AsyncWrite + Unpin, caller: &Caller) {
    let handler = service_fn(|request| async move {
        let (status, body) = match Box::pin(route(service, caller, request)).await {
            Ok(body) => (StatusCode::OK, body),
            Err(Refused(status, cause)) => (status, serde_json::to_vec(&Refusal { cause })),
        };
        let mut response = Response::new(Full::new(Bytes::from(body.unwrap_or_default())));
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        Ok::<_, Infallible>(response)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(Duration::from_secs(20)).max_buf_size(16 * 1024);
    // A connection that breaks is the host's to open again.
    let _ = builder.serve_connection(TokioIo::new(stream), handler).await;
}

async fn route(
    service: &Service,
    caller: &Caller,
    request: Request<Incoming>,
) -> Result<serde_json::Result<Vec<u8>>, Refused> {
    Ok(match (request.method(), request.uri().path()) {
        (&Method::POST, message::ANNOUNCE) => {
            serde_json::to_vec(&service.announce(caller, body(request, MAX_REQUEST).await?).await?)
        }
        (&Method::POST, message::CERTIFICATE) => {
            serde_json::to_vec(&service.certify(caller, body(request, MAX_REQUEST).await?).await?)
        }
        (&Method::POST, message::WAIT) => {
            body::<()>(request, MAX_REQUEST).await?;
            service.wait(caller).await;
            serde_json::to_vec(&())
        }
        (&Method::POST, message::KEYS) => {
            body::<()>(request, MAX_REQUEST).await?;
            Ok(service.view.face.borrow().successions.clone())
        }
        (&Method::POST, message::CONFIG) => {
            let limit = if service.view.knows(caller.key) { MAX_CONFIG_REPORT } else { MAX_REQUEST };
            serde_json::to_vec(&service.provide(caller, body(request, limit).await?).await?)
        }
        _ => {
            return Err(Refused(
                StatusCode::NOT_FOUND,
                "this server has no such route; it may be older than the host".into(),
            ));
        }
    })
}

async fn body<T: DeserializeOwned>(request: Request<Incoming>, limit: usize) -> Result<T, Refused> {
    let too_large = format!("a request may have at most {} KiB", limit / 1024);
    let bytes = Limited::new(request.into_body(), limit).collect().await;
    let bytes = bytes.map_err(|_| Refused(StatusCode::PAYLOAD_TOO_LARGE, too_large))?.to_bytes();
    serde_json::from_slice(&bytes).map_err(|error| Refused(StatusCode::BAD_REQUEST, format!("bad request: {error}")))
}
