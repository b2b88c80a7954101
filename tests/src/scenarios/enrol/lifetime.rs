//! Years of a host's life: certificates expire, keys and authorities change, and disks fail.

use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use billet_api::identity::PublicKey;
use billet_qemu::network::{self, BRIDGE};
use billet_qemu::pki::Authority;
use billet_qemu::{Lab, output, wait_for};
use serde_json::{Value, json};

use crate::support::{Host, Kit, Plan, Simulated, Site, pods, refused, words};

/// What a host has stored, seen from a probe.
fn enrolment(site: &Site) -> Result<Value> {
    Ok(serde_json::from_str(&site.eventually("probe", "cat /host/state/enrolment.json")?)?)
}

fn current_keys(site: &Site) -> Result<Vec<PublicKey>> {
    let shown: Value = serde_json::from_str(&site.billet(&words("key show --json"))?)?;
    Ok([&shown["serverKey"], &shown["spareKey"]].iter().filter_map(|key| key.as_str()?.parse().ok()).collect())
}

/// One step of a rotation of the cluster's authority. The API server goes on publishing an old client authority until
/// that ConfigMap is deleted.
fn change_authorities(site: &mut Site, change: impl FnOnce(&mut Vec<std::sync::Arc<Authority>>)) -> Result<()> {
    change(&mut site.cluster.authorities()?.trusted);
    site.cluster.restart(site.lab, &[])?;
    site.kubectl(&words("delete configmap -n kube-system extension-apiserver-authentication"))?;
    let bundle = std::fs::read_to_string(site.lab.path("ca.crt"))?;
    wait_for("the cluster to publish its authorities", 120, || {
        let read = |name: &str| {
            site.kubectl(&[
                "get",
                "configmap",
                "-n",
                "kube-system",
                name,
                "-o",
                "jsonpath={.data['ca\\.crt','client-ca-file']}",
            ])
        };
        let published =
            ["kube-root-ca.crt", "extension-apiserver-authentication"].map(|name| read(name).unwrap_or_default());
        Ok(published.iter().all(|text| text.trim() == bundle.trim()).then_some(()))
    })?;
    site.serve(&[])
}

/// The server's key is rotated, lost and recovered, and hosts follow from wherever they were.
pub fn keys(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::start(kit, lab)?;
    let (sleeper, mut awake) = (Simulated::new(&site, "sleeper")?, Simulated::new(&site, "awake")?);
    let follows = |site: &Site, host: &Simulated| {
        let keys = current_keys(site)?;
        wait_for("the host to follow", 60, || Ok(host.trusted().ok().filter(|trusted| *trusted == keys)))
    };
    awake.approve(&site)?;
    assert!(awake.listen(|| site.billet(&words("key rotate")))?.is_err(), "a rotation ends every connection");
    let spare = lab.path("spare.json").display().to_string();
    site.billet(&["key", "spare", &spare])?;
    refused(&mut site.command(&["key", "spare", &spare]), "it is there already")?;
    assert_eq!(lab.path("spare.json").metadata()?.permissions().mode() & 0o777, 0o600);
    let secret = site.kubectl(&words("get secret -n kops-system billet-server-key -o yaml"))?;
    let seed: Value = serde_json::from_slice(&std::fs::read(&spare)?)?;
    assert!(!secret.contains(seed["seed"].as_str().context("no seed")?));
    site.billet(&words("key rotate"))?;
    awake.enrol.server_keys = follows(&site, &awake)?;
    assert_eq!((awake.enrol.server_keys.len(), follows(&site, &sleeper)?), (2, awake.enrol.server_keys.clone()));

    // The Secret is lost, and the next server makes a key that nobody knows.
    let stolen =
        lab.write("stolen.yaml", site.kubectl(&words("get secret -n kops-system billet-server-key -o json"))?)?;
    site.kubectl(&words("delete secret -n kops-system billet-server-key"))?;
    awake.announce()?;
    site.serve(&[])?;
    assert!(awake.announce().is_err_and(|error| error.to_string().contains("not one that this host trusts")));
    site.billet(&["key", "recover", &spare])?;
    follows(&site, &sleeper)?;
    awake.enrol.server_keys = follows(&site, &awake)?;

    // Whoever has the old Secret can no longer pose as the server.
    site.kubectl(&["replace", "--force", "-f", &stolen])?;
    wait_for("the old key to be refused", 60, || {
        Ok(awake.announce().err().filter(|e| e.to_string().contains("not one that")))
    })?;
    Ok(())
}

