//! Declared links: in a file, on the kernel's command line, and in HostConfigs.

use billet_api::config::{Config, Source, host_config};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn source(body: &str) -> Source {
    Source::parse_part("f", format!("version = 1\n{body}").as_bytes()).unwrap()
}

fn parse(body: &str) -> Result<Config, String> {
    Source::parse("f", format!("version = 1\n{body}").as_bytes())
        .map(|source| source.config().clone())
        .map_err(|error| error.to_string())
}

#[test]
fn each_contradiction_is_refused_with_its_line_and_cause() {
    let bond = "[network.bonds.b]\nmembers = ['eth0', 'eth1']\n";
    for (body, error) in [
        ("[network.bonds.b]\nmtu = 9000", "f:2: network.bonds.b: `members` is missing"),
        ("[network.vlans.v]\nparent = 'eth0'", "f:2: network.vlans.v: `id` is missing"),
        (
            "[network.vlans.'eth0.5']\nparent = 'eth0'\nid = 4095",
            "f:4: network.vlans.eth0.5.id: must be from 1 to 4094",
        ),
        ("[network.vlans.'enx00005e005301.11']", "has 18 bytes, and the kernel's limit for a link's name is 15"),
        ("[network.bonds.eth0]", "the kernel uses the name eth0 itself"),
        ("[network.bonds.'../x']", "is no name for a link"),
        ("[network.bridges.cni0]", "f:2: network.bridges.cni0: this name is that of a container bridge"),
        (&format!("{bond}mode = 'lacp'"), "f:4: network.bonds.b.mode: unknown value `lacp`"),
        (&format!("{bond}lacp_rate = 'fast'"), "f:4: network.bonds.b.lacp_rate: needs mode = \"802.3ad\""),
        (&format!("{bond}id = 5"), "f:4: network.bonds.b.id: this key belongs in network.vlans.NAME"),
        (
            &format!("{bond}[network.bridges.r]\nmembers = ['eth1']"),
            "f:5: network.bridges.r.members[0]: eth1 is already a member of b",
        ),
        (&format!("{bond}[network.bridges.b]"), "f:4: network.bridges.b: network.bonds.b has this name too"),
        (
            &format!("{bond}[network.bonds.c]\nmembers = ['b']"),
            "f:5: network.bonds.c.members[0]: a bond's members are ports",
        ),
        (
            &format!("{bond}[network.vlans.v]\nid = 5\nparent = 'eth0'"),
            "f:6: network.vlans.v.parent: eth0 is a member of b; put the VLAN on b",
        ),
        (
            &format!("{bond}[network.vlans.v]\nid = 5\nparent = 'b'\nmtu = 9000"),
            "f:7: network.vlans.v.mtu: 9000 is above the 1500 of",
        ),
        (
            &format!("{bond}[[network.links]]\nmatch.name = 'eth1'\ndhcp4 = true"),
            "f:6: network.links[0].dhcp4: network.bonds.b.members[1] makes",
        ),
        ("network.bonds.b.members = ['b']", "a link cannot be built on itself"),
        (
            "network.bonds.b.members = ['00:00:5e:00:53']",
            "members[0]: \"00:00:5e:00:53\" is no MAC address and no PCI path",
        ),
        (
            "network.vlans.v = { id = 5, parent = 'r' }\nnetwork.bridges.r.members = ['v']",
            "f:2: network.vlans.v.parent: r is itself built on v",
        ),
        (
            "[network.vlans]\na = { id = 5, parent = 'eth0' }\nb = { id = 5, parent = 'eth0' }",
            "f:4: network.vlans.b.id: network.vlans.a has this id",
        ),
        ("[network.links]\nmtu = 9000", "write [[network.links]] with two brackets"),
        (
            "[[network.links]]\n[[network.links]]\nmatch.name = 'eth1'",
            "f:4: network.links[1].match: this would never apply",
        ),
        ("[network.links.a]\nmatch.pci = '06:20.0'", "f:3: network.links.a.match.pci: \"06:20.0\" is not a PCI path"),
        (
            "[network.links]\na.addresses = ['192.0.2.5/24']\nb.addresses = ['192.0.2.5/25']",
            "f:4: network.links.b.addresses[0]: network.links.a already",
        ),
        (
            "[[network.links]]\naddresses = ['192.0.2.5/24']\ngateways = ['192.0.2.5']",
            "f:4: network.links[0].gateways[0]: 192.0.2.5 is the link's own",
        ),
        (
            "[[network.links]]\ngateways = ['192.0.2.1', '192.0.2.2']",
            "gateways[1]: the link already has a route to 0.0.0.0/0",
        ),
        (
            "[[network.links]]\ndhcp4 = false\ngateways = ['192.0.2.1']",
            "f:4: network.links[0].gateways[0]: the link has no IPv4 address",
        ),
        (
            "[[network.links]]\naddresses = ['2001:db8::5/64']\nmtu = 1000",
            "f:4: network.links[0].mtu: IPv6 needs at least 1280",
        ),
        (
            "cluster.pod_cidrs = ['10.244.0.0/16']\nnetwork.links = [{ addresses = ['10.244.0.5/24'] }]",
            "lies in the pod or service range",
        ),
        (
            "[node]\nips = ['10.0.9.5']\nip_subnets = ['!10.0.9.0/24']",
            "f:3: node.ips[0]: 10.0.9.5 is excluded by !10.0.9.0/24",
        ),
        ("node.ip_subnets = ['10.0.9.0/24', '!10.0.0.0/8']", "node.ip_subnets[0]: all of 10.0.9.0/24 is excluded"),
        (
            "[node]\nip_families = 'ipv6'\nip_subnets = ['10.0.0.0/8']",
            "f:4: node.ip_subnets: none of these is of a family",
        ),
        (
            "cluster.service_cidrs = ['10.96.0.0/12']\nnode.ip_families = 'ipv6'",
            "f:3: node.ip_families: cluster.service_cidrs has no range",
        ),
        ("[network.hosts]\n'a.test' = []", "f:3: network.hosts.a.test: give at least one address"),
        ("proxy.url = 'http://u:p@proxy.test'", "f:2: proxy.url: an address must not hold a user name or password"),
        ("proxy.bypass = ['a,b']", "f:2: proxy.bypass[0]: \"a,b\" holds ','"),
    ] {
        let found = parse(body).unwrap_err();
        assert!(found.contains(error), "{found}");
    }
}

