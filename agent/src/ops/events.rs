//! Sends the agent's Events to the cluster.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use billet_api::text;
use billet_sys::{files, now, uptime};
use billet_wire::LinkError;
use serde_json::json;

use crate::model::events;
use crate::probe::access::ApiAccess;

const PAUSE: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(20);

pub async fn run(api: &ApiAccess) -> Infallible {
    loop {
        events::ADDED.notified().await;
        api.node_ips.wait_for(|ips| !ips.is_empty()).await;
        while send(api).await.is_err() {
            tokio::time::sleep(RETRY).await;
        }
        tokio::time::sleep(PAUSE).await;
    }
}

async fn send(api: &ApiAccess) -> Result<()> {
    let access = api.as_kubelet().context("the host has no credentials")?;
    let (name, mut server) = (&access.name, None);
    loop {
        let Some(event) = events::oldest() else { return Ok(()) };
        let time = text::timestamp(now().saturating_sub((uptime() - event.at).as_secs()));
        let object = json!({
            "metadata": { "name": format!("{name}.{:016x}", u64::from_ne_bytes(files::random()?)) },
            // As in kubelet's own, the name stands for the UID.
            "involvedObject": { "apiVersion": "v1", "kind": "Node", "name": name, "uid": name },
            "source": { "component": "billet-agent", "host": name },
            "type": event.kind,
            "reason": event.reason,
            "message": event.message,
            "firstTimestamp": time,
            "lastTimestamp": time,
            "count": 1,
        });
        let server = match &mut server {
            Some(open) => open,
            none => none.insert(access.connect().await?),
        };
        match server.create("/api/v1/namespaces/default/events", serde_json::to_vec(&object)?).await {
            // It would be refused again, and hold up the others.
            Ok(()) | Err(LinkError::Refused { status: 400 | 403 | 422, .. }) => events::remove(&event),
            Err(error) => return Err(error.into()),
        }
    }
}
