//! arm64 hosts, on QEMU's `virt` machine with AAVMF. All but the last have images without Kubernetes.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use billet_api::arch::Arch;
use billet_image::inputs::{Inputs, Options, Unpacked};
use billet_image::oci::{Entry, Image};
use billet_qemu::network::DOMAIN;
use billet_qemu::vm::{Machine, Netboot};
use billet_qemu::{Lab, output, wait_for};
use serde_json::{Value, json};

use super::install::comes_back_from_disk;
use super::update::in_order;
use crate::support::{Host, Kit, Site, cri, get, media, pods, refused, registry, words};

const BARE: &str = "--without-kubernetes";

fn arguments(kit: &Kit, more: &[&str]) -> Vec<String> {
    let agent = kit.target.join("aarch64-unknown-linux-musl/agent/billet-agent");
    let own = ["--arch=arm64".into(), format!("--agent={}", agent.display())];
    own.into_iter().chain(more.iter().map(ToString::to_string)).collect()
}

fn given_inputs(kit: &Kit) -> Vec<&str> {
    kit.inputs.iter().flat_map(|input| ["--input", input]).collect()
}

fn busybox() -> Result<Unpacked> {
    Inputs::pinned(&Options { arch: Arch::Arm64, ..Options::default() })?.tools(&["busybox".into()])
}

pub fn fetch(kit: &Kit, scenario: &str) -> Result<()> {
    let more = match scenario {
        "arm64-sealed" => vec![BARE, "--drivers=virtual"],
        "arm64-ready" => given_inputs(kit),
        _ => vec![BARE],
    };
    busybox()?;
    kit.fetch_for(&arguments(kit, &more).iter().map(String::as_str).collect::<Vec<&str>>())
}

/// `config` is a whole one, to build in.
fn build(site: &Site, release: &str, config: &str, more: &[&str]) -> Result<PathBuf> {
    let (folder, config) = (site.lab.path(&format!("arm-{release}")), site.lab.write("arm.toml", config)?);
    let mut billet = site.kit.build_command(&folder);
    output(billet.args(["--release", release, "--config", &config]).args(arguments(site.kit, more)))?;
    Ok(folder)
}

fn machine(site: &Site, number: u8, image: &Path) -> Result<Machine> {
    let machine = Machine { is_arm64: true, ..Machine::flashed(site.lab, number, &image.join("billet.img"))? };
    Site::put_config(&machine, &site.config).map(|()| machine)
}

fn push_busybox(name: &str) -> Result<()> {
    let program = fs::read(busybox()?.program("busybox", "busybox")?)?;
    let files = [("bin", Entry::Folder), ("bin/busybox", Entry::Program(&program)), ("bin/sh", Entry::Link("busybox"))];
    registry::push(name, "1", &Image::for_arch(Arch::Arm64, &files, &["/bin/sh", "-c"], "0:0")?)
}

/// Approves a host, and waits until it has credentials that the API server takes.
fn enrol(site: &Site, host: &mut Host) -> Result<()> {
    assert_eq!(host.listed(site)?["facts"]["architecture"], "aarch64");
    host.approve(site)?;
    host.vm.expect("billet: phase enrolled")?;
    host.vm.expect("this image has no kubelet")?;
    let doctor = wait_for("a clean diagnosis", 180, || Ok(site.billet(&["doctor", &host.name]).ok()))?;
    in_order(&doctor, &["the API server answer", "valid for", "containerd runs", "this image has no kubelet"])
}

