//! Answers as `billet serve` does, for one host, on the test's own runtime and clock.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use billet_api::config::{Enrol, RemoteConfig};
use billet_api::enrol::message::{self, CertificateRequest, Usage};
use billet_api::identity::SecretKey;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use crate::model::channel::Output;
use crate::model::clock::now;

/// Of its certificates, in seconds.
pub const LIFETIME: u64 = 1200;

#[derive(Clone, Default)]
pub struct Server {
    is_approved: Output<bool>,
    is_failing: Output<bool>,
    announcements: Output<u64>,
    issued: Output<Vec<Usage>>,
}

impl Server {
    pub fn approving() -> Self {
        Self { is_approved: Output::new(true), ..Self::default() }
    }

    pub fn approve(&self) {
        self.is_approved.set(true);
    }

    /// While it is, it refuses all, as when its cluster is down.
    pub fn set_failing(&self, is_failing: bool) {
        self.is_failing.set(is_failing);
    }

    pub fn announcements(&self) -> u64 {
        *self.announcements.get()
    }

    pub fn issued(&self) -> Vec<Usage> {
        self.issued.get().to_vec()
    }

    /// Returns the config that leads to it.
    pub async fn listen(&self) -> Enrol {
        let (key, listener) = (SecretKey::for_server(&[2; 32]), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let url = format!("https://{}", listener.local_addr().unwrap());
        let (acceptor, server) = (TlsAcceptor::from(Arc::new(billet_wire::tls::server(&key).unwrap())), self.clone());
        tokio::spawn(async move {
            loop {
                let (stream, _) = listener.accept().await.unwrap();
                // The kernel's delays would pass in real time.
                stream.set_nodelay(true).unwrap();
                let (handshake, server) = (acceptor.accept(stream), server.clone());
                tokio::spawn(async move {
                    let service = service_fn(move |request| server.clone().answer(request));
                    anyhow::Ok(http1::Builder::new().serve_connection(TokioIo::new(handshake.await?), service).await?)
                });
            }
        });
        Enrol { servers: vec![url.parse().unwrap()], server_keys: vec![key.public()] }
    }

    async fn answer(self, request: Request<Incoming>) -> Result<Response<String>> {
        let route = request.uri().path().to_owned();
        let body = request.into_body().collect().await?.to_bytes();
        if route == message::ANNOUNCE {
            assert!(str::from_utf8(&body)?.contains("eth0"), "the record lacks the port that the host calls from");
            self.announcements.modify(|count| *count += 1);
        }
        let answer = match &*route {
            _ if *self.is_failing.get() => {
                return Ok(Response::builder().status(503).body(json!({ "cause": "it is down" }).to_string())?);
            }
            message::ANNOUNCE if *self.is_approved.get() => {
                json!({ "time": now(), "standing": { "state": "approved", "name": "a", "cluster": {} } })
            }
            message::ANNOUNCE => json!({ "time": now(), "standing": { "state": "pending" } }),
            message::CONFIG => json!(RemoteConfig::default()),
            message::CERTIFICATE => {
                let CertificateRequest { usage, .. } = serde_json::from_slice(&body)?;
                self.issued.modify(|issued| issued.push(usage));
                json!({ "certificate": "", "notBefore": now(), "notAfter": now() + LIFETIME })
            }
            message::WAIT => {
                let _ =
                    tokio::time::timeout(Duration::from_secs(message::HOLD), self.is_approved.input().changed()).await;
                json!(null)
            }
            other => anyhow::bail!("there is no route {other}"),
        };
        Ok(Response::new(answer.to_string()))
    }
}
