//! The way to the API server.

use std::net::IpAddr;

use billet_api::config::{Certificates, Endpoint};
use billet_api::mesh::Advert;
use billet_api::name::HostName;
use billet_api::version::Version;
use billet_wire::{ApiServer, LinkError, Proof};

use super::object::Object;
use crate::model::channel::Input;
use crate::model::config::EffectiveConfig;
use crate::model::kube::NodeFacts;

pub const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

#[derive(Clone)]
pub struct ApiAccess {
    pub config: Input<EffectiveConfig>,
    pub node_ips: Input<Vec<IpAddr>>,
}

/// What a connection depends on. A change to any of it starts a new one.
#[derive(PartialEq)]
pub struct Access {
    pub name: HostName,
    pub server: Endpoint,
    ca: Certificates,
    pub proof: Proof,
    ips: Vec<IpAddr>,
}

impl ApiAccess {
    /// `None` until the host has credentials and node IPs, and once it is revoked.
    pub fn as_kubelet(&self) -> Option<Access> {
        let effective = self.config.get();
        let enrolment = effective.enrolment.as_ref()?;
        let ips = self.node_ips.get().to_vec();
        if ips.is_empty() || enrolment.revoked {
            return None;
        }
        Some(Access {
            name: enrolment.name.clone(),
            server: effective.config.cluster.api_server.clone()?,
            ca: effective.config.cluster.ca.clone()?,
            proof: Proof::Certificate(enrolment.client.pem()),
            ips,
        })
    }

    /// With kube-proxy's credential, which may read what concerns other nodes.
    pub fn as_proxy(&self) -> Option<Access> {
        let effective = self.config.get();
        let enrolment = effective.enrolment.as_ref()?;
        let certificate = enrolment.proxy.as_ref().map(|own| Proof::Certificate(own.pem()));
        let proof = certificate.or(enrolment.client.issued.token.clone().map(Proof::Token))?;
        Some(Access { proof, ..self.as_kubelet()? })
    }

    /// Waits until [`ApiAccess::as_kubelet`] may give something else.
    pub async fn changed(&mut self) {
        tokio::select! {
            () = self.config.changed() => {}
            () = self.node_ips.changed() => {}
        }
    }
}

impl Access {
    pub fn at(self, server: Endpoint) -> Self {
        Self { server, ..self }
    }

    pub async fn connect(&self) -> Result<ApiServer, LinkError> {
        ApiServer::connect(&self.server, &self.ca, &self.proof).await
    }

    /// The list that has only the host's own Node.
    pub fn own_node_path(&self) -> String {
        format!("/api/v1/nodes?fieldSelector=metadata.name%3D{}", self.name)
    }

    pub fn own_pods_path(&self) -> String {
        format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}", self.name)
    }

    /// The host's own Node, if it has one.
    pub async fn read_own_node(&self) -> Result<Option<NodeFacts>, LinkError> {
        let list = Object::read(&mut self.connect().await?, &self.own_node_path()).await?;
        Ok(list.items.first().map(node_facts))
    }
}

pub fn node_facts(node: &Object) -> NodeFacts {
    let internal = node.status.addresses.iter().filter(|item| item.r#type == "InternalIP");
    NodeFacts {
        pod_ranges: node.spec.pod_cidrs.iter().filter_map(|range| range.parse().ok()).take(2).collect(),
        ips: internal.filter_map(|item| item.address.parse().ok()).take(8).collect(),
        uninitialized: node.spec.taints.iter().any(|taint| taint.key == UNINITIALIZED),
        unready: node.unready(),
        advert: Some(&node.metadata.annotations.mesh)
            .filter(|text| !text.is_empty())
            .map(|text| Advert::read(text).unwrap_or_default().into()),
    }
}

pub async fn server_version(server: &mut ApiServer) -> Result<Version, LinkError> {
    Object::read(server, "/version").await?.git_version.parse().map_err(LinkError::Unreachable)
}
