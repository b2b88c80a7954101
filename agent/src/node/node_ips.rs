//! Settles on the node IPs, once the cluster's ranges are known and the choice has stood long enough.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::Result;
use billet_api::node_ip::{self, Choice};

use super::state::NodeIps;
use super::{Node, status, update};

pub async fn run(node: &Node) -> Result<Infallible> {
    let (mut network, mut enrolment) = (node.network.subscribe(), node.enrolment.subscribe());
    let mut previous = node.state.recall::<NodeIps>().ips;
    // The wait runs before enrolment too, so a host that is approved later does not start it then.
    let (mut candidate, mut since) = (Vec::new(), Instant::now());
    loop {
        let enrolled = enrolment.borrow_and_update().is_some();
        let choice = node_ip::choose(&node.config(), &network.borrow_and_update().network, &previous);
        if choice.ips() != candidate {
            (candidate, since) = (choice.ips(), Instant::now());
        }
        let left = choice.patience().map(|patience| patience.saturating_sub(since.elapsed()));
        if enrolled && left == Some(Duration::ZERO) {
            // Once chosen, every address "was chosen before"; the first reason is the one worth reading.
            if *node.node_ips.borrow() != candidate || !choice.lost.is_empty() {
                report(&choice, true);
            } else if choice.picks.iter().all(|pick| pick.ip.is_some()) {
                status::clear("node-ip");
            }
            previous.clone_from(&candidate);
            node.state.remember(&NodeIps { ips: candidate.clone() });
            update(&node.node_ips, candidate.clone());
        } else if enrolled && (candidate.is_empty() || *node.node_ips.borrow() != candidate) {
            report(&choice, false);
        }
        tokio::select! {
            changed = network.changed() => changed?,
            changed = enrolment.changed() => changed?,
            () = tokio::time::sleep(left.unwrap_or_default()), if left.is_some_and(|left| !left.is_zero()) => {}
        }
    }
}

fn report(choice: &Choice, settled: bool) {
    // Where a family has no address at all, its own reason says enough.
    let replaced = choice.lost.iter().filter(|lost| choice.ips().iter().any(|ip| ip.is_ipv4() == lost.is_ipv4()));
    let lost = replaced.map(|ip| format!("the earlier {ip} is not usable"));
    let reasons = choice.picks.iter().map(|pick| pick.reason.clone()).chain(lost).collect::<Vec<String>>().join("; ");
    if !settled {
        status::waiting("node-ip", format!("waiting: {reasons}"));
    } else if choice.required && choice.picks.iter().any(|pick| pick.ip.is_none()) {
        status::problem("node-ip", format!("single-stack until the other family comes: {reasons}"));
    } else {
        status::fine("node-ip", reasons);
    }
}
