//! The review page. It acts with the Kubernetes token of whoever has signed in, and never with the server's rights.

mod actions;
mod html;
mod sessions;

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, COOKIE, HOST, HeaderMap, LOCATION, ORIGIN, REFERRER_POLICY,
    SET_COOKIE, X_CONTENT_TYPE_OPTIONS,
};
use hyper::http::response::Builder;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use self::sessions::Sessions;
use super::limiter::ConnectionLimiter;
use crate::client::Cluster;

const MAX_CONNECTIONS: usize = 64;
const MAX_FORM: usize = 32 * 1024;
const DEADLINE: Duration = Duration::from_secs(60);
const COOKIE_NAME: &str = "billet-review";
/// No script runs, nothing is fetched from elsewhere, and no other page may frame this one.
const POLICY: &str =
    "default-src 'none'; style-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'";

type Form = HashMap<String, String>;

enum Answer {
    Html(StatusCode, String),
    Style,
    /// To the list.
    Back,
    /// The same, with the id of the session to remember from now on.
    SignedIn(String),
    SignedOut,
}

pub struct Page {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    cluster: Cluster,
    sessions: RefCell<Sessions>,
}

fn acceptor(certificate: &Path, key: &Path) -> Result<TlsAcceptor> {
    let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let chain = chain.with_context(|| certificate.display().to_string())?;
    let secret = PrivateKeyDer::from_pem_file(key).with_context(|| key.display().to_string())?;
    let config = ServerConfig::builder_with_provider(billet_wire::tls::provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, secret);
    Ok(Arc::new(config.with_context(|| format!("{} and {}", certificate.display(), key.display()))?).into())
}

/// Browsers name the page that a form is on, and a script cannot make them lie.
fn is_same_origin(headers: &HeaderMap) -> bool {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let origin = text(ORIGIN).and_then(|origin| origin.strip_prefix("https://").or(origin.strip_prefix("http://")));
    origin.is_some() && origin == text(HOST)
}

impl Page {
    /// `tls` is a certificate's file and its key's.
    pub async fn listen(cluster: Cluster, address: SocketAddr, tls: Option<(&Path, &Path)>) -> Result<Self> {
        ensure!(
            tls.is_some() || address.ip().is_loopback(),
            "tokens would cross the network in clear: give --review-cert and --review-key, or a loopback address"
        );
        let tls = tls.map(|(certificate, key)| acceptor(certificate, key)).transpose()?;
        Ok(Self { listener: billet_wire::listen(address).await?, tls, cluster, sessions: RefCell::default() })
    }

    pub fn url(&self) -> Result<String> {
        Ok(format!("http{}://{}/", if self.tls.is_some() { "s" } else { "" }, self.listener.local_addr()?))
    }

    /// Never returns.
    pub async fn run(&self) {
        let (limiter, mut open) = (ConnectionLimiter::new(MAX_CONNECTIONS, MAX_CONNECTIONS), FuturesUnordered::new());
        loop {
            tokio::select! {
                (stream, source) = billet_wire::accept(&self.listener) => {
                    let mut pass = limiter.enter(source);
                    open.push(async move { pass.guard(tokio::time::timeout(DEADLINE, self.greet(stream))).await });
                }
                Some(_) = open.next() => {}
            }
        }
    }

    async fn greet(&self, stream: TcpStream) -> Option<()> {
        match &self.tls {
            Some(tls) => self.talk(tls.accept(stream).await.ok()?).await,
            None => self.talk(stream).await,
        }
    }

    async fn talk(&self, stream: impl AsyncRead + AsyncWrite + Unpin) -> Option<()> {
        let handler = service_fn(|request| async { self.respond(Box::pin(self.route(request)).await) });
        http1::Builder::new()
            .keep_alive(false)
            // A browser hangs up on the first click of a double click. That approval must not stop half way.
            .half_close(true)
            .max_buf_size(32 * 1024)
            .serve_connection(TokioIo::new(stream), handler)
            .await
            .ok()
    }

