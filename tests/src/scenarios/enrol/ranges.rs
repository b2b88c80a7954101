//! What a Host gives its Node: pod ranges, labels and taints.

use std::collections::BTreeSet;
use std::process::Stdio;

use anyhow::Result;
use billet_qemu::{Lab, output, wait_for};
use serde_json::{Value, json};

use crate::support::{Kit, Plan, Simulated, Site, refused, words};

pub(super) const PLAN: Plan = Plan { pods: "", ..Plan::DUAL };

pub(super) fn pool(name: &str, spec: Value) -> Value {
    json!({ "apiVersion": "billet.dev/v1", "kind": "PodPool", "metadata": { "name": name, "namespace": "kops-system" }, "spec": spec })
}

impl Site<'_> {
    /// Waits for a warning event on a Host.
    pub fn warning(&self, host: &str, text: &str) -> Result<()> {
        let (about, mut last) = (format!("--field-selector=involvedObject.name={host},type=Warning"), String::new());
        let found = wait_for(text, 60, || {
            last = self.kubectl(&["get", "events", "-n", "kops-system", &about])?;
            Ok(last.contains(text).then_some(()))
        });
        found.map_err(|error| error.context(last))
    }

    fn patch_host(&self, name: &str, patch: Value) -> Result<String> {
        self.kubectl(&["patch", "host", "-n", "kops-system", name, "--type=merge", "-p", &patch.to_string()])
    }
}

/// Control-plane hosts are approved into files with no cluster at hand, and applied once there is one.
pub fn files(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::bare(kit, lab, &PLAN)?;
    let folder = lab.path("hosts").display().to_string();
    std::fs::create_dir(&folder)?;
    lab.write("hosts/pool.yaml", pool("pods", json!({ "cidr": "fd00:10:244::/64" })).to_string())?;
    let mut hosts = [Simulated::new(&site, "cp-1")?, Simulated::new(&site, "cp-2")?];
    for host in &hosts {
        let options = format!("--role control-plane --taint lab.test/own:NoSchedule --beside {folder} -o yaml");
        let reviewed = output(host.approval(&site, &options)?.env("KUBECONFIG", "/dev/null/absent"))?;
        lab.write(&format!("hosts/{}.yaml", host.statement.name), reviewed)?;
    }
    assert_eq!(site.billet(&["host", "check", &folder])?, "the 2 Hosts are valid\n");

    site.billet(&["install"])?;
    site.kubectl(&["apply", "--validate=strict", "-f", &folder])?;
    site.serve(&[])?;
    site.config = site.billet(&["config", "init"])?;
    let enrol = Simulated::new(&site, "any")?.enrol;
    for (host, range) in hosts.iter_mut().zip(["fd00:10:244::/96", "fd00:10:244::1:0:0/96"]) {
        host.enrol = enrol.clone();
        assert_eq!(json!(host.announce()?)["taints"], json!(["lab.test/own:NoSchedule"]));
        site.apply(&host.node())?;
        let node =
            site.node_when(host.statement.name.as_str(), "to have its range", |node| node["spec"]["podCIDR"] == range)?;
        assert_eq!(node["metadata"]["labels"]["node-role.kubernetes.io/control-plane"], "");
    }

    // A Host as `kops toolbox enroll` writes it is shown, keeps its range, and can be handed to a Billet machine.
    let heir = Simulated::new(&site, "new")?;
    let key = Simulated::new(&site, "old")?.statement.kops_key.to_string();
    let spec = json!({ "instanceGroup": "nodes", "podCIDRs": ["fd00:10:244::2:0:0/96"], "publicKey": key });
    let metadata = json!({ "name": "vm1", "namespace": "kops-system" });
    site.apply(&json!({ "apiVersion": "kops.k8s.io/v1alpha2", "kind": "Host", "metadata": metadata, "spec": spec }))?;
    site.apply(&json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "vm1" } }))?;
    let shown: Value = serde_json::from_str(&site.billet(&words("host show vm1 --json"))?)?;
    assert_eq!(
        (&shown["state"], &shown["instanceGroup"], &shown["podCIDRs"]),
        (&json!("unverified"), &json!("nodes"), &spec["podCIDRs"])
    );
    assert!(site.billet(&words("host show vm1"))?.contains("like any Host that kOps writes"));
    assert_eq!(
        output(&mut Simulated::new(&site, "next")?.approval(&site, "")?)?,
        "next approved (no serial, no group, pod range fd00:10:244::3:0:0/96)\n"
    );

    // A kOps cluster may have the Host kind and no other.
    site.server = None;
    site.kubectl(&words("delete crd hostreports.billet.dev hostconfigs.billet.dev podpools.billet.dev"))?;
    assert!(
        site.billet(&words("host list -o wide"))?.lines().any(|line| line.starts_with("vm1") && line.contains("nodes"))
    );
    site.billet(&["host", "replace", "vm1", "--fingerprint", &heir.fingerprint(), "--record", &heir.file(&site)?])?;
    let replaced: Value = serde_json::from_str(&site.billet(&words("host show vm1 --json"))?)?;
    assert_eq!(
        (&replaced["state"], &replaced["podCIDRs"], site.get("node", "vm1")?),
        (&json!("approved"), &spec["podCIDRs"], Value::Null)
    );
    Ok(())
}

