//! Pods that echo on TCP, UDP and SCTP, and tables of who reaches whom.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use billet_qemu::wait_for;
use serde_json::{Value, json};

use super::debian::Recipe;
use super::{Host, Site, is_ready, pods};

pub const SOCAT: Recipe = Recipe { name: "socat", packages: &["socat"], paths: &["usr/bin/socat"] };

/// A protocol as socat names it, and a port.
pub type Service = (&'static str, u16);
pub const SERVICES: [Service; 4] = [("TCP", 80), ("TCP", 81), ("TCP", 82), ("UDP", 53)];
/// Not every kernel that runs containers has it.
pub const SCTP: Service = ("SCTP", 90);

/// A pod that has started.
#[derive(Clone)]
pub struct Echo {
    pub namespace: String,
    pub name: String,
    pub ips: Vec<IpAddr>,
}

/// `first` is a script to run before it serves. Its port 80 is named `http`.
pub fn pod(site: &Site, host: &Host, name: &str, labels: Value, first: &str) -> Result<Value> {
    let listen = |(protocol, port): Service| {
        let verb = if protocol == "UDP" { "RECVFROM" } else { "LISTEN" };
        // With more at once than a pipe takes whole, it can block on its own echo.
        format!("/usr/bin/socat -b 4096 {protocol}6-{verb}:{port},fork,ipv6only=0 PIPE & ")
    };
    let servers: String = SERVICES.into_iter().chain([SCTP]).map(listen).collect();
    let mut pod = pods::web(name);
    (pod["metadata"]["labels"], pod["spec"]["nodeName"]) = (labels, json!(host.name));
    let container = &mut pod["spec"]["containers"][0];
    container["image"] = SOCAT.push(site.kit)?.into();
    container["args"] = json!([format!("{first}\n{servers}trap 'exit 0' TERM; sleep 100000 & wait")]);
    container["ports"] = json!([{ "name": "http", "containerPort": 80 }]);
    container["securityContext"] = json!({ "capabilities": { "add": ["NET_ADMIN"] } });
    Ok(pod)
}

/// A command that succeeds if the echo comes. `options` are socat's.
pub fn call((protocol, port): Service, address: &str, options: &str) -> String {
    // SCTP cannot close one direction alone.
    let options = if protocol == "SCTP" { &format!("{options},shut-none") } else { options };
    format!("echo hi | timeout 4 /usr/bin/socat -t2 - {protocol}:{address}:{port}{options} 2> /dev/null | grep -q hi")
}

/// In brackets, if it is of IPv6.
pub fn address(ip: IpAddr) -> String {
    SocketAddr::new(ip, 0).to_string().trim_end_matches('0').trim_end_matches(':').into()
}

impl Echo {
    /// Waits for a pod that has been applied.
    pub fn of(site: &Site, pod: &Value) -> Result<Self> {
        let text = |key: &str| pod["metadata"][key].as_str().unwrap_or("default").to_owned();
        let (namespace, name) = (text("namespace"), text("name"));
        let read = || Ok(serde_json::from_str(&site.kubectl(&["get", "pod", &name, "-n", &namespace, "-o", "json"])?)?);
        let pod: Value = wait_for(&format!("the pod {name}"), 300, || read().map(|pod| Some(pod).filter(is_ready)))
            .with_context(|| site.events(&name))?;
        let ips =
            pod["status"]["podIPs"].as_array().into_iter().flatten().filter_map(|one| one["ip"].as_str()?.parse().ok());
        Ok(Self { ips: ips.collect(), namespace, name })
    }

    pub fn exec(&self, site: &Site, script: &str) -> Result<String> {
        Ok(site.kubectl(&["exec", "-n", &self.namespace, &self.name, "--", "sh", "-c", script])?.trim_end().into())
    }

    /// Waits until, of these calls, just those succeed that are marked.
    pub fn finds(&self, site: &Site, calls: &[(String, bool)]) -> Result<()> {
        let each = calls.iter().enumerate().map(|(number, (call, _))| format!("({call} && echo {number}) & "));
        let (script, mut wrong) = (each.collect::<String>() + "wait", Vec::new());
        let outcome = wait_for(&format!("the calls of {}", self.name), 90, || {
            let Ok(said) = self.exec(site, &script) else { return Ok(None) };
            let is_wrong = |(number, (_, is_open)): &(usize, &(String, bool))| {
                said.lines().any(|line| line == number.to_string()) != *is_open
            };
            wrong = calls.iter().enumerate().filter(is_wrong).map(|(_, call)| call.clone()).collect();
            Ok(wrong.is_empty().then_some(()))
        });
        outcome.with_context(|| format!("not as marked: {wrong:#?}"))
    }

    /// The same for [`SERVICES`] at each of these addresses, of which the `open` ports must answer.
    pub fn reaches(&self, site: &Site, ips: &[IpAddr], open: &[u16]) -> Result<()> {
        let calls = |ip: &IpAddr| SERVICES.map(|service| (call(service, &address(*ip), ""), open.contains(&service.1)));
        self.finds(site, &ips.iter().flat_map(calls).collect::<Vec<(String, bool)>>())
    }
}

pub fn policy(name: &str, selected: Value, direction: &str, rules: Value) -> Value {
    let spec = json!({ "podSelector": { "matchLabels": selected }, "policyTypes": [direction], direction.to_lowercase(): rules });
    json!({ "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": { "name": name }, "spec": spec })
}

pub fn list(items: &[Value]) -> Value {
    json!({ "apiVersion": "v1", "kind": "List", "items": items })
}
