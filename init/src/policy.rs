//! When a service is started, stopped and killed. No process or clock is touched here.

use std::time::{Duration, Instant};

use crate::services::Spec;

const FIRST_DELAY: Duration = Duration::from_millis(500);
const LONGEST_DELAY: Duration = Duration::from_secs(30);
/// A service that ran this long has its earlier failures forgotten.
const HEALTHY: Duration = Duration::from_secs(60);
/// From SIGTERM to SIGKILL.
pub const GRACE: Duration = Duration::from_secs(10);
/// A service that has sent a heartbeat is stuck if it sends none for this long. A slow disk holds it up for less.
pub const MAX_SILENCE: Duration = Duration::from_secs(120);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Action {
    Start(Spec),
    Terminate,
    Kill,
    /// Kill it, because its heartbeat has stopped. That counts as a failure.
    KillStuck,
    /// Nothing, until this time or the next event.
    Wait(Option<Instant>),
}

#[derive(Debug, Default)]
enum Phase {
    #[default]
    Idle,
    Resting {
        until: Instant,
    },
    Running {
        since: Instant,
    },
    Outdated,
    Stopping {
        deadline: Instant,
    },
    Killed,
}

#[derive(Debug, Default)]
pub struct Policy {
    wanted: Option<Spec>,
    phase: Phase,
    failures: u32,
    /// Of the process that runs.
    last_heartbeat: Option<Instant>,
}

impl Policy {
    pub fn want(&mut self, spec: Option<&Spec>) {
        if self.wanted.as_ref() != spec {
            (self.wanted, self.failures) = (spec.cloned(), 0);
            match self.phase {
                Phase::Running { .. } => self.phase = Phase::Outdated,
                Phase::Resting { .. } => self.phase = Phase::Idle,
                _ => {}
            }
        }
    }

    /// For a process that is found running.
    pub fn adopt(&mut self, now: Instant) {
        self.phase = Phase::Running { since: now };
    }

    pub fn note_heartbeat(&mut self, now: Instant) {
        self.last_heartbeat = Some(now);
    }

    pub fn failures(&self) -> u32 {
        self.failures
    }

    /// What to do now. The policy takes it that this is done.
    pub fn next(&mut self, now: Instant) -> Action {
        if let (Phase::Running { .. }, Some(last)) = (&self.phase, self.last_heartbeat) {
            if now < last + MAX_SILENCE {
                return Action::Wait(Some(last + MAX_SILENCE));
            }
            self.last_heartbeat = None;
            return Action::KillStuck;
        }
        let (phase, action) = match (&self.phase, &self.wanted) {
            (Phase::Resting { until: time } | Phase::Stopping { deadline: time }, _) if now < *time => {
                return Action::Wait(Some(*time));
            }
            (Phase::Idle | Phase::Resting { .. }, Some(spec)) => {
                (Phase::Running { since: now }, Action::Start(spec.clone()))
            }
            (Phase::Outdated, _) => (Phase::Stopping { deadline: now + GRACE }, Action::Terminate),
            (Phase::Stopping { .. }, _) => (Phase::Killed, Action::Kill),
            _ => return Action::Wait(None),
        };
        self.phase = phase;
        action
    }

    /// The process has ended, or never began. Returns the delay before the next try, unless it was told to end.
    pub fn ended(&mut self, now: Instant) -> Option<Duration> {
        self.last_heartbeat = None;
        let Phase::Running { since } = std::mem::take(&mut self.phase) else { return None };
        self.failures = if now - since >= HEALTHY { 1 } else { self.failures.saturating_add(1) };
        let delay = FIRST_DELAY.saturating_mul(2_u32.saturating_pow(self.failures - 1)).min(LONGEST_DELAY);
        self.phase = Phase::Resting { until: now + delay };
        Some(delay)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spec(stamp: &str) -> Spec {
        Spec { command: vec!["x".into()], stamp: stamp.into(), ..Spec::default() }
    }

    #[test]
    fn a_service_is_killed_only_once_its_heartbeat_has_begun_and_then_stopped() {
        let (start, mut policy) = (Instant::now(), Policy::default());
        policy.want(Some(&Spec::default()));
        policy.next(start);
        let late = start + 10 * MAX_SILENCE;
        assert_eq!(policy.next(late), Action::Wait(None));

        policy.note_heartbeat(late);
        assert_eq!(policy.next(late + MAX_SILENCE / 2), Action::Wait(Some(late + MAX_SILENCE)));
        assert_eq!(policy.next(late + MAX_SILENCE), Action::KillStuck);
        assert_eq!(policy.next(late + MAX_SILENCE), Action::Wait(None));

        assert_eq!(policy.ended(late + MAX_SILENCE), Some(FIRST_DELAY));
        assert_eq!(policy.next(late + 2 * MAX_SILENCE), Action::Start(Spec::default()));
        assert_eq!(policy.next(late + 9 * MAX_SILENCE), Action::Wait(None));
    }

    #[test]
    fn a_crashing_service_is_retried_for_ever_with_a_capped_delay() {
        let (mut policy, mut now, mut delays) = (Policy::default(), Instant::now(), Vec::new());
        policy.want(Some(&spec("a")));
        for _ in 0..100 {
            assert_eq!(policy.next(now), Action::Start(spec("a")));
            let delay = policy.ended(now).unwrap();
            assert_eq!(policy.next(now), Action::Wait(Some(now + delay)));
            now += delay;
            delays.push(delay.as_millis());
        }
        assert_eq!(delays[..8], [500, 1000, 2000, 4000, 8000, 16_000, 30_000, 30_000]);
        assert_eq!(delays[99], 30_000);
        policy.next(now);
        assert_eq!(policy.ended(now + HEALTHY), Some(FIRST_DELAY));
    }

    #[test]
    fn only_a_changed_spec_restarts_and_a_stubborn_process_is_killed() {
        let (mut policy, now) = (Policy::default(), Instant::now());
        policy.want(Some(&spec("a")));
        policy.next(now);
        policy.want(Some(&spec("a")));
        assert_eq!(policy.next(now), Action::Wait(None));
        policy.want(Some(&spec("b")));
        assert_eq!(policy.next(now), Action::Terminate);
        assert_eq!(policy.next(now), Action::Wait(Some(now + GRACE)));
        assert_eq!(policy.next(now + GRACE), Action::Kill);
        assert_eq!(policy.ended(now + GRACE), None);
        assert_eq!(policy.next(now + GRACE), Action::Start(spec("b")));
        policy.want(None);
        assert_eq!(policy.next(now), Action::Terminate);
        assert_eq!(policy.ended(now), None);
        assert_eq!(policy.next(now), Action::Wait(None));
    }
}
