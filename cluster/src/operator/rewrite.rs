//! Rids a cluster's objects of keys that are no longer in use, after a rotation or a restore.

use anyhow::Result;
use billet_server::client::Cluster;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::{Api, ResourceExt};

/// The API servers list the authorities of clients in the first, and only ever add to it. Hosts learn from both.
const AUTHORITIES: [&str; 2] = ["extension-apiserver-authentication", "kube-root-ca.crt"];
const TOKEN_TYPE: &str = "kubernetes.io/service-account-token";

/// The servers write them anew, with what they trust now.
pub async fn forget_authorities(cluster: &Cluster) -> Result<()> {
    let maps = Api::<ConfigMap>::namespaced(cluster.client(), "kube-system");
    for name in AUTHORITIES {
        match maps.delete(name, &DeleteParams::default()).await {
            Err(kube::Error::Api(status)) if status.code == 404 => {}
            deleted => drop(deleted.map_err(cluster.failed(&format!("delete the ConfigMap {name}")))?),
        }
    }
    Ok(())
}

/// The API server encrypts a Secret anew when it is written, also unchanged. With `renews_tokens`, it empties those
/// with a ServiceAccount's token, which the controller manager then fills. Returns the names of those.
pub async fn rewrite_secrets(cluster: &Cluster, renews_tokens: bool) -> Result<Vec<String>> {
    let (mut params, mut renewed) = (ListParams::default().limit(100), Vec::new());
    loop {
        let page = Api::<Secret>::all(cluster.client()).list(&params).await.map_err(cluster.failed("list Secrets"))?;
        for mut secret in page.items {
            let (namespace, name) = (secret.namespace().unwrap_or_default(), secret.name_any());
            if renews_tokens && secret.type_.as_deref() == Some(TOKEN_TYPE) && secret.immutable != Some(true) {
                secret.data.get_or_insert_default().remove("token");
                renewed.push(format!("{namespace}/{name}"));
            }
            let api = Api::<Secret>::namespaced(cluster.client(), &namespace);
            match api.replace(&name, &PostParams::default(), &secret).await {
                // Someone else has written or deleted it.
                Err(kube::Error::Api(status)) if status.code == 404 => {}
                Err(kube::Error::Api(status)) if status.code == 409 && secret.type_.as_deref() != Some(TOKEN_TYPE) => {}
                written => drop(written.map_err(cluster.failed(&format!("rewrite the Secret {namespace}/{name}")))?),
            }
        }
        match page.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => params = params.continue_token(&token),
            None => return Ok(renewed),
        }
    }
}
