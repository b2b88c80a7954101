//! How the child tells PID 1 what to run: a file per service, then a signal. The files outlive the child.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::{Result, ensure};
use billet_api::ops::ServiceState;
use billet_sys::paths::{SERVICE_RESTARTS, SERVICE_SPECS, SERVICE_STATES, SERVICES_HELD};
use billet_sys::{files, logs};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getppid};
use serde::{Deserialize, Serialize};

pub const RESCAN: Signal = Signal::SIGHUP;
pub const HEARTBEAT: Signal = Signal::SIGUSR1;
/// How often the child sends its heartbeat.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(10);
pub const POWER_OFF: Signal = Signal::SIGUSR2;
/// The kernel sends this for Ctrl-Alt-Del.
pub const REBOOT: Signal = Signal::SIGINT;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    pub command: Vec<String>,
    pub environment: Vec<(String, String)>,
    /// Stands for the files that the service reads only at its start. A change to the spec restarts it.
    pub stamp: String,
}

pub fn declare(name: &str, spec: Option<&Spec>) -> Result<()> {
    files::write(format!("{SERVICE_SPECS}/{name}.json"), serde_json::to_vec(&spec)?, files::SECRET)?;
    tell_init(RESCAN)
}

pub fn declared() -> BTreeMap<String, Spec> {
    let read = |file: String| {
        Some((file.strip_suffix(".json")?.into(), files::read_json(format!("{SERVICE_SPECS}/{file}")).ok()?))
    };
    let mut all: BTreeMap<String, Spec> = files::names(SERVICE_SPECS).into_iter().filter_map(read).collect();
    if let Ok(spared) = files::read_json::<Vec<String>>(SERVICES_HELD) {
        all.retain(|name, _| spared.contains(name));
    }
    all
}

/// What PID 1 goes by: each restart that was ordered makes another spec.
pub(crate) fn wanted() -> BTreeMap<String, Spec> {
    let mut all = declared();
    for (name, count) in restarts() {
        all.entry(name).and_modify(|spec| spec.stamp += &format!(" {count}"));
    }
    all
}

fn restarts() -> BTreeMap<String, u32> {
    files::read_json(SERVICE_RESTARTS).unwrap_or_default()
}

/// It does not count as a failure.
pub fn restart(name: &str) -> Result<()> {
    let mut counts = restarts();
    *counts.entry(name.into()).or_default() += 1;
    files::write(SERVICE_RESTARTS, serde_json::to_vec(&counts)?, files::PUBLIC)?;
    tell_init(RESCAN)
}

/// Stops all but the `spared` ones for the rest of this boot.
pub fn hold(spared: &[&str]) -> Result<()> {
    files::write(SERVICES_HELD, serde_json::to_vec(spared)?, files::PUBLIC)?;
    tell_init(RESCAN)
}

pub fn publish(states: &[ServiceState]) -> Result<()> {
    files::write(SERVICE_STATES, serde_json::to_vec(states)?, files::PUBLIC)
}

pub fn states() -> Vec<ServiceState> {
    files::read_json(SERVICE_STATES).unwrap_or_default()
}

/// Has the machine rebooted or powered off. The next boot tells the cause.
pub fn shut_down(how: Signal, cause: &str) -> Result<()> {
    logs::farewell(cause);
    tell_init(how)
}

/// From the first one on, PID 1 restarts the child if they stop.
pub fn send_heartbeat() -> Result<()> {
    tell_init(HEARTBEAT)
}

fn tell_init(signal: Signal) -> Result<()> {
    // Run by hand or in a test, this would restart or stop somebody's own machine.
    let program =
        |process: &str| std::fs::metadata(format!("/proc/{process}/exe")).map(|file| (file.dev(), file.ino()));
    // What the kernel runs, as for a thermal trip, is no child of PID 1.
    let is_same_program = || matches!((program("1"), program("self")), (Ok(init), Ok(own)) if init == own);
    let init = Pid::from_raw(1);
    ensure!(getppid() == init || is_same_program(), "PID 1 is not Billet");
    Ok(kill(init, signal)?)
}
