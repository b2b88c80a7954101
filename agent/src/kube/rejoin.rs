//! Brings back a Node that has gone, as after etcd was restored. kubelet registers only once, so it is restarted.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::model::channel::Input;
use crate::model::config::EffectiveConfig;
use crate::model::events;
use crate::model::kube::{Hold, KubeletHolds, Nodes};
use crate::model::link::LinkStatus;

const PACE: Duration = Duration::from_secs(5);

pub struct Rejoin {
    pub config: Input<EffectiveConfig>,
    pub nodes: Input<Option<Nodes>>,
    pub link: Input<LinkStatus>,
    pub holds: KubeletHolds,
}

impl Rejoin {
    /// `None` while that is not known.
    fn has_node(&self, nodes: &Option<Nodes>) -> Option<bool> {
        Some(nodes.as_ref()?.contains_key(self.config.get().name()?.as_str()))
    }

    pub async fn run(&self) -> Infallible {
        let is_missing = || self.has_node(&self.nodes.get()) != Some(true);
        loop {
            self.nodes.wait_for(|all| self.has_node(all) == Some(true)).await;
            self.nodes.wait_for(|all| self.has_node(all) == Some(false)).await;
            // Revoking a host deletes its Node too, so the approval must be heard of after the loss.
            let lost = Instant::now();
            let is_approved =
                || self.link.get().last_approval.is_some_and(|heard| heard.at > lost + PACE && !heard.is_outage);
            while is_missing() && !is_approved() && self.config.get().control_plane().is_none() {
                sleep(PACE).await;
            }
            if is_missing() {
                events::normal(
                    "NodeRestored",
                    "the Node was deleted while its host is approved, so kubelet was restarted",
                );
                self.holds.set(Hold::Rejoin, true);
                sleep(PACE).await;
                self.holds.set(Hold::Rejoin, false);
            }
        }
    }
}
