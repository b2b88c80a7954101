//! What the server does for a host that has proved its key.

mod attest;
mod certify;
mod operate;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::atomic::Ordering;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use billet_api::config::{Endpoint, RemoteConfig};
use billet_api::enrol::message::{self, Announce, ConfigReport, Standing, Welcome};
use billet_api::identity::record::Record;
use billet_api::identity::statement::{Signed, Statement};
use billet_api::identity::{Fingerprint, PublicKey};
use billet_api::labels::POOL_LABEL;
use billet_api::ops::{Delivery, Problem, Via};
use billet_api::release::update::{self, Wanted};
use billet_api::text;
use billet_api::trust::Digest;
use hyper::StatusCode;
use kube::api::{DeleteParams, Patch, PatchParams};
use tokio::sync::watch::Receiver;

use self::attest::{Judgement, Progress};
use self::certify::CsrQueue;
use super::Settings;
use super::router::{CommandRouter, Reply};
use crate::client::Cluster;
use crate::client::mirror::Mirror;
use crate::client::register::{CERTIFIED, Register};
use crate::client::view::View;
use crate::crds::objects::Report;
use crate::now;
use crate::rules::claim::Claims;
use crate::rules::limits::{self, Rate};
use crate::rules::remote_config;
use crate::rules::rollout::etcd;

/// Reports written for all strangers together.
const STRANGER_WRITES: Rate = Rate::new(Duration::from_millis(40), 100);
/// Reports written and certificates signed for one approved host.
const MEMBER_WRITES: Rate = Rate::new(Duration::from_secs(10), 20);
const WRITE_DEADLINE: Duration = Duration::from_secs(20);

/// By route, how many requests there were and how many were refused.
pub type Requests = BTreeMap<&'static str, (u64, u64)>;

/// The other end of one connection.
pub struct Caller {
    pub key: PublicKey,
    pub source: IpAddr,
    /// What a quote must be bound to.
    pub connection: Digest,
    pub attestation: Mutex<Progress>,
    /// Changed if there is anything that its last announcement did not tell it.
    pub news: tokio::sync::Mutex<Receiver<()>>,
    /// Where the answer to the command that it was last given goes.
    pub reply: tokio::sync::Mutex<Option<Reply>>,
}

impl Caller {
    pub fn own(&self, record: &Signed) -> Result<Statement, Refused> {
        let statement = record.verify().map_err(|error| Refused(StatusCode::BAD_REQUEST, error.to_string()))?;
        let foreign =
            || Refused(StatusCode::FORBIDDEN, "this record is signed by another key than the caller's".into());
        Some(statement).filter(|statement| statement.key == self.key).ok_or_else(foreign)
    }
}

/// A status and its cause, for the host to show.
pub struct Refused(pub StatusCode, pub String);

pub fn not_approved() -> Refused {
    Refused(StatusCode::FORBIDDEN, "no Host approves this key".into())
}

impl From<anyhow::Error> for Refused {
    fn from(error: anyhow::Error) -> Self {
        let cause = text::brief(&format!("{error:#}"), 400);
        tracing::warn!("{cause}");
        Self(StatusCode::SERVICE_UNAVAILABLE, cause)
    }
}

pub struct Service {
    pub cluster: Cluster,
    pub settings: Settings,
    pub view: View,
    pub csrs: CsrQueue,
    pub router: CommandRouter,
    requests: Mutex<Requests>,
    /// The key of an approved host, or `None` for all strangers.
    rates: Mutex<HashMap<Option<PublicKey>, Rate>>,
}

impl Service {
    pub async fn start(cluster: Cluster, settings: Settings) -> Result<Self> {
        let view = View::start(&cluster).await?;
        // A missing right is better found now than at the first renewal.
        Register::read(&cluster, CERTIFIED).await?;
        if view.info.borrow().service_cidrs.is_empty() && settings.reserved.is_empty() {
            tracing::warn!("this cluster does not publish its service ranges; give them with --reserve");
        }
        Ok(Self {
            cluster,
            settings,
            view,
            csrs: CsrQueue::default(),
            router: CommandRouter::default(),
            requests: Mutex::default(),
            rates: Mutex::default(),
        })
    }

    pub fn requests(&self) -> MutexGuard<'_, Requests> {
        self.requests.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn approved_fingerprints(&self) -> HashSet<Fingerprint> {
        self.view.hosts.lock().values().flatten().map(Record::fingerprint).collect()
    }

    pub fn spend(&self, member: Option<PublicKey>) -> Result<(), Refused> {
        let mut rates = self.rates.lock().unwrap_or_else(PoisonError::into_inner);
        let rate = rates.entry(member).or_insert(if member.is_some() { MEMBER_WRITES } else { STRANGER_WRITES });
        let busy = || Refused(StatusCode::TOO_MANY_REQUESTS, "too many requests; try again later".into());
        rate.allow(Instant::now()).then_some(()).ok_or_else(busy)
    }

