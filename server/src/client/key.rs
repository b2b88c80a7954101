//! The server's key, and the statements by which hosts get from earlier keys to it.
//!
//! They live in one Secret, so that every replica has the same ones and a change is atomic.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use billet_api::identity::record::NAMESPACE;
use billet_api::identity::succession::{MAX_CHAIN, Succession};
use billet_api::identity::{PublicKey, SecretKey, Seed};
use billet_api::input::InputError;
use billet_api::stored;
use data_encoding::BASE64;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Api, PostParams};
use serde::{Deserialize, Serialize};

use super::Cluster;
use crate::crds::ticket::Rescuer;

pub(crate) const NAME: &str = "billet-server-key";
// The name of an entry is its format's version.
const SEED: &str = "seed-v1";
const SPARE: &str = "spare-v1";
const SUCCESSIONS: &str = "successions-v1";
const RESCUERS: &str = "rescuers-v1";

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keyring {
    seed: Seed,
    /// The public half of a key that is kept offline.
    pub spare: Option<PublicKey>,
    pub successions: Vec<Succession>,
    pub rescuers: Vec<Rescuer>,
}

/// The file that an operator locks away.
#[derive(Serialize, Deserialize)]
pub struct Spare {
    version: u32,
    seed: String,
    /// Tells a damaged seed from a good one.
    key: PublicKey,
    /// For hosts that sleep from before the spare was made until after the Secret is lost.
    successions: Vec<Succession>,
}

pub fn random_seed() -> Result<Seed> {
    let mut seed = Seed::default();
    getrandom::fill(&mut seed)?;
    Ok(seed)
}

impl Keyring {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self { seed: random_seed()?, spare: None, successions: Vec::new(), rescuers: Vec::new() })
    }

    pub fn key(&self) -> SecretKey {
        SecretKey::for_server(&self.seed)
    }

    /// What a site config lists.
    pub fn public(&self) -> Vec<PublicKey> {
        [self.key().public()].into_iter().chain(self.spare).collect()
    }

    pub(crate) fn has_key_of(&self, other: &Self) -> bool {
        self.seed == other.seed
    }

    /// Whether this one has retired the key of an `earlier` one, or has spent its spare.
    pub(crate) fn succeeds(&self, earlier: &Self) -> bool {
        let keys = earlier.public();
        !self.has_key_of(earlier) && self.successions.iter().any(|step| keys.contains(&step.by))
    }

    /// Retires the key in favour of a new one.
    pub fn rotate(&mut self) -> Result<()> {
        self.rotate_to(random_seed()?);
        Ok(())
    }

    /// The same with this key, unless it has had its turn.
    pub fn rotate_to(&mut self, seed: Seed) {
        let (old, new) = (self.key(), SecretKey::for_server(&seed).public());
        if self.seed != seed && self.successions.iter().all(|step| step.by != new) {
            self.seed = seed;
            self.endorse(&old);
        }
    }

    fn endorse(&mut self, by: &SecretKey) {
        self.successions.push(Succession::sign(by, &self.public()));
        self.successions.drain(..self.successions.len().saturating_sub(MAX_CHAIN));
    }

    /// Makes a spare in place of any earlier one. Hosts learn of it through a rotation.
    pub fn make_spare(&mut self) -> Result<Spare> {
        let seed = random_seed()?;
        let key = SecretKey::for_server(&seed).public();
        self.spare = Some(key);
        self.rotate()?;
        Ok(Spare { version: 1, seed: BASE64.encode(&seed), key, successions: self.successions.clone() })
    }

    /// Spends a spare on leading its hosts to a new key.
    pub fn recover(&mut self, spare: &Spare) -> Result<()> {
        self.spare.take_if(|own| *own == spare.key);
        let lost = spare.successions.iter().filter(|step| !self.successions.contains(step));
        self.successions = lost.chain(&self.successions).cloned().collect();
        self.rotate()?;
        self.endorse(&spare.secret().context("the spare is damaged")?);
        Ok(())
    }

    pub(crate) fn decode(secret: &Secret) -> Result<Self, String> {
        let entry = |name: &str| secret.data.as_ref().and_then(|data| data.get(name)).map(|bytes| &bytes.0[..]);
        let damaged = |name: &str| {
            format!(
                "Secret {NAMESPACE}/{NAME}: {name} is damaged; restore it from a backup, or run `billet key recover`"
            )
        };
        let spare = entry(SPARE).map(|bytes| String::from_utf8_lossy(bytes).parse()).transpose();
        let successions = entry(SUCCESSIONS).map(serde_json::from_slice).transpose();
        let rescuers = entry(RESCUERS).map(serde_json::from_slice).transpose();
        Ok(Self {
            rescuers: rescuers.map_err(|_| damaged(RESCUERS))?.unwrap_or_default(),
            seed: entry(SEED).and_then(|bytes| bytes.try_into().ok()).ok_or_else(|| damaged(SEED))?,
            spare: spare.map_err(|_| damaged(SPARE))?,
            successions: successions.map_err(|_| damaged(SUCCESSIONS))?.unwrap_or_default(),
        })
    }

    fn encode(&self, mut secret: Secret) -> Result<Secret> {
        secret.metadata.name = Some(NAME.into());
        let data = secret.data.get_or_insert_with(BTreeMap::new);
        data.remove(SPARE);
        data.extend(self.spare.map(|key| (SPARE.into(), ByteString(key.to_string().into()))));
        data.insert(SEED.into(), ByteString(self.seed.into()));
        data.insert(SUCCESSIONS.into(), ByteString(serde_json::to_vec(&self.successions)?));
        data.insert(RESCUERS.into(), ByteString(serde_json::to_vec(&self.rescuers)?));
        Ok(secret)
    }
}

