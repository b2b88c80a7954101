//! Keeps the built-in pod network in step with the cluster's Nodes.

use std::convert::Infallible;
use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use billet_api::config::Cni;
use billet_api::text;
use ipnet::IpNet;

use super::cni;
use crate::net::PodRoutes;
use crate::node::{Node, events, recover, status, update};
use crate::{files, workloads};

pub const PLUGINS: &str = "/etc/cni/net.d/10-billet.conflist";
/// The rules that are loaded, for the next child.
const RULES: &str = "/run/billet/masquerade.nft";

pub async fn run(node: &Node) -> Result<Infallible> {
    let (mut nodes, mut configs) = (node.nodes.subscribe(), node.site_config.subscribe());
    let (mut node_ips, mut network) = (node.node_ips.subscribe(), node.network.subscribe());
    loop {
        configs.mark_unchanged();
        let (config, all, ips) =
            (node.config(), nodes.borrow_and_update().clone(), node_ips.borrow_and_update().clone());
        let name = node.enrolment.borrow().as_ref().map(|held| held.name.to_string());
        let mtu = {
            let view = network.borrow_and_update();
            let links = view.network.addresses.iter().filter(|address| ips.contains(&address.ip()));
            links.filter_map(|address| view.mtus.get(&address.link).copied()).min()
        };
        if config.cluster.cni == Cni::None {
            let _ = std::fs::remove_file(PLUGINS);
            update(&node.pod_routes, Some(PodRoutes::default()));
            if std::fs::exists(RULES)? {
                load(cni::REMOVE_RULES.into()).await?;
            }
            status::clear("pod network");
        } else if let (Some(all), Some(name)) = (all, name.filter(|_| !ips.is_empty())) {
            update(&node.pod_routes, Some(cni::routes(&config, &all, &name, &ips)));
            load(cni::masquerade(&config, &all)).await?;
            match all.get(&name).map(|own| &own.pod_ranges[..]) {
                Some([]) => status::waiting(
                    "pod network",
                    "waiting for the Node's podCIDRs, from its Host or from kube-controller-manager's --allocate-node-cidrs",
                ),
                Some(ranges) => {
                    files::write(PLUGINS, format!("{:#}", cni::plugins(ranges, mtu)), files::PUBLIC)?;
                    renumber(ranges)?;
                    status::fine("pod network", text::list(ranges));
                }
                // The next Node of this name may have other ranges.
                None => drop(std::fs::remove_file(PLUGINS)),
            }
        }
        tokio::select! {
            changed = nodes.changed() => changed?,
            changed = configs.changed() => changed?,
            changed = node_ips.changed() => changed?,
            changed = network.changed() => changed?,
            () = recover::CNI_MENDED.notified() => {}
        }
    }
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
    if std::fs::read(RULES).is_ok_and(|loaded| loaded == rules.as_bytes()) {
        return Ok(());
    }
    let run = move || {
        let mut nft = Command::new("nft").args(["-f", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let written = nft.stdin.take().context("nft has no input")?.write_all(rules.as_bytes());
        let output = nft.wait_with_output()?;
        ensure!(output.status.success(), "nft: {}", String::from_utf8_lossy(&output.stderr).trim());
        written?;
        files::write(RULES, rules, files::PUBLIC)
    };
    tokio::task::spawn_blocking(run).await?
}