    /// `server` is the address by which the host has come.
    pub async fn announce(
        &self,
        caller: &Caller,
        server: Option<Endpoint>,
        announce: Announce,
    ) -> Result<Welcome, Refused> {
        let statement = caller.own(&announce.record)?;
        caller.news.lock().await.mark_unchanged();
        let known = self.view.reports.lock().get(&statement.fingerprint.label()).cloned().flatten();
        let approved = self.approved_host(caller.key).ok();
        let claims = match &approved {
            Some(host) => Claims::of(self.view.configs.lock().values().flatten(), host.name.as_str()),
            None => Claims::default(),
        };
        let noted = known.as_ref().and_then(|known| known.claim.as_deref());
        let held = claims.held(announce.holding.as_ref(), announce.idle, noted);
        let released = held.clone().filter(|held| claims.is_released(held));
        let (attest, mut attestation) = match self.judge(caller, &statement, approved.as_ref()) {
            Judgement::NotWanted => (false, None),
            Judgement::Open => (true, known.as_ref().and_then(|known| known.attestation.clone())),
            Judgement::Made(verdict) => (false, Some(verdict)),
        };
        if let Some(verdict) = attestation.as_mut().filter(|_| !attest && !self.view.knows(caller.key))
            && let Ok(Err(error)) =
                tokio::time::timeout(WRITE_DEADLINE, Box::pin(self.admit(&statement, verdict))).await
        {
            verdict.faults.push(text::brief(&format!("{error:#}"), 400));
        }
        let distrust = self.requires_attestation().then(|| self.trusted_host(caller).err()).flatten();
        let mut standing = self.view.with_names(|names| match names.approval(caller.key) {
            Ok(Some(_)) if let Some(Refused(_, cause)) = &distrust => {
                let faults = attestation.as_ref().filter(|_| !attest).map(|verdict| verdict.faults.join("; "));
                Standing::Untrusted { cause: faults.unwrap_or_else(|| cause.clone()) }
            }
            Ok(Some(host)) if host.labels.contains_key(POOL_LABEL) && claims.assigned.is_none() => {
                Standing::Free { name: host.name.clone() }
            }
            Ok(Some(host)) => Standing::Approved {
                name: host.name.clone(),
                cluster: self.view.info.borrow().clone().into(),
                taints: host.taints().unwrap_or_default(),
                claim: claims.assigned.clone(),
            },
            Err(cause) => Standing::Conflict { cause },
            Ok(None) if known.as_ref().is_some_and(|report| report.rejected) => Standing::Rejected,
            Ok(None) => match names.taken(&statement.name, statement.fingerprint) {
                Some(cause) => Standing::Conflict { cause },
                None => Standing::Pending,
            },
        });
        if announce.holding.is_none() {
            standing = claims.spare_older_agent(standing, announce.idle, held.as_deref());
        }
        let said = known.as_ref().and_then(|known| known.update.as_ref());
        let wanted = approved.as_ref().and_then(|host| self.wanted(host, announce.update.as_ref(), said));
        // A host that has just booted may not have looked at its slots yet.
        let update = announce.update.filter(|_| self.view.knows(caller.key)).or_else(|| said.cloned());
        let (taken, current) = (update.as_ref().and_then(|report| report.authorities), self.view.authorities());
        let lagging = approved.as_ref().filter(|_| taken.is_some_and(|taken| taken != current));
        let turn = lagging.map_or(0, |host| self.view.with_names(|names| names.turn(host.name.as_str())));
        let outage = self.view.outage.load(Ordering::Relaxed);
        if outage && known.is_some() {
            return Ok(Welcome { time: now(), standing, update: wanted, outage, attest, released, turn });
        }
        // Only a newcomer depends on its report: without one, nobody could review it.
        let needs_report = known.is_none() && !self.view.knows(caller.key);
        let away =
            |_| Err(anyhow::anyhow!("the API server did not answer within {} s", WRITE_DEADLINE.as_secs()).into());
        let via = server.map(|server| Via { server, key: self.view.identity.borrow().key });
        let idle = announce.idle && held.is_none() && approved.is_some_and(|host| host.labels.contains_key(POOL_LABEL));
        let (source, rejected) = (caller.source, known.as_ref().is_some_and(|known| known.rejected));
        let (last_seen, is_member) = (now(), self.view.knows(caller.key));
        let report = Report {
            statement,
            source,
            last_seen,
            rejected,
            config: None,
            via,
            update,
            idle,
            claim: held,
            attestation,
            problem: announce.problem.filter(|_| is_member).map(|told| Problem::new(&told.step, &told.detail)),
            boot: announce.boot.filter(|_| is_member).map(|id| text::brief(&id, 36)),
            power_off: None,
        };
        match tokio::time::timeout(WRITE_DEADLINE, self.file_report(caller, report, known)).await.unwrap_or_else(away) {
            Err(refused) if needs_report => Err(refused),
            _ => Ok(Welcome { time: now(), standing, update: wanted, outage, attest, released, turn }),
        }
    }

