//! One call on `billet serve`.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use billet_api::config::{Endpoint, Enrol};
use billet_api::enrol::message::{Announce, ClusterInfo, Credential, Holding, Standing};
use billet_api::identity::statement::Statement;
use billet_api::labels::Taint;
use billet_api::name::HostName;
use billet_api::ops::{Level, Problem, Step};
use billet_api::release::update::Report;
use billet_init::services;
use billet_wire::{Client, LinkError, Request};
use tokio::time::Instant;

use super::attest;
use super::claim::{self, Change};
use super::group_config::GroupConfig;
use super::pace::Round;
use super::session::Session;
use super::turn::Turn;
use crate::model::clock::{ServerTime, now};
use crate::model::config::ConfigEvent;
use crate::model::credentials::Enrolment;
use crate::model::events;
use crate::model::link::Approval;
use crate::model::status::{self, Phase};
use crate::model::volumes::ResetData;

pub struct Link {
    pub client: Client,
    pub server: Endpoint,
    pub dialled: Instant,
}

pub async fn dial(session: &Session, server: &Endpoint, trust: &Enrol) -> Result<Link> {
    let dialled = Instant::now();
    let client = session.signer.connect(server, &trust.server_keys).await?;
    let held = session.credentials.held();
    if let Some(held) = held.filter(|held| held.server_keys != client.trusted()) {
        status::fine("server key", format!("now trusting {}", billet_api::text::list(client.trusted())));
        session.credentials.store(Enrolment { server_keys: client.trusted().into(), ..held });
    }
    Ok(Link { client, server: server.clone(), dialled })
}

fn is_about_the_server(problem: &Problem) -> bool {
    problem.step == Step::Server.name() || problem.step == Step::Approval.name()
}

