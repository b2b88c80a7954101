//! Finds out how a host stands with its control plane, and runs the operator's checks.

use std::time::Duration;

use billet_api::control_plane::{API_PORT, endpoint};
use billet_api::text;
use billet_api::version::Version;
use billet_wire::{LinkError, web};
use tokio::time::timeout;

use super::source;
use super::trial::Health;
use crate::files;
use crate::node::Node;
use crate::node::kube::object::Object;
use crate::node::kube::watch::Access;
use crate::node::kube::{admission, nodes};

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

pub async fn health(node: &Node, must_be_ready: bool) -> Health {
    let checked = match contact(node).await {
        Err(health) => return health,
        Ok(Contact { unready: Some(cause), .. }) if must_be_ready => Err(format!("the Node is not Ready: {cause}")),
        Ok(_) => check(node).await,
    };
    checked.map_or_else(Health::Ill, |()| Health::Well)
}

async fn check(node: &Node) -> Result<(), String> {
    let settings = node.site_config.borrow().update.clone();
    for url in &settings.check_urls {
        source::get(node, &url.to_string(), web::WHOLE)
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
