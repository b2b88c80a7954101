//! Router discovery against pretend routers, in pretend time.

use billet_api::text;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const MAC: Mac = Mac([0, 0, 0x5e, 0, 0x53, 1]);

fn at(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn router(number: u16) -> Ipv6Addr {
    Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, number)
}

fn advertisement(flags: u8, lifetime: u16, options: &[Vec<u8>]) -> Vec<u8> {
    [&[134, 0, 0, 0, 64, flags][..], &lifetime.to_be_bytes(), &[0; 8], &options.concat()].concat()
}

fn prefix(net: &str, flags: u8, valid: u32, preferred: u32) -> Vec<u8> {
    let net: Ipv6Net = net.parse().unwrap();
    [
        &[3, 4, net.prefix_len(), flags][..],
        &valid.to_be_bytes(),
        &preferred.to_be_bytes(),
        &[0; 4],
        &net.addr().octets(),
    ]
    .concat()
}

fn route(net: &str, flags: u8, lifetime: u32) -> Vec<u8> {
    let net: Ipv6Net = net.parse().unwrap();
    [&[24, 3, net.prefix_len(), flags][..], &lifetime.to_be_bytes(), &net.addr().octets()].concat()
}

fn rdnss(server: &str, lifetime: u32) -> Vec<u8> {
    [&[25, 3, 0, 0][..], &lifetime.to_be_bytes(), &server.parse::<Ipv6Addr>().unwrap().octets()].concat()
}

fn dnssl() -> Vec<u8> {
    b"\x1f\x02\0\0\0\0\0\x64\x03lab\0\0\0\0".into()
}

fn hear(learnt: &mut Learnt, from: u16, packet: &[u8], now: u64) {
    learnt.hear(&packet::parse(packet, router(from)).unwrap(), at(now));
}

fn routes(learnt: &Learnt) -> String {
    text::list(learnt.routes().map(|(to, via, penalty)| format!("{to} {} {penalty}", text::list(via))))
}

fn addresses(learnt: &Learnt) -> String {
    text::list(
        learnt
            .addresses(MAC)
            .map(|(net, valid, preferred)| format!("{net} {} {}", valid.as_secs(), preferred.as_secs())),
    )
}

#[test]
fn an_ipv6_only_link_gets_an_address_a_gateway_and_only_the_advertised_resolver() {
    let mut learnt = Learnt::default();
    hear(
        &mut learnt,
        1,
        &advertisement(0, 1800, &[prefix("2001:db8:1::/64", 0xc0, 600, 300), rdnss("2001:db8:1::53", 600)]),
        0,
    );
    assert_eq!(addresses(&learnt), "2001:db8:1:0:200:5eff:fe00:5301/64 600 300");
    assert_eq!(routes(&learnt), "::/0 fe80::1 1000, 2001:db8:1::/64  0");
    assert_eq!((learnt.resolver().to_string(), learnt.managed), ("nameserver 2001:db8:1::53\n".into(), false));
}

#[test]
fn a_router_that_is_no_gateway_keeps_its_specific_routes_for_their_own_lifetime() {
    let mut learnt = Learnt::default();
    hear(&mut learnt, 1, &advertisement(0x80, 9000, &[]), 0);
    hear(&mut learnt, 2, &advertisement(0, 0, &[route("fd00:5::/64", 0, 1800)]), 0);
    hear(&mut learnt, 2, &advertisement(0, 0, &[]), 1799);
    assert_eq!((routes(&learnt), learnt.managed), ("::/0 fe80::1 1000, fd00:5::/64 fe80::2 1000".into(), true));
    learnt.expire(at(1800));
    assert_eq!(routes(&learnt), "::/0 fe80::1 1000");
}

#[test]
fn gateways_rank_by_preference_and_then_by_who_was_first() {
    let mut learnt = Learnt::default();
    for (from, flags) in [(1, 0x18), (2, 0), (3, 0), (4, 0x08)] {
        hear(&mut learnt, from, &advertisement(flags, 600, &[]), 0);
    }
    assert_eq!(routes(&learnt), "::/0 fe80::1 2000, ::/0 fe80::2 1000, ::/0 fe80::3 1100, ::/0 fe80::4 0");
}

