//! What each part is doing, since when, and why. It feeds the console and the log.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use billet_api::identity::Fingerprint;

use crate::console;

const REMINDER: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Identity,
    Network,
    AwaitingApproval,
    Enrolled,
    Kubelet,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Level {
    Fine,
    /// For something that is expected to come.
    Waiting,
    Problem,
    /// The part itself has stopped, and is being started again.
    Failed,
}

struct Part {
    level: Level,
    message: String,
    since: Instant,
}

struct Board {
    fingerprint: Option<Fingerprint>,
    phase: Option<Phase>,
    parts: BTreeMap<String, Part>,
}

fn board() -> MutexGuard<'static, Board> {
    static BOARD: Mutex<Board> = Mutex::new(Board { fingerprint: None, phase: None, parts: BTreeMap::new() });
    BOARD.lock().unwrap_or_else(PoisonError::into_inner)
}

fn announce(line: &str) {
    console::line(line);
    tracing::info!("{}", billet_api::text::plain(line));
}

impl Part {
    fn describe(&self, name: &str) -> String {
        let mark = if matches!(self.level, Level::Problem | Level::Failed) { "PROBLEM: " } else { "" };
        format!("{name}: {mark}{}", self.message)
    }
}

fn set(name: &str, level: Level, message: String) {
    let mut board = board();
    if board.parts.get(name).is_none_or(|part| part.level != level || part.message != message) {
        let part = Part { level, message, since: Instant::now() };
        announce(&part.describe(name));
        board.parts.insert(name.into(), part);
    }
}

pub fn fine(part: &str, message: impl Into<String>) {
    set(part, Level::Fine, message.into());
}

/// Something worth knowing that is no fault, or nothing if the message is empty.
pub fn note(part: &str, message: &str) {
    if message.is_empty() {
        board().parts.remove(part);
    } else {
        fine(part, message);
    }
}

pub fn waiting(part: &str, message: impl Into<String>) {
    set(part, Level::Waiting, message.into());
}

/// The message gives the cause and, where there is one, the remedy.
pub fn problem(part: &str, message: impl Into<String>) {
    set(part, Level::Problem, message.into());
}

pub(super) fn failed(part: &str, message: String) {
    set(part, Level::Failed, message);
}

pub(super) fn recovered(part: &str) {
    board().parts.retain(|name, entry| name != part || entry.level != Level::Failed);
}

/// Forgets a wait or a problem.
pub fn clear(part: &str) {
    board().parts.retain(|name, entry| name != part || entry.level == Level::Fine);
}

pub(super) fn identify(fingerprint: Fingerprint, is_enrolled: bool) {
    board().fingerprint = Some(fingerprint);
    if !is_enrolled {
        console::qr_code(&fingerprint.to_string());
    }
    announce(&format!("fingerprint {fingerprint}"));
}

/// Phases only advance.
pub(super) fn enter(phase: Phase) {
    let mut board = board();
    if board.phase < Some(phase) {
        board.phase = Some(phase);
        announce(match phase {
            Phase::Identity => "phase identity",
            Phase::Network => "phase network",
            Phase::AwaitingApproval => "phase awaiting-approval",
            Phase::Enrolled => "phase enrolled",
            Phase::Kubelet => "phase kubelet",
        });
    }
}

/// Repeats whatever is open, for someone who plugs in a screen or a cable later.
pub fn remind() {
    loop {
        std::thread::sleep(REMINDER);
        let board = board();
        let mut open = board.parts.iter().filter(|(_, part)| part.level != Level::Fine).peekable();
        if let (Some(_), Some(fingerprint)) = (open.peek(), board.fingerprint) {
            if board.phase < Some(Phase::Enrolled) {
                console::qr_code(&fingerprint.to_string());
            }
            console::line(&format!("fingerprint {fingerprint}"));
        }
        for (name, part) in open {
            console::line(&format!("{} (for {} min)", part.describe(name), part.since.elapsed().as_secs() / 60));
        }
    }
}
