//! Turns a kernel command line into settings: `billet.*`, and the `ip=` family as the kernel and dracut define it.

use std::net::{IpAddr, Ipv4Addr};

use toml::{Table, Value};

use super::nesting::too_deep_at;
use super::table::{merge, typed};
use crate::input::InputError;
use crate::name::HostName;

pub const ORIGIN: &str = "kernel command line";

/// `billet.*` wins where both say something.
pub(super) fn read(command_line: &str) -> Result<Table, InputError> {
    // What follows `--` is for init, and the kernel lets a word or its value be quoted.
    let words = command_line.split_whitespace().take_while(|word| *word != "--");
    let words: Vec<&str> =
        words.map(|word| if word.starts_with('"') { word.trim_matches('"') } else { word }).collect();
    let mut all = classic(&words)?;
    for word in words.iter().filter_map(|word| word.strip_prefix("billet.")) {
        merge(&mut all, &setting(word)?);
    }
    Ok(all)
}

fn nest(path: &[&str], value: Value) -> Table {
    let wrap = |inner: Value, key: &&str| Value::Table(Table::from_iter([((*key).to_owned(), inner)]));
    path.iter().rev().fold(value, wrap).try_into().unwrap_or_default()
}

fn setting(word: &str) -> Result<Table, InputError> {
    let (path, text) = word.split_once('=').ok_or_else(|| InputError::new(ORIGIN, word, "has no value"))?;
    let mut keys: Vec<&str> = path.split('.').collect();
    // The names of hosts, registries and built links may have dots in them.
    let dotted = match keys[..] {
        ["network", "hosts", _, ..] => Some(2..keys.len()),
        ["network", "bonds" | "vlans" | "bridges", _, _, ..] if !path.contains(".parent.") => Some(2..keys.len() - 1),
        ["registries", _, _, ..] => Some(1..keys.len() - 1),
        _ => None,
    };
    let name = dotted.clone().map(|range| keys[range].join(".")).unwrap_or_default();
    if let Some(range) = dotted {
        keys.splice(range, [name.trim_matches('"')]);
    }
    if keys.len() > 8 {
        return Err(InputError::new(ORIGIN, path, "no key is nested this deeply"));
    }
    let attempt = |value: Value| {
        let table = nest(&keys, value);
        typed::<super::Config>(ORIGIN, &table).map(|_| table)
    };
    // The key decides the type: a TOML value such as `true`, a word, or a list with commas.
    if too_deep_at(text).is_none()
        && let Some(table) = text.parse().ok().and_then(|value| attempt(value).ok())
    {
        return Ok(table);
    }
    let text = text.trim_matches('"');
    match attempt(text.into()) {
        Err(error) if error.cause.contains("expected a sequence") => attempt(list(text)),
        result => result,
    }
}

fn list(text: &str) -> Value {
    Value::Array(text.split(',').filter(|item| !item.is_empty()).map(Value::from).collect())
}

fn push(table: &mut Table, key: &str, value: impl ToString) {
    if let Value::Array(items) = table.entry(key).or_insert_with(|| Value::Array(Vec::new())) {
        items.push(value.to_string().into());
    }
}

/// What the words have said so far.
#[derive(Default)]
struct Classic<'a> {
    /// By the table that they belong in and their name, which is empty for "the boot port".
    links: Vec<(&'static str, &'a str, Table)>,
    network: Table,
    time: Table,
    name: Option<HostName>,
    /// Names that `ifname=` and `BOOTIF=` tie to a MAC address.
    macs: Vec<(&'a str, &'a str)>,
}

fn classic(words: &[&str]) -> Result<Table, InputError> {
    let mut said = Classic::default();
    // Links are named before they are used, whatever the order of the words.
    for key in ["BOOTIF", "ifname", "bond", "vlan", "bridge", "ip", "nameserver"] {
        for value in words.iter().filter_map(|word| word.strip_prefix(key)?.strip_prefix('=')) {
            let value = value.trim_matches('"');
            said.hear(key, value).map_err(|cause| InputError::new(ORIGIN, &format!("{key}={value}"), cause))?;
        }
    }
    Ok(said.into_table())
}

/// Splits at colons, but not at those inside brackets, which it removes.
fn fields(text: &str) -> Vec<&str> {
    let mut inside = false;
    let parts = text.split(move |c| {
        inside = (inside || c == '[') && c != ']';
        c == ':' && !inside
    });
    parts.map(|part| part.trim_matches(['[', ']'])).collect()
}