#[test]
fn resolvers_last_their_own_lifetime_and_zero_withdraws_them() {
    let mut learnt = Learnt::default();
    hear(&mut learnt, 1, &advertisement(0, 0, &[rdnss("2001:db8::1", 50), rdnss("2001:db8::2", 600), dnssl()]), 0);
    assert_eq!(learnt.resolver().to_string(), "nameserver 2001:db8::1\nnameserver 2001:db8::2\nsearch lab\n");
    assert_eq!(learnt.deadline(false), Some(at(50)));
    hear(&mut learnt, 1, &advertisement(0, 0, &[rdnss("2001:db8::2", 0)]), 10);
    assert_eq!(learnt.resolver().to_string(), "nameserver 2001:db8::1\nsearch lab\n");
    learnt.expire(at(100));
    assert_eq!(learnt.resolver().to_string(), "");
}

#[test]
fn an_address_can_be_deprecated_at_once_but_not_taken_away_within_two_hours() {
    for (first, second, valid) in [(86_400, 0, 7210), (600, 0, 600), (600, 5000, 5010), (86_400, 8000, 8010)] {
        let mut learnt = Learnt::default();
        hear(&mut learnt, 1, &advertisement(0, 0, &[prefix("2001:db8::/64", 0x40, first, first)]), 0);
        hear(&mut learnt, 1, &advertisement(0, 0, &[prefix("2001:db8::/64", 0x40, second, 0)]), 10);
        assert_eq!(addresses(&learnt), format!("2001:db8::200:5eff:fe00:5301/64 {valid} 10"));
    }
}

#[test]
fn the_host_asks_by_itself_until_it_has_a_gateway_and_again_when_it_loses_it() {
    let (mut learnt, mut asked) = (Learnt::default(), Vec::new());
    for now in 0..1000 {
        learnt.expire(at(now));
        asked.extend(learnt.solicit(at(now)).then_some(now));
        // A neighbour that only announces its pods is no answer.
        hear(&mut learnt, 2, &packet::announcement(MAC, "fd00::/64".parse().unwrap(), 300), now);
        if now == 300 {
            hear(&mut learnt, 1, &advertisement(0, 690, &[]), now);
        }
    }
    assert_eq!(asked, [0, 4, 8, 16, 32, 64, 128, 248, 990, 994, 998]);
}

#[test]
fn after_a_move_to_another_network_the_old_prefix_soon_goes() {
    let mut learnt = Learnt::default();
    let site = |net: &str| advertisement(0, 1800, &[prefix(net, 0xc0, 86_400, 86_400)]);
    hear(&mut learnt, 1, &site("2001:db8:1::/64"), 0);
    for (now, from, net, expected) in
        [(100, 1, "2001:db8:1::/64", "2001:db8:1:"), (200, 2, "2001:db8:2::/64", "2001:db8:2:")]
    {
        learnt.confirm(at(now));
        assert!(learnt.solicit(at(now)) && learnt.addresses(MAC).count() == 1);
        hear(&mut learnt, from, &site(net), now + 1);
        learnt.expire(at(now + 1) + GRACE);
        assert!(
            addresses(&learnt).starts_with(expected)
                && learnt.addresses(MAC).count() == 1
                && learnt.routes().count() == 2
        );
    }
}

#[test]
fn a_duplicate_is_left_alone_for_a_while() {
    let mut learnt = Learnt::default();
    hear(&mut learnt, 1, &advertisement(0, 0, &[prefix("2001:db8::/64", 0x40, 9000, 9000)]), 0);
    learnt.shun("2001:db8::200:5eff:fe00:5301".parse().unwrap(), at(1));
    assert_eq!(addresses(&learnt), "");
    learnt.expire(at(1) + SHUNNED);
    assert_eq!(learnt.addresses(MAC).count(), 1);
}

