//! Hands containerd the pause image from the root, over loopback and by digest.
//!
//! containerd fetches it whenever it lacks it, so neither garbage collection nor a lost DATA can take it away.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use anyhow::{Context, Result};
use billet_api::release::PAUSE_LAYOUT;
use serde_json::Value;

use crate::files;
use crate::node::http::{self, Document};

pub const REGISTRY: &str = "billet.localhost";
pub const ADDRESS: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 7481));

/// The image's name, with the digest of its manifest.
pub fn reference() -> Result<String> {
    let index: Value = files::read_json(format!("/{PAUSE_LAYOUT}/index.json"))?;
    let digest =
        index.pointer("/manifests/0/digest").and_then(Value::as_str).context("the pause image has no manifest")?;
    Ok(format!("{REGISTRY}/pause@{digest}"))
}

pub async fn serve() -> Result<Infallible> {
    http::serve(ADDRESS, find).await
}

fn find(path: &str) -> Option<Document> {
    let (kind, hash) = path.strip_prefix("/v2/pause/")?.split_once("/sha256:")?;
    let media_type =
        if kind == "manifests" { "application/vnd.oci.image.manifest.v1+json" } else { "application/octet-stream" };
    let hash = Some(hash).filter(|hash| hash.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
    Some((media_type, std::fs::read(format!("/{PAUSE_LAYOUT}/blobs/sha256/{hash}")).ok()?))
}
