//! Commands for many hosts, and what the cluster shows of them.

use anyhow::{Context, Result};
use billet_qemu::{Lab, output, wait_for};
use serde_json::{Value, json};

use crate::support::{Host, Kit, Site, get, refused, words};

pub const PACKAGES: [&str; 1] = ["promtool"];
const ALERTS: &str = include_str!("../../../../docs/alerts.yaml");

fn names(site: &Site, selector: &str) -> Result<String> {
    let all = site.json(&["host", "list", "-l", selector])?;
    Ok(billet_api::text::list(all.as_array().into_iter().flatten().filter_map(|host| host["name"].as_str())))
}

fn until_selected(site: &Site, selector: &str, expected: &str) -> Result<()> {
    let found = wait_for(&format!("{selector} to take {expected:?}"), 180, || {
        Ok((names(site, selector)? == expected).then_some(()))
    });
    found.with_context(|| site.billet(&["host", "list"]).unwrap_or_default())
}

pub fn two_hosts(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::start(kit, lab)?;
    site.serve(&["--health=127.0.0.1:7444"])?;
    output(kit.image_command(&lab.path("named")).arg("--release=1.1.0"))?;
    let watch = lab.spawn("watch", site.command(&["host", "list", "--watch"]))?;
    let machines = [
        site.machine(1, "[node]\nname = 'node-10'")?,
        site.flashed(2, &lab.path("named/billet.img"), "[node]\nname = 'node-2'")?,
    ];
    let mut hosts = [Host::boot(lab, &machines[0])?, Host::boot(lab, &machines[1])?];
    hosts.iter_mut().try_for_each(|host| host.approve(&site))?;
    let nodes = [hosts[0].ready(&site)?, hosts[1].ready(&site)?];
    assert_eq!(
        nodes[1]["status"]["nodeInfo"]["osImage"],
        format!("Billet {} (release 1.1.0)", env!("CARGO_PKG_VERSION"))
    );
    until_selected(&site, "!problem,config=applied", "node-2, node-10")?;
    assert_eq!(names(&site, "release!=1.1.0")?, "node-10");
    wait_for("the watch", 60, || {
        Ok(watch.log().lines().find(|line| words(line).starts_with(&["node-2", "approved", "Ready"])).map(drop))
    })?;
    assert_eq!(watch.log().matches("FINGERPRINT").count(), 1);
    drop(watch);

    readings(&site)?;
    configs(&site)?;
    alerts(&site, Host::ips(&nodes[0])[0].to_string())?;
    reboots(&site, &hosts)
}

fn readings(site: &Site) -> Result<()> {
    let reader = site.account("reader", "billet-reader")?;
    let status = site.json(&["status", "--all", "--kubeconfig", &reader])?;
    assert_eq!([&status[0]["status"]["name"], &status[1]["host"]], ["node-2", "node-10"]);
    assert_eq!(site.billet(&["doctor", "-l", "name=node-*"])?.matches("all is well").count(), 2);
    let lines = site.billet(&["logs", "--all", "kubelet", "-n", "1"])?;
    assert!(lines.lines().count() == 2 && lines.contains("node-2: ") && lines.contains("node-10: "), "{lines}");
    refused(&mut site.command(&["reboot", "--yes", "-l", "grup!=a"]), "did you mean `group`?")?;
    refused(&mut site.command(&["status", "-l", "group=a"]), "no approved host fits")?;

    let kubelet = || {
        let services = site.json(&["status", "node-2"])?["services"].take();
        services
            .as_array()
            .into_iter()
            .flatten()
            .find(|one| one["name"] == "kubelet")
            .cloned()
            .context("there is no kubelet")
    };
    refused(
        &mut site.command(&["restart", "node-2", "kubelet", "--kubeconfig", &reader]),
        "cannot create resource \"hostactions\"",
    )?;
    refused(&mut site.command(&["restart", "node-2", "sshd"]), "only: containerd, kube-proxy, kubelet")?;
    let (before, begun): (Value, _) = (kubelet()?, std::time::Instant::now());
    site.billet(&["restart", "node-2", "kubelet"])?;
    assert!(kubelet()?["pid"] != before["pid"] && kubelet()?["restarts"] == 0);
    let recent = site.billet(&["logs", "node-2", "--since", &format!("{}s", begun.elapsed().as_secs() + 3)])?;
    assert!(recent.contains("admin ordered a restart of kubelet") && !recent.contains("phase identity"), "{recent}");
    assert!(site.billet(&["logs", "node-2", "--since", "1h"])?.contains("phase identity"));
    Ok(())
}