impl Spare {
    pub fn parse(file: &str, bytes: &[u8]) -> Result<Self, InputError> {
        let spare: Self = stored::read_secret(file, bytes, "this is not a whole file from `billet key spare`")?;
        if spare.secret().is_none() {
            return Err(InputError::new(file, "seed", "it is damaged: it does not give the key beside it"));
        }
        Ok(spare)
    }

    fn secret(&self) -> Option<SecretKey> {
        let seed = BASE64.decode(self.seed.trim().as_bytes()).ok()?.try_into().ok()?;
        Some(SecretKey::for_server(&seed)).filter(|key| key.public() == self.key)
    }
}

pub(crate) fn secrets(cluster: &Cluster) -> Api<Secret> {
    Api::namespaced(cluster.client.clone(), NAMESPACE)
}

pub(crate) async fn fetch(cluster: &Cluster) -> Result<Option<Secret>> {
    secrets(cluster).get_opt(NAME).await.map_err(cluster.failed("read the server's key"))
}

pub async fn read(cluster: &Cluster) -> Result<Option<Keyring>> {
    fetch(cluster).await?.as_ref().map(Keyring::decode).transpose().map_err(|cause| anyhow!(cause))
}

/// Makes the key if there is none. A damaged one is never replaced: every host has it pinned.
pub async fn ensure(cluster: &Cluster) -> Result<Keyring> {
    ensure_from(cluster, random_seed()?).await
}

pub async fn ensure_from(cluster: &Cluster, seed: Seed) -> Result<Keyring> {
    if let Some(keyring) = read(cluster).await? {
        return Ok(keyring);
    }
    let keyring = Keyring { seed, ..Keyring::new()? };
    match secrets(cluster).create(&PostParams::default(), &keyring.encode(Secret::default())?).await {
        Err(kube::Error::Api(status)) if status.code == 409 => read(cluster).await?.context("the key was deleted"),
        result => result.map(|_| keyring).map_err(cluster.failed("store the server's key")),
    }
}

