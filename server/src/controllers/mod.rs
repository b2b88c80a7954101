//! The controllers, and the election that decides which replica runs them.

mod capi;
mod node;
mod rollout;

use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use billet_api::identity::record::NAMESPACE;
use kube::runtime::events::Reporter;
use kube_lease_manager::{LeaseCreateMode, LeaseManager, LeaseManagerBuilder};
use tokio::time::{sleep, timeout};

use self::capi::Provider;
use crate::client::Cluster;
use crate::client::view::View;

const LEASE: &str = "billet-server";
const LEASE_SECONDS: u64 = 15;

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
        let reporter = Reporter { controller: LEASE.into(), instance: Some(identity.clone()) };
        let nodes = node::Controller::new(cluster, view, reporter);
        Ok(Self { cluster, view, identity, nodes, provider: Provider::default() })
    }

    async fn lease(&self) -> Result<LeaseManager> {
        let builder = LeaseManagerBuilder::new(self.cluster.client.clone(), LEASE).with_namespace(NAMESPACE);
        let builder = builder.with_identity(&self.identity).with_duration(LEASE_SECONDS).with_grace(LEASE_SECONDS / 3);
        Ok(builder.with_create_mode(LeaseCreateMode::AutoCreate).build().await?)
    }

    /// Never returns.
    pub async fn run(&self) {
        loop {
            if let Err(error) = self.stand().await {
                tracing::warn!("cannot hold an election, trying again: {error:#}");
            }
            sleep(Duration::from_secs(5)).await;
        }
    }

    async fn stand(&self) -> Result<()> {
        let lease = self.lease().await?;
        while !lease.changed().await? {}
        tracing::info!("{} leads", self.identity);
        self.view.leads.store(true, Ordering::Relaxed);
        let ended = tokio::select! {
            lost = lease.changed() => lost.map(|_| tracing::info!("{} no longer leads", self.identity)),
            () = self.nodes.run() => Ok(()),
            () = rollout::run(self.cluster, self.view) => Ok(()),
            () = self.provider.run(self.cluster, self.view) => Ok(()),
        };
        self.view.leads.store(false, Ordering::Relaxed);
        Ok(ended?)
    }

    /// Spares the next leader the wait for the lease to run out.
    pub async fn resign(&self) {
        let _ = timeout(Duration::from_secs(1), async { anyhow::Ok(self.lease().await?.release().await?) }).await;
    }
}
