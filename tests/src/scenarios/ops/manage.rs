//! Asking hosts, and giving them commands.

use std::io::Read;

use anyhow::{Context, Result};
use billet_qemu::network::IPV4;
use billet_qemu::{Lab, wait_for};
use serde_json::{Value, json};

use crate::support::{Host, Kit, Plan, Site, get, pods, refused, sites};

const PASSWORD: &str = "correct-horse-battery";

/// Every reading, before approval and after it, and a reboot by someone who may and someone who may not.
pub fn everyday(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::start(kit, lab)?;
    site.serve(&["--health=127.0.0.1:7444"])?;
    let mut machine = site.machine(1, "[node]\nname = 'edge-1'")?;
    machine.extra.extend(["-device", "VGA,xres=1024,yres=400"].map(String::from));
    let mut host = Host::boot(lab, &machine)?;
    host.listed(&site)?;
    assert_eq!(site.json(&["status", &host.fingerprint])?["phase"], "awaiting-approval");
    site.diagnosed("edge-1", "approval", "not approved")?;
    wait_for("the QR code on the screen", 60, || {
        Ok(host.scan_screen(kit, lab).ok().filter(|text| *text == host.fingerprint))
    })?;

    let login = ["--docker-server=private.test", "--docker-username=u", &format!("--docker-password={PASSWORD}")];
    site.kubectl(&[&["create", "secret", "docker-registry", "-n", "billet-secrets", "login"], &login[..]].concat())?;
    site.host_config("site", json!({ "secrets": ["login"] }), "")?;
    host.approve(&site)?;
    let node = host.ready(&site)?;
    site.run(&pods::probe("probe"))?;
    site.diagnosed("edge-1", "", "")?;
    site.eventually(
        "probe",
        &format!("grep {} /host/dev/vcs2 | grep 'Phase *kubelet' | grep -q 'is Ready'", host.fingerprint),
    )?;
    readings(&site, &node)?;
    // Beside the record's, these are the ports of kubelet, kube-proxy and the pod.
    let ports =
        "netstat -ltn | awk '/LISTEN/ && $4 !~ /^(127|::1)/ { sub(/.*:/, \"\", $4); print $4 }' | sort -nu | xargs";
    assert_eq!(site.exec("probe", ports)?, "7480 8080 10250 10256");

    let reader = site.account("reader", "billet-reader")?;
    assert!(site.billet(&["status", "edge-1", "--kubeconfig", &reader])?.contains("approved as edge-1"));
    for change in [&["reboot"][..], &["poweroff"], &["reset", "--yes"], &["host", "retire", "--yes", "--no-drain"]] {
        refused(
            site.command(change).args(["edge-1", "--kubeconfig", &reader]),
            "cannot create resource \"hostactions\"",
        )?;
    }
    let spec = json!({ "host": "edge-1", "order": { "verb": "reboot" }, "key": "", "user": "someone-else" });
    let metadata = json!({ "name": "a", "namespace": "kops-system" });
    let forged =
        site.apply(&json!({ "apiVersion": "billet.dev/v1", "kind": "HostAction", "metadata": metadata, "spec": spec }));
    assert!(forged.is_err_and(|error| error.to_string().contains("spec.user must be admin")));
    site.exec("probe", &format!("echo 'a program let slip {PASSWORD}' >> /host/run/billet/log/kubelet.log"))?;
    host.untroubled()?;

    host.vm.forget();
    site.billet(&["reboot", "edge-1", "--kubeconfig", &site.account("operator", "billet-operator")?])?;
    host.vm.expect("BdsDxe: starting")?;
    host.ready_after(&site, &node)?;
    let cause = "system:serviceaccount:default:operator ordered a reboot";
    assert_eq!(site.json(&["status", "edge-1"])?["lastShutdown"], cause);
    assert!(site.server.as_ref().is_some_and(|server| server.log().contains(cause)));
    site.agent_event("Booted", cause)?;
    assert!(site.billet(&["logs", "edge-1", "--previous"])?.contains("init: stopping 1 pods"));
    assert_eq!(site.kubectl(&["get", "hostactions", "-A", "-o", "name"])?, "");

    let archive = site.billet(&["support", "edge-1", "--out", &lab.path("support.tar.gz").display().to_string()])?;
    let mut all = String::new();
    flate2::read::GzDecoder::new(std::fs::File::open(archive.trim())?).read_to_string(&mut all)?;
    assert!(
        ["doctor.json", "logs/previous/kernel.log", "Linux version", "let slip [secret]"]
            .iter()
            .all(|text| all.contains(text))
    );
    let held = site.eventually("probe", "cat /host/state/identity.json /host/state/enrolment.json")?;
    let values = held.lines().filter_map(|line| line.trim().split_once("\": \""));
    let secrets = values.filter(|(key, _)| ["\"seed", "\"key", "\"token"].contains(key));
    let secrets: Vec<&str> =
        secrets.filter_map(|(_, text)| text.split("\\n").max_by_key(|piece| piece.len())?.get(..40)).collect();
    assert!(secrets.len() == 4 && secrets.iter().chain([&PASSWORD]).all(|secret| !all.contains(secret)));
    Ok(())
}

