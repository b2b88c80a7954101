//! The folder of a cluster's secrets. Only a rotation changes their file.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use billet_api::identity::{self, SecretKey};
use billet_api::name::HostName;
use billet_api::stored;
use billet_server::client::key::random_seed;
use data_encoding::BASE64;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::origin::{self, SECRETS_FILE};
use crate::pki::{Authorities, Trusted};
use crate::protocol::{Encryption, Overlap};
use crate::{archive, files, revocations};

pub const KUBECONFIG: &str = "kubeconfig";
pub const RELEASE_KEY: &str = "release.key";
pub const S3_LOGIN: &str = "s3.json";
/// With these, the cluster's Secrets are encrypted. The first release must refuse them: it would send hosts no key.
const VERSION: u32 = 2;
/// So many rotations a pod can outlast.
const MAX_CROSS_CERTIFICATES: usize = 4;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Secrets {
    version: u32,
    name: HostName,
    /// The operator's key derives from it, as do those for Secrets and for snapshots.
    operator_seed: Seed,
    /// The oldest first.
    #[serde(default)]
    former_operator_seeds: Vec<Seed>,
    /// Of the key that `billet serve` began with, or had after the last rotation.
    pub server_seed: Seed,
    authorities: Authorities,
    /// Each authority as the one before it has signed it, the newest first.
    #[serde(default)]
    cross_certificates: Vec<String>,
    /// Unless the first release began the cluster.
    #[serde(default)]
    pub has_safe_defaults: bool,
    pub rotation: Option<Rotation>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rotation {
    /// The one that is under way. Every host has been through those before it.
    pub stage: Stage,
    former: Authorities,
    was_encrypted: bool,
    pub server_seed: Seed,
}

/// Hosts that are one stage apart work together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    /// The servers accept the new keys too.
    Trust,
    /// They sign and encrypt with those.
    Sign,
    /// Hosts and pods are told of the new authority, and get new credentials.
    Publish,
    /// The old keys open nothing.
    Retire,
}

/// What the hosts get of the secrets, at the present stage.
pub struct Share {
    pub authorities: Authorities,
    pub overlap: Option<Overlap>,
    pub cross_certificates: Vec<String>,
    pub encryption: Option<Encryption>,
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

impl Seed {
    fn derive(&self, purpose: &str) -> identity::Seed {
        Sha256::new().chain_update(format!("billet {purpose} v1\0")).chain_update(self.0).finalize().into()
    }
}

impl Share {
    pub fn trusted(&self) -> Trusted {
        self.overlap.iter().fold(self.authorities.public(), |own, overlap| own.and(&overlap.others))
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
            former_operator_seeds: Vec::new(),
            server_seed: Seed(random_seed()?),
            authorities: Authorities::new(1)?,
            cross_certificates: Vec::new(),
            has_safe_defaults: true,
            rotation: None,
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
        let bytes = files::read(&path)?.with_context(missing)?;
        let secrets: Self = stored::read_secret_up_to(VERSION, &shown.to_string(), &bytes, files::DAMAGED)?;
        ensure!(secrets.name == *name, "{shown} is for the cluster {}, not for {name}", secrets.name);
        secrets.authorities.files().ok().with_context(|| format!("{shown} is damaged; restore it from a copy"))?;
        Ok(secrets)
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        files::write(folder.join(SECRETS_FILE), format!("{:#}\n", serde_json::json!(self)))
    }

    pub fn is_rotated(&self) -> bool {
        !self.former_operator_seeds.is_empty()
    }

    /// The oldest first.
    fn seeds(&self) -> impl DoubleEndedIterator<Item = &Seed> {
        self.former_operator_seeds.iter().chain([&self.operator_seed])
    }

    /// It is derived, so that copies from before there was a release key all come to the same one.
    pub fn release_seed(&self) -> identity::Seed {
        self.seeds().next().unwrap_or(&self.operator_seed).derive("release seed")
    }

    pub fn operator_key(&self) -> SecretKey {
        SecretKey::for_operator(&self.operator_seed.0)
    }

    /// The newest first. A host that was away during a rotation, or has an older site config, obeys a former one.
    pub fn operator_keys(&self) -> Vec<SecretKey> {
        self.seeds().rev().map(|seed| SecretKey::for_operator(&seed.0)).collect()
    }

    /// The newest first.
    pub fn snapshot_keys(&self) -> Result<Vec<age::pq::Identity>> {
        self.seeds().rev().map(|seed| archive::identity(&seed.derive("snapshot key"))).collect()
    }

    pub fn share(&self) -> Share {
        let keys: Vec<String> = self.seeds().map(|seed| BASE64.encode(&seed.derive("secrets key"))).collect();
        let newest = keys.len() - 1;
        let mut share = Share {
            authorities: self.authorities.clone(),
            overlap: None,
            cross_certificates: self.cross_certificates.clone(),
            encryption: (self.version >= VERSION).then_some(Encryption { keys, in_use: Some(newest) }),
        };
        let Some(Rotation { stage, former, was_encrypted, .. }) = &self.rotation else { return share };
        match stage {
            Stage::Trust => {
                share.authorities = former.clone();
                share.overlap = Some(Overlap { others: self.authorities.public(), is_published: false });
                share.cross_certificates = self.cross_certificates.iter().skip(1).cloned().collect();
                let in_use = newest.checked_sub(1).filter(|_| *was_encrypted);
                share.encryption = share.encryption.map(|encryption| Encryption { in_use, ..encryption });
            }
            Stage::Sign | Stage::Publish => {
                share.overlap = Some(Overlap { others: former.public(), is_published: *stage == Stage::Sign });
            }
            Stage::Retire => {}
        }
        share
    }

