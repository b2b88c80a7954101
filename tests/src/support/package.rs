//! `billet` as it is unpacked from the package, away from the checkout.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use billet_qemu::{output, system_command};
use tempfile::TempDir;

use super::Kit;

pub const NAME: &str = concat!("billet-", env!("CARGO_PKG_VERSION"));

/// It outlives this program by a moment, however that ends. It waits elsewhere, so as not to pass for a lab's process.
const LOGIN: &str = r#"cd /; echo; cat
    for folder in "$HOME" "$HOME"/*; do (cd "$folder" && billet lab down > /dev/null); done; rm -rf "$HOME""#;

/// A user's folder, which also has the package. Its labs are ended with it.
pub struct Home {
    folder: TempDir,
    cache: PathBuf,
    /// Holds the user namespace that all its shells share, until its input is closed.
    login: Child,
}

fn as_its_user(command: &mut Command, home: &Path, cache: &Path) {
    let path = format!("{}:/usr/local/bin:/usr/bin:/bin", home.join(NAME).display());
    command.current_dir(home).env_clear().env("PATH", path).env("HOME", home).env("BILLET_CACHE", cache);
}

impl Home {
    pub fn new(kit: &Kit) -> Result<Self> {
        let (folder, package) = (tempfile::tempdir()?, kit.target.join(format!("dist/{NAME}-x86_64-linux.tar.gz")));
        output(system_command("tar", "tar")?.arg("-xf").arg(package).current_dir(&folder))?;
        let mut unshare = system_command("unshare", "util-linux")?;
        unshare.args(["--map-user=1000", "--map-group=1000", "sh", "-c", LOGIN]).process_group(0).stderr(Stdio::null());
        as_its_user(&mut unshare, folder.path(), &kit.cache);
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
        shell.args([
            "--user",
            "--preserve-credentials",
            "--target",
            &self.login.id().to_string(),
            "bash",
            "-euc",
            script,
        ]);
        as_its_user(&mut shell, self.folder.path(), &self.cache);
        Ok(shell)
    }

    pub fn run(&self, script: &str) -> Result<String> {
        output(&mut self.shell(script)?)
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        let _ = self.login.wait();
    }
}
