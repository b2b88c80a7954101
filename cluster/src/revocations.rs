//! The file in which an operator's folder and each control-plane host keep what a restore must not bring back.

use std::path::Path;

use anyhow::Result;
use billet_api::stored::VERSION;
use billet_server::operator::revoke::Revocations;
use serde::{Deserialize, Serialize};

use crate::files;

pub const FILE: &str = "revocations.json";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Saved {
    version: u32,
    /// When the cluster was last seen to agree, in Unix seconds.
    pub read_at: Option<u64>,
    /// Set from when the cluster's data goes back in time until this record has been applied to it.
    pub is_pending: bool,
    pub revocations: Revocations,
}

impl Saved {
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        Ok(files::load(folder.as_ref().join(FILE))?.unwrap_or_default())
    }

    pub fn new(revocations: Revocations) -> Self {
        Self { read_at: Some(billet_server::now()), revocations, ..Self::default() }
    }

    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        files::write(folder.as_ref().join(FILE), serde_json::to_vec(&Self { version: VERSION, ..self.clone() })?)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_record_of_version_1_opens_whole() {
        let folder = Path::new("../tests/fixtures/v2/cluster");
        let saved = Saved::load(folder).unwrap();
        assert_eq!(saved.revocations.hosts.len(), 1);
        assert_eq!(Some(json!(saved)), files::load::<Value>(folder.join(FILE)).unwrap());
    }
}
