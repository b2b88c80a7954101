//! Keeps the host's firewall in step with the config and with the cluster's Nodes.

mod rules;

use std::convert::Infallible;

use anyhow::Result;
use billet_api::ops::FirewallState;
use billet_sys::nft::{self, Tables};
use serde_json::Value;

use self::rules::Host;
use crate::model::channel::{Input, Output};
use crate::model::config::EffectiveConfig;
use crate::model::kube::{Nodes, own_node};
use crate::model::network::View;
use crate::model::ruleset::Ruleset;
use crate::model::status;

const TABLE: &str = "billet-firewall";

pub struct Firewall {
    pub config: Input<EffectiveConfig>,
    pub nodes: Input<Option<Nodes>>,
    pub network: Input<View>,
    pub has_control_plane_image: bool,
    /// The rules that are loaded, with nothing counted.
    pub rules: Output<Vec<FirewallState>>,
}

pub async fn run(firewall: &Firewall) -> Result<Infallible> {
    let (mut configs, mut nodes) = (firewall.config.clone(), firewall.nodes.clone());
    let ruleset = Ruleset::new(TABLE);
    // The rules of an earlier child know the Nodes, and stay while this one does not, unless the config changes.
    let inherited = (!ruleset.is_empty()).then(|| configs.get().config.firewall.clone());
    loop {
        let (effective, known) = (configs.latest(), nodes.latest());
        let config = &effective.config;
        let ports = firewall.network.get().ports.clone();
        let host = Host {
            config,
            ports: &ports,
            nodes: Option::as_ref(&known).unwrap_or(const { &Nodes::new() }),
            pod_ranges: own_node(&known, &effective).map_or(&[], |node| &node.pod_ranges),
            is_control_plane: firewall.has_control_plane_image,
        };
        let entries = if config.firewall.is_on() { rules::entries(&host) } else { Vec::new() };
        if entries.is_empty() {
            ruleset.load(Tables::new()).await?;
            status::note("firewall", "");
        } else if known.is_some() || inherited.as_ref() != Some(&config.firewall) {
            ruleset.load(rules::tables(&host, &entries)).await?;
            let default = if config.firewall.closed { "closed" } else { "open" };
            status::fine("firewall", format!("{default} by default; rules: {}", config.firewall.rules.len()));
        }
        firewall.rules.set(entries.into_iter().map(|entry| entry.shown).collect());
        drop(known);
        tokio::select! {
            () = configs.changed() => {}
            () = nodes.changed() => {}
            _ = firewall.network.wait_for(|view| view.ports != ports) => {}
            () = ruleset.due() => {}
        }
    }
}

/// Fills in what the kernel has counted.
pub async fn count(mut rules: Vec<FirewallState>) -> Result<Vec<FirewallState>> {
    if rules.is_empty() {
        return Ok(rules);
    }
    let list = || nft::run(&["--json", "list", "chain", "inet", TABLE, rules::CHAIN], "");
    let listed: Value = serde_json::from_slice(&tokio::task::spawn_blocking(list).await??)?;
    let items = |list: Option<&Value>| list.and_then(Value::as_array).cloned().unwrap_or_default();
    for item in items(listed.get("nftables")) {
        let (name, parts) = (item.pointer("/rule/comment").and_then(Value::as_str), items(item.pointer("/rule/expr")));
        let packets = parts.iter().find_map(|part| part.pointer("/counter/packets")?.as_u64()).unwrap_or(0);
        if let Some(rule) = rules.iter_mut().find(|rule| Some(&*rule.name) == name) {
            let drops = parts.iter().any(|part| part.get("drop").is_some());
            *(if drops { &mut rule.dropped } else { &mut rule.admitted }) += packets;
        }
    }
    Ok(rules)
}
