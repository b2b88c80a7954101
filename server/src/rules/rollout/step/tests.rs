//! Whole rollouts, with hosts and a cluster that do as the state says.

use billet_api::release::update::{EtcdHealth, Failure, Report, Work};
use billet_api::version::Versions;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;
use crate::crds::fleet::Fleet;
use crate::crds::rollout::Rollout;
use crate::rules::drain::Loss;
use crate::rules::rollout::heartbeat::{Heartbeat, Renewal};
use crate::rules::rollout::member::{NodeState, no_config};
use crate::rules::rollout::plan::{Line, Plan};

/// A Saturday, at noon in UTC.
const NOON: u64 = 1_798_891_200;
/// kubelet does not run by this.
const FATAL: &str = "version = 1\nkubelet.maxPods = 13";
const SOUND: &str = "version = 1\nkubelet.maxPods = 9";

struct Sim {
    spec: RolloutSpec,
    state: State,
    members: Vec<Member>,
    world: World,
    /// Hosts that the release fails on, that refuse it, that cannot be drained, and that take no config.
    fragile: Vec<&'static str>,
    refusing: Vec<&'static str>,
    blocked: Vec<&'static str>,
    deaf: Vec<&'static str>,
    /// Hosts that have a pod with no controller.
    unmanaged: Vec<&'static str>,
    /// Whether a kubelet that does not run renews its Lease at each start, which keeps its Node Ready.
    restarts_renew: bool,
    /// In the order in which they were cordoned.
    taken: Vec<String>,
    most_out: usize,
}

fn versions(release: &str, kubernetes: &str) -> Versions {
    Versions {
        control_plane: false,
        architecture: Default::default(),
        without_kubernetes: false,
        release: release.parse().unwrap(),
        billet: "0.1.0".parse().unwrap(),
        kubernetes: kubernetes.parse().ok(),
    }
}

/// A host's group is the first letter of its name, and `c` is the control plane.
fn sim(hosts: &str, fleet: Value) -> Sim {
    let fleet = Fleet::from_spec("", &fleet).unwrap();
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
            etcd: None,
            authorities: None,
        }),
        config: no_config(),
        declared_config: fleet.config_for(fleet.group(&name[..1]).1),
        checks_services: true,
        ..Member::default()
    };
    let world = World {
        now: NOON,
        watching_since: NOON,
        api_servers: Ok(vec!["1.34.3".parse().unwrap()]),
        failing_checks: BTreeMap::new(),
        undrained: BTreeMap::new(),
        heartbeats: BTreeMap::new(),
        etcd_pods: Ok(BTreeMap::new()),
        has_prunable: false,
    };
    Sim {
        members: hosts.split(' ').map(member).collect(),
        spec: RolloutSpec { id: 1, fleet, target: Some(versions("2.0", "1.34")), ..RolloutSpec::default() },
        state: State::default(),
        world,
        fragile: vec![],
        refusing: vec![],
        blocked: vec![],
        deaf: vec![],
        unmanaged: vec![],
        restarts_renew: false,
        taken: vec![],
        most_out: 0,
    }
}

fn bare_pod() -> Loss {
    Loss { pod: "default/bare".into(), no_controller: true, empty_dir: false }
}

fn is_fatal(config: &str) -> bool {
    config.contains("13")
}

impl Sim {
    /// kubelets renew their Leases, and the cluster notes within 50 s those that do not.
    fn beat(&mut self) {
        let now = self.world.now;
        let watched = watched(&self.state, &self.members);
        self.world.heartbeats.retain(|name, _| watched.contains(name));
        for member in &mut self.members {
            let is_dead = is_fatal(&member.config) && member.is_in_force;
            let is_off = member.is_off();
            let node = member.node.as_mut().unwrap();
            if is_dead && !self.restarts_renew && now.is_multiple_of(50) && !is_off {
                (node.is_ready, node.is_silent, member.is_calling) = (false, true, true);
            } else if !is_dead && member.is_calling {
                (node.is_ready, node.is_silent, member.is_calling) = (true, false, false);
            }
            let renewed = match (is_dead, self.restarts_renew) {
                _ if is_off => 0,
                (false, _) => now,
                (true, true) => now / 30 * 30,
                (true, false) => 0,
            };
            if watched.contains(&member.name) {
                let renewal = Renewal { milliseconds: renewed.cast_signed() * 1000, duration_seconds: 40 };
                let heartbeat = self.world.heartbeats.entry(member.name.clone()).or_insert(Heartbeat::new(now));
                heartbeat.observe(Ok(Some(renewal)), now);
            }
        }
    }

