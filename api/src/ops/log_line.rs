//! When a line of a log was written and how grave it is, by the forms of the programs on a host.

use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Severity {
    Debug,
    Info,
    Warning,
    Error,
}

/// The present and the boot, each since the epoch. Kubernetes's lines have no year, and the kernel's count from the boot.
#[derive(Debug, Clone, Copy)]
pub struct Clock {
    pub now: Duration,
    pub booted: Duration,
}

fn rfc3339(text: &str) -> Option<Duration> {
    humantime::parse_rfc3339(text).ok()?.duration_since(UNIX_EPOCH).ok()
}

/// Such as `I0102 06:36:11.925288`.
fn klog(line: &str, now: Duration) -> Option<Duration> {
    let rest = line.strip_prefix(['I', 'W', 'E', 'F'])?;
    let (month, day, time) = (rest.get(..2)?, rest.get(2..4)?, rest.get(5..20)?);
    let latest = now + Duration::from_secs(86_400);
    let year: u32 = crate::text::timestamp(latest.as_secs()).get(..4)?.parse().ok()?;
    [year, year - 1]
        .into_iter()
        .find_map(|year| rfc3339(&format!("{year}-{month}-{day}T{time}Z")).filter(|at| *at <= latest))
}

/// Since the epoch. `None` for a line that goes on from the one before, as in a stack trace.
pub fn time(line: &str, clock: Clock) -> Option<Duration> {
    let quoted = |key: &str| rfc3339(line.split_once(key)?.1.split('"').next()?);
    if let Some(rest) = line.strip_prefix('[') {
        let seconds = rest.split_once(']')?.0.trim().parse().ok()?;
        clock.booted.checked_add(Duration::try_from_secs_f64(seconds).ok()?)
    } else if line.starts_with("time=\"") {
        quoted("time=\"")
    } else if line.starts_with('{') {
        quoted("\"stageTimestamp\":\"")
    } else {
        rfc3339(line.split(' ').next()?).or_else(|| klog(line, clock.now))
    }
}

pub fn severity(line: &str) -> Severity {
    let mut words = line.split_whitespace();
    let (first, second) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    let letter = first.split_at_checked(1).filter(|(_, date)| date.len() == 4 && date.parse::<u16>().is_ok());
    match (letter.map_or("", |(letter, _)| letter), second) {
        ("E" | "F", _) | (_, "ERROR" | "level=error" | "level=fatal" | "level=panic") => Severity::Error,
        ("W", _) | (_, "WARN" | "level=warning") => Severity::Warning,
        (_, "DEBUG" | "TRACE" | "level=debug" | "level=trace") => Severity::Debug,
        _ => Severity::Info,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn clock() -> Clock {
        Clock { now: rfc3339("2027-01-01T00:10:00Z").unwrap(), booted: rfc3339("2026-12-31T23:00:00Z").unwrap() }
    }

    #[test]
    fn each_programs_lines_are_read() {
        use Severity::{Error, Info, Warning};
        for (line, at, level) in [
            ("2027-01-01T00:01:02.500000Z  WARN a", "2027-01-01T00:01:02.5Z", Warning),
            ("2027-01-01T00:01:02Z init: rebooting", "2027-01-01T00:01:02Z", Info),
            ("[   61.250000] eth0: link up", "2026-12-31T23:01:01.25Z", Info),
            ("time=\"2027-01-01T00:01:02.123456789Z\" level=error msg=a", "2027-01-01T00:01:02.123456789Z", Error),
            ("E0101 00:01:02.000001     262 a.go:1] a", "2027-01-01T00:01:02.000001Z", Error),
            ("W1231 23:59:59.000000     262 a.go:1] a", "2026-12-31T23:59:59Z", Warning),
            ("{\"kind\":\"Event\",\"stageTimestamp\":\"2027-01-01T00:01:02.000000Z\"}", "2027-01-01T00:01:02Z", Info),
            ("\tgoroutine 1 [running]:", "", Info),
            ("[-1] a", "", Info),
        ] {
            assert_eq!((time(line, clock()), severity(line)), (rfc3339(at), level), "{line}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(25), ..ProptestConfig::default() })]
        #[test]
        fn no_line_of_kubernetes_is_put_more_than_a_day_ahead(line in "[IWé][0-9é]{4} [0-2][0-9]:[0-5][0-9]:00.[0-9é]{0,7}") {
            severity(&line);
            prop_assert!(time(&line, clock()).is_none_or(|at| at <= clock().now + Duration::from_secs(86_400)));
        }
    }
}
