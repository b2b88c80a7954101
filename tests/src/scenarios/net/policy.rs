//! NetworkPolicies, with real packets between pods on two nodes.

use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use billet_qemu::network::{self, IPV4};
use billet_qemu::{Lab, wait_for};
use serde_json::{Value, json};

use crate::support::reach::{self, Echo, SERVICES, address, call, list, policy};
use crate::support::{Host, Kit, Site, pods};

const ALL: &[u16] = &[53, 80, 81, 82];
const HTTP: reach::Service = SERVICES[0];

pub fn enforced(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::start(kit, lab)?;
    let mut hosts = Vec::new();
    for number in [1, 2] {
        hosts.push(Host::boot(lab, &site.machine(number, "")?)?);
    }
    site.kubectl(&["create", "namespace", "ops"])?;
    site.kubectl(&["label", "namespace", "ops", "team=ops"])?;
    hosts.iter_mut().try_for_each(|host| host.approve(&site))?;
    hosts.iter().try_for_each(|host| host.ready(&site).map(drop))?;
    let [near, far] = [&hosts[0], &hosts[1]];

    let cast = [
        (near, "web", "web"),
        (near, "client", "client"),
        (far, "remote", "client"),
        (far, "stranger", "none"),
        (near, "admin", "client"),
    ];
    let pod = |(host, name, role): (&Host, &str, &str)| reach::pod(&site, host, name, json!({ "role": role }), "");
    let mut all = cast.into_iter().map(pod).collect::<Result<Vec<Value>>>()?;
    all[4]["metadata"]["namespace"] = json!("ops");
    let ports =
        SERVICES.map(|(protocol, port)| json!({ "name": format!("p{port}"), "protocol": protocol, "port": port }));
    let spec = json!({ "selector": { "role": "web" }, "ipFamilyPolicy": "RequireDualStack", "ports": ports });
    let service = json!({ "apiVersion": "v1", "kind": "Service", "metadata": { "name": "web" }, "spec": spec });
    let mut probe = pods::probe("probe");
    probe["spec"]["nodeName"] = json!(near.name);
    site.apply(&list(&[&all[..], &[service, probe]].concat()))?;
    let all = all.iter().map(|pod| Echo::of(&site, pod)).collect::<Result<Vec<Echo>>>()?;
    let [web, client, remote, stranger, admin] = &all[..] else { unreachable!() };
    let of_service: Vec<IpAddr> = serde_json::from_value(site.get("service", "web")?["spec"]["clusterIPs"].take())?;
    let every_way = [&web.ips[..], &of_service].concat();

    // A pod that takes a free address, and one that calls a neighbour's link-local one.
    let spare = web.ips[0].to_string().rsplit_once('.').map(|(range, _)| format!("{range}.200")).context("no IPv4")?;
    client.exec(&site, &format!("ip address add {spare}/24 dev eth0"))?;
    let local = web.exec(&site, "ip -o -6 address show eth0 scope link | awk -F '[ /]+' '{ print $4 }'")?;
    let tricks = [
        call(HTTP, &address(stranger.ips[0]), &format!(",bind={spare}")),
        call(SERVICES[2], &format!("[{local}%eth0]"), ""),
    ];
    client.finds(&site, &tricks.clone().map(|trick| (trick, true)))?;
    stranger.reaches(&site, &every_way, ALL)?;
    ensure!(
        !site.exec("probe", "nsenter -t 1 -m /usr/bin/nft list tables")?.contains("policy"),
        "there are rules for no policy"
    );

    let but_stranger = stranger.ips.iter().zip(["10.244.0.0/16", "fd00::/8"]);
    let blocks = but_stranger.map(|(ip, all)| json!({ "ipBlock": { "cidr": all, "except": [format!("{ip}/{}", if ip.is_ipv4() { 32 } else { 128 })] } }));
    let ingress = json!([
        { "from": [{ "podSelector": { "matchLabels": { "role": "client" } } }], "ports": [{ "port": "http" }] },
        { "from": [{ "namespaceSelector": { "matchLabels": { "team": "ops" } } }], "ports": [{ "port": 81, "endPort": 82 }] },
        { "from": blocks.collect::<Value>(), "ports": [{ "protocol": "UDP", "port": 53 }] },
        { "from": [{ "ipBlock": { "cidr": format!("{IPV4}/32") } }], "ports": [{ "port": 82 }] },
    ]);
    site.apply(&policy("web", json!({ "role": "web" }), "Ingress", ingress))?;
    for (caller, open) in
        [(stranger, &[][..]), (client, &[53, 80]), (remote, &[53, 80]), (admin, &[53, 81, 82]), (web, ALL)]
    {
        caller.reaches(&site, &every_way, open)?;
    }
    client.finds(&site, &tricks.map(|trick| (trick, false)))?;
    site.exec("probe", &format!("echo hi | nc -w 2 {} 81 | grep hi", web.ips[0]))?;

    let egress =
        json!([{ "to": [{ "podSelector": { "matchLabels": { "role": "web" } } }], "ports": [{ "port": "http" }] }]);
    site.apply(&policy("client", json!({ "role": "client" }), "Egress", egress))?;
    client.reaches(&site, &every_way, &[80])?;
    remote.reaches(&site, &stranger.ips, &[])?;
    stranger.reaches(&site, &client.ips, ALL)?;
    site.kubectl(&["label", "pod", "stranger", "role=client", "--overwrite"])?;
    stranger.reaches(&site, &web.ips, &[80])?;

    new_pods(&site, near, admin)?;
    hosts.iter().try_for_each(Host::untroubled)?;
    outage(&mut site, near, web)
}

