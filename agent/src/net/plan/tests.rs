use billet_api::text;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::super::dhcp::{Held, Lease, LeaseRoute};
use super::super::model::AddressFlags;
use super::super::topology::tests::{apply, machine, network};
use super::*;

fn held(address: &str, routes: &[(&str, &str)], obtained: u64) -> Held {
    let routes = routes.iter().map(|(to, via)| LeaseRoute { to: to.parse().unwrap(), via: via.parse().ok() }).collect();
    let lease = Lease { address: address.parse().unwrap(), routes, mtu: Some(9000), ..Lease::example() };
    Held::new(lease, Duration::from_secs(obtained), Duration::ZERO)
}

fn usual(host: u8, obtained: u64) -> Held {
    held(&format!("192.0.2.{host}/24"), &[("0.0.0.0/0", "192.0.2.1")], obtained)
}

/// One pass over the first link.
fn step(kernel: &mut Observed, lease: Option<&Held>, now: u64) -> Vec<Change> {
    let mut wanted = Wanted::default();
    wanted.add_link(
        &kernel.links[0],
        &config::Link::default(),
        &Given { lease, ..Given::default() },
        Duration::from_secs(now),
    );
    let changes = wanted.changes(kernel);
    changes.iter().for_each(|change| apply(kernel, change.clone()));
    changes
}

#[test]
fn a_renewal_only_extends_the_lifetime() {
    let mut kernel = machine(&[0]);
    assert_eq!(step(&mut kernel, Some(&usual(5, 0)), 0).len(), 4);
    (kernel.addresses[0].0.valid, kernel.addresses[0].0.preferred) = (1800, 1800);
    assert_eq!(step(&mut kernel, Some(&usual(5, 0)), 1800), []);
    let renewal = step(&mut kernel, Some(&usual(5, 1800)), 1800);
    assert!(matches!(renewal[..], [Change::PutAddress(Address { valid: 3600, .. })]), "{renewal:?}");
}

#[test]
fn an_mtu_that_drops_the_carrier_is_set_once() {
    let mut kernel = machine(&[0]);
    assert!(step(&mut kernel, Some(&usual(5, 0)), 0).contains(&Change::SetMtu(2, 9000)));
    for carrier in [false, true] {
        kernel.links[0].carrier = carrier;
        assert_eq!(step(&mut kernel, Some(&usual(5, 0)), 1), []);
    }
    step(&mut kernel, None, 2);
    assert_eq!(kernel.links[0].mtu, 9000);
}

#[test]
fn the_address_comes_first_then_the_route_to_a_gateway_then_those_through_it() {
    let (mut kernel, routes) = (machine(&[0]), [("0.0.0.0/0", "198.51.100.1"), ("198.51.100.1/32", "")]);
    let changes = step(&mut kernel, Some(&held("203.0.113.2/32", &routes, 0)), 0);
    let steps = text::list(changes[2..].iter().map(|change| change.describe(&kernel)));
    assert_eq!(
        steps,
        "add 203.0.113.2/32 to eth0, add the route to 198.51.100.1/32 on eth0, add the route to 0.0.0.0/0 on eth0"
    );
    assert_eq!(
        text::list(billet_api::net::node_ip::choose(&Default::default(), &kernel.for_node_ip(), &[]).ips()),
        "203.0.113.2"
    );
}

#[test]
fn a_port_without_a_cable_gives_neither_the_route_nor_the_node_ip() {
    let (mut kernel, mut wanted) = (machine(&[0, 1]), Wanted::default());
    let fixed = network("network.links = [{ addresses = ['192.0.2.10/24'], gateways = ['192.0.2.1'], metric = 1027 }]")
        .links
        .remove(0);
    kernel.links[0].carrier = false;
    wanted.add_link(&kernel.links[0], &fixed, &Given::default(), Duration::ZERO);
    wanted.add_link(
        &kernel.links[1],
        &config::Link::default(),
        &Given { lease: Some(&usual(60, 0)), ..Given::default() },
        Duration::ZERO,
    );
    wanted.changes(&kernel).into_iter().for_each(|change| apply(&mut kernel, change));
    assert_eq!(kernel.routes.iter().map(|route| route.metric).collect::<Vec<u32>>(), [1027, 1027]);
    let choice = billet_api::net::node_ip::choose(&Default::default(), &kernel.for_node_ip(), &[]);
    assert_eq!(
        (text::list(choice.ips()), &*choice.picks[0].passed_over[0]),
        ("192.0.2.60".into(), "192.0.2.10 on eth0 has no carrier")
    );
}

