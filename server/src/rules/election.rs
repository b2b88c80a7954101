//! Who may take a Lease. As in Kubernetes, no clocks are compared: a Lease has run out once it has been seen unchanged
//! for its duration.

use std::time::Duration;

/// The version of a Lease that was seen last, and since when by a clock that nobody can set.
#[derive(Default)]
pub struct Observer {
    version: String,
    since: Duration,
}

impl Observer {
    /// For how long the Lease has had this `version`.
    pub fn age(&mut self, version: &str, now: Duration) -> Duration {
        if self.version != version {
            *self = Self { version: version.into(), since: now };
        }
        now.saturating_sub(self.since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_ages_from_when_it_was_first_seen_as_it_is() {
        let mut observer = Observer::default();
        let looks = [("1", 500), ("1", 514), ("2", 516), ("2", 531), ("1", 532)];
        let ages = looks.map(|(version, now)| observer.age(version, Duration::from_secs(now)).as_secs());
        assert_eq!(ages, [0, 14, 0, 15, 0]);
    }
}
