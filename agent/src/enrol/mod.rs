//! Gets the host admitted, and keeps kubelet's credentials fresh. It never gives up.
//!
//! There are two back ends. Where a site has both, `billet serve` gives the credentials, and kOps gives its node config
//! and stands in while the host has nothing else to run by.

mod claim;
mod group_config;
mod kops;
mod native;
mod news;

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::Result;
use billet_api::config::{ENROL_PORT, Endpoint, Enrol};
use billet_api::identity::PublicKey;
use billet_api::statement::Statement;
use tokio::time::sleep;

use self::group_config::GroupConfig;
use self::native::Link;
use super::credentials::Enrolment;
use super::health::Standing;
use super::status::{self, Phase};
use super::{Node, provision, publish, update};
use crate::files;

const PART: &str = "enrolment";
/// A server that has news without end gets no more calls than this allows.
const LEAST_PAUSE: Duration = Duration::from_millis(250);

/// How a round ended, which sets the pause before the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Round {
    Current,
    /// It waits in a pool.
    Free,
    AwaitingReview,
    TurnedDown,
    Failed,
}

/// `streak` counts the rounds before this one that ended alike.
fn pause(round: Round, streak: u32, jitter: u8) -> Duration {
    let seconds = match round {
        Round::Current | Round::Free => 60,
        // Someone is likely to be watching in the first minutes.
        Round::AwaitingReview => (2 + streak / 60).min(10),
        Round::TurnedDown => (5 + streak).min(30),
        Round::Failed => 2_u32.saturating_pow(streak).min(30),
    };
    // From 80 to 100 %, so that a rack that was switched on together drifts apart.
    Duration::from_secs(seconds.into()) * (1024 + u32::from(jitter)) / 1280
}

/// Whether a connection of this `age` can serve for the next round, which spares the handshake that is most of what an
/// idle host does. It is given up before the server would end it, and by each host at another time.
fn is_worth_keeping(round: Round, is_busy: bool, age: Duration, jitter: u8) -> bool {
    [Round::Current, Round::Free].contains(&round) && !is_busy && age.as_secs() < 600 + u64::from(jitter)
}

/// Whom to call and whom to believe. Once keys are latched, they count whatever the config says.
fn trusted(config: &Enrol, enrolment: Option<&Enrolment>) -> Enrol {
    let mut trust = config.clone();
    if let Some(held) = enrolment.filter(|held| !held.server_keys.is_empty()) {
        trust.server_keys.clone_from(&held.server_keys);
        if trust.servers.is_empty() {
            trust.servers.clone_from(&held.servers);
        }
    }
    enrolment.inspect(|held| held.put_own_first(&mut trust.servers, ENROL_PORT));
    trust
}

pub fn servers(node: &Node) -> Vec<Endpoint> {
    trusted(&node.site_config.borrow().enrol, node.enrolment.borrow().as_ref()).servers
}

pub fn server_keys(node: &Node) -> Vec<PublicKey> {
    trusted(&node.site_config.borrow().enrol, node.enrolment.borrow().as_ref()).server_keys
}

/// Whether it holds credentials that it may run kubelet by.
fn is_enrolled(node: &Node) -> bool {
    node.enrolment.borrow().as_ref().is_some_and(|held| !held.more.revoked)
}

/// The end of a line on the console, if the record can be had.
fn record_hint(node: &Node) -> String {
    publish::url(node).map(|url| format!("; the record is at {url}")).unwrap_or_default()
}

/// Whether it may be the host that is to run the first server.
fn awaits_init(node: &Node) -> bool {
    let has_operator = !node.site_config.borrow().cluster.operator_keys.is_empty();
    node.boot.release.control_plane && has_operator && node.enrolment.borrow().is_none()
}

/// For the diagnosis.
fn standing(node: &Node, round: Round, is_linked: bool) -> Standing {
    let name = node.enrolment.borrow().as_ref().map(|held| held.name.to_string());
    let has_kops = node.site_config.borrow().kops.cluster.is_some();
    let has_only_kops = has_kops && servers(node).is_empty();
    let said = status::message(if has_only_kops { kops::PART } else { PART });
    match round {
        Round::AwaitingReview => Standing::Pending,
        Round::Free => Standing::Free,
        Round::TurnedDown => Standing::Refused(said),
        Round::Failed if !is_linked && awaits_init(node) => Standing::NoCluster,
        Round::Failed if !is_linked => Standing::Unanswered(said),
        Round::Current if !is_linked && !has_kops => Standing::NoServer,
        _ => Standing::Approved(name.unwrap_or_else(|| super::manage::name(node))),
    }
}

