//! Writes the settings of containerd, kubelet and kube-proxy, and has PID 1 run them.

pub mod admission;
pub mod cloud;
mod cni;
pub mod containerd;
pub mod images;
mod iscsi;
mod kubelet;
pub mod liveness;
pub mod nodes;
pub mod object;
pub mod pods;
mod proxy;
mod registries;
pub mod rejoin;
pub mod relay;
pub mod roster;
pub mod watch;

use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use billet_api::config::{Cluster, Config};
use billet_api::identity::Fingerprint;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::net::UnixStream;

pub use self::nodes::Nodes;
use super::credentials::Enrolment;
use super::status::{self, Phase};
use super::{Node, facts, hosts_file, update};
use crate::files;
use crate::modules::Index;
use crate::services::{self, Spec};

/// Starting kubelet without its serving certificate costs a restart when that comes.
const SERVING_PATIENCE: Duration = Duration::from_secs(10);
const CA_FILE: &str = "/etc/kubernetes/pki/ca.crt";

/// The site config and the node IPs that the services' settings were last written for.
#[derive(Clone, PartialEq)]
pub struct Applied {
    pub config: Config,
    pub ips: Vec<IpAddr>,
    pub kubelet: Kubelet,
}

/// Whether that goes for kubelet and kube-proxy too, or only for containerd.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kubelet {
    /// It is paused, or the host lacks credentials, node IPs or a fitting API server.
    Held,
    Starting,
    Declared,
}

/// What the settings of kubelet and kube-proxy depend on.
struct Inputs<'a> {
    config: &'a Config,
    enrolment: &'a Enrolment,
    fingerprint: Fingerprint,
    ips: &'a [IpAddr],
    memory_bytes: u64,
}

/// A program and its files, as paths and contents.
#[derive(Default)]
struct Service {
    command: Vec<String>,
    environment: Vec<(String, String)>,
    /// Read at the start, so a change restarts the program.
    settings: Vec<(String, String)>,
    /// Read again while it runs.
    reloaded: Vec<(String, String)>,
    /// A change to this restarts it too.
    occasion: String,
}

impl Service {
    fn declare(&self, name: &str) -> Result<()> {
        self.settings
            .iter()
            .chain(&self.reloaded)
            .try_for_each(|(path, text)| files::write(path, text, files::SECRET))?;
        services::declare(name, Some(&self.spec()?))
    }

