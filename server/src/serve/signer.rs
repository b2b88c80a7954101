//! Has the cluster sign. The server holds no CA key.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use billet_api::enrol::message::{CertificateRequest, Usage};
use billet_api::identity::record::NAMESPACE;
use billet_api::name::HostName;
use futures_util::TryStreamExt;
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestSpec};
use kube::ResourceExt;
use kube::api::{Api, DeleteParams, ObjectMeta, Patch, PatchParams, PostParams, WatchEvent, WatchParams};
use serde_json::json;

use crate::client::{Cluster, token};

const DEADLINE: Duration = Duration::from_secs(30);

/// Files, approves and collects a request that has already been checked.
pub async fn sign(
    cluster: &Cluster,
    name: &HostName,
    request: &CertificateRequest,
    lifetime: Duration,
) -> Result<String> {
    let (signer, usage) = match request.usage {
        Usage::Client => ("kubernetes.io/kube-apiserver-client-kubelet", "client auth"),
        Usage::Serving => ("kubernetes.io/kubelet-serving", "server auth"),
    };
    let object = CertificateSigningRequest {
        metadata: ObjectMeta { generate_name: Some(format!("billet-{name}-")), ..ObjectMeta::default() },
        spec: CertificateSigningRequestSpec {
            request: ByteString(request.csr.clone().into()),
            signer_name: signer.into(),
            usages: Some(vec!["digital signature".into(), usage.into()]),
            expiration_seconds: Some(lifetime.as_secs().try_into()?),
            ..CertificateSigningRequestSpec::default()
        },
        status: None,
    };
    let api: Api<CertificateSigningRequest> = Api::all(cluster.client.clone());
    let id = api.create(&PostParams::default(), &object).await.map_err(cluster.failed("file a CSR"))?.name_any();
    let result = tokio::time::timeout(DEADLINE, approve(cluster, &api, &id, name)).await;
    // It holds nothing that is needed again. If this fails, the cluster's own cleaner takes it.
    let _ = api.delete(&id, &DeleteParams::default()).await;
    result.with_context(|| {
        format!("nothing signed for {signer} in 30 s; is kube-controller-manager running its signer?")
    })?
}

async fn approve(cluster: &Cluster, api: &Api<CertificateSigningRequest>, id: &str, name: &HostName) -> Result<String> {
    let message = format!("the key of Host {NAMESPACE}/{name} asked for this");
    let condition = json!({ "type": "Approved", "status": "True", "reason": "BilletHost", "message": message });
    let patch = Patch::Merge(json!({ "status": { "conditions": [condition] } }));
    let approved =
        api.patch_approval(id, &PatchParams::default(), &patch).await.map_err(cluster.failed("approve a CSR"))?;
    let (only, version) = (WatchParams::default().fields(&format!("metadata.name={id}")), approved.resource_version());
    let events = api.watch(&only, &version.unwrap_or_default()).await.map_err(cluster.failed("watch a CSR"))?;
    let mut events = std::pin::pin!(events);
    while let Some(event) = events.try_next().await.map_err(cluster.failed("watch a CSR"))? {
        let WatchEvent::Modified(CertificateSigningRequest { status: Some(status), .. }) = event else { continue };
        if let Some(certificate) = status.certificate {
            return Ok(String::from_utf8(certificate.0)?);
        }
        if let Some(failure) = status.conditions.iter().flatten().find(|condition| condition.type_ != "Approved") {
            bail!("the cluster's signer said {}: {}", failure.type_, failure.message.as_deref().unwrap_or_default());
        }
    }
    bail!("the API server ended the watch on a CSR")
}

/// A token for kube-proxy, which must read more than a kubelet may, and when it expires.
pub async fn node_token(cluster: &Cluster, lifetime: Duration) -> Result<(String, u64)> {
    token::request(cluster, NAMESPACE, "billet-node", lifetime.as_secs()).await
}
