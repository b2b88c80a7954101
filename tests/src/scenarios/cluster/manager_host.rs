//! A control-plane host without a VM: the real manager in a root and a network of its own, with STATE on a loop
//! device. In kubelet's place, a thread runs the static pods of etcd, the API server, `billet serve` and, if asked, the controller manager as
//! processes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use billet_api::config::Source;
use billet_api::enrol::control_plane::{
    API_PORT, ETCD_FOLDER, HOST_INFO_FILE, HostInfo, MANAGER, OUTCOME_FILE, Outcome, PROGRAMS, REGISTRY, RELAY,
};
use billet_api::identity::record::Record;
use billet_qemu::network::{self, Neighbour};
use billet_qemu::{Lab, Process, output, system_command, wait_for};
use nix::sched::{CloneFlags, setns};
use serde_json::{Value, json};

use crate::container::isolate_mounts;
use crate::support::own_cluster::address;
use crate::support::{Kit, Simulated, Site, get, words};

const PODS: [&str; 6] = ["etcd", "kube-apiserver", "billet", "kube-controller-manager", "kube-scheduler", "coredns"];
const TOKEN: &str = "of-the-lab";

pub struct ManagerHost {
    name: String,
    root: PathBuf,
    /// The file behind STATE.
    pub disk: PathBuf,
    /// Set, it stops etcd until the manager writes its pod anew.
    pub is_etcd_broken: AtomicBool,
    /// Set, it runs no pod.
    pub is_down: AtomicBool,
    is_off: AtomicBool,
    manager: Process,
}

fn mount(options: &str, source: impl AsRef<Path>, target: &Path) -> Result<()> {
    if source.as_ref().is_file() && options.contains("bind") {
        fs::create_dir_all(target.with_file_name(""))?;
        File::create(target)?;
    } else {
        fs::create_dir_all(target)?;
    }
    output(system_command("mount", "mount")?.args(words(options)).arg(source.as_ref()).arg(target)).map(drop)
}

/// Ends the hosts' threads even if a check panics.
struct PowerOff<'a>(&'a [ManagerHost]);

impl Drop for PowerOff<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|host| host.is_off.store(true, Ordering::Relaxed));
    }
}

/// Tells a story with the hosts h1 to hN.
pub fn with_hosts<const N: usize>(
    mut site: Site,
    has_controllers: bool,
    story: impl FnOnce(&mut Site, &[ManagerHost; N]) -> Result<()>,
) -> Result<()> {
    isolate_mounts()?;
    let hosts = (1..).take(N).map(|number| ManagerHost::start(&site, number)).collect::<Result<Vec<_>>>()?;
    let (kit, lab) = (site.kit, site.lab);
    std::thread::scope(|scope| {
        let _power = PowerOff(&hosts);
        for host in &hosts {
            scope.spawn(move || host.run_pods(kit, lab, 3 + usize::from(has_controllers)).expect("the pods to run"));
        }
        story(&mut site, hosts[..].try_into()?)
    })
}

impl ManagerHost {
    /// Starts the manager, and puts the reviewed Host in the operator's folder.
    fn start(site: &Site, number: u8) -> Result<Self> {
        let (kit, lab) = (site.kit, site.lab);
        let name = format!("h{number}");
        let root = lab.path(&name);
        mount("-t tmpfs", "tmpfs", &root)?;
        for folder in ["dev", "sys", "proc", "lib64", "lib/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu"] {
            let options = if folder.contains("lib") { "--bind -r" } else { "--bind" };
            mount(options, Path::new("/").join(folder), &root.join(folder))?;
        }
        let kubeadm = kit.tools.program("kubernetes-node", "kubeadm")?;
        let etcdctl = kit.tools.program("etcdctl", "etcdctl")?;
        let etcdutl = kit.tools.program("etcd", "etcdutl")?;
        let programs = [("billet", &kit.billet), ("kubeadm", &kubeadm), ("etcdctl", &etcdctl), ("etcdutl", &etcdutl)];
        for (program, source) in programs {
            mount("--bind -r", source, &root.join(PROGRAMS).join(program))?;
        }
        let disk = lab.path(&format!("{name}-state.img"));
        File::create(&disk)?.set_len(64 << 20)?;
        output(system_command("mke2fs", "e2fsprogs")?.args(words("-q -t ext4 -b 4096 -m 1")).arg(&disk))?;
        mount("-o loop,data=journal", &disk, &root.join("state"))?;

        let host = Simulated::new(site, &name)?;
        lab.write(&format!("hosts/{name}.yaml"), Record::from(host.statement).to_yaml())?;
        let version = output(Command::new(&kubeadm).args(["version", "-o", "short"]))?;
        let host_info = HostInfo {
            key: host.key.signing().to_pkcs8(),
            operator_keys: Source::parse("site", site.config.as_bytes())?.config().cluster.operator_keys.clone(),
            kubernetes: version.trim().trim_start_matches('v').into(),
            images: PODS.map(|pod| (format!("{REGISTRY}/{pod}:built-in"), "sha256:0".into())).into(),
            addresses: vec![address(number).into()],
            node_ips: Vec::new(),
            resolvers: Vec::new(),
        };
        let info_file = root.join(&HOST_INFO_FILE[1..]);
        fs::create_dir_all(info_file.with_file_name(""))?;
        fs::write(info_file, serde_json::to_vec(&host_info)?)?;

        let neighbour = Neighbour::numbered(address(number).octets()[3])?;
        let mut command = system_command("chroot", "coreutils")?;
        command.arg(&root).args([&format!("/{PROGRAMS}/billet"), MANAGER]).env_clear();
        let manager = lab.spawn(&format!("{name}-manager"), neighbour.enter(command)?)?;
        let host = Self {
            name,
            root,
            disk,
            is_etcd_broken: false.into(),
            is_down: false.into(),
            is_off: false.into(),
            manager,
        };
        host.until("the manager to start", |outcome| outcome.state.contains("in none yet"))?;
        Ok(host)
    }

