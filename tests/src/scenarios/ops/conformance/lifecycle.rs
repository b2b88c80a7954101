//! How containers start, are probed, restart and end.

use anyhow::{Result, ensure};
use billet_api::config::overlay;
use billet_qemu::network::DOMAIN;
use serde_json::{Value, json};

use super::{remove, status_when};
use crate::support::{Host, Site, pods};

const SERVE: &str = "mkdir /www; touch /www/well; httpd -vv -f -p 8080 -h /www & echo $! > /pid; trap 'exit 0' TERM";

fn container(name: &str, script: &str, more: Value) -> Value {
    let mut container = json!({ "name": name, "image": format!("{DOMAIN}/busybox:1"), "args": [script] });
    overlay(&mut container, &more);
    container
}

fn create(site: &Site, name: &str, policy: &str, init: &[Value], containers: &[Value]) -> Result<()> {
    let mut pod = pods::web(name);
    let volumes = json!([{ "name": "shared", "emptyDir": {} }]);
    pod["spec"] =
        json!({ "restartPolicy": policy, "initContainers": init, "containers": containers, "volumes": volumes });
    site.apply(&pod)
}

fn shared() -> Value {
    json!({ "volumeMounts": [{ "name": "shared", "mountPath": "/shared" }] })
}

fn of<'a>(status: &'a Value, container: &str) -> &'a Value {
    let mut all = status["containerStatuses"].as_array().into_iter().flatten();
    all.find(|one| one["name"] == container).unwrap_or(&Value::Null)
}

/// Restart policies, exit statuses and termination messages.
pub fn endings(site: &Site, _: &Host) -> Result<()> {
    let fallback = || json!({ "terminationMessagePolicy": "FallbackToLogsOnError" });
    let elsewhere = json!({ "terminationMessagePath": "/dev/own-message", "securityContext": { "runAsUser": 1000 } });
    let ends = [
        (container("quiet", "echo log", fallback()), 0, Value::Null),
        (container("file", "printf file > /dev/termination-log", fallback()), 0, json!("file")),
        (container("log", "printf log; exit 3", fallback()), 3, json!("log")),
        (container("path", "printf path > /dev/own-message", elsewhere), 0, json!("path")),
    ];
    create(site, "never", "Never", &[], &ends.each_ref().map(|end| end.0.clone()))?;
    let once = "test -e /shared/ran || { touch /shared/ran; exit 1; }";
    create(site, "on-failure", "OnFailure", &[], &[container("main", once, shared())])?;
    create(site, "always", "Always", &[], &[container("main", "true", json!({}))])?;

    let status = status_when(site, "never", "fail", |status| status["phase"] == "Failed")?;
    for (container, code, message) in &ends {
        let own = of(&status, container["name"].as_str().unwrap_or_default());
        let end = &own["state"]["terminated"];
        let reason = if *code == 0 { "Completed" } else { "Error" };
        ensure!(end["exitCode"] == *code && end["message"] == *message && end["reason"] == reason, "{own}");
        ensure!(own["restartCount"] == 0, "{own}");
    }
    let status = status_when(site, "on-failure", "succeed", |status| status["phase"] == "Succeeded")?;
    ensure!(of(&status, "main")["restartCount"] == 1, "{status}");
    status_when(site, "always", "restart", |status| of(status, "main")["restartCount"].as_u64() > Some(0))?;
    remove(site, &["never", "on-failure", "always"])
}

/// They run in order, and one that fails holds up the rest.
pub fn init_containers(site: &Site, _: &Host) -> Result<()> {
    let steps = ["a", "b"].map(|name| container(name, &format!("printf {name} >> /shared/order"), shared()));
    let check = [container("main", "grep -x ab /shared/order", shared())];
    let failing = [container("a", "false", json!({}))];
    create(site, "in-order", "Never", &steps, &check)?;
    create(site, "gives-up", "Never", &failing, &check)?;
    create(site, "retries", "Always", &failing, &check)?;
    status_when(site, "in-order", "succeed", |status| status["phase"] == "Succeeded")?;
    let has_retried = |status: &Value| status["initContainerStatuses"][0]["restartCount"].as_u64() > Some(0);
    for status in [
        status_when(site, "gives-up", "fail", |status| status["phase"] == "Failed")?,
        status_when(site, "retries", "retry", |status| status["phase"] == "Pending" && has_retried(status))?,
    ] {
        ensure!(of(&status, "main")["state"]["waiting"]["reason"] == "PodInitializing", "{status}");
    }
    remove(site, &["in-order", "gives-up", "retries"])
}