pub async fn run(node: &Node) -> Result<Infallible> {
    let group_config = GroupConfig::default();
    tokio::select! {
        failed = call_in_rounds(node, &group_config) => failed,
        failed = group_config.fetch(node) => failed,
    }
}

async fn call_in_rounds(node: &Node, group_config: &GroupConfig) -> Result<Infallible> {
    let mut group_config_news = group_config.has_come.subscribe();
    let mut config_news = node.config_news.subscribe();
    let (mut statements, mut node_ips) = (node.statement.subscribe(), node.node_ips.subscribe());
    let (mut last, mut streak, mut kops) = (Round::Current, 0, kops::Backend::default());
    let (mut kept, mut updates, mut news) = (None, node.updates.subscribe(), news::News::default());
    update(&node.kubelet_paused, false);
    if is_enrolled(node) {
        status::enter(Phase::Enrolled);
    }
    loop {
        node_ips.mark_unchanged();
        updates.mark_unchanged();
        config_news.mark_unchanged();
        node.provision.borrow_mut().expire(Instant::now());
        provision::publish(node);
        let statement = statements.borrow_and_update().clone().filter(|_| node.network.borrow().is_online());
        let earliest = tokio::time::Instant::now() + LEAST_PAUSE;
        let (round, link) = match (statement, kept.take()) {
            (Some(statement), kept) => round(node, &statement, kept, &mut kops, group_config).await,
            (None, _) => (Round::Failed, None),
        };
        streak = if round == last { streak + 1 } else { 0 };
        last = round;
        node.standing.replace(standing(node, round, link.is_some()));
        // With the server away, the record can still be reviewed from the ESP or over HTTP.
        if round != Round::Failed || (streak >= 4 && node.network.borrow().is_online()) {
            status::enter(Phase::AwaitingApproval);
        }
        let [jitter] = files::random()?;
        let has_news = round == Round::Current && link.is_some() && node.provision.borrow().is_unreported();
        let is_busy = kops.is_pausing(node) || has_news || node.provision.borrow().is_on_trial();
        // A server that will tell of any change need not be asked for it.
        let expected = if link.is_some() && round != Round::Failed { Round::Current } else { round };
        let keeps = link.as_ref().is_some_and(|link| is_worth_keeping(round, is_busy, link.dialled.elapsed(), jitter));
        let has_link = link.is_some();
        let longest = pause(expected, streak, jitter).min(if is_busy { provision::PACE } else { Duration::MAX });
        tokio::select! {
            // The wait for news has a deadline of its own, and cutting it short would give up the connection.
            () = sleep(longest), if !keeps => {}
            idle = news.wait(node, link, pause(round, streak, jitter), jitter) => {
                kept = idle.filter(|_| keeps);
                tokio::time::sleep_until(earliest).await;
            }
            changed = statements.changed() => changed?,
            changed = node_ips.changed() => changed?,
            changed = group_config_news.changed() => changed?,
            changed = config_news.changed(), if has_link => changed?,
            changed = updates.changed(), if round == Round::Current && has_link => changed?,
        }
    }
}

