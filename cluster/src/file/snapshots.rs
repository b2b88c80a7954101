//! The cluster file's `[snapshots]`.

use std::path::{Component, PathBuf};

use billet_api::enrol::control_plane::ETCD_FOLDER;
use serde::Deserialize;

use super::{Fault, require};
use crate::s3::Place;

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Snapshots {
    /// 0 takes none.
    pub every_minutes: u32,
    pub keep: usize,
    /// On each control-plane host.
    pub folder: PathBuf,
    pub s3: Option<Place>,
}

impl Default for Snapshots {
    fn default() -> Self {
        Self { every_minutes: 360, keep: 8, folder: PathBuf::from(ETCD_FOLDER).join("snapshots"), s3: None }
    }
}

impl Snapshots {
    pub(super) fn check(&self) -> Result<(), Fault> {
        require(self.every_minutes <= 44_640, "snapshots.every_minutes", "give at most 44640, which is 31 days")?;
        require((1..=1000).contains(&self.keep), "snapshots.keep", "give a number from 1 to 1000")?;
        let is_lasting = ["/var", "/volumes"].iter().any(|top| self.folder.starts_with(top) && self.folder != **top);
        let is_plain = self.folder.components().all(|part| part != Component::ParentDir);
        require(is_lasting && is_plain, "snapshots.folder", "give a folder of the hosts, below /var or /volumes")?;
        let Some(place) = &self.s3 else { return Ok(()) };
        let is_name = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        let is_named = !place.bucket.is_empty() && place.bucket.bytes().all(is_name);
        require(is_named, "snapshots.s3.bucket", "give the bucket's name alone; a path goes in `prefix`")?;
        require(place.bucket().is_ok(), "snapshots.s3.endpoint", "give a URL, such as https://s3.example.com")
    }
}
