//! What a rollout's controller has observed, besides the hosts themselves.

use std::collections::BTreeMap;

use billet_api::version::Version;

use super::heartbeat::Heartbeat;
use crate::rules::drain::Outcome;

pub struct World {
    pub now: u64,
    /// Since when the controller has been watching without a break. No deadline counts from earlier.
    pub watching_since: u64,
    /// Their versions, if they are ready.
    pub api_servers: Result<Vec<Version>, String>,
    /// Why groups' checks fail, by their names in the Fleet.
    pub failing_checks: BTreeMap<String, String>,
    /// What is left on each Node that was drained in the step before.
    pub undrained: BTreeMap<String, Outcome>,
    /// Of the hosts that `step::watched` names.
    pub heartbeats: BTreeMap<String, Heartbeat>,
    /// Whether etcd's pod is Ready, for each Node that has one.
    pub etcd_pods: Result<BTreeMap<String, bool>, String>,
    pub has_prunable: bool,
}
