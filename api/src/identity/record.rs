//! The Host record: a kOps `Host` that carries a signed statement in its annotations.

use std::collections::BTreeMap;

use ipnet::IpNet;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::statement::{Signed, Statement, StatementError};
use crate::identity::{Fingerprint, KopsKey};
use crate::input::{self, InputError, MAX_FILE};
use crate::labels::{self, Taint};
use crate::name::HostName;
use crate::text;

pub const API_VERSION: &str = "kops.k8s.io/v1alpha2";
pub const KIND: &str = "Host";
/// Where a host serves its record over HTTP.
pub const PORT: u16 = 7480;
/// kOps looks for Hosts here, so everything of Billet's lives here too.
pub const NAMESPACE: &str = "kops-system";
pub const STATEMENT_ANNOTATION: &str = "billet.dev/statement";
pub const SIGNATURE_ANNOTATION: &str = "billet.dev/signature";
/// Taints for the Node, with commas between them.
pub const TAINTS_ANNOTATION: &str = "billet.dev/taints";
/// The fingerprint of an earlier key, whose Node this Host takes over.
pub const REPLACES_ANNOTATION: &str = "billet.dev/replaces";
/// kubelet puts the host's fingerprint on its Node under this label, which tells the server whose Node it is.
pub const FINGERPRINT_LABEL: &str = "billet.dev/fingerprint";

/// A verified record. Everything but the statement is the operator's to set.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Record {
    pub name: HostName,
    pub labels: BTreeMap<String, String>,
    /// Annotations other than the statement and its signature.
    pub annotations: BTreeMap<String, String>,
    pub instance_group: Option<String>,
    pub pod_cidrs: Vec<IpNet>,
    pub statement: Statement,
}

/// The object as Kubernetes knows it.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "a Host with apiVersion, kind, metadata and spec")]
struct Object {
    api_version: String,
    kind: String,
    metadata: Metadata,
    spec: Spec,
    #[serde(default, rename = "status", skip_serializing)]
    _status: IgnoredAny,
}

/// Unknown keys pass here, because the API server adds its own.
#[derive(Serialize, Deserialize)]
struct Metadata {
    name: HostName,
    namespace: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Spec {
    #[serde(skip_serializing_if = "Option::is_none")]
    instance_group: Option<String>,
    #[serde(default, rename = "podCIDRs", skip_serializing_if = "Vec::is_empty")]
    pod_cidrs: Vec<IpNet>,
    public_key: String,
}

impl From<Statement> for Record {
    /// The record as the host publishes it.
    fn from(statement: Statement) -> Self {
        Self {
            name: statement.name.clone(),
            labels: BTreeMap::new(),
            annotations: BTreeMap::new(),
            instance_group: None,
            pod_cidrs: Vec::new(),
            statement,
        }
    }
}

impl Record {
    /// Reads and verifies a manifest that has one Host, as a machine publishes it.
    pub fn parse(file: &str, bytes: &[u8]) -> Result<Self, InputError> {
        if bytes.len() > MAX_FILE {
            let cause = format!("the file is larger than the limit of {} KiB", MAX_FILE / 1024);
            return Err(InputError::new(file, "", cause));
        }
        match &input::manifest(file, bytes)?[..] {
            [value] => Self::from_file(file, value),
            all => Err(InputError::new(file, "", format!("expected one record, found {}", all.len()))),
        }
    }

    /// Like [`Self::from_value`], but what the operator sets must be sound too. In a cluster, a slip there must not
    /// cost a host its approval.
    pub fn from_file(file: &str, value: &Value) -> Result<Self, InputError> {
        let record = Self::from_value(file, value)?;
        let fail = |field: String| move |cause: String| InputError::new(file, &field, cause);
        for (key, value) in &record.labels {
            labels::check_label(key, value).map_err(fail(format!("metadata.labels[{key}]")))?;
        }
        record.taints().map_err(fail(format!("metadata.annotations[{TAINTS_ANNOTATION}]")))?;
        crate::ip::check_shape(&record.pod_cidrs).map_err(fail("spec.podCIDRs".into()))?;
        Ok(record)
    }

    /// Verifies a Host object. `file` names its origin in errors.
    pub fn from_value(file: &str, value: &Value) -> Result<Self, InputError> {
        let fail = |field: &str, cause: &str| InputError::new(file, field, cause);
        for (field, wanted) in [("kind", KIND), ("apiVersion", API_VERSION)] {
            if let Some(found) = value.get(field).filter(|found| *found != wanted) {
                return Err(fail(field, &format!("expected {wanted}, found {found}")));
            }
        }
        let Object { mut metadata, spec, .. } = serde_path_to_error::deserialize(value)
            .map_err(|error| InputError::from_serde(file, error.path(), &error.inner().to_string()))?;
        if metadata.namespace.is_some_and(|namespace| namespace != NAMESPACE) {
            return Err(fail("metadata.namespace", &format!("Hosts belong in {NAMESPACE}")));
        }

        let field = |key: &str| format!("metadata.annotations[{key}]");
        let mut take = |key: &str| match metadata.annotations.remove(key) {
            Some(text) => Ok(tidy(&text)),
            None => Err(fail(&field(key), "missing: this is not a whole record from a Billet host")),
        };
        let signed = Signed { statement: take(STATEMENT_ANNOTATION)?, signature: take(SIGNATURE_ANNOTATION)? };
        let statement = signed.verify().map_err(|error| {
            let key = if error == StatementError::SignatureForm { SIGNATURE_ANNOTATION } else { STATEMENT_ANNOTATION };
            fail(&field(key), &error.to_string())
        })?;
        if spec.public_key.parse::<KopsKey>().map_err(|cause| fail("spec.publicKey", &cause))? != statement.kops_key {
            return Err(fail("spec.publicKey", "this is not the key that the host signed: the record was edited"));
        }
        Ok(Self {
            name: metadata.name,
            labels: metadata.labels,
            annotations: metadata.annotations,
            instance_group: spec.instance_group,
            pod_cidrs: spec.pod_cidrs,
            statement,
        })
    }