const WORDS: [(&str, &str); 10] = [
    ("ip=dhcp ip=off quiet -- ip=nonsense", ""),
    (
        "ip=eth0:dhcp:9000 ip=eth0:dhcp6",
        "network.links = [{ match.name = 'eth0', dhcp4 = true, dhcp6 = true, mtu = 9000 }]",
    ),
    (
        "ip=192.0.2.5::192.0.2.1:255.255.255.0:Edge_1:eno1:none:192.0.2.53::192.0.2.123 nameserver=[2001:db8::53]",
        "node.name = 'edge-1'\ntime.servers = ['192.0.2.123']\nnetwork.dns = ['192.0.2.53', '2001:db8::53']\n\
         network.links = [{ match.name = 'eno1', dhcp4 = false, addresses = ['192.0.2.5/24'], gateways = ['192.0.2.1'] }]",
    ),
    (
        "ip=[2001:db8::5]::[fe80::1]:64:::off ip=10.0.0.5 BOOTIF=01-00-00-5E-00-53-01",
        "network.links = [{ match.mac = '00:00:5e:00:53:01', dhcp4 = false, addresses = ['2001:db8::5/64', '10.0.0.5/8'], gateways = ['fe80::1'] }]",
    ),
    (
        "ip=:::::eth1:dhcp ip=eth0:off",
        "network.links = [{ match.name = 'eth1', dhcp4 = true }, { match.name = 'eth0', dhcp4 = false, slaac = false }]",
    ),
    (
        "ip=bond0.10:dhcp vlan=bond0.10:bond0 bond=bond0:a,eth1:mode=4,miimon=100,xmit_hash_policy=layer3+4:9000 ifname=a:00:00:5e:00:53:01",
        "network.bonds.bond0 = { members = ['00:00:5e:00:53:01', 'eth1'], mode = '802.3ad', hash = 'layer3+4', mtu = 9000 }\n\
         network.vlans.'bond0.10' = { id = 10, parent = 'bond0', dhcp4 = true }",
    ),
    (
        "bond=bond0 bridge=br0:bond0",
        "network.bonds.bond0.members = ['eth0', 'eth1']\nnetwork.bridges.br0.members = ['bond0']",
    ),
    (
        "billet.network.links.a.match.pci=03:00.1 billet.network.links.a.addresses=192.0.2.5/24 billet.network.links.a.mtu=1400",
        "network.links.a = { match.pci = '0000:03:00.1', addresses = ['192.0.2.5/24'], mtu = 1400 }",
    ),
    (
        "vlan=eth0.7:eth0 billet.network.vlans.eth0.7.routes=[{to='10.0.0.0/8'}] billet.network.bonds.b.members=eth1,eth2 billet.network.bonds.b.mode=802.3ad",
        "network.vlans.'eth0.7' = { id = 7, parent = 'eth0', routes = [{ to = '10.0.0.0/8' }] }\n\
         network.bonds.b = { members = ['eth1', 'eth2'], mode = '802.3ad' }",
    ),
    (
        "billet.network.hosts.a.test=192.0.2.1 \"billet.registries.images.test.mirrors=https://m.test\" billet.network.search=",
        "network = { hosts.'a.test' = ['192.0.2.1'], search = [] }\nregistries.'images.test'.mirrors = ['https://m.test']",
    ),
];

