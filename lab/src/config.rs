//! The site config of a lab's hosts: the user's own, moved into the lab's cluster.

use anyhow::Result;
use billet_api::config::{Source, parse_toml};
use toml::Value;

/// The keys of `[cluster]` that say which cluster it is, and which add-ons that brings.
const OF_THE_CLUSTER: [&str; 12] = [
    "api_server",
    "api_servers",
    "ca",
    "client_ca",
    "cni",
    "dns",
    "domain",
    "kube_proxy",
    "kubernetes_version",
    "operator_keys",
    "pod_cidrs",
    "service_cidrs",
];

/// `own` is the user's file with its name. `derived` says which cluster to join, and whom to trust.
pub fn merge(own: Option<(&str, &Source)>, derived: &str) -> Result<String> {
    let derived = Source::parse_part("the lab's config", derived.as_bytes())?;
    let Some((name, own)) = own else { return Ok(derived.to_text()) };
    let mut table = parse_toml(name, &own.to_text())?;
    table.retain(|section, _| !["enrol", "kops"].contains(&section));
    if let Some(Value::Table(cluster)) = table.get_mut("cluster") {
        cluster.retain(|key, _| !OF_THE_CLUSTER.contains(&key));
    }
    let keys = derived.config().update.keys.iter().chain(&own.config().update.keys).map(|key| key.to_string().into());
    let keys =
        Source::parse_part(name, format!("version = 1\nupdate.keys = {}", Value::Array(keys.collect())).as_bytes())?;
    let own = Source::parse_part(name, table.to_string().as_bytes())?;
    Ok(Source::stack(&[(name, &own), ("the lab's config", &derived), (name, &keys)])?.to_text())
}

#[cfg(test)]
mod tests {
    use billet_api::identity::SecretKey;

    use super::*;

    #[test]
    fn a_real_sites_config_keeps_its_settings_and_leads_nowhere_but_to_the_lab() {
        let [theirs, ours] = [1, 2].map(|seed| SecretKey::for_release(&[seed; 32]).public());
        let own = format!(
            "version = 1\nkubelet.maxPods = 9\nupdate.keys = ['{theirs}']\nenrol.servers = ['https://real.test']\n\
             cluster = {{ api_servers = ['https://real.test'], kube_proxy = false }}"
        );
        let own = Source::parse_part("own", own.as_bytes()).unwrap();
        let text = merge(
            Some(("own", &own)),
            &format!("version = 1\nupdate.keys = ['{ours}']\ncluster.api_server = 'https://lab.test'"),
        );
        let text = text.unwrap();
        let config = Source::parse("f", text.as_bytes()).unwrap().config().clone();
        assert_eq!((config.kubelet["maxPods"].as_u64(), config.cluster.kube_proxy), (Some(9), None));
        assert!(config.update.keys == [ours, theirs] && !text.contains("real.test"), "{text}");
    }
}
