//! Enrols through kops-controller.
//!
//! It refuses a host whose Node is Ready. So what it gives is kept on STATE, and to renew, kubelet is stopped until the
//! cluster has noticed. Pods run on meanwhile.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use billet_api::config::{Certificates, Enrol};
use billet_api::message::ClusterInfo;
use billet_api::message::Credential;
use billet_api::name::HostName;
use billet_api::statement::Statement;
use billet_wire::LinkError;
use billet_wire::kops::{Controller, KUBE_PROXY, KUBELET, KUBELET_SERVER, MAX_SKEW};

use super::{Round, store};
use crate::node::credentials::{Enrolment, More};
use crate::node::state::KopsConfig;
use crate::node::status::{self, Phase};
use crate::node::{Node, provision, publish, update};

const PART: &str = "kops";
/// A Node stops being Ready after 50 s of silence, and its pods are evicted 300 s after that.
const LONGEST_PAUSE: Duration = Duration::from_secs(150);
/// How long a call on `billet serve` may be kept waiting, which ends a connection that is idle for 20 s.
const ASIDE: Duration = Duration::from_secs(10);
const BETWEEN_PAUSES: Duration = Duration::from_secs(6 * 3600);

#[derive(Default)]
pub struct Backend {
    /// Whether this child has had its answer, or has seen that the Node stays Ready without it.
    configured: bool,
    first_conflict: Option<Instant>,
    /// When kubelet was last stopped for a renewal.
    paused_at: Option<Instant>,
    /// Counts through the addresses, so that one that hangs is not the first again.
    next_address: usize,
    /// How far the host's clock is ahead of the controller's, in seconds.
    skew: Option<i128>,
}

/// What an answer means, as a line for the console and as the pace at which to ask again.
fn explain(status: u16, said: &str, name: &HostName, skew: Option<i128>) -> (Round, String) {
    match (status, skew.filter(|skew| skew.unsigned_abs() > MAX_SKEW.into())) {
        (403, Some(skew)) => (
            Round::Failed,
            format!(
                "the clock is {skew:+} s from the controller's, and at most {MAX_SKEW} s is allowed; check both machines' NTP"
            ),
        ),
        (403, None) => (
            Round::AwaitingReview,
            format!(
                "waiting for a Host named {name} with this key and an instance group; if there is one, kops-controller \
                 lacks the right to read it (`billet install --kops`){}",
                if skew.is_some() { "; the clock is right" } else { ", or the clock is over 5 minutes out" }
            ),
        ),
        (409, _) => (
            Round::AwaitingReview,
            format!(
                "the Node {name} is Ready; that ends within a minute if it is this machine's, and never if it is another's"
            ),
        ),
        (400, _) => (
            Round::TurnedDown,
            format!(
                "it says {said:?}; the Host's instance group may not exist, kube-proxy may be off in kOps but not in \
                 cluster.kube_proxy, or the cluster's cloud may demand a callback"
            ),
        ),
        (500.., _) => (Round::Failed, format!("it says {said:?}; it may be unable to reach the API server")),
        _ => (Round::Failed, format!("it says {said:?}; is this kops-controller?")),
    }
}

impl Backend {
    /// Whether kubelet is stopped for a renewal. Past the deadline it is started again.
    pub fn is_pausing(&self, node: &Node) -> bool {
        let is_pausing = *node.kubelet_paused.borrow() && self.paused_at.is_some_and(|at| at.elapsed() < LONGEST_PAUSE);
        update(&node.kubelet_paused, is_pausing);
        is_pausing
    }

    /// For a host that `billet serve` admits: only the node config, once for each start of the agent.
    pub async fn configure(&mut self, node: &Node, name: &HostName, given: Option<&Certificates>) {
        update(&node.kubelet_paused, false);
        if !self.configured && node.site_config.borrow().kops.cluster.is_some() {
            let late = |_| Err(anyhow!("kops-controller gave no node config within {} s", ASIDE.as_secs()));
            let outcome = tokio::time::timeout(ASIDE, self.call(node, name, given, false)).await.unwrap_or_else(late);
            self.conclude(node, name, outcome.map(drop), false);
        }
    }

    pub async fn enrol(&mut self, node: &Node, statement: &Statement, trust: &Enrol) -> Round {
        let held = node.enrolment.borrow().clone().filter(|held| !held.more.revoked);
        let name = held.as_ref().map_or(&statement.name, |held| &held.name);
        let is_due =
            !held.as_ref().is_some_and(|held| held.more.from_kops && held.client.issued.is_fresh(crate::now()));
        // The clock may have been put right since the pause began.
        if !is_due {
            update(&node.kubelet_paused, false);
        }
        if self.configured && !is_due {
            return Round::Current;
        }
        // New certificates are taken whenever they can be had, so a boot mends any that no longer fit the cluster.
        let outcome = self.call(node, name, None, true).await.map(|credentials| {
            let mut credentials = credentials.into_iter();
            let Some(client) = credentials.next() else { return };
            let given = held.as_ref().map(|held| held.cluster.clone()).unwrap_or_default();
            let (serving, proxy, Enrol { servers, server_keys }) =
                (credentials.next(), credentials.next(), trust.clone());
            let cluster = ClusterInfo { api_server: node.site_config.borrow().kops.api_server(), ..given };
            let more = More { from_kops: true, proxy, ..More::default() };
            store(node, Enrolment { name: name.clone(), server_keys, servers, cluster, client, serving, more });
            update(&node.kubelet_paused, false);
            status::clear(super::PART);
            status::enter(Phase::Enrolled);
        });
        self.conclude(node, name, outcome, is_due)
    }

