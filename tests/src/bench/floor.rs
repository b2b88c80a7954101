//! The floor: Billet's firmware, boot loader, kernel and root, with a shell script in place of the agent.
//!
//! It verifies nothing, keeps nothing on disk, and is handed its address and credentials.

use anyhow::Result;
use billet_qemu::vm::Machine;

use super::baseline;
use crate::support::{Site, scripted};

const NAME: &str = "floor";
const IP: &str = "192.0.2.20";

/// It prints the agent's lines, for timing.
const SCRIPT: &str = "mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount --make-rshared /
mkdir -p /etc/cni/net.d /var/log; cp /etc/pods.conflist /etc/cni/net.d; ln -s /run /var/run; touch /etc/resolv.conf
/usr/bin/modprobe virtio_net overlay
containerd --config /etc/containerd.toml > /var/log/containerd 2>&1 &
hostname floor; ip link set lo up; ip link set eth0 up; ip address add 192.0.2.20/24 dev eth0
echo 'billet: eth0: 192.0.2.20/24'
until [ -S /run/containerd/containerd.sock ]; do usleep 100000; done
echo 'billet: phase kubelet'
kubelet --config /etc/kubelet.json --kubeconfig /etc/kubeconfig --node-ip 192.0.2.20 > /var/log/kubelet 2>&1 &
/usr/bin/modprobe nf_conntrack
kube-proxy --proxy-mode nftables --kubeconfig /etc/kubeconfig > /var/log/kube-proxy 2>&1 &
wait
";

pub fn machine(site: &Site, number: u8) -> Result<Machine> {
    let mut files = baseline::files(site, NAME, IP, "cgroupfs")?;
    let containerd = "version = 2\nplugins.'io.containerd.grpc.v1.cri'.cni.bin_dir = '/opt/cni/bin'\n";
    files.extend([("passwd", "root:x:0:0::/:/\n"), ("containerd.toml", containerd)].map(|(a, b)| (a.into(), b.into())));
    scripted::machine(site, number, SCRIPT, files)
}
