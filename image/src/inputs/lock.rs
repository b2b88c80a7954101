//! The lock file, and replacements for its entries.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::download::Downloader;
use super::pin::{Archive, Pin};
use super::{conda, debian};

#[derive(Serialize, Deserialize)]
pub struct Lock {
    version: u32,
    pub epoch: u64,
    pub debian_suite: String,
    pub inputs: BTreeMap<String, Pin>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Wanted {
    debian_suite: String,
    debian: BTreeMap<String, String>,
    debian_other: BTreeMap<String, BTreeMap<String, String>>,
    conda: BTreeMap<String, String>,
}

impl Wanted {
    fn builtin() -> Result<Self> {
        toml::from_str(include_str!("../../inputs.toml")).context("inputs.toml")
    }
}

impl Lock {
    pub fn builtin() -> Result<Self> {
        toml::from_str(include_str!("../../inputs.lock")).context("inputs.lock")
    }

    pub fn refresh(downloader: &Downloader) -> Result<Self> {
        let wanted = Wanted::builtin()?;
        let (mut debian, conda) = (debian::Archives::new(&wanted.debian_suite), conda::Index::fetch(downloader)?);
        let mut inputs = BTreeMap::new();
        for (name, package) in wanted.debian {
            inputs.insert(name, debian.newest(downloader, &package)?);
        }
        for (suite, packages) in wanted.debian_other {
            let mut other = debian::Archives::new(&suite);
            for (name, package) in packages {
                inputs.insert(name, Pin { suite: Some(suite.clone()), ..other.newest(downloader, &package)? });
            }
        }
        for (package, version) in wanted.conda {
            inputs.insert(package.clone(), conda.newest(&package, &version)?);
        }
        // Unchanged pins keep their date, and so give unchanged images.
        let old = Self::builtin()?;
        let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs();
        let epoch = if old.inputs == inputs { old.epoch } else { now - now % 86_400 };
        Ok(Self { version: 1, epoch, debian_suite: wanted.debian_suite, inputs })
    }

    pub fn to_text(&self) -> Result<String> {
        Ok(format!("# Written by `cargo xtask lock` from inputs.toml.\n\n{}", toml::to_string(self)?))
    }
}

/// `NAME=LOCATION@sha256:HASH`: a file or URL to use in place of a pinned input.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Replacement {
    pub(super) name: String,
    pub(super) location: String,
    sha256: String,
}

impl Replacement {
    /// The location stays out of the pin, because pins are published and a URL may hold a secret.
    pub(super) fn pin(&self, old: &Pin) -> Pin {
        Pin {
            archive: Archive::User,
            suite: None,
            package: old.package.clone(),
            version: format!("custom-{}", &self.sha256[..12]),
            path: String::new(),
            sha256: self.sha256.clone(),
        }
    }
}

impl FromStr for Replacement {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text.split_once('=').and_then(|(name, rest)| Some((name, rest.rsplit_once("@sha256:")?)));
        let Some((name, (location, sum))) = parts.filter(|(_, (location, _))| !location.is_empty()) else {
            return Err("expected NAME=PATH@sha256:HASH or NAME=URL@sha256:HASH".into());
        };
        if sum.len() != 64 || !sum.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err("a SHA-256 hash has 64 hexadecimal digits".into());
        }
        Ok(Self { name: name.into(), location: location.into(), sha256: sum.to_ascii_lowercase() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lock_file_pins_exactly_what_is_wanted() {
        let (wanted, lock) = (Wanted::builtin().unwrap(), Lock::builtin().unwrap());
        let others = wanted.debian_other.values().flat_map(BTreeMap::keys);
        let mut names: Vec<&String> = wanted.debian.keys().chain(others).chain(wanted.conda.keys()).collect();
        names.sort();
        assert_eq!(lock.inputs.keys().collect::<Vec<_>>(), names, "run `cargo xtask lock`");
        assert!(wanted.conda.iter().all(|(name, version)| conda::is_within(&lock.inputs[name].version, version)));
    }

    #[test]
    fn a_replacement_needs_a_name_a_place_and_a_whole_hash() {
        let sum = "AB".repeat(32);
        let parsed: Replacement = format!("runc=https://u@h.test/a=b@sha256:{sum}").parse().unwrap();
        assert_eq!(
            (&*parsed.name, &*parsed.location, parsed.sha256),
            ("runc", "https://u@h.test/a=b", "ab".repeat(32))
        );
        for bad in ["runc=/a".into(), format!("runc=@sha256:{sum}"), "runc=/a@sha256:ab".into()] {
            assert!(bad.parse::<Replacement>().is_err(), "{bad}");
        }
    }
}
