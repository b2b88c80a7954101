//! A Fleet: the release and config that an operator wants, and how each instance group may be taken there.

use billet_api::config::{Layer, Mirror, Source};
use billet_api::input::{self, InputError};
use billet_api::name::HostName;
use billet_api::record::NAMESPACE;
use billet_api::version::Version;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::window::Window;

pub const KIND: &str = "Fleet";
/// A cluster has one Fleet and one Rollout, both of this name.
pub const NAME: &str = "default";
/// As a group's name: every instance group that is not listed, and the hosts that have none.
const OTHERS: &str = "*";
const MAX_GROUPS: usize = 256;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Fleet {
    pub release: Option<Version>,
    pub channel: Option<HostName>,
    /// Where the folder of releases is served, if not by `billet serve`.
    pub url: Option<Mirror>,
    pub config: Option<String>,
    /// In the order of their turns.
    pub groups: Vec<Group>,
    /// Hosts that are left as they are.
    pub skip: Vec<HostName>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Group {
    pub name: String,
    pub control_plane: bool,
    pub config: Option<String>,
    /// So many hosts go one at a time, before several may.
    pub canary: usize,
    pub max_unavailable: usize,
    pub download_ahead: bool,
    pub drain: bool,
    /// After each host, before the check is looked at.
    pub pause_seconds: u64,
    pub window: Option<Window>,
    pub check: Option<Check>,
}

/// A GET on the API server that must succeed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Check {
    pub path: String,
    /// A JSON pointer into the answer, and the value that must be there.
    pub field: Option<String>,
    pub equals: Option<Value>,
}

static USUAL: Group = Group {
    name: String::new(),
    control_plane: false,
    config: None,
    canary: 1,
    max_unavailable: 1,
    download_ahead: false,
    drain: true,
    pause_seconds: 0,
    window: None,
    check: None,
};

impl Default for Group {
    fn default() -> Self {
        USUAL.clone()
    }
}

impl Check {
    /// The value itself is never shown: the server may read things that those who see a Rollout may not.
    pub fn judge(&self, answer: &str) -> Result<(), String> {
        let Some((field, wanted)) = self.field.as_ref().zip(self.equals.as_ref()) else { return Ok(()) };
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        match serde_json::from_str::<Value>(answer).ok().as_ref().and_then(|all| all.pointer(field)) {
            Some(found) if text(found) == text(wanted) => Ok(()),
            Some(_) => Err(format!("{field} is not {}", text(wanted))),
            None => Err(format!("it has no {field}")),
        }
    }
}

impl Fleet {
    /// Reads a manifest. Also returns the `spec` as it was written.
    pub fn parse(file: &str, bytes: &[u8]) -> Result<(Self, Value), InputError> {
        let [object] = &input::manifest(file, bytes)?[..] else {
            return Err(InputError::new(file, "", format!("expected one document, a {KIND}")));
        };
        let metadata = &object["metadata"];
        for (field, found, expected) in [
            ("kind", &object["kind"], KIND),
            ("apiVersion", &object["apiVersion"], "billet.dev/v1"),
            ("metadata.name", &metadata["name"], NAME),
            ("metadata.namespace", &metadata["namespace"], NAMESPACE),
        ] {
            if found != expected {
                return Err(InputError::new(file, field, format!("expected {expected}")));
            }
        }
        Self::from_spec(file, &object["spec"]).map(|fleet| (fleet, object["spec"].clone()))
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

    /// The place of an instance group among the others, and its settings.
    pub fn group(&self, name: &str) -> (usize, &Group) {
        let find = |name: &str| self.groups.iter().enumerate().find(|(_, group)| group.name == name);
        find(name).or_else(|| find(OTHERS)).unwrap_or((self.groups.len(), &USUAL))
    }

    pub fn skips(&self, host: &str) -> bool {
        self.skip.iter().any(|name| name.as_str() == host)
    }

    /// The config for a group's hosts, in a form in which comments and order make no difference.
    pub fn config_for(&self, group: &Group) -> String {
        self.stack(group).unwrap_or_default().to_text()
    }

    fn stack(&self, group: &Group) -> Result<Source, InputError> {
        let read = |text: &String| {
            let source = Layer { origin: "its text".into(), text: text.clone() }.parse_remote()?;
            source.check_static_pods("its text").map(|()| source)
        };
        let sources = self.config.iter().chain(&group.config).map(read).collect::<Result<Vec<Source>, InputError>>()?;
        Source::stack_parts(&sources.iter().map(|source| ("its text", source)).collect::<Vec<_>>())
    }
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

    #[test]
    fn a_check_compares_one_field_and_does_not_show_it() {
        let check = Check { path: "/a".into(), field: Some("/status/ready".into()), equals: Some(json!("3")) };
        assert_eq!(check.judge(r#"{"status": {"ready": 3}}"#), Ok(()));
        assert_eq!(check.judge(r#"{"status": {"ready": "secret"}}"#), Err("/status/ready is not 3".into()));
        assert_eq!(check.judge("ok"), Err("it has no /status/ready".into()));
    }
}