fn address(text: &str, what: &str) -> Result<IpAddr, String> {
    text.parse().map_err(|_| format!("{what} {text:?} is not an address; IPv6 goes in brackets"))
}

fn number(text: &str, what: &str) -> Result<Value, String> {
    text.parse::<u32>().map(Value::from).map_err(|_| format!("{what} {text:?} is not a number"))
}

const METHODS: [&str; 11] =
    ["any", "auto6", "bootp", "both", "dhcp", "dhcp6", "either6", "none", "off", "on", "single-dhcp"];

impl<'a> Classic<'a> {
    fn hear(&mut self, key: &str, value: &'a str) -> Result<(), String> {
        let parts = fields(value);
        let part = |index: usize| parts.get(index).copied().unwrap_or_default();
        match key {
            "BOOTIF" => self.macs.push(("", value.strip_prefix("01-").filter(|mac| mac.len() == 17).unwrap_or(value))),
            "ifname" => self.macs.push(value.split_once(':').ok_or("expected ifname=NAME:MAC")?),
            "bond" => self.bond(part(0), part(1), part(2), part(3))?,
            "vlan" => {
                let digits = part(0).rsplit(|c: char| !c.is_ascii_digit()).next().unwrap_or_default();
                if digits.is_empty() || part(1).is_empty() {
                    return Err("expected vlan=NAME:PARENT, with the id at the end of NAME".into());
                }
                let keys =
                    [("id".into(), number(digits, "the id")?), ("parent".into(), self.reference(part(1)).into())];
                self.links.push(("vlans", part(0), Table::from_iter(keys)));
            }
            "bridge" => self.links.push(("bridges", part(0), self.members(part(1))?)),
            "ip" => self.ip(&parts)?,
            _ => push(&mut self.network, "dns", address(value.trim_matches(['[', ']']), "the server")?),
        }
        Ok(())
    }

