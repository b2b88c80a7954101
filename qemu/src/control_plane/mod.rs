//! etcd, the API server, the controller manager and the scheduler, as processes in the lab.

mod by_hand;
mod kubeadm;

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

pub use self::by_hand::Authorities;
use self::kubeadm::Kubeadm;
use crate::network::IPV4;
use crate::{Lab, Process, wait_for};

pub const ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(IPV4), 6443);
pub const POD_RANGES: &str = "10.244.0.0/16,fd00:10:244::/48";
pub const SERVICE_RANGES: &str = "10.96.0.0/12,fd00:10:96::/108";
/// In the API server's certificate and nowhere else, as a load balancer's address would be.
pub const BALANCER: &str = "192.0.2.250";
/// No resolver knows the names below it.
pub const KOPS_CLUSTER: &str = "metal.k8s.local";
const PARTS: [&str; 3] = ["kube-apiserver", "kube-controller-manager", "kube-scheduler"];

pub struct Programs {
    pub etcd: Command,
    /// The folder of the API server, the controller manager and the scheduler.
    pub servers: PathBuf,
    pub kubectl: PathBuf,
    pub kubeadm: PathBuf,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flavour {
    /// One authority, and an API server that checks kubelets' certificates.
    Plain,
    /// The same with one authority for servers and another for clients, as k3s has.
    SplitAuthorities,
    /// As kOps has it: an RSA authority, port 443, the name `api.internal.`, and kubelets' certificates unchecked.
    Kops,
    /// Whatever kubeadm makes, with its kube-proxy DaemonSet.
    Kubeadm,
}

#[derive(Clone, Copy)]
pub struct Layout {
    /// Empty if the controller manager allocates none.
    pub pods: &'static str,
    pub services: &'static str,
    pub flavour: Flavour,
}

pub struct ControlPlane {
    /// Newest first, which is the order in which they must stop.
    processes: Vec<Process>,
    etcd: Option<Process>,
    /// Unless kubeadm has made them.
    authorities: Option<Authorities>,
    arguments: [Vec<String>; 3],
    layout: Layout,
    servers: PathBuf,
    kubectl: PathBuf,
    folder: PathBuf,
    /// The path of an administrator's kubeconfig.
    pub kubeconfig: String,
}

impl Layout {
    fn address(&self) -> SocketAddr {
        if self.flavour == Flavour::Kops { (IPV4, 443).into() } else { ADDRESS }
    }
}

impl ControlPlane {
    pub fn start(lab: &Lab, programs: Programs, layout: Layout) -> Result<Self> {
        let Programs { mut etcd, servers, kubectl, kubeadm } = programs;
        etcd.args(["--data-dir=etcd", "--unsafe-no-fsync", "--log-level=warn"]);
        let kubeconfig = lab.path("admin.kubeconfig").display().to_string();
        let mut plane = Self {
            processes: Vec::new(),
            etcd: Some(lab.spawn("etcd", etcd)?),
            authorities: None,
            arguments: by_hand::arguments(&layout, &kubeconfig),
            layout,
            servers,
            kubectl,
            folder: lab.path(""),
            kubeconfig,
        };
        if layout.flavour == Flavour::Kubeadm {
            let kubeadm = Kubeadm::prepare(lab, &kubeadm, &layout)?;
            std::fs::copy(kubeadm.file("super-admin.conf"), &plane.kubeconfig)?;
            std::fs::copy(kubeadm.file("pki/ca.crt"), lab.path("ca.crt"))?;
            for (arguments, name) in plane.arguments.iter_mut().zip(PARTS) {
                *arguments = kubeadm.arguments(name)?;
            }
            plane.restart(lab, &[])?;
            kubeadm.finish()?;
        } else {
            plane.authorities = Some(Authorities::new(lab, layout.flavour)?);
            plane.restart(lab, &[])?;
        }
        Ok(plane)
    }

    /// One that VMs run, or will. Only [`Self::kubectl`] is of use.
    pub fn elsewhere(lab: &Lab, Programs { servers, kubectl, .. }: Programs, kubeconfig: &Path) -> Self {
        Self {
            processes: Vec::new(),
            etcd: None,
            authorities: None,
            arguments: Default::default(),
            layout: Layout { pods: POD_RANGES, services: SERVICE_RANGES, flavour: Flavour::Kubeadm },
            servers,
            kubectl,
            folder: lab.path(""),
            kubeconfig: kubeconfig.display().to_string(),
        }
    }