/// A renewal restarts no kubelet and takes no pod out of its Service, and a node outlives its first certificates.
pub fn renew(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::start(kit, lab)?;
    site.serve(&["--certificate-lifetime", "10m"])?;
    let host = Host::join(&site, &site.machine(1, "")?)?;
    site.run(&pods::probe("probe"))?;
    let expiry = enrolment(&site)?["serving"]["notAfter"].as_u64().context("no serving certificate")?;
    let mut probed = pods::web("probed");
    probed["spec"]["containers"][0]["readinessProbe"] = json!({ "tcpSocket": { "port": pods::PORT } });
    let standing = |pod: Value| {
        Ok::<_, anyhow::Error>((site.pids("probe", "/usr/bin/kubelet")?, pod["status"]["conditions"].clone()))
    };
    let before = standing(site.run(&probed)?)?;
    wait_for("the serving certificate to be renewed", 400, || {
        std::thread::sleep(Duration::from_secs(5));
        Ok((enrolment(&site)?["serving"]["notAfter"] != expiry).then_some(()))
    })?;
    std::thread::sleep(Duration::from_secs(30));
    assert_eq!(standing(site.get("pod", "probed")?)?, before);
    wait_for("the first certificates to expire", 900, || {
        Ok((UNIX_EPOCH.elapsed()?.as_secs() > expiry + 70).then_some(()))
    })?;
    site.serves("probe", "web", 80)?;
    assert_eq!((site.restarts("probe")?, &enrolment(&site)?["restarts"]), (json!(0), &json!(0)));
    host.untroubled()
}

/// The cluster's authority and the server's key are rotated under a running host whose config names the old ones.
pub fn rotate(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::with(kit, lab, &Plan::IPV4)?;
    let host = Host::join(&site, &site.machine(1, "")?)?;
    site.run(&pods::probe("probe"))?;
    let trusts = |site: &Site, count: usize| {
        let script = "cat /host/etc/kubernetes/pki/ca.crt /host/etc/kubernetes/pki/client-ca.crt | grep -c BEGIN";
        site.eventually("probe", &format!("{script} | grep -x {}", 2 * count))
    };
    let new = Authority::new()?.into();
    change_authorities(&mut site, |trusted| trusted.push(new))?;
    trusts(&site, 2)?;
    site.billet(&words("key rotate"))?;
    host.vm.expect(&format!("server key: now trusting {}", current_keys(&site)?[0]))?;
    change_authorities(&mut site, |trusted| trusted.reverse())?;
    site.serves("probe", "during", 80)?;
    change_authorities(&mut site, |trusted| trusted.truncate(1))?;
    trusts(&site, 1)?;
    site.serves("probe", "after", 81)?;
    assert_eq!((site.restarts("probe")?, &enrolment(&site)?["serverKeys"]), (json!(0), &json!(current_keys(&site)?)));
    Ok(())
}

