//! What a cluster needs beside that which `billet install` applies.

use billet_api::config::{ENROL_PORT, host_config};
use billet_api::enrol::control_plane::API_PORT;
use billet_api::identity::record::NAMESPACE;
use serde_json::{Value, json};

use super::{ADMINS, Operator};

const RBAC: &str = "rbac.authorization.k8s.io";

fn binding(kind: &str, subject: &str, role: &str) -> Value {
    json!({
        "apiVersion": format!("{RBAC}/v1"),
        "kind": "ClusterRoleBinding",
        "metadata": { "name": subject },
        "roleRef": { "apiGroup": RBAC, "kind": "ClusterRole", "name": role },
        "subjects": [{ "apiGroup": RBAC, "kind": kind, "name": subject }],
    })
}

pub fn all(operator: &Operator) -> Vec<Value> {
    let (dns, label) = (operator.settings().dns(), json!({ "k8s-app": "kube-dns" }));
    let reads =
        |group: &str, all: &[&str]| json!({ "apiGroups": [group], "resources": all, "verbs": ["list", "watch"] });
    let (servers, api_servers) = (json!(operator.servers(ENROL_PORT)), json!(operator.servers(API_PORT)));
    let mut config = format!("version = 1\nenrol.servers = {servers}\ncluster.api_servers = {api_servers}\n");
    // Once it has been in site configs, it takes `false` to undo it.
    if operator.has_seccomp() || operator.secrets.has_safe_defaults {
        config += &format!("kubelet.seccompDefault = {}\n", operator.has_seccomp());
    }
    vec![
        binding("Group", ADMINS, "cluster-admin"),
        // From 1.36 on, kubeadm puts the API server's certificate for kubelets in no group.
        binding("User", "kube-apiserver-kubelet-client", "system:kubelet-api-admin"),
        binding("User", "system:coredns", "system:coredns"),
        json!({
            "apiVersion": format!("{RBAC}/v1"),
            "kind": "ClusterRole",
            "metadata": { "name": "system:coredns" },
            "rules": [
                reads("", &["endpoints", "namespaces", "pods", "services"]),
                reads("discovery.k8s.io", &["endpointslices"]),
            ],
        }),
        json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": { "name": "kube-dns", "namespace": "kube-system", "labels": label },
            "spec": {
                "selector": label,
                "clusterIP": dns[0],
                "clusterIPs": dns,
                "ipFamilyPolicy": if dns.len() == 2 { "RequireDualStack" } else { "SingleStack" },
                "ports": [{ "name": "dns", "port": 53, "protocol": "UDP" }, { "name": "dns-tcp", "port": 53, "protocol": "TCP" }],
            },
        }),
        // By this, hosts learn of a control plane that has changed since their config was made.
        json!({
            "apiVersion": host_config::API_VERSION,
            "kind": host_config::KIND,
            "metadata": { "name": "0-cluster", "namespace": NAMESPACE },
            "spec": { "config": config },
        }),
    ]
}
