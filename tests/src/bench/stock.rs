//! The stock system: Debian with systemd, systemd-networkd and containerd, on Billet's kernel, kubelet and boot loader.
//!
//! It has only what a node needs, so no SSH server, and its root is plain ext4.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use billet_image::inputs::{Inputs, Options};
use billet_image::oci::{Entry, Image};
use billet_qemu::network::{DOMAIN, IPV4};
use billet_qemu::vm::Machine;
use billet_qemu::{output, system_command};

use super::baseline;
use crate::support::{Kit, Site, registry, scripted};

pub const NAME: &str = "stock";
const NUMBER: u8 = 3;
const IP: &str = "192.0.2.21";
/// For dnsmasq.
pub const RESERVATION: &str = "--dhcp-host=52:54:00:00:00:03,192.0.2.21";
const PACKAGES: &str = "systemd,systemd-sysv,systemd-timesyncd,udev,dbus,kmod,initramfs-tools,zstd,e2fsprogs,\
                        ca-certificates,containerd,nftables,iptables";

/// Installs the packages in a new folder. It needs root and the network.
pub fn bootstrap(tree: &Path) -> Result<()> {
    let inputs = Inputs::pinned(&Options::default())?;
    let mut mmdebstrap = system_command("mmdebstrap", "mmdebstrap")?;
    mmdebstrap.args(["--mode=root", "--variant=apt"]);
    mmdebstrap.arg(format!("--include={PACKAGES},{}", inputs.pin("linux")?.package));
    output(mmdebstrap.arg(inputs.debian_suite()).arg(tree).args(inputs.apt_sources()?))
        .context("cannot build the stock system, which takes root")
        .map(drop)
}

/// As kubeadm's packages have kubelet's.
fn unit(command: &str, more: &str) -> String {
    format!(
        "[Unit]\nWants=network-online.target\nAfter=network-online.target containerd.service\n\
         [Service]\nExecStart=/usr/bin/{command}\nRestart=always\n{more}"
    )
}

fn configure(site: &Site, tree: &Path) -> Result<()> {
    let containerd = format!(
        "version = 2\n[plugins.'io.containerd.grpc.v1.cri']\nsandbox_image = '{DOMAIN}/pause:1'\n\
         cni.bin_dir = '/opt/cni/bin'\nregistry.mirrors.'{DOMAIN}'.endpoint = ['http://{IPV4}:5000']\n\
         containerd.runtimes.runc = {{ runtime_type = 'io.containerd.runc.v2', options.SystemdCgroup = true }}\n"
    );
    let kubelet = format!("kubelet --config /etc/kubelet.json --kubeconfig /etc/kubeconfig --node-ip {IP}");
    let timing = "ExecStartPost=/bin/sh -c 'echo billet: phase kubelet > /dev/console'\n";
    let texts = [
        ("hostname", format!("{NAME}\n")),
        ("fstab", format!("LABEL={NAME} / ext4 noatime 0 1\n")),
        ("resolv.conf", format!("nameserver {IPV4}\n")),
        ("machine-id", "0123456789abcdef0123456789abcdef\n".into()),
        ("modules-load.d/kubernetes.conf", "overlay\nbr_netfilter\nnf_conntrack\n".into()),
        ("sysctl.d/kubernetes.conf", "net.ipv4.ip_forward = 1\nnet.ipv6.conf.all.forwarding = 1\n".into()),
        ("systemd/network/lan.network", "[Match]\nName=en*\n[Network]\nDHCP=ipv4\nIPv6AcceptRA=yes\n".into()),
        ("containerd/config.toml", containerd),
        ("systemd/system/kubelet.service", unit(&kubelet, timing)),
        (
            "systemd/system/kube-proxy.service",
            unit("kube-proxy --proxy-mode nftables --kubeconfig /etc/kubeconfig", ""),
        ),
    ];
    let place = |path: &str| -> Result<PathBuf> {
        let path = tree.join(path);
        path.parent().map(fs::create_dir_all).transpose()?;
        let _ = fs::remove_file(&path);
        Ok(path)
    };
    let texts = texts.map(|(name, text)| (name.to_owned(), text.into_bytes()));
    for (name, bytes) in baseline::files(site, NAME, IP, "systemd")?.into_iter().chain(texts) {
        fs::write(place(&format!("etc/{name}"))?, bytes)?;
    }
    fs::rename(tree.join("etc/pods.conflist"), place("etc/cni/net.d/pods.conflist")?)?;
    for (target, folder, service) in [
        ("multi-user", "/etc", "kubelet"),
        ("multi-user", "/etc", "kube-proxy"),
        ("multi-user", "/usr/lib", "systemd-networkd"),
        ("network-online", "/usr/lib", "systemd-networkd-wait-online"),
    ] {
        let link = place(&format!("etc/systemd/system/{target}.target.wants/{service}.service"))?;
        symlink(format!("{folder}/systemd/system/{service}.service"), link)?;
    }
    for (input, folder, names) in [
        ("kubernetes-node", "usr/bin", &["kubelet", "kube-proxy"][..]),
        ("cni-plugins", "opt/cni/bin", &["bridge", "host-local", "loopback"]),
    ] {
        for name in names {
            fs::copy(site.kit.tools.program(input, name)?, place(&format!("{folder}/{name}"))?)?;
        }
    }
    Ok(())
}

fn push_pause(kit: &Kit) -> Result<()> {
    let busybox = fs::read(kit.tools.program("busybox", "busybox")?)?;
    let image = Image::new(&[("busybox", Entry::Program(&busybox))], &["/busybox", "sleep", "1000000"], "0:0")?;
    registry::push("pause", "1", &image)
}

/// Its first disk serves only for the ESP.
pub fn machine(site: &Site, tree: &Path) -> Result<Machine> {
    configure(site, tree)?;
    push_pause(site.kit)?;
    let root = site.lab.path("stock.img");
    File::create(&root)?.set_len(4 << 30)?;
    output(system_command("mke2fs", "e2fsprogs")?.args(["-q", "-t", "ext4", "-L", NAME, "-d"]).args([tree, &root]))?;
    let initramfs = fs::read(tree.join("initrd.img"))?;
    let mut machine = scripted::booting(site, NUMBER, &initramfs, &format!("root=LABEL={NAME} ro"))?;
    machine.attach(&root, "virtio-blk-pci");
    Ok(machine)
}
