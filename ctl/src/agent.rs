//! Where `billet image` gets the agent when it is given none.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use billet_api::arch::Arch;

/// This crate's folder, which `cargo install --git` leaves in place. A package must not tell where it was built.
const SOURCE: Option<&str> =
    if option_env!("BILLET_PACKAGED").is_some() { None } else { Some(env!("CARGO_MANIFEST_DIR")) };

/// The one beside `billet`, or else one compiled from the same source.
pub fn find(billet: &Path, arch: Arch, cache: &Path, offline: bool) -> Result<PathBuf> {
    let beside =
        billet.with_file_name(if arch == Arch::OWN { "billet-agent".into() } else { format!("billet-agent-{arch}") });
    // In a checkout, Cargo's own build of that name is for the tests, and is not static.
    if beside.exists() && !billet.with_file_name(".fingerprint").exists() {
        return Ok(beside);
    }
    let advice = format!("put the billet-agent of the package for {arch} at {}, or give --agent", beside.display());
    let source = SOURCE.with_context(|| format!("there is no agent; {advice}"))?;
    let workspace = Path::new(source).parent().filter(|folder| folder.join("agent/Cargo.toml").exists());
    let workspace = workspace.with_context(|| format!("{source} is gone; install `billet` again, or {advice}"))?;

    // Cargo goes by the times of files, so two sources cannot share a folder.
    let mut hasher = DefaultHasher::new();
    source.hash(&mut hasher);
    let mut cargo = Command::new("cargo");
    cargo
        .args(["run", "--quiet", "--locked", "--package", "xtask", "--", "agent", "--arch", arch.name()])
        .current_dir(workspace);
    cargo.env("CARGO_TARGET_DIR", cache.join(format!("agents/{:x}", hasher.finish()))).env("BILLET_CACHE", cache);
    cargo.envs(offline.then_some(("CARGO_NET_OFFLINE", "true"))).stdin(Stdio::inherit()).stderr(Stdio::inherit());
    let built = cargo.output().with_context(|| format!("cannot run cargo to compile the agent; {advice}"))?;
    ensure!(built.status.success(), "cannot compile the agent; {advice}");
    Ok(String::from_utf8(built.stdout)?.trim_end().into())
}
