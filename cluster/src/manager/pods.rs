//! The static pods: kubeadm's four, CoreDNS and `billet serve`.

use std::net::IpAddr;

use anyhow::{Context, Result};
use billet_api::enrol::control_plane::{HostInfo, REGISTRY, RELAY, STAMP_ANNOTATION, endpoint};
use billet_api::identity::record::NAMESPACE;
use billet_api::ip::is_routable;
use serde_json::{Value, json};

use super::issue;
use crate::file::Component;
use crate::files;
use crate::pki::{CERTIFICATES, Subject};
use crate::protocol::ControlPlaneConfig;

const DNS: &str = "coredns";
const SERVER: &str = "billet";

fn manifest(name: &str) -> String {
    format!("/etc/kubernetes/manifests/control-plane-{name}.yaml")
}

/// Each of the two sees a folder with its own files alone.
fn folder(name: &str) -> String {
    format!("{CERTIFICATES}/{name}")
}

fn pod(name: &str, command: &[&str], mut container: Value) -> Value {
    (container["name"], container["command"]) = (json!(name), json!(command));
    container["volumeMounts"] = json!([{ "name": "own", "mountPath": "/own", "readOnly": true }]);
    container["securityContext"] = json!({
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": { "drop": ["ALL"], "add": if name == DNS { &["NET_BIND_SERVICE"][..] } else { &[] } },
    });
    let labels = if name == DNS { json!({ "k8s-app": "kube-dns" }) } else { json!({ "component": name }) };
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "name": name, "namespace": "kube-system", "labels": labels },
        "spec": {
            "containers": [container],
            "hostNetwork": name == SERVER,
            "dnsPolicy": "Default",
            "priorityClassName": "system-node-critical",
            "priority": 2_000_001_000,
            "securityContext": { "seccompProfile": { "type": "RuntimeDefault" } },
            "volumes": [{ "name": "own", "hostPath": { "path": folder(name), "type": "Directory" } }],
        },
    })
}

pub fn server_kubeconfig() -> String {
    format!("{}/kubeconfig", folder(SERVER))
}

fn own_pods() -> [Value; 2] {
    let probe = |path: &str, port: u16| json!({ "httpGet": { "path": path, "port": port }, "timeoutSeconds": 15, "failureThreshold": 8 });
    let port = |name: &str, protocol: &str| json!({ "name": name, "containerPort": 53, "protocol": protocol });
    let dns = json!({
        "ports": [port("dns", "UDP"), port("dns-tcp", "TCP")],
        "livenessProbe": probe("/health", 8080),
        "readinessProbe": probe("/ready", 8181),
        "resources": { "requests": { "cpu": "50m", "memory": "32Mi" } },
    });
    let server = json!({ "readinessProbe": probe("/readyz", 7444), "resources": { "requests": { "cpu": "20m" } } });
    let serve =
        ["billet", "serve", "--wait", "--kubeconfig=/own/kubeconfig", "--health=[::]:7444", "--review=127.0.0.1:7445"];
    [pod(DNS, &["coredns", "-conf", "/own/Corefile"], dns), pod(SERVER, &serve, server)]
}

/// A new `stamp` has kubelet start the pod anew, which is how it comes to read new certificates.
fn finish(mut pod: Value, host_info: &HostInfo, stamp: &str) -> Result<(String, Value)> {
    let name = pod["metadata"]["name"].as_str().context("kubeadm made a pod with no name")?.to_owned();
    let digest = host_info.images.get(&format!("{REGISTRY}/{name}:built-in"));
    let image = format!("{REGISTRY}/{name}@{}", digest.with_context(|| format!("the image has no {name}"))?);
    pod["metadata"]["annotations"][STAMP_ANNOTATION] = stamp.into();
    let container = &mut pod["spec"]["containers"][0];
    container["image"] = image.into();
    // kubeadm asks every second, which on a small machine is most of what an idle control plane does.
    if let Some(probe) = container.get_mut("readinessProbe") {
        probe["periodSeconds"] = 5.into();
    }
    // If etcd's folder is gone, kubelet must not make an empty one.
    for volume in pod["spec"]["volumes"].as_array_mut().into_iter().flatten().filter(|one| one["name"] == "etcd-data") {
        volume["hostPath"]["type"] = "Directory".into();
    }
    Ok((name, pod))
}

pub fn install(config: &ControlPlaneConfig, from_kubeadm: Vec<Value>, host_info: &HostInfo, stamp: &str) -> Result<()> {
    // Both reach any API server that is ready: one by the Service, and the other by the host's relay.
    let by_service = endpoint(config.settings.service_ips(1)[0], 443);
    let account = format!("system:serviceaccount:{NAMESPACE}:billet-server");
    for (name, user, server) in [(DNS, "system:coredns", by_service), (SERVER, &account, endpoint(RELAY.0, RELAY.1))] {
        let credential = issue(config, Subject { user, group: None, serves: None }, billet_server::now())?;
        let kubeconfig = config.trusted().kubeconfig(name, &credential, &[("own".into(), server)]);
        files::write(format!("{}/kubeconfig", folder(name)), kubeconfig)?;
    }
    write_corefile(config, &host_info.resolvers)?;
    let [dns, _] = own_pods();
    let all = from_kubeadm.into_iter().chain([dns]).map(|pod| finish(pod, host_info, stamp));
    all.collect::<Result<Vec<_>>>()?.iter().try_for_each(|(name, pod)| files::write(manifest(name), pod.to_string()))
}

/// `billet serve` comes and goes by itself, so that holding it back restarts no other pod.
pub fn set_server(is_wanted: bool, host_info: &HostInfo, stamp: &str) -> Result<()> {
    if !is_wanted {
        return files::remove(manifest(SERVER));
    }
    let [_, server] = own_pods();
    files::write(manifest(SERVER), finish(server, host_info, stamp)?.1.to_string())
}

pub fn remove() -> Result<()> {
    let mut names = Component::ALL.map(Component::name).into_iter().chain([DNS, SERVER]);
    names.try_for_each(|name| files::remove(manifest(name)))
}

fn corefile(domain: &str, resolvers: &[IpAddr]) -> String {
    let usable: String = resolvers.iter().filter(|ip| is_routable(**ip)).take(15).map(|ip| format!(" {ip}")).collect();
    let forward = if usable.is_empty() { String::new() } else { format!("    forward .{usable}\n") };
    format!(
        ".:53 {{\n    errors\n    health\n    ready\n    reload\n    loadbalance\n    cache 30\n    \
         kubernetes {domain} in-addr.arpa ip6.arpa {{\n        kubeconfig /own/kubeconfig own\n        \
         pods insecure\n        fallthrough in-addr.arpa ip6.arpa\n    }}\n{forward}}}\n"
    )
}

/// CoreDNS reads it again by itself.
pub fn write_corefile(config: &ControlPlaneConfig, resolvers: &[IpAddr]) -> Result<()> {
    files::write(format!("{}/Corefile", folder(DNS)), corefile(&config.settings.domain, resolvers))
}

#[cfg(test)]
mod tests {
    #[test]
    fn dns_forwards_only_to_resolvers_that_a_pod_can_reach() {
        let file = |all: &[&str]| super::corefile("a", &all.iter().map(|ip| ip.parse().unwrap()).collect::<Vec<_>>());
        assert!(file(&["fe80::1", "192.0.2.1", "2001:db8::1"]).ends_with("    forward . 192.0.2.1 2001:db8::1\n}\n"));
        assert!(!file(&["127.0.0.1"]).contains("forward"));
    }
}
