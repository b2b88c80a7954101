//! On a control-plane image: runs the control-plane manager, and takes kubelet's credentials from it in place of a
//! server's.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use billet_api::enrol::control_plane::{
    Credentials, HOST_INFO_FILE, HostInfo, MANAGER, OUTCOME_FILE, Outcome, PROGRAMS,
};
use billet_api::release::update::EtcdHealth;
use billet_init::services::{self, Spec};
use billet_sys::boot::Boot;
use billet_sys::{files, uptime};
use nix::time::{ClockId, clock_gettime};

use super::session::CredentialStore;
use crate::model::channel::{Input, Output};
use crate::model::config::EffectiveConfig;
use crate::model::credentials::Enrolment;
use crate::model::network::{Floating, View};
use crate::model::signer::Signer;
use crate::model::status::{self, Phase};
use crate::model::volumes::Volumes;

const COMPONENT: &str = "control plane";
const PACE: Duration = Duration::from_secs(1);

pub struct ControlPlane {
    pub boot: Arc<Boot>,
    pub signer: Signer,
    pub config: Input<EffectiveConfig>,
    pub network: Input<View>,
    pub node_ips: Input<Vec<IpAddr>>,
    pub volumes: Input<Volumes>,
    pub credentials: CredentialStore,
    /// `None` unless the host is in a control plane.
    pub etcd: Output<Option<EtcdHealth>>,
    pub floating: Output<Option<Floating>>,
}

pub async fn run(plane: &ControlPlane) -> Result<Infallible> {
    if !plane.boot.release.control_plane {
        return std::future::pending().await;
    }
    let volumes = plane.volumes.wait_for(Volumes::has_data).await;
    anyhow::ensure!(volumes.system_disk.is_some(), "a host with no disk cannot be in a control plane");
    let mut host_info = HostInfo {
        key: plane.signer.export_for_control_plane(),
        operator_keys: Vec::new(),
        kubernetes: plane.boot.release.kubernetes.clone(),
        images: plane.boot.preload()?.images,
        addresses: Vec::new(),
        node_ips: Vec::new(),
        resolvers: Vec::new(),
    };
    let command = vec![format!("/{PROGRAMS}/billet"), MANAGER.into()];
    let mut undeclared = Some(Spec { command, ..Spec::default() });
    let mut last = Outcome::default();
    loop {
        let view = plane.network.get();
        host_info.operator_keys.clone_from(&plane.config.get().config.cluster.operator_keys);
        host_info.addresses = view.network.addresses.iter().map(|address| address.ip()).collect();
        host_info.node_ips.clone_from(&plane.node_ips.get());
        host_info.resolvers.clone_from(&view.state.dns);
        files::write(HOST_INFO_FILE, serde_json::to_vec(&host_info)?, files::SECRET)?;
        if let Some(spec) = undeclared.take() {
            services::declare(MANAGER, Some(&spec))?;
        }
        if let Ok(outcome) = files::read_json::<Outcome>(OUTCOME_FILE) {
            let held = outcome.floating.zip(outcome.credentials.as_ref()).filter(|((_, until), _)| *until > uptime());
            plane.floating.set(held.map(|((ip, until), own)| Floating { ip, beside: own.address, until }));
            status::note(
                "floating address",
                &held.map(|((ip, _), _)| format!("this host holds {ip}")).unwrap_or_default(),
            );
            // These change every few seconds. `follow_etcd` reads the first two, and doctor the last.
            let outcome = Outcome { etcd: None, probed_at: 0, floating: None, upkeep: Default::default(), ..outcome };
            if outcome != last {
                apply_outcome(&plane.credentials, &outcome);
                last = outcome;
            }
        }
        tokio::time::sleep(PACE).await;
    }
}

/// If the manager is silent, or has not started, this host's member counts as down.
pub async fn follow_etcd(plane: &ControlPlane) -> Infallible {
    loop {
        plane.etcd.set(etcd_health(plane.credentials.held()));
        if !plane.boot.release.control_plane {
            return std::future::pending().await;
        }
        tokio::time::sleep(2 * PACE).await;
    }
}

fn etcd_health(held: Option<Enrolment>) -> Option<EtcdHealth> {
    let name = held.filter(|held| held.control_plane.is_some())?.name;
    let outcome = files::read_json::<Outcome>(OUTCOME_FILE).unwrap_or_default();
    let since_boot = clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(u64::MAX, |time| Duration::from(time).as_secs());
    Some(outcome.etcd_at(since_boot, &name))
}

fn apply_outcome(credentials: &CredentialStore, outcome: &Outcome) {
    let held = credentials.held();
    let is_silent = outcome.credentials.is_none() && !outcome.is_dismissed;
    if outcome.is_problem {
        status::problem(COMPONENT, &outcome.state);
    } else if is_silent && credentials.is_control_plane() {
        status::problem(COMPONENT, "this host has lost the cluster's secrets; `billet cluster init` sends them again");
    } else {
        status::fine(COMPONENT, &outcome.state);
    }
    if let Some(enrolment) = next_enrolment(held, outcome) {
        credentials.store(enrolment);
    }
    if outcome.credentials.is_some() {
        status::enter(Phase::Enrolled);
    }
}

/// `None` leaves the host as it is. Only an operator's dismissal takes it out of the control plane.
fn next_enrolment(held: Option<Enrolment>, outcome: &Outcome) -> Option<Enrolment> {
    if outcome.is_dismissed {
        // What it holds serves until `billet serve` has given it a worker's.
        let mut held = held?;
        held.control_plane.take()?;
        return Some(held);
    }
    let Credentials { name, address, cluster, client, proxy, serving, taints } = outcome.credentials.clone()?;
    let (server_keys, servers) = held.map(|held| (held.server_keys, held.servers)).unwrap_or_default();
    let enrolment = Enrolment::new(name, cluster, client);
    Some(Enrolment {
        server_keys,
        servers,
        serving,
        taints,
        proxy: Some(proxy),
        control_plane: Some(address),
        ..enrolment
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_dismissal_takes_a_host_out_of_the_control_plane() {
        let worker: Enrolment =
            serde_json::from_str(include_str!("../../../tests/fixtures/v1/state/enrolment.json")).unwrap();
        let mut member = worker.clone();
        member.control_plane = "192.0.2.11".parse().ok();
        let failed = Outcome { is_problem: true, ..Outcome::default() };
        let dismissed = Outcome { is_dismissed: true, ..Outcome::default() };

        assert!(next_enrolment(Some(member.clone()), &failed).is_none());
        assert!(next_enrolment(Some(member.clone()), &Outcome::default()).is_none());
        assert!(next_enrolment(Some(member), &dismissed) == Some(worker.clone()));
        assert!(next_enrolment(Some(worker), &dismissed).is_none());
    }
}
