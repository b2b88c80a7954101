//! Stops the pods and lets go of their volumes. The runtime is asked first, and what it leaves running gets signals.

mod schedule;

use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use billet_sys::paths::SHUTDOWN_PODS;
use billet_sys::{files, logs};
use nix::mount::{MntFlags, umount2};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

pub use self::schedule::{Pod, ShutdownPods};
use crate::services;

const CGROUPS: &str = "/sys/fs/cgroup";
const VOLUMES: &str = "/var/lib/kubelet/";
const KILL_DEADLINE: Duration = Duration::from_secs(10);
const UNMOUNT_DEADLINE: Duration = Duration::from_secs(20);

/// Someone who has other things to see to while waiting.
pub trait Waiter {
    fn meanwhile(&mut self) {}

    /// Returns whether it came about in time.
    fn until(&mut self, what: &str, deadline: Duration, mut done: impl FnMut() -> bool) -> bool {
        let (start, mut told) = (Instant::now(), false);
        self.meanwhile();
        while !done() {
            if start.elapsed() > deadline {
                logs::announce(&format!("gave up waiting for {what}"));
                return false;
            } else if start.elapsed() > Duration::from_secs(3) && !std::mem::replace(&mut told, true) {
                logs::announce(&format!("waiting up to {} s for {what}", deadline.as_secs()));
            }
            thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(20), Duration::from_millis(250)));
            self.meanwhile();
        }
        true
    }

    fn until_stopped(&mut self, names: &[&str], deadline: Duration) -> bool {
        let runs = || services::states().iter().any(|state| state.pid.is_some() && names.contains(&&*state.name));
        self.until(&format!("{} to stop", billet_api::text::list(names)), deadline, || !runs())
    }

    /// For calls that a dead disk or a lost server blocks for good. Another thread makes them, and may be left behind.
    fn apart(&mut self, what: &str, deadline: Duration, work: fn()) -> bool {
        thread::Builder::new().spawn(work).is_ok_and(|worker| self.until(what, deadline, || worker.is_finished()))
    }
}

/// Whether any process is in this cgroup or below it.
pub fn is_populated(group: &str) -> bool {
    files::attribute(format!("{CGROUPS}/{group}/cgroup.events")).contains("populated 1")
}

/// SIGKILL for all of them.
pub fn kill_group(group: &str) {
    let _ = fs::write(format!("{CGROUPS}/{group}/cgroup.kill"), "1");
}

/// kubelet must have stopped.
pub fn stop(waiter: &mut impl Waiter) {
    let plan: ShutdownPods = files::read_json(SHUTDOWN_PODS).unwrap_or_default();
    let begun = Instant::now();
    if !running_pods().is_empty() {
        stop_through_runtime(waiter, Duration::from_secs(plan.budget_seconds.into()));
    }
    stop_by_signals(waiter, &plan, begun);
    kill_group("kubepods");
    waiter.until("pods to end", KILL_DEADLINE, || !is_populated("kubepods"));
    waiter.apart("volumes to be released", UNMOUNT_DEADLINE, unmount_volumes);
}

/// The cgroups of the pods in which a container runs.
fn running_pods() -> Vec<String> {
    let mut groups = Vec::new();
    for class in ["kubepods", "kubepods/burstable", "kubepods/besteffort"] {
        let pods = files::names(format!("{CGROUPS}/{class}")).into_iter().filter(|name| name.starts_with("pod"));
        groups.extend(pods.map(|name| format!("{class}/{name}")).filter(|group| !leaders(group).is_empty()));
    }
    groups
}

/// A child does it, so that PID 1 holds no network code and can end it at the deadline.
fn stop_through_runtime(waiter: &mut impl Waiter, budget: Duration) {
    match Command::new(files::AGENT).arg("stop-pods").spawn() {
        Ok(mut child) => {
            // An error means that the supervisor has reaped it.
            let has_ended = || !matches!(child.try_wait(), Ok(None));
            if !waiter.until("pods to stop", budget, has_ended) {
                let _ = child.kill();
            }
        }
        Err(error) => logs::announce(&format!("cannot ask containerd to stop the pods: {error}")),
    }
}

