//! Checks `[kubelet]` and `[kube_proxy]` as those programs would.
//!
//! kubelet and kube-proxy exit on a wrong value, and pass over a field that they do not know with one line in their
//! log.

mod fields;
mod gates;
mod rules;
mod units;

use std::fmt;

use serde_json::Value;

use self::fields::Type;
pub use self::gates::{check_feature_gate, feature_gates};
use super::{Config, Fields};
use crate::text;
use crate::version::Version;

/// The `34` of Kubernetes 1.34.
type Minor = u64;

/// That of the kubelet which `billet image` takes by default.
const PINNED: Minor = 34;

/// A setting that kubelet or kube-proxy would not follow.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ComponentFault {
    /// Its dotted path in the site config.
    pub field: String,
    pub cause: String,
    /// Whether the program would exit. Otherwise it ignores the setting.
    pub is_fatal: bool,
}

impl fmt::Display for ComponentFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", text::brief(&self.field, 120), text::brief(&self.cause, 400))
    }
}

impl Config {
    /// What is wrong with `[kubelet]` and `[kube_proxy]`, taking this config as whole. `kubernetes` is kubelet's
    /// version; without it, that is taken to be `cluster.kubernetes_version`, or else the pinned one.
    pub fn component_faults(&self, kubernetes: Option<&Version>) -> Vec<ComponentFault> {
        let of_cluster = self.cluster.kubernetes_version.as_deref().and_then(|version| version.parse().ok());
        let minor = kubernetes.or(of_cluster.as_ref()).map_or(PINNED, |version| version.minor().1);
        let mut kubelet = Component::read("kubelet", &self.kubelet, &fields::KUBELET, minor);
        rules::kubelet(&mut kubelet, &self.sysctls);
        let mut proxy = Component::read("kube_proxy", &self.kube_proxy, &fields::KUBE_PROXY, minor);
        rules::kube_proxy(&mut proxy);
        [kubelet.faults, proxy.faults].concat()
    }
}

/// One program's settings, and the faults found so far.
struct Component {
    table: &'static str,
    settings: Value,
    minor: Minor,
    faults: Vec<ComponentFault>,
}

impl Component {
    /// Checks each field by itself.
    fn read(table: &'static str, fields: &Fields, schema: &Type, minor: Minor) -> Self {
        let settings = Value::from(fields.clone());
        let mut component = Self { table, settings: Value::Null, minor, faults: Vec::new() };
        component.check("", &settings, schema);
        for (name, enabled) in settings["featureGates"].as_object().into_iter().flatten() {
            if let Some(Err(cause)) = enabled.as_bool().map(|enabled| gates::check(name, enabled, minor)) {
                component.fatal(&format!("featureGates.{name}"), cause);
            }
        }
        Self { settings, ..component }
    }

    fn fatal(&mut self, path: &str, cause: impl Into<String>) {
        self.faults.push(ComponentFault {
            field: format!("{}.{path}", self.table),
            cause: cause.into(),
            is_fatal: true,
        });
    }

    fn ignored(&mut self, path: &str, cause: String) {
        self.faults.push(ComponentFault { field: format!("{}.{path}", self.table), cause, is_fatal: false });
    }

    fn check(&mut self, path: &str, value: &Value, expected: &Type) {
        let below = |key: &str| if path.is_empty() { key.into() } else { format!("{path}.{key}") };
        match (expected, value) {
            (Type::Ignored(reason), _) => self.ignored(path, format!("it has no effect: {reason}")),
            (Type::Since(first, _), _) if self.minor < *first => {
                self.ignored(path, format!("it needs Kubernetes 1.{first}, and this is for 1.{}", self.minor));
            }
            (Type::Since(_, inner), _) => self.check(path, value, inner),
            (Type::List(inner), Value::Array(items)) => {
                for (index, item) in items.iter().enumerate() {
                    self.check(&format!("{path}[{index}]"), item, inner);
                }
            }
            (Type::Map(keys, inner), Value::Object(entries)) => {
                for (key, entry) in entries {
                    if keys.is_empty() || keys.split(' ').any(|known| known == key) {
                        self.check(&below(key), entry, inner);
                    } else {
                        self.fatal(&below(key), unknown_map_key(key, entry, keys));
                    }
                }
            }
            (Type::Table(known), Value::Object(entries)) => {
                for (key, entry) in entries {
                    match known.iter().find(|(name, _)| name == key) {
                        // Kubernetes puts its default in the place of an empty text.
                        Some((_, Type::Choice(_) | Type::Format(..))) if entry == "" => {}
                        Some((_, inner)) => self.check(&below(key), entry, inner),
                        None if self.minor > fields::NEWEST && !known.iter().any(|(name, _)| is_typo(key, name)) => {}
                        None => {
                            let hint = nearest(key, known.iter().map(|(name, _)| *name));
                            self.ignored(&below(key), format!("unknown key `{}`{hint}", text::brief(key, 64)));
                        }
                    }
                }
            }
            _ if fits(value, expected) => {}
            _ => self.fatal(path, mismatch(value, expected)),
        }
    }
}

