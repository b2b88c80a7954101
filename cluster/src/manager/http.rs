//! The manager's routes. Only the operator's key is served.

use std::convert::Infallible;
use std::io::Write;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use billet_api::enrol::control_plane::MANAGER_PORT;
use billet_api::enrol::message::Refusal;
use billet_api::identity::{PublicKey, SecretKey};
use billet_wire::{Stream, tls};
use http_body_util::{BodyExt, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::{Manager, backups, etcd, read_host_info, stored_config};
use crate::files;
use crate::protocol::{ControlPlaneRequest, MAX_REQUEST, MAX_SNAPSHOT, REQUEST, RESTORE, SAVED, SNAPSHOT};

/// Connections that have not proved the operator's key: how many, and for how long.
const MAX_STRANGERS: usize = 64;
const STRANGER_DEADLINE: Duration = Duration::from_secs(15);
const OPERATOR_DEADLINE: Duration = Duration::from_secs(7200);

pub async fn serve(manager: Arc<Manager>, key: &SecretKey) -> Result<()> {
    let listener = billet_wire::listen((Ipv6Addr::UNSPECIFIED, MANAGER_PORT).into()).await?;
    let (acceptor, room) = (TlsAcceptor::from(Arc::new(tls::server(key)?)), Arc::new(Semaphore::new(MAX_STRANGERS)));
    loop {
        let place = room.clone().acquire_owned().await?;
        let (stream, _) = billet_wire::accept(&listener).await;
        tokio::spawn(converse(manager.clone(), acceptor.clone(), stream, place));
    }
}

/// A host with a config obeys the key in it, whatever its config has come to say.
fn admit(key: PublicKey) -> Result<()> {
    match stored_config() {
        Ok(Some(config)) => ensure!(
            config.operator == key,
            "this host is in the control plane of another cluster, or these secrets are from before a rotation"
        ),
        _ => ensure!(
            read_host_info()?.operator_keys.contains(&key),
            "this host's cluster.operator_keys lack {key}; give it the config from `billet cluster config`"
        ),
    }
    Ok(())
}

async fn converse(manager: Arc<Manager>, acceptor: TlsAcceptor, stream: TcpStream, place: OwnedSemaphorePermit) {
    let Ok(called) = stream.local_addr().map(|local| local.ip()) else { return };
    let Ok(Ok(stream)) = timeout(STRANGER_DEADLINE, acceptor.accept(stream)).await else { return };
    let Some(key) = tls::peer_key(stream.get_ref().1) else { return };
    let place = admit(key).is_err().then_some(place);
    let handler = service_fn(move |request| {
        let manager = manager.clone();
        async move {
            if let Err(error) = admit(key) {
                return Ok::<_, Infallible>(refusal(StatusCode::FORBIDDEN, &error));
            }
            // A request is carried to its end, even if the operator goes away.
            let work = async { tokio::spawn(route(manager, called, request)).await? };
            Ok(work.await.map_or_else(|error| refusal(StatusCode::CONFLICT, &error), Response::new))
        }
    });
    let deadline = if place.is_some() { STRANGER_DEADLINE } else { OPERATOR_DEADLINE };
    let _ =
        timeout(deadline, http1::Builder::new().max_buf_size(64 << 10).serve_connection(TokioIo::new(stream), handler))
            .await;
}

fn refusal(status: StatusCode, error: &anyhow::Error) -> Response<Stream> {
    let mut response =
        Response::new(serde_json::to_vec(&Refusal { cause: format!("{error:#}") }).unwrap_or_default().into());
    *response.status_mut() = status;
    response
}

async fn read(body: Incoming) -> Result<Bytes> {
    Ok(Limited::new(body, MAX_REQUEST).collect().await.map_err(|error| anyhow!(error))?.to_bytes())
}

async fn route(manager: Arc<Manager>, called: IpAddr, request: Request<Incoming>) -> Result<Stream> {
    let (head, mut body) = request.into_parts();
    match head.uri.path() {
        REQUEST => {
            let request = serde_json::from_slice(&read(body).await?);
            let request: ControlPlaneRequest =
                request.ok().context("this request needs a later release on the host")?;
            Ok(serde_json::to_vec(&manager.carry_out(request, called).await?)?.into())
        }
        SNAPSHOT => {
            let _alone = manager.lock.lock().await;
            Ok(crate::snapshot::stream(etcd::snapshot().await?))
        }
        SAVED => {
            let (config, name) =
                (stored_config()?.context("this host has no control-plane config")?, read(body).await?);
            Ok(crate::snapshot::stream(backups::open(&config, &String::from_utf8_lossy(&name))?))
        }
        RESTORE => {
            let (config, mut size) = (stored_config()?.context("this host has no control-plane config")?, 0);
            let mut file = files::draft(&etcd::path("incoming.db"))?;
            while let Some(frame) = body.frame().await {
                let bytes = frame?.into_data().unwrap_or_default();
                size += bytes.len() as u64;
                ensure!(size <= MAX_SNAPSHOT, "a snapshot may have at most {} GiB", MAX_SNAPSHOT >> 30);
                file.write_all(&bytes).context("cannot store the snapshot")?;
            }
            let _alone = manager.lock.lock().await;
            etcd::restore(file.path(), &config).await.map(|()| Vec::new().into())
        }
        _ => bail!("this host has no such route; it may be older than this `billet`"),
    }
}