/// Leaves the connection in `answered`, once the server has answered on it.
pub async fn visit(
    session: &Session,
    statement: &Statement,
    mut link: Link,
    trust: &Enrol,
    group_config: &GroupConfig,
    answered: &mut Option<Link>,
) -> Result<Round> {
    let held_claim = session.credentials.held().as_ref().and_then(|held| held.claim.clone());
    let is_idle = !session.credentials.is_enrolled() && held_claim.is_none();
    let from_server = session.credentials.held().filter(|held| held.control_plane.is_none() && !held.from_kops);
    let authorities = from_server.as_ref().map(|held| held.cluster.authorities());
    let announce = Announce {
        record: statement.signed.clone(),
        update: Option::clone(&session.update_report.get()).map(|report| Report { authorities, ..report }),
        idle: is_idle,
        holding: Some(Holding { claim: held_claim.clone() }),
        // The server knows those better, and they are often over by the time that it can be told.
        problem: Option::clone(&session.problem.get()).filter(|problem| !is_about_the_server(problem)),
        boot: Some(billet_sys::boot_id()),
    };
    let mut welcome = link.client.announce_with(&announce).await?;
    if welcome.attest {
        attest::prove(&mut link.client, statement).await;
        welcome = link.client.announce_with(&announce).await?;
    }
    let held = session.credentials.held();
    let claim_change = claim::change(held_claim.as_deref(), &welcome);
    // A host that reaches the server can be reviewed there, so none that has enrolled needs its record on HTTP again.
    let is_approved =
        matches!(welcome.standing, Standing::Approved { .. } | Standing::Free { .. } | Standing::Untrusted { .. });
    session.set_approved(is_approved.then_some(true));
    session.wanted_release.set(welcome.update);
    session.to_clock.ask(ServerTime { time: welcome.time, server: "the enrolment server" }).await?;
    let is_erased = session.volumes.get().is_erased;
    let Link { client, dialled, .. } = answered.insert(link);
    let cause = match (welcome.standing, &held) {
        _ if statement.facts.is_locked() => "its disk is locked; `billet trust unlock` can open it".into(),
        (Standing::Approved { .. }, _) if is_erased => return Ok(Round::Current),
        _ if is_erased => {
            return services::shut_down(services::POWER_OFF, "it was retired").map(|()| Round::Current);
        }
        _ if let Some(change) = claim_change => match change {
            Change::Released => return release(session).await,
            Change::Missing(awaited) => awaited,
            Change::Reassigned(awaited) => {
                stand_down(session, "the cluster gives this host to another claim")?;
                awaited
            }
        },
        (Standing::Free { name }, _) if is_idle => {
            fetch_config(session, client, *dialled).await?;
            session.tell(Level::Fine, format!("approved as {name}, and free in its pool"));
            return Ok(Round::Free);
        }
        (Standing::Free { .. }, _) => "it was put in a pool while in use; revoke it and approve it again".into(),
        (Standing::Approved { name, cluster, taints, claim }, _) => {
            let approval = Approval { at: Instant::now(), is_outage: welcome.outage };
            session.link.modify(|link| link.last_approval = Some(approval));
            // Both come before the first credentials, so that a Node is created with the config that is meant for it.
            fetch_config(session, client, *dialled).await?;
            if group_config.request(session, &name, cluster.ca.as_ref()) {
                session.tell(
                    Level::Waiting,
                    format!("approved as {name}; waiting for its instance group's config from kOps"),
                );
                return Ok(Round::Current);
            }
            if session.credentials.is_control_plane() {
                session.tell(Level::Fine, format!("approved as {name}"));
                return Ok(Round::Current);
            }
            let is_new = authorities.is_some_and(|taken| taken != cluster.authorities());
            let restarts = from_server.is_some_and(|held| held.cluster.ca != cluster.ca);
            let wait = Duration::from_secs(if restarts { welcome.turn } else { 0 });
            session.turn.set(session.turn.get().next(is_new, wait, Instant::now()));
            if let Turn::At(_) = session.turn.get() {
                return Ok(Round::Current);
            }
            return renew(session, client, name, *cluster, taints, claim, trust).await;
        }
        (Standing::Pending, None) => {
            session.tell(
                Level::Waiting,
                format!("waiting for `billet host approve {}`{}", statement.name, session.record_hint()),
            );
            return Ok(Round::AwaitingReview);
        }
        (Standing::Pending, Some(_)) if session.credentials.is_control_plane() => {
            "it has no Host; `billet cluster init` applies one".into()
        }
        (Standing::Pending, Some(_)) => "its Host was deleted, so its certificates will not be renewed".into(),
        (Standing::Rejected, None) => "an operator rejected it; `billet host approve` can still admit it".into(),
        // To stop could be to stop the only API server by which that can be undone.
        (Standing::Rejected, Some(_)) if session.credentials.is_control_plane() => {
            "it is revoked, but runs on as part of the control plane".into()
        }
        (Standing::Rejected, Some(_)) => {
            stand_down(session, "an operator revoked this host")?;
            "an operator revoked it; `billet host approve` can admit it again".into()
        }
        (Standing::Conflict { cause }, _) => format!("{cause}; approve it with --name, or see `billet host replace`"),
        (Standing::Untrusted { cause }, _) => format!("the site requires attestation, and {cause}"),
        (Standing::Unknown, _) => "the server's answer needs a later release of Billet".into(),
    };
    session.tell(Level::Problem, format!("this host is refused: {cause}"));
    Ok(Round::TurnedDown)
}

/// The cluster will run the host's pods elsewhere. A restart ends them here, and they do not start again.
fn stand_down(session: &Session, cause: &str) -> Result<()> {
    let Some(mut held) = session.credentials.held().filter(|held| !held.revoked) else { return Ok(()) };
    held.revoked = true;
    // If this cannot be stored, a restart would be one of many.
    session.credentials.state.save(&held)?;
    session.credentials.store(held);
    session.tell(Level::Problem, format!("{cause}; restarting, to end its pods"));
    services::shut_down(services::REBOOT, cause)
}

