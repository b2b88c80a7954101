//! Rescue keys: how an operator is known to a running server while Kubernetes can vouch for nobody.

use anyhow::Result;
use billet_api::config::Endpoint;
use billet_api::identity::{PublicKey, SecretKey};
use billet_api::input::InputError;
use billet_api::stored;
use data_encoding::BASE64;
use serde::{Deserialize, Serialize};

use super::key::{Keyring, random_seed};
use crate::crds::ticket::Rescuer;

/// The file that the operator keeps. It has all that the cluster would otherwise be asked for.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RescueKey {
    version: u32,
    name: String,
    seed: String,
    /// Tells a damaged seed from a good one.
    key: PublicKey,
    pub servers: Vec<Endpoint>,
    pub server_keys: Vec<PublicKey>,
}

impl RescueKey {
    /// Makes one, in place of any of the same name.
    pub fn issue(keyring: &mut Keyring, name: &str, read_only: bool, servers: Vec<Endpoint>) -> Result<Self> {
        let seed = random_seed()?;
        let key = SecretKey::for_operator(&seed).public();
        keyring.rescuers.retain(|other| other.name != name);
        keyring.rescuers.push(Rescuer { name: name.into(), key, read_only });
        Ok(Self {
            version: 1,
            name: name.into(),
            seed: BASE64.encode(&seed),
            key,
            servers,
            server_keys: keyring.public(),
        })
    }

    pub fn parse(file: &str, bytes: &[u8]) -> Result<(Self, SecretKey), InputError> {
        let rescue: Self = stored::read_secret(file, bytes, "this is not a whole file from `billet key rescue`")?;
        let seed = BASE64.decode(rescue.seed.trim().as_bytes()).ok().and_then(|seed| seed.try_into().ok());
        match seed.map(|seed| SecretKey::for_operator(&seed)).filter(|secret| secret.public() == rescue.key) {
            None => Err(InputError::new(file, "seed", "it is damaged: it does not give the key beside it")),
            Some(secret) => Ok((rescue, secret)),
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;
    use k8s_openapi::api::core::v1::Secret;

    use super::*;

    #[test]
    fn a_rescue_key_of_version_1_is_known_to_its_server() {
        let read = |name: &str| std::fs::read(format!("../tests/fixtures/v1/{name}")).unwrap();
        let mut secret: Secret = serde_json::from_slice(&read("server-key/secret.json")).unwrap();
        secret.data.as_mut().unwrap().insert("rescuers-v1".into(), ByteString(read("rescue/rescuers.json")));
        let (_, key) = RescueKey::parse("f", &read("rescue/key.json")).unwrap();
        let expected = Rescuer { name: "on-call".into(), key: key.public(), read_only: false };
        assert_eq!(Keyring::decode(&secret).unwrap().rescuers, [expected]);
    }
}
