//! A Fleet: the release and config that an operator wants, and how each instance group may be taken there.

use std::collections::BTreeSet;

use billet_api::config::{Layer, Mirror, Source};
use billet_api::identity::record::NAMESPACE;
use billet_api::input::{self, InputError};
use billet_api::name::HostName;
use billet_api::text;
use billet_api::version::Version;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::window::Window;

pub const KIND: &str = "Fleet";
/// A cluster has one Fleet and one Rollout, both of this name.
pub const NAME: &str = "default";
/// As a group's name: every instance group that is not listed, and the hosts that have none.
const OTHERS: &str = "*";
const MAX_GROUPS: usize = 256;
/// What an error calls the TOML inside a `config` field.
const ORIGIN: &str = "its text";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Fleet {
    /// The version that hosts should run.
    pub release: Option<Version>,
    /// A channel of the folder of releases, which names the version.
    pub channel: Option<HostName>,
    /// Where the folder of releases is served, if not by `billet serve`.
    pub url: Option<Mirror>,
    /// A site config for all hosts, in TOML.
    pub config: Option<String>,
    /// Instance groups, in the order of their turns.
    pub groups: Vec<Group>,
    /// Hosts that are left as they are.
    pub skip: Vec<HostName>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Group {
    /// An instance group, or "*" for all that are not listed.
    pub name: String,
    /// Whether it may have no host. Otherwise that is taken for a slip in its name.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub optional: bool,
    /// Whether its hosts run the control plane. Those go first, and one at a time.
    pub control_plane: bool,
    /// A site config for its hosts, in TOML.
    pub config: Option<String>,
    /// So many hosts go one at a time, before several may.
    pub canary: usize,
    /// The most hosts that are out of service at once.
    pub max_unavailable: usize,
    /// Whether hosts fetch the release before their turn.
    pub download_ahead: bool,
    /// Whether pods are evicted before a host reboots.
    pub drain: bool,
    /// Whether a drain may evict pods that have no controller.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub force: bool,
    /// Whether a drain may discard emptyDir data.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub delete_empty_dir_data: bool,
    /// After each host, before the check is looked at.
    pub pause_seconds: u64,
    /// When a turn may start.
    pub window: Option<Window>,
    pub check: Option<Check>,
}

/// What a drain may destroy. The fields mean what the flags of `kubectl drain` do.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Allowed {
    pub force: bool,
    pub delete_empty_dir_data: bool,
}

impl Allowed {
    pub fn is_nothing(&self) -> bool {
        *self == Self::default()
    }

    pub fn union(self, other: Self) -> Self {
        Self {
            force: self.force || other.force,
            delete_empty_dir_data: self.delete_empty_dir_data || other.delete_empty_dir_data,
        }
    }
}

/// A GET on the API server that must succeed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Check {
    pub path: String,
    /// A JSON pointer into the answer, and the value that must be there.
    pub field: Option<String>,
    pub equals: Option<Value>,
}

static USUAL: Group = Group {
    name: String::new(),
    optional: false,
    control_plane: false,
    config: None,
    canary: 1,
    max_unavailable: 1,
    download_ahead: false,
    drain: true,
    force: false,
    delete_empty_dir_data: false,
    pause_seconds: 0,
    window: None,
    check: None,
};

impl Default for Group {
    fn default() -> Self {
        USUAL.clone()
    }
}

impl Group {
    /// Whether it is for the hosts that no group names.
    pub fn is_fallback(&self) -> bool {
        self.name.is_empty() || self.name == OTHERS
    }

    pub fn allowed(&self) -> Allowed {
        Allowed { force: self.force, delete_empty_dir_data: self.delete_empty_dir_data }
    }
}

