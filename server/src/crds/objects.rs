//! What Billet reads out of Hosts, HostReports, HostConfigs and Nodes.

use std::collections::BTreeMap;
use std::net::IpAddr;

use billet_api::config::HostConfig;
use billet_api::enrol::message::ConfigReport;
use billet_api::identity::Fingerprint;
use billet_api::identity::record::{self, FINGERPRINT_LABEL, Record, SIGNATURE_ANNOTATION, STATEMENT_ANNOTATION};
use billet_api::identity::statement::{Signed, Statement};
use billet_api::input::InputError;
use billet_api::labels::Taint;
use billet_api::ops::{Problem, Via};
use billet_api::release::update;
use billet_api::trust::Attestation;
use billet_api::trust::policy::{self, Policy};
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The namespace of the Secrets that hosts may be given. The server can read no others but its own key.
pub(crate) const SECRETS: &str = "billet-secrets";

/// Objects of one kind, by name.
pub type ByName<T> = BTreeMap<String, T>;

/// A Host that does not verify approves nobody, but its name and its pod ranges are taken.
pub type Host = Result<Record, Unverified>;

/// A Host that kOps wrote, or that was edited.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Unverified {
    pub cause: String,
    pub labels: ByName<String>,
    pub instance_group: Option<String>,
    pub pod_cidrs: Vec<IpNet>,
}

pub fn host(object: &DynamicObject) -> Host {
    let value = json!({
        "apiVersion": record::API_VERSION,
        "kind": record::KIND,
        "metadata": { "name": object.name_any(), "labels": object.labels(), "annotations": object.annotations() },
        "spec": object.data["spec"],
    });
    Record::from_value(&format!("Host {}", object.name_any()), &value).map_err(|error| Unverified::of(&value, &error))
}

impl Unverified {
    pub fn of(host: &Value, error: &InputError) -> Self {
        let ranges = host["spec"]["podCIDRs"].as_array().into_iter().flatten();
        Self {
            cause: match Self::is_unsigned(host) {
                true => "it has no signed statement, like any Host that kOps writes".into(),
                false => error.to_string(),
            },
            labels: ByName::deserialize(&host["metadata"]["labels"]).unwrap_or_default(),
            instance_group: host["spec"]["instanceGroup"].as_str().map(String::from),
            pod_cidrs: ranges.filter_map(|range| range.as_str()?.parse().ok()).collect(),
        }
    }

    pub fn is_unsigned(host: &Value) -> bool {
        [STATEMENT_ANNOTATION, SIGNATURE_ANNOTATION].iter().all(|key| host["metadata"]["annotations"][key].is_null())
    }
}

pub fn ranges(host: &Host) -> &[IpNet] {
    host.as_ref().map_or_else(|unverified| &unverified.pod_cidrs, |record| &record.pod_cidrs)
}

pub(crate) fn host_resource() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("kops.k8s.io", "v1alpha2", record::KIND))
}

pub(crate) fn report_resource() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("billet.dev", "v1", "HostReport"))
}

pub(crate) fn host_config(object: &DynamicObject) -> Result<HostConfig, InputError> {
    let name = object.name_any();
    HostConfig::from_spec(&format!("HostConfig {name}"), &name, &object.data["spec"])
}

pub fn trust_policy(object: &DynamicObject) -> Result<Policy, String> {
    let name = format!("{} {}", policy::KIND, object.name_any());
    billet_api::input::spec(&name, &object.data["spec"]).map_err(|error| error.to_string())
}

/// The fields of a HostReport that the server writes.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct ReportSpec {
    #[serde(flatten)]
    signed: Signed,
    /// The address that the machine connected from.
    source: IpAddr,
    /// Unix seconds, refreshed every ten minutes, and every minute while its Node is silent.
    last_seen: u64,
    /// Set by `billet host reject`, `revoke` and `replace`.
    #[serde(default, skip_serializing)]
    rejected: bool,
    /// The host's own config sources, and what it has made of its HostConfigs.
    #[serde(default, skip_serializing)]
    config: Option<ConfigReport>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    via: Option<Via>,
    /// The release that the host runs, how far it is with the next, and those that have failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    update: Option<update::Report>,
    /// Whether it is of a pool, and runs nothing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    idle: bool,
    /// The claim whose pods and volumes are on its DATA.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    claim: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    attestation: Option<Attestation>,
    /// The first thing that the host has found wrong with itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    problem: Option<Problem>,
    /// The id of the boot in which it last called.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    boot: Option<String>,
    /// The last power-off that it has been ordered and has taken.
    #[serde(default, skip_serializing)]
    power_off: Option<PowerOff>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PowerOff {
    pub by: String,
    /// In Unix seconds.
    pub at: u64,
    /// The boot that it ended.
    pub boot: String,
}

/// The `status` of a HostConfig.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ConfigTally {
    /// The approved hosts that it is for.
    pub hosts: usize,
    /// Those that run by it, and by all their other HostConfigs.
    pub applied: usize,
    /// Those that report a fault in their config.
    pub failed: usize,
    /// Why it cannot be read, or else what the first of those says.
    pub fault: String,
}

