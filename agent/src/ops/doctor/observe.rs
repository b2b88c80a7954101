//! Gathers what the diagnosis goes by.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use billet_api::config::{Cni, Config, Endpoint};
use billet_api::ops::{Finding, Level, ServiceState};
use billet_wire::LinkError;
use futures_util::future::join_all;
use tokio::net::{UdpSocket, lookup_host};
use tokio::time::timeout;

use super::judge::{Api, ConfigState, Observations, Remote};
use super::writable;
use crate::node::kube::liveness;
use crate::node::kube::nodes::{self, Facts};
use crate::node::kube::watch::Access;
use crate::node::{Node, control_plane, enrol, provision, recover, status};
use crate::{files, services};

const DEADLINE: Duration = Duration::from_secs(8);
const DNS_DEADLINE: Duration = Duration::from_secs(2);

/// Unless it is `thorough`, the API server is asked only if there is a sign of trouble.
pub async fn observe(node: &Node, thorough: bool) -> Observations {
    let (config, view) = (node.config(), node.network.borrow().clone());
    let servers: Vec<Endpoint> = enrol::servers(node).into_iter().chain(config.kops.controller()).collect();
    let (servers, api_server, resolvers, api, write_fault, unhealthy) = tokio::join!(
        join_all(servers.iter().map(locate)),
        join_all(config.cluster.api_server.iter().map(locate)),
        join_all(view.state.dns.iter().map(async |ip| (*ip, answers(*ip).await || answers(*ip).await))),
        ask(node, thorough),
        write_fault(node),
        unhealthy(&config),
    );
    let has_carrier = |name: &str| view.state.links.iter().any(|link| link.name == name && link.carrier);
    let awaited = view.network.awaited.iter().filter(|awaited| awaited.carrier);
    let mut awaited: Vec<String> = awaited.map(ToString::to_string).collect();
    awaited.dedup();
    let is_network = |name: &String| [".conf", ".conflist", ".json"].iter().any(|end| name.ends_with(end));
    let issued = node.enrolment.borrow().as_ref().map(|held| held.client.issued.clone());
    Observations {
        now: crate::now(),
        uptime: crate::uptime().as_secs(),
        ports: view.nics.iter().map(|nic| (nic.name.clone(), has_carrier(&nic.name))).collect(),
        addresses: view.reachable().collect(),
        awaited,
        resolvers,
        servers,
        api_server: api_server.into_iter().next(),
        clock: (node.clock.offset(), status::message("clock")),
        standing: node.standing.borrow().clone(),
        is_kops_only: config.kops.cluster.is_some() && enrol::servers(node).is_empty(),
        kops: status::message("kops"),
        validity: issued.map(|issued| (issued.not_before, issued.not_after)),
        api,
        data_fault: Some(status::message("data")).filter(|cause| !*node.data.borrow() && !cause.is_empty()),
        write_fault,
        space: recover::space(),
        services: services::states(),
        unhealthy,
        kubelet_awaits: match node.node_ips.borrow().is_empty() {
            true => format!("it has no node IP: {}", status::message("node-ip")),
            false if *node.is_admitted.borrow() == Some(false) => status::message("version"),
            false => {
                Some(status::message("kubelet")).filter(|text| !text.is_empty()).unwrap_or("it is starting".into())
            }
        },
        networks: files::names("/etc/cni/net.d").into_iter().filter(is_network).collect(),
        built_in: (config.cluster.cni == Cni::Builtin).then(|| status::message("pod network")),
        etcd: control_plane::etcd_health(node),
        config: config_state(node, &config),
        problems: problems(),
    }
}

async fn write_fault(node: &Node) -> Option<String> {
    // DATA is unmounted again when it is erased.
    if !*node.data.borrow() || recover::space().is_none() {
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

fn config_state(node: &Node, config: &Config) -> ConfigState {
    let keeper = node.provision.borrow();
    ConfigState {
        fault: keeper.fault(),
        trial: keeper.awaited(),
        local_faults: keeper.local().faults.clone(),
        bad_settings: config.component_faults(keeper.kubernetes.as_ref()).iter().map(ToString::to_string).collect(),
        lacks_kops: config.kops.cluster.is_some() && !keeper.has_kops_config(),
    }
}

/// The diagnosis is a part too, and the cluster's config has a step of its own.
fn problems() -> Vec<(String, String)> {
    let mut parts = status::parts();
    parts.retain(|part| part.level >= Level::Problem && ![super::PART, provision::PART].contains(&part.name.as_str()));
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

async fn ask(node: &Node, thorough: bool) -> Api {
    let Some(access) = Access::as_kubelet(node) else { return Api::Unasked };
    let own = node.nodes.borrow().as_ref().and_then(|all| all.get(access.name.as_str()).cloned());
    // A watch takes minutes to notice that packets are dropped.
    let was_well = Finding::first_open(&node.findings.borrow()).is_none_or(super::is_told_elsewhere);
    if !thorough && was_well && !node.is_api_away.get() && own.is_some_and(|own| own.unready.is_none()) {
        return Api::Ready;
    }
    let late = LinkError::Unreachable(format!("no answer within {} s", DEADLINE.as_secs()));
    match timeout(DEADLINE, nodes::read_own(&access)).await.unwrap_or(Err(late)) {
        Ok(None) => Api::NoNode,
        Ok(Some(Facts { unready, .. })) => unready.map_or(Api::Ready, Api::Unready),
        Err(LinkError::Refused { status: 401 | 403, cause }) => Api::Refuses(cause),
        Err(error) => Api::Silent(format!("{}: {error}", access.server)),
    }
}