/// A host is approved on a bench and boxed. It wakes on another subnet with expired certificates. Then it sleeps
/// through a new cluster authority, two new server keys, and the loss of the last.
pub fn sleep(kit: &Kit, lab: &Lab) -> Result<()> {
    const LIFETIME: u64 = 45;
    let mut site = Site::with(kit, lab, &Plan::IPV4)?;
    site.cluster.restart(lab, &[&format!("--cluster-signing-duration={LIFETIME}s")])?;
    let machine = site.machine(1, "")?;
    let host = Host::join(&site, &machine)?;
    let (name, fingerprint) = (host.name.clone(), host.fingerprint.clone());
    drop(host);
    site.cluster.restart(lab, &[])?;
    site.dnsmasq = None;
    network::ip(&format!("address add 198.51.100.1/24 dev {BRIDGE}"))?;
    site.dnsmasq = Some(network::dnsmasq(lab, &["--dhcp-range=198.51.100.100,198.51.100.199,2m"])?);
    std::thread::sleep(Duration::from_secs(LIFETIME));

    // The server comes last, so that kubelet has already started with what it had.
    let (earlier, _) = (site.get("node", &name)?, site.server.take());
    let host = Host { name: name.clone(), ..Host::boot(lab, &machine)? };
    host.vm.expect("the node's certificate has expired")?;
    host.vm.expect("billet: phase kubelet")?;
    site.serve(&[])?;
    assert!(Host::listed_ips(&host.ready_after(&site, &earlier)?).starts_with("198.51.100."));
    site.run(&pods::probe("probe"))?;
    site.serves("probe", "moved", 80)?;
    drop(host);

    let (new, spare) = (Authority::new()?.into(), lab.path("spare.json").display().to_string());
    site.billet(&["key", "spare", &spare])?;
    site.billet(&words("key rotate"))?;
    site.kubectl(&words("delete secret -n kops-system billet-server-key"))?;
    site.billet(&["key", "recover", &spare])?;
    change_authorities(&mut site, |trusted| *trusted = vec![new])?;
    let host = Host::wake(&site, &machine, &name)?;
    site.serves("probe", "rotated", 81)?;
    assert_eq!((&host.fingerprint, &enrolment(&site)?["serverKeys"]), (&fingerprint, &json!(current_keys(&site)?)));
    Ok(())
}

/// A new disk, and so a new key, gets all that the old one had.
pub fn replace(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::with(kit, lab, &Plan { pods: "", ..Plan::IPV4 })?;
    site.host_config("own", json!({ "host": "edge" }), "kubelet.maxPods = 33")?;
    let mut old = Host::boot(lab, &site.machine(1, "")?)?;
    let proposed = old.listed(&site)?["name"].as_str().context("the entry has no name")?.to_owned();
    let options = "--name edge --label rack=7 --taint lab.test/own:PreferNoSchedule --instance-group far --pod-cidr 10.244.7.0/24";
    site.billet(&[vec!["host", "approve", &proposed, "--fingerprint", &old.fingerprint], words(options)].concat())?;
    old.name = "edge".into();
    let before = old.ready(&site)?;
    refused(
        &mut Simulated::new(&site, "six")?.approval(&site, "--pod-cidr fd00:1::/96")?,
        "of six is IPv6, a family that the cluster does not use",
    )?;
    let old_fingerprint = old.fingerprint.clone();
    drop(old);

    let mut new = Host::boot(lab, &site.machine(1, "")?)?;
    assert_eq!((&new.listed(&site)?["state"], new.fingerprint != old_fingerprint), (&json!("pending"), true));
    let replace = |fingerprint: &str| site.command(&["host", "replace", "edge", "--fingerprint", fingerprint]);
    refused(&mut replace(&"0".repeat(32)), "no host with this fingerprint")?;
    output(&mut replace(&new.fingerprint))?;
    new.name = "edge".into();
    let after = new.ready_after(&site, &before)?;
    let kept = |node: &Value| {
        let labels = &node["metadata"]["labels"];
        json!([
            labels["rack"],
            labels["kops.k8s.io/instancegroup"],
            node["spec"]["podCIDR"],
            node["spec"]["taints"][0]["key"],
            node["status"]["capacity"]["pods"]
        ])
    };
    assert_eq!(
        (kept(&after), kept(&before)),
        (kept(&before), json!(["7", "far", "10.244.7.0/24", "lab.test/own", "33"]))
    );
    assert!(site.run(&pods::web("web"))?["status"]["podIP"].to_string().contains("10.244.7."));
    assert_eq!(site.exec("web", "echo reached")?, "reached");
    let states: Vec<Value> = site.hosts()?.iter().map(|entry| json!([entry["fingerprint"], entry["state"]])).collect();
    assert_eq!(states, [json!([old_fingerprint, "rejected"]), json!([new.fingerprint, "approved"])]);
    new.untroubled()
}
