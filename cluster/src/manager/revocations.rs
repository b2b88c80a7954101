//! Keeps a copy on STATE of what the cluster has stopped trusting, for a restore at which etcd cannot be asked.

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use billet_server::client::Cluster;
use billet_server::operator::revoke::Revocations;
use tokio::time::sleep;

use super::{CONFIG_FILE, STATE, etcd, pods};
use crate::revocations::Saved;

const PACE: Duration = Duration::from_secs(5);

/// The kubeconfig to follow the cluster by. There is none while it is as a snapshot had it.
fn access() -> Option<String> {
    if !Path::new(CONFIG_FILE).exists() || etcd::is_held() || !matches!(etcd::bootstrap(), Ok(Some(_))) {
        return None;
    }
    std::fs::read_to_string(pods::server_kubeconfig()).ok()
}

async fn follow(kubeconfig: &str) -> Result<()> {
    // An API server that is not ready is no news: doctor tells of that.
    let Ok(cluster) = Cluster::when_ready(kubeconfig, 4 * PACE).await else { return Ok(()) };
    let save = |revocations: &Revocations| {
        ensure!(access().is_some(), "this host's part in the cluster has changed");
        Saved::new(revocations.clone()).save(STATE)
    };
    // The cluster itself fills a damaged copy again.
    Saved::load(STATE).unwrap_or_default().revocations.follow(&cluster, save).await
}

pub async fn keep() -> Infallible {
    loop {
        if let Some(kubeconfig) = access() {
            let outdated = async {
                while access().as_ref() == Some(&kubeconfig) {
                    sleep(PACE).await;
                }
            };
            tokio::select! {
                () = outdated => {}
                ended = follow(&kubeconfig) => if let Err(error) = ended {
                    billet_files::note!("cannot keep a copy of the cluster's revocations: {error:#}");
                },
            }
        }
        sleep(PACE).await;
    }
}
