//! A stand-in for Cluster API's core controllers, after their source of August 2026. Each method names
//! the function that it follows. It knows nothing of Billet, and reaches Nodes only by the Cluster's kubeconfig Secret.
//!
//! It has no MachineSets: a Machine notes the template that it was made from.

use std::process::Command;

use anyhow::{Context, Result};
use billet_qemu::{output, wait_for};
use serde_json::{Value, json};

use crate::support::{Site, is_ready};

pub const NAMESPACE: &str = "billet-machines";
pub const CORE: &str = "cluster.x-k8s.io/v1beta2";
const CLUSTER_LABEL: &str = "cluster.x-k8s.io/cluster-name";
const FINALIZER: &str = "machine.cluster.x-k8s.io";

pub struct Controllers<'a>(pub &'a Site<'a>);

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

fn is_deleted(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}

fn condition<'a>(object: &'a Value, kind: &str) -> Option<&'a str> {
    object["status"]["conditions"].as_array()?.iter().find(|one| one["type"] == kind)?["status"].as_str()
}

/// Its kinds take any fields.
pub fn install(site: &Site) -> Result<()> {
    for kind in ["Cluster", "Machine", "MachineDeployment"] {
        let plural = format!("{}s", kind.to_lowercase());
        let schema = json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
        site.apply(&json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": { "name": format!("{plural}.cluster.x-k8s.io") },
            "spec": {
                "group": "cluster.x-k8s.io",
                "scope": "Namespaced",
                "names": { "kind": kind, "plural": plural },
                "versions": [{ "name": "v1beta2", "served": true, "storage": true, "schema": schema }],
            },
        }))?;
    }
    site.kubectl(&["wait", "--for=condition=Established", "crd", "--all"]).map(drop)
}

