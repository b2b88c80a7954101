//! The CRDs as a real API server and kubectl take them.

use anyhow::{Result, ensure};
use billet_qemu::{Lab, wait_for};
use serde_json::{Value, json};

use crate::support::{Kit, Plan, Site, refused};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/v1");

fn object(kind: &str, spec: &Value) -> Value {
    let metadata = json!({ "name": "default", "namespace": "kops-system" });
    json!({ "apiVersion": "billet.dev/v1", "kind": kind, "metadata": metadata, "spec": spec })
}

/// Objects that the released CRDs took stay whole under today's, which refuse a typo and explain their fields.
pub fn checked(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::bare(kit, lab, &Plan::DUAL)?;
    let read = |kind: &str| -> Result<Value> {
        Ok(serde_json::from_str(&site.kubectl(&["get", "-n", "kops-system", kind, "default", "-o", "json"])?)?)
    };
    site.kubectl(&["create", "namespace", "kops-system"])?;
    site.kubectl(&["apply", "--server-side", "-f", &format!("{FIXTURES}/objects/crds.yaml")])?;
    site.kubectl(&["wait", "--for=condition=Established", "crd", "--all"])?;

    let window = json!({ "days": ["Sat"], "start": "02:00", "end": "04:00", "timeZone": "Europe/Oslo" });
    let mistyped = json!({ "groups": [{ "name": "storage", "windw": window }] });
    site.apply(&object("Fleet", &mistyped))?;
    refused(&mut site.command(&["install"]), "windw")?;
    assert_eq!(read("fleet")?["spec"], mistyped);

    let check = json!({ "path": "/apis/a", "field": "/status/ok", "equals": { "any": [true] } });
    let fleet = json!({ "release": "1.1.0", "groups": [{ "name": "storage", "window": window, "check": check }] });
    site.apply(&object("Fleet", &fleet))?;
    let rollout: Value = serde_json::from_slice(&std::fs::read(format!("{FIXTURES}/update/rollout.json"))?)?;
    site.apply(&object("Rollout", &rollout["spec"]))?;
    let status = json!({ "status": rollout["status"] }).to_string();
    site.kubectl(&[
        "patch",
        "-n=kops-system",
        "rollout/default",
        "--subresource=status",
        "--type=merge",
        "-p",
        &status,
    ])?;
    let before = [read("fleet")?, read("rollout")?];

    site.billet(&["install"])?;
    wait_for("kubectl to explain a Fleet's groups", 60, || {
        let text = site.kubectl(&["explain", "fleet.spec.groups.maxUnavailable"]).ok();
        Ok(text.filter(|text| text.contains("out of service at once")))
    })?;
    for (old, new) in before.iter().zip([read("fleet")?, read("rollout")?]) {
        assert_eq!((&old["spec"], &old["status"]), (&new["spec"], &new["status"]));
    }
    ensure!(!before[1]["status"]["phase"].is_null(), "the Rollout has no status to compare");

    for (kind, spec, cause) in [
        ("Fleet", mistyped, "spec.groups[0].windw"),
        ("Fleet", json!({ "groups": [{ "name": "a", "drain": "no" }] }), "spec.groups[0].drain"),
        ("HostConfig", json!({ "instancegroup": "a" }), "spec.instancegroup"),
        ("HostConfig", json!({ "instanceGroup": "a", "host": "b" }), "not both"),
        ("PodPool", json!({ "cidr": "10.0.0.0" }), "spec.cidr"),
        ("TrustPolicy", json!({ "attestation": "required" }), "spec.attestation"),
    ] {
        let file = lab.write("wrong.json", object(kind, &spec).to_string())?;
        refused(site.cluster.kubectl().args(["apply", "-f", &file]), cause)?;
    }
    Ok(())
}
