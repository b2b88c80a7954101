//! Our own cases for what Kubernetes' conformance list tags NodeConformance. `docs/add-ons.md` says what they leave out.
//!
//! The node has the default image. It is a VM, because a lab's containers have only one user.

mod containers;
mod lifecycle;
mod volumes;

use anyhow::{Context, Result, ensure};
use billet_qemu::network::DOMAIN;
use billet_qemu::{Lab, wait_for};
use serde_json::{Value, json};

use crate::support::jobs::{Case, job, job_with, run_cases, run_jobs};
use crate::support::{Host, Kit, Site, pods};

pub fn one_node(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::start(kit, lab)?;
    site.cluster.enable(lab, "ImageVolume")?;
    let host = Host::join(&site, &site.machine(1, "[kubelet]\nfeatureGates.ImageVolume = true")?)?;
    site.run(&pods::probe("probe"))?;
    let data = json!({ "first": "one", "second": "two" });
    let metadata = json!({ "name": "settings" });
    site.apply(&json!({ "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data }))?;
    site.apply(&json!({
        "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data, "binaryData": { "bytes": "3q2+7w==" },
    }))?;
    let cases: [(&str, Case); 12] = [
        ("environment", containers::environment),
        ("commands and rights", containers::commands_and_rights),
        ("networking", containers::networking),
        ("volumes", volumes::contents),
        ("updates of volumes", volumes::updates),
        ("endings", lifecycle::endings),
        ("init containers", lifecycle::init_containers),
        ("probes", lifecycle::probes),
        ("hooks", lifecycle::hooks),
        ("a running pod", lifecycle::running_pod),
        ("an image as a volume", image_volume),
        ("lacking sets", lacking_sets),
    ];
    run_cases(&site, &host, &cases)
}

/// A pod's status, once it is as `expected`.
fn status_when(site: &Site, pod: &str, what: &str, expected: impl Fn(&Value) -> bool) -> Result<Value> {
    let mut last = Value::Null;
    let found = wait_for(&format!("{pod} to {what}"), 120, || {
        last = site.get("pod", pod)?["status"].take();
        Ok(expected(&last).then(|| last.clone()))
    });
    found.with_context(|| format!("{last}\n{}", site.events(pod)))
}

fn remove(site: &Site, pods: &[&str]) -> Result<()> {
    site.kubectl(&[&["delete", "pod", "--grace-period=1", "--timeout=90s"], pods].concat()).map(drop)
}

fn image_volume(site: &Site, _: &Host) -> Result<()> {
    let spec = json!({ "volumes": [{ "name": "image", "image": { "reference": format!("{DOMAIN}/busybox:1") } }] });
    let container = json!({ "volumeMounts": [{ "name": "image", "mountPath": "/image" }] });
    let script = "cmp /image/bin/busybox /bin/busybox; touch /image/new || true; test ! -e /image/new";
    run_jobs(site, &[job_with("image-volume", spec, container, script)])
}

/// `billet doctor` names the set, whether it is kubelet or the pod that fails.
fn lacking_sets(site: &Site, host: &Host) -> Result<()> {
    let spec = json!({ "volumes": [{ "name": "share", "nfs": { "server": "192.0.2.1", "path": "/" } }] });
    site.apply(&job_with(
        "sharer",
        spec,
        json!({ "volumeMounts": [{ "name": "share", "mountPath": "/share" }] }),
        "true",
    ))?;
    let mut driver = job("driver", "set +x; host lvm vgs");
    driver["spec"]["hostPID"] = json!(true);
    driver["spec"]["containers"][0]["securityContext"] = json!({ "privileged": true });
    site.apply(&driver)?;
    site.diagnosed(&host.name, "agent", "default/driver fails on \"bin/lvm\", and this image lacks the set \"lvm\"")?;
    site.diagnosed(&host.name, "agent", "lacks the set \"nfs\"")?;
    remove(site, &["sharer", "driver"])?;
    ensure!(!site.billet(&["doctor", &host.name])?.contains("lacks the set"), "it still names a set");
    Ok(())
}
