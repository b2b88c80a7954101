//! Announces the host to its server, and keeps kubelet's credentials fresh. It never gives up.

use std::convert::Infallible;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use billet_api::config::{Endpoint, Enrol};
use billet_api::message::{ClusterInfo, Standing};
use billet_api::name::HostName;
use billet_api::statement::Statement;
use billet_wire::{Client, LinkError, Request};

use super::state::{Credential, Enrolment};
use super::status::{self, Phase};
use super::{Node, clock, provision, publish, update};
use crate::files;

/// How a round ended, which sets the pause before the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Round {
    Current,
    AwaitingReview,
    TurnedDown,
    Failed,
}

/// `streak` counts the rounds before this one that ended alike.
fn pause(round: Round, streak: u32, jitter: u8) -> Duration {
    let seconds = match round {
        Round::Current => 60,
        // Someone is likely to be watching in the first minutes.
        Round::AwaitingReview => (2 + streak / 60).min(10),
        Round::TurnedDown => (5 + streak).min(30),
        Round::Failed => 2_u32.saturating_pow(streak).min(30),
    };
    // From 80 to 100 %, so that a rack that was switched on together drifts apart.
    Duration::from_secs(seconds.into()) * (1024 + u32::from(jitter)) / 1280
}

/// A credential is replaced halfway through its life, or if it is not valid yet, or names other addresses.
fn is_current(credential: &Credential, ips: &[IpAddr], now: u64) -> bool {
    let (from, until) = (credential.issued.not_before, credential.issued.not_after);
    credential.ips == ips && (from..from.midpoint(until)).contains(&now)
}

/// Whom to call and whom to believe. After enrolment the keys are the latched ones, whatever the config says.
fn trusted(config: &Enrol, enrolment: Option<&Enrolment>) -> Enrol {
    let Some(enrolment) = enrolment else { return config.clone() };
    let servers = if config.servers.is_empty() { &enrolment.servers } else { &config.servers };
    Enrol { servers: servers.clone(), server_keys: enrolment.server_keys.clone() }
}

pub async fn run(node: &Node) -> Result<Infallible> {
    let (mut statements, mut node_ips) = (node.statement.subscribe(), node.node_ips.subscribe());
    let (mut last, mut streak) = (Round::Current, 0);
    if node.enrolment.borrow().is_some() {
        status::enter(Phase::Enrolled);
    }
    loop {
        node_ips.mark_unchanged();
        node.provision.borrow_mut().expire(Instant::now());
        provision::publish(node);
        let statement = statements.borrow_and_update().clone().filter(|_| node.network.borrow().is_online());
        let round = match statement {
            Some(statement) => round(node, &statement).await,
            None => Round::Failed,
        };
        streak = if round == last { streak + 1 } else { 0 };
        last = round;
        // With the server away, the record can still be reviewed from the ESP or over HTTP.
        if round != Round::Failed || (streak >= 4 && node.network.borrow().is_online()) {
            status::enter(Phase::AwaitingApproval);
        }
        let [jitter] = files::random()?;
        let has_news = round == Round::Current && node.provision.borrow().is_unreported();
        let limit = if has_news || *node.on_trial.borrow() { provision::PACE } else { Duration::MAX };
        tokio::select! {
            () = tokio::time::sleep(pause(round, streak, jitter).min(limit)) => {}
            changed = statements.changed() => changed?,
            changed = node_ips.changed() => changed?,
        }
    }
}

async fn round(node: &Node, statement: &Statement) -> Round {
    let trust = trusted(&node.site_config.borrow().enrol, node.enrolment.borrow().as_ref());
    if trust.servers.is_empty() || trust.server_keys.is_empty() {
        let key = if trust.servers.is_empty() { "servers" } else { "server_keys" };
        let url = publish::url(node).unwrap_or_default();
        status::waiting("enrolment", format!("no enrol.{key} in the site config yet; the record is at {url}"));
        return Round::Current;
    }
    let mut faults = Vec::new();
    for server in &trust.servers {
        match visit(node, statement, server, &trust).await {
            Ok(round) => return round,
            Err(error) => faults.push(format!("{server}: {error:#}")),
        }
    }
    let stakes = match node.enrolment.borrow().as_ref().map(|held| held.client.issued.not_after > clock::now()) {
        Some(true) => "; the node runs on until its certificate expires",
        Some(false) => "; the node's certificate has expired",
        None => "",
    };
    status::problem("enrolment", format!("{}{stakes}", faults.join("; ")));
    Round::Failed
}

