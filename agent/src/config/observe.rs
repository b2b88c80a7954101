//! Observes the host for a config's trial, and carries out the verdict.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::Result;
use billet_api::config::Config;
use billet_api::node_ip;

use super::trial::{Api, Baseline, Observation, Service, Start};
use crate::node::health::Standing;
use crate::node::kube::liveness::{self, CONTAINERD};
use crate::node::kube::nodes::Facts;
use crate::node::kube::{Applied, Kubelet};
use crate::node::update::{Health, contact};
use crate::node::{Node, status};
use crate::services;

pub async fn run(node: &Node) -> Result<Infallible> {
    let mut configs = node.site_config.subscribe();
    let mut applied = node.applied.subscribe();
    loop {
        let config = configs.borrow_and_update().clone();
        applied.mark_unchanged();
        if node.provision.borrow().pace().is_some() {
            let seen = observe(node, &config).await;
            judge(node, &config, &seen);
        }
        let pace = node.provision.borrow().pace();
        tokio::select! {
            changed = configs.changed() => changed?,
            changed = applied.changed(), if pace.is_some() => changed?,
            () = tokio::time::sleep(pace.unwrap_or(Duration::ZERO)), if pace.is_some() => {}
        }
    }
}

fn judge(node: &Node, config: &Config, seen: &Observation) {
    let mut keeper = node.provision.borrow_mut();
    // Another config may have come during the observation.
    if keeper.config() != config {
        return;
    }
    let before = (keeper.report(), keeper.is_on_trial());
    keeper.observe(seen, Instant::now());
    let has_news = before != (keeper.report(), keeper.is_on_trial());
    drop(keeper);
    super::publish(node);
    if has_news {
        node.config_news.send_replace(());
    }
}

pub fn own_node(node: &Node) -> Option<Facts> {
    let name = node.enrolment.borrow().as_ref()?.name.clone();
    node.nodes.borrow().as_ref()?.get(name.as_str()).cloned()
}

/// What has been written for `config`, if anything.
fn applied(node: &Node, config: &Config) -> Option<Applied> {
    node.applied.borrow().clone().filter(|applied| applied.config == *config)
}

fn is_written(name: &str, applied: Option<&Applied>) -> bool {
    applied.is_some_and(|applied| name == CONTAINERD || applied.kubelet == Kubelet::Declared)
}

/// To be taken before the other parts hear of the config that follows `good`.
pub fn baseline(node: &Node, good: &Config) -> Baseline {
    let applied = applied(node, good);
    let mut specs = services::declared();
    specs.retain(|name, _| is_written(name, applied.as_ref()));
    Baseline { specs, is_ready: own_node(node).is_some_and(|own| own.unready.is_none()) }
}

async fn observe(node: &Node, config: &Config) -> Observation {
    // This can take long, so it comes before what must be fresh.
    let api = ask_api(node).await;
    let applied = applied(node, config);
    let mut specs = services::declared();
    let states = services::states();
    let mut services = BTreeMap::new();
    for name in liveness::SERVICES.into_iter().filter(|name| is_written(name, applied.as_ref())) {
        let Some(spec) = specs.remove(name) else { continue };
        let state = states.iter().find(|state| state.name == name).cloned().unwrap_or_default();
        let health = liveness::check(&state, config).await;
        services.insert(name, Service { spec, state, health });
    }
    Observation {
        uptime: crate::uptime().as_secs(),
        kubelet: start(node, applied.as_ref()),
        services,
        has_node_ips: applied.is_some_and(|applied| {
            let choice = node_ip::choose(&node.config(), &node.network.borrow().network, &applied.ips);
            choice.patience().is_some() && choice.ips() == applied.ips
        }),
        api,
        runs_api_server: node.control_plane().is_some(),
    }
}

fn start(node: &Node, applied: Option<&Applied>) -> Start {
    // The standing changes only after the round that brings a claim's config.
    let is_free = matches!(*node.standing.borrow(), Standing::Free) && node.heard.get().is_none();
    match applied.map(|applied| applied.kubelet) {
        Some(Kubelet::Declared) => Start::Done,
        Some(Kubelet::Held) if is_free => Start::Unwanted,
        Some(Kubelet::Held) => Start::Held,
        None if !*node.data.borrow() => Start::Held,
        Some(Kubelet::Starting) | None => match status::message("kubelet") {
            cause if cause.is_empty() => Start::Pending("the services have not been started".into()),
            cause => Start::Pending(format!("the services have not been started: {cause}")),
        },
    }
}

async fn ask_api(node: &Node) -> Api {
    // kube-proxy does not begin to serve before its Node has addresses.
    if own_node(node).is_some_and(|own| own.uninitialized && own.ips.is_empty()) {
        return Api::Down("no cloud controller has given the Node its addresses".into());
    }
    match contact(node).await {
        Ok(contact) => Api::Up(contact.unready),
        Err(Health::Outage(cause)) => Api::Down(cause),
        Err(health) => Api::Silent(health.cause().into()),
    }
}
