//! Sets the site's `[sysctls]`, and puts back those that it no longer has.

use std::collections::BTreeMap;
use std::convert::Infallible;

use anyhow::{Result, ensure};

use super::Node;
use crate::files;
use crate::modules::Index;

/// Settings that exist only once a module is loaded.
const MODULES: [(&str, &str); 2] = [("net/bridge/", "br_netfilter"), ("net/netfilter/", "nf_conntrack")];

/// The values from before the config set them.
const ORIGINAL: &str = "/run/billet/sysctls.json";

pub async fn run(node: &Node) -> Result<Infallible> {
    let mut configs = node.site_config.subscribe();
    loop {
        let wanted = configs.borrow_and_update().sysctls.0.clone();
        for (_, module) in MODULES.iter().filter(|(start, _)| wanted.keys().any(|name| name.starts_with(start))) {
            Index::open()?.require(module)?;
        }
        let mut original: BTreeMap<String, String> = files::read_json(ORIGINAL).unwrap_or_default();
        original.retain(|name, value| wanted.contains_key(name) || files::sysctl(name, value).is_err());
        for name in wanted.keys().filter(|name| std::fs::exists(format!("/proc/sys/{name}")).unwrap_or(false)) {
            original.entry(name.clone()).or_insert_with(|| files::attribute(format!("/proc/sys/{name}")));
        }
        files::write(ORIGINAL, serde_json::to_vec(&original)?, files::PUBLIC)?;
        let faults = wanted.iter().filter_map(|(name, value)| files::sysctl(name, value).err());
        let faults: Vec<String> = faults.map(|error| format!("{error:#}")).collect();
        // The part then starts again, and so catches a link that comes later.
        ensure!(faults.is_empty(), "{}", faults.join("; "));
        configs.changed().await?;
    }
}
