//! What `time` is told, and what it tells.

use std::time::Instant;

#[cfg(not(test))]
pub use billet_sys::now;

/// In a test the date moves on with the runtime's clock, which may be paused.
#[cfg(test)]
pub fn now() -> u64 {
    thread_local! {
        static START: (u64, tokio::time::Instant) = (billet_sys::now(), tokio::time::Instant::now());
    }
    START.with(|(date, start)| date + start.elapsed().as_secs())
}

/// The time of a server that has proved who it is. The reply says whether the clock was set by it.
pub struct ServerTime {
    /// In Unix seconds.
    pub time: u64,
    pub server: &'static str,
}

#[derive(Clone, Default, PartialEq)]
pub struct ClockStatus {
    /// What a trusted server last said the time was, and when.
    pub last_heard: Option<(u64, Instant)>,
    /// Whether the only NTP answers were too far off to be followed.
    pub is_disputed: bool,
    /// What was last done about the clock, for a person to read.
    pub last_action: String,
}

impl ClockStatus {
    /// How far the clock is ahead of that server's, in seconds.
    pub fn offset(&self) -> Option<i64> {
        let (time, heard) = self.last_heard?;
        Some(now().cast_signed().saturating_sub(time.saturating_add(heard.elapsed().as_secs()).cast_signed()))
    }
}
