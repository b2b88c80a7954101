//! Decides whether a config from the cluster is kept.
//!
//! One that could cut the host off must reach the server. Then each service that it has restarted must stay healthy.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use billet_api::config::Config;
use billet_api::config::policy::{self, Risk};
use billet_api::ops::ServiceState;
use billet_init::services::Spec;
use tokio::time::Instant;

use crate::probe::liveness::{CONTAINERD, KUBE_PROXY, KUBELET, STEADY};

/// A call that begins sooner may still have gone the old way.
pub const SETTLING: Duration = Duration::from_secs(10);
/// Longer than a switch takes to give up on LACP or to trust a port again.
pub const REACH_DEADLINE: Duration = Duration::from_secs(120);
/// For the services to become healthy, on the slowest machine.
pub const SERVICE_DEADLINE: Duration = Duration::from_secs(300);
/// Fewer can be harmless: kube-proxy exits when its file is rewritten, and again when its Node's addresses change.
const MAX_CRASHES: u32 = 4;

/// How the host stood before the change.
#[derive(Default)]
pub struct Baseline {
    /// A service that is missing here counts as restarted by the change.
    pub specs: BTreeMap<String, Spec>,
    pub is_ready: bool,
}

/// How the host stands at one moment, by the config that it then runs.
#[derive(Clone)]
pub struct Observation {
    pub uptime: u64,
    pub kubelet: Start,
    /// Only those whose settings have been written for this config.
    pub services: BTreeMap<&'static str, Service>,
    /// Whether kubelet has the node IPs that this config chooses.
    pub has_node_ips: bool,
    pub api: Api,
    pub runs_api_server: bool,
}

/// How far the agent has come with starting kubelet and kube-proxy.
#[derive(Clone, PartialEq, Eq)]
pub enum Start {
    /// The host is free in its pool, and runs neither.
    Unwanted,
    /// For a reason that lies outside the config, such as having no credentials yet.
    Held,
    /// With what it waits for, or has failed on.
    Pending(String),
    Done,
}

#[derive(Clone)]
pub struct Service {
    pub spec: Spec,
    pub state: ServiceState,
    pub health: Result<(), String>,
}

#[derive(Clone)]
pub enum Api {
    /// With why the Node is not Ready, if it is not.
    Up(Option<String>),
    /// The cluster is known to hold the services up.
    Down(String),
    /// There is no telling whether the host or the cluster is at fault.
    Silent(String),
}

/// What a config has failed on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Check {
    Server,
    Node,
    Service(&'static str),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    Keep,
    Wait(String),
    /// Waits with no deadline, for something that the config has no part in.
    Pause(String),
    Undo(Check, String),
}

pub struct Trial {
    began: Instant,
    deadline: Instant,
    must_reach: bool,
    /// When the last call that the server answered began, if that went the new way.
    reached: Option<Instant>,
    /// The services whose settings may differ.
    suspects: Vec<&'static str>,
    /// Without its network plugin, a Node is rightly not Ready until it has another.
    changes_cni: bool,
    /// Whether the host has yet to become a Node.
    pub is_first: bool,
    pub baseline: Option<Baseline>,
    restarted: BTreeMap<&'static str, Run>,
}

/// A service since it got its latest settings.
struct Run {
    spec: Spec,
    earlier_restarts: u32,
    /// Its process, and since when that has been healthy. PID 1 ends the old one in far less than [`STEADY`].
    healthy: Option<(i32, Instant)>,
}

fn risk(old: &Config, new: &Config) -> Risk {
    policy::of_changes(old, new).iter().map(|policy| policy.risk).max().unwrap_or(Risk::None)
}

pub fn moves_addresses(old: &Config, new: &Config) -> bool {
    risk(old, new) == Risk::MovesAddresses
}

/// The services that a change may restart. Whether it does shows in their specs.
fn suspects(old: &Config, new: &Config) -> Vec<&'static str> {
    let changes = policy::of_changes(old, new);
    let services: BTreeSet<policy::Service> = changes.iter().flat_map(|policy| policy.restarts).copied().collect();
    let name = |service| match service {
        policy::Service::Containerd => CONTAINERD,
        policy::Service::Kubelet => KUBELET,
        policy::Service::KubeProxy => KUBE_PROXY,
    };
    services.into_iter().map(name).collect()
}

