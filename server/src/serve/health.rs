//! The routes for kubelet's probes.
//!
//! A replica is alive while it answers, and ready once it has read the cluster. An outage of the API server changes
//! neither: the replica still tells hosts where they stand, and a restart would not help.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

use super::gate::Gate;

const MAX_CONNECTIONS: usize = 16;
const DEADLINE: Duration = Duration::from_secs(10);

pub async fn serve(listener: TcpListener, ready: Arc<AtomicBool>) {
    let gate = Gate::new(MAX_CONNECTIONS, MAX_CONNECTIONS);
    loop {
        let (stream, source) = super::accept(&listener).await;
        let (mut pass, is_ready) = (gate.enter(source), ready.load(Ordering::Relaxed));
        let handler = service_fn(move |request| async move {
            let mut response = Response::new(String::new());
            *response.status_mut() = match request.uri().path() {
                "/readyz" if !is_ready => StatusCode::SERVICE_UNAVAILABLE,
                "/healthz" | "/readyz" => StatusCode::OK,
                _ => StatusCode::NOT_FOUND,
            };
            Ok::<_, Infallible>(response)
        });
        let talk = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), handler);
        tokio::spawn(async move { pass.guard(tokio::time::timeout(DEADLINE, talk)).await });
    }
}
