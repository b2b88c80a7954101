//! Runs on a control-plane host, as a child of PID 1. From its charter it makes certificates and static pods at
//! every boot, and again before the certificates end.

mod dismissal;
mod etcd;
mod health;
mod http;
mod kubeadm;
mod pods;
mod revocations;

use std::net::IpAddr;
use std::path::Path;
use std::process::Stdio;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use billet_api::enrol::control_plane::{API_PORT, BRIEF_FILE, HostInfo, Credentials, OUTCOME_FILE, Outcome, PROGRAMS, RELAY, endpoint};
use billet_api::identity::SecretKey;
use billet_api::enrol::message::{ClusterInfo, Credential, NODES_GROUP, node_user};
use billet_api::text;
use billet_server::now;
use nix::time::{ClockId, clock_settime};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use crate::files;
use crate::pki::{DAY, Subject};
use crate::protocol::{ControlPlaneConfig, ControlPlaneRequest, REVISION, MemberStatus, digest};
use crate::revocations::Saved;

const STATE: &str = "/state";
const CHARTER_FILE: &str = "/state/control-plane.json";
/// In memory, so that a steward that starts again restarts nothing.
const TERM_FILE: &str = "/run/billet/control-plane/term.json";
const PACE: Duration = Duration::from_secs(2);
/// kubeadm's certificates may begin five minutes before they are made. A clock that goes back further needs new ones.
const BACKDATING: u64 = 240;

/// One set of certificates and pods.
#[derive(Serialize, Deserialize)]
struct Term {
    version: u32,
    /// The digest of what it was made from.
    basis: String,
    begun: u64,
    renew_at: u64,
    credentials: Credentials,
}

#[derive(Default)]
struct Manager {
    /// Whoever holds it may change the host.
    lock: Mutex<()>,
    /// What the agent has been told.
    outcome: std::sync::Mutex<Outcome>,
}

/// Halfway, and up to a quarter later by the host's name, so that hosts do not restart their servers together.
fn renewal(charter: &ControlPlaneConfig, begun: u64) -> (u64, u64) {
    let lifetime = u64::from(charter.settings.certificate_days) * DAY;
    let turn = u64::from_str_radix(&digest(&charter.name)[..4], 16).unwrap_or(0);
    (begun + lifetime / 2 + ((lifetime / 4 * turn) >> 16), begun + lifetime)
}

fn brief() -> Result<HostInfo> {
    serde_json::from_slice(&std::fs::read(BRIEF_FILE).context("this is not a control-plane host")?).context(BRIEF_FILE)
}

fn charter() -> Result<Option<ControlPlaneConfig>> {
    files::load(CHARTER_FILE)
}

/// Runs one of the image's programs, and returns what it printed.
async fn perform(program: &str, arguments: &[&str], deadline: Duration) -> Result<Vec<u8>> {
    let mut command = Command::new(format!("/{PROGRAMS}/{program}"));
    command.args(arguments).env_clear().stdin(Stdio::null()).kill_on_drop(true);
    let late = || format!("{program} did not end within {} s", deadline.as_secs());
    let output = timeout(deadline, command.output()).await.ok().with_context(late)??;
    let said = String::from_utf8_lossy(&output.stderr);
    let cause = said.lines().rfind(|line| line.to_lowercase().starts_with("error")).unwrap_or(said.trim());
    ensure!(output.status.success(), "{program}: {}", text::brief(cause, 300));
    Ok(output.stdout)
}

pub async fn run() -> Result<()> {
    let key = SecretKey::from_pkcs8(&brief()?.key).context("the agent gave no key")?;
    let steward = Arc::new(Manager::default());
    let tend = async {
        {
            let _alone = steward.lock.lock().await;
            // Once a start is enough for what a power cut has interrupted: each try writes over all of STATE.
            if let Err(error) = dismissal::finish().await {
                billet_files::note!("{error:#}");
            }
        }
        loop {
            let outcome = {
                let _alone = steward.lock.lock().await;
                steward.converge().await
            };
            sleep(if outcome.is_ok() { PACE } else { 5 * PACE }).await;
        }
    };
    tokio::select! {
        failed = http::serve(steward.clone(), &key) => failed,
        never = tend => never,
        never = health::keep(&steward) => match never {},
        never = revocations::keep() => match never {},
    }
}

