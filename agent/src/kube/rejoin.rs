//! Brings back a Node that has gone, as after etcd was restored. kubelet registers only once, so it is restarted.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::time::sleep;

use super::Nodes;
use crate::node::{Node, events, update};

const PACE: Duration = Duration::from_secs(5);

pub async fn run(node: &Node) -> Result<Infallible> {
    let has_own =
        |all: &Option<Nodes>| Some(all.as_ref()?.contains_key(node.enrolment.borrow().as_ref()?.name.as_str()));
    loop {
        node.nodes.subscribe().wait_for(|all| has_own(all) == Some(true)).await?;
        node.nodes.subscribe().wait_for(|all| has_own(all) == Some(false)).await?;
        // Revoking a host deletes its Node too, so the approval must be heard of after the loss.
        let (lost, is_missing) = (Instant::now(), || has_own(&node.nodes.borrow()) != Some(true));
        let is_approved = || node.heard.get().is_some_and(|(at, outage)| at > lost + PACE && !outage);
        while is_missing() && !is_approved() && node.control_plane().is_none() {
            sleep(PACE).await;
        }
        if is_missing() {
            events::normal("NodeRestored", "the Node was deleted while its host is approved, so kubelet was restarted");
            update(&node.kubelet_paused, true);
            sleep(PACE).await;
            update(&node.kubelet_paused, false);
        }
    }
}
