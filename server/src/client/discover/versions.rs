//! The versions of a cluster's API servers, which differ while the control plane is being updated.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use billet_api::version::Version;
use futures_util::future::join_all;
use kube::Client;
use tokio::time::timeout;

use super::api_server::each;
use crate::client::Cluster;

const DEADLINE: Duration = Duration::from_secs(3);

async fn ask(cluster: &Cluster, client: &Client, must_be_ready: bool) -> Result<Version> {
    if must_be_ready {
        let ready = client.request_text(hyper::Request::get("/readyz").body(Vec::new())?).await;
        ready.ok().context("one is not ready")?;
    }
    let said = client.apiserver_version().await.map_err(cluster.failed("read the API server's version"))?;
    said.git_version.parse().map_err(|cause| anyhow!("the API server's version: {cause}"))
}

/// Each at its own address, past any load balancer.
async fn ask_each(cluster: &Cluster, must_be_ready: bool) -> Result<Vec<Result<Version>>> {
    let one = async |url: String| {
        let mut config = cluster.config.clone();
        (config.cluster_url, config.tls_server_name) = (url.parse()?, Some("kubernetes.default.svc".into()));
        let answer = timeout(DEADLINE, ask(cluster, &Client::try_from(config)?, must_be_ready)).await;
        answer.context("it does not answer").flatten().context(url)
    };
    Ok(join_all(each(cluster).await?.iter().map(ToString::to_string).map(one)).await)
}

fn distinct(mut versions: Vec<Version>) -> Vec<Version> {
    versions.sort();
    versions.dedup();
    versions
}

/// Of those that can be reached from here.
pub async fn api_versions(cluster: &Cluster) -> Result<Vec<Version>> {
    let usual = ask(cluster, &cluster.client, false).await?;
    Ok(distinct(ask_each(cluster, false).await?.into_iter().flatten().chain([usual]).collect()))
}

/// Fails unless all are ready. Where none can be reached at its own address, the usual one speaks for all.
pub async fn ready_api_versions(cluster: &Cluster) -> Result<Vec<Version>> {
    let (usual, mut others) = (ask(cluster, &cluster.client, true).await?, ask_each(cluster, true).await?);
    if others.iter().all(Result::is_err) {
        others.clear();
    }
    others.into_iter().chain([Ok(usual)]).collect::<Result<Vec<Version>>>().map(distinct)
}
