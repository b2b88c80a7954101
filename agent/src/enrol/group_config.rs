//! Fetches kOps's node config for a host that `billet serve` admits, once for each start of the agent.
//!
//! A Node gets its taints only when it is made, and kops-controller answers no host whose Node is Ready. So a new host
//! takes no credentials before it has the config. The controller is slow, so this runs beside the calls on the server.

use std::convert::Infallible;

use anyhow::Result;
use billet_api::config::Certificates;
use billet_api::name::HostName;
use tokio::sync::watch::Sender;

use super::{Round, is_enrolled, kops, pause};
use crate::files;
use crate::node::{Node, status, update};

#[derive(Default)]
pub struct GroupConfig {
    /// The name that the host is approved under, and the cluster's authority as the server gives it.
    approval: Sender<Option<(HostName, Option<Certificates>)>>,
    pub has_come: Sender<bool>,
}

impl GroupConfig {
    /// Has the config fetched if the site has kOps, and returns whether the host must wait for it.
    pub fn request(&self, node: &Node, name: &HostName, ca: Option<&Certificates>) -> bool {
        let has_kops = node.site_config.borrow().kops.cluster.is_some();
        update(&self.approval, has_kops.then(|| (name.clone(), ca.cloned())));
        has_kops && !is_enrolled(node) && !*self.has_come.borrow()
    }

    pub async fn fetch(&self, node: &Node) -> Result<Infallible> {
        let mut approvals = self.approval.subscribe();
        let mut backend = kops::Backend::default();
        let mut streak = 0;
        while !backend.is_configured() {
            let approval = approvals.borrow_and_update().clone();
            let Some((name, ca)) = approval else {
                approvals.changed().await?;
                continue;
            };
            let round = backend.configure(node, &name, ca.as_ref()).await;
            if round == Round::Current && backend.is_configured() {
                break;
            }
            let [jitter] = files::random()?;
            tokio::time::sleep(pause(round, streak, jitter)).await;
            streak += 1;
            if approvals.borrow().is_none() {
                status::clear(kops::PART);
            }
        }
        update(&self.has_come, true);
        std::future::pending().await
    }
}
