//! The built-in pod network: a bridge with the Node's pod ranges, host ports, masquerading, and routes to other nodes.

use std::net::IpAddr;

use billet_api::config::Config;
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::model::kube::Nodes;
use crate::model::network::PodRoutes;

pub const BRIDGE: &str = "cni0";
pub const PLUGINS: &str = "/etc/cni/net.d/10-billet.conflist";
/// Where the plugin keeps a file for each pod's address, named after it. A reboot ends every pod, and must not leave
/// its address taken.
pub const ADDRESSES: &str = "/run/cni/addresses";
pub const NETWORK: &str = "billet";
pub const REMOVE_RULES: &str = "add table inet billet\ndelete table inet billet\n";

pub fn plugins(ranges: &[IpNet], mtu: Option<u32>) -> Value {
    let ipam = json!({
        "type": "host-local",
        "dataDir": ADDRESSES,
        "ranges": ranges.iter().map(|range| json!([{ "subnet": range }])).collect::<Value>(),
        "routes": ranges.iter().map(|range| json!({ "dst": IpNet::new_assert(range.addr(), 0).trunc() })).collect::<Value>(),
    });
    json!({
        "cniVersion": "1.0.0",
        "name": NETWORK,
        "plugins": [
            { "type": "bridge", "bridge": BRIDGE, "isGateway": true, "forceAddress": true, "hairpinMode": true, "mtu": mtu, "ipam": ipam },
            { "type": "portmap", "capabilities": { "portMappings": true } },
        ],
    })
}

/// Adds the plugins that others have chained onto the `old` list, as Istio does.
pub fn keep_chained(new: &mut Value, old: &Value) {
    let Some(own) = new.get_mut("plugins").and_then(Value::as_array_mut) else { return };
    let all = old.get("plugins").and_then(Value::as_array).into_iter().flatten();
    let is_foreign = |plugin: &&Value| own.iter().all(|one| one.get("type") != plugin.get("type"));
    let foreign: Vec<Value> = all.filter(is_foreign).cloned().collect();
    own.extend(foreign);
}

/// Whether a file of the plugin's stands for an address that is in none of the ranges.
pub fn is_stray(file: &str, ranges: &[IpNet]) -> bool {
    file.parse().is_ok_and(|ip: IpAddr| !ranges.iter().any(|range| range.contains(&ip)))
}

/// A Node's range counts if it is no wider than a /8 and lies in the cluster's, where that is known.
fn is_plausible(config: &Config, range: &IpNet) -> bool {
    let mut known =
        config.cluster.pod_cidrs.iter().filter(|all| all.addr().is_ipv4() == range.addr().is_ipv4()).peekable();
    range.prefix_len() >= 8 && (known.peek().is_none() || known.any(|all| all.contains(range)))
}

pub fn routes(config: &Config, nodes: &Nodes, name: &str, own_ips: &[IpAddr]) -> PodRoutes {
    let own = nodes.get(name).map_or(&[][..], |node| &node.pod_ranges);
    let others = nodes.iter().filter(|(other, _)| *other != name).map(|(_, node)| node);
    let pairs = others.flat_map(|node| {
        node.pod_ranges
            .iter()
            .filter_map(|range| Some((*range, *node.ips.iter().find(|ip| ip.is_ipv4() == range.addr().is_ipv4())?)))
    });
    let is_fit = |(range, ip): &(IpNet, IpAddr)| {
        is_plausible(config, range)
            && !own_ips.contains(ip)
            && !own.iter().any(|own| own.contains(range) || range.contains(own))
    };
    let range = own.iter().find_map(|range| if let IpNet::V6(range) = range { Some(*range) } else { None });
    let announce = own_ips.iter().copied().find(IpAddr::is_ipv6).zip(range).filter(|_| config.pods.announce);
    PodRoutes { peers: pairs.filter(is_fit).collect(), announce }
}

/// An nftables script that gives traffic from pods the node's address, unless it is for other pods.
pub fn masquerade(config: &Config, nodes: &Nodes) -> String {
    let of_nodes = nodes.values().flat_map(|node| &node.pod_ranges);
    let declared = config.cluster.pod_cidrs.iter().filter(|range| range.prefix_len() > 0);
    let ranges =
        IpNet::aggregate(&of_nodes.filter(|range| is_plausible(config, range)).chain(declared).copied().collect());
    let mut script = format!(
        "{REMOVE_RULES}add table inet billet\nadd chain inet billet postrouting {{ type nat hook postrouting priority srcnat; }}\n"
    );
    for (wanted, family, header) in
        [(config.pods.masquerade_ipv4, "ipv4", "ip"), (config.pods.masquerade_ipv6, "ipv6", "ip6")]
    {
        let spared = billet_api::text::list(ranges.iter().filter(|range| range.addr().is_ipv4() == (family == "ipv4")));
        let spared = if spared.is_empty() { spared } else { format!("{header} daddr != {{ {spared} }} ") };
        if wanted {
            script += &format!(
                "add rule inet billet postrouting meta nfproto {family} iifname \"{BRIDGE}\" oifname != \"{BRIDGE}\" {spared}masquerade\n"
            );
        }
    }
    script
}

