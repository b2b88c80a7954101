//! Pod networks: the built-in one across hosts, and a cluster's own.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use billet_qemu::network::BRIDGE;
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, wait_for};
use serde_json::{Value, json};

use crate::support::{Host, Kit, Site, get, pods};

fn pod_ips(pod: &Value) -> Result<[IpAddr; 2]> {
    let ip = |index: usize| {
        anyhow::Ok(pod["status"]["podIPs"][index]["ip"].as_str().context("the pod lacks a family")?.parse()?)
    };
    Ok([ip(0)?, ip(1)?])
}

/// Pods reach each other on both families under their own addresses. The lab learns one node's range from its RAs.
pub fn two_nodes(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::start(kit, lab)?;
    std::fs::write(format!("/proc/sys/net/ipv6/conf/{BRIDGE}/accept_ra_rt_info_max_plen"), "64")?;
    // With no pod ranges in the config, only the Nodes say which traffic is not to be masqueraded.
    site.name_only_the_server();
    let join = |number: u8, config: &str, pod: &str| {
        let host = Host::join(&site, &Machine { memory_mib: 768, ..site.machine(number, config)? })?;
        let mut web = pods::web(pod);
        web["spec"]["nodeName"] = json!(host.name);
        anyhow::Ok((pod_ips(&site.run(&web)?)?, host))
    };
    let ((a, first), (b, second)) = (join(1, "[pods]\nannounce = true", "a")?, join(2, "", "b")?);

    for (client, sources, server, targets) in [("a", a, "b", b), ("b", b, "a", a)] {
        for (source, target) in sources.into_iter().zip(targets) {
            assert_eq!(
                site.eventually(
                    client,
                    &format!("timeout 5 wget -qO- http://{}", SocketAddr::new(target, pods::PORT))
                )?,
                server
            );
            let seen = site.exec(server, "netstat -tn")?;
            assert!(seen.contains(&format!("{source}:")), "{source} is not in {seen}");
        }
    }
    assert_eq!(
        wait_for("the announced route", 90, || Ok(get(&format!("http://[{}]:{}", a[1], pods::PORT)).ok()))?,
        "a\n"
    );
    assert!(!billet_qemu::network::ip("-6 route")?.contains("default"), "a node must not become a gateway");
    second.untroubled()?;

    let mut probe = pods::probe("probe");
    probe["spec"]["nodeName"] = json!(first.name);
    site.run(&probe)?;
    let count = "(ip route; ip -6 route) | grep -c 'via .* metric 500' || true";
    assert_eq!(site.exec("probe", count)?, "2");
    let Host { name, vm, .. } = second;
    drop(vm);
    site.kubectl(&["delete", "node", &name])?;
    site.eventually("probe", &format!("({count}) | grep -x 0"))?;
    first.untroubled()
}

/// The Node is made anew with other ranges, as after etcd was restored, and a pod outlives the old one.
pub fn new_ranges(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let host = Host::join(&site, &site.machine(1, "")?)?;
    site.apply(&pods::critical_probe())?;
    let old = pod_ips(&site.run(&pods::web("web"))?)?;
    site.running("probe")?;

    let (before, ranges) = (site.get("node", &host.name)?, ["10.244.9.0/24", "fd00:10:244:9::/64"]);
    let metadata = json!({ "name": host.name, "labels": before["metadata"]["labels"] });
    let node = json!({ "apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": { "podCIDRs": ranges } });
    site.kubectl(&["replace", "--force", "-f", &site.lab.write("node.json", node.to_string())?])?;
    let moved = || Ok(pod_ips(&site.get("pod", "web")?).ok().filter(|ips| *ips != old));
    let new = wait_for("the pod's new addresses", 180, moved)?;
    assert_eq!(new.map(|ip| ip.to_string()), ["10.244.9.2", "fd00:10:244:9::2"]);
    for ip in new {
        let fetch = format!("timeout 5 wget -qO- http://{}", SocketAddr::new(ip, pods::PORT));
        assert_eq!(site.eventually("probe", &fetch)?, "web");
    }
    let held = site.exec("probe", "ip -o address show cni0 | awk '/global/ { print $4 }'")?;
    assert_eq!((held.as_str(), site.restarts("probe")?), ("10.244.9.1/24\nfd00:10:244:9::1/64", json!(0)));
    Ok(())
}

/// The cluster brings its own plugin and Service routing: a pod installs them, as such a DaemonSet would.
pub fn own_plugin(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::start(kit, lab)?;
    site.config = site.config.replace("kube_proxy = true", "kube_proxy = false").replace("\"builtin\"", "\"none\"");
    let mut host = Host::boot(lab, &site.machine(1, "")?)?;
    host.approve(&site)?;
    let mut installer = pods::probe("installer");
    installer["spec"]["tolerations"] = json!([{ "operator": "Exists" }]);
    site.run(&installer)?;
    assert!(site.get("node", &host.name)?["spec"]["taints"].to_string().contains("not-ready"));
    assert_eq!(
        (site.pids("installer", "/usr/bin/kube-proxy")?, site.exec("installer", "ls /host/etc/cni/net.d")?),
        (vec![], String::new())
    );

    // What such plugins look for, and a module that the kernel asks for on the pod's behalf.
    let script = "cd /host; ls opt/cni/bin/loopback lib/modules/$(uname -r)/modules.dep; grep -q '/host/sys/fs/bpf .* - bpf ' /proc/self/mountinfo";
    site.exec(
        "installer",
        &format!(
            "set -e; {script}; test ! -e /sys/module/dummy; ip link add theirs type dummy; test -e /sys/module/dummy"
        ),
    )?;

    let plugin =
        json!({ "type": "theirs", "bridge": "their0", "ipam": { "type": "host-local", "subnet": "10.244.77.0/24" } });
    let list = json!({ "cniVersion": "1.0.0", "name": "theirs", "plugins": [plugin] });
    site.exec(
        "installer",
        &format!("cd /host; cp opt/cni/bin/bridge opt/cni/bin/theirs; echo '{list}' > etc/cni/net.d/theirs.conflist"),
    )?;
    host.ready(&site)?;
    assert!(site.run(&pods::web("web"))?["status"]["podIP"].to_string().contains("10.244.77."));
    host.untroubled()
}

/// A plugin whose file sorts after the built-in one's is installed in a running cluster, and is waited for after a reboot.
pub fn later_plugin(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let host = Host::join(&site, &site.machine(1, "")?)?;
    site.apply(&pods::critical_probe())?;
    site.run(&pods::web("web"))?;
    let plugin =
        json!({ "type": "bridge", "bridge": "their0", "ipam": { "type": "host-local", "subnet": "10.244.77.0/24" } });
    let list = json!({ "cniVersion": "1.0.0", "name": "theirs", "plugins": [plugin] });
    site.eventually("probe", &format!("echo '{list}' > /host/etc/cni/net.d/10-flannel.conflist"))?;
    let has_moved = || Ok(site.get("pod", "web")?["status"]["podIP"].to_string().contains("10.244.77.").then_some(()));
    wait_for("the pod to be on the new network", 180, has_moved)?;
    site.eventually("probe", "grep '\"ClusterCIDR\"' /host/etc/kubernetes/kube-proxy.json")?;
    host.untroubled()?;

    host.vm.reset()?;
    host.vm.expect("pod network: left to the plugin of 10-flannel.conflist")?;
    host.vm.expect("phase kubelet")?;
    assert_eq!(site.eventually("probe", "ls /host/etc/cni/net.d")?, "");
    Ok(())
}
