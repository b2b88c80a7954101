//! Settles on the node IPs, once the cluster's ranges are known and the choice has stood long enough.

use std::convert::Infallible;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use billet_api::node_ip::{self, Choice};

use super::state::NodeIps;
use super::{Node, status, update};

pub async fn run(node: &Node) -> Result<Infallible> {
    let (mut network, mut enrolment) = (node.network.subscribe(), node.enrolment.subscribe());
    let (mut configs, mut nodes, mut trial) =
        (node.site_config.subscribe(), node.nodes.subscribe(), node.on_trial.subscribe());
    let (mut previous, mut applied) = (node.state.recall::<NodeIps>().ips, node.config().network);
    // The wait runs before enrolment too, so a host that is approved later does not start it then.
    let (mut candidate, mut since, mut reported) = (Vec::new(), Instant::now(), None);
    loop {
        configs.mark_unchanged();
        let (name, config) = (enrolment.borrow_and_update().as_ref().map(|held| held.name.clone()), node.config());
        let view = network.borrow_and_update().clone();
        // Where a cloud controller chooses, the serving certificate must name what it has chosen.
        let own = nodes
            .borrow_and_update()
            .as_ref()
            .zip(name.as_ref())
            .and_then(|(all, name)| all.get(name.as_str()).cloned());
        let given = own
            .filter(|own| config.cluster.cloud_controller && !own.uninitialized)
            .map(|own| own.ips)
            .unwrap_or_default();
        let is_present = |ip: &IpAddr| view.network.addresses.iter().any(|address| address.ip() == *ip);

        let mut left = None;
        // Addresses that new settings are about to take away, or that may be undone, are not worth a start of kubelet.
        if !*trial.borrow_and_update() && view.applied.as_ref() == Some(&config.network) {
            if std::mem::replace(&mut applied, config.network.clone()) != config.network {
                previous.retain(is_present);
            }
            let favoured: Vec<IpAddr> = given.into_iter().filter(is_present).collect();
            let others = previous.iter().filter(|ip| favoured.iter().all(|other| other.is_ipv4() != ip.is_ipv4()));
            let choice = node_ip::choose(
                &config,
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
                    report(&choice, true);
                }
                status::note("routes", &choice.warnings.join("; "));
                previous.clone_from(&candidate);
                node.state.remember(&NodeIps { ips: candidate.clone() });
                update(&node.node_ips, candidate.clone());
            } else if name.is_some() && (candidate.is_empty() || *node.node_ips.borrow() != candidate) {
                report(&choice, false);
                reported = None;
            }
        }
        tokio::select! {
            changed = network.changed() => changed?,
            changed = enrolment.changed() => changed?,
            changed = configs.changed() => changed?,
            changed = nodes.changed() => changed?,
            changed = trial.changed() => changed?,
            () = tokio::time::sleep(left.unwrap_or_default()), if left.is_some_and(|left| !left.is_zero()) => {}
        }
    }
}

fn report(choice: &Choice, settled: bool) {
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
    if !settled {
        return status::waiting("node-ip", format!("waiting: {reasons}"));
    } else if choice.is_short() {
        status::problem("node-ip", format!("single-stack until the other family comes: {reasons}"));
    } else {
        status::fine("node-ip", reasons);
    }
    status::note(
        "not chosen",
        &choice.picks.iter().flat_map(|pick| pick.passed_over.clone()).collect::<Vec<String>>().join("; "),
    );
}
