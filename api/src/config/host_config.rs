//! Config that is kept in the cluster: a HostConfig is for every host, for an instance group or for one host.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_saphyr::Spanned;

use super::{Image, Source};
use crate::input::{self, InputError};
use crate::name::{DnsName, HostName};
use crate::record::NAMESPACE;

pub const API_VERSION: &str = "billet.dev/v1";
pub const KIND: &str = "HostConfig";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostConfig {
    pub name: String,
    pub scope: Scope,
    /// A site config, not yet checked.
    pub text: String,
    /// Names in the namespace of Secrets that hosts may be given.
    pub secrets: Vec<DnsName>,
    /// Who has taken this host out of its pool. The host resets its DATA when that ends.
    pub claim: Option<String>,
}

/// Later ones win.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Site,
    InstanceGroup(String),
    Host(String),
}

/// A source of config as it travels and is stored.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    pub origin: String,
    pub text: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Spec {
    instance_group: Option<String>,
    host: Option<HostName>,
    config: Option<String>,
    #[serde(default)]
    secrets: Vec<DnsName>,
    claim: Option<String>,
}

impl HostConfig {
    /// Reads the `spec` of an object. `file` names it in errors.
    pub fn from_spec(file: &str, name: &str, spec: &Value) -> Result<Self, InputError> {
        let Spec { instance_group, host, config, secrets, claim } = input::spec(file, spec)?;
        let scope = match (instance_group, host) {
            (None, None) => Scope::Site,
            (Some(group), None) if !group.is_empty() => Scope::InstanceGroup(group),
            (None, Some(host)) => Scope::Host(host.to_string()),
            (Some(_), None) => return Err(InputError::new(file, "spec.instanceGroup", "the name is empty")),
            (Some(_), Some(_)) => return Err(InputError::new(file, "spec", "give instanceGroup or host, not both")),
        };
        Ok(Self { name: name.into(), scope, text: config.unwrap_or_else(|| "version = 1".into()), secrets, claim })
    }

    /// Those that apply to a host, in the order in which they are laid over each other.
    pub fn select<'a>(all: impl IntoIterator<Item = &'a Self>, host: &str, group: Option<&str>) -> Vec<&'a Self> {
        let applies = |config: &&Self| match &config.scope {
            Scope::Site => true,
            Scope::InstanceGroup(name) => Some(name.as_str()) == group,
            Scope::Host(name) => name == host,
        };
        let mut chosen: Vec<&Self> = all.into_iter().filter(applies).collect();
        chosen.sort_by_key(|config| (&config.scope, &config.name));
        chosen
    }

    pub fn layer(&self) -> Layer {
        let scope = match &self.scope {
            Scope::Site => "site".into(),
            Scope::InstanceGroup(name) => format!("instance group {name}"),
            Scope::Host(name) => format!("host {name}"),
        };
        Layer { origin: format!("{KIND} {} ({scope})", self.name), text: self.text.clone() }
    }
}

impl Layer {
    /// Reads a layer that comes from the cluster, which may not say who a host is or whom it trusts.
    pub fn parse_remote(&self) -> Result<Source, InputError> {
        let source = Source::parse_part(&self.origin, self.text.as_bytes())?;
        let fault = if source.config().node.name.is_some() {
            ("node.name", "an approved host has the name of its Host")
        } else if !source.config().enrol.server_keys.is_empty() {
            ("enrol.server_keys", "a host keeps the keys that it enrolled with")
        } else if !source.config().cluster.operator_keys.is_empty() {
            ("cluster.operator_keys", "these come from the image or the ESP, so that the cluster cannot choose them")
        } else if !source.config().update.keys.is_empty() {
            ("update.keys", "release keys come from the image or the ESP, so that the cluster cannot choose them")
        } else if source.config().image != Image::default() {
            ("image", "this is read only by `billet image --config`")
        } else {
            return Ok(source);
        };
        Err(source.locate(&self.origin, (fault.0.into(), fault.1.into())))
    }
}

/// Whether a file is a manifest of HostConfigs, as opposed to a site config.
pub fn is_manifest(text: &str) -> bool {
    text.lines().any(|line| line.trim_start_matches([' ', '"', '{']).starts_with("kind") && line.contains(KIND))
}

