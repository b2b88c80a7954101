//! The choice of node IPs, case by case.

use std::net::IpAddr;
use std::time::Duration;

use billet_api::config::{Config, Source};
use billet_api::ip::{Family, Role};
use billet_api::net::node_ip::{self, Address, Awaited, Choice, Network, Origin, PATIENCE, Route, SHORT_PATIENCE};
use billet_api::text;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const DUAL: &str = "cluster.service_cidrs = ['10.96.0.0/12', 'fd00:10:96::/108']";
const V4: &str = "node.ip_families = 'ipv4'";
const V6: &str = "node.ip_families = 'ipv6'";

fn config(body: &str) -> Config {
    Source::parse("f", format!("version = 1\n{body}").as_bytes()).unwrap().config().clone()
}

/// Reads items such as `eth0 192.0.2.5/24 dhcp` and `route eth0 0.0.0.0/0 100`, with commas between them.
fn network(items: &str) -> Network {
    let mut network = Network::default();
    for words in items.split(',').map(|item| item.split_whitespace().collect::<Vec<_>>()) {
        match words[..] {
            [] => {}
            ["route", link, to, metric, ref via @ ..] => {
                let (to, metric, via) =
                    (to.parse().unwrap(), metric.parse().unwrap(), via.first().map(|ip| ip.parse().unwrap()));
                network.routes.push(Route { link: link.into(), to, metric, via, source: None });
            }
            ["await", link, what, ref rest @ ..] => {
                let family = if what == "dhcp" { Family::V4 } else { Family::V6 };
                let origin = if what == "slaac" { Origin::Slaac } else { Origin::Dhcp };
                network.awaited.push(Awaited { link: link.into(), family, origin, carrier: rest.is_empty() });
            }
            _ => {
                let has = |word: &str| words.contains(&word);
                let origins = [("dhcp", Origin::Dhcp), ("slaac", Origin::Slaac), ("foreign", Origin::Foreign)];
                network.addresses.push(Address {
                    link: words[0].into(),
                    net: words[1].parse().unwrap(),
                    role: Role::of(words[0], has("wireguard").then_some("wireguard")),
                    carrier: !has("unplugged"),
                    origin: origins
                        .into_iter()
                        .find(|(word, _)| has(word))
                        .map_or(Origin::Static, |(_, origin)| origin),
                    tentative: has("tentative"),
                    deprecated: has("deprecated"),
                    temporary: has("temporary"),
                });
            }
        }
    }
    network
}

fn choose(body: &str, items: &str, previous: &str) -> Choice {
    let previous: Vec<IpAddr> = previous.split_whitespace().map(|ip| ip.parse().unwrap()).collect();
    node_ip::choose(&config(body), &network(items), &previous)
}

