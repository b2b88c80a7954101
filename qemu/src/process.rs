//! The programs that a lab starts. None outlives it.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// From the polite signal to SIGKILL.
const GRACE: Duration = Duration::from_secs(2);

/// Every running child, oldest first.
pub(crate) fn children() -> MutexGuard<'static, Vec<Child>> {
    static CHILDREN: Mutex<Vec<Child>> = Mutex::new(Vec::new());
    CHILDREN.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn end(mut child: Child, signal: Signal) {
    let start = Instant::now();
    if let (Ok(None), Ok(pid)) = (child.try_wait(), child.id().try_into()) {
        let _ = kill(Pid::from_raw(pid), signal);
    }
    while matches!(child.try_wait(), Ok(None)) && start.elapsed() < GRACE {
        std::thread::sleep(Duration::from_millis(10));
    }
    let _ = child.kill();
    let _ = child.wait();
}

/// A program in the background, stopped when this is dropped.
pub struct Process {
    id: u32,
    log: PathBuf,
}

impl Process {
    /// Starts a program whose errors, and whose output unless `stdout` takes it, are added to `log`.
    pub(crate) fn spawn(mut command: Command, log: &Path, stdout: Option<Stdio>) -> Result<Self> {
        let file = File::options().create(true).append(true).open(log)?;
        command.stdin(Stdio::null()).stdout(stdout.map_or_else(|| file.try_clone().map(Stdio::from), Ok)?).stderr(file);
        // In a group of its own it gets Ctrl-C from us, in the right order, and not from the terminal.
        command.process_group(0);
        // SAFETY: the closure makes one system call, and allocates nothing.
        unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
        let mut children = children();
        let child = command.spawn().with_context(|| format!("cannot start {}", command.get_program().display()))?;
        let id = child.id();
        children.push(child);
        Ok(Self { id, log: log.into() })
    }

    pub fn id(&self) -> u32 {
        self.id
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        self.check()?;
        Ok(kill(Pid::from_raw(self.id.try_into()?), signal)?)
    }

    pub fn is_running(&self) -> bool {
        children().iter_mut().any(|child| child.id() == self.id && matches!(child.try_wait(), Ok(None)))
    }

    /// Fails, with the end of the log, if the program has ended.
    pub fn check(&self) -> Result<()> {
        let log = if self.is_running() { return Ok(()) } else { self.log() };
        let tail: Vec<&str> = log.lines().rev().take(5).collect();
        bail!(
            "the program behind {} has ended:\n{}",
            self.log.display(),
            tail.into_iter().rev().collect::<Vec<_>>().join("\n")
        )
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let mut children = children();
        if let Some(place) = children.iter().position(|child| child.id() == self.id) {
            end(children.remove(place), Signal::SIGTERM);
        }
    }
}

/// A command for a program that the system must have, with the package to install if it does not.
pub fn system_command(program: &str, package: &str) -> Result<Command> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    let found = folders.map(|folder| folder.join(program)).find(|path| path.is_file());
    found.map(Command::new).with_context(|| format!("{program} is missing; run `sudo apt-get install {package}`"))
}

/// Runs a program to its end, and returns what it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {}", command.get_program().display()))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
