//! A Rollout: a Fleet that a person has said yes to, and how far the controller has come with it.

use std::collections::BTreeMap;

use billet_api::release::update::Wanted;
use billet_api::version::Versions;
use kube::api::DynamicObject;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::fleet::{Allowed, Fleet};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Rollout {
    pub spec: RolloutSpec,
    pub state: State,
    /// Whether the state is the controller's answer to this very spec.
    pub is_seen: bool,
}

/// The object's `spec`, which `billet reconcile` writes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RolloutSpec {
    /// A new one starts the count of canaries again, and ends a stop.
    pub id: u64,
    pub fleet: Fleet,
    pub target: Option<Versions>,
    /// The last serial number that was seen of each channel.
    pub serials: BTreeMap<String, u64>,
    pub allow_downgrade: bool,
    /// The id of the last spec that had `--retry`.
    pub retry: u64,
    pub paused: bool,
    /// What the command has allowed drains to destroy, beyond what the Fleet does.
    #[serde(skip_serializing_if = "Allowed::is_nothing")]
    pub allowed: Allowed,
}

/// The object's `status`. It is written before anything is done, so any replica can go on from it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct State {
    pub id: u64,
    pub observed_generation: i64,
    pub phase: Phase,
    /// Why no further host starts.
    pub waiting: Option<String>,
    /// The same, until a person has looked.
    pub stopped: Option<String>,
    pub turns: BTreeMap<String, Turn>,
    /// Hosts that missed their turns, and why.
    pub late: BTreeMap<String, Lateness>,
    /// How many hosts of each group are through.
    pub done: BTreeMap<String, usize>,
    pub left: usize,
    /// The hosts that are through, oldest first. They are watched until the rollout is done.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub finished: Vec<String>,
    /// Since when one of those has not been Ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub broken_since: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    #[default]
    Rolling,
    Pruning,
    Done,
    Paused,
    Stopped,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Lateness {
    pub cause: String,
    /// As opposed to a host that is only away.
    pub is_fault: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Turn {
    pub step: Step,
    /// Of the step, or of its last sign of progress, in Unix seconds.
    pub since: u64,
    pub note: String,
    /// False if only the config changes.
    pub with_release: bool,
    /// What is put back at the end, or after a failure.
    pub was_cordoned: bool,
    pub config_before: String,
    /// False if its kubelet was down before anything was changed.
    pub was_ready: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Step {
    /// The Node still serves.
    #[default]
    Fetch,
    Drain,
    Update,
    Configure,
    Unconfigure,
    AwaitReady,
    Uncordon,
}

impl Rollout {
    pub fn read(object: &DynamicObject) -> Result<Self, String> {
        let fail = |error: serde_json::Error| format!("the Rollout cannot be read: {error}");
        let spec = RolloutSpec::deserialize(&object.data["spec"]).map_err(fail)?;
        let state = Option::<State>::deserialize(&object.data["status"]).map_err(fail)?.unwrap_or_default();
        Ok(Self { is_seen: Some(state.observed_generation) == object.metadata.generation, spec, state })
    }

    /// The hosts that may have to be told something else than `before`, unless that is all of them.
    pub fn concerns<'a>(&'a self, before: &'a Self) -> Option<impl Iterator<Item = &'a String>> {
        let (new, old) = (&self.state, &before.state);
        let step =
            |state: &State, name: &String| (state.turns.get(name).map(|turn| turn.step), state.late.contains_key(name));
        let names = [new, old].into_iter().flat_map(|state| state.turns.keys().chain(state.late.keys()));
        let is_alike = (&self.spec, new.id, &new.stopped) == (&before.spec, old.id, &old.stopped);
        is_alike.then(|| names.filter(move |name| step(new, name) != step(old, name)))
    }

    /// What a host is told.
    pub fn wanted(&self, host: &str, group: &str, now: u64) -> Option<Wanted> {
        let (Self { spec, state, .. }, (_, group)) = (self, self.spec.fleet.group(group));
        let is_late = state.late.contains_key(host) && group.window.as_ref().is_none_or(|window| window.is_open(now));
        let is_moving = !spec.paused && state.stopped.is_none() && state.id == spec.id && !spec.fleet.skips(host);
        let restart = match state.turns.get(host).filter(|turn| turn.with_release).map(|turn| turn.step) {
            Some(Step::Fetch | Step::Drain) => false,
            Some(Step::Update) => true,
            _ if is_moving && (is_late || group.download_ahead) => false,
            _ => return None,
        };
        let (release, url) = (spec.target.as_ref()?.release.clone(), spec.fleet.url.clone());
        Some(Wanted {
            rollout: spec.id,
            release,
            url,
            allow_downgrade: spec.allow_downgrade,
            retry: spec.retry,
            restart,
        })
    }
}

impl State {
    /// Whether nothing more will happen until the spec changes, or a host that is behind does.
    pub fn is_at_rest(&self) -> bool {
        self.turns.is_empty() && self.waiting.is_none() && self.phase != Phase::Pruning
    }

    /// What has happened since, in lines for a person.
    pub fn news_since(&self, before: &Self) -> Vec<String> {
        let mut lines = Vec::new();
        for (name, turn) in &self.turns {
            let is_news = before.turns.get(name).is_none_or(|old| old.describe() != turn.describe());
            lines.extend(is_news.then(|| format!("{name}: {}", turn.describe())));
        }
        let late = self.late.iter().filter(|(name, lateness)| before.late.get(*name) != Some(lateness));
        lines.extend(late.map(|(name, lateness)| format!("{name}: put off: {}", lateness.cause)));
        lines.extend(
            self.waiting.iter().filter(|_| self.waiting != before.waiting).map(|what| format!("waiting for {what}")),
        );
        lines
            .extend(self.stopped.iter().filter(|_| before.stopped.is_none()).map(|cause| format!("stopping: {cause}")));
        lines.extend((self.left < before.left && self.left > 0).then(|| format!("{} to go", self.left)));
        lines.extend((self.phase == Phase::Pruning && before.phase != self.phase).then(|| "pruning".into()));
        lines.iter().map(|line| billet_api::text::plain(line)).collect()
    }
}

impl Turn {
    fn describe(&self) -> String {
        let doing = match self.step {
            Step::Fetch => "preparing",
            Step::Drain => "cordoned, and draining",
            Step::Update => "updating",
            Step::Configure => "taking its new config",
            Step::Unconfigure => "taking its old config back",
            Step::AwaitReady => "waiting for proof that it works",
            Step::Uncordon => "back in service",
        };
        if self.note.is_empty() { doing.into() } else { format!("{doing}: {}", self.note) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_rollout_of_version_1_opens_whole() {
        let stored: Value =
            serde_json::from_str(include_str!("../../../tests/fixtures/v1/update/rollout.json")).unwrap();
        let Rollout { spec, state, is_seen } = Rollout::read(&serde_json::from_value(stored.clone()).unwrap()).unwrap();
        assert_eq!((&json!(spec), &json!(state), is_seen), (&stored["spec"], &stored["status"], true));
    }
}