    /// The same Host for another machine, with a note of the key that it replaces.
    pub fn with_new_key(self, new: Statement) -> Self {
        let replaced = self.fingerprint();
        let mut host = Self { statement: new, ..self };
        host.annotations.retain(|key, _| !labels::is_under(key, "kubectl.kubernetes.io"));
        if replaced != host.fingerprint() {
            host.annotations.insert(REPLACES_ANNOTATION.into(), replaced.to_string());
        }
        host
    }

    pub fn fingerprint(&self) -> Fingerprint {
        self.statement.fingerprint
    }

    /// What this sets beside the statement, and so what no signature covers.
    pub fn unsigned(&self) -> Vec<String> {
        let mut parts = Vec::new();
        if self.name != self.statement.name {
            parts.push(format!("the name {}", self.name));
        }
        parts.extend(self.instance_group.iter().map(|group| format!("the instance group {group}")));
        parts.extend(self.labels.iter().map(|(key, value)| format!("the label {key}={value}")));
        parts.extend(self.annotations.keys().map(|key| format!("the annotation {key}")));
        parts.extend(self.pod_cidrs.iter().map(|range| format!("the pod range {range}")));
        parts
    }

    /// Which machine this is and what it is given, for the line that reports an approval.
    pub fn summary(&self) -> String {
        let serial = match self.statement.facts.best_serial() {
            "" => "no serial".into(),
            serial => format!("serial {}", word(serial)),
        };
        let group = match &self.instance_group {
            None => "no group".into(),
            Some(group) => format!("group {}", word(group)),
        };
        let ranges = match &self.pod_cidrs[..] {
            [] => "no pod range".into(),
            [range] => format!("pod range {range}"),
            ranges => format!("pod ranges {}", text::list(ranges)),
        };
        format!("{serial}, {group}, {ranges}")
    }

    pub fn taints(&self) -> Result<Vec<Taint>, String> {
        let words = self.annotations.get(TAINTS_ANNOTATION).into_iter().flat_map(|list| list.split([',', ' ', '\n']));
        let all = words.filter(|word| !word.is_empty()).map(str::parse).collect::<Result<Vec<Taint>, String>>()?;
        Ok(labels::merge_taints(&all))
    }

    pub fn replaces(&self) -> Option<Fingerprint> {
        self.annotations.get(REPLACES_ANNOTATION)?.parse().ok()
    }

    pub fn to_value(&self) -> Value {
        serde_json::to_value(self.object()).expect("a record has only string keys")
    }

    pub fn to_yaml(&self) -> String {
        // Folding would break up lines that a reviewer compares.
        let options = serde_saphyr::ser_options! { folded_wrap_chars: 4096, min_fold_chars: 4096 };
        serde_saphyr::to_string_with_options(&self.object(), options).expect("a record has only string keys")
    }

    fn object(&self) -> Object {
        let mut annotations = self.annotations.clone();
        annotations.insert(STATEMENT_ANNOTATION.into(), self.statement.signed.statement.clone());
        annotations.insert(SIGNATURE_ANNOTATION.into(), self.statement.signed.signature.clone());
        Object {
            api_version: API_VERSION.into(),
            kind: KIND.into(),
            metadata: Metadata {
                name: self.name.clone(),
                namespace: Some(NAMESPACE.into()),
                labels: self.labels.clone(),
                annotations,
            },
            spec: Spec {
                instance_group: self.instance_group.clone(),
                pod_cidrs: self.pod_cidrs.clone(),
                public_key: self.statement.kops_key.to_string(),
            },
            _status: IgnoredAny,
        }
    }
}

/// Quotes all but a plain word, so that a serial number cannot pass for the rest of its line.
fn word(text: &str) -> String {
    let is_plain = text.len() <= 64 && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    if is_plain { text.into() } else { format!("{:?}", text::brief(text, 64)) }
}

/// Undoes what mail and editors do to a block of text. A host signs neither blank lines nor trailing spaces.
fn tidy(text: &str) -> String {
    text.lines().map(str::trim_end).filter(|line| !line.is_empty()).collect::<Vec<&str>>().join("\n")
}
