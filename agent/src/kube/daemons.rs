//! Writes the settings of containerd, kubelet and kube-proxy, and has PID 1 run them.

use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use anyhow::Result;
use billet_api::identity::Fingerprint;
use billet_init::services;
use billet_sys::boot::Boot;
use billet_sys::files;
use billet_sys::modules::Index;
use sha2::{Digest, Sha256};
use tokio::net::UnixStream;

use super::head_start::HeadStart;
use super::service::Inputs;
use super::{block_devices, containerd, hosts_file, images, iscsi, kubelet, proxy, repair, serving};
use crate::model::channel::{Input, Output};
use crate::model::config::EffectiveConfig;
use crate::model::events;
use crate::model::kube::{Applied, KubeStatus, Kubelet, KubeletHolds, VersionSkew};
use crate::model::status::{self, Phase};
use crate::model::volumes::Volumes;
use crate::probe::liveness::{CONTAINERD, CONTAINERD_SOCKET, KUBELET};

/// Starting kubelet without its serving certificate costs a restart when that comes.
const SERVING_PATIENCE: Duration = Duration::from_secs(10);
const VOLUME_PATIENCE: Duration = Duration::from_secs(90);

pub struct Daemons {
    pub boot: Arc<Boot>,
    pub fingerprint: Fingerprint,
    pub config: Input<EffectiveConfig>,
    pub node_ips: Input<Vec<IpAddr>>,
    /// Those on the host's own links, which are the same but in the mesh.
    pub chosen_ips: Input<Vec<IpAddr>>,
    /// The node IPs of the last boot.
    pub former_ips: Vec<IpAddr>,
    pub volumes: Input<Volumes>,
    pub holds: KubeletHolds,
    pub status: Output<KubeStatus>,
}

/// Has programs unpacked and verified while the host waits for its disks and addresses, in the order of their use.
pub fn read_ahead() -> io::Result<()> {
    let mut nowhere = File::options().write(true).open("/dev/null")?;
    for program in [containerd::PROGRAM, "/usr/bin/containerd-shim-runc-v2", kubelet::PROGRAM] {
        io::copy(&mut File::open(program)?, &mut nowhere)?;
    }
    Ok(())
}

impl Daemons {
    pub async fn run(&self) -> Result<Infallible> {
        self.converge().await.inspect_err(|error| self.set_obstacle(Some(format!("{error:#}"))))
    }

    fn set_obstacle(&self, obstacle: Option<String>) {
        self.status.modify(|status| status.obstacle = obstacle);
    }

    async fn prepare(&self) -> Result<()> {
        static REPAIRS: Once = Once::new();
        self.volumes.wait_for(Volumes::has_data).await;
        tokio::task::spawn_blocking(repair::begin_boot).await??;
        REPAIRS.call_once(|| drop(std::thread::spawn(repair::watch)));
        kubelet::name_release(&self.boot.release)?;
        if let Err(error) = iscsi::declare(self.fingerprint) {
            status::problem("iscsid", format!("{error:#}"));
        }
        Ok(())
    }

    /// Only at a boot, and where the last one's node IPs are likely to be the next.
    fn give_head_start(&self, memory_bytes: u64) -> Option<HeadStart> {
        let effective = self.config.get();
        let enrolment = effective.enrolment.as_ref().filter(|held| !held.revoked)?;
        let is_worthwhile = self.boot.release.has_kubernetes()
            && !self.former_ips.is_empty()
            && !effective.config.mesh.enabled
            && !services::declared().contains_key(CONTAINERD);
        let inputs = Inputs {
            config: &effective.config,
            enrolment,
            fingerprint: self.fingerprint,
            ips: &self.former_ips,
            chosen_ips: &self.former_ips,
            has_other_plugin: self.status.get().has_other_plugin,
            memory_bytes,
        };
        let begun = is_worthwhile.then(|| HeadStart::begin(&inputs))?;
        begun.inspect_err(|error| tracing::warn!("kubelet gets no head start: {error:#}")).ok()
    }

