//! Whole clusters on Billet hosts.

mod cluster_api;
pub mod etcd;
pub mod machines;
pub mod manager;
mod manager_host;
pub mod rotation;
pub mod several;

use anyhow::{Result, ensure};
use billet_qemu::{Lab, network, output, wait_for};
use serde_json::{Value, json};

use crate::support::own_cluster::{PATIENT, address};
use crate::support::pods::{self, PORT};
use crate::support::{Host, Kit, Simulated, Site, refused, words};

/// A pod behind a Service of both families.
fn publish(site: &Site, name: &str) -> Result<()> {
    // The controller manager makes this, and no pod is admitted before.
    wait_for("the default ServiceAccount", 300, || Ok(site.kubectl(&["get", "serviceaccount/default"]).ok()))?;
    site.run(&pods::web(name))?;
    let spec =
        json!({ "selector": { "app": name }, "ipFamilyPolicy": "RequireDualStack", "ports": [{ "port": PORT }] });
    site.apply(&json!({ "apiVersion": "v1", "kind": "Service", "metadata": { "name": name }, "spec": spec }))
}

/// Asks DNS over each family for the Service's address of that family, and fetches its page from there.
fn resolves(site: &Site, from: &str, name: &str) -> Result<()> {
    let ips = site.get("service", name)?["spec"]["clusterIPs"].take();
    for (index, (kind, dns)) in [("A", "10.96.0.10"), ("AAAA", "fd00:10:96::a")].into_iter().enumerate() {
        let ip = ips[index].as_str().unwrap_or_default();
        let answer = site.eventually(from, &format!("nslookup -type={kind} {name}.default.svc.cluster.local {dns}"))?;
        ensure!(answer.contains(&format!("Address: {ip}")), "{ip} is not in:\n{answer}");
        let host = if index == 0 { name.into() } else { format!("[{ip}]") };
        assert_eq!(site.eventually(from, &format!("timeout 10 wget -qO- http://{host}:{PORT}"))?, name);
    }
    Ok(())
}

fn system_pods(site: &Site) -> Result<String> {
    let fields = "jsonpath={range .items[*]}{.metadata.name} {.metadata.uid}{'\\n'}{end}";
    site.kubectl(&["get", "pods", "-n", "kube-system", "-o", fields])
}

/// One host, from nothing to a pod that finds a Service by name.
pub fn single(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::planned(kit, lab, &[1], "")?;
    let host = site.review_manager(&site.control_plane_machine(1)?)?;

    // A record of another machine, an edited record and another cluster's secrets all get nowhere.
    let (path, init) = (lab.path("hosts/h1.yaml"), ["cluster", "init"]);
    let (record, stranger) = (std::fs::read_to_string(&path)?, Simulated::new(&site, "h1")?);
    std::fs::write(&path, std::fs::read(stranger.file(&site)?)?)?;
    refused(&mut site.operate(&init), "another machine answers there")?;
    std::fs::write(&path, record.replace("LAB-1", "LAB-2"))?;
    refused(&mut site.operate(&init), "hosts/h1.yaml")?;
    std::fs::write(&path, record)?;
    site.declare(&[1], "secrets = 'others'")?;
    refused(&mut site.operate(&init), "cluster.operator_keys lack")?;
    site.declare(&[1], "")?;

    site.tend(&["init"])?;
    let node = host.ready(&site)?;
    assert_eq!(node["metadata"]["labels"]["node-role.kubernetes.io/control-plane"], "");
    publish(&site, "web")?;
    resolves(&site, "web", "web")?;
    site.eventually("web", "nslookup -type=A lab.test. | grep 192.0.2.1")?;

    let before = system_pods(&site)?;
    let said = site.tend(&["init"])?;
    assert_eq!((said.lines().count(), before.lines().count(), system_pods(&site)?), (1, 6, before), "{said}");
    // The site config alone has given a host that takes updates, and its manager has probed etcd.
    site.reported(&host.fingerprint, "a release key and a healthy etcd", |report| {
        report["unable"].is_null() && report["etcd"]["members"] == 1 && report["etcd"]["unhealthy"] == json!([])
    })?;
    // With no kubeconfig the secrets stand in, and with one they do not.
    assert!(output(&mut site.operate(&["status", "h1"]))?.contains("serving edge"));
    refused(&mut site.operate(&["host", "list", "--kubeconfig", "absent"]), "absent")?;
    refused(&mut site.operate(&["host", "revoke", "h1"]), "control plane")?;
    site.declare(&[1], "workloads = false\nfloating_address = '2001:db8:0:1::9'")?;
    site.tend(&["init"])?;
    ensure!(
        site.kubectl(&["cluster-info"])?.contains("https://[2001:db8:0:1::9]:6443"),
        "the floating address is not used"
    );
    let is_dedicated = |node: Value| node["spec"]["taints"][0]["key"] == "node-role.kubernetes.io/control-plane";
    wait_for("the taint", 120, || Ok(is_dedicated(site.get("node", "h1")?).then_some(())))?;
    site.declare(&[1], "domain = 'other.test'")?;
    refused(&mut site.operate(&init), "domain: the cluster runs with cluster.local")
}

