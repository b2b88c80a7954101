//! The namespaces, the CRDs, the admission policies and the least RBAC that the server needs.

use std::time::Duration;

use anyhow::{Context, Result};
use kube::ResourceExt;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams};
use serde_json::Value;

use super::deployment;
use crate::client::Cluster;
use crate::crds::definitions;
use crate::crds::fleet::{self, Fleet};
use crate::crds::ticket::Kind;

pub const ADMIT_LISTED: &str = include_str!("../../admit.yaml");
/// Someone else may own this one.
const KOPS_CRD: &str = "hosts.kops.k8s.io";

/// With `kops`, kops-controller may read Hosts. With an `image`, the cluster runs `billet serve`.
pub fn manifests(kops: bool, image: Option<&str>) -> String {
    let mut texts: Vec<String> = definitions::all().iter().map(yaml).collect();
    texts.push(include_str!("../../install.yaml").into());
    texts.push(include_str!("../../policies.yaml").into());
    texts.push(include_str!("../../operators.yaml").into());
    if kops {
        texts.push(include_str!("../../kops.yaml").into());
    }
    texts.extend(image.map(deployment::manifests));
    texts.join("---\n")
}

pub(super) fn yaml(object: &Value) -> String {
    serde_saphyr::to_string(object).expect("JSON can be written as YAML")
}

/// The CRD of the first release took any field. This one would have the API server drop a mistyped field of a stored
/// Fleet, such as its window, without a word.
async fn check_stored_fleet(cluster: &Cluster) -> Result<()> {
    if let Some(object) = cluster.fleets().get_opt(fleet::NAME).await.map_err(cluster.failed("read the Fleet"))? {
        Fleet::from_spec("the cluster's Fleet", &object.data["spec"]).context("correct the Fleet first")?;
    }
    Ok(())
}

pub fn objects(manifests: &str) -> Result<Vec<DynamicObject>> {
    manifests.split("\n---\n").map(|document| serde_saphyr::from_str(document).context("a manifest")).collect()
}

/// Applies every manifest, telling `report` of each, and waits until the new kinds can be used.
pub async fn apply(cluster: &Cluster, manifests: &str, report: impl FnMut(&str)) -> Result<()> {
    apply_objects(cluster, objects(manifests)?, report).await
}

pub async fn apply_objects(cluster: &Cluster, objects: Vec<DynamicObject>, mut report: impl FnMut(&str)) -> Result<()> {
    check_stored_fleet(cluster).await?;
    for object in objects {
        let kind = GroupVersionKind::try_from(object.types.as_ref().context("a manifest has no kind")?)?;
        let (resource, client, name) = (ApiResource::from_gvk(&kind), cluster.client.clone(), object.name_any());
        let api: Api<DynamicObject> = match &object.metadata.namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, &resource),
            None => Api::all_with(client, &resource),
        };
        let what = format!("apply {} {name}", kind.kind);
        if name == KOPS_CRD && api.get_opt(&name).await.map_err(cluster.failed(&what))?.is_some() {
            report(&format!("{} {name} is already there", kind.kind));
            continue;
        }
        let params = PatchParams::apply("billet-install").force();
        let outcome = match api.patch(&name, &params, &Patch::Apply(&object)).await {
            Err(kube::Error::Api(status)) if status.code == 404 && kind.kind.starts_with("ValidatingAdmission") => {
                "is left out, because it needs Kubernetes 1.30"
            }
            result => result.map(|_| "applied").map_err(cluster.failed(&what))?,
        };
        report(&format!("{} {name} {outcome}", kind.kind));
    }
    let usable = async {
        let tickets = [Kind::Query, Kind::Action].map(|kind| cluster.tickets(kind));
        let kinds = [cluster.hosts(), cluster.reports(), cluster.host_configs(), cluster.pod_pools()];
        for api in
            kinds.into_iter().chain(tickets).chain([cluster.fleets(), cluster.rollouts(), cluster.trust_policies()])
        {
            while api.list(&ListParams::default().limit(1)).await.is_err() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    };
    tokio::time::timeout(Duration::from_secs(30), usable)
        .await
        .ok()
        .context("the API server did not serve the CRDs in 30 s")
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_program_may_write_hosts_or_make_or_delete_nodes() {
        let mut objects = super::objects(&super::manifests(true, Some("a"))).unwrap();
        let bound: Vec<_> = objects.iter().map(|object| object.data["roleRef"]["name"].clone()).collect();
        objects.retain(|object| bound.contains(&object.metadata.name.clone().into()));
        let verbs = |resource: &str| {
            let rules = objects.iter().flat_map(|object| object.data["rules"].as_array()).flatten();
            let rules = rules.filter(|rule| rule["resources"].as_array().unwrap().contains(&resource.into()));
            let verbs = rules.flat_map(|rule| rule["verbs"].as_array().unwrap()).filter_map(|verb| verb.as_str());
            billet_api::text::list(verbs.collect::<std::collections::BTreeSet<&str>>())
        };
        assert_eq!([verbs("hosts"), verbs("nodes"), verbs("*")], ["get, list, watch", "list, patch, watch", ""]);
    }
}
