//! The client against a pretend server, in pretend time. That server's packets come from another implementation.

use dhcproto::v6::{DhcpOption, IAAddr, IANA, Message, MessageType, OptionCode, Status, StatusCode};
use dhcproto::{Decodable, Encodable};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const MAC: Mac = Mac([0, 0, 0x5e, 0, 0x53, 1]);
const OURS: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 0x10);
const DNS: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 0x53);

fn at(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn client(stateful: bool) -> Client {
    Client::new(Identity::new(MAC, ""), stateful, 1)
}

fn association(t1: u32, t2: u32, inner: DhcpOption) -> DhcpOption {
    DhcpOption::IANA(IANA { id: 1, t1, t2, opts: [inner].into_iter().collect() })
}

fn address(preferred_life: u32, valid_life: u32) -> DhcpOption {
    DhcpOption::IAAddr(IAAddr { addr: OURS, preferred_life, valid_life, opts: Default::default() })
}

fn grant() -> DhcpOption {
    association(1800, 2880, address(3600, 7200))
}

fn refusal(status: Status) -> DhcpOption {
    association(0, 0, DhcpOption::StatusCode(StatusCode { status, msg: String::new() }))
}

fn reply(kind: MessageType, xid: [u8; 3], server: u8, options: &[DhcpOption]) -> Vec<u8> {
    let mut message = Message::new_with_id(kind, xid);
    let usual = [
        DhcpOption::ClientId(Identity::new(MAC, "").duid),
        DhcpOption::ServerId(vec![0, 3, server]),
        DhcpOption::DomainNameServers(vec![DNS]),
    ];
    usual.iter().chain(options).for_each(|option| message.opts_mut().insert(option.clone()));
    message.to_vec().unwrap()
}

/// Jumps to the next packet that the client sends.
fn next(client: &mut Client) -> (Duration, Message) {
    loop {
        let now = client.deadline();
        if let Some(packet) = client.poll(now) {
            return (now, Message::from_bytes(&packet).unwrap());
        }
    }
}

fn answer(
    client: &mut Client,
    expected: MessageType,
    kind: MessageType,
    options: &[DhcpOption],
) -> (Duration, Message) {
    let (now, message) = next(client);
    assert_eq!(message.msg_type(), expected);
    client.receive(now, &reply(kind, message.xid(), 1, options));
    (now, message)
}

fn bound() -> Client {
    let mut client = client(true);
    answer(&mut client, MessageType::Solicit, MessageType::Reply, &[grant(), DhcpOption::RapidCommit]);
    assert_eq!(client.lease().unwrap().addresses(at(0)).collect::<Vec<_>>(), [(OURS, at(7200), at(3600))]);
    client
}

#[test]
fn the_identity_is_the_same_at_every_boot_and_differs_between_links() {
    assert_eq!(Identity::new(MAC, "").to_string(), "DUID 00:03:00:01:00:00:5e:00:53:01, IAID 1");
    let ids = [1, 2].map(|seed| {
        next(&mut Client::new(Identity::new(MAC, ""), true, seed)).1.opts().get(OptionCode::ClientId).cloned()
    });
    assert!(ids[0].is_some() && ids[0] == ids[1]);
    assert_ne!(Identity::new(MAC, "vlan10"), Identity::new(MAC, "vlan11"));
}

#[test]
fn the_most_preferred_server_that_has_an_address_is_asked() {
    let mut client = client(true);
    let xid = next(&mut client).1.xid();
    for (server, preference, offer) in
        [(1, 5, grant()), (2, 9, grant()), (3, 200, refusal(Status::NoAddrsAvail)), (4, 0, grant())]
    {
        client
            .receive(at(0), &reply(MessageType::Advertise, xid, server, &[offer, DhcpOption::Preference(preference)]));
    }
    let (now, request) = answer(&mut client, MessageType::Request, MessageType::Reply, &[grant()]);
    assert_eq!(
        (now.as_secs(), request.opts().get(OptionCode::ServerId)),
        (1, Some(&DhcpOption::ServerId(vec![0, 3, 2])))
    );
    assert_eq!(request.opts().get(OptionCode::IANA), Some(&association(0, 0, address(0, 0))));
    assert_eq!(client.lease().unwrap().lease.dns, [DNS]);
}

#[test]
fn a_week_of_renewals_keeps_the_address() {
    let mut client = bound();
    for round in 1..=7 * 48 {
        assert_eq!(answer(&mut client, MessageType::Renew, MessageType::Reply, &[grant()]).0, at(1800 * round));
    }
}

#[test]
fn an_absent_server_means_renew_then_rebind_then_no_address() {
    let (mut client, mut stages) = (bound(), Vec::new());
    for _ in 0..100 {
        let (now, message) = next(&mut client);
        let stage = (message.msg_type(), message.opts().get(OptionCode::ServerId).is_some(), client.lease().is_some());
        if stages.last().is_none_or(|(_, last)| *last != stage) {
            stages.push((now.as_secs(), stage));
        }
    }
    let expected = [
        (1800, (MessageType::Renew, true, true)),
        (2880, (MessageType::Rebind, false, true)),
        (7200, (MessageType::Solicit, false, false)),
    ];
    assert_eq!(stages, expected);
}

#[test]
fn a_server_that_has_forgotten_the_lease_is_asked_afresh_while_it_stays_in_use() {
    let mut client = bound();
    answer(&mut client, MessageType::Renew, MessageType::Reply, &[refusal(Status::NoBinding)]);
    assert_eq!((next(&mut client).1.msg_type(), client.lease().is_some()), (MessageType::Solicit, true));
}

#[test]
fn an_address_that_the_server_withdraws_is_dropped() {
    let mut client = bound();
    answer(&mut client, MessageType::Renew, MessageType::Reply, &[association(0, 0, address(0, 0))]);
    assert_eq!((0..5).map(|_| next(&mut client).1.msg_type()).last(), Some(MessageType::Solicit));
    assert!(client.lease().is_none());
}

#[test]
fn after_a_boot_the_old_lease_is_asked_for_and_used_if_no_one_answers() {
    for (age, used) in [(60, true), (8000, false)] {
        let mut client = client(true);
        client.resume(Held { at: at(0), age: at(age), ..bound().lease().unwrap().clone() }, false);
        for _ in 0..PATIENT_TRIES {
            assert_eq!(next(&mut client).1.opts().get(OptionCode::IANA), Some(&association(0, 0, address(0, 0))));
            assert!(client.lease().is_none());
        }
        next(&mut client);
        assert_eq!(client.lease().is_some(), used);
    }
}

#[test]
fn a_duplicate_is_declined_and_not_asked_for_again() {
    let mut client = bound();
    assert_eq!(client.decline(DNS, at(1)), None);
    assert_eq!(Message::from_bytes(&client.decline(OURS, at(1)).unwrap()).unwrap().msg_type(), MessageType::Decline);
    let (now, solicit) = next(&mut client);
    assert!(
        matches!(solicit.opts().get(OptionCode::IANA), Some(DhcpOption::IANA(asked)) if asked.opts.iter().count() == 0)
    );
    assert_eq!((now, client.lease()), (at(11), None));
}

#[test]
fn stateless_settings_are_refreshed_no_sooner_than_every_ten_minutes() {
    let mut client = client(false);
    let refresh = [DhcpOption::InformationRefreshTime(1)];
    for expected in [0, 600] {
        let (now, request) = answer(&mut client, MessageType::InformationRequest, MessageType::Reply, &refresh);
        assert_eq!((now, request.opts().get(OptionCode::IANA)), (at(expected), None));
        assert_eq!(client.lease().unwrap().lease.dns, [DNS]);
    }
}

#[test]
fn answers_to_others_are_ignored() {
    let mut client = client(true);
    let (xid, options) = (next(&mut client).1.xid(), [grant(), DhcpOption::RapidCommit]);
    let mut other_client = reply(MessageType::Reply, xid, 1, &options);
    other_client[17] ^= 1;
    for bytes in [
        other_client,
        reply(MessageType::Reply, xid.map(|byte| !byte), 1, &options),
        reply(MessageType::Reply, xid, 1, &options[..1]),
    ] {
        client.receive(at(0), &bytes);
        assert!(client.lease().is_none());
    }
}

fn is_sound(lease: &Lease) -> bool {
    lease.addresses.len() <= packet::MAX_ADDRESSES
        && lease.dns.len().max(lease.time_servers.len()) <= packet::MAX_SERVERS
        && (packet::MIN_RENEWAL..=lease.rebind_seconds).contains(&lease.renew_seconds)
}

#[test]
fn fuzz_no_packet_crashes_the_parser_or_breaks_its_bounds() {
    let search = b"\0\x18\0\x05\x03lab\0\0\x38\0\x14\0\x01\0\x10\x20\x01\x0d\xb8\0\0\0\0\0\0\0\0\0\0\0\x7b".to_vec();
    let seeds = [
        [reply(MessageType::Reply, [7; 3], 1, &[grant()]), search].concat(),
        reply(MessageType::Advertise, [7; 3], 1, &[refusal(Status::NoBinding)]),
    ];
    let own = Identity::new(MAC, "");
    let lease = packet::decode(&seeds[0], &own, 0x07_0707).unwrap().lease;
    assert_eq!(
        (billet_api::text::list(lease.search), billet_api::text::list(lease.time_servers)),
        ("lab".into(), "2001:db8::7b".into())
    );
    billet_fuzz::run_on_packets(&seeds, |bytes| {
        packet::decode(bytes, &own, 0x07_0707).inspect(|answer| assert!(is_sound(&answer.lease))).is_some()
    });
}

fn time() -> impl Strategy<Value = u32> {
    prop_oneof![0..40_u32, Just(u32::MAX), any::<u32>()]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, ..ProptestConfig::default() })]

    #[test]
    fn no_server_can_make_the_client_spin(answers in prop::collection::vec(([time(), time(), time(), time()], any::<bool>()), 30)) {
        let (mut client, mut now) = (client(true), at(0));
        for ([t1, t2, preferred, valid], refuses) in answers {
            let (sent, message) = next(&mut client);
            let inner = if refuses && message.msg_type() != MessageType::Solicit { refusal(Status::NoBinding) } else { association(t1, t2, address(preferred, valid)) };
            let kind = if message.msg_type() == MessageType::Solicit { MessageType::Advertise } else { MessageType::Reply };
            client.receive(sent, &reply(kind, message.xid(), 1, &[inner, DhcpOption::Preference(255)]));
            prop_assert!(sent >= now && client.lease().is_none_or(|held| is_sound(&held.lease)));
            now = sent;
        }
        prop_assert!(now >= at(60), "30 packets in {now:?}");
    }
}
