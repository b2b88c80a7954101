//! A control plane that Cluster API does not manage: its status, and the kubeconfig by which Cluster API reaches it.

use anyhow::{Context, Result};
use data_encoding::BASE64;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ListParams, PostParams};
use kube::{Resource, ResourceExt};
use serde_json::json;
use tokio::sync::OnceCell;

use super::{CLUSTER_LABEL, Kind, Round, conditioned, own, settled};
use crate::client::mirror::Mirror;
use crate::client::token;
use crate::crds::capi::{ACCOUNT, BilletControlPlane, NAMESPACE};
use crate::now;

const LIFETIME: u64 = 30 * 86_400;
/// On the Secret: when its token is due to be replaced, and under which authorities it was made.
const RENEW_AT: &str = "billet.dev/renew-at";
const AUTHORITIES: &str = "billet.dev/authorities";

impl Round<'_> {
    pub(super) async fn control_planes(&self, mirror: &OnceCell<Mirror<BilletControlPlane>>) -> Vec<anyhow::Error> {
        let start = async || {
            BilletControlPlane::api(self.cluster).list(&ListParams::default().limit(1)).await?;
            own(self.cluster).await
        };
        let Ok(mirror) = mirror.get_or_try_init(start).await else { return Vec::new() };
        let mut faults = Vec::new();
        for plane in self.unpaused(mirror) {
            faults.extend(self.control_plane(&plane).await.with_context(|| plane.name_any()).err());
        }
        faults
    }

    async fn control_plane(&self, plane: &BilletControlPlane) -> Result<()> {
        let Some(cluster) = plane.owner("Cluster") else { return Ok(()) };
        self.keep_kubeconfig(plane, &cluster).await?;
        let mut status = conditioned(plane.status.clone().unwrap_or_default(), plane.metadata.generation, "Ready", "");
        // This is the condition that a Cluster shows of its control plane.
        status.conditions.iter_mut().for_each(|condition| condition.type_ = "Available".into());
        status.initialized = Some(true);
        status.initialization.control_plane_initialized = Some(true);
        status.external_managed_control_plane = Some(true);
        self.set_status(plane, &plane.status, status).await
    }

    /// One that an operator has made is left alone.
    async fn keep_kubeconfig(&self, plane: &BilletControlPlane, cluster: &str) -> Result<()> {
        let (api, name) = (Secret::api(self.cluster), format!("{cluster}-kubeconfig"));
        let (old, info) = (api.get_opt(&name).await?, self.view.info.borrow().clone());
        let authorities = info.authorities().to_string();
        if let Some(old) = &old {
            let Some(renew_at) = old.annotations().get(RENEW_AT) else { return Ok(()) };
            let is_fresh = renew_at.parse::<u64>().is_ok_and(|time| (now()..now() + LIFETIME).contains(&time));
            if is_fresh && old.annotations().get(AUTHORITIES) == Some(&authorities) {
                return Ok(());
            }
        }
        let (server, ca) = info.api_server.zip(info.ca).context("the cluster does not tell its address")?;
        let (token, expires) = token::request(self.cluster, NAMESPACE, ACCOUNT, LIFETIME).await?;
        let access =
            json!({ "server": server, "certificate-authority-data": BASE64.encode(ca.to_string().as_bytes()) });
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": cluster,
            "contexts": [{ "name": cluster, "context": { "cluster": cluster, "user": ACCOUNT } }],
            "clusters": [{ "name": cluster, "cluster": access }],
            "users": [{ "name": ACCOUNT, "user": { "token": token } }],
        });
        let secret = serde_json::from_value(json!({
            "metadata": {
                "name": name,
                "resourceVersion": old.as_ref().and_then(ResourceExt::resource_version),
                "labels": { CLUSTER_LABEL: cluster },
                "annotations": { RENEW_AT: now().midpoint(expires).to_string(), AUTHORITIES: authorities },
                "ownerReferences": [plane.controller_owner_ref(&())],
            },
            "type": "cluster.x-k8s.io/secret",
            "stringData": { "value": kubeconfig.to_string() },
        }))?;
        Ok(settled(match old {
            Some(_) => api.replace(&name, &PostParams::default(), &secret).await,
            None => api.create(&PostParams::default(), &secret).await,
        })?)
    }
}
