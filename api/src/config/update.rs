//! Whose releases a host takes, where it finds them, and what a new one must pass.

use serde::Deserialize;

use super::Mirror;
use super::fault::{Fault, require, within_limit};
use crate::identity::PublicKey;
use crate::labels;
use crate::name::HostName;

const MAX_ENTRIES: usize = 16;

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Update {
    /// Public keys that may sign releases, as `billet release key` prints them.
    pub keys: Vec<PublicKey>,
    /// Copies of the folder of releases, which are tried before the one that the rollout names.
    pub mirrors: Vec<Mirror>,
    /// How long a new release has to prove itself.
    pub trial_seconds: u32,
    /// Addresses that must answer a GET with success.
    pub check_urls: Vec<Mirror>,
    /// Each is `NAMESPACE/LABEL=VALUE`. The host must have such pods, and they must be Ready.
    pub check_pods: Vec<String>,
}

impl Default for Update {
    fn default() -> Self {
        Self { keys: vec![], mirrors: vec![], trial_seconds: 600, check_urls: vec![], check_pods: vec![] }
    }
}

impl Update {
    pub(super) fn check(&self) -> Result<(), Fault> {
        within_limit("update.keys", self.keys.len(), MAX_ENTRIES)?;
        within_limit("update.mirrors", self.mirrors.len(), MAX_ENTRIES)?;
        within_limit("update.check_urls", self.check_urls.len(), MAX_ENTRIES)?;
        within_limit("update.check_pods", self.check_pods.len(), MAX_ENTRIES)?;
        require((60..=7200).contains(&self.trial_seconds), "update.trial_seconds", || "expected 60 to 7200".into())?;
        for (index, pods) in self.check_pods.iter().enumerate() {
            let parts = pods.split_once('/').and_then(|(namespace, label)| Some((namespace, label.split_once('=')?)));
            let checked = match parts {
                Some((namespace, (key, value))) => namespace.parse::<HostName>().and(labels::check_label(key, value)),
                None => Err("expected NAMESPACE/LABEL=VALUE, such as kube-system/k8s-app=cilium".into()),
            };
            checked.map_err(|cause| (format!("update.check_pods[{index}]"), cause))?;
        }
        Ok(())
    }
}
