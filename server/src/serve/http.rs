//! The routes, and JSON in and out of them.

use std::convert::Infallible;

use billet_api::enrol::message::{self, MAX_CONFIG_REPORT, MAX_REQUEST, Refusal};
use billet_api::release::update;
use billet_api::{ops, trust};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HOST, HeaderValue, RANGE};
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::oneshot;

use super::files;
use super::patience::Patience;
use super::router::{Body, Reply, whole};
use super::service::{Caller, Refused, Service};

/// Those that are counted by themselves.
const ROUTES: [&str; 8] = [
    trust::ATTEST,
    trust::CHALLENGE,
    message::ANNOUNCE,
    message::CERTIFICATE,
    message::CONFIG,
    message::KEYS,
    message::WAIT,
    ops::CALL,
];

pub async fn serve(
    service: &Service,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    caller: &Caller,
    patience: &Patience,
) {
    let handler = service_fn(|request: Request<Incoming>| async move {
        let known = ROUTES.into_iter().find(|route| *route == request.uri().path()).unwrap_or("other");
        let outcome = match request.uri().path().strip_prefix(update::FILES).filter(|_| request.method() == Method::GET)
        {
            Some(path) => {
                if service.view.knows(caller.key) {
                    patience.allow_download();
                }
                files::get(service, caller, path, request.headers().get(RANGE))
            }
            // Each host spends its time in this route, and so must not hold the room that the others need.
            None if known == message::WAIT && request.method() == Method::POST => {
                wait(service, caller, request).await.map(|body| (StatusCode::OK, body))
            }
            None => Box::pin(route(service, caller, request)).await.map(|body| (StatusCode::OK, body)),
        };
        let mut requests = service.requests();
        let (all, refused) = requests.entry(known).or_default();
        (*all, *refused) = (*all + 1, *refused + u64::from(outcome.is_err()));
        let (status, body) = match outcome {
            Ok(answer) => answer,
            Err(Refused(status, cause)) => (status, whole(serde_json::to_vec(&Refusal { cause }).unwrap_or_default())),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        Ok::<_, Infallible>(response)
    });
    // A connection that breaks is the host's to open again.
    let _ = patience.http().serve_connection(TokioIo::new(stream), handler).await;
}

async fn wait(service: &Service, caller: &Caller, request: Request<Incoming>) -> Result<Body, Refused> {
    body::<()>(request, MAX_REQUEST).await?;
    Ok(whole(serde_json::to_vec(&service.wait(caller).await).unwrap_or_default()))
}

async fn route(service: &Service, caller: &Caller, request: Request<Incoming>) -> Result<Body, Refused> {
    let json = match (request.method(), request.uri().path()) {
        (&Method::POST, message::ANNOUNCE) => {
            let authority = request.headers().get(HOST).and_then(|value| value.to_str().ok());
            let server = authority.and_then(|authority| format!("https://{authority}").parse().ok());
            serde_json::to_vec(&service.announce(caller, server, body(request, MAX_REQUEST).await?).await?)
        }
        (&Method::POST, message::CERTIFICATE) => {
            serde_json::to_vec(&service.certify(caller, body(request, MAX_REQUEST).await?).await?)
        }
        (&Method::POST, trust::CHALLENGE) => serde_json::to_vec(&caller.challenge(body(request, MAX_REQUEST).await?)?),
        (&Method::POST, trust::ATTEST) => {
            caller.attest(body(request, MAX_REQUEST).await?)?;
            serde_json::to_vec(&())
        }
        (&Method::POST, ops::CALL) => return service.call(caller, body(request, MAX_REQUEST).await?).await,
        (&Method::POST, ops::ANSWER) => {
            // The body goes on to the operator as it comes. This ends when they have it all, or have gone.
            let (held, let_go) = oneshot::channel::<()>();
            let passed_on = request.into_body().map_frame(move |frame| {
                let _ = &held;
                frame
            });
            let _ = reply(caller).await?.send(Ok(passed_on.map_err(std::io::Error::other).boxed_unsync())).is_ok();
            let _ = let_go.await;
            serde_json::to_vec(&())
        }
        (&Method::POST, ops::DECLINE) => {
            let Refusal { cause } = body(request, MAX_REQUEST).await?;
            let _ = reply(caller).await?.send(Err(cause));
            serde_json::to_vec(&())
        }
        (&Method::POST, message::KEYS) => {
            body::<()>(request, MAX_REQUEST).await?;
            Ok(service.view.identity.borrow().successions.clone())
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
    };
    Ok(whole(json.unwrap_or_default()))
}

async fn reply(caller: &Caller) -> Result<Reply, Refused> {
    let unasked = || Refused(StatusCode::CONFLICT, "no command was given on this connection".into());
    caller.reply.lock().await.take().ok_or_else(unasked)
}

async fn body<T: DeserializeOwned>(request: Request<Incoming>, limit: usize) -> Result<T, Refused> {
    let too_large = format!("a request may have at most {} KiB", limit / 1024);
    let bytes = Limited::new(request.into_body(), limit).collect().await;
    let bytes = bytes.map_err(|_| Refused(StatusCode::PAYLOAD_TOO_LARGE, too_large))?.to_bytes();
    serde_json::from_slice(&bytes).map_err(|error| Refused(StatusCode::BAD_REQUEST, format!("bad request: {error}")))
}
