//! The HTTP side: GET and HEAD, with one range. A connection costs two small buffers, whatever it fetches.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use anyhow::Result;
use billet_wire::Document;
use hyper::body::Incoming;
use hyper::header::{ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, RANGE};
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::{SockRef, Socket};
use tokio::net::TcpListener;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Site;
use super::folder::{Refusal, Transfer};

/// Further ones wait in the kernel's queue.
const MAX_CONNECTIONS: usize = 8192;
const HEAD_DEADLINE: Duration = Duration::from_secs(10);
/// For a machine that was switched off in mid-transfer.
const STALL_DEADLINE: Duration = Duration::from_secs(60);

/// The open connections. One address may have a quarter of them, so that it cannot keep others waiting.
pub struct Connections {
    all: Arc<Semaphore>,
    share: usize,
    by_address: Mutex<HashMap<IpAddr, Weak<Semaphore>>>,
}

impl Connections {
    /// Each may hold a socket and a file, and TFTP needs its part.
    pub fn within(open_files: usize) -> Self {
        let limit = MAX_CONNECTIONS.min(open_files / 3);
        Self { all: Arc::new(Semaphore::new(limit)), share: limit / 4, by_address: Mutex::default() }
    }

    fn admit(&self, from: IpAddr) -> Option<OwnedSemaphorePermit> {
        let mut by_address = self.by_address.lock().unwrap_or_else(PoisonError::into_inner);
        let own = by_address.get(&from).and_then(Weak::upgrade).unwrap_or_else(|| {
            by_address.retain(|_, places| places.strong_count() > 0);
            let places = Arc::new(Semaphore::new(self.share));
            by_address.insert(from, Arc::downgrade(&places));
            places
        });
        own.try_acquire_owned().ok()
    }
}

pub async fn serve(socket: Socket, site: Arc<Site>, connections: Arc<Connections>) -> Result<()> {
    let listener = TcpListener::from_std(socket.into())?;
    loop {
        let place = connections.all.clone().acquire_owned().await?;
        let (stream, from) = billet_wire::accept(&listener).await;
        let Some(own_place) = connections.admit(from) else {
            let event = format!("has {} connections open; further ones are closed", connections.share);
            site.journal.note(&from.to_string(), &event);
            continue;
        };
        let _ = SockRef::from(&stream).set_tcp_user_timeout(Some(STALL_DEADLINE));
        let site = site.clone();
        let handler = hyper::service::service_fn(move |request| std::future::ready(answer(&site, &request, from)));
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new()).header_read_timeout(HEAD_DEADLINE).max_buf_size(16 * 1024);
        // Some firmware compares the names of headers letter for letter.
        let connection = server.title_case_headers(true).serve_connection(TokioIo::new(stream), handler);
        tokio::spawn(async move { drop((connection.await, place, own_place)) });
    }
}

fn answer(site: &Arc<Site>, request: &Request<Incoming>, from: IpAddr) -> hyper::http::Result<Response<Document>> {
    let response = Response::builder().header(ACCEPT_RANGES, "bytes");
    let finish = |response: hyper::http::response::Builder, status: StatusCode, body: Option<Document>| {
        let body = body.unwrap_or_else(|| Document::new("text/plain", format!("{status}\n").into_bytes()));
        response.status(status).header(CONTENT_TYPE, &body.media_type).header(CONTENT_LENGTH, body.size).body(body)
    };
    let mut transfer = match (request.method(), Transfer::open(site, request.uri().path(), from)) {
        (&(Method::GET | Method::HEAD), Ok(transfer)) => transfer,
        (&(Method::GET | Method::HEAD), Err(Refusal::Missing)) => return finish(response, StatusCode::NOT_FOUND, None),
        (_, Err(Refusal::Unusable)) => return finish(response, StatusCode::SERVICE_UNAVAILABLE, None),
        _ => return finish(response, StatusCode::METHOD_NOT_ALLOWED, None),
    };
    let whole = transfer.size;
    // A header that makes no sense is ignored, as RFC 9110 has it.
    let asked =
        request.headers().get(RANGE).and_then(|text| http_range_header::parse_range_header(text.to_str().ok()?).ok());
    let (response, status, size) =
        match asked.map(|ranges| ranges.validate(whole).ok().filter(|_| whole > 0)).as_ref().map(Option::as_deref) {
            Some(Some([range])) if transfer.skip_to(*range.start()).is_ok() => {
                let response =
                    response.header(CONTENT_RANGE, format!("bytes {}-{}/{whole}", range.start(), range.end()));
                (response, StatusCode::PARTIAL_CONTENT, range.end() + 1 - range.start())
            }
            Some(None) => {
                return finish(
                    response.header(CONTENT_RANGE, format!("bytes */{whole}")),
                    StatusCode::RANGE_NOT_SATISFIABLE,
                    None,
                );
            }
            _ => (response, StatusCode::OK, whole),
        };
    let media_type =
        if request.uri().path().ends_with(".efi") { "application/efi" } else { "application/octet-stream" };
    finish(response, status, Some(Document::from_reader(media_type, size, transfer)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_address_cannot_take_every_connection() {
        let connections = Connections::within(1024);
        let [greedy, other] = [1, 2].map(|last| IpAddr::from([192, 0, 2, last]));
        let mut held: Vec<OwnedSemaphorePermit> = (0..1100).filter_map(|_| connections.admit(greedy)).collect();
        assert_eq!(held.len(), connections.all.available_permits() / 4);
        assert!(connections.admit(other).is_some());
        held.pop();
        assert!(connections.admit(greedy).is_some());
    }
}
