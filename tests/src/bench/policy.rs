//! What NetworkPolicies cost on one node of a large cluster.

use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use billet_qemu::{Lab, network, wait_for};
use serde_json::{Value, json};

use super::report::Runs;
use super::{Measure, agent_resident, measure};
use crate::support::reach::policy;
use crate::support::{Host, Kit, Site, http, pods};

const PODS: usize = 5000;
const POLICIES: usize = 500;
/// Those that select the node's pod at first.
const OWN_POLICIES: usize = 50;
const ROUNDS: usize = 11;
/// `kubectl proxy`, since kubectl by itself would take minutes for so many objects.
const PROXY: &str = "http://127.0.0.1:8001";
const POLICY_PATH: &str = "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies";
const POD_PATH: &str = "/api/v1/namespaces/default/pods";

fn create(path: &str, object: &Value) -> Result<()> {
    Ok(http().post(format!("{PROXY}{path}")).content_type("application/json").send(object.to_string()).map(drop)?)
}

fn patch(path: &str, patch: &Value) -> Result<()> {
    let request = http().patch(format!("{PROXY}{path}")).content_type("application/merge-patch+json");
    Ok(request.send(patch.to_string()).map(drop)?)
}

fn app(number: usize) -> Value {
    json!({ "app": format!("app{}", number % POLICIES) })
}

/// One that no kubelet runs, with the addresses and the labels that a Deployment's would have.
fn add_pod(number: usize) -> Result<()> {
    let name = format!("app{}-7d9c6b5f4d-{number:05}", number % POLICIES);
    let mut pod = pods::web(&name);
    pod["metadata"]["labels"] = app(number);
    billet_api::config::overlay(
        &mut pod["metadata"]["labels"],
        &json!({ "pod-template-hash": "7d9c6b5f4d", "app.kubernetes.io/part-of": "shop" }),
    );
    pod["spec"]["schedulerName"] = json!("none");
    create(POD_PATH, &pod)?;
    let ips = [format!("10.245.{}.{}", number / 250, number % 250 + 2), format!("fd00:10:245::{number:x}")];
    patch(
        &format!("{POD_PATH}/{name}/status"),
        &json!({ "status": { "podIP": ips[0], "podIPs": ips.clone().map(|ip| json!({ "ip": ip })) } }),
    )
}

/// Each lets another app call its pods. Together they name every pod.
fn add_policy(number: usize) -> Result<()> {
    let ingress =
        json!([{ "from": [{ "podSelector": { "matchLabels": app(number) } }], "ports": [{ "port": 1000 + number }] }]);
    let selected = if number < OWN_POLICIES { json!({ "app": "web" }) } else { app(number + 1) };
    create(POLICY_PATH, &policy(&format!("app{number}"), selected, "Ingress", ingress))
}

pub fn run(kit: &Kit, lab: &Lab) -> Result<Vec<Measure>> {
    let site = Site::start(kit, lab)?;
    let mut proxy = site.cluster.kubectl();
    proxy.arg("proxy");
    let _proxy = site.until_it_says("proxy", proxy, "Starting to serve")?;
    wait_for("the default ServiceAccount", 60, || Ok(site.kubectl(&["get", "serviceaccount/default"]).ok()))?;
    std::thread::scope(|scope| {
        let parts = [0, 1, 2, 3].map(|part| scope.spawn(move || (part..PODS).step_by(4).try_for_each(add_pod)));
        parts.into_iter().try_for_each(|part| part.join().map_err(|_| anyhow!("cannot make the pods"))?)
    })?;
    (0..POLICIES).try_for_each(add_policy)?;

    let host = Host::join(&site, &site.machine(1, "")?)?;
    site.run(&pods::probe("probe"))?;
    let ip = site.run(&pods::web("web"))?["status"]["podIP"].as_str().unwrap_or_default().parse()?;
    network::ip(&format!("route add {ip} via {}", Host::ips(&host.ready(&site)?)[0]))?;
    let is_open = || TcpStream::connect_timeout(&SocketAddr::new(ip, pods::PORT), Duration::from_millis(50)).is_ok();
    let until_closed = || {
        wait_for("the port to be closed", 120, || Ok((!is_open() && !is_open()).then_some(())))?;
        std::thread::sleep(Duration::from_secs(3));
        anyhow::Ok(())
    };
    let time_policies = || {
        let mut delays = Runs::default();
        for round in 0..ROUNDS {
            until_closed()?;
            let (name, begun) = (format!("round{round}"), Instant::now());
            let open = json!([{ "ports": [{ "port": pods::PORT }] }]);
            create(POLICY_PATH, &policy(&name, json!({ "app": "web" }), "Ingress", open))?;
            while !is_open() {
                ensure!(begun.elapsed() < Duration::from_secs(60), "the policy is not in force");
            }
            delays.add_time(begun.elapsed());
            http().delete(format!("{PROXY}{POLICY_PATH}/{name}")).call()?;
        }
        until_closed().map(|()| delays)
    };
    let usual = time_policies()?;
    // Now all select the node's pod.
    for number in OWN_POLICIES..POLICIES {
        let selector = json!({ "spec": { "podSelector": { "matchLabels": { "app": "web" } } } });
        patch(&format!("{POLICY_PATH}/app{number}"), &selector)?;
    }
    let list = "nsenter -t 1 -m /usr/bin/nft --handle list table inet billet-policy";
    site.eventually("probe", &format!("{list} | grep -w 'dport {}'", 1000 + POLICIES - 1))?;
    let worst = time_policies()?;

    // The kernel gives each rule a handle, which a rule that is written anew does not keep.
    let rules = || site.exec("probe", &format!("{list} | grep -E '(accept|drop|jump).* # handle'"));
    let before = rules()?;
    add_pod(PODS)?;
    site.eventually("probe", &format!("{list} | grep -w 10.245.{}.2", PODS / 250))?;
    let after = rules()?;
    ensure!(before.lines().count() > 3 * POLICIES, "the host lacks rules");
    let rewritten = after.lines().filter(|rule| !before.contains(rule)).count();
    host.untroubled()?;
    Ok(vec![
        usual.measure("policy_delay", "s", Some(1.0)),
        worst.measure("policy_delay_worst", "s", Some(1.0)),
        measure("policy_agent_resident", agent_resident(&site)?, "MiB", Some(24.0)),
        measure("policy_rules_rewritten", rewritten as f64, "count", Some(0.0)),
    ])
}
