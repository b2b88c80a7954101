//! Clusters of several hosts: losing one, replacing it, a new release, and moving the control plane.

use anyhow::{Context, Result, ensure};
use billet_api::enrol::control_plane::ROLE_LABEL;
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, network, output, wait_for};
use serde_json::{Value, json};

use super::{back, publish, resolves};
use crate::scenarios::update::in_order;
use crate::scenarios::update::kubernetes::OLD;
use crate::support::own_cluster::{PATIENT, address};
use crate::support::tunnels::{MESH, peer};
use crate::support::{Host, Kit, Site, is_ready, pods, refused, shop, sites};

const INIT: [&str; 2] = ["init", "--timeout=1500"];
/// For a cluster file that a host has left.
const AGREED: [&str; 3] = ["init", "--timeout=1500", "--yes"];

/// The number of the host whose API server a worker has chosen last.
fn in_use(worker: &Host) -> Option<u8> {
    let line = worker.vm.console().into_iter().rfind(|line| line.text.contains("api server: using"))?;
    (1..9).find(|number| line.text.contains(&format!("{}:", address(*number))))
}

/// Three hosts and a worker. The one that the worker uses is lost, and then replaced. Then the one with the floating
/// address is lost.
pub fn three(kit: &Kit, lab: &Lab) -> Result<()> {
    let dedicated = format!("workloads = false\nfloating_address = '192.0.2.9'\n{PATIENT}");
    let mut site = Site::planned(kit, lab, &[1, 2, 3], &dedicated)?;
    let manager = |site: &Site, number: u8| {
        let machine = Machine { memory_mib: 1536, ..site.control_plane_machine(number)? }.in_slow_motion()?;
        anyhow::Ok((site.review_manager(&machine)?, machine))
    };
    let worker = site.review(&site.machine(4, "")?.in_slow_motion()?)?;
    let mut hosts = [1, 2, 3].into_iter().map(|number| manager(&site, number)).collect::<Result<Vec<_>>>()?;
    site.tend(&INIT)?;
    for name in ["h1", "h2", "h3"] {
        wait_for(name, 300, || Ok(is_ready(&site.get("node", name)?).then_some(())))?;
    }
    worker.ready(&site)?;
    publish(&site, "web")?;
    assert_eq!(site.running("web")?["spec"]["nodeName"], "h4");

    let lost = in_use(&worker).context("the worker has chosen no API server")?;
    hosts.retain(|(_, machine)| machine.number != lost);
    let mut left: Vec<u8> = hosts.iter().map(|(_, machine)| machine.number).collect();
    wait_for("the worker to fail over", 300, || Ok(in_use(&worker).filter(|number| *number != lost)))?;
    site.kubectl(&["config", "use-context", &format!("edge-h{}", left[0])])?;
    // A new pod takes etcd, the scheduler, the controller manager and the worker's kubelet and kube-proxy.
    publish(&site, "later")?;
    resolves(&site, "later", "web")?;
    resolves(&site, "web", "later")?;
    assert!(site.restarts("web")? == 0 && is_ready(&site.get("node", "h4")?));
    refused(&mut site.operate(&["cluster", "init"]), "a host that is gone must leave the cluster file")?;

    left.push(5);
    site.declare(&left, &dedicated)?;
    hosts.push(manager(&site, 5)?);
    let mut kubectl = site.cluster.kubectl();
    kubectl.args(["get", "nodes", "--watch", "--request-timeout=1500s", "--field-selector=metadata.name=h5"]);
    kubectl.arg(r#"--output=jsonpath=taints: {.spec.taints[*].key}{"\n"}"#);
    let watch = lab.spawn("h5", kubectl)?;
    in_order(&site.tend(&AGREED)?, &["is removed", "h5 joins etcd", &format!("h{lost} has left the control plane")])?;
    // Pods that came before the taint would stay.
    let made = wait_for("the Node h5", 300, || Ok(watch.log().lines().next().map(str::to_owned)))?;
    ensure!(made.contains(ROLE_LABEL), "h5 was made with {made}");
    // Only if the new host votes, and the lost one no longer counts, can another be lost.
    let holder = wait_for("the floating address to be held", 120, || {
        let neighbour =
            site.kubectl(&["get", "nodes"]).and_then(|_| network::ip("neighbour show 192.0.2.9")).unwrap_or_default();
        Ok(hosts.iter().position(|(_, machine)| neighbour.contains(&machine.mac(0))))
    })?;
    hosts.remove(holder);
    assert_eq!(site.kubectl(&["config", "current-context"])?.trim(), "edge");
    wait_for("a write", 300, || Ok(site.kubectl(&["create", "configmap", "written"]).ok()))?;
    let told =
        || Ok(site.billet(&["config", "show", "h4"]).ok().filter(|config| config.contains(&address(5).to_string())));
    wait_for("the worker to learn of the new host", 300, told).map(drop)
}

/// `billet reconcile` takes the control plane to the next Kubernetes, and then the worker.
pub fn upgrade(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::planned(kit, lab, &[1], PATIENT)?;
    site.open_shop()?;
    site.config += "trial_seconds = 900\n";
    let _web = site.web_server()?;
    let mut hosts = Vec::new();
    for (number, kind) in [(1, &["--control-plane"][..]), (2, &[])] {
        site.build("1.0.0", "", &[&["--kubernetes", OLD], kind].concat())?;
        hosts.push(site.review(&Machine { memory_mib: 1024, ..site.machine_on(number, "1.0.0", "")? })?);
    }
    hosts[0].vm.expect("control plane: in none yet")?;
    site.tend(&INIT)?;
    let earlier = hosts[0].ready(&site)?;
    hosts.iter().try_for_each(|host| site.settled_on(&host.fingerprint, "1.0.0").map(drop))?;
    hosts[1].ready(&site)?;

    let fleet = json!({ "release": "1.1.0", "url": shop::url() });
    site.publish("1.1.0", "", &[])?;
    refused(&mut site.reconcile(&fleet, &[])?, "is there a control-plane image of 1.1.0 for amd64?")?;
    site.build("1.1.0", "", &["--control-plane"])?;
    output(&mut site.release(&["add", "1.1.0"]))?;
    let (is_done, said) = site.to_its_end("reconcile", &mut site.reconcile(&fleet, &["--yes"])?, 2400)?;
    ensure!(is_done, "{said}");
    let start = |host: &Host| host.vm.expect("release 1.1.0").map(|line| line.at);
    assert!(hosts[0].vm.expect("has passed its trial")?.at < start(&hosts[1])?);
    let version: Value = serde_json::from_str(&site.kubectl(&["get", "--raw=/version"])?)?;
    for node in [back(&site, &hosts[0], &earlier)?, hosts[1].ready(&site)?] {
        assert_eq!(
            (&node["status"]["nodeInfo"]["kubeletVersion"], &version["minor"]),
            (&version["gitVersion"], &json!("34"))
        );
    }
    Ok(())
}

/// A second host takes a lone host's control plane over, and the first becomes a worker.
pub fn moved(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::planned(kit, lab, &[1], PATIENT)?;
    // Each write needs both hosts, so one that kept the true pace would miss its deadlines for the other.
    let manager = |site: &Site, number: u8| site.review_manager(&site.control_plane_machine(number)?.in_slow_motion()?);
    let _old = manager(&site, 1)?;
    site.tend(&INIT)?;
    site.kubectl(&["create", "configmap", "kept", "--from-literal=by=h1"])?;

    site.declare(&[1, 2], PATIENT)?;
    let _new = manager(&site, 2)?;
    in_order(&site.tend(&INIT)?, &["2 hosts outlast no more failures", "h2 gets its vote"])?;
    site.declare(&[2], PATIENT)?;
    refused(&mut site.operate(&["cluster", "init"]), "remove h1 at")?;
    in_order(&site.tend(&AGREED)?, &["is removed", "h1 has deleted the cluster's secrets"])?;
    assert_eq!(site.get("configmap", "kept")?["data"]["by"], "h1");
    site.allow_probes()?;
    let mut probe = pods::probe("probe");
    probe["spec"]["nodeName"] = json!("h1");
    site.run(&probe)?;
    let secrets = "/host/state/control-plane.json /host/var/lib/etcd /host/etc/kubernetes/control-plane";
    site.eventually("probe", &format!("for path in {secrets}; do test ! -e $path || exit 1; done")).map(drop)
}

/// With nothing set up but the mesh's key, the API server reaches a kubelet behind NAT, and its pods the cluster's DNS.
pub fn behind_nat(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::planned(kit, lab, &[1], &format!("workloads = false\n{PATIENT}"))?;
    site.config += MESH;
    let mut machine = site.control_plane_machine(1)?;
    // One emulated CPU cannot keep up with a control plane.
    machine.extra.extend(["-smp", "2"].map(String::from));
    let _control_plane = site.review_manager(&machine)?;
    site.tend(&["init"])?;
    wait_for("h1", 300, || Ok(is_ready(&site.get("node", "h1")?).then_some(())))?;
    site.config = site.config.replace("[network]\nkeep_leases = true\n", "");
    let mut shop = Host::boot(lab, &site.machine(2, &sites::config())?)?;
    let _router = sites::router(&site, 2, 30, "masquerade")?;
    shop.approve(&site)?;
    peer(&site, &shop, "h1", "direct")?;
    publish(&site, "web")?;
    resolves(&site, "web", "web")?;
    assert_eq!(site.running("web")?["spec"]["nodeName"], shop.name);
    ensure!(site.kubectl(&["logs", "web"])?.contains("web is serving"), "its log is not there");
    Ok(())
}
