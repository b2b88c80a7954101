//! What a pod may ask of the runtime.

use anyhow::Result;
use serde_json::json;

use crate::support::jobs::{HOST, job, job_with, run_jobs};
use crate::support::{Host, Site};

const PROFILE: &str = "#include <tunables/global>\n\
                       profile no-notes flags=(attach_disconnected) {\n#include <abstractions/base>\n\
                       file,\ndeny /note w,\n}";

pub fn features(site: &Site, host: &Host) -> Result<()> {
    let version = site.get("node", &host.name)?["status"]["nodeInfo"]["containerRuntimeVersion"].take();
    anyhow::ensure!(version.as_str().is_some_and(|text| text.starts_with("containerd://2.")), "it is {version}");
    site.exec("probe", "test -S /host/run/nri/nri.sock")?;
    site.exec("probe", &format!("{HOST}; echo '{PROFILE}' | host apparmor_parser --replace --skip-cache"))?;

    let logs = json!({ "volumes": [{ "name": "logs", "hostPath": { "path": "/var/log" } }] });
    let read_only = json!({ "name": "logs", "mountPath": "/log", "readOnly": true, "recursiveReadOnly": "Enabled" });
    let named = json!({ "appArmorProfile": { "type": "Localhost", "localhostProfile": "no-notes" } });
    let user = json!({ "runAsUser": 1000, "runAsGroup": 2000 });
    let strict = json!({
        "runAsUser": 1000,
        "runAsGroup": 2000,
        "supplementalGroups": [3000],
        "supplementalGroupsPolicy": "Strict",
    });
    let none = || json!({});
    let jobs = [
        job_with(
            "user-namespace",
            json!({ "hostUsers": false }),
            none(),
            "grep -E '^ *0 +[1-9][0-9]+ +65536$' /proc/self/uid_map",
        ),
        // The host's logs are a mount of their own, below the one that the pod names.
        job_with(
            "read-only",
            logs,
            json!({ "volumeMounts": [read_only] }),
            "grep ' /log/billet tmpfs ro,' /proc/mounts",
        ),
        job_with("groups", json!({ "securityContext": strict }), none(), "test \"$(id -G)\" = '2000 3000'"),
        job("default-profile", "grep -x 'cri-containerd.apparmor.d (enforce)' /proc/self/attr/current"),
        job_with(
            "named-profile",
            json!({ "securityContext": named }),
            none(),
            "touch /other; touch /note || true; test ! -e /note",
        ),
        job_with(
            "low-port",
            json!({ "securityContext": user }),
            none(),
            "httpd -p 80 -h /bin; wget -qO /dev/null http://127.0.0.1/busybox; \
             grep -E '^0\\s2147483647$' /proc/sys/net/ipv4/ping_group_range",
        ),
    ];
    run_jobs(site, &jobs)
}

/// A handler from a HostConfig runs a RuntimeClass's pods.
pub fn handlers(site: &Site, host: &Host) -> Result<()> {
    site.host_config("runtime", json!({}), "containerd.runtimes.other.options.Root = '/run/other'")?;
    site.eventually("probe", "grep -q /run/other /host/etc/containerd/config.toml")?;
    let metadata = json!({ "name": "other" });
    site.apply(
        &json!({ "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": metadata, "handler": "other" }),
    )?;
    run_jobs(site, &[job_with("other", json!({ "runtimeClassName": "other" }), json!({}), "true")])?;
    site.eventually("probe", "test -d /host/run/other/k8s.io")?;
    host.untroubled()
}
