//! A config that passes every check, and stops kubelet.

use anyhow::{Result, ensure};
use billet_qemu::{Lab, wait_for};
use serde_json::{Value, json};

use super::in_order;
use crate::support::{Host, Kit, Site, is_ready};

/// More than the machine has. kubelet gets as far as renewing its Lease before it exits.
const FATAL: &str = "kubelet.kubeReserved.memory = '64Ti'";

fn fleet(config: &str) -> Value {
    json!({ "config": format!("version = 1\n{config}") })
}

/// The host undoes it, the rollout stops with the cause, and the corrected Fleet goes through. As a HostConfig it is
/// undone too.
pub fn corrected(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let host = Host::join(&site, &site.machine(1, "")?)?;
    site.reported(&host.fingerprint, "its release", Value::is_object)?;

    let (is_done, said) = site.roll_out(site.reconcile(&fleet(FATAL), &[])?)?;
    ensure!(!is_done && !said.contains("Done"), "{said}");
    in_order(&said, &["back in service", "the rollout has stopped", "has not taken its new config", "kubelet"])?;

    let (is_done, said) = site.roll_out(site.reconcile(&fleet("kubelet.maxPods = 42"), &[])?)?;
    ensure!(is_done, "{said}");
    in_order(&said, &["taking its new config", "back in service", "Done"])?;
    let node = site.get("node", &host.name)?;
    ensure!(is_ready(&node) && node["status"]["capacity"]["pods"] == "42", "it is done too soon: {node}");
    assert_eq!(node["spec"]["unschedulable"], Value::Null);

    site.host_config("fatal", json!({}), FATAL)?;
    let fault = ["get", "hostreports", "-n", "kops-system", "--output=jsonpath={.items[0].spec.config.fault}"];
    wait_for("the host to undo the HostConfig", 300, || Ok(site.kubectl(&fault)?.find("kubelet")))?;
    let configz = format!("--raw=/api/v1/nodes/{}/proxy/configz", host.name);
    let is_old = |settings: &String| settings.contains("\"maxPods\":42") && !settings.contains("64Ti");
    wait_for("kubelet to run as before", 180, || Ok(site.kubectl(&["get", &configz]).ok().filter(is_old)))?;
    host.ready(&site)?;
    assert_eq!(host.vm.boots(), 1);
    Ok(())
}
