//! The built-in pod network: a bridge with the Node's pod ranges, host ports, masquerading, and routes to other nodes.

use std::net::IpAddr;

use billet_api::config::Config;
use billet_sys::nft::{FAMILIES, Table, Tables};
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::model::attachment::PLUGIN;
use crate::model::kube::{BRIDGE, Nodes, is_plausible};
use crate::model::network::PodRoutes;

pub const FOLDER: &str = "/etc/cni/net.d";
pub const PLUGINS: &str = "/etc/cni/net.d/10-billet.conflist";
/// Where the plugin keeps a file for each pod's address, named after it. A reboot ends every pod, and must not leave
/// its address taken.
pub const ADDRESSES: &str = "/run/cni/addresses";
pub const NETWORK: &str = "billet";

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
            { "type": PLUGIN },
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

pub fn routes(config: &Config, nodes: &Nodes, name: &str, own_ips: &[IpAddr]) -> PodRoutes {
    let own = nodes.get(name).map_or(&[][..], |node| &node.pod_ranges);
    let others = nodes.iter().filter(|(other, _)| *other != name).map(|(_, node)| node);
    let pairs = others.filter(|node| !(config.mesh.enabled && node.advert.is_some())).flat_map(|node| {
        let ips = node.advert.as_ref().map_or(&node.ips, |advert| &advert.addresses);
        let next_hop = |range: &IpNet| ips.iter().copied().find(|ip| ip.is_ipv4() == range.addr().is_ipv4());
        node.pod_ranges.iter().filter_map(move |range| Some((*range, next_hop(range)?)))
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

/// The rules that give traffic from pods the node's address, unless it is for other pods.
pub fn masquerade(config: &Config, nodes: &Nodes) -> Tables {
    let of_nodes = nodes.values().flat_map(|node| &node.pod_ranges);
    let declared = config.cluster.pod_cidrs.iter().filter(|range| range.prefix_len() > 0);
    let ranges =
        IpNet::aggregate(&of_nodes.filter(|range| is_plausible(config, range)).chain(declared).copied().collect());
    let wishes = FAMILIES.into_iter().zip([config.pods.masquerade_ipv4, config.pods.masquerade_ipv6]);
    let rules = wishes.filter(|(_, is_wanted)| *is_wanted).map(|(family, _)| {
        let spared = billet_api::text::list(ranges.iter().filter(|range| family.has(&range.addr())));
        let spared = if spared.is_empty() { spared } else { format!("{} daddr != {{ {spared} }} ", family.header) };
        format!("meta nfproto ipv{} iifname \"{BRIDGE}\" oifname != \"{BRIDGE}\" {spared}masquerade", family.version)
    });
    let mut table = Table::default();
    table.add_chain("postrouting", "type nat hook postrouting priority srcnat", rules);
    Tables::from([("inet", table)])
}

/// Whether a file in [`FOLDER`] is a network that takes the place of the built-in one. Multus, and a copy with more
/// plugins chained on, only wrap it.
pub fn is_other_network(file: &str, config: &Value) -> bool {
    let first = config.pointer("/plugins/0").unwrap_or(config).get("type").and_then(Value::as_str);
    let is_own = config.get("name").is_some_and(|name| name == NETWORK);
    [".conf", ".conflist", ".json"].iter().any(|end| file.ends_with(end))
        && first.is_some_and(|kind| !is_own && kind != "loopback" && !kind.starts_with("multus"))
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
    fn only_a_network_that_stands_by_itself_takes_the_place_of_the_built_in_one() {
        let list =
            |name: &str, kind: &str| json!({ "name": name, "plugins": [{ "type": kind }, { "type": "portmap" }] });
        for (file, config, expected) in [
            ("10-calico.conflist", list("k8s-pod-network", "calico"), true),
            ("10-flannel.conflist", list("cbr0", "flannel"), true),
            ("05-cilium.conf", json!({ "name": "cilium", "type": "cilium-cni" }), true),
            ("00-multus.conf", json!({ "name": "multus-cni-network", "type": "multus-shim" }), false),
            ("02-istio-cni.conflist", list("billet", "bridge"), false),
            ("99-loopback.conf", json!({ "name": "lo", "type": "loopback" }), false),
            ("10-calico.conflist.tmp", list("k8s-pod-network", "calico"), false),
            ("10-half-written.conflist", Value::Null, false),
        ] {
            assert_eq!(is_other_network(file, &config), expected, "{file}");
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
        let masquerade =
            |config: &Config, nodes: &Nodes| masquerade(config, nodes)["inet"].chains["postrouting"].rules.concat();
        let script = masquerade(&config(""), &nodes());
        assert!(
            script.contains("ip daddr != { 10.244.0.0/23, 10.244.2.0/24, 10.244.4.0/24, 172.16.0.0/24 } masq")
                && !script.contains("ipv6")
        );
        let script = masquerade(&config("pods = { masquerade_ipv4 = false, masquerade_ipv6 = true }"), &nodes());
        assert!(script.contains("ip6 daddr != { fd00::/48 } masq") && !script.contains("ipv4"), "{script}");
    }
}
