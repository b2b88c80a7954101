//! What the stock system and the floor are both handed: credentials, and settings for Kubernetes.

use anyhow::Result;
use billet_qemu::control_plane::ADDRESS;
use serde_json::json;

use crate::support::Site;

/// By their names in `/etc`. `cgroups` names kubelet's driver for those.
pub fn files(site: &Site, name: &str, ip: &str, cgroups: &str) -> Result<Vec<(String, Vec<u8>)>> {
    let kubeconfig = json!({
        "current-context": "c",
        "contexts": [{ "name": "c", "context": { "cluster": "c", "user": "c" } }],
        "clusters": [{ "name": "c", "cluster": { "server": format!("https://{ADDRESS}"), "certificate-authority": "/etc/ca.crt" } }],
        "users": [{ "name": "c", "user": { "client-certificate": "/etc/node.pem", "client-key": "/etc/node.pem" } }],
    });
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": { "x509": { "clientCAFile": "/etc/ca.crt" } },
        "cgroupDriver": cgroups,
        "tlsCertFile": "/etc/node.pem",
        "tlsPrivateKeyFile": "/etc/node.pem",
        "volumePluginDir": "/var/plugins",
    });
    let bridge = json!({ "type": "bridge", "ipam": { "type": "host-local", "subnet": "10.244.99.0/24" } });
    let texts = [
        ("hosts", format!("127.0.0.1 localhost\n{ip} {name}\n")),
        ("ca.crt", std::fs::read_to_string(site.lab.path("ca.crt"))?),
        ("node.pem", site.cluster.issue(name, "system:masters", &[name, ip])?),
        ("kubeconfig", kubeconfig.to_string()),
        ("kubelet.json", kubelet.to_string()),
        ("pods.conflist", json!({ "cniVersion": "1.0.0", "name": name, "plugins": [bridge] }).to_string()),
    ];
    Ok(texts.map(|(name, text)| (name.into(), text.into_bytes())).into())
}
