//! Labels and taints, as Kubernetes allows them.

use std::fmt;
use std::str::FromStr;

use serde_json::{Value, json};

use crate::name::DnsName;
use crate::text::serde_as_text;

/// A Node's role is a label with this before it.
pub const ROLE_PREFIX: &str = "node-role.kubernetes.io/";
pub const GROUP_LABEL: &str = "kops.k8s.io/instancegroup";
/// A Host with this label, of any value, waits without a Node until something claims it.
pub const POOL_LABEL: &str = "billet.dev/pool";
const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

/// Written as for kubectl: `KEY[=VALUE]:EFFECT`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

fn is_word(word: &str) -> bool {
    let is_end = |c: char| c.is_ascii_alphanumeric();
    word.len() <= 63
        && word.starts_with(is_end)
        && word.ends_with(is_end)
        && word.chars().all(|c| is_end(c) || "-_.".contains(c))
}

pub fn check_label(key: &str, value: &str) -> Result<(), String> {
    const RULE: &str = "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";
    let (domain, name) = key.split_once('/').unwrap_or(("a", key));
    if !domain.parse::<DnsName>().is_ok_and(|parsed| parsed.to_string() == domain) {
        Err(format!("in {key:?}, what comes before the slash must be a lower-case domain"))
    } else if !is_word(name) {
        Err(format!("the key {key:?} must be {RULE}"))
    } else if !value.is_empty() && !is_word(value) {
        Err(format!("the value {value:?} must be {RULE}"))
    } else {
        Ok(())
    }
}

/// Whether a label's domain is `domain` or lies below it.
pub fn is_under(key: &str, domain: &str) -> bool {
    let rest = key.split_once('/').and_then(|(own, _)| own.strip_suffix(domain));
    rest.is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// Whether the label says what the machine is, so that no setting may change it.
pub fn is_intrinsic(key: &str) -> bool {
    (is_under(key, "billet.dev") && key != POOL_LABEL)
        || ["kubernetes.io/hostname", "kubernetes.io/os", "kubernetes.io/arch"].contains(&key)
}

/// kubelet refuses to start with any other label.
pub fn kubelet_may_set(key: &str) -> bool {
    !["kubernetes.io", "k8s.io"].iter().any(|domain| is_under(key, domain))
        || ["kubelet.kubernetes.io", "node.kubernetes.io"].iter().any(|domain| is_under(key, domain))
        || ["topology.kubernetes.io/zone", "topology.kubernetes.io/region"].contains(&key)
}

impl Taint {
    /// As a Node has it.
    pub fn to_value(&self) -> Value {
        json!({ "key": self.key, "value": self.value, "effect": self.effect })
    }

    /// A Node has at most one taint of a key and an effect.
    pub fn is_same_kind(&self, other: &Self) -> bool {
        (&self.key, &self.effect) == (&other.key, &other.effect)
    }
}

impl FromStr for Taint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some((label, effect)) = text.rsplit_once(':').filter(|(_, effect)| EFFECTS.contains(effect)) else {
            return Err(format!("{text:?} is not KEY[=VALUE]:EFFECT, with one of the effects {}", EFFECTS.join(", ")));
        };
        let (key, value) = label.split_once('=').unwrap_or((label, ""));
        check_label(key, value).map(|()| Self { key: key.into(), value: value.into(), effect: effect.into() })
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}:{}", self.key, if self.value.is_empty() { "" } else { "=" }, self.value, self.effect)
    }
}

serde_as_text!(Taint);

/// Of several taints of one kind, the last counts.
pub fn merge_taints<'a>(all: impl IntoIterator<Item = &'a Taint>) -> Vec<Taint> {
    let mut merged: Vec<Taint> = Vec::new();
    for taint in all {
        merged.retain(|other| !other.is_same_kind(taint));
        merged.push(taint.clone());
    }
    merged
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn taints_read_as_kubectl_writes_them() {
        for good in ["a:NoSchedule", "example.org/gpu=A_100:NoExecute"] {
            assert_eq!(good.parse::<Taint>().unwrap().to_string(), good);
        }
        for (bad, cause) in [
            ("a=b", "one of the effects"),
            ("a:noschedule", "one of the effects"),
            (":NoSchedule", "the key"),
            ("a/b/c:NoSchedule", "the key"),
            ("Example.org/a:NoSchedule", "lower-case domain"),
            ("a=b c:NoSchedule", "the value"),
        ] {
            assert!(bad.parse::<Taint>().unwrap_err().contains(cause), "{bad}");
        }
    }

    #[test]
    fn kubelet_is_given_only_labels_that_it_accepts() {
        for (key, allowed) in [
            ("rack", true),
            ("notk8s.io/a", true),
            ("node.kubernetes.io/instance-type", true),
            ("topology.kubernetes.io/zone", true),
            ("node-role.kubernetes.io/node", false),
            (GROUP_LABEL, false),
        ] {
            assert_eq!(kubelet_may_set(key), allowed, "{key}");
        }
    }
}
