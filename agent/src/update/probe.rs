//! Finds out how a host's services and pods fare, and runs the operator's checks.

use std::time::Duration;

use billet_api::ops::ServiceState;
use billet_api::text;
use billet_api::version::Versions;
use billet_init::services;
use billet_sys::{now, uptime};
use billet_wire::web;
use tokio::time::timeout;

use super::health::Health;
use super::source;
use super::workloads::{self, Baseline};
use crate::model::channel::Input;
use crate::model::link::LinkStatus;
use crate::probe::access::ApiAccess;
use crate::probe::contact::contact;
use crate::probe::liveness;
use crate::probe::object::Object;

const DEADLINE: Duration = Duration::from_secs(20);

/// The host's pods, unless the API server does not give them.
pub async fn own_pods(api: &ApiAccess) -> Option<Vec<Object>> {
    let list = async {
        let access = api.as_kubelet()?;
        let path = access.own_pods_path();
        Object::read(&mut access.connect().await.ok()?, &path).await.ok()
    };
    Some(timeout(DEADLINE, list).await.ok()??.items)
}

/// Of each service that the host should run, whether it does or not.
async fn check_services(api: &ApiAccess, running: &Versions) -> Vec<(ServiceState, Result<(), String>)> {
    let config = api.config.get().config.clone();
    let states = services::states();
    let mut all = Vec::new();
    for name in liveness::SERVICES {
        let is_in_image = name == liveness::CONTAINERD || !running.without_kubernetes;
        if is_in_image && (name != liveness::KUBE_PROXY || config.cluster.runs_kube_proxy()) {
            let state = states.iter().find(|state| state.name == name).cloned();
            let state = state.unwrap_or(ServiceState { name: name.into(), ..ServiceState::default() });
            let check = liveness::check(&state, &config).await;
            all.push((state, check));
        }
    }
    all
}

/// What works now.
pub async fn baseline(api: &ApiAccess, running: &Versions) -> Option<Baseline> {
    let daemon_sets = workloads::ready_now(&own_pods(api).await?, now());
    let mut baseline = Baseline { daemon_sets, ..Baseline::default() };
    for (state, check) in check_services(api, running).await {
        if let Health::Ill(_) = workloads::judge_service(&state, check, uptime().as_secs()) {
            baseline.broken_services.insert(state.name);
        }
    }
    Some(baseline)
}

pub async fn health(
    api: &ApiAccess,
    link: &Input<LinkStatus>,
    running: &Versions,
    was_ready: bool,
    before: Option<&Baseline>,
) -> Health {
    let unready = match contact(api, link).await {
        Ok(contact) => contact.unready,
        Err(cause) => return cause.into(),
    };
    let mut health = Health::Well;
    for (state, check) in check_services(api, running).await {
        match workloads::judge_service(&state, check, uptime().as_secs()) {
            _ if before.is_some_and(|before| before.broken_services.contains(&state.name)) => {}
            Health::Well => {}
            settling @ Health::Settling(_) => health = settling,
            ill => return ill,
        }
    }
    if running.without_kubernetes {
        return check(api).await.map_or_else(Health::Ill, |()| health);
    } else if let Some(cause) = unready.filter(|_| was_ready) {
        return Health::Ill(format!("the Node is not Ready: {cause}"));
    }
    let Some((before, pods)) = before.zip(own_pods(api).await) else {
        return Health::Silence("the API server does not list the host's pods".into());
    };
    match workloads::check_pods(before, &pods, liveness::is_container_running) {
        Ok(()) => check(api).await.map_or_else(Health::Ill, |()| health),
        Err(cause) => Health::Ill(cause),
    }
}

async fn check(api: &ApiAccess) -> Result<(), String> {
    let settings = api.config.get().config.update.clone();
    for url in &settings.check_urls {
        web::get(&url.to_string(), web::WHOLE, source::authorities(&api.config.get().config).as_ref())
            .await
            .map_err(|error| format!("the check {url} fails: {error}"))?;
    }
    for pods in &settings.check_pods {
        let (namespace, label) = pods.split_once('/').unwrap_or_default();
        let list = async {
            let access = api.as_kubelet()?;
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
