//! A control plane that kubeadm sets up, phase by phase, in a folder that it takes for the root.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::Layout;
use crate::network::{DOMAIN, IPV4};
use crate::{Lab, output};

pub struct Kubeadm {
    program: PathBuf,
    root: PathBuf,
}

impl Kubeadm {
    /// Makes the certificates, the kubeconfigs and the manifests.
    pub fn prepare(lab: &Lab, program: &Path, layout: &Layout) -> Result<Self> {
        let kubeadm = Self { program: program.into(), root: lab.path("kubeadm") };
        std::fs::create_dir_all(kubeadm.root.join("tmp"))?;
        let init = json!({
            "apiVersion": "kubeadm.k8s.io/v1beta4",
            "kind": "InitConfiguration",
            "localAPIEndpoint": { "advertiseAddress": IPV4 },
            "nodeRegistration": { "name": "control", "criSocket": "unix:///none" },
        });
        let cluster = json!({
            "apiVersion": "kubeadm.k8s.io/v1beta4",
            "kind": "ClusterConfiguration",
            "kubernetesVersion": output(Command::new(program).args(["version", "-o", "short"]))?.trim(),
            "imageRepository": DOMAIN,
            "networking": { "podSubnet": layout.pods, "serviceSubnet": layout.services },
            "etcd": { "external": { "endpoints": ["http://127.0.0.1:2379"] } },
            "controllerManager": { "extraArgs": [{ "name": "flex-volume-plugin-dir", "value": "flex" }] },
        });
        std::fs::write(kubeadm.root.join("kubeadm.yaml"), format!("{init}\n---\n{cluster}"))?;
        kubeadm.run(&["certs all", "kubeconfig all", "control-plane all"])?;
        Ok(kubeadm)
    }

    /// Puts into the running cluster what `kubeadm init` would.
    pub fn finish(&self) -> Result<()> {
        self.run(&["upload-config kubeadm", "bootstrap-token", "addon kube-proxy"])
    }

    fn run(&self, phases: &[&str]) -> Result<()> {
        phases.iter().try_for_each(|phase| {
            let mut command = Command::new(&self.program);
            command.env_clear().arg("--rootfs").arg(&self.root).args(["init", "phase"]).args(phase.split(' '));
            output(command.arg("--config=/kubeadm.yaml")).map(drop)
        })
    }

    /// A path below `/etc/kubernetes`.
    pub fn file(&self, path: &str) -> PathBuf {
        self.root.join("etc/kubernetes").join(path)
    }

    /// The arguments in a program's static pod.
    pub fn arguments(&self, name: &str) -> Result<Vec<String>> {
        let pod: Value =
            serde_saphyr::from_str(&std::fs::read_to_string(self.file(&format!("manifests/{name}.yaml")))?)?;
        let words = pod["spec"]["containers"][0]["command"].as_array().context("the manifest has no command")?;
        let moved = |word: &str| word.replace("=/etc/kubernetes/", &format!("={}", self.file("").display()));
        Ok(words.iter().skip(1).filter_map(Value::as_str).map(moved).collect())
    }
}
