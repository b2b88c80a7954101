//! From one minor version of Kubernetes to the next.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use billet_qemu::{Lab, output, wait_for};
use serde_json::{Value, json};

use super::in_order;
use crate::support::{Host, Kit, Plan, Site, pods, refused};

pub const OLD: &str = "1.33";
const NODE_PORT: u16 = 30_080;

fn old_site<'a>(kit: &'a Kit, lab: &'a Lab) -> Result<Site<'a>> {
    let mut site = Site::with(kit, lab, &Plan { kubernetes: Some(OLD), ..Plan::DUAL })?;
    site.open_shop()?;
    site.serve(&["--releases", "releases"])?;
    Ok(site)
}

fn kubelet(site: &Site, host: &Host) -> Result<String> {
    Ok(site.get("node", &host.name)?["status"]["nodeInfo"]["kubeletVersion"].as_str().unwrap_or_default().into())
}

/// A host that is ahead of its cluster stays out and says why, and joins by itself once the cluster has caught up.
pub fn skew(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = old_site(kit, lab)?;
    let mut host = Host::boot(lab, &site.machine(1, "")?)?;
    host.approve(&site)?;
    host.vm.expect("this host does not join: kubelet 1.34")?;
    let diagnosis = site.command(&["doctor", &host.name]).output()?;
    in_order(&String::from_utf8(diagnosis.stdout)?, &["newer minor version than the API server's 1.33"])?;
    assert!(host.vm.find("phase kubelet").is_none() && site.get("node", &host.name)?.is_null());
    site.cluster.upgrade(lab, kit.control_plane(None)?.servers)?;
    host.ready(&site).map(drop)
}

