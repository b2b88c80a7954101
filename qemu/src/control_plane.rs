//! etcd, the API server, the controller manager and the scheduler, as processes in the lab.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};

use crate::network::{IPV4, IPV6};
use crate::pki::Authority;
use crate::{Lab, Process, wait_for};

pub const ADDRESS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(IPV4), 6443);
pub const POD_RANGES: &str = "10.244.0.0/16,fd00:10:244::/48";
pub const SERVICE_RANGES: &str = "10.96.0.0/12,fd00:10:96::/108";
/// In the API server's certificate and nowhere else, as a load balancer's address would be.
pub const BALANCER: &str = "192.0.2.250";

pub struct Programs {
    pub etcd: Command,
    pub api_server: PathBuf,
    pub controller_manager: PathBuf,
    pub scheduler: PathBuf,
    pub kubectl: PathBuf,
}

pub struct ControlPlane {
    /// Newest first, which is the order in which they must stop.
    processes: Vec<Process>,
    authority: Authority,
    kubectl: PathBuf,
    folder: PathBuf,
    /// The path of an administrator's kubeconfig.
    pub kubeconfig: String,
}

impl ControlPlane {
    /// Starts a cluster with Node and RBAC authorisation and NodeRestriction, whose API server checks kubelets' certificates.
    pub fn start(lab: &Lab, programs: Programs, pod_ranges: &str, service_ranges: &str) -> Result<Self> {
        let Programs { mut etcd, api_server, controller_manager, scheduler, kubectl } = programs;
        let authority = Authority::new()?;
        let (ipv4, ipv6) = (IPV4.to_string(), IPV6.to_string());
        let names = [&ipv4, &ipv6, BALANCER, "127.0.0.1", "10.96.0.1", "fd00:10:96::1", "kubernetes.default.svc"];
        lab.write("ca.crt", authority.certificate())?;
        lab.write("ca.key", authority.key())?;
        lab.write("api.pem", authority.issue("kube-apiserver", "system:masters", &names)?)?;
        let accounts = rcgen::KeyPair::generate()?;
        lab.write("accounts.key", accounts.serialize_pem())?;
        lab.write("accounts.pub", accounts.public_key_pem())?;
        let mut plane =
            Self { processes: Vec::new(), authority, kubectl, folder: lab.path(""), kubeconfig: String::new() };
        plane.kubeconfig = plane.kubeconfig_for("admin", "system:masters", ADDRESS)?;

        etcd.args(["--data-dir=etcd", "--unsafe-no-fsync", "--log-level=warn"]);
        plane.processes.insert(0, lab.spawn("etcd", etcd)?);
        // The API server's own address must be of the primary service family.
        let advertised =
            if service_ranges.split(',').next().is_some_and(|range| range.contains(':')) { ipv6 } else { ipv4 };
        let mut command = Command::new(api_server);
        command.args([
            "--etcd-servers=http://127.0.0.1:2379",
            &format!("--advertise-address={advertised}"),
            &format!("--service-cluster-ip-range={service_ranges}"),
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            "--allow-privileged",
            "--client-ca-file=ca.crt",
            "--tls-cert-file=api.pem",
            "--tls-private-key-file=api.pem",
            "--kubelet-certificate-authority=ca.crt",
            "--kubelet-client-certificate=api.pem",
            "--kubelet-client-key=api.pem",
            "--kubelet-preferred-address-types=InternalIP",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=accounts.pub",
            "--service-account-signing-key-file=accounts.key",
        ]);
        plane.processes.insert(0, lab.spawn("kube-apiserver", command)?);
        plane.wait_until("the API server", &["get", "--raw=/readyz"])?;

        let common = [&format!("--kubeconfig={}", plane.kubeconfig), "--leader-elect=false", "--secure-port=0"];
        let (mut manager, mut scheduler) = (Command::new(controller_manager), Command::new(scheduler));
        manager.args(common).args([
            "--allocate-node-cidrs",
            &format!("--cluster-cidr={pod_ranges}"),
            &format!("--service-cluster-ip-range={service_ranges}"),
            "--cluster-signing-cert-file=ca.crt",
            "--cluster-signing-key-file=ca.key",
            "--root-ca-file=ca.crt",
            "--service-account-private-key-file=accounts.key",
            "--flex-volume-plugin-dir=flex",
        ]);
        scheduler.args(common);
        plane.processes.insert(0, lab.spawn("kube-controller-manager", manager)?);
        plane.processes.insert(0, lab.spawn("kube-scheduler", scheduler)?);
        plane.wait_until("the controllers", &["get", "serviceaccount/default", "configmap/kube-root-ca.crt"])?;
        Ok(plane)
    }

    fn wait_until(&self, what: &str, arguments: &[&str]) -> Result<()> {
        wait_for(what, 180, || {
            self.processes.iter().try_for_each(Process::check)?;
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
        self.authority.issue(user, group, names)
    }

    /// Writes a kubeconfig for a user with a certificate, and returns its path.
    pub fn kubeconfig_for(&self, user: &str, group: &str, server: SocketAddr) -> Result<String> {
        let pem = self.folder.join(format!("{user}.pem"));
        std::fs::write(&pem, self.issue(user, group, &[])?)?;
        self.write_kubeconfig(user, server, json!({ "client-certificate": pem, "client-key": pem }))
    }

    /// The same for a ServiceAccount.
    pub fn kubeconfig_for_account(&self, namespace: &str, name: &str) -> Result<String> {
        let token = crate::output(self.kubectl().args(["create", "token", "--duration=720h", "-n", namespace, name]))?;
        self.write_kubeconfig(name, ADDRESS, json!({ "token": token.trim() }))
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
