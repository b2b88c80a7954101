//! `billet.lock`: the checksums of the official releases that a site's builds have taken.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use billet_api::config::read_toml;
use billet_api::trust::Digest;
use billet_api::version::Version;
use serde::{Deserialize, Serialize};

use super::project::Project;

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SiteLock {
    version: u32,
    /// By the file's name.
    #[serde(default)]
    sha256: BTreeMap<Project, BTreeMap<Version, BTreeMap<String, Digest>>>,
}

/// A file of a release, with its hash.
pub type Entry = (Project, Version, String, Digest);

impl SiteLock {
    pub fn read(path: &Path) -> Result<Self> {
        match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self { version: 1, ..Self::default() }),
            Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
            Ok(bytes) => Ok(read_toml(&path.display().to_string(), &bytes, |_| Ok(()))?),
        }
    }

    pub fn sum(&self, project: Project, version: &Version, file: &str) -> Option<Digest> {
        self.sha256.get(&project)?.get(version)?.get(file).copied()
    }

    /// The newest Kubernetes of a series that it has. A pre-release does not count.
    pub fn newest(&self, series: &Version) -> Option<&Version> {
        let versions = self.sha256.get(&Project::Kubernetes)?.keys();
        versions.filter(|version| version.minor() == series.minor() && !version.is_pre_release()).max()
    }

    /// Adds to what the file holds by now, since another build may have written it.
    pub fn add(path: &Path, entries: Vec<Entry>) -> Result<()> {
        let folder = std::path::absolute(path)?.with_file_name("");
        let folder = File::open(folder).with_context(|| format!("cannot write {}", path.display()))?;
        folder.lock()?;
        let mut lock = Self::read(path)?;
        for (project, version, file, sum) in entries {
            lock.sha256.entry(project).or_default().entry(version).or_default().entry(file).or_insert(sum);
        }
        let text =
            format!("# Written by `billet image`. Keep it with the site's config.\n\n{}", toml::to_string(&lock)?);
        crate::write_file(path, text.as_bytes(), 0o644)
    }
}
