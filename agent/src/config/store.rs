//! Holds the config from each source. A change from the cluster is on trial until the host is seen to work by it, and
//! is undone otherwise. Nothing here reads a clock or a file.

use std::time::Duration;

use billet_api::config::{Config, Layer, RemoteConfig, Source};
use billet_api::enrol::message::ConfigReport;
use billet_api::input::InputError;
use billet_api::version::Version;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::local::Local;
use super::trial::{Baseline, Check, Observation, Trial, Verdict, moves_addresses};
use crate::model::config::{ConfigStatus, TRIAL_PACE};
use crate::model::events;
use crate::model::state::Stored;

/// How often the services are asked while nothing is expected to happen soon.
const SLOW_PACE: Duration = Duration::from_secs(10);
/// If the old config takes longer than this to pass the check that the new one failed, the fault lay elsewhere.
const COUNTER_TRIAL: Duration = Duration::from_secs(120);
/// How often one config is tried when no trial of it shows it to be at fault.
const MAX_TRIALS: u32 = 3;

/// Layers, and the config that they give over the local sources.
#[derive(Clone, Default)]
struct Resolved {
    layers: Vec<Layer>,
    config: Config,
}

struct OnTrial {
    resolved: Resolved,
    trial: Trial,
    /// The latest, which is a wait or a pause.
    verdict: Verdict,
}

/// Layers that are not tried again until they change, or the agent starts anew.
struct Refused {
    layers: Vec<Layer>,
    cause: String,
    /// The check that they failed and when, until the good config has passed it.
    counter_trial: Option<(Check, Instant)>,
}

/// The trials of one config that never came to a verdict. A config that brings the host down ends its own trial.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unfinished {
    digest: String,
    trials: u32,
}

impl Stored for Unfinished {
    const FILE: &str = "config-trial.json";
}

#[derive(Default)]
pub struct ConfigStore {
    /// Whether the host has yet to become a Node.
    pub is_joining: bool,
    pub unfinished: Unfinished,
    /// kubelet's.
    pub kubernetes: Option<Version>,
    local: Local,
    /// It lies between the local sources and the HostConfigs.
    kops: RemoteConfig,
    /// Why the last one from kOps is not in force.
    kops_fault: Option<String>,
    good: Resolved,
    trial: Option<OnTrial>,
    refused: Option<Refused>,
    /// How often the latest layers have been undone.
    undone: u32,
    /// The last that was sent, for its secrets and omissions.
    latest: RemoteConfig,
    /// Why the server sent nothing.
    withheld: Option<String>,
    reported: Option<ConfigReport>,
}

impl ConfigStore {
    pub fn new(local: Local, kops: RemoteConfig, stored: RemoteConfig) -> Self {
        let good = Resolved { layers: Vec::new(), config: local.config() };
        let mut store = Self { local, good, latest: stored.clone(), ..Self::default() };
        store.set_kops(kops);
        match store.resolve(&stored.layers) {
            Ok(resolved) => store.good = resolved,
            Err(error) => store.refuse(stored.layers, error.to_string(), None),
        }
        store
    }

    /// After a rollback, the stored HostConfigs may have keys that only the newer release knew.
    pub fn or_last_good(mut self, last_good: &RemoteConfig) -> Self {
        if let (Some(_), Ok(resolved)) = (&self.refused, self.resolve(&last_good.layers)) {
            self.good = resolved;
        }
        self
    }

    pub fn set_kops(&mut self, offered: RemoteConfig) {
        let earlier = std::mem::replace(&mut self.kops, offered);
        let tried = self.trial.as_ref().map(|on_trial| self.resolve(&on_trial.resolved.layers));
        match self.resolve(&self.good.layers).and_then(|good| Ok((good, tried.transpose()?))) {
            Ok((good, tried)) => {
                self.good = good;
                if let Some((on_trial, tried)) = self.trial.as_mut().zip(tried) {
                    on_trial.resolved = tried;
                }
                self.kops_fault = None;
                self.keep_labels_and_taints();
            }
            Err(error) => (self.kops, self.kops_fault) = (earlier, Some(format!("{error}; going on without it"))),
        }
    }

    fn resolve(&self, layers: &[Layer]) -> Result<Resolved, InputError> {
        let remote = self.kops.layers.iter().chain(layers);
        let sources = remote.clone().map(Layer::parse_remote).collect::<Result<Vec<Source>, InputError>>()?;
        let all = self.local.with(&remote.map(|layer| &*layer.origin).zip(&sources).collect::<Vec<_>>())?;
        Ok(Resolved { layers: layers.into(), config: all.config().clone() })
    }