/// For a host that has no charter. Returns how it stands, and whether that is a problem.
fn stand_by() -> Result<(String, bool)> {
    let idle = "in none yet; `billet cluster init` can put this host in one";
    let Some(dismissal) = dismissal::read()? else {
        // A charter that is merely missing stops nothing.
        if etcd::seat()?.is_some() || Path::new(TERM_FILE).exists() {
            let advice = "`billet cluster init` sends it again";
            return Ok((format!("{CHARTER_FILE} is missing, and etcd's data is kept; {advice}"), true));
        }
        return Ok((idle.into(), false));
    };
    pods::remove()?;
    files::remove(TERM_FILE)?;
    kubeadm::remove()?;
    if !dismissal.is_erased {
        return Ok(("this host has left, but the cluster's keys may still be on its disk; erase that".into(), true));
    }
    Ok((idle.into(), false))
}

/// Returns how the host stands, and whether that is a problem.
async fn serve(charter: &ControlPlaneConfig, brief: &HostInfo) -> Result<(String, bool)> {
    let (seat, old, now) = (etcd::seat()?, files::load::<Term>(TERM_FILE)?, now());
    let basis = digest(&(charter, &seat));
    let is_fresh = |term: &Term| (term.begun.saturating_sub(BACKDATING)..term.renew_at).contains(&now);
    let mut term = match old {
        Some(term) if term.basis == basis && is_fresh(&term) => term,
        old => {
            let (renew_at, _) = renewal(charter, now);
            // kubelet's own are kept if they can be, which spares it a restart.
            let is_kept = |held: &Credentials| held.name == charter.name && held.client.issued.is_fresh(now);
            let held = old.map(|term| term.credentials).filter(is_kept);
            let renew_at = held.as_ref().and_then(|held| held.client.issued.renew_at).unwrap_or(renew_at).min(renew_at);
            let credentials =
                Credentials { address: charter.address, ..held.map_or_else(|| credentials(charter, now), Ok)? };
            let term = Term { version: files::VERSION, basis, begun: now, renew_at, credentials };
            match &seat {
                Some(seat) => pods::install(charter, kubeadm::run(charter, seat, brief).await?, brief, &term.stamp())?,
                None => pods::remove()?,
            }
            term
        }
    };
    let ips = &brief.node_ips;
    if !ips.is_empty() && term.credentials.serving.as_ref().is_none_or(|held| held.ips != *ips) {
        let (user, serves) = (node_user(&charter.name), Some((charter.name.as_str(), &ips[..])));
        term.credentials.serving =
            Some(issue(charter, Subject { user: &user, group: Some(NODES_GROUP), serves }, now)?);
    }
    files::write(TERM_FILE, serde_json::to_vec(&term)?)?;
    pods::write_corefile(charter, &brief.resolvers)?;
    pods::set_server(seat.is_some() && !etcd::is_held(), brief, &term.stamp())?;
    let (cluster, address) = (&charter.settings.name, charter.address);
    Ok(match seat {
        _ if !ips.is_empty() && !brief.addresses.contains(&address) => {
            let advice = "give it back, or change the cluster file and run `billet cluster init`";
            (format!("this host no longer has the address {address}; {advice}"), true)
        }
        None => {
            (format!("in {cluster}, with no etcd data until `billet cluster init` or `restore` gives it some"), false)
        }
        Some(_) if etcd::is_held() => {
            (format!("the restore of {cluster} is not finished; `billet cluster init` goes on with it"), true)
        }
        Some(_) => (format!("serving {cluster} at {address}; renewing on {}", text::timestamp(term.renew_at)), false),
    })
}

