//! Creates the tickets that let an operator's commands through to hosts.

use anyhow::{Context, Result};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use kube::ResourceExt;
use kube::api::{Api, DynamicObject, PostParams};
use serde_json::json;

use super::Cluster;
use crate::crds::ticket::{Kind, Ticket};

/// Returns the name of the new object.
pub async fn create(cluster: &Cluster, ticket: &Ticket) -> Result<String> {
    let kind = Kind::of(&ticket.command);
    let object = DynamicObject::new(&format!("{:016x}", getrandom::u64()?), &kind.resource());
    let created = cluster.tickets(kind).create(&PostParams::default(), &object.data(json!({ "spec": ticket }))).await;
    Ok(created.map_err(cluster.failed(&format!("get a ticket to {} the host", kind.verb())))?.name_any())
}

/// The name by which the cluster knows the caller.
pub async fn whoami(cluster: &Cluster) -> Result<String> {
    let api = Api::<SelfSubjectReview>::all(cluster.client.clone());
    let review = api.create(&PostParams::default(), &SelfSubjectReview::default()).await;
    let status = review.map_err(cluster.failed("sign in"))?.status;
    status.and_then(|status| status.user_info?.username).context("the API server names no user")
}
