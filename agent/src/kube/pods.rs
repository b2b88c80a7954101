//! Keeps the built-in pod network in step with the cluster's Nodes.

use std::convert::Infallible;
use std::net::IpAddr;

use anyhow::Result;
use billet_api::config::{Cni, Config, tunnel_mtu};
use billet_api::text;
use billet_init::workloads;
use billet_sys::files;
use billet_sys::nft::Tables;
use ipnet::IpNet;
use serde_json::Value;

use super::cni::{self, PLUGINS};
use super::other_plugin::OtherPlugin;
use super::repair;
use crate::model::channel::{Input, Output};
use crate::model::config::EffectiveConfig;
use crate::model::kube::{BRIDGE, KubeStatus, NodeFacts, Nodes};
use crate::model::network::{PodRoutes, View};
use crate::model::ruleset::Ruleset;
use crate::model::{events, status};

const COMPONENT: &str = "pod network";

pub struct PodNetwork {
    pub config: Input<EffectiveConfig>,
    pub network: Input<View>,
    pub nodes: Input<Option<Nodes>>,
    pub node_ips: Input<Vec<IpAddr>>,
    /// Why NetworkPolicies cannot be enforced yet, if that is so.
    pub policy_obstacle: Input<Option<String>>,
    pub other_plugin: Output<OtherPlugin>,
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
    let mut policy_obstacle = component.policy_obstacle.clone();
    let mut other_plugin = component.other_plugin.input();
    let masquerade = Ruleset::new("billet");
    loop {
        let effective = configs.latest();
        let config = &effective.config;
        let (all, ips, unenforced) = (nodes.latest(), node_ips.latest(), policy_obstacle.latest());
        let name = effective.name().map(ToString::to_string);
        let mtu = network.latest().mtu_of(&ips);
        let other = other_plugin.latest().file.clone().filter(|_| config.cluster.cni == Cni::Builtin);
        component.status.modify(|status| status.has_other_plugin = other.is_some());
        if config.cluster.cni == Cni::None || other.is_some() {
            let _ = std::fs::remove_file(PLUGINS);
            component.routes.set(Some(PodRoutes::default()));
            masquerade.load(Tables::new()).await?;
            if other.is_some() {
                renumber(&[], "another network plugin has been installed")?;
            }
            status::note(COMPONENT, &other.map(|file| format!("left to the plugin of {file}")).unwrap_or_default());
        } else if let (Some(all), Some(name)) = (&*all, name.filter(|_| !ips.is_empty())) {
            component.routes.set(Some(cni::routes(config, all, &name, &ips)));
            masquerade.load(cni::masquerade(config, all)).await?;
            match all.get(&name).map(|own| (own, obstacle(config, own, unenforced.as_deref()))) {
                Some((_, Some(obstacle))) => {
                    status::waiting(COMPONENT, obstacle);
                    component.set_obstacle(obstacle);
                }
                Some((NodeFacts { pod_ranges, .. }, None)) => {
                    write_plugins(
                        pod_ranges,
                        if config.mesh.enabled { Some(tunnel_mtu(config.mesh.mtu, mtu)) } else { mtu },
                    )?;
                    renumber(pod_ranges, "the Node has new pod ranges")?;
                    status::fine(COMPONENT, text::list(pod_ranges));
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
            () = policy_obstacle.changed() => {}
            () = other_plugin.changed() => {}
            () = repair::CNI_REPAIRED.notified() => {}
        }
    }
}

fn obstacle<'a>(config: &Config, own: &NodeFacts, unenforced: Option<&'a str>) -> Option<&'a str> {
    if own.pod_ranges.is_empty() {
        Some("waiting for the Node's podCIDRs, from its Host or from kube-controller-manager's --allocate-node-cidrs")
    } else if config.mesh.enabled && own.advert.is_none() {
        // Until then, other nodes would send to its pods in clear.
        Some("waiting for the Node to show that it is in the mesh")
    } else {
        unenforced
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
fn renumber(ranges: &[IpNet], cause: &str) -> Result<()> {
    let folder = format!("{}/{}", cni::ADDRESSES, cni::NETWORK);
    let strays: Vec<String> = files::names(&folder).into_iter().filter(|name| cni::is_stray(name, ranges)).collect();
    if strays.is_empty() {
        return Ok(());
    }
    // The plugin replaces the bridge's IPv4 address, but would leave it the old IPv6 range. This drops that.
    for value in ["1", "0"] {
        let _ = files::sysctl(&format!("net/ipv6/conf/{BRIDGE}/disable_ipv6"), value);
    }
    workloads::end_pod_networks()?;
    strays.iter().for_each(|name| drop(std::fs::remove_file(format!("{folder}/{name}"))));
    events::normal("PodsRenumbered", &format!("{cause}, so its pods are started again"));
    Ok(())
}
