//! For each add-on, a pod with the mounts and rights of its own manifests, which makes the same calls on the host.

use anyhow::Result;
use billet_qemu::network::DOMAIN;
use serde_json::{Value, json};

use crate::support::jobs::{job, run_jobs};
use crate::support::{Host, Site, pods};

struct AddOn {
    name: &'static str,
    is_privileged: bool,
    /// Each is a path, and then any of: its type, `ro`, `<->` for Bidirectional and `->` for HostToContainer.
    mounts: &'static str,
    /// A host's `/var/lib` is at `/at/_var_lib`.
    script: &'static str,
}

const fn privileged(name: &'static str, mounts: &'static str, script: &'static str) -> AddOn {
    AddOn { name, is_privileged: true, mounts, script }
}

/// It has only NET_ADMIN and NET_RAW beyond the usual, and so cannot load a module itself.
const fn confined(name: &'static str, mounts: &'static str, script: &'static str) -> AddOn {
    AddOn { name, is_privileged: false, mounts, script }
}

const ADD_ONS: &[AddOn] = &[
    privileged(
        "cilium",
        "/var/run/cilium DC, /var/run/netns DC ->, /sys/fs/bpf DC <->, /run/cilium/cgroupv2 DC ->, /opt/cni/bin DC, \
         /etc/cni/net.d DC, /proc D, /proc/sys/net D, /proc/sys/kernel D, /lib/modules ro, /run/xtables.lock FC",
        "cp /bin/busybox /at/_opt_cni_bin; \
         nsenter -t 1 -m /opt/cni/bin/busybox mount -t cgroup2 none /run/cilium/cgroupv2; \
         test -e /at/_run_cilium_cgroupv2/cgroup.procs; host umount /run/cilium/cgroupv2; \
         host modprobe -a geneve cls_bpf sch_ingress ip_set_hash_ip xt_set xt_socket",
    ),
    privileged(
        "calico",
        "/var/run/calico DC <->, /var/lib/calico DC, /sys/fs DC <->, /opt/cni/bin DC, /var/run/nodeagent DC, \
         /sys/fs/bpf D, /run/xtables.lock FC, /lib/modules, /proc, /sys/kernel/security, /etc/cni/net.d, \
         /var/log/calico/cni, /var/lib/cni/networks, /var/lib/kubelet D <->, /var/lib/kubelet/plugins_registry D, \
         /var/run, /etc/calico, /usr/libexec/kubernetes/kubelet-plugins/volume/exec/nodeagent~uds DC",
        "cp /bin/busybox /at/*nodeagent~uds; test -e /at/_sys_kernel_security/lsm; \
         host modprobe -a ipt_rpfilter xt_bpf",
    ),
    confined(
        "flannel",
        "/run/flannel, /opt/cni/bin, /etc/cni/net.d, /run/xtables.lock FC",
        "test -e /proc/sys/net/bridge/bridge-nf-call-iptables; cd /at/_opt_cni_bin; ls bridge host-local portmap; \
         ip link add flannel.1 type vxlan || true; test -e /sys/module/vxlan",
    ),
    privileged(
        "multus",
        "/etc/cni/net.d, /opt/cni/bin <->, / ->, /run, /run/netns ->, /run/k8s.cni.cncf.io, /var/lib/cni/multus, \
         /var/lib/kubelet ->, /etc/cni/multus/net.d",
        "for plugin in macvlan ipvlan vlan host-device static dhcp tuning sbr; do \
         CNI_COMMAND=VERSION chroot /at/_ /opt/cni/bin/$plugin < /dev/null | grep supportedVersions; done",
    ),
    privileged("kube-vip", "", "host modprobe -a ip_vs ip_vs_rr; test -e /proc/net/ip_vs"),
    confined("metallb", "", "ip link add red type vrf || true; test -e /sys/module/vrf"),
    privileged(
        "istio-cni",
        "/opt/cni/bin, /etc/cni/net.d, /var/run/istio-cni, /proc D ro, /var/run/ztunnel DC, /var/run/netns DC ->",
        "printf '%s\\n' '*nat' '-A OUTPUT -p tcp -m owner --uid-owner 1337 -j REDIRECT --to-ports 15001' COMMIT \
         '*mangle' '-A PREROUTING -p tcp -j TPROXY --on-port 15006 --tproxy-mark 1' \
         '-A OUTPUT -m connmark --mark 1 -j CONNMARK --restore-mark' COMMIT '*raw' '-A OUTPUT -j CT --zone 1' COMMIT | \
         unshare -n sh -c 'nsenter -t 1 -m /usr/sbin/iptables-nft-restore && \
         nsenter -t 1 -m /usr/sbin/iptables-save' | \
         grep 'uid-owner 1337 -j REDIRECT'",
    ),
    privileged("tailscale", "/dev/net/tun C", "true <> /at/_dev_net_tun; test -e /sys/module/tun"),
    privileged(
        "longhorn",
        "/boot ro, /dev, /proc, /etc, /var/lib/longhorn <->, /, /sys, /lib/modules",
        "grep CONFIG_ISCSI_TCP=m /at/_boot/config-$(uname -r); cp /bin/busybox /at/_var_lib_longhorn; \
         /at/_var_lib_longhorn/busybox true; \
         nsenter -t $(pidof iscsid | cut -d' ' -f1) -m -n /usr/bin/iscsiadm --version; \
         host env A=b /usr/bin/fstrim --dry-run --verbose /var | grep /var",
    ),
    privileged(
        "rook-ceph",
        "/dev, /sys, /run/mount, /lib/modules, /etc/selinux, /var/lib/kubelet/plugins <->, /var/lib/kubelet/pods <->, \
         /var/lib/rook, /run/udev, / ro",
        "record() { cat /at/_run_udev/data/b$(cat /sys/class/block/$(basename $(readlink /at/_dev/disk/$1))/dev); }; \
         record by-id/virtio-RAW | grep -x E:ID_SERIAL_SHORT=RAW; \
         record by-id/virtio-DISK-1-part6 | grep -x E:ID_FS_TYPE=ext4; nsenter -t 1 -m /sbin/lvm version",
    ),
    privileged(
        "topolvm",
        "/dev D, /var/lib/kubelet/plugins_registry D, /run/topolvm DC, /var/lib/kubelet/pods DC <->, \
         /var/lib/kubelet/plugins/kubernetes.io/csi DC <->",
        "nsenter -t 1 -m -u -i -n -p /sbin/lvm vgs --reportformat json | grep report; host thin_check -V",
    ),
    privileged(
        "openebs-lvm",
        "/dev D, /var/lib/kubelet D <->, /var/lib/kubelet/plugins_registry DC, /var/lib/kubelet/plugins/lvm-localpv DC",
        "test -e /sys/module/dm_snapshot",
    ),
    confined(
        "local-path",
        "/opt/local-path-provisioner DC, /home, /media, /mnt/data, /root, /srv/data, /usr/local/bin",
        "for folder in /at/*; do echo kept > $folder/note; done; grep '/at/_mnt_data ext4' /proc/mounts",
    ),
    privileged(
        "democratic-csi",
        "/ D <->, /var/lib/kubelet D <->, /dev D, /sys D, /var/lib/iscsi <->, /run/udev, /lib/modules, \
         /etc/iscsi D <->, /etc/localtime ro",
        "head -c 4 /at/_etc_localtime | grep TZif; \
         chroot /at/_ /usr/bin/env -i PATH=/usr/sbin:/usr/bin iscsiadm --version",
    ),
    privileged(
        "kubevirt",
        "/var/run/kubevirt <->, /var/run/kubevirt-private, /var/lib/kubelet ->, /var/lib/kubelet/pods, \
         /var/lib/kubevirt-node-labeller",
        "for node in kvm net/tun vhost-net; do true <> /proc/1/root/dev/$node; \
         test $(stat -c %a /proc/1/root/dev/$node) = 666; done; test -e /sys/module/vhost_net; host modprobe vfio-pci",
    ),
    confined(
        "node-feature-discovery",
        "/boot ro, /etc/os-release ro, /sys ro, /usr/lib ro, /lib ro, /usr/src ro, /proc/swaps ro, \
         /etc/kubernetes/node-feature-discovery/features.d ro",
        "grep CONFIG_NO_HZ /at/_boot/config-$(uname -r); test -s /at/_lib/modules/$(uname -r)/modules.builtin",
    ),
    confined(
        "node-exporter",
        "/proc ro, /sys ro, / ro ->",
        "grep -r ID_FS_UUID= /at/_/run/udev/data; grep -x 4194304 /at/_proc/sys/kernel/pid_max",
    ),
    confined(
        "fluent-bit",
        "/var/log, /var/lib/docker/containers, /etc/machine-id F ro, /var/lib ro, /var/lib/vector",
        "grep -E '^[0-9a-f]{32}$' /at/_etc_machine-id; grep -r 'probe is serving' /at/_var_log/pods/default_probe_*",
    ),
    privileged(
        "falco",
        "/boot ro, /lib/modules, /usr ro, /etc ro, /dev ro, /proc, /sys/module, /sys/kernel, /run/docker.sock, \
         /run/containerd/containerd.sock",
        "test -s /at/_sys_kernel/btf/vmlinux; cat /at/_sys_kernel/tracing/events/sched/sched_process_exit/id",
    ),
    privileged(
        "tetragon",
        "/var/run/cilium DC, /var/run/tetragon DC, /var/log/tetragon DC, /sys/fs/bpf DC <->, /proc D",
        "grep -w bpf /proc/1/root/sys/kernel/security/lsm",
    ),
    confined(
        "kube-bench",
        "/var/lib/kubelet ro, /etc/systemd ro, /lib/systemd ro, /srv/kubernetes ro, /etc/kubernetes ro, /usr/bin ro",
        "test -s /at/_etc_kubernetes/kubelet.json",
    ),
];

