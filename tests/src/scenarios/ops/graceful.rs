//! A shutdown as Kubernetes defines it, and the commands that drain and wait for one.

use std::process::Stdio;

use anyhow::{Context, Result};
use billet_image::oci;
use billet_qemu::Lab;
use billet_qemu::network::DOMAIN;
use serde_json::{Value, json};

use crate::support::{Host, Kit, Site, is_ready, pods, refused, registry};

fn say(what: &str) -> String {
    format!("echo pod {what} > /host/dev/ttyS0")
}

fn said(host: &Host) -> Vec<String> {
    host.vm.console().into_iter().filter_map(|line| Some(line.text.strip_prefix("pod ")?.into())).collect()
}

/// BusyBox as `quitter`, whose stop signal is SIGUSR1.
fn push_quitter(kit: &Kit) -> Result<()> {
    let mut image = registry::busybox(&kit.tools, &[])?;
    let mut config: Value = serde_json::from_slice(&image.config)?;
    config["config"]["StopSignal"] = json!("SIGUSR1");
    image.config = serde_json::to_vec(&config)?;
    let mut manifest: Value = serde_json::from_slice(&image.manifest)?;
    manifest["config"]["digest"] = json!(oci::digest(&image.config));
    manifest["config"]["size"] = json!(image.config.len());
    image.manifest = serde_json::to_vec(&manifest)?;
    registry::push("quitter", "1", &image)
}

/// A container that tells the serial port of its signal, and of its end a second later.
fn container(name: &str, first: &str) -> Value {
    let trap = |signal: &str| {
        let (has, ends) = (say(&format!("{name} has {signal}")), say(&format!("{name} ends")));
        format!("trap '{has}; sleep 1; {ends}; exit' {signal}")
    };
    let mut container = pods::probe(name)["spec"]["containers"][0].take();
    container["args"] = json!([format!("{}; {}; {first} sleep 100000 & wait", trap("TERM"), trap("USR1"))]);
    container
}

/// It has two sidecars, and a hook of each kind.
fn shop() -> Value {
    let mut main = container("main", "");
    main["image"] = json!(format!("{DOMAIN}/quitter:1"));
    let hook = format!("sleep 3; {}", say("main has flushed"));
    main["lifecycle"] = json!({ "preStop": { "exec": { "command": ["sh", "-c", hook] } } });

    let cgi = format!("#!/bin/sh\n{}\necho Content-Type: text/plain\necho\n", say("proxy is asked to quit"));
    let serve = format!(
        "mkdir -p /www/cgi-bin; echo '{cgi}' > /www/cgi-bin/quit; chmod +x /www/cgi-bin/quit; httpd -p 9901 -h /www;"
    );
    let mut proxy = container("proxy", &serve);
    proxy["ports"] = json!([{ "name": "admin", "containerPort": 9901 }]);
    proxy["lifecycle"] = json!({ "preStop": { "httpGet": { "port": "admin", "path": "/cgi-bin/quit" } } });
    proxy["startupProbe"] = json!({ "tcpSocket": { "port": 9901 }, "periodSeconds": 1, "failureThreshold": 60 });
    let mut logger = container("logger", "");
    logger["lifecycle"] = json!({ "preStop": { "sleep": { "seconds": 1 } } });
    for sidecar in [&mut proxy, &mut logger] {
        sidecar["restartPolicy"] = json!("Always");
    }

    let mut pod = pods::web("shop");
    let volumes = pods::probe("shop")["spec"]["volumes"].take();
    pod["spec"] = json!({ "volumes": volumes, "initContainers": [proxy, logger], "containers": [main] });
    pod
}

fn is_in_service(site: &Site) -> Result<bool> {
    let (selector, field) = ("--selector=kubernetes.io/service-name=shop", "-o=jsonpath={..conditions.ready}");
    Ok(site.kubectl(&["get", "endpointslices", selector, field])?.contains("true"))
}

pub fn reboot(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    push_quitter(kit)?;
    let host = Host::join(&site, &site.machine(1, "")?)?;
    in_order(&site, &host).context("in order")?;
    drained(&site, &host).context("drained")?;
    without_runtime(&site, &host).context("without a runtime")
}

fn in_order(site: &Site, host: &Host) -> Result<()> {
    site.run(&shop())?;
    site.kubectl(&["expose", "pod", "shop", "--port=9901"])?;
    billet_qemu::wait_for("the pod to be in its Service", 60, || Ok(is_in_service(site)?.then_some(())))?;
    let before = site.get("node", &host.name)?;

    let operator = site.account("operator", "billet-operator")?;
    let mut command = site.command(&["reboot", &host.name, "--wait", "--timeout=300", "--kubeconfig", &operator]);
    let waiting = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    host.vm.expect("pod proxy is asked to quit")?;
    assert!(!is_in_service(site)?, "a hook ran while the pod was in its Service");
    let output = waiting.wait_with_output()?;
    assert!(output.status.success() && output.stdout.ends_with(b"has rebooted, and is Ready\n"), "{output:?}");
    let after = site.get("node", &host.name)?;
    assert!(is_ready(&after) && after["status"]["nodeInfo"]["bootID"] != before["status"]["nodeInfo"]["bootID"]);
    assert_eq!(
        said(host).join(", "),
        "proxy is asked to quit, main has flushed, main has USR1, main ends, \
         logger has TERM, logger ends, proxy has TERM, proxy ends"
    );
    assert!(host.vm.find("preStop").is_none() && host.vm.find("sending SIGTERM").is_none());

    assert_eq!(site.restarts("shop")?, 1);
    billet_qemu::wait_for("the pod to be in its Service again", 60, || Ok(is_in_service(site)?.then_some(())))
}

fn drained(site: &Site, host: &Host) -> Result<()> {
    let before = site.get("node", &host.name)?;
    refused(&mut site.command(&["reboot", &host.name, "--drain"]), "nothing was done")?;
    assert!(site.get("node", &host.name)?["spec"]["unschedulable"].is_null());

    let said = site.billet(&["reboot", &host.name, "--drain", "--force", "--timeout=300"])?;
    let steps = ["is drained", "is stopping its pods, and will reboot", "has rebooted, and is Ready", "is uncordoned"];
    assert_eq!(said, steps.map(|step| format!("{} {step}\n", host.name)).concat());
    assert!(site.get("pod", "shop")?.is_null() && site.get("node", &host.name)?["spec"]["unschedulable"].is_null());
    host.ready_after(site, &before).map(drop)
}

/// containerd hangs, so the pod gets SIGTERM from PID 1.
fn without_runtime(site: &Site, host: &Host) -> Result<()> {
    let mut pod = pods::probe("last");
    pod["spec"]["containers"] = json!([container("last", "")]);
    site.run(&pod)?;
    let containerd = site.pids("last", "/usr/bin/containerd --config")?[0];
    site.exec("last", &format!("(sleep 2; kill -STOP {containerd}; {}) > /dev/null 2>&1 &", say("froze containerd")))?;
    host.vm.expect("pod froze containerd")?;

    assert!(site.billet(&["poweroff", &host.name, "--wait", "--timeout=300"])?.ends_with("no longer answers\n"));
    assert!(host.vm.find("containerd does not answer").is_some() && host.vm.find("pod last ends").is_some());
    host.vm.until_off()
}
