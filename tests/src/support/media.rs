//! Builds a disk image, an ISO or a netboot folder, and serves the last with `billet netboot`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use billet_qemu::network::Neighbour;
use billet_qemu::vm::{Machine, Netboot};
use billet_qemu::{Lab, Process, output, wait_for};

use super::{Kit, Site};

/// Builds one format, with a config in it or without, and returns its file or folder.
pub fn build(kit: &Kit, lab: &Lab, format: &str, config: Option<&str>) -> Result<PathBuf> {
    let mut command = kit.build_command(&lab.path(format));
    if let Some(config) = config {
        command.args(["--config", &lab.write("built-in.toml", config)?]);
    }
    output(command.args(["--format", format]))?;
    Ok(lab.path(format).join(format.parse::<billet_image::Format>().map_err(anyhow::Error::msg)?.name()))
}

/// What a netbooted host must get Ready in.
pub const MEMORY_MIB: u32 = 768;

pub fn serve(kit: &Kit, lab: &Lab, folder: &Path, arguments: &[&str]) -> Result<Process> {
    let mut command = Neighbour::join()?.enter(Command::new(&kit.billet))?;
    command.arg("netboot").arg(folder).args(arguments);
    // What an earlier server has said must not count.
    lab.write("netboot.log", "")?;
    let server = lab.spawn("netboot", command)?;
    says(&server, "Serving ").map(|()| server)
}

pub fn says(server: &Process, text: &str) -> Result<()> {
    wait_for(&format!("the server to say {text:?}"), 120, || server.check().map(|()| server.log().find(text))).map(drop)
}

/// The plain netboot folder, with the site's config in it.
pub fn folder(site: &Site) -> Result<PathBuf> {
    let folder = build(site.kit, site.lab, "netboot", None)?;
    fs::write(folder.join("billet.toml"), &site.config)?;
    Ok(folder)
}

pub fn machine(lab: &Lab, number: u8, netboot: Netboot) -> Result<Machine> {
    Ok(Machine { netboot: Some(netboot), memory_mib: MEMORY_MIB, ..Machine::blank(lab, number)? })
}
