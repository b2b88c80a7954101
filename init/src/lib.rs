//! PID 1: finds the root, then reaps, supervises and finally shuts down. It never exits.

#![warn(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod boot_disk;
mod early;
mod guard;
pub mod last_resort;
mod output;
mod policy;
pub mod services;
mod shutdown;
mod supervisor;
mod watchdog;
pub mod workloads;

use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use billet_sys::{console, logs};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::reboot::RebootMode;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use self::supervisor::Supervisor;

/// Each leaves a thread asleep. After so many, a reboot is the better remedy.
const MAX_PANICS: usize = 100;
/// How long the kernel is given to stop its devices.
const KERNEL_DEADLINE: Duration = Duration::from_secs(60);

pub fn run() -> ! {
    run_after(early::enter_root)
}

/// All that PID 1 does from the moment that it is in the root, where `enter_root` must take it.
pub fn run_after(enter_root: fn() -> Result<()>) -> ! {
    guard::install();
    // Blocked before there is any other thread, so that only the descriptor ever sees them.
    let signals = SigSet::from_iter([
        Signal::SIGCHLD,
        services::RESCAN,
        services::HEARTBEAT,
        services::POWER_OFF,
        services::REBOOT,
    ]);
    let _ = signals.thread_block();
    let mode =
        match guard::run(move || start(enter_root, &signals)).unwrap_or_else(|| Err(anyhow!("an internal error"))) {
            Ok(signals) => supervise(&signals.into()),
            Err(error) => {
                console::line(&format!("cannot boot: {error:#}"));
                console::line("rebooting in 10 s");
                sleep(Duration::from_secs(10));
                RebootMode::RB_AUTOBOOT
            }
        };
    let is_off = mode == RebootMode::RB_POWER_OFF;
    if is_off {
        watchdog::disarm();
    }
    // A driver can wait for good for a device that has gone. This way out asks none of them.
    let _ = thread::Builder::new().spawn(move || {
        sleep(KERNEL_DEADLINE);
        std::fs::write("/proc/sysrq-trigger", if is_off { "o" } else { "b" })
    });
    loop {
        let _ = nix::sys::reboot::reboot(mode);
        sleep(Duration::from_secs(1));
    }
}

fn start(enter_root: fn() -> Result<()>, signals: &SigSet) -> Result<SignalFd> {
    enter_root()?;
    early::raise_loopback().context("cannot bring up the loopback link")?;
    last_resort::begin()?;
    Ok(SignalFd::with_flags(signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?)
}

/// Returns when the system is ready to be switched off or restarted.
fn supervise(signals: &Arc<SignalFd>) -> RebootMode {
    let attempt = |_| {
        let signals = signals.clone();
        let mode = guard::run(move || {
            let mut supervisor = Supervisor::resume();
            let mode = loop {
                if let Some(mode) = turn(&mut supervisor, &signals) {
                    break mode;
                }
            };
            (mode, supervisor)
        });
        mode.or_else(|| {
            sleep(Duration::from_secs(1));
            None
        })
    };
    let (mode, mut supervisor) =
        (0..MAX_PANICS).find_map(attempt).unwrap_or_else(|| (RebootMode::RB_AUTOBOOT, Supervisor::default()));
    guard::run(move || {
        console::show_lines();
        logs::announce(if mode == RebootMode::RB_POWER_OFF { "powering off" } else { "rebooting" });
        shutdown::run(&mut supervisor);
    });
    mode
}

fn turn(supervisor: &mut Supervisor, signals: &SignalFd) -> Option<RebootMode> {
    let wait = supervisor.converge().unwrap_or(Duration::MAX).min(watchdog::INTERVAL) + Duration::from_millis(1);
    let timeout = PollTimeout::try_from(wait).unwrap_or(PollTimeout::ZERO);
    let _ = poll(&mut [PollFd::new(signals.as_fd(), PollFlags::POLLIN)], timeout);
    watchdog::feed();
    if last_resort::is_due() {
        logs::farewell("the release on trial came to no verdict in time");
        return Some(RebootMode::RB_AUTOBOOT);
    }
    while let Ok(Some(info)) = signals.read_signal() {
        match i32::try_from(info.ssi_signo).ok().and_then(|number| Signal::try_from(number).ok()) {
            Some(services::POWER_OFF) => return Some(RebootMode::RB_POWER_OFF),
            Some(services::REBOOT) => return Some(RebootMode::RB_AUTOBOOT),
            Some(services::RESCAN) => supervisor.want(&services::wanted()),
            Some(services::HEARTBEAT) => supervisor.note_heartbeat(Pid::from_raw(info.ssi_pid.cast_signed())),
            _ => {}
        }
    }
    None
}
