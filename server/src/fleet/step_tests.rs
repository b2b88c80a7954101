//! Whole rollouts, with hosts and a cluster that do as the state says.

use billet_api::update::{Failure, Report, Work};
use billet_api::version::Versions;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::super::member::{NodeState, no_config};
use super::super::{Fleet, Rollout};
use super::*;

/// A Saturday, at noon in UTC.
const NOON: u64 = 1_798_891_200;

struct Sim {
    order: Order,
    state: State,
    members: Vec<Member>,
    world: World,
    /// Hosts that the release fails on, that refuse it, that cannot be drained, and that take no config.
    fragile: Vec<&'static str>,
    refusing: Vec<&'static str>,
    blocked: Vec<&'static str>,
    deaf: Vec<&'static str>,
    /// In the order in which they were cordoned.
    taken: Vec<String>,
    most_out: usize,
}

fn versions(release: &str, kubernetes: &str) -> Versions {
    Versions {
        control_plane: false,
        release: release.parse().unwrap(),
        billet: "0.1.0".parse().unwrap(),
        kubernetes: kubernetes.parse().ok(),
    }
}

/// A host's group is the first letter of its name, and `c` is the control plane.
fn sim(hosts: &str, spec: Value) -> Sim {
    let fleet = Fleet::from_spec("", &spec).unwrap();
    let member = |name: &str| Member {
        name: name.into(),
        group: name[..1].into(),
        is_control_plane: name.starts_with('c'),
        node: Some(NodeState { is_ready: true, ..NodeState::default() }),
        update: Some(Report {
            running: versions("1.0", "1.33"),
            trial: None,
            previous: None,
            keys: vec![],
            unable: None,
            work: None,
            failed: vec![],
        }),
        config: no_config(),
        declared_config: fleet.config_for(fleet.group(&name[..1]).1),
        ..Member::default()
    };
    let world = World {
        now: NOON,
        watching_since: NOON,
        api_servers: Ok(vec!["1.34.3".parse().unwrap()]),
        failing_checks: BTreeMap::new(),
        undrained: BTreeMap::new(),
        has_prunable: false,
    };
    Sim {
        members: hosts.split(' ').map(member).collect(),
        order: Order { id: 1, fleet, target: Some(versions("2.0", "1.34")), ..Order::default() },
        state: State::default(),
        world,
        fragile: vec![],
        refusing: vec![],
        blocked: vec![],
        deaf: vec![],
        taken: vec![],
        most_out: 0,
    }
}

impl Sim {
    fn tick(&mut self) {
        self.world.now += 10;
        // It goes by way of JSON, as it does between two replicas.
        let before: State = serde_json::from_value(json!(self.state)).unwrap();
        self.state = next(&self.order, &before, &self.members, &self.world);
        self.world.undrained.clear();
        let rollout = Rollout { order: self.order.clone(), state: self.state.clone(), is_seen: true };
        for member in &mut self.members {
            let (name, turn, node) =
                (member.name.as_str(), self.state.turns.get(&member.name), member.node.as_mut().unwrap());
            match turn.map(|turn| (turn.step, turn)) {
                Some((Step::Drain, _)) => {
                    self.taken.extend((!std::mem::replace(&mut node.is_cordoned, true)).then(|| name.to_owned()));
                    self.world
                        .undrained
                        .insert(name.into(), if self.blocked.contains(&name) { "a pod" } else { "" }.into());
                }
                Some((Step::Configure, _)) => {
                    (member.config, member.is_in_force) = (member.declared_config.clone(), !self.deaf.contains(&name));
                    member.config_fault = (!member.is_in_force).then(|| "undone".into());
                }
                Some((Step::Unconfigure, turn)) => member.config.clone_from(&turn.config_before),
                Some((Step::Uncordon, turn)) => node.is_cordoned = turn.was_cordoned,
                _ => {}
            }
            let report = member.update.as_mut().unwrap();
            if report.trial.take().is_some() && self.fragile.contains(&name) {
                report.failed = vec![Failure {
                    release: report.running.release.clone(),
                    retry: self.order.retry,
                    cause: "ill".into(),
                }];
                (report.running, report.work) = (versions("1.0", "1.33"), None);
            }
            let Some(wanted) = rollout.wanted(name, &member.group, self.world.now).filter(|_| !node.is_silent) else {
                continue;
            };
            if report.running.release != wanted.release
                && Failure::find(&report.failed, &wanted.release, wanted.retry).is_none()
            {
                let progress = match report.progress(wanted.rollout) {
                    _ if self.refusing.contains(&name) => Progress::Refused { cause: "altered".into() },
                    None => Progress::Fetching { percent: 0 },
                    Some(_) => Progress::Staged,
                };
                report.work = Some(Work { rollout: wanted.rollout, progress });
                if wanted.restart {
                    assert!(node.is_cordoned, "{name} restarts while it serves");
                    (report.running, report.trial) = (self.order.target.clone().unwrap(), Some(String::new()));
                }
            }
        }
        self.most_out = self.most_out.max(self.members.iter().filter(|member| member.is_cordoned()).count());
    }

