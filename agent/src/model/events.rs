//! Tells the cluster what the agent has done, as Events of its Node. They wait in memory while it cannot be told.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use billet_api::text;
use billet_wire::LinkError;
use serde_json::json;
use tokio::sync::Notify;

use super::Node;
use super::kube::watch::Access;
use crate::files;

const MAX_WAITING: usize = 32;
const PAUSE: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(20);

static ADDED: Notify = Notify::const_new();

#[derive(Clone, PartialEq)]
struct Event {
    kind: &'static str,
    reason: &'static str,
    message: String,
    /// By uptime, because the clock may yet be set.
    at: Duration,
}

fn waiting() -> MutexGuard<'static, VecDeque<Event>> {
    static WAITING: Mutex<VecDeque<Event>> = Mutex::new(VecDeque::new());
    WAITING.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn normal(reason: &'static str, message: &str) {
    add("Normal", reason, message);
}

pub fn warning(reason: &'static str, message: &str) {
    add("Warning", reason, message);
}

fn add(kind: &'static str, reason: &'static str, message: &str) {
    let mut waiting = waiting();
    if waiting.len() == MAX_WAITING {
        waiting.pop_front();
    }
    waiting.push_back(Event { kind, reason, message: text::brief(message, 500), at: crate::uptime() });
    ADDED.notify_one();
}

pub async fn run(node: &Node) -> Result<Infallible> {
    loop {
        ADDED.notified().await;
        node.node_ips.subscribe().wait_for(|ips| !ips.is_empty()).await?;
        while send(node).await.is_err() {
            tokio::time::sleep(RETRY).await;
        }
        tokio::time::sleep(PAUSE).await;
    }
}

async fn send(node: &Node) -> Result<()> {
    let access = Access::as_kubelet(node).context("the host has no credentials")?;
    let (name, mut server) = (&access.name, None);
    loop {
        let Some(event) = waiting().front().cloned() else { return Ok(()) };
        let time = text::timestamp(crate::now().saturating_sub((crate::uptime() - event.at).as_secs()));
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
            Ok(()) | Err(LinkError::Refused { status: 400 | 403 | 422, .. }) => {
                waiting().retain(|other| *other != event)
            }
            Err(error) => return Err(error.into()),
        }
    }
}