    /// Where a path of the host is.
    pub fn path(&self, path: &str) -> PathBuf {
        self.root.join(path.trim_start_matches('/'))
    }

    /// Waits until the manager tells the agent what is `expected`.
    pub fn until(&self, what: &str, expected: impl Fn(&Outcome) -> bool) -> Result<Outcome> {
        wait_for(&format!("{what} on {}", self.name), 120, || {
            self.manager.check()?;
            let bytes = fs::read(self.path(OUTCOME_FILE)).unwrap_or_default();
            Ok(serde_json::from_slice(&bytes).ok().filter(&expected))
        })
    }

    /// Whether etcd's database has this text anywhere, also in pages that are free.
    pub fn stores(&self, text: &str) -> Result<bool> {
        let database = fs::read(self.path(&format!("{ETCD_FOLDER}/current/data/member/snap/db")))?;
        Ok(memchr::memmem::find(&database, text.as_bytes()).is_some())
    }

    fn manifests(&self) -> BTreeMap<&'static str, Value> {
        let read = |pod: &'static str| {
            let bytes = fs::read(self.path(&format!("/etc/kubernetes/manifests/control-plane-{pod}.yaml"))).ok()?;
            Some((pod, serde_json::from_slice(&bytes).ok()?))
        };
        PODS.into_iter().filter_map(read).collect()
    }

    fn command(&self, kit: &Kit, pod: &str, manifest: &Value) -> Result<Command> {
        let programs = kit.control_plane(None)?;
        let mut command = match pod {
            "etcd" => programs.etcd,
            "billet" => Command::new(&kit.billet),
            _ => Command::new(programs.servers.join(pod)),
        };
        let given = manifest["spec"]["containers"][0]["command"].as_array().context("the pod has no command")?;
        for word in given.iter().skip(1).filter_map(Value::as_str) {
            let word = word.replace("=/own/", "=/etc/kubernetes/control-plane/billet/");
            command.arg(word.replace("=/", &format!("={}/", self.root.display())));
        }
        if pod == "kube-apiserver" {
            fs::write(self.path("tokens.csv"), format!("{TOKEN},kubelet,1,system:masters\n"))?;
            command.arg("--token-auth-file").arg(self.path("tokens.csv"));
        }
        command.env_clear();
        Ok(command)
    }

    /// Makes a Ready mirror pod of each.
    fn report(&self, kit: &Kit, pods: &BTreeMap<&str, Value>) -> Result<()> {
        let mirror = |(pod, manifest): (&&str, &Value)| {
            let mut annotations = manifest["metadata"]["annotations"].clone();
            annotations["kubernetes.io/config.mirror"] = "lab".into();
            json!({
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": { "name": format!("{pod}-{}", self.name), "namespace": "kube-system", "annotations": annotations },
                "spec": { "nodeName": self.name, "containers": [{ "name": pod, "image": pod }] },
                "status": { "conditions": [{ "type": "Ready", "status": "True" }] },
            })
        };
        let list = json!({ "apiVersion": "v1", "kind": "List", "items": pods.iter().map(mirror).collect::<Value>() });
        fs::write(self.path("pods.json"), list.to_string())?;
        for part in [None, Some("--subresource=status")] {
            let mut kubectl = Command::new(kit.control_plane(None)?.kubectl);
            kubectl.env_clear().current_dir(&self.root).args(["--token", TOKEN, "--server=https://127.0.0.1:6443"]);
            kubectl.args(words("--insecure-skip-tls-verify --request-timeout=20s apply --validate=false -f pods.json"));
            // Whoever applies the status comes to own the annotations too.
            kubectl.args(["--server-side", "--force-conflicts"]);
            output(kubectl.args(part))?;
        }
        Ok(())
    }

    /// Runs the first `count` of the [`PODS`] until the host is off. It moves its thread into the host's network.
    fn run_pods(&self, kit: &Kit, lab: &Lab, count: usize) -> Result<()> {
        setns(File::open(format!("/proc/{}/ns/net", self.manager.id()))?, CloneFlags::CLONE_NEWNET)?;
        network::forward(TcpListener::bind(RELAY)?, (Ipv4Addr::LOCALHOST, API_PORT).into());
        let mut running: BTreeMap<&str, (Value, Process)> = BTreeMap::new();
        let mut reported = BTreeMap::new();
        while !self.is_off.load(Ordering::Relaxed) {
            let mut wanted = self.manifests();
            if !wanted.contains_key("etcd") {
                self.is_etcd_broken.store(false, Ordering::Relaxed);
            } else if self.is_etcd_broken.load(Ordering::Relaxed) {
                wanted.remove("etcd");
            }
            if self.is_down.load(Ordering::Relaxed) {
                wanted.clear();
            }
            running.retain(|pod, (manifest, process)| wanted.get(pod) == Some(manifest) && process.is_running());
            for pod in &PODS[..count] {
                if let Some(manifest) = wanted.get(pod).filter(|_| !running.contains_key(pod)) {
                    let process = lab.spawn(&format!("{}-{pod}", self.name), self.command(kit, pod, manifest)?)?;
                    running.insert(pod, (manifest.clone(), process));
                }
            }
            if get("http://127.0.0.1:7444/readyz").is_err() {
                wanted.remove("billet");
            }
            if wanted != reported && wanted.contains_key("etcd") && self.report(kit, &wanted).is_ok() {
                reported = wanted;
            }
            std::thread::sleep(Duration::from_secs(1));
        }
        Ok(())
    }
}
