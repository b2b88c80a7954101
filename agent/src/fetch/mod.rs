//! `billet-agent fetch`: in the initramfs of the ISO or of a netboot, brings the root and the config into memory.

mod http;
mod iso;
mod network;
mod probe;

use std::fs::{self, File};
use std::io::{Read, Seek};

use anyhow::{Context, Result, ensure};
use billet_api::release::{Blob, MEDIUM_FILE, Medium};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::drivers::Drivers;
use crate::node::{persist, status};
use crate::{console, files};

pub const ROOT: &str = "/live/root.erofs";
/// The [`Live`], for PID 1.
pub const OUTCOME: &str = "/live/outcome.json";

#[derive(Serialize, Deserialize)]
pub struct Live {
    pub medium: Medium,
    pub source: Source,
    /// Names and contents: the site's config, then the machine's own.
    pub configs: Vec<(String, Vec<u8>)>,
}

#[derive(Serialize, Deserialize)]
pub enum Source {
    /// The URL of a folder, with a slash at its end.
    Folder(String),
    /// The kernel's name for the drive with the ISO.
    Drive(String),
}

pub fn run() -> Result<()> {
    console::report_panics();
    let medium: Medium = files::read_json(format!("/{MEDIUM_FILE}"))?;
    fs::create_dir_all("/live")?;
    std::thread::spawn(|| persist("drivers", || Drivers::default().follow(|| ())));
    std::thread::spawn(crate::kernel_log::follow);
    std::thread::spawn(status::remind);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let live =
        if medium.is_iso { runtime.block_on(iso::load(medium)) } else { runtime.block_on(network::load(medium)) };
    // A name lookup may still hang in one of its threads.
    runtime.shutdown_background();
    files::write(OUTCOME, serde_json::to_vec(&live)?, files::PUBLIC)
}

impl Source {
    /// Completes the file at `path`, and checks it. What has arrived stays there for the next try, unless it is wrong.
    pub async fn fetch(&self, blob: &Blob, path: &str) -> Result<()> {
        let mut file = File::options().read(true).append(true).create(true).open(path)?;
        match self {
            _ if file.metadata()?.len() >= blob.size => {}
            Self::Folder(folder) => {
                let url = format!("{folder}{}", blob.name);
                http::resume(&url, blob.size, &mut file).await.context(url)?;
            }
            Self::Drive(drive) => iso::copy(drive, blob, &mut file).with_context(|| drive.clone())?,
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
}
