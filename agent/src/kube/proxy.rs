//! kube-proxy's settings.

use std::path::Path;

use anyhow::{Context, Result};
use billet_api::config::{Cni, overlay};
use billet_init::services;
use billet_sys::paths::PROXY_CREDENTIAL;
use ipnet::IpNet;
use serde_json::json;

use super::service::{CA_FILE, Inputs, Service, kubeconfig};
use crate::model::kube::BRIDGE;
use crate::model::status;
use crate::probe::liveness::KUBE_PROXY;

const PROGRAM: &str = "/usr/bin/kube-proxy";
const SETTINGS: &str = "/etc/kubernetes/kube-proxy.json";
const KUBECONFIG: &str = "/etc/kubernetes/kube-proxy.conf";

/// `None` if the cluster routes Services by itself.
pub fn service(inputs: &Inputs<'_>) -> Result<Option<Service>> {
    let Inputs { config, enrolment, ips, .. } = inputs;
    let cluster = &config.cluster;
    if !cluster.runs_kube_proxy() {
        return Ok(None);
    }
    let first_of_family = |ipv4: bool| cluster.pod_cidrs.iter().find(|range| range.addr().is_ipv4() == ipv4);
    let ranges: Vec<String> =
        ips.iter().filter_map(|ip| first_of_family(ip.is_ipv4())).map(ToString::to_string).collect();
    let mut settings = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "mode": "nftables",
        "hostnameOverride": enrolment.name,
        "bindAddress": ips.first(),
        "clientConnection": { "kubeconfig": KUBECONFIG },
        "clusterCIDR": ranges.join(","),
        "detectLocalMode": if cluster.cni == Cni::Builtin && !inputs.has_other_plugin { "BridgeInterface" } else { "ClusterCIDR" },
        "detectLocal": { "bridgeInterface": BRIDGE },
    });
    if inputs.chosen_ips != *ips {
        // A site's own machines know the node by the address on its link.
        let all: Vec<IpNet> = inputs.chosen_ips.iter().chain(*ips).map(|ip| IpNet::from(*ip)).collect();
        overlay(&mut settings, &json!({ "nodePortAddresses": all }));
    }
    overlay(&mut settings, &config.kube_proxy.clone().into());
    let (user, credential) = match &enrolment.proxy {
        Some(own) => {
            (json!({ "client-certificate": PROXY_CREDENTIAL, "client-key": PROXY_CREDENTIAL }), Some(own.pem()))
        }
        None => (json!({ "tokenFile": PROXY_CREDENTIAL }), enrolment.client.issued.token.clone()),
    };
    Ok(Some(Service {
        command: vec![PROGRAM.into(), format!("--config={SETTINGS}")],
        environment: Vec::new(),
        settings: vec![
            (SETTINGS.into(), format!("{settings:#}")),
            (KUBECONFIG.into(), kubeconfig(cluster, user)?),
            (CA_FILE.into(), cluster.ca.as_ref().map(ToString::to_string).unwrap_or_default()),
        ],
        reloaded: vec![(
            PROXY_CREDENTIAL.into(),
            credential.context("the host was given no credential for kube-proxy")?,
        )],
        occasion: enrolment.restarts.to_string(),
    }))
}

pub fn declare(wanted: Option<Service>) -> Result<()> {
    let is_lacking = wanted.is_some() && !Path::new(PROGRAM).exists();
    if is_lacking {
        status::problem("services", "this image was built without kube-proxy, which cluster.kube_proxy asks for");
    } else {
        status::clear("services");
    }
    let runnable = wanted.filter(|_| !is_lacking);
    runnable.map_or_else(|| services::declare(KUBE_PROXY, None), |service| service.declare(KUBE_PROXY))
}
