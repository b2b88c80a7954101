//! A pod on the built-in network, as the CNI plugin has noted it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use billet_sys::files;
use billet_sys::paths::ATTACHMENTS;
use serde::{Deserialize, Serialize};

/// The plugin's name, in `/opt/cni/bin` and in the network's list.
pub const PLUGIN: &str = "billet-policy";
/// What the agent answers when the pod may start. Any other line says why not.
pub const ADMITTED: &str = "admitted";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// Its port on the bridge.
    pub port: String,
    pub ips: Vec<IpAddr>,
}

impl Attachment {
    /// By the path of the file.
    pub fn all() -> BTreeMap<String, Self> {
        let paths = files::names(ATTACHMENTS).into_iter().map(|name| format!("{ATTACHMENTS}/{name}"));
        paths
            .filter(|path| path.ends_with(".json"))
            .filter_map(|path| Some((path.clone(), files::read_json(path).ok()?)))
            .collect()
    }

    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}
