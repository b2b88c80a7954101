//! Brings a lab up, and keeps it.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use billet_api::config::Source;
use billet_image::inputs::{Inputs, Options, Unpacked};
use billet_qemu::network::{self, DHCP4, SLAAC};
use billet_qemu::{Lab, output, vm, wait_for};
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::control::{self, Request, Status};
use crate::machines::{self, CONFIG, Rack};
use crate::proxy::Proxy;
use crate::site::Site;
use crate::{Settings, Tell, config, registry, tools};

/// To dnsmasq, that address stands for its own.
const NTP: &str = "--dhcp-option=option:ntp-server,0.0.0.0";
/// Whether this machine has the programs that the lab needs.
pub fn check(settings: &Settings) -> Result<()> {
    billet_qemu::check_programs()?;
    settings.has_tpm.then(|| billet_qemu::system_command("swtpm_setup", "swtpm-tools")).transpose().map(drop)
}

/// Downloads what the lab needs, which has no way out once it is up.
pub fn fetch(settings: &Settings) -> Result<()> {
    tools::fetch(settings.is_offline)?;
    if settings.image.is_none() {
        let mut build = Command::new(&settings.billet);
        build
            .args(machines::image_flags(settings.control_planes))
            .arg("--prepare")
            .args(settings.is_offline.then_some("--offline"));
        build.args(settings.config.iter().flat_map(|path| ["--config".as_ref(), path.as_os_str()]));
        ensure!(build.stdout(Stdio::null()).status()?.success(), "the image cannot be built");
    }
    if settings.image.is_none() && settings.has_tpm {
        billet_image::keys::tools(&mut Inputs::pinned(&Options {
            offline: settings.is_offline,
            ..Options::default()
        })?)?;
    }
    Ok(())
}

/// Ports on this machine's loopback link, opened outside the lab.
struct Doors(Vec<TcpListener>);

impl Doors {
    fn to(&mut self, inside: SocketAddr) -> Result<SocketAddr> {
        let door = self.0.pop().context("there is no door left")?;
        let address = door.local_addr()?;
        network::forward(door, inside);
        Ok(address)
    }
}

/// Call it after [`fetch`], and before any thread is started. `ready` is called inside the lab once its Nodes are, and
/// says whether to keep it. That lasts until a signal ends the process.
pub fn keep(settings: &Settings, tell: Tell<'_>, ready: impl FnOnce(&Status) -> Result<bool> + Send) -> Result<()> {
    billet_qemu::prepare()?;
    vm::prefer_lean_machines();
    let tools = tools::fetch(true)?;
    let doors = (0..settings.control_planes + 3).map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)));
    let (mut doors, proxy) = (Doors(doors.collect::<Result<_, _>>()?), (!settings.is_offline).then(Proxy::outside));
    Lab::run_in(settings.folder.clone(), |lab| {
        let site = Site { lab, settings, tools: &tools, tell };
        network::create_bridge()?;
        let reserved = machines::reservations(settings.control_planes);
        let _dnsmasq =
            network::dnsmasq(lab, &Vec::from_iter(reserved.iter().map(String::as_str).chain([DHCP4, SLAAC, NTP])))?;
        let _chrony = tools::chrony(&tools, lab)?;
        let _registry = registry::start(&tools, lab)?;
        let cluster = if settings.control_planes > 0 { Cluster::plan(&site)? } else { Cluster::start(&site)? };
        let proxy = proxy.map(Proxy::listen).transpose()?.unwrap_or_default();
        write_config(&site, &[&*cluster.config, &registry::config(), &proxy].concat())?;

        let mut rack = Rack::new(&site)?;
        found(&site, &mut rack)?;
        let page = cluster.page.map(|page| doors.to(page)).transpose()?.map(|door| format!("http://{door}/"));
        let (kubeconfig, kubectl) = (write_kubeconfig(&site, &cluster, &mut doors)?, link_kubectl(lab, &tools)?);
        let namespaces = PathBuf::from(format!("/proc/{}/task/{}/ns", std::process::id(), nix::unistd::gettid()));
        let status = |rack: &Rack| Status {
            kubeconfig: kubeconfig.clone(),
            hosts: rack.hosts.iter().map(|host| host.name.clone()).collect(),
            machines: rack.hosts.iter().map(|host| host.state(&site)).collect(),
            kubectl: kubectl.clone(),
            config: lab.path(CONFIG),
            release_key: site.release_key(),
            page: page.clone(),
            accelerator: vm::accelerator().into(),
            namespaces: namespaces.clone(),
            inner_kubeconfig: site.kubeconfig(),
        };
        let listener = control::listen(&settings.folder)?;
        if ready(&status(&rack))? {
            // Whoever was told of the steps may be gone.
            let site = Site { tell: &|_| Ok(()), ..site };
            control::serve(&listener, |request| answer(&site, &mut rack, request).map(|()| status(&rack)));
        }
        Ok(())
    })
}

