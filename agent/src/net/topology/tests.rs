//! Configs against a pretend kernel, which the tests of the address plan use too.

use billet_api::config::{Hardware, Mac, Source};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::super::model::{Address, AddressFlags};
use super::super::plan::{Given, Wanted};
use super::*;

pub fn network(body: &str) -> config::Network {
    Source::parse("f", format!("version = 1\n{body}").as_bytes()).unwrap().config().network.clone()
}

/// `ethN` has index N + 2, the MAC address 00:00:5e:00:53:0N and a cable.
pub fn port(number: u8) -> Link {
    let (name, mac) = (format!("eth{number}"), Mac([0, 0, 0x5e, 0, 0x53, number]));
    let hardware = Hardware {
        mac,
        pci: format!("06:00.{number}").parse().ok(),
        names: vec![name.clone()],
        driver: "ixgbe".into(),
    };
    Link { index: u32::from(number) + 2, name, mac, port: Some(hardware), carrier: true, mtu: 1500, ..Link::default() }
}

pub fn machine(ports: &[u8]) -> Observed {
    Observed { links: ports.iter().copied().map(port).collect(), ..Observed::default() }
}

/// What the kernel does with a change.
pub fn apply(kernel: &mut Observed, change: Change) {
    let link_at = |kernel: &Observed, index: u32| kernel.link(index).unwrap().clone();
    let edit = |kernel: &mut Observed, index: u32, edit: &dyn Fn(&mut Link)| {
        kernel.links.iter_mut().filter(|link| link.index == index).for_each(edit);
    };
    let without = |kernel: &mut Observed, gone: Address| {
        kernel.addresses.retain(|(a, _)| (a.link, a.net) != (gone.link, gone.net))
    };
    match change {
        Change::Create(name, shape) => {
            let index = kernel.links.iter().map(|link| link.index).max().unwrap_or(0).max(100) + 1;
            let mac = if let Shape::Vlan { parent, .. } = shape { link_at(kernel, parent).mac } else { Mac([2; 6]) };
            kernel.links.push(Link {
                index,
                name,
                mac,
                shape: Some(shape),
                carrier: true,
                mtu: 1500,
                ..Link::default()
            });
        }
        Change::Delete(index) => {
            kernel.links.retain(|link| {
                link.index != index && !matches!(link.shape, Some(Shape::Vlan { parent, .. }) if parent == index)
            });
            kernel
                .links
                .iter_mut()
                .filter(|link| link.master == Some(index))
                .for_each(|link| (link.master, link.mac) = (None, link.permanent_mac()));
        }
        Change::SetMaster(index, Some(master)) if matches!(link_at(kernel, master).shape, Some(Shape::Bond { .. })) => {
            assert!(!link_at(kernel, index).up, "a port must be down to join a bond");
            let mac = link_at(kernel, master).mac;
            edit(kernel, index, &|link| (link.master, link.mac, link.up) = (Some(master), mac, true));
        }
        Change::SetMaster(index, master) => {
            edit(kernel, index, &|link| (link.master, link.mac) = (master, link.permanent_mac()))
        }
        Change::SetMac(index, mac) => edit(kernel, index, &|link| link.mac = mac),
        Change::SetMtu(index, mtu) => edit(kernel, index, &|link| link.mtu = mtu),
        Change::SetUp(index, up) => edit(kernel, index, &|link| link.up = up),
        Change::PutAddress(address) => {
            without(kernel, address);
            kernel.addresses.push((address, AddressFlags::default()));
        }
        Change::RemoveAddress(address) => without(kernel, address),
        Change::AddRoute(route) => kernel.routes.push(route),
        Change::RemoveRoute(route) => kernel.routes.retain(|other| *other != route),
    }
}

/// Makes passes until one changes nothing.
fn converge(config: &config::Network, kernel: &mut Observed) -> Topology {
    for _ in 0..8 {
        let (topology, mut wanted) = (arrange(config, kernel), Wanted::default());
        for (index, settings) in &topology.addressed {
            wanted.add_link(kernel.link(*index).unwrap(), settings, &Given::default(), Default::default());
        }
        let changes = [topology.changes.clone(), wanted.changes(kernel)].concat();
        if changes.is_empty() {
            return topology;
        }
        changes.into_iter().for_each(|change| apply(kernel, change));
    }
    panic!("no end of changes for {config:?}");
}

fn named<'a>(kernel: &'a Observed, name: &str) -> &'a Link {
    kernel.links.iter().find(|link| link.name == name).unwrap()
}

fn addressed(topology: &Topology, kernel: &Observed) -> String {
    billet_api::text::list(topology.addressed.keys().map(|index| &kernel.link(*index).unwrap().name))
}

#[test]
fn a_bond_has_its_first_members_address_whichever_port_comes_first_and_when_that_one_goes() {
    for members in
        ["'00:00:5E:00:53:01', '00:00:5e:00:53:02'", "'06:00.1', '06:00.2'", "'eth1', 'eth2'", "{ driver = 'ixgbe' }"]
    {
        let (config, mut kernel) =
            (network(&format!("network.bonds.bond0 = {{ mode = '802.3ad', members = [{members}] }}")), machine(&[]));
        assert_eq!(addressed(&converge(&config, &mut kernel), &kernel), "");
        for number in [2, 1] {
            kernel.links.push(port(number));
            assert_eq!(addressed(&converge(&config, &mut kernel), &kernel), "bond0");
        }
        kernel.links.retain(|link| link.name != "eth1");
        converge(&config, &mut kernel);
        assert_eq!(named(&kernel, "bond0").mac, port(1).mac, "{members}");
    }
}

