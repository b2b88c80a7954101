//! The lab's control plane: processes beside the VMs, or Billet's own on the first of them.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use billet_api::config::ENROL_PORT;
use billet_qemu::control_plane::{ADDRESS, ControlPlane, Flavour, Layout, POD_RANGES, SERVICE_RANGES};
use billet_qemu::network::IPV4;
use billet_qemu::{Process, output, vm, wait_for};
use serde_json::json;

use crate::site::Site;
use crate::{dns, tools};

/// Emulated hosts share a few cores, and would lose their leases at Kubernetes's pace.
pub const PATIENT: &str = "\
    arguments.kube-apiserver = { etcd-healthcheck-timeout = '14s', etcd-readycheck-timeout = '14s' }\n\
    arguments.kube-controller-manager = { leader-elect-lease-duration = '35s', leader-elect-renew-deadline = '30s', \
    leader-elect-retry-period = '5s' }\n\
    arguments.kube-scheduler = { leader-elect-lease-duration = '35s', leader-elect-renew-deadline = '30s', \
    leader-elect-retry-period = '5s' }";
const PAGE: &str = "127.0.0.1:7445";

/// What DHCP reserves for a machine.
pub fn address(number: u8) -> Ipv4Addr {
    Ipv4Addr::new(192, 0, 2, 10 + number)
}

pub struct Cluster {
    /// The site config for its hosts.
    pub config: String,
    pub api_server: SocketAddr,
    pub servers: Vec<SocketAddr>,
    pub page: Option<SocketAddr>,
    _processes: Vec<Process>,
    _control_plane: Option<ControlPlane>,
}

impl Cluster {
    pub fn start(site: &Site<'_>) -> Result<Self> {
        (site.tell)("Starting a Kubernetes control plane, with DNS")?;
        let layout = Layout { pods: POD_RANGES, services: SERVICE_RANGES, flavour: Flavour::Plain };
        let control_plane = ControlPlane::start(site.lab, tools::control_plane(site.tools, None)?, layout)?;
        let dns = dns::start(site)?;
        site.run(&["install"])?;
        // For signing in to the fleet page.
        output(site.kubectl()?.args(["create", "serviceaccount", "admin"]))?;
        output(site.kubectl()?.args([
            "create",
            "clusterrolebinding",
            "lab",
            "--clusterrole=cluster-admin",
            "--serviceaccount=default:admin",
        ]))?;

        std::fs::create_dir_all(&site.settings.releases)?;
        let mut serve = site.billet(&["serve", "--review", PAGE, "--kubeconfig"]);
        serve
            .arg(control_plane.kubeconfig_for_account("kops-system", "billet-server")?)
            .arg("--releases")
            .arg(&site.settings.releases);
        (site.tell)("$ billet serve &")?;
        let server = site.lab.spawn("billet-serve", serve)?;
        let config = site.run(&["config", "init", "--release-key", "release.key"])?;
        wait_for("`billet serve`", 120, || server.check().map(|()| server.log().find("the fleet page is at")))?;
        Ok(Self {
            config,
            api_server: ADDRESS,
            servers: vec![(IPV4, ENROL_PORT).into()],
            page: Some(PAGE.parse()?),
            _processes: vec![server, dns],
            _control_plane: Some(control_plane),
        })
    }

    /// Nothing runs until `billet cluster init`.
    pub fn plan(site: &Site<'_>) -> Result<Self> {
        let numbers = 1..=site.settings.control_planes;
        let [pods, services] =
            [POD_RANGES, SERVICE_RANGES].map(|ranges| json!(ranges.split(',').collect::<Vec<&str>>()));
        let host = |number| format!("\n[[control_plane]]\nname = 'cp-{number}'\naddress = '{}'\n", address(number));
        let (hosts, more): (String, _) =
            (numbers.clone().map(host).collect(), if vm::accelerator() == "tcg" { PATIENT } else { "" });
        site.lab.write(
            "cluster.toml",
            format!("version = 1\nname = 'lab'\npod_cidrs = {pods}\nservice_cidrs = {services}\n{more}\n{hosts}"),
        )?;
        Ok(Self {
            config: site.run(&["cluster", "config", "--new"])?,
            api_server: (address(1), ADDRESS.port()).into(),
            servers: numbers.map(|number| (address(number), ENROL_PORT).into()).collect(),
            page: None,
            _processes: Vec::new(),
            _control_plane: None,
        })
    }
}