fn issue(charter: &ControlPlaneConfig, subject: Subject<'_>, now: u64) -> Result<Credential> {
    let (renew_at, not_after) = renewal(charter, now);
    charter.authorities.cluster.issue(subject, renew_at, not_after)
}

fn credentials(charter: &ControlPlaneConfig, now: u64) -> Result<Credentials> {
    let client = |user: &str, group| issue(charter, Subject { user, group, serves: None }, now);
    let ca = charter.authorities.cluster.certificate.parse().ok();
    Ok(Credentials {
        name: charter.name.clone(),
        address: charter.address,
        cluster: ClusterInfo {
            api_server: Some(endpoint(RELAY.0, RELAY.1)),
            client_ca: ca.clone(),
            ca,
            dns: charter.settings.dns(),
            service_cidrs: charter.settings.service_cidrs.clone(),
        },
        client: client(&node_user(&charter.name), Some(NODES_GROUP))?,
        proxy: client("system:kube-proxy", None)?,
        serving: None,
    })
}

impl Term {
    fn stamp(&self) -> String {
        digest(&(&self.basis, self.begun))
    }
}

impl Manager {
    /// Tells the agent, once there is a state to tell.
    fn publish(&self, change: impl FnOnce(&mut Outcome)) -> Result<()> {
        let mut outcome = self.outcome.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut outcome);
        if outcome.state.is_empty() {
            return Ok(());
        }
        files::write(OUTCOME_FILE, serde_json::to_vec(&*outcome)?)
    }

    /// Brings the host in line with its charter, and tells the agent. After a failure, what runs is left running.
    async fn converge(&self) -> Result<()> {
        let charter = charter();
        let is_dismissed = matches!((&charter, dismissal::read()), (Ok(None), Ok(Some(_))));
        let result = async {
            let Some(charter) = charter? else { return stand_by() };
            dismissal::forget()?;
            serve(&charter, &brief()?).await
        }
        .await;
        let term = files::load::<Term>(TERM_FILE).ok().flatten();
        self.publish(|outcome| {
            outcome.is_dismissed = is_dismissed;
            outcome.credentials = term.map(|term| term.credentials);
            (outcome.state, outcome.is_problem) =
                result.as_ref().map_or_else(|error| (format!("{error:#}"), true), Clone::clone);
        })?;
        result.map(drop)
    }

    async fn dismiss(&self) -> Result<()> {
        halt().await?;
        etcd::delete()?;
        dismissal::begin()?;
        let erased = dismissal::finish().await;
        self.converge().await.and(erased)
    }

    async fn obey(&self, order: ControlPlaneRequest, called: IpAddr) -> Result<Value> {
        let _alone = self.lock.lock().await;
        match order {
            ControlPlaneRequest::Status => return Ok(json!(survey(called).await?)),
            ControlPlaneRequest::Members => return Ok(json!(etcd::members().await?)),
            ControlPlaneRequest::Clock(time) => clock_settime(ClockId::CLOCK_REALTIME, Duration::from_secs(time).into())?,
            ControlPlaneRequest::Configure(new) => {
                new.authorities.files().context("the charter is damaged")?;
                files::write(CHARTER_FILE, serde_json::to_vec(&new)?)?;
            }
            ControlPlaneRequest::StartEtcd(seat) => etcd::take(&seat)?,
            ControlPlaneRequest::StopEtcd => halt().await.and_then(|()| etcd::set_aside())?,
            ControlPlaneRequest::Adopt => halt().await.and_then(|()| etcd::adopt())?,
            ControlPlaneRequest::Hold => etcd::hold()?,
            ControlPlaneRequest::Release => etcd::release()?,
            ControlPlaneRequest::Revocations => {
                // A damaged copy must not stand in the way of a restore.
                let saved = Saved::load(STATE).unwrap_or_default();
                return Ok(json!(saved.read_at.map(|_| saved.revocations)));
            }
            ControlPlaneRequest::Dismiss => return self.dismiss().await.map(|()| Value::Bool(true)),
            ControlPlaneRequest::AddLearner(name, address) => etcd::add_learner(&name, address).await?,
            ControlPlaneRequest::Promote(id) => etcd::change("promote", id, None).await?,
            ControlPlaneRequest::Move(id, address) => etcd::change("update", id, Some(address)).await?,
            ControlPlaneRequest::Remove(id) => etcd::change("remove", id, None).await?,
        }
        self.converge().await.map(|()| Value::Null)
    }
}

