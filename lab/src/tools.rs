//! The pinned programs that a lab runs beside its VMs.

use std::path::PathBuf;

use anyhow::Result;
use billet_image::inputs::{Inputs, Options, Unpacked};
use billet_qemu::control_plane::Programs;
use billet_qemu::{Lab, Process};

/// How the names of their inputs begin.
const INPUTS: [&str; 7] = ["busybox", "chrony", "coredns", "docker-registry", "etcd", "kubernetes", "lib"];

pub fn fetch(offline: bool) -> Result<Unpacked> {
    let mut inputs = Inputs::pinned(&Options { offline, ..Options::default() })?;
    inputs.tools(&INPUTS.map(|prefix| inputs.named(prefix)).concat())
}

/// Starts an NTP server, which never touches this machine's clock.
pub fn chrony(tools: &Unpacked, lab: &Lab) -> Result<Process> {
    let mut command = tools.command("chrony", "chronyd")?;
    command.args(["-d", "-x", "-u", "root", "local stratum 8", "allow", "cmdport 0", "bindcmdaddress /"]);
    command.arg(format!("pidfile {}", lab.path("chrony.pid").display()));
    lab.spawn("chrony", command)
}

/// With the pinned `servers`, unless the folder of others is given.
pub fn control_plane(tools: &Unpacked, servers: Option<PathBuf>) -> Result<Programs> {
    Ok(Programs {
        etcd: tools.command("etcd", "etcd")?,
        servers: servers.unwrap_or_else(|| tools.path("kubernetes-server").join("bin")),
        kubeadm: tools.program("kubernetes-node", "kubeadm")?,
        kubectl: tools.program("kubernetes-client", "kubectl")?,
    })
}
