//! Runs on a control-plane host, as a child of PID 1. From its config it makes certificates and static pods at
//! every boot, and again before the certificates end.

mod backups;
mod dismissal;
mod etcd;
mod floating;
mod health;
mod http;
mod kubeadm;
mod members;
mod pods;
mod revocations;
mod server_files;
mod upkeep;

use std::net::IpAddr;
use std::path::Path;
use std::process::Stdio;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use billet_api::enrol::control_plane::{
    API_PORT, Credentials, HOST_INFO_FILE, HostInfo, OUTCOME_FILE, Outcome, PROGRAMS, RELAY, Upkeep, endpoint,
};
use billet_api::enrol::message::{ClusterInfo, Credential, NODES_GROUP, node_user};
use billet_api::identity::SecretKey;
use billet_api::stored::VERSION;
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
use crate::protocol::{ControlPlaneConfig, ControlPlaneRequest, MemberStatus, REVISION, digest};
use crate::revocations::Saved;

const STATE: &str = "/state";
const CONFIG_FILE: &str = "/state/control-plane.json";
/// In memory, so that a manager that starts again restarts nothing.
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
    /// Whoever holds it may compact and defragment.
    maintenance: Mutex<()>,
    /// What the agent has been told.
    outcome: std::sync::Mutex<Outcome>,
}

/// Halfway, and up to a quarter later by the host's name, so that hosts do not restart their servers together.
fn renewal(config: &ControlPlaneConfig, begun: u64) -> (u64, u64) {
    let lifetime = u64::from(config.settings.certificate_days) * DAY;
    let turn = u64::from_str_radix(&digest(&config.name)[..4], 16).unwrap_or(0);
    (begun + lifetime / 2 + ((lifetime / 4 * turn) >> 16), begun + lifetime)
}

fn read_host_info() -> Result<HostInfo> {
    serde_json::from_slice(&std::fs::read(HOST_INFO_FILE).context("this is not a control-plane host")?)
        .context(HOST_INFO_FILE)
}

fn stored_config() -> Result<Option<ControlPlaneConfig>> {
    files::load(CONFIG_FILE)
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
    let key = SecretKey::from_pkcs8(&read_host_info()?.key).context("the agent gave no key")?;
    let manager = Arc::new(Manager::default());
    let tend = async {
        {
            let _alone = manager.lock.lock().await;
            // Once a start is enough for what a power cut has interrupted: each try writes over all of STATE.
            if let Err(error) = dismissal::finish().await {
                billet_files::note!("{error:#}");
            }
        }
        loop {
            let outcome = {
                let _alone = manager.lock.lock().await;
                manager.converge().await
            };
            sleep(if outcome.is_ok() { PACE } else { 5 * PACE }).await;
        }
    };
    tokio::select! {
        failed = http::serve(manager.clone(), &key) => failed,
        never = tend => never,
        never = health::keep(&manager) => match never {},
        never = floating::keep(&manager) => match never {},
        never = upkeep::keep(&manager) => match never {},
        never = backups::keep(&manager) => match never {},
        never = revocations::keep() => match never {},
    }
}

