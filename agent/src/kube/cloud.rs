//! Says why the Node still has the taint that only a cloud controller takes away.

use std::convert::Infallible;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use billet_api::config::Config;
use billet_api::node_ip;

use super::nodes::UNINITIALIZED;
use crate::node::{Node, status};

/// A controller that is running takes seconds.
const PATIENCE: Duration = Duration::from_secs(45);

fn cause(config: &Config, ips: &[IpAddr]) -> String {
    let flags = node_ip::kubelet_flags(config, ips);
    let claimed =
        flags.iter().find_map(|flag| flag.strip_prefix("--node-ip=")).filter(|ips| !["0.0.0.0", "::"].contains(ips));
    match (config.cluster.cloud_controller, claimed) {
        (false, _) => "the Node was made while cluster.cloud_controller was set; remove the taint with `kubectl taint`".into(),
        (true, None) => "no cloud controller has taken the Node on; start one that knows this machine, or unset cluster.cloud_controller".into(),
        (true, Some(ips)) => format!(
            "no cloud controller is running, or it does not list {ips} for this machine, as node.ips or node.ip_subnets make it have to"
        ),
    }
}

pub async fn run(node: &Node) -> Result<Infallible> {
    let (mut nodes, mut configs, mut since) = (node.nodes.subscribe(), node.site_config.subscribe(), None);
    loop {
        let name = node.enrolment.borrow().as_ref().map(|held| held.name.to_string()).unwrap_or_default();
        let tainted =
            nodes.borrow_and_update().as_ref().and_then(|all| all.get(&name)).is_some_and(|own| own.uninitialized);
        since = since.or(Some(Instant::now())).filter(|_| tainted);
        let left = since.map(|since| PATIENCE.saturating_sub(since.elapsed()));
        if left == Some(Duration::ZERO) {
            let cause = cause(&node.config(), &node.node_ips.borrow());
            status::problem("taint", format!("{UNINITIALIZED} keeps pods away: {cause}"));
        } else {
            status::clear("taint");
        }
        tokio::select! {
            changed = nodes.changed() => changed?,
            changed = configs.changed() => changed?,
            () = tokio::time::sleep(left.unwrap_or_default()), if left.is_some_and(|left| !left.is_zero()) => {}
        }
    }
}