pub(crate) fn config_tally(object: &DynamicObject) -> Option<ConfigTally> {
    ConfigTally::deserialize(&object.data["status"]).ok()
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Report {
    pub statement: Statement,
    pub source: IpAddr,
    pub last_seen: u64,
    pub rejected: bool,
    pub config: Option<ConfigReport>,
    pub via: Option<Via>,
    pub update: Option<update::Report>,
    /// Whether it is of a pool, and runs nothing.
    pub idle: bool,
    /// The claim whose pods and volumes are on its DATA.
    pub claim: Option<String>,
    pub attestation: Option<Attestation>,
    pub problem: Option<Problem>,
    pub boot: Option<String>,
    /// If the host has not called from a later boot.
    pub power_off: Option<PowerOff>,
}

/// The report in an object, unless it is damaged or filed under another key's name.
pub fn report(object: &DynamicObject) -> Option<Report> {
    let ReportSpec {
        signed,
        source,
        last_seen,
        rejected,
        config,
        via,
        update,
        idle,
        claim,
        attestation,
        problem,
        boot,
        power_off,
    } = ReportSpec::deserialize(&object.data["spec"]).ok()?;
    let statement = signed.verify().ok().filter(|statement| statement.fingerprint.label() == object.name_any())?;
    let power_off = power_off.filter(|off| Some(&off.boot) == boot.as_ref());
    Some(Report {
        statement,
        source,
        last_seen,
        rejected,
        config,
        via,
        update,
        idle,
        claim,
        attestation,
        problem,
        boot,
        power_off,
    })
}

impl Report {
    /// Of a machine that has told nothing but its statement.
    pub fn new(statement: Statement, source: IpAddr, last_seen: u64) -> Self {
        Self {
            statement,
            source,
            last_seen,
            rejected: false,
            config: None,
            via: None,
            update: None,
            idle: false,
            claim: None,
            attestation: None,
            problem: None,
            boot: None,
            power_off: None,
        }
    }

    pub fn name(&self) -> String {
        self.statement.fingerprint.label()
    }

    pub(crate) fn to_object(&self) -> DynamicObject {
        let signed = self.statement.signed.clone();
        let spec = ReportSpec {
            signed,
            source: self.source,
            last_seen: self.last_seen,
            rejected: false,
            config: None,
            via: self.via.clone(),
            update: self.update.clone(),
            idle: self.idle,
            claim: self.claim.clone(),
            attestation: self.attestation.clone(),
            problem: self.problem.clone(),
            boot: self.boot.clone(),
            power_off: None,
        };
        DynamicObject::new(&self.name(), &report_resource()).data(json!({ "spec": spec }))
    }
}

/// On a Node: what came from its Host, so that only that is ever taken away.
pub const APPLIED_ANNOTATION: &str = "billet.dev/from-host";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Applied {
    pub labels: Vec<String>,
    pub taints: Vec<Taint>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodeFacts {
    /// The Billet host that registered the Node, if one did.
    pub owner: Option<Fingerprint>,
    /// Addresses and names, as its kubelet reports them.
    pub addresses: Vec<String>,
    pub ready: bool,
    /// When the cluster noted that its kubelet no longer reports, in Unix seconds.
    pub silent_since: Option<u64>,
    pub is_cordoned: bool,
    pub pod_cidrs: Vec<IpNet>,
    pub labels: ByName<String>,
    pub taints: Vec<Value>,
    pub applied: Applied,
    pub version: Option<String>,
}

impl NodeFacts {
    /// Whether kubelet is silent although the host has called since, and in the last so many `seconds`.
    pub fn is_only_kubelet_down(&self, last_seen: u64, seconds: u64, now: u64) -> bool {
        self.silent_since.is_some_and(|since| last_seen >= since && now < last_seen + seconds)
    }
}

pub fn node(node: &Node) -> NodeFacts {
    let (spec, status) = (node.spec.iter(), node.status.iter());
    let ranges = spec.clone().flat_map(|spec| spec.pod_cidrs.iter().flatten());
    let applied = node.annotations().get(APPLIED_ANNOTATION);
    let mut conditions = status.clone().flat_map(|status| status.conditions.iter().flatten());
    let ready = conditions.find(|condition| condition.type_ == "Ready");
    let since = ready.and_then(|ready| ready.last_transition_time.as_ref());
    let since = since.and_then(|time| time.0.as_second().try_into().ok()).unwrap_or(0);
    let ready = ready.map(|condition| &*condition.status);
    NodeFacts {
        owner: node.labels().get(FINGERPRINT_LABEL).and_then(|label| label.parse().ok()),
        addresses: status.flat_map(|status| status.addresses.iter().flatten()).map(|a| a.address.clone()).collect(),
        ready: ready == Some("True"),
        silent_since: (ready == Some("Unknown")).then_some(since),
        is_cordoned: spec.clone().any(|spec| spec.unschedulable == Some(true)),
        pod_cidrs: ranges.filter_map(|range| range.parse().ok()).collect(),
        labels: node.labels().clone(),
        taints: spec.flat_map(|spec| spec.taints.iter().flatten()).map(|taint| json!(taint)).collect(),
        applied: applied.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default(),
        version: node.resource_version(),
    }
}
