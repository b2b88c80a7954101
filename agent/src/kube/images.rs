//! Hands containerd the pause image and the preloaded ones from the verified root, as a registry on loopback.
//!
//! containerd fetches them whenever it lacks them, so neither garbage collection nor a lost DATA can take them away.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use billet_api::release::{PAUSE_LAYOUT, Preload};
use billet_sys::boot::Boot;
use billet_sys::files;
use billet_wire::Document;
use hyper::Uri;
use serde_json::Value;

pub const PAUSE_REGISTRY: &str = "billet.localhost";
pub const ADDRESS: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 7481));
const BLOB: &str = "application/octet-stream";

pub struct Store {
    boot: Arc<Boot>,
    preload: Preload,
    /// The pause image's name, with the digest of its manifest.
    pub pause: String,
}

impl Store {
    pub fn open(boot: &Arc<Boot>) -> Result<Self> {
        let index: Value = files::read_json(format!("/{PAUSE_LAYOUT}/index.json"))?;
        let digest =
            index.pointer("/manifests/0/digest").and_then(Value::as_str).context("the pause image has no manifest")?;
        Ok(Self { boot: boot.clone(), preload: boot.preload()?, pause: format!("{PAUSE_REGISTRY}/pause@{digest}") })
    }

    /// The registries of which there is a preloaded image.
    pub fn registries(&self) -> BTreeSet<&str> {
        self.preload.images.keys().filter_map(|name| name.split('/').next()).collect()
    }

    /// containerd names the registry that it would have asked in `ns`.
    fn find(&self, uri: &Uri) -> Option<Document> {
        let (rest, reference) = uri.path().strip_prefix("/v2/")?.rsplit_once('/')?;
        let (repository, kind) = rest.rsplit_once('/')?;
        let registry = uri.query()?.split('&').find_map(|pair| pair.strip_prefix("ns="))?.replace("%3A", ":");
        if registry == PAUSE_REGISTRY {
            let hash =
                reference.strip_prefix("sha256:").filter(|hash| hash.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
            let media_type = if kind == "manifests" { "application/vnd.oci.image.manifest.v1+json" } else { BLOB };
            return Some(Document::new(
                media_type,
                std::fs::read(format!("/{PAUSE_LAYOUT}/blobs/sha256/{hash}")).ok()?,
            ));
        }
        let digest =
            self.preload.images.get(&format!("{registry}/{repository}:{reference}")).map_or(reference, String::as_str);
        let extent = *self.preload.blobs.get(digest)?;
        let media_type = self.preload.media_types.get(digest).map_or(BLOB, String::as_str);
        Some(Document::from_reader(media_type, extent.size, self.boot.read(extent).ok()?))
    }
}

pub async fn serve(boot: &Arc<Boot>) -> Result<Infallible> {
    let store = Arc::new(Store::open(boot)?);
    Ok(billet_wire::serve(ADDRESS, Duration::from_secs(1800), move |uri| store.find(uri)).await?)
}
