//! The crates that Billet's programs are made of: their list for the bill of materials, and their licences.

use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use crate::cargo::{Workspace, output, run};
use crate::musl;

pub const LIST: &str = "image/crates.json";
const DENY_VERSION: &str = "0.19";

/// The text of [`LIST`].
pub fn list(workspace: &Workspace) -> Result<String> {
    let mut all = Map::new();
    for program in ["billet", "billet-agent"] {
        let mut cargo = workspace.cargo();
        cargo.args([
            "tree",
            "--locked",
            "--package",
            program,
            "--target",
            &musl::Arch::Amd64.target(),
            "--prefix=none",
        ]);
        let tree = output(cargo.args(["--edges=normal,no-proc-macro", "--format={p}|{l}|"]))?;
        let mut crates = Map::new();
        for line in tree.lines().filter(|line| !line.starts_with("billet")) {
            let (package, rest) = line.split_once('|').with_context(|| format!("cargo tree printed {line:?}"))?;
            crates.insert(package.replacen(" v", " ", 1), rest.split('|').next().into());
        }
        all.insert(program.into(), crates.into());
    }
    Ok(format!("{:#}\n", Value::from(all)))
}

pub fn deny(workspace: &Workspace) -> Result<()> {
    let folder = workspace.unpack("cargo-deny", DENY_VERSION)?;
    let mut deny = Command::new(folder.join("bin/cargo-deny"));
    run(deny.args(["--locked", "check", "licenses", "bans", "sources"]).current_dir(&workspace.root))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_list_of_crates_is_up_to_date() {
        let workspace = Workspace::find().unwrap();
        let kept = std::fs::read_to_string(workspace.root.join(LIST)).unwrap();
        assert!(kept == list(&workspace).unwrap(), "run `cargo xtask lock --crates`");
    }
}
