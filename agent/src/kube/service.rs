//! A program that PID 1 is to run, with its files.

use std::net::IpAddr;

use anyhow::{Context, Result};
use billet_api::config::{Cluster, Config};
use billet_api::identity::Fingerprint;
use billet_init::services::{self, Spec};
use billet_sys::files;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::model::credentials::Enrolment;

pub const CA_FILE: &str = "/etc/kubernetes/pki/ca.crt";

/// What the settings of kubelet and kube-proxy depend on.
pub struct Inputs<'a> {
    pub config: &'a Config,
    pub enrolment: &'a Enrolment,
    pub fingerprint: Fingerprint,
    pub ips: &'a [IpAddr],
    /// Those on the host's own links, which are the same but in the mesh.
    pub chosen_ips: &'a [IpAddr],
    pub has_other_plugin: bool,
    pub memory_bytes: u64,
}

/// A program and its files, as paths and contents.
#[derive(Default)]
pub struct Service {
    pub command: Vec<String>,
    pub environment: Vec<(String, String)>,
    /// Read at the start, so a change restarts the program.
    pub settings: Vec<(String, String)>,
    /// Read again while it runs.
    pub reloaded: Vec<(String, String)>,
    /// A change to this restarts it too.
    pub occasion: String,
}

impl Service {
    pub fn declare(&self, name: &str) -> Result<()> {
        self.write_files()?;
        services::declare(name, Some(&self.spec()?))
    }

    pub fn write_files(&self) -> Result<()> {
        self.settings.iter().chain(&self.reloaded).try_for_each(|(path, text)| files::write(path, text, files::SECRET))
    }

    pub fn spec(&self) -> Result<Spec> {
        let stamp =
            data_encoding::HEXLOWER.encode(&Sha256::digest(serde_json::to_vec(&(&self.settings, &self.occasion))?));
        Ok(Spec { command: self.command.clone(), environment: self.environment.clone(), stamp })
    }
}

pub fn kubeconfig(cluster: &Cluster, user: Value) -> Result<String> {
    let server =
        cluster.api_server.as_ref().context("neither the site config nor the server gives cluster.api_server")?;
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "billet",
        "contexts": [{ "name": "billet", "context": { "cluster": "billet", "user": "billet" } }],
        "clusters": [{ "name": "billet", "cluster": { "server": server, "certificate-authority": CA_FILE } }],
        "users": [{ "name": "billet", "user": user }],
    });
    Ok(format!("{config:#}"))
}