#[cfg(test)]
mod tests {
    use billet_api::config::Source;

    use super::*;
    use crate::model::kube::NodeFacts;

    fn config(body: &str) -> Config {
        Source::parse("f", format!("version = 1\n{body}").as_bytes()).unwrap().config().clone()
    }

    fn nodes() -> Nodes {
        let node = |(name, ranges, ips): (&str, &str, &str)| {
            let pod_ranges = ranges.split(' ').map(|range| range.parse().unwrap()).collect();
            (
                name.to_owned(),
                NodeFacts {
                    pod_ranges,
                    ips: ips.split(' ').map(|ip| ip.parse().unwrap()).collect(),
                    ..NodeFacts::default()
                },
            )
        };
        Nodes::from(
            [
                ("own", "10.244.0.0/24 fd00::/64", "192.0.2.5 2001:db8::5"),
                ("peer", "10.244.1.0/24 fd00:0:0:1::/64", "2001:db8::6 192.0.2.6"),
                ("single", "10.244.2.0/24 fd00:0:0:2::/64", "192.0.2.7"),
                ("greedy", "0.0.0.0/1 fd00::/48", "192.0.2.8 2001:db8::8"),
                ("stale", "10.244.4.0/24", "192.0.2.5"),
                ("stray", "172.16.0.0/24", "192.0.2.9"),
            ]
            .map(node),
        )
    }

    #[test]
    fn a_chained_plugin_outlasts_new_ranges_and_is_there_once() {
        let list = |range: &str| plugins(&[range.parse().unwrap()], None);
        let istio = json!({ "type": "istio-cni", "ambient_enabled": true });
        let (mut old, mut expected) = (list("10.244.0.0/24"), list("10.244.9.0/24"));
        for list in [&mut old, &mut expected] {
            list["plugins"].as_array_mut().unwrap().push(istio.clone());
        }
        for old in [old, expected.clone()] {
            let mut new = list("10.244.9.0/24");
            keep_chained(&mut new, &old);
            assert_eq!(new, expected);
        }
    }

    #[test]
    fn only_addresses_outside_the_ranges_are_stray() {
        let ranges = ["10.244.1.0/24", "fd00:1::/64"].map(|range| range.parse().unwrap());
        let files = ["10.244.1.2", "10.244.0.2", "fd00:1::2", "fd00:2::2", "lock", "last_reserved_ip.0"];
        assert_eq!(files.map(|file| is_stray(file, &ranges)), [false, true, false, true, false, false]);
    }

    #[test]
    fn each_sound_range_is_routed_to_its_nodes_address_of_that_family() {
        let own = nodes()["own"].ips.clone();
        let found =
            routes(&config("cluster.pod_cidrs = ['10.244.0.0/16']\npods.announce = true"), &nodes(), "own", &own);
        let peers = billet_api::text::list(found.peers.iter().map(|(range, ip)| format!("{range} {ip}")));
        assert_eq!(peers, "10.244.1.0/24 192.0.2.6, fd00:0:0:1::/64 2001:db8::6, 10.244.2.0/24 192.0.2.7");
        assert_eq!(found.announce, Some((own[1], "fd00::/64".parse().unwrap())));
        assert_eq!(routes(&config(""), &nodes(), "own", &own).announce, None);
    }

    #[test]
    fn ipv6_is_masqueraded_only_on_request_and_traffic_between_pods_never() {
        let script = masquerade(&config(""), &nodes());
        assert!(
            script.contains("ip daddr != { 10.244.0.0/23, 10.244.2.0/24, 10.244.4.0/24, 172.16.0.0/24 } masq")
                && !script.contains("ipv6")
        );
        let script = masquerade(&config("pods = { masquerade_ipv4 = false, masquerade_ipv6 = true }"), &nodes());
        assert!(script.contains("ip6 daddr != { fd00::/48 } masq") && !script.contains("ipv4"), "{script}");
    }
}
