//! The names and addresses of the API server.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use billet_api::config::{Endpoint, Peer};
use ipnet::IpNet;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::Api;
use kube::client::ConfigExt;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use x509_parser::extensions::GeneralName;

use super::{config_map, service_ranges, yaml};
use crate::client::Cluster;
use crate::rules::csr::{Reserved, address_of};

const DEADLINE: Duration = Duration::from_secs(5);

/// Every address that the API server goes by, the best for a node first.
async fn endpoints(cluster: &Cluster) -> Result<Vec<Endpoint>> {
    let published = yaml(config_map(cluster, "kube-public", "cluster-info", "kubeconfig").await?);
    let ours = cluster.config.cluster_url.to_string();
    let urls = [published["clusters"][0]["cluster"]["server"].as_str(), Some(&ours)];
    let mut all: Vec<Endpoint> = urls.into_iter().flatten().filter_map(|url| url.parse().ok()).collect();
    all.extend(each(cluster).await?);
    Ok(all)
}

/// The address of each API server that runs.
pub(super) async fn each(cluster: &Cluster) -> Result<Vec<Endpoint>> {
    let slice = Api::<EndpointSlice>::namespaced(cluster.client.clone(), "default").get_opt("kubernetes").await;
    let Some(slice) = slice.map_err(cluster.failed("read the API server's endpoints"))? else { return Ok(Vec::new()) };
    let port = slice.ports.iter().flatten().find_map(|port| u16::try_from(port.port?).ok()).unwrap_or(443);
    let addresses = slice.endpoints.iter().flat_map(|endpoint| &endpoint.addresses);
    Ok(addresses.filter_map(|address| Some(Endpoint { peer: address.parse().ok()?, port })).collect())
}

/// An address that works from another machine, and before kube-proxy runs there.
pub async fn for_nodes(cluster: &Cluster, service_ranges: &[IpNet]) -> Result<Option<Endpoint>> {
    let in_cluster = std::env::var("KUBERNETES_SERVICE_HOST").ok();
    let is_service = |endpoint: &Endpoint| {
        let in_range = endpoint.ip().is_some_and(|ip| service_ranges.iter().any(|range| range.contains(&ip)));
        in_range || Some(endpoint.host()) == in_cluster || endpoint.host().starts_with("kubernetes.default")
    };
    Ok(endpoints(cluster).await?.into_iter().find(|endpoint| !endpoint.is_local() && !is_service(endpoint)))
}

/// Where kOps's two internal names lead, once it is seen that the cluster has this name.
pub async fn kops_addresses(cluster: &Cluster, api_name: &str) -> Result<Vec<IpAddr>> {
    // Only the certificate tells, and a proxy on the way hides it.
    if cluster.config.proxy_url.is_none() {
        let names = reserved(cluster).await?.api_names;
        let found = names.iter().find_map(|name| name.strip_prefix("api.internal."));
        match found {
            _ if names.iter().any(|name| name == api_name) => {}
            Some(other) => bail!("the API server's certificate says that this kOps cluster is called {other}"),
            None => bail!("the API server's certificate does not name {api_name}; is this a kOps cluster?"),
        }
    }
    let reachable = |endpoint: &Endpoint| endpoint.ip().filter(|_| !endpoint.is_local());
    let mut addresses: Vec<IpAddr> = Vec::new();
    for ip in endpoints(cluster).await?.iter().filter_map(reachable) {
        addresses.extend(Some(ip).filter(|ip| !addresses.contains(ip)));
    }
    Ok(addresses)
}

/// What no kubelet may be certified as.
pub async fn reserved(cluster: &Cluster) -> Result<Reserved> {
    let mut reserved = Reserved { service_ranges: service_ranges(cluster).await?, ..Reserved::default() };
    for endpoint in endpoints(cluster).await? {
        match &endpoint.peer {
            Peer::Ip(ip) => reserved.api_addresses.push(*ip),
            Peer::Name(name) => {
                reserved.api_names.push(name.to_string());
                if let Ok(Ok(found)) = timeout(DEADLINE, lookup_host((endpoint.host(), endpoint.port))).await {
                    reserved.api_addresses.extend(found.map(|address| address.ip()));
                }
            }
        }
    }
    // Only the certificate tells of addresses such as a load balancer's. A proxy on the way hides it.
    if cluster.config.proxy_url.is_none() {
        let read = timeout(DEADLINE, certified_as(cluster)).await.unwrap_or_else(|late| Err(late.into()));
        let (names, addresses) = read.context("cannot read the API server's certificate")?;
        reserved.api_names.extend(names);
        reserved.api_addresses.extend(addresses);
    }
    Ok(reserved)
}

async fn certified_as(cluster: &Cluster) -> Result<(Vec<String>, Vec<IpAddr>)> {
    let url = &cluster.config.cluster_url;
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let stream = TcpStream::connect((host, url.port_u16().unwrap_or(443))).await?;
    let name = cluster.config.tls_server_name.as_deref().unwrap_or(host).to_owned().try_into()?;
    let stream = TlsConnector::from(Arc::new(cluster.config.rustls_client_config()?)).connect(name, stream).await?;
    let der = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).context("it showed none")?;
    let (_, certificate) = x509_parser::parse_x509_certificate(der)?;
    let alternatives = certificate.subject_alternative_name()?;
    let alternatives = alternatives.iter().flat_map(|extension| &extension.value.general_names);
    let names = alternatives.clone().filter_map(|name| match name {
        GeneralName::DNSName(name) => Some(name.to_ascii_lowercase()),
        _ => None,
    });
    Ok((names.collect(), alternatives.filter_map(address_of).collect()))
}
