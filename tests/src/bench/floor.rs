//! The baseline: Billet's firmware, boot loader, kernel and root, with a shell script in place of the agent.
//!
//! It verifies nothing, keeps nothing on disk, and is handed its address and credentials.

use std::io::Write;

use anyhow::{Context, Result};
use billet_disk::esp::Esp;
use billet_qemu::control_plane::ADDRESS;
use billet_qemu::vm::Machine;
use object::{Object, ObjectSection};
use serde_json::json;

use crate::support::Site;

pub const NAME: &str = "floor";
const IP: &str = "192.0.2.20";

/// The agent's binary stays only to serve as `modprobe` and `mount`. The script prints the agent's lines, for timing.
const FIRST_STAGE: &str = "#!/floor/busybox sh
/floor/busybox mount -t proc proc /proc; mount -t devtmpfs dev /dev; mount -t sysfs sys /sys
echo 'billet: version (the floor)'
/sbin/modprobe virtio_blk crc32c_generic erofs
mount -t erofs -o ro /dev/vda2 /root
mount -o bind /init /root/usr/bin/billet-agent
for folder in run tmp var etc; do mount -t tmpfs tmpfs /root/$folder; done
for folder in dev proc sys; do mount -o bind /$folder /root/$folder; done
cp /floor/* /root/etc
exec switch_root /root /etc/busybox sh /etc/second-stage
";

const SECOND_STAGE: &str = "export PATH=/usr/bin
mount -t cgroup2 cgroup2 /sys/fs/cgroup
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
    let image = site.image(None)?;
    let uki = std::fs::read(image.with_file_name("billet.efi"))?;
    let uki = object::read::pe::PeFile64::parse(&uki[..])?;
    let section =
        |name: &str| anyhow::Ok(uki.section_by_name(name).with_context(|| format!("no {name} section"))?.data()?);

    let machine = Machine::flashed(site.lab, number, &image)?;
    let disk = machine.open_disk()?;
    let esp = Esp::open(&disk)?;
    esp.write("floor/linux", section(".linux")?)?;
    esp.write("floor/initrd", section(".initrd")?)?;
    esp.write("floor/script", &archive(site)?)?;
    let options = String::from_utf8_lossy(section(".cmdline")?);
    let entry = format!(
        "linux /floor/linux\ninitrd /floor/script\ninitrd /floor/initrd\noptions {options} rdinit=/floor/first-stage\n"
    );
    esp.write("loader/entries/floor.conf", entry.as_bytes())?;
    esp.write("loader/loader.conf", b"timeout 0\ndefault floor.conf\n")?;
    esp.close()?;
    Ok(machine)
}

fn archive(site: &Site) -> Result<Vec<u8>> {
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
        ("first-stage", FIRST_STAGE.into()),
        ("second-stage", SECOND_STAGE.into()),
        ("passwd", "root:x:0:0::/:/\n".into()),
        ("hosts", format!("127.0.0.1 localhost\n{IP} {NAME}\n")),
        ("ca.crt", std::fs::read_to_string(site.lab.path("ca.crt"))?),
        ("node.pem", site.cluster.issue(NAME, "system:masters", &[IP])?),
        ("kubeconfig", kubeconfig.to_string()),
        ("kubelet.json", kubelet.to_string()),
        ("containerd.toml", "version = 2\nplugins.'io.containerd.grpc.v1.cri'.cni.bin_dir = '/opt/cni/bin'\n".into()),
        ("pods.conflist", json!({ "cniVersion": "1.0.0", "name": NAME, "plugins": [bridge] }).to_string()),
    ];
    let busybox = std::fs::read(site.kit.tools.program("busybox", "busybox")?)?;
    let files =
        texts.iter().map(|(name, text): &(&str, String)| (*name, text.as_bytes())).chain([("busybox", &busybox[..])]);
    let folders = ["floor", "proc", "sys"].map(|name| (name.to_owned(), 0o040_755, &[][..]));
    let mut out = Vec::new();
    for (path, mode, bytes) in
        folders.into_iter().chain(files.map(|(name, bytes)| (format!("floor/{name}"), 0o100_755, bytes)))
    {
        let mut writer = cpio::NewcBuilder::new(&path).mode(mode).write(out, bytes.len().try_into()?);
        writer.write_all(bytes)?;
        out = writer.finish()?;
    }
    Ok(cpio::newc::trailer(out)?)
}
