//! Follows the cluster's Nodes, as kube-proxy: kubelet's own identity may read only its own Node.

use std::convert::Infallible;
use std::time::Duration;

use billet_api::config::Cni;

use crate::model::channel::Output;
use crate::model::kube::{KubeStatus, Nodes};
use crate::model::status;
use crate::probe::access::{Access, ApiAccess, node_facts};
use crate::probe::watch::Watch;

/// An outage that is shorter is not worth a line.
const TOLERANCE: Duration = Duration::from_secs(60);

/// The list is narrowed to the host's own Node where nothing needs the others.
fn source(api: &ApiAccess) -> Option<(Access, String)> {
    let config = &api.config.get().config;
    let needs_all = config.cluster.cni == Cni::Builtin || config.firewall.is_on();
    match api.as_proxy() {
        Some(access) if needs_all => Some((access, "/api/v1/nodes?".into())),
        access => {
            let access = access.or_else(|| api.as_kubelet())?;
            let path = access.own_node_path();
            Some((access, path))
        }
    }
}

pub async fn run(api: &ApiAccess, nodes: &Output<Option<Nodes>>, kube: &Output<KubeStatus>) -> Infallible {
    let outage = |failure: Option<(String, Duration)>| {
        kube.modify(|kube| kube.is_api_away = failure.is_some());
        match failure {
            Some((cause, length)) if length > TOLERANCE => {
                status::problem("nodes", format!("cannot read Nodes from {cause}; pod routes stay as they are"));
            }
            Some(_) => {}
            None => status::clear("nodes"),
        }
    };
    Watch { api, source, digest: node_facts, copy: nodes, outage: &outage }.run().await
}