    /// Returns the hosts that were taken out meanwhile.
    fn run(&mut self, ticks: usize) -> String {
        (0..ticks).for_each(|_| self.tick());
        std::mem::take(&mut self.taken).join(" ")
    }

    fn switch(&mut self, name: &str, is_on: bool) {
        let node = self.members.iter_mut().find(|member| member.name == name).unwrap().node.as_mut().unwrap();
        (node.is_ready, node.is_silent) = (is_on, !is_on);
    }

    fn assert_rests(&self, phase: Phase, left: usize) {
        assert_eq!((self.state.phase, self.state.left), (phase, left), "{:?}", self.state);
        assert!(self.state.turns.is_empty() && !self.members.iter().any(Member::is_cordoned));
    }
}

#[test]
fn the_control_plane_goes_first_then_a_canary_then_several_and_pruning_is_last() {
    let mut sim = sim("c1 c2 a1 a2 a3 a4 b1", json!({ "groups": [{ "name": "a", "maxUnavailable": 2 }] }));
    sim.world.has_prunable = true;
    while !sim.state.done.contains_key("a") {
        sim.tick();
        assert_eq!((sim.most_out.max(1), sim.state.phase), (1, Phase::Rolling));
    }
    assert_eq!((sim.run(60), sim.most_out, sim.state.phase), ("c1 c2 a1 a2 a3 a4 b1".into(), 2, Phase::Pruning));
    sim.world.has_prunable = false;
    sim.order.id += 1;
    assert_eq!(sim.run(20), "");
    sim.assert_rests(Phase::Done, 0);
}

#[test]
fn kubelets_wait_for_every_api_server_which_the_control_planes_config_may_bring() {
    let mut sim = sim("c1 c2 a1", json!({ "groups": [{ "name": "c", "config": "version = 1\nkubelet.maxPods = 9" }] }));
    sim.world.api_servers = Ok(["1.33.4", "1.34.3"].map(|version| version.parse().unwrap()).into());
    assert_eq!(sim.run(40), "c1 c2");
    assert!(sim.state.waiting.as_ref().unwrap().contains("newer minor version"));
    assert!(sim.members.iter().all(|member| member.needs_release(&sim.order)));
    sim.world.api_servers = Ok(vec!["1.34.3".parse().unwrap()]);
    assert_eq!(sim.run(60), "c1 c2 a1");
}

#[test]
fn a_host_that_is_off_or_refuses_blocks_nobody_and_catches_up() {
    let mut sim = sim("c1 a1 a2 a3 b1", json!({}));
    sim.switch("a1", false);
    sim.refusing.push("a2");
    assert_eq!(sim.run(60), "c1 a3 b1");
    sim.assert_rests(Phase::Done, 2);
    assert_eq!(sim.state.late.values().map(|late| late.is_fault).collect::<Vec<bool>>(), [false, true]);
    sim.switch("a1", true);
    assert_eq!(sim.run(30), "a1");
    sim.refusing.clear();
    assert_eq!(sim.run(30), "a2");
    sim.assert_rests(Phase::Done, 0);
}

