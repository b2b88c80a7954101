//! What the server does for a host that has proved its key.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use billet_api::config::HostConfig;
use billet_api::identity::{Fingerprint, PublicKey};
use billet_api::input::InputError;
use billet_api::message::{
    Announce, CertificateRequest, ClusterInfo, ConfigReport, Issued, Provision, Standing, Usage, Welcome,
};
use billet_api::name::HostName;
use billet_api::record::Record;
use billet_api::statement::Statement;
use billet_api::text;
use hyper::StatusCode;
use kube::api::{DeleteParams, Patch, PatchParams};

use super::mirror::Mirror;
use super::{Settings, signer};
use crate::objects::{self, Host, NodeFacts, Report};
use crate::provision::{self, Logins};
use crate::rules::csr;
use crate::rules::limits::{self, Rate};
use crate::rules::names::Names;
use crate::{Cluster, discover, now};

/// Reports written for all strangers together.
const STRANGER_WRITES: Rate = Rate::new(Duration::from_millis(100), 50);
/// Reports written and certificates signed for one approved host.
const MEMBER_WRITES: Rate = Rate::new(Duration::from_secs(10), 20);
const INFO_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct Caller {
    pub key: PublicKey,
    pub source: IpAddr,
}

/// A status and its cause, for the host to show.
pub struct Refused(pub StatusCode, pub String);

fn not_approved() -> Refused {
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
    cluster: Cluster,
    settings: Settings,
    // Where several are locked at once, it is in this order.
    hosts: Mirror<Host>,
    nodes: Mirror<NodeFacts>,
    reports: Mirror<Option<Report>>,
    configs: Mirror<Result<HostConfig, InputError>>,
    secrets: Mirror<Logins>,
    /// The key of an approved host, or `None` for all strangers.
    rates: Mutex<HashMap<Option<PublicKey>, Rate>>,
    info: tokio::sync::Mutex<(Instant, ClusterInfo)>,
}

impl Service {
    pub async fn start(cluster: Cluster, settings: Settings) -> Result<Self> {
        let info = discover::info(&cluster).await?;
        if info.service_cidrs.is_empty() && settings.reserved.is_empty() {
            tracing::warn!("this cluster does not publish its service ranges; give them with --reserve");
        }
        Ok(Self {
            hosts: Mirror::start(&cluster, cluster.hosts(), "Hosts", objects::host).await?,
            nodes: Mirror::start(&cluster, cluster.nodes(), "Nodes", objects::node).await?,
            reports: Mirror::start(&cluster, cluster.reports(), "HostReports", objects::report).await?,
            configs: Mirror::start(&cluster, cluster.host_configs(), "HostConfigs", provision::host_config).await?,
            secrets: Mirror::start(&cluster, cluster.secrets(), "Secrets for hosts", provision::logins).await?,
            rates: Mutex::default(),
            info: (Instant::now(), info).into(),
            cluster,
            settings,
        })
    }

