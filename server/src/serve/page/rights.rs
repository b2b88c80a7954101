//! What the viewer may do, as the API server says at each load of a page.

use billet_api::identity::record::NAMESPACE;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use kube::api::{Api, PostParams};

use crate::client::Cluster;

pub struct Rights {
    /// Hosts, HostReports and Nodes.
    pub lists_hosts: bool,
    pub lists_configs: bool,
    pub reads_rollout: bool,
    pub approves: bool,
    pub asks_hosts: bool,
}

impl Rights {
    pub async fn of(viewer: &Cluster) -> kube::Result<Self> {
        let may = async |verb: &str, group: &str, resource: &str| {
            let attributes = ResourceAttributes {
                verb: Some(verb.into()),
                group: Some(group.into()),
                resource: Some(resource.into()),
                namespace: (resource != "nodes").then(|| NAMESPACE.into()),
                ..ResourceAttributes::default()
            };
            let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
            let question = SelfSubjectAccessReview { spec, ..Default::default() };
            let answer = Api::all(viewer.client()).create(&PostParams::default(), &question).await?;
            Ok::<bool, kube::Error>(answer.status.is_some_and(|status| status.allowed))
        };
        let (hosts, reports, nodes, lists_configs, reads_rollout, approves, asks_hosts) = tokio::try_join!(
            may("list", "kops.k8s.io", "hosts"),
            may("list", "billet.dev", "hostreports"),
            may("list", "", "nodes"),
            may("list", "billet.dev", "hostconfigs"),
            may("get", "billet.dev", "rollouts"),
            may("create", "kops.k8s.io", "hosts"),
            may("create", "billet.dev", "hostqueries"),
        )?;
        Ok(Self { lists_hosts: hosts && reports && nodes, lists_configs, reads_rollout, approves, asks_hosts })
    }
}
