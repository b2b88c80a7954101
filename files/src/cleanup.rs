//! Removes temporary files when a signal ends the program, which runs no destructors.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fs, io, thread};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

fn paths() -> MutexGuard<'static, BTreeSet<PathBuf>> {
    static PATHS: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    PATHS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A temporary path that a signal removes, for as long as this lives.
pub struct Tracked(PathBuf);

impl Tracked {
    /// Makes it under the lock, so that no signal comes between making and noting it.
    pub fn new<T>(make: impl FnOnce() -> io::Result<T>, path: fn(&T) -> &Path) -> io::Result<(T, Self)> {
        let mut all = paths();
        let made = make()?;
        let tracked = Self(path(&made).into());
        all.insert(tracked.0.clone());
        Ok((made, tracked))
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        paths().remove(&self.0);
    }
}

/// Has SIGINT, SIGTERM and SIGHUP remove every draft and scratch folder before they end the program.
pub fn clean_up_on_signals() -> io::Result<()> {
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM].into_iter().filter(|signal| !is_ignored(*signal)))?;
    thread::spawn(move || {
        if let Some(signal) = signals.forever().next() {
            // The lock is held to the end, so other threads can neither make more nor finish first.
            let all = paths();
            all.iter().for_each(|path| remove(path));
            let _ = emulate_default_handler(signal);
        }
    });
    Ok(())
}

/// As under `nohup`.
fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and without a new action the call only fills in the present one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

fn remove(path: &Path) {
    if !path.is_dir() {
        let _ = fs::remove_file(path);
        return;
    }
    // Other threads still run. Under another name, a half-removed folder cannot be renamed into its final place.
    let doomed = path.with_added_extension("removed");
    // They may also still be filling it, or make it again.
    for _ in 0..50 {
        let _ = fs::rename(path, &doomed);
        let _ = fs::remove_dir_all(&doomed);
        if !path.exists() && !doomed.exists() {
            return;
        }
        thread::sleep(Duration::from_millis(20));
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::{Command, Stdio};

    use super::*;
    use crate::{Draft, Scratch};

    /// The test runs itself again, as the program that gets the signal.
    #[test]
    fn a_signal_ends_the_program_and_leaves_no_temporary_file() {
        if let (Some(folder), Ok(signal)) = (std::env::var_os("SIGNAL_FOLDER"), std::env::var("SIGNAL_NUMBER")) {
            let signal: c_int = signal.parse().unwrap();
            // SAFETY: this sets no handler. A shell has its background jobs ignore SIGINT.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
            clean_up_on_signals().unwrap();
            let scratch = Scratch::inside(Path::new(&folder)).unwrap();
            fs::write(scratch.path().join("part"), "x").unwrap();
            let _draft = Draft::beside(&Path::new(&folder).join("key")).unwrap();
            signal_hook::low_level::raise(signal).unwrap();
            return thread::sleep(Duration::from_secs(60));
        }
        for signal in [SIGHUP, SIGINT, SIGTERM] {
            let folder = Scratch::new().unwrap();
            let mut program = Command::new(std::env::current_exe().unwrap());
            program.arg("a_signal_ends").env("SIGNAL_FOLDER", folder.path()).env("SIGNAL_NUMBER", signal.to_string());
            assert_eq!(program.stdout(Stdio::null()).status().unwrap().signal(), Some(signal));
            assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
        }
    }
}
