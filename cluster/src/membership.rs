//! The next step from etcd's members as they are to those of the cluster file.
//!
//! A new member is a learner until it has caught up, so one that never starts costs no vote. Those that must go leave
//! first, so a dead one never counts against a majority that it need not.

use crate::file::Listed;
use crate::protocol::{Member, MemberStatus, peer_url};

/// Hosts are given by their place in the cluster file, and members by their ids.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step {
    /// Begin an empty cluster on the first host.
    Found,
    /// Any one of these. etcd refuses a choice that would lose its majority.
    Remove(Vec<u64>),
    /// Its data is that of a member that was removed.
    StopEtcd(usize),
    Move(u64, usize),
    Add(usize),
    /// Start it, with these peers.
    Join(usize, Vec<String>),
    Promote(u64, usize),
    Wait(String),
    Refuse(String),
    Done,
}

pub fn is_of(member: &Member, (host, status): &(&Listed, MemberStatus)) -> bool {
    let is_there = member.urls.contains(&peer_url(host.address));
    match status.etcd {
        Some((_, id)) => member.id == id,
        None if member.name.is_empty() => is_there,
        None => status.has_bootstrap && (is_there || member.name == host.name.as_str()),
    }
}

/// The members that must go, but for any at the address of a listed host, which has shown that it lacks their data.
pub fn unlisted<'a>(hosts: &[(&Listed, MemberStatus)], members: &'a [Member]) -> Vec<&'a Member> {
    let is_listed = |member: &Member| {
        hosts.iter().any(|entry| is_of(member, entry) || member.urls.contains(&peer_url(entry.0.address)))
    };
    members.iter().filter(|member| !is_listed(member)).collect()
}

