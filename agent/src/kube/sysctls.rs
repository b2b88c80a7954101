//! Sets the site's `[sysctls]`, and puts back those that it no longer has.

use std::collections::BTreeMap;
use std::convert::Infallible;

use anyhow::{Result, ensure};
use billet_sys::files;
use billet_sys::modules::Index;
use billet_sys::paths::ORIGINAL_SYSCTLS;

use crate::model::channel::Input;
use crate::model::config::EffectiveConfig;

/// Settings that exist only once a module is loaded.
const MODULES: [(&str, &str); 2] = [("net/bridge/", "br_netfilter"), ("net/netfilter/", "nf_conntrack")];

pub async fn run(mut configs: Input<EffectiveConfig>) -> Result<Infallible> {
    loop {
        let wanted = configs.latest().config.sysctls.0.clone();
        for (_, module) in MODULES.iter().filter(|(start, _)| wanted.keys().any(|name| name.starts_with(start))) {
            Index::open()?.require(module)?;
        }
        let mut original: BTreeMap<String, String> = files::read_json(ORIGINAL_SYSCTLS).unwrap_or_default();
        original.retain(|name, value| wanted.contains_key(name) || files::sysctl(name, value).is_err());
        for name in wanted.keys().filter(|name| std::fs::exists(format!("/proc/sys/{name}")).unwrap_or(false)) {
            original.entry(name.clone()).or_insert_with(|| files::attribute(format!("/proc/sys/{name}")));
        }
        files::write(ORIGINAL_SYSCTLS, serde_json::to_vec(&original)?, files::PUBLIC)?;
        let faults = wanted.iter().filter_map(|(name, value)| files::sysctl(name, value).err());
        let faults: Vec<String> = faults.map(|error| format!("{error:#}")).collect();
        // The task then starts again, and so catches a link that comes later.
        ensure!(faults.is_empty(), "{}", faults.join("; "));
        configs.changed().await;
    }
}
