//! The main job: from an image to a Ready node, and what must not get in the way or get through.

use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use billet_disk::esp::{self, Esp};
use billet_disk::layout::Part;
use billet_qemu::control_plane::BALANCER;
use billet_qemu::network::{IPV4, IPV6};
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, output, wait_for};
use billet_wire::Request;
use serde_json::{Value, json};

use crate::support::{Host, Kit, Simulated, Site, get, pods, reach, refused};

fn families(ips: &[IpAddr]) -> Vec<u8> {
    ips.iter().map(|ip| if ip.is_ipv4() { 4 } else { 6 }).collect()
}

fn addresses(list: &Value) -> Vec<IpAddr> {
    list.as_array()
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.get("ip").unwrap_or(entry).as_str()?.parse().ok())
        .collect()
}

pub fn join(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let machine = site.machine(1, "")?;
    let mut host = Host::boot(lab, &machine)?;

    // Until a person approves, the host is only a record: at the server, and over HTTP.
    let entry = host.listed(&site)?;
    assert_eq!((&entry["state"], &entry["facts"]["serial"]), (&json!("pending"), &json!("LAB-1")));
    assert_eq!(entry["facts"]["nics"][0]["mac"], machine.mac(0));
    assert_eq!(entry["facts"]["disks"][0]["serial"], "DISK-1");
    let record = lab
        .write("host.yaml", get(&format!("http://{}:7480/host.yaml", entry["source"].as_str().unwrap_or_default()))?)?;
    site.billet(&["host", "verify", &record, "--fingerprint", &host.fingerprint])?;
    assert_eq!(site.kubectl(&["get", "nodes,csr", "-o", "name"])?, "");

    host.approve(&site)?;
    let node = host.ready(&site)?;
    let ips = Host::ips(&node);
    assert_eq!(families(&ips), [4, 6]);
    let port = format!("http://{}:7480", ips[0]);
    assert!(!get(&format!("{port}/metrics"))?.contains("version="));
    assert!(!get(&format!("{port}/host.yaml")).is_ok_and(|text| text.contains("LAB-1")));
    let phases: Vec<String> =
        host.vm.console().iter().filter_map(|line| Some(line.text.strip_prefix("billet: phase ")?.into())).collect();
    assert_eq!(phases, ["identity", "network", "awaiting-approval", "enrolled", "kubelet"]);

    // A pod gets both families, and is reached through a Service on each and through a host port.
    let mut web = pods::web("web");
    web["spec"]["containers"][0]["ports"] = json!([{ "containerPort": pods::PORT, "hostPort": 8081 }]);
    site.apply(&web)?;
    site.run(&pods::web("client"))?;
    assert_eq!(families(&addresses(&site.running("web")?["status"]["podIPs"])), [4, 6]);
    site.apply(&json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": { "name": "web" },
        "spec": { "selector": { "app": "web" }, "ipFamilyPolicy": "RequireDualStack", "ports": [{ "port": 80, "targetPort": pods::PORT }] },
    }))?;
    let cluster_ips = addresses(&site.get("service", "web")?["spec"]["clusterIPs"]);
    assert_eq!(families(&cluster_ips), [4, 6]);
    for (cluster_ip, node_ip) in cluster_ips.into_iter().zip(&ips) {
        assert_eq!(
            site.eventually("client", &format!("timeout 5 wget -qO- http://{}", SocketAddr::new(cluster_ip, 80)))?,
            "web"
        );
        assert_eq!(get(&format!("http://{}", SocketAddr::new(*node_ip, 8081)))?, "web\n");
    }
    // The lab has no route back to pods, so this works only through masquerading.
    assert_eq!(site.exec("client", &format!("timeout 20 wget -qO- http://{IPV4}:5000/v2/"))?, "{}");
    // The API server checks kubelet's certificate for this, as it did for each exec.
    assert_eq!(site.kubectl(&["logs", "web"])?, "web is serving\n");

    // `net-policy` shows what policies mean, but not that the image's kernel has the modules for them.
    let pod = SocketAddr::new(addresses(&site.running("web")?["status"]["podIPs"])[0], pods::PORT);
    site.exec("client", &format!("timeout 20 wget -qO- http://{pod}"))?;
    site.apply(&reach::policy("web", json!({ "app": "web" }), "Ingress", json!([])))?;
    site.eventually("client", &format!("! timeout 3 wget -qO- http://{pod}"))?;

    // The cluster has no DNS, so pods get the host's resolvers: one from DHCP and one from RAs.
    assert_eq!(site.exec("client", "cat /etc/resolv.conf")?, format!("nameserver {IPV4}\nnameserver {IPV6}"));
    let dnsmasq = site.dnsmasq.as_ref().context("no dnsmasq")?;
    let renewed = || {
        let log = dnsmasq.log();
        Ok(log.split_once("DHCPACK").and_then(|(_, rest)| Some(rest[..rest.find("DHCPACK")?].to_owned())))
    };
    assert!(!wait_for("the lease to be renewed", 120, renewed)?.contains("DHCPDISCOVER"));
    host.untroubled()
}

