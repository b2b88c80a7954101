//! A lab's namespace and folder, and what happens to them at the end.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::Signal;
use nix::unistd::{getegid, geteuid};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::process::{self, Process};
use crate::turn::Turn;
use crate::{firmware, system_command};

/// A file with the first line by which a VM's kernel has told of an oops or a panic.
pub(crate) const PANIC_NOTE: &str = "panicked";

/// The folders of the labs that are up.
fn folders() -> MutexGuard<'static, Vec<PathBuf>> {
    static FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    FOLDERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Names all that is missing at once.
pub fn check_programs() -> Result<()> {
    let needed = [("qemu-system-x86_64", "qemu-system-x86"), ("dnsmasq", "dnsmasq-base"), ("ip", "iproute2")];
    let missing = needed.into_iter().filter(|(program, package)| system_command(program, package).is_err());
    let missing: Vec<&str> =
        missing.map(|(_, package)| package).chain(firmware::find(false).is_err().then_some("ovmf")).collect();
    ensure!(
        missing.is_empty(),
        "a lab needs more programs; on Debian, run `sudo apt-get install {}`",
        missing.join(" ")
    );
    Ok(())
}

/// Checks that labs can run here, and arranges for signals to take them down. Call it before starting any thread.
pub fn prepare() -> Result<()> {
    check_programs()?;
    gain_network_rights().context("a lab needs root here; run the command with `sudo -E`")?;

    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    std::thread::spawn(move || {
        let Some(number) = signals.forever().next() else { return };
        // Holding both locks keeps the labs from starting or reporting anything more.
        let (mut children, folders) = (process::children(), folders());
        while let Some(child) = children.pop() {
            process::end(child, Signal::try_from(number).unwrap_or(Signal::SIGTERM));
        }
        folders.iter().for_each(|folder| drop(fs::remove_dir_all(folder)));
        std::process::exit(128 + number);
    });
    Ok(())
}

/// Anyone but root becomes root in a user namespace, where the system allows that.
fn gain_network_rights() -> Result<()> {
    let (user, group) = (geteuid(), getegid());
    if !user.is_root() {
        unshare(CloneFlags::CLONE_NEWUSER).context("user namespaces are off")?;
        fs::write("/proc/self/setgroups", "deny").context("user namespaces are restricted")?;
        fs::write("/proc/self/uid_map", format!("0 {user} 1")).context("user namespaces are restricted")?;
        fs::write("/proc/self/gid_map", format!("0 {group} 1"))?;
    }
    File::options().read(true).write(true).open("/dev/net/tun").context("cannot open /dev/net/tun")?;
    let probe = std::thread::spawn(|| unshare(CloneFlags::CLONE_NEWNET)).join();
    probe.map_err(|_| anyhow!("the probe panicked"))?.context("cannot make a network namespace")
}

pub struct Lab {
    folder: PathBuf,
    turn: Turn,
}

impl Lab {
    /// Runs `story` in a new lab whose folder is below `parent`. A kernel panic fails it, even if the machine
    /// comes back. Only the logs are kept, and only of a failure.
    pub fn run<T: Send>(parent: &Path, name: &str, story: impl FnOnce(&Lab) -> Result<T> + Send) -> Result<T> {
        fs::create_dir_all(parent)?;
        let folder = tempfile::Builder::new().prefix(&format!("{name}-")).tempdir_in(parent)?.keep();
        Self::run_in(folder, story)
    }

    /// The same in this very folder, all of which is the lab's to remove.
    pub fn run_in<T: Send>(folder: PathBuf, story: impl FnOnce(&Lab) -> Result<T> + Send) -> Result<T> {
        let lab = Lab { folder, turn: Turn::new() };
        let result = lab.play(story);
        lab.close(result)
    }

    fn play<T: Send>(&self, story: impl FnOnce(&Lab) -> Result<T> + Send) -> Result<T> {
        folders().push(self.folder.clone());
        let inside = || {
            unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
            story(self)
        };
        let result =
            std::thread::scope(|scope| scope.spawn(inside).join()).unwrap_or_else(|_| Err(anyhow!("a check failed")));
        folders().retain(|folder| *folder != self.folder);
        match (fs::read_to_string(self.path(PANIC_NOTE)), result) {
            (Ok(panic), Ok(_)) => Err(anyhow!("{panic}")),
            (Ok(panic), Err(error)) => Err(error.context(panic)),
            (Err(_), result) => result,
        }
    }

    fn close<T>(self, result: Result<T>) -> Result<T> {
        if result.is_ok() {
            fs::remove_dir_all(&self.folder)?;
            return result;
        }
        for path in fs::read_dir(&self.folder)?.flatten().map(|entry| entry.path()) {
            if path.extension().is_none_or(|extension| extension != "log") {
                fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path))?;
            }
        }
        result.map_err(|error| anyhow!("{error:#}\nThe logs are in {}", self.folder.display()))
    }

    /// Waits until no other lab runs VMs, and keeps them from it until this one ends.
    pub fn take_turn(&self) {
        self.turn.take();
    }

    /// How long the story has taken so far.
    pub fn timing(&self) -> String {
        self.turn.timing()
    }

    /// For a story in which a kernel is meant to panic.
    pub fn forgive_panics(&self) {
        let _ = fs::remove_file(self.path(PANIC_NOTE));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// Writes a file in the lab's folder, and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<String> {
        fs::write(self.path(name), contents)?;
        Ok(self.path(name).display().to_string())
    }

    /// Starts a program in the lab's folder, with its output in `NAME.log`.
    pub fn spawn(&self, name: &str, mut command: Command) -> Result<Process> {
        command.current_dir(&self.folder);
        Process::spawn(command, &self.path(&format!("{name}.log")), None)
    }
}

/// Asks until the answer is `Some`. The deadline is there to end a hang, and allows for emulation on a busy machine.
pub fn wait_for<T>(what: &str, seconds: u64, mut probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        let asked = Instant::now();
        if let Some(value) = probe().with_context(|| format!("while waiting for {what}"))? {
            return Ok(value);
        }
        if start.elapsed().as_secs() >= seconds {
            bail!("waited {seconds} s for {what}");
        }
        // A costly probe must leave the processors to the VM.
        std::thread::sleep((asked.elapsed() * 6).clamp(Duration::from_millis(50), Duration::from_secs(2)));
    }
}