    async fn converge(&self) -> Result<Infallible> {
        let memory_bytes = nix::sys::sysinfo::sysinfo()?.ram_total();
        let store = images::Store::open(&self.boot)?;
        self.prepare().await?;
        let mut head_start = self.give_head_start(memory_bytes);
        let mut configs = self.config.clone();
        let mut node_ips = self.node_ips.clone();
        let mut chosen_ips = self.chosen_ips.clone();
        let mut holds = self.holds.input();
        let mut waiting_since = None;
        let mut has_awaited_volumes = false;
        loop {
            head_start.take_if(|held| held.time_left().is_zero());
            let effective = configs.latest();
            let ips = node_ips.latest();
            let chosen = chosen_ips.latest();
            let has_other_plugin = self.status.get().has_other_plugin;
            let is_held = !holds.latest().is_empty();
            let skew = self.status.get().version_skew.clone();
            let config = &effective.config;
            // containerd needs only DATA, so it starts long before the rest.
            containerd::declare(config, &effective.logins, &store)?;
            let tell = |kubelet: Kubelet| {
                let applied = Applied { config: config.clone(), ips: chosen.to_vec(), kubelet };
                self.status.modify(|status| status.applied = Some(applied));
            };
            let may_start = skew == VersionSkew::Fits && !ips.is_empty();
            let mut left = Duration::ZERO;
            if !self.boot.release.has_kubernetes() {
                tell(Kubelet::Absent);
                status::fine(KUBELET, "this image has no kubelet, so the host will not become a Node");
            } else if is_held {
                tell(Kubelet::Held);
                head_start = None;
                services::declare(KUBELET, None)?;
                serving::forget();
            } else if let Some(enrolment) = effective.enrolment.as_ref().filter(|held| may_start && !held.revoked) {
                tell(Kubelet::Starting);
                if enrolment.serving_for(&ips).is_some() {
                    waiting_since = None;
                } else {
                    left = SERVING_PATIENCE.saturating_sub(waiting_since.get_or_insert_with(Instant::now).elapsed());
                }
                if left.is_zero() {
                    if !self.has_runtime(&mut head_start, || configs.has_changed()).await {
                        continue;
                    }
                    if !config.volumes.is_empty() && !std::mem::replace(&mut has_awaited_volumes, true) {
                        let patience = head_start.as_ref().map_or(Duration::ZERO, HeadStart::time_left);
                        if !self.has_tried_volumes(patience).await {
                            head_start = None;
                            self.await_volumes().await;
                        }
                        continue;
                    }
                    hosts_file::write(&effective, &ips)?;
                    let inputs = Inputs {
                        config,
                        enrolment,
                        fingerprint: self.fingerprint,
                        ips: &ips,
                        chosen_ips: &chosen,
                        has_other_plugin,
                        memory_bytes,
                    };
                    left = start(&inputs, head_start.take()).await?;
                    tell(Kubelet::Declared);
                }
            } else {
                tell(Kubelet::Held);
            }
            self.set_obstacle(None);
            let statuses = self.status.input();
            let expiry = head_start.as_ref().map(HeadStart::time_left);
            tokio::select! {
                () = configs.changed() => {}
                () = node_ips.changed() => {}
                () = chosen_ips.changed() => {}
                () = holds.changed() => {}
                _ = statuses.wait_for(|status| status.version_skew != skew || status.has_other_plugin != has_other_plugin) => {}
                () = tokio::time::sleep(left), if !left.is_zero() => {}
                () = tokio::time::sleep(expiry.unwrap_or_default()), if expiry.is_some() => {}
            }
        }
    }

    async fn has_tried_volumes(&self, patience: Duration) -> bool {
        tokio::time::timeout(patience, self.volumes.wait_for(|volumes| volumes.declared.is_some())).await.is_ok()
    }

    /// A disk that hangs must not keep the node down. The pods that need it wait by themselves.
    async fn await_volumes(&self) {
        self.set_obstacle(Some("waiting for the declared volumes".into()));
        if !self.has_tried_volumes(VOLUME_PATIENCE).await {
            events::warning("VolumesLate", "kubelet starts, though not all declared volumes have been tried");
        }
    }

    /// Waits for containerd, and gives up if its settings should change meanwhile.
    async fn has_runtime(&self, head_start: &mut Option<HeadStart>, has_changed: impl Fn() -> bool) -> bool {
        const WAITING: &str = "waiting for containerd";
        let begun = Instant::now();
        while UnixStream::connect(CONTAINERD_SOCKET).await.is_err() && !has_changed() {
            head_start.take_if(|held| held.time_left().is_zero());
            if begun.elapsed() > Duration::from_secs(10) {
                status::waiting(KUBELET, WAITING);
                self.set_obstacle(Some(WAITING.into()));
            }
            tokio::time::sleep(Duration::from_millis(40)).await;
        }
        status::clear(KUBELET);
        !has_changed()
    }
}

/// Returns how soon it should be called again though nothing changes, or zero.
async fn start(inputs: &Inputs<'_>, head_start: Option<HeadStart>) -> Result<Duration> {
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
    let (mut kubelet, proxy) = (kubelet::service(inputs)?, proxy::service(inputs)?);
    let until_restart = serving::follow(inputs, &mut kubelet)?;
    block_devices::start();
    kubelet::prepare(inputs)?;
    // The settings cannot be read while a head start holds them, and at a boot there are no checkpoints.
    match head_start {
        Some(held) => held.release(&kubelet),
        None => kubelet::drop_outdated_checkpoints(&kubelet)?,
    }
    kubelet.declare("kubelet")?;
    status::enter(Phase::Kubelet);

    let load = || {
        Index::open()
            .and_then(|modules| ["br_netfilter", "nf_conntrack"].iter().try_for_each(|name| modules.require(name)))
    };
    tokio::task::spawn_blocking(load).await??;
    proxy::declare(proxy)?;
    Ok(until_restart)
}

/// Stable like the key, and as public as the fingerprint.
fn machine_id(fingerprint: Fingerprint) -> String {
    let digest = Sha256::digest(format!("billet machine-id {fingerprint}"));
    format!("{}\n", data_encoding::HEXLOWER.encode(digest.get(..16).unwrap_or_default()))
}
