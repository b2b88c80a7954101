//! Config that is kept in the cluster: a HostConfig is for every host, for an instance group or for one host.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use serde_saphyr::Spanned;

use super::{Layer, MAX_RESPONSE, RemoteConfig, Source};
use crate::input::{self, InputError};
use crate::name::{DnsName, HostName};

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
    /// Who has taken this host out of its pool.
    pub claim: Option<String>,
    /// A claim that has ended. If the host holds that one, it erases its DATA.
    pub released: Option<String>,
}

/// Later ones win.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Site,
    InstanceGroup(String),
    Host(String),
}

/// Site config for every approved host, for one instance group or for one host.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Spec {
    /// Only for the hosts of this group.
    #[cfg_attr(feature = "schema", schemars(length(min = 1, max = 253)))]
    instance_group: Option<String>,
    /// Only for this host.
    #[cfg_attr(feature = "schema", schemars(length(max = 63), pattern("^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")))]
    host: Option<HostName>,
    /// A site config, in TOML.
    #[cfg_attr(feature = "schema", schemars(length(max = 131_072)))]
    config: Option<String>,
    /// Names of Secrets in billet-secrets, with logins for registries or for the proxy.
    #[serde(default)]
    #[cfg_attr(feature = "schema", schemars(length(max = 16)))]
    #[cfg_attr(feature = "schema", schemars(inner(length(max = 253), pattern("^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"))))]
    secrets: Vec<DnsName>,
    /// Who has the host out of its pool.
    #[cfg_attr(feature = "schema", schemars(length(max = 253)))]
    claim: Option<String>,
    /// A claim that has ended. If the host holds that one, it erases its DATA.
    #[cfg_attr(feature = "schema", schemars(length(max = 253)))]
    released: Option<String>,
}

impl HostConfig {
    /// Reads the `spec` of an object. `file` names it in errors.
    pub fn from_spec(file: &str, name: &str, spec: &Value) -> Result<Self, InputError> {
        let Spec { instance_group, host, config, secrets, claim, released } = input::spec(file, spec)?;
        let scope = match (instance_group, host) {
            (None, None) => Scope::Site,
            (Some(group), None) if !group.is_empty() => Scope::InstanceGroup(group),
            (None, Some(host)) => Scope::Host(host.to_string()),
            (Some(_), None) => return Err(InputError::new(file, "spec.instanceGroup", "the name is empty")),
            (Some(_), Some(_)) => return Err(InputError::new(file, "spec", "give instanceGroup or host, not both")),
        };
        if released.is_some() && !matches!(scope, Scope::Host(_)) {
            return Err(InputError::new(file, "spec.released", "a release is for one host; give spec.host"));
        }
        let text = config.unwrap_or_else(|| "version = 1".into());
        Ok(Self { name: name.into(), scope, text, secrets, claim, released })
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
        match super::policy::first_local_key(source.config()) {
            Some(local) => Err(source.locate(&self.origin, (local.key.into(), local.reason.into()))),
            None => Ok(source),
        }
    }
}

/// A HostConfig of a manifest, once it has passed by itself.
struct Checked {
    config: HostConfig,
    origin: String,
    source: Source,
}