impl Controllers<'_> {
    fn kubectl(&self, arguments: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(&self.0.kubectl(&[&["-n", NAMESPACE], arguments].concat())?).unwrap_or_default())
    }

    pub fn list(&self, kind: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.kubectl(&["get", kind, "-o", "json"])?["items"].take())?)
    }

    fn patch(&self, object: &Value, patch: Value) -> Result<Value> {
        let arguments = ["patch", text(&object["kind"]), name(object), "--type=merge", "-o", "json", "-p"];
        self.kubectl(&[&arguments[..], &[&patch.to_string()]].concat())
    }

    fn delete(&self, object: &Value) -> Result<()> {
        self.kubectl(&["delete", text(&object["kind"]), name(object), "--wait=false", "--ignore-not-found"]).map(drop)
    }

    fn referred(&self, reference: &Value) -> Result<Value> {
        let kind = format!("{}.{}", text(&reference["kind"]), text(&reference["apiGroup"]));
        self.kubectl(&["get", &kind, text(&reference["name"]), "--ignore-not-found", "-o", "json"])
    }

    /// `reconcileExternal`: the kind must name its version for the contract, and the object is adopted.
    fn adopt(&self, owner: &Value, cluster: &str, reference: &Value) -> Result<Value> {
        let object = self.referred(reference)?;
        if object.is_null() || object["metadata"]["ownerReferences"].is_array() {
            return Ok(object);
        }
        let crd = format!("{}s.{}", text(&reference["kind"]).to_lowercase(), text(&reference["apiGroup"]));
        let version = self.0.get("crd", &crd)?["metadata"]["labels"][CORE].take();
        assert!(text(&object["apiVersion"]).ends_with(&format!("/{}", text(&version))), "{crd}");
        let (kind, uid) = (&owner["kind"], &owner["metadata"]["uid"]);
        let owner = json!({ "apiVersion": CORE, "kind": kind, "name": name(owner), "uid": uid, "controller": true });
        self.patch(&object, json!({ "metadata": { "labels": { CLUSTER_LABEL: cluster }, "ownerReferences": [owner] } }))
    }

    /// The Cluster's `reconcileInfrastructure`, `reconcileControlPlane` and `setControlPlaneInitializedCondition`.
    fn cluster(&self, cluster: &Value) -> Result<Value> {
        let mut known = cluster["status"]["initialization"].clone();
        if known["infrastructureProvisioned"] != true {
            let infrastructure = self.adopt(cluster, name(cluster), &cluster["spec"]["infrastructureRef"])?;
            let has_endpoint = infrastructure["spec"]["controlPlaneEndpoint"]["host"].is_string();
            known["infrastructureProvisioned"] =
                json!(has_endpoint && infrastructure["status"]["initialization"]["provisioned"] == true);
        }
        // Without one, it would take a control-plane Machine with a Node.
        if known["controlPlaneInitialized"] != true && cluster["spec"]["controlPlaneRef"].is_object() {
            let plane = self.adopt(cluster, name(cluster), &cluster["spec"]["controlPlaneRef"])?;
            known["controlPlaneInitialized"] =
                json!(plane["status"]["initialization"]["controlPlaneInitialized"] == true);
        }
        if known == cluster["status"]["initialization"] {
            return Ok(cluster.clone());
        }
        self.patch(cluster, json!({ "status": { "initialization": known } }))
    }

    /// The cluster cache. It sees only Secrets with the label, and connects once the infrastructure is there.
    fn workload(&self, cluster: &Value, arguments: &[&str]) -> Result<String> {
        anyhow::ensure!(cluster["status"]["initialization"]["infrastructureProvisioned"] == true, "it is too early");
        let (label, field) =
            (format!("{CLUSTER_LABEL}={}", name(cluster)), format!("metadata.name={}-kubeconfig", name(cluster)));
        let template = "go-template={{range .items}}{{.data.value | base64decode}}{{end}}";
        let found = self.0.kubectl(&[
            "get",
            "secrets",
            "-n",
            NAMESPACE,
            "-l",
            &label,
            "--field-selector",
            &field,
            "-o",
            template,
        ])?;
        let mut kubectl = Command::new(self.0.cluster.kubectl().get_program());
        kubectl
            .env_clear()
            .current_dir(self.0.lab.path(""))
            .arg("--kubeconfig")
            .arg(self.0.lab.write("workload", found)?);
        output(kubectl.args(arguments))
    }

    fn workload_list(&self, cluster: &Value, arguments: &[&str]) -> Result<Vec<Value>> {
        let listed = self.workload(cluster, &[&["get", "-o", "json"], arguments].concat())?;
        Ok(serde_json::from_value(serde_json::from_str::<Value>(&listed)?["items"].take())?)
    }

    /// The Machine's `reconcileBootstrap`, `reconcileInfrastructure`, `reconcileNode`,
    /// `setNodeHealthyAndReadyConditions` and `setReadyCondition`.
    fn machine(&self, cluster: &Value, machine: &Value) -> Result<()> {
        let mut next = machine.clone();
        let config = self.adopt(machine, name(cluster), &machine["spec"]["bootstrap"]["configRef"])?;
        if config["status"]["initialization"]["dataSecretCreated"] == true {
            next["spec"]["bootstrap"]["dataSecretName"] = config["status"]["dataSecretName"].clone();
        }
        let infrastructure = self.adopt(machine, name(cluster), &machine["spec"]["infrastructureRef"])?;
        let mut node = Value::Null;
        if infrastructure["status"]["initialization"]["provisioned"] == true {
            let id = infrastructure["spec"]["providerID"].as_str().context("it is provisioned with no providerID")?;
            let nodes =
                self.workload(cluster, &["get", "--raw=/"]).and_then(|_| self.workload_list(cluster, &["nodes"]))?;
            node = nodes.into_iter().find(|node| node["spec"]["providerID"] == id).unwrap_or_default();
            next["spec"]["providerID"] = id.into();
            next["status"]["addresses"] = infrastructure["status"]["addresses"].clone();
        }
        if node.is_object() && next["status"]["nodeRef"].is_null() {
            next["status"]["nodeRef"] = json!({ "name": name(&node) });
            let note = format!("cluster.x-k8s.io/machine={}", name(machine));
            self.workload(cluster, &["annotate", "--overwrite", "node", name(&node), &note])?;
        }
        let is_inspected = cluster["status"]["initialization"]["controlPlaneInitialized"] == true;
        let is_calm =
            ["MemoryPressure", "DiskPressure", "PIDPressure"].map(|kind| condition(&node, kind)) == [Some("False"); 3];
        let are_parts_ready = [&config, &infrastructure].map(|part| condition(part, "Ready")) == [Some("True"); 2];
        let ready = if is_inspected && is_ready(&node) && is_calm && are_parts_ready { "True" } else { "False" };
        next["status"]["conditions"] = json!([{ "type": "Ready", "status": ready }]);
        if next != *machine {
            self.patch(machine, json!({ "spec": next["spec"], "status": next["status"] }))?;
        }
        Ok(())
    }

    /// `reconcileDelete`, with `isDeleteNodeAllowed` and `drainNode`.
    fn delete_machine(&self, cluster: &Value, machine: &Value) -> Result<()> {
        let reference = &cluster["spec"]["controlPlaneRef"];
        let is_external =
            reference.is_object() && self.referred(reference)?["status"]["externalManagedControlPlane"] == true;
        let node = machine["status"]["nodeRef"]["name"].as_str().filter(|_| is_external);
        let infrastructure = self.referred(&machine["spec"]["infrastructureRef"])?;
        if let Some(node) = node.filter(|_| infrastructure.is_object() && !is_deleted(&infrastructure)) {
            self.workload(cluster, &["cordon", node])?;
            self.workload_list(cluster, &["namespaces,daemonsets,persistentvolumes,volumeattachments", "-A"])?;
            let pods =
                self.workload_list(cluster, &["pods", "-A", &format!("--field-selector=spec.nodeName={node}")])?;
            for pod in &pods {
                let eviction =
                    json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": name(pod) } });
                let path =
                    format!("/api/v1/namespaces/{}/pods/{}/eviction", text(&pod["metadata"]["namespace"]), name(pod));
                let file = self.0.lab.write("eviction.json", eviction.to_string())?;
                if let Err(error) =
                    self.workload(cluster, &["create", "--request-timeout=3s", "--raw", &path, "-f", &file])
                {
                    assert!(!error.to_string().contains("forbidden"), "{error}");
                    self.patch(machine, json!({ "status": { "deletion": "DrainingNode" } }))?;
                }
            }
            if !pods.is_empty() {
                return Ok(());
            }
        }
        for part in [infrastructure, self.referred(&machine["spec"]["bootstrap"]["configRef"])?] {
            if part.is_object() {
                return self.delete(&part);
            }
        }
        if let Some(node) = node {
            self.workload(cluster, &["delete", "node", node, "--ignore-not-found"])?;
        }
        self.kubectl(&["patch", "machine", name(machine), "--type=merge", "-p", r#"{"metadata":{"finalizers":null}}"#])
            .map(drop)
    }

    /// `external.CreateFromTemplate`. Returns the reference to the new object.
    fn create_from(&self, reference: &Value, name: &str) -> Result<Value> {
        let (template, kind) = (self.referred(reference)?, text(&reference["kind"]).trim_end_matches("Template"));
        let (metadata, spec) = (json!({ "name": name, "namespace": NAMESPACE }), &template["spec"]["template"]["spec"]);
        self.0.apply(
            &json!({ "apiVersion": template["apiVersion"], "kind": kind, "metadata": metadata, "spec": spec }),
        )?;
        Ok(json!({ "apiGroup": reference["apiGroup"], "kind": kind, "name": name }))
    }

    /// A rolling update with no surge and one Machine unavailable. A Machine is available when it is Ready.
    fn deployment(&self, deployment: &Value, machines: &[Value]) -> Result<()> {
        let (template, replicas) =
            (&deployment["spec"]["template"], deployment["spec"]["replicas"].as_u64().unwrap_or(0));
        let available = machines.iter().filter(|one| is_ready(one) && !is_deleted(one)).count() as u64;
        let mut staying = machines.iter().filter(|one| !is_deleted(one));
        if (machines.len() as u64) < replicas {
            let own = format!("{}-{}", name(deployment), billet_sys::uptime().as_millis());
            let mut spec = template["spec"].clone();
            spec["infrastructureRef"] = self.create_from(&spec["infrastructureRef"], &own)?;
            spec["bootstrap"]["configRef"] = self.create_from(&spec["bootstrap"]["configRef"], &own)?;
            let (labels, made_from) = (&template["metadata"]["labels"], json!({ "template": template.to_string() }));
            let metadata = json!({ "name": own, "namespace": NAMESPACE, "labels": labels, "annotations": made_from, "finalizers": [FINALIZER] });
            self.0.apply(&json!({ "apiVersion": CORE, "kind": "Machine", "metadata": metadata, "spec": spec }))
        } else if let Some(old) =
            staying.find(|one| text(&one["metadata"]["annotations"]["template"]) != template.to_string().as_str())
            && (available >= replicas || (!is_ready(old) && available + 1 >= replicas))
        {
            self.delete(old)
        } else {
            Ok(())
        }
    }

    /// Reconciles until the Machines are as `expected`, and returns them.
    pub fn until(&self, what: &str, expected: impl Fn(&[Value]) -> Result<bool>) -> Result<Vec<Value>> {
        let round = || {
            let (cluster, machines) = (self.list("clusters")?.remove(0), self.list("machines")?);
            if expected(&machines)? {
                return Ok(Some(machines));
            }
            let cluster = self.cluster(&cluster)?;
            for machine in &machines {
                if is_deleted(machine) {
                    self.delete_machine(&cluster, machine)
                } else {
                    self.machine(&cluster, machine)
                }?;
            }
            self.deployment(&self.list("machinedeployments")?[0], &machines)?;
            std::thread::sleep(std::time::Duration::from_secs(2));
            Ok(None)
        };
        let shown = || self.0.kubectl(&["get", "billetmachines", "-n", NAMESPACE]).unwrap_or_default();
        wait_for(what, 900, round).with_context(shown)
    }
}
