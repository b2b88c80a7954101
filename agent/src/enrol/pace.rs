//! How soon the next round of calls follows, and on which connection.

use std::time::Duration;

/// How a round ended, which sets the pause before the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Round {
    Current,
    /// It waits in a pool.
    Free,
    AwaitingReview,
    TurnedDown,
    Failed,
}

/// `streak` counts the rounds before this one that ended alike.
pub fn pause(round: Round, streak: u32, jitter: u8) -> Duration {
    let seconds = match round {
        Round::Current | Round::Free => 60,
        // Someone is likely to be watching in the first minutes.
        Round::AwaitingReview => (2 + streak / 60).min(10),
        Round::TurnedDown => (5 + streak).min(30),
        Round::Failed => 2_u32.saturating_pow(streak).min(30),
    };
    // From 80 to 100 %, so that a rack that was switched on together drifts apart.
    Duration::from_secs(seconds.into()) * (1024 + u32::from(jitter)) / 1280
}

/// Whether a connection of this `age` can serve for the next round, which spares the handshake that is most of what an
/// idle host does. It is given up before the server would end it, and by each host at another time.
pub fn is_worth_keeping(round: Round, is_busy: bool, age: Duration, jitter: u8) -> bool {
    [Round::Current, Round::Free].contains(&round) && !is_busy && age.as_secs() < 600 + u64::from(jitter)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_but_stay_short() {
        let seconds = |round, streak| pause(round, streak, u8::MAX).as_secs_f32().round();
        assert_eq!(
            [0, 1, 4, 5, u32::MAX - 9].map(|streak| seconds(Round::Failed, streak)),
            [1.0, 2.0, 16.0, 30.0, 30.0]
        );
        assert_eq!([0, 60, u32::MAX].map(|streak| seconds(Round::AwaitingReview, streak)), [2.0, 3.0, 10.0]);
        assert_eq!(pause(Round::Current, 0, 0), Duration::from_secs(48));
    }

    #[test]
    fn only_a_settled_host_keeps_its_connection_and_never_until_the_server_ends_it() {
        let keeps = |round, is_busy, age, jitter| is_worth_keeping(round, is_busy, Duration::from_secs(age), jitter);
        assert!(keeps(Round::Current, false, 599, 0));
        assert!(!keeps(Round::Current, false, 600, 0) && keeps(Round::Current, false, 600, 1));
        assert!(!keeps(Round::Current, false, 1200 - 3 * billet_api::enrol::message::HOLD, u8::MAX));
        // Only a new connection proves a config that is on trial.
        assert!(!keeps(Round::Current, true, 0, 0));
        for round in [Round::AwaitingReview, Round::TurnedDown, Round::Failed] {
            assert!(!keeps(round, false, 0, 0));
        }
    }
}
