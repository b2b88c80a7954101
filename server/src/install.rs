//! The namespaces, the CRDs and the least RBAC that the server needs.

use std::time::Duration;

use anyhow::{Context, Result};
use kube::ResourceExt;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams};

use crate::Cluster;

pub const MANIFESTS: &str = include_str!("../install.yaml");
/// Someone else may own this one.
const KOPS_CRD: &str = "hosts.kops.k8s.io";

fn objects() -> Result<Vec<DynamicObject>> {
    MANIFESTS.split("\n---\n").map(|document| serde_saphyr::from_str(document).context("install.yaml")).collect()
}

/// Applies every manifest, telling `report` of each, and waits until the new kinds can be used.
pub async fn apply(cluster: &Cluster, mut report: impl FnMut(&str)) -> Result<()> {
    for object in objects()? {
        let kind = GroupVersionKind::try_from(object.types.as_ref().context("install.yaml: a kind is missing")?)?;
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
        api.patch(&name, &params, &Patch::Apply(&object)).await.map_err(cluster.failed(&what))?;
        report(&format!("{} {name} applied", kind.kind));
    }
    let usable = async {
        for api in [cluster.hosts(), cluster.reports(), cluster.host_configs()] {
            while api.list(&ListParams::default().limit(1)).await.is_err() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    };
    tokio::time::timeout(Duration::from_secs(30), usable).await.context("the API server did not serve the CRDs in 30 s")
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_server_may_not_write_hosts_or_nodes() {
        let objects = super::objects().unwrap();
        let rules = objects.iter().flat_map(|object| object.data["rules"].as_array()).flatten();
        let guarded: Vec<_> =
            rules.filter(|rule| ["hosts", "nodes"].contains(&rule["resources"][0].as_str().unwrap())).collect();
        assert_eq!(guarded.len(), 2);
        let mut verbs = guarded.iter().flat_map(|rule| rule["verbs"].as_array().unwrap());
        assert!(verbs.all(|verb| ["get", "list", "watch"].contains(&verb.as_str().unwrap())));
    }
}