fn pod(add_on: &AddOn) -> Value {
    let (mut volumes, mut mounts, mut script) = (Vec::new(), Vec::new(), String::new());
    for (index, entry) in add_on.mounts.split(", ").filter(|entry| !entry.is_empty()).enumerate() {
        let words: Vec<&str> = entry.split(' ').collect();
        let (path, name) = (words[0], format!("v{index}"));
        let place = format!("/at/{}", path.replace('/', "_"));
        let mut volume = json!({ "name": name, "hostPath": { "path": path } });
        let mut mount = json!({ "name": name, "mountPath": place });
        for word in &words[1..] {
            match *word {
                "D" => volume["hostPath"]["type"] = json!("Directory"),
                "DC" => volume["hostPath"]["type"] = json!("DirectoryOrCreate"),
                "F" => volume["hostPath"]["type"] = json!("File"),
                "FC" => volume["hostPath"]["type"] = json!("FileOrCreate"),
                "C" => volume["hostPath"]["type"] = json!("CharDevice"),
                "ro" => mount["readOnly"] = json!(true),
                "->" => mount["mountPropagation"] = json!("HostToContainer"),
                "<->" => mount["mountPropagation"] = json!("Bidirectional"),
                other => panic!("{}: {other:?} means nothing", add_on.name),
            }
        }
        // No folder can be made in these two.
        if words.contains(&"<->") && !["/", "/sys/fs"].contains(&path) {
            let (mark, folder) = (format!("{}-{index}", add_on.name), format!("{place}/{}", add_on.name));
            script += &format!("mkdir {folder}; mount -t tmpfs {mark} {folder}; grep '^{mark} ' /proc/1/mounts; ");
            script += &format!("umount {folder}; rmdir {folder}; ");
        }
        volumes.push(volume);
        mounts.push(mount);
    }
    let mut pod = job(add_on.name, &(script + add_on.script));
    let spec = &mut pod["spec"];
    (spec["hostNetwork"], spec["hostPID"], spec["volumes"]) = (json!(true), json!(true), json!(volumes));
    spec["containers"][0]["volumeMounts"] = json!(mounts);
    spec["containers"][0]["securityContext"] =
        json!({ "privileged": add_on.is_privileged, "capabilities": { "add": ["NET_ADMIN", "NET_RAW"] } });
    pod
}

