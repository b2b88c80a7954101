//! Moves the pods off a Node, as far as their disruption budgets allow.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use billet_api::text;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{Api, EvictParams, ListParams};

use crate::Cluster;

/// Those of DaemonSets would come back, and static ones are not the cluster's to move. One that was evicted
/// ends before kubelet has released its volumes, and is waited for until it is gone.
fn must_go(pod: &Pod) -> bool {
    let has_ended = pod
        .status
        .as_ref()
        .and_then(|status| status.phase.as_deref())
        .is_some_and(|phase| ["Succeeded", "Failed"].contains(&phase));
    (!has_ended || pod.metadata.deletion_timestamp.is_some())
        && pod.owner_references().iter().all(|owner| !["DaemonSet", "Node"].contains(&&*owner.kind))
}

/// Asks each pod to go, once. Returns a list of those that are still there.
pub(crate) async fn evict(cluster: &Cluster, node: &str) -> Result<String> {
    let (on_node, evictor) =
        (ListParams::default().fields(&format!("spec.nodeName={node}")), cluster.without_retries()?);
    let pods = Api::<Pod>::all(cluster.client.clone()).list(&on_node).await.map_err(cluster.failed("list pods"))?;
    let mut left = Vec::new();
    for pod in pods.iter().filter(|pod| must_go(pod)) {
        let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
        let api = Api::<Pod>::namespaced(evictor.clone(), &namespace);
        let evicted = match pod.metadata.deletion_timestamp {
            Some(_) => Ok(()),
            None => api.evict(&name, &EvictParams::default()).await.map(drop),
        };
        match evicted {
            Err(kube::Error::Api(status)) if status.code == 404 => {}
            Err(kube::Error::Api(status)) if status.code == 429 => {
                left.push(format!("{namespace}/{name} (its disruption budget)"))
            }
            result => {
                result.map(|()| left.push(format!("{namespace}/{name}"))).map_err(cluster.failed("evict a pod"))?
            }
        }
    }
    Ok(text::list(left))
}

/// Cordons it, and returns when its pods have gone. `tell` is given what it waits for, whenever that changes.
pub async fn drain(cluster: &Cluster, node: &str, deadline: Duration, mut tell: impl FnMut(&str)) -> Result<()> {
    cluster.nodes().cordon(node).await.map_err(cluster.failed("cordon the Node"))?;
    let (begun, mut told) = (Instant::now(), String::new());
    loop {
        let left = evict(cluster, node).await?;
        if left.is_empty() {
            return Ok(());
        }
        ensure!(begun.elapsed() < deadline, "after {} s these pods are still there: {left}", deadline.as_secs());
        if left != told {
            tell(&left);
            told = left;
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn a_drain_waits_for_all_that_the_cluster_can_move() {
        let evicted = Some("2026-01-01T00:00:00Z");
        for (owner, phase, deleted, expected) in [
            ("ReplicaSet", "Running", None, true),
            ("ReplicaSet", "Succeeded", evicted, true),
            ("Job", "Succeeded", None, false),
            ("DaemonSet", "Running", None, false),
            ("Node", "Running", evicted, false),
        ] {
            let owners = json!([{ "apiVersion": "v1", "kind": owner, "name": "a", "uid": "a" }]);
            let metadata = json!({ "ownerReferences": owners, "deletionTimestamp": deleted });
            let pod = serde_json::from_value(json!({ "metadata": metadata, "status": { "phase": phase } })).unwrap();
            assert_eq!(super::must_go(&pod), expected, "{owner} {phase}");
        }
    }
}
