//! Sets the clock: from NTP if a server's answer is credible, else from the enrolment server, and never before the last
//! known time.
//!
//! Nothing waits for this. Timers run on the monotonic clock, and the link to the server needs no time at all.

mod client;
mod limits;
mod rtc;
mod sntp;

use std::cell::Cell;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::Result;
use billet_api::ops::Level;
use billet_sys::now;
use nix::libc;
use nix::sys::time::TimeSpec;
use nix::time::{ClockId, clock_settime};
use serde::{Deserialize, Serialize};
use tokio::net::lookup_host;
use tokio::sync::Notify;
use tokio::time::timeout;

use self::client::{Client, DEADLINE, nanoseconds};
use self::limits::{LEEWAY, Objection, Situation};
use self::sntp::SECOND;
use crate::model::channel::{Input, Output, Requests};
use crate::model::clock::{ClockStatus, ServerTime};
use crate::model::config::EffectiveConfig;
use crate::model::network::View;
use crate::model::state::{State, Stored};
use crate::model::{events, status};

const POLL: Duration = Duration::from_secs(600);
const RETRY: Duration = Duration::from_secs(20);
/// How long an NTP answer outranks the enrolment server's time, as long as the two are close.
const TRUST: Duration = Duration::from_secs(3600);
/// The server's time comes in whole seconds, over a link of unknown delay.
const SERVER_TOLERANCE: i128 = 10 * SECOND;

/// A time that has certainly passed, in Unix seconds.
#[derive(Default, Serialize, Deserialize)]
pub struct SavedTime {
    pub time: u64,
}

impl Stored for SavedTime {
    const FILE: &str = "clock.json";
}

pub struct Timekeeper {
    pub clock: Clock,
    pub config: Input<EffectiveConfig>,
    pub network: Input<View>,
    pub server_times: Requests<ServerTime, bool>,
}

pub struct Clock {
    pub status: Output<ClockStatus>,
    last_ntp: Cell<Option<Instant>>,
    /// Has NTP asked again before its time.
    doubt: Notify,
    /// The image's date, in Unix seconds.
    built: u64,
    /// Whether the host woke before the last known time, and nothing has told it a better one since.
    is_lost: Cell<bool>,
    /// How far NTP has moved the clock of the enrolled host, and since when.
    moved: Cell<(i128, Instant)>,
    state: State,
}

/// The time to start from, if the clock is before one that has certainly passed.
fn floor(now: u64, built: u64, saved: u64) -> Option<u64> {
    Some(built.max(saved)).filter(|floor| now < *floor)
}

/// Whether the enrolment server's time should replace ours, in either direction. To a control-plane host the
/// server is itself or a peer, and no authority over NTP.
fn heeds_server(offset: i128, since_ntp: Option<Duration>, is_control_plane: bool) -> bool {
    if !is_control_plane && offset.abs() > LEEWAY + SERVER_TOLERANCE {
        return true;
    }
    offset.abs() > SERVER_TOLERANCE && since_ntp.is_none_or(|since| since > TRUST)
}

impl Clock {
    pub fn start(built: u64, state: &State) -> Self {
        let clock = Self {
            last_ntp: Cell::new(None),
            status: Output::default(),
            doubt: Notify::new(),
            built,
            is_lost: Cell::new(false),
            moved: Cell::new((0, Instant::now())),
            state: state.clone(),
        };
        if let Some(floor) = floor(now(), built, state.recall::<SavedTime>().time) {
            clock.step(i128::from(floor) * SECOND - nanoseconds(), "the last known time");
            clock.is_lost.set(true);
        }
        clock
    }

    /// Takes a trusted server's time if it is better than ours, and says whether it was.
    fn heard(&self, time: u64, server: &str, is_control_plane: bool) -> bool {
        let offset = i128::from(time) * SECOND - nanoseconds();
        let is_heeded = heeds_server(offset, self.last_ntp.get().map(|at| at.elapsed()), is_control_plane);
        if is_heeded {
            self.step(offset, server);
            rtc::write();
            self.last_ntp.set(None);
        }
        if offset.abs() > SERVER_TOLERANCE {
            self.doubt.notify_one();
        }
        self.status.modify(|status| status.last_heard = Some((time, Instant::now())));
        is_heeded
    }

    fn set_disputed(&self, is_disputed: bool) {
        self.status.modify(|status| status.is_disputed = is_disputed);
    }

    fn tell(&self, level: Level, action: String) {
        status::set("clock", level, action.clone());
        self.status.modify(|status| status.last_action = action);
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
                self.tell(Level::Fine, line);
            }
            Err(error) => self.tell(Level::Problem, format!("cannot set the clock from {source}: {error}")),
        }
        self.save();
    }

    fn save(&self) {
        self.state.remember(&SavedTime { time: now() });
    }

    fn heard_from_ntp(&self, offset: i128, server: &str, situation: &Situation) {
        let (moved, since) = self.moved.get();
        // A step that was allowed whatever its size gives the time that later ones are measured from.
        let is_fresh_start = self.is_lost.take() || situation.is_configured || situation.server.is_some();
        self.moved.set(if is_fresh_start || !situation.is_enrolled {
            (0, Instant::now())
        } else {
            (moved + offset, since)
        });
        self.last_ntp.set(Some(Instant::now()));
        let slew = i32::try_from(offset / 1000).ok().filter(|_| offset.abs() < SECOND / 4);
        if slew.is_none() {
            self.step(offset, server);
            rtc::write();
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
        self.tell(Level::Fine, format!("following {server}"));
    }
}

