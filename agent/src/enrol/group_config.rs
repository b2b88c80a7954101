//! Fetches kOps's node config for a host that `billet serve` admits, once for each start of the agent.
//!
//! A Node gets its taints only when it is made, and kops-controller answers no host whose Node is Ready. So a new host
//! takes no credentials before it has the config. The controller is slow, so this runs beside the calls on the server.

use std::convert::Infallible;

use anyhow::Result;
use billet_api::config::Certificates;
use billet_api::name::HostName;
use billet_sys::files;

use super::kops;
use super::pace::{Round, pause};
use super::session::{KOPS, Session};
use crate::model::channel::Output;
use crate::model::status;

#[derive(Default)]
pub struct GroupConfig {
    /// The name that the host is approved under, and the cluster's authority as the server gives it.
    approval: Output<Option<(HostName, Option<Certificates>)>>,
    pub has_come: Output<bool>,
}

impl GroupConfig {
    /// Has the config fetched if the site has kOps, and returns whether the host must wait for it.
    pub fn request(&self, session: &Session, name: &HostName, ca: Option<&Certificates>) -> bool {
        let has_kops = session.has_kops();
        self.approval.set(has_kops.then(|| (name.clone(), ca.cloned())));
        has_kops && !session.credentials.is_enrolled() && !*self.has_come.get()
    }

    pub async fn fetch(&self, session: &Session) -> Result<Infallible> {
        let mut approvals = self.approval.input();
        let mut backend = kops::Backend::default();
        let mut streak = 0;
        while !backend.is_configured() {
            let approval = Option::clone(&approvals.latest());
            let Some((name, ca)) = approval else {
                approvals.changed().await;
                continue;
            };
            let round = backend.configure(session, &name, ca.as_ref()).await;
            if round == Round::Current && backend.is_configured() {
                break;
            }
            let [jitter] = files::random()?;
            tokio::time::sleep(pause(round, streak, jitter)).await;
            streak += 1;
            if approvals.get().is_none() {
                status::clear(KOPS);
            }
        }
        self.has_come.set(true);
        std::future::pending().await
    }
}
