//! Gets the host admitted, and keeps kubelet's credentials fresh. It never gives up.
//!
//! There are two back ends. Where a site has both, `billet serve` gives the credentials, and kOps gives its node config
//! and stands in while the host has nothing else to run by. A control-plane host gets its credentials from its own
//! manager.

mod attest;
mod claim;
pub mod control_plane;
mod group_config;
mod kops;
mod long_poll;
mod native;
mod pace;
mod session;
#[cfg(test)]
mod tests;
mod turn;

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use billet_api::config::Enrol;
use billet_api::identity::statement::Statement;
use billet_api::ops::Level;
use billet_sys::files;
use billet_wire::ConnectError;
use tokio::time::{Instant, sleep, timeout};

use self::group_config::GroupConfig;
use self::long_poll::LongPoll;
use self::native::Link;
use self::pace::{Round, is_worth_keeping, pause};
pub use self::session::{CredentialStore, Session};
use crate::model::clock::now;
use crate::model::config::{ConfigStatus, TRIAL_PACE};
use crate::model::kube::Hold;
use crate::model::link::Standing;
use crate::model::network;
use crate::model::status::{self, Phase};

/// A server that has news without end gets no more calls than this allows.
const LEAST_PAUSE: Duration = Duration::from_millis(250);
/// How long a call is put off for a statement that has the ports as they now are.
const SIGNING_PATIENCE: Duration = Duration::from_secs(5);

struct Outcome {
    round: Round,
    /// The connection to `billet serve`, if there is one.
    link: Option<Link>,
    /// Whether a server has shown a key that the host does not trust.
    is_key_unknown: bool,
}

impl Outcome {
    fn new(round: Round, link: Option<Link>) -> Self {
        Self { round, link, is_key_unknown: false }
    }
}

/// Whether it may be the host that is to run the first server.
fn awaits_init(session: &Session) -> bool {
    let has_operator = !session.config.get().config.cluster.operator_keys.is_empty();
    session.boot.release.control_plane && has_operator && session.credentials.held().is_none()
}

fn standing(session: &Session, outcome: &Outcome) -> Standing {
    let is_linked = outcome.link.is_some();
    let cause = if session.has_kops() && session.trusted_servers().servers.is_empty() {
        session.link.get().kops_outcome.clone()
    } else {
        session.native_outcome.borrow().clone()
    };
    match outcome.round {
        Round::AwaitingReview => Standing::Pending,
        Round::Free => Standing::Free,
        Round::TurnedDown => Standing::Refused(cause),
        Round::Failed if !is_linked && awaits_init(session) => Standing::NoCluster,
        Round::Failed if !is_linked && outcome.is_key_unknown => Standing::UnknownKey(cause),
        Round::Failed if !is_linked => Standing::Unanswered(cause),
        Round::Current if !is_linked && !session.has_kops() => Standing::NoServer,
        Round::Current | Round::Failed => {
            let proposed = Option::as_ref(&session.statement.get()).map(|statement| statement.name.clone());
            let name = session.credentials.held().map(|held| held.name).or(proposed);
            Standing::Approved(name.map(|name| name.to_string()).unwrap_or_default())
        }
    }
}

pub async fn run(session: &Session) -> Result<Infallible> {
    let group_config = GroupConfig::default();
    tokio::select! {
        failed = call_in_rounds(session, &group_config) => failed,
        failed = group_config.fetch(session) => failed,
    }
}

async fn call_in_rounds(session: &Session, group_config: &GroupConfig) -> Result<Infallible> {
    let mut has_group_config = group_config.has_come.input();
    let mut statements = session.statement.clone();
    let mut node_ips = session.node_ips.clone();
    let mut reports = session.update_report.clone();
    let mut problems = session.problem.clone();
    let mut kops = kops::Backend::default();
    let mut long_poll = LongPoll::default();
    let mut last = Round::Current;
    let mut streak = 0;
    let mut kept = None;
    session.kubelet_holds.set(Hold::KopsRenewal, false);
    if session.credentials.is_enrolled() {
        status::enter(Phase::Enrolled);
    }
    loop {
        // A host may be approved on the first record that the server sees, so that must list its ports.
        let is_current = |statement: &Option<Statement>| {
            statement.as_ref().is_some_and(|statement| statement.facts.nics == session.network.get().nics)
        };
        let _ = timeout(SIGNING_PATIENCE, statements.wait_for(is_current)).await;
        node_ips.mark_seen();
        reports.mark_seen();
        problems.mark_seen();
        let earliest = Instant::now() + LEAST_PAUSE;
        let outcome = match (&*statements.latest(), kept.take()) {
            (Some(statement), kept) if session.network.get().is_online() => {
                round(session, statement, kept, &mut kops, group_config).await
            }
            _ => Outcome::new(Round::Failed, None),
        };
        let standing = standing(session, &outcome);
        session.link.modify(|link| link.standing = standing);
        let Outcome { round, link, .. } = outcome;
        streak = if round == last { streak + 1 } else { 0 };
        last = round;
        // With the server away, the record can still be reviewed from the ESP or over HTTP.
        if round != Round::Failed || (streak >= 4 && session.network.get().is_online()) {
            status::enter(Phase::AwaitingApproval);
        }
        let [jitter] = files::random()?;
        let has_link = link.is_some();
        let config = session.config_status.get();
        let has_news = round == Round::Current && has_link && config.is_unreported;
        let is_changing = has_link && session.turn.get().needs_calls();
        let is_busy = kops.is_pausing(session) || has_news || is_changing || config.needs_calls;
        // A server that will tell of any change need not be asked for it.
        let expected = if has_link && round != Round::Failed { Round::Current } else { round };
        let keeps = link.as_ref().is_some_and(|link| is_worth_keeping(round, is_busy, link.dialled.elapsed(), jitter));
        let longest = pause(expected, streak, jitter).min(if is_busy { TRIAL_PACE } else { Duration::MAX });
        let is_config_news = |now: &ConfigStatus| now.report != config.report || now.needs_calls != config.needs_calls;
        tokio::select! {
            // The wait for news has a deadline of its own, and cutting it short would give up the connection.
            () = sleep(longest), if !keeps => {}
            idle = long_poll.wait(session, link, pause(round, streak, jitter), jitter) => {
                kept = idle.filter(|_| keeps);
                tokio::time::sleep_until(earliest).await;
            }
            () = statements.changed() => {}
            () = node_ips.changed() => {}
            () = has_group_config.changed() => {}
            _ = session.config_status.wait_for(is_config_news), if has_link => {}
            () = reports.changed(), if round == Round::Current && has_link => {}
            () = problems.changed(), if round == Round::Current && has_link => {}
        }
    }
}