pub fn out_of_band(kit: &Kit, lab: &Lab) -> Result<()> {
    // The config is built in, and the server is not even running when the machine first boots.
    let mut site = Site::start(kit, lab)?;
    site.server = None;
    let machine = Machine::flashed(lab, 1, &site.image(Some(&site.config))?)?;
    let first = Host::boot(lab, &machine)?;
    first.vm.expect("the record is on the ESP")?;
    // By now the power button has its driver.
    first.vm.expect("billet: eth0: ")?;
    first.vm.power_off()?;

    let record = lab.write("host.yaml", Esp::open(&machine.open_disk()?)?.read(esp::RECORD)?)?;
    let offline = |arguments: &[&str]| output(site.command(arguments).env("KUBECONFIG", "/dev/null/absent"));
    let verified: Value = serde_json::from_str(&offline(&["host", "verify", &record, "--json"])?)?;
    assert_eq!((&verified["fingerprint"], &verified["facts"]["serial"]), (&json!(first.fingerprint), &json!("LAB-1")));
    let approved = offline(&[
        "host",
        "approve",
        &record,
        "--fingerprint",
        &first.fingerprint,
        "--name",
        "rack-7",
        "--output",
        "yaml",
    ])?;
    assert_eq!(site.hosts()?, [] as [Value; 0]);
    site.kubectl(&["apply", "-f", &lab.write("approved.yaml", approved)?])?;

    site.serve(&[])?;
    let host = Host { name: "rack-7".into(), ..Host::boot(lab, &machine)? };
    assert_eq!(families(&Host::ips(&host.ready(&site)?)), [4, 6]);
    host.untroubled()
}

pub fn reboot(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::start(kit, lab)?;
    let host = Host::join(&site, &site.machine(1, "")?)?;
    let before = host.ready(&site)?;
    site.run(&pods::web("web"))?;

    site.server = None;
    host.vm.reset()?;
    assert_eq!(Host::read_fingerprint(&host.vm)?, host.fingerprint);
    let after = host.ready_after(&site, &before)?;
    assert_eq!(Host::ips(&after), Host::ips(&before));
    assert_eq!(site.kubectl(&["get", "nodes", "-o", "name"])?, format!("node/{}\n", host.name));
    assert!(host.vm.find("awaiting-approval").is_none());
    host.vm.expect("the node runs on until its certificate expires")?;
    assert_eq!(site.eventually("web", "cat /www/index.html")?, "web");
    Ok(())
}

pub fn refuse(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let named = "[node]\nname = 'edge-1'";
    let mut first = Host::boot(lab, &site.machine(1, named)?)?;
    let source = first.listed(&site)?["source"].as_str().unwrap_or_default().to_owned();

    // A wrong fingerprint.
    let rogue = Simulated::new(&site, "rogue")?;
    refused(
        &mut site.command(&["host", "approve", "edge-1", "--fingerprint", &rogue.fingerprint()]),
        "does not match",
    )?;

    // An edited record, given to `billet` and then forced past it with kubectl.
    let edited =
        lab.write("edited.yaml", get(&format!("http://{source}:7480/host.yaml"))?.replace("LAB-1", "LAB-2"))?;
    refused(&mut site.command(&["host", "approve", &edited, "--fingerprint", &first.fingerprint]), "was edited")?;
    assert_eq!(site.kubectl(&["get", "hosts", "-A", "-o", "name"])?, "");
    site.kubectl(&["apply", "-f", &edited])?;
    first.vm.expect("refused: the name edge-1 is held by a Host that does not verify")?;
    assert!(first.vm.find("phase enrolled").is_none());
    site.kubectl(&["delete", "-f", &edited])?;
    first.approve(&site)?;
    let node = first.ready(&site)?;
    drop(first);

    // A second machine that claims the approved name.
    let second = Host::boot(lab, &site.machine(2, named)?)?;
    second.vm.expect("refused: the name edge-1 is already approved for another key")?;
    assert_eq!(second.listed(&site)?["state"], "conflict");
    refused(&mut site.command(&["host", "approve", "edge-1", "--fingerprint", &second.fingerprint]), "another key")?;
    assert!(second.vm.find("phase enrolled").is_none());
    drop(second);

    // A host that asks for what is not its own, before approval and after.
    let (own, other) = (&rogue.statement.name, &"edge-1".parse().map_err(anyhow::Error::msg)?);
    rogue.refused(&Request::client(own)?, "no Host approves this key");
    rogue.approve(&site)?;
    rogue.refused(&Request::client(other)?, "approved only for O=system:nodes, CN=system:node:rogue");
    for (ip, cause) in [
        (IPV4.into(), "is an address of the API server"),
        (BALANCER.parse()?, "is an address of the API server"),
        ("10.96.0.10".parse()?, "is in the service range"),
        (Host::ips(&node)[1], "is an address of the Node edge-1"),
    ] {
        rogue.refused(&Request::serving(own, &[ip])?, cause);
    }
    let log = site.server.as_ref().context("no server")?.log();
    assert_eq!((log.matches("issued edge-1 a client").count(), log.matches("issued rogue").count()), (1, 0));
    rogue.ask(&Request::serving(own, &["192.0.2.77".parse()?])?)?;
    Ok(())
}

