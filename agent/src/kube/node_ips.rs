//! Settles on the node IPs, once the cluster's ranges are known and the choice has stood long enough.

use std::convert::Infallible;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use billet_api::net::node_ip::{self, Choice};
use billet_api::ops::Level;
use serde::{Deserialize, Serialize};

use crate::model::channel::{Input, Output};
use crate::model::config::EffectiveConfig;
use crate::model::kube::{KubeStatus, Nodes, own_node};
use crate::model::network::View;
use crate::model::state::{State, Stored};
use crate::model::status;

#[derive(Default, Serialize, Deserialize)]
pub struct NodeIps {
    pub ips: Vec<IpAddr>,
}

impl Stored for NodeIps {
    const FILE: &str = "node-ips.json";
}

pub struct NodeIpChooser {
    pub state: State,
    pub config: Input<EffectiveConfig>,
    pub network: Input<View>,
    pub nodes: Input<Option<Nodes>>,
    pub node_ips: Output<Vec<IpAddr>>,
    pub status: Output<KubeStatus>,
}

pub async fn run(chooser: &NodeIpChooser) -> Infallible {
    let mut configs = chooser.config.clone();
    let mut network = chooser.network.clone();
    let mut nodes = chooser.nodes.clone();
    let mut previous = chooser.state.recall::<NodeIps>().ips;
    let mut applied = configs.get().config.network.clone();
    // The wait runs before enrolment too, so a host that is approved later does not start it then.
    let (mut candidate, mut since, mut reported) = (Vec::new(), Instant::now(), None);
    loop {
        let effective = configs.latest();
        let config = &effective.config;
        let name = effective.name();
        let view = network.latest();
        // Where a cloud controller chooses, the serving certificate must name what it has chosen.
        let given = own_node(&nodes.latest(), &effective)
            .cloned()
            .filter(|own| config.cluster.cloud_controller && !own.uninitialized)
            .map(|own| own.ips)
            .unwrap_or_default();
        let is_present = |ip: &IpAddr| view.network.addresses.iter().any(|address| address.ip() == *ip);

        let mut left = None;
        // Addresses that new settings are about to take away, or that may be undone, are not worth a start of kubelet.
        if !effective.are_addresses_on_trial && view.applied.as_ref() == Some(&config.network) {
            if std::mem::replace(&mut applied, config.network.clone()) != config.network {
                previous.retain(is_present);
            }
            let favoured: Vec<IpAddr> = given.into_iter().filter(is_present).collect();
            let others = previous.iter().filter(|ip| favoured.iter().all(|other| other.is_ipv4() != ip.is_ipv4()));
            let choice = node_ip::choose(
                config,
                &view.network,
                &favoured.iter().chain(others).copied().collect::<Vec<IpAddr>>(),
            );
            if choice.ips() != candidate {
                (candidate, since) = (choice.ips(), Instant::now());
            }
            left = choice.patience().map(|patience| patience.saturating_sub(since.elapsed()));
            if name.is_some() && left == Some(Duration::ZERO) {
                // Once chosen, every address "was chosen before"; the first reason is the one worth reading.
                if reported.replace((candidate.clone(), choice.is_short()))
                    != Some((candidate.clone(), choice.is_short()))
                {
                    report(&chooser.status, &choice, true, config.mesh.enabled);
                }
                warn_of_routes(&chooser.status, &choice);
                previous.clone_from(&candidate);
                chooser.state.remember(&NodeIps { ips: candidate.clone() });
                chooser.node_ips.set(candidate.clone());
            } else if name.is_some() && (candidate.is_empty() || *chooser.node_ips.get() != candidate) {
                report(&chooser.status, &choice, false, config.mesh.enabled);
                reported = None;
            }
        }
        tokio::select! {
            () = network.changed() => {}
            () = configs.changed() => {}
            () = nodes.changed() => {}
            () = tokio::time::sleep(left.unwrap_or_default()), if left.is_some_and(|left| !left.is_zero()) => {}
        }
    }
}

/// The mesh carries both families over either.
fn report(kube: &Output<KubeStatus>, choice: &Choice, settled: bool, has_mesh: bool) {
    // Where a family has no address at all, its own reason says enough.
    let replaced = choice.lost.iter().filter(|lost| choice.ips().iter().any(|ip| ip.is_ipv4() == lost.is_ipv4()));
    let lost = replaced.map(|ip| format!("the earlier {ip} is not usable"));
    let doubts = choice.picks.iter().filter_map(|pick| pick.doubt.as_ref()).filter(|_| !settled);
    let doubts = doubts.map(|(what, _)| format!("{what} may give a better one"));
    let reasons = choice
        .picks
        .iter()
        .map(|pick| pick.reason.clone())
        .chain(lost)
        .chain(doubts)
        .collect::<Vec<String>>()
        .join("; ");
    let (level, summary) = if !settled {
        (Level::Waiting, format!("waiting: {reasons}"))
    } else if choice.is_short() && !has_mesh {
        (Level::Problem, format!("single-stack until the other family comes: {reasons}"))
    } else {
        (Level::Fine, reasons)
    };
    status::set("node-ip", level, summary.clone());
    kube.modify(|kube| kube.node_ip_summary = summary);
    if settled {
        let passed_over = Vec::from_iter(choice.picks.iter().flat_map(|pick| pick.passed_over.clone())).join("; ");
        status::note("not chosen", &passed_over);
        kube.modify(|kube| kube.passed_over_ips = passed_over);
    }
}

fn warn_of_routes(kube: &Output<KubeStatus>, choice: &Choice) {
    let warnings = choice.warnings.join("; ");
    status::note("routes", &warnings);
    kube.modify(|kube| kube.route_warnings = warnings);
}