/// Checks the HostConfigs of a manifest: each by itself, each over the site's, that those of one host are not
/// too large to be sent, and that no two hosts share an address.
pub fn check_manifest(file: &str, text: &str) -> Result<(), InputError> {
    let mut scopes: BTreeMap<Scope, Vec<Checked>> = BTreeMap::new();
    for object in input::manifest(file, text.as_bytes())?.iter().filter(|object| object["kind"] == KIND) {
        let config =
            HostConfig::from_spec(file, object["metadata"]["name"].as_str().unwrap_or_default(), &object["spec"])?;
        let layer = config.layer();
        let source = layer.parse_remote().map_err(|error| place(file, text, &config, error))?;
        source.check_static_pods(&layer.origin).map_err(|error| place(file, text, &config, error))?;
        scopes.entry(config.scope.clone()).or_default().push(Checked { config, origin: layer.origin, source });
    }
    scopes.values_mut().for_each(|all| all.sort_by(|a, b| a.config.name.cmp(&b.config.name)));

    let mut owners = BTreeMap::new();
    for (scope, own) in &scopes {
        let site = scopes.get(&Scope::Site).filter(|_| *scope != Scope::Site);
        let stack: Vec<&Checked> = site.into_iter().flatten().chain(own).collect();
        if let Err((culprit, error)) = check_stack(&stack) {
            return Err(place(file, text, &culprit.config, error));
        }
        let Scope::Host(host) = scope else { continue };
        for Checked { config, origin, source } in own {
            for entry in source.config().network.declared() {
                let ips = entry.link.addresses.iter().map(|net| net.addr()).enumerate();
                for (index, ip) in ips.filter(|(_, ip)| crate::ip::is_routable(*ip)) {
                    if let Some(other) = owners.insert(ip, host).filter(|other| *other != host) {
                        let fault =
                            (format!("{}.addresses[{index}]", entry.field), format!("the host {other} has {ip} too"));
                        return Err(place(file, text, config, source.locate(origin, fault)));
                    }
                }
            }
        }
    }
    Ok(())
}

/// Checks those that one host would get together.
fn check_stack<'a>(stack: &[&'a Checked]) -> Result<(), (&'a Checked, InputError)> {
    let Some(top) = stack.last() else { return Ok(()) };
    let sent = RemoteConfig { layers: stack.iter().map(|one| one.config.layer()).collect(), ..RemoteConfig::default() };
    if serde_json::to_vec(&sent).is_ok_and(|json| json.len() > MAX_RESPONSE) {
        let cause =
            format!("the HostConfigs of one host together are larger than the limit of {} KiB", MAX_RESPONSE / 1024);
        return Err((top, InputError::new(&top.origin, "spec.config", cause)));
    }
    let sources: Vec<(&str, &Source)> = stack.iter().map(|one| (one.origin.as_str(), &one.source)).collect();
    Source::stack_parts(&sources)
        .and_then(|_| Source::check_strictly(&sources, None))
        .map_err(|error| (*stack.iter().find(|one| one.origin == error.file).unwrap_or(top), error))
}

/// Turns a fault in a HostConfig's own text into one in the manifest.
fn place(file: &str, text: &str, config: &HostConfig, error: InputError) -> InputError {
    let mut placed = InputError::new(file, &error.field, format!("{}, in {}", error.cause, error.file));
    placed.line = config_start(text, &config.name);
    let Some(inner) = error.line else { return placed };
    // Blank lines at the top of a block count in its text, but come before where it is said to begin.
    let blank = config.text.len() - config.text.trim_start_matches('\n').len();
    let in_block = placed.line.map(|start| (start + inner).saturating_sub(blank + 1));
    let line = |text: &str, number: usize| Some(text.lines().nth(number.checked_sub(1)?)?.trim().to_owned());
    // Only a literal block keeps its lines. A quoted string may have them folded or escaped.
    if in_block.is_some_and(|number| line(text, number) == line(&config.text, inner)) {
        placed.line = in_block;
    } else {
        placed.cause += &format!(", on line {inner} of its config");
    }
    placed
}

/// The line of a manifest on which the `spec.config` of a HostConfig begins.
fn config_start(text: &str, name: &str) -> Option<usize> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Object {
        kind: Value,
        metadata: Value,
        spec: Option<Spec>,
        items: Option<Vec<Object>>,
    }
    #[derive(Deserialize)]
    struct Spec {
        config: Option<Spanned<Value>>,
    }

    let mut objects = input::yaml::<Object>("", text).ok()?;
    while let Some(object) = objects.pop() {
        if object.kind == KIND && object.metadata["name"] == name {
            return object.spec?.config?.defined.line().try_into().ok();
        }
        objects.extend(object.items.unwrap_or_default());
    }
    None
}
