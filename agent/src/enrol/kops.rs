//! Enrols through kops-controller.
//!
//! It refuses a host whose Node is Ready. So what it gives is kept on STATE, and to renew, kubelet is stopped until the
//! cluster has noticed. Pods run on meanwhile.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use billet_api::config::{Certificates, Enrol, RemoteConfig};
use billet_api::enrol::message::{ClusterInfo, Credential};
use billet_api::identity::statement::Statement;
use billet_api::name::HostName;
use billet_api::ops::Level;
use billet_wire::LinkError;
use billet_wire::kops::{Controller, KUBE_PROXY, KUBELET, KUBELET_SERVER, MAX_SKEW};
use tokio::time::Instant;

use super::pace::Round;
use super::session::{KOPS, NATIVE, Session};
use crate::model::clock::{ServerTime, now};
use crate::model::config::ConfigEvent;
use crate::model::credentials::Enrolment;
use crate::model::kube::Hold;
use crate::model::status::{self, Phase};

const LEFT_OUT: &str = "left out of kOps's config";
/// A Node stops being Ready after 50 s of silence, and its pods are evicted 300 s after that.
const LONGEST_PAUSE: Duration = Duration::from_secs(150);
/// How much longer kubelet may stay stopped for a call that has begun.
const LAST_CALL: Duration = Duration::from_secs(120);
/// After this, the console says that the host is waiting for an answer.
const SLOW: Duration = Duration::from_secs(10);
/// How often the controller is asked for its time while NTP disagrees with it.
const BETWEEN_TIME_CHECKS: Duration = Duration::from_secs(600);
/// The controller's cache of Hosts never fills without that right, and each request waits for it.
const SILENCE: &str = "kops-controller is busy, or lacks the right to watch Hosts (`billet install --kops`)";
const BETWEEN_PAUSES: Duration = Duration::from_secs(6 * 3600);

#[derive(Default)]
pub struct Backend {
    /// Whether this child has had its answer, or has seen that the Node stays Ready without it.
    configured: bool,
    first_conflict: Option<Instant>,
    asked_at: Option<Instant>,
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
                "waiting for a Host named {name} with this key and an instance group{}",
                if skew.is_some() { "; the clock is right" } else { ", or the clock is over 5 minutes out" }
            ),
        ),
        (409, _) => (
            Round::AwaitingReview,
            format!(
                "the Node {name} is Ready; that ends within a minute if it is this machine's, and never if it is another's"
            ),
        ),
        (400, _) => {
            let cause = if said.starts_with("failed to build node config") {
                "the Host's instance group may not exist, or kops-controller may be unable to reach its state store or \
                 the host of its assets; its log says which"
            } else if said.starts_with("callback failed") {
                "the cluster's cloud demands a callback, which a Host cannot answer"
            } else if said.starts_with("failed to issue \"kube-proxy\"") {
                "kube-proxy may be off in kOps but not in cluster.kube_proxy"
            } else {
                "kops-controller's log says why"
            };
            (Round::TurnedDown, format!("it says {said:?}; {cause}"))
        }
        (500.., _) => (Round::Failed, format!("it says {said:?}; it may be unable to reach the API server")),
        _ => (Round::Failed, format!("it says {said:?}; is this kops-controller?")),
    }
}

/// Whether the host may go on to its certificates although kops-controller has refused it a node config.
fn can_do_without_config(error: &LinkError, has_stored: bool, is_enrolled: bool) -> bool {
    matches!(error, LinkError::Refused { status: 400, .. }) && has_stored && is_enrolled
}

fn has_stored_config(session: &Session) -> bool {
    session.config_status.get().has_kops_config
}

impl Backend {
    pub fn is_configured(&self) -> bool {
        self.configured
    }

    /// `billet serve` has answered, so kOps need no longer stand in for it.
    pub fn stand_by(&mut self, session: &Session) {
        if self.asked_at.take().is_some() {
            session.kubelet_holds.set(Hold::KopsRenewal, false);
            status::clear(KOPS);
        }
    }

    /// Whether kubelet is stopped for a renewal. Past the deadline it is started again.
    pub fn is_pausing(&self, session: &Session) -> bool {
        let is_pausing = session.kubelet_holds.has(Hold::KopsRenewal)
            && self.paused_at.is_some_and(|at| at.elapsed() < LONGEST_PAUSE);
        session.kubelet_holds.set(Hold::KopsRenewal, is_pausing);
        is_pausing
    }

    /// For a host that `billet serve` admits: only the node config.
    pub async fn configure(&mut self, session: &Session, name: &HostName, given: Option<&Certificates>) -> Round {
        let outcome = self.call(session, name, given, false).await.map(drop);
        let is_conflict =
            |error: &anyhow::Error| matches!(error.downcast_ref(), Some(LinkError::Refused { status: 409, .. }));
        if outcome.as_ref().is_err_and(is_conflict) && session.credentials.is_enrolled() && !has_stored_config(session)
        {
            let remedy = "drain it, `billet host revoke` it, and approve it again";
            session.tell_of_kops(
                Level::Problem,
                format!("409: the Node is Ready without its instance group's taints and settings; {remedy}"),
            );
            return Round::TurnedDown;
        }
        self.conclude(session, name, outcome, !session.credentials.is_enrolled())
    }