    fn in_force(&self) -> &Resolved {
        self.trial.as_ref().map_or(&self.good, |on_trial| &on_trial.resolved)
    }

    pub fn config(&self) -> &Config {
        &self.in_force().config
    }

    pub fn logins(&self) -> RemoteConfig {
        let mut logins = RemoteConfig { proxy_login: self.latest.proxy_login.clone(), ..RemoteConfig::default() };
        logins
            .registry_logins
            .extend(self.kops.registry_logins.clone().into_iter().chain(self.latest.registry_logins.clone()));
        logins
    }

    /// What a reboot may start from. That is never a config on trial, but for a host's first: its Node must not be
    /// made without it, and the host has no better one.
    pub fn lasting(&self) -> RemoteConfig {
        let layers = match &self.trial {
            Some(OnTrial { resolved, trial, .. }) if trial.is_first && !trial.awaits_server() => &resolved.layers,
            _ => &self.good.layers,
        };
        RemoteConfig { layers: layers.clone(), omissions: Vec::new(), ..self.latest.clone() }
    }

    pub fn fault(&self) -> Option<String> {
        let refused =
            self.refused.iter().map(|refused| format!("{}; the last good config stays in force", refused.cause));
        let all: Vec<String> = refused
            .chain(self.kops_fault.clone())
            .chain(self.withheld.clone())
            .chain(self.latest.omissions.iter().cloned())
            .collect();
        (!all.is_empty()).then(|| all.join("; "))
    }

    pub fn report(&self) -> ConfigReport {
        let local = [self.local.layers(), self.kops.layers.clone()].concat();
        ConfigReport {
            local,
            in_force: digest(&self.good.layers),
            fault: self.fault(),
            rejected: self.refused.as_ref().map(|refused| digest(&refused.layers)),
            checks_services: true,
        }
    }

    /// Whether a trial needs the server to be called often, and on a new connection each time.
    pub fn is_on_trial(&self) -> bool {
        let needs_calls =
            |on_trial: &OnTrial| on_trial.trial.must_reach() && matches!(on_trial.verdict, Verdict::Wait(_));
        self.trial.as_ref().is_some_and(needs_calls)
    }

    /// What the trial waits for, if there is one.
    pub fn awaited(&self) -> Option<String> {
        match &self.trial.as_ref()?.verdict {
            Verdict::Wait(cause) | Verdict::Pause(cause) => Some(format!("trying new settings: {cause}")),
            Verdict::Keep | Verdict::Undo(..) => None,
        }
    }

    /// The time between observations, if any are needed.
    pub fn pace(&self) -> Option<Duration> {
        match (&self.trial, &self.refused) {
            (Some(OnTrial { verdict: Verdict::Wait(_), .. }), _) => Some(TRIAL_PACE),
            (Some(_), _) | (_, Some(Refused { counter_trial: Some(_), .. })) => Some(SLOW_PACE),
            _ => None,
        }
    }

    pub fn are_addresses_on_trial(&self) -> bool {
        let awaits_server = self.trial.as_ref().is_some_and(|on_trial| on_trial.trial.awaits_server());
        awaits_server && moves_addresses(&self.good.config, self.config())
    }

    /// Gives a new trial how the host stands by the good config. That must be before the services hear of the new one.
    pub fn take_baseline(&mut self, observe: impl FnOnce(&Config) -> Baseline) {
        if let Some(OnTrial { trial, .. }) = &mut self.trial {
            trial.baseline.get_or_insert_with(|| observe(&self.good.config));
        }
    }

    /// Whether `billet serve` has sent or withheld a config since the agent started.
    pub fn has_heard_server(&self) -> bool {
        self.reported.is_some()
    }

    /// The HostConfigs in force.
    pub fn origins(&self) -> String {
        billet_api::text::list(self.in_force().layers.iter().map(|layer| &layer.origin))
    }

    pub fn status(&self) -> ConfigStatus {
        ConfigStatus {
            report: self.report(),
            is_unreported: self.is_unreported(),
            needs_calls: self.is_on_trial(),
            trial: self.awaited(),
            local_faults: self.local.faults.clone(),
            has_kops_config: !self.kops.layers.is_empty(),
        }
    }

    pub fn is_unreported(&self) -> bool {
        self.reported.as_ref().is_some_and(|reported| *reported != self.report())
    }

    /// The server has answered a call that began at `dialled`.
    pub fn reached(&mut self, dialled: Instant) {
        self.end_counter_trial(|check| check == Check::Server, dialled);
        if let Some(on_trial) = &mut self.trial {
            on_trial.trial.reached(dialled);
        }
        self.expire(dialled);
    }

