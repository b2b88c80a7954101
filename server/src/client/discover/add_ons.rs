//! Recognises what a cluster brings along, by what it does and not by what it is called.

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};

fn pod_spec(set: &DaemonSet) -> Option<&PodSpec> {
    set.spec.as_ref()?.template.spec.as_ref()
}

fn words(container: &Container) -> impl Iterator<Item = &str> {
    container.command.iter().chain(&container.args).flatten().flat_map(|word| word.split_whitespace())
}

/// A DaemonSet that installs a CNI configuration on its nodes.
pub fn cni(sets: &[DaemonSet]) -> Option<&DaemonSet> {
    sets.iter().find(|set| {
        let volumes = pod_spec(set).into_iter().flat_map(|spec| spec.volumes.iter().flatten());
        volumes.filter_map(|volume| volume.host_path.as_ref()).any(|host| host.path.starts_with("/etc/cni"))
    })
}

/// A DaemonSet that routes Services. Static kube-proxy pods, as in kOps, do not count: no one would start ours.
pub fn proxy(sets: &[DaemonSet]) -> Option<&DaemonSet> {
    let routes = |word: &str| word.rsplit('/').next() == Some("kube-proxy") || word == "--run-service-proxy=true";
    sets.iter().find(|set| {
        let for_windows = |spec: &&PodSpec| spec.node_selector.iter().flatten().any(|(_, value)| value == "windows");
        let mut containers =
            pod_spec(set).filter(|spec| !for_windows(spec)).into_iter().flat_map(|spec| &spec.containers);
        containers.any(|container| container.name == "kube-proxy" || words(container).any(routes))
    })
}

/// The value of a `--flag=value` on any of these pods.
pub fn flag<'a>(pods: &'a [Pod], name: &str) -> Option<&'a str> {
    let containers = pods.iter().filter_map(|pod| pod.spec.as_ref()).flat_map(|spec| &spec.containers);
    containers.flat_map(words).find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn add_ons_are_known_by_their_pods() {
        let mounts =
            |path: &str| json!({ "containers": [], "volumes": [{ "name": "v", "hostPath": { "path": path } }] });
        let runs = |command: &str| json!({ "containers": [{ "name": "c", "command": [command] }] });
        let windows =
            json!({ "containers": [{ "name": "kube-proxy" }], "nodeSelector": { "kubernetes.io/os": "windows" } });
        let cases: [(Value, bool, bool); 6] = [
            (mounts("/etc/cni/net.d"), true, false),
            (mounts("/var/log"), false, false),
            (runs("/usr/local/bin/kube-proxy"), false, true),
            (runs("kube-router --run-service-proxy=true"), false, true),
            (runs("/bin/kube-rbac-proxy"), false, false),
            (windows, false, false),
        ];
        for (spec, brings_cni, routes) in cases {
            let sets =
                [serde_json::from_value(json!({ "spec": { "selector": {}, "template": { "spec": spec } } })).unwrap()];
            assert_eq!((cni(&sets).is_some(), proxy(&sets).is_some()), (brings_cni, routes), "{spec}");
        }
    }
}
