//! The operator of a lab, with `billet` and kubectl.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, anyhow};
use billet_image::inputs::Unpacked;
use billet_qemu::{Lab, output};

use crate::{Settings, Tell};

pub struct Site<'a> {
    pub lab: &'a Lab,
    pub settings: &'a Settings,
    pub tools: &'a Unpacked,
    pub tell: Tell<'a>,
}

impl Site<'_> {
    /// An administrator's, for use inside the lab.
    pub fn kubeconfig(&self) -> PathBuf {
        self.lab.path(if self.settings.control_planes > 0 { "secrets/kubeconfig" } else { "admin.kubeconfig" })
    }

    pub fn release_key(&self) -> PathBuf {
        self.lab.path(if self.settings.control_planes > 0 { "secrets/release.key" } else { "release.key" })
    }

    /// Nothing in the user's environment may lead it to another cluster, or to their own keys.
    fn command(&self, program: PathBuf) -> Command {
        let mut command = Command::new(program);
        for variable in
            ["HTTPS_PROXY", "https_proxy", "BILLET_CLUSTER", "BILLET_SERVER", "BILLET_RELEASE_KEY", "BILLET_TRUST_KEYS"]
        {
            command.env_remove(variable);
        }
        command
            .env("KUBECONFIG", self.kubeconfig())
            .env("KUBECACHEDIR", self.lab.path("kubectl-cache"))
            .current_dir(self.lab.path(""));
        command
    }

    pub fn billet(&self, words: &[&str]) -> Command {
        let mut command = self.command(self.settings.billet.clone());
        command.args(words);
        command
    }

    pub fn kubectl(&self) -> Result<Command> {
        let mut command = self.command(self.tools.program("kubernetes-client", "kubectl")?);
        command.arg("--request-timeout=60s");
        Ok(command)
    }

    /// Shows the command, runs it, and returns what it printed.
    pub fn run(&self, words: &[&str]) -> Result<String> {
        self.run_as(words, &mut self.billet(words))
    }

    pub fn run_as(&self, words: &[&str], command: &mut Command) -> Result<String> {
        (self.tell)(&format!("$ billet {}", words.join(" ")))?;
        let cause = |error: anyhow::Error| error.to_string().rsplit("error: ").next().unwrap_or_default().to_owned();
        output(command).map_err(|error| anyhow!("`billet {}` has failed: {}", words.join(" "), cause(error)))
    }
}