    async fn route(&self, request: Request<Incoming>) -> Answer {
        let (head, body) = request.into_parts();
        let cookies =
            head.headers.get_all(COOKIE).iter().filter_map(|value| value.to_str().ok()).flat_map(|all| all.split(';'));
        let mut ids = cookies.filter_map(|cookie| cookie.trim().strip_prefix(COOKIE_NAME)?.strip_prefix('='));
        let session = ids.find_map(|id| self.sessions.borrow_mut().find(id));
        let refuse = |status: StatusCode, cause: &str| Answer::Html(status, html::refusal(cause));
        match (&head.method, head.uri.path(), &session) {
            (&Method::GET, "/style.css", _) => return Answer::Style,
            (&Method::GET, "/", None) => return Answer::Html(StatusCode::OK, html::sign_in("")),
            (&Method::GET, "/", Some(session)) => return actions::list(session).await,
            (&Method::POST, ..) if is_same_origin(&head.headers) => {}
            (&Method::POST, ..) => return refuse(StatusCode::FORBIDDEN, "This request came from another site."),
            _ => return refuse(StatusCode::NOT_FOUND, "There is no such page."),
        }
        let Ok(bytes) = Limited::new(body, MAX_FORM).collect().await else {
            return refuse(StatusCode::PAYLOAD_TOO_LARGE, "A form may have at most 32 KiB.");
        };
        let form: Form = form_urlencoded::parse(&bytes.to_bytes()).into_owned().collect();
        let nonce = form.get("nonce").map_or("", String::as_str);
        match (head.uri.path(), session.as_deref()) {
            ("/sign-in", earlier) => actions::sign_in(self, &form, earlier).await,
            // The form may be in a tab that is older than the browser's session. Its origin is proof enough.
            ("/sign-out", current) => {
                self.sessions.borrow_mut().end(current, nonce);
                Answer::SignedOut
            }
            ("/approve", Some(session)) if session.issued(nonce) => actions::approve(session, &form).await,
            ("/approve", _) => refuse(StatusCode::FORBIDDEN, "This form is not from your session, or that has ended."),
            _ => refuse(StatusCode::NOT_FOUND, "There is no such page."),
        }
    }

    fn respond(&self, answer: Answer) -> hyper::http::Result<Response<String>> {
        let head =
            Response::builder().header(CONTENT_SECURITY_POLICY, POLICY).header(X_CONTENT_TYPE_OPTIONS, "nosniff");
        let head = head.header(CACHE_CONTROL, "no-store").header(REFERRER_POLICY, "same-origin");
        let secure = if self.tls.is_some() { "; Secure" } else { "" };
        let cookie = |value: &str| format!("{COOKIE_NAME}={value}; Path=/; HttpOnly; SameSite=Strict{secure}");
        let back = |head: Builder| head.status(StatusCode::SEE_OTHER).header(LOCATION, "/").body(String::new());
        match answer {
            Answer::Html(status, text) => {
                head.status(status).header(CONTENT_TYPE, "text/html; charset=utf-8").body(text)
            }
            Answer::Style => head.header(CONTENT_TYPE, "text/css").body(include_str!("style.css").into()),
            Answer::Back => back(head),
            Answer::SignedIn(id) => back(head.header(SET_COOKIE, cookie(&id))),
            Answer::SignedOut => back(head.header(SET_COOKIE, format!("{}; Max-Age=0", cookie("")))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_pages_own_origin_may_post() {
        for (origin, own) in [
            (Some("https://a.test:1"), true),
            (Some("https://a.test:2"), false),
            (Some("https://a.test:1.b.test"), false),
            (Some("null"), false),
            (None, false),
        ] {
            let all = [(HOST, "a.test:1")].into_iter().chain(origin.map(|origin| (ORIGIN, origin)));
            assert_eq!(
                is_same_origin(&all.map(|(name, text)| (name, text.parse().unwrap())).collect()),
                own,
                "{origin:?}"
            );
        }
    }
}
