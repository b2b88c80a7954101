//! Compressing a root file system takes one processor for minutes, so it goes on beside other work.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::cargo::Workspace;

/// Fills the cache with a root for each of these sets of drivers.
pub fn command(workspace: &Workspace, driver_sets: &[&str]) -> Command {
    let mut command = Command::new(workspace.tool("billet-inputs"));
    command.arg("roots").args(driver_sets);
    command
}

pub fn compress_during<T>(command: &mut Command, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut child = command.spawn().context("cannot run billet-inputs")?;
    let result = work();
    if result.is_err() {
        // On this signal it removes its temporary files.
        kill(Pid::from_raw(child.id().try_into()?), Signal::SIGTERM)?;
    }
    let status = child.wait()?;
    let value = result?;
    ensure!(status.success(), "the root file system cannot be built");
    Ok(value)
}