    pub async fn enrol(&mut self, session: &Session, statement: &Statement, trust: &Enrol) -> Round {
        let held = session.credentials.held().filter(|held| !held.revoked);
        let name = held.as_ref().map_or(&statement.name, |held| &held.name);
        let is_due = !held.as_ref().is_some_and(|held| held.from_kops && held.client.issued.is_fresh(now()));
        // The clock may have been put right since the pause began.
        if !is_due {
            session.kubelet_holds.set(Hold::KopsRenewal, false);
        }
        let doubts_time =
            session.clock.get().is_disputed && self.asked_at.is_none_or(|at| at.elapsed() > BETWEEN_TIME_CHECKS);
        if self.configured && !is_due && !doubts_time {
            return Round::Current;
        }
        // New certificates are taken whenever they can be had, so a boot mends any that no longer fit the cluster.
        let left = match self.paused_at.filter(|_| session.kubelet_holds.has(Hold::KopsRenewal)) {
            Some(at) => (LONGEST_PAUSE + LAST_CALL).saturating_sub(at.elapsed()),
            None => Duration::MAX,
        };
        let late = |_| Err(anyhow!("no answer in time for a renewal; {SILENCE}"));
        let outcome = tokio::time::timeout(left, self.call(session, name, None, true)).await.unwrap_or_else(late);
        // Nothing but the record can get a host approved again that has no other server.
        let is_unknown =
            |error: &anyhow::Error| matches!(error.downcast_ref(), Some(LinkError::Refused { status: 403, .. }));
        if trust.servers.is_empty() && outcome.as_ref().is_err_and(is_unknown) {
            session.set_approved(Some(false));
        }
        let outcome = outcome.map(|credentials| {
            let mut credentials = credentials.into_iter();
            let Some(client) = credentials.next() else { return };
            let given = held.as_ref().map(|held| held.cluster.clone()).unwrap_or_default();
            let (serving, proxy, Enrol { servers, server_keys }) =
                (credentials.next(), credentials.next(), trust.clone());
            let cluster = ClusterInfo { api_server: session.config.get().config.kops.api_server(), ..given };
            let enrolment = Enrolment::new(name.clone(), cluster, client);
            session.credentials.store(Enrolment { server_keys, servers, serving, proxy, from_kops: true, ..enrolment });
            session.kubelet_holds.set(Hold::KopsRenewal, false);
            status::clear(NATIVE);
            status::enter(Phase::Enrolled);
        });
        self.conclude(session, name, outcome, is_due)
    }

