//! Checks `billet` for macOS as far as Linux can. Zig brings the C headers; linking would take Apple's frameworks.

use std::env;
use std::process::Command;

use anyhow::Result;

use crate::cargo::{Workspace, run};
use crate::packages;

const TARGET: &str = "aarch64-apple-darwin";

pub fn check(workspace: &Workspace) -> Result<()> {
    let tools = workspace.target.join("zig");
    packages::from_pypi(&tools, &["ziglang==0.14.1", "cargo-zigbuild==0.20.1"], "cargo-zigbuild")?;
    run(Command::new("rustup").args(["target", "add", TARGET]))?;
    let path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([tools.join("bin")].into_iter().chain(env::split_paths(&path)))?;
    let mut clippy = Command::new(tools.join("bin/cargo-zigbuild"));
    clippy.current_dir(&workspace.root).env("PATH", path).env("CARGO_TARGET_DIR", &workspace.target);
    run(clippy.args(["clippy", "--locked", "--package", "billet", "--target", TARGET, "--", "-D", "warnings"]))
}
