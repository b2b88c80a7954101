//! kubelet's settings.

use anyhow::{Context, Result};
use billet_api::node_ip;
use billet_api::record::FINGERPRINT_LABEL;
use serde_json::json;

use super::{CA_FILE, Inputs, Service, containerd, kubeconfig};
use crate::node::state::Credential;

const SETTINGS: &str = "/etc/kubernetes/kubelet.json";
const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
const CLIENT_CA: &str = "/etc/kubernetes/pki/client-ca.crt";
// A certificate shares its file with its key, so that the two change as one.
const CLIENT: &str = "/run/billet/pki/client.pem";
const SERVING: &str = "/run/billet/pki/serving.pem";

pub fn service(inputs: &Inputs<'_>) -> Result<Service> {
    let Inputs { config, enrolment, ips, .. } = inputs;
    let cluster = &config.cluster;
    let ca = cluster.ca.as_ref().context("neither the site config nor the server gives cluster.ca")?;
    let mut settings = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": { "anonymous": { "enabled": false }, "webhook": { "enabled": true }, "x509": { "clientCAFile": CLIENT_CA } },
        "authorization": { "mode": "Webhook" },
        "containerRuntimeEndpoint": format!("unix://{}", containerd::SOCKET),
        "cgroupDriver": "cgroupfs",
        "clusterDNS": cluster.dns,
        "clusterDomain": cluster.domain(),
        // The agent renews, by the host key. A node that could renew by itself could not be revoked.
        "rotateCertificates": false,
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        // kubelet's defaults, but for memory: its 100 MiB would be a fifth of a small machine.
        "evictionHard": {
            "memory.available": (inputs.memory_bytes / 32).min(100 << 20).to_string(),
            "nodefs.available": "10%",
            "nodefs.inodesFree": "5%",
            "imagefs.available": "15%",
            "imagefs.inodesFree": "5%",
        },
    });
    let pem = |credential: &Credential| format!("{}{}", credential.issued.certificate, credential.key);
    let mut files = vec![
        (KUBECONFIG.into(), kubeconfig(cluster, json!({ "client-certificate": CLIENT, "client-key": CLIENT }))?),
        (CA_FILE.into(), ca.to_string()),
        (CLIENT_CA.into(), cluster.client_ca.as_ref().unwrap_or(ca).to_string()),
    ];
    // Without one for these very addresses, kubelet signs its own.
    let serving = enrolment.serving.as_ref().filter(|serving| serving.ips == *ips);
    if let (Some(serving), Some(fields)) = (serving, settings.as_object_mut()) {
        fields.extend(["tlsCertFile", "tlsPrivateKeyFile"].map(|field| (field.into(), SERVING.into())));
        // A running kubelet goes on showing the old one to the API server, so a renewal must restart it.
        files.push((SERVING.into(), pem(serving)));
    }
    files.push((SETTINGS.into(), format!("{settings:#}")));
    let command = [
        "/usr/bin/kubelet".into(),
        format!("--config={SETTINGS}"),
        format!("--kubeconfig={KUBECONFIG}"),
        format!("--hostname-override={}", enrolment.name),
        format!("--node-labels={FINGERPRINT_LABEL}={}", inputs.fingerprint.label()),
        "--runtime-cgroups=/system/containerd".into(),
    ];
    Ok(Service {
        command: command.into_iter().chain(node_ip::kubelet_flags(config, ips)).collect(),
        environment: Vec::new(),
        settings: files,
        reloaded: vec![(CLIENT.into(), pem(&enrolment.client))],
    })
}
