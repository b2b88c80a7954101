//! Keeps nftables tables as they should be, by way of `nft`. It applies a script whole or not at all.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::io::Write;
use std::net::IpAddr;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::{files, paths};

/// An empty chain. A script fails on it if somebody has removed the table.
const WITNESS: &str = "witness";
const TABLE_FAMILIES: [&str; 2] = ["bridge", "inet"];

/// IPv4 or IPv6, in nft's words.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Family {
    pub header: &'static str,
    /// The type of its addresses.
    pub address: &'static str,
    pub version: u8,
}

pub const FAMILIES: [Family; 2] = [
    Family { header: "ip", address: "ipv4_addr", version: 4 },
    Family { header: "ip6", address: "ipv6_addr", version: 6 },
];

impl Family {
    pub fn has(self, ip: &IpAddr) -> bool {
        ip.is_ipv4() == (self.version == 4)
    }
}

/// By the table's family, `inet` or `bridge`. All have their [`Loader`]'s name.
pub type Tables = BTreeMap<&'static str, Table>;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Table {
    pub sets: BTreeMap<String, Set>,
    pub chains: BTreeMap<String, Chain>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Set {
    /// As in `ipv4_addr`, or for a map `ipv4_addr : verdict`. It never changes under one name.
    pub kind: String,
    /// One to a line, which takes a fraction of the memory that a collection would.
    pub elements: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Chain {
    /// As in `type filter hook forward priority 0`, for a base chain.
    pub hook: &'static str,
    pub rules: Vec<String>,
}

impl Table {
    pub fn add_set(&mut self, name: &str, kind: &str, elements: impl IntoIterator<Item = impl Display>) {
        let lines: BTreeSet<String> = elements.into_iter().map(|element| format!("{element}\n")).collect();
        self.sets.insert(name.into(), Set { kind: kind.into(), elements: lines.into_iter().collect() });
    }

    pub fn add_chain(&mut self, name: &str, hook: &'static str, rules: impl IntoIterator<Item = impl Into<String>>) {
        self.chains.insert(name.into(), Chain { hook, rules: rules.into_iter().map(Into::into).collect() });
    }
}

impl Set {
    fn word(&self) -> &'static str {
        if self.kind.contains(':') { "map" } else { "set" }
    }
}

/// The commands that make `new` of `old`. Nothing is used before it is added, or deleted while it is used.
fn difference(table: &str, old: &Table, new: &Table) -> String {
    let mut script = String::new();
    let mut say = |verb: &str, rest: String| script += &format!("{verb} {table} {rest}\n");
    for (name, set) in new.sets.iter().filter(|(name, _)| !old.sets.contains_key(*name)) {
        say(&format!("add {}", set.word()), format!("{name} {{ type {}; }}", set.kind));
    }
    for (name, Chain { hook, .. }) in new.chains.iter().filter(|(name, _)| !old.chains.contains_key(*name)) {
        say("add chain", if hook.is_empty() { name.clone() } else { format!("{name} {{ {hook}; }}") });
    }
    for (name, _) in old.chains.iter().filter(|(name, chain)| new.chains.get(*name) != Some(chain)) {
        say("flush chain", name.clone());
    }
    for (name, set) in new.sets.iter().filter(|(name, set)| old.sets.get(*name) != Some(set)) {
        let before: BTreeSet<&str> = old.sets.get(name).iter().flat_map(|set| set.elements.lines()).collect();
        let after: BTreeSet<&str> = set.elements.lines().collect();
        for (verb, elements) in
            [("delete element", before.difference(&after)), ("add element", after.difference(&before))]
        {
            let list = billet_api::text::list(elements);
            if !list.is_empty() {
                say(verb, format!("{name} {{ {list} }}"));
            }
        }
    }
    for (name, chain) in new.chains.iter().filter(|(name, chain)| old.chains.get(*name) != Some(chain)) {
        chain.rules.iter().for_each(|rule| say("add rule", format!("{name} {rule}")));
    }
    for (name, set) in old.sets.iter().filter(|(name, _)| !new.sets.contains_key(*name)) {
        say(&format!("delete {}", set.word()), name.clone());
    }
    old.chains.keys().filter(|name| !new.chains.contains_key(*name)).for_each(|name| say("delete chain", name.clone()));
    script
}