#[test]
fn peers_are_routed_on_their_own_segment_and_kept_while_they_are_unknown() {
    let mut kernel = machine(&[0]);
    step(&mut kernel, Some(&usual(5, 0)), 0);
    kernel.routes = vec![Route {
        link: 2,
        to: "192.0.2.0/24".parse().unwrap(),
        via: None,
        metric: 0,
        source: None,
        owner: Owner::Other,
    }];
    let peers = [("10.244.1.0/24", "192.0.2.6"), ("10.244.2.0/24", "198.51.100.6"), ("192.0.2.0/25", "192.0.2.200")];
    let peers = peers.map(|(range, ip)| (range.parse().unwrap(), ip.parse().unwrap()));
    for (known, elsewhere, routed) in
        [(Some(&peers[..]), 2, "10.244.1.0/24"), (None, 0, "10.244.1.0/24"), (Some(&[]), 0, "")]
    {
        let mut wanted = Wanted { addresses: vec![kernel.addresses[0].0], ..Wanted::default() };
        assert_eq!(wanted.add_peers(known, &kernel), elsewhere);
        wanted.changes(&kernel).into_iter().for_each(|change| apply(&mut kernel, change));
        assert_eq!(text::list(kernel.routes[1..].iter().map(|route| route.to)), routed);
    }
}

#[test]
fn neighbours_are_called_from_the_node_ip_for_as_long_as_the_host_has_it() {
    let mut kernel = machine(&[0]);
    step(&mut kernel, Some(&usual(5, 0)), 0);
    let segment = |link: u32| Route {
        link,
        to: "192.0.2.0/24".parse().unwrap(),
        via: None,
        metric: 258,
        source: None,
        owner: Owner::Other,
    };
    kernel.routes = vec![segment(3), segment(2)];
    let [own, gone] = [5, 6].map(|last| IpAddr::from([192, 0, 2, last]));
    let expected = Route { metric: NEIGHBOUR_METRIC, source: Some(own), owner: Owner::Neighbours, ..segment(2) };
    for (node_ips, routes) in [(&[][..], &[][..]), (&[own], &[expected]), (&[], &[expected]), (&[gone], &[])] {
        let mut wanted = Wanted { addresses: vec![kernel.addresses[0].0], ..Wanted::default() };
        wanted.add_neighbours(node_ips, &kernel);
        wanted.changes(&kernel).into_iter().for_each(|change| apply(&mut kernel, change));
        assert_eq!(&kernel.routes[2..], routes);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn one_pass_converges_and_spares_what_others_made(leases in prop::collection::vec(prop::option::of(2..6_u8), 1..8)) {
        let mut kernel = machine(&[0]);
        let foreign = |net: &str| Address { link: 2, net: net.parse().unwrap(), origin: Origin::Foreign, valid: 9, preferred: 9 };
        let foreign = ["192.0.2.100/32", "2001:db8::5/64"].map(|net| (foreign(net), AddressFlags::default()));
        let route = Route { link: 2, to: "10.0.0.0/8".parse().unwrap(), via: None, metric: 0, source: None, owner: Owner::Other };
        (kernel.addresses, kernel.routes) = (foreign.into(), vec![route]);
        for lease in leases.into_iter().map(|host| host.map(|host| usual(host, 0))) {
            step(&mut kernel, lease.as_ref(), 0);
            prop_assert_eq!(step(&mut kernel, lease.as_ref(), 0), []);
            prop_assert_eq!((&kernel.addresses[..2], kernel.routes[0]), (&foreign[..], route));
            prop_assert_eq!(kernel.addresses.len(), 2 + usize::from(lease.is_some()));
        }
    }
}
