//! Each machine as an operator sees it: what its Host, its report and its Node say together.

use std::net::IpAddr;

use anyhow::{Context, Result, anyhow};
use billet_api::enrol::control_plane::{ADDRESS_ANNOTATION, ROLE_LABEL};
use billet_api::enrol::message::HOLD;
use billet_api::identity::Fingerprint;
use billet_api::identity::record::Record;
use billet_api::identity::statement::Statement;
use billet_api::net::pod_ranges::Space;
use billet_api::ops::{Problem, Via};
use billet_api::text;
use billet_api::trust::Attestation;
use serde::Serialize;

use super::Review;
use crate::crds::objects::{Host, PowerOff, Report, Unverified};
use crate::rules::config_state::{Assignments, ConfigState};
use crate::rules::limits::REFRESH;

/// A host that goes on calling has a report that is younger than this, in seconds.
const SILENCE: u64 = REFRESH + 3 * HOLD;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Pending,
    Rejected,
    Conflict,
    Approved,
    /// A Host with no valid statement, such as one that kOps wrote.
    Unverified,
}

/// A machine that has a Host, or has announced itself, or both.
#[derive(Debug, Clone)]
pub struct Entry {
    /// The approved name, or else the proposed one.
    pub name: String,
    pub state: State,
    pub cause: Option<String>,
    /// Whether a Host object stands behind this entry.
    pub has_host: bool,
    /// With the newest statement that the machine has made.
    pub record: Option<Record>,
    /// What there is of a Host that has no record.
    pub unverified: Option<Unverified>,
    pub source: Option<IpAddr>,
    pub last_seen: Option<u64>,
    pub via: Option<Via>,
    /// Whether its Node is Ready, if it has one.
    pub ready: Option<bool>,
    pub attestation: Option<Attestation>,
    /// What it runs, if it has said.
    pub release: Option<String>,
    /// `None` if it has no Host, or the HostConfigs have not been read.
    pub config: Option<ConfigState>,
    /// As it last told.
    pub problem: Option<Problem>,
    pub power_off: Option<PowerOff>,
    pub is_control_plane: bool,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Rejected => "rejected",
            Self::Conflict => "conflict",
            Self::Approved => "approved",
            Self::Unverified => "unverified",
        }
    }
}

impl Entry {
    /// With what its report says, and nothing of a Host or a Node.
    pub(super) fn new(name: &str, state: State, cause: Option<String>, report: Option<&Report>) -> Self {
        Self {
            name: name.into(),
            state,
            cause,
            has_host: false,
            record: None,
            unverified: None,
            source: report.map(|report| report.source),
            last_seen: report.map(|report| report.last_seen),
            via: report.and_then(|report| report.via.clone()),
            ready: None,
            attestation: report.and_then(|report| report.attestation.clone()),
            release: report.and_then(|report| Some(report.update.as_ref()?.running.release.to_string())),
            config: None,
            problem: report.and_then(|report| report.problem.clone()),
            power_off: report.and_then(|report| report.power_off.clone()),
            is_control_plane: false,
        }
    }

    pub fn group(&self) -> &str {
        let own = self.record.as_ref().map(|record| &record.instance_group);
        own.or(self.unverified.as_ref().map(|host| &host.instance_group)).and_then(Option::as_deref).unwrap_or_default()
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        let own = self.record.as_ref().map(|record| &record.labels);
        own.or(self.unverified.as_ref().map(|host| &host.labels))?.get(key).map(String::as_str)
    }

    /// What to look at first, of all that the cluster and the host have said.
    pub fn first_problem(&self, now: u64) -> Option<Problem> {
        let age = |then: u64| text::span(now.saturating_sub(then));
        let silent_since = self.last_seen.filter(|then| self.has_host && now.saturating_sub(*then) > SILENCE);
        if let Some(PowerOff { by, at, .. }) = &self.power_off {
            Some(Problem::new("power", &format!("{by} ordered a power-off {} ago", age(*at))))
        } else if let Some(cause) = self.cause.as_ref().filter(|_| self.state != State::Unverified) {
            Some(Problem::new("approval", cause))
        } else if let Some(then) = silent_since {
            Some(Problem::new("server", &format!("it has not called for {}", age(then))))
        } else if let Some(fault) = self.attestation.as_ref().and_then(|verdict| verdict.faults.first()) {
            Some(Problem::new("attestation", fault))
        } else if self.problem.is_some() {
            self.problem.clone()
        } else if let Some(ConfigState::Failed(fault)) = &self.config {
            Some(Problem::new("config", fault))
        } else {
            (self.ready == Some(false)).then(|| Problem::new("node", "not Ready"))
        }
    }

