//! What a Node lacks of its Host: labels, taints and pod ranges.

use billet_api::identity::record::{FINGERPRINT_LABEL, Record};
use billet_api::labels::{self, GROUP_LABEL, Taint};
use serde_json::{Value, json};

use crate::crds::objects::{APPLIED_ANNOTATION, Applied, ByName, NodeFacts};

/// Tools that deploy manifests mark their objects under these domains. They would prune a Node that had such a label.
const DEPLOYERS: [&str; 5] = ["app.kubernetes.io", "applyset.kubernetes.io", "argoproj.io", "fluxcd.io", "helm.sh"];

fn labels(host: &Record) -> ByName<String> {
    let is_copied = |key: &str| !labels::is_intrinsic(key) && !DEPLOYERS.iter().any(|tool| labels::is_under(key, tool));
    let mut labels = host.labels.clone();
    labels.retain(|key, _| is_copied(key));
    let group = host.instance_group.clone().filter(|group| labels::check_label(GROUP_LABEL, group).is_ok());
    labels.extend(group.map(|group| (GROUP_LABEL.into(), group)));
    labels
}

/// A merge patch, unless the Node has it all. It fails on a Node that has changed since, because taints are replaced
/// as a whole. `give_ranges` is for a Node that has none.
pub fn patch(host: &Record, node: &NodeFacts, give_ranges: bool) -> Option<Value> {
    let mut labels = labels(host);
    let applied = Applied {
        labels: labels.keys().cloned().collect(),
        taints: host.taints().unwrap_or(node.applied.taints.clone()),
    };
    let mut patch = json!({});

    labels.insert(FINGERPRINT_LABEL.into(), host.fingerprint().label());
    for key in node.applied.labels.iter().filter(|key| !labels.contains_key(*key) && !labels::is_intrinsic(key)) {
        patch["metadata"]["labels"][key] = Value::Null;
    }
    for (key, value) in labels.iter().filter(|(key, value)| node.labels.get(*key) != Some(value)) {
        patch["metadata"]["labels"][key] = json!(value);
    }

    let read = |held: &Value| {
        let [key, value, effect] =
            ["key", "value", "effect"].map(|field| held[field].as_str().unwrap_or("").to_owned());
        Taint { key, value, effect }
    };
    let mut taints = node.taints.clone();
    taints.retain(|held| {
        let held = read(held);
        applied.taints.contains(&held)
            || !applied.taints.iter().chain(&node.applied.taints).any(|t| t.is_same_kind(&held))
    });
    let missing = applied.taints.iter().filter(|taint| node.taints.iter().all(|held| read(held) != **taint));
    taints.extend(missing.map(Taint::to_value));
    if taints != node.taints {
        patch["spec"]["taints"] = json!(taints);
    }

    if let Some(first) = host.pod_cidrs.first().filter(|_| give_ranges) {
        (patch["spec"]["podCIDR"], patch["spec"]["podCIDRs"]) = (json!(first), json!(host.pod_cidrs));
    }
    if applied != node.applied {
        patch["metadata"]["annotations"][APPLIED_ANNOTATION] = json!(applied).to_string().into();
    }
    (patch != json!({})).then(|| {
        patch["metadata"]["resourceVersion"] = json!(node.version);
        patch
    })
}

#[cfg(test)]
mod tests {
    use billet_api::config::overlay;
    use billet_api::identity::record::TAINTS_ANNOTATION;

    use super::*;
    use crate::crds::objects;
    use crate::rules::statement;

    fn host(labels: &[(&str, &str)], taints: &str) -> Record {
        Record {
            labels: labels.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect(),
            annotations: [(TAINTS_ANNOTATION.into(), taints.into())].into(),
            ..statement(1, "a").into()
        }
    }

    /// Applies the patch as the API server would, checks that a second has nothing to do, and sums up the Node.
    fn converge(node: &mut Value, host: &Record) -> String {
        let facts = |node: &Value| objects::node(&serde_json::from_value(node.clone()).unwrap());
        overlay(node, &patch(host, &facts(node), false).unwrap_or(json!({})));
        node["metadata"]["labels"].as_object_mut().unwrap().retain(|_, value| !value.is_null());
        let mut after = facts(node);
        assert_eq!((patch(host, &after, false), after.owner), (None, Some(host.fingerprint())));
        after.labels.remove(FINGERPRINT_LABEL);
        let taints = after.taints.iter().map(|taint| format!("{}={}", taint["key"], taint["value"]).replace('"', ""));
        after.labels.iter().map(|(key, value)| format!("{key}={value}")).chain(taints).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_node_follows_its_host_and_keeps_what_others_gave_it() {
        let theirs = json!([{ "key": "cordon", "value": "1", "effect": "NoExecute" }]);
        let node = &mut json!({ "metadata": { "labels": { "own": "1" } }, "spec": { "taints": theirs } });
        let unwanted = [("app.kubernetes.io/instance", "x"), ("kubernetes.io/hostname", "x"), (FINGERPRINT_LABEL, "x")];
        assert_eq!(converge(node, &host(&unwanted, "")), "own=1 cordon=1");
        let grouped = Record { instance_group: Some("edge".into()), ..host(&[("rack", "7")], "gpu=a:NoSchedule") };
        assert_eq!(converge(node, &grouped), "kops.k8s.io/instancegroup=edge own=1 rack=7 cordon=1 gpu=a");
        assert_eq!(converge(node, &host(&[("rack", "8")], "gpu=b:NoSchedule")), "own=1 rack=8 cordon=1 gpu=b");
        assert_eq!(converge(node, &host(&[], "gpu=b:NoSchedle")), "own=1 cordon=1 gpu=b");
        assert_eq!(converge(node, &host(&[], "")), "own=1 cordon=1");
    }
}
