//! The labs of one program take turns at running VMs, since emulated machines that share two processors miss deadlines.

use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

static IS_TAKEN: Mutex<bool> = Mutex::new(false);
static RELEASED: Condvar = Condvar::new();

/// A lab's turn. It lasts from the first [`Turn::take`] until it is dropped.
pub struct Turn {
    created: Instant,
    /// How long it was until the turn was asked for, and when it began.
    taken: OnceLock<(Duration, Instant)>,
}

impl Turn {
    pub fn new() -> Self {
        Self { created: Instant::now(), taken: OnceLock::new() }
    }

    pub fn take(&self) {
        self.taken.get_or_init(|| {
            let before = self.created.elapsed();
            let is_taken = IS_TAKEN.lock().unwrap_or_else(PoisonError::into_inner);
            *RELEASED.wait_while(is_taken, |is_taken| *is_taken).unwrap_or_else(PoisonError::into_inner) = true;
            (before, Instant::now())
        });
    }

    /// The time so far, less the wait for the turn.
    pub fn timing(&self) -> String {
        match self.taken.get() {
            Some((before, began)) => format!("{} s, and {} s with VMs", before.as_secs(), began.elapsed().as_secs()),
            None => format!("{} s", self.created.elapsed().as_secs()),
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if self.taken.get().is_some() {
            *IS_TAKEN.lock().unwrap_or_else(PoisonError::into_inner) = false;
            RELEASED.notify_one();
        }
    }
}
