//! Stops everything in order. Each step has a deadline, so nothing that hangs can keep the machine on.

use std::thread;
use std::time::{Duration, Instant};

use nix::mount::MsFlags;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::policy::GRACE;
use super::supervisor::{AGENT, Supervisor};
use crate::{console, files};

const PODS: &str = "/sys/fs/cgroup/kubepods";
/// Kubernetes' default grace period for a pod.
const POD_GRACE: Duration = Duration::from_secs(30);
const DISK_DEADLINE: Duration = Duration::from_secs(30);

pub fn run(supervisor: &mut Supervisor) {
    // kubelet goes before the pods, or it would start them again.
    stop(supervisor, &[AGENT, "kubelet"]);
    terminate_group(PODS);
    let pods_left = || files::attribute(format!("{PODS}/cgroup.events")).contains("populated 1");
    wait(supervisor, "pods to stop", POD_GRACE, |_| !pods_left());
    stop(supervisor, &["kube-proxy", "containerd"]);
    let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
    let anything_left =
        || pods_left() || files::attribute("/sys/fs/cgroup/system/cgroup.events").contains("populated 1");
    wait(supervisor, "processes to end", GRACE, |_| !anything_left());

    // A dead disk or a lost network mount blocks these calls for good, so another thread makes them.
    let Ok(disks) = thread::Builder::new().spawn(close_disks) else { return };
    wait(supervisor, "the disks", DISK_DEADLINE, |_| disks.is_finished());
    // Let the serial port drain.
    thread::sleep(Duration::from_millis(100));
}

fn stop(supervisor: &mut Supervisor, names: &[&str]) {
    names.iter().for_each(|name| supervisor.stop(name));
    let what = format!("{} to stop", names.join(" and "));
    wait(supervisor, &what, GRACE * 3 / 2, |supervisor| !names.iter().any(|name| supervisor.is_running(name)));
}

fn wait(supervisor: &mut Supervisor, what: &str, deadline: Duration, done: impl Fn(&Supervisor) -> bool) {
    let (start, mut told) = (Instant::now(), false);
    while !done(supervisor) {
        if start.elapsed() > deadline {
            return console::line(&format!("gave up waiting for {what}"));
        } else if start.elapsed() > Duration::from_secs(3) && !std::mem::replace(&mut told, true) {
            console::line(&format!("waiting up to {} s for {what}", deadline.as_secs()));
        }
        supervisor.converge();
        thread::sleep(Duration::from_millis(20));
    }
}

fn terminate_group(group: &str) {
    for pid in files::attribute(format!("{group}/cgroup.procs")).lines().filter_map(|line| line.parse().ok()) {
        let _ = kill(Pid::from_raw(pid), Signal::SIGTERM);
    }
    // Only cgroups have names without a dot here.
    let children = files::names(group).into_iter().filter(|name| !name.contains('.'));
    children.for_each(|child| terminate_group(&format!("{group}/{child}")));
}

/// Making a file system read-only writes it out and marks it clean, however many mounts of it remain.
fn close_disks() {
    for path in [files::STATE, files::DATA].into_iter().filter(|path| files::is_mount_point(path)) {
        if let Err(error) = files::mount("", path, "", MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY, "") {
            console::line(&format!("{path} stays writable, and its journal will be replayed: {}", error.root_cause()));
        }
    }
    nix::unistd::sync();
}
