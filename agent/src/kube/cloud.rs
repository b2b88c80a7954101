//! Says why the Node still has the taint that only a cloud controller takes away.

use std::convert::Infallible;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use billet_api::config::Config;
use billet_api::net::node_ip;

use crate::model::channel::Input;
use crate::model::config::EffectiveConfig;
use crate::model::kube::{Nodes, own_node};
use crate::model::status;
use crate::probe::access::UNINITIALIZED;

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

pub async fn run(
    mut configs: Input<EffectiveConfig>,
    mut nodes: Input<Option<Nodes>>,
    node_ips: Input<Vec<IpAddr>>,
) -> Infallible {
    let mut since = None;
    loop {
        let effective = configs.latest();
        let tainted = own_node(&nodes.latest(), &effective).is_some_and(|own| own.uninitialized);
        since = since.or(Some(Instant::now())).filter(|_| tainted);
        let left = since.map(|since| PATIENCE.saturating_sub(since.elapsed()));
        if left == Some(Duration::ZERO) {
            let cause = cause(&effective.config, &node_ips.get());
            status::problem("taint", format!("{UNINITIALIZED} keeps pods away: {cause}"));
        } else {
            status::clear("taint");
        }
        tokio::select! {
            () = nodes.changed() => {}
            () = configs.changed() => {}
            () = tokio::time::sleep(left.unwrap_or_default()), if left.is_some_and(|left| !left.is_zero()) => {}
        }
    }
}
