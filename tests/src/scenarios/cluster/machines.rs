//! The Cluster API provider, against a real API server. The scenario does what Cluster API's controllers would.

use anyhow::Result;
use billet_qemu::{Lab, output, wait_for};
use serde_json::{Value, json};

use crate::support::{Host, Kit, Site, pods};

const NAMESPACE: &str = "billet-machines";
const CORE: &str = "cluster.x-k8s.io/v1beta2";
const INFRASTRUCTURE: &str = "infrastructure.cluster.x-k8s.io/v1alpha1";

/// Stands in for one of Cluster API's own kinds. It takes any fields.
fn define(site: &Site, kind: &str) -> Result<()> {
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
    }))
}

fn when(site: &Site, kind: &str, name: &str, expected: impl Fn(&Value) -> bool) -> Result<Value> {
    let get = || site.kubectl(&["get", kind, name, "-n", NAMESPACE, "--ignore-not-found", "-o", "json"]);
    let read = || Ok(Some(serde_json::from_str(&get()?).unwrap_or_default()).filter(&expected));
    wait_for(&format!("the {kind} {name}"), 400, read).map_err(|error| error.context(get().unwrap_or_default()))
}

fn is(reason: &str) -> impl Fn(&Value) -> bool {
    move |object| object["status"]["conditions"][0]["reason"] == reason
}

/// With the `owner`, an object of that kind and the same name has adopted it.
fn put(site: &Site, version: &str, kind: &str, name: &str, owner: Option<&str>, spec: Value) -> Result<()> {
    let mut metadata =
        json!({ "name": name, "namespace": NAMESPACE, "labels": { "cluster.x-k8s.io/cluster-name": "edge" } });
    if let Some(owner) = owner {
        let uid = when(site, owner, name, Value::is_object)?["metadata"]["uid"].take();
        metadata["ownerReferences"] = json!([{ "apiVersion": CORE, "kind": owner, "name": name, "uid": uid }]);
    }
    site.apply(&json!({ "apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec }))
}

fn machine(site: &Site, name: &str, most_pods: u8) -> Result<()> {
    put(site, CORE, "Machine", name, None, json!({}))?;
    let selector = json!({ "hostSelector": { "matchLabels": { "billet.dev/pool": "workers" } } });
    put(site, INFRASTRUCTURE, "BilletMachine", name, Some("Machine"), selector)?;
    when(site, "billetmachine", name, is("WaitingForBootstrapData"))?;
    let config = json!({ "config": format!("version = 1\nkubelet.maxPods = {most_pods}") });
    put(site, "bootstrap.cluster.x-k8s.io/v1alpha1", "BilletConfig", name, Some("Machine"), config)?;
    let status = when(site, "billetconfig", name, is("Ready"))?["status"].take();
    assert_eq!((&status["ready"], &status["initialization"]["dataSecretCreated"]), (&json!(true), &json!(true)));
    put(site, CORE, "Machine", name, None, json!({ "bootstrap": { "dataSecretName": status["dataSecretName"] } }))
}

/// Checks the contract's fields against the Node.
fn provisioned(site: &Site, host: &Host, name: &str, most_pods: &str) -> Result<()> {
    let (node, machine) = (host.ready(site)?, when(site, "billetmachine", name, is("Ready"))?);
    let status = &machine["status"];
    assert_eq!((&status["ready"], &status["initialization"]["provisioned"]), (&json!(true), &json!(true)));
    assert!(machine["spec"]["providerID"].is_string() && machine["spec"]["providerID"] == node["spec"]["providerID"]);
    assert_eq!(
        (&status["addresses"][0], &node["status"]["capacity"]["pods"]),
        (&node["status"]["addresses"][0], &json!(most_pods))
    );
    site.run(&pods::probe("probe")).map(drop)
}

/// A Machine claims the one host, another waits, and gets it once the first is deleted and the host is reset.
pub fn claims(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    site.billet(&["install", "--cluster-api"])?;
    ["Cluster", "Machine", "MachineDeployment"].into_iter().try_for_each(|kind| define(&site, kind))?;
    site.kubectl(&["wait", "--for=condition=Established", "crd", "--all"])?;
    // What clusterctl would apply is what the API server takes.
    let files = output(site.command(&["cluster", "provider"]).arg(lab.path("repository")))?;
    for file in files.lines().filter(|file| !file.ends_with("metadata.yaml")) {
        let text =
            std::fs::read_to_string(file)?.replace("${CLUSTER_NAME}", "a").replace("${WORKER_MACHINE_COUNT}", "1");
        let path = lab.write("filled.yaml", text.replace("${BILLET_POOL:=workers}", "workers"))?;
        site.kubectl(&["apply", "--server-side", "--force-conflicts", "--dry-run=server", "-f", &path])?;
    }
    put(&site, CORE, "Cluster", "edge", None, json!({}))?;
    put(&site, INFRASTRUCTURE, "BilletCluster", "edge", Some("Cluster"), json!({}))?;
    let cluster = when(&site, "billetcluster", "edge", |one| one["status"]["initialization"]["provisioned"] == true)?;
    assert_eq!(cluster["spec"]["controlPlaneEndpoint"], json!({ "host": "192.0.2.1", "port": 6443 }));
    machine(&site, "first", 21)?;
    when(&site, "billetmachine", "first", is("NoHostFree"))?;

    put(&site, CORE, "Cluster", "edge", None, json!({ "paused": true }))?;
    let mut host = Host::boot(lab, &site.machine(1, "")?)?;
    host.name = host.listed(&site)?["name"].as_str().unwrap_or_default().into();
    site.billet(&[
        "host",
        "approve",
        &host.name,
        "--fingerprint",
        &host.fingerprint,
        "--label=billet.dev/pool=workers",
    ])?;
    host.vm.expect("free in its pool")?;
    assert!(site.get("node", &host.name)?.is_null() && host.vm.find("phase kubelet").is_none());
    put(&site, CORE, "Cluster", "edge", None, json!({ "paused": false }))?;
    provisioned(&site, &host, "first", "21")?;
    site.exec("probe", "echo private > /host/var/mark && sync")?;
    machine(&site, "second", 22)?;
    when(&site, "billetmachine", "second", is("NoHostFree"))?;

    // Cluster API drains the Node, deletes the infrastructure, and then the Node.
    site.kubectl(&["delete", "pod", "probe"])?;
    host.vm.forget();
    site.kubectl(&["delete", "machine", "first", "-n", NAMESPACE])?;
    site.kubectl(&["delete", "billetmachine", "first", "-n", NAMESPACE, "--wait=false", "--ignore-not-found"])?;
    host.vm.expect("its claim has ended")?;
    when(&site, "billetmachine", "first", Value::is_null)?;
    // At worst, that is when the host already serves the next Machine.
    when(&site, "billetmachine", "second", is("Ready"))?;
    site.kubectl(&["delete", "node", &host.name])?;
    provisioned(&site, &host, "second", "22")?;
    site.exec("probe", "test ! -e /host/var/mark").map(drop)
}
