use billet_api::ip::overlap;
use billet_api::net::pod_ranges::{Pool, Space, check_unchanged};
use billet_api::text;
use ipnet::IpNet;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

fn all<T: std::str::FromStr<Err: std::fmt::Debug>>(list: &str) -> Vec<T> {
    list.split_whitespace().map(|word| word.parse().unwrap()).collect()
}

fn space(services: &str) -> Space {
    let mut space = Space::new(all(services));
    space.claim("other", &all("10.244.0.0/25 fd00:1::/96"));
    space
}

#[test]
fn a_range_is_refused_by_name() {
    assert_eq!(space("10.96.0.0/12").check("other", &all("10.244.0.0/24")), Ok(()));
    for (ranges, cause) in [
        ("10.244.0.0/24", "the pod range 10.244.0.0/24 of a overlaps 10.244.0.0/25 of other"),
        ("10.244.0.64/26", "overlaps 10.244.0.0/25 of other"),
        ("10.96.5.0/24", "overlaps the service range 10.96.0.0/12"),
        ("fd00:2::/96", "of a is IPv6, a family that the cluster does not use"),
        ("10.1.0.0/24 10.2.0.0/24", "are both IPv4"),
        ("10.1.0.1/24", "has host bits set: 10.1.0.0/24?"),
        ("10.1.0.0/31", "no room"),
        ("127.0.0.0/24", "not a range of addresses that pods can have"),
        ("::/0", "not a range of addresses that pods can have"),
    ] {
        let error = space("10.96.0.0/12").check("a", &all(ranges)).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn set_ranges_stay_in_any_order() {
    let set: Vec<IpNet> = all("10.1.0.0/24 fd00::/64");
    assert_eq!(check_unchanged("a", &set, &all("fd00::/64 10.1.0.0/24")), Ok(()));
    assert_eq!(check_unchanged("a", &[], &set), Ok(()));
    assert!(check_unchanged("a", &set, &set[..1]).unwrap_err().contains("of a are set to 10.1.0.0/24, fd00::/64"));
}

#[test]
fn pools_give_their_lowest_free_part() {
    for (services, pools, expected) in [
        ("", "", ""),
        ("", "10.244.0.0/16", "10.244.1.0/24"),
        ("", "10.244.0.0/16=26", "10.244.0.128/26"),
        ("", "10.244.0.0/24 10.250.0.0/16", "10.250.0.0/24"),
        ("10.244.1.0/24", "10.244.0.0/16", "10.244.2.0/24"),
        ("", "fd00:1::/64", "fd00:1::1:0:0/96"),
        ("", "fd00:1::/48 10.244.0.0/16", "10.244.1.0/24, fd00:1:0:1::/64"),
        ("fd00:9::/108 10.96.0.0/12", "10.244.0.0/16 fd00:1::/48", "fd00:1:0:1::/64, 10.244.1.0/24"),
        ("", "10.244.0.0/24", "no pod range is left for a in 10.244.0.0/24"),
        (
            "10.96.0.0/12",
            "fd00:2::/48",
            "the pod range fd00:2::/64 of a is IPv6, a family that the cluster does not use",
        ),
    ] {
        let given = space(services).allocate("a", None, &all(pools));
        assert_eq!(given.map_or_else(|cause| cause, text::list), expected);
    }
    for bad in ["10.244.0.0/16=8", "10.244.0.0/26", "10.244.0.0/16=31", "10.244.0.1/16", "10.244.0.0", "fd00::/48=x"] {
        assert!(bad.parse::<Pool>().is_err(), "{bad}");
    }
}

#[test]
fn a_group_with_pools_of_its_own_uses_no_other() {
    let own = Pool::from_spec("f", &json!({ "cidr": "10.9.0.0/16", "instanceGroup": "edge" })).unwrap();
    let pools = [all("10.1.0.0/16 fd00::/48"), vec![own]].concat();
    let given = |group| text::list(Space::default().allocate("a", group, &pools).unwrap());
    assert_eq!([given(Some("edge")), given(Some("core"))], ["10.9.0.0/24", "10.1.0.0/24, fd00::/64"]);
    let error = Pool::from_spec("f", &json!({ "cidr": "10.9.0.0/16", "prefixLenght": 25 })).unwrap_err();
    assert!(error.to_string().contains("did you mean `prefixLength`"), "{error}");
}

#[test]
fn a_host_that_no_pool_serves_is_refused() {
    let pools = [Pool::from_spec("f", &json!({ "cidr": "10.9.0.0/16", "instanceGroup": "gpu" })).unwrap()];
    for (group, whom) in [(Some("gpus"), "the instance group gpus"), (None, "hosts without an instance group")] {
        let error = Space::default().allocate("a", group, &pools).unwrap_err();
        assert!(error.starts_with(&format!("no PodPool serves {whom}")) && error.contains("pools for gpu."), "{error}");
    }
    assert_eq!(Space::default().allocate("a", Some("gpus"), &[]), Ok(Vec::new()));
}

#[test]
fn a_part_that_is_released_or_is_the_names_own_is_dealt_out_again() {
    let (mut space, pools) = (Space::default(), all("10.0.0.0/16"));
    let take = |space: &mut Space, name: &str| {
        let ranges = space.allocate(name, None, &pools).unwrap();
        space.claim(name, &ranges);
        text::list(ranges)
    };
    let given = ["a", "b", "c", "a", "d"].map(|name| take(&mut space, name));
    assert_eq!(given, ["10.0.0.0/24", "10.0.1.0/24", "10.0.2.0/24", "10.0.0.0/24", "10.0.3.0/24"]);
    space.release("b");
    assert_eq!(["e", "f"].map(|name| take(&mut space, name)), ["10.0.1.0/24", "10.0.4.0/24"]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_range_is_refused_exactly_if_it_overlaps_a_claim(ranges in prop::collection::vec((0..=255_u8, 23..=30_u8), 1..8)) {
        let ranges: Vec<IpNet> =
            ranges.iter().map(|(last, length)| IpNet::new([10, 0, 0, *last].into(), *length).unwrap().trunc()).collect();
        let mut space = space("");
        space.claim("others", &ranges[1..]);
        prop_assert_eq!(space.check("a", &ranges[..1]).is_err(), ranges[1..].iter().any(|other| overlap(&ranges[0], other)));
    }

    #[test]
    fn a_pool_deals_out_exactly_its_free_parts(taken in prop::collection::vec((0..=255_u8, 23..=30_u8), 0..8), length in 24..=29_u8) {
        let taken: Vec<IpNet> =
            taken.iter().map(|(last, length)| IpNet::new([10, 0, 0, *last].into(), *length).unwrap().trunc()).collect();
        let (mut space, pools) = (Space::default(), all(&format!("10.0.0.0/24={length}")));
        space.claim("others", &taken);
        let mut given = Vec::new();
        while let Ok(ranges) = space.allocate(&given.len().to_string(), None, &pools) {
            space.claim(&given.len().to_string(), &ranges);
            given.extend(ranges);
        }
        let parts = "10.0.0.0/24".parse::<IpNet>().unwrap().subnets(length).unwrap();
        prop_assert_eq!(given, parts.filter(|part| !taken.iter().any(|other| overlap(part, other))).collect::<Vec<_>>());
    }
}