    fn wanted(&self, host: &Record, says: Option<&update::Report>, said: Option<&update::Report>) -> Option<Wanted> {
        let group = host.instance_group.as_deref().unwrap_or_default();
        let wanted = self.view.rollout()?.wanted(host.name.as_str(), group, now())?;
        Some(Wanted { restart: wanted.restart && etcd::allows_restart(says, said), ..wanted })
    }

    /// Who has taken the host out of its pool.
    pub fn claim(&self, host: &Record) -> Option<String> {
        remote_config::claim(&self.view.configs.lock(), host)
    }

    async fn file_report(&self, caller: &Caller, report: Report, known: Option<Report>) -> Result<(), Refused> {
        let is_current = |known: &Report| {
            (&known.statement, &known.via, &known.update) == (&report.statement, &report.via, &report.update)
                && (known.idle, &known.claim, &known.attestation) == (report.idle, &report.claim, &report.attestation)
                && (&known.problem, &known.boot) == (&report.problem, &report.boot)
                && !self.view.is_report_due(caller.key, known.last_seen, report.last_seen)
        };
        if known.as_ref().is_some_and(is_current) {
            return Ok(());
        }
        let member = self.view.knows(caller.key);
        let mut reservation = Reservation { reports: &self.view.reports, name: None };
        let mut stale = None;
        if known.is_none() && !member {
            stale = self.reserve_place(&report, &self.approved_fingerprints())?;
            reservation.name = Some(report.name());
        } else {
            self.spend(member.then_some(caller.key))?;
        }

        let api = self.cluster.reports();
        let write = async {
            if let Some(stale) = stale {
                api.delete(&stale, &DeleteParams::default()).await?;
            }
            api.patch(&report.name(), &PatchParams::apply("billet-serve").force(), &Patch::Apply(report.to_object()))
                .await
        };
        write.await.map_err(self.cluster.failed("write a HostReport"))?;
        reservation.keep();
        if known.is_none() {
            let Statement { name, fingerprint, .. } = &report.statement;
            tracing::info!("{name} announced itself from {} with fingerprint {fingerprint}", caller.source);
        }
        Ok(())
    }

    /// Counts a new pending record at once, so that requests side by side cannot overshoot the bound.
    /// Returns the name of a stale record that must go.
    fn reserve_place(&self, report: &Report, approved: &HashSet<Fingerprint>) -> Result<Option<String>, Refused> {
        let mut reports = self.view.reports.lock();
        let is_pending = |other: &&Report| !other.rejected && !approved.contains(&other.statement.fingerprint);
        let pending: Vec<&Report> = reports.values().flatten().filter(is_pending).collect();
        let stale = limits::make_room(&pending, report.source, report.last_seen);
        let stale = stale.map_err(|cause| Refused(StatusCode::TOO_MANY_REQUESTS, cause))?.map(Report::name);
        self.spend(None)?;
        stale.as_ref().map(|stale| reports.remove(stale));
        reports.insert(report.name(), Some(report.clone()));
        Ok(stale)
    }

    pub async fn wait(&self, caller: &Caller) -> Option<Delivery> {
        let mut news = caller.news.lock().await;
        let until = tokio::time::timeout(Duration::from_secs(message::HOLD), news.changed());
        let (delivery, reply) = self.router.wait(caller.key, until).await?;
        *caller.reply.lock().await = Some(reply);
        Some(delivery)
    }

    pub fn approved_host(&self, key: PublicKey) -> Result<Record, Refused> {
        let approval = self.view.with_names(|names| names.approval(key).map(|record| record.cloned()));
        approval.map_err(|cause| Refused(StatusCode::CONFLICT, cause))?.ok_or_else(not_approved)
    }

    pub async fn provide(&self, caller: &Caller, report: ConfigReport) -> Result<RemoteConfig, Refused> {
        let host = self.trusted_host(caller)?;
        let label = host.fingerprint().label();
        let is_news = self
            .view
            .reports
            .lock()
            .get(&label)
            .and_then(Option::as_ref)
            .is_none_or(|known| known.config.as_ref() != Some(&report));
        if is_news && self.spend(Some(caller.key)).is_ok() {
            let patch = Patch::Merge(serde_json::json!({ "spec": { "config": report } }));
            // The host's config does not depend on this, and it is tried again at the next call.
            if let Err(error) = self.cluster.reports().patch(&label, &PatchParams::default(), &patch).await {
                tracing::warn!("cannot note the config of {}: {error}", host.name);
            }
        }
        remote_config::assemble(&self.view.configs.lock(), &self.view.secrets.lock(), &host)
            .map_err(|cause| Refused(StatusCode::CONFLICT, cause))
    }
}

/// Gives back the place of a pending record whose write failed or was cut short.
struct Reservation<'a> {
    reports: &'a Mirror<Option<Report>>,
    name: Option<String>,
}

impl Reservation<'_> {
    fn keep(mut self) {
        self.name = None;
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.name.take().map(|name| self.reports.lock().remove(&name));
    }
}
