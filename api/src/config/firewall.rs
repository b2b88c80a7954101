//! The `[firewall]` table: what may come in to a host.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, de};

use super::fault::{Fault, require, within_limit};
use crate::name::HostName;

const MAX_RULES: usize = 256;
const MAX_PORTS: usize = 64;
const MAX_SOURCES: usize = 1024;

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Firewall {
    /// Whether to drop what no rule allows, and the cluster does not need.
    pub closed: bool,
    /// By name. Their order does not count.
    pub rules: BTreeMap<HostName, FirewallRule>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct FirewallRule {
    pub action: Action,
    /// TCP if there are ports, and otherwise all.
    pub protocol: Option<Protocol>,
    /// Unset means all, as for `from`.
    pub ports: Option<Vec<Ports>>,
    pub from: Option<Vec<Sender>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    #[default]
    Allow,
    Deny,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    #[serde(alias = "TCP")]
    Tcp,
    #[serde(alias = "UDP")]
    Udp,
    #[serde(alias = "SCTP")]
    Sctp,
}

/// The first and the last of a range.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ports(pub u16, pub u16);

/// An address, or a range of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sender(pub IpNet);

impl<'de> Deserialize<'de> for Ports {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => text,
            other => other.to_string(),
        };
        let (first, last) = text.split_once('-').unwrap_or((&text, &text));
        match [first, last].map(|end| end.trim().parse::<u16>()) {
            [Ok(first @ 1..), Ok(last)] if first <= last => Ok(Self(first, last)),
            _ => Err(de::Error::custom(format!(
                "{text:?} is no port from 1 to 65535, and no range such as \"8000-8100\""
            ))),
        }
    }
}

impl<'de> Deserialize<'de> for Sender {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let range = match text.trim().parse::<IpAddr>() {
            Ok(ip) => ip.into(),
            Err(_) => super::value::cidr(de::value::StrDeserializer::<D::Error>::new(text.trim()))?,
        };
        let cause = || de::Error::custom(format!("{range} has host bits set: {} or {}?", range.trunc(), range.addr()));
        (range == range.trunc()).then_some(Self(range)).ok_or_else(cause)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["tcp", "udp", "sctp"][*self as usize])
    }
}

impl FirewallRule {
    /// `None` stands for all.
    pub fn protocol(&self) -> Option<Protocol> {
        self.protocol.or(self.ports.as_ref().map(|_| Protocol::Tcp))
    }

    /// Its ports, as nftables and people write them.
    pub fn port_list(&self) -> Option<String> {
        Some(crate::ip::port_list(self.ports.as_ref()?.iter().map(|ports| (ports.0, ports.1)).collect()))
    }

    /// With those that overlap made one.
    pub fn senders(&self) -> Vec<IpNet> {
        let all = || vec![IpNet::V4(Default::default()), IpNet::V6(Default::default())];
        self.from.as_ref().map_or_else(all, |from| IpNet::aggregate(&from.iter().map(|sender| sender.0).collect()))
    }

    fn port_ranges(&self) -> &[Ports] {
        self.ports.as_deref().unwrap_or(&[Ports(1, u16::MAX)])
    }

    /// Whether this has all the ports of `other` for one of its senders, or one of its ranges of ports for all.
    fn covers_part_of(&self, other: &Self) -> bool {
        let senders = self.senders();
        let has_sender = |theirs: &IpNet| senders.iter().any(|own| own.contains(theirs));
        let has_ports = |theirs: &Ports| self.port_ranges().iter().any(|own| own.0 <= theirs.0 && theirs.1 <= own.1);
        let (ports, from) = (other.port_ranges(), other.senders());
        let names_a_sender = other.from.is_some() && from.iter().any(has_sender);
        self.protocol().is_none_or(|own| Some(own) == other.protocol())
            && ((ports.iter().all(has_ports) && names_a_sender)
                || (ports.iter().any(has_ports) && from.iter().all(has_sender)))
    }
}

impl Firewall {
    pub fn is_on(&self) -> bool {
        self.closed || !self.rules.is_empty()
    }

    pub(super) fn check(&self) -> Result<(), Fault> {
        within_limit("firewall.rules", self.rules.len(), MAX_RULES)?;
        for (name, rule) in &self.rules {
            let counts = [
                ("ports", rule.ports.as_ref().map(Vec::len), MAX_PORTS),
                ("from", rule.from.as_ref().map(Vec::len), MAX_SOURCES),
            ];
            for (key, count, limit) in counts {
                let field = format!("firewall.rules.{name}.{key}");
                require(count != Some(0), &field, || {
                    "an empty list fits nothing; leave the key out to mean all".into()
                })?;
                within_limit(&field, count.unwrap_or(0), limit)?;
            }
        }
        Ok(())
    }

    /// One source may leave a rule's keys to another.
    pub(super) fn check_complete(&self) -> Result<(), Fault> {
        let with = |action: Action| self.rules.iter().filter(move |(_, rule)| rule.action == action);
        for (name, rule) in &self.rules {
            let says_what = rule.protocol().is_some() || rule.from.is_some();
            require(says_what, format!("firewall.rules.{name}"), || "give `ports`, `protocol` or `from`".into())?;
        }
        for (name, rule) in with(Action::Allow) {
            if let Some((other, _)) = with(Action::Deny).find(|(_, denial)| denial.covers_part_of(rule)) {
                let cause = format!("this allows what the rule {other} denies, and a denial wins");
                return Err((format!("firewall.rules.{name}"), cause));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::config::Source;

    #[test]
    fn a_rule_that_cannot_mean_what_it_says_is_refused_with_its_line() {
        for (denial, rule, fault) in [
            ("from = ['192.0.2.9']", "ports = [22, '80-90']\nfrom = ['192.0.2.0/24', '2001:db8::1']", ""),
            ("ports = [22]\nprotocol = 'UDP'", "ports = [22]", ""),
            ("ports = [85]", "ports = ['80 - 90']", ""),
            ("ports = [22]\nfrom = ['0.0.0.0/0']", "ports = [22]", ""),
            ("ports = ['1-1024']", "ports = [22, 8080]", "the rule no denies"),
            ("from = ['10.0.0.0/8']", "ports = [22]\nfrom = ['10.1.0.0/16', '192.0.2.9']", "the rule no denies"),
            ("protocol = 'tcp'", "ports = [22]", "the rule no denies"),
            ("ports = [1]", "ports = ['90-80']", "no range"),
            ("ports = [1]", "ports = [0]", "no port from 1"),
            ("ports = [1]", "ports = [70000]", "no port from 1"),
            ("ports = [1]", "from = []", "an empty list"),
            ("ports = [1]", "from = ['192.0.2.9/24']", "192.0.2.0/24 or 192.0.2.9?"),
            ("ports = [1]", "action = 'deny'", "give `ports`"),
        ] {
            let text =
                format!("version = 1\n[firewall.rules.yes]\n{rule}\n[firewall.rules.no]\naction = 'deny'\n{denial}");
            match Source::parse("f", text.as_bytes()) {
                Ok(_) => assert_eq!(fault, "", "{text}"),
                Err(error) => {
                    let is_named = error.field.starts_with("firewall.rules.yes") && matches!(error.line, Some(2 | 3));
                    assert!(is_named && !fault.is_empty() && error.cause.contains(fault), "{error}");
                }
            }
        }
    }
}
