//! Writes the settings of containerd, kubelet and kube-proxy, and has PID 1 run them.

mod cni;
mod containerd;
mod kubelet;
pub mod pause;
mod proxy;

use std::convert::Infallible;
use std::io::Write;
use std::net::IpAddr;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use billet_api::config::{Cluster, Cni, Config};
use billet_api::identity::Fingerprint;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::net::UnixStream;

use super::state::Enrolment;
use super::status::{self, Phase};
use super::{Node, facts};
use crate::files;
use crate::modules::Index;
use crate::services::{self, Spec};

/// Starting kubelet without its serving certificate costs a restart when that comes.
const SERVING_PATIENCE: Duration = Duration::from_secs(10);
const CA_FILE: &str = "/etc/kubernetes/pki/ca.crt";

/// What the settings of kubelet and kube-proxy depend on.
struct Inputs<'a> {
    cluster: &'a Cluster,
    enrolment: &'a Enrolment,
    fingerprint: Fingerprint,
    ips: &'a [IpAddr],
    memory_bytes: u64,
}

/// A program and its files, as paths and contents.
#[derive(Default)]
struct Service {
    command: Vec<String>,
    /// Read at the start, so a change restarts the program.
    settings: Vec<(String, String)>,
    /// Read again while it runs.
    reloaded: Vec<(String, String)>,
}

impl Service {
    fn declare(&self, name: &str) -> Result<()> {
        self.settings
            .iter()
            .chain(&self.reloaded)
            .try_for_each(|(path, text)| files::write(path, text, files::SECRET))?;
        let stamp = data_encoding::HEXLOWER.encode(&Sha256::digest(serde_json::to_vec(&self.settings)?));
        services::declare(name, Some(&Spec { command: self.command.clone(), stamp }))
    }
}

fn kubeconfig(cluster: &Cluster, user: Value) -> Result<String> {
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

/// containerd needs only DATA, so it starts long before the rest.
pub fn start_runtime(config: &Config) -> Result<()> {
    containerd::service(config, &pause::reference()?)?.declare("containerd")
}

pub async fn run(node: &Node) -> Result<Infallible> {
    let (mut enrolments, mut node_ips) = (node.enrolment.subscribe(), node.node_ips.subscribe());
    let (memory_bytes, mut waiting_since) = (facts::gather(&node.boot.release)?.memory_bytes, None);
    loop {
        let (enrolment, ips) = (enrolments.borrow_and_update().clone(), node_ips.borrow_and_update().clone());
        let mut left = Duration::ZERO;
        if let Some(enrolment) = enrolment.filter(|_| !ips.is_empty()) {
            if enrolment.serving.as_ref().is_some_and(|serving| serving.ips == ips) {
                waiting_since = None;
            } else {
                left = SERVING_PATIENCE.saturating_sub(waiting_since.get_or_insert_with(Instant::now).elapsed());
            }
            if left.is_zero() {
                let (cluster, fingerprint) = (&node.config().cluster, node.key.fingerprint());
                start(&Inputs { cluster, enrolment: &enrolment, fingerprint, ips: &ips, memory_bytes }).await?;
            }
        }
        tokio::select! {
            changed = enrolments.changed() => changed?,
            changed = node_ips.changed() => changed?,
            () = tokio::time::sleep(left), if !left.is_zero() => {}
        }
    }
}

async fn start(inputs: &Inputs<'_>) -> Result<()> {
    let name = inputs.enrolment.name.as_str();
    if nix::unistd::gethostname()? != name {
        // Another name is another Node, with other pod ranges.
        let _ = std::fs::remove_file(cni::GENERATED);
        nix::unistd::sethostname(name)?;
    }
    // kubelet looks its own name up, and would wait for DNS to fail.
    let own: String = inputs.ips.iter().map(|ip| format!("{ip} {name}\n")).collect();
    files::write("/etc/hosts", format!("127.0.0.1 localhost\n::1 localhost\n{own}"), files::PUBLIC)?;
    files::write("/etc/machine-id", machine_id(inputs.fingerprint), files::PUBLIC)?;
    // Only a node forwards. A host that awaits approval must not join its networks together.
    for (name, value) in [
        ("net/ipv4/ip_forward", "1"),
        ("net/ipv6/conf/all/forwarding", "1"),
        ("fs/inotify/max_user_instances", "8192"),
        ("fs/inotify/max_user_watches", "524288"),
    ] {
        files::sysctl(name, value)?;
    }

    let (kubelet, proxy) = (kubelet::service(inputs)?, proxy::service(inputs)?);
    let begun = Instant::now();
    while UnixStream::connect(containerd::SOCKET).await.is_err() {
        if begun.elapsed() > Duration::from_secs(10) {
            status::waiting("kubelet", "waiting for containerd");
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    status::clear("kubelet");
    kubelet.declare("kubelet")?;
    status::enter(Phase::Kubelet);

    let masquerade = (inputs.cluster.cni == Cni::Builtin).then(|| cni::masquerade(&inputs.cluster.pod_cidrs));
    tokio::task::spawn_blocking(move || prepare_netfilter(masquerade.as_deref())).await??;
    proxy.map_or_else(|| services::declare("kube-proxy", None), |proxy| proxy.declare("kube-proxy"))
}

/// Stable like the key, and as public as the fingerprint.
fn machine_id(fingerprint: Fingerprint) -> String {
    let digest = Sha256::digest(format!("billet machine-id {fingerprint}"));
    format!("{}\n", data_encoding::HEXLOWER.encode(digest.get(..16).unwrap_or_default()))
}

fn prepare_netfilter(rules: Option<&str>) -> Result<()> {
    let modules = Index::open()?;
    ["br_netfilter", "nf_conntrack"].iter().try_for_each(|name| modules.require(name))?;
    let Some(rules) = rules else { return Ok(()) };
    let mut nft = Command::new("nft").args(["-f", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let written = nft.stdin.take().context("nft has no input")?.write_all(rules.as_bytes());
    let output = nft.wait_with_output()?;
    ensure!(output.status.success(), "nft: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(written?)
}