    fn tick(&mut self) {
        self.world.now += 10;
        self.beat();
        // It goes by way of JSON, as it does between two replicas.
        let before: State = serde_json::from_value(json!(self.state)).unwrap();
        self.state = next(&self.spec, &before, &self.members, &self.world);
        let is_behind = |line: &Line| line.left_behind || line.new_release || line.new_config;
        assert!(self.state.phase != Phase::Done || !self.plan().hosts.iter().any(is_behind));
        self.world.undrained.clear();
        let rollout = Rollout { spec: self.spec.clone(), state: self.state.clone(), is_seen: true };
        for member in &mut self.members {
            let is_off = member.is_off();
            let may_evict = member.allowed(&self.spec).covers(&bare_pod());
            let is_dead = is_fatal(&member.config) && member.is_in_force;
            let (name, turn, node) =
                (member.name.as_str(), self.state.turns.get(&member.name), member.node.as_mut().unwrap());
            match turn.map(|turn| (turn.step, turn)) {
                Some((Step::Drain, _)) => {
                    self.taken.extend((!std::mem::replace(&mut node.is_cordoned, true)).then(|| name.to_owned()));
                    let outcome = if self.unmanaged.contains(&name) && !may_evict {
                        Outcome::Refused(vec![bare_pod()])
                    } else if self.blocked.contains(&name) || is_dead {
                        Outcome::Waiting("a pod".into())
                    } else {
                        Outcome::Drained
                    };
                    self.world.undrained.insert(name.into(), outcome);
                }
                Some((Step::Configure, _)) => {
                    member.config.clone_from(&member.declared_config);
                    member.has_rejected = member.checks_services && is_fatal(&member.config);
                    member.is_in_force = !self.deaf.contains(&name) && !member.has_rejected;
                    member.config_fault = (!member.is_in_force).then(|| "undone".into());
                }
                Some((Step::Unconfigure, turn)) => {
                    member.config.clone_from(&turn.config_before);
                    (member.is_in_force, member.has_rejected, member.config_fault) = (true, false, None);
                }
                Some((Step::Uncordon, turn)) => node.is_cordoned = turn.was_cordoned,
                _ => {}
            }
            let report = member.update.as_mut().unwrap();
            if report.trial.take().is_some() && self.fragile.contains(&name) {
                report.failed = vec![Failure {
                    release: report.running.release.clone(),
                    retry: self.spec.retry,
                    cause: "ill".into(),
                }];
                (report.running, report.work) = (versions("1.0", "1.33"), None);
            }
            let Some(wanted) = rollout.wanted(name, &member.group, self.world.now).filter(|_| !is_off) else {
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
                    (report.running, report.trial) = (self.spec.target.clone().unwrap(), Some(String::new()));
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

    fn member(&mut self, name: &str) -> &mut Member {
        self.members.iter_mut().find(|member| member.name == name).unwrap()
    }

    fn switch(&mut self, name: &str, is_on: bool) {
        let node = self.member(name).node.as_mut().unwrap();
        (node.is_ready, node.is_silent) = (is_on, !is_on);
    }

    /// Orders a Fleet that has only this config.
    fn declare(&mut self, config: &str) {
        let fleet = Fleet::from_spec("", &json!({ "config": config })).unwrap();
        self.members.iter_mut().for_each(|member| member.declared_config = fleet.config_for(fleet.group("").1));
        self.spec = RolloutSpec { id: self.spec.id + 1, fleet, ..RolloutSpec::default() };
    }

    /// Has a control-plane host say which of etcd's members are down.
    fn report_etcd(&mut self, name: &str, unhealthy: &[&str]) {
        let unhealthy = unhealthy.iter().map(ToString::to_string).collect();
        self.member(name).update.as_mut().unwrap().etcd = Some(EtcdHealth { members: 3, unhealthy });
    }

    fn plan(&self) -> Plan {
        let losses = self.unmanaged.iter().map(|name| ((*name).into(), vec![bare_pod()])).collect();
        Plan::new(&self.spec, &self.members, None, self.world.api_servers.clone().unwrap(), vec![], &losses)
    }

    fn stopped(&self) -> &str {
        self.state.stopped.as_deref().unwrap_or_default()
    }

    fn assert_rests(&self, phase: Phase, left: usize) {
        assert_eq!((self.state.phase, self.state.left), (phase, left), "{:?}", self.state);
        assert!(self.state.is_at_rest() && !self.members.iter().any(Member::is_cordoned));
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
    assert_eq!((sim.run(90), sim.most_out, sim.state.phase), ("c1 c2 a1 a2 a3 a4 b1".into(), 2, Phase::Pruning));
    sim.world.has_prunable = false;
    sim.spec.id += 1;
    assert_eq!(sim.run(20), "");
    sim.assert_rests(Phase::Done, 0);
}

#[test]
fn kubelets_wait_for_every_api_server_which_the_control_planes_config_may_bring() {
    let mut sim = sim("c1 c2 a1", json!({ "groups": [{ "name": "c", "config": "version = 1\nkubelet.maxPods = 9" }] }));
    sim.world.api_servers = Ok(["1.33.4", "1.34.3"].map(|version| version.parse().unwrap()).into());
    assert_eq!(sim.run(40), "c1 c2");
    assert!(sim.state.waiting.as_ref().unwrap().contains("newer minor version"));
    assert!(sim.members.iter().all(|member| member.needs_release(&sim.spec)));
    sim.world.api_servers = Ok(vec!["1.34.3".parse().unwrap()]);
    assert_eq!(sim.run(60), "c1 c2 a1");
}

#[test]
fn a_host_that_is_off_or_refuses_blocks_nobody_and_catches_up() {
    let mut sim = sim("c1 a1 a2 a3 b1", json!({}));
    sim.switch("a1", false);
    sim.refusing.push("a2");
    assert_eq!(sim.run(60), "c1 a3 b1");
    sim.assert_rests(Phase::Rolling, 2);
    assert_eq!(sim.state.late.values().map(|late| late.is_fault).collect::<Vec<bool>>(), [false, true]);
    sim.switch("a1", true);
    assert_eq!(sim.run(30), "a1");
    sim.refusing.clear();
    assert_eq!(sim.run(30), "a2");
    sim.assert_rests(Phase::Done, 0);
}

#[test]
fn a_host_without_a_kubelet_is_judged_by_its_trial_alone() {
    let mut sim = sim("a1 a2 a3", json!({}));
    sim.spec.target = Some(Versions { without_kubernetes: true, kubernetes: None, ..versions("2.0", "") });
    for member in &mut sim.members {
        member.node = Some(NodeState::default());
        member.update.as_mut().unwrap().running.without_kubernetes = true;
    }
    sim.fragile.push("a3");
    assert_eq!((sim.run(90), sim.stopped()), ("a1 a2 a3".into(), "a3 has gone back from 2.0.0: ill"));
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
    sim.spec.id += 1;
    assert_eq!((sim.run(30), sim.state.stopped.as_deref()), ("".into(), Some("a2 has gone back from 2.0.0: ill")));
    (sim.spec.id, sim.spec.retry) = (3, 3);
    assert_eq!(sim.run(60), "a2 a3");
}

#[test]
fn a_config_that_is_not_taken_is_put_back_and_stops_it() {
    let mut sim = sim("a1 a2", json!({ "config": "version = 1\nkubelet.maxPods = 9" }));
    sim.deaf.push("a1");
    assert_eq!((sim.run(120), &sim.members[0].config), ("a1".into(), &no_config()));
    sim.assert_rests(Phase::Stopped, 2);
}

#[test]
fn a_pause_gives_back_a_host_that_is_draining_and_a_persons_cordon_stays() {
    let mut sim = sim("a1 a2", json!({}));
    sim.blocked.push("a1");
    assert_eq!((sim.run(500), sim.state.turns["a1"].note.as_str()), ("a1".into(), "a pod"));
    sim.spec.paused = true;
    assert_eq!(sim.run(10), "");
    sim.assert_rests(Phase::Paused, 2);
    sim.members[1].node.as_mut().unwrap().is_cordoned = true;
    (sim.spec.paused, sim.blocked) = (false, vec![]);
    assert_eq!((sim.run(60), sim.state.phase, sim.members[1].is_cordoned()), ("a1".into(), Phase::Done, true));
}

#[test]
fn a_window_and_a_check_hold_hosts_but_not_their_downloads() {
    let window = json!({ "days": ["Sat"], "start": "14:00", "end": "16:00", "timeZone": "Europe/Oslo" });
    let mut sim = sim("a1 a2 b1", json!({ "groups": [{ "name": "a", "window": window, "downloadAhead": true }] }));
    assert_eq!(sim.run(350), "");
    let staged: Vec<bool> = sim.members.iter().map(|m| m.progress(&sim.spec) == Some(&Progress::Staged)).collect();
    assert_eq!(staged, [true, true, false]);
    while sim.taken.is_empty() {
        sim.tick();
    }
    sim.world.failing_checks.insert("a".into(), "degraded".into());
    assert_eq!((sim.run(50), sim.state.waiting.as_deref()), ("a1".into(), Some("the check of a: degraded")));
    sim.world.failing_checks.clear();
    assert_eq!(sim.run(50), "a2 b1");
}

#[test]
fn a_config_that_the_host_undoes_stops_it_at_once_with_the_cause() {
    let mut sim = sim("a1 a2", json!({}));
    sim.declare(FATAL);
    assert_eq!((sim.run(15), &sim.members[0].config), ("a1".into(), &no_config()));
    assert_eq!(sim.stopped(), "a1 has not taken its new config: undone");
    sim.assert_rests(Phase::Stopped, 2);
}

#[test]
fn a_config_that_stops_kubelet_is_found_out_although_an_earlier_agent_reports_it_in_force() {
    for restarts_renew in [false, true] {
        let mut sim = sim("a1 a2 a3", json!({}));
        sim.restarts_renew = restarts_renew;
        sim.members.iter_mut().for_each(|member| member.checks_services = false);
        sim.declare(FATAL);
        assert_eq!((sim.run(100), &sim.members[0].config), ("a1".into(), &no_config()));
        assert!(sim.stopped().starts_with("a1 does not work 5 min after its change"), "{:?}", sim.state);
        sim.assert_rests(Phase::Stopped, 3);
        sim.declare(SOUND);
        assert_eq!(sim.run(100), "a1 a2 a3");
        sim.assert_rests(Phase::Done, 0);
    }
}

#[test]
fn a_corrected_fleet_reaches_hosts_whose_kubelets_are_all_down() {
    for restarts_renew in [false, true] {
        let mut sim = sim("c1 c2 c3 a1 a2", json!({ "config": SOUND }));
        sim.restarts_renew = restarts_renew;
        sim.spec.paused = true;
        for member in &mut sim.members {
            (member.config, member.is_in_force, member.checks_services) = (FATAL.into(), true, false);
        }
        sim.run(10);
        sim.spec.paused = false;
        sim.run(400);
        sim.assert_rests(Phase::Done, 0);
        assert!(sim.members.iter().all(|member| member.is_ready() && !is_fatal(&member.config)));
    }
}

#[test]
fn a_repair_does_not_wait_for_a_release_that_cannot_be_had() {
    let mut sim = sim("a1", json!({ "config": SOUND }));
    sim.refusing.push("a1");
    sim.switch("a1", false);
    let host = sim.member("a1");
    (host.config, host.is_in_force, host.is_calling) = (FATAL.into(), true, true);
    sim.run(40);
    assert!(sim.members[0].is_ready() && sim.state.late["a1"].is_fault, "{:?}", sim.state);
}

#[test]
fn a_host_that_breaks_after_its_turn_holds_the_next_and_stops_it_until_it_is_skipped() {
    let mut sim = sim("a1 a2 a3", json!({}));
    while sim.state.finished.is_empty() {
        sim.tick();
    }
    sim.switch("a1", false);
    assert_eq!((sim.run(5), sim.state.phase), ("a1".into(), Phase::Rolling));
    for _ in 0..2 {
        assert_eq!(sim.run(30), "");
        assert!(sim.stopped().starts_with("a1 has stopped working since its turn"), "{:?}", sim.state);
        sim.assert_rests(Phase::Stopped, 2);
        sim.spec.id += 1;
    }
    sim.spec.fleet.skip.push("a1".parse().unwrap());
    assert_eq!(sim.run(40), "a2 a3");
    sim.assert_rests(Phase::Done, 0);
}

#[test]
fn it_is_not_done_while_the_last_host_lacks_proof_nor_blames_it_for_an_unreadable_lease() {
    let mut sim = sim("a1", json!({ "config": SOUND }));
    while sim.state.turns.get("a1").is_none_or(|turn| turn.step != Step::AwaitReady) {
        sim.tick();
    }
    sim.world.now += 2 * PROOF;
    sim.world.heartbeats.get_mut("a1").unwrap().observe(Err("no right".into()), sim.world.now);
    let state = next(&sim.spec, &sim.state, &sim.members, &sim.world);
    assert_eq!((state.phase, state.stopped, &*state.turns["a1"].note), (Phase::Rolling, None, "no right"));
}

#[test]
fn no_control_plane_host_restarts_while_a_member_of_etcd_is_down_or_unknown() {
    let ready = |nodes: &[(&str, bool)]| Ok(nodes.iter().map(|(node, is_ready)| ((*node).into(), *is_ready)).collect());
    let all = [("c1", true), ("c2", true), ("c3", true)];
    for (reported, pods, waiting) in [
        (Some(&["c3"][..]), ready(&all), "etcd's member c3 to be healthy"),
        (Some(&["c1"]), ready(&all), "etcd's member c1 to be healthy"),
        (Some(&["gone"]), ready(&all), "etcd's member gone to be healthy"),
        (None, ready(&[all[0], all[1], ("c3", false)]), "etcd's member c3 to be healthy"),
        (None, ready(&all[..2]), "etcd's member c3 to be healthy"),
        (None, ready(&[all[0], all[1], all[2], ("foreign", false)]), "etcd's member foreign to be healthy"),
        (None, Err("no answer".into()), "etcd's pods: no answer"),
    ] {
        let mut sim = sim("c1 c2 c3", json!({}));
        sim.members.iter_mut().for_each(|member| member.runs_api_server = true);
        reported.inspect(|unhealthy| sim.report_etcd("c2", unhealthy));
        sim.world.etcd_pods = pods;
        assert_eq!((sim.run(40), sim.state.waiting.as_deref()), ("".into(), Some(waiting)));
        sim.report_etcd("c2", &[]);
        sim.world.etcd_pods = ready(&all);
        assert_eq!(sim.run(60), "c1 c2 c3");
    }
}

#[test]
fn an_etcd_pod_that_a_dead_kubelet_left_ready_is_no_proof() {
    let mut sim = sim("c1 c2", json!({}));
    sim.restarts_renew = true;
    sim.world.etcd_pods = Ok([("c1".into(), true), ("c2".into(), true)].into());
    let peer = sim.member("c2");
    (peer.config, peer.declared_config, peer.is_in_force) = (FATAL.into(), FATAL.into(), true);
    assert_eq!((sim.run(40), sim.state.waiting.as_deref()), ("".into(), Some("a heartbeat of c2")));
}

#[test]
fn a_member_that_goes_down_during_a_drain_holds_the_reboot() {
    let mut sim = sim("c1 c2 c3", json!({}));
    sim.blocked.push("c1");
    assert_eq!(sim.run(20), "c1");
    sim.report_etcd("c2", &["c3"]);
    sim.blocked.clear();
    sim.run(50);
    let turn = &sim.state.turns["c1"];
    assert_eq!((turn.step, &*turn.note), (Step::Drain, "waiting for etcd's member c3 to be healthy"));
}

#[test]
fn a_pod_that_would_be_lost_refuses_the_plan_and_stops_a_rollout_until_it_is_allowed() {
    let mut sim = sim("a1 b1", json!({ "groups": [{ "name": "a", "force": true }] }));
    sim.unmanaged = vec!["a1", "b1"];
    let Plan { hosts, refusal, .. } = sim.plan();
    assert_eq!((&hosts[0].losses, &hosts[1].blockers), (&vec![bare_pod()], &vec![bare_pod()]));
    assert!(refusal.unwrap().starts_with("it takes --force to evict default/bare"));
    sim.run(40);
    assert_eq!(sim.stopped(), "b1 is not drained: it takes --force to evict default/bare (no controller)");
    sim.assert_rests(Phase::Stopped, 1);
    (sim.spec.id, sim.spec.allowed.force) = (2, true);
    assert_eq!(sim.plan().refusal, None);
    sim.run(40);
    sim.assert_rests(Phase::Done, 0);
}

#[test]
fn a_name_that_matches_no_host_holds_those_that_it_may_be_meant_for() {
    let mut slipped = sim("a1 b1", json!({ "groups": [{ "name": "a" }, { "name": "bb" }] }));
    assert!(slipped.plan().refusal.unwrap().contains("no host is in the group `bb`, while hosts of these groups"));
    assert_eq!((slipped.run(40), slipped.state.phase), ("a1".into(), Phase::Rolling));
    for (spec, is_refused, warnings) in [
        (json!({ "groups": [{ "name": "A" }, { "name": "b" }, { "name": "x" }] }), false, 1),
        (json!({ "groups": [{ "name": "x", "optional": true }] }), false, 0),
        (json!({ "skip": ["a11"] }), true, 0),
    ] {
        let plan = sim("a1 b1", spec).plan();
        assert_eq!((plan.refusal.is_some(), plan.warnings.len()), (is_refused, warnings));
    }
}

#[test]
fn a_host_that_takes_no_updates_keeps_it_from_being_done_until_it_is_skipped() {
    let mut sim = sim("a1 a2", json!({}));
    sim.member("a1").update.as_mut().unwrap().unable = Some("no keys".into());
    assert_eq!(sim.run(40), "a2");
    sim.assert_rests(Phase::Rolling, 1);
    sim.spec.fleet.skip.push("a1".parse().unwrap());
    sim.run(1);
    sim.assert_rests(Phase::Done, 0);
}

#[test]
fn the_plan_names_each_host_that_is_left_behind() {
    let mut sim = sim("a1 a2 a3 a4 a5 a6 a7", json!({ "config": SOUND, "skip": ["a2"] }));
    for name in ["a1", "a2"] {
        sim.member(name).update.as_mut().unwrap().unable = Some("no keys".into());
    }
    sim.member("a3").update = None;
    *sim.member("a4") = Member { name: "a4".into(), ..Member::default() };
    for name in ["a5", "a6", "a7"] {
        let member = sim.member(name);
        member.update.as_mut().unwrap().running = versions("2.0", "1.34");
        member.config.clone_from(&member.declared_config);
    }
    sim.member("a5").is_calling = true;
    sim.member("a6").config_fault = Some("undone".into());
    let behind = sim.plan().hosts.into_iter().filter(|line| line.left_behind);
    assert_eq!(
        text::list(behind.map(|line| format!("{}: {}", line.name, line.remark.unwrap()))),
        "a1: no keys, a3: it has not called `billet serve`, a5: it is on, but its kubelet is down, \
         a6: it has not taken its config: undone"
    );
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
                2 => sim.spec.paused = !sim.spec.paused,
                3 => sim.spec.id += 1,
                _ => {}
            }
            sim.run(ticks);
        }
        (1..=6).for_each(|host| sim.switch(&format!("a{host}"), true));
        // A host that went off after its turn has stopped the rollout.
        (sim.spec.paused, sim.spec.id) = (false, sim.spec.id + 1);
        sim.run(200);
        sim.assert_rests(Phase::Done, 0);
        prop_assert!(sim.most_out <= limit);
    }
}
