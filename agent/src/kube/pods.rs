//! Keeps the built-in pod network in step with the cluster's Nodes.

use std::convert::Infallible;
use std::io::Write;
use std::net::IpAddr;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use billet_api::config::Cni;
use billet_api::text;
use billet_init::workloads;
use billet_sys::files;
use billet_sys::paths::MASQUERADE_RULES;
use ipnet::IpNet;
use serde_json::Value;

use super::cni::{self, PLUGINS};
use super::repair;
use crate::model::channel::{Input, Output};
use crate::model::config::EffectiveConfig;
use crate::model::kube::{KubeStatus, Nodes};
use crate::model::network::{PodRoutes, View};
use crate::model::{events, status};

pub struct PodNetwork {
    pub config: Input<EffectiveConfig>,
    pub network: Input<View>,
    pub nodes: Input<Option<Nodes>>,
    pub node_ips: Input<Vec<IpAddr>>,
    pub routes: Output<Option<PodRoutes>>,
    pub status: Output<KubeStatus>,
}

impl PodNetwork {
    pub async fn run(&self) -> Result<Infallible> {
        converge(self).await.inspect_err(|error| self.set_obstacle(&format!("{error:#}")))
    }

    fn set_obstacle(&self, obstacle: &str) {
        self.status.modify(|status| status.pod_network_obstacle = obstacle.into());
    }
}

async fn converge(component: &PodNetwork) -> Result<Infallible> {
    let mut configs = component.config.clone();
    let mut network = component.network.clone();
    let mut nodes = component.nodes.clone();
    let mut node_ips = component.node_ips.clone();
    loop {
        let effective = configs.latest();
        let config = &effective.config;
        let all = nodes.latest();
        let ips = node_ips.latest();
        let name = effective.name().map(ToString::to_string);
        let mtu = {
            let view = network.latest();
            let links = view.network.addresses.iter().filter(|address| ips.contains(&address.ip()));
            links.filter_map(|address| view.mtus.get(&address.link).copied()).min()
        };
        if config.cluster.cni == Cni::None {
            let _ = std::fs::remove_file(PLUGINS);
            component.routes.set(Some(PodRoutes::default()));
            if std::fs::exists(MASQUERADE_RULES)? {
                load(cni::REMOVE_RULES.into()).await?;
            }
            status::clear("pod network");
        } else if let (Some(all), Some(name)) = (&*all, name.filter(|_| !ips.is_empty())) {
            component.routes.set(Some(cni::routes(config, all, &name, &ips)));
            load(cni::masquerade(config, all)).await?;
            match all.get(&name).map(|own| &own.pod_ranges[..]) {
                Some([]) => {
                    let obstacle = "waiting for the Node's podCIDRs, from its Host or from kube-controller-manager's --allocate-node-cidrs";
                    status::waiting("pod network", obstacle);
                    component.set_obstacle(obstacle);
                }
                Some(ranges) => {
                    write_plugins(ranges, mtu)?;
                    renumber(ranges)?;
                    status::fine("pod network", text::list(ranges));
                    component.set_obstacle("");
                }
                // The next Node of this name may have other ranges.
                None => drop(std::fs::remove_file(PLUGINS)),
            }
        }
        tokio::select! {
            () = nodes.changed() => {}
            () = configs.changed() => {}
            () = node_ips.changed() => {}
            () = network.changed() => {}
            () = repair::CNI_REPAIRED.notified() => {}
        }
    }
}

/// A list that another has only formatted anew is left alone, or the two would take turns for good.
fn write_plugins(ranges: &[IpNet], mtu: Option<u32>) -> Result<()> {
    let old: Value = files::read_json(PLUGINS).unwrap_or_default();
    let mut new = cni::plugins(ranges, mtu);
    cni::keep_chained(&mut new, &old);
    if new == old { Ok(()) } else { files::write(PLUGINS, format!("{new:#}"), files::PUBLIC) }
}

/// A Node that is made anew may get other ranges, and nothing would reach the pods that have outlived the old one.
fn renumber(ranges: &[IpNet]) -> Result<()> {
    let folder = format!("{}/{}", cni::ADDRESSES, cni::NETWORK);
    let strays: Vec<String> = files::names(&folder).into_iter().filter(|name| cni::is_stray(name, ranges)).collect();
    if strays.is_empty() {
        return Ok(());
    }
    // The plugin replaces the bridge's IPv4 address, but would leave it the old IPv6 range. This drops that.
    for value in ["1", "0"] {
        let _ = files::sysctl(&format!("net/ipv6/conf/{}/disable_ipv6", cni::BRIDGE), value);
    }
    workloads::end_pod_networks()?;
    strays.iter().for_each(|name| drop(std::fs::remove_file(format!("{folder}/{name}"))));
    events::normal("PodsRenumbered", "the Node has new pod ranges, so its pods are started again");
    Ok(())
}

/// nft applies a script whole or not at all.
async fn load(rules: String) -> Result<()> {
    if std::fs::read(MASQUERADE_RULES).is_ok_and(|loaded| loaded == rules.as_bytes()) {
        return Ok(());
    }
    let run = move || {
        let mut nft = Command::new("nft").args(["-f", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let written = nft.stdin.take().context("nft has no input")?.write_all(rules.as_bytes());
        let output = nft.wait_with_output()?;
        ensure!(output.status.success(), "nft: {}", String::from_utf8_lossy(&output.stderr).trim());
        written?;
        files::write(MASQUERADE_RULES, rules, files::PUBLIC)
    };
    tokio::task::spawn_blocking(run).await?
}