/// One changed byte in the root. It is in padding that erofs itself never looks at.
pub fn tampered(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let tampered = site.machine(1, "")?;
    tampered.open_disk()?.write_all_at(b"X", Part::RootA.start() + 512)?;
    let vm = tampered.start(lab)?;
    vm.expect("data block 0 is corrupted")?;
    vm.expect("billet: cannot boot: the root fails verification")?;
    assert!(vm.find("billet: phase").is_none());
    Ok(())
}

pub fn crash(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let host = Host::join(&site, &site.machine(1, "")?)?;
    let node = host.ready(&site)?;
    let container = |pod: Value| {
        let status = &pod["status"]["containerStatuses"][0];
        (status["containerID"].clone(), status["restartCount"].clone())
    };
    let before = container(site.run(&pods::probe("probe"))?);
    let shell = site.pids("probe", "/bin/sh -c mkdir /www")?;
    assert_eq!((shell.len(), &before.1), (1, &json!(0)));

    let kubelet = "/usr/bin/kubelet ";
    for (service, command) in
        [("kubelet", kubelet), ("containerd", "/usr/bin/containerd --config"), ("agent", "/usr/bin/billet-agent node")]
    {
        let (old, kubelet_before) = (site.pids("probe", command)?, site.pids("probe", kubelet)?);
        assert_eq!(old.len(), 1, "{command}");
        host.vm.forget();
        // This exec may die with its victim.
        let _ = site.exec("probe", &format!("kill -9 {}", old[0]));
        host.vm.expect(&format!("billet: {service} was killed by SIGKILL; restarting it"))?;
        wait_for(&format!("a new {service}"), 180, || {
            Ok(site.pids("probe", command).ok().filter(|new| new.len() == 1 && *new != old))
        })?;
        if service == "agent" {
            // The new child takes over what it finds, and restarts nothing.
            host.vm.expect("billet: phase kubelet")?;
            assert_eq!(Host::read_fingerprint(&host.vm)?, host.fingerprint);
            assert_eq!(site.pids("probe", kubelet)?, kubelet_before);
            assert!(site.exec("probe", "cat /host/etc/resolv.conf")?.contains(&IPV6.to_string()));
        }
    }
    // The node still takes new work, and the first pod never noticed.
    site.run(&pods::web("web"))?;
    assert_eq!(Host::ips(&host.ready(&site)?), Host::ips(&node));
    assert_eq!(
        (container(site.running("probe")?), site.pids("probe", "/bin/sh -c mkdir /www; echo probe")?),
        (before, shell)
    );
    Ok(())
}

/// PID 1 replaces a child that lives but does nothing, and the pods stay.
pub fn stuck(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let host = Host::join(&site, &site.machine(1, "")?)?;
    host.ready(&site)?;
    site.run(&pods::probe("probe"))?;
    let kubelet = site.pids("probe", "/usr/bin/kubelet ")?;
    let child = site.pids("probe", "/usr/bin/billet-agent node")?;
    host.vm.forget();
    site.exec("probe", &format!("kill -STOP {}", child[0]))?;
    wait_for("PID 1 to miss the heartbeat", 180, || Ok(host.vm.find("agent has sent no heartbeat")))?;
    host.vm.expect("billet: phase kubelet")?;
    assert_ne!(site.pids("probe", "/usr/bin/billet-agent node")?, child);
    assert_eq!(site.pids("probe", "/usr/bin/kubelet ")?, kubelet);
    Ok(())
}
