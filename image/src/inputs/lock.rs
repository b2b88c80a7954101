//! The lock file, and replacements for its entries.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use billet_api::arch::Arch;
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
    arm64: ForArm64,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct ForArm64 {
    same: Vec<String>,
    debian: BTreeMap<String, String>,
    debian_other: BTreeMap<String, BTreeMap<String, String>>,
}

impl Wanted {
    fn builtin(arch: Arch) -> Result<Self> {
        let mut wanted: Self = toml::from_str(include_str!("../../inputs.toml")).context("inputs.toml")?;
        if arch == Arch::Arm64 {
            let ForArm64 { same, debian, debian_other } = std::mem::take(&mut wanted.arm64);
            for table in wanted.debian_other.values_mut().chain([&mut wanted.debian]) {
                table.retain(|name, _| same.iter().any(|start| name.starts_with(start)));
            }
            wanted.debian.extend(debian);
            debian_other
                .into_iter()
                .for_each(|(suite, more)| wanted.debian_other.entry(suite).or_default().extend(more));
            wanted.conda.clear();
        }
        Ok(wanted)
    }
}

impl Lock {
    pub fn builtin(arch: Arch) -> Result<Self> {
        match arch {
            Arch::Amd64 => toml::from_str(include_str!("../../inputs.lock")).context("inputs.lock"),
            Arch::Arm64 => toml::from_str(include_str!("../../inputs-arm64.lock")).context("inputs-arm64.lock"),
        }
    }

    pub fn refresh(downloader: &Downloader, arch: Arch) -> Result<Self> {
        let wanted = Wanted::builtin(arch)?;
        let mut debian = debian::Archives::new(&wanted.debian_suite, arch);
        let mut inputs = BTreeMap::new();
        for (name, package) in wanted.debian {
            inputs.insert(name, debian.newest(downloader, &package)?);
        }
        for (suite, packages) in wanted.debian_other {
            let mut other = debian::Archives::new(&suite, arch);
            for (name, package) in packages {
                inputs.insert(name, Pin { suite: Some(suite.clone()), ..other.newest(downloader, &package)? });
            }
        }
        if !wanted.conda.is_empty() {
            let conda = conda::Index::fetch(downloader)?;
            for (package, version) in wanted.conda {
                inputs.insert(package.clone(), conda.newest(&package, &version)?);
            }
        }
        // Unchanged pins keep their date, and so give unchanged images.
        let old = Self::builtin(arch)?;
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
    pub(super) fn pin(&self, package: &str) -> Pin {
        Pin {
            archive: Archive::User,
            suite: None,
            package: package.into(),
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
        for arch in Arch::ALL {
            let (wanted, lock) = (Wanted::builtin(arch).unwrap(), Lock::builtin(arch).unwrap());
            let others = wanted.debian_other.values().flat_map(BTreeMap::keys);
            let mut names: Vec<&String> = wanted.debian.keys().chain(others).chain(wanted.conda.keys()).collect();
            names.sort();
            assert_eq!(lock.inputs.keys().collect::<Vec<_>>(), names, "run `cargo xtask lock`");
            assert!(wanted.conda.iter().all(|(name, version)| conda::is_within(&lock.inputs[name].version, version)));
        }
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
