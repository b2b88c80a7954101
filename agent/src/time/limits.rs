//! How far NTP, which anyone on the network can answer, may move the clock. Offsets are nanoseconds from our own time.

use std::time::Duration;

use super::sntp::SECOND;

/// Well inside the five minutes that certificates and kOps's tokens allow.
pub const LEEWAY: i128 = 60 * SECOND;

#[derive(Debug, Clone, Copy, Default)]
pub struct Situation {
    /// Where an authenticated server's clock is, and how long ago that was heard.
    pub server: Option<(i128, Duration)>,
    /// Where the image's date is.
    pub built: i128,
    /// Whether `time.servers` names the NTP server, as opposed to DHCP.
    pub is_configured: bool,
    pub is_enrolled: bool,
    /// Such a host checks the controller's certificate before it hears the time, and so must not run ahead.
    pub has_kops: bool,
    /// Whether this is a control-plane host that woke with no time of its own. It has no server to get one from.
    pub has_lost_time: bool,
    /// How far NTP has moved the clock of the enrolled host since the agent started, and how long ago that was.
    pub moved: (i128, Duration),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Objection {
    /// By this much.
    FarFromServer(i128),
    BeforeImage,
    /// Nothing can confirm so large a step.
    Unconfirmed,
}

/// With room for a clock that drifts by 200 ppm.
fn leeway_after(elapsed: Duration) -> i128 {
    LEEWAY + elapsed.as_nanos().cast_signed() / 5000
}

/// Why an NTP answer that would move the clock by `offset` is not followed.
pub fn objection(offset: i128, situation: &Situation) -> Option<Objection> {
    if let Some((server, age)) = situation.server {
        let gap = offset - server;
        return (gap.abs() > leeway_after(age)).then_some(Objection::FarFromServer(gap));
    }
    if offset < situation.built - LEEWAY {
        return Some(Objection::BeforeImage);
    }
    // The sum counts, so that many small steps get no further than one.
    let (moved, elapsed) = situation.moved;
    let total = moved + offset;
    let may_go_back = !situation.is_enrolled;
    let may_go_forward = situation.has_lost_time || !(situation.is_enrolled || situation.has_kops);
    let is_free = situation.is_configured || if total < 0 { may_go_back } else { may_go_forward };
    (!is_free && total.abs() > leeway_after(elapsed)).then_some(Objection::Unconfirmed)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const DAY: i128 = 86_400;

    fn new_host() -> Situation {
        Situation { built: -100 * DAY * SECOND, ..Situation::default() }
    }

    #[test]
    fn ntp_stays_near_the_authenticated_time_and_is_free_only_where_there_is_none() {
        let enrolled = Situation { is_enrolled: true, ..new_host() };
        let heard = |seconds: i128, age: u64| Some((seconds * SECOND, Duration::from_secs(age)));
        for (seconds, situation, is_followed) in [
            (59, Situation { server: heard(0, 0), ..enrolled }, true),
            (61, Situation { server: heard(0, 0), ..enrolled }, false),
            (-DAY, Situation { server: heard(0, 0), ..new_host() }, false),
            (DAY, Situation { server: heard(0, 0), is_configured: true, ..enrolled }, false),
            (DAY, Situation { server: heard(DAY, 0), ..enrolled }, true),
            (200, Situation { server: heard(0, 864_000), ..enrolled }, true),
            (30, enrolled, true),
            (DAY, enrolled, false),
            (-DAY, enrolled, false),
            (DAY, Situation { has_lost_time: true, ..enrolled }, true),
            (-DAY, Situation { has_lost_time: true, ..enrolled }, false),
            (-DAY, Situation { is_configured: true, ..enrolled }, true),
            (-101 * DAY, Situation { is_configured: true, ..enrolled }, false),
            (DAY, new_host(), true),
            (-600, Situation { has_kops: true, ..new_host() }, true),
            (DAY, Situation { has_kops: true, ..new_host() }, false),
        ] {
            assert_eq!(objection(seconds * SECOND, &situation).is_none(), is_followed, "{seconds} s: {situation:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_series_of_answers_leads_an_enrolled_host_away(steps in prop::collection::vec(-20..70_i128, 0..50), has_heard: bool) {
            let mut error = 0;
            for offset in steps.into_iter().map(|seconds| seconds * SECOND) {
                let server = has_heard.then_some((-error, Duration::ZERO));
                let situation = Situation { server, is_enrolled: true, moved: (error, Duration::ZERO), ..new_host() };
                if objection(offset, &situation).is_none() {
                    error += offset;
                }
                prop_assert!(error.abs() <= LEEWAY);
            }
        }
    }
}
