//! One step of a rollout: from its state and what is observed to its next state. Whatever is done follows from that.

use std::collections::BTreeMap;

use billet_api::text;
use billet_api::update::Progress;
use billet_api::version::Version;

use super::Member;
use super::rollout::{Lateness, Order, Phase, State, Step, Turn};

// In seconds.
/// For a host to answer the call for its turn.
const ANSWER: u64 = 120;
/// For a download that shows no progress.
const STALL: u64 = 600;
/// Longer than a host tries a config that cuts it off.
const CONFIG: u64 = 300;
/// For a host to come back.
const RETURN: u64 = 1800;

pub struct World {
    pub now: u64,
    /// Since when the controller has been watching without a break. No deadline counts from earlier.
    pub watching_since: u64,
    /// Their versions, if they are ready.
    pub api_servers: Result<Vec<Version>, String>,
    /// Why groups' checks fail, by their names in the Fleet.
    pub failing_checks: BTreeMap<String, String>,
    /// What is left on each Node that was drained in the step before.
    pub undrained: BTreeMap<String, String>,
    pub has_prunable: bool,
}

struct Judge<'a> {
    order: &'a Order,
    members: &'a [Member],
    world: &'a World,
    state: State,
}

pub fn next(order: &Order, before: &State, members: &[Member], world: &World) -> State {
    let mut state = before.clone();
    if state.id != order.id {
        state = State { id: order.id, turns: state.turns, ..State::default() };
        state.turns.values_mut().for_each(|turn| turn.since = world.now);
    }
    let mut judge = Judge { order, members, world, state };
    if let Some((member, failure)) = members.iter().find_map(|member| Some((member, member.failure(order)?))) {
        judge.stop(format!("{} has gone back from {}: {}", member.name, failure.release, failure.cause));
    }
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
        self.order.paused || self.state.stopped.is_some()
    }

    fn is_open(&self, member: &Member) -> bool {
        member.settings(self.order).window.as_ref().is_none_or(|window| window.is_open(self.world.now))
    }

    /// Whether the API servers are ready, and with `with_release` new enough.
    fn api_servers_allow(&self, member: &Member, with_release: bool) -> Result<(), String> {
        let versions = self.world.api_servers.as_ref().map_err(|cause| format!("the API servers: {cause}"))?;
        let target = self.order.target.iter().filter(|_| with_release);
        target
            .into_iter()
            .try_for_each(|target| target.check_fit(versions, member.runs_api_server))
            .map_err(|broken| format!("the API servers: {broken}"))
    }

    /// What keeps a host from being taken out of service now.
    fn gate(&self, member: &Member, with_release: bool) -> Result<(), String> {
        let settings = member.settings(self.order);
        if let Some(window) = settings.window.as_ref().filter(|_| !self.is_open(member)) {
            return Err(format!("the window of {}, {window}", settings.name));
        } else if let Some(cause) = self.world.failing_checks.get(&settings.name) {
            return Err(format!("the check of {}: {cause}", settings.name));
        }
        // With one of them down, taking out another could cost etcd its quorum.
        let peers = self.members.iter().filter(|peer| member.is_control_plane && peer.is_control_plane);
        match peers.into_iter().find(|peer| peer.name != member.name && peer.node.is_some() && !peer.is_ready()) {
            Some(peer) => Err(format!("{}, of the control plane, to be Ready", peer.name)),
            None => self.api_servers_allow(member, with_release),
        }
    }

    /// None when the turn is over.
    fn advance(&mut self, member: &Member, turn: Turn) -> Option<Turn> {
        let (order, world, name) = (self.order, self.world, &member.name);
        let waited = world.now.saturating_sub(turn.since.max(world.watching_since));
        let to = |step: Step| Some(Turn { step, since: world.now, note: String::new(), ..turn.clone() });
        let stay = |note: &str| Some(Turn { note: text::brief(note, 400), ..turn.clone() });
        let needs_release = turn.with_release && member.needs_release(order);
        let is_called_off = self.is_held()
            || !self.is_open(member)
            || member.is_silent()
            || !(needs_release || member.needs_config(order));
        let mut give_up = |cause: &str, is_fault: bool| {
            self.state.late.insert(name.clone(), Lateness { cause: text::brief(cause, 400), is_fault });
        };
        match (turn.step, member.progress(order).filter(|_| needs_release)) {
            (Step::Fetch, _) if is_called_off => None,
            (Step::Fetch, Some(Progress::Fetching { percent })) if format!("fetched {percent} %") != turn.note => {
                Some(Turn { since: world.now, note: format!("fetched {percent} %"), ..turn })
            }
            (Step::Fetch, progress) if needs_release && progress != Some(&Progress::Staged) => {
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
            (Step::Fetch, _) => match self.gate(member, needs_release) {
                Err(cause) => stay(&format!("waiting for {cause}")),
                Ok(()) => to(Step::Drain).map(|turn| Turn {
                    was_cordoned: member.is_cordoned(),
                    was_ready: member.is_ready(),
                    config_before: member.config.clone(),
                    ..turn
                }),
            },
            (Step::Drain, _) if is_called_off => to(Step::Uncordon),
            (Step::Drain, _) => match world.undrained.get(name).map(String::as_str) {
                Some("") if member.is_cordoned() || member.node.is_none() => to(Step::Update),
                left => stay(left.unwrap_or(&turn.note)),
            },
            (Step::Update, Some(Progress::Refused { cause })) => {
                give_up(cause, true);
                to(Step::AwaitReady)
            }
            (Step::Update, _) if member.failure(order).is_some() => to(Step::AwaitReady),
            (Step::Update, progress) => match (member.trial(), progress) {
                (Some(cause), _) => stay(&format!("on trial: {cause}")),
                (None, _) if !needs_release => {
                    to(if member.needs_config(order) { Step::Configure } else { Step::AwaitReady })
                }
                (None, progress) => {
                    if waited > RETURN {
                        self.stop(format!("{name} is not back from its update after {}", text::span(RETURN)));
                    }
                    stay(if let Some(Progress::Stuck { cause }) = progress { cause } else { "" })
                }
            },
            (Step::Configure, _) if !member.needs_config(order) && member.is_in_force => to(Step::AwaitReady),
            (Step::Configure, _) if waited > CONFIG => {
                match &member.config_fault {
                    Some(fault) => self.stop(format!("{name} has not taken its new config: {fault}")),
                    None if turn.was_ready => self.stop(format!("{name} has not answered since it got its new config")),
                    None => give_up("it does not answer", false),
                }
                to(Step::Unconfigure)
            }
            (Step::Configure, _) => stay(member.config_fault.as_deref().unwrap_or_default()),
            (Step::Unconfigure, _) if member.config == turn.config_before => to(Step::AwaitReady),
            (Step::AwaitReady, _) if member.is_ready() || !turn.was_ready || order.fleet.skips(name) => {
                let is_through = !member.is_pending(order) && !order.fleet.skips(name);
                *self.state.done.entry(member.group.clone()).or_default() += usize::from(is_through);
                to(Step::Uncordon)
            }
            (Step::AwaitReady, _) if waited > RETURN => {
                self.stop(format!("{name} is not Ready after {}", text::span(RETURN)));
                Some(turn)
            }
            (Step::Uncordon, _) if turn.was_cordoned || !member.is_cordoned() => {
                let pause = if self.is_held() { 0 } else { member.settings(order).pause_seconds };
                (world.now < turn.since + pause).then_some(turn)
            }
            _ => Some(turn),
        }
    }

    /// A late host stays so until it is through, but is away only until it has its release.
    fn note_the_late(&mut self) {
        let mut before = std::mem::take(&mut self.state.late);
        for member in self.members.iter().filter(|member| member.is_pending(self.order)) {
            let now = match (member.progress(self.order), before.remove(&member.name)) {
                _ if member.is_silent() && !self.state.turns.contains_key(&member.name) => {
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
        let is_back = match member.needs_release(self.order) {
            true => member.progress(self.order) == Some(&Progress::Staged),
            false => member.node.is_some(),
        };
        member.is_silent() || (self.state.late.contains_key(&member.name) && !is_back)
    }

    /// Groups take their turns in order, the control plane as one. The error says what the next host waits for.
    fn start_turns(&mut self) -> Result<(), String> {
        let (order, members) = (self.order, self.members);
        for stage in members
            .chunk_by(|a, b| a.is_control_plane == b.is_control_plane && (a.is_control_plane || a.group == b.group))
        {
            let mut out = stage.iter().filter(|member| self.state.turns.contains_key(&member.name)).count();
            let is_due = |member: &&Member| {
                // A late host must not hold up later groups until its own window opens again.
                let is_put_off = self.state.late.contains_key(&member.name) && !self.is_open(member);
                member.is_pending(order)
                    && !self.state.turns.contains_key(&member.name)
                    && !self.is_away(member)
                    && !is_put_off
            };
            let mut due: Vec<&Member> = stage.iter().filter(is_due).collect();
            due.sort_by_key(|member| (member.progress(order) != Some(&Progress::Staged), member.is_ready()));
            let mut held = None;
            for member in &due {
                let (settings, done) =
                    (member.settings(order), self.state.done.get(&member.group).copied().unwrap_or(0));
                if out >= if member.is_control_plane || done < settings.canary { 1 } else { settings.max_unavailable } {
                    break;
                }
                // The control plane's config may be what brings the API servers that its release needs.
                let config_first = member.is_control_plane
                    && member.needs_config(order)
                    && self.api_servers_allow(member, true).is_err();
                let with_release = member.needs_release(order) && !config_first;
                match self.gate(member, with_release) {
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
        self.state.left = self.members.iter().filter(|member| member.is_pending(self.order)).count();
        let State { turns, stopped, waiting, .. } = &self.state;
        let is_tidy = turns.values().all(|turn| {
            turn.step == Step::Update || (turn.step == Step::AwaitReady && self.world.now > turn.since + RETURN)
        });
        self.state.phase = match () {
            () if stopped.is_some() && is_tidy => Phase::Stopped,
            () if !turns.is_empty() || waiting.is_some() => Phase::Rolling,
            () if self.order.paused => Phase::Paused,
            () if self.world.has_prunable => Phase::Pruning,
            () => Phase::Done,
        };
        self.state
    }
}

#[cfg(test)]
#[path = "step_tests.rs"]
mod tests;