#[test]
fn a_selector_never_fits_the_bond_that_has_taken_a_ports_address() {
    let config = network(
        "network.bonds.bond0.members = ['00:00:5e:00:53:01', '00:00:5e:00:53:02']\nnetwork.vlans.v = { id = 11, parent = 'bond0' }",
    );
    let mut kernel = machine(&[0, 1, 2]);
    let topology = converge(&config, &mut kernel);
    assert_eq!(
        (addressed(&topology, &kernel), topology.members, topology.missing),
        ("eth0, bond0, v".into(), vec![3, 4], vec![])
    );
    assert_eq!([named(&kernel, "eth2").mac, named(&kernel, "v").mac], [port(1).mac; 2]);
}

#[test]
fn what_the_machine_lacks_is_named_and_its_other_ports_still_come_up() {
    let config = network(
        "network.links = [{ match.name = 'enp6s0f0' }]\nnetwork.bonds.b.members = ['eth0', 'eth9']\nnetwork.bridges.theirs = {}",
    );
    let mut kernel = machine(&[0, 1]);
    kernel.links.push(Link { index: 50, name: "theirs".into(), ..Link::default() });
    let topology = converge(&config, &mut kernel);
    let missing = [
        "network.bonds.b.members[1]: eth9 fits no free port",
        "network.bridges.theirs: other software has made a link of this name",
        "network.links[0].match: enp6s0f0 fits no port",
    ];
    assert_eq!((addressed(&topology, &kernel), topology.missing), ("eth1, b".into(), missing.map(String::from).into()));
}

#[test]
fn a_static_address_goes_to_one_port_and_follows_the_cable() {
    let (config, mut kernel) = (network("network.links = [{ addresses = ['192.0.2.5/24'] }]"), machine(&[0, 1]));
    for (cables, holder) in [([false, true], 3), ([true, true], 3), ([false, false], 3), ([true, false], 2)] {
        kernel.links.iter_mut().zip(cables).for_each(|(link, carrier)| link.carrier = carrier);
        converge(&config, &mut kernel);
        assert_eq!(kernel.addresses.iter().map(|(address, _)| address.link).collect::<Vec<u32>>(), [holder]);
    }
}

#[test]
fn the_loopback_takes_addresses_only_when_it_is_named() {
    for (name, links) in [("lo", "lo, eth0"), ("*", "eth0")] {
        let mut kernel = machine(&[0]);
        kernel.links.push(Link { index: 1, name: "lo".into(), ..Link::default() });
        let topology = converge(
            &network(&format!("network.links = [{{ match.name = '{name}', addresses = ['192.0.2.7/32'] }}]")),
            &mut kernel,
        );
        assert_eq!(addressed(&topology, &kernel), links);
    }
}

const CONFIGS: [&str; 7] = [
    "",
    "network.bonds.b.members = ['eth0', 'eth1']",
    "network.bonds.b = { members = ['eth2', 'eth1'], mode = '802.3ad', mtu = 9000 }\nnetwork.vlans.v = { id = 5, parent = 'b' }",
    "network.bonds.b.members = ['eth*']\nnetwork.vlans.v = { id = 6, parent = 'b' }\nnetwork.bridges.r.members = ['v']",
    "network.bridges.r.members = ['eth0', 'b']\nnetwork.bonds.b.members = ['eth2']\nnetwork.vlans.v = { id = 5, parent = 'r' }",
    "network.bridges.b.members = ['eth1']\nnetwork.vlans.v = { id = 5, parent = 'eth0', addresses = ['192.0.2.5/24'] }",
    "network.vlans.v = { id = 5, parent = 'eth1' }",
];

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_config_leads_to_the_same_links_whatever_came_before_and_spares_those_of_others(steps in prop::collection::vec(0..CONFIGS.len(), 1..6)) {
        let shape = |kernel: &Observed| {
            let describe = |link: &Link| (link.name.clone(), link.up, link.master.map(|master| kernel.link(master).unwrap().name.clone()));
            kernel.links.iter().filter(|link| link.is_managed()).map(describe).collect::<std::collections::BTreeSet<_>>()
        };
        let foreign = Link { index: 50, name: "cni0".into(), kind: Some("bridge".into()), ..Link::default() };
        let mut kernel = machine(&[0, 1, 2]);
        kernel.links.push(foreign.clone());
        for config in steps.into_iter().map(|step| network(CONFIGS[step])) {
            let mut fresh = machine(&[0, 1, 2]);
            converge(&config, &mut fresh);
            converge(&config, &mut kernel);
            prop_assert_eq!(shape(&kernel), shape(&fresh));
            prop_assert_eq!(kernel.link(50), Some(&foreign));
        }
    }
}

#[test]
fn a_reserved_port_is_used_only_if_it_is_named_and_one_below_another_port_never() {
    let mut kernel = machine(&[0, 1, 2]);
    (kernel.links[1].is_reserved, kernel.links[2].master) = (true, Some(2));
    for (config, used) in [("", &[2][..]), ("[[network.links]]\nmatch.name = 'eth*'", &[2, 3])] {
        assert_eq!(Vec::from_iter(arrange(&network(config), &kernel).addressed.into_keys()), used, "{config}");
    }
}
