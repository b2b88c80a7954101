//! What a lab and the launcher of a container agree on.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use nix::sys::signal::Signal;

use super::Machine;
use crate::network::{BRIDGE, ip};

pub const RESET_BUTTON: Signal = Signal::SIGUSR1;
pub const POWER_BUTTON: Signal = Signal::SIGUSR2;
/// How the launcher's line at each boot begins.
pub const CONTAINER_STARTS: &str = "container: starting";

/// The name of a cable's end while the launcher has not plugged it into its container.
pub fn far_end(number: u8, nic: usize) -> String {
    format!("vm{number}far{nic}")
}

/// Lays the machine's cables, and returns the command that runs it.
pub(super) fn command(machine: &Machine, name: &str, launcher: &Path) -> Result<Command> {
    for nic in 0..machine.nics.len() {
        let near_end = format!("{name}n{nic}");
        // An earlier container may have left it.
        let _ = ip(&format!("link delete {near_end}"));
        let far = format!("name {} address {}", far_end(machine.number, nic), machine.mac(nic));
        ip(&format!("link add {near_end} up master {BRIDGE} type veth peer {far}"))?;
    }
    let mut command = Command::new(launcher);
    command.args(["container", &format!("--number={}", machine.number), &format!("--nics={}", machine.nics.len())]);
    command.arg(format!("--command-line={}", machine.command_line)).arg(&machine.disk);
    Ok(command)
}
