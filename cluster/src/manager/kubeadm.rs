//! Has kubeadm make the servers' certificates, kubeconfigs and static pods.

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use billet_api::enrol::control_plane::{API_PORT, AUDIT_FOLDER, HostInfo, REGISTRY, RELAY};
use billet_api::input;
use billet_api::version::Version;
use ipnet::IpNet;
use serde_json::{Value, json};

use super::server_files::{self, ServerFile};
use super::{etcd, perform};
use crate::file::{Component, FILES};
use crate::files;
use crate::pki::CERTIFICATES;
use crate::protocol::{ControlPlaneConfig, EtcdBootstrap};

const OUTPUTS: [&str; 3] = [CERTIFICATES, "/etc/kubernetes/controller-manager.conf", "/etc/kubernetes/scheduler.conf"];
/// kubeadm works in here, so that kubelet sees nothing of a run that fails.
const STAGE: &str = "/run/billet/control-plane/kubeadm";
/// That leaves the phases `certs`, `kubeconfig`, `etcd` and `control-plane`, which need no cluster.
const SKIPPED: [&str; 13] = [
    "preflight",
    "kubeconfig/admin",
    "kubeconfig/super-admin",
    "kubeconfig/kubelet",
    "kubelet-start",
    "wait-control-plane",
    "upload-config",
    "upload-certs",
    "mark-control-plane",
    "bootstrap-token",
    "kubelet-finalize",
    "addon",
    "show-join-command",
];

/// What kubeadm's config is made from.
struct Plan<'a> {
    config: &'a ControlPlaneConfig,
    bootstrap: &'a EtcdBootstrap,
    files: Vec<ServerFile>,
    quota: u64,
    /// kubeadm chooses etcd's flags by it.
    etcd_version: Version,
}

/// The operator's win over Billet's.
fn arguments(component: Component, Plan { config, bootstrap, files, quota, .. }: &Plan<'_>) -> Value {
    let own: Vec<(&str, String)> = match component {
        Component::Etcd => vec![
            ("initial-cluster", bootstrap.peers.join(",")),
            ("initial-cluster-state", if bootstrap.token.is_some() { "new" } else { "existing" }.into()),
            ("initial-cluster-token", bootstrap.token.clone().unwrap_or("joined".into())),
            // The defaults suit a data centre's disks.
            ("heartbeat-interval", "250".into()),
            ("election-timeout", "2500".into()),
            ("quota-backend-bytes", quota.to_string()),
        ],
        Component::KubeApiserver => vec![
            ("enable-bootstrap-token-auth", "false".into()),
            ("kubelet-certificate-authority", format!("{CERTIFICATES}/ca.crt")),
        ],
        Component::KubeControllerManager => {
            vec![("controllers", "*".into()), ("flex-volume-plugin-dir", "/var/lib/kubelet/volume-plugins".into())]
        }
        Component::KubeScheduler => Vec::new(),
    };
    let mut all: BTreeMap<&str, String> = own.into_iter().collect();
    for file in files {
        all.extend(file.flag.filter(|(of, _)| *of == component).map(|(_, flag)| (flag, file.path.clone())));
    }
    if component == Component::KubeApiserver && config.settings.audit {
        all.extend(server_files::audit_flags());
    }
    let given = config.settings.arguments.get(&component).into_iter().flatten();
    all.extend(given.map(|(flag, value)| (flag.as_str(), value.clone())));
    all.into_iter().map(|(name, value)| json!({ "name": name, "value": value })).collect()
}

