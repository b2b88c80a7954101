//! Fetches over plain HTTP. Nothing that arrives is secret, and the root is checked by its hash.

use std::fs::File;
use std::io::Write;

use anyhow::{Context, Result, ensure};
use billet_api::input::MAX_FILE;
use billet_wire::{LinkError, web};

/// A config, to just past the size limit. Only a server that says so plainly has none.
pub async fn small(url: &str) -> Result<Option<Vec<u8>>> {
    match async { web::get(url, web::WHOLE, None).await?.take(MAX_FILE + 1).await }.await {
        Err(LinkError::Refused { status: 404 | 410, .. }) => Ok(None),
        result => result.map(Some).with_context(|| url.to_owned()),
    }
}

/// Appends what `file` lacks of `size` bytes.
pub async fn resume(url: &str, size: u64, file: &mut File) -> Result<()> {
    let mut download = web::get(url, (file.metadata()?.len(), None), None).await?;
    file.set_len(download.position)?;
    while download.position < size {
        let bytes = download.take(64 << 10).await.context("the transfer broke off")?;
        ensure!(!bytes.is_empty(), "the file is cut short");
        file.write_all(&bytes).context("it does not fit in memory")?;
    }
    Ok(())
}