/// The agent tells of an address a moment after the host has it, and a call can come to it sooner.
fn own_addresses(mut told: Vec<IpAddr>, called: IpAddr) -> Vec<IpAddr> {
    told.extend(Some(called.to_canonical()).filter(|called| !told.contains(called)));
    told
}

async fn survey(called: IpAddr) -> Result<MemberStatus> {
    let (HostInfo { kubernetes, addresses, .. }, has_seat) = (brief()?, etcd::seat()?.is_some());
    Ok(MemberStatus {
        revision: REVISION,
        kubernetes,
        time: now(),
        addresses: own_addresses(addresses, called),
        charter: charter().ok().flatten().map(|charter| (digest(&charter), charter.settings)),
        stamp: files::load::<Term>(TERM_FILE)?.map(|term| term.stamp()).unwrap_or_default(),
        has_seat,
        is_held: etcd::is_held(),
        etcd: if has_seat { etcd::ids().await.ok() } else { None },
    })
}

/// Stops the pods. They come back at the next pass, if the host still has a seat.
async fn halt() -> Result<()> {
    if let Some(term) = files::load::<Term>(TERM_FILE)? {
        files::write(TERM_FILE, serde_json::to_vec(&Term { basis: String::new(), ..term })?)?;
    }
    pods::remove()?;
    let closed = async {
        while etcd::is_listening(API_PORT).await || etcd::is_listening(etcd::PORT).await {
            sleep(PACE / 4).await;
        }
    };
    timeout(Duration::from_secs(120), closed)
        .await
        .ok()
        .context("kubelet did not stop etcd and the API server within 120 s")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored() -> ControlPlaneConfig {
        files::load("../tests/fixtures/v1/cluster/control-plane.json").unwrap().unwrap()
    }

    #[test]
    fn a_charter_and_a_seat_of_version_1_open_whole() {
        let read = |name: &str| files::load::<Value>(format!("../tests/fixtures/v1/cluster/{name}")).unwrap().unwrap();
        let seat: crate::protocol::EtcdBootstrap = serde_json::from_value(read("seat.json")).unwrap();
        assert_eq!([json!(stored()), json!(seat)], ["control-plane.json", "seat.json"].map(read));
        assert!(credentials(&stored(), now()).unwrap().client.issued.is_fresh(now()));
    }

    #[test]
    fn the_address_that_was_called_is_the_hosts_own_before_the_agent_has_told_of_it() {
        for (told, called, own) in [
            ("", "::ffff:192.0.2.12", "192.0.2.12"),
            ("192.0.2.12", "::ffff:192.0.2.12", "192.0.2.12"),
            ("192.0.2.12", "2001:db8::12", "192.0.2.12 2001:db8::12"),
        ] {
            let list = |text: &str| text.split_whitespace().map(|ip| ip.parse().unwrap()).collect::<Vec<IpAddr>>();
            assert_eq!(own_addresses(list(told), list(called)[0]), list(own));
        }
    }

    #[test]
    fn hosts_renew_in_time_and_not_together() {
        let at = |name: &str| renewal(&ControlPlaneConfig { name: name.parse().unwrap(), ..stored() }, 0);
        let mut days = ["cp-1", "cp-2", "cp-3"].map(|name| at(name).0 / DAY);
        days.sort_unstable();
        assert!(182 <= days[0] && days[0] < days[1] && days[1] < days[2] && days[2] <= 274, "{days:?}");
        assert_eq!(at("a").1, 365 * DAY);
    }
}
