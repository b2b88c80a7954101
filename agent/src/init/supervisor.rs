//! Runs services as the policy says, and is the only one to reap.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, setsid};

use super::log::Log;
use super::policy::{Action, Policy};
use crate::services::Spec;
use crate::{console, files};

/// The service that is the agent's own child.
pub const AGENT: &str = "agent";

pub struct Supervisor(BTreeMap<String, Service>);

#[derive(Default)]
struct Service {
    policy: Policy,
    pid: Option<Pid>,
    log: Option<Log>,
}

impl Default for Supervisor {
    fn default() -> Self {
        let mut agent = Service::default();
        agent.policy.want(Some(&Spec { command: vec![files::AGENT.into(), "node".into()], ..Spec::default() }));
        Self([(AGENT.into(), agent)].into())
    }
}

impl Supervisor {
    /// Sets which services should run beside the agent's child.
    pub fn want(&mut self, specs: &BTreeMap<String, Spec>) {
        for name in specs.keys() {
            self.0.entry(name.clone()).or_default();
        }
        for (name, service) in self.0.iter_mut().filter(|(name, _)| *name != AGENT) {
            service.policy.want(specs.get(name));
        }
    }

    pub fn stop(&mut self, name: &str) {
        if let Some(service) = self.0.get_mut(name) {
            service.policy.want(None);
        }
    }

    pub fn is_running(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|service| service.pid.is_some())
    }

    /// Reaps, then does what is due. Returns how long it is until something else is.
    pub fn converge(&mut self) -> Option<Duration> {
        self.reap();
        let next = self.0.iter_mut().filter_map(|(name, service)| service.converge(name)).min();
        next.map(|time| time.saturating_duration_since(Instant::now()))
    }

    fn reap(&mut self) {
        loop {
            let (pid, how) = match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::Exited(pid, status)) => (pid, format!("exited with status {status}")),
                Ok(WaitStatus::Signaled(pid, signal, _)) => (pid, format!("was killed by {signal}")),
                // A process died of a signal that has no name here, and its id is lost with the error.
                Err(nix::Error::EINVAL) => {
                    match self.0.values().filter_map(|s| s.pid).find(|pid| kill(*pid, None).is_err()) {
                        Some(pid) => (pid, "was killed by a real-time signal".into()),
                        None => continue,
                    }
                }
                _ => return,
            };
            if let Some((name, service)) = self.0.iter_mut().find(|(_, service)| service.pid == Some(pid)) {
                service.ended(name, &how);
            }
        }
    }
}

impl Service {
    fn converge(&mut self, name: &str) -> Option<Instant> {
        loop {
            match self.policy.next(Instant::now()) {
                Action::Start(spec) => match self.start(name, &spec) {
                    Ok(pid) => self.pid = Some(pid),
                    Err(error) => self.ended(name, &format!("cannot start: {error:#}")),
                },
                Action::Terminate => drop(self.pid.map(|pid| kill(pid, Signal::SIGTERM))),
                Action::Kill => drop(self.pid.map(|pid| kill(pid, Signal::SIGKILL))),
                Action::Wait(until) => return until,
            }
        }
    }

    fn ended(&mut self, name: &str, how: &str) {
        self.pid = None;
        if let Some(delay) = self.policy.ended(Instant::now()) {
            let last = self.log.as_ref().and_then(Log::last_line).map(|line| format!("; its last line: {line}"));
            console::line(&format!("{name} {how}; restarting it in {delay:?}{}", last.unwrap_or_default()));
        }
    }

    fn start(&mut self, name: &str, spec: &Spec) -> Result<Pid> {
        let log = match &mut self.log {
            Some(log) => log,
            none => none.insert(Log::open(files::LOGS.as_ref(), name)?),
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