#[test]
fn kernel_arguments_say_what_a_file_would() {
    for (line, body) in WORDS {
        let source = Source::from_kernel_arguments(line).unwrap();
        assert_eq!(Config { version: 1, ..source.config().clone() }, parse(body).unwrap(), "{line}");
        assert_eq!(Source::parse("f", source.to_text().as_bytes()).unwrap().config(), &parse(body).unwrap());
    }
    for (line, cause) in [
        ("ip=eth0:dhpc", "ip=eth0:dhpc: expected [DEVICE:]METHOD"),
        ("ip=2001:db8::5", "with IPv6 in brackets"),
        ("ip=192.0.2.5:::255.0.255.0", "is no mask"),
        ("ip=:::::eth0:ibft", "unknown method \"ibft\""),
        ("ip=eth0:dhcp:1500:00:00:5e:00:53:01", "a MAC address cannot be set here"),
        ("vlan=storage:eth0", "with the id at the end of NAME"),
        ("vlan=enx00005e005301.11:enx00005e005301", "limit for a link's name is 15"),
        ("bond=b:eth0:mode=balance-rr", "unknown value `balance-rr`"),
        ("bond=b:eth0:arp_interval=100", "the option arp_interval=100 is not supported"),
    ] {
        let found = Source::from_kernel_arguments(line).unwrap_err().to_string();
        assert!(found.contains(cause), "{found}");
    }
}

#[test]
fn a_later_source_can_give_a_declared_link_its_address_and_each_value_knows_its_source() {
    let site = source("network.dns = ['192.0.2.53']\nnetwork.vlans.v = { id = 5, parent = 'eth0', mtu = 1400 }");
    let own = source("network.dns = []\n\nnetwork.vlans.v.addresses = ['192.0.2.5/24']");
    let sources = [("site", &site), ("own", &own)];
    assert_eq!(Source::stack(&sources).unwrap().config().network.declared()[0].link.addresses.len(), 1);
    let settings = Source::settings(&sources)
        .into_iter()
        .map(|setting| format!("{} {}", setting.key.replace("network.", ""), setting.source));
    assert_eq!(
        billet_api::text::list(settings),
        "dns own, vlans.v.addresses own, vlans.v.id site, vlans.v.mtu site, vlans.v.parent site"
    );
    assert_eq!(Source::stack(&sources[1..]).unwrap_err().to_string(), "own:4: network.vlans.v: `id` is missing");
    let ranges = source("cluster.pod_cidrs = ['192.0.2.0/24']");
    assert!(
        Source::stack(&[sources[0], sources[1], ("ranges", &ranges)])
            .unwrap_err()
            .to_string()
            .starts_with("ranges: network.vlans.v.addresses[0]")
    );
}

#[test]
fn a_mistake_in_a_manifest_is_found_on_its_own_line() {
    let object = |name: &str, scope: &str, body: &str| {
        format!(
            "---\napiVersion: billet.dev/v1\nkind: HostConfig\nmetadata: {{name: {name}, namespace: kops-system}}\n\
             spec:\n  {scope}\n  config: |\n    version = 1\n    {body}\n"
        )
    };
    let address = "network.links.a.addresses = ['192.0.2.5/24']";
    let first = object("site", "secrets: [logins]", "node.ip_families = 'ipv4'") + &object("a", "host: a", address);
    assert_eq!(host_config::check_manifest("f", &first), Ok(()));
    for (last, error) in [
        (object("b", "host: b", "node.ipz = []"), "f:27: node.ipz: unknown key"),
        (
            object("b", "host: b", address),
            "f:27: network.links.a.addresses[0]: the host a has 192.0.2.5 too, in HostConfig b (host b)",
        ),
        (object("b", "instanceGroup: g", "node.ips = ['2001:db8::5']"), "f:27: node.ips[0]: node.ip_families"),
        (object("b", "host: b", "node.name = 'c'"), "f:27: node.name: an approved host has the name of its Host"),
        (object("b", "hots: b", ""), "f: spec.hots: unknown key `hots`; did you mean `host`?"),
    ] {
        let found = host_config::check_manifest("f", &format!("{first}{last}")).unwrap_err().to_string();
        assert!(found.contains(error), "{found}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 3000, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_command_line_gives_one_plain_line_or_a_config(
        (line, _) in prop::sample::select(&WORDS[..]),
        edits in prop::collection::vec((any::<prop::sample::Index>(), "[]:.,= \"\\[a0é\u{1b}]?"), 1..4),
    ) {
        let mut characters: Vec<String> = line.chars().map(String::from).collect();
        edits.into_iter().for_each(|(place, text)| *place.get_mut(&mut characters) = text);
        if let Err(error) = Source::from_kernel_arguments(&characters.concat()) {
            prop_assert!(!error.to_string().contains(char::is_control));
        }
    }
}
