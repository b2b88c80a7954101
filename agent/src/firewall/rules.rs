//! From `[firewall]` to nftables. Nothing is touched here.

use std::net::IpAddr;

use billet_api::config::firewall::{Action, FirewallRule};
use billet_api::config::{Config, ENROL_PORT};
use billet_api::enrol::control_plane::{API_PORT, MANAGER_PORT};
use billet_api::ops::FirewallState;
use billet_api::text::list;
use billet_sys::nft::{FAMILIES, Table, Tables};
use ipnet::IpNet;

use crate::model::kube::Nodes;

pub const CHAIN: &str = "inbound";
/// How the kernel's names for ports begin, so that one which is plugged in is covered from its first packet.
const PORT_STEMS: [&str; 4] = ["eth", "usb", "wlan", "wwan"];

pub struct Host<'a> {
    pub config: &'a Config,
    pub ports: &'a [String],
    pub nodes: &'a Nodes,
    /// Those of its own Node.
    pub pod_ranges: &'a [IpNet],
    pub is_control_plane: bool,
}

/// A line of `billet net`, and the rules that count for it.
pub struct Entry {
    pub shown: FirewallState,
    /// Each is a match and a verdict.
    rules: Vec<(String, &'static str)>,
}

fn entry(name: &str, rule: String, matches: impl IntoIterator<Item = String>, verdict: &'static str) -> Entry {
    let shown = FirewallState { name: name.into(), rule, ..FirewallState::default() };
    Entry { shown, rules: matches.into_iter().map(|one| (one, verdict)).collect() }
}

fn service(rule: &FirewallRule) -> String {
    let protocol = rule.protocol().map(|protocol| format!("meta l4proto {protocol} "));
    protocol.unwrap_or_default() + &rule.port_list().map(|ports| format!("th dport {{ {ports} }} ")).unwrap_or_default()
}

/// A match for each family that `ranges` has.
fn within(field: &str, ranges: &[IpNet]) -> Vec<String> {
    let of_family =
        FAMILIES.map(|family| (family.header, list(ranges.iter().filter(|range| family.has(&range.addr())))));
    of_family
        .iter()
        .filter(|(_, all)| !all.is_empty())
        .map(|(header, all)| format!("{header} {field} {{ {all} }}"))
        .collect()
}

fn of_site<'a>(config: &'a Config, wanted: impl Fn(&FirewallRule) -> bool + 'a) -> impl Iterator<Item = Entry> + 'a {
    config.firewall.rules.iter().filter(move |(_, rule)| wanted(rule)).map(|(name, rule)| {
        let (verb, verdict) = if rule.action == Action::Allow { ("allow", "accept") } else { ("deny", "drop") };
        let what = [rule.protocol().map(|protocol| protocol.to_string()), rule.port_list()].into_iter().flatten();
        let from = rule.from.as_ref().map_or("anywhere".into(), |_| list(rule.senders()));
        let words = format!("{verb} {}from {from}", what.map(|word| word + " ").collect::<String>());
        entry(
            name.as_str(),
            words,
            within("saddr", &rule.senders()).into_iter().map(|from| service(rule) + &from),
            verdict,
        )
    })
}

/// In the order in which they are tried. Billet's own have names that no rule of the site's can have.
pub fn entries(host: &Host<'_>) -> Vec<Entry> {
    let config = host.config;
    let texts = |all: &[&str]| all.iter().map(ToString::to_string).collect::<Vec<String>>();
    let mut all: Vec<Entry> =
        of_site(config, |rule| rule.action == Action::Deny && rule.protocol().is_none()).collect();
    let basics = [
        "ct direction reply",
        "ct state related",
        "icmp type echo-request",
        "icmpv6 type { echo-request, mld-listener-query, nd-router-advert, nd-neighbor-solicit, nd-neighbor-advert }",
        "meta nfproto ipv4 udp sport 67 udp dport 68",
        "ip6 daddr fe80::/10 udp dport 546",
    ];
    all.push(entry("(basics)", "allow answers, ping, DHCP and neighbour discovery".into(), texts(&basics), "accept"));

    // An address counts only on the link that leads to it.
    let known = |one: String| format!("{one} fib saddr . iif oif exists");
    let pods = within("saddr", &pod_ranges(host)).into_iter().map(known);
    let cluster: Vec<String> = texts(&["ip saddr @nodes4", "ip6 saddr @nodes6"]).into_iter().chain(pods).collect();
    // The site's rules are about the host's ports, and not about a pod's that has the same number.
    let for_pods: Vec<String> =
        within("daddr", host.pod_ranges).into_iter().map(|to| to + " fib daddr type != local").collect();
    if config.firewall.closed {
        let pairs = for_pods.iter().flat_map(|to| cluster.iter().map(move |from| (to, from)));
        let pairs = pairs.filter(|(to, from)| to.split(' ').next() == from.split(' ').next());
        all.push(entry(
            "(pods)",
            "allow the cluster to this node's pods".into(),
            pairs.map(|(to, from)| format!("{to} {from}")),
            "accept",
        ));
    } else {
        all.push(entry("(pods)", "allow all to this node's pods".into(), for_pods, "accept"));
    }
    all.extend(of_site(config, |rule| rule.action == Action::Deny && rule.protocol().is_some()));
    all.extend(of_site(config, |rule| rule.action == Action::Allow));
    all.push(entry("(cluster)", "allow all from the cluster's nodes, pods and API servers".into(), cluster, "accept"));

    let allowed = config.firewall.rules.iter().filter(|(_, rule)| rule.action == Action::Allow && rule.ports.is_some());
    all.extend(allowed.filter(|(_, rule)| rule.from.is_some()).map(|(name, rule)| {
        entry(&format!("(not {name})"), "deny its ports from anywhere else".into(), [service(rule)], "drop")
    }));
    if config.firewall.closed {
        let declared = config.network.wireguard.values().filter_map(|link| link.port);
        let tunnels = list(declared.chain(config.mesh.enabled.then_some(config.mesh.port)));
        let servers = list([API_PORT, ENROL_PORT, MANAGER_PORT].into_iter().filter(|_| host.is_control_plane));
        for (name, protocol, ports) in [("(tunnels)", "udp", tunnels), ("(control plane)", "tcp", servers)] {
            let (words, rule) =
                (format!("allow {protocol} {ports} from anywhere"), format!("{protocol} dport {{ {ports} }}"));
            all.extend((!ports.is_empty()).then(|| entry(name, words, [rule], "accept")));
        }
        all.push(entry("(closed)", "deny all else".into(), [String::new()], "drop"));
    }
    all
}

/// A range that covers everything, as kOps writes one, says nothing.
fn pod_ranges(host: &Host<'_>) -> Vec<IpNet> {
    let of_nodes = host.nodes.values().flat_map(|node| &node.pod_ranges);
    let all = of_nodes.chain(&host.config.cluster.pod_cidrs).filter(|range| range.prefix_len() >= 8);
    IpNet::aggregate(&all.copied().collect())
}

pub fn tables(host: &Host<'_>, entries: &[Entry]) -> Tables {
    let (config, mut table) = (host.config, Table::default());
    // Those of the mesh come only through it.
    let of_nodes = host
        .nodes
        .values()
        .flat_map(|node| node.ips.iter().copied().filter(|ip| node.pod_ranges.iter().all(|range| !range.contains(ip))));
    let nodes: Vec<IpAddr> = of_nodes.chain(config.api_addresses()).collect();
    for family in FAMILIES {
        table.add_set(&format!("nodes{}", family.version), family.address, nodes.iter().filter(|ip| family.has(ip)));
    }
    let counted = |entry: &Entry| -> Vec<String> {
        let name = &entry.shown.name;
        entry.rules.iter().map(|(rule, verdict)| format!("{rule} counter {verdict} comment \"{name}\"")).collect()
    };
    table.add_chain(CHAIN, "", entries.iter().flat_map(counted));

    // After connection tracking, and before a NodePort or a host port becomes a pod's address.
    let hook = "type filter hook prerouting priority -110";
    let links = outside_links(config, host.ports);
    table.add_chain("entry", hook, links.iter().map(|link| format!("iifname \"{link}\" goto {CHAIN}")));
    Tables::from([("inet", table)])
}

/// The links that lead to other machines, as nftables matches them.
fn outside_links(config: &Config, ports: &[String]) -> Vec<String> {
    let is_odd = |port: &&String| !PORT_STEMS.iter().any(|stem| port.starts_with(stem));
    // nftables has no way to write a quotation mark.
    let odd = ports
        .iter()
        .filter(is_odd)
        .map(|port| port.split_once('"').map_or(port.clone(), |(start, _)| format!("{start}*")));
    let built = config.network.declared().into_iter().map(|link| link.name.to_owned()).filter(|name| !name.is_empty());
    let tunnels = config.network.wireguard.keys().map(ToString::to_string);
    PORT_STEMS.iter().map(|stem| format!("{stem}*")).chain(odd).chain(built).chain(tunnels).collect()
}

#[cfg(test)]
mod tests {
    use billet_api::config::Source;

    use super::*;

    #[test]
    fn every_port_is_covered_whatever_its_driver_calls_it() {
        let source = Source::parse_part("f", b"version = 1\nnetwork.bonds.pair.members = ['eth*']").unwrap();
        let ports = ["eth0", "wwan0", "lan1", "a\"b"].map(String::from);
        assert_eq!(outside_links(source.config(), &ports), ["eth*", "usb*", "wlan*", "wwan*", "lan1", "a*", "pair"]);
    }
}