    fn conclude(&mut self, session: &Session, name: &HostName, outcome: Result<()>, is_due: bool) -> Round {
        let error = match outcome.map_err(anyhow::Error::downcast::<LinkError>) {
            Ok(()) => {
                self.configured = true;
                session.set_approved(Some(true));
                session.tell_of_kops(Level::Fine, format!("joined as {name}"));
                return Round::Current;
            }
            Err(Ok(LinkError::Refused { status: 409, .. })) if !is_due => {
                self.configured |= self.first_conflict.get_or_insert_with(Instant::now).elapsed() > LONGEST_PAUSE;
                session.set_approved(Some(true));
                session
                    .tell_of_kops(Level::Fine, "409: the Node is still Ready, so the host goes by what it has stored");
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
        let is_enrolled = session.credentials.is_enrolled();
        // Only a 409 shows that all else is in order, and so that stopping kubelet will help.
        if is_enrolled && matches!(error, Ok(LinkError::Refused { status: 409, .. })) {
            if self.paused_at.is_none_or(|at| at.elapsed() > BETWEEN_PAUSES) {
                self.paused_at = Some(Instant::now());
                session.kubelet_holds.set(Hold::KopsRenewal, true);
            }
            if self.is_pausing(session) {
                session.tell_of_kops(
                    Level::Waiting,
                    "409: renewing; kubelet is stopped until the Node is not Ready, and pods run on",
                );
                return round;
            }
        }
        if round == Round::AwaitingReview && !is_enrolled {
            session.tell_of_kops(Level::Waiting, line + &session.record_hint());
            return round;
        }
        session.tell_of_kops(Level::Problem, line + &session.record_hint());
        if round == Round::AwaitingReview { Round::TurnedDown } else { round }
    }

    /// Tries each address until one gives an answer that another would give too.
    async fn call(
        &mut self,
        session: &Session,
        name: &HostName,
        given: Option<&Certificates>,
        certify: bool,
    ) -> Result<Vec<Credential>> {
        self.asked_at = Some(Instant::now());
        let config = session.config.get().config.clone();
        let server = config.kops.controller().context("kops.cluster is not set")?;
        let ca = Certificates::join(&[config.cluster.ca.as_ref(), given], &[]);
        let ca = ca.context("cluster.ca is not set, so kops-controller cannot be trusted")?;
        let count = config.kops.addresses.len().max(1);
        let (mut faults, mut refusal) = (Vec::new(), None);
        for _ in 0..count {
            let place = self.next_address % count;
            let address = config.kops.addresses.get(place).copied();
            self.next_address = place + 1;
            let at = address.map_or_else(|| server.to_string(), |ip| ip.to_string());
            let mut controller = match session.signer.connect_to_kops(&server, address, &ca, name).await {
                Ok(controller) => controller,
                Err(error) => {
                    faults.push(format!("{at}: {error}"));
                    continue;
                }
            };
            let mut conversation = Box::pin(self.converse(session, &mut controller, certify));
            let result = match tokio::time::timeout(SLOW, &mut conversation).await {
                Ok(result) => result,
                Err(_) => {
                    session.tell_of_kops(
                        Level::Waiting,
                        format!("no answer from {at} yet; {SILENCE}{}", session.record_hint()),
                    );
                    (&mut conversation).await
                }
            };
            drop(conversation);
            match result.as_ref().err().and_then(anyhow::Error::downcast_ref) {
                Some(LinkError::Refused { status: 500.., .. }) => refusal = result.err(),
                Some(LinkError::Unreachable(cause)) => faults.push(format!("{at}: {cause}; {SILENCE}")),
                _ => {
                    self.next_address = place;
                    return result;
                }
            }
        }
        match refusal {
            Some(error) => Err(error),
            None => bail!("cannot reach kops-controller at {}", faults.join("; ")),
        }
    }

    async fn converse(
        &mut self,
        session: &Session,
        controller: &mut Controller,
        certify: bool,
    ) -> Result<Vec<Credential>> {
        let kubelet = session.boot.release.kubernetes.parse().ok();
        let mut answer = controller.config(kubelet.as_ref(), now()).await;
        let has_moved = match controller.time {
            Some(time) => session.to_clock.ask(ServerTime { time, server: "kops-controller" }).await?,
            None => false,
        };
        if has_moved && answer.is_err() {
            answer = controller.config(kubelet.as_ref(), now()).await;
        }
        self.skew = controller.time.map(|time| i128::from(now()) - i128::from(time));
        match answer {
            Ok(offered) => adopt(session, offered).await?,
            Err(error)
                if certify
                    && can_do_without_config(&error, has_stored_config(session), session.credentials.is_enrolled()) =>
            {
                status::note(LEFT_OUT, "all that is new, since kops-controller cannot build it; its log says why");
            }
            Err(error) => return Err(error.into()),
        }
        let cluster = session.config.get().config.clone().cluster;
        if !certify {
            return Ok(Vec::new());
        }
        let kinds = [KUBELET, KUBELET_SERVER].into_iter().chain(cluster.runs_kube_proxy().then_some(KUBE_PROXY));
        let issued = controller.certificates(&kinds.collect::<Vec<&str>>(), now()).await?;
        Ok(issued.into_iter().map(|(issued, key)| Credential { issued, key, ips: Vec::new() }).collect())
    }
}

/// Fails on a host that would make its Node without the config.
async fn adopt(session: &Session, offered: RemoteConfig) -> Result<()> {
    status::note(LEFT_OUT, &offered.omissions.join(", "));
    session.to_config.ask(ConfigEvent::FromKops(offered.clone())).await?;
    let report = session.config_status.get().report.clone();
    let is_in_force = offered.layers.iter().all(|layer| report.local.contains(layer));
    ensure!(
        is_in_force || session.credentials.is_enrolled(),
        "the host does not join without its instance group's config, which does not fit its own: {}",
        report.fault.unwrap_or_default()
    );
    Ok(())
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
            (400, Some(0), Round::TurnedDown, "\"why\"; kops-controller's log says why"),
            (500, Some(900), Round::Failed, "unable to reach the API server"),
            (404, None, Round::Failed, "is this kops-controller?"),
        ] {
            let (pace, line) = explain(status, "why", &"a".parse().unwrap(), skew);
            assert!(pace == round && line.contains(cause), "{pace:?} {line}");
        }
    }

    #[test]
    fn each_400_of_the_controller_has_its_own_causes() {
        for (said, cause) in [
            ("failed to build node config", "instance group may not exist"),
            ("failed to build node config", "the host of its assets"),
            ("callback failed", "demands a callback"),
            ("failed to issue \"kube-proxy\": key name not enabled", "cluster.kube_proxy"),
        ] {
            let (_, line) = explain(400, said, &"a".parse().unwrap(), None);
            assert!(line.contains(cause), "{line}");
        }
    }

    #[test]
    fn only_a_joined_host_with_a_stored_config_renews_without_a_new_one() {
        let refused = |status| LinkError::Refused { status, cause: String::new() };
        assert!(can_do_without_config(&refused(400), true, true));
        assert!(
            !can_do_without_config(&refused(400), false, true) && !can_do_without_config(&refused(400), true, false)
        );
        assert!(!can_do_without_config(&refused(409), true, true));
    }
}
