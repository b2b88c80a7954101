//! Names that end up in certificates, Kubernetes objects and files under `/etc`.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use crate::text::serde_as_text;

/// A lower-case DNS name (RFC 1123).
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DnsName(String);

/// What a schema can check of a name.
pub const PATTERN: &str = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";

/// The name of a Host and of its Node: a DNS name short enough for the kernel and for the hostname label.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostName(String);

fn check(name: &str, limit: usize) -> Result<(), String> {
    if name.is_empty() {
        return Err("the name is empty".into());
    }
    if name.len() > limit {
        return Err(format!("the name is longer than {limit} characters"));
    }
    if let Some(bad) = name.chars().find(|c| !matches!(c, 'a'..='z' | '0'..='9' | '-' | '.')) {
        return Err(format!("{name:?} holds {bad:?}; use lower-case letters, digits, '-' and '.'"));
    }
    if name.split('.').any(|part| part.is_empty() || part.len() > 63 || part.starts_with('-') || part.ends_with('-')) {
        return Err(format!(
            "each part of {name:?} must be 1 to 63 characters and start and end with a letter or digit"
        ));
    }
    if name.parse::<IpAddr>().is_ok() {
        return Err(format!("{name:?} is an address, not a name"));
    }
    Ok(())
}

impl FromStr for DnsName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        check(&name, 253).map(|()| Self(name))
    }
}

impl FromStr for HostName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        check(text, 63).map(|()| Self(text.into()))
    }
}

impl HostName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The nearest valid name to one that a DHCP server offers, such as `worker-5` for `Worker_5`.
    pub fn normalise(offered: &str) -> Option<Self> {
        let fold = |c: char| if c.is_ascii_alphanumeric() || c == '.' { c.to_ascii_lowercase() } else { '-' };
        let name: String = offered.chars().map(fold).collect();
        name.trim_matches(['-', '.']).parse().ok().filter(|name: &Self| !name.0.starts_with("localhost"))
    }
}

impl fmt::Display for DnsName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

serde_as_text!(DnsName);
serde_as_text!(HostName);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_names_follow_kubernetes() {
        for good in ["a", "edge-1", "7", "n1.example.org"] {
            assert_eq!(good.parse::<HostName>().unwrap().as_str(), good);
        }
        for (bad, cause) in [
            ("", "empty"),
            ("Edge", "lower-case"),
            ("a_b", "'_'"),
            ("-a", "start and end"),
            ("a..b", "1 to 63"),
            ("10.0.0.1", "an address"),
            (&"a".repeat(64), "longer than 63"),
        ] {
            assert!(bad.parse::<HostName>().unwrap_err().contains(cause), "{bad}");
        }
    }

    #[test]
    fn offered_names_are_normalised_or_dropped() {
        for (offered, name) in [("Worker_5", Some("worker-5")), ("w5\0", Some("w5")), ("localhost", None), ("__", None)]
        {
            assert_eq!(HostName::normalise(offered).as_ref().map(HostName::as_str), name);
        }
    }
}
