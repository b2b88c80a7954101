//! A site that has nothing but Billet hosts, and an operator's folder with a cluster file and reviewed Hosts.

use std::net::{IpAddr, SocketAddr};
use std::process::Command;

use anyhow::{Result, ensure};
pub use billet_lab::{PATIENT, address};
use billet_qemu::control_plane::{ControlPlane, POD_RANGES, SERVICE_RANGES};
use billet_qemu::network::{self, DHCP4, SLAAC};
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, Process, output, wait_for};
use serde_json::json;

use super::{Host, Kit, Site, registry};

impl<'a> Site<'a> {
    /// With these machines as its control plane, and `more` in its cluster file. Nothing runs yet.
    pub fn planned(kit: &'a Kit, lab: &'a Lab, numbers: &[u8], more: &str) -> Result<Self> {
        network::create_bridge()?;
        let mut site = Self {
            kit,
            lab,
            config: String::new(),
            server: None,
            dnsmasq: Some(Self::reserving_dnsmasq(lab)?),
            _registry: registry::start(&kit.tools, lab)?,
            cluster: ControlPlane::elsewhere(lab, kit.control_plane(None)?, &lab.path("secrets/kubeconfig")),
        };
        std::fs::create_dir(lab.path("hosts"))?;
        site.declare(numbers, more)?;
        Ok(site)
    }

    pub fn reserving_dnsmasq(lab: &Lab) -> Result<Process> {
        let reserved: Vec<String> = (1..9).map(|n| format!("--dhcp-host=52:54:00:00:00:0{n},{}", address(n))).collect();
        let options: Vec<&str> = reserved.iter().map(String::as_str).chain([DHCP4, SLAAC]).collect();
        network::dnsmasq(lab, &options)
    }

    /// Writes the cluster file, and derives the site config from it.
    pub fn declare(&mut self, numbers: &[u8], more: &str) -> Result<()> {
        let [pods, services] =
            [POD_RANGES, SERVICE_RANGES].map(|ranges| json!(ranges.split(',').collect::<Vec<&str>>()));
        let host = |number: &u8| format!("\n[[control_plane]]\nname = 'h{number}'\naddress = '{}'\n", address(*number));
        let hosts: String = numbers.iter().map(host).collect();
        self.declare_as(&format!("pod_cidrs = {pods}\nservice_cidrs = {services}\n{more}\n{hosts}"))
    }

    /// The same from all of the file but its version and its name.
    pub fn declare_as(&mut self, text: &str) -> Result<()> {
        self.lab.write("cluster.toml", format!("version = 1\nname = 'edge'\n{text}"))?;
        // The first release has no such flag.
        let new = (self.kit.billet != self.kit.released().billet).then_some("--new");
        self.config = output(self.operate(&["cluster", "config"]).args(new))? + &registry::config();
        Ok(())
    }

    /// `billet` in the operator's folder, with no kubeconfig.
    pub fn operate(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(arguments);
        command.current_dir(self.lab.path("")).env("KUBECONFIG", "/dev/null/absent");
        command
    }

    /// A machine of 1 GiB, flashed with the control-plane image.
    pub fn control_plane_machine(&self, number: u8) -> Result<Machine> {
        let folder = self.lab.path("control-plane");
        if !folder.exists() {
            output(self.kit.image_command(&folder).arg("--control-plane"))?;
        }
        self.flashed(number, &folder.join("billet.img"), "")
    }

    /// Boots a machine, and puts its Host in the folder as `hNUMBER`.
    pub fn review(&self, machine: &Machine) -> Result<Host> {
        self.review_at(machine, address(machine.number).into())
    }

    pub fn review_at(&self, machine: &Machine, ip: IpAddr) -> Result<Host> {
        let (host, name) = (Host::boot(self.lab, machine)?, format!("h{}", machine.number));
        let url = format!("http://{}/host.yaml", SocketAddr::from((ip, 7480)));
        let record = wait_for("the record", 300, || Ok(super::get(&url).ok()))?;
        let approve = ["host", "approve", &self.lab.write("host.yaml", record)?, "--fingerprint", &host.fingerprint];
        let reviewed = output(self.operate(&approve).args(["--name", &name, "--output", "yaml", "--beside", "hosts"]))?;
        self.lab.write(&format!("hosts/{name}.yaml"), reviewed)?;
        Ok(Host { name, ..host })
    }

    /// The same for a control-plane host, once its control-plane manager listens.
    pub fn review_manager(&self, machine: &Machine) -> Result<Host> {
        self.review(machine).and_then(|host| host.vm.expect("control plane: in none yet").map(|_| host))
    }

    /// Runs `billet cluster` to its end, and returns all that it said. That is in `cluster.log` too.
    pub fn tend(&self, arguments: &[&str]) -> Result<String> {
        let mut command = self.operate(&["cluster"]);
        let (is_done, said) = self.to_its_end("cluster", command.args(arguments), 3600)?;
        ensure!(is_done, "{said}");
        Ok(said)
    }

    /// The manual's step for a namespace whose pods need the host.
    pub fn allow_probes(&self) -> Result<()> {
        self.kubectl(&["label", "namespace", "default", "pod-security.kubernetes.io/enforce=privileged"]).map(drop)
    }

    /// From a blank disk to a Ready control plane of one host.
    pub fn found(&self, machine: &Machine) -> Result<Host> {
        let host = self.review_manager(machine)?;
        self.tend(&["init"])?;
        host.ready(self)?;
        Ok(host)
    }
}