/// `members` is `None` if no majority answers. `is_founded` says that the cluster has run before.
pub fn next(hosts: &[(&Listed, MemberStatus)], members: Option<&[Member]>, is_founded: bool) -> Step {
    let answering = || hosts.iter().filter_map(|(host, status)| Some((&host.name, status.etcd?.0)));
    if hosts.iter().all(|(_, status)| !status.has_bootstrap) {
        let cause = "no host in the file has etcd's data; list one that has, or run `billet cluster restore`";
        return if is_founded { Step::Refuse(cause.into()) } else { Step::Found };
    } else if let Some(((one, _), (other, _))) = answering().zip(answering().skip(1)).find(|(a, b)| a.1 != b.1) {
        let advice = "empty the one that is out of date with `billet reset --etcd`, or run `billet cluster restore`";
        return Step::Refuse(format!("{one} and {other} hold the data of different etcd clusters; {advice}"));
    }
    let Some(members) = members else {
        return Step::Wait("a majority of etcd's members to answer".into());
    };
    let unowned = members.iter().filter(|member| !hosts.iter().any(|host| is_of(member, host)));
    let stale: Vec<u64> = unowned.map(|member| member.id).collect();
    if !stale.is_empty() {
        return Step::Remove(stale);
    }
    let step = |(index, entry): (usize, &(&Listed, MemberStatus))| {
        let ((host, status), own) = (entry, members.iter().find(|member| is_of(member, entry)));
        let peer = |member: &Member| {
            let name = if Some(member) == own { host.name.as_str() } else { &member.name };
            format!("{name}={}", member.urls.concat())
        };
        // Lower ones come first: etcd has one learner at a time, and adds none while a member is silent.
        match own {
            None if status.has_bootstrap => (0, Step::StopEtcd(index)),
            None => (3, Step::Add(index)),
            Some(own) if own.urls != [peer_url(host.address)] => (0, Step::Move(own.id, index)),
            Some(own) if own.name.is_empty() => (1, Step::Join(index, members.iter().map(peer).collect())),
            Some(_) if status.etcd.is_none() => (2, Step::Wait(format!("etcd to answer on {}", host.name))),
            Some(own) if own.is_learner => (1, Step::Promote(own.id, index)),
            Some(_) => (4, Step::Done),
        }
    };
    hosts.iter().enumerate().map(step).min_by_key(|(rank, _)| *rank).map_or(Step::Done, |(_, step)| step)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn listed(number: u8) -> Listed {
        Listed { name: format!("h{number}").parse().unwrap(), address: [192, 0, 2, number].into() }
    }

    fn member(number: u8) -> Member {
        let urls = vec![peer_url(listed(number).address)];
        Member { id: number.into(), name: format!("h{number}"), urls, is_learner: false }
    }

    fn running(cluster: u64, id: u64) -> MemberStatus {
        MemberStatus { has_bootstrap: true, etcd: Some((cluster, id)), ..MemberStatus::default() }
    }

    #[test]
    fn data_is_never_begun_anew_or_given_up_by_chance() {
        let (one, two, silent) =
            (listed(1), listed(2), MemberStatus { has_bootstrap: true, ..MemberStatus::default() });
        let both = [member(1), member(2)];
        let step = |second: MemberStatus, members| next(&[(&one, running(7, 1)), (&two, second)], members, true);
        assert_eq!(next(&[(&one, MemberStatus::default())], None, false), Step::Found);
        assert!(matches!(next(&[(&one, MemberStatus::default())], None, true), Step::Refuse(_)));
        assert!(matches!(step(running(8, 2), Some(&both[..1])), Step::Refuse(_)));
        assert!(matches!(step(MemberStatus::default(), None), Step::Wait(_)));
        assert!(matches!(step(silent.clone(), Some(&both)), Step::Wait(_)));
        assert_eq!(step(silent, Some(&both[..1])), Step::StopEtcd(1));
        assert_eq!(step(MemberStatus::default(), Some(&both)), Step::Remove(vec![2]));
        assert_eq!(step(running(7, 2), Some(&both)), Step::Done);
        assert_eq!(next(&[(&two, running(7, 1))], Some(&both[..1]), true), Step::Move(1, 0));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// Host 1 is sound. Each other may be listed, be a member, and have its data.
        #[test]
        fn any_mix_ends_with_the_listed_hosts_as_voters(others in prop::collection::vec(any::<[bool; 3]>(), 0..6)) {
            let all: Vec<(u8, [bool; 3])> = (1..).zip([[true; 3]].into_iter().chain(others)).collect();
            let mut members: Vec<Member> = all.iter().filter(|(_, is)| is[1]).map(|(n, _)| member(*n)).collect();
            let file: Vec<_> = all.iter().filter(|(_, is)| is[0]).map(|(n, is)| (listed(*n), *n, is)).collect();
            let status = |number: u8, is: &[bool; 3]| MemberStatus {
                has_bootstrap: is[2],
                etcd: (is[1] && is[2]).then_some((7, number.into())),
                ..MemberStatus::default()
            };
            let mut hosts: Vec<_> = file.iter().map(|(host, number, is)| (host, status(*number, is))).collect();
            let sound: Vec<u64> = hosts.iter().filter_map(|(_, status)| Some(status.etcd?.1)).collect();
            for fresh in 100..140 {
                match next(&hosts, Some(&members), true) {
                    Step::Remove(ids) => members.retain(|member| member.id != ids[0]),
                    Step::StopEtcd(index) => hosts[index].1 = MemberStatus::default(),
                    Step::Add(index) => {
                        let urls = vec![peer_url(hosts[index].0.address)];
                        members.push(Member { id: fresh, urls, is_learner: true, ..Member::default() });
                    }
                    Step::Join(index, peers) => {
                        prop_assert!(peers.len() == members.len() && peers.iter().all(|peer| peer.starts_with('h')));
                        let new = members.last_mut().unwrap();
                        (new.name, hosts[index].1) = (hosts[index].0.name.to_string(), running(7, new.id));
                    }
                    Step::Promote(id, _) => members.iter_mut().for_each(|one| one.is_learner &= one.id != id),
                    step => prop_assert_eq!(step, Step::Done),
                }
                prop_assert!(members.iter().filter(|member| member.is_learner).count() <= 1);
                prop_assert!(sound.iter().all(|id| members.iter().any(|member| member.id == *id)));
            }
            prop_assert_eq!((next(&hosts, Some(&members), true), members.len()), (Step::Done, hosts.len()));
        }
    }
}