async fn visit(node: &Node, statement: &Statement, server: &Endpoint, trust: &Enrol) -> Result<Round> {
    let dialled = Instant::now();
    let mut client = Client::connect(server, node.key.signing(), &trust.server_keys).await?;
    let welcome = client.announce(statement).await?;
    node.clock.heard_from_server(welcome.time);
    let cause = match welcome.standing {
        Standing::Approved { name, cluster } => {
            fetch_config(node, &mut client, dialled).await?;
            return renew(node, &mut client, name, *cluster, trust).await;
        }
        Standing::Pending if node.enrolment.borrow().is_none() => {
            let (name, url) = (&statement.name, publish::url(node).unwrap_or_default());
            status::waiting("enrolment", format!("waiting for `billet host approve {name}`; the record is at {url}"));
            return Ok(Round::AwaitingReview);
        }
        Standing::Pending => "its Host was deleted, so its certificates will not be renewed".into(),
        Standing::Rejected => "an operator rejected it; `billet host approve` can still admit it".into(),
        Standing::Conflict { cause } => format!("{cause}; approve it with --name or --replace"),
        Standing::Unknown => "the server's answer needs a later release of Billet".into(),
    };
    status::problem("enrolment", format!("this host is refused: {cause}"));
    Ok(Round::TurnedDown)
}

/// This comes before the first credentials, so that a Node is created with the config that is meant for it.
async fn fetch_config(node: &Node, client: &mut Client, dialled: Instant) -> Result<()> {
    let report = node.provision.borrow().report();
    node.provision.borrow_mut().reached(dialled);
    match client.config(&report).await {
        Ok(offered) => node.provision.borrow_mut().offer(offered, report, Instant::now()),
        // A server from before there were HostConfigs.
        Err(LinkError::Refused { status: 404, .. }) => {}
        Err(error @ LinkError::Unreachable(_)) if node.enrolment.borrow().is_none() => return Err(error.into()),
        Err(error) => node.provision.borrow_mut().withheld(error.to_string(), report),
    }
    provision::publish(node);
    Ok(())
}

async fn renew(node: &Node, client: &mut Client, name: HostName, cluster: ClusterInfo, trust: &Enrol) -> Result<Round> {
    // Credentials for another name, or from another cluster, are of no use.
    let held = node.enrolment.borrow().clone().filter(|held| held.name == name && held.cluster.ca == cluster.ca);
    let (old, serving) = held.map_or((None, None), |held| (Some(held.client), held.serving));
    let credential = match old.filter(|old| is_current(old, &[], clock::now())) {
        Some(current) => current,
        None => obtain(client, Request::client(&name)?, Vec::new()).await?,
    };
    let Enrol { servers, server_keys } = trust.clone();
    let mut enrolment = Enrolment { name, server_keys, servers, cluster, client: credential, serving };
    adopt(node, &enrolment);

    let ips = node.node_ips.borrow().clone();
    if !ips.is_empty() && !enrolment.serving.as_ref().is_some_and(|held| is_current(held, &ips, clock::now())) {
        match obtain(client, Request::serving(&enrolment.name, &ips)?, ips).await {
            Ok(serving) => enrolment.serving = Some(serving),
            Err(error) => {
                status::problem("serving certificate", format!("{error:#}; `kubectl logs` and `exec` may fail"));
                return Ok(Round::Failed);
            }
        }
        adopt(node, &enrolment);
    }
    status::clear("serving certificate");
    Ok(Round::Current)
}

async fn obtain(client: &mut Client, request: Request, ips: Vec<IpAddr>) -> Result<Credential> {
    Ok(Credential { issued: client.certificate(&request.message).await?, key: request.key, ips })
}

fn adopt(node: &Node, enrolment: &Enrolment) {
    node.state.remember(enrolment);
    status::fine("enrolment", format!("approved as {}", enrolment.name));
    status::enter(Phase::Enrolled);
    update(&node.enrolment, Some(enrolment.clone()));
}

#[cfg(test)]
mod tests {
    use billet_api::identity::SecretKey;
    use billet_api::message::Issued;

    use super::*;

    fn credential() -> Credential {
        let issued = Issued { certificate: String::new(), not_before: 1000, not_after: 2000, token: None };
        Credential { issued, key: String::new(), ips: Vec::new() }
    }

    #[test]
    fn a_credential_is_replaced_when_half_spent_early_or_for_other_addresses() {
        for (now, current) in [(999, false), (1000, true), (1499, true), (1500, false), (9000, false)] {
            assert_eq!(is_current(&credential(), &[], now), current, "{now}");
        }
        assert!(!is_current(&credential(), &["192.0.2.5".parse().unwrap()], 1000));
    }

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
    fn after_enrolment_the_config_can_move_the_server_but_not_replace_its_key() {
        let enrol = |n: u8| Enrol {
            servers: vec![format!("https://192.0.2.{n}").parse().unwrap()],
            server_keys: vec![SecretKey::for_server(&[n; 32]).public()],
        };
        let Enrol { servers, server_keys } = enrol(1);
        let (name, cluster) = ("a".parse().unwrap(), ClusterInfo::default());
        let held = Enrolment { name, server_keys, servers, cluster, client: credential(), serving: None };
        assert_eq!(trusted(&enrol(2), None), enrol(2));
        assert_eq!(trusted(&enrol(2), Some(&held)), Enrol { servers: enrol(2).servers, ..enrol(1) });
        assert_eq!(trusted(&Enrol::default(), Some(&held)), enrol(1));
    }
}
