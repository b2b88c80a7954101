//! Moves the pods off a Node by kubectl's rules: within their disruption budgets, and losing nothing unasked.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use billet_api::text;
use futures_util::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, DeleteParams, EvictParams, ListParams, Preconditions};
use kube::{Client, ResourceExt};

use super::Cluster;
use crate::crds::fleet::Allowed;
use crate::rules::drain::{Loss, Outcome, full_name, is_overdue, must_go, refusal};

/// Longer than an admission webhook has by default.
const EVICTION_DEADLINE: Duration = Duration::from_secs(15);
const PAGE: u32 = 500;

async fn pods_on(cluster: &Cluster, node: &str) -> Result<Vec<Pod>> {
    let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
    Ok(Api::<Pod>::all(cluster.client.clone()).list(&on_node).await.map_err(cluster.failed("list pods"))?.items)
}

/// The pods that a drain of this Node would move or wait for.
pub(crate) async fn remaining(cluster: &Cluster, node: &str) -> Result<Vec<String>> {
    let is_left = |pod: &&Pod| must_go(pod) && !is_overdue(pod, crate::now());
    Ok(pods_on(cluster, node).await?.iter().filter(is_left).map(full_name).collect())
}

/// What a drain of this Node would destroy.
pub async fn losses(cluster: &Cluster, node: &str) -> Result<Vec<Loss>> {
    Ok(pods_on(cluster, node).await?.iter().filter_map(Loss::of).collect())
}

/// The same for every Node, by its name.
pub(crate) async fn all_losses(cluster: &Cluster) -> Result<BTreeMap<String, Vec<Loss>>> {
    let api = Api::<Pod>::all(cluster.client.clone());
    let mut params = ListParams::default().limit(PAGE);
    let mut found = BTreeMap::<String, Vec<Loss>>::new();
    loop {
        let page = api.list(&params).await.map_err(cluster.failed("list pods"))?;
        for pod in &page.items {
            let node = pod.spec.as_ref().and_then(|spec| spec.node_name.clone());
            if let (Some(node), Some(loss)) = (node, Loss::of(pod)) {
                found.entry(node).or_default().push(loss);
            }
        }
        match page.metadata.continue_ {
            Some(token) if !token.is_empty() => params = params.continue_token(&token),
            _ => return Ok(found),
        }
    }
}

/// Returns the pod's name, with why it stays, unless it is gone.
async fn evict_pod(cluster: &Cluster, client: Client, pod: &Pod) -> Option<String> {
    let name = full_name(pod);
    if pod.metadata.deletion_timestamp.is_some() {
        return Some(name);
    }
    // A StatefulSet may have made a pod of the same name on another Node since the list was read.
    let preconditions = Some(Preconditions { uid: pod.uid(), resource_version: None });
    let delete_options = Some(DeleteParams { preconditions, ..DeleteParams::default() });
    let params = EvictParams { delete_options, ..EvictParams::default() };
    let api = Api::<Pod>::namespaced(client, &pod.namespace().unwrap_or_default());
    let cause = match tokio::time::timeout(EVICTION_DEADLINE, api.evict(&pod.name_any(), &params)).await {
        Ok(Ok(_)) => return Some(name),
        Ok(Err(kube::Error::Api(status))) if status.code == 404 => return None,
        Ok(Err(kube::Error::Api(status))) if status.code == 429 => "its disruption budget".into(),
        Ok(Err(error)) => cluster.failed("evict it")(error).to_string(),
        Err(_) => "its eviction gets no answer".into(),
    };
    Some(format!("{name} ({})", text::brief(&cause, 200)))
}

/// Asks each pod to go, once. A pod that cannot be evicted holds up no other.
///
/// Without `has_kubelet`, no pod is waited for beyond its grace period.
pub(crate) async fn evict(cluster: &Cluster, node: &str, allowed: Allowed, has_kubelet: bool) -> Result<Outcome> {
    let mut pods = pods_on(cluster, node).await?;
    let refused: Vec<Loss> = pods.iter().filter_map(Loss::of).filter(|loss| !allowed.covers(loss)).collect();
    if !refused.is_empty() {
        return Ok(Outcome::Refused(refused));
    }
    pods.retain(|pod| must_go(pod) && (has_kubelet || !is_overdue(pod, crate::now())));
    let client = cluster.without_retries()?;
    let answers = join_all(pods.iter().map(|pod| evict_pod(cluster, client.clone(), pod))).await;
    let left: Vec<String> = answers.into_iter().flatten().collect();
    Ok(if left.is_empty() { Outcome::Drained } else { Outcome::Waiting(text::list(left)) })
}

/// Cordons the Node, and returns when its pods have gone. `tell` is given what it waits for, whenever that changes.
pub async fn drain(
    cluster: &Cluster,
    node: &str,
    allowed: Allowed,
    deadline: Duration,
    mut tell: impl FnMut(&str),
) -> Result<()> {
    cluster.nodes().cordon(node).await.map_err(cluster.failed("cordon the Node"))?;
    let begun = Instant::now();
    let mut told = String::new();
    loop {
        let left = match evict(cluster, node, allowed, true).await? {
            Outcome::Drained => return Ok(()),
            Outcome::Refused(losses) => bail!("{}", refusal(&losses)),
            Outcome::Waiting(left) => left,
        };
        ensure!(begun.elapsed() < deadline, "after {} s these pods are still there: {left}", deadline.as_secs());
        if left != told {
            tell(&left);
            told = left;
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}
