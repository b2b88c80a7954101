//! `billet` as operators get it, away from the checkout.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, output, system_command};

use super::update::kubernetes::OLD;
use crate::support::package::NAME;
use crate::support::{Host, Kit, Site, pods};

fn from_git(kit: &Kit) -> PathBuf {
    kit.target.join("installed/bin/billet")
}

/// Has it compile its agent, and fetch what its image needs.
pub fn fetch_for_git(kit: &Kit) -> Result<()> {
    let mut billet = Command::new(from_git(kit));
    billet.args(["image", "--prepare", "--kubernetes", OLD]).env_remove("BILLET_AGENT");
    ensure!(billet.status()?.success(), "the installed `billet` cannot build an image");
    Ok(())
}

/// The package needs no program beside itself. Its ready-made image for virtual machines works too.
pub fn dist(kit: &Kit, lab: &Lab) -> Result<()> {
    let dist = kit.target.join("dist");
    output(system_command("sha256sum", "coreutils")?.args(["--check", "SHA256SUMS"]).current_dir(&dist))?;
    let package = dist.join(format!("{NAME}-x86_64-linux.tar.gz"));
    output(system_command("tar", "tar")?.arg("-xf").arg(package).current_dir(lab.path("")))?;
    // Only a static program starts where there is nothing else.
    output(system_command("chroot", "coreutils")?.arg(lab.path(NAME)).args(["/billet", "--version"]))?;
    let kit = Kit { billet: lab.path(NAME).join("billet"), ..kit.clone() };
    let site = Site::start(&kit, lab)?;
    main_job(&site, "/dev/null/absent")?;
    let image = dist.join(format!("{NAME}-virtual.img.zst"));
    join(&site, 2, &[&image.to_string_lossy(), "--config", &lab.write("site.toml", &site.config)?]).map(drop)
}

/// From `cargo install --git`.
pub fn git(kit: &Kit, lab: &Lab) -> Result<()> {
    main_job(&Site::start(&Kit { billet: from_git(kit), ..kit.clone() }, lab)?, &std::env::var("PATH")?)
}

/// The site's `billet` serves already. `path` is where it may look for other programs.
fn main_job(site: &Site, path: &str) -> Result<()> {
    let (config, out) = (site.lab.write("site.toml", &site.config)?, site.lab.path("image"));
    let mut build = site.kit.build_command(&out);
    build.args(["--kubernetes", OLD, "--config", &config]).current_dir(site.lab.path(""));
    output(build.env_remove("BILLET_AGENT").env("PATH", path))?;
    let host = join(site, 1, &[&out.join("billet.img").to_string_lossy()])?;
    let version = host.ready(site)?["status"]["nodeInfo"]["kubeletVersion"].take();
    assert!(version.as_str().is_some_and(|version| version.starts_with(&format!("v{OLD}."))), "{version}");
    site.run(&pods::web("web")).map(drop)
}

/// `arguments` are for `billet flash`.
fn join(site: &Site, number: u8, arguments: &[&str]) -> Result<Host> {
    let machine = Machine::blank(site.lab, number)?;
    let size = machine.disk.metadata()?.len();
    output(site.command(&["flash", "--yes"]).args(arguments).arg(&machine.disk))?;
    machine.open_disk()?.set_len(size)?;
    Host::join(site, &machine)
}