impl Check {
    /// Whether the host passes it now. An observation cannot show that of the server.
    pub fn passes(self, seen: &Observation) -> bool {
        match self {
            Self::Server => false,
            Self::Node => seen.kubelet == Start::Done && seen.has_node_ips && matches!(seen.api, Api::Up(None)),
            Self::Service(name) => seen.services.get(name).is_some_and(|service| {
                service.health.is_ok() && seen.uptime >= service.state.started_seconds + STEADY.as_secs()
            }),
        }
    }
}

impl Trial {
    /// `None` if the change can neither cut the host off nor restart a service.
    pub fn begin(old: &Config, new: &Config, is_first: bool, now: Instant) -> Option<Self> {
        let must_reach = risk(old, new) >= Risk::CutsOff;
        let suspects = suspects(old, new);
        if !must_reach && suspects.is_empty() {
            return None;
        }
        Some(Self {
            began: now,
            deadline: now + SERVICE_DEADLINE,
            must_reach,
            reached: None,
            suspects,
            changes_cni: old.cluster.cni != new.cluster.cni,
            is_first,
            baseline: None,
            restarted: BTreeMap::new(),
        })
    }

    pub fn must_reach(&self) -> bool {
        self.must_reach
    }

    pub fn awaits_server(&self) -> bool {
        self.must_reach && self.reached.is_none()
    }

    /// The server has answered a call that began at `dialled`.
    pub fn reached(&mut self, dialled: Instant) {
        if dialled >= self.began + SETTLING {
            self.reached = Some(dialled);
        }
    }

    /// The verdict that the server and the time give by themselves, if they give one.
    pub fn judge_reach(&self, now: Instant) -> Option<Verdict> {
        if !self.awaits_server() {
            return self.suspects.is_empty().then_some(Verdict::Keep);
        }
        if now < self.began + REACH_DEADLINE {
            return Some(Verdict::Wait("the server must be reached by them".into()));
        }
        let cause =
            format!("with its new settings the host did not reach the server in {} s", REACH_DEADLINE.as_secs());
        Some(Verdict::Undo(Check::Server, cause))
    }

    pub fn judge(&mut self, seen: &Observation, now: Instant) -> Verdict {
        self.follow_services(seen, now);
        if let Some(crash) = self.find_crash_loop(seen) {
            return crash;
        }
        if let Some(verdict) = self.judge_reach(now) {
            self.deadline = now + SERVICE_DEADLINE;
            return verdict;
        }
        match self.judge_services(seen, now) {
            Verdict::Undo(_, cause) if now < self.deadline => Verdict::Wait(cause),
            Verdict::Undo(check, cause) => {
                Verdict::Undo(check, format!("after {} s with its new settings, {cause}", SERVICE_DEADLINE.as_secs()))
            }
            Verdict::Pause(cause) => {
                self.deadline = now + SERVICE_DEADLINE;
                // A kubelet that waits for the cluster has not yet done all that it could fail on.
                self.restarted
                    .iter_mut()
                    .filter(|(name, _)| **name != CONTAINERD)
                    .for_each(|(_, run)| run.healthy = None);
                Verdict::Pause(cause)
            }
            verdict => verdict,
        }
    }

    fn follow_services(&mut self, seen: &Observation, now: Instant) {
        for name in &self.suspects {
            let Some(Service { spec, state, health }) = seen.services.get(name) else {
                self.restarted.remove(name);
                continue;
            };
            if self.baseline.as_ref().is_some_and(|before| before.specs.get(*name) == Some(spec)) {
                self.restarted.remove(name);
                continue;
            }
            let fresh = || Run { spec: spec.clone(), earlier_restarts: state.restarts, healthy: None };
            let run = self.restarted.entry(name).or_insert_with(fresh);
            if run.spec != *spec {
                *run = fresh();
            }
            run.healthy = match (state.pid, run.healthy) {
                _ if health.is_err() => None,
                (Some(pid), Some((earlier, since))) if pid == earlier => Some((pid, since)),
                (pid, _) => pid.map(|pid| (pid, now)),
            };
        }
    }

