//! Reads from a cluster what a host must know to join it.

mod add_ons;
mod api_server;
mod versions;

use anyhow::Result;
use billet_api::config::{self, Certificates, Cni};
use billet_api::enrol::message::ClusterInfo;
use ipnet::IpNet;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Service};
use k8s_openapi::api::networking::v1::ServiceCIDR;
use kube::ResourceExt;
use kube::api::{Api, ListParams};
use serde_json::Value;

pub use self::api_server::kops_addresses;
pub(crate) use self::api_server::reserved;
pub(crate) use self::versions::{api_versions, ready_api_versions};
use super::Cluster;

const DNS_SERVICES: [&str; 3] = ["kube-dns", "coredns", "rke2-coredns-rke2-coredns"];

/// The `[cluster]` table for a site config, and remarks on how it was arrived at.
pub async fn site_config(cluster: &Cluster) -> Result<(config::Cluster, Vec<String>)> {
    let (settings, mut remarks) = kops_site_config(cluster).await?;
    if settings.pod_cidrs.is_empty() {
        remarks.push("the cluster does not show its pod ranges; set cluster.pod_cidrs".into());
    }
    if settings.dns.is_empty() {
        remarks.push("the cluster has no DNS Service, so pods will use the host's resolvers".into());
    }
    Ok((settings, remarks))
}

/// The same for hosts that kOps's node config will tell of the pod ranges and the cluster's DNS.
pub async fn kops_site_config(cluster: &Cluster) -> Result<(config::Cluster, Vec<String>)> {
    let version = cluster.client.apiserver_version().await.map_err(cluster.failed("read the cluster's version"))?;
    let mut settings = config::Cluster {
        kubernetes_version: Some(version.git_version.trim_start_matches('v').into()),
        ..config::Cluster::default()
    };
    info(cluster).await?.fill(&mut settings);

    let kubeadm = yaml(config_map(cluster, "kube-system", "kubeadm-config", "ClusterConfiguration").await?);
    let proxy = yaml(config_map(cluster, "kube-system", "kube-proxy", "config.conf").await?);
    let pods = system_pods(cluster, "").await?;
    let networking = &kubeadm["networking"];
    let first =
        |sources: &[Option<&str>]| sources.iter().flatten().map(|list| ranges(list)).find(|all| !all.is_empty());
    let pod_sources =
        [networking["podSubnet"].as_str(), add_ons::flag(&pods, "--cluster-cidr"), proxy["clusterCIDR"].as_str()];
    settings.pod_cidrs = first(&pod_sources).unwrap_or_default();
    if settings.service_cidrs.is_empty() {
        let sources = [networking["serviceSubnet"].as_str(), add_ons::flag(&pods, "--service-cluster-ip-range")];
        settings.service_cidrs = first(&sources).unwrap_or_default();
    }
    settings.domain = networking["dnsDomain"].as_str().and_then(|domain| domain.parse().ok());

    let sets = Api::<DaemonSet>::all(cluster.client.clone()).list(&ListParams::default()).await;
    let sets = sets.map_err(cluster.failed("list DaemonSets"))?.items;
    let cni = add_ons::cni(&sets);
    let mut proxy = add_ons::proxy(&sets).map(|set| set.name_any());
    if let Some(cilium) = sets.iter().find(|set| set.name_any() == "cilium") {
        let namespace = cilium.namespace().unwrap_or_default();
        let replaces = config_map(cluster, &namespace, "cilium-config", "kube-proxy-replacement").await?;
        proxy = proxy.or(matches!(replaces.as_deref(), Some("true" | "strict")).then(|| cilium.name_any()));
    }
    settings.kube_proxy = Some(proxy.is_none());
    settings.cni = if cni.is_some() { Cni::None } else { Cni::Builtin };

    let remarks = [
        proxy.map(|name| format!("the DaemonSet {name} routes Services, so Billet's kube-proxy is off")),
        cni.map(|set| format!("the DaemonSet {} brings a CNI, so Billet's is off", set.name_any())),
    ];
    Ok((settings, remarks.into_iter().flatten().collect()))
}

async fn system_pods(cluster: &Cluster, labels: &str) -> Result<Vec<Pod>> {
    let pods = Api::<Pod>::namespaced(cluster.client.clone(), "kube-system");
    let pods = pods.list(&ListParams::default().labels(labels)).await;
    Ok(pods.map_err(cluster.failed("list the pods of kube-system"))?.items)
}

/// Whether kube-controller-manager can be seen to give Nodes their pod ranges.
pub(crate) async fn allocates_pod_ranges(cluster: &Cluster) -> bool {
    // As kubeadm and kOps label it.
    for labels in ["component=kube-controller-manager", "k8s-app=kube-controller-manager"] {
        let pods = system_pods(cluster, labels).await.unwrap_or_default();
        if add_ons::flag(&pods, "--allocate-node-cidrs") == Some("true") {
            return true;
        }
    }
    false
}

/// What the server's own narrow role can read.
pub async fn info(cluster: &Cluster) -> Result<ClusterInfo> {
    let certificates = |pem: Option<String>| pem.and_then(|pem| pem.parse::<Certificates>().ok());
    let ca = certificates(config_map(cluster, "kube-system", "kube-root-ca.crt", "ca.crt").await?);
    let client_ca = config_map(cluster, "kube-system", "extension-apiserver-authentication", "client-ca-file").await?;
    let services = Api::<Service>::namespaced(cluster.client.clone(), "kube-system");
    let mut dns = Vec::new();
    for name in DNS_SERVICES {
        if dns.is_empty() {
            let service = services.get_opt(name).await.map_err(cluster.failed("read the DNS Service"))?;
            let ips = service.and_then(|service| service.spec?.cluster_ips).unwrap_or_default();
            dns = ips.iter().filter_map(|ip| ip.parse().ok()).collect();
        }
    }
    let service_cidrs = service_ranges(cluster).await?;
    Ok(ClusterInfo {
        api_server: api_server::for_nodes(cluster, &service_cidrs).await?,
        ca: ca.or_else(|| Certificates::from_der(cluster.config.root_cert.clone()?)),
        client_ca: certificates(client_ca),
        dns,
        service_cidrs,
    })
}

/// The default ranges first. Clusters before 1.33 do not publish any.
pub(crate) async fn service_ranges(cluster: &Cluster) -> Result<Vec<IpNet>> {
    let mut all = match Api::<ServiceCIDR>::all(cluster.client.clone()).list(&ListParams::default()).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Vec::new(),
        result => result.map_err(cluster.failed("list ServiceCIDRs"))?.items,
    };
    all.sort_by_key(|object| object.name_any() != "kubernetes");
    Ok(all.into_iter().filter_map(|object| object.spec?.cidrs).flatten().flat_map(|text| ranges(&text)).collect())
}

async fn config_map(cluster: &Cluster, namespace: &str, name: &str, key: &str) -> Result<Option<String>> {
    let found = Api::<ConfigMap>::namespaced(cluster.client.clone(), namespace).get_opt(name).await;
    Ok(found.map_err(cluster.failed(&format!("read the ConfigMap {name}")))?.and_then(|map| map.data?.remove(key)))
}

fn yaml(text: Option<String>) -> Value {
    text.and_then(|text| serde_saphyr::from_str(&text).ok()).unwrap_or_default()
}

fn ranges(list: &str) -> Vec<IpNet> {
    list.split(',').filter_map(|range| range.trim().parse().ok()).map(|range: IpNet| range.trunc()).collect()
}