    /// Restarts it with a feature of the API server turned on.
    pub fn enable(&mut self, lab: &Lab, gate: &str) -> Result<()> {
        self.add_flag(format!("--feature-gates={gate}=true"));
        self.restart(lab, &[])
    }

    /// For the API server, from its next start.
    pub fn add_flag(&mut self, flag: String) {
        self.arguments[0].push(flag);
    }

    /// Stops all but etcd.
    pub fn stop(&mut self) {
        self.processes.clear();
    }

    /// With the authorities as they are now, and further arguments for the controller manager.
    pub fn restart(&mut self, lab: &Lab, manager: &[&str]) -> Result<()> {
        self.stop();
        if let Some(authorities) = &self.authorities {
            authorities.write(lab, self.layout.flavour)?;
            self.kubeconfig_for("admin", "system:masters", self.layout.address())?;
        }
        for (index, name) in PARTS.into_iter().enumerate() {
            let mut command = Command::new(self.servers.join(name));
            command.args(&self.arguments[index]).args(if index == 1 { manager } else { &[] }).env("NO_PROXY", "*");
            self.processes.insert(0, lab.spawn(name, command)?);
            if index == 0 {
                self.wait_until("the API server", &["get", "--raw=/readyz"])?;
            }
        }
        self.wait_until("the controllers", &["get", "serviceaccount/default", "configmap/kube-root-ca.crt"])
    }

    /// Goes on with the programs in another folder.
    pub fn upgrade(&mut self, lab: &Lab, servers: PathBuf) -> Result<()> {
        self.servers = servers;
        self.restart(lab, &[])
    }

    pub fn authorities(&mut self) -> Result<&mut Authorities> {
        self.authorities.as_mut().context("kubeadm keeps this cluster's authority")
    }

    fn wait_until(&self, what: &str, arguments: &[&str]) -> Result<()> {
        wait_for(what, 180, || {
            self.processes.iter().chain(&self.etcd).try_for_each(Process::check)?;
            Ok(self.kubectl().args(arguments).output()?.status.success().then_some(()))
        })
    }

    /// kubectl, as the administrator.
    pub fn kubectl(&self) -> Command {
        let mut command = Command::new(&self.kubectl);
        command.env("KUBECONFIG", &self.kubeconfig).env("KUBECACHEDIR", self.folder.join("kubectl"));
        command.env("NO_PROXY", "*");
        command
    }

    /// A certificate from the cluster's CA and its key, in one PEM text.
    pub fn issue(&self, user: &str, group: &str, names: &[&str]) -> Result<String> {
        self.authorities
            .as_ref()
            .context("kubeadm keeps this cluster's authority")?
            .for_clients()
            .issue(user, group, names)
    }

    /// Writes a kubeconfig for a user with a certificate, and returns its path.
    pub fn kubeconfig_for(&self, user: &str, group: &str, server: SocketAddr) -> Result<String> {
        self.kubeconfig_with(user, &self.issue(user, group, &[])?, server)
    }

    /// The same for a certificate and its key from elsewhere.
    pub fn kubeconfig_with(&self, name: &str, pem: &str, server: SocketAddr) -> Result<String> {
        let path = self.folder.join(format!("{name}.pem"));
        std::fs::write(&path, pem)?;
        self.write_kubeconfig(name, server, json!({ "client-certificate": path, "client-key": path }))
    }

    /// The same for a ServiceAccount.
    pub fn kubeconfig_for_account(&self, namespace: &str, name: &str) -> Result<String> {
        let token = crate::output(self.kubectl().args(["create", "token", "--duration=720h", "-n", namespace, name]))?;
        self.write_kubeconfig(name, self.layout.address(), json!({ "token": token.trim() }))
    }

    fn write_kubeconfig(&self, name: &str, server: SocketAddr, user: Value) -> Result<String> {
        let cluster =
            json!({ "server": format!("https://{server}"), "certificate-authority": self.folder.join("ca.crt") });
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "contexts": [{ "name": "lab", "context": { "cluster": "lab", "user": name } }],
            "clusters": [{ "name": "lab", "cluster": cluster }],
            "users": [{ "name": name, "user": user }],
        });
        let path = self.folder.join(format!("{name}.kubeconfig"));
        std::fs::write(&path, format!("{config:#}"))?;
        Ok(path.display().to_string())
    }
}
