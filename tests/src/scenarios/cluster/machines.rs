//! The Cluster API provider, against a real API server. The scenario does what Cluster API's controllers would.

use anyhow::{Context, Result};
use billet_api::enrol::message::{Announce, Holding, Standing, Welcome};
use billet_qemu::{Lab, output, wait_for};
use serde_json::{Value, json};

use crate::support::{Host, Kit, Simulated, Site, pods, words};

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

fn site_with_provider<'a>(kit: &'a Kit, lab: &'a Lab) -> Result<Site<'a>> {
    let site = Site::start(kit, lab)?;
    site.billet(&["install", "--cluster-api"])?;
    ["Cluster", "Machine", "MachineDeployment"].into_iter().try_for_each(|kind| define(&site, kind))?;
    site.kubectl(&["wait", "--for=condition=Established", "crd", "--all"])?;
    Ok(site)
}

fn delete_claim(site: &Site, host: &str) -> Result<()> {
    site.kubectl(&["delete", "hostconfig", &format!("0-machine.{host}"), "-n", "kops-system"]).map(drop)
}

/// A Machine claims the one host, another waits, and gets it once the first is deleted and the host is reset.
pub fn claims(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = site_with_provider(kit, lab)?;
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

    // A claim that is only missing erases nothing, and its Machine makes it again.
    put(&site, CORE, "Cluster", "edge", None, json!({ "paused": true }))?;
    delete_claim(&site, &host.name)?;
    host.vm.expect("but the cluster has no claim on it")?;
    host.vm.forget();
    put(&site, CORE, "Cluster", "edge", None, json!({ "paused": false }))?;
    host.vm.expect("enrolment: approved as")?;
    site.eventually("probe", "test -e /host/var/mark")?;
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

/// An agent of today, or one from before hosts told which claim they hold.
struct Agent {
    host: Simulated,
    tells_claim: bool,
}

impl Agent {
    /// Announces itself as holding this claim, until the answer is the expected one.
    fn until(&self, claim: Option<&str>, expected: impl Fn(&Welcome) -> bool) -> Result<Welcome> {
        let announce = Announce {
            record: self.host.statement.signed.clone(),
            update: None,
            idle: claim.is_none(),
            holding: self.tells_claim.then(|| Holding { claim: claim.map(Into::into) }),
        };
        let ask = || self.host.talk(async |mut client| client.announce_with(&announce).await);
        wait_for("the server's answer", 60, || Ok(Some(ask()?).filter(&expected)))
            .with_context(|| format!("{:?}", ask()))
    }

    /// Whether the agent, holding this claim, erases its DATA at this answer.
    fn erases(&self, held: &str, welcome: &Welcome) -> bool {
        match &welcome.standing {
            _ if self.tells_claim => welcome.released.as_deref() == Some(held),
            Standing::Approved { claim, .. } => claim.as_deref() != Some(held),
            standing => matches!(standing, Standing::Free { .. }),
        }
    }

    /// Waits for the claim of this Machine, starts to run under it, and returns it.
    fn take(&self, site: &Site, machine: &str) -> Result<String> {
        let uid = when(site, "billetmachine", machine, Value::is_object)?["metadata"]["uid"].take();
        let uid = uid.as_str().context("the BilletMachine has no uid")?;
        self.until(None, |welcome| assigned(welcome) == Some(uid))?;
        self.until(Some(uid), |welcome| assigned(welcome) == Some(uid))?;
        when(site, "billetmachine", machine, is("WaitingForNode"))?;
        Ok(uid.into())
    }
}

fn assigned(welcome: &Welcome) -> Option<&str> {
    if let Standing::Approved { claim, .. } = &welcome.standing { claim.as_deref() } else { None }
}

/// etcd loses claims and Machines, or has others. No agent is led to erase its DATA but by the release of its own
/// claim.
pub fn restore(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = site_with_provider(kit, lab)?;
    for (name, tells_claim) in [("new", true), ("old", false)] {
        let agent = Agent { host: Simulated::new(&site, name)?, tells_claim };
        let [first, second] = ["first", "second"].map(|order| format!("{name}-{order}"));
        machine(&site, &first, 21)?;
        output(&mut agent.host.approval(&site, "--label=billet.dev/pool=workers")?)?;
        let held = agent.take(&site, &first)?;

        // Only the claim is lost. Its Machine makes it again.
        delete_claim(&site, name)?;
        wait_for("the claim", 60, || {
            Ok(site.kubectl(&words(&format!("get hostconfig 0-machine.{name} -n kops-system"))).ok())
        })?;
        agent.until(Some(&held), |welcome| assigned(welcome) == Some(&held))?;

        // The Machine is lost too, and the next one does not get the host.
        let forget = r#"{"metadata":{"finalizers":null,"annotations":{"cluster.x-k8s.io/paused":""}}}"#;
        site.kubectl(&["patch", "billetmachine", &first, "-n", NAMESPACE, "--type=merge", "-p", forget])?;
        site.kubectl(&["delete", "billetmachine", &first, "-n", NAMESPACE])?;
        delete_claim(&site, name)?;
        let welcome = agent.until(Some(&held), |welcome| assigned(welcome).is_none())?;
        assert!(!agent.erases(&held, &welcome), "{welcome:?}");
        machine(&site, &second, 22)?;
        when(&site, "billetmachine", &second, is("NoHostFree"))?;

        // Another claim, and the release of a third.
        let own = |spec: Value| site.host_config(&format!("own.{name}"), spec, "");
        own(json!({ "host": name, "claim": "other", "released": "third" }))?;
        let welcome = agent.until(Some(&held), |welcome| format!("{:?}", welcome.standing).contains("other"))?;
        assert!(!agent.erases(&held, &welcome), "{welcome:?}");

        // The operator releases it. Once it has reset it serves the next Machine, whose deletion releases it again.
        own(json!({ "host": name, "released": held }))?;
        agent.until(Some(&held), |welcome| agent.erases(&held, welcome))?;
        let held = agent.take(&site, &second)?;
        site.kubectl(&["delete", "billetmachine", &second, "-n", NAMESPACE, "--wait=false"])?;
        agent.until(Some(&held), |welcome| agent.erases(&held, welcome))?;
        when(&site, "billetmachine", &second, is("Resetting"))?;
        agent.until(None, |welcome| matches!(welcome.standing, Standing::Free { .. }))?;
        when(&site, "billetmachine", &second, Value::is_null)?;
        site.kubectl(&["delete", "host", name, "-n", "kops-system"])?;
    }
    Ok(())
}
