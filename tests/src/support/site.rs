//! A site as an operator sets it up: a network, a cluster with Billet installed, its server and a registry.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use billet_disk::esp::{self, Esp};
use billet_qemu::control_plane::{ControlPlane, Flavour, KOPS_CLUSTER, Layout, POD_RANGES, SERVICE_RANGES};
use billet_qemu::network::{self, DHCP4, IPV6, SLAAC};
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, Process, output, wait_for};
use serde_json::{Value, json};

use super::{Kit, registry};

/// The cluster's ranges, and what dnsmasq does beside resolving.
pub struct Plan {
    /// Empty if only Hosts give pod ranges.
    pub pods: &'static str,
    pub services: &'static str,
    pub flavour: Flavour,
    pub dnsmasq: &'static [&'static str],
    /// The control plane's version, if not the pinned one.
    pub kubernetes: Option<&'static str>,
}

impl Plan {
    /// A dual-stack cluster, on a network with DHCP and SLAAC.
    pub const DUAL: Self = Self {
        pods: POD_RANGES,
        services: SERVICE_RANGES,
        flavour: Flavour::Plain,
        dnsmasq: &[DHCP4, SLAAC],
        kubernetes: None,
    };
    pub const IPV4: Self = Self { pods: "10.244.0.0/16", services: "10.96.0.0/12", dnsmasq: &[DHCP4], ..Self::DUAL };
}

pub struct Site<'a> {
    pub kit: &'a Kit,
    pub lab: &'a Lab,
    /// What `billet config init` derived, and the lab's registry.
    pub config: String,
    pub server: Option<Process>,
    pub dnsmasq: Option<Process>,
    pub(super) _registry: Process,
    pub cluster: ControlPlane,
}

impl<'a> Site<'a> {
    pub fn start(kit: &'a Kit, lab: &'a Lab) -> Result<Self> {
        Self::with(kit, lab, &Plan::DUAL)
    }

    /// A cluster that has nothing of Billet's.
    pub fn bare(kit: &'a Kit, lab: &'a Lab, plan: &Plan) -> Result<Self> {
        network::create_bridge()?;
        let Plan { pods, services, flavour, .. } = *plan;
        Ok(Self {
            kit,
            lab,
            config: String::new(),
            server: None,
            dnsmasq: Some(network::dnsmasq(lab, plan.dnsmasq)?),
            _registry: registry::start(&kit.tools, lab)?,
            cluster: ControlPlane::start(lab, kit.control_plane(plan.kubernetes)?, Layout { pods, services, flavour })?,
        })
    }

    pub fn with(kit: &'a Kit, lab: &'a Lab, plan: &Plan) -> Result<Self> {
        let mut site = Self::bare(kit, lab, plan)?;
        site.billet(&["install"])?;
        site.serve(&[])?;
        let by_ipv6 = [format!("--server=https://[{IPV6}]:7443"), format!("--api-server=https://[{IPV6}]:6443")];
        let addresses = by_ipv6.iter().map(String::as_str).filter(|_| !plan.services.contains('.'));
        site.config =
            site.billet(&["config", "init"].into_iter().chain(addresses).collect::<Vec<&str>>())? + &registry::config();
        Ok(site)
    }

    /// Starts `billet serve` afresh, with no more rights than `billet install` gave it.
    pub fn serve(&mut self, arguments: &[&str]) -> Result<()> {
        self.server = None;
        self.server = Some(self.replica("billet-serve", arguments)?);
        Ok(())
    }

    /// Starts one more, with its log in `NAME.log`.
    pub fn replica(&self, name: &str, arguments: &[&str]) -> Result<Process> {
        let kubeconfig = self.cluster.kubeconfig_for_account("kops-system", "billet-server")?;
        let mut command = self.command(&["serve", "--kubeconfig", &kubeconfig]);
        command.args(arguments);
        self.until_it_says(name, command, "listening on")
    }

    /// The config for hosts that join through kOps, with further arguments for `billet config init`.
    pub fn kops_config(&self, arguments: &[&str]) -> Result<String> {
        Ok(self.billet(&[&["config", "init", "--kops", KOPS_CLUSTER], arguments].concat())? + &registry::config())
    }

