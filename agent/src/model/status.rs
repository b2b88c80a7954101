//! What each component is doing, since when, and why. It feeds the console, the log, `billet status` and the metrics.
//!
//! The messages are for people. What another component must know is a typed value on a channel.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use billet_api::identity::Fingerprint;
use billet_api::ops::{self, Level};
use billet_sys::console;
use tokio::sync::Notify;

const REMINDER: Duration = Duration::from_secs(60);

/// For the dashboard.
pub static CHANGED: Notify = Notify::const_new();
/// For the diagnosis, which need not look often while no component has news.
pub static STIRRED: Notify = Notify::const_new();

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Identity,
    Network,
    AwaitingApproval,
    Enrolled,
    Kubelet,
}

impl Phase {
    fn name(self) -> &'static str {
        match self {
            Self::Identity => "identity",
            Self::Network => "network",
            Self::AwaitingApproval => "awaiting-approval",
            Self::Enrolled => "enrolled",
            Self::Kubelet => "kubelet",
        }
    }
}

struct Entry {
    level: Level,
    message: String,
    since: Instant,
}

struct Board {
    fingerprint: Option<Fingerprint>,
    phase: Option<Phase>,
    parts: BTreeMap<String, Entry>,
}

fn board() -> MutexGuard<'static, Board> {
    static BOARD: Mutex<Board> = Mutex::new(Board { fingerprint: None, phase: None, parts: BTreeMap::new() });
    BOARD.lock().unwrap_or_else(PoisonError::into_inner)
}

fn announce(line: &str) {
    console::line(line);
    CHANGED.notify_one();
    tracing::info!("{}", billet_api::text::plain(line));
}

impl Entry {
    fn describe(&self, name: &str) -> String {
        let mark = if matches!(self.level, Level::Problem | Level::Failed) { "PROBLEM: " } else { "" };
        format!("{name}: {mark}{}", self.message)
    }
}

pub fn set(name: &str, level: Level, message: String) {
    let mut board = board();
    if board.parts.get(name).is_none_or(|part| part.level != level || part.message != message) {
        let part = Entry { level, message, since: Instant::now() };
        announce(&part.describe(name));
        STIRRED.notify_one();
        board.parts.insert(name.into(), part);
    }
}

pub fn fine(component: &str, message: impl Into<String>) {
    set(component, Level::Fine, message.into());
}

/// Something worth knowing that is no fault, or nothing if the message is empty.
pub fn note(component: &str, message: &str) {
    if message.is_empty() {
        forget(component, |_| true);
    } else {
        fine(component, message);
    }
}

pub fn waiting(component: &str, message: impl Into<String>) {
    set(component, Level::Waiting, message.into());
}

/// The message gives the cause and, where there is one, the remedy.
pub fn problem(component: &str, message: impl Into<String>) {
    set(component, Level::Problem, message.into());
}

pub(super) fn failed(component: &str, message: String) {
    set(component, Level::Failed, message);
}

pub(super) fn recovered(component: &str) {
    forget(component, |level| level == Level::Failed);
}

/// Forgets a wait or a problem.
pub fn clear(component: &str) {
    forget(component, |level| level != Level::Fine);
}

fn forget(component: &str, when: fn(Level) -> bool) {
    let mut board = board();
    if board.parts.get(component).is_some_and(|entry| when(entry.level)) {
        board.parts.remove(component);
        CHANGED.notify_one();
    }
}

pub fn identify(fingerprint: Fingerprint, is_enrolled: bool) {
    board().fingerprint = Some(fingerprint);
    if !is_enrolled {
        console::qr_code(&fingerprint.to_string());
    }
    announce(&format!("fingerprint {fingerprint}"));
}

/// Phases only advance.
pub fn enter(phase: Phase) {
    let mut board = board();
    if board.phase < Some(phase) {
        board.phase = Some(phase);
        announce(&format!("phase {}", phase.name()));
    }
}

pub fn phase() -> &'static str {
    board().phase.map_or("", Phase::name)
}

pub fn parts() -> Vec<ops::Part> {
    let copy = |(name, part): (&String, &Entry)| ops::Part {
        name: name.clone(),
        level: part.level,
        message: part.message.clone(),
        seconds: part.since.elapsed().as_secs(),
    };
    board().parts.iter().map(copy).collect()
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