/// Nothing of one claim may reach the next. DATA's reset is ordered first, so that after a power cut this is done
/// again.
async fn release(session: &Session) -> Result<Round> {
    let Some(mut held) = session.credentials.held() else { return Ok(Round::Failed) };
    session.to_storage.ask(ResetData).await??;
    (held.revoked, held.claim, held.serving) = (true, None, None);
    (held.client.key, held.client.issued.token) = (String::new(), None);
    // The components of this boot are not told, so the host says that it is idle only after the next.
    session.credentials.state.save(&held)?;
    session.tell(Level::Fine, "its claim has ended; restarting with an empty DATA");
    services::shut_down(services::REBOOT, "its claim ended").map(|()| Round::Failed)
}

async fn fetch_config(session: &Session, client: &mut Client, dialled: Instant) -> Result<()> {
    session.to_config.ask(ConfigEvent::Reached(dialled)).await?;
    let report = session.config_status.get().report.clone();
    let event = match client.config(&report).await {
        Ok(config) => ConfigEvent::Offered { config, report },
        Err(error @ LinkError::Unreachable(_)) if session.credentials.held().is_none() => return Err(error.into()),
        Err(error) => ConfigEvent::Withheld { cause: error.to_string(), report },
    };
    session.to_config.ask(event).await
}

async fn renew(
    session: &Session,
    client: &mut Client,
    name: HostName,
    cluster: ClusterInfo,
    taints: Vec<Taint>,
    claim: Option<String>,
    trust: &Enrol,
) -> Result<Round> {
    // Credentials for another name are of no use, and those from before a change of authority may soon be of none.
    let is_kept = |held: &Enrolment| {
        (&held.name, &held.cluster.ca, &held.cluster.client_ca) == (&name, &cluster.ca, &cluster.client_ca)
            && !(held.from_kops || held.revoked || held.proxy.is_some())
    };
    let (old, serving) = session.credentials.held().filter(is_kept).map(|held| (held.client, held.serving)).unzip();
    let credential = match old.filter(|old| old.is_current(&[], now())) {
        Some(current) => current,
        None => obtain(client, Request::client(&name)?, Vec::new()).await?,
    };
    let mut enrolment = Enrolment {
        server_keys: client.trusted().into(),
        servers: trust.servers.clone(),
        serving: serving.flatten(),
        taints,
        claim,
        ..Enrolment::new(name, cluster, credential)
    };
    let ips = session.node_ips.get().to_vec();
    // A running kubelet would be restarted once without a serving certificate, and again with one.
    if session.turn.get() != Turn::Taken || ips.is_empty() {
        session.credentials.store(enrolment.clone());
    }
    session.tell(Level::Fine, format!("approved as {}", enrolment.name));
    status::enter(Phase::Enrolled);

    if !ips.is_empty() && !enrolment.serving.as_ref().is_some_and(|held| held.is_current(&ips, now())) {
        match obtain(client, Request::serving(&enrolment.name, &ips)?, ips).await {
            Ok(serving) => enrolment.serving = Some(serving),
            Err(error) => {
                session.credentials.store(enrolment);
                status::problem("serving certificate", format!("{error:#}; `kubectl logs` and `exec` may fail"));
                return Ok(Round::Failed);
            }
        }
        session.credentials.store(enrolment);
    }
    status::clear("serving certificate");
    Ok(Round::Current)
}

async fn obtain(client: &mut Client, request: Request, ips: Vec<IpAddr>) -> Result<Credential> {
    let issued = client.certificate(&request.message).await?;
    let (usage, end) =
        (if ips.is_empty() { "client" } else { "serving" }, billet_api::text::timestamp(issued.not_after));
    events::normal("CertificateIssued", &format!("kubelet has a new {usage} certificate, valid until {end}"));
    Ok(Credential { issued, key: request.key, ips })
}
