//! Builds the last release from the repository's history, for the scenario that updates its hosts.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};

use crate::cargo::{Workspace, run};
use crate::musl;

const COMMIT: &str = "4ef9326";

/// Leaves `billet` and `billet-agent` in the target folder's `released`, and does nothing if they are there.
pub fn build(workspace: &Workspace) -> Result<()> {
    let (folder, scratch) = (workspace.target.join("released"), workspace.target.join("released-build"));
    if fs::read_to_string(folder.join("commit")).is_ok_and(|commit| commit == COMMIT) {
        return Ok(());
    }
    let (source, archive) = (scratch.join("source"), scratch.join("source.tar"));
    [&folder, &source].into_iter().try_for_each(fs::create_dir_all)?;
    run(Command::new("git").current_dir(&workspace.root).args(["archive", COMMIT, "--output"]).arg(&archive))
        .with_context(|| format!("this needs a clone whose history has the commit {COMMIT}"))?;
    run(Command::new("tar").args(["--touch", "-xf"]).arg(&archive).current_dir(&source))?;

    let target = scratch.join("target");
    let released = Workspace { root: source, tools: target.join("debug"), target };
    released.build_tools()?;
    fs::copy(released.tool("billet"), folder.join("billet"))?;
    fs::copy(musl::agent(&released, musl::Arch::Amd64)?, folder.join("billet-agent"))?;
    fs::write(folder.join("commit"), COMMIT)?;
    Ok(fs::remove_dir_all(scratch)?)
}
