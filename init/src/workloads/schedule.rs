//! Which pods stop when, and how long they may take.

use std::time::Duration;

use billet_api::config::Shutdown;
use serde::{Deserialize, Serialize};

/// Kubernetes' default, for a pod of which nothing is known.
const DEFAULT_GRACE: u32 = 30;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pod {
    /// As its cgroup has it.
    pub uid: String,
    pub priority: i32,
    pub grace_seconds: u32,
    /// The names of its sidecar containers, in the order in which they start.
    pub sidecars: Vec<String>,
    /// Where it is reached if it is on the host's network.
    pub host_ip: String,
}

impl Pod {
    pub fn new(uid: &str, priority: i32, grace_seconds: Option<u32>) -> Self {
        let grace_seconds = grace_seconds.unwrap_or(DEFAULT_GRACE);
        Self { uid: uid.into(), priority, grace_seconds, sidecars: Vec::new(), host_ip: String::new() }
    }

    pub fn grace(&self) -> Duration {
        Duration::from_secs(self.grace_seconds.into())
    }
}

#[derive(Serialize, Deserialize)]
pub struct ShutdownPods {
    /// For all pods together.
    pub budget_seconds: u32,
    pub pods: Vec<Pod>,
}

impl Default for ShutdownPods {
    fn default() -> Self {
        Self { budget_seconds: Shutdown::default().grace_seconds, pods: Vec::new() }
    }
}

impl ShutdownPods {
    pub fn find(&self, uid: &str) -> Pod {
        self.pods.iter().find(|pod| pod.uid == uid).cloned().unwrap_or_else(|| Pod::new(uid, 0, None))
    }

    /// The lowest priority above `last`, and the time for its pods. Of what is left of the budget, up to half is held
    /// back for the pods that come later, which matter more.
    pub fn next_turn(&self, running: &[Pod], last: Option<i32>, spent: Duration) -> Option<(i32, Duration)> {
        let turn_after = |last: Option<i32>| {
            let priority = running.iter().map(|pod| pod.priority).filter(|priority| Some(*priority) > last).min()?;
            Some((priority, running.iter().filter(|pod| pod.priority == priority).map(Pod::grace).max()?))
        };
        let (priority, wanted) = turn_after(last)?;
        let later = std::iter::successors(turn_after(Some(priority)), |(priority, _)| turn_after(Some(*priority)));
        let left = Duration::from_secs(self.budget_seconds.into()).saturating_sub(spent);
        Some((priority, wanted.min(left - later.map(|(_, grace)| grace).sum::<Duration>().min(left / 2))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With pods that all take as long as they may.
    fn turns(budget_seconds: u32, pods: &[(i32, u32)]) -> Vec<(i32, u64)> {
        let running: Vec<Pod> = pods.iter().map(|(priority, grace)| Pod::new("", *priority, Some(*grace))).collect();
        let (plan, mut all, mut spent) =
            (ShutdownPods { budget_seconds, pods: Vec::new() }, Vec::new(), Duration::ZERO);
        while let Some((priority, time)) = plan.next_turn(&running, all.last().map(|(last, _)| *last), spent) {
            all.push((priority, time.as_secs()));
            spent += time;
        }
        all
    }

    #[test]
    fn low_priorities_go_first_and_cannot_use_up_the_time_of_high_ones() {
        assert_eq!(turns(300, &[(9, 20), (0, 30), (-1, 5), (0, 90)]), [(-1, 5), (0, 90), (9, 20)]);
        assert_eq!(turns(300, &[(0, 86_400), (9, 30)]), [(0, 270), (9, 30)]);
        assert_eq!(turns(300, &[(0, 86_400), (9, 86_400)]), [(0, 150), (9, 150)]);
        assert_eq!(turns(0, &[(0, 30)]), [(0, 0)]);
    }

    #[test]
    fn every_priority_has_its_turn_within_the_budget() {
        let mut random = fastrand::Rng::with_seed(6);
        for _ in 0..500 {
            let pods: Vec<(i32, u32)> = (0..random.u8(..9)).map(|_| (random.i32(-2..3), random.u32(..200))).collect();
            let budget = random.u32(..400);
            let turns = turns(budget, &pods);
            assert!(turns.iter().map(|(_, time)| time).sum::<u64>() <= budget.into());
            assert!(turns.is_sorted_by(|a, b| a.0 < b.0));
            assert!(pods.iter().all(|(priority, _)| turns.iter().any(|turn| turn.0 == *priority)));
        }
    }
}
