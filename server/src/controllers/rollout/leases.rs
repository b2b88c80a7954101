//! Reads the Node Leases of the few hosts whose kubelets a rollout needs proof of. A watch on all of them would bring
//! the server ten thousand renewals every ten seconds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::future::join_all;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use tokio::time::{sleep, timeout};

use crate::client::Cluster;
use crate::now;
use crate::rules::rollout::heartbeat::{Heartbeat, Renewal, USUAL_DURATION};

const INTERVAL: Duration = Duration::from_secs(2);
const DEADLINE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Leases(Mutex<BTreeMap<String, Heartbeat>>);

impl Leases {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, Heartbeat>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn heartbeats(&self) -> BTreeMap<String, Heartbeat> {
        self.lock().clone()
    }

    /// From now on these are followed, and no others.
    pub fn follow(&self, names: BTreeSet<String>) {
        let mut heartbeats = self.lock();
        heartbeats.retain(|name, _| names.contains(name));
        for name in names {
            heartbeats.entry(name).or_insert_with(|| Heartbeat::new(now()));
        }
    }

    /// Never returns. It keeps its own pace, since a slow step of the rollout would make it miss renewals.
    pub async fn poll(&self, cluster: &Cluster) {
        loop {
            let names: Vec<String> = self.lock().keys().cloned().collect();
            let observe = async |name: String| {
                let reading = read(cluster, &name).await;
                if let Some(heartbeat) = self.lock().get_mut(&name) {
                    heartbeat.observe(reading, now());
                }
            };
            join_all(names.into_iter().map(observe)).await;
            sleep(INTERVAL).await;
        }
    }
}

async fn read(cluster: &Cluster, node: &str) -> Result<Option<Renewal>, String> {
    let api = Api::<Lease>::namespaced(cluster.client.clone(), "kube-node-lease");
    let spec = match timeout(DEADLINE, api.get_opt(node)).await {
        Ok(Ok(lease)) => lease.and_then(|lease| lease.spec).unwrap_or_default(),
        Ok(Err(kube::Error::Api(status))) if status.code == 403 => {
            return Err("billet-server may not read Node Leases; run `billet install` again".into());
        }
        Ok(Err(error)) => return Err(cluster.failed("read its Lease")(error).to_string()),
        Err(_) => return Err("the API server does not answer".into()),
    };
    let duration_seconds = spec.lease_duration_seconds.map_or(USUAL_DURATION, |seconds| seconds.unsigned_abs().into());
    Ok(spec.renew_time.map(|time| Renewal { milliseconds: time.0.as_millisecond(), duration_seconds }))
}