/// With no `old`, the tables are made anew.
pub fn script(name: &str, old: Option<&Tables>, new: &Tables) -> String {
    let of_family = |family: &str| {
        let table = format!("{family} {name}");
        let removal = format!("add table {table}\ndelete table {table}\n");
        match (old.and_then(|old| old.get(family)), new.get(family)) {
            (None, None) if old.is_some() => String::new(),
            (_, None) => removal,
            (Some(old), Some(new)) => format!("flush chain {table} {WITNESS}\n{}", difference(&table, old, new)),
            (None, Some(new)) => {
                let rest = difference(&table, &Table::default(), new);
                format!("{removal}add table {table}\nadd chain {table} {WITNESS}\n{rest}")
            }
        }
    };
    TABLE_FAMILIES.map(of_family).concat()
}

/// Returns what it prints.
pub fn run(arguments: &[&str], input: &str) -> Result<Vec<u8>> {
    let mut command = Command::new("nft");
    let mut nft =
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let written = nft.stdin.take().context("nft has no input")?.write_all(input.as_bytes());
    let output = nft.wait_with_output()?;
    ensure!(
        output.status.success(),
        "nft: {}",
        billet_api::text::brief(String::from_utf8_lossy(&output.stderr).trim(), 400)
    );
    written?;
    Ok(output.stdout)
}

pub struct Loader {
    name: &'static str,
    /// `None` if that is not known.
    loaded: Option<Tables>,
}

impl Loader {
    /// A host that has never had the tables does not start `nft` for them.
    pub fn new(name: &'static str) -> Self {
        let is_noted = std::path::Path::new(paths::NFT_TABLES).join(name).exists();
        Self { name, loaded: (!is_noted).then(Tables::new) }
    }

    pub fn is_empty(&self) -> bool {
        self.loaded.as_ref().is_some_and(Tables::is_empty)
    }

    pub fn has(&self, tables: &Tables) -> bool {
        self.loaded.as_ref() == Some(tables)
    }

    /// Changes only what differs. If the kernel's tables are not as they were left, they are made anew.
    pub fn load(&mut self, new: Tables) -> Result<()> {
        if self.is_empty() && new.is_empty() {
            return Ok(());
        }
        files::write(format!("{}/{}", paths::NFT_TABLES, self.name), "", files::PUBLIC)?;
        let apply = |old: Option<&Tables>| run(&["-f", "-"], &script(self.name, old, &new));
        if self.loaded.take().is_none_or(|old| apply(Some(&old)).is_err()) {
            apply(None)?;
        }
        self.loaded = Some(new);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_differs_is_in_the_script_and_nothing_is_deleted_while_it_is_used() {
        let table = |pods: &[&str]| {
            let mut table = Table::default();
            table.add_set("pods", "ipv4_addr : verdict", pods.iter().map(|pod| format!("10.0.0.{pod} : jump p{pod}")));
            table.add_chain("base", "type filter hook forward priority 0", ["ip daddr vmap @pods"]);
            pods.iter().for_each(|pod| table.add_chain(&format!("p{pod}"), "", ["drop"]));
            Tables::from([("inet", table)])
        };
        let expected = "flush chain inet t witness\nadd chain inet t p3\nflush chain inet t p1\n\
            delete element inet t pods { 10.0.0.1 : jump p1 }\nadd element inet t pods { 10.0.0.3 : jump p3 }\n\
            add rule inet t p3 drop\ndelete chain inet t p1\n";
        assert_eq!(script("t", Some(&table(&["1", "2"])), &table(&["2", "3"])), expected);
        assert_eq!(script("t", Some(&table(&["1"])), &Tables::new()), "add table inet t\ndelete table inet t\n");
        assert!(script("t", None, &table(&["1"])).contains("delete table inet t\nadd table inet t\n"));
    }
}
