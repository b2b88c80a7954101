//! Where each host stands, and what it lacks of a spec.

use std::collections::BTreeMap;

use billet_api::config::{HostConfig, Source};
use billet_api::enrol::control_plane::{ADDRESS_ANNOTATION, ROLE_LABEL};
use billet_api::enrol::message::{ConfigReport, HOLD};
use billet_api::input::InputError;
use billet_api::labels::POOL_LABEL;
use billet_api::release::update::{self, EtcdHealth, Failure, Progress};

use crate::crds::fleet::{Allowed, Group};
use crate::crds::objects::{ByName, Host, NodeFacts, Report};
use crate::crds::rollout::RolloutSpec;
use crate::rules::remote_config;

/// Of the HostConfigs that the controller writes, one for each host. They sort before the operator's own for that
/// host, which therefore win.
const PREFIX: &str = "0-fleet.";
/// A host calls after each wait for news. One that has missed two calls is off.
const CALLS: u64 = 2 * HOLD + 40;

pub type Configs = ByName<Result<HostConfig, InputError>>;

#[derive(Debug, Clone, Default)]
pub struct Member {
    pub name: String,
    /// Empty if it has none.
    pub group: String,
    pub is_control_plane: bool,
    /// Whether its release brings the API server that it runs.
    pub runs_api_server: bool,
    /// Whether it waits in a pool.
    pub is_free: bool,
    pub node: Option<NodeState>,
    /// Whether it calls the server although its Node is silent.
    pub is_calling: bool,
    pub update: Option<update::Report>,
    /// What the controller last gave it, and what the spec has for it.
    pub config: String,
    pub declared_config: String,
    /// Whether it runs by all its HostConfigs as they are now. If not, with what it says of that.
    pub is_in_force: bool,
    pub config_fault: Option<String>,
    /// Whether it has refused or undone those very HostConfigs.
    pub has_rejected: bool,
    /// Whether its agent sees its services run well by a config before it reports that as in force.
    pub checks_services: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct NodeState {
    pub is_ready: bool,
    /// Its kubelet no longer reports.
    pub is_silent: bool,
    pub is_cordoned: bool,
}

pub struct Objects<'a> {
    pub hosts: &'a ByName<Host>,
    pub nodes: &'a ByName<NodeFacts>,
    pub reports: &'a ByName<Option<Report>>,
    pub configs: &'a Configs,
}

pub fn config_name(host: &str) -> String {
    format!("{PREFIX}{host}")
}

pub fn no_config() -> String {
    Source::default().to_text()
}

impl Objects<'_> {
    /// In the order of their turns. [`Member::is_in_force`] costs a hash, and is worked out only for the `watched`.
    pub fn members(&self, spec: &RolloutSpec, now: u64, watched: impl Fn(&str, &ConfigReport) -> bool) -> Vec<Member> {
        let (mut members, mut declared) = (Vec::new(), BTreeMap::new());
        for (name, host) in self.hosts.iter().filter_map(|(name, host)| Some((name, host.as_ref().ok()?))) {
            let node = self.nodes.get(name).filter(|node| node.owner == Some(host.fingerprint()));
            let report = self.reports.get(&host.fingerprint().label()).and_then(Option::as_ref);
            let (group, said) =
                (host.instance_group.clone().unwrap_or_default(), report.and_then(|r| r.config.as_ref()));
            let ((place, settings), own) = (spec.fleet.group(&group), self.configs.get(&config_name(name)));
            let sent = match said {
                Some(said) if watched(name, said) => remote_config::assemble(self.configs, &ByName::new(), host).ok(),
                _ => None,
            };
            let digest = sent.map(|sent| sent.digest());
            let runs_api_server = host.annotations.contains_key(ADDRESS_ANNOTATION);
            let has_role = node.is_some_and(|node| node.labels.contains_key(ROLE_LABEL));
            members.push(Member {
                name: name.clone(),
                group,
                is_control_plane: settings.control_plane || has_role || runs_api_server,
                runs_api_server,
                is_free: host.labels.contains_key(POOL_LABEL) && remote_config::claim(self.configs, host).is_none(),
                node: node.map(|node| NodeState {
                    is_ready: node.ready,
                    is_silent: node.silent_since.is_some(),
                    is_cordoned: node.is_cordoned,
                }),
                is_calling: node
                    .zip(report)
                    .is_some_and(|(node, r)| node.is_only_kubelet_down(r.last_seen, CALLS, now)),
                update: report.and_then(|report| report.update.clone()),
                config: own.and_then(|own| own.as_ref().ok()).map_or_else(no_config, |own| own.text.clone()),
                declared_config: declared.entry(place).or_insert_with(|| spec.fleet.config_for(settings)).clone(),
                is_in_force: said.is_some_and(|said| digest.as_ref() == Some(&said.in_force)),
                config_fault: said.and_then(|said| said.fault.clone()),
                has_rejected: digest.is_some() && said.is_some_and(|said| said.rejected == digest),
                checks_services: said.is_some_and(|said| said.checks_services),
            });
        }
        members.sort_by_cached_key(|member| {
            (!member.is_control_plane, spec.fleet.group(&member.group).0, member.group.clone())
        });
        members
    }

    /// The controller's HostConfigs that say nothing, or whose hosts are gone.
    pub fn prunable(&self) -> Vec<String> {
        let empty = no_config();
        let is_idle = |(name, config): &(&String, &Result<HostConfig, InputError>)| {
            let is_empty = config.as_ref().is_ok_and(|config| config.text == empty);
            name.strip_prefix(PREFIX).is_some_and(|host| is_empty || !self.hosts.contains_key(host))
        };
        self.configs.iter().filter(is_idle).map(|(name, _)| name.clone()).collect()
    }
}

