//! The controllers, and the election that decides which replica runs them.

mod capi;
mod configs;
mod lease;
mod node;
mod rollout;

use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use kube::runtime::events::Reporter;
use tokio::time::{sleep, timeout};

use self::capi::Provider;
use self::lease::Candidate;
use crate::client::Cluster;
use crate::client::view::View;

pub struct Election<'a> {
    cluster: &'a Cluster,
    view: &'a View,
    identity: String,
    nodes: node::Controller<'a>,
    provider: Provider,
}

impl<'a> Election<'a> {
    pub fn new(cluster: &'a Cluster, view: &'a View) -> Result<Self> {
        let machine = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let identity = format!("{}-{:08x}", machine.trim(), getrandom::u32()?);
        let reporter = Reporter { controller: lease::NAME.into(), instance: Some(identity.clone()) };
        let nodes = node::Controller::new(cluster, view, reporter);
        Ok(Self { cluster, view, identity, nodes, provider: Provider::default() })
    }

    /// Never returns.
    pub async fn run(&self) {
        let mut candidate = Candidate::new(self.cluster, &self.identity);
        loop {
            if let Err(error) = self.stand(&mut candidate).await {
                tracing::warn!("cannot hold an election, trying again: {error:#}");
            }
            sleep(Duration::from_secs(5)).await;
        }
    }

    async fn stand(&self, candidate: &mut Candidate<'_>) -> Result<()> {
        let won = candidate.win().await?;
        tracing::info!("{} leads", self.identity);
        self.view.leads.store(true, Ordering::Relaxed);
        tokio::select! {
            () = candidate.hold(won) => tracing::info!("{} no longer leads", self.identity),
            () = self.nodes.run() => {}
            () = configs::run(self.cluster, self.view) => {}
            () = rollout::run(self.cluster, self.view) => {}
            () = self.provider.run(self.cluster, self.view) => {}
        }
        self.view.leads.store(false, Ordering::Relaxed);
        Ok(())
    }

    /// Spares the next leader the wait for the lease to run out.
    pub async fn resign(&self) {
        let _ = timeout(Duration::from_secs(1), Candidate::new(self.cluster, &self.identity).release()).await;
    }
}
