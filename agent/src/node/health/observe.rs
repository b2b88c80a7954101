//! Gathers what the diagnosis goes by.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use billet_api::config::{Cni, Endpoint};
use billet_api::ops::Finding;
use billet_wire::LinkError;
use futures_util::future::join_all;
use tokio::net::{UdpSocket, lookup_host};
use tokio::time::timeout;

use super::judge::{Api, Observations, Remote};
use crate::node::kube::nodes::{self, Facts};
use crate::node::kube::watch::Access;
use crate::node::{Node, enrol, recover, status};
use crate::{files, services};

const DEADLINE: Duration = Duration::from_secs(8);
const DNS_DEADLINE: Duration = Duration::from_secs(2);

/// Unless it is `thorough`, the API server is asked only if there is a sign of trouble.
pub async fn observe(node: &Node, thorough: bool) -> Observations {
    let (config, view) = (node.config(), node.network.borrow().clone());
    let servers: Vec<Endpoint> = enrol::servers(node).into_iter().chain(config.kops.controller()).collect();
    let (servers, api_server, resolvers, api) = tokio::join!(
        join_all(servers.iter().map(locate)),
        join_all(config.cluster.api_server.iter().map(locate)),
        join_all(view.state.dns.iter().map(async |ip| (*ip, answers(*ip).await || answers(*ip).await))),
        ask(node, thorough),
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
        validity: issued.map(|issued| (issued.not_before, issued.not_after)),
        api,
        data_fault: Some(status::message("data")).filter(|cause| !*node.data.borrow() && !cause.is_empty()),
        space: recover::space(),
        services: services::states(),
        kubelet_awaits: match node.node_ips.borrow().is_empty() {
            true => format!("it has no node IP: {}", status::message("node-ip")),
            false if *node.is_admitted.borrow() == Some(false) => status::message("version"),
            false => {
                Some(status::message("kubelet")).filter(|text| !text.is_empty()).unwrap_or("it is starting".into())
            }
        },
        networks: files::names("/etc/cni/net.d").into_iter().filter(is_network).collect(),
        built_in: (config.cluster.cni == Cni::Builtin).then(|| status::message("pod network")),
    }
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
    let was_well = Finding::first_open(&node.findings.borrow()).is_none();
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
