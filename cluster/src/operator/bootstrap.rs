//! What `billet cluster init` puts in a cluster once its API server answers. Each step can be repeated.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use billet_api::enrol::control_plane::{ADDRESS_ANNOTATION, ROLE_LABEL, STAMP_ANNOTATION};
use billet_api::identity::Seed;
use billet_api::identity::record::{REPLACES_ANNOTATION, Record, TAINTS_ANNOTATION};
use billet_api::labels::Taint;
use billet_api::name::HostName;
use billet_api::text;
use billet_server::client::review::Review;
use billet_server::client::{Cluster, key};
use billet_server::operator::{install, revoke};
use k8s_openapi::api::core::v1::Pod;
use kube::api::DynamicObject;
use kube::{Api, ResourceExt};
use serde_json::Value;

pub struct Bootstrap<'a> {
    /// Of the server's key, which hosts have pinned already.
    pub seed: Seed,
    /// With the address of each that is in the control plane.
    pub hosts: Vec<(&'a Record, Option<IpAddr>)>,
    pub is_dedicated: bool,
    pub objects: Vec<Value>,
}

/// Those of a host that is, or is not, in a control plane that takes no ordinary pods.
pub fn taints(record: &Record, is_dedicated: bool) -> Vec<Taint> {
    let mut taints = record.taints().unwrap_or_default();
    taints.retain(|taint| taint.key != ROLE_LABEL);
    if is_dedicated {
        taints.push(Taint { key: ROLE_LABEL.into(), value: String::new(), effect: "NoSchedule".into() });
    }
    taints
}

/// The record as it should be for a host that is in the control plane at `address`, or is not.
fn with_role(mut record: Record, address: Option<IpAddr>, is_dedicated: bool) -> Record {
    let taints: Vec<String> = taints(&record, is_dedicated && address.is_some()).iter().map(Taint::to_string).collect();
    record.labels.remove(ROLE_LABEL);
    record.annotations.retain(|key, _| ![ADDRESS_ANNOTATION, TAINTS_ANNOTATION].contains(&&**key));
    if let Some(address) = address {
        record.labels.insert(ROLE_LABEL.into(), String::new());
        record.annotations.insert(ADDRESS_ANNOTATION.into(), address.to_string());
    }
    record.annotations.extend((!taints.is_empty()).then(|| (TAINTS_ANNOTATION.into(), taints.join(","))));
    record
}

/// Installs all but the bindings, which it returns. Without its rights `billet serve` waits, and so neither makes a
/// key of its own nor finds a Host missing.
pub async fn define(cluster: &Cluster) -> Result<Vec<DynamicObject>> {
    let mut objects = install::objects(&install::manifests(false, None))?;
    let bindings = objects.extract_if(.., |object| object.data.get("roleRef").is_some()).collect();
    install::apply_objects(cluster, objects, |_| {}).await?;
    Ok(bindings)
}

pub async fn apply(cluster: &Cluster, wanted: &Bootstrap<'_>, mut tell: impl FnMut(&str)) -> Result<()> {
    let mut last: Vec<DynamicObject> = serde_json::from_value(wanted.objects.clone().into())?;
    last.extend(define(cluster).await?);
    key::ensure_from(cluster, wanted.seed).await?;

    let review = Review::read(cluster).await?;
    let rejected = revoke::rejected(cluster).await?;
    for (record, address) in &wanted.hosts {
        let (name, fingerprint) = (record.name.as_str(), record.fingerprint());
        let live = review.host(name).filter(|live| live.fingerprint() == fingerprint);
        if address.is_some() {
            let mut host = with_role(live.unwrap_or(record).clone(), *address, wanted.is_dedicated);
            let former = review.node_owner(name).filter(|owner| *owner != fingerprint);
            host.annotations.extend(former.map(|owner| (REPLACES_ANNOTATION.into(), owner.to_string())));
            if live != Some(&host) && review.approve(&host, true).await? {
                tell(&format!("{name} is approved for the control plane"));
            }
        } else if live.is_none() && rejected.contains(&fingerprint) {
            tell(&format!("{name} stays out, because it was revoked or rejected; remove its file, or approve it"));
        } else if live.is_none() {
            match review.approve(record, false).await {
                Ok(_) => tell(&format!("{name} is approved")),
                Err(error) => tell(&format!("{name} stays out: {}", text::brief(&format!("{error:#}"), 400))),
            }
        }
    }
    install::apply_objects(cluster, last, |_| {}).await
}

/// The Hosts that are in the control plane and not `listed`, each with its address.
pub async fn leaving(cluster: &Cluster, listed: &[&HostName]) -> Result<Vec<(Record, IpAddr)>> {
    let review = Review::read(cluster).await?;
    let mut left = Vec::new();
    for record in review.entries().iter().filter(|entry| entry.has_host).filter_map(|entry| review.host(&entry.name)) {
        let stays = listed.contains(&&record.name);
        let address = record.annotations.get(ADDRESS_ANNOTATION).and_then(|address| address.parse().ok());
        left.extend(address.filter(|_| !stays).map(|address| (record.clone(), address)));
    }
    Ok(left)
}

/// Fails unless these static pods are Ready on a host, as they were started with this `stamp`.
pub async fn check_pods(cluster: &Cluster, host: &HostName, pods: &[&str], stamp: &str) -> Result<()> {
    let api = Api::<Pod>::namespaced(cluster.client(), "kube-system");
    for name in pods {
        let pod = api.get_opt(&format!("{name}-{host}")).await.map_err(cluster.failed("read the static pods"))?;
        let pod = pod.filter(|pod| pod.annotations().get(STAMP_ANNOTATION).is_some_and(|own| own == stamp));
        let status = pod.with_context(|| format!("{host} has not reported its new {name}"))?.status.unwrap_or_default();
        let is_ready = status.conditions.iter().flatten().any(|one| one.type_ == "Ready" && one.status == "True");
        ensure!(is_ready, "{name} is not ready; see `billet logs {host} kube-system/{name}-{host}`");
    }
    Ok(())
}

/// Makes an ordinary Host of one that has left the control plane.
pub async fn demote(cluster: &Cluster, record: Record) -> Result<()> {
    Review::read(cluster).await?.approve(&with_role(record, None, false), true).await.map(drop)
}

#[cfg(test)]
mod tests {
    use billet_api::identity::HostKey;
    use billet_api::identity::statement::Statement;

    use super::*;

    #[test]
    fn the_role_comes_and_goes_and_the_operators_taints_stay() {
        let annotations = [(TAINTS_ANNOTATION.into(), "gpu=a:NoSchedule".into())].into();
        let statement = Statement::sign(&HostKey::from_seed(&[1; 32]), &"a".parse().unwrap(), &Default::default());
        let plain = Record { annotations, ..statement.unwrap().into() };
        let address = "192.0.2.5".parse().ok();
        let dedicated = with_role(plain.clone(), address, true);
        assert_eq!((dedicated.taints().unwrap().len(), dedicated.labels.len()), (2, 1));
        assert_eq!(with_role(dedicated.clone(), address, true), dedicated);
        assert_eq!(with_role(dedicated.clone(), address, false).taints(), plain.taints());
        assert_eq!(with_role(dedicated, None, true), plain);
    }
}