#[test]
fn a_malformed_packet_is_discarded_and_a_senseless_option_left_out() {
    let good = rdnss("2001:db8::1", 50);
    for options in [[good.clone(), vec![5, 0, 0, 0, 0, 0, 0, 0]], [good[..20].into(), vec![]], [good.clone(), vec![1]]]
    {
        assert_eq!(packet::parse(&advertisement(0, 60, &options), router(1)), None);
    }
    assert_eq!(packet::parse(&advertisement(0, 60, &[]), "2001:db8::1".parse().unwrap()), None);
    let mut learnt = Learnt::default();
    let senseless = [
        prefix("fe80::/64", 0xc0, 60, 60),
        prefix("ff02::/64", 0xc0, 60, 60),
        prefix("::/0", 0xc0, 60, 60),
        prefix("2001:db8::/64", 0xc0, 60, 61),
        prefix("2001:db8::/56", 0x40, 60, 60),
        route("fd00::/64", 0x10, 60),
        rdnss("::1", 60),
    ];
    hear(&mut learnt, 1, &advertisement(0, 0, &senseless), 0);
    assert_eq!(learnt, Learnt::default());
}

#[test]
fn announcements_are_paced_and_withdrawn() {
    let (mut announcer, range, mut learnt) = (Announcer::default(), "fd00::/64".parse().ok(), Learnt::default());
    let mut sent = Vec::new();
    for now in 0..100 {
        (20..27).contains(&now).then(|| announcer.solicited());
        let packet = announcer.poll(range, MAC, at(now));
        packet.iter().for_each(|packet| hear(&mut learnt, 9, packet, now));
        sent.extend(packet.map(|_| now));
    }
    assert_eq!((sent, routes(&learnt)), (vec![0, 3, 6, 20, 23, 26, 86], "fd00::/64 fe80::9 1000".into()));
    hear(&mut learnt, 9, &announcer.poll(None, MAC, at(100)).unwrap(), 100);
    assert_eq!((routes(&learnt), announcer.deadline()), (String::new(), None));
}

fn is_bounded(learnt: &mut Learnt, now: Duration) -> bool {
    let lists = [learnt.prefixes.len(), learnt.servers.len(), learnt.search.len()];
    lists.iter().all(|length| *length <= MAX_LEARNT)
        && learnt.routes.len() <= MAX_ROUTES + MAX_ROUTES_EACH + MAX_LEARNT
        && learnt.deadline(false).is_none_or(|deadline| deadline > now)
}

#[test]
fn fuzz_no_packet_crashes_stalls_or_fills_the_host() {
    let options =
        [prefix("2001:db8::/64", 0xc0, 600, 300), route("fd00:5::/48", 8, 900), rdnss("2001:db8::53", 600), dnssl()];
    let (mut learnt, mut count) = (Learnt::default(), 0_u16);
    billet_fuzz::run_on_packets(&[advertisement(0xc0, 1800, &options), advertisement(0, 0, &options[1..2])], |bytes| {
        count = count.wrapping_add(1);
        let parsed = packet::parse(bytes, router(count % 64));
        parsed.iter().for_each(|advertisement| learnt.hear(advertisement, at(5)));
        assert!(is_bounded(&mut learnt, at(5)));
        if count % 2048 == 0 {
            learnt = Learnt::default();
        }
        parsed.is_some()
    });
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, ..ProptestConfig::default() })]

    #[test]
    fn a_flood_is_bounded_and_displaces_nothing(flood in prop::collection::vec((2..400_u16, 2..u16::MAX), 300..700)) {
        let mut learnt = Learnt::default();
        let site = |net: u16| {
            let options = [prefix(&format!("2001:db8:{net:x}::/64"), 0xc0, 600, 600), route(&format!("fd00:{net:x}::/48"), 0, 600)];
            advertisement(0, 600, &[&options[..], &[rdnss(&format!("2001:db8::{net:x}"), 600)]].concat())
        };
        hear(&mut learnt, 1, &site(1), 0);
        let before = (addresses(&learnt), routes(&learnt), learnt.resolver().to_string());
        flood.into_iter().for_each(|(from, net)| hear(&mut learnt, from, &site(net), 1));
        prop_assert!(is_bounded(&mut learnt, at(1)));
        prop_assert!(addresses(&learnt).starts_with(&before.0) && routes(&learnt).starts_with(&before.1));
        prop_assert!(learnt.resolver().to_string().starts_with(&before.2));
    }
}
