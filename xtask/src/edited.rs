//! Compiles the agent from a source with one more line, for measuring what a small change costs to download.

use std::fs;

use anyhow::{Result, ensure};

use crate::cargo::Workspace;
use crate::musl::{self, Arch};

const BEFORE: &str = "fn main() -> ExitCode {";

/// Leaves `billet-agent` in the target folder's `edited`.
pub fn build(workspace: &Workspace) -> Result<()> {
    let folder = workspace.target.join("edited");
    let copy = Workspace { root: folder.join("source"), target: folder.join("target"), tools: workspace.tools.clone() };
    let _ = fs::remove_dir_all(&copy.root);
    fs::create_dir_all(&folder)?;
    workspace.copy_source(&copy.root)?;
    let main = copy.root.join("agent/src/main.rs");
    let text = fs::read_to_string(&main)?;
    ensure!(text.contains(BEFORE), "{} has no line {BEFORE:?}", main.display());
    fs::write(main, text.replace(BEFORE, &format!(r#"{BEFORE} eprintln!("edited, as {{}}", std::process::id());"#)))?;
    Ok(fs::copy(musl::agent(&copy, Arch::Amd64)?, folder.join("billet-agent")).map(drop)?)
}
