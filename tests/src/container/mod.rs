//! Runs a flashed disk as a container: its agent, containerd, kubelet and kube-proxy on this machine's kernel, at this
//! machine's speed, under PID 1's own supervisor.
//!
//! `loader` stands in for the firmware and systemd-boot, and `root` for the initramfs and the first mount of STATE and
//! DATA. The container's root user is nobody outside it, so it cannot set this machine's clock or kernel.

mod cgroup;
mod disk;
mod loader;
mod root;

use std::ffi::c_int;
use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use billet_init::services;
use billet_qemu::network::ip;
use billet_qemu::vm::{CONTAINER_STARTS, POWER_BUTTON, RESET_BUTTON, far_end};
use billet_qemu::{output, system_command};
use nix::sched::{CloneFlags, clone, setns, unshare};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use self::cgroup::Cgroup;
use self::disk::Disk;
use self::root::Root;

/// What the container's root user is outside it. The range is past those that `useradd` and systemd hand out.
const FIRST_ID: u32 = 0x7000_0000;

#[derive(clap::Args)]
pub struct Hardware {
    #[arg(long)]
    number: u8,
    #[arg(long)]
    nics: usize,
    /// What is added to the kernel's command line
    #[arg(long)]
    command_line: String,
    disk: PathBuf,
}

/// Fails, with what this machine lacks, if it cannot run containers.
pub fn check_support() -> Result<()> {
    let is_root = fs::read_to_string("/proc/self/uid_map")?.split_whitespace().eq(["0", "0", "4294967295"]);
    ensure!(is_root && nix::unistd::geteuid().is_root(), "containers need root");
    let release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let version: Vec<u32> = release.split(['.', '-']).take(2).filter_map(|number| number.parse().ok()).collect();
    ensure!(version[..] >= [6, 10][..], "containers need Linux 6.10, which can mount the root");
    cgroup::own_folder().map(drop)
}

/// Keeps this thread's mounts from the machine, and from whatever removes the lab's folder.
pub fn isolate_mounts() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    output(system_command("mount", "mount")?.args(["--make-rprivate", "/"])).map(drop)
}

/// Boots the disk again and again, until the host powers off or the lab cuts its power.
pub fn launch(hardware: &Hardware) -> Result<()> {
    let signals = SigSet::from_iter([
        Signal::SIGCHLD,
        Signal::SIGTERM,
        Signal::SIGINT,
        Signal::SIGHUP,
        RESET_BUTTON,
        POWER_BUTTON,
    ]);
    signals.thread_block()?;
    isolate_mounts()?;
    // The container opens this pipe anew, as its serial port.
    fs::set_permissions("/proc/self/fd/1", Permissions::from_mode(0o666))?;
    while boot(hardware, &signals)? == Ending::Restart {}
    Ok(())
}

#[derive(PartialEq, Eq)]
enum Ending {
    Restart,
    Off,
}

fn boot(hardware: &Hardware, signals: &SigSet) -> Result<Ending> {
    let image = loader::load(&hardware.disk)?;
    let release = image.release.name.as_ref().map(|name| format!(", release {name}")).unwrap_or_default();
    println!("{CONTAINER_STARTS} {}{release}", image.entry.name);
    let disk = Disk::attach(&hardware.disk)?;
    let root = Root::assemble(hardware, image, &disk)?;
    let cgroup = Cgroup::create()?;

    let (mut gate, mut opener) = std::io::pipe()?;
    let inside = Box::new(|| {
        let error = gate.read_exact(&mut [0]).map_or_else(Into::into, |()| enter(&root.path()));
        eprintln!("cannot enter the container: {error:#}");
        1
    });
    let namespaces = CloneFlags::CLONE_NEWUSER
        | CloneFlags::CLONE_NEWNS
        | CloneFlags::CLONE_NEWPID
        | CloneFlags::CLONE_NEWNET
        | CloneFlags::CLONE_NEWUTS
        | CloneFlags::CLONE_NEWIPC;
    // SAFETY: this process has one thread, and the child has a copy of its memory and a stack that is large enough.
    let init = unsafe { clone(inside, &mut vec![0; 1 << 20], namespaces, Some(Signal::SIGCHLD as c_int)) }?;
    for map in ["uid_map", "gid_map"] {
        fs::write(format!("/proc/{init}/{map}"), format!("0 {FIRST_ID} 65536"))?;
    }
    cgroup.add(init)?;
    let network = File::open(format!("/proc/{init}/ns/net"))?;
    for nic in 0..hardware.nics {
        ip(&format!("link set {} netns {init} name eth{nic}", far_end(hardware.number, nic)))?;
    }
    opener.write_all(&[0])?;

    let ending = watch(init, signals)?;
    root.save_logs(hardware)?;
    if ending == Ending::Restart {
        unplug(hardware, &network)?;
    }
    Ok(ending)
}

