//! Whether a kubelet is alive, from the renewals of its Node's Lease.
//!
//! A Node's Ready condition proves nothing about the present: it stays for most of a minute after kubelet has gone. Nor
//! does one renewal, since a kubelet that exits while it starts has by then renewed its Lease, and so can keep its
//! Node Ready for ever. But PID 1 starts it at longer and longer intervals, where a running one keeps its pace.

/// In seconds, for the server to notice a renewal.
const POLLING: u64 = 5;
/// kubelet's default, in seconds. It renews the Lease four times as often.
pub const USUAL_DURATION: u64 = 40;

/// What a Lease says.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Renewal {
    /// By the host's clock, which is compared only with itself.
    pub milliseconds: i64,
    pub duration_seconds: u64,
}

/// Its times are the server's, in Unix seconds.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Heartbeat {
    /// Since when the Lease has been read without a failure.
    pub watched_since: u64,
    /// Why it could not be read last time.
    pub fault: Option<String>,
    last: Option<Renewal>,
    /// The start of the present run of renewals that came on time.
    steady_since: u64,
    /// When the last such renewal was seen.
    on_time_at: Option<u64>,
}

impl Heartbeat {
    pub fn new(now: u64) -> Self {
        Self { watched_since: now, steady_since: now, ..Self::default() }
    }

    /// One and a half times kubelet's interval, in seconds.
    fn longest_gap(&self) -> u64 {
        self.last.map_or(USUAL_DURATION, |last| last.duration_seconds) * 3 / 8
    }

    /// Takes in a reading of the Lease, which a Node that has just registered may lack.
    pub fn observe(&mut self, reading: Result<Option<Renewal>, String>, now: u64) {
        self.fault = reading.as_ref().err().cloned();
        if self.fault.is_some() {
            self.watched_since = now;
        }
        let Ok(Some(renewal)) = reading else { return };
        let gap = self.last.replace(renewal).map(|last| renewal.milliseconds.abs_diff(last.milliseconds));
        match gap {
            Some(0) => {}
            Some(gap) if gap <= self.longest_gap() * 1000 => self.on_time_at = Some(now),
            _ => self.steady_since = now,
        }
    }

    pub fn is_on_time(&self, now: u64) -> bool {
        self.on_time_at.is_some_and(|at| at >= self.steady_since && now <= at + self.longest_gap() + POLLING)
    }

    /// Whether kubelet has kept its pace for so many `seconds` after `start`, and still does.
    pub fn is_steady(&self, start: u64, seconds: u64, now: u64) -> bool {
        let earliest = (start + POLLING).max(self.steady_since) + seconds;
        self.is_on_time(now) && self.on_time_at.is_some_and(|at| at >= earliest)
    }

    /// Whether kubelet has been watched for several intervals, and has kept none of them.
    pub fn is_lost(&self, now: u64) -> bool {
        now > self.on_time_at.unwrap_or(0).max(self.watched_since) + 4 * self.longest_gap()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Polls each second for ten minutes, while the Lease is renewed after each of these `gaps`. Returns when it was
    /// first steady for a minute, and whether it is lost at the end. The host's clock is far off.
    fn watch(gaps: impl Iterator<Item = u64>) -> (Option<u64>, bool) {
        let mut times = vec![0];
        gaps.take(100).for_each(|gap| times.push(times[times.len() - 1] + gap));
        let mut heartbeat = Heartbeat::new(0);
        let mut steady = None;
        for now in 0..600 {
            let last = times.iter().rfind(|time| **time <= now * 1000).unwrap().cast_signed();
            heartbeat.observe(Ok(Some(Renewal { milliseconds: last - 7_200_000, duration_seconds: 40 })), now);
            steady = steady.or(heartbeat.is_steady(0, 60, now).then_some(now));
        }
        (steady, heartbeat.is_lost(600))
    }

    #[test]
    fn a_running_kubelet_is_steady_and_one_that_has_gone_is_lost() {
        assert_eq!(watch(std::iter::repeat(10_400)), (Some(73), false));
        assert_eq!(watch([10_000, 25_000].into_iter().chain(std::iter::repeat(10_000))), (Some(95), false));
        assert_eq!(watch(std::iter::empty()), (None, true));
    }

    #[test]
    fn a_kubelet_that_renews_at_each_start_and_exits_is_never_steady() {
        for lifetime in (500..30_000).step_by(250) {
            let delays = std::iter::successors(Some(500), |delay: &u64| Some((delay * 2).min(30_000)));
            assert_eq!(watch(delays.map(|delay| lifetime + delay)), (None, true), "{lifetime} ms");
        }
    }

    #[test]
    fn a_lease_that_cannot_be_read_says_nothing_of_kubelet() {
        let mut heartbeat = Heartbeat::new(0);
        heartbeat.observe(Err("forbidden".into()), 500);
        assert!(!heartbeat.is_lost(500) && !heartbeat.is_on_time(500));
    }
}