    fn reference(&self, name: &'a str) -> &'a str {
        self.macs.iter().find(|(known, _)| *known == name).map_or(name, |(_, mac)| mac)
    }

    fn members(&self, names: &'a str) -> Result<Table, String> {
        let mut table = Table::new();
        names
            .split(',')
            .filter(|name| !name.is_empty())
            .for_each(|name| push(&mut table, "members", self.reference(name)));
        if table.is_empty() { Err("expected NAME:MEMBER,MEMBER".into()) } else { Ok(table) }
    }

    fn bond(&mut self, name: &'a str, members: &'a str, options: &str, mtu: &str) -> Result<(), String> {
        let mut bond = self.members(if members.is_empty() { "eth0,eth1" } else { members })?;
        for option in options.split(',').filter(|option| !option.is_empty()) {
            let (key, value) = match option.split_once('=').unwrap_or((option, "")) {
                ("mode", "1") => ("mode", "active-backup"),
                ("mode", "4") => ("mode", "802.3ad"),
                ("lacp_rate", "0") => ("lacp_rate", "slow"),
                ("lacp_rate", "1") => ("lacp_rate", "fast"),
                ("xmit_hash_policy", "0") => ("hash", "layer2"),
                ("xmit_hash_policy", "1") => ("hash", "layer3+4"),
                ("xmit_hash_policy", "2") => ("hash", "layer2+3"),
                ("xmit_hash_policy", value) => ("hash", value),
                known @ ("mode" | "lacp_rate", _) => known,
                // These only tune a failover. Refusing them would leave the host without its bond.
                ("miimon" | "updelay" | "downdelay" | "use_carrier" | "primary" | "min_links" | "ad_select", _) => {
                    continue;
                }
                _ => return Err(format!("the option {option} is not supported")),
            };
            bond.insert(key.into(), value.into());
        }
        if bond.get("mode").and_then(Value::as_str) != Some("802.3ad") {
            bond.retain(|key, _| key != "hash" && key != "lacp_rate");
        }
        if !mtu.is_empty() {
            bond.insert("mtu".into(), number(mtu, "the MTU")?);
        }
        self.links.push(("bonds", name, bond));
        Ok(())
    }

    fn ip(&mut self, parts: &[&'a str]) -> Result<(), String> {
        let is_method = |text: &str| text.split(',').all(|method| METHODS.contains(&method));
        let part = |index: usize| parts.get(index).copied().unwrap_or_default();
        let (device, methods, rest) = match parts {
            // Every port does DHCP and listens to routers unless told otherwise.
            [method] if is_method(method) && !method.contains("dhcp6") => return Ok(()),
            [method] if is_method(method) => ("", *method, &[][..]),
            [device, method, rest @ ..] if is_method(method) => (*device, *method, rest),
            [first, ..] if first.is_empty() || first.parse::<IpAddr>().is_ok() => {
                (part(5), part(6), parts.get(7..).unwrap_or_default())
            }
            _ => {
                return Err(
                    "expected [DEVICE:]METHOD or ADDRESS::GATEWAY:MASK:NAME:DEVICE:METHOD, with IPv6 in brackets"
                        .into(),
                );
            }
        };
        if !methods.is_empty() && !is_method(methods) {
            return Err(format!("unknown method {methods:?}; the methods are {}", METHODS.join(", ")));
        }
        let place = self.links.iter().position(|(_, name, _)| *name == device).unwrap_or_else(|| {
            self.links.push(("links", device, Table::new()));
            self.links.len() - 1
        });
        let link = &mut self.links[place].2;

        let is_long = !is_method(part(0)) && !is_method(part(1));
        let is_static = is_long && !part(0).is_empty();
        if is_static {
            let ip = address(part(0), "the address")?;
            push(link, "addresses", format!("{ip}/{}", prefix(ip, part(3))?));
        }
        if is_long && !part(2).is_empty() && part(2) != "0.0.0.0" {
            push(link, "gateways", address(part(2), "the gateway")?);
        }
        if is_long && !part(4).is_empty() {
            self.name = Some(HostName::normalise(part(4)).ok_or_else(|| format!("{:?} is no host name", part(4)))?);
        }
        // Several words may speak of one link, so "off" never undoes what another has switched on.
        link.entry("dhcp4").or_insert(false.into());
        for method in methods.split(',') {
            match method {
                "dhcp6" => drop(link.insert("dhcp6".into(), true.into())),
                "auto6" | "either6" => drop(link.insert("slaac".into(), true.into())),
                "none" | "off" if !is_long => drop(link.entry("slaac").or_insert(false.into())),
                "none" | "off" => {}
                "" if is_static => {}
                _ => drop(link.insert("dhcp4".into(), true.into())),
            }
        }
        match rest {
            [mtu] if mtu.parse::<u32>().is_ok() => drop(link.insert("mtu".into(), number(mtu, "the MTU")?)),
            _ if rest.len() > 3 => return Err("a MAC address cannot be set here; ports keep their own".into()),
            _ => {
                for (index, text) in rest.iter().enumerate().filter(|(_, text)| !text.is_empty()) {
                    let (table, key) = if index < 2 { (&mut self.network, "dns") } else { (&mut self.time, "servers") };
                    push(table, key, address(text, "the server")?);
                }
            }
        }
        Ok(())
    }

    fn into_table(mut self) -> Table {
        let mut ports = Vec::new();
        // An entry for any port would hide those after it.
        self.links.sort_by_key(|(_, name, _)| name.is_empty());
        for (kind, name, mut link) in std::mem::take(&mut self.links) {
            if kind != "links" {
                merge(&mut self.network, &nest(&[kind, name], link.into()));
                continue;
            }
            let reference = self.reference(name);
            if !reference.is_empty() {
                merge(&mut link, &nest(&["match", if reference == name { "name" } else { "mac" }], reference.into()));
            }
            ports.push(Value::Table(link));
        }
        self.network.extend((!ports.is_empty()).then(|| ("links".into(), ports.into())));
        let node: Table = self.name.iter().map(|name| ("name".into(), name.as_str().into())).collect();
        let tables = [("network", self.network), ("time", self.time), ("node", node)];
        tables
            .into_iter()
            .filter(|(_, table)| !table.is_empty())
            .map(|(key, table)| (key.into(), table.into()))
            .collect()
    }
}

/// From a mask or a length. With neither, the kernel goes by the address's class.
fn prefix(ip: IpAddr, mask: &str) -> Result<u8, String> {
    let from_mask = || ipnet::ipv4_mask_to_prefix(mask.parse::<Ipv4Addr>().ok()?).ok();
    match (ip, mask) {
        (IpAddr::V4(ip), "") => Ok(class_prefix(ip)),
        (_, "") => Ok(64),
        _ => mask.parse().ok().or_else(from_mask).ok_or_else(|| format!("{mask:?} is no mask and no prefix length")),
    }
}

/// The prefix length that an address had before there were masks.
pub fn class_prefix(ip: Ipv4Addr) -> u8 {
    match ip.octets() {
        [0..128, ..] => 8,
        [128..192, ..] => 16,
        _ => 24,
    }
}