/// Two workers go from 1.33 to 1.34 under a Deployment that never stops answering, and then one goes back.
pub fn two_workers(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = old_site(kit, lab)?;
    site.build("1.0.0", "", &["--kubernetes", OLD])?;
    site.publish("2.0.0", "", &[])?;
    let join = |number| Host::join(&site, &site.machine_on(number, "1.0.0", "")?);
    let hosts = [join(1)?, join(2)?];
    let (mut template, labels) = (pods::web("web"), json!({ "matchLabels": { "app": "web" } }));
    template["spec"]["containers"][0]["readinessProbe"] =
        json!({ "tcpSocket": { "port": pods::PORT }, "timeoutSeconds": 10 });
    // An evicted pod gets SIGTERM while kube-proxy is still taking it out of its Service, on any system.
    template["spec"]["containers"][0]["lifecycle"] = json!({ "preStop": { "sleep": { "seconds": 5 } } });
    let (metadata, template) =
        (json!({ "name": "web" }), json!({ "metadata": template["metadata"], "spec": template["spec"] }));
    let deployment = json!({ "replicas": 2, "selector": labels, "template": template });
    let ports = json!([{ "port": pods::PORT, "nodePort": NODE_PORT }]);
    for (version, kind, spec) in [
        ("apps/v1", "Deployment", deployment),
        ("policy/v1", "PodDisruptionBudget", json!({ "minAvailable": 1, "selector": labels })),
        ("v1", "Service", json!({ "type": "NodePort", "selector": { "app": "web" }, "ports": ports })),
    ] {
        site.apply(&json!({ "apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec }))?;
    }
    wait_for("two replicas", 300, || {
        Ok((site.get("deployment", "web")?["status"]["readyReplicas"] == 2).then_some(()))
    })?;

    let check = json!({ "path": "/apis/apps/v1/namespaces/default/deployments/web", "field": "/status/readyReplicas", "equals": 2 });
    let fleet = json!({ "release": "2.0.0", "groups": [{ "name": "*", "check": check }] });
    refused(&mut site.reconcile(&fleet, &["--yes"])?, "newer minor version than the API server's 1.33")?;
    assert!(site.rollout().is_err());
    site.cluster.upgrade(lab, kit.control_plane(None)?.servers)?;

    // The rollout is ordered by someone with no more than the role for it, and waits for the right to its check.
    let releaser = site.account("releaser", "billet-releaser")?;
    output(&mut site.reconcile(&fleet, &["--yes", "--no-wait", "--kubeconfig", &releaser])?)?;
    wait_for("the check to hold it", 120, || {
        Ok(site.rollout()?["status"]["waiting"].to_string().find("may not read it"))
    })?;
    assert!(site.billet(&["reconcile", "--pause"])?.contains("Paused, with 2 to go"));
    site.kubectl(&[
        "create",
        "rolebinding",
        "check",
        "--clusterrole=view",
        "--serviceaccount=kops-system:billet-server",
    ])?;

    let ip = |host: &Host| anyhow::Ok(Host::ips(&site.get("node", &host.name)?)[0]);
    let urls = [ip(&hosts[0])?, ip(&hosts[1])?].map(|ip| format!("http://{ip}:{NODE_PORT}"));
    wait_for("the Service", 180, || Ok(urls.iter().all(|url| answers(url)).then_some(())))?;
    let is_over = AtomicBool::new(false);
    let (asked, unanswered) = std::thread::scope(|scope| {
        let client = scope.spawn(|| visit(&urls, &is_over));
        let rolled = roll(&mut site, &hosts);
        is_over.store(true, Ordering::Relaxed);
        rolled.map(|()| client.join().unwrap_or_default())
    })?;
    println!("  {unanswered} of {asked} requests went unanswered");
    ensure!(asked > 100 && unanswered == 0, "the Deployment stopped answering");
    for host in &hosts {
        assert!(kubelet(&site, host)?.starts_with("v1.34") && host.vm.boots() == 2);
        assert_eq!(site.get("node", &host.name)?["spec"]["unschedulable"], Value::Null);
    }

    let [host, other] = hosts;
    drop(other);
    host.vm.forget();
    assert!(site.billet(&["rollback", &host.name])?.contains("will reboot into 1.0.0"));
    assert_eq!(Host::read_fingerprint(&host.vm)?, host.fingerprint);
    assert_eq!(site.settled_on(&host.fingerprint, "1.0.0")?["previous"], "2.0.0");
    assert!(kubelet(&site, &host)?.starts_with("v1.33"));
    wait_for("the rollout to stop", 60, || {
        Ok(site.rollout()?["status"]["stopped"].to_string().find("ordered a rollback"))
    })?;
    refused(&mut site.command(&["reconcile", "--yes"]), "--retry tries it again")
}

/// Neither the command nor the server that began it is there at the end.
fn roll(site: &mut Site, hosts: &[Host; 2]) -> Result<()> {
    site.billet(&["reconcile", "--yes", "--no-wait"])?;
    wait_for("the first reboot", 600, || Ok(hosts.iter().find_map(|host| host.vm.find("rebooting"))))?;
    site.serve(&["--releases", "releases"])?;
    let (is_done, said) = site.roll_out(site.command(&["reconcile"]))?;
    ensure!(is_done, "{said}");
    in_order(&said, &["on trial", "back in service", "draining", "default/web-", "on trial", "back in service", "Done"])
}

fn answers(url: &str) -> bool {
    let client: ureq::Agent =
        ureq::Agent::config_builder().proxy(None).timeout_global(Some(Duration::from_secs(3))).build().into();
    client.get(url).call().is_ok()
}

/// Asks as a load balancer would, which tries the other node when one fails, and each of them twice.
fn visit(urls: &[String; 2], is_over: &AtomicBool) -> (usize, usize) {
    let (mut asked, mut unanswered, mut last) = (0, 0, 0);
    while !is_over.load(Ordering::Relaxed) {
        match (last..last + 4).map(|turn| turn % 2).find(|node| answers(&urls[*node])) {
            Some(node) => last = node,
            None => unanswered += 1,
        }
        asked += 1;
        std::thread::sleep(Duration::from_millis(500));
    }
    (asked, unanswered)
}
