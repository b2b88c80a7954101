//! Notes the priority and grace period of the host's pods, so that a shutdown needs no API server.

use std::collections::BTreeMap;
use std::convert::Infallible;

use anyhow::Result;
use tokio::sync::watch::Sender;

use super::object::Object;
use super::watch::{Access, Watch};
use crate::files;
use crate::node::Node;
use crate::workloads::{Pod, ROSTER, Roster};

fn pod(pod: &Object) -> Pod {
    let grace = pod.spec.termination_grace_period_seconds.map(|seconds| u32::try_from(seconds).unwrap_or(u32::MAX));
    Pod::new(pod.metadata.annotations.mirrored.as_ref().unwrap_or(&pod.metadata.uid), pod.spec.priority, grace)
}

fn source(node: &Node) -> Option<(Access, String)> {
    let access = Access::as_kubelet(node)?;
    let path = format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}", access.name);
    Some((access, path))
}

pub async fn run(node: &Node) -> Result<Infallible> {
    let copy = Sender::<Option<BTreeMap<String, Pod>>>::default();
    let note = async {
        let (mut configs, mut copies) = (node.site_config.subscribe(), copy.subscribe());
        // An earlier child's notes serve until the cluster answers.
        let mut roster: Roster = files::read_json(ROSTER).unwrap_or_default();
        loop {
            roster.budget_seconds = configs.borrow_and_update().shutdown.grace_seconds;
            files::write(ROSTER, serde_json::to_vec(&roster)?, files::PUBLIC)?;
            tokio::select! {
                changed = configs.changed() => changed?,
                changed = copies.changed() => {
                    changed?;
                    roster.pods = copies.borrow_and_update().iter().flat_map(BTreeMap::values).cloned().collect();
                }
            }
        }
    };
    let watch = Watch { source, digest: pod, copy: &copy, outage: |_, _| {} };
    tokio::select! {
        failed = note => failed,
        failed = watch.run(node) => failed,
    }
}
