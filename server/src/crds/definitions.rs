//! Billet's own CRDs. Each schema comes from the type that reads such objects.

use billet_api::config::host_config;
use billet_api::net::pod_ranges::{POOL_KIND, PoolSpec};
use billet_api::trust::policy::{self, Policy};
use serde_json::{Value, json};

use super::fleet::{self, Fleet};
use super::objects::{ConfigTally, ReportSpec};
use super::rollout::{RolloutSpec, State};
use super::schema;
use super::ticket::{Kind, Ticket};

/// A column of `kubectl get`: its name, its type and its JSON path.
type Column = [&'static str; 3];

pub fn all() -> Vec<Value> {
    vec![
        host_report(),
        host_config(),
        pod_pool(),
        ticket(Kind::Query, "hostqueries"),
        ticket(Kind::Probe, "hostprobes"),
        ticket(Kind::Action, "hostactions"),
        fleet(),
        rollout(),
        trust_policy(),
    ]
}

fn object(description: &str, spec: Value) -> Value {
    json!({ "description": description, "type": "object", "required": ["spec"], "properties": { "spec": spec } })
}

fn define(kind: &str, plural: &str, schema: &Value, columns: &[Column]) -> Value {
    let mut version = json!({ "name": "v1", "served": true, "storage": true, "schema": { "openAPIV3Schema": schema } });
    if !columns.is_empty() {
        let columns = columns.iter().map(|[name, kind, path]| json!({ "name": name, "type": kind, "jsonPath": path }));
        version["additionalPrinterColumns"] = columns.collect();
    }
    if schema["properties"].get("status").is_some() {
        version["subresources"] = json!({ "status": {} });
    }
    let names =
        json!({ "kind": kind, "listKind": format!("{kind}List"), "plural": plural, "singular": kind.to_lowercase() });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": { "name": format!("{plural}.billet.dev") },
        "spec": { "group": "billet.dev", "scope": "Namespaced", "names": names, "versions": [version] },
    })
}

fn host_report() -> Value {
    let mut spec = schema::of::<ReportSpec>();
    // The report of a machine that was revoked before it ever called has `rejected` alone. An empty list would not do:
    // the API server drops that, and a server-side apply of the same CRD then conflicts.
    if let Some(keywords) = spec.as_object_mut() {
        keywords.remove("required");
    }
    let about = "What a machine last told the enrolment server, named by its fingerprint. It grants nothing.";
    define("HostReport", "hostreports", &object(about, spec), &[])
}

fn host_config() -> Value {
    let mut spec = schema::of::<host_config::Spec>();
    spec["x-kubernetes-validations"] = json!([
        { "rule": "!has(self.instanceGroup) || !has(self.host)", "message": "give instanceGroup or host, not both" },
    ]);
    let mut schema = object("Site config for every approved host, for one instance group or for one host.", spec);
    schema["properties"]["status"] = schema::of::<ConfigTally>();
    let columns = [
        ["Group", "string", ".spec.instanceGroup"],
        ["Host", "string", ".spec.host"],
        ["Hosts", "integer", ".status.hosts"],
        ["Applied", "integer", ".status.applied"],
        ["Failed", "integer", ".status.failed"],
        ["Fault", "string", ".status.fault"],
    ];
    define(host_config::KIND, "hostconfigs", &schema, &columns)
}

fn pod_pool() -> Value {
    let about = "A range from which `billet host approve` gives each host a part for its pods.";
    let columns = [
        ["CIDR", "string", ".spec.cidr"],
        ["Length", "integer", ".spec.prefixLength"],
        ["Group", "string", ".spec.instanceGroup"],
    ];
    define(POOL_KIND, "podpools", &object(about, schema::of::<PoolSpec>()), &columns)
}

/// Tickets are of three kinds, so that RBAC can tell them apart.
fn ticket(kind: Kind, plural: &str) -> Value {
    let verb = kind.verb();
    let about = format!("Lets the holder of a key {verb} a host once. `billet` makes it, and the server deletes it.");
    define(kind.name(), plural, &object(&about, schema::of::<Ticket>()), &[])
}

fn fleet() -> Value {
    let about = "The release and config that hosts should have. Nothing happens until `billet reconcile --yes`.";
    let mut schema = object(about, schema::of::<Fleet>());
    schema["x-kubernetes-validations"] =
        json!([{ "rule": "self.metadata.name == 'default'", "message": "a cluster has one Fleet, named default" }]);
    let columns = [["Release", "string", ".spec.release"], ["Channel", "string", ".spec.channel"]];
    define(fleet::KIND, "fleets", &schema, &columns)
}

fn rollout() -> Value {
    let about = "The Fleet as `billet reconcile --yes` last saw it, and how far `billet serve` has come with it.";
    let mut schema = object(about, schema::of::<RolloutSpec>());
    schema["properties"]["status"] = schema::of::<State>();
    let columns = [
        ["Release", "string", ".spec.target.release"],
        ["Phase", "string", ".status.phase"],
        ["Left", "integer", ".status.left"],
        ["Waiting", "string", ".status.waiting"],
        ["Stopped", "string", ".status.stopped"],
    ];
    define("Rollout", "rollouts", &schema, &columns)
}

fn trust_policy() -> Value {
    let about = "What hosts must prove with their TPMs. The lists of all add up, and the strictest mode counts.";
    let columns = [["Attestation", "string", ".spec.attestation"], ["Release", "string", ".spec.releases[0].name"]];
    define(policy::KIND, "trustpolicies", &object(about, schema::of::<Policy>()), &columns)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Notes each place where `new` lacks something of `old`, or has another value for it.
    fn compare(path: &str, old: &Value, new: &Value, faults: &mut Vec<String>) {
        let keyword = path.rsplit('.').next().unwrap();
        match old {
            _ if ["description", "x-kubernetes-preserve-unknown-fields"].contains(&keyword) || old == "int64" => {}
            Value::Object(fields) => {
                fields.iter().for_each(|(name, old)| compare(&format!("{path}.{name}"), old, &new[name], faults));
            }
            Value::Array(versions) if keyword == "versions" => compare(path, &versions[0], &new[0], faults),
            Value::Array(all) if all.iter().all(|one| new.as_array().is_some_and(|new| new.contains(one))) => {}
            _ if old == new => {}
            _ => faults.push(format!("{path} was {old}, and is {new}")),
        }
    }

    #[test]
    fn every_field_and_limit_of_the_released_crds_is_still_there() {
        let text = std::fs::read("../tests/fixtures/v1/objects/crds.yaml").unwrap();
        let released = billet_api::input::manifest("crds.yaml", &text).unwrap();
        assert_eq!(released.len(), 8);
        let mut faults = Vec::new();
        for old in &released {
            let new = all().into_iter().find(|new| new["metadata"] == old["metadata"]).unwrap();
            compare(old["metadata"]["name"].as_str().unwrap(), old, &new, &mut faults);
        }
        assert_eq!(faults, [""; 0]);
    }

    #[test]
    fn only_the_value_that_a_check_expects_is_left_unchecked() {
        let unchecked = |crd: &Value| crd.to_string().matches("x-kubernetes-preserve-unknown-fields").count();
        assert_eq!(all().iter().map(unchecked).collect::<Vec<_>>(), [0, 0, 0, 0, 0, 0, 1, 1, 0]);
    }
}