    /// Ends a trial whose verdict does not depend on the services.
    pub fn expire(&mut self, now: Instant) {
        if let Some(verdict) = self.trial.as_ref().and_then(|on_trial| on_trial.trial.judge_reach(now)) {
            self.conclude(verdict, now);
        }
    }

    pub fn observe(&mut self, seen: &Observation, now: Instant) {
        self.end_counter_trial(|check| check.passes(seen), now);
        if let Some(verdict) = self.trial.as_mut().map(|on_trial| on_trial.trial.judge(seen, now)) {
            self.conclude(verdict, now);
        }
    }

    fn conclude(&mut self, verdict: Verdict, now: Instant) {
        let Some(on_trial) = self.trial.take() else { return };
        match verdict {
            Verdict::Wait(_) | Verdict::Pause(_) => return self.trial = Some(OnTrial { verdict, ..on_trial }),
            Verdict::Keep => self.good = on_trial.resolved,
            Verdict::Undo(check, cause) => {
                events::warning("ConfigUndone", &cause);
                self.undone += 1;
                let counter_trial = (self.undone < MAX_TRIALS).then_some((check, now));
                self.refuse(on_trial.resolved.layers, cause, counter_trial);
            }
        }
        self.unfinished = Unfinished::default();
    }

    /// An outage, or a service that was broken anyway, is not held against a config: it is tried again after that.
    fn end_counter_trial(&mut self, passes: impl Fn(Check) -> bool, now: Instant) {
        let Some(refused) = &mut self.refused else { return };
        if let Some((_, began)) = refused.counter_trial.take_if(|(check, began)| now >= *began && passes(*check))
            && now > began + COUNTER_TRIAL
        {
            self.refused = None;
        }
    }

    fn refuse(&mut self, layers: Vec<Layer>, cause: String, counter_trial: Option<(Check, Instant)>) {
        self.refused = Some(Refused { layers, cause, counter_trial });
        self.keep_labels_and_taints();
    }

    /// kubelet sets these only when it makes its Node, so a host that joins without them would lack them for good.
    fn keep_labels_and_taints(&mut self) {
        let Some(refused) = self.refused.as_ref().filter(|_| self.is_joining) else { return };
        let own = &mut self.good.config.node;
        for source in refused.layers.iter().filter_map(|layer| layer.parse_remote().ok()) {
            let meant = &source.config().node;
            own.labels.extend(meant.labels.clone());
            if !meant.taints.is_empty() {
                own.taints.clone_from(&meant.taints);
            }
        }
    }

    /// The server's answer to `report`.
    pub fn offer(&mut self, offered: RemoteConfig, report: ConfigReport, now: Instant) {
        let layers = offered.layers.clone();
        if layers != self.latest.layers {
            self.undone = 0;
        }
        (self.latest, self.withheld, self.reported) = (offered, None, Some(report));
        self.refused.take_if(|refused| refused.layers != layers);
        if self.refused.is_some() || layers == self.in_force().layers {
            return;
        }
        self.trial = None;
        if let Err(cause) = self.begin(&layers, now) {
            self.refuse(layers, cause, None);
        }
    }

    /// Puts `layers` in force, on trial if they need one.
    fn begin(&mut self, layers: &[Layer], now: Instant) -> Result<(), String> {
        let earlier = std::mem::take(&mut self.unfinished);
        let resolved = self.resolve(layers).map_err(|error| error.to_string())?;
        // A fault that the host has already must not stand in the way of a change that mends something else.
        let known = self.good.config.component_faults(self.kubernetes.as_ref());
        let faults = resolved.config.component_faults(self.kubernetes.as_ref());
        if let Some(fault) = faults.iter().find(|fault| fault.is_fatal && !known.contains(fault)) {
            return Err(fault.to_string());
        }
        let Some(trial) = Trial::begin(&self.good.config, &resolved.config, self.is_joining, now) else {
            self.good = resolved;
            return Ok(());
        };
        let digest = digest(layers);
        let trials = if earlier.digest == digest { earlier.trials } else { 0 };
        if trials >= MAX_TRIALS {
            return Err(format!("the host or its agent restarted in each of {MAX_TRIALS} trials of its new settings"));
        }
        self.unfinished = Unfinished { digest, trials: trials + 1 };
        let verdict = trial.judge_reach(now).unwrap_or(Verdict::Wait("the services must start by them".into()));
        self.trial = Some(OnTrial { resolved, trial, verdict });
        Ok(())
    }

    pub fn withheld(&mut self, cause: String, report: ConfigReport) {
        (self.withheld, self.reported) = (Some(cause), Some(report));
    }
}

fn digest(layers: &[Layer]) -> String {
    RemoteConfig { layers: layers.into(), ..RemoteConfig::default() }.digest()
}

#[cfg(test)]
mod tests;
