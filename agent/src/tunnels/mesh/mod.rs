//! The mesh: a WireGuard link to every other node, directly or through one that both ends reach.

mod contact;
mod members;
mod rules;
mod session;

use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use billet_api::config::{self, Config};
use billet_api::ip::Family;
use billet_api::mesh::{self, ANNOTATION, Advert, LINK};
use billet_api::ops::TunnelState;
use billet_sys::nft::Tables;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::session::Session;
use super::link;
use crate::model::channel::{Input, Output};
use crate::model::config::EffectiveConfig;
use crate::model::kube::{Nodes, own_node};
use crate::model::network::View;
use crate::model::ruleset::Ruleset;
use crate::model::signer::Signer;
use crate::model::state::{State, Stored};
use crate::model::status;
use crate::probe::access::{Access, ApiAccess};
use crate::probe::watch::Watch;

const COMPONENT: &str = "mesh";

/// The pod ranges that the host last had, so that kubelet has its addresses though the API server is away.
#[derive(Default, Serialize, Deserialize)]
pub struct MeshRanges {
    pub ranges: Vec<IpNet>,
}

impl Stored for MeshRanges {
    const FILE: &str = "mesh.json";
}

pub struct Mesh {
    pub signer: Signer,
    pub state: State,
    /// Its node IPs are those that were chosen on the host's own links.
    pub api: ApiAccess,
    pub network: Input<View>,
    pub nodes: Input<Option<Nodes>>,
    /// The ranges whose first addresses the link has. `None` until it has been tried.
    pub ranges: Output<Option<Vec<IpNet>>>,
    /// What the Node should say. The outer `None` leaves it as it is.
    pub advert: Output<Option<Option<Advert>>>,
    pub shown: Output<Option<TunnelState>>,
}

fn is_on(effective: &EffectiveConfig) -> bool {
    effective.config.mesh.enabled && effective.enrolment.as_ref().is_some_and(|held| !held.revoked)
}

fn hosts_source(api: &ApiAccess) -> Option<(Access, String)> {
    let namespace = billet_api::identity::record::NAMESPACE;
    Some((api.as_proxy()?, format!("/apis/kops.k8s.io/v1alpha2/namespaces/{namespace}/hosts?")))
}

pub async fn run(mesh: &Mesh) -> Result<Infallible> {
    let ruleset = Ruleset::new(LINK);
    loop {
        if !is_on(&mesh.api.config.get()) {
            link::remove(LINK).await?;
            ruleset.load(Tables::new()).await?;
            mesh.ranges.set(None);
            mesh.advert.set(Some(None));
            mesh.shown.set(None);
            status::note(COMPONENT, "");
        }
        mesh.api.config.wait_for(is_on).await;
        mesh.advert.set(None);
        let hosts = Output::default();
        let outage = |failure: Option<(String, Duration)>| match failure {
            Some((cause, length)) if length.as_secs() > 60 => {
                status::problem("mesh hosts", format!("cannot read Hosts from {cause}; the peers stay as they are"));
            }
            _ => status::clear("mesh hosts"),
        };
        let watch =
            Watch { api: &mesh.api, source: hosts_source, digest: members::host_key, copy: &hosts, outage: &outage };
        tokio::select! {
            never = watch.run() => return Ok(never),
            // Without the link, the host goes on with the addresses of its own.
            failed = Session::run(mesh, hosts.input(), &ruleset) => return failed.inspect_err(|_| {
                mesh.ranges.set(Some(Option::clone(&mesh.ranges.get()).unwrap_or_default()));
            }),
            _ = mesh.api.config.wait_for(|effective| !is_on(effective)) => {}
        }
    }
}

/// Keeps the Node's annotation as [`Mesh::advert`] has it.
pub async fn publish(mesh: &Mesh) -> Result<Infallible> {
    let (mut adverts, mut nodes) = (mesh.advert.input(), mesh.nodes.clone());
    loop {
        let wanted = adverts.latest();
        let present = own_node(&nodes.latest(), &mesh.api.config.get()).map(|node| node.advert.as_deref().cloned());
        if let (Some(wanted), Some(present), Some(access)) = (&*wanted, present, mesh.api.as_kubelet())
            && *wanted != present
        {
            let text = wanted.as_ref().map(serde_json::to_string).transpose()?;
            let patch = serde_json::to_vec(&json!({ "metadata": { "annotations": { ANNOTATION: text } } }))?;
            let path = format!("/api/v1/nodes/{}", access.name);
            let outcome = async { access.connect().await?.patch(&path, patch).await }.await;
            if let Err(error) = &outcome {
                tracing::warn!("cannot tell the mesh of this host: {error}");
            }
            // Every node hears of each change.
            tokio::time::sleep(Duration::from_secs(if outcome.is_ok() { 1 } else { 5 })).await;
            continue;
        }
        tokio::select! {
            () = adverts.changed() => {}
            () = nodes.changed() => {}
        }
    }
}

/// The addresses for kubelet. Those in the mesh are reached from everywhere, and no other site has them too.
fn node_ips(config: &Config, is_control_plane: bool, chosen: &[IpAddr], ranges: Option<&[IpNet]>) -> Vec<IpAddr> {
    if !config.mesh.enabled || is_control_plane || chosen.is_empty() {
        return chosen.into();
    }
    let Some(ranges) = ranges else { return Vec::new() };
    let mut ips: Vec<IpAddr> = ranges.iter().map(mesh::address).collect();
    if let Some(families) = config::families(config) {
        ips = families.iter().filter_map(|family| ips.iter().copied().find(|ip| Family::of(*ip) == *family)).collect();
    }
    // The Node must be there before it can have ranges.
    if ips.is_empty() { chosen.into() } else { ips }
}

pub async fn choose_node_ips(mesh: &Mesh, out: &Output<Vec<IpAddr>>) -> Infallible {
    let (mut api, mut ranges) = (mesh.api.clone(), mesh.ranges.input());
    loop {
        let (effective, chosen) = (api.config.latest(), api.node_ips.latest());
        out.set(node_ips(&effective.config, effective.control_plane().is_some(), &chosen, ranges.latest().as_deref()));
        tokio::select! {
            () = api.changed() => {}
            () = ranges.changed() => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use billet_api::config::Source;

    use super::*;

    #[test]
    fn a_worker_in_the_mesh_goes_by_the_first_addresses_of_its_ranges() {
        let stored = State::at(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/v2/mesh").as_ref());
        let ranges = stored.load::<MeshRanges>().unwrap().unwrap().ranges;
        let on = "mesh.enabled = true";
        for (settings, is_control_plane, ranges, expected) in [
            ("", false, None, "192.168.1.10"),
            (on, true, Some(&ranges[..]), "192.168.1.10"),
            (on, false, None, ""),
            (on, false, Some(&[]), "192.168.1.10"),
            (on, false, Some(&ranges), "10.244.1.1, fd00:10:244:1::1"),
            (
                "mesh.enabled = true\nnode.ip_families = 'ipv6-primary'",
                false,
                Some(&ranges),
                "fd00:10:244:1::1, 10.244.1.1",
            ),
        ] {
            let source = Source::parse("f", format!("version = 1\n{settings}").as_bytes()).unwrap();
            let ips = node_ips(source.config(), is_control_plane, &[[192, 168, 1, 10].into()], ranges);
            assert_eq!(billet_api::text::list(ips), expected);
        }
    }
}
