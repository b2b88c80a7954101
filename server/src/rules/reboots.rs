//! Which hosts of many may reboot now, by the limits of the Fleet.

use std::collections::HashMap;

use crate::crds::fleet::Fleet;

pub struct Candidate<'a> {
    pub name: &'a str,
    pub group: &'a str,
    pub is_control_plane: bool,
    /// Its Node is not Ready, or it is rebooting.
    pub is_out: bool,
    /// It is to reboot, and has not begun to.
    pub is_due: bool,
}

/// Groups go side by side, each with at most its `maxUnavailable` out. The control plane goes one host at a time. A host
/// that is out anyway may always go.
pub fn next<'a>(fleet: &Fleet, hosts: &[Candidate<'a>], now: u64) -> Vec<&'a str> {
    let limit = |host: &Candidate<'_>| {
        let (place, group) = fleet.group(host.group);
        if host.is_control_plane || group.control_plane { (None, 1) } else { (Some(place), group.max_unavailable) }
    };
    let mut out: HashMap<Option<usize>, usize> = HashMap::new();
    hosts.iter().filter(|host| host.is_out).for_each(|host| *out.entry(limit(host).0).or_default() += 1);
    let may_go = |host: &&Candidate<'_>| {
        let (group, most) = limit(host);
        let count = out.entry(group).or_default();
        let is_open = fleet.group(host.group).1.window.as_ref().is_none_or(|window| window.is_open(now));
        let goes = is_open && (host.is_out || *count < most);
        *count += usize::from(goes && !host.is_out);
        goes
    };
    hosts.iter().filter(|host| host.is_due).filter(may_go).map(|host| host.name).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    fn fleet() -> Fleet {
        let window = json!({ "days": ["Mon"], "start": "01:00", "end": "02:00", "timeZone": "UTC" });
        let groups = json!([{ "name": "a", "maxUnavailable": 2 }, { "name": "cp", "controlPlane": true }, { "name": "night", "window": window }]);
        Fleet::from_spec("f", &json!({ "groups": groups })).unwrap()
    }

    /// Each is its group, a dot, and its marks: `d` for due, `o` for out, and `c` for a control plane's.
    fn candidate(text: &str) -> Candidate<'_> {
        let (group, marks) = text.split_once('.').unwrap();
        Candidate {
            name: text,
            group,
            is_control_plane: marks.contains('c'),
            is_out: marks.contains('o'),
            is_due: marks.contains('d'),
        }
    }

    #[test]
    fn hosts_that_are_out_already_count_against_the_limit() {
        for (hosts, expected) in [
            ("a.1d a.2d a.3d x.4d y.5d", "a.1d a.2d x.4d"),
            ("a.1o a.2d a.3d", "a.2d"),
            ("a.1o a.2o a.3d a.4do", "a.4do"),
            ("cp.1d a.2dc a.3d", "cp.1d a.3d"),
            ("x.1oc cp.2d", ""),
            ("night.1d", ""),
        ] {
            assert_eq!(
                next(&fleet(), &Vec::from_iter(hosts.split(' ').map(candidate)), 0).join(" "),
                expected,
                "{hosts}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(25), ..ProptestConfig::default() })]
        #[test]
        fn no_host_in_service_goes_past_its_limit(texts in prop::collection::vec("(a|cp|x)\\.d?o?", 0..12)) {
            let texts: Vec<String> = texts.iter().enumerate().map(|(number, text)| format!("{text}{number}")).collect();
            let hosts: Vec<Candidate<'_>> = texts.iter().map(|text| candidate(text)).collect();
            let going = next(&fleet(), &hosts, 0);
            for (group, most) in [("a", 2), ("cp", 1), ("x", 1)] {
                let count = |is_so: &dyn Fn(&Candidate<'_>) -> bool| hosts.iter().filter(|host| host.group == group && is_so(host)).count();
                prop_assert!(count(&|host| host.is_out || going.contains(&host.name)) <= count(&|host| host.is_out).max(most));
            }
        }
    }
}
