//! How this boot began, as PID 1 tells its child.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use anyhow::{Context, Result};
use billet_api::release::{Extent, Medium, Preload, Release};
use serde::{Deserialize, Serialize};

/// Where `billet-agent fetch` puts the root of a host that runs from memory.
pub const LIVE_ROOT: &str = "/live/root.erofs";
/// The [`Live`], for PID 1.
pub const LIVE_OUTCOME: &str = "/live/outcome.json";

#[derive(Serialize, Deserialize)]
pub struct Boot {
    pub release: Release,
    pub start: Start,
    /// The device that holds the root and its verity tree.
    pub slot: String,
    /// The verified device that the root is mounted from.
    pub root: String,
    pub built_in_config: Option<Vec<u8>>,
}

#[derive(Serialize, Deserialize)]
pub enum Start {
    /// The kernel's name for the disk that was booted, or for the device that joins it with its mirror or its other
    /// paths. Every partition is taken from it.
    Disk(String),
    Live(Live),
}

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

impl Boot {
    /// A part of the verified device that lies behind the root's file system.
    pub fn read(&self, extent: Extent) -> io::Result<impl Read + use<>> {
        let mut device = File::open(&self.root)?;
        device.seek(SeekFrom::Start(extent.offset))?;
        Ok(device.take(extent.size))
    }

    /// The container images that are built in.
    pub fn preload(&self) -> Result<Preload> {
        let Some(extent) = self.release.preload else { return Ok(Preload::default()) };
        let mut json = Vec::new();
        self.read(extent)?.read_to_end(&mut json)?;
        serde_json::from_slice(&json).context("cannot read the list of preloaded images")
    }
}
