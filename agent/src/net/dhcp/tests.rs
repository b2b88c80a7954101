//! The client against a pretend server, in pretend time.

use dhcproto::Decodable;
use dhcproto::v4::{DhcpOption, Message, MessageType, OptionCode};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const MAC: Mac = Mac([0, 0, 0x5e, 0, 0x53, 1]);
const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const OURS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 5);
const OFFER: u8 = 2;
const ACK: u8 = 5;
const NAK: u8 = 6;

fn at(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// An answer that leases 192.0.2.5 for an hour, and names another machine as the boot server.
fn reply(xid: u32, kind: u8, options: &[(u8, &[u8])]) -> Vec<u8> {
    let head = [&[2, 1, 6, 0][..], &xid.to_be_bytes(), &[0; 8], &OURS.octets(), &[192, 0, 2, 99], &[0; 4], &MAC.0];
    let mut bytes = head.concat();
    bytes.resize(236, 0);
    bytes.extend([99, 130, 83, 99, 53, 1, kind]);
    let usual: [(u8, &[u8]); 3] = [(1, &[255, 255, 255, 0]), (54, &SERVER.octets()), (51, &3600_u32.to_be_bytes())];
    for (code, data) in
        options.iter().chain(usual.iter().filter(|(code, _)| options.iter().all(|(given, _)| given != code)))
    {
        bytes.extend([&[*code, data.len().try_into().unwrap()], *data].concat());
    }
    bytes
}

fn lease_of(options: &[(u8, &[u8])]) -> Option<Lease> {
    match packet::decode(&reply(7, ACK, options), MAC, 7)? {
        Reply::Ack(lease) => Some(lease),
        Reply::Unusable(_) => None,
        other => panic!("{other:?}"),
    }
}

/// Jumps to the next packet that the client sends.
fn next(client: &mut Client) -> (Duration, Transmit, Message) {
    loop {
        let now = client.deadline();
        if let Some(transmit) = client.poll(now) {
            let message = Message::from_bytes(&transmit.payload).unwrap();
            return (now, transmit, message);
        }
    }
}

fn answer(client: &mut Client, expected: MessageType, kind: u8) -> (Duration, Transmit, Message) {
    let (now, transmit, message) = next(client);
    assert_eq!(message.opts().msg_type(), Some(expected));
    client.receive(now, &reply(message.xid(), kind, &[]));
    (now, transmit, message)
}

fn bound() -> Client {
    let mut client = Client::new(MAC, 1);
    let (_, _, discover) = answer(&mut client, MessageType::Discover, OFFER);
    let id = DhcpOption::ClientIdentifier(vec![1, 0, 0, 0x5e, 0, 0x53, 1]);
    assert_eq!(discover.opts().get(OptionCode::ClientIdentifier), Some(&id));
    let (_, _, request) = answer(&mut client, MessageType::Request, ACK);
    assert_eq!(request.opts().get(OptionCode::ServerIdentifier), Some(&DhcpOption::ServerIdentifier(SERVER)));
    assert_eq!(client.lease().unwrap().lease, Lease::example());
    client
}

/// The same answer, with padding in place of one of its options of four bytes.
fn reply_without(code: u8, xid: u32, kind: u8) -> Vec<u8> {
    let mut bytes = reply(xid, kind, &[]);
    let at = (243..bytes.len()).step_by(6).find(|at| bytes[*at] == code).unwrap();
    bytes[at..at + 6].fill(0);
    bytes
}

#[test]
fn a_server_that_gives_no_lease_time_is_asked_again_within_the_hour() {
    let mut client = Client::new(MAC, 1);
    for kind in [OFFER, ACK] {
        let (now, _, message) = next(&mut client);
        client.receive(now, &reply_without(51, message.xid(), kind));
    }
    assert_eq!(client.lease().unwrap().lease, Lease::example());
    assert!(next(&mut client).0 < at(3600));
}

#[test]
fn an_offer_that_is_of_no_use_says_why() {
    let mut client = Client::new(MAC, 1);
    let (now, _, discover) = next(&mut client);
    client.receive(now, &reply_without(54, discover.xid(), OFFER));
    assert_eq!(client.fault(), Some("it does not name its server in option 54"));
    client.receive(now, &reply(discover.xid(), OFFER, &[(1, &[255, 0, 255, 0])]));
    assert_eq!(client.fault(), Some("its subnet mask is not valid"));
    answer(&mut client, MessageType::Discover, OFFER);
    answer(&mut client, MessageType::Request, ACK);
    assert!(client.is_bound() && client.fault().is_none());
}

#[test]
fn a_prolonged_lease_outlasts_silence_but_not_a_refusal() {
    let mut client = bound();
    for now in (0..86_400).step_by(30).map(at) {
        client.prolong(now);
        client.poll(now);
        assert!(client.lease().is_some(), "{now:?}");
    }
    client.confirm(at(86_400));
    client.prolong(at(86_400));
    answer(&mut client, MessageType::Request, NAK);
    client.prolong(at(86_401));
    assert!(client.lease().is_none());
}

#[test]
fn a_week_of_renewals_goes_to_the_leases_own_server() {
    let mut client = bound();
    for round in 1..=7 * 48 {
        let (now, transmit, message) = answer(&mut client, MessageType::Request, ACK);
        assert_eq!((now, transmit.to, message.ciaddr()), (at(1800 * round), SERVER, OURS));
        assert!(message.opts().get(OptionCode::RequestedIpAddress).is_none() && client.is_bound());
    }
}

#[test]
fn an_absent_server_means_unicast_then_broadcast_then_no_address() {
    let mut client = bound();
    let mut stages = Vec::new();
    while stages.len() < 3 {
        let (now, transmit, _) = next(&mut client);
        let stage = (transmit.from, transmit.to, client.lease().is_some());
        if stages.last().is_none_or(|(_, last)| *last != stage) {
            stages.push((now.as_secs(), stage));
        }
    }
    let (none, all) = (Ipv4Addr::UNSPECIFIED, Ipv4Addr::BROADCAST);
    assert_eq!(stages, [(1800, (OURS, SERVER, true)), (3150, (OURS, all, true)), (3600, (none, all, false))]);
    let times: Vec<Duration> = (0..1000).map(|_| next(&mut client).0).collect();
    assert!(times.windows(2).all(|pair| (at(1)..at(17)).contains(&(pair[1] - pair[0]))));
}

#[test]
fn a_refusal_drops_the_lease_and_repeated_ones_slow_the_client() {
    let mut client = bound();
    let (mut refused, ..) = answer(&mut client, MessageType::Request, NAK);
    assert!(client.lease().is_none());
    for pause in [0, 1, 3, 7] {
        assert_eq!(answer(&mut client, MessageType::Discover, OFFER).0 - refused, at(pause));
        refused = answer(&mut client, MessageType::Request, NAK).0;
    }
    answer(&mut client, MessageType::Discover, OFFER);
    answer(&mut client, MessageType::Request, ACK);
    assert!(client.lease().is_some());
}

#[test]
fn after_a_boot_the_old_lease_is_asked_for_and_used_if_no_one_answers() {
    for (age, used) in [(60, true), (4000, false)] {
        let mut client = Client::new(MAC, 1);
        client.resume(Held::new(Lease::example(), at(5), at(age)), false, at(5));
        for _ in 0..CONFIRM_TRIES {
            let (_, _, request) = next(&mut client);
            assert_eq!(request.opts().get(OptionCode::RequestedIpAddress), Some(&DhcpOption::RequestedIpAddress(OURS)));
            assert!(client.lease().is_none());
        }
        assert_eq!(next(&mut client).2.opts().msg_type(), Some(MessageType::Discover));
        assert_eq!(client.lease().is_some(), used);
    }
}

#[test]
fn the_lease_outlasts_a_carrier_drop() {
    let mut client = bound();
    client.confirm(at(10));
    assert!(client.lease().is_some());
    assert_eq!(answer(&mut client, MessageType::Request, ACK).0, at(10));
    assert!(client.is_bound());
}

#[test]
fn answers_to_others_are_ignored() {
    let mut client = Client::new(MAC, 1);
    let xid = answer(&mut client, MessageType::Discover, OFFER).2.xid();
    next(&mut client);
    let mut other_mac = reply(xid, ACK, &[]);
    other_mac[33] ^= 1;
    for bytes in
        [reply(xid ^ 1, ACK, &[]), other_mac, reply(xid, ACK, &[(54, &[192, 0, 2, 2])]), reply(xid, OFFER, &[])]
    {
        client.receive(at(0), &bytes);
        assert!(client.lease().is_none());
    }
    client.receive(at(0), &reply(xid, ACK, &[]));
    assert!(client.lease().is_some());
}

#[test]
fn routes_follow_rfc_3442() {
    let routes = |options: &[(u8, &[u8])]| {
        let routes = lease_of(options).unwrap().routes;
        billet_api::text::list(routes.iter().map(|route| format!("{} {:?}", route.to, route.via)))
    };
    let router: (u8, &[u8]) = (3, &[192, 0, 2, 1]);
    assert_eq!(routes(&[router]), "0.0.0.0/0 Some(192.0.2.1)");
    assert_eq!(routes(&[router, (121, &[24, 10, 5, 1, 192, 0, 2, 8])]), "10.5.1.0/24 Some(192.0.2.8)");
    let gateway_last = [0, 198, 51, 100, 1, 32, 198, 51, 100, 1, 0, 0, 0, 0];
    assert_eq!(routes(&[(121, &gateway_last)]), "198.51.100.1/32 None, 0.0.0.0/0 Some(198.51.100.1)");
    assert_eq!(routes(&[router, (121, &[24, 10, 5])]), "0.0.0.0/0 Some(192.0.2.1)");
}

#[test]
fn odd_options_are_cleaned_or_left_out() {
    let lease = lease_of(&[
        (12, b"w\xff5\0"),
        (15, b"corp.example\0"),
        (26, &[2, 64]),
        (58, &[0; 4]),
        (6, &[127, 0, 0, 1, 192, 0, 2, 53]),
    ]);
    let expected = Lease {
        host_name: Some("w\u{fffd}5".into()),
        search: vec!["corp.example".parse().unwrap()],
        dns: vec![[192, 0, 2, 53].into()],
        ..Lease::example()
    };
    assert_eq!(lease, Some(expected));
    assert_eq!(lease_of(&[(1, &[255, 0, 255, 0])]), None);
    assert_eq!(lease_of(&[(1, &[255; 4])]).unwrap().address.prefix_len(), 32);
}

#[test]
fn an_address_that_is_taken_is_declined_and_another_sought_after_a_pause() {
    let mut client = Client::new(MAC, 1);
    answer(&mut client, MessageType::Discover, OFFER);
    assert_eq!(client.candidate(), Some(OURS));
    answer(&mut client, MessageType::Request, ACK);
    let decline = Message::from_bytes(&client.decline(at(1)).unwrap().payload).unwrap();
    assert_eq!((decline.opts().msg_type(), decline.opts().len()), (Some(MessageType::Decline), 4));
    let (now, _, discover) = next(&mut client);
    assert!(now == at(11) && client.lease().is_none() && discover.opts().get(OptionCode::RequestedIpAddress).is_none());
}

fn is_sound(lease: &Lease) -> bool {
    (10..=lease.rebind_seconds).contains(&lease.renew_seconds)
        && lease.rebind_seconds < lease.seconds
        && lease.routes.len() <= packet::MAX_ROUTES
        && lease.dns.len().max(lease.time_servers.len()) <= packet::MAX_SERVERS
        && lease.search.len() <= crate::net::dns_names::MAX_NAMES
}

#[test]
fn fuzz_no_damaged_packet_crashes_the_parser_or_breaks_its_bounds() {
    let options: [(u8, &[u8]); 5] = [
        (3, &[192, 0, 2, 1]),
        (6, &[192, 0, 2, 53]),
        (52, &[3]),
        (119, b"\x01a\x03lab\0\x01b\xc0\x02"),
        (121, &[24, 10, 5, 1, 192, 0, 2, 8]),
    ];
    billet_fuzz::run_on_packets(&[reply(7, ACK, &options), reply(7, OFFER, &[])], |bytes| {
        match packet::decode(bytes, MAC, 7) {
            Some(Reply::Ack(lease) | Reply::Offer(lease)) => is_sound(&lease) || panic!("{lease:?}"),
            _ => false,
        }
    });
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 5000, ..ProptestConfig::default() })]

    #[test]
    fn no_reply_crashes_the_parser_or_breaks_its_bounds(
        options in prop::collection::vec(
            (prop::sample::select(&[1, 3, 6, 12, 15, 26, 42, 51, 52, 58, 59, 119, 121][..]), prop::collection::vec(any::<u8>(), 0..255)),
            0..8,
        ),
        damage: Option<(prop::sample::Index, u8)>,
    ) {
        let mut bytes = reply(7, ACK, &options.iter().map(|(code, data)| (*code, &data[..])).collect::<Vec<_>>());
        if let Some((place, byte)) = damage {
            *place.get_mut(&mut bytes) = byte;
        }
        if let Some(Reply::Ack(lease)) = packet::decode(&bytes, MAC, 7) {
            prop_assert!(is_sound(&lease));
        }
    }
}