/// One config and one rollout serve a host of each architecture. The arm64 one runs a container, and leaves a release
/// that panics.
pub fn fleet(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::start(kit, lab)?;
    site.open_shop()?;
    site.serve(&["--releases", "releases"])?;
    let publish = |release: &str, config: &str| {
        let folder = build(&site, release, &format!("version = 1\n{config}"), &[BARE, "--format=disk"])?;
        output(site.release(&["add"]).arg(&folder)).map(|_| folder)
    };
    refused(
        kit.build_command(&lab.path("wrong")).args(["--arch=arm64", BARE]),
        "the agent: it is for amd64, not arm64",
    )?;

    let mut arm = Host::boot(lab, &machine(&site, 1, &publish("1.0.0", &cri::config())?)?)?;
    site.publish("1.0.0", "", &[])?;
    let other = Host::join(&site, &site.machine_on(2, "1.0.0", "")?)?;
    enrol(&site, &mut arm)?;
    assert_eq!(site.get("node", &arm.name)?, Value::Null);
    let ips: Vec<IpAddr> = wait_for("both node IPs", 120, || {
        let mut status: Value = serde_json::from_str(&site.billet(&["status", &arm.name, "--json"])?)?;
        Ok(Some(serde_json::from_value::<Vec<IpAddr>>(status["nodeIPs"].take())?).filter(|ips| ips.len() == 2))
    })?;
    assert!(ips[0].is_ipv4() && ips[1].is_ipv6());
    push_busybox("arm")?;
    let script = "mkdir /www; uname -m > /www/index.html; httpd -f -p 8099 -h /www";
    cri::run(lab, ips[0], &format!("{DOMAIN}/arm:1"), script)?;
    for ip in ips {
        let page =
            wait_for("the container's page", 60, || Ok(get(&format!("http://{}", SocketAddr::new(ip, 8099))).ok()))?;
        assert_eq!(page, "aarch64\n");
    }

    site.settled_on(&arm.fingerprint, "1.0.0")?;
    site.publish("1.1.0", "", &[])?;
    let to = |release: &str, skip: &[&String]| {
        site.reconcile(
            &json!({ "release": release, "skip": skip, "groups": [{ "name": "*", "maxUnavailable": 2 }] }),
            &[],
        )
    };
    refused(&mut to("1.1.0", &[])?, "is there a worker's image of 1.1.0 for arm64?")?;
    publish("1.1.0", "")?;
    let (is_done, said) = site.roll_out(to("1.1.0", &[])?)?;
    ensure!(is_done, "{said}");
    assert_eq!(site.settled_on(&arm.fingerprint, "1.1.0")?["running"]["architecture"], "arm64");
    assert_eq!(site.settled_on(&other.fingerprint, "1.1.0")?["running"]["kubernetes"], "1.34.3");
    arm.untroubled()?;

    site.publish("2.0.0", "", &[])?;
    publish("2.0.0", "image.kernel_arguments = ['initcall_blacklist=populate_rootfs', 'panic=1']")?;
    other.vm.power_off()?;
    let (is_done, said) = site.roll_out(to("2.0.0", &[&other.name])?)?;
    lab.forgive_panics();
    ensure!(!is_done, "{said}");
    in_order(&said, &["has gone back from 2.0.0", "it was started 2 times"])?;
    site.settled_on(&arm.fingerprint, "1.1.0").map(drop)
}

/// One server has both architectures. A machine installs itself by PXE; others start by HTTP and from the ISO.
pub fn netboot(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let (own, image) = (media::folder(&site)?, build(&site, "1.0.0", "version = 1", &[BARE, "--format=netboot,iso"])?);
    let machine = |number, way| anyhow::Ok(Machine { is_arm64: true, ..media::machine(lab, number, way)? });
    fs::create_dir_all(own.join("hosts"))?;
    fs::write(own.join("hosts/52-54-00-00-00-01.toml"), "version = 1\ninstall.mode = 'disk'")?;
    let server = media::serve(kit, lab, &own, &[&image.to_string_lossy()])?;
    assert!(get("http://192.0.2.2:8480/boot.ipxe")?.contains("kernel vmlinuz "));

    let mut host = Host::boot(lab, &machine(1, Netboot::Pxe4)?)?;
    comes_back_from_disk(&host, "installed on /dev/vda")?;
    enrol(&site, &mut host)?;
    media::says(&server, "52:54:00:00:00:01  has billet-arm64.efi")?;
    host.untroubled()?;
    drop(host);

    Host::boot(lab, &Machine { controller: &[], ..machine(2, Netboot::Http4)? })?.listed(&site)?;
    media::says(&server, "52:54:00:00:00:02  asks by UEFI HTTP over IPv4")?;

    let mut blank = Machine { is_arm64: true, ..Machine::blank(lab, 3)? };
    blank.extra.extend(["-device", "virtio-scsi-pci"].map(String::from));
    blank.attach(&image.join("billet.iso"), "scsi-cd,bootindex=1");
    Host::boot(lab, &blank)?.vm.expect("installed on /dev/vda").map(drop)
}

/// A signed image enrols its keys, attests, and opens its disk again after a reboot.
pub fn sealed(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    site.secure("require")?;
    let image = build(&site, "1.0.0", &site.config, &[BARE, "--drivers=virtual", "--format=disk"])?;
    output(&mut site.trust(&words("sign arm-1.0.0 --offline")))?;
    site.list("arm-1.0.0")?;
    let flashed = Machine::flashed(lab, 1, &image.join("signed/billet.img"))?;
    let machine = site.with_tpm(Machine { is_arm64: true, ..flashed })?;
    let mut host = Host::enrol_keys(&site, &machine)?;
    enrol(&site, &mut host)?;
    let trust = site.attested(&host.fingerprint, "")?["facts"]["trust"].take();
    assert_eq!([&trust["secureBoot"], &trust["encryption"]], ["on", "all"]);

    host.vm.power_off()?;
    assert_eq!(super::trust::exposed(&machine)?, [""; 0]);
    let again = Host::boot(lab, &machine)?;
    assert_eq!(again.fingerprint, host.fingerprint);
    again.vm.expect("billet: phase enrolled").map(drop)
}

/// With the kubelet that `--input` gives, which must suit the lab's API server.
pub fn ready(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let image = build(&site, "1.0.0", "version = 1", &[&given_inputs(kit)[..], &["--format=disk"]].concat())?;
    let host = Host::join(&site, &machine(&site, 1, &image)?)?;
    assert_eq!(host.ready(&site)?["status"]["nodeInfo"]["architecture"], "arm64");
    push_busybox("busybox")?;
    site.run(&pods::web("web")).context("a pod on arm64")?;
    assert_eq!(site.exec("web", "uname -m")?, "aarch64");
    host.untroubled()
}