async fn round(
    session: &Session,
    statement: &Statement,
    kept: Option<Link>,
    kops: &mut kops::Backend,
    group_config: &GroupConfig,
) -> Outcome {
    let trust = session.trusted_servers();
    if (trust.servers.is_empty() || trust.server_keys.is_empty()) && !session.has_kops() {
        let key = if trust.servers.is_empty() { "servers" } else { "server_keys" };
        session.tell(Level::Waiting, format!("no enrol.{key} in the site config yet{}", session.record_hint()));
        return Outcome::new(Round::Current, None);
    }
    let calls = tokio::select! {
        calls = call_servers(session, statement, kept, &trust, group_config) => calls,
        // A call from that address would run into its deadline, and use up the time of a config's trial.
        () = network::loses_address(&session.network) => {
            call_servers(session, statement, None, &trust, group_config).await
        }
    };
    let Calls { round, link, faults } = calls;
    if let Some(round) = round {
        kops.stand_by(session);
        return Outcome::new(round, link);
    }
    let held = session.credentials.held();
    let is_valid = held.as_ref().map(|held| held.client.issued.not_after > now());
    tell_faults(session, &faults, is_valid);
    let is_key_unknown = faults.iter().any(|fault| matches!(fault.downcast_ref(), Some(ConnectError::UnknownKey(_))));
    // kOps knows nothing of claims, so it could start one claim's kubelet on another's DATA.
    let has_claim = held.as_ref().is_some_and(|held| held.claim.is_some());
    let runs_natively = held.is_some_and(|held| !held.from_kops && is_valid == Some(true));
    if !session.has_kops() || runs_natively || has_claim {
        return Outcome { round: Round::Failed, link, is_key_unknown };
    }
    match kops.enrol(session, statement, &trust).await {
        Round::Current if !faults.is_empty() => Outcome { round: Round::Failed, link, is_key_unknown },
        round => Outcome { round, link: None, is_key_unknown },
    }
}

struct Calls {
    /// `None` if no server has seen the round through.
    round: Option<Round>,
    /// A server that knows the host but cannot serve it, as when its cluster is down, can still bring commands.
    link: Option<Link>,
    faults: Vec<anyhow::Error>,
}

async fn call_servers(
    session: &Session,
    statement: &Statement,
    kept: Option<Link>,
    trust: &Enrol,
    group_config: &GroupConfig,
) -> Calls {
    let mut faults = Vec::new();
    // If this fails, a new connection does better, or fails with the cause that is worth showing.
    if let Some(kept) = kept.filter(|kept| trust.servers.contains(&kept.server)) {
        let mut link = None;
        if let Ok(round) = native::visit(session, statement, kept, trust, group_config, &mut link).await {
            return Calls { round: Some(round), link, faults };
        }
    }
    let mut link = None;
    for server in &trust.servers {
        let visit = async {
            let dialled = native::dial(session, server, trust).await?;
            native::visit(session, statement, dialled, trust, group_config, &mut link).await
        };
        match visit.await {
            Ok(round) => return Calls { round: Some(round), link, faults },
            Err(error) => faults.push(error.context(server.clone())),
        }
    }
    Calls { round: None, link, faults }
}

/// `is_valid` is of the client certificate, if there is one.
fn tell_faults(session: &Session, faults: &[anyhow::Error], is_valid: Option<bool>) {
    if faults.is_empty() {
        return;
    }
    let causes = Vec::from_iter(faults.iter().map(|fault| format!("{fault:#}"))).join("; ");
    if awaits_init(session) {
        session.tell(Level::Waiting, "no server answers, as is to be expected before `billet cluster init`");
    } else if faults.iter().all(|fault| matches!(fault.downcast_ref(), Some(ConnectError::NoRoute(_)))) {
        // One family often comes before the other. If this lasts, the diagnosis calls it a fault.
        session.tell(Level::Waiting, format!("waiting for a route to {causes}"));
    } else {
        let stakes = match is_valid {
            _ if session.credentials.is_control_plane() => "",
            Some(true) => "; the node runs on until its certificate expires",
            Some(false) => "; the node's certificate has expired",
            None => "",
        };
        session.tell(Level::Problem, format!("{causes}{stakes}"));
    }
}