fn kubeadm_config(plan: &Plan<'_>, kubernetes: &str) -> String {
    let config = plan.config;
    let (settings, version) = (&config.settings, "kubeadm.k8s.io/v1beta4");
    let ranges = |all: &[IpNet]| all.iter().map(IpNet::to_string).collect::<Vec<String>>().join(",");
    let [etcd, api_server, manager, scheduler] = Component::ALL.map(|component| arguments(component, plan));
    let volume = |name: &str, path: &str, is_read_only: bool| json!({ "name": name, "hostPath": path, "mountPath": path, "readOnly": is_read_only, "pathType": "DirectoryOrCreate" });
    let audit = Vec::from_iter(settings.audit.then(|| volume("audit", AUDIT_FOLDER, false)));
    // The other two have all of the certificates' folder.
    let given = Vec::from_iter((!config.files.is_empty()).then(|| volume("files", FILES, true)));
    let names: Vec<IpAddr> = [RELAY.0.into()].into_iter().chain(settings.floating_address).collect();
    let tag = format!("{}-0", plan.etcd_version);
    let init = json!({
        "apiVersion": version,
        "kind": "InitConfiguration",
        "localAPIEndpoint": { "advertiseAddress": config.address, "bindPort": API_PORT },
        "nodeRegistration": { "name": config.name, "criSocket": "unix:///run/containerd/containerd.sock" },
        "skipPhases": SKIPPED,
    });
    let cluster = json!({
        "apiVersion": version,
        "kind": "ClusterConfiguration",
        "clusterName": settings.name,
        "kubernetesVersion": format!("v{kubernetes}"),
        "imageRepository": REGISTRY,
        "certificatesDir": CERTIFICATES,
        "encryptionAlgorithm": "ECDSA-P256",
        "certificateValidityPeriod": format!("{}h", 24 * settings.certificate_days),
        "networking": {
            "podSubnet": ranges(&settings.pod_cidrs),
            "serviceSubnet": ranges(&settings.service_cidrs),
            "dnsDomain": settings.domain,
        },
        "etcd": { "local": { "dataDir": etcd::data_folder(), "imageTag": tag, "extraArgs": etcd } },
        "apiServer": { "certSANs": names, "extraArgs": api_server, "extraVolumes": audit },
        "controllerManager": { "extraArgs": manager },
        "scheduler": { "extraArgs": scheduler, "extraVolumes": given },
    });
    format!("{init}\n---\n{cluster}\n")
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    if !from.is_dir() {
        return files::write(to, fs::read(from).with_context(|| format!("kubeadm made no {}", to.display()))?);
    }
    fs::read_dir(from)?
        .try_for_each(|entry| entry.map_err(Into::into).and_then(|one| copy(&one.path(), &to.join(one.file_name()))))
}

/// Puts the certificates and kubeconfigs in place, and returns the pods.
pub async fn run(config: &ControlPlaneConfig, bootstrap: &EtcdBootstrap, host_info: &HostInfo) -> Result<Vec<Value>> {
    files::remove(STAGE)?;
    fs::create_dir_all(format!("{STAGE}/tmp"))?;
    let (quota, etcd_version) = (etcd::quota()?, etcd::version().await?);
    let plan = Plan { config, bootstrap, files: server_files::all(config)?, quota, etcd_version };
    files::write(format!("{STAGE}/kubeadm.yaml"), kubeadm_config(&plan, &host_info.kubernetes))?;
    for (name, pem) in config.authorities.files()? {
        files::write(format!("{STAGE}{CERTIFICATES}/{name}"), pem)?;
    }
    perform("kubeadm", &["--rootfs", STAGE, "init", "--config", "/kubeadm.yaml"], Duration::from_secs(240)).await?;
    let mut pods = Vec::new();
    for name in Component::ALL.map(Component::name) {
        pods.extend(input::manifest(name, &fs::read(format!("{STAGE}/etc/kubernetes/manifests/{name}.yaml"))?)?);
    }
    for (name, pem) in config.trusted().files() {
        files::write(format!("{STAGE}{CERTIFICATES}/{name}"), pem)?;
    }
    let serving = format!("{STAGE}{CERTIFICATES}/apiserver.crt");
    files::write(&serving, fs::read_to_string(&serving)? + &config.cross_certificates.concat())?;
    plan.files.iter().try_for_each(|file| files::write(format!("{STAGE}{}", file.path), &file.text))?;
    files::remove(FILES)?;
    for path in OUTPUTS {
        copy(Path::new(&format!("{STAGE}{path}")), Path::new(path))?;
    }
    files::remove(STAGE).map(|()| pods)
}

/// Removes every key that [`run`] has put in memory, even if it failed midway.
pub fn remove() -> Result<()> {
    OUTPUTS.into_iter().chain([STAGE]).try_for_each(files::remove)
}