    fn with_names<T>(&self, read: impl FnOnce(Names<'_>) -> T) -> T {
        read(Names { hosts: &self.hosts.lock(), nodes: &self.nodes.lock() })
    }

    /// Whether any Host holds this key.
    pub fn knows(&self, key: PublicKey) -> bool {
        self.with_names(|names| names.hosts_of(key).next().is_some())
    }

    fn approved_fingerprints(&self) -> HashSet<Fingerprint> {
        self.hosts.lock().values().flatten().map(Record::fingerprint).collect()
    }

    fn approved_name(&self, key: PublicKey) -> Result<Option<HostName>, String> {
        self.with_names(|names| Ok(names.approval(key)?.map(|record| record.name.clone())))
    }

    fn spend(&self, member: Option<PublicKey>) -> Result<(), Refused> {
        let mut rates = self.rates.lock().unwrap_or_else(PoisonError::into_inner);
        let rate = rates.entry(member).or_insert(if member.is_some() { MEMBER_WRITES } else { STRANGER_WRITES });
        let busy = || Refused(StatusCode::TOO_MANY_REQUESTS, "too many requests; try again later".into());
        rate.allow(Instant::now()).then_some(()).ok_or_else(busy)
    }

    pub async fn announce(&self, caller: Caller, announce: Announce) -> Result<Welcome, Refused> {
        let statement =
            announce.record.verify().map_err(|error| Refused(StatusCode::BAD_REQUEST, error.to_string()))?;
        if statement.key != caller.key {
            return Err(Refused(
                StatusCode::FORBIDDEN,
                "this record is signed by another key than the caller's".into(),
            ));
        }
        let known = self.reports.lock().get(&statement.fingerprint.label()).cloned().flatten();
        let standing = match self.approved_name(caller.key) {
            Ok(Some(name)) => Standing::Approved { name, cluster: self.cluster_info().await.into() },
            Err(cause) => Standing::Conflict { cause },
            Ok(None) if known.as_ref().is_some_and(|report| report.rejected) => Standing::Rejected,
            Ok(None) => match self.with_names(|names| names.taken(&statement.name, statement.fingerprint)) {
                Some(cause) => Standing::Conflict { cause },
                None => Standing::Pending,
            },
        };
        // Only a newcomer depends on its report: without one, nobody could review it.
        let needs_report = known.is_none() && !self.knows(caller.key);
        match self.file_report(caller, statement, known).await {
            Err(refused) if needs_report => Err(refused),
            _ => Ok(Welcome { time: now(), standing }),
        }
    }

    async fn file_report(&self, caller: Caller, statement: Statement, known: Option<Report>) -> Result<(), Refused> {
        let rejected = known.as_ref().is_some_and(|known| known.rejected);
        let report = Report { statement, source: caller.source, last_seen: now(), rejected, config: None };
        let is_current = |known: &Report| {
            known.statement == report.statement && known.last_seen.abs_diff(report.last_seen) < limits::REFRESH
        };
        if known.as_ref().is_some_and(is_current) {
            return Ok(());
        }
        let approved = self.approved_fingerprints();
        let member = approved.contains(&report.statement.fingerprint);
        let mut reservation = Reservation { reports: &self.reports, name: None };
        let mut stale = None;
        if known.is_none() && !member {
            stale = self.reserve_place(&report, &approved)?;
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
        let mut reports = self.reports.lock();
        let is_pending = |other: &&Report| !other.rejected && !approved.contains(&other.statement.fingerprint);
        let pending: Vec<&Report> = reports.values().flatten().filter(is_pending).collect();
        let stale = limits::make_room(&pending, report.source, report.last_seen);
        let stale = stale.map_err(|cause| Refused(StatusCode::TOO_MANY_REQUESTS, cause))?.map(Report::name);
        self.spend(None)?;
        stale.as_ref().map(|stale| reports.remove(stale));
        reports.insert(report.name(), Some(report.clone()));
        Ok(stale)
    }

    /// The last reading stands in while the API server is away.
    async fn cluster_info(&self) -> ClusterInfo {
        let mut info = self.info.lock().await;
        if info.0.elapsed() > INFO_LIFETIME {
            info.0 = Instant::now();
            if let Ok(Ok(fresh)) = tokio::time::timeout(Duration::from_secs(10), discover::info(&self.cluster)).await {
                info.1 = fresh;
            }
        }
        info.1.clone()
    }

    fn approved_host(&self, key: PublicKey) -> Result<Record, Refused> {
        let approval = self.with_names(|names| names.approval(key).map(|record| record.cloned()));
        approval.map_err(|cause| Refused(StatusCode::CONFLICT, cause))?.ok_or_else(not_approved)
    }

    pub async fn provide(&self, caller: Caller, report: ConfigReport) -> Result<Provision, Refused> {
        let host = self.approved_host(caller.key)?;
        let label = host.fingerprint().label();
        let is_news = self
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
        provision::assemble(&self.configs.lock(), &self.secrets.lock(), &host)
            .map_err(|cause| Refused(StatusCode::CONFLICT, cause))
    }

    pub async fn certify(&self, caller: Caller, request: CertificateRequest) -> Result<Issued, Refused> {
        let name = self.approved_host(caller.key)?.name;
        self.spend(Some(caller.key))?;
        // The mirror may lag, and a revocation must not.
        let host = self.cluster.hosts().get_opt(name.as_str()).await.map_err(self.cluster.failed("read the Host"))?;
        if !host.is_some_and(|host| objects::host(&host).is_ok_and(|record| record.statement.key == caller.key)) {
            return Err(not_approved());
        }

        let kind = if request.usage == Usage::Client { "client" } else { "serving" };
        let forbid = |cause: String| {
            tracing::warn!("refused {name} a {kind} certificate: {}", text::plain(&cause));
            Refused(StatusCode::FORBIDDEN, cause)
        };
        let ips = csr::check_request(&request.csr, request.usage, &name).map_err(forbid)?;
        if request.usage == Usage::Serving {
            let mut reserved = discover::reserved(&self.cluster).await?;
            reserved.other_ranges.clone_from(&self.settings.reserved);
            csr::check_serving(&name, &ips, &reserved, &self.nodes.lock()).map_err(forbid)?;
        }
        let certificate = signer::sign(&self.cluster, &name, &request, self.settings.lifetime).await?;
        let (not_before, not_after) = csr::check_issued(&certificate, request.usage, &name, &ips).map_err(forbid)?;
        let mut issued = Issued { certificate, not_before, not_after, token: None };
        if request.usage == Usage::Client {
            let (token, expires) = signer::node_token(&self.cluster, self.settings.lifetime).await?;
            (issued.token, issued.not_after) = (Some(token), not_after.min(expires));
        }
        tracing::info!("issued {name} a {kind} certificate");
        Ok(issued)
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