/// One host on a network with no IPv4, from nothing to a pod that finds a Service by name.
pub fn ipv6(kit: &Kit, lab: &Lab) -> Result<()> {
    const ADDRESS: &str = "2001:db8:0:1::11";
    let mut site = Site::planned(kit, lab, &[1], "")?;
    site.dnsmasq = None;
    site.dnsmasq = Some(network::dnsmasq(lab, &[network::SLAAC])?);
    site.declare_as(&format!(
        "pod_cidrs = ['fd00:10:244::/48']\nservice_cidrs = ['fd00:10:96::/108']\n{PATIENT}\n\
         snapshots.every_minutes = 1\n[[control_plane]]\nname = 'h1'\naddress = '{ADDRESS}'"
    ))?;
    site.config += &format!("\n[network.links.uplink]\nmatch.name = 'eth0'\naddresses = ['{ADDRESS}/64']\n");
    let mut machine = site.control_plane_machine(1)?;
    // One emulated CPU cannot keep up with a control plane.
    machine.extra.extend(["-smp", "2"].map(String::from));
    let host = site.review_at(&machine, ADDRESS.parse()?)?;
    host.vm.expect("control plane: in none yet")?;
    site.tend(&["init"])?;
    assert_eq!(host.node_ips(&site)?, ADDRESS);

    wait_for("the default ServiceAccount", 300, || Ok(site.kubectl(&["get", "serviceaccount/default"]).ok()))?;
    site.run(&pods::web("web"))?;
    site.kubectl(&["expose", "pod", "web", &format!("--port={PORT}")])?;
    assert_eq!(site.eventually("web", &format!("timeout 10 wget -qO- http://web:{PORT}"))?, "web");
    assert_eq!(site.exec("web", "grep Seccomp: /proc/1/status")?, "Seccomp:\t2");
    ensure!(site.billet(&words("logs h1 audit"))?.contains("\"name\":\"web\""), "the audit log lacks the pod");
    let diagnosis = || Ok(String::from_utf8(site.command(&words("doctor h1")).output()?.stdout)?);
    wait_for("doctor to tell of a snapshot", 300, || {
        diagnosis().map(|said| said.contains("last snapshot is from").then_some(()))
    })?;
    ensure!(site.tend(&["status"])?.contains("healthy, leads"));
    Ok(())
}