    fn find_crash_loop(&self, seen: &Observation) -> Option<Verdict> {
        self.restarted.iter().find_map(|(name, run)| {
            let state = &seen.services.get(name)?.state;
            let how = state.last_exit.as_deref()?;
            if state.restarts.saturating_sub(run.earlier_restarts) < MAX_CRASHES {
                return None;
            }
            Some(Verdict::Undo(Check::Service(name), format!("{name} keeps crashing with its new settings: it {how}")))
        })
    }

    /// As if the deadline had passed.
    fn judge_services(&self, seen: &Observation, now: Instant) -> Verdict {
        let obstacle = self.find_unhealthy(seen, CONTAINERD).or_else(|| self.find_unstarted(seen));
        let obstacle = obstacle.or_else(|| self.find_api_fault(seen));
        let obstacle = obstacle.or_else(|| self.find_unhealthy(seen, KUBELET));
        if let Some(verdict) = obstacle.or_else(|| self.find_unhealthy(seen, KUBE_PROXY)) {
            return verdict;
        }
        let must_be_ready = self.baseline.as_ref().is_some_and(|before| before.is_ready) && !self.changes_cni;
        if let Api::Up(Some(cause)) = &seen.api
            && must_be_ready
            && self.restarted.contains_key(KUBELET)
        {
            return Verdict::Undo(Check::Node, format!("the Node is not Ready: {cause}"));
        }
        let Some(youngest) = self.restarted.values().filter_map(|run| run.healthy).map(|(_, since)| since).max() else {
            return Verdict::Keep;
        };
        if now < youngest + STEADY {
            let names = billet_api::text::list(self.restarted.keys());
            return Verdict::Wait(format!("{names} must stay healthy for {} s", STEADY.as_secs()));
        }
        // kube-proxy's new rules may have come after the first call.
        if self.must_reach && self.reached < Some(youngest) {
            return Verdict::Undo(Check::Server, "the server is not reached".into());
        }
        Verdict::Keep
    }

    fn find_unhealthy(&self, seen: &Observation, name: &'static str) -> Option<Verdict> {
        let run = self.restarted.get(name)?;
        let Service { state, health, .. } = seen.services.get(name)?;
        let mut cause = format!("{name} {}", health.as_ref().err()?);
        if let Some(how) = state.last_exit.as_ref().filter(|_| state.restarts > run.earlier_restarts) {
            cause = format!("{cause}; it {how}");
        }
        Some(Verdict::Undo(Check::Service(name), cause))
    }

    fn find_unstarted(&self, seen: &Observation) -> Option<Verdict> {
        let has_runtime = seen.services.contains_key(CONTAINERD);
        if has_runtime && self.suspects == [CONTAINERD] {
            return None;
        }
        let no_ips = "kubelet has not got the node IPs that they ask for";
        match &seen.kubelet {
            Start::Unwanted => None,
            Start::Pending(cause) => Some(Verdict::Undo(Check::Node, cause.clone())),
            // To go back would make the Node with an address that was not meant for it.
            _ if has_runtime && !seen.has_node_ips && !self.is_first => Some(Verdict::Undo(Check::Node, no_ips.into())),
            Start::Held => Some(Verdict::Pause("kubelet must start by them".into())),
            Start::Done => None,
        }
    }

    fn find_api_fault(&self, seen: &Observation) -> Option<Verdict> {
        if self.restarted.keys().all(|name| *name == CONTAINERD) {
            return None;
        }
        match &seen.api {
            Api::Up(_) => None,
            Api::Silent(cause) if self.must_reach || seen.runs_api_server => {
                Some(Verdict::Undo(Check::Node, cause.clone()))
            }
            Api::Silent(cause) | Api::Down(cause) => {
                Some(Verdict::Pause(format!("{cause}; the trial waits for that to end")))
            }
        }
    }
}
