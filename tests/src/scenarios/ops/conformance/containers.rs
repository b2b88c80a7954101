//! What a container finds around it.

use anyhow::{Result, ensure};
use billet_image::oci::{Entry, Image};
use billet_qemu::network::DOMAIN;
use serde_json::{Value, json};

use super::{remove, status_when};
use crate::support::jobs::{job_with, run_jobs};
use crate::support::{Host, Site, pods, registry};

/// ConfigMaps, Secrets, the downward API, Services, and variables within variables.
pub fn environment(site: &Site, host: &Host) -> Result<()> {
    site.kubectl(&["create", "service", "clusterip", "earlier", "--tcp=8765:8080"])?;
    let node = site.get("node", &host.name)?;
    let field = |name: &str, path: &str| json!({ "name": name, "valueFrom": { "fieldRef": { "fieldPath": path } } });
    let amount =
        |name: &str, of: &str| json!({ "name": name, "valueFrom": { "resourceFieldRef": { "resource": of } } });
    let container = json!({
        "resources": { "requests": { "cpu": "100m", "memory": "32Mi" }, "limits": { "memory": "64Mi" } },
        "envFrom": [
            { "prefix": "MAP_", "configMapRef": { "name": "settings" } },
            { "prefix": "SECRET_", "secretRef": { "name": "settings" } },
        ],
        "env": [
            { "name": "A", "valueFrom": { "configMapKeyRef": { "name": "settings", "key": "first" } } },
            { "name": "B", "valueFrom": { "secretKeyRef": { "name": "settings", "key": "second" } } },
            { "name": "BOTH", "value": "$(A)+$(B)" },
            field("NAME", "metadata.name"), field("SPACE", "metadata.namespace"), field("ID", "metadata.uid"),
            field("POD_IP", "status.podIP"), field("HOST_IP", "status.hostIP"), field("HOST_IPS", "status.hostIPs"),
            amount("ASKED", "requests.memory"), amount("MEMORY", "limits.memory"), amount("CPUS", "limits.cpu"),
        ],
    });
    let ips = Host::ips(&node);
    let script = format!(
        "test \"$MAP_second $SECRET_first $BOTH\" = 'two one one+two'; test '$(BOTH)' = one+two; \
         test $NAME.$SPACE = environment.default; test ${{#ID}} = 36; ip address | grep \" $POD_IP/\"; \
         test \"$HOST_IP $HOST_IPS\" = '{0} {0},{1}'; test \"$ASKED $MEMORY $CPUS\" = \"33554432 67108864 $(nproc)\"; \
         grep -x $MEMORY /sys/fs/cgroup/memory.max; test $EARLIER_SERVICE_PORT = 8765; test $EARLIER_SERVICE_HOST",
        ips[0], ips[1]
    );
    run_jobs(site, &[job_with("environment", json!({}), container, &script)])
}

/// Commands and arguments, users and privileges, sysctls, `/etc/hosts`, and RuntimeClasses.
pub fn commands_and_rights(site: &Site, _: &Host) -> Result<()> {
    let busybox = std::fs::read(site.kit.tools.program("busybox", "busybox")?)?;
    let files = [("bin", Entry::Folder), ("bin/echo", Entry::Program(&busybox))];
    registry::push("echo", "1", &Image::new(&files, &["/bin/echo", "own"], "0:0")?)?;
    let variants = [
        ("neither", json!({}), "own"),
        ("arguments", json!({ "args": ["given"] }), "own given"),
        ("command", json!({ "command": ["/bin/echo", "other"] }), "other"),
        ("both", json!({ "command": ["/bin/echo", "$(WORD)"], "args": ["given"] }), "expanded given"),
    ];
    let container = |(name, more, _): &(&str, Value, &str)| {
        let env = json!([{ "name": "WORD", "value": "expanded" }]);
        let mut container = json!({ "name": name, "image": format!("{DOMAIN}/echo:1"), "env": env });
        billet_api::config::overlay(&mut container, more);
        container
    };
    let mut pod = pods::web("commands");
    pod["spec"] = json!({ "restartPolicy": "Never", "containers": variants.iter().map(container).collect::<Value>() });
    site.apply(&pod)?;
    status_when(site, "commands", "succeed", |status| status["phase"] == "Succeeded")?;
    for (name, _, expected) in variants {
        let said = site.kubectl(&["logs", "commands", "-c", name])?;
        ensure!(said.trim_end() == expected, "{name} said {said:?}");
    }

    let overhead = json!({ "podFixed": { "memory": "8Mi" } });
    let metadata = json!({ "name": "heavy" });
    site.apply(&json!({
        "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": metadata, "handler": "runc", "overhead": overhead,
    }))?;
    let rights = |context: Value| json!({ "securityContext": context });
    let hosts = json!({
        "runtimeClassName": "heavy",
        "hostAliases": [{ "ip": "203.0.113.9", "hostnames": ["one", "two"] }],
        "securityContext": { "sysctls": [{ "name": "kernel.shm_rmid_forced", "value": "1" }] },
    });
    let own_hosts = json!({ "volumes": [{ "name": "hosts", "hostPath": { "path": "/etc/hosts" } }] });
    let jobs = [
        job_with(
            "nobody",
            json!({}),
            rights(json!({ "runAsUser": 65534, "allowPrivilegeEscalation": false })),
            r"test $(id -u) = 65534; grep -E 'NoNewPrivs:\s1' /proc/self/status",
        ),
        job_with(
            "confined",
            hosts,
            rights(json!({ "privileged": false, "readOnlyRootFilesystem": false })),
            r"touch /new; ip link add d type dummy 2>&1 | grep 'not permitted'; grep -x 1 /proc/sys/kernel/shm_rmid_forced; \
              grep Kubernetes-managed /etc/hosts; grep -E '^203.0.113.9\sone\stwo$' /etc/hosts",
        ),
        job_with(
            "read-only",
            own_hosts,
            json!({
                "securityContext": { "readOnlyRootFilesystem": true },
                "volumeMounts": [{ "name": "hosts", "mountPath": "/etc/hosts" }],
            }),
            "touch /new 2>&1 | grep Read-only; grep localhost /etc/hosts; test -z \"$(grep Kubernetes-managed /etc/hosts)\"",
        ),
    ];
    run_jobs(site, &jobs)?;
    site.exec("probe", "grep 'Kubernetes-managed hosts file (host network)' /etc/hosts").map(drop)
}

/// HTTP and UDP to a pod, from another pod and from the node.
pub fn networking(site: &Site, _: &Host) -> Result<()> {
    let ip = site.run(&pods::web("server"))?["status"]["podIP"].as_str().unwrap_or_default().to_owned();
    // traceroute's last hop is the pod's own answer to a datagram.
    let ask =
        format!("wget -qO- http://{ip}:{} | grep server && traceroute -n -m 2 {ip} | grep '{ip} .* ms'", pods::PORT);
    site.exec("probe", &ask)?;
    run_jobs(site, &[job_with("client", json!({}), json!({}), &ask)])?;
    remove(site, &["server"])
}