/// Changes the keyring, unless someone else does so meanwhile. With `mend`, a lost or damaged one is begun anew.
pub async fn change(cluster: &Cluster, mend: bool, edit: impl FnOnce(&mut Keyring) -> Result<()>) -> Result<Keyring> {
    let old = fetch(cluster).await?;
    let missing = "the cluster has no server key; run `billet install`, or `billet key recover` if it had one";
    let mut keyring = match old.as_ref().ok_or_else(|| missing.into()).and_then(Keyring::decode) {
        Err(_) if mend => Keyring::new()?,
        found => found.map_err(|cause| anyhow!(cause))?,
    };
    edit(&mut keyring)?;
    let (api, params) = (secrets(cluster), PostParams::default());
    let written = match old {
        Some(old) => api.replace(NAME, &params, &keyring.encode(old)?).await,
        None => api.create(&params, &keyring.encode(Secret::default())?).await,
    };
    written.map(|_| keyring).map_err(cluster.failed("store the server's key"))
}

#[cfg(test)]
mod tests {
    use billet_api::identity::succession::follow;

    use super::*;

    #[test]
    fn a_spare_brings_back_every_host_and_is_then_spent() {
        let mut lost = Keyring::new().unwrap();
        let mut sleepers = vec![lost.public()];
        let file = serde_json::to_vec(&lost.make_spare().unwrap()).unwrap();
        sleepers.push(lost.public());
        lost.rotate().unwrap();
        sleepers.push(lost.public());

        for mut keyring in [Keyring::new().unwrap(), lost] {
            let meanwhile = keyring.public();
            keyring.recover(&Spare::parse("f", &file).unwrap()).unwrap();
            assert!(Keyring::decode(&keyring.encode(Secret::default()).unwrap()).unwrap() == keyring);
            for held in sleepers.iter().chain([&meanwhile]) {
                assert_eq!(follow(held, &keyring.successions), [keyring.key().public()]);
            }
        }
    }

    #[test]
    fn a_secret_and_a_spare_of_version_1_open_whole() {
        let read = |name: &str| std::fs::read(format!("../tests/fixtures/v1/server-key/{name}")).unwrap();
        let first = ["ed25519:TmTVEO67z4qv2gcgdxg+9leTMI6T40SAVZkFZEzJyUU=".parse().unwrap()];
        let mut secret: Secret = serde_json::from_slice(&read("secret.json")).unwrap();
        let (keyring, spare) = (Keyring::decode(&secret).unwrap(), Spare::parse("f", &read("spare.json")).unwrap());
        assert_eq!((follow(&first, &keyring.successions), keyring.spare), (&keyring.public()[..], Some(spare.key)));
        let mut fresh = Keyring::new().unwrap();
        fresh.recover(&spare).unwrap();
        assert_eq!(follow(&first, &fresh.successions), fresh.public());

        // One that was never rotated may have the seed alone.
        secret.data.as_mut().unwrap().retain(|entry, _| entry == SEED);
        assert_eq!(Keyring::decode(&secret).unwrap().public(), [keyring.key().public()]);
    }

    #[test]
    fn a_damaged_spare_is_refused_without_being_quoted() {
        let spare = Keyring::new().unwrap().make_spare().unwrap();
        let good = serde_json::to_string_pretty(&spare).unwrap();
        assert!(Spare::parse("f", format!("\u{feff}{}", good.replace('\n', "\r\n")).as_bytes()).is_ok());
        for (text, cause) in [
            (good.replace(&spare.seed, &BASE64.encode(&[7; 32])), "f: seed: it is damaged"),
            (good.replace("\"version\": 1", "\"version\": 2"), "f: version: 2 needs a later release"),
            (format!("{:?}", spare.seed), "f:1: this is not a whole file"),
        ] {
            let error = Spare::parse("f", text.as_bytes()).err().unwrap().to_string();
            assert!(error.starts_with(cause) && !error.contains(&spare.seed), "{error}");
        }
    }
}
