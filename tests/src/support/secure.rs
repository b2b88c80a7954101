//! A site with Secure Boot keys, signed releases and TrustPolicies.

use std::path::PathBuf;

use anyhow::{Context, Result};
use billet_api::trust::Digest;
use billet_qemu::tpm::Chip;
use billet_qemu::vm::Machine;
use billet_qemu::{output, system_command, wait_for};
use serde_json::{Value, json};

use super::{Host, Site};

impl Site<'_> {
    /// `billet trust`, in the lab's folder.
    pub fn trust(&self, arguments: &[&str]) -> std::process::Command {
        let mut command = self.command(&["trust"]);
        command.args(arguments).current_dir(self.lab.path("")).env("BILLET_TRUST_KEYS", "keys");
        command
    }

    /// Makes the keys, and says how strict the site is.
    pub fn secure(&self, attestation: &str) -> Result<()> {
        output(&mut self.trust(&["keys", "keys", "--offline"]))?;
        self.policy("site", &json!({ "attestation": attestation }))
    }

    pub fn policy(&self, name: &str, spec: &Value) -> Result<()> {
        let metadata = json!({ "name": name, "namespace": "kops-system" });
        self.apply(&json!({ "apiVersion": "billet.dev/v1", "kind": "TrustPolicy", "metadata": metadata, "spec": spec }))
    }

    /// Builds a release with the site's config in it, signs it, and returns the folder of the signed files.
    pub fn sign(&self, release: &str, formats: &str) -> Result<PathBuf> {
        let mut build = self.kit.build_command(&self.lab.path(release));
        let config = self.lab.write("built-in.toml", &self.config)?;
        output(build.args(["--release", release, "--format", formats, "--config", &config]))?;
        output(&mut self.trust(&["sign", release, "--offline"]))?;
        Ok(self.lab.path(release).join("signed"))
    }

    /// Has the server accept a signed release.
    pub fn list(&self, release: &str) -> Result<()> {
        let file = self.lab.path(release).join("signed/trust.yaml");
        self.kubectl(&["apply", "--validate=false", "-f", &file.to_string_lossy()]).map(drop)
    }

    /// The same machine with a TPM, and with firmware that is in setup mode.
    pub fn with_tpm(&self, machine: Machine) -> Result<Machine> {
        Ok(Machine { tpm: Some(Chip::new(self.lab, &format!("tpm{}", machine.number))?), secure_boot: true, ..machine })
    }

    /// The hash that a seller would work out from a chip's certificate.
    pub fn endorsement_key(&self, chip: &Chip) -> Result<Digest> {
        let openssl = || system_command("openssl", "openssl");
        let key = output(
            openssl()?.args(["x509", "-inform", "DER", "-noout", "-pubkey", "-in"]).arg(chip.certificate(self.lab)),
        )?;
        let der =
            openssl()?.args(["pkey", "-pubin", "-outform", "DER", "-in", &self.lab.write("key.pem", key)?]).output()?;
        Ok(Digest::of(&[&der.stdout]))
    }

    /// Waits until the server has judged the machine with this fingerprint so, and returns its entry.
    pub fn attested(&self, fingerprint: &str, fault: &str) -> Result<Value> {
        let is_so = |entry: &Value| {
            let faults = entry["attestation"]["faults"].to_string();
            entry["fingerprint"] == fingerprint
                && if fault.is_empty() { faults == "[]" } else { faults.contains(fault) }
        };
        let found = wait_for(&format!("the verdict {fault:?}"), 180, || Ok(self.hosts()?.into_iter().find(is_so)));
        found.with_context(|| {
            format!(
                "{:?}",
                self.hosts().map(|all| all.iter().map(|one| one["attestation"].to_string()).collect::<String>())
            )
        })
    }
}

impl Host {
    /// Boots a machine in setup mode, which first takes the image's keys.
    pub fn enrol_keys(site: &Site, machine: &Machine) -> Result<Self> {
        let vm = machine.start(site.lab)?;
        vm.expect("the firmware has taken this image's keys")?;
        Self::on(vm)
    }
}
