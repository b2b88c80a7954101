//! What etcd's members need: their quota, and when one is worth defragmenting.

use serde::{Deserialize, Serialize};

const MIB: u64 = 1 << 20;
/// What etcd has if it is given none.
const USUAL_QUOTA: u64 = 2048 * MIB;

/// One member's database. The sizes are in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    pub size: u64,
    pub in_use: u64,
    pub quota: u64,
    pub revision: u64,
    pub is_leader: bool,
}

/// The database is mapped into memory, and a snapshot and a defragmentation each need room for copies. One that has
/// grown under etcd's usual quota is not made full by a smaller one.
pub fn quota(memory: u64, disk: u64, size: u64) -> u64 {
    (memory / 2).min(disk / 8).clamp(256 * MIB, 8192 * MIB).max((2 * size).min(USUAL_QUOTA))
}

impl Usage {
    /// From etcd's `/metrics`.
    pub fn parse(metrics: &str) -> Option<Self> {
        #[allow(clippy::cast_possible_truncation, reason = "these are whole numbers, written as floats")]
        let read = |name: &str| {
            let value = metrics.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))?;
            Some(value.parse::<f64>().ok()? as u64)
        };
        Some(Self {
            size: read("etcd_mvcc_db_total_size_in_bytes")?,
            in_use: read("etcd_mvcc_db_total_size_in_use_in_bytes")?,
            quota: read("etcd_server_quota_backend_bytes")?,
            revision: read("etcd_debugging_mvcc_current_revision")?,
            is_leader: read("etcd_server_is_leader")? == 1,
        })
    }

    /// A member answers nothing meanwhile, so it must gain much, or be near its quota and gain some.
    pub fn is_fragmented(&self) -> bool {
        let free = self.size.saturating_sub(self.in_use);
        let is_mostly_free = free > self.in_use && free >= (self.quota / 8).min(100 * MIB);
        is_mostly_free || (self.size > self.quota / 5 * 4 && free > self.quota / 10)
    }

    pub fn has_room(&self) -> bool {
        self.size < self.quota / 10 * 9
    }
}

impl std::fmt::Display for Usage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [size, in_use, quota] = [self.size, self.in_use, self.quota].map(|bytes| bytes.div_ceil(MIB));
        write!(f, "{size} of {quota} MiB, with {in_use} in use")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_quota_suits_the_machine_and_leaves_room_for_what_is_there() {
        for (memory, disk, size, expected) in [
            (1024, 30_000, 0, 512),
            (16_384, 8000, 0, 1000),
            (262_144, 2_000_000, 0, 8192),
            (1024, 1000, 0, 256),
            (1024, 30_000, 600, 1200),
            (1024, 30_000, 1900, 2048),
        ] {
            assert_eq!(quota(memory * MIB, disk * MIB, size * MIB) / MIB, expected);
        }
    }

    #[test]
    fn a_member_is_defragmented_only_for_a_gain() {
        for (size, in_use, is_due) in
            [(90, 5, false), (200, 50, true), (300, 200, false), (850, 700, true), (850, 800, false)]
        {
            let usage = Usage { size: size * MIB, in_use: in_use * MIB, quota: 1000 * MIB, ..Usage::default() };
            assert_eq!(usage.is_fragmented(), is_due, "{usage}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_member_is_defragmented_twice_running(in_use in 0..1_u64 << 34, quota in 16 * MIB..1 << 34) {
            let usage = Usage { size: in_use + MIB, in_use, quota, ..Usage::default() };
            prop_assert!(!usage.is_fragmented());
        }
    }
}
