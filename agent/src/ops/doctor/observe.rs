//! Gathers what the diagnosis goes by.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use billet_api::config::{Cni, Config, Endpoint};
use billet_api::enrol::control_plane::{OUTCOME_FILE, Outcome};
use billet_api::ops::{Level, ServiceState};
use billet_api::release::update::EtcdHealth;
use billet_api::version::Version;
use billet_init::services;
use billet_sys::{files, now, uptime};
use billet_wire::LinkError;
use futures_util::future::join_all;
use tokio::net::{UdpSocket, lookup_host};
use tokio::time::timeout;

use super::judge::{Api, COMPONENT, ConfigState, Observations, Remote};
use super::{sets, writable};
use crate::model::channel::Input;
use crate::model::clock::ClockStatus;
use crate::model::config::{ConfigStatus, REMOTE_CONFIG};
use crate::model::kube::{KubeStatus, Kubelet, NodeFacts, Nodes, VersionSkew, own_node};
use crate::model::link::LinkStatus;
use crate::model::network::View;
use crate::model::status;
use crate::model::volumes::{DataVolume, Volumes};
use crate::probe::access::ApiAccess;
use crate::probe::liveness;
use crate::storage;

const DEADLINE: Duration = Duration::from_secs(8);
const DNS_DEADLINE: Duration = Duration::from_secs(2);

pub struct Observer {
    /// kubelet's version.
    pub kubernetes: Option<Version>,
    pub api: ApiAccess,
    pub config_status: Input<ConfigStatus>,
    pub network: Input<View>,
    pub clock: Input<ClockStatus>,
    pub link: Input<LinkStatus>,
    pub volumes: Input<Volumes>,
    pub kube: Input<KubeStatus>,
    pub nodes: Input<Option<Nodes>>,
    pub etcd: Input<Option<EtcdHealth>>,
}

pub async fn observe(host: &Observer, thorough: bool) -> Observations {
    let effective = host.api.config.get();
    let config = &effective.config;
    let view = host.network.get();
    let native = effective.trusted_servers().servers;
    let servers: Vec<Endpoint> = native.iter().cloned().chain(config.kops.controller()).collect();
    let (servers, api_server, resolvers, api, write_fault, unhealthy, lacking_sets) = tokio::join!(
        join_all(servers.iter().map(locate)),
        join_all(config.cluster.api_server.iter().map(locate)),
        join_all(view.state.dns.iter().map(async |ip| (*ip, answers(*ip).await || answers(*ip).await))),
        ask(host, thorough),
        write_fault(host),
        unhealthy(config),
        lacking_sets(host, thorough),
    );
    let has_carrier = |name: &str| view.state.links.iter().any(|link| link.name == name && link.carrier);
    let awaited = view.network.awaited.iter().filter(|awaited| awaited.carrier);
    let mut awaited: Vec<String> = awaited.map(ToString::to_string).collect();
    awaited.dedup();
    let is_network = |name: &String| [".conf", ".conflist", ".json"].iter().any(|end| name.ends_with(end));
    let (clock, link, kube) = (host.clock.get(), host.link.get(), host.kube.get());
    let issued = host.api.config.get().enrolment.as_ref().map(|held| held.client.issued.clone());
    Observations {
        now: now(),
        uptime: uptime().as_secs(),
        ports: view.nics.iter().map(|nic| (nic.name.clone(), has_carrier(&nic.name))).collect(),
        addresses: view.reachable().collect(),
        awaited,
        resolvers,
        servers,
        api_server: api_server.into_iter().next(),
        clock: (clock.offset(), clock.last_action.clone()),
        standing: link.standing.clone(),
        is_kops_only: config.kops.cluster.is_some() && native.is_empty(),
        kops: link.kops_outcome.clone(),
        validity: issued.map(|issued| (issued.not_before, issued.not_after)),
        api,
        data_fault: match &host.volumes.get().data {
            DataVolume::Failed(cause) => Some(cause.clone()),
            DataVolume::Pending | DataVolume::Mounted => None,
        },
        write_fault,
        space: storage::space(),
        services: services::states(),
        unhealthy,
        has_no_kubelet: kube.applied.as_ref().is_some_and(|applied| applied.kubelet == Kubelet::Absent),
        kubelet_awaits: kubelet_awaits(&kube, &host.api.node_ips.get()),
        networks: files::names("/etc/cni/net.d").into_iter().filter(is_network).collect(),
        built_in: (config.cluster.cni == Cni::Builtin && !kube.has_other_plugin)
            .then(|| kube.pod_network_obstacle.clone()),
        etcd: Option::clone(&host.etcd.get()),
        upkeep: files::read_json::<Outcome>(OUTCOME_FILE).unwrap_or_default().upkeep,
        config: config_state(host, config),
        problems: problems(),
        lacking_sets,
    }
}

