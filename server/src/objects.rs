//! What Billet reads out of Hosts, HostReports and Nodes.

use std::collections::BTreeMap;
use std::net::IpAddr;

use billet_api::identity::Fingerprint;
use billet_api::input::InputError;
use billet_api::message::ConfigReport;
use billet_api::record::{self, FINGERPRINT_LABEL, Record};
use billet_api::statement::{Signed, Statement};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// Objects of one kind, by name.
pub type ByName<T> = BTreeMap<String, T>;

/// A Host that does not verify approves nobody, but its name is taken.
pub type Host = Result<Record, InputError>;

pub fn host(object: &DynamicObject) -> Host {
    let value = json!({
        "apiVersion": record::API_VERSION,
        "kind": record::KIND,
        "metadata": { "name": object.name_any(), "labels": object.labels(), "annotations": object.annotations() },
        "spec": object.data["spec"],
    });
    Record::from_value(&format!("Host {}", object.name_any()), &value)
}

/// The fields of a HostReport that the server writes.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ReportSpec {
    #[serde(flatten)]
    signed: Signed,
    source: IpAddr,
    last_seen: u64,
    #[serde(default, skip_serializing)]
    rejected: bool,
    #[serde(default, skip_serializing)]
    config: Option<ConfigReport>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Report {
    pub statement: Statement,
    pub source: IpAddr,
    pub last_seen: u64,
    pub rejected: bool,
    pub config: Option<ConfigReport>,
}

/// The report in an object, unless it is damaged or filed under another key's name.
pub fn report(object: &DynamicObject) -> Option<Report> {
    let ReportSpec { signed, source, last_seen, rejected, config } =
        ReportSpec::deserialize(&object.data["spec"]).ok()?;
    let statement = signed.verify().ok().filter(|statement| statement.fingerprint.label() == object.name_any())?;
    Some(Report { statement, source, last_seen, rejected, config })
}

impl Report {
    pub fn name(&self) -> String {
        self.statement.fingerprint.label()
    }

    pub(crate) fn to_object(&self) -> DynamicObject {
        let signed = self.statement.signed.clone();
        let spec = ReportSpec { signed, source: self.source, last_seen: self.last_seen, rejected: false, config: None };
        DynamicObject::new(&self.name(), &crate::cluster::report_resource()).data(json!({ "spec": spec }))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodeFacts {
    /// The Billet host that registered the Node, if one did.
    pub owner: Option<Fingerprint>,
    /// Addresses and names, as its kubelet reports them.
    pub addresses: Vec<String>,
    pub ready: bool,
}

pub fn node(node: &Node) -> NodeFacts {
    let status = node.status.iter();
    let mut conditions = status.clone().flat_map(|status| status.conditions.iter().flatten());
    NodeFacts {
        owner: node.labels().get(FINGERPRINT_LABEL).and_then(|label| label.parse().ok()),
        addresses: status.flat_map(|status| status.addresses.iter().flatten()).map(|a| a.address.clone()).collect(),
        ready: conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True"),
    }
}