    fn conclude(&mut self, node: &Node, name: &HostName, outcome: Result<()>, is_due: bool) -> Round {
        let error = match outcome.map_err(anyhow::Error::downcast::<LinkError>) {
            Ok(()) => {
                self.configured = true;
                status::fine(PART, format!("joined as {name}"));
                return Round::Current;
            }
            Err(Ok(LinkError::Refused { status: 409, .. })) if !is_due => {
                self.configured = self.first_conflict.get_or_insert_with(Instant::now).elapsed() > LONGEST_PAUSE;
                status::fine(PART, "409: the Node is still Ready, so the host goes by what it has stored");
                return Round::Current;
            }
            Err(error) => error,
        };
        let (round, line) = match &error {
            Ok(LinkError::Refused { status, cause }) => {
                let (round, meaning) = explain(*status, cause, name, self.skew);
                (round, format!("{status}: {meaning}"))
            }
            Ok(error) => (Round::Failed, error.to_string()),
            Err(error) => (Round::Failed, format!("{error:#}")),
        };
        let is_enrolled = node.enrolment.borrow().as_ref().is_some_and(|held| !held.more.revoked);
        // Only a 409 shows that all else is in order, and so that stopping kubelet will help.
        if is_enrolled && matches!(error, Ok(LinkError::Refused { status: 409, .. })) {
            if self.paused_at.is_none_or(|at| at.elapsed() > BETWEEN_PAUSES) {
                self.paused_at = Some(Instant::now());
                update(&node.kubelet_paused, true);
            }
            if self.is_pausing(node) {
                status::waiting(PART, "409: renewing; kubelet is stopped until the Node is not Ready, and pods run on");
                return round;
            }
        }
        if round == Round::AwaitingReview && !is_enrolled {
            status::waiting(PART, format!("{line}; the record is at {}", publish::url(node).unwrap_or_default()));
            return round;
        }
        status::problem(PART, line);
        if round == Round::AwaitingReview { Round::TurnedDown } else { round }
    }

    /// Tries each address until one gives an answer that another would give too.
    async fn call(
        &mut self,
        node: &Node,
        name: &HostName,
        given: Option<&Certificates>,
        certify: bool,
    ) -> Result<Vec<Credential>> {
        let config = node.config();
        let server = config.kops.controller().context("kops.cluster is not set")?;
        let ca = Certificates::join(&[config.cluster.ca.as_ref(), given], &[]);
        let ca = ca.context("cluster.ca is not set, so kops-controller cannot be trusted")?;
        let count = config.kops.addresses.len().max(1);
        let (mut faults, mut refusal) = (Vec::new(), None);
        for _ in 0..count {
            let place = self.next_address % count;
            let address = config.kops.addresses.get(place).copied();
            self.next_address = place + 1;
            let attempt = async {
                let mut controller = Controller::connect(&server, address, &ca, &node.key, name).await?;
                self.converse(node, &mut controller, certify).await
            };
            match attempt.await {
                Err(error @ LinkError::Refused { status: 500.., .. }) => refusal = Some(error),
                Err(LinkError::Unreachable(cause)) => {
                    faults
                        .push(format!("{}: {cause}", address.map_or_else(|| server.to_string(), |ip| ip.to_string())));
                }
                result => {
                    self.next_address = place;
                    return Ok(result?);
                }
            }
        }
        match refusal {
            Some(error) => Err(error.into()),
            None => bail!("cannot reach kops-controller at {}", faults.join("; ")),
        }
    }

    async fn converse(
        &mut self,
        node: &Node,
        controller: &mut Controller,
        certify: bool,
    ) -> Result<Vec<Credential>, LinkError> {
        let mut answer = controller.config(crate::now()).await;
        if controller.time.is_some_and(|time| node.clock.heard(time, "kops-controller")) && answer.is_err() {
            answer = controller.config(crate::now()).await;
        }
        self.skew = controller.time.map(|time| i128::from(crate::now()) - i128::from(time));
        let offered = answer?;
        status::note("left out of kOps's config", &offered.omissions.join(", "));
        node.state.remember(&KopsConfig { provision: offered.clone() });
        node.provision.borrow_mut().set_kops(offered);
        provision::publish(node);
        let cluster = node.config().cluster;
        if !certify {
            return Ok(Vec::new());
        }
        let kinds = [KUBELET, KUBELET_SERVER].into_iter().chain(cluster.runs_kube_proxy().then_some(KUBE_PROXY));
        let issued = controller.certificates(&kinds.collect::<Vec<&str>>(), crate::now()).await?;
        Ok(issued.into_iter().map(|(issued, key)| Credential { issued, key, ips: Vec::new() }).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_refusal_has_its_own_pace_and_its_likely_causes() {
        for (status, skew, round, cause) in [
            (403, Some(1), Round::AwaitingReview, "a Host named a with this key and an instance group"),
            (403, Some(300), Round::AwaitingReview, "the clock is right"),
            (403, None, Round::AwaitingReview, "or the clock is over 5 minutes out"),
            (403, Some(-301), Round::Failed, "the clock is -301 s from the controller's"),
            (409, Some(0), Round::AwaitingReview, "the Node a is Ready"),
            (400, Some(0), Round::TurnedDown, "\"why\"; the Host's instance group may not exist"),
            (500, Some(900), Round::Failed, "unable to reach the API server"),
            (404, None, Round::Failed, "is this kops-controller?"),
        ] {
            let (pace, line) = explain(status, "why", &"a".parse().unwrap(), skew);
            assert!(pace == round && line.contains(cause), "{pace:?} {line}");
        }
    }
}