fn answer(site: &Site<'_>, rack: &mut Rack, request: Request) -> Result<()> {
    match request {
        Request::Status => Ok(()),
        Request::Add => {
            rack.add(site)?;
            let host = rack.hosts.last_mut().context("there is no machine")?;
            host.read_fingerprint(site).and_then(|()| host.listed(site)).map(drop)
        }
        Request::Power(name, action) => rack.find(&name)?.power(site, action),
        Request::Cable(name, is_plugged_in) => rack.find(&name)?.plug(is_plugged_in),
    }
}

fn write_config(site: &Site<'_>, derived: &str) -> Result<()> {
    let read = |path: &PathBuf| {
        let (name, bytes) = (path.display().to_string(), std::fs::read(path)?);
        anyhow::Ok((Source::parse_part(&name, &bytes)?, name))
    };
    let own = site.settings.config.as_ref().map(read).transpose()?;
    site.lab.write(CONFIG, config::merge(own.as_ref().map(|(source, name)| (&**name, source)), derived)?).map(drop)
}

/// From blank disks to Ready Nodes. Each host is approved by the fingerprint on its console.
fn found(site: &Site<'_>, rack: &mut Rack) -> Result<()> {
    let Settings { workers, control_planes, .. } = *site.settings;
    (site.tell)(&format!(
        "Booting under {}",
        if vm::accelerator() == "kvm" { "KVM" } else { "emulation, since there is no KVM" }
    ))?;
    (0..control_planes).try_for_each(|_| rack.add(site))?;
    rack.hosts.iter_mut().try_for_each(|host| host.read_fingerprint(site))?;
    if control_planes > 0 {
        let fingerprints = rack.hosts.iter().flat_map(|host| ["--fingerprint", &host.fingerprint]);
        site.run(&Vec::from_iter(["cluster", "init", "--new", "--yes"].into_iter().chain(fingerprints)))?;
    }
    (0..workers).try_for_each(|_| rack.add(site))?;
    for host in rack.hosts.iter_mut().skip(control_planes.into()) {
        host.read_fingerprint(site).and_then(|()| host.approve(site))?;
    }
    for host in &rack.hosts {
        (site.tell)(&format!("Waiting for the Node {} to be Ready", host.name))?;
        let is_ready = || {
            let form = r#"jsonpath={.status.conditions[?(@.type=="Ready")].status} {.spec.taints[*].key}"#;
            let state = output(site.kubectl()?.args(["get", "node", &host.name, "-o", form])).unwrap_or_default();
            Ok((state.starts_with("True") && !state.contains("node.kubernetes.io/")).then_some(()))
        };
        wait_for(&format!("the Node {}", host.name), 600, is_ready).with_context(|| host.last_words())?;
    }
    Ok(())
}

/// The same administrator, from outside. It also tells `billet` where the servers are.
fn write_kubeconfig(site: &Site<'_>, cluster: &Cluster, doors: &mut Doors) -> Result<PathBuf> {
    let mut file: Value = serde_saphyr::from_str(&std::fs::read_to_string(site.kubeconfig())?)?;
    let servers = cluster
        .servers
        .iter()
        .map(|server| Ok(format!("https://{}", doors.to(*server)?)))
        .collect::<Result<Vec<String>>>()?;
    let entry = &mut file["clusters"][0]["cluster"];
    entry["server"] = format!("https://{}", doors.to(cluster.api_server)?).into();
    entry["tls-server-name"] = "kubernetes.default.svc".into();
    entry["extensions"] = json!([{ "name": "billet.dev", "extension": { "servers": servers } }]);
    site.lab.write("kubeconfig", format!("{file:#}")).map(PathBuf::from)
}

fn link_kubectl(lab: &Lab, tools: &Unpacked) -> Result<PathBuf> {
    std::fs::create_dir_all(lab.path("bin"))?;
    std::os::unix::fs::symlink(tools.program("kubernetes-client", "kubectl")?, lab.path("bin/kubectl"))?;
    Ok(lab.path("bin/kubectl"))
}
