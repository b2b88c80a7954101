//! Decides whether a release that is on trial is kept.

use std::time::Duration;

use super::health::Health;
use super::ledger::Fault;

/// It must be well for so long without a break. What the cluster says just after a boot may date from before it.
const STEADY: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Keep,
    /// With what for.
    Wait(String),
    GoBack(Fault),
}

/// Its times count from the boot.
pub struct Trial {
    length: Duration,
    pub deadline: Duration,
    well_since: Option<Duration>,
}

impl Trial {
    pub fn new(length: Duration, now: Duration) -> Self {
        Self { length, deadline: now + length, well_since: None }
    }

    pub fn judge(&mut self, health: Health, now: Duration) -> Verdict {
        let is_well = matches!(health, Health::Well | Health::Settling(_));
        self.well_since = is_well.then(|| self.well_since.unwrap_or(now));
        let is_silence = matches!(health, Health::Silence(_));
        match health {
            Health::Well if self.well_since.is_some_and(|since| now >= since + STEADY) => Verdict::Keep,
            Health::Well => Verdict::Wait("all is well so far".into()),
            Health::Settling(cause) => Verdict::Wait(cause),
            Health::Outage(cause) => {
                self.deadline = now + self.length;
                Verdict::Wait(format!("{cause}; the trial waits for that to end"))
            }
            Health::Silence(cause) | Health::Ill(cause) if now < self.deadline => Verdict::Wait(cause),
            Health::Silence(cause) | Health::Ill(cause) => {
                Verdict::GoBack(Fault { cause: format!("after {} s, {cause}", self.length.as_secs()), is_silence })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A letter for each five seconds. Returns the step of the verdict, and the verdict.
    fn play(story: &str) -> Option<(usize, Verdict)> {
        let mut trial = Trial::new(Duration::from_secs(20), Duration::ZERO);
        let health = |letter| match letter {
            'w' => Health::Well,
            'y' => Health::Settling(String::new()),
            'o' => Health::Outage(String::new()),
            's' => Health::Silence(String::new()),
            _ => Health::Ill(String::new()),
        };
        let verdicts = (0..).zip(story.chars()).map(|(n, c)| trial.judge(health(c), Duration::from_secs(5 * n)));
        verdicts.enumerate().find(|(_, verdict)| !matches!(verdict, Verdict::Wait(_)))
    }

    #[test]
    fn a_release_must_be_steadily_well_before_its_deadline() {
        let back = |is_silence| Verdict::GoBack(Fault { cause: "after 20 s, ".into(), is_silence });
        assert_eq!(play("siwww"), Some((4, Verdict::Keep)));
        assert_eq!(play("wwiwwi"), Some((5, back(false))));
        assert_eq!(play("iyyyyyw"), Some((6, Verdict::Keep)));
        assert_eq!(play("iyyyyyi"), Some((6, back(false))));
        assert_eq!(play("sssss"), Some((4, back(true))));
        assert_eq!(play("sooooooooosiwww"), Some((14, Verdict::Keep)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

        #[test]
        fn a_known_outage_never_sends_a_host_back_and_all_else_ends(outage in "[wo]{40}", other in "[wsi]{8}") {
            prop_assert!(!matches!(play(&outage), Some((_, Verdict::GoBack(_)))));
            prop_assert!(play(&other).is_some());
        }
    }
}
