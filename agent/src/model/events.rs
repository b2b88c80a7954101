//! What the agent has done, for Events of its Node. They wait here until the cluster can be told.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use billet_api::text;
use billet_sys::uptime;
use tokio::sync::Notify;

const MAX_WAITING: usize = 32;

pub static ADDED: Notify = Notify::const_new();

#[derive(Clone, PartialEq)]
pub struct Event {
    pub kind: &'static str,
    pub reason: &'static str,
    pub message: String,
    /// By uptime, because the clock may yet be set.
    pub at: Duration,
}

fn waiting() -> MutexGuard<'static, VecDeque<Event>> {
    static WAITING: Mutex<VecDeque<Event>> = Mutex::new(VecDeque::new());
    WAITING.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn normal(reason: &'static str, message: &str) {
    add("Normal", reason, message);
}

pub fn warning(reason: &'static str, message: &str) {
    add("Warning", reason, message);
}

fn add(kind: &'static str, reason: &'static str, message: &str) {
    let mut waiting = waiting();
    if waiting.len() == MAX_WAITING {
        waiting.pop_front();
    }
    waiting.push_back(Event { kind, reason, message: text::brief(message, 500), at: uptime() });
    ADDED.notify_one();
}

pub fn oldest() -> Option<Event> {
    waiting().front().cloned()
}

pub fn remove(event: &Event) {
    waiting().retain(|other| other != event);
}
