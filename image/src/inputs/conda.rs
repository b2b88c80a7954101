//! Finds packages in conda-forge.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};
use rattler_conda_types::{ChannelConfig, Version};
use serde::Deserialize;

use super::download::Downloader;
use super::{Archive, Pin};

/// The channel's address: from the environment, or the conda client's default.
pub fn address() -> String {
    let default = || {
        let alias = ChannelConfig::default_with_root_dir(PathBuf::new()).channel_alias;
        format!("{}/conda-forge", alias.as_str().trim_end_matches('/'))
    };
    env::var("BILLET_CONDA_FORGE").map_or_else(|_| default(), |address| address.trim_end_matches('/').into())
}

/// Whether `version` is `prefix`, or `prefix` with more numbers after it.
pub fn is_within(version: &str, prefix: &str) -> bool {
    let numbers = |rest: &str| rest.starts_with('.') && rest.chars().all(|c| c == '.' || c.is_ascii_digit());
    version.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || numbers(rest))
}

#[derive(Deserialize)]
struct Repodata {
    #[serde(rename = "packages.conda")]
    packages: BTreeMap<String, Record>,
    #[serde(rename = "packages")]
    older: BTreeMap<String, Record>,
}

#[derive(Deserialize)]
struct Record {
    name: String,
    version: String,
    build_number: u64,
    sha256: Option<String>,
}

/// The channel's packages for this platform and for all, by path.
pub struct Index(BTreeMap<String, Record>);

impl Index {
    pub fn fetch(downloader: &Downloader) -> Result<Self> {
        let mut all = BTreeMap::new();
        for folder in ["linux-64", "noarch"] {
            let url = format!("{}/{folder}/repodata.json.zst", address());
            let json = zstd::decode_all(&downloader.index(&url)?[..]).with_context(|| url.clone())?;
            let repodata: Repodata = serde_json::from_slice(&json).with_context(|| url.clone())?;
            let usable =
                repodata.packages.into_iter().chain(repodata.older).filter(|(file, _)| !file.contains("-win_"));
            all.extend(usable.map(|(file, record)| (format!("{folder}/{file}"), record)));
        }
        Ok(Self(all))
    }

    pub fn newest(&self, package: &str, prefix: &str) -> Result<Pin> {
        let builds = || self.0.iter().filter(|(_, record)| record.name == package);
        let fitting = builds().filter(|(_, record)| is_within(&record.version, prefix));
        let newest = fitting.max_by_key(|(path, record)| {
            (record.version.parse::<Version>().ok(), record.build_number, path.ends_with(".conda"))
        });
        let (path, record) = newest.with_context(|| {
            let mut versions: Vec<&String> = builds().map(|(_, record)| &record.version).collect();
            versions.dedup();
            format!("conda-forge has no {package} {prefix}; it has {}", billet_api::text::list(versions))
        })?;
        Ok(Pin {
            archive: Archive::CondaForge,
            suite: None,
            package: package.into(),
            version: record.version.clone(),
            path: path.clone(),
            sha256: record.sha256.clone().with_context(|| format!("conda-forge lists no hash for {path}"))?,
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_prefix_ends_at_a_dot_and_leaves_out_pre_releases() {
        for (version, within) in [("1.3", true), ("1.3.9", true), ("1.34.0", false), ("1.3.0rc1", false)] {
            assert_eq!(super::is_within(version, "1.3"), within, "{version}");
        }
    }
}
