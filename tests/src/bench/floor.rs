//! The baseline: Billet's firmware, boot loader, kernel and root, with a shell script in place of the agent.
//!
//! It verifies nothing, keeps nothing on disk, and is handed its address and credentials.

use anyhow::Result;
use billet_qemu::control_plane::ADDRESS;
use billet_qemu::vm::Machine;
use serde_json::json;

use crate::support::{Site, scripted};

pub const NAME: &str = "floor";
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
    let kubeconfig = json!({
        "current-context": "c",
        "contexts": [{ "name": "c", "context": { "cluster": "c", "user": "c" } }],
        "clusters": [{ "name": "c", "cluster": { "server": format!("https://{ADDRESS}"), "certificate-authority": "/etc/ca.crt" } }],
        "users": [{ "name": "c", "user": { "client-certificate": "/etc/node.pem", "client-key": "/etc/node.pem" } }],
    });
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "tlsCertFile": "/etc/node.pem",
        "tlsPrivateKeyFile": "/etc/node.pem",
        "volumePluginDir": "/var/plugins",
    });
    let bridge = json!({ "type": "bridge", "ipam": { "type": "host-local", "subnet": "10.244.99.0/24" } });
    let texts = [
        ("passwd", "root:x:0:0::/:/\n".into()),
        ("hosts", format!("127.0.0.1 localhost\n{IP} {NAME}\n")),
        ("ca.crt", std::fs::read_to_string(site.lab.path("ca.crt"))?),
        ("node.pem", site.cluster.issue(NAME, "system:masters", &[IP])?),
        ("kubeconfig", kubeconfig.to_string()),
        ("kubelet.json", kubelet.to_string()),
        ("containerd.toml", "version = 2\nplugins.'io.containerd.grpc.v1.cri'.cni.bin_dir = '/opt/cni/bin'\n".into()),
        ("pods.conflist", json!({ "cniVersion": "1.0.0", "name": NAME, "plugins": [bridge] }).to_string()),
    ];
    scripted::machine(site, number, SCRIPT, texts.map(|(name, text)| (name.into(), text.into_bytes())).into())
}
