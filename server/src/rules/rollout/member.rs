//! Where each host stands, and what it lacks of an order.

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
    /// What the controller last gave it, and what the order has for it.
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
    pub fn members(&self, order: &RolloutSpec, now: u64, watched: impl Fn(&str, &ConfigReport) -> bool) -> Vec<Member> {
        let (mut members, mut declared) = (Vec::new(), BTreeMap::new());
        for (name, host) in self.hosts.iter().filter_map(|(name, host)| Some((name, host.as_ref().ok()?))) {
            let node = self.nodes.get(name).filter(|node| node.owner == Some(host.fingerprint()));
            let report = self.reports.get(&host.fingerprint().label()).and_then(Option::as_ref);
            let (group, said) =
                (host.instance_group.clone().unwrap_or_default(), report.and_then(|r| r.config.as_ref()));
            let ((place, settings), own) = (order.fleet.group(&group), self.configs.get(&config_name(name)));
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
                declared_config: declared.entry(place).or_insert_with(|| order.fleet.config_for(settings)).clone(),
                is_in_force: said.is_some_and(|said| digest.as_ref() == Some(&said.in_force)),
                config_fault: said.and_then(|said| said.fault.clone()),
                has_rejected: digest.is_some() && said.is_some_and(|said| said.rejected == digest),
                checks_services: said.is_some_and(|said| said.checks_services),
            });
        }
        members.sort_by_cached_key(|member| {
            (!member.is_control_plane, order.fleet.group(&member.group).0, member.group.clone())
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
    pub fn settings<'a>(&self, order: &'a RolloutSpec) -> &'a Group {
        order.fleet.group(&self.group).1
    }

    /// Why it keeps a release other than the order's, if it does.
    pub fn exemption(&self, order: &RolloutSpec) -> Option<String> {
        match &self.update {
            _ if order.fleet.skips(&self.name) => Some("the Fleet skips it".into()),
            _ if self.is_free => Some("it is free in its pool, and catches up once it is claimed".into()),
            None => Some("it has not called `billet serve`".into()),
            Some(report) => report.unable.clone().filter(|_| self.differs(order)),
        }
    }

    /// Why the order will not get it to where the Fleet wants it, if that is plain already.
    pub fn shortfall(&self, order: &RolloutSpec) -> Option<String> {
        if order.fleet.skips(&self.name) || self.is_free {
            return None;
        }
        let has_config = self.declared_config != no_config();
        match &self.update {
            // It is approved ahead of its delivery, or the Fleet has nothing for it.
            None if self.node.is_none() || (order.target.is_none() && !has_config) => None,
            _ if let Some(cause) = self.exemption(order) => Some(cause),
            _ if self.is_pending(order) => None,
            _ if self.is_calling => Some("it is on, but its kubelet is down".into()),
            _ if !has_config || self.is_in_force => None,
            _ => self.config_fault.as_ref().map(|fault| format!("it has not taken its config: {fault}")),
        }
    }

    /// What its drain may destroy.
    pub fn allowed(&self, order: &RolloutSpec) -> Allowed {
        order.allowed.union(self.settings(order).allowed())
    }

    /// Whether a turn would evict its pods. Without kubelet none can leave, so a config that may mend it comes first.
    pub fn needs_drain(&self, order: &RolloutSpec) -> bool {
        let is_disruptive = self.needs_release(order) || (self.needs_config(order) && self.is_ready());
        is_disruptive && self.settings(order).drain && self.node.is_some() && !self.is_off()
    }

    fn differs(&self, order: &RolloutSpec) -> bool {
        self.update.iter().zip(&order.target).any(|(report, target)| report.running.release != target.release)
    }

    pub fn needs_release(&self, order: &RolloutSpec) -> bool {
        self.differs(order) && self.exemption(order).is_none()
    }

    pub fn needs_config(&self, order: &RolloutSpec) -> bool {
        self.config != self.declared_config && self.update.is_some() && !self.is_free && !order.fleet.skips(&self.name)
    }

    pub fn is_pending(&self, order: &RolloutSpec) -> bool {
        self.needs_release(order) || self.needs_config(order)
    }

    pub fn progress(&self, order: &RolloutSpec) -> Option<&Progress> {
        self.update.as_ref()?.progress(order.id)
    }

    /// Why it has gone back from the order's release, if it has.
    pub fn failure(&self, order: &RolloutSpec) -> Option<&Failure> {
        let failed = &self.update.as_ref().filter(|_| self.needs_release(order))?.failed;
        Failure::find(failed, &order.target.as_ref()?.release, order.retry)
    }

    pub fn trial(&self) -> Option<&String> {
        self.update.as_ref()?.trial.as_ref()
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
