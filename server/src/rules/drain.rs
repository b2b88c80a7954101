//! Which pods a drain moves, and what their eviction would destroy. These are kubectl's rules.

use std::fmt;

use anyhow::{Result, ensure};
use billet_api::text;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::Serialize;

use crate::crds::fleet::Allowed;

const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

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
    pub(crate) fn of(pod: &Pod) -> Option<Self> {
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

pub(crate) fn full_name(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any())
}

/// The kind of the pod's controller. Any other owner only has the pod deleted along with itself.
fn controller(pod: &Pod) -> Option<&str> {
    pod.owner_references().iter().find(|owner| owner.controller == Some(true)).map(|owner| &*owner.kind)
}

/// Pods of DaemonSets would come back, and static ones are not the cluster's to move. One that was evicted
/// ends before kubelet has released its volumes, and is waited for until it is gone.
pub(crate) fn must_go(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    let has_ended = matches!(phase, Some("Succeeded" | "Failed"));
    (!has_ended || pod.metadata.deletion_timestamp.is_some())
        && controller(pod) != Some("DaemonSet")
        && !pod.annotations().contains_key(MIRROR_ANNOTATION)
}

/// Whether the pod's grace period has run out. Only its kubelet can then confirm that it is gone.
pub(crate) fn is_overdue(pod: &Pod, now: u64) -> bool {
    pod.metadata.deletion_timestamp.as_ref().is_some_and(|end| end.0.as_second() < now.cast_signed())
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
