//! How Kubernetes vouches for an operator.
//!
//! The operator makes a key for the occasion, and creates an object that names the key and one order. RBAC decides who
//! may create which kind, and the audit log has the object. So the server never sees an operator's credentials.

use anyhow::{Context, Result};
use billet_api::identity::PublicKey;
use billet_api::ops::Order;
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use kube::ResourceExt;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, PostParams};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::Cluster;

/// How long one is good for, in seconds.
pub const LIFETIME: u64 = 300;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Query,
    Action,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    pub host: String,
    pub order: Order,
    pub key: PublicKey,
    /// An admission policy requires this to be whoever creates it.
    pub user: String,
    #[serde(skip)]
    pub created: u64,
}

impl Kind {
    pub fn of(order: &Order) -> Self {
        if order.changes() { Self::Action } else { Self::Query }
    }

    pub fn name(self) -> &'static str {
        if self == Self::Action { "HostAction" } else { "HostQuery" }
    }

    fn resource(self) -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk("billet.dev", "v1", self.name()))
    }

    pub(crate) fn api(self, cluster: &Cluster) -> Api<DynamicObject> {
        cluster.custom(&self.resource())
    }
}

impl Ticket {
    /// Returns its name.
    pub async fn create(&self, cluster: &Cluster) -> Result<String> {
        let kind = Kind::of(&self.order);
        let object = DynamicObject::new(&format!("{:016x}", getrandom::u64()?), &kind.resource());
        let created = kind.api(cluster).create(&PostParams::default(), &object.data(json!({ "spec": self }))).await;
        let what = if kind == Kind::Action { "get leave to change the host" } else { "get leave to read the host" };
        Ok(created.map_err(cluster.failed(what))?.name_any())
    }

    pub(crate) fn read(object: &DynamicObject) -> Option<Self> {
        let created = object.creation_timestamp()?.0.as_second().try_into().ok()?;
        Some(Self { created, ..Self::deserialize(&object.data["spec"]).ok()? })
    }
}

/// The name by which the cluster knows the caller.
pub async fn whoami(cluster: &Cluster) -> Result<String> {
    let api = Api::<SelfSubjectReview>::all(cluster.client.clone());
    let review = api.create(&PostParams::default(), &SelfSubjectReview::default()).await;
    let status = review.map_err(cluster.failed("sign in"))?.status;
    status.and_then(|status| status.user_info?.username).context("the API server names no user")
}
