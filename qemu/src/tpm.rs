//! A TPM 2.0 as it comes from its maker, emulated by swtpm.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use crate::{Lab, Process, output, system_command, wait_for};

/// A chip that is switched off.
#[derive(Clone)]
pub struct Chip(String);

impl Chip {
    /// With an endorsement key and its certificate, and one bank of PCRs.
    pub fn new(lab: &Lab, name: &str) -> Result<Self> {
        let (folder, maker) = (lab.path(name), lab.path("maker").display().to_string());
        [&folder, &lab.path("maker")].into_iter().try_for_each(fs::create_dir_all)?;
        let authority = format!(
            "statedir = {maker}\nsigningkey = {maker}/key\nissuercert = {maker}/certificate\ncertserial = {maker}/serial\n"
        );
        let settings = format!(
            "create_certs_tool = {}\ncreate_certs_tool_config = {}\ncreate_certs_tool_options = {}\n",
            system_command("swtpm_localca", "swtpm-tools")?.get_program().display(),
            lab.write("maker/authority", authority)?,
            lab.write("maker/options", "")?,
        );
        let mut setup = system_command("swtpm_setup", "swtpm-tools")?;
        setup.args([
            "--tpm2",
            "--create-ek-cert",
            "--pcr-banks",
            "sha256",
            "--config",
            &lab.write("maker/setup", settings)?,
        ]);
        output(setup.arg("--tpmstate").arg(&folder).arg("--write-ek-cert-files").arg(&folder))?;
        Ok(Self(name.into()))
    }

    /// In DER.
    pub fn certificate(&self, lab: &Lab) -> PathBuf {
        lab.path(&self.0).join("ek-rsa2048.crt")
    }

    /// The socket, relative to the lab's folder, on which QEMU controls it.
    pub(crate) fn control(&self) -> String {
        format!("{}/control", self.0)
    }

    /// With a `port`, it needs no machine, and takes commands there.
    pub fn start(&self, lab: &Lab, port: Option<u16>) -> Result<Process> {
        let (mut swtpm, socket) = (system_command("swtpm", "swtpm")?, lab.path(&self.control()));
        let _ = fs::remove_file(&socket);
        swtpm.args(["socket", "--tpm2", "--tpmstate", &format!("dir={}", self.0)]);
        swtpm.args(["--ctrl", &format!("type=unixio,path={}", self.control())]);
        if let Some(port) = port {
            swtpm.args(["--server", &format!("type=tcp,port={port}"), "--flags", "not-need-init,startup-clear"]);
        }
        let process = lab.spawn(&self.0, swtpm)?;
        wait_for("swtpm", 60, || process.check().map(|()| socket.exists().then_some(()))).map(|()| process)
    }
}
