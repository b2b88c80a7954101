//! The folder of a cluster's secrets. Their file is written once, so a copy of it never goes out of date.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use billet_api::identity;
use billet_api::name::HostName;
use billet_api::stored::VERSION;
use billet_server::client::key::random_seed;
use data_encoding::BASE64;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::origin::{self, SECRETS_FILE};
use crate::pki::Authorities;
use crate::{files, revocations};

pub const KUBECONFIG: &str = "kubeconfig";
pub const RELEASE_KEY: &str = "release.key";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Secrets {
    version: u32,
    name: HostName,
    pub operator_seed: Seed,
    /// Of the first key of `billet serve`.
    pub server_seed: Seed,
    pub authorities: Authorities,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Seed(pub identity::Seed);

impl From<Seed> for String {
    fn from(seed: Seed) -> Self {
        BASE64.encode(&seed.0)
    }
}

impl TryFrom<String> for Seed {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        BASE64.decode(text.as_bytes()).ok().and_then(|bytes| bytes.try_into().ok()).map(Self).ok_or("not a seed")
    }
}

impl Secrets {
    pub fn exist(folder: &Path) -> bool {
        folder.join(SECRETS_FILE).exists() || origin::is_founded(folder)
    }

    /// Never in place of others.
    pub fn create(folder: &Path, name: &HostName) -> Result<()> {
        let secrets = Self {
            version: VERSION,
            name: name.clone(),
            operator_seed: Seed(random_seed()?),
            server_seed: Seed(random_seed()?),
            authorities: Authorities::new()?,
        };
        DirBuilder::new().recursive(true).mode(0o700).create(folder).context(folder.display().to_string())?;
        keep_from_git(folder)?;
        let path = folder.join(SECRETS_FILE);
        let text = format!("{:#}\n", serde_json::json!(secrets));
        billet_files::create(&path, text.as_bytes(), files::SECRET)
            .with_context(|| format!("cannot write {}", path.display()))?;
        origin::mark_unused(folder, false)
    }

    pub fn open(folder: &Path, name: &HostName) -> Result<Self> {
        let path = folder.join(SECRETS_FILE);
        let shown = path.display();
        let missing =
            || format!("{shown} is missing: bring it from where it is kept, or begin with `billet cluster config`");
        let secrets: Self = files::load(&path)?.with_context(missing)?;
        ensure!(secrets.name == *name, "{shown} is for the cluster {}, not for {name}", secrets.name);
        secrets.authorities.files().ok().with_context(|| format!("{shown} is damaged; restore it from a copy"))?;
        Ok(secrets)
    }

    /// It is derived, so that copies from before there was a release key all come to the same one.
    pub fn release_seed(&self) -> identity::Seed {
        Sha256::new().chain_update(b"billet release seed v1\0").chain_update(self.operator_seed.0).finalize().into()
    }
}

/// Has Git ignore the folder. In one that holds other files or has a `.gitignore`, only Billet's are named.
pub fn keep_from_git(folder: &Path) -> Result<()> {
    let own = [SECRETS_FILE, KUBECONFIG, RELEASE_KEY, revocations::FILE, origin::UNUSED, origin::FOUNDED];
    let path = folder.join(".gitignore");
    let attempt = || {
        let mut text = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            read => read?,
        };
        let has =
            |wanted: &str| text.split(|byte| *byte == b'\n').any(|line| line.trim_ascii_end() == wanted.as_bytes());
        let mut missing: Vec<String> = own.iter().map(|name| format!("/{name}")).filter(|line| !has(line)).collect();
        if has("*") || missing.is_empty() {
            return Ok(());
        }
        if fs::read_dir(folder)?.flatten().all(|entry| own.iter().any(|name| entry.file_name() == *name)) {
            missing = vec!["*".into()];
        }
        if text.last().is_some_and(|last| *last != b'\n') {
            text.push(b'\n');
        }
        text.extend(format!("{}\n", missing.join("\n")).into_bytes());
        billet_files::write(&path, &text, 0o644)
    };
    attempt().with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn secrets_are_made_once_and_never_replaced() {
        let top = tempfile::tempdir().unwrap();
        let (folder, path) = (top.path().join("s"), top.path().join("s").join(SECRETS_FILE));
        let create = || Secrets::create(&folder, &"a".parse().unwrap());
        let fault = |name: &str| Secrets::open(&folder, &name.parse().unwrap()).err().unwrap().to_string();
        assert!(fault("a").contains("is missing") && !Secrets::exist(&folder));
        create().unwrap();
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert!(fault("b").contains("is for the cluster a"));
        let good = fs::read_to_string(&path).unwrap();
        for (text, cause) in [
            (good[..900].to_owned(), "is damaged"),
            (good.replace("KEY-----\\nM", "KEY-----\\n"), "is damaged"),
            (good.replace("\"version\": 1", "\"version\": 2"), "needs a later release"),
        ] {
            fs::write(&path, &text).unwrap();
            assert!(create().is_err() && fault("a").contains(cause) && fs::read_to_string(&path).unwrap() == text);
        }
        origin::mark_founded(&folder).and_then(|()| files::remove(&path)).unwrap();
        assert!(Secrets::exist(&folder) && fault("a").contains("is missing"));
    }
}
