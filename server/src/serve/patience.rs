//! How long the server keeps a connection.
//!
//! A host reads a release's indexes, scans its own disk for minutes, and then asks for what it lacks. Agents of
//! Billet 0.1.0 do all that on one connection, and begin anew if it is closed, so a download gets far more time.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use hyper::rt::{Sleep, Timer};
use hyper::server::conn::http1;
use hyper_util::rt::TokioTimer;

#[derive(Clone)]
pub struct Patience {
    /// For the next request to arrive.
    idle: Duration,
    /// For the whole connection.
    lifetime: Duration,
    /// What a download adds to both.
    extension: Duration,
    is_download: Arc<AtomicBool>,
}

impl Default for Patience {
    fn default() -> Self {
        Self {
            idle: Duration::from_secs(20),
            lifetime: Duration::from_secs(1200),
            extension: Duration::from_secs(6 * 3600),
            is_download: Arc::default(),
        }
    }
}

impl Patience {
    /// Only for approved hosts, each of which has a bounded number of connections.
    pub fn allow_download(&self) {
        self.is_download.store(true, Ordering::Relaxed);
    }

    fn extra(&self) -> Duration {
        if self.is_download.load(Ordering::Relaxed) { self.extension } else { Duration::ZERO }
    }

    /// Returns when the connection has lived long enough.
    pub async fn run_out(&self) {
        tokio::time::sleep(self.lifetime).await;
        tokio::time::sleep(self.extra()).await;
    }

    pub fn http(&self) -> http1::Builder {
        let mut builder = http1::Builder::new();
        builder.timer(self.clone()).header_read_timeout(self.idle).max_buf_size(16 * 1024);
        builder
    }
}

/// hyper has one timeout for all of a connection's requests, and times nothing else, so its timer is what is extended.
impl Timer for Patience {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn Sleep>> {
        TokioTimer::new().sleep(duration + self.extra())
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn Sleep>> {
        TokioTimer::new().sleep_until(deadline + self.extra())
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::io::{BufRead, BufReader, Read, Write};
    use std::net::TcpStream;

    use billet_wire::Document;
    use hyper::body::Incoming;
    use hyper::service::service_fn;
    use hyper::{Request, Response};
    use hyper_util::rt::TokioIo;

    use super::*;

    async fn serve(listener: tokio::net::TcpListener, idle: Duration, lifetime: Duration) {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                let patience = Patience { idle, lifetime, ..Patience::default() };
                let handler = service_fn(|request: Request<Incoming>| {
                    if request.uri() == "/download" {
                        patience.allow_download();
                    }
                    async { Ok::<_, Infallible>(Response::new(Document::new("", b"file\n".into()))) }
                });
                tokio::select! {
                    _ = patience.http().serve_connection(TokioIo::new(stream), handler) => {}
                    () = patience.run_out() => {}
                }
            });
        }
    }

    /// Returns the head of the answer.
    fn get(stream: &TcpStream, path: &str) -> String {
        (&*stream).write_all(format!("GET {path} HTTP/1.1\r\n\r\n").as_bytes()).unwrap();
        let mut reader = BufReader::new(stream);
        let mut answer = String::new();
        while !answer.ends_with("file\n") {
            assert!(reader.read_line(&mut answer).unwrap() > 0, "the connection was closed");
        }
        answer
    }

    #[tokio::test]
    async fn a_download_outlasts_the_pause_and_the_age_that_end_any_other_connection() {
        let (short, long) = (Duration::from_secs(1), Duration::from_secs(3600));
        for (idle, lifetime) in [(short, long), (long, short)] {
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let address = listener.local_addr().unwrap();
            tokio::spawn(serve(listener, idle, lifetime));
            let host = move || {
                let download = TcpStream::connect(address).unwrap();
                // A host stops reading at the last byte that it asked for, which must thus end the answer.
                assert!(get(&download, "/download").contains("content-length: 5\r\n"));
                let mut later = TcpStream::connect(address).unwrap();
                later.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
                later.read_to_end(&mut Vec::new()).unwrap();
                assert!(get(&download, "/download").starts_with("HTTP/1.1 200"));
            };
            tokio::task::spawn_blocking(host).await.unwrap();
        }
    }
}
