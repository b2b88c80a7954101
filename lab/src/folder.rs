//! The lab of the current folder: whether one is up, starting its keeper, and ending it.
//!
//! The keeper holds a lock on a file that has its process id. So a lab whose machine has crashed counts as down.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use billet_qemu::wait_for;
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::control::Status;

const NAME: &str = ".billet-lab";
const LOCK: &str = "keeper.pid";

pub fn current() -> Result<PathBuf> {
    let folder = std::env::current_dir()?.join(NAME);
    ensure!(!folder.is_symlink(), "{} is a link, and a lab removes its folder", folder.display());
    Ok(folder)
}

fn is_locked(file: &File) -> Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(false),
        Err(TryLockError::WouldBlock) => Ok(true),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

/// Takes the folder for a new lab, and clears what an earlier one has left.
pub fn claim(folder: &Path) -> Result<File> {
    DirBuilder::new()
        .mode(0o700)
        .recursive(true)
        .create(folder)
        .with_context(|| format!("cannot create {}", folder.display()))?;
    let lock = File::options().read(true).write(true).create(true).truncate(false).open(folder.join(LOCK))?;
    ensure!(!is_locked(&lock)?, "a lab is up in this folder already; see `billet lab status`, or `billet lab down`");
    for path in fs::read_dir(folder)?.flatten().map(|entry| entry.path()).filter(|path| !path.ends_with(LOCK)) {
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path))?;
    }
    lock.set_len(0)?;
    fs::write(folder.join(".gitignore"), "*\n")?;
    Ok(lock)
}

/// Starts the keeper in a session of its own, and passes its lines on until it prints the lab's status.
pub fn start(mut keeper: Command, mut lock: File, tell: impl Fn(&str)) -> Result<Status> {
    let (reader, writer) = std::io::pipe()?;
    keeper.stdin(lock.try_clone()?).stdout(writer.try_clone()?).stderr(writer);
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { keeper.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
    let mut child = keeper.spawn()?;
    drop(keeper);
    write!(lock, "{}", child.id())?;
    drop(lock);
    let mut lines = BufReader::new(reader).lines().map_while(Result::ok);
    while let Some(line) = lines.next() {
        if let Some(cause) = line.strip_prefix("error: ") {
            let cause = [cause.to_owned()].into_iter().chain(lines).collect::<Vec<String>>().join(" ");
            child.wait()?;
            bail!("{}", cause.replace("\\n", "; "));
        }
        match serde_json::from_str(&line) {
            Ok(status) => return Ok(status),
            Err(_) => tell(&line),
        }
    }
    bail!("the lab has ended: {}", child.wait()?)
}

/// Returns whether one was up. Its processes end with their keeper.
pub fn end(folder: &Path) -> Result<bool> {
    let mut was_up = false;
    if let Ok(lock) = File::open(folder.join(LOCK)) {
        was_up = is_locked(&lock)?;
        if was_up {
            let id = fs::read_to_string(folder.join(LOCK))?.parse().ok().filter(|id| *id > 1);
            let group = Pid::from_raw(id.context("`billet lab up` is still fetching; stop that with Ctrl-C")?);
            let has_ended = |seconds| wait_for("the lab to end", seconds, || Ok((!is_locked(&lock)?).then_some(())));
            killpg(group, Signal::SIGTERM)?;
            has_ended(120)
                .or_else(|_| killpg(group, Signal::SIGKILL).map_err(Into::into).and_then(|()| has_ended(10)))?;
        }
    }
    if folder.exists() {
        fs::remove_dir_all(folder).with_context(|| format!("cannot remove {}", folder.display()))?;
    }
    Ok(was_up)
}

/// Moves this process, which must have no other thread, into the lab's network.
pub fn enter(status: &Status) -> Result<()> {
    let [users, network] = ["user", "net"].map(|name| File::open(status.namespaces.join(name)));
    let (users, network) = (users?, network?);
    if users.metadata()?.ino() != fs::metadata("/proc/self/ns/user")?.ino() {
        setns(users, CloneFlags::CLONE_NEWUSER)?;
    }
    Ok(setns(network, CloneFlags::CLONE_NEWNET)?)
}
