//! Bounds on what strangers can make the server hold or do. Approved hosts are outside all that strangers share.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::crds::objects::Report;

pub const MAX_PENDING: usize = 1024;
pub const MAX_PENDING_PER_SOURCE: usize = 64;
/// How often a host that is still there has its `lastSeen` written, in seconds.
pub const REFRESH: u64 = 600;
/// How long a pending host must be silent before a newcomer may take its place, in seconds.
const STALE: u64 = 3 * REFRESH;

/// Finds a place for a new pending record: `None` if there is room, or else the stale record to drop.
pub fn make_room<'a>(pending: &[&'a Report], source: IpAddr, now: u64) -> Result<Option<&'a Report>, String> {
    let own: Vec<&Report> = pending.iter().copied().filter(|report| report.source == source).collect();
    let (rivals, whose) = match (own.len(), pending.len()) {
        (MAX_PENDING_PER_SOURCE.., _) => (&own[..], format!(" from {source}")),
        (_, MAX_PENDING..) => (pending, String::new()),
        _ => return Ok(None),
    };
    let stalest = rivals.iter().copied().min_by_key(|report| report.last_seen);
    stalest.filter(|report| now.saturating_sub(report.last_seen) > STALE).map(Some).ok_or_else(|| {
        format!("{} hosts{whose} already await review; review those, or approve this one from its file", rivals.len())
    })
}

/// Allows a burst of events, then one per interval.
#[derive(Debug, Clone)]
pub struct Rate {
    interval: Duration,
    burst: u32,
    /// When the allowance will be whole again.
    full_at: Option<Instant>,
}

impl Rate {
    pub const fn new(interval: Duration, burst: u32) -> Self {
        Self { interval, burst, full_at: None }
    }

    pub fn allow(&mut self, now: Instant) -> bool {
        let full_at = self.full_at.map_or(now, |at| at.max(now)) + self.interval;
        let allowed = full_at <= now + self.interval * self.burst;
        if allowed {
            self.full_at = Some(full_at);
        }
        allowed
    }
}

/// Given who owns each connection of a full pool, oldest first, picks the oldest of the owner that has most.
pub fn victim<Owner: Eq + Hash>(owners: &[Owner]) -> Option<usize> {
    let mut counts: HashMap<&Owner, usize> = HashMap::new();
    owners.iter().for_each(|owner| *counts.entry(owner).or_default() += 1);
    let most = counts.values().max()?;
    owners.iter().position(|owner| counts.get(owner) == Some(most))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn source(n: usize) -> IpAddr {
        [192, 0, 2, u8::try_from(n).unwrap()].into()
    }

    #[test]
    fn a_flood_fills_only_its_share_and_pushes_out_only_the_stale() {
        let statement = crate::rules::statement(1, "a");
        let report = |n| Report::new(statement.clone(), source(n / 64), 1000 + n as u64);
        let all: Vec<Report> = (0..MAX_PENDING).map(report).collect();
        let all: Vec<&Report> = all.iter().collect();
        assert_eq!(make_room(&all[..63], source(0), 1000), Ok(None));
        assert!(make_room(&all[..64], source(0), 1000).unwrap_err().starts_with("64 hosts from 192.0.2.0 already"));
        assert_eq!(make_room(&all[..64], source(1), 1000), Ok(None));
        assert!(make_room(&all, source(99), 1000 + STALE).unwrap_err().starts_with("1024 hosts already"));
        assert_eq!(make_room(&all, source(99), 1001 + STALE), Ok(Some(all[0])));
        assert_eq!(make_room(&all, source(1), 9000), Ok(Some(all[64])));
    }

    #[test]
    fn a_rate_allows_its_burst_and_then_one_per_interval() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let mut rate = Rate::new(second, 3);
        let mut allowed = |at: u32| (0..10).filter(|_| rate.allow(start + second * at)).count();
        assert_eq!([allowed(0), allowed(1), allowed(3), allowed(100)], [3, 1, 2, 3]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_lone_connection_outlives_a_flood(flood in prop::collection::vec(1..4_u8, 4..50), place: prop::sample::Index) {
            let mut owners = flood;
            owners.insert(place.index(owners.len()), 0);
            let victim = victim(&owners).unwrap();
            prop_assert_ne!(owners[victim], 0);
            prop_assert!(!owners[..victim].contains(&owners[victim]));
        }
    }
}
