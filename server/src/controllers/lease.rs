//! The Lease by which one replica leads.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use billet_api::identity::record::NAMESPACE;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::ResourceExt;
use kube::api::{Api, Patch, PatchParams, PostParams};
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::client::Cluster;
use crate::rules::election::Observer;

pub const NAME: &str = "billet-server";
const DURATION: Duration = Duration::from_secs(15);
/// A leader stops so long after the start of its last renewal, which is before another can have waited [`DURATION`].
const HOLD: Duration = Duration::from_secs(12);
const PACE: Duration = Duration::from_secs(3);

pub struct Candidate<'a> {
    api: Api<Lease>,
    identity: &'a str,
    observer: Observer,
    born: Instant,
}

impl<'a> Candidate<'a> {
    pub fn new(cluster: &Cluster, identity: &'a str) -> Self {
        let api = Api::namespaced(cluster.client.clone(), NAMESPACE);
        Self { api, identity, observer: Observer::default(), born: Instant::now() }
    }

    /// Returns whether the Lease is now this replica's.
    async fn renew(&mut self) -> Result<bool> {
        let Some(lease) = self.api.get_opt(NAME).await? else {
            let lease = serde_json::from_value(json!({ "metadata": { "name": NAME }, "spec": {} }))?;
            self.api.create(&PostParams::default(), &lease).await?;
            return Box::pin(self.renew()).await;
        };
        let version = lease.resource_version().unwrap_or_default();
        let holder = lease.spec.and_then(|spec| spec.holder_identity).unwrap_or_default();
        let has_run_out = self.observer.age(&version, self.born.elapsed()) >= DURATION;
        if !has_run_out && !holder.is_empty() && holder != self.identity {
            return Ok(false);
        }
        let now = MicroTime(jiff::Timestamp::now());
        let mut spec =
            json!({ "holderIdentity": self.identity, "leaseDurationSeconds": DURATION.as_secs(), "renewTime": now });
        if holder != self.identity {
            spec["acquireTime"] = json!(now);
        }
        let patch = Patch::Merge(json!({ "metadata": { "resourceVersion": version }, "spec": spec }));
        match self.api.patch(NAME, &PatchParams::default(), &patch).await {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(false),
            written => Ok(written.map(|_| true)?),
        }
    }

    /// Waits for the Lease, and returns when the write that took it began.
    pub async fn win(&mut self) -> Result<Instant> {
        loop {
            let begun = Instant::now();
            if timeout(HOLD, self.renew()).await.map_err(|_| anyhow!("the API server does not answer"))?? {
                return Ok(begun);
            }
            sleep(PACE).await;
        }
    }

    /// Returns once the Lease is another's, or may be.
    pub async fn hold(&mut self, mut renewed: Instant) {
        loop {
            let attempts = async {
                loop {
                    sleep(PACE).await;
                    let begun = Instant::now();
                    if let Ok(is_held) = self.renew().await {
                        return is_held.then_some(begun);
                    }
                }
            };
            match tokio::time::timeout_at((renewed + HOLD).into(), attempts).await {
                Ok(Some(begun)) => renewed = begun,
                _ => return,
            }
        }
    }

    pub async fn release(&self) -> Result<()> {
        let lease = self.api.get(NAME).await?;
        if lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()) == Some(self.identity) {
            let metadata = json!({ "resourceVersion": lease.resource_version() });
            let patch = Patch::Merge(json!({ "metadata": metadata, "spec": { "holderIdentity": null } }));
            self.api.patch(NAME, &PatchParams::default(), &patch).await?;
        }
        Ok(())
    }
}
