//! The folder of a cluster's secrets. Its one file is written once, so a copy of it never goes out of date.

use std::fs::DirBuilder;
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use billet_api::identity;
use billet_api::name::HostName;
use billet_server::key::random_seed;
use data_encoding::BASE64;
use serde::{Deserialize, Serialize};

use crate::files;
use crate::pki::Authorities;

const FILE: &str = "cluster.json";
/// Is there once the cluster has had data. Without it, hosts that lost theirs would be taken for new ones.
const FOUNDED: &str = "founded";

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
    pub fn open(folder: &Path, name: &HostName, may_create: bool) -> Result<Self> {
        let path = folder.join(FILE);
        if may_create && !path.exists() && !is_founded(folder) {
            let (operator_seed, server_seed) = (Seed(random_seed()?), Seed(random_seed()?));
            let (version, name, authorities) = (files::VERSION, name.clone(), Authorities::new()?);
            if !folder.exists() {
                DirBuilder::new().recursive(true).mode(0o700).create(folder).context(folder.display().to_string())?;
                files::write(folder.join(".gitignore"), "*\n")?;
            }
            let mut draft = files::draft(&path)?;
            writeln!(
                draft,
                "{:#}",
                serde_json::json!(Self { version, name, operator_seed, server_seed, authorities })
            )?;
            files::commit(draft, &path, false)?;
        }
        let shown = path.display();
        let missing =
            || format!("{shown} is missing: bring it from where it is kept, or begin with `billet cluster config`");
        let secrets: Self = files::load(&path)?.with_context(missing)?;
        ensure!(secrets.name == *name, "{shown} is for the cluster {}, not for {name}", secrets.name);
        secrets.authorities.files().ok().with_context(|| format!("{shown} is damaged; restore it from a copy"))?;
        Ok(secrets)
    }
}

pub fn is_founded(folder: &Path) -> bool {
    folder.join(FOUNDED).exists()
}

pub fn mark_founded(folder: &Path) -> Result<()> {
    files::write(folder.join(FOUNDED), "This cluster has had data. Delete this file only to begin again with none.\n")
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn secrets_are_made_once_and_never_replaced() {
        let top = tempfile::tempdir().unwrap();
        let (folder, path) = (top.path().join("s"), top.path().join("s").join(FILE));
        let open = |name: &str, may_create| Secrets::open(&folder, &name.parse().unwrap(), may_create);
        let fault = |name: &str, may_create| open(name, may_create).err().unwrap().to_string();
        assert!(fault("a", false).contains("is missing"));
        assert_eq!(open("a", true).unwrap().operator_seed.0, open("a", true).unwrap().operator_seed.0);
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert!(fault("b", true).contains("is for the cluster a"));
        let good = std::fs::read_to_string(&path).unwrap();
        for (text, cause) in [
            (good[..900].to_owned(), "is damaged"),
            (good.replace("KEY-----\\nM", "KEY-----\\n"), "is damaged"),
            (good.replace("\"version\": 1", "\"version\": 2"), "needs a later release"),
        ] {
            std::fs::write(&path, &text).unwrap();
            assert!(fault("a", true).contains(cause) && std::fs::read_to_string(&path).unwrap() == text);
        }
        mark_founded(&folder).and_then(|()| files::remove(&path)).unwrap();
        assert!(fault("a", true).contains("is missing"));
    }
}