/// Becomes the container's root user and runs [`init`]. Returns only a failure.
fn enter(root: &Path) -> anyhow::Error {
    let prepare = || -> Result<()> {
        unshare(CloneFlags::CLONE_NEWCGROUP | CloneFlags::from_bits_retain(nix::libc::CLONE_NEWTIME))?;
        let uptime = billet_sys::uptime().as_secs();
        fs::write("/proc/self/timens_offsets", format!("monotonic -{uptime} 0\nboottime -{uptime} 0"))?;
        // Only a mount of the container's own can become its root.
        root::bind(root, root)?;
        std::env::set_current_dir(root)?;
        Ok(nix::unistd::setgroups(&[])?)
    };
    if let Err(error) = prepare() {
        return error;
    }
    let mut command = Command::new("/proc/self/exe");
    command.arg("container-init").uid(0).gid(0).env_clear();
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
    command.exec().into()
}

/// The container's PID 1.
pub fn init() -> Result<()> {
    ensure!(std::process::id() == 1, "only a launcher runs this");
    // Until then, the console would be one of this machine's own terminals.
    root::pivot()?;
    billet_init::run_after(|| Ok(()))
}

/// Passes the buttons on, until PID 1 has ended.
fn watch(init: Pid, signals: &SigSet) -> Result<Ending> {
    let mut ending = Ending::Restart;
    loop {
        match signals.wait()? {
            Signal::SIGCHLD => {}
            POWER_BUTTON => kill(init, services::POWER_OFF)?,
            RESET_BUTTON => kill(init, Signal::SIGKILL)?,
            _ => {
                ending = Ending::Off;
                kill(init, Signal::SIGKILL)?;
            }
        }
        // reboot(2) ends a PID namespace as if by SIGINT to power off, and as if by SIGHUP to restart.
        match waitpid(init, Some(WaitPidFlag::WNOHANG))? {
            WaitStatus::StillAlive => {}
            WaitStatus::Signaled(_, Signal::SIGINT, _) => return Ok(Ending::Off),
            WaitStatus::Signaled(_, Signal::SIGHUP | Signal::SIGKILL, _) => return Ok(ending),
            other => anyhow::bail!("PID 1 has ended: {other:?}"),
        }
    }
}

/// Takes the cables out of a container that has ended, so that the next boot finds them where the lab has laid them.
fn unplug(hardware: &Hardware, network: &File) -> Result<()> {
    let lab = File::open("/proc/self/ns/net")?;
    let lab_path = format!("/proc/{}/fd/{}", std::process::id(), lab.as_raw_fd());
    setns(network, CloneFlags::CLONE_NEWNET)?;
    for nic in 0..hardware.nics {
        ip(&format!("link set eth{nic} down mtu 1500 netns {lab_path} name {}", far_end(hardware.number, nic)))?;
    }
    setns(lab, CloneFlags::CLONE_NEWNET).context("cannot return to the lab's network")
}
