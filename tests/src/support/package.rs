//! `billet` as it is unpacked from the package, away from the checkout.

use std::io::Read;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use billet_qemu::{output, system_command};
use tempfile::TempDir;

use super::Kit;

pub const NAME: &str = concat!("billet-", env!("CARGO_PKG_VERSION"));

/// A user's folder, which also has the package. Its labs are ended with it.
pub struct Home {
    folder: TempDir,
    cache: PathBuf,
    /// Holds the user namespace that all its shells share, until its input is closed.
    login: Child,
}

impl Home {
    pub fn new(kit: &Kit) -> Result<Self> {
        let (folder, package) = (tempfile::tempdir()?, kit.target.join(format!("dist/{NAME}-x86_64-linux.tar.gz")));
        output(system_command("tar", "tar")?.arg("-xf").arg(package).current_dir(&folder))?;
        let mut unshare = system_command("unshare", "util-linux")?;
        unshare.args(["--map-user=1000", "--map-group=1000", "sh", "-c", "echo; exec cat"]);
        let mut login = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        login
            .stdout
            .as_mut()
            .context("it has no output")?
            .read_exact(&mut [0])
            .context("cannot make a user namespace")?;
        Ok(Self { folder, cache: kit.cache.clone(), login })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn billet(&self) -> PathBuf {
        self.path(NAME).join("billet")
    }

    /// Bash, as a user who is not root. It stops at the first command that fails.
    pub fn shell(&self, script: &str) -> Result<Command> {
        let mut shell = system_command("nsenter", "util-linux")?;
        shell
            .args([
                "--user",
                "--preserve-credentials",
                "--target",
                &self.login.id().to_string(),
                "bash",
                "-euc",
                script,
            ])
            .current_dir(&self.folder)
            .env_clear();
        shell.env("PATH", format!("{}:/usr/local/bin:/usr/bin:/bin", self.path(NAME).display()));
        shell.env("HOME", self.folder.path()).env("BILLET_CACHE", &self.cache);
        Ok(shell)
    }

    pub fn run(&self, script: &str) -> Result<String> {
        output(&mut self.shell(script)?)
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        let _ = self.run("for folder in . *; do (cd $folder && billet lab down) || true; done");
        let _ = self.login.wait();
    }
}
