//! Which scenarios may be up together. Those with VMs are the slow ones, so the others run beside them.

use std::sync::{Condvar, Mutex, PoisonError};

/// One has the VMs, while the next gets its site ready.
const WITH_VMS: usize = 2;
/// The others spend most of their time waiting for a host's timers.
const BESIDE_VMS: usize = 2;
const WITHOUT_VMS: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Waiting,
    Running,
    Done,
}

#[derive(Clone, Copy)]
struct Entry {
    has_vms: bool,
    stage: Stage,
}

pub struct Queue {
    entries: Mutex<Vec<Entry>>,
    changed: Condvar,
}

/// A scenario counts as running until this is dropped.
pub struct Running<'a>(&'a Queue, usize);

fn may_start(entries: &[Entry], place: usize) -> bool {
    let has_vms = entries[place].has_vms;
    let is_alike = |entry: &&Entry, stage: Stage| entry.has_vms == has_vms && entry.stage == stage;
    let is_next = !entries[..place].iter().any(|entry| is_alike(&entry, Stage::Waiting));
    let most = if has_vms {
        WITH_VMS
    } else if entries.iter().any(|entry| entry.has_vms && entry.stage != Stage::Done) {
        BESIDE_VMS
    } else {
        WITHOUT_VMS
    };
    is_next && entries.iter().filter(|entry| is_alike(entry, Stage::Running)).count() < most
}

impl Queue {
    /// It is told of each scenario whether that has VMs.
    pub fn new(scenarios: impl Iterator<Item = bool>) -> Self {
        let entries = scenarios.map(|has_vms| Entry { has_vms, stage: Stage::Waiting }).collect();
        Self { entries: Mutex::new(entries), changed: Condvar::new() }
    }

    pub fn wait(&self, place: usize) -> Running<'_> {
        let entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        let entries = self.changed.wait_while(entries, |entries| !may_start(entries, place));
        entries.unwrap_or_else(PoisonError::into_inner)[place].stage = Stage::Running;
        self.changed.notify_all();
        Running(self, place)
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let Self(queue, place) = self;
        queue.entries.lock().unwrap_or_else(PoisonError::into_inner)[*place].stage = Stage::Done;
        queue.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_starts_in_order_and_within_its_own_limit() {
        // A capital has VMs. The letters stand for waiting, running and done, and the last one asks.
        for (queue, starts) in [
            ("RW", true),
            ("RRW", false),
            ("WW", false),
            ("rrwW", true),
            ("RRrw", true),
            ("Rrrw", false),
            ("Drrw", true),
        ] {
            let entry = |letter: char| Entry {
                has_vms: letter.is_uppercase(),
                stage: match letter.to_ascii_lowercase() {
                    'w' => Stage::Waiting,
                    'r' => Stage::Running,
                    _ => Stage::Done,
                },
            };
            let entries: Vec<Entry> = queue.chars().map(entry).collect();
            assert_eq!(may_start(&entries, entries.len() - 1), starts, "{queue}");
        }
    }
}
