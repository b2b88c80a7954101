//! Copies files from the ISO or the netboot folder that the host was started from.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};

use anyhow::{Context, Result, ensure};
use billet_api::release::Blob;
use billet_sys::boot::Source;
use billet_sys::files;
use billet_sys::modules::Index;
use billet_sys::paths::ISO_MOUNT;
use billet_wire::web;
use nix::mount::{MsFlags, umount};
use sha2::{Digest, Sha256};

/// Completes the file at `path`, and checks it. What has arrived stays there for the next try, unless it is wrong.
pub async fn complete(source: &Source, blob: &Blob, path: &str) -> Result<()> {
    let mut file = File::options().read(true).append(true).create(true).open(path)?;
    match source {
        _ if file.metadata()?.len() >= blob.size => {}
        Source::Folder(folder) => {
            let url = format!("{folder}{}", blob.name);
            resume(&url, blob.size, &mut file).await.context(url)?;
        }
        Source::Drive(drive) => copy_from_iso(drive, blob, &mut file).with_context(|| drive.clone())?,
    }
    let (mut hash, mut buffer) = (Sha256::new(), vec![0; 1 << 16]);
    file.rewind()?;
    while let length @ 1.. = file.read(&mut buffer)? {
        hash.update(buffer.get(..length).unwrap_or_default());
    }
    let is_right = data_encoding::HEXLOWER.encode(&hash.finalize()) == blob.sha256;
    if !is_right {
        file.set_len(0)?;
    }
    ensure!(is_right, "{} does not have the hash in its name; it is damaged", blob.name);
    Ok(())
}

/// Appends what `file` lacks of `size` bytes.
async fn resume(url: &str, size: u64, file: &mut File) -> Result<()> {
    let mut download = web::get(url, (file.metadata()?.len(), None), None).await?;
    file.set_len(download.position)?;
    while download.position < size {
        let bytes = download.take(64 << 10).await.context("the transfer broke off")?;
        ensure!(!bytes.is_empty(), "the file is cut short");
        file.write_all(&bytes).context("it does not fit in memory")?;
    }
    Ok(())
}

fn copy_from_iso(drive: &str, blob: &Blob, target: &mut File) -> Result<()> {
    Index::open()?.require("isofs")?;
    let _ = umount(ISO_MOUNT);
    files::mount(&format!("/dev/{drive}"), ISO_MOUNT, "iso9660", files::HARDENED | MsFlags::MS_RDONLY, "")?;
    let copied = File::open(format!("{ISO_MOUNT}/{}", blob.name)).and_then(|mut file| {
        let have = file.seek(SeekFrom::Start(target.metadata()?.len()))?;
        io::copy(&mut io::BufReader::with_capacity(1 << 18, file).take(blob.size - have), target)
    });
    umount(ISO_MOUNT)?;
    Ok(copied.map(drop)?)
}
