//! Follows the cluster's Nodes, as kube-proxy: kubelet's own identity may read only its own Node.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use billet_api::config::Cni;
use billet_wire::{LinkError, Proof};
use ipnet::IpNet;

use super::object::Object;
use super::watch::{Access, Watch};
use crate::node::{Node, status};

pub const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
/// An outage that is shorter is not worth a line.
const TOLERANCE: Duration = Duration::from_secs(60);

pub type Nodes = BTreeMap<String, Facts>;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Facts {
    pub pod_ranges: Vec<IpNet>,
    /// Its InternalIPs.
    pub ips: Vec<IpAddr>,
    /// Whether it waits for a cloud controller.
    pub uninitialized: bool,
    /// Why it is not Ready, if it is not.
    pub unready: Option<String>,
}

fn facts(node: &Object) -> Facts {
    let internal = node.status.addresses.iter().filter(|item| item.r#type == "InternalIP");
    Facts {
        pod_ranges: node.spec.pod_cidrs.iter().filter_map(|range| range.parse().ok()).take(2).collect(),
        ips: internal.filter_map(|item| item.address.parse().ok()).take(8).collect(),
        uninitialized: node.spec.taints.iter().any(|taint| taint.key == UNINITIALIZED),
        unready: node.unready(),
    }
}

pub fn only_own(access: &Access) -> String {
    format!("/api/v1/nodes?fieldSelector=metadata.name%3D{}", access.name)
}

/// The list is narrowed to the host's own Node where the built-in network does not need the others.
fn source(node: &Node) -> Option<(Access, String)> {
    let (mut access, enrolment) = (Access::as_kubelet(node)?, node.enrolment.borrow().clone()?);
    let of_proxy = enrolment.more.proxy.map(|own| Proof::Certificate(own.pem()));
    let of_proxy = of_proxy.or(enrolment.client.issued.token.map(Proof::Token));
    let needs_all = node.config().cluster.cni == Cni::Builtin && of_proxy.is_some();
    let path = if needs_all { "/api/v1/nodes?".into() } else { only_own(&access) };
    access.proof = of_proxy.unwrap_or(access.proof);
    Some((access, path))
}

fn outage(node: &Node, failure: Option<(String, Duration)>) {
    node.is_api_away.set(failure.is_some());
    match failure {
        Some((cause, length)) if length > TOLERANCE => {
            status::problem("nodes", format!("cannot read Nodes from {cause}; pod routes stay as they are"));
        }
        Some(_) => {}
        None => status::clear("nodes"),
    }
}

pub async fn run(node: &Node) -> Result<Infallible> {
    Watch { source, digest: facts, copy: &node.nodes, outage }.run(node).await
}

/// The host's own Node, if it has one, asked for now and as kubelet would.
pub async fn read_own(access: &Access) -> Result<Option<Facts>, LinkError> {
    let list = Object::read(&mut access.connect().await?, &only_own(access)).await?;
    Ok(list.items.first().map(facts))
}
