//! One call on `billet serve`.

use std::net::IpAddr;
use std::time::Instant;

use anyhow::Result;
use billet_api::config::{Endpoint, Enrol};
use billet_api::message::{Announce, ClusterInfo, Credential, Holding, Standing};
use billet_api::name::HostName;
use billet_api::statement::Statement;
use billet_wire::{Client, LinkError, Request};

use super::claim::{self, Change};
use super::group_config::GroupConfig;
use super::{PART, Round, is_enrolled, record_hint, store};
use crate::node::credentials::{Enrolment, More};
use crate::node::status::{self, Phase};
use crate::node::{Node, attest, events, manage, provision, storage, update};
use crate::services;

pub struct Link {
    pub client: Client,
    pub server: Endpoint,
    pub dialled: Instant,
}

pub async fn dial(node: &Node, server: &Endpoint, trust: &Enrol) -> Result<Link> {
    let dialled = Instant::now();
    let client = Client::connect(server, node.key.signing(), &trust.server_keys).await?;
    let held = node.enrolment.borrow().clone();
    if let Some(held) = held.filter(|held| held.server_keys != client.trusted()) {
        status::fine("server key", format!("now trusting {}", billet_api::text::list(client.trusted())));
        store(node, Enrolment { server_keys: client.trusted().into(), ..held });
    }
    Ok(Link { client, server: server.clone(), dialled })
}

/// Leaves the connection in `answered`, once the server has answered on it.
pub async fn visit(
    node: &Node,
    statement: &Statement,
    mut link: Link,
    trust: &Enrol,
    group_config: &GroupConfig,
    answered: &mut Option<Link>,
) -> Result<Round> {
    let held_claim = node.enrolment.borrow().as_ref().and_then(|held| held.more.claim.clone());
    let is_idle = !is_enrolled(node) && held_claim.is_none();
    let announce = Announce {
        record: statement.signed.clone(),
        update: node.updates.borrow().clone(),
        idle: is_idle,
        holding: Some(Holding { claim: held_claim.clone() }),
    };
    let mut welcome = link.client.announce_with(&announce).await?;
    if welcome.attest {
        attest::prove(&mut link.client, statement).await;
        welcome = link.client.announce_with(&announce).await?;
    }
    let held = node.enrolment.borrow().clone();
    let claim_change = claim::change(held_claim.as_deref(), &welcome);
    // A host that reaches the server can be reviewed there, so none that has enrolled needs its record on HTTP again.
    let is_approved =
        matches!(welcome.standing, Standing::Approved { .. } | Standing::Free { .. } | Standing::Untrusted { .. });
    update(&node.is_approved, is_approved.then_some(true));
    update(&node.wanted, welcome.update);
    node.clock.heard(welcome.time, "the enrolment server", node.control_plane().is_some());
    let Link { client, dialled, .. } = answered.insert(link);
    let cause = match (welcome.standing, &held) {
        _ if statement.facts.is_locked() => "its disk is locked; `billet trust unlock` can open it".into(),
        (Standing::Approved { .. }, _) if manage::is_erased() => return Ok(Round::Current),
        _ if manage::is_erased() => {
            return services::shut_down(services::POWER_OFF, "it was retired").map(|()| Round::Current);
        }
        _ if let Some(change) = claim_change => match change {
            Change::Released => return release(node),
            Change::Missing(awaited) => awaited,
            Change::Reassigned(awaited) => {
                stand_down(node, "the cluster gives this host to another claim")?;
                awaited
            }
        },
        (Standing::Free { name }, _) if is_idle => {
            fetch_config(node, client, *dialled).await?;
            status::fine(PART, format!("approved as {name}, and free in its pool"));
            return Ok(Round::Free);
        }
        (Standing::Free { .. }, _) => "it was put in a pool while in use; revoke it and approve it again".into(),
        (Standing::Approved { name, cluster, taints, claim }, _) => {
            node.heard.set(Some((Instant::now(), welcome.outage)));
            // Both come before the first credentials, so that a Node is created with the config that is meant for it.
            fetch_config(node, client, *dialled).await?;
            if group_config.request(node, &name, cluster.ca.as_ref()) {
                status::waiting(PART, format!("approved as {name}; waiting for its instance group's config from kOps"));
                return Ok(Round::Current);
            }
            if node.control_plane().is_some() {
                status::fine(PART, format!("approved as {name}"));
                return Ok(Round::Current);
            }
            return renew(node, client, name, *cluster, More { taints, claim, ..More::default() }, trust).await;
        }
        (Standing::Pending, None) => {
            status::waiting(PART, format!("waiting for `billet host approve {}`{}", statement.name, record_hint(node)));
            return Ok(Round::AwaitingReview);
        }
        (Standing::Pending, Some(_)) if node.control_plane().is_some() => {
            "it has no Host; `billet cluster init` applies one".into()
        }
        (Standing::Pending, Some(_)) => "its Host was deleted, so its certificates will not be renewed".into(),
        (Standing::Rejected, None) => "an operator rejected it; `billet host approve` can still admit it".into(),
        // To stop could be to stop the only API server by which that can be undone.
        (Standing::Rejected, Some(_)) if node.control_plane().is_some() => {
            "it is revoked, but runs on as part of the control plane".into()
        }
        (Standing::Rejected, Some(_)) => {
            stand_down(node, "an operator revoked this host")?;
            "an operator revoked it; `billet host approve` can admit it again".into()
        }
        (Standing::Conflict { cause }, _) => format!("{cause}; approve it with --name, or see `billet host replace`"),
        (Standing::Untrusted { cause }, _) => format!("the site requires attestation, and {cause}"),
        (Standing::Unknown, _) => "the server's answer needs a later release of Billet".into(),
    };
    status::problem(PART, format!("this host is refused: {cause}"));
    Ok(Round::TurnedDown)
}