    pub fn has_fingerprint(&self, fingerprint: Fingerprint) -> bool {
        self.record.as_ref().is_some_and(|record| record.fingerprint() == fingerprint)
    }

    /// Its Host with another machine's key. That gets all that the cluster has granted, and nothing that it asks for.
    pub fn with_new_key(&self, new: Statement) -> Result<Record> {
        if let Some(old) = self.record.clone() {
            return Ok(old.with_new_key(new));
        }
        let old = self.unverified.clone().context("the Host cannot be read")?;
        Ok(Record {
            name: self.name.parse().map_err(|cause| anyhow!("{cause}"))?,
            labels: old.labels,
            instance_group: old.instance_group,
            pod_cidrs: old.pod_cidrs,
            ..new.into()
        })
    }
}

impl Review<'_> {
    /// By name, with numbers in their order.
    pub fn entries(&self) -> Vec<Entry> {
        let (space, mut configs) =
            (self.names().space(self.services.clone()), self.configs.as_ref().map(Assignments::of));
        let hosted = self.hosts.iter().map(|(name, host)| self.hosted(name, host, &space, configs.as_mut()));
        let unapproved = |report: &&Report| self.names().hosts_of(report.statement.key).next().is_none();
        let announced = self.reports.values().flatten().filter(unapproved).map(|report| self.announced(report));
        let mut entries: Vec<Entry> = hosted.chain(announced).collect();
        entries.sort_by_cached_key(|entry| text::natural_key(&entry.name));
        entries
    }

    fn hosted(&self, name: &str, host: &Host, space: &Space, configs: Option<&mut Assignments<'_>>) -> Entry {
        let fault = |record: &Record| {
            self.names().check_ranges(record, |name, ranges| space.check(name, ranges)).and(record.taints()).err()
        };
        let (state, cause) = match host.as_ref().map(|record| self.names().approval(record.statement.key)) {
            Ok(Ok(record)) => (State::Approved, record.and_then(fault)),
            Ok(Err(cause)) => (State::Conflict, Some(cause)),
            Err(unverified) => (State::Unverified, Some(unverified.cause.clone())),
        };
        let (mut record, report) = (host.as_ref().ok().cloned(), self.report_of(host));
        if let (Some(record), Some(report)) = (&mut record, report) {
            record.statement = report.statement.clone();
        }
        let (node, said) = (
            self.nodes.get(name).filter(|_| state != State::Conflict),
            report.and_then(|report| report.config.as_ref()),
        );
        Entry {
            has_host: true,
            unverified: host.as_ref().err().cloned(),
            ready: node.map(|node| node.ready),
            config: configs.zip(record.as_ref()).map(|(configs, record)| configs.state(record, said)),
            is_control_plane: node.is_some_and(|node| node.labels.contains_key(ROLE_LABEL))
                || record.as_ref().is_some_and(|record| record.annotations.contains_key(ADDRESS_ANNOTATION)),
            record,
            ..Entry::new(name, state, cause, report)
        }
    }

    fn announced(&self, report: &Report) -> Entry {
        let statement = &report.statement;
        let locked = || "its TPM does not open its disk; see `billet trust unlock`".into();
        let cause = statement.facts.is_locked().then(locked);
        let cause = cause.or_else(|| self.names().taken(&statement.name, statement.fingerprint));
        let state = match cause {
            _ if report.rejected => State::Rejected,
            Some(_) => State::Conflict,
            None => State::Pending,
        };
        Entry {
            record: Some(statement.clone().into()),
            ..Entry::new(statement.name.as_str(), state, cause, Some(report))
        }
    }
}
