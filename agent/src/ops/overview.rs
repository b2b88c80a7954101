//! The host as `billet status`, `billet net` and the screen show it.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use billet_api::identity::Fingerprint;
use billet_api::identity::statement::Statement;
use billet_api::ops::health::Health;
use billet_api::ops::{FirewallState, NetState, Status, TunnelState};
use billet_api::release::update::Report;
use billet_init::services;
use billet_sys::boot::Boot;
use billet_sys::{boot_id, uptime};

use crate::model::channel::Input;
use crate::model::config::EffectiveConfig;
use crate::model::kube::KubeStatus;
use crate::model::network::View;
use crate::model::status;
use crate::model::volumes::Volumes;
use crate::{firewall, storage};

pub struct Overview {
    pub boot: Arc<Boot>,
    pub fingerprint: Fingerprint,
    pub config: Input<EffectiveConfig>,
    pub statement: Input<Option<Statement>>,
    pub network: Input<View>,
    pub node_ips: Input<Vec<IpAddr>>,
    pub volumes: Input<Volumes>,
    pub health: Input<Health>,
    pub kube: Input<KubeStatus>,
    pub firewall: Input<Vec<FirewallState>>,
    pub mesh: Input<Option<TunnelState>>,
    pub tunnels: Input<Vec<TunnelState>>,
    pub update_report: Input<Option<Report>>,
}

impl Overview {
    /// The approved name, or else the proposed one.
    pub fn name(&self) -> String {
        let proposed = Option::as_ref(&self.statement.get()).map(|statement| statement.name.to_string());
        self.config.get().name().map(ToString::to_string).or(proposed).unwrap_or_default()
    }

    pub fn status(&self) -> Status {
        Status {
            name: self.name(),
            fingerprint: self.fingerprint.to_string(),
            version: self.boot.release.version.clone(),
            kubernetes: self.boot.release.kubernetes.clone(),
            phase: status::phase().into(),
            uptime_seconds: uptime().as_secs(),
            boot_id: boot_id(),
            last_shutdown: storage::last_shutdown(),
            addresses: self.network.get().reachable().collect(),
            node_ips: self.node_ips.get().to_vec(),
            data: storage::space(),
            volumes: storage::declared::states(&self.volumes.get()),
            health: Health::clone(&self.health.get()),
            services: services::states(),
            parts: status::parts(),
            update: Option::clone(&self.update_report.get()),
        }
    }

    pub async fn net(&self) -> Result<NetState> {
        let kube = self.kube.get();
        let mut reasons = vec![kube.node_ip_summary.clone(), kube.route_warnings.clone()];
        reasons.retain(|reason| !reason.is_empty());
        if !kube.passed_over_ips.is_empty() {
            reasons.push(format!("not chosen: {}", kube.passed_over_ips));
        }
        Ok(NetState {
            node_ips: self.node_ips.get().to_vec(),
            reasons,
            firewall: firewall::count(self.firewall.get().to_vec()).await?,
            tunnels: self.mesh.get().iter().chain(self.tunnels.get().iter()).cloned().collect(),
            ..self.network.get().state_now()
        })
    }
}