    fn spec(&self) -> Result<Spec> {
        let stamp =
            data_encoding::HEXLOWER.encode(&Sha256::digest(serde_json::to_vec(&(&self.settings, &self.occasion))?));
        Ok(Spec { command: self.command.clone(), environment: self.environment.clone(), stamp })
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

/// Has kubelet unpacked and verified while the host waits for its addresses.
pub fn read_ahead() -> io::Result<u64> {
    io::copy(&mut io::BufReader::with_capacity(1 << 17, File::open(kubelet::PROGRAM)?), &mut io::sink())
}

pub async fn run(node: &Node) -> Result<Infallible> {
    let (mut enrolments, mut node_ips) = (node.enrolment.subscribe(), node.node_ips.subscribe());
    let (mut configs, mut logins) = (node.site_config.subscribe(), node.logins.subscribe());
    let (memory_bytes, store) = (facts::gather(&node.boot.release)?.memory_bytes, images::Store::open(&node.boot)?);
    node.data.subscribe().wait_for(|mounted| *mounted).await?;
    if let Err(error) = iscsi::declare(node.key.fingerprint()) {
        status::problem("iscsid", format!("{error:#}"));
    }
    let (mut waiting_since, mut pauses) = (None, node.kubelet_paused.subscribe());
    let mut admissions = node.is_admitted.subscribe();
    loop {
        let site_config = configs.borrow_and_update().clone();
        let admission = *admissions.borrow_and_update();
        let is_paused = *pauses.borrow_and_update() || admission == Some(false);
        let (enrolment, ips) = (enrolments.borrow_and_update().clone(), node_ips.borrow_and_update().clone());
        let (config, fingerprint) = (&node.config(), node.key.fingerprint());
        // containerd needs only DATA, so it starts long before the rest.
        containerd::declare(&site_config, &logins.borrow_and_update(), &store)?;
        let tell =
            |kubelet| update(&node.applied, Some(Applied { config: site_config.clone(), ips: ips.clone(), kubelet }));
        let mut left = Duration::ZERO;
        if is_paused {
            tell(Kubelet::Held);
            services::declare("kubelet", None)?;
        } else if let Some(enrolment) =
            enrolment.filter(|held| admission.is_some() && !ips.is_empty() && !held.more.revoked)
        {
            tell(Kubelet::Starting);
            if enrolment.serving_for(&ips).is_some() {
                waiting_since = None;
            } else {
                left = SERVING_PATIENCE.saturating_sub(waiting_since.get_or_insert_with(Instant::now).elapsed());
            }
            let has_changed = || configs.has_changed().unwrap_or(true) || logins.has_changed().unwrap_or(true);
            if left.is_zero() && !has_runtime(has_changed).await {
                continue;
            } else if left.is_zero() {
                hosts_file::write(node)?;
                start(&Inputs { config, enrolment: &enrolment, fingerprint, ips: &ips, memory_bytes }).await?;
                tell(Kubelet::Declared);
            }
        } else {
            tell(Kubelet::Held);
        }
        tokio::select! {
            changed = enrolments.changed() => changed?,
            changed = node_ips.changed() => changed?,
            changed = configs.changed() => changed?,
            changed = logins.changed() => changed?,
            changed = pauses.changed() => changed?,
            changed = admissions.changed() => changed?,
            () = tokio::time::sleep(left), if !left.is_zero() => {}
        }
    }
}

/// Waits for containerd, and gives up if its settings should change meanwhile.
async fn has_runtime(has_changed: impl Fn() -> bool) -> bool {
    let begun = Instant::now();
    while UnixStream::connect(containerd::SOCKET).await.is_err() && !has_changed() {
        if begun.elapsed() > Duration::from_secs(10) {
            status::waiting("kubelet", "waiting for containerd");
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    status::clear("kubelet");
    !has_changed()
}

async fn start(inputs: &Inputs<'_>) -> Result<()> {
    nix::unistd::sethostname(inputs.enrolment.name.as_str())?;
    files::write("/etc/machine-id", machine_id(inputs.fingerprint), files::PUBLIC)?;
    // Only a node forwards. A host that awaits approval must not join its networks together.
    for (name, value) in [
        ("net/ipv4/ip_forward", "1"),
        ("net/ipv6/conf/all/forwarding", "1"),
        ("fs/inotify/max_user_instances", "8192"),
        ("fs/inotify/max_user_watches", "524288"),
    ] {
        files::sysctl(name, inputs.config.sysctls.0.get(name).map_or(value, String::as_str))?;
    }
    let (kubelet, proxy) = (kubelet::service(inputs)?, proxy::service(inputs)?);
    kubelet::prepare(inputs)?;
    kubelet::drop_outdated_checkpoints(&kubelet)?;
    kubelet.declare("kubelet")?;
    status::enter(Phase::Kubelet);

    let load = || {
        Index::open()
            .and_then(|modules| ["br_netfilter", "nf_conntrack"].iter().try_for_each(|name| modules.require(name)))
    };
    tokio::task::spawn_blocking(load).await??;
    proxy.map_or_else(|| services::declare("kube-proxy", None), |proxy| proxy.declare("kube-proxy"))
}

/// Stable like the key, and as public as the fingerprint.
fn machine_id(fingerprint: Fingerprint) -> String {
    let digest = Sha256::digest(format!("billet machine-id {fingerprint}"));
    format!("{}\n", data_encoding::HEXLOWER.encode(digest.get(..16).unwrap_or_default()))
}
