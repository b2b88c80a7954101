//! One step of a rollout: from its state and what is observed to its next state. Whatever is done follows from that.

use std::collections::{BTreeMap, BTreeSet};

use billet_api::release::update::Progress;
use billet_api::text;

use super::etcd;
use super::member::Member;
use super::world::World;
use crate::crds::rollout::{Lateness, Phase, RolloutSpec, State, Step, Turn};
use crate::rules::drain::{self, Outcome};

// In seconds.
/// For a host to answer the call for its turn.
const ANSWER: u64 = 120;
/// For a download that shows no progress.
const STALL: u64 = 600;
/// Longer than a host's trial of a config.
const CONFIG: u64 = 600;
/// For a host to come back.
const RETURN: u64 = 1800;
/// For a host to prove that it works after its change.
const PROOF: u64 = 300;
/// How long kubelet must keep its pace, unless the agent has seen to that. Longer than PID 1's restarts stay frequent.
const STEADY: u64 = 60;
/// For the kubelet of a host that has just been switched on.
const STARTUP: u64 = 60;
/// For a host that is through to be Ready again.
const RELAPSE: u64 = 120;

/// So many of the hosts that are through are watched, which bounds the size of the Rollout.
const MAX_FINISHED: usize = 1000;
/// Of so many of those, the newest, the Leases are read too.
const RECENT: usize = 10;

struct Judge<'a> {
    spec: &'a RolloutSpec,
    members: &'a [Member],
    world: &'a World,
    state: State,
    /// A host that is through, and no longer works.
    broken: Option<&'a Member>,
    /// Groups of the Fleet that no host is in.
    unmatched: Vec<&'a str>,
}

/// The hosts whose heartbeats the next steps need.
pub fn watched(state: &State, members: &[Member]) -> BTreeSet<String> {
    if state.is_at_rest() {
        return BTreeSet::new();
    }
    let control_plane = members.iter().filter(|member| member.is_control_plane).map(|member| &member.name);
    state.turns.keys().chain(control_plane).chain(state.finished.iter().rev().take(RECENT)).cloned().collect()
}

pub fn next(spec: &RolloutSpec, before: &State, members: &[Member], world: &World) -> State {
    let mut state = before.clone();
    if state.id != spec.id {
        state = State { id: spec.id, turns: state.turns, finished: state.finished, ..State::default() };
        state.turns.values_mut().for_each(|turn| turn.since = world.now);
    }
    let unmatched = spec.fleet.unmatched(members.iter().map(|member| &*member.group));
    let mut judge = Judge { spec, members, world, state, broken: None, unmatched };
    if let Some((member, failure)) = members.iter().find_map(|member| Some((member, member.failure(spec)?))) {
        judge.stop(format!("{} has gone back from {}: {}", member.name, failure.release, failure.cause));
    }
    judge.watch_the_finished();
    let mut turns = std::mem::take(&mut judge.state.turns);
    for (member, turn) in members.iter().filter_map(|member| Some((member, turns.remove(&member.name)?))) {
        let turn = judge.advance(member, turn);
        judge.state.turns.extend(turn.map(|turn| (member.name.clone(), turn)));
    }
    judge.note_the_late();
    judge.state.waiting = if judge.is_held() { None } else { judge.start_turns().err() };
    judge.finish()
}

fn away(cause: &str) -> Lateness {
    Lateness { cause: cause.into(), is_fault: false }
}

