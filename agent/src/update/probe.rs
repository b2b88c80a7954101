//! Finds out how a host stands with its control plane, how its services and pods fare, and runs the operator's checks.

use std::time::Duration;

use billet_api::control_plane::{API_PORT, endpoint};
use billet_api::ops::ServiceState;
use billet_api::text;
use billet_api::version::Version;
use billet_wire::{LinkError, web};
use tokio::time::timeout;

use super::source;
use super::trial::Health;
use super::workloads::{self, Baseline};
use crate::node::Node;
use crate::node::kube::object::Object;
use crate::node::kube::watch::Access;
use crate::node::kube::{admission, containerd, liveness, nodes};
use crate::{files, services};

const DEADLINE: Duration = Duration::from_secs(20);
/// A host calls its server at least twice in this time.
const RECENT: Duration = Duration::from_secs(180);

/// What the control plane says.
pub struct Contact {
    pub api_server: Version,
    /// Why the Node is not Ready in this boot, if it is not.
    pub unready: Option<String>,
}

/// Both the API server and `billet serve` must answer: without the second, no later release could reach the host.
pub async fn contact(node: &Node) -> Result<Contact, Health> {
    let ask = async {
        let access = Access::as_kubelet(node).ok_or(LinkError::Unreachable("the host has no node IP".into()))?;
        // A control-plane host must show that its own works.
        let own = node.control_plane().map(|address| endpoint(address, API_PORT));
        let access = own.into_iter().fold(access, Access::at);
        let mut server = access.connect().await?;
        let api_server = admission::version(&mut server).await?;
        let own = Object::read(&mut server, &nodes::only_own(&access)).await?;
        let this_boot = files::attribute("/proc/sys/kernel/random/boot_id");
        let own = own.items.into_iter().find(|own| own.status.node_info.boot_id == this_boot);
        Ok(Contact { api_server, unready: own.map_or(Some("kubelet has not reported".into()), |own| own.unready()) })
    };
    let answer = timeout(DEADLINE, ask).await.unwrap_or(Err(LinkError::Unreachable("no answer".into())));
    let outage = node.heard.get().filter(|(when, _)| when.elapsed() < RECENT).map(|(_, outage)| outage);
    match (answer, outage) {
        (_, None) => Err(Health::Silence("`billet serve` has not answered".into())),
        (Ok(contact), _) => Ok(contact),
        (Err(error), _) if node.control_plane().is_some() => {
            Err(Health::Silence(format!("its own API server does not serve: {error}")))
        }
        (Err(LinkError::Refused { status: 500.., .. }), _) | (_, Some(true)) => {
            Err(Health::Outage("the API server is down".into()))
        }
        (Err(error @ LinkError::Refused { .. }), _) => Err(Health::Ill(format!("at the API server, {error}"))),
        (Err(error), _) => Err(Health::Silence(format!("the API server cannot be reached: {error}"))),
    }
}

/// The host's pods, unless the API server does not give them.
pub async fn own_pods(node: &Node) -> Option<Vec<Object>> {
    let list = async {
        let access = Access::as_kubelet(node)?;
        let path = format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}", access.name);
        Object::read(&mut access.connect().await.ok()?, &path).await.ok()
    };
    Some(timeout(DEADLINE, list).await.ok()??.items)
}

/// Of each service that the host should run, whether it does or not.
async fn check_services(node: &Node) -> Vec<(ServiceState, Result<(), String>)> {
    let config = node.config();
    let states = services::states();
    let mut all = Vec::new();
    for name in liveness::SERVICES {
        if name != liveness::KUBE_PROXY || config.cluster.runs_kube_proxy() {
            let state = states.iter().find(|state| state.name == name).cloned();
            let state = state.unwrap_or(ServiceState { name: name.into(), ..ServiceState::default() });
            let check = liveness::check(&state, &config).await;
            all.push((state, check));
        }
    }
    all
}

/// What works now.
pub async fn baseline(node: &Node) -> Option<Baseline> {
    let daemon_sets = workloads::ready_now(&own_pods(node).await?, crate::now());
    let mut baseline = Baseline { daemon_sets, ..Baseline::default() };
    for (state, check) in check_services(node).await {
        if let Health::Ill(_) = workloads::judge_service(&state, check, crate::uptime().as_secs()) {
            baseline.broken_services.insert(state.name);
        }
    }
    Some(baseline)
}

pub async fn health(node: &Node, was_ready: bool, before: Option<&Baseline>) -> Health {
    let unready = match contact(node).await {
        Ok(contact) => contact.unready,
        Err(health) => return health,
    };
    let mut health = Health::Well;
    for (state, check) in check_services(node).await {
        match workloads::judge_service(&state, check, crate::uptime().as_secs()) {
            _ if before.is_some_and(|before| before.broken_services.contains(&state.name)) => {}
            Health::Well => {}
            settling @ Health::Settling(_) => health = settling,
            ill => return ill,
        }
    }
    if let Some(cause) = unready.filter(|_| was_ready) {
        return Health::Ill(format!("the Node is not Ready: {cause}"));
    }
    let Some((before, pods)) = before.zip(own_pods(node).await) else {
        return Health::Silence("the API server does not list the host's pods".into());
    };
    match workloads::check_pods(before, &pods, containerd::is_running) {
        Ok(()) => check(node).await.map_or_else(Health::Ill, |()| health),
        Err(cause) => Health::Ill(cause),
    }
}

async fn check(node: &Node) -> Result<(), String> {
    let settings = node.site_config.borrow().update.clone();
    for url in &settings.check_urls {
        web::get(&url.to_string(), web::WHOLE, source::authorities(node).as_ref())
            .await
            .map_err(|error| format!("the check {url} fails: {error}"))?;
    }
    for pods in &settings.check_pods {
        let (namespace, label) = pods.split_once('/').unwrap_or_default();
        let list = async {
            let access = Access::as_kubelet(node)?;
            let query =
                format!("labelSelector={}&fieldSelector=spec.nodeName%3D{}", label.replace('=', "%3D"), access.name);
            Object::read(&mut access.connect().await.ok()?, &format!("/api/v1/namespaces/{namespace}/pods?{query}"))
                .await
                .ok()
        };
        let found = timeout(DEADLINE, list).await.ok().flatten().unwrap_or_default().items;
        let unready = found.iter().filter(|pod| pod.unready().is_some()).map(|pod| pod.metadata.key());
        match text::list(unready) {
            _ if found.is_empty() => return Err(format!("the check {pods} fails: the host has no such pod")),
            names if !names.is_empty() => return Err(format!("the check {pods} fails: {names} is not Ready")),
            _ => {}
        }
    }
    Ok(())
}
