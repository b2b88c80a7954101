//! Follows the cluster's Nodes, as kube-proxy: kubelet's own identity may read only its own Node.

use std::convert::Infallible;
use std::time::Duration;

use billet_api::config::Cni;
use billet_wire::Proof;

use super::watch::Watch;
use crate::model::channel::Output;
use crate::model::kube::{KubeStatus, Nodes};
use crate::model::status;
use crate::probe::access::{Access, ApiAccess, node_facts};

/// An outage that is shorter is not worth a line.
const TOLERANCE: Duration = Duration::from_secs(60);

/// The list is narrowed to the host's own Node where the built-in network does not need the others.
fn source(api: &ApiAccess) -> Option<(Access, String)> {
    let mut access = api.as_kubelet()?;
    let effective = api.config.get();
    let enrolment = effective.enrolment.as_ref()?;
    let of_proxy = enrolment.proxy.as_ref().map(|own| Proof::Certificate(own.pem()));
    let of_proxy = of_proxy.or(enrolment.client.issued.token.clone().map(Proof::Token));
    let needs_all = effective.config.cluster.cni == Cni::Builtin && of_proxy.is_some();
    let path = if needs_all { "/api/v1/nodes?".into() } else { access.own_node_path() };
    access.proof = of_proxy.unwrap_or(access.proof);
    Some((access, path))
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