/// Each kind of liveness probe leaves a sound container alone, and restarts one that fails it.
pub fn probes(site: &Site, _: &Host) -> Result<()> {
    let probe = |mut action: Value| {
        overlay(&mut action, &json!({ "periodSeconds": 2, "timeoutSeconds": 30, "failureThreshold": 5 }));
        action
    };
    let serve = |port: u16| format!("{}; sleep 9999 & wait", SERVE.replace("8080", &port.to_string()));
    let kinds = [
        ("exec", 8081, json!({ "exec": { "command": ["/bin/busybox", "cat", "/www/well"] } })),
        ("http", 8082, json!({ "httpGet": { "port": 8082, "path": "/well" } })),
        ("tcp", 8083, json!({ "tcpSocket": { "port": 8083 } })),
    ];
    let live =
        kinds.map(|(name, port, action)| container(name, &serve(port), json!({ "livenessProbe": probe(action) })));
    let ready = |port: u16| json!({ "readinessProbe": probe(json!({ "tcpSocket": { "port": port }, "initialDelaySeconds": 8 })) });
    let others = [container("late", &serve(8084), ready(8084)), container("unready", &serve(8085), ready(9))];
    create(site, "probed", "Always", &[], &[&live[..], &others].concat())?;
    let early = status_when(site, "probed", "start", |status| of(status, "late")["started"] == true)?;
    ensure!(of(&early, "late")["ready"] == false, "{early}");
    let status = status_when(site, "probed", "pass its probe", |status| of(status, "late")["ready"] == true)?;
    ensure!(["exec", "http", "tcp"].iter().all(|name| of(&status, name)["restartCount"] == 0), "{status}");

    for (name, harm) in [("exec", "rm /www/well"), ("http", "rm /www/well"), ("tcp", "kill $(cat /pid)")] {
        site.kubectl(&["exec", "probed", "-c", name, "--", "sh", "-c", harm])?;
    }
    let have_restarted =
        |status: &Value| ["exec", "http", "tcp"].iter().all(|name| of(status, name)["restartCount"] == 1);
    let status = status_when(site, "probed", "restart three containers", have_restarted)?;
    ensure!(of(&status, "unready")["ready"] == false && of(&status, "unready")["restartCount"] == 0, "{status}");
    remove(site, &["probed"])
}

/// postStart and preStop, by exec and by HTTP, each call another pod.
pub fn hooks(site: &Site, _: &Host) -> Result<()> {
    create(site, "called", "Always", &[], &[container("main", &format!("{SERVE}; wait"), json!({}))])?;
    let ip = site.running("called")?["status"]["podIP"].as_str().unwrap_or_default().to_owned();
    let exec = |when: &str| json!({ "exec": { "command": ["/bin/sh", "-c", format!("wget -qO- 'http://{ip}:8080/well?exec-{when}'")] } });
    let http = |when: &str| json!({ "httpGet": { "host": ip, "port": 8080, "path": format!("/well?http-{when}") } });
    let hooked = |name: &str, hook: &dyn Fn(&str) -> Value| {
        let hooks = json!({ "lifecycle": { "postStart": hook("start"), "preStop": hook("stop") } });
        container(name, "trap 'exit 0' TERM; sleep 9999 & wait", hooks)
    };
    create(site, "hooked", "Always", &[], &[hooked("exec", &exec), hooked("http", &http)])?;
    site.running("hooked")?;
    let calls = || -> Result<usize> { Ok(site.kubectl(&["logs", "called"])?.matches("url:/well").count()) };
    ensure!(calls()? == 2, "not both postStart hooks have called");
    site.kubectl(&["delete", "pod", "hooked"])?;
    ensure!(calls()? == 4, "not both preStop hooks have called");
    remove(site, &["called"])
}

/// Logs, exec, ephemeral containers, and a deadline that is set later.
pub fn running_pod(site: &Site, host: &Host) -> Result<()> {
    let pod = site.run(&pods::web("web"))?;
    ensure!(pod["status"]["hostIP"] == Host::ips(&site.get("node", &host.name)?)[0].to_string(), "{pod}");
    // kubectl speaks WebSocket for this.
    ensure!(site.eventually("web", "cat /www/index.html")? == "web", "exec has shown something else");
    ensure!(site.kubectl(&["logs", "web"])?.contains("web is serving"), "its log is empty");
    for (count, name) in ["first", "second"].into_iter().enumerate() {
        let (image, named) = (format!("--image={DOMAIN}/busybox:1"), format!("--container={name}"));
        site.kubectl(&[
            "debug",
            "web",
            &image,
            &named,
            "--profile=general",
            "--",
            "/bin/sh",
            "-c",
            "trap exit TERM; sleep 9999 & wait",
        ])?;
        status_when(site, "web", "run it", |status| {
            status["ephemeralContainerStatuses"][count]["state"]["running"].is_object()
        })?;
    }
    let brief = r#"{"spec": {"activeDeadlineSeconds": 1}}"#;
    site.kubectl(&["patch", "pod", "web", "-p", brief])?;
    status_when(site, "web", "end", |status| status["reason"] == "DeadlineExceeded")?;
    remove(site, &["web"])
}
