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
        if let Some(outcome) = files::read_json::<Outcome>(OUTCOME_FILE).ok().filter(|outcome| *outcome != last) {
            if outcome.is_problem {
                status::problem(PART, &outcome.state)
            } else {
                status::fine(PART, &outcome.state)
            }
            adopt(node, outcome.credentials.clone());
            last = outcome;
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

fn adopt(node: &Node, credentials: Option<Credentials>) {
    let held = node.enrolment.borrow().clone();
    let Some(Credentials { name, address, cluster, client, proxy, serving }) = credentials else {
        // What it holds serves until `billet serve` has given it a worker's.
        if let Some(mut held) = held.filter(|held| held.more.control_plane.is_some()) {
            held.more.control_plane = None;
            enrol::store(node, held);
        }
        return;
    };
    let (server_keys, servers) = held.map(|held| (held.server_keys, held.servers)).unwrap_or_default();
    let more = More { proxy: Some(proxy), control_plane: Some(address), ..More::default() };
    enrol::store(node, Enrolment { name, server_keys, servers, cluster, client, serving, more });
    status::enter(Phase::Enrolled);
}
