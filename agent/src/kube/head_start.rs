//! Lets kubelet load while containerd starts and the addresses come.
//!
//! A third of kubelet's start passes before it reads its settings, and it exits if containerd is not there after that.
//! So it is started at once, as it ran in the last boot, and a lease on its settings keeps it from opening them.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use billet_init::services::{self, Spec};
use nix::errno::Errno;
use nix::libc;

use super::kubelet;
use super::service::{Inputs, Service};
use super::serving;
use crate::probe::liveness::KUBELET;

/// Well within the 45 s after which the kernel breaks a lease.
const PATIENCE: Duration = Duration::from_secs(20);
const F_SETSIG: libc::c_int = 10;

/// A kubelet that waits. Dropping this stops it.
pub struct HeadStart {
    /// `None` once kubelet may go on.
    guess: Option<Spec>,
    deadline: Instant,
    _lease: File,
}

impl HeadStart {
    pub fn begin(inputs: &Inputs<'_>) -> Result<Self> {
        let mut service = kubelet::service(inputs)?;
        serving::follow(inputs, &mut service)?;
        service.write_files()?;
        let (lease, guess) = (lease(kubelet::SETTINGS)?, service.spec()?);
        services::declare(KUBELET, Some(&guess))?;
        Ok(Self { guess: Some(guess), deadline: Instant::now() + PATIENCE, _lease: lease })
    }

    pub fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// Lets kubelet go on if it is the one that is `wanted`.
    pub fn release(mut self, wanted: &Service) {
        self.guess.take_if(|guess| wanted.spec().is_ok_and(|spec| spec == *guess));
    }
}

impl Drop for HeadStart {
    fn drop(&mut self) {
        if self.guess.is_some() {
            let _ = services::declare(KUBELET, None);
        }
    }
}

/// Until the result is closed, whoever opens the file waits. That goes for this process too.
fn lease(path: &str) -> Result<File> {
    let file = File::open(path)?;
    // The holder is told of each who waits, by default with a signal that would end it.
    for (command, value) in [(F_SETSIG, libc::SIGURG), (libc::F_SETLEASE, libc::F_WRLCK)] {
        // SAFETY: both commands take a number, and touch no memory.
        Errno::result(unsafe { libc::fcntl(file.as_raw_fd(), command, value) })?;
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::OpenOptionsExt;

    use super::*;

    #[test]
    fn a_leased_file_cannot_be_read_until_it_is_let_go() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("settings").display().to_string();
        std::fs::write(&path, "{}").unwrap();
        // Another test's child may hold the file open for a moment.
        let held = (0..500).find_map(|_| lease(&path).inspect_err(|_| std::thread::sleep(PATIENCE / 2000)).ok());
        let without_waiting = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path);
        assert_eq!(without_waiting.unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
        let reader = std::thread::spawn(move || std::fs::read_to_string(path));
        drop(held);
        assert_eq!(reader.join().unwrap().unwrap(), "{}");
    }
}