#[test]
fn no_control_plane_host_is_taken_out_while_another_is_down() {
    let mut sim = sim("c1 c2 c3 a1", json!({}));
    sim.switch("c2", false);
    assert_eq!((sim.run(40), sim.state.waiting.as_deref()), ("".into(), Some("c2, of the control plane, to be Ready")));
}

#[test]
fn the_first_rollback_stops_it_until_a_retry() {
    let mut sim = sim("a1 a2 a3", json!({}));
    sim.fragile.push("a2");
    assert_eq!(sim.run(60), "a1 a2");
    sim.assert_rests(Phase::Stopped, 2);
    sim.fragile.clear();
    sim.order.id += 1;
    assert_eq!((sim.run(30), sim.state.stopped.as_deref()), ("".into(), Some("a2 has gone back from 2.0.0: ill")));
    (sim.order.id, sim.order.retry) = (3, 3);
    assert_eq!(sim.run(60), "a2 a3");
}

#[test]
fn a_config_that_is_not_taken_is_put_back_and_stops_it() {
    let mut sim = sim("a1 a2", json!({ "config": "version = 1\nkubelet.maxPods = 9" }));
    sim.deaf.push("a1");
    assert_eq!((sim.run(90), &sim.members[0].config), ("a1".into(), &no_config()));
    sim.assert_rests(Phase::Stopped, 2);
}

#[test]
fn a_pause_gives_back_a_host_that_is_draining_and_a_persons_cordon_stays() {
    let mut sim = sim("a1 a2", json!({}));
    sim.blocked.push("a1");
    assert_eq!((sim.run(500), sim.state.turns["a1"].note.as_str()), ("a1".into(), "a pod"));
    sim.order.paused = true;
    assert_eq!(sim.run(10), "");
    sim.assert_rests(Phase::Paused, 2);
    sim.members[1].node.as_mut().unwrap().is_cordoned = true;
    (sim.order.paused, sim.blocked) = (false, vec![]);
    assert_eq!((sim.run(60), sim.state.phase, sim.members[1].is_cordoned()), ("a1".into(), Phase::Done, true));
}

#[test]
fn a_window_and_a_check_hold_hosts_but_not_their_downloads() {
    let window = json!({ "days": ["Sat"], "start": "14:00", "end": "16:00", "timeZone": "Europe/Oslo" });
    let mut sim = sim("a1 a2 b1", json!({ "groups": [{ "name": "a", "window": window, "downloadAhead": true }] }));
    assert_eq!(sim.run(350), "");
    let staged: Vec<bool> = sim.members.iter().map(|m| m.progress(&sim.order) == Some(&Progress::Staged)).collect();
    assert_eq!(staged, [true, true, false]);
    while sim.taken.is_empty() {
        sim.tick();
    }
    sim.world.failing_checks.insert("a".into(), "degraded".into());
    assert_eq!((sim.run(50), sim.state.waiting.as_deref()), ("a1".into(), Some("the check of a: degraded")));
    sim.world.failing_checks.clear();
    assert_eq!(sim.run(50), "a2 b1");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

    #[test]
    fn whatever_happens_the_limit_holds_and_all_arrive(
        limit in 1..4_usize,
        events in prop::collection::vec((0..6_u8, 0..6_usize, 1..6_usize), 0..30),
    ) {
        let spec = json!({ "config": "version = 1\nkubelet.maxPods = 9", "groups": [{ "name": "a", "maxUnavailable": limit }] });
        let mut sim = sim("a1 a2 a3 a4 a5 a6", spec);
        for (event, host, ticks) in events {
            match event {
                0 | 1 => sim.switch(&format!("a{}", host + 1), event == 1),
                2 => sim.order.paused = !sim.order.paused,
                3 => sim.order.id += 1,
                _ => {}
            }
            sim.run(ticks);
        }
        (1..=6).for_each(|host| sim.switch(&format!("a{host}"), true));
        sim.order.paused = false;
        sim.run(100);
        sim.assert_rests(Phase::Done, 0);
        prop_assert!(sim.most_out <= limit);
    }
}
