//! `identity.json`, which `identity` makes and reads, and `storage` must know when it salvages a STATE.

use billet_api::identity::{Fingerprint, HostKey, PublicKey, Seed};
use data_encoding::BASE64;
use serde::{Deserialize, Serialize};

use crate::model::state::Stored;

pub const IDENTITY: &str = "identity.json";

#[derive(Serialize, Deserialize)]
pub struct KeyFile {
    seed: String,
    /// Tells a damaged seed from a good one.
    fingerprint: Fingerprint,
}

impl Stored for KeyFile {
    const FILE: &str = IDENTITY;
}

impl KeyFile {
    pub fn new(seed: &Seed) -> Self {
        Self { seed: BASE64.encode(seed), fingerprint: HostKey::from_seed(seed).fingerprint() }
    }

    /// `None` if the seed is damaged.
    pub fn key(&self) -> Option<HostKey> {
        let seed = Seed::try_from(BASE64.decode(self.seed.as_bytes()).ok()?).ok()?;
        let key = HostKey::from_seed(&seed);
        (key.fingerprint() == self.fingerprint).then_some(key)
    }
}

/// The public key in these bytes, if they are a whole `identity.json`.
pub fn key_in(bytes: &[u8]) -> Option<PublicKey> {
    Some(serde_json::from_slice::<KeyFile>(bytes).ok()?.key()?.signing().public())
}
