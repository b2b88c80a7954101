//! How far each host is with its HostConfigs, and each HostConfig with its hosts.

use std::collections::HashMap;

use billet_api::config::host_config::Scope;
use billet_api::config::{HostConfig, RemoteConfig};
use billet_api::enrol::message::ConfigReport;
use billet_api::identity::record::Record;
use billet_api::input::InputError;
use billet_api::text;

use crate::crds::objects::{ByName, ConfigTally, Host, Report};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ConfigState {
    Applied,
    /// The host has not taken the last change yet, or has it on trial.
    Pending,
    Failed(String),
}

impl ConfigState {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Applied => "applied",
            Self::Pending => "pending",
            Self::Failed(_) => "failed",
        }
    }
}

/// The HostConfigs of a cluster, for asking about many hosts.
#[derive(Default)]
pub struct Assignments<'a> {
    shared: Vec<&'a HostConfig>,
    own: HashMap<&'a str, Vec<&'a HostConfig>>,
    /// By the names of the HostConfigs, which most hosts have in common.
    digests: HashMap<Vec<&'a str>, String>,
}

impl<'a> Assignments<'a> {
    pub fn of(configs: &'a ByName<Result<HostConfig, InputError>>) -> Self {
        let mut all = Self::default();
        for config in configs.values().flatten() {
            match &config.scope {
                Scope::Host(name) => all.own.entry(name).or_default().push(config),
                _ => all.shared.push(config),
            }
        }
        all
    }

    fn names_and_state(&mut self, host: &Record, said: Option<&ConfigReport>) -> (Vec<&'a str>, ConfigState) {
        let candidates = self.shared.iter().chain(self.own.get(host.name.as_str()).into_iter().flatten()).copied();
        let chosen = HostConfig::select(candidates, host.name.as_str(), host.instance_group.as_deref());
        let names: Vec<&str> = chosen.iter().map(|config| &*config.name).collect();
        let digest = self.digests.entry(names.clone()).or_insert_with(|| {
            RemoteConfig { layers: chosen.iter().map(|config| config.layer()).collect(), ..RemoteConfig::default() }
                .digest()
        });
        let state = match said {
            Some(ConfigReport { fault: Some(fault), .. }) => ConfigState::Failed(text::brief(fault, 300)),
            Some(said) if said.in_force == *digest => ConfigState::Applied,
            _ => ConfigState::Pending,
        };
        (names, state)
    }

    pub fn state(&mut self, host: &Record, said: Option<&ConfigReport>) -> ConfigState {
        self.names_and_state(host, said).1
    }
}

/// The status that each HostConfig should have.
pub fn tallies(
    hosts: &ByName<Host>,
    reports: &ByName<Option<Report>>,
    configs: &ByName<Result<HostConfig, InputError>>,
) -> ByName<ConfigTally> {
    let start = |config: &Result<HostConfig, InputError>| ConfigTally {
        fault: config.as_ref().err().map(ToString::to_string).unwrap_or_default(),
        ..ConfigTally::default()
    };
    let mut all: ByName<ConfigTally> = configs.iter().map(|(name, config)| (name.clone(), start(config))).collect();
    let mut assignments = Assignments::of(configs);
    for host in hosts.values().flatten().take_while(|_| !configs.is_empty()) {
        let report = reports.get(&host.fingerprint().label()).and_then(Option::as_ref);
        let (names, state) = assignments.names_and_state(host, report.and_then(|report| report.config.as_ref()));
        for name in names {
            let Some(tally) = all.get_mut(name) else { continue };
            tally.hosts += 1;
            tally.applied += usize::from(state == ConfigState::Applied);
            if let ConfigState::Failed(fault) = &state {
                tally.failed += 1;
                if tally.fault.is_empty() {
                    tally.fault = format!("{}: {fault}", host.name);
                }
            }
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::rules::{remote_config, statement};

    #[test]
    fn a_host_counts_as_applied_only_by_what_it_would_be_sent_now() {
        let specs = [
            ("site", json!({})),
            ("own", json!({ "host": "b" })),
            ("none", json!({ "instanceGroup": "x" })),
            ("bad", json!({ "hots": "a" })),
        ];
        let configs: ByName<_> =
            specs.map(|(name, spec)| (name.into(), HostConfig::from_spec(name, name, &spec))).into();
        let records = [(1, "a"), (2, "b"), (3, "c"), (4, "d")].map(|(seed, name)| Record::from(statement(seed, name)));
        let in_force = remote_config::assemble(&configs, &ByName::new(), &records[0]).unwrap().digest();
        let report = |(host, fault): (&Record, Option<&str>)| {
            let config = Some(ConfigReport {
                in_force: in_force.clone(),
                fault: fault.map(Into::into),
                ..ConfigReport::default()
            });
            (
                host.fingerprint().label(),
                Some(Report { config, ..Report::new(host.statement.clone(), [0; 4].into(), 0) }),
            )
        };
        let reports = records.iter().zip([None, None, Some("undone")]).map(report).collect();
        let all = tallies(&records.map(|host| (host.name.to_string(), Ok(host))).into(), &reports, &configs);
        assert_eq!(all["site"], ConfigTally { hosts: 4, applied: 1, failed: 1, fault: "c: undone".into() });
        assert_eq!(
            (&all["own"], &all["none"]),
            (&ConfigTally { hosts: 1, ..ConfigTally::default() }, &ConfigTally::default())
        );
        assert!(all["bad"].fault.contains("hots"));
    }
}
