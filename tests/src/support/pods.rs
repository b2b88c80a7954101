//! The pods that scenarios run.

use anyhow::{Context, Result};
use billet_qemu::network::DOMAIN;
use billet_qemu::wait_for;
use serde_json::{Value, json};

use super::Site;
use super::host::{Host, is_ready};

pub const PORT: u16 = 8080;

/// A pod that serves its name over HTTP, and notes SIGTERM before it ends.
pub fn web(name: &str) -> Value {
    let script = format!(
        "mkdir /www; echo {name} > /www/index.html; httpd -p {PORT} -h /www; trap 'echo terminated; exit 0' TERM; \
         echo {name} is serving; sleep 100000 & wait"
    );
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "name": name, "labels": { "app": name } },
        "spec": { "containers": [{ "name": name, "image": format!("{DOMAIN}/busybox:1"), "args": [script] }] },
    })
}

/// A pod that runs a script, and has these folders of its host as `/data0`, `/data1` and so on.
pub fn with_folders(name: &str, script: &str, folders: &[&str]) -> Value {
    let mut pod = web(name);
    let numbered = || (0..).map(|number| format!("data{number}")).zip(folders);
    pod["spec"]["volumes"] = numbered()
        .map(|(name, path)| json!({ "name": name, "hostPath": { "path": path, "type": "DirectoryOrCreate" } }))
        .collect();
    let container = &mut pod["spec"]["containers"][0];
    container["args"] = json!([script]);
    container["volumeMounts"] =
        numbered().map(|(name, _)| json!({ "name": name, "mountPath": format!("/{name}") })).collect();
    pod
}

/// A privileged pod that sees the host's processes and network, and its files under `/host`.
pub fn probe(name: &str) -> Value {
    let mut pod = web(name);
    let spec = &mut pod["spec"];
    (spec["hostPID"], spec["hostNetwork"]) = (json!(true), json!(true));
    spec["volumes"] = json!([{ "name": "host", "hostPath": { "path": "/" } }]);
    spec["containers"][0]["securityContext"] = json!({ "privileged": true });
    spec["containers"][0]["volumeMounts"] = json!([{ "name": "host", "mountPath": "/host" }]);
    pod
}

/// A probe that kubelet neither evicts nor turns away.
pub fn critical_probe() -> Value {
    let mut pod = probe("probe");
    pod["spec"]["priorityClassName"] = json!("system-node-critical");
    pod["spec"]["tolerations"] = json!([{ "operator": "Exists" }]);
    pod
}

impl Site<'_> {
    /// Creates a pod, and returns it once it is Ready.
    pub fn run(&self, pod: &Value) -> Result<Value> {
        self.apply(pod)?;
        self.running(pod["metadata"]["name"].as_str().context("the pod has no name")?)
    }

    /// Puts a Service before a new pod, and reaches it from the pod `from`. That takes kubelet's client and serving
    /// certificates and kube-proxy's credential. `last` ends the Service's address.
    pub fn serves(&self, from: &str, name: &str, last: u8) -> Result<()> {
        self.run(&web(name))?;
        self.kubectl(&["expose", "pod", name, &format!("--port={PORT}"), &format!("--cluster-ip=10.96.0.{last}")])?;
        assert_eq!(self.eventually(from, &format!("timeout 5 wget -qO- http://10.96.0.{last}:{PORT}"))?, name);
        Ok(())
    }

    /// Makes a local PersistentVolume and a claim on it, and returns a pod's entry for that.
    pub fn local_claim(&self, host: &Host, name: &str, path: &str, mode: &str) -> Result<Value> {
        let node = json!({ "key": "kubernetes.io/hostname", "operator": "In", "values": [host.name] });
        let volume = json!({
            "accessModes": ["ReadWriteOnce"],
            "volumeMode": mode,
            "capacity": { "storage": "50Mi" },
            "local": { "path": path },
            "nodeAffinity": { "required": { "nodeSelectorTerms": [{ "matchExpressions": [node] }] } },
        });
        let claim = json!({
            "accessModes": ["ReadWriteOnce"],
            "volumeMode": mode,
            "volumeName": name,
            "resources": { "requests": { "storage": "50Mi" } },
        });
        for (kind, spec) in [("PersistentVolume", volume), ("PersistentVolumeClaim", claim)] {
            self.apply(&json!({ "apiVersion": "v1", "kind": kind, "metadata": { "name": name }, "spec": spec }))?;
        }
        Ok(json!({ "name": name, "persistentVolumeClaim": { "claimName": name } }))
    }

    /// How often a pod's container has been started again.
    pub fn restarts(&self, pod: &str) -> Result<Value> {
        Ok(self.running(pod)?["status"]["containerStatuses"][0]["restartCount"].take())
    }

    pub fn running(&self, name: &str) -> Result<Value> {
        let ready = wait_for(&format!("the pod {name}"), 300, || Ok(Some(self.get("pod", name)?).filter(is_ready)));
        ready.with_context(|| self.events(name))
    }

    pub fn events(&self, pod: &str) -> String {
        self.kubectl(&["events", "--for", &format!("pod/{pod}")]).unwrap_or_default()
    }

    /// Runs a script in a pod, and returns what it printed.
    pub fn exec(&self, pod: &str, script: &str) -> Result<String> {
        Ok(self.kubectl(&["exec", pod, "--", "sh", "-c", script])?.trim_end().into())
    }

    /// The same, tried until it succeeds.
    pub fn eventually(&self, pod: &str, script: &str) -> Result<String> {
        let mut last = String::new();
        let result =
            wait_for(script, 180, || Ok(self.exec(pod, script).inspect_err(|error| last = format!("{error:#}")).ok()));
        result.context(last).with_context(|| self.events(pod))
    }

    /// The ids of the host's processes whose command line starts with `command`, seen from a probe.
    pub fn pids(&self, probe: &str, command: &str) -> Result<Vec<u32>> {
        let table = self.exec(probe, "ps -o pid,args")?;
        let rows = table.lines().filter_map(|row| row.trim().split_once(' '));
        Ok(rows.filter(|(_, line)| line.trim().starts_with(command)).filter_map(|(pid, _)| pid.parse().ok()).collect())
    }
}