#[test]
fn the_right_addresses_are_chosen() {
    let both = "eth0 192.0.2.5/24, eth0 2001:db8::5/64";
    let two_links = "eth0 192.0.2.5/24, eth1 10.0.1.2/24";
    for (body, items, previous, chosen) in [
        ("", both, "", "192.0.2.5, 2001:db8::5"),
        ("node.ip_families = 'ipv6-primary'", both, "", "2001:db8::5, 192.0.2.5"),
        ("node.ip_families = 'ipv6'", both, "", "2001:db8::5"),
        ("cluster.service_cidrs = ['fd00:10:96::/108', '10.96.0.0/12']", both, "", "2001:db8::5, 192.0.2.5"),
        ("cluster.service_cidrs = ['10.96.0.0/12']", both, "", "192.0.2.5"),
        // The order of the rules.
        ("", &format!("{two_links}, route eth0 0.0.0.0/0 200, route eth1 0.0.0.0/0 100"), "", "10.0.1.2"),
        ("node.ip_subnets = ['10.0.0.0/8']", &format!("{two_links}, route eth0 0.0.0.0/0 1"), "", "10.0.1.2"),
        ("node.ip_subnets = ['!192.0.2.0/24']", &format!("{two_links}, route eth0 0.0.0.0/0 1"), "", "10.0.1.2"),
        ("node.ips = ['10.0.1.2']\nnode.ip_subnets = ['192.0.2.0/24']", two_links, "192.0.2.5", "10.0.1.2"),
        ("enrol.servers = ['https://192.0.2.1']", &format!("{two_links}, route eth0 192.0.2.0/24 0"), "", "192.0.2.5"),
        ("node.ip_subnets = ['192.0.2.0/24']", both, "", "192.0.2.5, 2001:db8::5"),
        // A floating address is never taken, even inside the subnet; a /32 or /128 of our own is.
        ("node.ip_subnets = ['10.0.0.0/16']", "eth1 10.0.1.1/32 foreign, eth1 10.0.1.2/24 dhcp", "", "10.0.1.2"),
        ("", "eth0 fd00:1::5/64 slaac, eth0 fd00:1::f14c/128 dhcp", "", "fd00:1::f14c"),
        ("", "lo 127.0.0.1/8, lo 192.0.2.7/32, eth0 fe80::1/64, route eth0 0.0.0.0/0 1", "", "192.0.2.7"),
        ("", "lo 192.0.2.7/32, eth0 10.0.1.2/24, vlan1 fe80::1/64, route vlan1 0.0.0.0/0 1", "", "192.0.2.7"),
        ("", "lo 192.0.2.7/32, eth0 10.0.1.2/24", "", "10.0.1.2"),
        // Of several subnets on a link, the gateway's; of several selected, the first that the operator wrote.
        ("", "eth0 10.0.1.2/24, eth0 192.0.2.5/24 dhcp, route eth0 0.0.0.0/0 1 192.0.2.1", "", "192.0.2.5"),
        ("node.ip_subnets = ['192.0.2.0/24', '10.0.0.0/8']", two_links, "", "192.0.2.5"),
        // A prefix that the provider changes does not touch the address that is named, or the static one.
        ("node.ips = ['fd00:1::230']", "eth0 2001:db8:a::230/64 slaac, eth0 fd00:1::230/64 slaac", "", "fd00:1::230"),
        ("", "eth0 2001:db8:b::230/64 slaac, eth0 fd00:1::230/64", "", "fd00:1::230"),
        // Where only one family has a default route, the other follows it.
        (V6, "eth0 fd00:a::5/64, eth1 fd00:9::5/64, route eth0 0.0.0.0/0 1", "", "fd00:a::5"),
        // A port without a cable is not chosen, but a pulled cable changes nothing.
        ("", "eth0 192.0.2.5/24 unplugged, eth1 10.0.1.2/24", "", "10.0.1.2"),
        ("", "eth0 192.0.2.5/24 unplugged, eth1 10.0.1.2/24", "192.0.2.5", "192.0.2.5"),
        // Overlays count only when named.
        (
            "",
            "eth0 192.0.2.5/24, mesh fd00:77::10/64 wireguard, fan-252 252.6.0.1/8, route fan-252 0.0.0.0/0 0",
            "",
            "192.0.2.5",
        ),
        (
            "node.ips = ['fd00:77::10']",
            "eth0 192.0.2.5/24, mesh fd00:77::10/64 wireguard foreign",
            "",
            "192.0.2.5, fd00:77::10",
        ),
        (
            "cluster.pod_cidrs = ['10.244.0.0/16', '::/0']",
            &format!("br0 10.244.0.1/24, {both}"),
            "",
            "192.0.2.5, 2001:db8::5",
        ),
        ("", "eth0 2001:db8::1/64 temporary, eth0 2001:db8::2/64 deprecated, eth0 2001:db8::3/64", "", "2001:db8::3"),
        // A choice is kept while it is valid, and no longer.
        ("", &format!("{two_links}, route eth1 0.0.0.0/0 1"), "192.0.2.5", "192.0.2.5"),
        ("node.ip_subnets = ['10.0.0.0/8']", two_links, "192.0.2.5", "10.0.1.2"),
        ("", "eth0 2001:db8::2/64 deprecated, eth0 2001:db8::3/64", "2001:db8::2", "2001:db8::3"),
        (DUAL, both, "192.0.2.5", "192.0.2.5, 2001:db8::5"),
    ] {
        assert_eq!(text::list(choose(body, items, previous).ips()), chosen, "{body} / {items}");
    }
}

#[test]
fn a_missing_address_comes_with_its_cause() {
    for (body, items, reason) in [
        ("", "", "no IPv4 address: no link has one yet"),
        ("", "docker0 172.17.0.1/16", "172.17.0.1 on docker0 belongs to an overlay, tunnel or container link"),
        (
            "",
            "eth0 192.0.2.5/24, eth1 10.0.1.2/24",
            "no route tells which of 10.0.1.2 on eth1, 192.0.2.5 on eth0 to use",
        ),
        ("node.ips = ['192.0.2.9']", "eth0 192.0.2.5/24", "node.ips names 192.0.2.9, which no link has yet"),
        ("node.ip_subnets = ['10.0.0.0/8']", "eth0 192.0.2.5/24", "192.0.2.5 on eth0 is outside node.ip_subnets"),
        ("node.ip_families = 'ipv6'", "eth0 2001:db8::5/64 tentative", "has not passed duplicate detection"),
    ] {
        let choice = choose(body, items, "");
        assert!(choice.ips().is_empty() && choice.picks[0].reason.contains(reason), "{choice:?}");
    }
}

