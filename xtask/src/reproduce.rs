//! Builds the agent and the image twice, with all that should not matter changed, and compares the artefacts.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use billet_files::Scratch;

use crate::cargo::{Workspace, output};
use crate::musl::{self, Arch};
use crate::roots;

/// Returns its checksums.
fn image(billet: &mut Command, arch: Arch, agent: &Path, out: &Path) -> Result<String> {
    // No Kubernetes for arm64 is pinned.
    billet.args(["image", "--arch", arch.name()]).args((arch == Arch::Arm64).then_some("--without-kubernetes"));
    output(billet.arg("--agent").arg(agent).arg("--out").arg(out))?;
    Ok(fs::read_to_string(out.join("SHA256SUMS"))?)
}

pub fn check(workspace: &Workspace, arch: Arch) -> Result<()> {
    workspace.build_tools()?;
    let (scratch, billet) = (Scratch::new()?, workspace.tool("billet"));
    let path = |name: &str| scratch.path().join(name);
    let first = image(&mut Command::new(&billet), arch, &musl::agent(workspace, arch)?, &path("first"))?;

    eprintln!("Building again in {}, from nothing but the downloads", scratch.path().display());
    nix::sys::stat::umask(nix::sys::stat::Mode::S_IRWXG | nix::sys::stat::Mode::S_IRWXO);
    let copy = Workspace { root: path("source"), target: path("source/target"), tools: workspace.tools.clone() };
    workspace.copy_source(&copy.root)?;
    fs::create_dir(path("cache"))?;
    let cache = output(Command::new(workspace.tool("billet-inputs")).arg("cache"))?;
    for folder in ["downloads", "successors"] {
        std::os::unix::fs::symlink(Path::new(cache.trim_end()).join(folder), path("cache").join(folder))?;
    }
    let elsewhere = |mut command: Command| {
        command.current_dir(&copy.root).env("BILLET_CACHE", path("cache")).env("TZ", "FAR-14").env("LC_ALL", "C");
        command
    };
    let ahead: &[&str] = if arch == Arch::Amd64 { &["all"] } else { &[] };
    let agent = roots::compress_during(&mut elsewhere(roots::command(workspace, ahead)), || musl::agent(&copy, arch))?;
    let second = image(&mut elsewhere(Command::new(&billet)), arch, &agent, &path("second"))?;

    let differing = first.lines().filter(|line| !second.contains(line)).filter_map(|line| line.rsplit(' ').next());
    ensure!(first == second, "these differ between the two builds: {}", Vec::from_iter(differing).join(", "));
    println!("All {} artefacts are the same in both builds", first.lines().count());
    Ok(())
}