    /// Waits until the Node of this name is as `expected`, and returns it.
    pub fn node_when(&self, name: &str, what: &str, expected: impl Fn(&Value) -> bool) -> Result<Value> {
        wait_for(&format!("the Node {name} {what}"), 180, || Ok(Some(self.get("node", name)?).filter(&expected)))
    }

    /// Leaves all else about the cluster for the server to tell.
    pub fn name_only_the_server(&mut self) {
        self.config.truncate(self.config.find("[cluster]").unwrap_or_default());
        self.config += &registry::config();
    }

    /// Applies a HostConfig. `spec` says whom it is for.
    pub fn host_config(&self, name: &str, mut spec: Value, config: &str) -> Result<()> {
        spec["config"] = format!("version = 1\n{config}").into();
        let metadata = json!({ "name": name, "namespace": "kops-system" });
        self.apply(&json!({ "apiVersion": "billet.dev/v1", "kind": "HostConfig", "metadata": metadata, "spec": spec }))
    }

    /// `billet`, as the cluster's administrator.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.kit.billet);
        command.args(arguments).env("KUBECONFIG", &self.cluster.kubeconfig);
        // A cluster of Billet's own keeps its release key with its other secrets.
        let key = if self.lab.path("secrets").exists() { "secrets/release.key" } else { "release.key" };
        command.env("BILLET_RELEASE_KEY", self.lab.path(key));
        for variable in ["HTTPS_PROXY", "https_proxy", "BILLET_CLUSTER"] {
            command.env_remove(variable);
        }
        command
    }

    pub fn billet(&self, arguments: &[&str]) -> Result<String> {
        output(&mut self.command(arguments))
    }

    /// `billet host list`
    pub fn hosts(&self) -> Result<Vec<Value>> {
        Ok(serde_json::from_str(&self.billet(&["host", "list", "--json"])?)?)
    }

    pub fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        output(self.cluster.kubectl().arg("--request-timeout=120s").args(arguments))
    }

    /// An object, or `null` if there is none.
    pub fn get(&self, kind: &str, name: &str) -> Result<Value> {
        let json = self.kubectl(&["get", kind, name, "--ignore-not-found", "-o", "json"])?;
        Ok(if json.is_empty() { Value::Null } else { serde_json::from_str(&json)? })
    }

    pub fn apply(&self, object: &Value) -> Result<()> {
        self.kubectl(&["apply", "--validate=false", "-f", &self.lab.write("object.json", object.to_string())?])
            .map(drop)
    }

    /// Builds an image, with a config in it or without.
    pub fn image(&self, config: Option<&str>) -> Result<PathBuf> {
        let folder = self.lab.path(if config.is_some() { "site-image" } else { "image" });
        let mut command = self.kit.image_command(&folder);
        if let Some(config) = config {
            command.args(["--config", &self.lab.write("site.toml", config)?]);
        }
        if config.is_some() || !folder.exists() {
            output(&mut command)?;
        }
        Ok(folder.join("billet.img"))
    }

    /// A machine flashed with the plain image, with the site's config and then `extra` on its ESP.
    pub fn machine(&self, number: u8, extra: &str) -> Result<Machine> {
        self.flashed(number, &self.image(None)?, extra)
    }

    /// The same with another image.
    pub fn flashed(&self, number: u8, image: &Path, extra: &str) -> Result<Machine> {
        let mut machine = Machine::flashed(self.lab, number, image)?;
        Self::put_config(&machine, &format!("{}\n{extra}", self.config))?;
        self.contain(&mut machine).map(|()| machine)
    }

    /// Has it run as a container, if the scenario's machines do.
    pub fn contain(&self, machine: &mut Machine) -> Result<()> {
        if self.kit.has_containers {
            std::fs::copy(self.kit.tools.program("busybox", "busybox")?, self.lab.path("busybox"))?;
            machine.launcher = Some(std::env::current_exe()?);
        }
        Ok(())
    }

    pub fn put_config(machine: &Machine, config: &str) -> Result<()> {
        let disk = machine.open_disk()?;
        let esp = Esp::open(&disk)?;
        esp.write(esp::CONFIG, config.as_bytes()).and_then(|()| esp.close()).context("cannot write the ESP")
    }
}
