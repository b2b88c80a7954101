//! The settings that concern kOps, the Node's labels and taints, and the programs' own configuration.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::fault::{Fault, require, within_limit};
use super::{Config, Endpoint, Peer, Source};
use crate::input::{self, InputError};
use crate::labels;
use crate::name::DnsName;

/// Fields of a KubeletConfiguration or a KubeProxyConfiguration.
pub type Fields = Map<String, Value>;

/// The fields on which a host's identity, or the way that the agent runs the program, depends.
const OWN_KUBELET: &str = "apiVersion authentication authorization cgroupDriver clusterDNS clusterDomain \
    containerRuntimeEndpoint kind registerWithTaints rotateCertificates serverTLSBootstrap tlsCertFile tlsPrivateKeyFile";
const OWN_PROXY: &str = "apiVersion bindAddress clientConnection hostnameOverride kind mode";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Kops {
    pub cluster: Option<DnsName>,
    /// Of the control plane, where DNS does not know its two names.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<IpAddr>,
}

impl Kops {
    fn internal(&self, service: &str, port: u16) -> Option<Endpoint> {
        let name = format!("{service}.internal.{}", self.cluster.as_ref()?);
        Some(Endpoint { peer: Peer::Name(name.parse().ok()?), port })
    }

    pub fn api_server(&self) -> Option<Endpoint> {
        self.internal("api", 443)
    }

    pub fn controller(&self) -> Option<Endpoint> {
        self.internal("kops-controller", 3988)
    }
}

/// Lays one JSON value over another: objects merge, and everything else is replaced.
pub fn overlay(base: &mut Value, later: &Value) {
    match (base, later) {
        (Value::Object(base), Value::Object(later)) => {
            later.iter().for_each(|(key, value)| overlay(base.entry(key).or_insert(Value::Null), value));
        }
        (base, later) => *base = later.clone(),
    }
}

impl Source {
    /// Finds static pods that kubelet would refuse. Hosts do without this check, for they have no YAML parser.
    pub fn check_static_pods(&self, file: &str) -> Result<(), InputError> {
        for (name, text) in self.config().static_pods.iter().filter(|(_, text)| !text.trim().is_empty()) {
            let cause = match input::manifest("its manifest", text.as_bytes()).as_deref() {
                Err(error) => error.to_string(),
                Ok([pod]) if pod["kind"] != "Pod" || pod["apiVersion"] != "v1" => "expected a v1 Pod".into(),
                Ok([pod]) if !pod["metadata"]["name"].is_string() => "the Pod has no metadata.name".into(),
                Ok([pod]) if !pod["spec"]["containers"][0].is_object() => "the Pod has no spec.containers".into(),
                Ok([_]) => continue,
                Ok(all) => format!("expected one Pod, not {} objects", all.len()),
            };
            return Err(self.locate(file, (format!("static_pods.{name}"), cause)));
        }
        Ok(())
    }
}

impl Config {
    pub(super) fn check_kubernetes(&self) -> Result<(), Fault> {
        within_limit("kops.addresses", self.kops.addresses.len(), 16)?;
        require(self.kops.cluster.is_none() || self.kops.controller().is_some(), "kops.cluster", || {
            "the name is too long to have `kops-controller.internal.` before it".into()
        })?;
        for (key, value) in &self.node.labels {
            let field = format!("node.labels.{key}");
            labels::check_label(key, value).map_err(|cause| (field.clone(), cause))?;
            require(!labels::is_intrinsic(key), &field, || "the host sets this label itself".into())?;
            require(labels::kubelet_may_set(key), field, || {
                "kubelet may not set this label; put it on the Host".into()
            })?;
        }
        within_limit("static_pods", self.static_pods.len(), 32)?;
        require(self.static_pods.is_empty() || !self.kubelet.contains_key("staticPodPath"), "static_pods", || {
            "kubelet would not read them, because kubelet.staticPodPath is set".into()
        })?;
        for (table, fields, own) in
            [("kubelet", &self.kubelet, OWN_KUBELET), ("kube_proxy", &self.kube_proxy, OWN_PROXY)]
        {
            if let Some(key) = own.split(' ').find(|key| fields.contains_key(*key)) {
                return Err((format!("{table}.{key}"), "the agent sets this field itself".into()));
            }
        }
        Ok(())
    }
}
