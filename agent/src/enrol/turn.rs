//! When a host takes a new authority of the API server. That restarts kubelet, which takes probed pods out of their
//! Services for a moment, so hosts that are running take turns.

use std::time::Duration;

use tokio::time::Instant;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Turn {
    /// It has not heard from the server yet, and may have slept through a rotation.
    #[default]
    Unheard,
    Agreed,
    At(Instant),
    /// The server has yet to hear that the host has taken it.
    Taken,
}

impl Turn {
    pub fn next(self, is_new: bool, wait: Duration, now: Instant) -> Self {
        match self {
            _ if !is_new => Self::Agreed,
            Self::Agreed if !wait.is_zero() => Self::At(now + wait),
            Self::At(time) if now < time => self,
            _ => Self::Taken,
        }
    }

    pub fn needs_calls(self) -> bool {
        matches!(self, Self::At(_) | Self::Taken)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_host_that_has_seen_the_change_waits_and_only_once() {
        let (start, wait) = (Instant::now(), Duration::from_secs(40));
        let waiting = Turn::At(start + wait);
        for (turn, is_new, passed, next) in [
            (Turn::Unheard, true, 0, Turn::Taken),
            (Turn::Unheard, false, 0, Turn::Agreed),
            (Turn::Agreed, true, 0, waiting),
            (waiting, true, 39, waiting),
            (waiting, true, 40, Turn::Taken),
            (waiting, false, 1, Turn::Agreed),
            (Turn::Taken, false, 0, Turn::Agreed),
        ] {
            assert_eq!(turn.next(is_new, wait, start + Duration::from_secs(passed)), next, "{turn:?}");
        }
        assert_eq!(Turn::Agreed.next(true, Duration::ZERO, start), Turn::Taken);
    }
}
