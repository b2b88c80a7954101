//! Clusters as kOps lays them out, with a stand-in for its controller.

use std::net::Ipv6Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use billet_qemu::control_plane::{Flavour, KOPS_CLUSTER};
use billet_qemu::network::{self, BRIDGE, DOMAIN, IPV4, IPV6};
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, wait_for};
use serde_json::{Value, json};

use crate::support::kops_controller::{KopsController, let_it_read_nodes};
use crate::support::{Host, Kit, Plan, Site, get, pods, refused, words};

const PLAN: Plan = Plan { flavour: Flavour::Kops, ..Plan::IPV4 };

/// The instance group `nodes`, with kOps's defaults and a few settings of its own.
fn groups(services: &str, dns: &str) -> Value {
    json!({ "nodes": {
        "ClusterName": KOPS_CLUSTER,
        "KubernetesVersion": "1.34.3",
        "Hooks": [null, null],
        "Networking": { "serviceClusterIPRange": services },
        "SysctlParameters": ["net.ipv4.tcp_keepalive_time = 1234"],
        "KubeletConfig": {
            "anonymousAuth": false,
            "cgroupDriver": "systemd",
            "clusterDNS": dns,
            "clusterDomain": "kops.test",
            "eventQPS": 7,
            "featureGates": { "FromALaterRelease": "true" },
            "evictionHard": "memory.available<10Mi,nodefs.available<10%",
            "maxPods": 42,
            "nodeLabels": { "node-role.kubernetes.io/node": "", "example.org/rack": "7" },
            "protectKernelDefaults": true,
            "shutdownGracePeriod": "30s",
        },
        "KubeProxy": { "cpuRequest": "100m", "logLevel": 2, "metricsBindAddress": "0.0.0.0:10299" },
        "containerdConfig": { "registryMirrors": { DOMAIN: [format!("http://registry.{DOMAIN}:5000")] } },
    } })
}

/// Approves a host that has no server to announce itself to, from the record that it serves.
fn approve(site: &Site, host: &mut Host, options: &str) -> Result<()> {
    let record = host.record()?;
    host.name = record.name.to_string();
    let file = site.lab.write("host.yaml", record.to_yaml())?;
    site.billet(&[vec!["host", "approve", &file, "--fingerprint", &host.fingerprint], words(options)].concat())
        .map(drop)
}