/// Takes what is left of the budget since it has `begun`.
fn stop_by_signals(waiter: &mut impl Waiter, plan: &ShutdownPods, begun: Instant) {
    let groups = running_pods();
    let pods: Vec<Pod> = groups.iter().map(|group| plan.find(group.rsplit("/pod").next().unwrap_or(""))).collect();
    let mut last = None;
    while let Some((priority, allowance)) = plan.next_turn(&pods, last, begun.elapsed()) {
        let turn = || groups.iter().zip(&pods).filter(|(_, pod)| pod.priority == priority);
        logs::announce(&format!("sending SIGTERM to {} pods of priority {priority}", turn().count()));
        turn().flat_map(|(group, _)| leaders(group)).for_each(|pid| _ = kill(pid, Signal::SIGTERM));
        let signalled = Instant::now();
        waiter.until(&format!("pods of priority {priority}"), allowance + Duration::from_secs(1), || {
            let is_in_time = |pod: &Pod| signalled.elapsed() < pod.grace().min(allowance);
            let (busy, over): (Vec<_>, Vec<_>) =
                turn().partition(|(group, pod)| is_in_time(pod) && !leaders(group).is_empty());
            over.into_iter().for_each(|(group, _)| kill_group(group));
            busy.is_empty()
        });
        last = Some(priority);
    }
}

/// Ends each sandbox that is off the host's network. kubelet then stops its containers, and starts the pod anew.
pub fn end_pod_networks() -> std::io::Result<()> {
    let own = fs::read_link("/proc/self/ns/net")?;
    let is_such = |pid: &&String| {
        is_sandbox(pid) && fs::read_link(format!("/proc/{pid}/ns/net")).is_ok_and(|network| network != own)
    };
    for pid in members(&format!("{CGROUPS}/kubepods")).iter().filter(is_such).filter_map(|pid| pid.parse().ok()) {
        let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
    }
    Ok(())
}

fn is_sandbox(pid: &str) -> bool {
    files::attribute(format!("/proc/{pid}/comm")) == "pause"
}

/// The first process of each of a pod's containers. The sandbox is left out: its end can be that of all others.
fn leaders(pod: &str) -> Vec<Pid> {
    let mut found = Vec::new();
    // Only cgroups have names without a dot here.
    for container in files::names(format!("{CGROUPS}/{pod}")).into_iter().filter(|name| !name.contains('.')) {
        let members = members(&format!("{CGROUPS}/{pod}/{container}"));
        let leads = |pid: &&String| {
            let stat = files::attribute(format!("/proc/{pid}/stat"));
            let Some((_, rest)) = stat.rsplit_once(") ") else { return false };
            let parent = rest.split(' ').nth(1).unwrap_or_default();
            !is_sandbox(pid) && members.iter().all(|other| other != parent)
        };
        found.extend(members.iter().filter(leads).filter_map(|pid| pid.parse().ok()).map(Pid::from_raw));
    }
    found
}

/// With those of the cgroups that a container has made for itself.
fn members(folder: &str) -> Vec<String> {
    let below =
        fs::read_dir(folder).into_iter().flatten().flatten().filter(|e| e.file_type().is_ok_and(|t| t.is_dir()));
    let own = files::attribute(format!("{folder}/cgroup.procs"));
    own.lines().map(String::from).chain(below.flat_map(|entry| members(&entry.path().to_string_lossy()))).collect()
}

/// The newest first, and those that need a network last, so that a lost server holds up no other.
fn unmount_volumes() {
    let table = files::attribute("/proc/self/mounts");
    for remote in [false, true] {
        for line in table.lines().rev() {
            let [_, target, kind, ..] = line.split(' ').collect::<Vec<&str>>()[..] else { continue };
            let is_remote = ["nfs", "ceph", "cifs", "smb", "fuse"].iter().any(|name| kind.starts_with(name));
            if target.starts_with(VOLUMES) && is_remote == remote {
                let _ = umount2(target.replace("\\040", " ").as_str(), MntFlags::UMOUNT_NOFOLLOW);
            }
        }
    }
}
