//! The Cluster API provider, against a real API server.

use anyhow::{Context, Result};
use billet_api::enrol::message::{Announce, Holding, Standing, Welcome};
use billet_qemu::{Lab, output, wait_for};
use serde_json::{Value, json};

use super::cluster_api::{self, CORE, Controllers, NAMESPACE};
use crate::support::{Host, Kit, Simulated, Site, is_ready, pods, words};

const INFRASTRUCTURE: &str = "infrastructure.cluster.x-k8s.io/v1alpha1";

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

fn site_with_provider<'a>(kit: &'a Kit, lab: &'a Lab) -> Result<Site<'a>> {
    let site = Site::start(kit, lab)?;
    site.billet(&["install", "--cluster-api"])?;
    cluster_api::install(&site)?;
    Ok(site)
}

fn delete_claim(site: &Site, host: &str) -> Result<()> {
    site.kubectl(&["delete", "hostconfig", &format!("0-machine.{host}"), "-n", "kops-system"]).map(drop)
}

/// The manual's template gets two Ready Machines, and a rolling update replaces both. A host is reset only after its
/// Node is drained.
pub fn claims(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = site_with_provider(kit, lab)?;
    let core = Controllers(&site);
    // What clusterctl would apply.
    let files = output(site.command(&["cluster", "provider"]).arg(lab.path("repository")))?;
    let manual = include_str!("../../../../docs/cluster-api.md");
    for file in files.lines().filter(|file| !file.ends_with("metadata.yaml")) {
        let text =
            std::fs::read_to_string(file)?.replace("${CLUSTER_NAME}", "edge").replace("${WORKER_MACHINE_COUNT}", "2");
        let path = lab.write("filled.yaml", text.replace("${BILLET_POOL:=workers}", "workers"))?;
        site.kubectl(&["apply", "--server-side", "--force-conflicts", "-f", &path])?;
        let own = file.rsplit_once("/repository/").context("it is elsewhere")?.1;
        let version = own.split('/').nth(1).unwrap_or_default();
        assert!(
            manual.contains(
                if own.ends_with("template.yaml") { format!("billet:{version}") } else { own.into() }.as_str()
            ),
            "{own}"
        );
    }
    let are_all = |reason: &str| Ok(core.list("billetmachines")?.iter().filter(|one| is(reason)(one)).count() == 2);
    core.until("the Machines to want hosts", |_| are_all("NoHostFree"))?;

    let pause = |is_paused: bool| {
        let patch = json!({ "spec": { "paused": is_paused } }).to_string();
        site.kubectl(&["patch", "cluster", "edge", "-n", NAMESPACE, "--type=merge", "-p", &patch])
    };
    pause(true)?;
    let mut hosts = [Host::boot(lab, &site.machine(1, "")?)?, Host::boot(lab, &site.machine(2, "")?)?];
    for host in &mut hosts {
        host.name = host.listed(&site)?["name"].as_str().unwrap_or_default().into();
        let approve =
            format!("host approve {} --fingerprint {} --label=billet.dev/pool=workers", host.name, host.fingerprint);
        site.billet(&words(&approve))?;
        host.vm.expect("free in its pool")?;
        assert!(site.get("node", &host.name)?.is_null() && host.vm.find("phase kubelet").is_none());
    }
    pause(false)?;
    let first = core.until("two Ready Machines", |all| Ok(all.iter().filter(|one| is_ready(one)).count() == 2))?;
    let host = hosts.iter().find(|host| first[0]["status"]["nodeRef"]["name"] == host.name).context("no such Node")?;
    let earlier = host.ready(&site)?;
    assert_eq!(first[0]["status"]["addresses"][0], earlier["status"]["addresses"][0]);
    let mut probe = pods::probe("probe");
    probe["spec"]["nodeName"] = json!(host.name);
    site.run(&probe)?;
    site.exec("probe", "echo private > /host/var/mark && sync")?;

    // A claim that is only missing erases nothing, and its Machine makes it again.
    pause(true)?;
    delete_claim(&site, &host.name)?;
    host.vm.expect("but the cluster has no claim on it")?;
    host.vm.forget();
    pause(false)?;
    host.vm.expect("enrolment: approved as")?;

    site.kubectl(&words("create poddisruptionbudget probe --selector=app=probe --min-available=1"))?;
    let config = json!({ "template": { "spec": { "config": "version = 1\nkubelet.maxPods = 22" } } });
    put(&site, "bootstrap.cluster.x-k8s.io/v1alpha1", "BilletConfigTemplate", "next", None, config)?;
    let next = json!({ "spec": { "template": { "spec": { "bootstrap": { "configRef": { "name": "next" } } } } } });
    site.kubectl(&[
        "patch",
        "machinedeployment",
        "edge-workers",
        "-n",
        NAMESPACE,
        "--type=merge",
        "-p",
        &next.to_string(),
    ])?;
    core.until("the drain to be held up", |all| Ok(all[0]["status"]["deletion"] == "DrainingNode"))?;
    assert_eq!(site.eventually("probe", "cat /host/var/mark")?, "private");
    site.kubectl(&words("delete poddisruptionbudget probe"))?;
    let is_new = |machine: &&Value| first.iter().all(|old| cluster_api::name(old) != cluster_api::name(machine));
    core.until("two new Ready Machines", |all| Ok(all.iter().filter(is_new).filter(|one| is_ready(one)).count() == 2))?;
    for host in &hosts {
        let node = host.ready(&site)?;
        assert!(node["status"]["capacity"]["pods"] == "22" && node["metadata"]["uid"] != earlier["metadata"]["uid"]);
    }
    site.run(&probe)?;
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
            idle: claim.is_none(),
            holding: self.tells_claim.then(|| Holding { claim: claim.map(Into::into) }),
            ..self.host.statement.signed.clone().into()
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
        // Cluster API drains nothing in a Cluster that has no control plane, as those from the first template.
        put(&site, CORE, "Cluster", "edge", None, json!({}))?;
        let mut pod = pods::web("web");
        pod["spec"]["nodeName"] = json!(name);
        site.apply(&pod)?;
        site.kubectl(&["delete", "billetmachine", &second, "-n", NAMESPACE, "--wait=false"])?;
        when(&site, "billetmachine", &second, is("NotDrained"))?;
        agent.until(Some(&held), |welcome| assigned(welcome) == Some(&held))?;
        site.kubectl(&words("delete pod web --force"))?;
        agent.until(Some(&held), |welcome| agent.erases(&held, welcome))?;
        when(&site, "billetmachine", &second, is("Resetting"))?;
        agent.until(None, |welcome| matches!(welcome.standing, Standing::Free { .. }))?;
        when(&site, "billetmachine", &second, Value::is_null)?;
        site.kubectl(&["delete", "host", name, "-n", "kops-system"])?;
    }
    Ok(())
}