impl Member {
    pub fn settings<'a>(&self, spec: &'a RolloutSpec) -> &'a Group {
        spec.fleet.group(&self.group).1
    }

    /// Why it keeps a release other than the spec's, if it does.
    pub fn exemption(&self, spec: &RolloutSpec) -> Option<String> {
        match &self.update {
            _ if spec.fleet.skips(&self.name) => Some("the Fleet skips it".into()),
            _ if self.is_free => Some("it is free in its pool, and catches up once it is claimed".into()),
            None => Some("it has not called `billet serve`".into()),
            Some(report) => report.unable.clone().filter(|_| self.differs(spec)),
        }
    }

    /// Why the spec will not get it to where the Fleet wants it, if that is plain already.
    pub fn shortfall(&self, spec: &RolloutSpec) -> Option<String> {
        if spec.fleet.skips(&self.name) || self.is_free {
            return None;
        }
        let has_config = self.declared_config != no_config();
        match &self.update {
            // It is approved ahead of its delivery, or the Fleet has nothing for it.
            None if self.node.is_none() || (spec.target.is_none() && !has_config) => None,
            _ if let Some(cause) = self.exemption(spec) => Some(cause),
            _ if self.is_pending(spec) => None,
            _ if self.is_calling => Some("it is on, but its kubelet is down".into()),
            _ if !has_config || self.is_in_force => None,
            _ => self.config_fault.as_ref().map(|fault| format!("it has not taken its config: {fault}")),
        }
    }

    /// What its drain may destroy.
    pub fn allowed(&self, spec: &RolloutSpec) -> Allowed {
        spec.allowed.union(self.settings(spec).allowed())
    }

    /// Whether a turn would evict its pods. Without kubelet none can leave, so a config that may mend it comes first.
    pub fn needs_drain(&self, spec: &RolloutSpec) -> bool {
        let is_disruptive = self.needs_release(spec) || (self.needs_config(spec) && self.is_ready());
        is_disruptive && self.settings(spec).drain && self.node.is_some() && !self.is_off()
    }

    fn differs(&self, spec: &RolloutSpec) -> bool {
        self.update.iter().zip(&spec.target).any(|(report, target)| report.running.release != target.release)
    }

    pub fn needs_release(&self, spec: &RolloutSpec) -> bool {
        self.differs(spec) && self.exemption(spec).is_none()
    }

    pub fn needs_config(&self, spec: &RolloutSpec) -> bool {
        self.config != self.declared_config && self.update.is_some() && !self.is_free && !spec.fleet.skips(&self.name)
    }

    pub fn is_pending(&self, spec: &RolloutSpec) -> bool {
        self.needs_release(spec) || self.needs_config(spec)
    }

    pub fn progress(&self, spec: &RolloutSpec) -> Option<&Progress> {
        self.update.as_ref()?.progress(spec.id)
    }

    /// Why it has gone back from the spec's release, if it has.
    pub fn failure(&self, spec: &RolloutSpec) -> Option<&Failure> {
        let failed = &self.update.as_ref().filter(|_| self.needs_release(spec))?.failed;
        Failure::find(failed, &spec.target.as_ref()?.release, spec.retry)
    }

    pub fn trial(&self) -> Option<&String> {
        self.update.as_ref()?.trial.as_ref()
    }

    pub fn has_kubelet(&self) -> bool {
        !self.update.as_ref().is_some_and(|report| report.running.without_kubernetes)
    }

    pub fn is_ready(&self) -> bool {
        self.node.is_some_and(|node| node.is_ready)
    }

    pub fn etcd(&self) -> Option<&EtcdHealth> {
        self.update.as_ref()?.etcd.as_ref()
    }

    /// Whether neither its kubelet nor its agent is heard from.
    pub fn is_off(&self) -> bool {
        self.node.is_some_and(|node| node.is_silent) && !self.is_calling
    }

    pub fn is_cordoned(&self) -> bool {
        self.node.is_some_and(|node| node.is_cordoned)
    }
}