    /// Begins a rotation, takes one to its next stage, or ends it.
    pub fn advanced(&self) -> Result<Self> {
        let mut next = self.clone();
        let Some(rotation) = &mut next.rotation else {
            next.former_operator_seeds.push(std::mem::replace(&mut next.operator_seed, Seed(random_seed()?)));
            next.authorities = Authorities::new(next.former_operator_seeds.len() + 1)?;
            next.cross_certificates.insert(0, self.authorities.cluster.cross_sign(&next.authorities.cluster)?);
            next.cross_certificates.truncate(MAX_CROSS_CERTIFICATES);
            let (former, was_encrypted) = (self.authorities.clone(), self.version >= VERSION);
            let rotation = Rotation { stage: Stage::Trust, former, was_encrypted, server_seed: Seed(random_seed()?) };
            return Ok(Self { version: VERSION, rotation: Some(rotation), ..next });
        };
        match rotation.stage {
            Stage::Trust => rotation.stage = Stage::Sign,
            Stage::Sign => rotation.stage = Stage::Publish,
            Stage::Publish => rotation.stage = Stage::Retire,
            Stage::Retire => (next.server_seed, next.rotation) = (rotation.server_seed.clone(), None),
        }
        Ok(next)
    }
}

/// Has Git ignore the folder. In one that holds other files or has a `.gitignore`, only Billet's are named.
pub fn keep_from_git(folder: &Path) -> Result<()> {
    let own = [SECRETS_FILE, KUBECONFIG, RELEASE_KEY, S3_LOGIN, revocations::FILE, origin::UNUSED, origin::FOUNDED];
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

    fn open(folder: &str) -> Secrets {
        let path = Path::new("../tests/fixtures").join(folder);
        let name = serde_json::from_slice::<serde_json::Value>(&fs::read(path.join(SECRETS_FILE)).unwrap()).unwrap();
        Secrets::open(&path, &name["name"].as_str().unwrap().parse().unwrap()).unwrap()
    }

    #[test]
    fn hosts_that_are_one_stage_apart_accept_what_the_other_signs_and_writes() {
        let first = open("v1/cluster/secrets");
        let all: Vec<Secrets> =
            std::iter::successors(Some(first.clone()), |last| last.advanced().ok()).take(11).collect();
        for (one, other) in all.iter().zip(&all[1..]).flat_map(|(a, b)| [(a, b), (b, a)]) {
            let (one, other) = (one.share(), other.share());
            for ((_, signer), (name, trusted)) in one.authorities.public().files().iter().zip(other.trusted().files()) {
                assert!(trusted.contains(signer), "{name}");
            }
            if let Some(Encryption { keys, in_use: Some(place) }) = one.encryption {
                assert_eq!(other.encryption.unwrap().keys.get(place), Some(&keys[place]));
            }
        }
        for (before, after) in [(&all[0], &all[5]), (&all[5], &all[10])] {
            assert!(after.rotation.is_none() && after.release_seed() == first.release_seed());
            assert!(after.server_seed.0 != before.server_seed.0 && !after.has_safe_defaults);
            for ((_, old), (name, trusted)) in
                before.authorities.public().files().iter().zip(after.share().trusted().files())
            {
                assert!(!trusted.contains(old), "{name}");
            }
        }
    }

    #[test]
    fn secrets_of_version_2_open_whole_with_their_keys_and_their_snapshot() {
        let (secrets, folder) = (open("v2/rotation"), Path::new("../tests/fixtures/v2/rotation"));
        let read =
            |name: &str| serde_json::from_slice::<serde_json::Value>(&fs::read(folder.join(name)).unwrap()).unwrap();
        assert_eq!(serde_json::json!(secrets), read(SECRETS_FILE));
        assert_eq!(serde_json::json!(secrets.share().encryption), read("control-plane.json")["encryption"]);
        for name in ["control-plane.json", "../taints/control-plane.json"] {
            let config: crate::protocol::ControlPlaneConfig = serde_json::from_value(read(name)).unwrap();
            assert_eq!(serde_json::json!(config), read(name));
        }
        let mut plain = tempfile::tempfile().unwrap();
        let archive = fs::File::open(folder.join("snapshot.db.zst.age")).unwrap();
        archive::unpack(archive, &secrets.snapshot_keys().unwrap(), &mut plain).unwrap();
        crate::snapshot::verify(&plain).unwrap();
    }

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
            (good.replace("\"version\": 2", "\"version\": 3"), "needs a later release"),
        ] {
            fs::write(&path, &text).unwrap();
            assert!(create().is_err() && fault("a").contains(cause) && fs::read_to_string(&path).unwrap() == text);
        }
        origin::mark_founded(&folder).and_then(|()| files::remove(&path)).unwrap();
        assert!(Secrets::exist(&folder) && fault("a").contains("is missing"));
    }
}
