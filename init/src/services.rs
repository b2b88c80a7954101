//! How the child tells PID 1 what to run: a file per service, then a signal. The files outlive the child.

use std::collections::BTreeMap;

use anyhow::Result;
use billet_api::ops::ServiceState;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::{files, logs};

const FOLDER: &str = "/run/billet/services";
/// While this is there, none runs.
const HELD: &str = "/run/billet/services-held";
/// How they fare, as PID 1 tells the child.
const STATES: &str = "/run/billet/service-states.json";

pub const RESCAN: Signal = Signal::SIGHUP;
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
    files::write(format!("{FOLDER}/{name}.json"), serde_json::to_vec(&spec)?, files::SECRET)?;
    tell_init(RESCAN)
}

pub fn declared() -> BTreeMap<String, Spec> {
    let read =
        |file: String| Some((file.strip_suffix(".json")?.into(), files::read_json(format!("{FOLDER}/{file}")).ok()?));
    files::names(FOLDER).into_iter().filter(|_| !std::path::Path::new(HELD).exists()).filter_map(read).collect()
}

/// Stops them all for the rest of this boot.
pub fn hold() -> Result<()> {
    files::write(HELD, "", files::PUBLIC)?;
    tell_init(RESCAN)
}

pub fn publish(states: &[ServiceState]) -> Result<()> {
    files::write(STATES, serde_json::to_vec(states)?, files::PUBLIC)
}

pub fn states() -> Vec<ServiceState> {
    files::read_json(STATES).unwrap_or_default()
}

/// Has the machine rebooted or powered off. The next boot tells the cause.
pub fn shut_down(how: Signal, cause: &str) -> Result<()> {
    logs::farewell(cause);
    tell_init(how)
}

fn tell_init(signal: Signal) -> Result<()> {
    Ok(kill(Pid::from_raw(1), signal)?)
}