/// A pod's very first call is judged by its policy, though the agent is held up while both are made.
fn new_pods(site: &Site, host: &Host, target: &Echo) -> Result<()> {
    let first = format!("{} && echo open || echo closed", call(HTTP, &address(target.ips[0]), ""));
    let to_ops = json!([{ "to": [{ "namespaceSelector": { "matchLabels": { "team": "ops" } } }] }]);
    let cases = [("jailed", json!([]), "closed"), ("trusted", to_ops, "open")];
    let agent = site.pids("probe", "/usr/bin/billet-agent node")?[0];
    site.exec("probe", &format!("kill -STOP {agent}; (sleep 6; kill -CONT {agent}) > /dev/null 2>&1 &"))?;
    for (name, rules, _) in &cases {
        let labels = json!({ "role": name });
        site.apply(&list(&[
            policy(name, labels.clone(), "Egress", rules.clone()),
            reach::pod(site, host, name, labels, &first)?,
        ]))?;
    }
    for (name, _, expected) in cases {
        site.running(name)?;
        // What its servers say on stderr can be logged first.
        let verdict = |log: String| ["open", "closed"].into_iter().find(|word| log.lines().any(|line| line == *word));
        let said = wait_for("its first call", 60, || site.kubectl(&["logs", name]).map(verdict))?;
        assert_eq!(said, expected, "{name}");
    }
    Ok(())
}

/// The servers stop, and then the agent is started again.
fn outage(site: &mut Site, host: &Host, web: &Echo) -> Result<()> {
    network::ip(&format!("route add {} via {}", web.ips[0], Host::ips(&host.ready(site)?)[0]))?;
    let is_open =
        |port: u16| TcpStream::connect_timeout(&SocketAddr::new(web.ips[0], port), Duration::from_secs(1)).is_ok();
    let agent = site.pids("probe", "/usr/bin/billet-agent node")?[0];
    site.exec(
        "probe",
        &format!("(while nc -w 2 {IPV4} 6443 < /dev/null; do sleep 1; done; kill -KILL {agent}) > /dev/null 2>&1 &"),
    )?;
    host.vm.forget();
    site.server = None;
    site.cluster.stop();
    wait_for("the agent to be back", 120, || {
        assert_eq!([81, 82].map(is_open), [false, true]);
        Ok(host.vm.find("billet: phase kubelet").or(host.vm.find("billet: node-ip")))
    })?;
    (0..3).for_each(|_| assert_eq!([81, 82].map(is_open), [false, true]));
    Ok(())
}

/// A host that may not read the policies, as in a cluster that an earlier `billet install` has set up, starts no pod.
pub fn unreadable(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    site.kubectl(&["delete", "clusterrolebinding", "billet-network-policy"])?;
    let mut host = Host::boot(lab, &site.machine(1, "")?)?;
    host.approve(&site)?;
    site.diagnosed(&host.name, "cni", "run `billet install` again")?;
    site.billet(&["install"])?;
    host.ready(&site)?;
    site.run(&pods::web("web")).map(drop)
}