/// After a power cut and 400 days, with no DHCP server, router or operator. Then DATA is reset, but for etcd.
pub fn cold(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::planned(kit, lab, &[1], PATIENT)?;
    let mut machine = site.control_plane_machine(1)?;
    // One emulated CPU cannot keep up with a control plane.
    machine.extra.extend(["-smp", "2"].map(String::from));
    let host = site.found(&machine)?;
    publish(&site, "web")?;
    site.allow_probes()?;
    site.run(&pods::probe("probe"))?;
    site.exec("probe", "echo kept > /host/var/mark && sync")?;
    let earlier = site.get("node", "h1")?;
    drop(host);

    site.dnsmasq = None;
    let later = billet_api::text::timestamp(std::time::UNIX_EPOCH.elapsed()?.as_secs() + 400 * 86_400);
    machine.extra.extend(["-rtc".into(), format!("base={}T00:00:00", &later[..10])]);
    let host = Host { name: "h1".into(), ..Host::boot(lab, &machine)? };
    host.vm.expect("control plane: serving edge")?;
    // The operator's own certificate has ended too, by the host's clock.
    distrust_dates(&site)?;
    let is_refused = || site.kubectl(&["get", "nodes"]).is_err_and(|error| error.to_string().contains("logged in"));
    wait_for("the API server to refuse the old kubeconfig", 600, || Ok(is_refused().then_some(())))?;
    lab.write("secrets/kubeconfig", site.tend(&["kubeconfig", "--lifetime", "800d"])?)?;
    distrust_dates(&site)?;
    let node = back(&site, &host, &earlier)?;
    assert_eq!(Host::ips(&node)[0], address(1));
    resolves(&site, "web", "web")?;
    assert_eq!(site.eventually("probe", "cat /host/var/mark")?, "kept");

    site.dnsmasq = Some(Site::reserving_dnsmasq(lab)?);
    host.vm.forget();
    refused(&mut site.command(&["reset", "h1", "--identity", "--yes"]), "--etcd")?;
    site.billet(&["reset", "h1", "--yes"])?;
    host.vm.expect("deleting all but etcd's data")?;
    back(&site, &host, &node)?;
    site.eventually("probe", "test ! -e /host/var/mark")?;
    resolves(&site, "web", "web")
}

/// This machine's clock has not moved, so to it the API server's new certificate is not valid yet.
fn distrust_dates(site: &Site) -> Result<()> {
    site.kubectl(&["config", "set-cluster", "edge-h1", "--insecure-skip-tls-verify=true"]).map(drop)
}

/// The Node of a host that brings the API server back with it.
fn back(site: &Site, host: &Host, earlier: &Value) -> Result<Value> {
    wait_for("the API server", 600, || Ok(site.kubectl(&["get", "--raw=/readyz"]).ok()))?;
    host.ready_after(site, earlier)
}

/// The one host is lost for good, and a snapshot brings the cluster back on another.
pub fn restore(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::planned(kit, lab, &[1], "")?;
    let old = site.found(&site.control_plane_machine(1)?)?;
    site.kubectl(&["create", "secret", "generic", "before", "--from-literal=word=kept"])?;
    site.tend(&["snapshot", "edge.db"])?;
    refused(&mut site.operate(&["cluster", "snapshot", "edge.db"]), "is there already")?;
    site.kubectl(&["create", "secret", "generic", "after"])?;
    drop(old);

    site.declare(&[2], "")?;
    std::fs::remove_file(lab.path("hosts/h1.yaml"))?;
    let host = site.review_manager(&site.control_plane_machine(2)?)?;
    refused(&mut site.operate(&["cluster", "init"]), "billet cluster restore")?;
    let mut bytes = std::fs::read(lab.path("edge.db"))?;
    bytes[5000] ^= 1;
    refused(&mut site.operate(&["cluster", "restore", &lab.write("bad.db", bytes)?, "--yes"]), "is damaged")?;
    refused(&mut site.operate(&["cluster", "restore", "edge.db"]), "--yes")?;
    assert!(host.vm.find("control plane: in edge").is_none());

    let said = site.tend(&["restore", "edge.db", "--yes"])?;
    ensure!(said.contains("h1 has left the control plane, but still holds"), "{said}");
    site.billet(&["host", "revoke", "h1"])?;
    host.ready(&site)?;
    assert_eq!(
        (&site.get("secret", "before")?["data"]["word"], site.get("secret", "after")?),
        (&json!("a2VwdA=="), Value::Null)
    );
    publish(&site, "web")?;
    resolves(&site, "web", "web")?;

    // And back in time on the same host, under a running kubelet.
    site.tend(&["restore", "edge.db", "--yes"])?;
    assert_eq!(site.get("service", "web")?, Value::Null);
    // The snapshot has the lost host, which was revoked since.
    assert_eq!(site.get("node", "h1")?, Value::Null);
    publish(&site, "again")?;
    resolves(&site, "again", "again")
}
