//! Takes pods out of their Services, by telling the API server that they are no longer Ready.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use billet_api::config::{Certificates, Endpoint};
use billet_api::text;
use billet_sys::paths::KUBELET_CLIENT;
use billet_sys::{files, now};
use billet_wire::{ApiServer, LinkError, Proof};
use futures_util::future::try_join_all;
use serde_json::{Value, json};

use crate::kube::kubelet::KUBECONFIG;
use crate::kube::service::CA_FILE;

const DEADLINE: Duration = Duration::from_secs(5);
/// So that a full node on a slow link is done within the deadline.
const CONNECTIONS: usize = 8;
/// For the EndpointSlices to follow, and then each node's proxy.
const PROPAGATION: Duration = Duration::from_secs(2);

/// Each pod is a namespace and a name.
pub async fn withdraw(pods: &[(&str, &str)]) -> Result<()> {
    let shares = pods.chunks(pods.len().div_ceil(CONNECTIONS).max(1)).map(mark_not_ready);
    tokio::time::timeout(DEADLINE, try_join_all(shares)).await.context("the API server does not answer")??;
    tokio::time::sleep(PROPAGATION).await;
    Ok(())
}

async fn mark_not_ready(pods: &[(&str, &str)]) -> Result<()> {
    let ready = json!({
        "type": "Ready",
        "status": "False",
        "reason": "NodeShutdown",
        "message": "The node is shutting down.",
        "lastTransitionTime": text::timestamp(now()),
    });
    let patch = serde_json::to_vec(&json!({ "status": { "conditions": [ready] } }))?;
    let mut server = connect().await?;
    for (namespace, name) in pods {
        match server.patch(&format!("/api/v1/namespaces/{namespace}/pods/{name}/status"), patch.clone()).await {
            // The pod is deleted, or another Node has one of this name by now.
            Ok(()) | Err(LinkError::Refused { status: 403 | 404, .. }) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// By kubelet's own files, so that it works while the agent's child is stuck.
async fn connect() -> Result<ApiServer> {
    let kubeconfig: Value = files::read_json(KUBECONFIG)?;
    let address = kubeconfig.pointer("/clusters/0/cluster/server").cloned().unwrap_or_default();
    let server: Endpoint = serde_json::from_value(address)?;
    let authorities: Certificates = files::attribute(CA_FILE).parse().map_err(|cause| anyhow!("{CA_FILE}: {cause}"))?;
    Ok(ApiServer::connect(&server, &authorities, &Proof::Certificate(files::attribute(KUBELET_CLIENT))).await?)
}
