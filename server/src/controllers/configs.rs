//! Keeps the status of each HostConfig true.

use std::time::Duration;

use kube::api::{Patch, PatchParams};
use serde_json::json;

use crate::client::Cluster;
use crate::client::view::View;
use crate::rules::config_state;

const INTERVAL: Duration = Duration::from_secs(5);
const AFTER_A_FAILURE: Duration = Duration::from_secs(300);

/// Never returns.
pub async fn run(cluster: &Cluster, view: &View) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        if let Err(error) = update(cluster, view).await {
            tracing::warn!("cannot write the status of a HostConfig; is `billet install` from this release? {error}");
            tokio::time::sleep(AFTER_A_FAILURE).await;
        }
    }
}

async fn update(cluster: &Cluster, view: &View) -> kube::Result<()> {
    let mut wanted = config_state::tallies(&view.hosts.lock(), &view.reports.lock(), &view.configs.lock());
    wanted.retain(|name, tally| view.tallies.lock().get(name).is_some_and(|shown| shown.as_ref() != Some(tally)));
    for (name, tally) in wanted {
        match cluster
            .host_configs()
            .patch_status(&name, &PatchParams::default(), &Patch::Merge(json!({ "status": tally })))
            .await
        {
            Err(kube::Error::Api(status)) if status.code == 403 => return Err(kube::Error::Api(status)),
            // It has just been deleted, or the API server is away.
            Err(_) => break,
            Ok(_) => {}
        }
    }
    Ok(())
}