/// The cluster will run the host's pods elsewhere. A restart ends them here, and they do not start again.
fn stand_down(node: &Node, cause: &str) -> Result<()> {
    let Some(mut held) = node.enrolment.borrow().clone().filter(|held| !held.more.revoked) else { return Ok(()) };
    held.more.revoked = true;
    // If this cannot be stored, a restart would be one of many.
    node.state.save(&held)?;
    store(node, held);
    status::problem(PART, format!("{cause}; restarting, to end its pods"));
    services::shut_down(services::REBOOT, cause)
}

/// Nothing of one claim may reach the next. DATA's reset is ordered first, so that after a power cut this is done again.
fn release(node: &Node) -> Result<Round> {
    let Some(mut held) = node.enrolment.borrow().clone() else { return Ok(Round::Failed) };
    storage::order_data_reset(&node.state)?;
    (held.more.revoked, held.more.claim, held.serving) = (true, None, None);
    (held.client.key, held.client.issued.token) = (String::new(), None);
    // The parts of this boot are not told, so the host says that it is idle only after the next.
    node.state.save(&held)?;
    status::fine(PART, "its claim has ended; restarting with an empty DATA");
    services::shut_down(services::REBOOT, "its claim ended").map(|()| Round::Failed)
}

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

async fn renew(
    node: &Node,
    client: &mut Client,
    name: HostName,
    cluster: ClusterInfo,
    more: More,
    trust: &Enrol,
) -> Result<Round> {
    // Credentials for another name are of no use, and those from before a change of authority may soon be of none.
    let is_kept = |held: &Enrolment| {
        (&held.name, &held.cluster.ca, &held.cluster.client_ca) == (&name, &cluster.ca, &cluster.client_ca)
            && !(held.more.from_kops || held.more.revoked || held.more.proxy.is_some())
    };
    let (old, serving) =
        node.enrolment.borrow().clone().filter(is_kept).map(|held| (held.client, held.serving)).unzip();
    let credential = match old.filter(|old| old.is_current(&[], crate::now())) {
        Some(current) => current,
        None => obtain(client, Request::client(&name)?, Vec::new()).await?,
    };
    let mut enrolment = Enrolment {
        name,
        server_keys: client.trusted().into(),
        servers: trust.servers.clone(),
        cluster,
        client: credential,
        serving: serving.flatten(),
        more,
    };
    store(node, enrolment.clone());
    status::fine(PART, format!("approved as {}", enrolment.name));
    status::enter(Phase::Enrolled);

    let ips = node.node_ips.borrow().clone();
    if !ips.is_empty() && !enrolment.serving.as_ref().is_some_and(|held| held.is_current(&ips, crate::now())) {
        match obtain(client, Request::serving(&enrolment.name, &ips)?, ips).await {
            Ok(serving) => enrolment.serving = Some(serving),
            Err(error) => {
                status::problem("serving certificate", format!("{error:#}; `kubectl logs` and `exec` may fail"));
                return Ok(Round::Failed);
            }
        }
        store(node, enrolment);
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