/// Whether a value that holds no others is of a type.
fn fits(value: &Value, expected: &Type) -> bool {
    match (expected, value) {
        (Type::Bool, Value::Bool(_)) | (Type::Text, Value::String(_)) => true,
        (Type::NumberOr(text), _) => value.is_number() || fits(value, text),
        (Type::Integer(least, most), Value::Number(number)) => {
            number.as_i64().is_some_and(|n| (*least..=*most).contains(&n))
        }
        (Type::Fraction, Value::Number(number)) => number.as_f64().is_some_and(|n| n > 0.0 && n <= 1.0),
        (Type::Duration(least, most), Value::String(text)) => {
            units::duration(text).is_some_and(|seconds| (*least..=*most).contains(&seconds))
        }
        (Type::Choice(words), Value::String(text)) => words.split(' ').any(|word| word == text),
        (Type::Format(is_valid, _), Value::String(text)) => is_valid(text),
        _ => false,
    }
}

fn mismatch(value: &Value, expected: &Type) -> String {
    let found = match value {
        Value::Array(_) => "a list".into(),
        Value::Object(_) => "a table".into(),
        _ => text::brief(&value.to_string(), 64),
    };
    let wanted = match expected {
        Type::Bool => "true or false".into(),
        Type::Text => "text in quotes".into(),
        Type::NumberOr(text) => return mismatch(value, text),
        Type::Integer(least, most) => format!("a whole number from {least} to {most}"),
        Type::Fraction => "a number above 0 and up to 1".into(),
        Type::Duration(least, most) if most.is_finite() => format!("a duration from \"{least}s\" to \"{most}s\""),
        Type::Duration(least, _) if *least > 0.0 => format!("a duration of at least \"{least}s\""),
        Type::Duration(..) => "a duration in h, m, s or ms, such as \"1m30s\"".into(),
        Type::Choice(words) => {
            if let Some(word) = value.as_str() {
                return format!(
                    "unknown value {found}{} Known values: {}",
                    or_stop(word, words),
                    words.replace(' ', ", ")
                );
            }
            format!("one of these, in quotes: {}", words.replace(' ', ", "))
        }
        Type::Format(_, description) => (*description).into(),
        Type::List(_) => "a list".into(),
        Type::Map(keys, _) if keys.contains('.') => "a table such as { \"memory.available\" = \"...\" }".into(),
        Type::Map(..) | Type::Table(_) | Type::Since(..) | Type::Ignored(_) => "a table".into(),
    };
    format!("expected {wanted}, not {found}")
}

fn unknown_map_key(key: &str, value: &Value, keys: &'static str) -> String {
    // TOML makes nested tables of `memory.available` without quotes.
    let dotted = value.as_object().and_then(|inner| inner.keys().next()).map(|inner| format!("{key}.{inner}"));
    if let Some(dotted) = dotted.filter(|dotted| keys.split(' ').any(|known| known == dotted)) {
        return format!("a key with a dot needs quotes: \"{dotted}\"");
    }
    format!("unknown key `{}`{} Known keys: {}", text::brief(key, 64), or_stop(key, keys), keys.replace(' ', ", "))
}

fn is_typo(word: &str, known: &str) -> bool {
    word.len().abs_diff(known.len()) <= 2
        && strsim::damerau_levenshtein(&word.to_lowercase(), &known.to_lowercase()) <= 2
}

/// Ends a sentence, with a suggestion if there is one.
fn or_stop(word: &str, known: &'static str) -> String {
    let hint = nearest(word, known.split(' '));
    if hint.is_empty() { ".".into() } else { hint }
}

/// Suggests the known word that is most like this one, if any is much like it.
fn nearest(word: &str, known: impl Iterator<Item = &'static str>) -> String {
    text::suggestion(word, known).unwrap_or_default()
}