fn unquoted(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

/// YAML reads an unquoted `True` as a boolean and `1.50` as a number, so those equal each text that they may have been.
fn is_equal(found: &Value, wanted: &Value) -> bool {
    let text = unquoted(found);
    match wanted {
        Value::Bool(true) => ["true", "yes", "on"].contains(&&*text.to_lowercase()),
        Value::Bool(false) => ["false", "no", "off"].contains(&&*text.to_lowercase()),
        Value::Number(number) if number.is_f64() => text.parse().ok() == number.as_f64(),
        Value::String(wanted) if found.is_boolean() => wanted.eq_ignore_ascii_case(&text),
        _ => text == unquoted(wanted),
    }
}

impl Check {
    /// The value itself is never shown: the server may read things that those who see a Rollout may not.
    pub fn judge(&self, answer: &str) -> Result<(), String> {
        let Some((field, wanted)) = self.field.as_ref().zip(self.equals.as_ref()) else { return Ok(()) };
        match serde_json::from_str::<Value>(answer).ok().as_ref().and_then(|all| all.pointer(field)) {
            Some(found) if is_equal(found, wanted) => Ok(()),
            Some(_) => Err(format!("{field} is not {}", unquoted(wanted))),
            None => Err(format!("it has no {field}")),
        }
    }
}

/// The Fleet in a manifest.
pub struct Manifest {
    pub fleet: Fleet,
    /// As it was written.
    pub spec: Value,
    /// The kinds of the other objects.
    pub passed_over: BTreeSet<String>,
}

impl Fleet {
    /// Reads a manifest that has one Fleet, among objects of any other kinds.
    pub fn parse(file: &str, bytes: &[u8]) -> Result<Manifest, InputError> {
        let (fleets, others): (Vec<Value>, Vec<Value>) =
            input::manifest(file, bytes)?.into_iter().partition(|object| object["kind"] == KIND);
        let kind = |object: &Value| object["kind"].as_str().unwrap_or("a document with no kind").to_owned();
        let passed_over: BTreeSet<String> = others.iter().map(kind).collect();
        match &fleets[..] {
            [object] => {
                Ok(Manifest { fleet: Self::from_object(file, object)?, spec: object["spec"].clone(), passed_over })
            }
            [] if others.is_empty() => Err(InputError::new(file, "", format!("there is no {KIND} in it"))),
            [] => Err(InputError::new(file, "kind", format!("expected {KIND}, not {}", text::list(passed_over)))),
            _ => Err(InputError::new(file, "", format!("it has {} Fleets, and a cluster has one", fleets.len()))),
        }
    }

    /// Checks one object of a manifest, which may leave out its namespace.
    pub fn from_object(file: &str, object: &Value) -> Result<Self, InputError> {
        let metadata = &object["metadata"];
        for (field, found, expected) in [
            ("kind", object["kind"].as_str(), KIND),
            ("apiVersion", object["apiVersion"].as_str(), "billet.dev/v1"),
            ("metadata.name", metadata["name"].as_str(), NAME),
            ("metadata.namespace", metadata["namespace"].as_str().or(Some(NAMESPACE)), NAMESPACE),
        ] {
            if found != Some(expected) {
                return Err(InputError::new(file, field, format!("expected {expected}")));
            }
        }
        // A slip in the indentation puts `groups` beside `spec`, and hosts would go without their windows.
        let mut keys = object.as_object().into_iter().flat_map(|object| object.keys());
        if let Some(key) = keys.find(|key| !["apiVersion", "kind", "metadata", "spec"].contains(&key.as_str())) {
            return Err(InputError::new(file, key, "unknown key; does it belong under `spec`?"));
        }
        let fleet = Self::from_spec(file, &object["spec"])?;
        fleet.check_strictly(file)?;
        Ok(fleet)
    }

    pub fn from_spec(file: &str, spec: &Value) -> Result<Self, InputError> {
        let fleet: Self = input::spec(file, spec)?;
        let fail = |field: &str, cause: &str| InputError::new(file, &format!("spec.{field}"), cause);
        if fleet.groups.len() > MAX_GROUPS {
            return Err(fail("groups", &format!("the limit is {MAX_GROUPS}")));
        }
        fleet.stack(&USUAL).map_err(|error| fail("config", &error.to_string()))?;
        for (index, group) in fleet.groups.iter().enumerate() {
            let check = group.check.as_ref();
            let faults = [
                ("name", group.name.is_empty(), "give an instance group, or \"*\" for all others"),
                ("name", fleet.groups[..index].iter().any(|other| other.name == group.name), "it is listed twice"),
                ("maxUnavailable", group.max_unavailable == 0, "with 0, no host could be updated"),
                ("maxUnavailable", group.control_plane && group.max_unavailable > 1, "these go one at a time"),
                ("pauseSeconds", group.pause_seconds > 86_400, "the limit is 86400"),
                ("check.path", check.is_some_and(|check| !is_path(&check.path)), "expected a path such as /apis/..."),
                (
                    "check.field",
                    check.and_then(|c| c.field.as_ref()).is_some_and(|f| !f.starts_with('/')),
                    "start it with /",
                ),
                (
                    "check",
                    check.is_some_and(|c| c.field.is_some() != c.equals.is_some()),
                    "field and equals go together",
                ),
            ];
            let fail = |field: &str, cause: &str| fail(&format!("groups[{index}].{field}"), cause);
            if let Some((field, _, cause)) = faults.into_iter().find(|(_, is_so, _)| *is_so) {
                return Err(fail(field, cause));
            }
            group
                .window
                .iter()
                .try_for_each(Window::check)
                .map_err(|(field, cause)| fail(&format!("window.{field}"), &cause))?;
            fleet.stack(group).map_err(|error| fail("config", &error.to_string()))?;
        }
        Ok(fleet)
    }

    /// The place of an instance group among the others, and its settings. Case counts only between two that are listed.
    pub fn group(&self, name: &str) -> (usize, &Group) {
        let listed = || self.groups.iter().enumerate();
        listed()
            .find(|(_, group)| group.name == name)
            .or_else(|| listed().find(|(_, group)| group.name.eq_ignore_ascii_case(name)))
            .or_else(|| listed().find(|(_, group)| group.name == OTHERS))
            .unwrap_or((self.groups.len(), &USUAL))
    }

    /// The groups that should have a host, but are for none of these instance groups.
    pub fn unmatched<'a>(&self, instance_groups: impl Iterator<Item = &'a str>) -> Vec<&str> {
        let distinct: BTreeSet<&str> = instance_groups.collect();
        let matched: BTreeSet<usize> = distinct.iter().map(|name| self.group(name).0).collect();
        let required = self.groups.iter().enumerate().filter(|(_, group)| !group.optional && !group.is_fallback());
        required.filter(|(place, _)| !matched.contains(place)).map(|(_, group)| &*group.name).collect()
    }

    pub fn skips(&self, host: &str) -> bool {
        self.skip.iter().any(|name| name.as_str() == host)
    }

    /// The config for a group's hosts, in a form in which comments and order make no difference.
    pub fn config_for(&self, group: &Group) -> String {
        self.stack(group).unwrap_or_default().to_text()
    }

    /// Refuses settings that would do nothing or stop a service. A Fleet that an earlier release took may have some.
    pub fn check_strictly(&self, file: &str) -> Result<(), InputError> {
        let check = |group: &Group, field: &str| {
            let checked = self.sources(group).and_then(|sources| Source::check_strictly(&named(&sources), None));
            checked.map_err(|error| InputError::new(file, field, error))
        };
        check(&USUAL, "spec.config")?;
        let mut groups = self.groups.iter().enumerate().filter(|(_, group)| group.config.is_some());
        groups.try_for_each(|(index, group)| check(group, &format!("spec.groups[{index}].config")))
    }

    fn sources(&self, group: &Group) -> Result<Vec<Source>, InputError> {
        let read = |text: &String| {
            let source = Layer { origin: ORIGIN.into(), text: text.clone() }.parse_remote()?;
            source.check_static_pods(ORIGIN).map(|()| source)
        };
        self.config.iter().chain(&group.config).map(read).collect()
    }

    fn stack(&self, group: &Group) -> Result<Source, InputError> {
        Source::stack_parts(&named(&self.sources(group)?))
    }
}

