//! Sets the clock: from NTP if a server answers, else from the enrolment server, and never before the last known time.
//!
//! Nothing waits for this. Timers run on the monotonic clock, and the link to the server needs no time at all.

use std::cell::Cell;
use std::convert::Infallible;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result};
use nix::libc;
use nix::sys::time::TimeSpec;
use nix::time::{ClockId, clock_settime};
use tokio::net::{UdpSocket, lookup_host};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::sntp::{self, SECOND};
use super::state::{SavedTime, State};
use super::{Node, events, status};
use crate::{files, now};

const POLL: Duration = Duration::from_secs(600);
const RETRY: Duration = Duration::from_secs(20);
/// How long an NTP answer outranks the enrolment server's time.
const TRUST: Duration = Duration::from_secs(3600);
/// The server's time comes in whole seconds, over a link of unknown delay.
const SERVER_TOLERANCE: i128 = 10 * SECOND;

pub struct Clock {
    last_ntp: Cell<Option<Instant>>,
    /// What a trusted server last said the time was, and when.
    last_heard: Cell<Option<(u64, Instant)>>,
    /// Has NTP asked again before its time.
    doubt: Notify,
    state: State,
}

fn nanoseconds() -> i128 {
    UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_nanos().cast_signed())
}

/// The time to start from, if the clock is before one that has certainly passed.
fn floor(now: u64, built: u64, saved: u64) -> Option<u64> {
    Some(built.max(saved)).filter(|floor| now < *floor)
}

/// Whether the enrolment server's time should replace ours, in either direction.
fn heeds_server(offset: i128, since_ntp: Option<Duration>) -> bool {
    offset.abs() > SERVER_TOLERANCE && since_ntp.is_none_or(|since| since > TRUST)
}

impl Clock {
    pub fn start(built: u64, state: &State) -> Self {
        let clock =
            Self { last_ntp: Cell::new(None), last_heard: Cell::new(None), doubt: Notify::new(), state: state.clone() };
        if let Some(floor) = floor(now(), built, state.recall::<SavedTime>().time) {
            clock.step(i128::from(floor) * SECOND - nanoseconds(), "the last known time");
        }
        clock
    }

    /// Takes a trusted server's time if it is better than ours, and says whether it was.
    pub fn heard(&self, time: u64, server: &str) -> bool {
        let offset = i128::from(time) * SECOND - nanoseconds();
        let is_heeded = heeds_server(offset, self.last_ntp.get().map(|at| at.elapsed()));
        if is_heeded {
            self.step(offset, server);
        } else if offset.abs() > SERVER_TOLERANCE {
            self.doubt.notify_one();
        }
        self.last_heard.set(Some((time, Instant::now())));
        is_heeded
    }

    /// How far the clock is ahead of that server's, in seconds.
    pub fn offset(&self) -> Option<i64> {
        let (time, heard) = self.last_heard.get()?;
        Some(now().cast_signed().saturating_sub(time.saturating_add(heard.elapsed().as_secs()).cast_signed()))
    }

    fn step(&self, offset: i128, source: &str) {
        let set = || -> Result<()> {
            let time = Duration::from_nanos((nanoseconds() + offset).try_into()?);
            Ok(clock_settime(ClockId::CLOCK_REALTIME, TimeSpec::from_duration(time))?)
        };
        match set() {
            Ok(()) => {
                let line = format!("moved by {} s, going by {source}", offset / SECOND);
                if offset.abs() > SERVER_TOLERANCE {
                    events::normal("ClockSet", &format!("the clock was {line}"));
                }
                status::fine("clock", line);
            }
            Err(error) => status::problem("clock", format!("cannot set the clock from {source}: {error}")),
        }
        self.save();
    }

    fn save(&self) {
        self.state.remember(&SavedTime { time: now() });
    }

