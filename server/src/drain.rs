//! Moves the pods off a Node by kubectl's rules: within their disruption budgets, and losing nothing unasked.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use billet_api::text;
use futures_util::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, DeleteParams, EvictParams, ListParams, Preconditions};
use kube::{Client, ResourceExt};
use serde::{Deserialize, Serialize};

use crate::Cluster;

const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";
/// Longer than an admission webhook has by default.
const EVICTION_DEADLINE: Duration = Duration::from_secs(15);
const PAGE: u32 = 500;

/// What a drain may destroy. The fields mean what the flags of `kubectl drain` do.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Allowed {
    pub force: bool,
    pub delete_empty_dir_data: bool,
}

/// What the eviction of one pod would destroy.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Loss {
    /// `NAMESPACE/NAME`
    pub pod: String,
    /// Nothing would make the pod anew.
    pub no_controller: bool,
    pub empty_dir: bool,
}

/// How one round of evictions has ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Outcome {
    Drained,
    /// These pods are still there.
    Waiting(String),
    /// No pod was evicted, because these would be lost.
    Refused(Vec<Loss>),
}

impl Allowed {
    pub fn is_nothing(&self) -> bool {
        *self == Self::default()
    }

    pub fn union(self, other: Self) -> Self {
        Self {
            force: self.force || other.force,
            delete_empty_dir_data: self.delete_empty_dir_data || other.delete_empty_dir_data,
        }
    }

    pub fn covers(self, loss: &Loss) -> bool {
        (self.force || !loss.no_controller) && (self.delete_empty_dir_data || !loss.empty_dir)
    }

    /// Fails unless all of `losses` are allowed, naming the pods and the flags that they take.
    pub fn check(self, losses: &[Loss]) -> Result<()> {
        let refused: Vec<Loss> = losses.iter().filter(|loss| !self.covers(loss)).cloned().collect();
        ensure!(refused.is_empty(), "{}", refusal(&refused));
        Ok(())
    }
}

/// The advice comes before the list, since a long message is cut short.
pub(crate) fn refusal(losses: &[Loss]) -> String {
    let mut flags = Vec::new();
    if losses.iter().any(|loss| loss.no_controller) {
        flags.push("--force");
    }
    if losses.iter().any(|loss| loss.empty_dir) {
        flags.push("--delete-emptydir-data");
    }
    format!("it takes {} to evict {}", flags.join(" and "), text::brief(&text::list(losses), 400))
}

impl Loss {
    fn of(pod: &Pod) -> Option<Self> {
        // A pod that is being deleted is lost already.
        if !must_go(pod) || pod.metadata.deletion_timestamp.is_some() {
            return None;
        }
        let no_controller = controller(pod).is_none();
        let mut volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
        let empty_dir = volumes.any(|volume| volume.empty_dir.is_some());
        (no_controller || empty_dir).then(|| Self { pod: full_name(pod), no_controller, empty_dir })
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match (self.no_controller, self.empty_dir) {
            (true, true) => "no controller, emptyDir data",
            (true, false) => "no controller",
            (false, _) => "emptyDir data",
        };
        write!(f, "{} ({what})", self.pod)
    }
}

fn full_name(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any())
}

/// The kind of the pod's controller. Any other owner only has the pod deleted along with itself.
fn controller(pod: &Pod) -> Option<&str> {
    pod.owner_references().iter().find(|owner| owner.controller == Some(true)).map(|owner| &*owner.kind)
}

/// Pods of DaemonSets would come back, and static ones are not the cluster's to move. One that was evicted
/// ends before kubelet has released its volumes, and is waited for until it is gone.
fn must_go(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    let has_ended = matches!(phase, Some("Succeeded" | "Failed"));
    (!has_ended || pod.metadata.deletion_timestamp.is_some())
        && controller(pod) != Some("DaemonSet")
        && !pod.annotations().contains_key(MIRROR_ANNOTATION)
}

/// Whether the pod's grace period has run out. Only its kubelet can then confirm that it is gone.
fn is_overdue(pod: &Pod, now: u64) -> bool {
    pod.metadata.deletion_timestamp.as_ref().is_some_and(|end| end.0.as_second() < now.cast_signed())
}

async fn pods_on(cluster: &Cluster, node: &str) -> Result<Vec<Pod>> {
    let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
    Ok(Api::<Pod>::all(cluster.client.clone()).list(&on_node).await.map_err(cluster.failed("list pods"))?.items)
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each of the `traits` is a word. One that ends in `!` is the kind of an owner that is not the controller.
    fn pod(traits: &str) -> Pod {
        let mut pod = json!({ "metadata": { "namespace": "n", "name": "p" }, "spec": { "containers": [] } });
        for word in traits.split_whitespace() {
            match word {
                "Succeeded" | "Failed" | "Pending" => pod["status"]["phase"] = word.into(),
                "deleted" => pod["metadata"]["deletionTimestamp"] = "1970-01-01T00:01:00Z".into(),
                "mirror" => pod["metadata"]["annotations"][MIRROR_ANNOTATION] = "hash".into(),
                "emptyDir" => pod["spec"]["volumes"] = json!([{ "name": "a" }, { "name": "b", "emptyDir": {} }]),
                owner => {
                    let kind = owner.trim_end_matches('!');
                    pod["metadata"]["ownerReferences"] = json!([
                        { "apiVersion": "v1", "kind": kind, "name": "a", "uid": "a", "controller": kind == owner },
                    ]);
                }
            }
        }
        serde_json::from_value(pod).unwrap()
    }

    #[test]
    fn pods_are_sorted_as_kubectl_drain_sorts_them() {
        for (traits, goes, loss) in [
            ("ReplicaSet", true, ""),
            ("ReplicaSet Succeeded deleted", true, ""),
            ("StatefulSet emptyDir", true, "n/p (emptyDir data)"),
            ("", true, "n/p (no controller)"),
            ("Pending emptyDir", true, "n/p (no controller, emptyDir data)"),
            ("ReplicaSet!", true, "n/p (no controller)"),
            ("DaemonSet!", true, "n/p (no controller)"),
            ("Node!", true, "n/p (no controller)"),
            ("emptyDir deleted", true, ""),
            ("Job Succeeded emptyDir", false, ""),
            ("Failed emptyDir", false, ""),
            ("DaemonSet emptyDir", false, ""),
            ("Node mirror deleted", false, ""),
            ("mirror emptyDir", false, ""),
        ] {
            let pod = pod(traits);
            assert_eq!((must_go(&pod), &*text::list(Loss::of(&pod))), (goes, loss), "{traits}");
        }
    }

    #[test]
    fn each_kind_of_loss_takes_its_own_flag() {
        let losses = [Loss::of(&pod("")).unwrap(), Loss::of(&pod("Job emptyDir")).unwrap()];
        let check = |force, delete_empty_dir_data| {
            Allowed { force, delete_empty_dir_data }.check(&losses).map_err(|error| error.to_string())
        };
        assert_eq!(check(true, true), Ok(()));
        assert_eq!(check(false, true).unwrap_err(), "it takes --force to evict n/p (no controller)");
        assert_eq!(check(true, false).unwrap_err(), "it takes --delete-emptydir-data to evict n/p (emptyDir data)");
    }

    #[test]
    fn a_pod_is_overdue_only_after_its_grace_period() {
        assert_eq!([59, 61].map(|now| is_overdue(&pod("deleted"), now)), [false, true]);
        assert!(!is_overdue(&pod(""), 61));
    }
}
