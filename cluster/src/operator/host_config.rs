//! What each control-plane host is given: the cluster file, the files that it names, and a share of the secrets.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use billet_api::identity::record::Record;
use billet_api::input::{self, InputError, MAX_FILE};
use billet_api::stored::VERSION;

use super::secrets::{S3_LOGIN, Share};
use super::{Operator, bootstrap};
use crate::file::{Listed, name_of};
use crate::protocol::{ControlPlaneConfig, Schedule};
use crate::{files, s3};

/// Of all `files` together. Each may have [`MAX_FILE`].
const MAX_FILES: usize = 2 * MAX_FILE;

impl Operator {
    /// A file that the cluster file names in this `field`.
    fn named_file(&self, field: &str, path: &Path) -> Result<String> {
        let path = Path::new(&self.origin).with_file_name("").join(path);
        let read = || {
            let mut bytes = Vec::new();
            File::open(&path)?.take(MAX_FILE as u64 + 1).read_to_end(&mut bytes)?;
            std::io::Result::Ok(bytes)
        };
        let cause = |error| InputError::new(&self.origin, field, format!("cannot read {}: {error}", path.display()));
        Ok(input::decode(&path.display().to_string(), &read().map_err(cause)?)?)
    }

    fn given_files(&self) -> Result<BTreeMap<String, String>> {
        let mut all = BTreeMap::new();
        for (index, path) in self.file.files.iter().enumerate() {
            all.insert(name_of(path).to_owned(), self.named_file(&format!("files[{index}]"), path)?);
        }
        let cause = format!("together they may have {} KiB", MAX_FILES >> 10);
        ensure!(
            all.values().map(String::len).sum::<usize>() <= MAX_FILES,
            InputError::new(&self.origin, "files", cause)
        );
        Ok(all)
    }

    fn store(&self, place: s3::Place) -> Result<s3::Store> {
        let path = self.folder.join(S3_LOGIN);
        let form = r#"{"version": 1, "accessKeyId": "...", "secretAccessKey": "..."}"#;
        let advice = || format!("snapshots.s3 needs {} to have {form}", path.display());
        let login = files::load(&path).with_context(advice)?.with_context(advice)?;
        let read = |file: &Path| {
            let pem = self.named_file("snapshots.s3.ca", file)?;
            pem.parse().map_err(|cause: String| anyhow!("{}: {cause}", file.display()))
        };
        Ok(s3::Store { authorities: place.ca.as_deref().map(read).transpose()?, place, login })
    }

    fn schedule(&self) -> Result<Option<Schedule>> {
        let snapshots = self.file.snapshots.clone().unwrap_or_default();
        if snapshots.every_minutes == 0 {
            return Ok(None);
        }
        Ok(Some(Schedule {
            every_minutes: snapshots.every_minutes,
            keep: snapshots.keep,
            folder: snapshots.folder,
            recipient: self.secrets.snapshot_keys()?[0].to_public().to_string(),
            s3: snapshots.s3.map(|place| self.store(place)).transpose()?,
        }))
    }

    /// For a host whose manager has this `revision`. It fails if that would pass over any of it.
    pub(super) fn host_config(&self, host: &Listed, record: &Record, revision: u32) -> Result<ControlPlaneConfig> {
        let Share { authorities, overlap, cross_certificates, encryption } = self.secrets.share();
        let config = ControlPlaneConfig {
            version: VERSION,
            operator: self.secrets.operator_key().public(),
            name: host.name.clone(),
            address: host.address,
            settings: self.settings(),
            authorities,
            overlap,
            cross_certificates,
            encryption,
            files: self.given_files()?,
            snapshots: self.schedule()?.filter(|_| revision >= 2 || self.file.snapshots.is_some()),
            taints: if revision >= 2 { bootstrap::taints(record, self.file.is_dedicated()) } else { Vec::new() },
        };
        let (name, novelties) = (&host.name, billet_api::text::list(config.novelties()));
        ensure!(revision >= 2 || novelties.is_empty(), "{name} needs a later release of Billet for {novelties}");
        Ok(config)
    }
}
