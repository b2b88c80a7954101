//! The config that a host gets from its cluster.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The largest response of the server, in bytes. A host's config must fit in one.
pub const MAX_RESPONSE: usize = 512 * 1024;

/// The HostConfigs that apply to a host, and the secrets that they name.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RemoteConfig {
    pub layers: Vec<Layer>,
    /// By `HOST[:PORT]`.
    pub registry_logins: BTreeMap<String, Login>,
    pub proxy_login: Option<Login>,
    /// Why something that an operator meant the host to have is left out.
    pub omissions: Vec<String>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Login {
    pub username: String,
    pub password: String,
}

impl RemoteConfig {
    /// Stands for the layers. It is published, so the secrets have no part in it.
    pub fn digest(&self) -> String {
        use sha2::Digest;
        let hash = sha2::Sha256::digest(serde_json::to_vec(&self.layers).unwrap_or_default());
        data_encoding::HEXLOWER.encode(&hash[..16])
    }
}

/// A source of config as it travels and is stored.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Layer {
    pub origin: String,
    pub text: String,
}