/// Ranges by hand and from pools, every way to get them wrong, and a Node that follows its Host.
pub fn pools(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::with(kit, lab, &PLAN)?;
    let (a, b) = (Simulated::new(&site, "a")?, Simulated::new(&site, "b")?);
    let options = "--pod-cidr 10.244.1.0/24,fd00:10:244:1::/64 --label rack=7 --role worker --taint lab.test/own=1:NoSchedule --instance-group edge";
    output(&mut a.approval(&site, options)?)?;
    assert!(output(&mut a.approval(&site, options)?)?.starts_with("a was already approved"));
    site.apply(&a.node())?;
    let node = site.node_when("a", "to have its ranges", |node| {
        node["spec"]["podCIDRs"] == json!(["10.244.1.0/24", "fd00:10:244:1::/64"])
    })?;
    let labels = ["rack", "node-role.kubernetes.io/worker", "kops.k8s.io/instancegroup"]
        .map(|key| &node["metadata"]["labels"][key]);
    assert_eq!(
        (json!(labels), node["spec"]["taints"].to_string().contains("lab.test/own")),
        (json!(["7", "", "edge"]), true)
    );
    site.patch_host(
        "a",
        json!({ "metadata": { "labels": { "rack": null, "row": "2" }, "annotations": { "billet.dev/taints": null } } }),
    )?;
    let node = site.node_when("a", "to follow its Host", |node| node["metadata"]["labels"]["row"] == "2")?;
    assert!(
        node["metadata"]["labels"]["rack"].is_null() && !node["spec"]["taints"].to_string().contains("lab.test/own")
    );

    for (host, options, cause) in [
        (&b, "--pod-cidr 10.244.1.128/25", "the pod range 10.244.1.128/25 of b overlaps 10.244.1.0/24 of a"),
        (&b, "--pod-cidr 10.96.1.0/24", "of b overlaps the service range 10.96.0.0/12"),
        (&b, "--pod-cidr 10.244.2.0/24,10.244.3.0/24", "are both IPv4"),
        (&b, "--pod-pool 10.244.1.0/24", "no pod range is left for b"),
        (
            &a,
            "--pod-cidr 10.244.9.0/24",
            "the pod ranges of a are set to 10.244.1.0/24, fd00:10:244:1::/64, and cannot change",
        ),
        (&a, "--pod-cidr 10.244.9.0/24 --replace", "cannot change"),
    ] {
        refused(&mut host.approval(&site, options)?, cause)?;
    }
    let change = || site.patch_host("a", json!({ "spec": { "podCIDRs": ["10.244.9.0/24"] } }));
    assert!(change().is_err_and(|error| error.to_string().contains("the pod ranges of a are set, and cannot change")));

    // kubectl gets past `billet host approve`, but not past the controller.
    site.kubectl(&[
        "apply",
        "-f",
        &lab.write("b.yaml", output(&mut b.approval(&site, "--pod-cidr 10.244.0.0/23 -o yaml")?)?)?,
    ])?;
    site.apply(&b.node())?;
    site.warning("b", "the pod range 10.244.0.0/23 of b overlaps 10.244.1.0/24 of a")?;
    assert!(site.billet(&words("host show b"))?.contains("overlaps 10.244.1.0/24 of a"));
    std::thread::sleep(std::time::Duration::from_secs(4));
    assert!(site.get("node", "b")?["spec"]["podCIDR"].is_null());
    site.billet(&words("host revoke a"))?;
    site.node_when("b", "to have the range that has come free", |node| node["spec"]["podCIDR"] == "10.244.0.0/23")?;

    site.apply(&pool("four", json!({ "cidr": "10.244.0.0/16" })))?;
    site.apply(&pool("six", json!({ "cidr": "fd00:10:244::/64", "prefixLength": 96 })))?;
    let mut commands = Vec::new();
    for number in 0..16 {
        commands.push(Simulated::new(&site, &format!("crowd-{number}"))?.approval(&site, "")?);
    }
    let running: Vec<_> = commands.iter_mut().map(|command| command.stdout(Stdio::null()).spawn()).collect();
    for child in running {
        assert!(child?.wait()?.success());
    }
    let hosts = site.hosts()?;
    let ranges: BTreeSet<&str> =
        hosts.iter().flat_map(|host| host["podCIDRs"].as_array()).flatten().filter_map(Value::as_str).collect();
    assert!(
        ranges.len() == 33 && ranges.contains("10.244.17.0/24") && ranges.contains("fd00:10:244::f:0:0/96"),
        "{ranges:?}"
    );
    assert_eq!(site.kubectl(&words("get configmap -n kops-system billet-pod-ranges -o jsonpath={.data}"))?, "");
    Ok(())
}
