//! Runs services as the policy says, and is the only one to reap.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use billet_api::ops::ServiceState;
use billet_sys::{console, files, logs, paths, uptime};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, setsid};

use crate::output::Output;
use crate::policy::{Action, MAX_SILENCE, Policy};
use crate::services::{self, Spec};

/// The service that is the agent's own child.
pub const AGENT: &str = "agent";

#[derive(Default)]
pub struct Supervisor {
    services: BTreeMap<String, Service>,
    published: Vec<ServiceState>,
}

#[derive(Default)]
struct Service {
    policy: Policy,
    pid: Option<Pid>,
    log: Option<Output>,
    /// What the child is told of it.
    state: ServiceState,
}

impl Supervisor {
    /// Takes over whatever runs already, which after a panic is everything.
    pub fn resume() -> Self {
        let mut supervisor = Self::default();
        let agent = Spec { command: vec![files::AGENT.into(), "node".into()], ..Spec::default() };
        supervisor.services.entry(AGENT.into()).or_default().policy.want(Some(&agent));
        supervisor.want(&services::wanted());
        for state in services::states() {
            let service = supervisor.services.entry(state.name.clone()).or_default();
            service.pid = state.pid.map(Pid::from_raw).filter(|pid| kill(*pid, None).is_ok());
            service.pid.inspect(|_| service.policy.adopt(Instant::now()));
            service.state = state;
        }
        supervisor
    }

    /// Sets which services should run beside the agent's child.
    pub fn want(&mut self, specs: &BTreeMap<String, Spec>) {
        for name in specs.keys() {
            self.services.entry(name.clone()).or_default();
        }
        for (name, service) in self.services.iter_mut().filter(|(name, _)| *name != AGENT) {
            service.policy.want(specs.get(name));
        }
    }

    pub fn note_heartbeat(&mut self, sender: Pid) {
        if let Some(service) = self.services.values_mut().find(|service| service.pid == Some(sender)) {
            service.policy.note_heartbeat(Instant::now());
        }
    }

    pub fn stop(&mut self, name: &str) {
        if let Some(service) = self.services.get_mut(name) {
            service.policy.want(None);
        }
    }

    /// Reaps, then does what is due. Returns how long it is until something else is.
    pub fn converge(&mut self) -> Option<Duration> {
        self.reap();
        let next = self.services.iter_mut().filter_map(|(name, service)| service.converge(name)).min();
        let states: Vec<ServiceState> = self.services.iter().map(|(name, service)| service.state(name)).collect();
        if states != self.published && services::publish(&states).is_ok() {
            self.published = states;
        }
        next.map(|time| time.saturating_duration_since(Instant::now()))
    }

    fn reap(&mut self) {
        loop {
            let (pid, how) = match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::Exited(pid, status)) => (pid, format!("exited with status {status}")),
                Ok(WaitStatus::Signaled(pid, signal, _)) => (pid, format!("was killed by {signal}")),
                // A process died of a signal that has no name here, and its id is lost with the error.
                Err(nix::Error::EINVAL) => {
                    match self.services.values().filter_map(|s| s.pid).find(|pid| kill(*pid, None).is_err()) {
                        Some(pid) => (pid, "was killed by a real-time signal".into()),
                        None => continue,
                    }
                }
                _ => return,
            };
            if let Some((name, service)) = self.services.iter_mut().find(|(_, service)| service.pid == Some(pid)) {
                service.ended(name, &how);
            }
        }
    }
}

impl Service {
    fn state(&self, name: &str) -> ServiceState {
        let (name, pid, failures) = (name.into(), self.pid.map(Pid::as_raw), self.policy.failures());
        ServiceState { name, pid, failures, ..self.state.clone() }
    }

    fn converge(&mut self, name: &str) -> Option<Instant> {
        loop {
            match self.policy.next(Instant::now()) {
                Action::Start(spec) => match self.start(name, &spec) {
                    Ok(pid) => (self.pid, self.state.started_seconds) = (Some(pid), uptime().as_secs()),
                    Err(error) => self.ended(name, &format!("cannot start: {error:#}")),
                },
                Action::Terminate => drop(self.pid.map(|pid| kill(pid, Signal::SIGTERM))),
                Action::Kill => drop(self.pid.map(|pid| kill(pid, Signal::SIGKILL))),
                Action::KillStuck => {
                    logs::announce(&format!("{name} has sent no heartbeat for {} s", MAX_SILENCE.as_secs()));
                    let _ = self.pid.map(|pid| kill(pid, Signal::SIGKILL));
                }
                Action::Wait(until) => return until,
            }
        }
    }

    fn ended(&mut self, name: &str, how: &str) {
        self.pid = None;
        if let Some(delay) = self.policy.ended(Instant::now()) {
            let last = self.log.as_ref().and_then(Output::last_line).map(|line| format!("; its last line: {line}"));
            let last = billet_api::text::brief(&last.unwrap_or_default(), 500);
            if name == AGENT {
                console::show_lines();
            }
            logs::announce(&format!("{name} {how}; restarting it in {delay:?}{last}"));
            self.state.restarts = self.state.restarts.saturating_add(1);
            self.state.last_exit = Some(format!("{how}{last}"));
        }
    }

    fn start(&mut self, name: &str, spec: &Spec) -> Result<Pid> {
        let log = match &mut self.log {
            Some(log) => log,
            none => none.insert(Output::open(paths::LOGS.as_ref(), name)?),
        };
        let group = format!("/sys/fs/cgroup/system/{name}");
        fs::create_dir_all(&group)?;
        let members = File::options().write(true).open(format!("{group}/cgroup.procs"))?;
        let (program, arguments) = spec.command.split_first().context("its command is empty")?;
        let mut command = Command::new(program);
        command.args(arguments).env_clear().env("PATH", "/usr/bin").envs(spec.environment.iter().cloned());
        command.stdout(log.input.try_clone()?).stderr(log.input.try_clone()?);
        // SAFETY: between fork and exec the closure makes only system calls, and allocates nothing.
        unsafe {
            command.pre_exec(move || {
                setsid()?;
                SigSet::empty().thread_set_mask()?;
                (&members).write_all(b"0")
            });
        }
        // The child is reaped by `reap`, not through this handle.
        Ok(Pid::from_raw(command.spawn().with_context(|| program.clone())?.id().try_into()?))
    }
}
