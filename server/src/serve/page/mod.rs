//! The fleet page. It shows and does only what the Kubernetes token of whoever has signed in allows.
//!
//! It has a thread of its own, so that no page holds up an enrolment.

mod actions;
mod doctor;
mod html;
mod place;
mod rights;
mod sessions;

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use billet_api::config::{Endpoint, Peer};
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

use self::place::Place;
use self::sessions::{LIFETIME, Sessions};
use super::limiter::ConnectionLimiter;
use super::{Server, Shared};

const MAX_CONNECTIONS: usize = 64;
const MAX_FORM: usize = 32 * 1024;
const DEADLINE: Duration = Duration::from_secs(60);
const COOKIE_START: &str = "billet-review";
const ENDED: &str =
    "Your sign-in has ended. It lasts an hour, and only at the replica that you signed in to, until that restarts.";
/// No script runs, nothing is fetched from elsewhere, and no other page may frame this one.
const POLICY: &str =
    "default-src 'none'; style-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'";

type Form = HashMap<String, String>;

enum Answer {
    Html(StatusCode, String),
    Style,
    /// To the list.
    Back(Place),
    /// The same, with the id of the session to remember from now on.
    SignedIn(String),
    SignedOut,
}

/// The page before its server has started.
pub struct Listener {
    socket: std::net::TcpListener,
    tls: Option<TlsAcceptor>,
}

struct Page {
    tls: Option<TlsAcceptor>,
    shared: Arc<Shared>,
    /// Where this replica takes commands for hosts.
    own_server: Endpoint,
    /// Browsers send a cookie to every port of a host, and each replica has sessions of its own.
    cookie: String,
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

impl Listener {
    /// `tls` is a certificate's file and its key's.
    pub async fn open(address: SocketAddr, tls: Option<(&Path, &Path)>) -> Result<Self> {
        ensure!(
            tls.is_some() || address.ip().is_loopback(),
            "tokens would cross the network in clear: give --review-cert and --review-key, or a loopback address"
        );
        let tls = tls.map(|(certificate, key)| acceptor(certificate, key)).transpose()?;
        Ok(Self { socket: billet_wire::listen(address).await?.into_std()?, tls })
    }

    /// Serves the page for as long as this process runs, and returns its address.
    pub fn start(self, server: &Server) -> Result<String> {
        let url = format!("http{}://{}/", if self.tls.is_some() { "s" } else { "" }, self.socket.local_addr()?);
        let own = server.address()?;
        let ip = if own.ip().is_unspecified() { IpAddr::from(Ipv4Addr::LOCALHOST) } else { own.ip() };
        let (own_server, cookie) =
            (Endpoint { peer: Peer::Ip(ip), port: own.port() }, format!("{COOKIE_START}-{:08x}", getrandom::u32()?));
        let (runtime, shared) =
            (tokio::runtime::Builder::new_current_thread().enable_all().build()?, server.shared.clone());
        let socket = {
            let _inside = runtime.enter();
            TcpListener::from_std(self.socket)?
        };
        std::thread::Builder::new().spawn(move || {
            let page = Page { tls: self.tls, shared, own_server, cookie, sessions: RefCell::default() };
            tokio::task::LocalSet::new().block_on(&runtime, page.run(socket));
        })?;
        Ok(url)
    }
}

impl Page {
    /// Never returns.
    async fn run(&self, socket: TcpListener) {
        let (limiter, mut open) = (ConnectionLimiter::new(MAX_CONNECTIONS, MAX_CONNECTIONS), FuturesUnordered::new());
        loop {
            tokio::select! {
                (stream, source) = billet_wire::accept(&socket) => {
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
        let cookies: Vec<&str> = cookies.map(str::trim).filter(|cookie| cookie.starts_with(COOKIE_START)).collect();
        let mut ids = cookies.iter().filter_map(|cookie| cookie.strip_prefix(&self.cookie)?.strip_prefix('='));
        let session = ids.find_map(|id| self.sessions.borrow_mut().find(id));
        let refuse = |status: StatusCode, cause: &str| Answer::Html(status, html::refusal(cause));
        match (&head.method, head.uri.path(), &session) {
            (&Method::GET, "/style.css", _) => return Answer::Style,
            (&Method::GET, _, None) => {
                return Answer::Html(StatusCode::OK, html::sign_in(if cookies.is_empty() { "" } else { ENDED }));
            }
            (&Method::GET, "/", Some(session)) => {
                return actions::fleet(self, session, &Place::parse(head.uri.query().unwrap_or_default())).await;
            }
            (&Method::GET, path, Some(session)) if let Some(name) = path.strip_prefix("/hosts/") => {
                return actions::host(self, session, name).await;
            }
            (&Method::POST, ..) if is_same_origin(&head.headers) => {}
            (&Method::POST, ..) => return refuse(StatusCode::FORBIDDEN, "This request came from another site."),
            _ => return refuse(StatusCode::NOT_FOUND, "There is no such page."),
        }
        let Ok(bytes) = Limited::new(body, MAX_FORM).collect().await else {
            return refuse(StatusCode::PAYLOAD_TOO_LARGE, "A form may have at most 32 KiB.");
        };
        let form: Form = form_urlencoded::parse(&bytes.to_bytes()).into_owned().collect();
        let nonce = form.get("nonce").map_or("", String::as_str);
        match (head.uri.path(), session) {
            ("/sign-in", earlier) => actions::sign_in(self, &form, earlier.as_deref()).await,
            // The form may be in a tab that is older than the browser's session. Its origin is proof enough.
            ("/sign-out", current) => {
                self.sessions.borrow_mut().end(current.as_deref(), nonce);
                Answer::SignedOut
            }
            ("/approve", Some(session)) if session.issued(nonce) => actions::approve(self, session, form).await,
            ("/approve", Some(_)) => {
                refuse(StatusCode::FORBIDDEN, "This form is not from your session. Nothing was approved.")
            }
            ("/approve", None) => {
                Answer::Html(StatusCode::FORBIDDEN, html::sign_in(&format!("Nothing was approved. {ENDED}")))
            }
            _ => refuse(StatusCode::NOT_FOUND, "There is no such page."),
        }
    }

    fn respond(&self, answer: Answer) -> hyper::http::Result<Response<String>> {
        let head =
            Response::builder().header(CONTENT_SECURITY_POLICY, POLICY).header(X_CONTENT_TYPE_OPTIONS, "nosniff");
        let head = head.header(CACHE_CONTROL, "no-store").header(REFERRER_POLICY, "same-origin");
        let secure = if self.tls.is_some() { "; Secure" } else { "" };
        let cookie = |value: &str| format!("{}={value}; Path=/; HttpOnly; SameSite=Strict{secure}", self.cookie);
        let back =
            |head: Builder, url: &str| head.status(StatusCode::SEE_OTHER).header(LOCATION, url).body(String::new());
        match answer {
            Answer::Html(status, text) => {
                head.status(status).header(CONTENT_TYPE, "text/html; charset=utf-8").body(text)
            }
            Answer::Style => head.header(CONTENT_TYPE, "text/css").body(include_str!("style.css").into()),
            Answer::Back(place) => back(head, &place.url()),
            // It outlasts the session, so that its end can be explained.
            Answer::SignedIn(id) => {
                back(head.header(SET_COOKIE, format!("{}; Max-Age={}", cookie(&id), 24 * LIFETIME.as_secs())), "/")
            }
            Answer::SignedOut => back(head.header(SET_COOKIE, format!("{}; Max-Age=0", cookie(""))), "/"),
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
