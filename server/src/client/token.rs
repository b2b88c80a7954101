//! Tokens of ServiceAccounts.

use anyhow::{Context, Result};
use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{Api, PostParams};
use serde_json::json;

use super::Cluster;

/// Returns the token, and when it expires. The API server may give less than these `seconds`.
pub async fn request(cluster: &Cluster, namespace: &str, account: &str, seconds: u64) -> Result<(String, u64)> {
    let request = json!({ "spec": { "audiences": [], "expirationSeconds": seconds } });
    let request: TokenRequest = serde_json::from_value(request)?;
    let api: Api<ServiceAccount> = Api::namespaced(cluster.client.clone(), namespace);
    let answer = api.create_token_request(account, &PostParams::default(), &request).await;
    let answer = serde_json::to_value(answer.map_err(cluster.failed(&format!("get a token of {account}")))?)?;
    let token = answer["status"]["token"].as_str().context("the API server returned no token")?;
    let expires: Time = serde_json::from_value(answer["status"]["expirationTimestamp"].clone())?;
    Ok((token.into(), expires.0.as_second().try_into()?))
}
