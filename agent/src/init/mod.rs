//! PID 1: finds the root, then reaps, supervises and finally shuts down. It never exits.

mod boot_disk;
mod early;
mod log;
mod loops;
mod mapper;
mod policy;
mod shutdown;
mod supervisor;

use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, anyhow};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::reboot::{RebootMode, set_cad_enabled};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

pub use self::early::{Boot, Start};
use self::supervisor::Supervisor;
use crate::{console, services};

pub fn run() -> ! {
    console::report_panics();
    let started = catch_unwind(start).unwrap_or_else(|_| Err(anyhow!("an internal error")));
    let mode = match started {
        Ok(signals) => supervise(&signals),
        Err(error) => {
            console::line(&format!("cannot boot: {error:#}"));
            console::line("rebooting in 10 s");
            sleep(Duration::from_secs(10));
            RebootMode::RB_AUTOBOOT
        }
    };
    loop {
        let _ = nix::sys::reboot::reboot(mode);
        sleep(Duration::from_secs(1));
    }
}

fn start() -> Result<SignalFd> {
    // Blocked before there is any other thread, so that only the descriptor ever sees them.
    let signals = SigSet::from_iter([Signal::SIGCHLD, services::RESCAN, services::POWER_OFF, services::REBOOT]);
    signals.thread_block()?;
    early::enter_root()?;
    set_cad_enabled(false)?;
    Ok(SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?)
}

/// Returns when the system is ready to be switched off or restarted.
fn supervise(signals: &SignalFd) -> RebootMode {
    let mut supervisor = Supervisor::default();
    let mode = loop {
        match catch_unwind(AssertUnwindSafe(|| turn(&mut supervisor, signals))) {
            Ok(Some(mode)) => break mode,
            Ok(None) => {}
            Err(_) => sleep(Duration::from_secs(1)),
        }
    };
    console::line(if mode == RebootMode::RB_POWER_OFF { "powering off" } else { "rebooting" });
    let _ = catch_unwind(AssertUnwindSafe(|| shutdown::run(&mut supervisor)));
    mode
}

fn turn(supervisor: &mut Supervisor, signals: &SignalFd) -> Option<RebootMode> {
    let timeout = supervisor.converge().and_then(|wait| PollTimeout::try_from(wait + Duration::from_millis(1)).ok());
    let _ = poll(&mut [PollFd::new(signals.as_fd(), PollFlags::POLLIN)], timeout.unwrap_or(PollTimeout::NONE));
    while let Ok(Some(info)) = signals.read_signal() {
        match i32::try_from(info.ssi_signo).ok().and_then(|number| Signal::try_from(number).ok()) {
            Some(services::POWER_OFF) => return Some(RebootMode::RB_POWER_OFF),
            Some(services::REBOOT) => return Some(RebootMode::RB_AUTOBOOT),
            Some(services::RESCAN) => supervisor.want(&services::declared()),
            _ => {}
        }
    }
    None
}
