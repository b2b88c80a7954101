//! The workspace, and running programs in it.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

pub struct Workspace {
    pub root: PathBuf,
    pub target: PathBuf,
    /// The folder of the programs that run on this machine.
    pub tools: PathBuf,
}

impl Workspace {
    pub fn find() -> Result<Self> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("xtask has no parent folder")?.into();
        // This program is TARGET/debug/xtask, wherever the user has put TARGET.
        let target: PathBuf = env::current_exe()?.ancestors().nth(2).context("cannot find the target folder")?.into();
        Ok(Self { root, tools: target.join("debug"), target })
    }

    pub fn cargo(&self) -> Command {
        let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
        cargo.current_dir(&self.root).env("CARGO_TARGET_DIR", &self.target);
        // `cargo run` describes xtask in these. Build scripts that watch them would rebuild on every switch.
        let own = |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
        for (name, _) in env::vars_os().filter(|(name, _)| own(&name.to_string_lossy())) {
            cargo.env_remove(name);
        }
        cargo
    }

    /// Builds with the features of the whole workspace, so that tools and tests share their dependencies. There are no
    /// examples, but asking for them turns on the features that only tests need.
    pub fn build_tools(&self) -> Result<()> {
        let tools = ["--bin", "billet", "--bin", "billet-e2e", "--bin", "billet-inputs"];
        run(self.cargo().args(["build", "--workspace", "--locked", "--examples"]).args(tools))
    }

    /// Into a new folder.
    pub fn copy_source(&self, folder: &Path) -> Result<()> {
        fs::create_dir(folder)?;
        for entry in fs::read_dir(&self.root)? {
            let entry = entry?.path();
            if !entry.ends_with(".git") && !entry.ends_with("target") && !self.target.starts_with(&entry) {
                run(Command::new("cp").arg("-R").arg(entry).arg(folder))?;
            }
        }
        Ok(())
    }

    pub fn tool(&self, name: &str) -> PathBuf {
        self.tools.join(name)
    }

    /// The folder that a package of conda-forge is unpacked in.
    pub fn unpack(&self, package: &str, version: &str) -> Result<PathBuf> {
        self.inputs(&["unpack", package, version])
    }

    /// The path that `billet-inputs` prints.
    pub fn inputs(&self, arguments: &[&str]) -> Result<PathBuf> {
        let inputs = self.tool("billet-inputs");
        if !inputs.exists() {
            run(self.cargo().args(["build", "--locked", "--package", "billet-image", "--bin", "billet-inputs"]))?;
        }
        Ok(output(Command::new(inputs).args(arguments))?.trim_end().into())
    }
}

fn describe(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args().take(3));
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot run {}", describe(command)))?;
    ensure!(status.success(), "{} failed", describe(command));
    Ok(())
}

pub fn output(command: &mut Command) -> Result<String> {
    let output =
        command.stderr(Stdio::inherit()).output().with_context(|| format!("cannot run {}", describe(command)))?;
    ensure!(output.status.success(), "{} failed", describe(command));
    Ok(String::from_utf8(output.stdout)?)
}
