//! Images from the projects' own releases. A web server has their layout, and in it the pinned packages' programs.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use billet_image::inputs::{Inputs, Options, Unpacked};
use billet_qemu::network::IPV4;
use billet_qemu::{Lab, output, system_command};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::Value;

use crate::support::{Kit, Site, pods, refused, shop, words};

/// The versions of the pinned programs, where they are not those that are paired with their Kubernetes.
const WITH: &str = "--with etcd=3.5.30 --with coredns=1.8.4 --with cni-plugins=1.3.0 --with runc=1.3.6";
const RUNC: &str = "opencontainers/runc/releases/download/v1.3.6";
/// A file, that of its checksum with `*` for its name, the folder inside it, and each program after its input.
const ARCHIVES: [(&str, &str, &str, &str); 6] = [
    (
        "release/v1.34.3/kubernetes-node-linux-amd64.tar.gz",
        "*.sha256",
        "kubernetes/node/bin/",
        "kubernetes-node kubelet kubernetes-node kube-proxy kubernetes-node kubeadm",
    ),
    (
        "release/v1.34.3/kubernetes-server-linux-amd64.tar.gz",
        "*.sha256",
        "kubernetes/server/bin/",
        "kubernetes-server kube-apiserver kubernetes-server kube-controller-manager kubernetes-server kube-scheduler",
    ),
    (
        "containerd/containerd/releases/download/v2.1.9/containerd-2.1.9-linux-amd64.tar.gz",
        "*.sha256sum",
        "bin/",
        "containerd containerd containerd containerd-shim-runc-v2",
    ),
    (
        "containernetworking/plugins/releases/download/v1.3.0/cni-plugins-linux-amd64-v1.3.0.tgz",
        "*.sha256",
        "./",
        "cni-plugins bridge cni-plugins host-local cni-plugins loopback cni-plugins portmap",
    ),
    (
        "etcd-io/etcd/releases/download/v3.5.30/etcd-v3.5.30-linux-amd64.tar.gz",
        "SHA256SUMS",
        "etcd-v3.5.30-linux-amd64/",
        "etcd etcd etcd etcdutl etcdctl etcdctl",
    ),
    ("coredns/coredns/releases/download/v1.8.4/coredns_1.8.4_linux_amd64.tgz", "*.sha256", "", "coredns coredns"),
];

fn place(lab: &Lab, path: &str) -> Result<PathBuf> {
    let path = lab.path("mirror").join(path);
    path.parent().map(fs::create_dir_all).transpose()?;
    Ok(path)
}

/// Kubernetes publishes the hash alone.
fn write_sum(lab: &Lab, path: &str, sums: &str) -> Result<()> {
    let (folder, file) = path.rsplit_once('/').unwrap_or_default();
    let line =
        output(system_command("sha256sum", "coreutils")?.arg(file).current_dir(lab.path("mirror").join(folder)))?;
    let text = if path.starts_with("release/") { &line[..64] } else { &line };
    Ok(fs::write(place(lab, &format!("{folder}/{}", sums.replace('*', file)))?, text)?)
}

fn publish_runc(lab: &Lab, program: &[u8]) -> Result<()> {
    fs::write(place(lab, &format!("{RUNC}/runc.amd64"))?, program)?;
    write_sum(lab, &format!("{RUNC}/runc.amd64"), "runc.sha256sum")
}

fn publish(lab: &Lab, tools: &Unpacked) -> Result<()> {
    fs::write(place(lab, "release/stable-1.34.txt")?, "v1.34.3")?;
    for (path, sums, folder, programs) in ARCHIVES {
        let mut archive = tar::Builder::new(GzEncoder::new(File::create(place(lab, path)?)?, Compression::fast()));
        archive.mode(tar::HeaderMode::Deterministic);
        for pair in words(programs).chunks(2) {
            archive.append_path_with_name(tools.program(pair[0], pair[1])?, format!("{folder}{}", pair[1]))?;
        }
        archive.into_inner()?.finish()?;
        write_sum(lab, path, sums)?;
    }
    Ok(())
}

pub fn programs(offline: bool) -> Result<Unpacked> {
    let names = words("cni-plugins containerd coredns etcd etcdctl kubernetes-node kubernetes-server lab-runc");
    Inputs::pinned(&Options { offline, ..Options::default() })?
        .tools(&Vec::from_iter(names.into_iter().map(String::from)))
}

/// Bad releases build nothing, good ones make a cluster, and the lock file gives the same image with no server.
pub fn official(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::planned(kit, lab, &[1], "")?;
    let tools = programs(true)?;
    let runc = fs::read(tools.program("lab-runc", "runc")?)?;
    publish(lab, &tools)?;
    let (server, url) = (site.web_server()?, format!("http://{IPV4}:{}/mirror/", shop::WEB_PORT));
    let build = |out: &str, more: &str| {
        let mut command = Command::new(&kit.billet);
        command.args(words(&format!("image --control-plane --upstream --drivers virtual --format disk {WITH} {more}")));
        command.args(["--out", out]).envs([("BILLET_KUBERNETES", &url), ("BILLET_GITHUB", &url)]);
        command.env("BILLET_AGENT", &kit.agent).current_dir(lab.path(""));
        command
    };

    refused(&mut build("bad", "--kubernetes 1.34.77"), "there is no Kubernetes 1.34.77 for amd64")?;
    let foreign = [&runc[..18], &[183], &runc[19..]].concat();
    publish_runc(lab, &foreign)?;
    refused(&mut build("bad", "--lock bad.lock"), "runc in the input `runc`: it is for arm64, not amd64")?;
    publish_runc(lab, b"what no cache has")?;
    fs::write(place(lab, &format!("{RUNC}/runc.amd64"))?, &runc)?;
    refused(&mut build("bad", "--kubernetes 1.34"), "with its checksum from runc.sha256sum")?;
    assert!(!lab.path("bad").exists() && !lab.path("billet.lock").exists());

    publish_runc(lab, &runc)?;
    output(&mut build("control-plane", "--kubernetes 1.34"))?;
    drop(server);
    output(&mut build("again", "--kubernetes 1.34 --offline --locked"))?;
    assert_eq!(fs::read(lab.path("again/SHA256SUMS"))?, fs::read(lab.path("control-plane/SHA256SUMS"))?);
    let manifest: Value = serde_json::from_slice(&fs::read(lab.path("again/manifest.json"))?)?;
    assert_eq!(["kubernetes-node", "etcd"].map(|name| &manifest["inputs"][name]["archive"]), ["kubernetes", "github"]);
    let has = |path: &str| manifest["executables"].as_array().is_some_and(|all| all.contains(&path.into()));
    assert_eq!(["usr/bin/runc", "usr/bin/crun"].map(has), [true, false]);
    let mut validator = Command::new(kit.target.join("spdx-tools/bin/pyspdxtools"));
    output(validator.arg("--infile").arg(lab.path("again/sbom.spdx.json")))?;

    let _host = site.found(&site.control_plane_machine(1)?)?;
    site.run(&pods::web("web"))?;
    assert!(site.eventually("web", "nslookup kubernetes.default.svc.cluster.local")?.contains("10.96.0.1"));
    // kubeadm 1.36 leaves the API server no other right to reach a kubelet.
    let asked = words("auth can-i create nodes --subresource=proxy --as=kube-apiserver-kubelet-client");
    assert_eq!(site.kubectl(&asked)?.trim(), "yes");
    Ok(())
}
