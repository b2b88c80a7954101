//! Hosts that are broken, and say how.

use anyhow::Result;
use billet_qemu::network::{self, DHCP4};
use billet_qemu::{Lab, wait_for};
use serde_json::json;

use crate::support::{Host, Kit, Plan, Site, pods};

const NAME: &str = "edge-1";
/// Only a running kubelet finds that the machine has less.
const TOO_MUCH: &str = "kubelet.kubeReserved.memory = '900Gi'";

/// The console names each fault, and so does `billet doctor` wherever it can reach the host.
pub fn doctor(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::with(kit, lab, &Plan { dnsmasq: &[], ..Plan::IPV4 })?;
    let right = format!("{}\n[node]\nname = '{NAME}'\n[time]\nservers = ['{}']", site.config, network::IPV4);
    let key = site.json(&["key", "show"])?["serverKey"].as_str().unwrap_or_default().to_owned();
    let machine = site.machine(1, "")?;
    Site::put_config(&machine, &right.replace(&key, "ed25519:11qYAYKxCrfVS/7TyWQHOg7hcvPapiMlrwIaaPcHURo="))?;
    let _chrony = site.chrony()?;
    let host = Host::boot(lab, &machine)?;
    host.vm.cable(0, false)?;
    host.vm.expect("doctor: PROBLEM: link: no carrier on eth0; check the cable")?;
    host.vm.cable(0, true)?;
    host.vm.expect("doctor: PROBLEM: address: no answer from DHCP on eth0")?;
    site.dnsmasq = None;
    site.dnsmasq = Some(network::dnsmasq(lab, &[DHCP4])?);
    assert!(host.vm.expect("doctor: PROBLEM: server: ")?.text.contains("is not one that this host trusts; compare"));
    host.vm.power_off()?;

    Site::put_config(&machine, &right)?;
    let mut host = Host::boot(lab, &machine)?;
    host.vm.expect("waiting for `billet host approve edge-1`")?;
    site.diagnosed(NAME, "approval", "not approved")?;
    site.host_config("own", json!({}), "cluster.cni = 'none'")?;
    host.approve(&site)?;
    let named = |step: &str, cause: &str| site.named(&host, step, cause);
    let mended = || site.diagnosed(NAME, "", "").map(drop);
    named("cni", "no network plugin is installed")?;
    site.host_config("own", json!({}), "")?;
    mended()?;
    site.run(&pods::critical_probe())?;

    site.block(Some(53))?;
    named("dns", "no answer from the resolver 192.0.2.1")?;
    site.block(Some(6443))?;
    named("server", "cannot reach the API server")?;
    site.block(None)?;
    mended()?;

    site.eventually("probe", "fallocate -l $(( $(stat -f -c %a /host/var) * 4 - 100000 ))k /host/var/hog")?;
    named("runtime", "DATA is full")?;
    site.eventually("probe", "rm /host/var/hog")?;

    site.host_config("own", json!({}), "kubelet.maxPods = -1")?;
    site.diagnosed(NAME, "config", "kubelet.maxPods")?;
    site.host_config("own", json!({}), "")?;
    mended()?;

    site.eventually(
        "probe",
        "(while [ ! -e /enough ]; do kill -9 $(pidof kube-proxy); sleep 1; done) >/dev/null 2>&1 &",
    )?;
    named("runtime", "kube-proxy keeps crashing")?;
    site.eventually("probe", "touch /enough")?;
    mended()?;
    site.agent_event("ServiceRestarted", "kube-proxy was killed by SIGKILL")?;

    drop(host);
    assert_eq!(site.diagnosed(NAME, "server", "edge-1 is not connected")?["reached"], false);
    Ok(())
}

/// A pushed config cuts the host off, by a kernel setting. The host undoes it, and takes the next one.
pub fn trial(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::with(kit, lab, &Plan::IPV4)?;
    let host = Host::join(&site, &site.machine(1, "")?)?;
    // As a router would.
    site.nft("table ip lab { chain input { type filter hook input priority 0; ip ttl 1 drop; }; }")?;
    site.host_config("own", json!({}), "sysctls.'net.ipv4.ip_default_ttl' = 1")?;
    host.vm.expect("did not reach the server in 120 s; the last good config stays in force")?;
    site.diagnosed(&host.name, "config", "did not reach the server")?;
    assert!(site.billet(&["status", &host.name])?.contains("last good config"));
    site.agent_event("ConfigUndone", "did not reach the server")?;

    let pod =
        json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "own" }, "spec": pods::web("own")["spec"] });
    site.host_config("own", json!({}), &format!("kubelet.maxPods = 33\nstatic_pods.own = '''{pod}'''"))?;
    let mirror = format!("own-{}", host.name);
    site.running(&mirror)?;
    site.node_when(&host.name, "to take 33 pods", |node| node["status"]["capacity"]["pods"] == "33")?;
    wait_for("the trial to end", 180, || {
        Ok((site.json(&["config", "show", &host.name])?["inForce"] == true).then_some(()))
    })?;
    site.host_config("own", json!({}), "kubelet.maxPods = 33")?;
    wait_for("the static pod to go", 180, || Ok(site.get("pod", &mirror)?.is_null().then_some(())))
}

/// A host joins though its first config stops kubelet, undoes one that stops kube-proxy, and keeps the static CPU
/// policy with nothing reserved (CFG-1). `billet doctor` names each fault.
pub fn services(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::with(kit, lab, &Plan::IPV4)?;
    let label = "node.labels.rack = '7'";
    site.host_config("own", json!({}), &format!("{label}\n{TOO_MUCH}"))?;
    let host = Host::join(&site, &site.machine(1, "")?)?;
    let found = site.diagnosed(&host.name, "config", "kubelet keeps crashing with its new settings")?;
    assert!(found["first"]["detail"].to_string().contains("its last line"), "{found:#}");
    assert_eq!(site.get("node", &host.name)?["metadata"]["labels"]["rack"], "7");
    let is_in_force = || anyhow::Ok(site.json(&["config", "show", &host.name])?["inForce"] == true);
    assert!(!is_in_force()?);

    // The host has no such address.
    let unbound = "kube_proxy = { metricsBindAddress = '192.0.2.250:10249', bindAddressHardFail = true }";
    site.host_config("own", json!({}), unbound)?;
    site.diagnosed(&host.name, "config", "kube-proxy keeps crashing with its new settings")?;
    site.agent_event("ConfigUndone", "kube-proxy")?;
    assert!(!is_in_force()?);

    site.host_config("own", json!({}), "kubelet.cpuManagerPolicy = 'static'\nkube_proxy.oomScoreAdj = -998")?;
    site.run(&pods::critical_probe())?;
    wait_for("the trial to pass", 240, || Ok(is_in_force()?.then_some(())))?;
    site.diagnosed(&host.name, "", "")?;
    site.eventually("probe", "grep -q static /host/var/lib/kubelet/cpu_manager_state").map(drop)
}