impl Judge<'_> {
    fn stop(&mut self, cause: String) {
        self.state.stopped.get_or_insert(text::brief(&cause, 600));
    }

    fn is_held(&self) -> bool {
        self.spec.paused || self.state.stopped.is_some()
    }

    fn is_open(&self, member: &Member) -> bool {
        member.settings(self.spec).window.as_ref().is_none_or(|window| window.is_open(self.world.now))
    }

    /// Whether the API servers are ready, and with `with_release` new enough.
    fn api_servers_allow(&self, member: &Member, with_release: bool) -> Result<(), String> {
        let versions = self.world.api_servers.as_ref().map_err(|cause| format!("the API servers: {cause}"))?;
        let target = self.spec.target.iter().filter(|_| with_release);
        target
            .into_iter()
            .try_for_each(|target| target.check_fit(versions, member.runs_api_server))
            .map_err(|broken| format!("the API servers: {broken}"))
    }

    /// A Node whose kubelet is started again and again can stay Ready.
    fn is_kubelet_down(&self, member: &Member) -> bool {
        let heartbeat = self.world.heartbeats.get(&member.name);
        let is_lost = heartbeat.is_some_and(|heartbeat| heartbeat.is_lost(self.world.now));
        member.has_kubelet() && (!member.is_ready() || is_lost)
    }

    /// A host that is through and breaks holds all others at once, and stops the rollout unless it recovers. A new
    /// spec forgets it only if it has something new for it, or skips it.
    fn watch_the_finished(&mut self) {
        let spec = self.spec;
        let is_through = |member: &&Member| !member.is_pending(spec) && !spec.fleet.skips(&member.name);
        let through: BTreeMap<&String, &Member> =
            self.members.iter().filter(is_through).map(|member| (&member.name, member)).collect();
        let finished = &mut self.state.finished;
        finished.retain(|name| through.contains_key(name));
        finished.drain(..finished.len().saturating_sub(MAX_FINISHED));
        let mut finished = self.state.finished.iter().filter_map(|name| through.get(name).copied());
        self.broken = finished.find(|member| self.is_kubelet_down(member));
        let Some(Member { name, .. }) = self.broken else {
            self.state.broken_since = None;
            return;
        };
        let since = *self.state.broken_since.get_or_insert(self.world.now);
        if self.world.now > since.max(self.world.watching_since) + RELAPSE {
            self.stop(format!(
                "{name} has stopped working since its turn; mend it, correct the Fleet, or list it under `skip`"
            ));
        }
    }

    fn finished_allow(&self) -> Result<(), String> {
        self.broken.map_or(Ok(()), |member| Err(format!("{}, which has had its turn, to work again", member.name)))
    }

    /// With one control-plane host down, taking out another could cost etcd its quorum.
    fn control_plane_allows(&self, member: &Member) -> Result<(), String> {
        if !member.is_control_plane {
            return Ok(());
        }
        if self.is_repair(member) {
            // No reboot follows, and the others may be waiting for the same repair.
            let other = etcd::reported_down(self.members).find(|name| **name != member.name);
            return other.map_or(Ok(()), |name| Err(etcd::down(name)));
        }
        let mut peers = self.members.iter().filter(|peer| peer.is_control_plane && peer.name != member.name);
        match peers.find(|peer| peer.node.is_some() && !peer.is_ready()) {
            Some(peer) => Err(format!("{}, of the control plane, to be Ready", peer.name)),
            None => etcd::check_all(self.members, self.world),
        }
    }

    /// Whether the host's kubelet is down, and there is a config that may mend it.
    fn is_repair(&self, member: &Member) -> bool {
        member.needs_config(self.spec) && member.node.is_some() && self.is_kubelet_down(member)
    }

    /// What keeps a host from being taken out of service now.
    fn limiter(&self, member: &Member, with_release: bool) -> Result<(), String> {
        let settings = member.settings(self.spec);
        if let Some(name) = self.unmatched.first().filter(|_| settings.is_fallback()) {
            return Err(format!("a host in the group {name}, which may be meant for {}", member.name));
        } else if let Some(window) = settings.window.as_ref().filter(|_| !self.is_open(member)) {
            return Err(format!("the window of {}, {window}", settings.name));
        }
        // A check of the workload cannot pass before the kubelets are back.
        if let Some(cause) = self.world.failing_checks.get(&settings.name).filter(|_| !self.is_repair(member)) {
            return Err(format!("the check of {}: {cause}", settings.name));
        }
        self.finished_allow()?;
        self.control_plane_allows(member)?;
        self.api_servers_allow(member, with_release)
    }

    /// What is missing of the proof that the host works as it is now.
    fn proof(&self, member: &Member, turn: &Turn) -> Result<(), String> {
        let heartbeat = self.world.heartbeats.get(&member.name).filter(|_| member.has_kubelet());
        let seconds = if member.checks_services { 0 } else { STEADY };
        if let Some(cause) = heartbeat.and_then(|heartbeat| heartbeat.fault.clone()) {
            Err(cause)
        } else if member.config != turn.config_before && !member.is_in_force {
            Err(member.config_fault.clone().unwrap_or_else(|| "its new config is not in force".into()))
        } else if !member.has_kubelet() {
            // Its own trial is all the proof that there can be.
            Ok(())
        } else if !member.is_ready() {
            Err("its Node is not Ready".into())
        } else if !heartbeat.is_some_and(|heartbeat| heartbeat.is_steady(turn.since, seconds, self.world.now)) {
            Err("kubelet has not shown a steady heartbeat".into())
        } else if member.is_control_plane {
            etcd::check_member(member, self.members, self.world).map_err(|what| format!("waiting for {what}"))
        } else {
            Ok(())
        }
    }

    /// The step [`Step::AwaitReady`]. The host stays cordoned, and keeps its turn, for as long as it lacks the proof.
    fn await_proof(&mut self, member: &Member, turn: Turn) -> Turn {
        let (spec, world, name) = (self.spec, self.world, &member.name);
        let to = |step: Step| Turn { step, since: world.now, note: String::new(), ..turn.clone() };
        if spec.fleet.skips(name) {
            return to(Step::Uncordon);
        }
        let Err(missing) = self.proof(member, &turn) else {
            if !member.is_pending(spec) {
                *self.state.done.entry(member.group.clone()).or_default() += 1;
                self.state.finished.push(name.clone());
            }
            return to(Step::Uncordon);
        };
        let may_go_on = !self.is_held() && !self.state.late.contains_key(name) && !member.is_off();
        if may_go_on && self.is_repair(member) && self.limiter(member, false).is_ok() {
            return to(Step::Configure);
        }
        // The time in which the Lease could not be read is not held against the host.
        let seen_since = world.heartbeats.get(name).map_or(world.now, |heartbeat| heartbeat.watched_since);
        if world.now > turn.since.max(world.watching_since).max(seen_since) + PROOF {
            let is_to_blame = turn.was_ready && member.config != turn.config_before;
            if may_go_on && !is_to_blame && member.needs_release(spec) {
                // Its next turn brings a release, which may mend it.
                return to(Step::Uncordon);
            }
            self.stop(format!("{name} does not work {} after its change: {missing}", text::span(PROOF)));
            if is_to_blame {
                return to(Step::Unconfigure);
            }
        }
        Turn { note: text::brief(&missing, 400), ..turn }
    }

    /// None when the turn is over.
    fn advance(&mut self, member: &Member, turn: Turn) -> Option<Turn> {
        let (spec, world, name) = (self.spec, self.world, &member.name);
        let waited = world.now.saturating_sub(turn.since.max(world.watching_since));
        let to = |step: Step| Some(Turn { step, since: world.now, note: String::new(), ..turn.clone() });
        let stay = |note: &str| Some(Turn { note: text::brief(note, 400), ..turn.clone() });
        let needs_release = turn.with_release && member.needs_release(spec);
        let is_called_off =
            self.is_held() || !self.is_open(member) || member.is_off() || !(needs_release || member.needs_config(spec));
        let is_repair = self.is_repair(member);
        let is_kubelet_down = self.is_kubelet_down(member);
        let repair = |turn: Turn| Turn { with_release: false, was_ready: false, ..turn };
        let mut give_up = |cause: &str, is_fault: bool| {
            self.state.late.insert(name.clone(), Lateness { cause: text::brief(cause, 400), is_fault });
        };
        // A repair does not wait for a download.
        let needs_download = needs_release && !(is_repair && turn.step == Step::Fetch);
        match (turn.step, member.progress(spec).filter(|_| needs_download)) {
            (Step::Fetch, _) if is_called_off => None,
            // A host that is only starting must get the release first, since the config may have keys that are new in
            // it.
            (Step::Fetch, _) if needs_release && is_repair && waited < STARTUP => stay("waiting for its kubelet"),
            (Step::Fetch, Some(Progress::Fetching { percent })) if format!("fetched {percent} %") != turn.note => {
                Some(Turn { since: world.now, note: format!("fetched {percent} %"), ..turn })
            }
            (Step::Fetch, progress) if needs_download && progress != Some(&Progress::Staged) => {
                match progress {
                    Some(Progress::Refused { cause }) => give_up(cause, true),
                    Some(Progress::Stuck { cause }) if waited > STALL => give_up(cause, true),
                    Some(Progress::Stuck { cause }) => return stay(cause),
                    Some(_) if waited > STALL => give_up("its download is slow", false),
                    None if waited > ANSWER => give_up("it does not answer", false),
                    _ => return Some(turn),
                }
                None
            }
            (Step::Fetch, _) => {
                if let Err(cause) = self.limiter(member, needs_release) {
                    return stay(&format!("waiting for {cause}"));
                }
                let begin = |turn: Turn| Turn {
                    was_cordoned: member.is_cordoned(),
                    was_ready: !is_kubelet_down,
                    config_before: member.config.clone(),
                    ..turn
                };
                // No pod can leave a host whose kubelet is down.
                if is_repair { to(Step::Configure).map(begin).map(repair) } else { to(Step::Drain).map(begin) }
            }
            (Step::Drain, _) if is_called_off => to(Step::Uncordon),
            (Step::Drain, _) => {
                // A drain can take hours, so what held at its start is asked again.
                let allowed = self.finished_allow().and_then(|()| self.control_plane_allows(member));
                match (world.undrained.get(name), allowed) {
                    (_, Ok(())) if is_repair => to(Step::Configure).map(repair),
                    (Some(Outcome::Refused(losses)), _) => {
                        self.stop(format!("{name} is not drained: {}", drain::refusal(losses)));
                        to(Step::Uncordon)
                    }
                    (Some(Outcome::Waiting(left)), _) => {
                        stay(left).map(|turn| Turn { was_ready: !is_kubelet_down, ..turn })
                    }
                    (Some(Outcome::Drained), Err(cause)) => stay(&format!("waiting for {cause}")),
                    (Some(Outcome::Drained), Ok(())) if member.is_cordoned() || member.node.is_none() => {
                        to(Step::Update)
                    }
                    _ => Some(turn),
                }
            }
            (Step::Update, Some(Progress::Refused { cause })) => {
                give_up(cause, true);
                to(Step::AwaitReady)
            }
            (Step::Update, _) if member.failure(spec).is_some() => to(Step::AwaitReady),
            (Step::Update, progress) => match (member.trial(), progress) {
                (Some(cause), _) => stay(&format!("on trial: {cause}")),
                (None, _) if !needs_release && (!member.needs_config(spec) || self.state.stopped.is_some()) => {
                    to(Step::AwaitReady)
                }
                (None, _) if !needs_release => match self.control_plane_allows(member) {
                    Ok(()) => to(Step::Configure),
                    Err(cause) => stay(&format!("waiting for {cause}")),
                },
                (None, progress) => {
                    if waited > RETURN {
                        self.stop(format!("{name} is not back from its update after {}", text::span(RETURN)));
                    }
                    stay(if let Some(Progress::Stuck { cause }) = progress { cause } else { "" })
                }
            },
            (Step::Configure, _) if !member.needs_config(spec) && member.is_in_force => to(Step::AwaitReady),
            (Step::Configure, _) if waited > CONFIG || (member.has_rejected && !member.needs_config(spec)) => {
                match &member.config_fault {
                    Some(fault) => self.stop(format!("{name} has not taken its new config: {fault}")),
                    None if turn.was_ready => self.stop(format!("{name} has not answered since it got its new config")),
                    None => give_up("it does not answer", false),
                }
                to(Step::Unconfigure)
            }
            (Step::Configure, _) => stay(member.config_fault.as_deref().unwrap_or_default()),
            (Step::Unconfigure, _) if member.config != turn.config_before => Some(turn),
            // It is as it was, and did not work then either.
            (Step::Unconfigure, _) if !turn.was_ready => to(Step::Uncordon),
            (Step::Unconfigure, _) if member.is_in_force || waited > ANSWER => to(Step::AwaitReady),
            (Step::AwaitReady, _) => Some(self.await_proof(member, turn)),
            (Step::Uncordon, _) if turn.was_cordoned || !member.is_cordoned() => {
                let pause = if self.is_held() { 0 } else { member.settings(spec).pause_seconds };
                (world.now < turn.since + pause).then_some(turn)
            }
            _ => Some(turn),
        }
    }

    /// A late host stays so until it is through, but is away only until it has its release.
    fn note_the_late(&mut self) {
        let mut before = std::mem::take(&mut self.state.late);
        for member in self.members.iter().filter(|member| member.is_pending(self.spec)) {
            let now = match (member.progress(self.spec), before.remove(&member.name)) {
                _ if member.is_off() && !self.state.turns.contains_key(&member.name) => {
                    Some(away("it is off, or out of reach"))
                }
                (Some(Progress::Refused { cause } | Progress::Stuck { cause }), Some(_)) => {
                    Some(Lateness { cause: text::brief(cause, 400), is_fault: true })
                }
                (_, earlier) => earlier,
            };
            self.state.late.extend(now.map(|lateness| (member.name.clone(), lateness)));
        }
    }

    fn is_away(&self, member: &Member) -> bool {
        let is_repair = member.is_calling && member.needs_config(self.spec);
        let is_back = match member.needs_release(self.spec) && !is_repair {
            true => member.progress(self.spec) == Some(&Progress::Staged),
            false => member.node.is_some(),
        };
        member.is_off() || (self.state.late.contains_key(&member.name) && !is_back)
    }

    /// Groups take their turns in order, the control plane as one. The error says what the next host waits for.
    fn start_turns(&mut self) -> Result<(), String> {
        self.finished_allow()?;
        let (spec, members) = (self.spec, self.members);
        for stage in members
            .chunk_by(|a, b| a.is_control_plane == b.is_control_plane && (a.is_control_plane || a.group == b.group))
        {
            let mut out = stage.iter().filter(|member| self.state.turns.contains_key(&member.name)).count();
            let is_due = |member: &&Member| {
                // A late host must not hold up later groups until its own window opens again.
                let is_put_off = self.state.late.contains_key(&member.name) && !self.is_open(member);
                member.is_pending(spec)
                    && !self.state.turns.contains_key(&member.name)
                    && !self.is_away(member)
                    && !is_put_off
            };
            let mut due: Vec<&Member> = stage.iter().filter(is_due).collect();
            due.sort_by_key(|member| (member.progress(spec) != Some(&Progress::Staged), member.is_ready()));
            let mut held = None;
            for member in &due {
                let (settings, done) =
                    (member.settings(spec), self.state.done.get(&member.group).copied().unwrap_or(0));
                if out >= if member.is_control_plane || done < settings.canary { 1 } else { settings.max_unavailable } {
                    break;
                }
                // The control plane's config may be what brings the API servers that its release needs.
                let config_first = member.is_control_plane
                    && member.needs_config(spec)
                    && self.api_servers_allow(member, true).is_err();
                let with_release = member.needs_release(spec) && !config_first;
                match self.limiter(member, with_release) {
                    Err(cause) => held = held.or(Some(cause)),
                    Ok(()) => {
                        let turn = Turn { since: self.world.now, with_release, ..Turn::default() };
                        self.state.turns.insert(member.name.clone(), turn);
                        out += 1;
                    }
                }
            }
            if out > 0 || !due.is_empty() {
                return held.filter(|_| out == 0).map_or(Ok(()), Err);
            }
        }
        Ok(())
    }

    fn finish(mut self) -> State {
        let is_behind = |member: &&Member| member.is_pending(self.spec) || member.shortfall(self.spec).is_some();
        self.state.left = self.members.iter().filter(is_behind).count();
        let State { turns, stopped, waiting, left, .. } = &self.state;
        let is_tidy = turns.values().all(|turn| {
            turn.step == Step::Update || (turn.step == Step::AwaitReady && self.world.now > turn.since + PROOF)
        });
        self.state.phase = match () {
            () if stopped.is_some() && is_tidy => Phase::Stopped,
            () if !turns.is_empty() || waiting.is_some() => Phase::Rolling,
            () if self.spec.paused => Phase::Paused,
            () if self.world.has_prunable => Phase::Pruning,
            () if *left > 0 => Phase::Rolling,
            () => Phase::Done,
        };
        if self.state.is_at_rest() && !self.is_held() {
            self.state.finished.clear();
        }
        self.state
    }
}

#[cfg(test)]
mod tests;