pub async fn run(keeper: &Timekeeper) -> Infallible {
    let heed = async |ServerTime { time, server }: ServerTime| {
        keeper.clock.heard(time, server, keeper.config.get().control_plane().is_some())
    };
    tokio::select! {
        never = keeper.server_times.serve(heed) => never,
        never = follow_ntp(keeper) => never,
    }
}

async fn follow_ntp(keeper: &Timekeeper) -> Infallible {
    let Timekeeper { network, config, .. } = keeper;
    let (mut saved, mut client) = (None::<Instant>, Client::default());
    loop {
        if saved.is_none_or(|at| at.elapsed() > TRUST) {
            keeper.clock.save();
            saved = Some(Instant::now());
        }
        let (online, offered) = {
            let view = network.get();
            (view.is_online(), view.time_servers.clone())
        };
        let (time, is_control_plane) = (config.get().config.time.clone(), config.get().control_plane().is_some());
        let configured = time.servers.iter().map(|server| (server.to_string(), true));
        let servers: Vec<(String, bool)> = configured.chain(offered.iter().map(|ip| (ip.to_string(), false))).collect();
        let mut pause = POLL;
        if servers.is_empty() {
            keeper.clock.set_disputed(false);
            if online && is_control_plane {
                let remedy = "name one in time.servers, since every other host takes its time from here";
                keeper.clock.tell(Level::Problem, format!("this control plane has no NTP server; {remedy}"));
            } else {
                status::clear("clock");
            }
        } else if online && !synchronise(keeper, &mut client, &servers).await {
            pause = RETRY;
        }
        tokio::select! {
            _ = network.wait_for(|view| view.is_online() != online || view.time_servers != offered) => {}
            _ = config.wait_for(|new| new.config.time != time || new.control_plane().is_some() != is_control_plane) => {}
            () = tokio::time::sleep(pause) => {}
            () = async { tokio::time::sleep(RETRY).await; keeper.clock.doubt.notified().await } => {}
        }
    }
}

fn situation(keeper: &Timekeeper, is_configured: bool) -> Situation {
    let clock = &keeper.clock;
    let is_control_plane = keeper.config.get().control_plane().is_some();
    let offset_to = |time: u64| i128::from(time) * SECOND - nanoseconds();
    let server = clock.status.get().last_heard.filter(|_| !is_control_plane).map(|(time, heard)| {
        let age = heard.elapsed();
        (offset_to(time) + age.as_nanos().cast_signed(), age)
    });
    let (moved, since) = clock.moved.get();
    Situation {
        server,
        built: offset_to(clock.built),
        is_configured,
        is_enrolled: keeper.config.get().enrolment.is_some(),
        has_kops: keeper.config.get().config.kops.cluster.is_some(),
        has_lost_time: is_control_plane && clock.is_lost.get(),
        moved: (moved, since.elapsed()),
    }
}

/// Follows the first credible answer, or says why there is none. Each server comes with whether the config names it.
async fn synchronise(keeper: &Timekeeper, client: &mut Client, servers: &[(String, bool)]) -> bool {
    let mut ignored = None;
    for (server, is_configured) in servers {
        let Ok(Ok(addresses)) = timeout(DEADLINE, lookup_host((server.as_str(), sntp::PORT))).await else { continue };
        let is_credible = |offset: i128| match limits::objection(offset, &situation(keeper, *is_configured)) {
            Some(objection) => {
                ignored.get_or_insert((server, offset, objection));
                false
            }
            None => true,
        };
        if let Some(offset) = client.ask_each(addresses, is_credible).await {
            keeper.clock.heard_from_ntp(offset, server, &situation(keeper, *is_configured));
            keeper.clock.set_disputed(false);
            return true;
        }
    }
    keeper.clock.set_disputed(ignored.is_some());
    match ignored {
        None => {
            let names = billet_api::text::list(servers.iter().map(|(server, _)| server));
            keeper.clock.tell(Level::Problem, format!("not synchronised: no answer from {names}"));
        }
        Some((server, offset, objection)) => report(keeper, server, offset, objection),
    }
    false
}

fn report(keeper: &Timekeeper, server: &str, offset: i128, objection: Objection) {
    // In whole minutes, so that the line stays the same from one try to the next.
    let apart = |offset: i128| {
        let minutes = (offset.abs() + 30 * SECOND) / (60 * SECOND);
        format!("ignoring {server}, whose time is {minutes} min {}", if offset > 0 { "ahead of" } else { "behind" })
    };
    match objection {
        Objection::FarFromServer(gap) => {
            keeper.clock.tell(Level::Problem, format!("{} the server's; mend whichever is wrong", apart(gap)));
        }
        Objection::BeforeImage => {
            keeper.clock.tell(Level::Problem, format!("ignoring {server}, whose time is before this image's"))
        }
        Objection::Unconfirmed if keeper.config.get().control_plane().is_some() => {
            keeper.clock.tell(
                Level::Problem,
                format!("{} this host's; if it is right, name it in time.servers", apart(offset)),
            );
        }
        Objection::Unconfirmed => {
            keeper.clock.tell(Level::Waiting, format!("{} this host's, until the server confirms that", apart(offset)));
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
    fn the_server_corrects_a_clock_that_is_fast_or_slow_and_ntp_only_refines_it() {
        let (recent, stale) = (Some(POLL), Some(2 * TRUST));
        for (seconds, since_ntp, is_control_plane, heeded) in [
            (-600, None, false, true),
            (30, stale, false, true),
            (-600, recent, false, true),
            (30, recent, false, false),
            (3, None, false, false),
            (-600, recent, true, false),
            (-600, None, true, true),
        ] {
            assert_eq!(heeds_server(seconds * SECOND, since_ntp, is_control_plane), heeded, "{seconds} {since_ntp:?}");
        }
    }
}
