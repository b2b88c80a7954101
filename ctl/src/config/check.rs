//! `billet config check`

use std::path::Path;

use anyhow::{Result, bail};
use billet_api::config::{Source, host_config};
use billet_api::identity::record::{self, NAMESPACE};
use billet_api::input::{self, InputError, MAX_MANIFEST};
use billet_api::name::DnsName;
use billet_api::net::pod_ranges::{POOL_KIND, Pool};
use billet_api::trust::policy::Policy;
use billet_cluster::ClusterFile;
use billet_server::crds::fleet::{self, Fleet};
use billet_server::crds::{DECLARED_KINDS, GENERATED_KINDS};
use serde_json::{Value, json};

use crate::io;

#[derive(Default)]
struct Verdict {
    lines: Vec<String>,
    warnings: Vec<String>,
}

pub fn run(path: &Path, json: bool) -> Result<()> {
    let verdict = io::read_up_to(MAX_MANIFEST, path).and_then(|(name, bytes)| {
        let verdict = check(&name, &bytes)?;
        verdict.warnings.iter().for_each(|warning| io::remark("warning", &format!("{name}: {warning}")));
        Ok(verdict)
    });
    if json {
        let warnings = verdict.as_ref().map_or(&[][..], |verdict| &verdict.warnings);
        let error = verdict.as_ref().err().map(|error| format!("{error:#}"));
        io::json(&json!({ "valid": verdict.is_ok(), "error": error, "warnings": warnings }));
    } else if let Ok(verdict) = &verdict {
        say!("{}", verdict.lines.join("\n"));
    }
    verdict.map(drop)
}

fn check(file: &str, bytes: &[u8]) -> Result<Verdict> {
    let text = input::decode_up_to(MAX_MANIFEST, file, bytes)?;
    if input::is_manifest(&text) {
        return check_manifest(file, &text);
    }
    if billet_api::config::read_toml::<toml::Table>(file, bytes, |_| Ok(()))
        .is_ok_and(|table| table.contains_key("control_plane"))
    {
        let warnings = ClusterFile::parse(file, bytes)?.warnings();
        return Ok(Verdict { lines: vec!["the cluster file is valid".into()], warnings });
    }
    let source: Source = crate::config::parse(file, bytes)?;
    Ok(Verdict { lines: vec!["the config is valid".into()], warnings: source.config().warnings() })
}

fn check_manifest(file: &str, text: &str) -> Result<Verdict> {
    let mut verdict = Verdict::default();
    let mut objects = Vec::new();
    let mut others = Vec::new();
    for (index, object) in input::manifest(file, text.as_bytes())?.into_iter().enumerate() {
        let Some(kind) = object["kind"].as_str() else {
            bail!(InputError::new(file, "kind", format!("object {} has none; a site config must be TOML", index + 1)));
        };
        let title = format!("{kind} {}", object["metadata"]["name"].as_str().unwrap_or("with no name"));
        if !is_meant(&object, kind) {
            let advice = if kind == record::KIND { "; `billet host check` checks Hosts" } else { "" };
            others.push(format!("{title} is passed over{advice}"));
            continue;
        }
        check_object(file, &object)
            .map_err(|error| InputError { cause: format!("{}, in {title}", error.cause), ..error })?;
        if object["metadata"]["namespace"].is_null() {
            verdict
                .warnings
                .push(format!("{title} names no namespace, so apply it with `kubectl apply -n {NAMESPACE}`"));
        }
        objects.push(object);
    }
    if objects.is_empty() {
        let first = others.first().map(|other| format!("; {other}")).unwrap_or_default();
        bail!(InputError::new(file, "kind", format!("no object is one of {}{first}", DECLARED_KINDS.join(", "))));
    }
    refuse_repeats(file, &objects)?;
    host_config::check_manifest(file, text)?;
    for kind in DECLARED_KINDS {
        match objects.iter().filter(|object| object["kind"] == kind).count() {
            0 => {}
            1 => verdict.lines.push(format!("the {kind} is valid")),
            count => verdict.lines.push(format!("the {count} {}s are valid", kind.replace("Policy", "Policie"))),
        }
    }
    verdict.warnings.extend(others);
    Ok(verdict)
}

/// Other kinds may share the file, but one of Billet's with a slip in `kind` or `apiVersion` must not pass for one.
fn is_meant(object: &Value, kind: &str) -> bool {
    let is_ours = object["apiVersion"].as_str().is_some_and(|version| version.starts_with("billet.dev"));
    (is_ours && !GENERATED_KINDS.contains(&kind)) || DECLARED_KINDS.iter().any(|known| known.eq_ignore_ascii_case(kind))
}

fn check_object(file: &str, object: &Value) -> Result<(), InputError> {
    let fail = |field: &str, cause: String| InputError::new(file, field, cause);
    let metadata = &object["metadata"];
    if !DECLARED_KINDS.iter().any(|kind| object["kind"] == *kind) {
        return Err(fail("kind", format!("expected one of {}", DECLARED_KINDS.join(", "))));
    }
    if object["apiVersion"] != host_config::API_VERSION {
        return Err(fail("apiVersion", format!("expected {}", host_config::API_VERSION)));
    }
    if !metadata["namespace"].is_null() && metadata["namespace"] != NAMESPACE {
        return Err(fail("metadata.namespace", format!("expected {NAMESPACE}")));
    }
    let name = metadata["name"].as_str().unwrap_or_default();
    name.parse::<DnsName>().map_err(|cause| fail("metadata.name", cause))?;
    match object["kind"].as_str().unwrap_or_default() {
        host_config::KIND => host_config::HostConfig::from_spec(file, name, &object["spec"]).map(drop),
        fleet::KIND => Fleet::from_object(file, object).map(drop),
        POOL_KIND => Pool::from_spec(file, &object["spec"]).map(drop),
        _ => input::exact_spec::<Policy>(file, &object["spec"]).map(drop),
    }
}

/// kubectl would let the later one replace the earlier.
fn refuse_repeats(file: &str, objects: &[Value]) -> Result<(), InputError> {
    let mut seen = std::collections::BTreeSet::new();
    for object in objects {
        let [kind, name] = [&object["kind"], &object["metadata"]["name"]].map(|text| text.as_str().unwrap_or_default());
        if !seen.insert((kind, name)) {
            return Err(InputError::new(file, "metadata.name", format!("the name is used twice, in {kind} {name}")));
        }
    }
    Ok(())
}