fn named(sources: &[Source]) -> Vec<(&str, &Source)> {
    sources.iter().map(|source| (ORIGIN, source)).collect()
}

fn is_path(text: &str) -> bool {
    text.starts_with('/') && text.parse::<hyper::Uri>().is_ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_mistake_is_named_by_its_field() {
        let group = |group: Value| json!({ "groups": [{ "name": "a" }, group] });
        for (spec, said) in [
            (json!({ "relase": "1.0.0" }), "did you mean `release`?"),
            (json!({ "release": "latest" }), "spec.release: `latest` is not a version"),
            (json!({ "config": "version = 1\nnode.name = 'a'" }), "spec.config: its text:2: node.name"),
            (group(json!({ "name": "a" })), "spec.groups[1].name: it is listed twice"),
            (group(json!({ "name": "b", "maxUnavailable": 0 })), "spec.groups[1].maxUnavailable"),
            (group(json!({ "name": "b", "controlPlane": true, "maxUnavailable": 2 })), "one at a time"),
            (group(json!({ "name": "b", "check": { "path": "https://a.test/" } })), "spec.groups[1].check.path"),
            (group(json!({ "name": "b", "check": { "path": "/a", "field": "/b" } })), "go together"),
            (group(json!({ "name": "b", "config": "version = 1\nkubelt.a = 1" })), "did you mean `kubelet`?"),
        ] {
            let error = Fleet::from_spec("f", &spec).unwrap_err().to_string();
            assert!(error.contains(said), "{error}");
        }
    }

    #[test]
    fn a_groups_config_lies_over_the_fleets() {
        let spec = json!({
            "config": "version = 1\n# A remark\nkubelet = { maxPods = 10, podPidsLimit = 5 }",
            "groups": [{ "name": "*", "drain": false }, { "name": "big", "config": "version = 1\nkubelet.maxPods = 20" }],
        });
        let fleet = Fleet::from_spec("f", &spec).unwrap();
        assert_eq!(
            fleet.config_for(fleet.group("big").1),
            "version = 1\n\n[kubelet]\nmaxPods = 20\npodPidsLimit = 5\n"
        );
        assert_eq!(
            [fleet.group("other"), fleet.group("big")].map(|(place, group)| (place, group.drain)),
            [(0, false), (1, true)]
        );
    }

    const HEAD: &str = "apiVersion: billet.dev/v1\nkind: Fleet\nmetadata: {name: default}\n";

    fn parse(text: &str) -> Result<Manifest, String> {
        Fleet::parse("f", text.as_bytes()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_fleet_is_found_among_other_kinds() {
        let fleet = format!("{HEAD}spec: {{channel: stable}}\n");
        let found = parse(&format!("kind: HostConfig\n---\n{fleet}---\nkind: PodPool\n")).unwrap();
        assert_eq!(found.spec, json!({ "channel": "stable" }));
        assert_eq!(text::list(found.passed_over), "HostConfig, PodPool");
        for (text, said) in [
            (format!("{fleet}---\n{fleet}"), "it has 2 Fleets"),
            ("kind: fleet".into(), "kind: expected Fleet, not fleet"),
            (format!("{fleet}groups: []"), "groups: unknown key"),
            (fleet.replace("default", "default, namespace: other"), "metadata.namespace: expected kops-system"),
        ] {
            let error = parse(&text).err().unwrap();
            assert!(error.contains(said), "{error}");
        }
    }

    #[test]
    fn a_setting_that_stops_kubelet_is_refused_in_a_file_and_still_opens_where_it_is_stored() {
        let config = "version = 1\nkubelet.imageGCHighThresholdPercent = 70";
        for (spec, field) in [
            (json!({ "config": config }), "spec.config"),
            (json!({ "groups": [{ "name": "a", "config": config }] }), "spec.groups[0].config"),
        ] {
            let error = parse(&format!("{HEAD}spec: {spec}")).err().unwrap();
            assert!(error.contains(field) && error.contains("ThresholdPercent"), "{error}");
            assert!(Fleet::from_spec("f", &spec).is_ok());
        }
    }

    #[test]
    fn groups_can_share_a_window_by_an_anchor() {
        let groups =
            "  - {name: a, window: &w {start: '01:00', end: '02:00', timeZone: UTC}}\n  - {name: b, window: *w}";
        let fleet = parse(&format!("{HEAD}spec:\n  groups:\n{groups}")).unwrap().fleet;
        assert!(fleet.groups[1].window.is_some() && fleet.groups[0].window == fleet.groups[1].window);
    }

    #[test]
    fn a_group_applies_whatever_its_case_and_one_without_hosts_is_named() {
        let groups = json!([
            { "name": "Storage" }, { "name": "GPU" }, { "name": "gpu" }, { "name": "stagign" }, { "name": "*" },
            { "name": "later", "optional": true },
        ]);
        let fleet = Fleet::from_spec("f", &json!({ "groups": groups })).unwrap();
        assert_eq!(["storage", "STORAGE", "GPU", "gpu", "staging"].map(|name| fleet.group(name).0), [0, 0, 1, 2, 4]);
        assert_eq!(fleet.unmatched(["storage", "gpu", "staging", ""].into_iter()), ["GPU", "stagign"]);
    }

    #[test]
    fn an_unquoted_value_equals_the_text_that_was_meant() {
        for (typed, found, is_met) in [
            ("True", json!("True"), true),
            ("True", json!(true), true),
            ("'True'", json!(true), true),
            ("true", json!("True"), true),
            ("False", json!("False"), true),
            ("True", json!("False"), false),
            ("False", json!("Unknown"), false),
            ("on", json!("on"), true),
            ("1.50", json!("1.50"), true),
            ("3", json!("3"), true),
            ("Ready", json!("ready"), false),
        ] {
            let text =
                format!("{HEAD}spec: {{groups: [{{name: a, check: {{path: /a, field: /b, equals: {typed}}}}}]}}");
            let check = parse(&text).unwrap().fleet.groups.remove(0).check.unwrap();
            assert_eq!(check.judge(&json!({ "b": found }).to_string()).is_ok(), is_met, "{typed} and {found}");
        }
    }

    #[test]
    fn a_check_compares_one_field_and_does_not_show_it() {
        let check = Check { path: "/a".into(), field: Some("/status/ready".into()), equals: Some(json!("3")) };
        assert_eq!(check.judge(r#"{"status": {"ready": 3}}"#), Ok(()));
        assert_eq!(check.judge(r#"{"status": {"ready": "secret"}}"#), Err("/status/ready is not 3".into()));
        assert_eq!(check.judge("ok"), Err("it has no /status/ready".into()));
    }
}
