//! The provider's manifests, and the folder in which clusterctl looks for them.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use serde_json::{Value, json};

use crate::crds::capi::{
    ACCOUNT, BilletCluster, BilletClusterTemplate, BilletConfig, BilletConfigTemplate, BilletControlPlane,
    BilletMachine, BilletMachineTemplate, NAMESPACE,
};

const PROVIDERS: [&str; 3] = ["infrastructure", "bootstrap", "control-plane"];
const RBAC: &str = "rbac.authorization.k8s.io";

/// What Cluster API's core controllers do in a workload cluster.
fn workload_access() -> [Value; 3] {
    let rule = |group: &str, resources: &[&str], verbs: &[&str]| json!({ "apiGroups": [group], "resources": resources, "verbs": verbs });
    let read = ["get", "list", "watch"];
    let rules = [
        rule("", &["nodes"], &["get", "list", "watch", "patch", "delete"]),
        rule("", &["namespaces", "persistentvolumes", "pods"], &read),
        rule("", &["pods/eviction"], &["create"]),
        rule("apps", &["daemonsets"], &read),
        rule("storage.k8s.io", &["volumeattachments"], &read),
        // Its probe of the connection.
        json!({ "nonResourceURLs": ["/"], "verbs": ["get"] }),
    ];
    let (version, metadata) = (format!("{RBAC}/v1"), json!({ "name": ACCOUNT }));
    [
        json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": { "name": ACCOUNT, "namespace": NAMESPACE } }),
        json!({ "apiVersion": version, "kind": "ClusterRole", "metadata": metadata, "rules": rules }),
        json!({
            "apiVersion": version,
            "kind": "ClusterRoleBinding",
            "metadata": metadata,
            "roleRef": { "apiGroup": RBAC, "kind": "ClusterRole", "name": ACCOUNT },
            "subjects": [{ "kind": "ServiceAccount", "name": ACCOUNT, "namespace": NAMESPACE }],
        }),
    ]
}

fn of(provider: &str) -> Vec<Value> {
    let (crds, rights): (Vec<CustomResourceDefinition>, Value) = match provider {
        "bootstrap" => (
            vec![BilletConfig::crd(), BilletConfigTemplate::crd()],
            json!([{ "apiGroups": [""], "resources": ["secrets"], "verbs": ["create"] }]),
        ),
        "control-plane" => (
            vec![BilletControlPlane::crd()],
            json!([
                { "apiGroups": [""], "resources": ["secrets"], "verbs": ["create", "get", "update"] },
                { "apiGroups": [""], "resources": ["serviceaccounts/token"], "resourceNames": [ACCOUNT], "verbs": ["create"] },
            ]),
        ),
        _ => (
            vec![
                BilletCluster::crd(),
                BilletClusterTemplate::crd(),
                BilletMachine::crd(),
                BilletMachineTemplate::crd(),
            ],
            json!([
                { "apiGroups": [""], "resources": ["secrets"], "verbs": ["get"] },
                { "apiGroups": ["cluster.x-k8s.io"], "resources": ["clusters", "machines"], "verbs": ["list", "watch"] },
            ]),
        ),
    };
    let (name, group) = (format!("billet-{provider}"), format!("{}.cluster.x-k8s.io", provider.replace('-', "")));
    let plurals = crds.iter().map(|crd| &crd.spec.names.plural).filter(|plural| !plural.ends_with("templates"));
    let resources: Vec<String> = plurals.flat_map(|plural| [plural.clone(), format!("{plural}/status")]).collect();
    let own = json!({ "apiGroups": [group], "resources": resources, "verbs": ["list", "watch", "patch", "update"] });
    let rules: Vec<&Value> = rights.as_array().into_iter().flatten().chain([&own]).collect();
    let (rbac, metadata) = (RBAC, json!({ "name": name, "namespace": NAMESPACE }));
    // clusterctl would move a ServiceAccount into the provider's namespace. It leaves a user alone.
    let server = json!({ "apiGroup": rbac, "kind": "User", "name": "system:serviceaccount:kops-system:billet-server" });
    let mut objects = vec![
        json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": NAMESPACE } }),
        json!({ "apiVersion": format!("{rbac}/v1"), "kind": "Role", "metadata": metadata, "rules": rules }),
        json!({
            "apiVersion": format!("{rbac}/v1"),
            "kind": "RoleBinding",
            "metadata": metadata,
            "roleRef": { "apiGroup": rbac, "kind": "Role", "name": name },
            "subjects": [server],
        }),
    ];
    objects.extend(workload_access().into_iter().filter(|_| provider == "control-plane"));
    for mut crd in crds.iter().map(|crd| json!(crd)) {
        crd["metadata"]["labels"] =
            json!({ "cluster.x-k8s.io/v1beta1": "v1alpha1", "cluster.x-k8s.io/v1beta2": "v1alpha1" });
        objects.push(crd);
    }
    for object in &mut objects[1..] {
        object["metadata"]["labels"]["cluster.x-k8s.io/provider"] = format!("{provider}-billet").into();
    }
    objects
}

fn yaml(objects: &[Value]) -> String {
    objects.iter().map(super::install::yaml).collect::<Vec<_>>().join("---\n")
}

/// Of all three providers.
pub fn components() -> String {
    yaml(&PROVIDERS.map(of).concat())
}

/// Paths and contents.
pub fn repository() -> Vec<(String, String)> {
    let number = |text: &str| text.parse::<u32>().unwrap_or(0);
    let (major, minor) = (number(env!("CARGO_PKG_VERSION_MAJOR")), number(env!("CARGO_PKG_VERSION_MINOR")));
    let metadata = json!({
        "apiVersion": "clusterctl.cluster.x-k8s.io/v1alpha3",
        "kind": "Metadata",
        "releaseSeries": [{ "major": major, "minor": minor, "contract": "v1beta2" }],
    });
    let path = |provider: &str, file: &str| format!("{provider}-billet/v{}/{file}.yaml", env!("CARGO_PKG_VERSION"));
    let mut files = vec![(path(PROVIDERS[0], "cluster-template"), include_str!("../../cluster-template.yaml").into())];
    for provider in PROVIDERS {
        files.push((path(provider, "metadata"), yaml(std::slice::from_ref(&metadata))));
        files.push((path(provider, &format!("{provider}-components")), yaml(&of(provider))));
    }
    files
}
