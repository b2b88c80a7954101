//! Who is offered what over DHCP and DHCPv6.

use std::net::{Ipv4Addr, Ipv6Addr};

use billet_api::arch::Arch;
use billet_api::config::Mac;
use billet_api::net::dhcp::Options;
use billet_api::net::netboot::{Client, Offer, folder_of, v4, v6};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const MAC: Mac = Mac([0x52, 0x54, 0, 0, 0, 0x1a]);
const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const SERVER_6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2);

fn discover(options: &[(u8, &[u8])]) -> Vec<u8> {
    let mut packet = v4::probe(MAC, 7).unwrap()[..240].to_vec();
    for (code, body) in [(53, &[1][..])].iter().chain(options) {
        packet.extend([&[*code, body.len().try_into().unwrap()], *body].concat());
    }
    packet
}

#[test]
fn each_kind_of_firmware_is_told_apart() {
    let pxe = (60, &b"PXEClient:Arch:00000:UNDI:002001"[..]);
    let (ipxe, able, bare) = ((77, &b"iPXE"[..]), (175, &b"\x13\x01\x01\x18\x01\x01"[..]), (175, &b"\x18\x01\x01"[..]));
    for (options, client) in [
        (&[pxe][..], Some(Client::Bios)),
        (&[pxe, ipxe, bare], Some(Client::Bios)),
        (&[pxe, ipxe, able], Some(Client::Ipxe)),
        (&[pxe, (93, &[0, 7])], Some(Client::UefiPxe)),
        (&[(60, b"PXEClient:Arch:00009")], Some(Client::UefiPxe)),
        (&[pxe, (93, &[0, 7]), ipxe, bare], Some(Client::Ipxe)),
        (&[(60, b"HTTPClient:Arch:00016")], Some(Client::UefiHttp)),
        (&[pxe, (93, &[0, 27])], Some(Client::Other(27))),
        (&[(60, b"billet")], None),
        (&[], None),
    ] {
        assert_eq!(v4::Request::read(&discover(options)).map(|request| request.client), client, "{options:?}");
    }
    assert_eq!(Client::Other(27).offer(Arch::Amd64, MAC, SERVER.into(), 80), None);
}

#[test]
fn firmware_is_offered_the_files_of_its_own_architecture() {
    for (class, user, file) in [
        ("PXEClient:Arch:00007", "", "/billet.efi"),
        ("PXEClient:Arch:00011", "", "/billet-arm64.efi"),
        ("PXEClient:Arch:00011", "iPXE", "/boot-arm64.ipxe"),
        ("HTTPClient:Arch:00019", "", "/billet-arm64.efi"),
    ] {
        let request = v4::Request::read(&discover(&[(60, class.as_bytes()), (77, user.as_bytes())])).unwrap();
        let offer = format!("{:?}", request.client.offer(request.arch, MAC, SERVER.into(), 80).unwrap());
        assert!(
            offer.contains(file) && offer.starts_with("Tftp") == (class.starts_with('P') && user.is_empty()),
            "{offer}"
        );
    }
}

#[test]
fn an_offer_gives_no_address_and_returns_the_machines_id() {
    let request = v4::Request::read(&discover(&[(60, b"PXEClient"), (97, &[9; 17])])).unwrap();
    let answer = request.answer(SERVER, &Offer::Tftp("file".into())).unwrap();
    let options = Options::of(&answer).unwrap();
    assert_eq!((&answer[16..24], &answer[108..113]), (&[0, 0, 0, 0, 192, 0, 2, 2][..], &b"file\0"[..]));
    assert_eq!([53, 60, 97, 51].map(|code| options.get(code)), [&[2][..], b"PXEClient", &[9; 17], &[]]);
}

#[test]
fn the_agent_finds_its_folder_in_both_families() {
    let request = v4::Request::read(&v4::probe(MAC, 7).unwrap()).unwrap();
    let answer =
        request.answer(SERVER, &request.client.offer(request.arch, request.mac, SERVER.into(), 8480).unwrap()).unwrap();
    assert_eq!((request.client, v4::probed(&answer, 8)), (Client::Agent, None));
    assert_eq!(v4::probed(&answer, 7).unwrap(), "http://192.0.2.2:8480/52-54-00-00-00-1a/");

    for (source, mac) in [("fe80::1", MAC), ("fe80::5054:ff:fe00:2", Mac([0x52, 0x54, 0, 0, 0, 2]))] {
        let request = v6::Request::read(&v6::probe(MAC, 7), source.parse().unwrap()).unwrap();
        let answer = request.answer(SERVER_6, &request.client.offer(request.arch, MAC, SERVER_6.into(), 8480).unwrap());
        assert_eq!((request.client, request.mac, v6::probed(&answer, 8)), (Client::Agent, Some(mac), None));
        assert_eq!(v6::probed(&answer, 7).unwrap(), "http://[2001:db8::2]:8480/52-54-00-00-00-1a/");
    }
}

#[test]
fn a_url_may_name_the_folder_or_a_file_in_it() {
    for url in ["http://a.test/b", "http://a.test/b/", "http://a.test/b/billet.efi\0", "http://a.test/b/boot.ipxe?x=1"]
    {
        assert_eq!(folder_of(url).unwrap(), "http://a.test/b/");
    }
    assert_eq!(["pxelinux.0", "https://a.test/", "http://", "http://u@a.test/"].map(folder_of), [const { None }; 4]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 5000, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_question_gets_a_bounded_answer_or_none(damage: [(prop::sample::Index, u8); 3], keep: prop::sample::Index) {
        let offer = Offer::Http("http://a.test/billet.efi".into());
        for mut packet in [v4::probe(MAC, 7).unwrap(), v6::probe(MAC, 7)] {
            damage.iter().for_each(|(place, byte)| *place.get_mut(&mut packet) = *byte);
            packet.truncate(keep.index(2 * packet.len()));
            let four = v4::Request::read(&packet).and_then(|request| request.answer(SERVER, &offer));
            let six = v6::Request::read(&packet, SERVER_6).map(|request| request.answer(SERVER_6, &offer));
            prop_assert!(four.into_iter().chain(six).all(|answer| answer.len() < 400));
            prop_assert_eq!((v4::probed(&packet, 7), v6::probed(&packet, 7)), (None, None));
        }
    }
}
