//! Takes a host out of the cluster. Each step can be repeated, so one that was cut short is finished by the next try.

mod record;

use anyhow::{Result, bail};
use billet_api::enrol::control_plane::ADDRESS_ANNOTATION;
use billet_api::identity::Fingerprint;
use billet_api::identity::record::Record;
use kube::api::{DeleteParams, DynamicObject, PostParams};
use serde_json::json;

pub use self::record::{Revocations, rejected};
use crate::client::Cluster;
use crate::client::register::{CERTIFIED, Register};
use crate::client::review::{Review, mark_rejected};
use crate::crds::objects::report_resource;
use crate::rules::certified;

pub struct Revoked {
    pub had_node: bool,
    /// When the last client certificate that `billet serve` gave it expires, in Unix seconds.
    pub usable_until: Option<u64>,
}

/// An object that is already gone counts as deleted.
fn deleted<T>(result: kube::Result<T>) -> kube::Result<()> {
    match result {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
        result => result.map(drop),
    }
}

/// Marks a machine's HostReport. One that has none gets a report that holds the mark alone, or `billet cluster init`
/// would approve it again from its file.
async fn reject(cluster: &Cluster, fingerprint: Fingerprint) -> Result<()> {
    let mark =
        DynamicObject::new(&fingerprint.label(), &report_resource()).data(json!({ "spec": { "rejected": true } }));
    match cluster.reports().create(&PostParams::default(), &mark).await {
        // There is one already, or the cluster has no such kind, or this user may only change them.
        Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404 | 409) => {
            mark_rejected(cluster, fingerprint, true).await
        }
        result => result.map(drop).map_err(cluster.failed("write the HostReport")),
    }
}

impl Review<'_> {
    /// Also for a host whose Host has been deleted by other means.
    pub async fn revoke(&self, name: &str) -> Result<Revoked> {
        if self.host(name).is_some_and(|record| record.annotations.contains_key(ADDRESS_ANNOTATION)) {
            bail!("{name} is in the control plane; take it out of the cluster file, and run `billet cluster init`");
        }
        self.remove(name).await
    }

    /// The same, even for one that a snapshot has in the control plane.
    async fn remove(&self, name: &str) -> Result<Revoked> {
        let (cluster, names, delete) = (self.cluster, self.names(), DeleteParams::default());
        let (host, owner) = (names.hosts.get(name), self.node_owner(name));
        let record = host.and_then(|host| host.as_ref().ok());
        if host.is_none() && owner.is_none() && !Register::read(cluster, CERTIFIED).await?.entries().contains_key(name)
        {
            bail!("there is no approved host named {name:?}; `billet host list` shows those that there are");
        }
        if let Some(fingerprint) = record.map(Record::fingerprint).or(owner) {
            let twin =
                names.hosts.values().flatten().find(|h| h.fingerprint() == fingerprint && h.name.as_str() != name);
            // With its other Host the machine stays approved, and must not be told to stand down.
            match twin {
                Some(_) => mark_rejected(cluster, fingerprint, false).await?,
                None => reject(cluster, fingerprint).await?,
            }
        }
        deleted(cluster.hosts().delete(name, &delete).await).map_err(cluster.failed("delete the Host"))?;
        let usable_until = Register::change(cluster, CERTIFIED, |entries| certified::revoke(entries, name)).await?;

        // The Node of a Host that kOps wrote has no owner. Otherwise one that is not this key's is left alone.
        let had_node = names.nodes.contains_key(name)
            && record
                .map_or(host.is_some() || owner.is_some(), |host| !names.foreign_node(&host.name, host.fingerprint()));
        if had_node {
            deleted(cluster.nodes().delete(name, &delete).await).map_err(cluster.failed("delete the Node"))?;
        }
        Ok(Revoked { had_node, usable_until })
    }
}
