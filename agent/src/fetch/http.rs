//! Fetches over plain HTTP. Nothing that arrives is secret, and the root is checked by its hash.

use anyhow::{Context, Result};
use billet_api::input::MAX_FILE;
use billet_wire::{LinkError, web};

/// A config, to just past the size limit. Only a server that says so plainly has none.
pub async fn small(url: &str) -> Result<Option<Vec<u8>>> {
    match async { web::get(url, web::WHOLE, None).await?.take(MAX_FILE + 1).await }.await {
        Err(LinkError::Refused { status: 404 | 410, .. }) => Ok(None),
        result => result.map(Some).with_context(|| url.to_owned()),
    }
}
