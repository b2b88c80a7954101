//! On a control-plane image: runs the steward, and takes kubelet's credentials from it in place of a server's.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use billet_api::control_plane::{BRIEF_FILE, Brief, Credentials, EtcdHealth, OUTCOME_FILE, Outcome, PROGRAMS, STEWARD};
use nix::time::{ClockId, clock_gettime};

use super::credentials::{Enrolment, More};
use super::kube::images::Store;
use super::status::{self, Phase};
use super::{Node, enrol};
use crate::files;
use crate::services::{self, Spec};

const PART: &str = "control plane";
const PACE: Duration = Duration::from_secs(1);

pub async fn run(node: &Node) -> Result<Infallible> {
    if !node.boot.release.control_plane {
        return std::future::pending().await;
    }
    node.data.subscribe().wait_for(|mounted| *mounted).await?;
    anyhow::ensure!(node.home.borrow().is_some(), "a host with no disk cannot be in a control plane");
    let mut brief = Brief {
        key: node.key.signing().to_pkcs8(),
        operator_keys: Vec::new(),
        kubernetes: node.boot.release.kubernetes.clone(),
        images: Store::open(&node.boot)?.preload.images,
        addresses: Vec::new(),
        node_ips: Vec::new(),
        resolvers: Vec::new(),
    };
    let command = vec![format!("/{PROGRAMS}/billet"), STEWARD.into()];
    let (mut undeclared, mut last) = (Some(Spec { command, ..Spec::default() }), Outcome::default());
    loop {
        brief.operator_keys.clone_from(&node.site_config.borrow().cluster.operator_keys);
        brief.addresses = node.network.borrow().network.addresses.iter().map(|address| address.ip()).collect();
        brief.node_ips.clone_from(&node.node_ips.borrow());
        brief.resolvers.clone_from(&node.network.borrow().state.dns);
        files::write(BRIEF_FILE, serde_json::to_vec(&brief)?, files::SECRET)?;
        undeclared.take().map(|spec| services::declare(STEWARD, Some(&spec))).transpose()?;
        if let Ok(outcome) = files::read_json::<Outcome>(OUTCOME_FILE) {
            // Each probe of etcd changes these two, and `etcd_health` reads them.
            let outcome = Outcome { etcd: None, probed_at: 0, ..outcome };
            if outcome != last {
                heed(node, &outcome);
                last = outcome;
            }
        }
        tokio::time::sleep(PACE).await;
    }
}

/// `None` unless the host is in a control plane. If the steward is silent, this host's member counts as down.
pub fn etcd_health(node: &Node) -> Option<EtcdHealth> {
    node.control_plane()?;
    let name = node.enrolment.borrow().as_ref()?.name.clone();
    let outcome = files::read_json::<Outcome>(OUTCOME_FILE).unwrap_or_default();
    let uptime = clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(u64::MAX, |time| Duration::from(time).as_secs());
    Some(outcome.etcd_at(uptime, &name))
}

fn heed(node: &Node, outcome: &Outcome) {
    let held = node.enrolment.borrow().clone();
    let is_silent = outcome.credentials.is_none() && !outcome.is_dismissed;
    if outcome.is_problem {
        status::problem(PART, &outcome.state);
    } else if is_silent && node.control_plane().is_some() {
        status::problem(PART, "this host has lost the cluster's secrets; `billet cluster init` sends them again");
    } else {
        status::fine(PART, &outcome.state);
    }
    if let Some(enrolment) = next_enrolment(held, outcome) {
        enrol::store(node, enrolment);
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
        held.more.control_plane.take()?;
        return Some(held);
    }
    let Credentials { name, address, cluster, client, proxy, serving } = outcome.credentials.clone()?;
    let (server_keys, servers) = held.map(|held| (held.server_keys, held.servers)).unwrap_or_default();
    let more = More { proxy: Some(proxy), control_plane: Some(address), ..More::default() };
    Some(Enrolment { name, server_keys, servers, cluster, client, serving, more })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_dismissal_takes_a_host_out_of_the_control_plane() {
        let worker: Enrolment =
            serde_json::from_str(include_str!("../../../tests/fixtures/v1/state/enrolment.json")).unwrap();
        let mut member = worker.clone();
        member.more.control_plane = "192.0.2.11".parse().ok();
        let failed = Outcome { is_problem: true, ..Outcome::default() };
        let dismissed = Outcome { is_dismissed: true, ..Outcome::default() };

        assert!(next_enrolment(Some(member.clone()), &failed).is_none());
        assert!(next_enrolment(Some(member.clone()), &Outcome::default()).is_none());
        assert!(next_enrolment(Some(member), &dismissed) == Some(worker.clone()));
        assert!(next_enrolment(Some(worker), &dismissed).is_none());
    }
}