    fn heard_from_ntp(&self, offset: i128, server: &str) {
        self.last_ntp.set(Some(Instant::now()));
        let slew = i32::try_from(offset / 1000).ok().filter(|_| offset.abs() < SECOND / 4);
        if slew.is_none() {
            self.step(offset, server);
        }
        // SAFETY: `timex` is plain numbers, for which zeros are valid, and the kernel is given it whole.
        unsafe {
            let mut change: libc::timex = std::mem::zeroed();
            (change.modes, change.offset) = (libc::ADJ_OFFSET_SINGLESHOT, slew.unwrap_or(0).into());
            libc::adjtimex(&mut change);
            // A clock that is marked as synchronised is copied to the RTC by the kernel.
            (change.modes, change.status, change.maxerror) = (libc::ADJ_STATUS | libc::ADJ_MAXERROR, 0, 0);
            libc::adjtimex(&mut change);
        }
        status::fine("clock", format!("following {server}"));
    }
}

pub async fn run(node: &Node) -> Result<Infallible> {
    let (mut network, mut config) = (node.network.subscribe(), node.site_config.subscribe());
    let mut saved: Option<Instant> = None;
    loop {
        if saved.is_none_or(|at| at.elapsed() > TRUST) {
            node.clock.save();
            saved = Some(Instant::now());
        }
        let (online, offered) = {
            let view = network.borrow_and_update();
            (view.is_online(), view.time_servers.clone())
        };
        let time = config.borrow_and_update().time.clone();
        let configured = time.servers.iter().map(ToString::to_string);
        let servers: Vec<String> = configured.chain(offered.iter().map(ToString::to_string)).collect();
        let mut pause = if online && !servers.is_empty() { RETRY } else { POLL };
        for server in servers.iter().filter(|_| online) {
            if let Ok(Ok(offset)) = timeout(Duration::from_secs(3), query(server)).await {
                node.clock.heard_from_ntp(offset, server);
                pause = POLL;
                break;
            }
        }
        if pause == RETRY {
            status::problem("clock", format!("not synchronised: no answer from {}", servers.join(", ")));
        } else if servers.is_empty() {
            status::clear("clock");
        }
        tokio::select! {
            _ = network.wait_for(|view| view.is_online() != online || view.time_servers != offered) => {}
            _ = config.wait_for(|config| config.time != time) => {}
            () = tokio::time::sleep(pause) => {}
            () = async { tokio::time::sleep(RETRY).await; node.clock.doubt.notified().await } => {}
        }
    }
}

async fn query(server: &str) -> Result<i128> {
    let mut last = None;
    for address in lookup_host((server, sntp::PORT)).await? {
        let socket = UdpSocket::bind((if address.is_ipv4() { "0.0.0.0" } else { "::" }, 0)).await?;
        // This fails for a family that has no route, and the next address is tried.
        if socket.connect(address).await.is_ok() {
            last = Some(socket);
            break;
        }
    }
    let (socket, nonce, mut reply) = (last.context("no route")?, files::random()?, [0; 128]);
    let sent = nanoseconds();
    socket.send(&sntp::request(nonce)).await?;
    loop {
        let length = socket.recv(&mut reply).await?;
        if let Some(offset) = sntp::offset(reply.get(..length).unwrap_or_default(), nonce, sent, nanoseconds()) {
            return Ok(offset);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_board_without_a_clock_starts_at_the_last_known_time() {
        for (now, saved, start) in
            [(0, 0, Some(1000)), (0, 2000, Some(2000)), (1500, 2000, Some(2000)), (3000, 2000, None)]
        {
            assert_eq!(floor(now, 1000, saved), start);
        }
    }

    #[test]
    fn without_ntp_the_server_corrects_a_clock_that_is_fast_or_slow() {
        let (recent, stale) = (Some(POLL), Some(2 * TRUST));
        for (seconds, since_ntp, heeded) in
            [(-600, None, true), (600, stale, true), (-600, recent, false), (3, None, false)]
        {
            assert_eq!(heeds_server(seconds * SECOND, since_ntp), heeded);
        }
    }
}