/// Also returns the connection to `billet serve`, if there is one.
async fn round(
    node: &Node,
    statement: &Statement,
    kept: Option<Link>,
    kops: &mut kops::Backend,
    group_config: &GroupConfig,
) -> (Round, Option<Link>) {
    let trust = trusted(&node.site_config.borrow().enrol, node.enrolment.borrow().as_ref());
    let has_kops = node.site_config.borrow().kops.cluster.is_some();
    if (trust.servers.is_empty() || trust.server_keys.is_empty()) && !has_kops {
        let key = if trust.servers.is_empty() { "servers" } else { "server_keys" };
        status::waiting(PART, format!("no enrol.{key} in the site config yet{}", record_hint(node)));
        return (Round::Current, None);
    }
    // If this fails, a new connection does better, or fails with the cause that is worth showing.
    if let Some(kept) = kept.filter(|kept| trust.servers.contains(&kept.server)) {
        let mut link = None;
        if let Ok(round) = native::visit(node, statement, kept, &trust, group_config, &mut link).await {
            kops.stand_by(node);
            return (round, link);
        }
    }
    // A server that knows the host but cannot serve it, as when its cluster is down, can still bring orders.
    let (mut faults, mut link) = (Vec::new(), None);
    for server in &trust.servers {
        let visit = async {
            let dialled = native::dial(node, server, &trust).await?;
            native::visit(node, statement, dialled, &trust, group_config, &mut link).await
        };
        match visit.await {
            Ok(round) => {
                kops.stand_by(node);
                return (round, link);
            }
            Err(error) => faults.push(format!("{server}: {error:#}")),
        }
    }
    let held = node.enrolment.borrow().clone();
    let is_valid = held.as_ref().map(|held| held.client.issued.not_after > crate::now());
    if !faults.is_empty() && awaits_init(node) {
        status::waiting(PART, "no server answers, as is to be expected before `billet cluster init`");
    } else if !faults.is_empty() && faults.iter().all(|fault| fault.contains("Network unreachable")) {
        // One family often comes before the other. If this lasts, the diagnosis calls it a fault.
        status::waiting(PART, format!("waiting for a route to {}", faults.join("; ")));
    } else if !faults.is_empty() {
        let stakes = match is_valid {
            _ if node.control_plane().is_some() => "",
            Some(true) => "; the node runs on until its certificate expires",
            Some(false) => "; the node's certificate has expired",
            None => "",
        };
        status::problem(PART, format!("{}{stakes}", faults.join("; ")));
    }
    // kOps knows nothing of claims, so it could start one claim's kubelet on another's DATA.
    let has_claim = held.as_ref().is_some_and(|held| held.more.claim.is_some());
    let runs_natively = held.is_some_and(|held| !held.more.from_kops && is_valid == Some(true));
    match has_kops && !runs_natively && !has_claim {
        true => match kops.enrol(node, statement, &trust).await {
            Round::Current if !faults.is_empty() => (Round::Failed, link),
            round => (round, None),
        },
        false => (Round::Failed, link),
    }
}

pub fn store(node: &Node, enrolment: Enrolment) {
    let enrolment = enrolment.after(node.enrolment.borrow().as_ref(), crate::now());
    node.state.remember(&enrolment);
    update(&node.enrolment, Some(enrolment));
}

#[cfg(test)]
mod tests {
    use billet_api::identity::SecretKey;

    use super::super::credentials::tests::enrolment;
    use super::*;

    #[test]
    fn pauses_grow_but_stay_short() {
        let seconds = |round, streak| pause(round, streak, u8::MAX).as_secs_f32().round();
        assert_eq!(
            [0, 1, 4, 5, u32::MAX - 9].map(|streak| seconds(Round::Failed, streak)),
            [1.0, 2.0, 16.0, 30.0, 30.0]
        );
        assert_eq!([0, 60, u32::MAX].map(|streak| seconds(Round::AwaitingReview, streak)), [2.0, 3.0, 10.0]);
        assert_eq!(pause(Round::Current, 0, 0), Duration::from_secs(48));
    }

    #[test]
    fn only_a_settled_host_keeps_its_connection_and_never_until_the_server_ends_it() {
        let keeps = |round, is_busy, age, jitter| is_worth_keeping(round, is_busy, Duration::from_secs(age), jitter);
        assert!(keeps(Round::Current, false, 599, 0));
        assert!(!keeps(Round::Current, false, 600, 0) && keeps(Round::Current, false, 600, 1));
        assert!(!keeps(Round::Current, false, 1200 - 3 * billet_api::message::HOLD, u8::MAX));
        // Only a new connection proves a config that is on trial.
        assert!(!keeps(Round::Current, true, 0, 0));
        for round in [Round::AwaitingReview, Round::TurnedDown, Round::Failed] {
            assert!(!keeps(round, false, 0, 0));
        }
    }

    #[test]
    fn after_enrolment_the_config_can_move_the_server_but_not_replace_its_key() {
        let enrol = |n: u8| Enrol {
            servers: vec![format!("https://192.0.2.{n}").parse().unwrap()],
            server_keys: vec![SecretKey::for_server(&[n; 32]).public()],
        };
        let Enrol { servers, server_keys } = enrol(1);
        let held = Enrolment { server_keys, servers, ..enrolment(0, &[]) };
        assert_eq!(trusted(&enrol(2), None), enrol(2));
        assert_eq!(trusted(&enrol(2), Some(&enrolment(0, &[]))), enrol(2));
        assert_eq!(trusted(&enrol(2), Some(&held)), Enrol { servers: enrol(2).servers, ..enrol(1) });
        assert_eq!(trusted(&Enrol::default(), Some(&held)), enrol(1));
    }
}