/// For a host that has no config. Returns how it stands, and whether that is a problem.
fn stand_by() -> Result<(String, bool)> {
    let idle = "in none yet; `billet cluster init` can put this host in one";
    let Some(dismissal) = dismissal::read()? else {
        // A config that is merely missing stops nothing.
        if etcd::bootstrap()?.is_some() || Path::new(TERM_FILE).exists() {
            let advice = "`billet cluster init` sends it again";
            return Ok((format!("{CONFIG_FILE} is missing, and etcd's data is kept; {advice}"), true));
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
async fn serve(config: &ControlPlaneConfig, host_info: &HostInfo) -> Result<(String, bool)> {
    let (bootstrap, old, now) = (etcd::bootstrap()?, files::load::<Term>(TERM_FILE)?, now());
    // Neither a new schedule nor a taint restarts anything.
    let basis = digest(&(ControlPlaneConfig { snapshots: None, taints: Vec::new(), ..config.clone() }, &bootstrap));
    let is_fresh = |term: &Term| (term.begun.saturating_sub(BACKDATING)..term.renew_at).contains(&now);
    let mut term = match old {
        Some(term) if term.basis == basis && is_fresh(&term) => term,
        old => {
            let (renew_at, _) = renewal(config, now);
            // kubelet's own are kept if they can be, which spares it a restart.
            let is_kept = |held: &Credentials| {
                held.name == config.name && held.cluster == cluster_info(config) && held.client.issued.is_fresh(now)
            };
            let held = old.map(|term| term.credentials).filter(is_kept);
            let renew_at = held.as_ref().and_then(|held| held.client.issued.renew_at).unwrap_or(renew_at).min(renew_at);
            let credentials =
                Credentials { address: config.address, ..held.map_or_else(|| credentials(config, now), Ok)? };
            let term = Term { version: VERSION, basis, begun: now, renew_at, credentials };
            match &bootstrap {
                Some(bootstrap) => {
                    pods::install(config, kubeadm::run(config, bootstrap, host_info).await?, host_info, &term.stamp())?
                }
                None => pods::remove()?,
            }
            term
        }
    };
    term.credentials.taints.clone_from(&config.taints);
    let ips = &host_info.node_ips;
    if !ips.is_empty() && term.credentials.serving.as_ref().is_none_or(|held| held.ips != *ips) {
        let (user, serves) = (node_user(&config.name), Some((config.name.as_str(), &ips[..])));
        term.credentials.serving = Some(issue(config, Subject { user: &user, group: Some(NODES_GROUP), serves }, now)?);
    }
    files::write(TERM_FILE, serde_json::to_vec(&term)?)?;
    pods::write_corefile(config, &host_info.resolvers)?;
    pods::set_server(bootstrap.is_some() && !etcd::is_held(), host_info, &term.stamp())?;
    let (cluster, address) = (&config.settings.name, config.address);
    Ok(match bootstrap {
        _ if !ips.is_empty() && !host_info.addresses.contains(&address) => {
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

fn issue(config: &ControlPlaneConfig, subject: Subject<'_>, now: u64) -> Result<Credential> {
    let (renew_at, not_after) = renewal(config, now);
    config.authorities.cluster.issue(subject, renew_at, not_after)
}

fn cluster_info(config: &ControlPlaneConfig) -> ClusterInfo {
    ClusterInfo {
        api_server: Some(endpoint(RELAY.0, RELAY.1)),
        ca: config.published().parse().ok(),
        client_ca: config.trusted().cluster.parse().ok(),
        dns: config.settings.dns(),
        service_cidrs: config.settings.service_cidrs.clone(),
    }
}

fn credentials(config: &ControlPlaneConfig, now: u64) -> Result<Credentials> {
    let client = |user: &str, group| issue(config, Subject { user, group, serves: None }, now);
    Ok(Credentials {
        name: config.name.clone(),
        address: config.address,
        cluster: cluster_info(config),
        client: client(&node_user(&config.name), Some(NODES_GROUP))?,
        proxy: client("system:kube-proxy", None)?,
        serving: None,
        taints: Vec::new(),
    })
}

impl Term {
    fn stamp(&self) -> String {
        digest(&(&self.basis, self.begun))
    }
}

impl Manager {
    fn upkeep(&self) -> Upkeep {
        self.outcome.lock().unwrap_or_else(PoisonError::into_inner).upkeep.clone()
    }

    /// Tells the agent, once there is a state to tell.
    fn publish(&self, change: impl FnOnce(&mut Outcome)) -> Result<()> {
        let mut outcome = self.outcome.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut outcome);
        if outcome.state.is_empty() {
            return Ok(());
        }
        files::write(OUTCOME_FILE, serde_json::to_vec(&*outcome)?)
    }

    /// Brings the host in line with its config, and tells the agent. After a failure, what runs is left running.
    async fn converge(&self) -> Result<()> {
        let config = stored_config();
        let is_dismissed = matches!((&config, dismissal::read()), (Ok(None), Ok(Some(_))));
        let result = async {
            let Some(config) = config? else { return stand_by() };
            dismissal::forget()?;
            serve(&config, &read_host_info()?).await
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

    async fn carry_out(&self, request: ControlPlaneRequest, called: IpAddr) -> Result<Value> {
        let config = || stored_config()?.context("this host has no control-plane config");
        // These change nothing on the host, and must not wait for what does.
        let is_apart = matches!(request, ControlPlaneRequest::Report | ControlPlaneRequest::Scrub);
        let _alone = if is_apart { None } else { Some(self.lock.lock().await) };
        match request {
            ControlPlaneRequest::Report => return Ok(json!(upkeep::report(self, &config()?).await?)),
            ControlPlaneRequest::Scrub => return Ok(json!(upkeep::scrub(self, &config()?).await?)),
            ControlPlaneRequest::Status => return Ok(json!(status(called, self.upkeep().is_full).await?)),
            ControlPlaneRequest::Members => return Ok(json!(etcd::members().await?)),
            ControlPlaneRequest::Clock(time) => {
                clock_settime(ClockId::CLOCK_REALTIME, Duration::from_secs(time).into())?
            }
            ControlPlaneRequest::Configure(new) => {
                new.authorities.files().context("the control-plane config is damaged")?;
                server_files::all(&new)?;
                files::write(CONFIG_FILE, serde_json::to_vec(&new)?)?;
            }
            ControlPlaneRequest::StartEtcd(bootstrap) => etcd::take(&bootstrap)?,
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

async fn status(called: IpAddr, is_full: bool) -> Result<MemberStatus> {
    let (HostInfo { kubernetes, addresses, .. }, has_bootstrap) = (read_host_info()?, etcd::bootstrap()?.is_some());
    Ok(MemberStatus {
        revision: REVISION,
        kubernetes,
        time: now(),
        addresses: own_addresses(addresses, called),
        config: stored_config().ok().flatten().map(|config| (digest(&config), config.settings)),
        stamp: files::load::<Term>(TERM_FILE)?.map(|term| term.stamp()).unwrap_or_default(),
        has_bootstrap,
        is_held: etcd::is_held(),
        etcd: if has_bootstrap { etcd::ids().await.ok() } else { None },
        is_full,
    })
}

/// Stops the pods. They come back at the next pass, if the host still has a bootstrap file.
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
    fn a_config_and_a_bootstrap_of_version_1_open_whole() {
        let read = |name: &str| files::load::<Value>(format!("../tests/fixtures/v1/cluster/{name}")).unwrap().unwrap();
        let bootstrap: crate::protocol::EtcdBootstrap = serde_json::from_value(read("seat.json")).unwrap();
        assert_eq!([json!(stored()), json!(bootstrap)], ["control-plane.json", "seat.json"].map(read));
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