/// Checks the HostConfigs in a manifest: each by itself, each over the site's, and that no two hosts share an address.
pub fn check_manifest(file: &str, text: &str) -> Result<usize, InputError> {
    #[derive(Deserialize)]
    struct Place {
        spec: Option<Inner>,
    }
    #[derive(Deserialize)]
    struct Inner {
        config: Option<Spanned<Value>>,
    }

    let (documents, places) = (input::yaml::<Value>(file, text)?, input::yaml::<Place>(file, text)?);
    let mut read: Vec<(HostConfig, Source, usize)> = Vec::new();
    let in_file = |start: usize, error: InputError| InputError {
        line: Some(start + error.line.unwrap_or(1) - 1),
        cause: format!("{}, in {}", error.cause, error.file),
        ..InputError::new(file, &error.field, "")
    };
    // Other kinds may share the file, but a HostConfig with a mistake in its kind must not pass for one of them.
    let is_meant = |object: &Value| object["kind"] == KIND || object["apiVersion"] == API_VERSION;
    for (object, place) in documents.iter().zip(places).filter(|(object, _)| is_meant(object)) {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let fail = |field: &str, cause: &str| InputError::new(file, field, format!("{cause}, in {KIND} {name}"));
        name.parse::<DnsName>().map_err(|cause| fail("metadata.name", &cause))?;
        if read.iter().any(|(other, ..)| other.name == name) {
            return Err(fail("metadata.name", "the name is used twice"));
        } else if object["kind"] != KIND {
            return Err(fail("kind", &format!("expected {KIND}")));
        } else if object["apiVersion"] != API_VERSION {
            return Err(fail("apiVersion", &format!("expected {API_VERSION}")));
        } else if object["metadata"]["namespace"] != NAMESPACE {
            return Err(fail("metadata.namespace", &format!("expected {NAMESPACE}")));
        }
        let config =
            HostConfig::from_spec(file, name, &object["spec"]).map_err(|error| fail(&error.field, &error.cause))?;
        let line = place.spec.and_then(|spec| spec.config).map_or(1, |config| config.defined.line());
        // Blank lines at the top of a block count in its text, but come before where it is said to begin.
        let blank = config.text.len() - config.text.trim_start_matches('\n').len();
        let start = usize::try_from(line).unwrap_or(1).saturating_sub(blank).max(1);
        let source = config.layer().parse_remote().map_err(|error| in_file(start, error))?;
        source.check_static_pods(&config.layer().origin).map_err(|error| in_file(start, error))?;
        read.push((config, source, start));
    }
    if read.is_empty() {
        return Err(InputError::new(file, "kind", format!("no document is a {KIND}")));
    }
    read.sort_by(|a, b| (&a.0.scope, &a.0.name).cmp(&(&b.0.scope, &b.0.name)));
    let origins: Vec<String> = read.iter().map(|(config, ..)| config.layer().origin).collect();
    let mut owners = std::collections::BTreeMap::new();
    for ((config, source, start), origin) in read.iter().zip(&origins) {
        let below = read
            .iter()
            .zip(&origins)
            .filter(|((other, ..), _)| other.scope == Scope::Site || other.scope == config.scope);
        Source::stack_parts(&below.map(|((_, source, _), origin)| (origin.as_str(), source)).collect::<Vec<_>>())
            .map_err(|error| {
                let culprit = read.iter().zip(&origins).find(|(_, origin)| **origin == error.file);
                in_file(culprit.map_or(*start, |((.., start), _)| *start), error)
            })?;
        let Scope::Host(host) = &config.scope else { continue };
        for entry in source.config().network.declared() {
            let ips = entry.link.addresses.iter().map(|net| net.addr()).enumerate();
            for (index, ip) in ips.filter(|(_, ip)| crate::node_ip::is_routable(*ip)) {
                if let Some(other) = owners.insert(ip, host).filter(|other| *other != host) {
                    let fault =
                        (format!("{}.addresses[{index}]", entry.field), format!("the host {other} has {ip} too"));
                    return Err(in_file(*start, source.locate(origin, fault)));
                }
            }
        }
    }
    Ok(read.len())
}
