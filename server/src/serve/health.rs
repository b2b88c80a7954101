//! The routes for kubelet's probes, and for Prometheus.
//!
//! A replica is alive while it answers, and ready once it has read the cluster. An outage of the API server changes
//! neither: the replica still tells hosts where they stand, and a restart would not help.

use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use billet_api::ops::metrics::MEDIA_TYPE;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

use super::limiter::ConnectionLimiter;
use super::{Shared, metrics};

const MAX_CONNECTIONS: usize = 16;
const DEADLINE: Duration = Duration::from_secs(10);

pub(super) async fn serve(listener: TcpListener, ready: Arc<OnceLock<Arc<Shared>>>) {
    let limiter = ConnectionLimiter::new(MAX_CONNECTIONS, MAX_CONNECTIONS);
    loop {
        let (stream, source) = billet_wire::accept(&listener).await;
        let (mut pass, ready) = (limiter.enter(source), ready.get().cloned());
        let handler = service_fn(move |request| {
            let (status, text) = match (request.uri().path(), &ready) {
                ("/readyz" | "/metrics", None) => (StatusCode::SERVICE_UNAVAILABLE, String::new()),
                ("/metrics", Some(shared)) => (StatusCode::OK, metrics::page(&shared.service)),
                ("/healthz" | "/readyz", _) => (StatusCode::OK, String::new()),
                _ => (StatusCode::NOT_FOUND, String::new()),
            };
            let mut response = Response::new(text);
            *response.status_mut() = status;
            response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(MEDIA_TYPE));
            std::future::ready(Ok::<_, Infallible>(response))
        });
        let talk = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), handler);
        tokio::spawn(async move { pass.guard(tokio::time::timeout(DEADLINE, talk)).await });
    }
}
