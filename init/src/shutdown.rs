//! Stops everything in order. Each step has a deadline, so nothing that hangs can keep the machine on.

use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Duration;

use billet_api::enrol::control_plane::MANAGER;
use billet_sys::paths::LOGS_SPOOLED;
use billet_sys::{files, logs, volumes};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::policy::GRACE;
use crate::supervisor::{AGENT, Supervisor};
use crate::watchdog;
use crate::workloads::{self, Waiter};

const DISK_DEADLINE: Duration = Duration::from_secs(30);
const SYNC_DEADLINE: Duration = Duration::from_secs(15);

impl Waiter for Supervisor {
    fn meanwhile(&mut self) {
        self.converge();
        watchdog::feed();
    }
}

pub fn run(supervisor: &mut Supervisor) {
    logs::farewell("it was asked for on the machine, as by Ctrl-Alt-Del");
    // kubelet goes before the pods, or it would start them again.
    stop(supervisor, &["kubelet"]);
    workloads::stop(supervisor);
    // Only now is the network no longer needed.
    stop(supervisor, &["kube-proxy", "containerd", "iscsid", MANAGER, AGENT]);
    let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
    supervisor.until("processes to end", GRACE, || !["kubepods", "system"].into_iter().any(workloads::is_populated));

    if Path::new(LOGS_SPOOLED).exists() {
        supervisor.apart("the last logs", GRACE, || drop(Command::new(files::AGENT).arg("spool-logs").status()));
    }
    // The machine's own disk comes first, because another may hang, and a lost network mount blocks `sync` for good.
    supervisor.apart("the disks", DISK_DEADLINE, close_disks);
    supervisor.apart("the volumes", DISK_DEADLINE, volumes::close_all);
    supervisor.apart("other file systems", SYNC_DEADLINE, nix::unistd::sync);
    // Let the serial port drain.
    thread::sleep(Duration::from_millis(100));
}

fn stop(supervisor: &mut Supervisor, names: &[&str]) {
    names.iter().for_each(|name| supervisor.stop(name));
    supervisor.until_stopped(names, GRACE * 3 / 2);
}

fn close_disks() {
    volumes::close_shares();
    logs::Copied::default().save();
    [files::STATE, files::DATA].into_iter().filter(|path| files::is_mount_point(path)).for_each(volumes::write_out);
}