fn configs(site: &Site) -> Result<()> {
    site.host_config("bad", json!({ "host": "node-10" }), "firewal.default = 'drop'")?;
    site.host_config("good", json!({ "host": "node-2" }), "shutdown.grace_seconds = 100")?;
    until_selected(site, "config=failed,problem=config", "node-10")?;
    wait_for("the HostConfigs' status", 60, || {
        let table = site.kubectl(&words("get hostconfigs -n kops-system --no-headers"))?;
        let has = |start: &str| table.lines().any(|line| words(line).starts_with(&words(start)));
        Ok((has("good node-2 1 1 0") && has("bad node-10 1 0 1 node-10:")).then_some(()))
    })?;
    wait_for("the metrics", 60, || {
        Ok(get("http://127.0.0.1:7444/metrics")?.find("billet_host_configs{state=\"failed\"} 1\n"))
    })?;
    site.kubectl(&words("delete hostconfig -n kops-system bad"))?;
    until_selected(site, "config=applied", "node-2, node-10")
}

/// promtool reads the rules and both pages, and each metric in a rule is on one of those.
fn alerts(site: &Site, host: String) -> Result<()> {
    let promtool = || site.kit.packages(&PACKAGES)?.command("site-promtool", "promtool");
    let fleet = json!({ "apiVersion": "billet.dev/v1", "kind": "Fleet", "metadata": { "name": "default" }, "spec": { "config": "version = 1\nshutdown.grace_seconds = 99" } });
    site.billet(&["reconcile", "--yes", "--file", &site.lab.write("fleet.json", fleet.to_string())?])?;
    let pages = [get("http://127.0.0.1:7444/metrics")?, get(&format!("http://{host}:7480/metrics"))?];
    assert!(
        ["billet_hosts_by_release{release=\"1.1.0\"} 1\n", "billet_rollout_phase{phase=\"Done\"} 1\n"]
            .iter()
            .all(|line| pages[0].contains(line)),
        "{}",
        pages[0]
    );
    for page in &pages {
        output(
            promtool()?.args(["check", "metrics"]).stdin(std::fs::File::open(site.lab.write("metrics.txt", page)?)?),
        )?;
    }
    output(promtool()?.args(["check", "rules", "--lint-fatal", &site.lab.write("alerts.yaml", ALERTS)?]))?;
    for name in
        ALERTS.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| word.starts_with("billet_"))
    {
        assert!(pages.concat().contains(&format!("# TYPE {name} ")), "{name}");
    }
    Ok(())
}

fn reboots(site: &Site, hosts: &[Host; 2]) -> Result<()> {
    let operator = site.account("operator", "billet-operator")?;
    refused(&mut site.command(&["reboot", "--all"]), "This reboots 2 hosts")?;
    let said = site.billet(&["reboot", "--all", "--yes", "--kubeconfig", &operator])?;
    let (first_back, second_goes) =
        (said.find("node-2 has rebooted, and is Ready"), said.find("node-10 is stopping its pods"));
    assert!(first_back.is_some() && first_back < second_goes && said.contains("2 of 2 hosts"), "{said}");

    site.billet(&["poweroff", "node-10", "--kubeconfig", &operator])?;
    hosts[0].vm.until_off()?;
    let doctor = site.command(&["doctor", "node-10"]).output()?;
    let said = String::from_utf8([doctor.stdout, doctor.stderr].concat())?;
    assert!(said.contains("default:operator ordered a power-off") && !said.contains("trying for up to"), "{said}");
    assert_eq!(names(site, "problem=power")?, "node-10");
    refused(&mut site.command(&["reboot", "-l", "name=node-2", "--yes", "--timeout=1"]), "out of service: node-10")
}
