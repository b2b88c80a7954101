//! A node on a network with strangers.

use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use billet_qemu::network::{IPV4, IPV6, Neighbour};
use billet_qemu::{Lab, wait_for};
use serde_json::{Value, json};

use crate::support::{Host, Kit, Site, pods};

const NODE_PORT: u16 = 30080;
const RULES: &str = "
[firewall]
closed = true
rules.metrics = { ports = [7480], from = ['192.0.2.2', '2001:db8:0:1::2'] }
";

/// Waits until just the `open` ones of the host's ports take a neighbour's call, in both families.
fn finds(caller: &Neighbour, ips: &[IpAddr], open: &[u16]) -> Result<()> {
    let takes = |ip: &IpAddr, port: u16| {
        caller.run(|| Ok(TcpStream::connect_timeout(&SocketAddr::new(*ip, port), Duration::from_secs(1)).is_ok()))
    };
    let calls: Vec<(&IpAddr, u16)> =
        ips.iter().flat_map(|ip| [7480, 10250, NODE_PORT].map(|port| (ip, port))).collect();
    let is_wrong = |(ip, port): &&(&IpAddr, u16)| takes(ip, *port).ok() != Some(open.contains(port));
    let mut wrong = None;
    let outcome = wait_for("the ports", 90, || {
        wrong = calls.iter().find(is_wrong);
        Ok(wrong.is_none().then_some(()))
    });
    outcome.with_context(|| format!("{wrong:?}, with {open:?} to be open"))
}

pub fn closed(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let host = Host::join(&site, &site.machine(1, RULES)?)?;
    let (friend, stranger, ips) = (Neighbour::numbered(2)?, Neighbour::numbered(3)?, Host::ips(&host.ready(&site)?));
    // It would call from the address that it has by SLAAC.
    friend.ip(&format!("route add {} dev eth0 src {}", ips[1], Neighbour::IPV6))?;
    site.run(&pods::web("web"))?;
    let port = json!({ "port": pods::PORT, "nodePort": NODE_PORT });
    let spec = json!({ "type": "NodePort", "selector": { "app": "web" }, "ipFamilyPolicy": "RequireDualStack", "ports": [port] });
    site.apply(&json!({ "apiVersion": "v1", "kind": "Service", "metadata": { "name": "web" }, "spec": spec }))?;
    site.eventually("web", &format!("nc -w 2 {IPV4} 6443 -e true"))?;
    finds(&friend, &ips, &[7480])?;
    finds(&stranger, &ips, &[])?;

    let shop = format!("firewall.rules.shop.ports = [{NODE_PORT}]\n");
    site.host_config("firewall", json!({}), &shop)?;
    finds(&stranger, &ips, &[NODE_PORT])?;
    let net = site.json(&["net", &host.name])?;
    let rule = |name: &str| {
        net["firewall"].as_array().into_iter().flatten().find(|rule| rule["name"] == name).unwrap_or(&Value::Null)
    };
    let counts = [("(closed)", "dropped"), ("(not metrics)", "dropped"), ("shop", "admitted")]
        .map(|(name, key)| rule(name)[key].as_u64());
    ensure!(counts.iter().all(|count| *count > Some(0)), "{net:#}");
    ensure!(site.billet(&["net", &host.name])?.contains("allow tcp 7480 from 192.0.2.2/32"), "the rule is not shown");

    let open = format!(
        "firewall.closed = false\nfirewall.rules.no = {{ action = 'deny', ports = [{NODE_PORT}], from = ['192.0.2.2', '2001:db8:0:1::2'] }}\n"
    );
    site.host_config("firewall", json!({}), &open)?;
    finds(&friend, &ips, &[7480, 10250])?;
    finds(&stranger, &ips, &[10250, NODE_PORT])?;
    // The pods' gateway is an address of the host's too.
    stranger.ip(&format!("route add 10.244.0.0/16 via {}", ips[0]))?;
    finds(&stranger, &[[10, 244, 0, 1].into()], &[10250])?;
    let is_kept = || Ok((site.json(&["config", "show", &host.name])?["inForce"] == true).then_some(()));
    wait_for("the config to be kept", 120, is_kept)?;
    host.untroubled()?;

    let mistake = format!("firewall.rules.oops = {{ action = 'deny', from = ['{IPV4}', '{IPV6}'] }}");
    site.host_config("firewall", json!({}), &(open + &mistake))?;
    host.vm.expect("did not reach the server in 120 s; the last good config stays in force")?;
    site.eventually("web", "true")?;
    finds(&friend, &ips, &[7480, 10250])
}
