//! The server, when parts of it or of its cluster go away.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, Result};
use billet_api::enrol::message::Standing;
use billet_image::oci::Image;
use billet_qemu::network::{DOMAIN, IPV4};
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, Process, output, wait_for};
use billet_wire::{LinkError, Request};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::support::{Host, Kit, Plan, Simulated, Site, get, is_ready, pods, registry, words};

/// Enrols a new host through `server`, and sees the controller give its Node a label.
fn enrol_through(site: &Site, server: &str, name: &str) -> Result<Simulated> {
    let mut host = Simulated::new(site, name)?;
    host.enrol.servers = vec![format!("https://{server}").parse().map_err(anyhow::Error::msg)?];
    host.until(|standing| *standing == Standing::Pending)?;
    output(&mut host.approval(site, "--label seen=yes")?)?;
    wait_for("a certificate", 120, || Ok(host.ask(&Request::client(&host.statement.name)?).ok()))?;
    site.apply(&host.node())?;
    site.node_when(name, "to have its label", |node| node["metadata"]["labels"]["seen"] == "yes")?;
    Ok(host)
}

/// Either replica serves any host and tells it of changes at once. One leads, until it stops or is killed.
pub fn two(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::start(kit, lab)?;
    let leads = |replica: &Process| wait_for("a leader", 60, || Ok(replica.log().contains(" leads").then_some(())));
    let first = site.server.take().context("no server")?;
    leads(&first)?;
    let second = site.replica("second", &words("--listen [::]:7445 --health 127.0.0.1:7446"))?;
    assert!(get("http://127.0.0.1:7446/readyz").is_ok() && get("http://127.0.0.1:7446/other").is_err());

    let mut host = Simulated::new(&site, "a")?;
    assert_eq!(host.announce()?, Standing::Pending);
    host.enrol.servers[0].port = 7445;
    host.listen(|| site.billet(&["host", "approve", "a", "--fingerprint", &host.fingerprint()]))??;
    host.ask(&Request::client(&host.statement.name)?)?;
    host.listen(|| site.host_config("own", json!({ "host": "a" }), "time.servers = ['t']").map(|()| String::new()))??;
    assert_eq!(host.provision()?.layers.len(), 1);
    site.apply(&host.node())?;
    assert!(!second.log().contains(" leads"));

    // Revocation cuts the connection, and leaves neither Host nor Node.
    let revoke =
        || site.billet(&words("host revoke a")).inspect(|_| std::thread::sleep(std::time::Duration::from_secs(1)));
    assert!(matches!(host.listen(revoke)?, Err(LinkError::Unreachable(_))));
    assert_eq!((host.announce()?, site.get("node", "a")?), (Standing::Rejected, Value::Null));
    host.refused(&Request::client(&host.statement.name)?, "no Host approves this key");

    drop(first);
    enrol_through(&site, &format!("{IPV4}:7445"), "b")?;
    let third = site.replica("third", &[])?;
    kill(Pid::from_raw(second.id().try_into()?), Signal::SIGKILL)?;
    enrol_through(&site, &format!("{IPV4}:7443"), "c")?;
    assert!(site.kubectl(&words("get events -n kops-system"))?.contains("host/c"));
    leads(&third)
}

/// The API server is away when a host first calls, and again between its approval and its certificate.
pub fn outage(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::with(kit, lab, &Plan::IPV4)?;
    let machine = site.machine(1, "")?;
    site.cluster.stop();
    let mut host = Host::boot(lab, &machine)?;
    host.vm.expect("the server refused: cannot write a HostReport")?;

    site.cluster.restart(lab, &["--controllers=*,-certificatesigningrequest-signing-controller"])?;
    host.approve(&site)?;
    wait_for("a request to be filed", 120, || Ok(site.kubectl(&words("get csr -o name"))?.chars().next()))?;
    host.vm.forget();
    site.cluster.stop();
    host.vm.expect("the server refused: cannot read the Host")?;
    site.cluster.restart(lab, &[])?;
    host.ready(&site)?;
    site.run(&pods::probe("probe"))?;
    site.serves("probe", "web", 80)?;
    site.server.as_ref().context("no server")?.check()
}

fn read_archive(path: &std::path::Path) -> Result<Image> {
    let mut files = BTreeMap::new();
    for entry in tar::Archive::new(std::fs::File::open(path)?).entries()? {
        let (mut entry, mut bytes) = (entry?, Vec::new());
        entry.read_to_end(&mut bytes)?;
        files.insert(entry.path()?.display().to_string().replace("blobs/sha256/", "sha256:"), bytes);
    }
    let mut take = |name: &Value| files.remove(name.as_str().unwrap_or_default()).context("the archive lacks a file");
    let index: Value = serde_json::from_slice(&take(&json!("index.json"))?)?;
    let manifest = take(&index["manifests"][0]["digest"])?;
    let parts: Value = serde_json::from_slice(&manifest)?;
    Ok(Image { config: take(&parts["config"]["digest"])?, layer: take(&parts["layers"][0]["digest"])?, manifest })
}

/// The printed manifests run two replicas from the packed image, and each can be deleted in turn.
pub fn in_cluster(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::with(kit, lab, &Plan::IPV4)?;
    let mut host = Host::boot(lab, &Machine { memory_mib: 1536, ..site.machine(1, "")? })?;
    output(site.command(&words("server-image --offline --out")).arg(lab.path("server.tar")))?;
    registry::push("billet-server", "1", &read_archive(&lab.path("server.tar"))?)?;
    host.name = host.listed(&site)?["name"].as_str().context("the entry has no name")?.into();
    site.billet(&["host", "approve", &host.name, "--fingerprint", &host.fingerprint, "--role", "control-plane"])?;
    let server = format!("{}:30443", host.node_ips(&site)?);

    // Under the strictest of the Pod Security Standards.
    site.kubectl(&words("label namespace kops-system pod-security.kubernetes.io/enforce=restricted"))?;
    let manifests = site.billet(&["install", "--print", "--image", &format!("{DOMAIN}/billet-server:1")])?;
    site.kubectl(&["apply", "--server-side", "-f", &lab.write("install.yaml", manifests)?])?;
    let ready = wait_for("two ready replicas", 400, || {
        let pods: Value = serde_json::from_str(&site.kubectl(&words("get pods -n kops-system -o json"))?)?;
        let ready = pods["items"].as_array().into_iter().flatten().filter(|pod| is_ready(pod));
        let names: Vec<String> = ready.filter_map(|pod| pod["metadata"]["name"].as_str().map(String::from)).collect();
        Ok(Some(names).filter(|names| names.len() == 2))
    })?;
    site.server = None;
    for (number, pod) in ready.iter().enumerate() {
        site.kubectl(&["delete", "pod", "-n", "kops-system", pod])?;
        let simulated = enrol_through(&site, &server, &format!("host-{number}"))?;
        let Standing::Approved { cluster, .. } = simulated.announce()? else { anyhow::bail!("it is not approved") };
        assert_eq!(cluster.api_server.map(|server| server.to_string()), Some(format!("https://{IPV4}:6443")));
        simulated.ask(&Request::serving(&simulated.statement.name, &[[192, 0, 2, 77].into()])?)?;
    }
    assert_eq!(
        site.hosts()?.iter().find(|entry| entry["name"] == "host-1").context("no entry")?["source"],
        json!(IPV4)
    );
    Ok(())
}