async fn lacking_sets(host: &Observer, thorough: bool) -> Vec<String> {
    let Some(access) = host.api.as_kubelet().filter(|_| thorough) else { return Vec::new() };
    timeout(DEADLINE, sets::lacking(&access)).await.ok().flatten().unwrap_or_default()
}

async fn write_fault(host: &Observer) -> Option<String> {
    // DATA is unmounted again when it is erased.
    if !host.volumes.get().has_data() || storage::space().is_none() {
        return None;
    }
    writable::check(files::DATA.into()).await.err()
}

async fn unhealthy(config: &Config) -> Vec<(ServiceState, String)> {
    let mut states = services::states();
    states.retain(|state| liveness::SERVICES.contains(&state.name.as_str()));
    let checks = join_all(states.iter().map(|state| liveness::check(state, config))).await;
    states.into_iter().zip(checks).filter_map(|(state, check)| Some((state, check.err()?))).collect()
}

fn kubelet_awaits(kube: &KubeStatus, node_ips: &[IpAddr]) -> String {
    if node_ips.is_empty() {
        format!("it has no node IP: {}", kube.node_ip_summary)
    } else if let VersionSkew::TooNew(cause) = &kube.version_skew {
        cause.clone()
    } else {
        kube.obstacle.clone().unwrap_or("it is starting".into())
    }
}

fn config_state(host: &Observer, config: &Config) -> ConfigState {
    let status = host.config_status.get();
    ConfigState {
        fault: status.report.fault.clone(),
        trial: status.trial.clone(),
        local_faults: status.local_faults.clone(),
        bad_settings: config.component_faults(host.kubernetes.as_ref()).iter().map(ToString::to_string).collect(),
        lacks_kops: config.kops.cluster.is_some() && !status.has_kops_config,
    }
}

/// The diagnosis is a part too, and the cluster's config has a step of its own.
fn problems() -> Vec<(String, String)> {
    let mut parts = status::parts();
    parts.retain(|part| part.level >= Level::Problem && ![COMPONENT, REMOTE_CONFIG].contains(&part.name.as_str()));
    parts.into_iter().map(|part| (part.name, part.message)).collect()
}

/// Connecting a UDP socket sends nothing, and fails where there is no route.
async fn route_to(address: SocketAddr) -> Option<UdpSocket> {
    let socket = UdpSocket::bind((if address.is_ipv4() { "0.0.0.0" } else { "::" }, 0)).await.ok()?;
    socket.connect(address).await.ok().map(|()| socket)
}

async fn locate(server: &Endpoint) -> Remote {
    let mut is_routed = None;
    for address in timeout(DEADLINE, lookup_host((server.host(), server.port))).await.into_iter().flatten().flatten() {
        is_routed = is_routed.max(Some(route_to(address).await.is_some()));
    }
    Remote { name: server.host(), is_routed }
}

/// Whether a resolver says anything at all when it is asked for the address of `localhost`.
async fn answers(resolver: IpAddr) -> bool {
    const QUESTION: &[u8] = b"\x42\x69\x01\0\0\x01\0\0\0\0\0\0\x09localhost\0\0\x01\0\x01";
    let ask = async {
        let socket = route_to((resolver, 53).into()).await?;
        socket.send(QUESTION).await.ok()?;
        socket.recv(&mut [0; 512]).await.ok()
    };
    // One that is link-local was named by a router on that link a moment ago.
    matches!(resolver, IpAddr::V6(ip) if ip.is_unicast_link_local())
        || timeout(DNS_DEADLINE, ask).await.is_ok_and(|answer| answer.is_some())
}

async fn ask(host: &Observer, thorough: bool) -> Api {
    let Some(access) = host.api.as_kubelet() else { return Api::Unasked };
    let is_ready = own_node(&host.nodes.get(), &host.api.config.get()).is_some_and(|own| own.unready.is_none());
    if !thorough && is_ready && !host.kube.get().is_api_away {
        return Api::Ready;
    }
    let late = LinkError::Unreachable(format!("no answer within {} s", DEADLINE.as_secs()));
    match timeout(DEADLINE, access.read_own_node()).await.unwrap_or(Err(late)) {
        Ok(None) => Api::NoNode,
        Ok(Some(NodeFacts { unready, .. })) => unready.map_or(Api::Ready, Api::Unready),
        Err(LinkError::Refused { status: 401 | 403, cause }) => Api::Refuses(cause),
        Err(error) => Api::Silent(format!("{}: {error}", access.server)),
    }
}