pub fn contracts(site: &Site, _: &Host) -> Result<()> {
    run_jobs(site, &ADD_ONS.iter().map(pod).collect::<Vec<Value>>())
}

/// Spegel empties the usual folder of mirrors and writes its own, and Istio chains its plugin onto the built-in ones.
/// Both outlast a new config, and so do the site's mirrors.
pub fn mirrors(site: &Site, host: &Host) -> Result<()> {
    let list = "/host/etc/cni/net.d/10-billet.conflist";
    let mut chained: Value = serde_json::from_str(&site.exec("probe", &format!("cat {list}"))?)?;
    chained["plugins"].as_array_mut().expect("a list has plugins").push(json!({ "type": "tuning" }));
    let spegel = format!(
        "cd /host/etc/containerd; rm -rf certs.d; mkdir -p certs.d/_default; \
         echo '[host.\"http://registry.{DOMAIN}:5000\"]' > certs.d/_default/hosts.toml"
    );
    site.exec("probe", &format!("{spegel}; echo '{chained}' > {list}"))?;

    site.host_config("more", json!({}), "registries.'more.test'.mirrors = ['http://192.0.2.1:5000']")?;
    site.eventually("probe", "test -e /host/etc/containerd/billet.d/more.test/hosts.toml")?;
    let from = |registry: &str| {
        let mut pod = job(&registry.replace('.', "-"), "true");
        pod["spec"]["containers"][0]["image"] = json!(format!("{registry}/busybox:1"));
        pod
    };
    run_jobs(site, &["more.test", "elsewhere.test"].map(from))?;
    site.exec("probe", &format!("grep tuning {list}"))?;
    site.run(&pods::web("chained"))?;
    site.kubectl(&["delete", "pod", "chained", "--wait=false"])?;
    host.untroubled()
}
