//! One cluster in two shops and a data centre.

use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use billet_qemu::Lab;
use billet_qemu::control_plane::POD_RANGES;
use billet_qemu::network::{self, IPV4};
use billet_qemu::vm::Machine;
use serde_json::json;

use crate::support::reach::{self, Echo, SCTP, SERVICES, address, call, list, policy};
use crate::support::tunnels::{MESH, declare_vpn, peer};
use crate::support::{Host, Kit, Site, sites};

/// The API server is outside the mesh, as kubeadm's is. The shops have the same private range, and no IPv6.
pub fn shops(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let boot = |number: u8, name: &str, more: &str| {
        let machine = site.machine(number, &format!("[node]\nname = '{name}'\n{MESH}{more}"))?;
        Host::boot(lab, &Machine { memory_mib: 768, ..machine })
    };
    let mut hosts = vec![boot(1, "hub", "[firewall]\nclosed = true")?];
    let mut routers = Vec::new();
    for (number, name) in [(2, "east"), (3, "west")] {
        hosts.push(boot(number, name, &sites::config())?);
        routers.push(sites::router(&site, number, 10 + number, "masquerade random")?);
    }
    for host in &mut hosts {
        host.approve(&site)?;
    }
    let [hub, east, west] = &hosts[..] else { unreachable!() };
    let mut pods = Vec::new();
    for host in &hosts {
        site.node_when(&host.name, "to be in the mesh", |node| Host::listed_ips(node).starts_with("10.244."))?;
        pods.push(reach::pod(&site, host, &host.name, json!({ "site": host.name }), "")?);
        host.vm.forget();
    }
    site.apply(&list(&pods))?;

    // The manual's one step.
    let addresses = site.json(&["status", "hub"])?["addresses"].take();
    let gateway = addresses[0].as_str().context("the hub has no address")?;
    network::ip(&format!("route add {} via {gateway}", POD_RANGES.split(',').next().unwrap_or_default()))?;
    let pods = pods.iter().map(|pod| Echo::of(&site, pod)).collect::<Result<Vec<Echo>>>()?;
    peer(&site, east, "west", "through hub")?;
    talk(&site, &pods[1], &pods[2])?;
    ensure!(
        site.kubectl(&["get", "--raw", "/api/v1/nodes/west/proxy/metrics/resource"])?.contains("node_cpu"),
        "no metrics"
    );
    site.kubectl(&["logs", "west"])?;
    let mut forward = site.cluster.kubectl();
    forward.args(["port-forward", "west", "8080:80"]);
    let _forward = site.until_it_says("port-forward", forward, "Forwarding from")?;
    let (mut stream, mut echo) = (TcpStream::connect("127.0.0.1:8080")?, [0; 2]);
    stream.set_read_timeout(Some(Duration::from_secs(60)))?;
    stream.write_all(b"hi").and_then(|()| stream.read_exact(&mut echo))?;
    assert_eq!(&echo, b"hi");

    // Both routers now keep a sender's port, and get new public addresses.
    for (router, [old, new]) in routers.iter().zip([[12, 22], [13, 23]]) {
        sites::set_nat(&site, router, "masquerade")?;
        router.ip(&format!("address delete 192.0.2.{old}/24 dev eth0"))?;
        router.ip(&format!("address add 192.0.2.{new}/24 dev eth0"))?;
    }
    assert_eq!(peer(&site, east, "west", "direct")?["endpoint"], "192.0.2.23:51820");
    talk(&site, &pods[1], &pods[2])?;

    let from_east = json!([{ "from": [{ "podSelector": { "matchLabels": { "site": "east" } } }], "ports": [{ "protocol": "SCTP", "port": SCTP.1 }] }]);
    let calls = |sctp: bool, tcp: bool| -> Vec<(String, bool)> {
        pods[2]
            .ips
            .iter()
            .flat_map(|ip| [(call(SCTP, &address(*ip), ""), sctp), (call(SERVICES[0], &address(*ip), ""), tcp)])
            .collect()
    };
    pods[0].finds(&site, &calls(true, true))?;
    site.apply(&policy("west", json!({ "site": "west" }), "Ingress", from_east))?;
    pods[0].finds(&site, &calls(false, false))?;
    pods[1].finds(&site, &calls(true, false))?;

    // A machine in the shop calls under the address of the pod that is admitted there.
    routers[1].ip(&format!("address add {}/32 dev lo", pods[1].ips[0]))?;
    routers[1].ip(&format!("route add {} via 192.168.1.10", pods[2].ips[0]))?;
    let to_udp = json!([{ "from": [{ "podSelector": { "matchLabels": { "site": "east" } } }], "ports": [{ "protocol": "UDP" }] }]);
    site.apply(&policy("udp", json!({ "site": "west" }), "Ingress", to_udp))?;
    pods[1].finds(&site, &[(call(SERVICES[3], &address(pods[2].ips[0]), ""), true)])?;
    let unclaimed = || pods[2].exec(&site, "awk '/^Udp: [0-9]/ { print $3 }' /proc/net/snmp");
    let before = unclaimed()?;
    routers[1].run(|| Ok(UdpSocket::bind((pods[1].ips[0], 0))?.send_to(b"hi", (pods[2].ips[0], 9))?))?;
    assert_eq!(unclaimed()?, before, "the pod got a packet from outside the mesh");

    declare_vpn(&site, [hub, east], gateway)?;
    pods[1].exec(&site, "ping -c 1 -W 10 10.8.0.1")?;
    hub.untroubled()?;

    site.billet(&["host", "revoke", &west.name])?;
    [hub, east].iter().try_for_each(|host| peer(&site, host, "west", "").map(drop))?;
    pods[1].finds(&site, &calls(false, false))
}

/// Much data passes whole in both families, and none of it shows between the sites.
fn talk(site: &Site, from: &Echo, to: &Echo) -> Result<()> {
    from.reaches(site, &to.ips, &[53, 80, 81, 82])?;
    let frames = sites::capture(|| {
        for target in &to.ips {
            let send =
                format!("yes PRIVATE | head -c 400000 | /usr/bin/socat -t20 - TCP:{}:80 | wc -c", address(*target));
            let echoed = from.exec(site, &format!("{send}; ping -c 1 -s 3000 {target} > /dev/null"))?;
            ensure!(echoed == "400000", "{echoed} bytes came back");
        }
        from.exec(site, &format!("yes public | head -n 9 | tr a-z A-Z | /usr/bin/socat -u - UDP:{IPV4}:9")).map(drop)
    })?;
    let has = |words: &str| memchr::memmem::find(&frames, words.repeat(3).as_bytes()).is_some();
    assert_eq!((has("PUBLIC\n"), has("PRIVATE\n"), frames.len() > 1_600_000), (true, false, true));
    Ok(())
}