#[test]
fn kubelet_waits_for_what_should_come_but_only_its_primary_family_for_ever() {
    let (v4, v6) = ("eth0 192.0.2.5/24", "eth0 2001:db8::5/64");
    for (body, items, previous, patience) in [
        (DUAL, &*format!("{v4}, {v6}"), "", Some(Duration::ZERO)),
        (DUAL, v4, "", Some(PATIENCE)),
        (DUAL, v6, "", None),
        ("", v6, "", Some(SHORT_PATIENCE)),
        ("", "", "", None),
        ("node.ips = ['2001:db8::5']", v4, "", Some(PATIENCE)),
        ("node.ip_families = 'ipv6-primary'", v4, "", None),
        ("node.ip_subnets = ['10.0.0.0/8']", &format!("{v4}, {v6}"), "", None),
        // Whatever answers first must not win for that reason alone.
        (V6, "eth0 fd00:1::5/64 slaac, await eth0 dhcp6", "", Some(PATIENCE)),
        (V6, "eth0 fd00:1::5/64 slaac, await eth0 dhcp6", "fd00:1::5", Some(Duration::ZERO)),
        (V6, "eth1 fd00:9::5/64, await eth0 slaac", "", Some(PATIENCE)),
        (V4, "eth1 10.9.0.5/24, await eth0 dhcp unplugged", "", Some(PATIENCE)),
        (V4, "eth1 10.9.0.5/24, route eth1 0.0.0.0/0 9, await eth0 dhcp", "", Some(SHORT_PATIENCE)),
        (V4, "eth1 10.9.0.5/24, route eth1 0.0.0.0/0 9, await eth0 dhcp unplugged", "", Some(Duration::ZERO)),
        ("node.ip_families = 'ipv4'", v4, "192.0.2.9", Some(PATIENCE)),
        ("node.ip_families = 'ipv4'", v4, "192.0.2.5 2001:db8::5", Some(Duration::ZERO)),
    ] {
        assert_eq!(choose(body, items, previous).patience(), patience, "{body} / {items}");
    }
}

#[test]
fn a_node_without_a_default_route_has_its_address_and_a_warning() {
    for (body, items, warning) in [
        (
            V6,
            "eth0 2001:db8::5/64, route eth0 2001:db8::/64 1",
            "no IPv6 default route, so networks without a route of their own are not reachable",
        ),
        (
            DUAL,
            "eth0 192.168.50.10/24, route eth0 10.5.1.0/24 1",
            "needs a route that covers the service range 10.96.0.0/12",
        ),
    ] {
        let choice = choose(body, items, "");
        assert!(choice.ips().len() == 1 && choice.warnings.concat().contains(warning), "{choice:?}");
    }
    assert!(
        !choose(DUAL, "eth0 192.0.2.5/24, route eth0 10.0.0.0/8 1", "").warnings.concat().contains("service range")
    );
    assert_eq!(choose(V4, "eth0 192.0.2.5/24, route eth0 0.0.0.0/0 1", "").warnings, [] as [&str; 0]);
}

#[test]
fn kubelet_always_gets_a_node_ip_and_a_cloud_provider_only_if_one_is_declared() {
    const EXTERNAL: &str = "--cloud-provider=external --node-ip=";
    for (cloud, body, flags) in [
        (false, "", "--node-ip=192.0.2.5,2001:db8::5".into()),
        (true, "", format!("{EXTERNAL}0.0.0.0")),
        (true, V4, format!("{EXTERNAL}0.0.0.0")),
        (true, V6, format!("{EXTERNAL}::")),
        (true, "node.ip_families = 'ipv6-primary'", format!("{EXTERNAL}::")),
        (true, "cluster.service_cidrs = ['fd00:10:96::/108', '10.96.0.0/12']", format!("{EXTERNAL}::")),
        (true, "node.ip_subnets = ['192.0.2.0/24']", format!("{EXTERNAL}192.0.2.5")),
        (true, "node.ips = ['2001:db8::5']", format!("{EXTERNAL}192.0.2.5,2001:db8::5")),
    ] {
        let body = format!("cluster.cloud_controller = {cloud}\n{body}");
        let ips = choose(&body, "eth0 192.0.2.5/24, eth0 2001:db8::5/64", "").ips();
        assert_eq!(node_ip::kubelet_flags(&config(&body), &ips).join(" "), flags);
    }
}

fn item() -> impl Strategy<Value = String> {
    prop_oneof![
        3 => "(eth0|eth1|cni0) (192\\.0\\.2\\.[1-9]/24|10\\.96\\.0\\.[1-9]/32|2001:db8::[1-9]/64|fe80::1/64) (dhcp|slaac|foreign|tentative|)",
        1 => "route (eth0|eth1|cni0) (0\\.0\\.0\\.0/0|::/0) [1-3]",
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, ..ProptestConfig::default() })]

    #[test]
    fn the_choice_is_fit_ignores_order_and_outlasts_additions(
        mut items in prop::collection::vec(item(), 0..10),
        additions in prop::collection::vec(item(), 0..4),
    ) {
        let choice = choose(DUAL, &items.join(","), "");
        let all = network(&items.join(",")).addresses;
        for ip in choice.ips() {
            let is_fit = |a: &Address| a.ip() == ip && a.link != "cni0" && a.origin != Origin::Foreign && !a.tentative;
            prop_assert!(all.iter().any(is_fit) && !ip.to_string().starts_with("10.96") && !ip.to_string().starts_with("fe80"));
        }
        items.reverse();
        prop_assert_eq!(choose(DUAL, &items.join(","), "").ips(), choice.ips());
        let previous = text::list(choice.ips()).replace(',', "");
        let later = choose(DUAL, &[items, additions].concat().join(","), &previous).ips();
        prop_assert!(choice.ips().iter().all(|ip| later.contains(ip)));
    }
}