fn readings(site: &Site, node: &Value) -> Result<()> {
    let (net, ips) = (site.json(&["net", "edge-1"])?, Host::ips(node));
    assert_eq!((&net["nodeIPs"], &net["leases"][0]["server"]), (&json!(ips), &json!(IPV4)), "{net:#}");
    assert!(net["reasons"][0].is_string() && net["routes"].to_string().contains("0.0.0.0/0"), "{net:#}");
    assert!(site.billet(&["net", "edge-1"])?.contains("virtio_net"));
    for (log, line) in [
        ("agent", "phase kubelet"),
        ("kernel", "] Linux version"),
        ("containerd", "starting containerd"),
        ("kubelet", "Started kubelet"),
        ("default/probe", "probe is serving"),
    ] {
        assert!(site.billet(&["logs", "edge-1", log])?.contains(line), "{log}");
    }
    assert_eq!(site.billet(&["logs", "edge-1", "kubelet", "-n", "3"])?.lines().count(), 3);
    refused(&mut site.command(&["logs", "edge-1", "default/other"]), "no log of the pod default/other")?;
    let follower =
        site.until_it_says("follow", site.command(&["logs", "edge-1", "default/probe", "-f"]), "is serving")?;
    let shell = *site.pids("probe", "/bin/sh -c mkdir")?.first().context("the pod has no shell")?;
    site.exec("probe", &format!(r"printf 'later \033[2J\n' > /proc/{shell}/fd/1"))?;
    wait_for("the followed log", 60, || Ok(follower.log().find(r"later \u{1b}[2J")))?;

    let own = get(&format!("http://{}:7480/metrics", ips.first().context("no node IP")?))?;
    assert!(
        own.contains("billet_step_ok{step=\"node\"} 1\n") && own.contains("\nprocess_resident_memory_bytes "),
        "{own}"
    );
    assert_eq!(site.json(&["metrics", "edge-1"])?["billet_service_up{service=\"kubelet\"}"], 1.0);
    assert!(get("http://127.0.0.1:7444/metrics")?.contains("billet_hosts{state=\"approved\"} 1\n"));
    site.agent_event("CertificateIssued", "a new client certificate")
}

/// The host gains an address, and so calls the server anew, while a command for it is held up in the network.
pub fn in_flight(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::with(kit, lab, &Plan { dnsmasq: Plan::IPV4.dnsmasq, ..Plan::DUAL })?;
    site.serve(&["--health=127.0.0.1:7444"])?;
    let host = Host::boot(lab, &site.machine(1, "")?)?;
    host.listed(&site)?;
    wait_for("the host to wait", 60, || Ok(get("http://127.0.0.1:7444/metrics")?.find("billet_hosts_connected 1\n")))?;

    site.nft(
        "table inet lab {\ncounter calls {}\n\
         chain out { type filter hook output priority 0; oifname lab0 tcp sport 7443 drop; }\n\
         chain in { type filter hook input priority 0;\n\
         iifname lab0 tcp dport 7443 tcp flags syn counter name calls; }\n}",
    )?;
    let _operator = lab.spawn("operator", site.command(&["poweroff", &host.fingerprint]))?;
    wait_for("the command to leave", 30, || {
        Ok(site.server.as_ref().and_then(|it| it.log().find("ordered a power-off")))
    })?;
    let _radvd = site.radvd("")?;
    wait_for("the host to call anew", 30, || Ok((site.counted("inet lab calls", "packets")? > 0).then_some(())))?;
    assert!(host.vm.find("ordered a power-off").is_none());

    site.block(None)?;
    host.vm.expect("ordered a power-off").map(drop)
}

/// Two hosts with one address, each behind a router of its own and at another replica. Then the API server goes.
pub fn nat(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::with(kit, lab, &Plan::IPV4)?;
    let _second = site.replica("second", &["--listen=[::]:7445"])?;
    let (mut hosts, mut routers) = (Vec::new(), Vec::new());
    for number in [1, 2] {
        let own = sites::config();
        let mut host = Host::boot(lab, &site.machine(number, &format!("[node]\nname = 'shop-{number}'\n{own}"))?)?;
        let router = sites::router(&site, number, 10 + number, "masquerade")?;
        host.approve(&site)?;
        host.ready(&site)?;
        hosts.push(host);
        routers.push(router);
        site.config = site.config.replace(":7443", ":7445");
    }
    let reads_each = |site: &Site, more: &[&str]| {
        for host in &hosts {
            let status = site.json(&[&["status", &host.name], more].concat())?;
            assert_eq!(
                (&status["fingerprint"], &status["nodeIPs"]),
                (&json!(host.fingerprint), &json!(["192.168.1.10"]))
            );
        }
        anyhow::Ok(())
    };
    reads_each(&site, &[])?;

    let [full, reading, lost] = ["full", "reading", "lost"].map(|name| lab.path(name).display().to_string());
    for arguments in
        [&["on-call", &full][..], &["desk", &reading, "--read-only"], &["lost", &lost], &["lost", "--remove"]]
    {
        site.billet(&[&["key", "rescue"], arguments].concat())?;
    }
    site.cluster.stop();
    refused(&mut site.command(&["status", "shop-1"]), "Connection refused")?;
    reads_each(&site, &["--rescue-key", &reading])?;
    let found = site.json(&["doctor", "shop-1", "--rescue-key", &reading])?;
    assert!(found["first"]["detail"].to_string().contains("cannot reach the API server"), "{found:#}");
    refused(&mut site.command(&["status", "shop-1", "--rescue-key", &lost]), "no such rescue key")?;
    refused(&mut site.command(&["poweroff", "shop-1", "--rescue-key", &reading]), "may only read")?;

    site.billet(&["poweroff", "shop-2", "--rescue-key", &full])?;
    hosts[1].vm.expect("on-call (by rescue key) ordered a power-off")?;
    hosts[1].vm.until_off()?;
    hosts[0].vm.forget();
    site.billet(&["reboot", "shop-1", "--rescue-key", &full])?;
    hosts[0].vm.expect("billet: phase kubelet")?;
    assert!(site.billet(&["logs", "shop-1", "--previous", "--rescue-key", &reading])?.contains("ordered a reboot"));
    Ok(())
}
