//! A rollout's guards, against a real API server. The host and its kubelet are simulated.

use anyhow::{Result, ensure};
use billet_api::config::RemoteConfig;
use billet_api::enrol::message::{ConfigReport, Standing};
use billet_api::text;
use billet_qemu::{Lab, output, wait_for};
use serde_json::{Value, json};

use super::in_order;
use crate::support::{Kit, Plan, Simulated, Site, pods, refused};

const NODE: &str = "h1";
const PODS: [&str; 5] = ["a-forbidden", "b-two-budgets", "bare", "plain", "scratch"];

struct Stage<'a> {
    site: Site<'a>,
    host: Simulated,
}

fn now() -> Result<String> {
    Ok(text::timestamp(std::time::UNIX_EPOCH.elapsed()?.as_secs()))
}

fn fleet(max_pods: u8, group: &str) -> Value {
    json!({ "config": format!("version = 1\nkubelet.maxPods = {max_pods}"), "groups": [{ "name": group }] })
}

impl Stage<'_> {
    fn announce(&self) -> Result<()> {
        let update = Simulated::running("1.0.0")?;
        let record = self.host.statement.signed.clone();
        let announce = billet_api::enrol::message::Announce { update: Some(update), ..record.into() };
        self.host.talk(async |mut client| client.announce_with(&announce).await)?;
        Ok(())
    }

    /// Waits until the host is sent this setting, and reports it as in force.
    fn take_config(&self, max_pods: u8) -> Result<()> {
        let setting = format!("maxPods = {max_pods}");
        let is_new = |sent: &RemoteConfig| sent.layers.iter().any(|layer| layer.text.contains(&setting));
        let sent = wait_for("the new config", 60, || Ok(Some(self.host.provision()?).filter(is_new)))?;
        let report = ConfigReport { in_force: sent.digest(), checks_services: true, ..ConfigReport::default() };
        self.host.talk(async |mut client| client.config(&report).await)?;
        Ok(())
    }

    fn set_ready(&self, kind: &str, name: &str, status: &str) -> Result<()> {
        let condition = json!({ "type": "Ready", "status": status, "lastTransitionTime": now()? });
        let patch = json!({ "status": { "phase": "Running", "conditions": [condition] } }).to_string();
        self.site.kubectl(&["patch", kind, name, "--subresource=status", "--type=merge", "-p", &patch]).map(drop)
    }

    fn renew_lease(&self) -> Result<()> {
        self.site.apply(&json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": { "name": NODE, "namespace": "kube-node-lease" },
            "spec": { "leaseDurationSeconds": 40, "renewTime": now()?.replace('Z', ".000000Z") },
        }))
    }

    /// Waits, with kubelet alive, until the Rollout's status has all these words.
    fn until(&self, words: &[&str]) -> Result<()> {
        let mut status = String::new();
        let found = wait_for(&format!("{words:?}"), 60, || {
            self.renew_lease()?;
            status = self.site.rollout()?["status"].to_string();
            Ok(words.iter().all(|word| status.contains(word)).then_some(()))
        });
        found.map_err(|error| error.context(status))
    }

    fn pods(&self) -> Result<String> {
        self.site.kubectl(&["get", "pods", "--output=jsonpath={.items[*].metadata.name}"])
    }

    fn is_cordoned(&self) -> Result<bool> {
        Ok(self.site.get("node", NODE)?["spec"]["unschedulable"] == true)
    }

    /// The API server answers the eviction of the first pod with 403, and that of the second with 500.
    fn create_pods(&self) -> Result<()> {
        let site = &self.site;
        site.kubectl(&["create", "configmap", "owner"])?;
        let uid = site.get("configmap", "owner")?["metadata"]["uid"].take();
        let owner = json!({ "apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": uid, "controller": true });
        for name in PODS {
            let mut pod = pods::web(name);
            pod["spec"]["nodeName"] = NODE.into();
            pod["spec"]["terminationGracePeriodSeconds"] = 0.into();
            if name != "bare" {
                pod["metadata"]["ownerReferences"] = json!([owner]);
            }
            if name == "scratch" {
                pod["spec"]["volumes"] = json!([{ "name": "scratch", "emptyDir": {} }]);
            }
            site.apply(&pod)?;
        }
        self.set_ready("pod", PODS[1], "True")?;
        for name in ["one", "two"] {
            site.kubectl(&["create", "pdb", name, "--selector=app=b-two-budgets", "--min-available=0"])?;
        }
        let rule = json!({ "apiGroups": [""], "apiVersions": ["*"], "operations": ["CREATE"], "resources": ["pods/eviction"] });
        let validation = json!({ "expression": "request.name != 'a-forbidden'", "reason": "Forbidden" });
        let policy = json!({ "matchConstraints": { "resourceRules": [rule] }, "validations": [validation] });
        for (kind, spec) in [
            ("ValidatingAdmissionPolicy", policy),
            ("ValidatingAdmissionPolicyBinding", json!({ "policyName": "keep", "validationActions": ["Deny"] })),
        ] {
            let version = "admissionregistration.k8s.io/v1";
            site.apply(&json!({ "apiVersion": version, "kind": kind, "metadata": { "name": "keep" }, "spec": spec }))?;
        }
        Ok(())
    }
}

