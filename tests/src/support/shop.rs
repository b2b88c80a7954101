//! An operator's releases: a key, a folder, and `billet reconcile`.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use billet_qemu::network::IPV4;
use billet_qemu::vm::Machine;
use billet_qemu::{Process, output, wait_for};
use serde_json::{Value, json};

use super::Site;

pub const WEB_PORT: u16 = 8081;

/// Where [`Site::web_server`] has the folder.
pub fn url() -> String {
    format!("http://{IPV4}:{WEB_PORT}/releases")
}

/// A config to build in that makes the root differ from all others.
pub fn marked(release: &str) -> String {
    format!("image.files = [{{ path = '/etc/mark', text = '{release}' }}]")
}

impl Site<'_> {
    /// Makes the folder of releases. Hosts trust the key from `billet config init`, as in the README. The site's config
    /// then ends in `[update]`.
    pub fn open_shop(&mut self) -> Result<()> {
        let start = self.config.find("[update]").context("the derived config has no release key")?;
        let length = self.config[start..].find("\n[").map_or(self.config.len() - start, |end| end + 1);
        let section: String = self.config.drain(start..start + length).collect();
        self.config += &format!("\n{section}");
        Ok(std::fs::create_dir(self.lab.path("releases"))?)
    }

    /// `billet release`
    pub fn release(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(&["release"]);
        command.args(arguments).current_dir(self.lab.path(""));
        command
    }

    pub fn build(&self, release: &str, config: &str, arguments: &[&str]) -> Result<PathBuf> {
        let (folder, config) =
            (self.lab.path(release), self.lab.write("built-in.toml", format!("version = 1\n{config}"))?);
        output(self.kit.image_command(&folder).args(["--release", release, "--config", &config]).args(arguments))?;
        Ok(folder)
    }

    /// Builds and signs a release, and returns what it says of itself.
    pub fn publish(&self, release: &str, config: &str, arguments: &[&str]) -> Result<Value> {
        self.build(release, config, arguments)?;
        output(&mut self.release(&["add", release]))?;
        let file: Value =
            serde_json::from_slice(&std::fs::read(self.lab.path(&format!("releases/releases/{release}.json")))?)?;
        Ok(serde_json::from_str(file["signed"].as_str().context("the release is not signed")?)?)
    }

    /// A machine of 512 MiB, flashed with a release that has been built.
    pub fn machine_on(&self, number: u8, release: &str, extra: &str) -> Result<Machine> {
        Ok(Machine { memory_mib: 512, ..self.flashed(number, &self.lab.path(release).join("billet.img"), extra)? })
    }

    /// BusyBox's, for the lab's folder.
    pub fn web_server(&self) -> Result<Process> {
        let mut command = Command::new(self.kit.tools.program("busybox", "busybox")?);
        command.args(["httpd", "-f", "-vv", "-p", &WEB_PORT.to_string()]);
        let server = self.lab.spawn("httpd", command)?;
        wait_for("the web server", 60, || Ok(std::net::TcpStream::connect((IPV4, WEB_PORT)).ok()))?;
        Ok(server)
    }

    /// `billet reconcile` for a Fleet with this `spec`.
    pub fn reconcile(&self, spec: &Value, arguments: &[&str]) -> Result<Command> {
        let metadata = json!({ "name": "default", "namespace": "kops-system" });
        let fleet = json!({ "apiVersion": "billet.dev/v1", "kind": "Fleet", "metadata": metadata, "spec": spec });
        let mut command = self.command(&["reconcile", "--file", &self.lab.write("fleet.yaml", fleet.to_string())?]);
        command.args(arguments).env("NO_PROXY", "*");
        Ok(command)
    }

    /// Runs `billet reconcile` to its end, and returns whether it succeeded and all that it said.
    pub fn roll_out(&self, mut reconcile: Command) -> Result<(bool, String)> {
        self.to_its_end("reconcile", reconcile.arg("--yes"), 900)
    }

    /// The same for any command, whose words are added to `NAME.log` as they come.
    pub fn to_its_end(&self, name: &str, command: &mut Command, seconds: u64) -> Result<(bool, String)> {
        let log = self.lab.path(&format!("{name}.log"));
        let (earlier, file) =
            (log.metadata().map_or(0, |old| old.len()), std::fs::File::options().create(true).append(true).open(&log)?);
        let mut child = command.stdout(file.try_clone()?).stderr(file).spawn()?;
        let ended = wait_for(name, seconds, || Ok(child.try_wait()?)).inspect_err(|_| drop(child.kill()));
        let said = String::from_utf8_lossy(&std::fs::read(log)?[earlier.try_into()?..]).into_owned();
        Ok((ended.context(said.clone())?.success(), said))
    }

    pub fn rollout(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.kubectl(&["get", "rollout", "default", "-n", "kops-system", "-o", "json"])?)?)
    }

    /// Waits until a host has told the server of itself as `expected`, and returns what it said.
    pub fn reported(&self, fingerprint: &str, what: &str, expected: impl Fn(&Value) -> bool) -> Result<Value> {
        let name = fingerprint.replace('-', "").to_lowercase();
        wait_for(&format!("the host to report {what}"), 600, || {
            // A control-plane host is Ready before it has reached the server that it runs itself.
            let form = "--output=jsonpath={.spec.update}";
            let said = self.kubectl(&["get", "hostreport", &name, "-n", "kops-system", "--ignore-not-found", form])?;
            Ok(serde_json::from_str(&said).ok().filter(&expected))
        })
    }

    /// Waits until a host runs a release for good, and takes updates.
    pub fn settled_on(&self, fingerprint: &str, release: &str) -> Result<Value> {
        self.reported(fingerprint, release, |report| {
            report["running"]["release"] == release && report["trial"].is_null() && report["unable"].is_null()
        })
    }
}