/// A host with a slow clock meets each of the controller's refusals, joins, and boots again without it.
pub fn bootstrap(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::bare(kit, lab, &PLAN)?;
    let mut settings = groups("10.96.0.0/12", "10.96.0.10");
    settings["nodes"]["KubeletConfig"]["taints"] = json!(["lab.test/own=kops:PreferNoSchedule"]);
    let controller = KopsController::start(&mut site, json!({}))?;
    site.billet(&["install"])?;
    refused(&mut site.command(&words("config init --kops other.k8s.local")), &format!("is called {KOPS_CLUSTER}"))?;
    // The registry and the cluster's DNS are known only to kOps.
    site.config = site.billet(&words(&format!("config init --kops {KOPS_CLUSTER} --kops-address {IPV4}")))?;
    assert!(!site.config.contains("[enrol]"));
    let mut machine = site.machine(1, &format!("[time]\nservers = ['{IPV4}']"))?;
    machine.extra = ["-rtc", "base=2020-01-01T00:00:00"].map(String::from).into();

    let mut host = Host::boot(lab, &machine)?;
    host.vm.expect("going by kops-controller")?;
    assert!(host.vm.expect("kops: no answer from")?.text.contains("`billet install --kops`"));
    site.billet(&["install", "--kops"])?;
    assert!(host.vm.expect("kops: 403: waiting for a Host named")?.text.contains("the clock is right"));
    let _chrony = site.chrony()?;
    approve(&site, &mut host, "--instance-group nodes")?;
    host.vm.expect("kops: PROBLEM: 500: it says \"internal error\"")?;
    site.apply(&json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": host.name } }))?;
    let ready = json!({ "status": { "conditions": [{ "type": "Ready", "status": "True" }] } }).to_string();
    site.kubectl(&["patch", "node", &host.name, "--subresource=status", "-p", &ready])?;
    let_it_read_nodes(&site)?;
    host.vm.expect(&format!("kops: 409: the Node {} is Ready", host.name))?;
    site.kubectl(&["delete", "node", &host.name])?;
    host.vm.expect("kops: PROBLEM: 400: it says \"failed to build node config\"")?;
    host.vm.expect(&format!("clock: following {IPV4}"))?;
    controller.settings().ahead = Duration::from_secs(1500);
    host.vm.expect(&format!("clock: PROBLEM: ignoring {IPV4}, whose time is 25 min behind the server's"))?;
    controller.settings().ahead = Duration::ZERO;
    controller.settings().groups = settings;

    let node = host.ready(&site)?;
    host.vm.expect("left out of kOps's config: kubelet.featureGates.FromALaterRelease")?;
    assert_eq!(
        (&node["status"]["capacity"]["pods"], &node["metadata"]["labels"]["example.org/rack"]),
        (&json!("42"), &json!("7"))
    );
    assert_eq!(node["spec"]["taints"][0]["value"], "kops");
    site.run(&pods::probe("probe"))?;
    site.serves("probe", "web", 80)?;
    let resolver = site.exec("web", "cat /etc/resolv.conf")?;
    assert!(resolver.contains("10.96.0.10") && resolver.contains("svc.kops.test"), "{resolver}");
    assert_eq!(site.exec("probe", "cat /proc/sys/net/ipv4/tcp_keepalive_time")?, "1234");
    assert!(site.exec("probe", "cat /host/etc/hosts")?.contains(&format!("{IPV4} api.internal.{KOPS_CLUSTER}")));
    assert!(get(&format!("http://{}:10299/metrics", Host::ips(&node)[0]))?.contains("kubeproxy_sync"));

    // After a quick reboot the Node is still Ready, so the controller gives nothing.
    let name = host.name.clone();
    drop(host);
    let host = Host::wake(&site, &machine, &name)?;
    host.vm.expect("kops: 409: the Node is still Ready")?;
    assert_eq!(
        (&site.get("node", &name)?["status"]["capacity"]["pods"], controller.settings().issued),
        (&json!("42"), 1)
    );
    assert_eq!(site.hosts()?[0]["state"], "approved");
    Ok(())
}

/// kops-controller renews only for a Node that is not Ready. The host sees to that, and its pods run on.
pub fn renew(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::bare(kit, lab, &PLAN)?;
    let controller = KopsController::start(&mut site, groups("10.96.0.0/12", "10.96.0.10"))?;
    controller.settings().lifetime = Duration::from_secs(150);
    site.billet(&["install", "--kops"])?;
    let_it_read_nodes(&site)?;
    site.config = site.kops_config(&[])?;
    let mut host = Host::boot(lab, &site.machine(1, "")?)?;
    approve(&site, &mut host, "--instance-group nodes")?;
    host.ready(&site)?;
    controller.settings().lifetime = Duration::from_secs(86_400);
    // As at a closed site, it can no longer build a node config.
    controller.settings().can_build_config = false;
    site.run(&pods::probe("probe"))?;

    host.vm.expect("kops: 409: renewing; kubelet is stopped")?;
    wait_for("the renewal", 180, || Ok((controller.settings().issued == 2).then_some(())))?;
    drop(controller);
    host.ready(&site)?;
    site.serves("probe", "web", 80)?;
    assert_eq!(site.restarts("probe")?, 0);
    host.untroubled()
}

/// The manual's config for a machine in kOps's IPv6 layout, with this letter in its range.
fn ipv6_recipe(letter: &str) -> Result<String> {
    let (_, section) = include_str!("../../../../docs/kops.md").split_once("## IPv6").context("no such section")?;
    let recipe = section.split("```").find_map(|block| block.strip_prefix("toml")).context("it has no config")?;
    Ok(recipe.replace("version = 1", "").replace(":a::", &format!(":{letter}::")))
}

/// kOps's bare-metal IPv6 layout, by the manual's steps and with no IPv4. Nothing can answer a host before it announces
/// its /96. One joins through kOps alone and is off for a while. The other has `billet serve` too, and a slow
/// controller.
pub fn ipv6(kit: &Kit, lab: &Lab) -> Result<()> {
    const PREFIX: &str = "fd00:10:123:45";
    let mut site = Site::bare(kit, lab, &Plan { pods: "", services: "fd00:10:96::/108", dnsmasq: &[], ..PLAN })?;
    network::ip(&format!("address add {PREFIX}::/96 dev {BRIDGE} nodad"))?;
    std::fs::write(format!("/proc/sys/net/ipv6/conf/{BRIDGE}/accept_ra_rt_info_max_plen"), "96")?;
    let mut settings = groups("fd00:10:96::/108", "fd00:10:96::a");
    settings["nodes"]["KubeletConfig"]["taints"] = json!(["lab.test/own=kops:PreferNoSchedule"]);
    let controller = KopsController::start(&mut site, settings)?;
    controller.settings().ipam = true;
    site.billet(&["install", "--kops"])?;
    let_it_read_nodes(&site)?;
    let kubeconfig = site.cluster.kubeconfig_for("operator", "system:masters", (IPV6, 443).into())?;

    let mut joined = Vec::new();
    let mut issued = 0;
    for (number, name, has_server) in [(1, "a", false), (2, "b", true)] {
        let mut options = format!("--kubeconfig {kubeconfig}");
        if has_server {
            site.serve(&[])?;
            issued = controller.settings().issued;
            options += &format!(" --server https://[{IPV6}]:7443");
            // Longer than the server keeps an idle connection.
            controller.settings().delay = Duration::from_secs(25);
        }
        site.config = site.kops_config(&words(&options))?;
        assert!(site.config.contains(&format!("addresses = [\"{IPV6}\"]")), "{}", site.config);
        let own = format!("[node]\nname = '{name}'\n[network]\ndns = ['{IPV6}']\n{}", ipv6_recipe(name)?);
        let whole = lab.write("whole.toml", format!("{}\n{own}", site.config))?;
        let checked: Value = serde_json::from_str(&site.billet(&["config", "check", &whole, "--json"])?)?;
        assert_eq!(checked["warnings"], json!([]));

        let machine = Machine { memory_mib: 768, ..site.machine(number, &own)? };
        let mut host = Host::boot(lab, &machine)?;
        approve(&site, &mut host, &format!("--instance-group nodes --pod-cidr {PREFIX}:{name}::/96"))?;
        let node = host.ready(&site)?;
        assert_eq!(Host::listed_ips(&node), format!("{PREFIX}:{name}::"));
        assert_eq!(node["spec"]["podCIDRs"], json!([format!("{PREFIX}:{name}::/96")]));
        assert_eq!(node["spec"]["taints"][0]["value"], "kops");
        assert_eq!(node["metadata"]["labels"]["example.org/rack"], "7");
        assert_eq!(node["status"]["capacity"]["pods"], "42");
        let port = format!("http://[{PREFIX}:{name}::]:7480");
        assert!(!get(&format!("{port}/metrics"))?.contains("version="));
        assert!(!get(&format!("{port}/host.yaml")).is_ok_and(|text| text.contains("kind: Host")));

        if has_server {
            assert_eq!(node["metadata"]["labels"]["kops.k8s.io/instancegroup"], "nodes");
        } else {
            host.untroubled()?;
            drop(host);
            // The route ends five minutes after its last announcement.
            network::ip(&format!("-6 route delete {PREFIX}:{name}::/96"))?;
            host = Host::wake(&site, &machine, name)?;
        }

        let mut web = pods::web(name);
        web["spec"]["nodeName"] = json!(name);
        let pod = site.run(&web)?;
        let ip = pod["status"]["podIP"].as_str().context("the pod has no address")?.to_owned();
        assert!(ip.starts_with(&format!("{PREFIX}:{name}:")) && pod["status"]["podIPs"][1].is_null(), "{ip}");
        joined.push((host, ip));
    }
    assert_eq!(controller.settings().issued, issued, "`billet serve` gives the credentials of a host that has it");

    for ((client, source), (server, target)) in [(&joined[0], &joined[1]), (&joined[1], &joined[0])] {
        let fetch = format!("timeout 5 wget -qO- http://[{target}]:{}", pods::PORT);
        assert_eq!(site.eventually(&client.name, &fetch)?, server.name);
        // The kernel lists a peer's address in little-endian words.
        let octets = source.parse::<Ipv6Addr>()?.octets();
        let peer: String =
            octets.chunks(4).flat_map(|word| word.iter().rev()).map(|byte| format!("{byte:02X}")).collect();
        site.exec(&client.name, &format!("(sleep 50 | nc {target} {}) > /dev/null 2>&1 &", pods::PORT))?;
        site.eventually(&server.name, &format!("grep {peer} /proc/net/tcp6")).context("the address was rewritten")?;
    }
    joined.iter().try_for_each(|(host, _)| host.untroubled())
}
