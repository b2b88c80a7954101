//! The files that Billet gives the servers beyond kubeadm's, and the flags that name them.

use anyhow::{Context, Result};
use billet_api::enrol::control_plane::AUDIT_FOLDER;
use billet_api::identity::record::NAMESPACE;
use billet_api::input;
use serde_json::{Value, json};

use crate::file::{Component, FILES, PodSecurity};
use crate::pki::CERTIFICATES;
use crate::protocol::{ControlPlaneConfig, Encryption};

const ADMISSION_FLAG: &str = "admission-control-config-file";

pub struct ServerFile {
    /// The flag that names it, unless the operator's does.
    pub flag: Option<(Component, &'static str)>,
    pub path: String,
    pub text: String,
}

/// The first provider writes, and all read.
fn encryption(Encryption { keys, in_use }: &Encryption) -> Value {
    let mut keys: Vec<_> = keys.iter().enumerate().collect();
    keys.sort_by_key(|(place, _)| Some(*place) != *in_use);
    let keys: Value =
        keys.iter().map(|(place, key)| json!({ "name": format!("key-{}", place + 1), "secret": key })).collect();
    let (secretbox, clear) = (json!({ "secretbox": { "keys": keys } }), json!({ "identity": {} }));
    let providers = if in_use.is_some() { [secretbox, clear] } else { [clear, secretbox] };
    json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [{ "resources": ["secrets"], "providers": providers }],
    })
}

/// Who changed what, and who read a Secret, but never an object's contents. What the cluster does by itself every few
/// seconds is left out: it would push all else out of the log, and wear the disk.
fn audit_policy() -> Value {
    let of = |group: &str, resources: &[&str]| json!({ "group": group, "resources": resources });
    let constant = [
        of("", &["events", "nodes/status", "pods/status"]),
        of("events.k8s.io", &["events"]),
        of("coordination.k8s.io", &["leases"]),
        of("authentication.k8s.io", &["tokenreviews"]),
        of("authorization.k8s.io", &["subjectaccessreviews"]),
        of("billet.dev", &["hostreports"]),
    ];
    let telling = of("", &["secrets", "pods/attach", "pods/exec", "pods/portforward", "nodes/proxy"]);
    json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": [
            { "level": "None", "users": ["system:apiserver", "system:kube-controller-manager"], "verbs": ["get", "list", "watch"] },
            { "level": "None", "resources": constant, "verbs": ["create", "update", "patch"] },
            { "level": "Metadata", "resources": [telling] },
            { "level": "None", "verbs": ["get", "list", "watch"] },
            { "level": "Metadata" },
        ],
    })
}

/// Adds Pod Security to the operator's `own` configuration, unless that has it.
fn admission(level: PodSecurity, own: Option<Value>) -> Value {
    let empty = || json!({ "apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration" });
    let mut all = own.unwrap_or_else(empty);
    let mut plugins = all["plugins"].as_array().cloned().unwrap_or_default();
    if plugins.iter().all(|plugin| plugin["name"] != "PodSecurity") {
        let configuration = json!({
            "apiVersion": "pod-security.admission.config.k8s.io/v1",
            "kind": "PodSecurityConfiguration",
            "defaults": { "enforce": level, "warn": level },
            "exemptions": { "namespaces": ["kube-system", NAMESPACE] },
        });
        plugins.push(json!({ "name": "PodSecurity", "configuration": configuration }));
    }
    all["plugins"] = plugins.into();
    all
}

pub fn all(config: &ControlPlaneConfig) -> Result<Vec<ServerFile>> {
    let own = |component: Component, flag: &'static str, name: &str, text: String| ServerFile {
        flag: Some((component, flag)),
        path: format!("{CERTIFICATES}/{name}"),
        text,
    };
    let given = |(name, text): (&String, &String)| ServerFile {
        flag: None,
        path: format!("{FILES}/{name}"),
        text: text.clone(),
    };
    let (api_server, manager) = (Component::KubeApiserver, Component::KubeControllerManager);
    let mut all: Vec<ServerFile> = config.files.iter().map(given).collect();
    // `ca.crt` has every authority that is trusted.
    all.push(own(manager, "cluster-signing-cert-file", "signing.crt", config.authorities.cluster.certificate.clone()));
    all.push(own(manager, "root-ca-file", "published.crt", config.published().into()));
    if let Some(keys) = &config.encryption {
        all.push(own(api_server, "encryption-provider-config", "encryption.json", encryption(keys).to_string()));
    }
    if config.settings.audit {
        all.push(own(api_server, "audit-policy-file", "audit.json", audit_policy().to_string()));
    }
    if let Some(level) = config.settings.pod_security {
        let named = config.settings.arguments.get(&api_server).and_then(|flags| flags.get(ADMISSION_FLAG));
        match all.iter_mut().find(|file| Some(&file.path) == named) {
            Some(ServerFile { path, text, .. }) => {
                let own = input::manifest(path, text.as_bytes())?.pop().filter(Value::is_object);
                *text = admission(level, Some(own.with_context(|| format!("{path} is empty"))?)).to_string();
            }
            None => all.push(own(api_server, ADMISSION_FLAG, "admission.json", admission(level, None).to_string())),
        }
    }
    Ok(all)
}

/// The log has at most 100 MiB.
pub fn audit_flags() -> [(&'static str, String); 3] {
    let path = format!("{AUDIT_FOLDER}/audit.log");
    [("audit-log-path", path), ("audit-log-maxsize", "25".into()), ("audit-log-maxbackup", "3".into())]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_operators_admission_file_keeps_pod_security() {
        let names = |own: &str| {
            let all = admission(PodSecurity::Baseline, Some(json!({ "plugins": [{ "name": own }] })));
            billet_api::text::list(all["plugins"].as_array().unwrap().iter().map(|one| one["name"].as_str().unwrap()))
        };
        assert_eq!(["EventRateLimit", "PodSecurity"].map(names), ["EventRateLimit, PodSecurity", "PodSecurity"]);
    }

    #[test]
    fn a_key_keeps_its_name_whichever_writes() {
        let providers = |in_use| {
            encryption(&Encryption { keys: vec!["a".into(), "b".into()], in_use })["resources"][0]["providers"].take()
        };
        assert_eq!(providers(Some(0))[0]["secretbox"]["keys"][0], json!({ "name": "key-1", "secret": "a" }));
        assert_eq!(providers(Some(1))[0]["secretbox"]["keys"][0], json!({ "name": "key-2", "secret": "b" }));
        assert!(providers(None)[0]["identity"].is_object());
    }
}
