//! Cluster DNS for a control plane of processes: CoreDNS runs beside them, behind the usual Service.

use std::process::Command;

use anyhow::Result;
use billet_qemu::network::IPV4;
use billet_qemu::{Process, output};
use serde_json::json;

use crate::site::Site;

const PORT: u16 = 1053;

pub fn start(site: &Site<'_>) -> Result<Process> {
    let settings = format!(
        ".:{PORT} {{\n errors\n kubernetes cluster.local in-addr.arpa ip6.arpa {{\n kubeconfig admin.kubeconfig\n pods insecure\n \
         fallthrough in-addr.arpa ip6.arpa\n }}\n forward . {IPV4}\n}}\n"
    );
    let mut coredns = Command::new(site.tools.program("coredns", "coredns")?);
    coredns.env("NO_PROXY", "*").args(["-conf", &site.lab.write("Corefile", settings)?]);
    let ports = |port: u16| {
        ["UDP", "TCP"].map(|protocol| json!({ "name": protocol.to_lowercase(), "protocol": protocol, "port": port }))
    };
    let labels = json!({ "k8s-app": "kube-dns", "kubernetes.io/service-name": "kube-dns" });
    let metadata = json!({ "name": "kube-dns", "namespace": "kube-system", "labels": labels });
    let service = json!({ "apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": { "clusterIP": "10.96.0.10", "ports": ports(53) } });
    let endpoints = json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": metadata,
        "addressType": "IPv4",
        "endpoints": [{ "addresses": [IPV4] }],
        "ports": ports(PORT),
    });
    let file = site.lab.write("dns.json", format!("{service}\n{endpoints}"))?;
    output(site.kubectl()?.args(["create", "--validate=false", "-f", &file]))?;
    site.lab.spawn("coredns", coredns)
}
