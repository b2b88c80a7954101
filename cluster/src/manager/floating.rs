//! Decides which host holds the cluster's floating address, by a Lease that each asks its own API server for.
//!
//! No clocks are compared. A host holds the address for a while from the start of a write that succeeded, and another
//! takes the Lease only after it has seen it unchanged for longer than that.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use billet_api::enrol::control_plane::{API_PORT, endpoint};
use billet_server::now;
use billet_server::rules::election::Observer;
use billet_wire::{ApiServer, LinkError, Proof};
use nix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::{Manager, issue, stored_config};
use crate::pki::Subject;
use crate::protocol::ControlPlaneConfig;

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
const LEASE: &str = "billet-floating-address";
const PACE: Duration = Duration::from_secs(2);
const HOLD: Duration = Duration::from_secs(12);
/// The kernel may take a moment longer to remove an address.
const TAKEOVER: Duration = Duration::from_secs(15);

fn uptime() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default()
}

async fn connect(config: &ControlPlaneConfig) -> Result<ApiServer> {
    let subject = Subject { user: "billet-steward", group: Some("system:masters"), serves: None };
    let authority = config.trusted().cluster.parse().ok().context("the authority is damaged")?;
    let proof = Proof::Certificate(issue(config, subject, now())?.pem());
    Ok(ApiServer::connect(&endpoint(config.address, API_PORT), &authority, &proof).await?)
}

async fn read(server: &mut ApiServer, path: &str) -> Result<Vec<u8>, LinkError> {
    let (mut lines, mut all) = (server.get(path).await?, Vec::new());
    while let Some(line) = lines.next(HOLD).await? {
        all.extend(line);
    }
    Ok(all)
}

/// Returns whether this host has written the Lease.
async fn renew(server: &mut ApiServer, own: &str, observer: &mut Observer) -> Result<bool> {
    read(server, "/readyz").await?;
    let path = format!("{LEASES}/{LEASE}");
    let mut lease = json!({ "metadata": { "name": LEASE }, "spec": { "holderIdentity": own } });
    // A write that changes nothing would leave the version as it is.
    lease["metadata"]["annotations"] = json!({ "billet.dev/uptime": format!("{:?}", uptime()) });
    let present: Value = match read(server, &path).await {
        Err(LinkError::Refused { status: 404, .. }) => {
            // It may have been deleted under its holder, so a new one is nobody's at first.
            lease["spec"] = json!({});
            return Ok(server.create(LEASES, serde_json::to_vec(&lease)?).await.map(|()| false)?);
        }
        found => serde_json::from_slice(&found?)?,
    };
    let version = present["metadata"]["resourceVersion"].as_str().context("the Lease has no version")?;
    if observer.age(version, uptime()) < TAKEOVER && present["spec"]["holderIdentity"] != own {
        return Ok(false);
    }
    lease["metadata"]["resourceVersion"] = version.into();
    Ok(server.patch(&path, serde_json::to_vec(&lease)?).await.map(|()| true)?)
}

pub async fn keep(manager: &Manager) -> Infallible {
    let (mut server, mut observer) = (None, Observer::default());
    loop {
        let (pause, begun) = (sleep(PACE), uptime());
        let config = stored_config().ok().flatten();
        if let Some((config, ip)) = config.and_then(|config| config.settings.floating_address.map(|ip| (config, ip))) {
            let attempt = async {
                let mut link = match server.take() {
                    Some(link) => link,
                    None => connect(&config).await?,
                };
                let is_held = renew(&mut link, config.name.as_str(), &mut observer).await?;
                server = Some(link);
                anyhow::Ok(is_held)
            };
            // Otherwise the address runs out by itself. Why an API server is not ready is for doctor to tell.
            if let Ok(Ok(true)) = timeout(HOLD, attempt).await {
                let _ = manager.publish(|outcome| outcome.floating = Some((ip, begun + HOLD)));
            }
        }
        pause.await;
    }
}