/// Nothing is lost unasked, no pod holds up another, "Done" takes a live kubelet, and a dead one can be reached.
pub fn guarded(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::with(kit, lab, &Plan::IPV4)?;
    let host = Simulated::new(&site, NODE)?;
    output(&mut host.approval(&site, "--instance-group storage")?)?;
    host.until(|standing| matches!(standing, Standing::Approved { .. }))?;
    site.apply(&host.node())?;
    let stage = Stage { site, host };
    stage.announce()?;
    stage.create_pods()?;
    stage.set_ready("node", NODE, "True")?;
    stage.renew_lease()?;
    refusals(&stage)?;
    evictions(&stage)?;
    proof(&stage)?;
    repair(&stage)
}

fn refusals(stage: &Stage) -> Result<()> {
    let site = &stage.site;
    refused(&mut site.reconcile(&fleet(9, "stroage"), &["--yes"])?, "no host is in the group `stroage`")?;
    let releaser = site.account("releaser", "billet-releaser")?;
    let (is_done, said) =
        site.roll_out(site.reconcile(&fleet(9, "Storage"), &["--force", "--kubeconfig", &releaser])?)?;
    ensure!(!is_done && site.rollout().is_err(), "{said}");
    let listed = ["h1 evicts default/bare (no controller)", "h1 may not evict default/scratch (emptyDir data)"];
    in_order(&said, &[listed[0], listed[1], "it takes --delete-emptydir-data"])?;

    // The server is in this place when such pods come after the plan.
    let metadata = json!({ "name": "default", "namespace": "kops-system" });
    let spec = json!({ "id": 1, "fleet": fleet(9, "storage") });
    site.apply(&json!({ "apiVersion": "billet.dev/v1", "kind": "Rollout", "metadata": metadata, "spec": spec }))?;
    stage.until(&["\"Stopped\"", "h1 is not drained: it takes --force and --delete-emptydir-data"])?;
    assert_eq!((stage.pods()?, stage.is_cordoned()?), (PODS.join(" "), false));
    Ok(())
}

fn evictions(stage: &Stage) -> Result<()> {
    let site = &stage.site;
    let mut allowing = fleet(9, "Storage");
    allowing["groups"][0]["deleteEmptyDirData"] = true.into();
    output(&mut site.reconcile(&allowing, &["--yes", "--force", "--no-wait"])?)?;
    stage.until(&["a-forbidden (cannot evict it", "more than one PodDisruptionBudget"])?;
    wait_for("the other pods to go", 30, || Ok((stage.pods()? == PODS[..2].join(" ")).then_some(())))?;
    site.kubectl(&["delete", "pdb/two", "validatingadmissionpolicybinding/keep"])?;
    stage.until(&["\"configure\""])?;
    assert_eq!(stage.pods()?, "");
    Ok(())
}

fn proof(stage: &Stage) -> Result<()> {
    let site = &stage.site;
    stage.take_config(9)?;
    // The Node is Ready and the config is in force, but the Lease is no longer renewed.
    wait_for("the rollout to miss kubelet", 30, || Ok(site.rollout()?["status"].to_string().find("heartbeat")))?;
    assert!(stage.is_cordoned()?);
    stage.until(&["\"Done\""])?;
    assert!(!stage.is_cordoned()? && site.billet(&["reconcile", "--yes"])?.contains("0 of 1 hosts to change"));
    Ok(())
}

fn repair(stage: &Stage) -> Result<()> {
    let site = &stage.site;
    // Times have whole seconds, and the host's last call must come before the silence.
    std::thread::sleep(std::time::Duration::from_secs(1));
    stage.set_ready("node", NODE, "Unknown")?;
    let (is_done, said) = site.roll_out(site.reconcile(&fleet(10, "storage"), &[])?)?;
    ensure!(!is_done && !said.contains("Done"), "{said}");
    in_order(&said, &["1 of 1 hosts are left behind: h1 (it is off"])?;

    stage.announce()?;
    stage.take_config(10)?;
    stage.set_ready("node", NODE, "True")?;
    stage.until(&["\"Done\"", "\"left\":0"])
}
