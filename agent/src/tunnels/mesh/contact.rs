//! Whether a peer is reached directly, and where to try it next. Nothing is touched here.
//!
//! WireGuard would take minutes to show that a peer has gone, and shows only one direction. So each host sends each
//! other a beacon through the tunnel, from and to addresses that are never relayed.

use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use billet_api::mesh::WireGuardKey;
use serde::{Deserialize, Serialize};

pub const PORT: u16 = 7483;
/// Between beacons, which also keep a NAT open.
pub const INTERVAL: Duration = Duration::from_secs(5);
/// Three beacons, and the time for the handshake that WireGuard begins when it gets no answer.
const SILENCE: Duration = Duration::from_secs(17);
/// WireGuard tries a handshake every 5 s.
const TURN: Duration = Duration::from_secs(9);

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Beacon {
    /// Whether the sender gets the receiver's beacons.
    pub hears: bool,
    /// Where those come from, which is the outside of the receiver's NAT.
    pub sees: Option<SocketAddr>,
}

/// Times are since the boot.
#[derive(Default)]
pub struct Contact {
    heard: Option<Duration>,
    confirmed: Option<Duration>,
    /// Where the peer sees this host.
    pub sees: Option<SocketAddr>,
    /// The bytes that have come from it, and when they last grew.
    received: (u64, Option<Duration>),
    /// How many endpoints have had a turn, and when the last began.
    tried: (usize, Option<Duration>),
}

/// The link-local address that the peer with this key has on the mesh.
pub fn address(key: &WireGuardKey) -> Ipv6Addr {
    let own = key.0.first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes));
    Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(own))
}

fn is_within(time: Option<Duration>, span: Duration, now: Duration) -> bool {
    time.is_some_and(|time| now < time + span)
}

impl Contact {
    pub fn hears(&self, now: Duration) -> bool {
        is_within(self.heard, SILENCE, now)
    }

    /// Both ways.
    pub fn is_direct(&self, now: Duration) -> bool {
        is_within(self.confirmed, SILENCE, now)
    }

    /// Returns whether to answer at once, so that neither end waits for the next round to learn of the other.
    pub fn receive(&mut self, beacon: Beacon, now: Duration) -> bool {
        let is_news = !self.hears(now) || !beacon.hears;
        (self.heard, self.sees) = (Some(now), beacon.sees);
        if beacon.hears {
            self.confirmed = Some(now);
        }
        is_news
    }

    /// The endpoint to try from now on, if it is time for another. While packets come, WireGuard follows them itself.
    pub fn next_endpoint(&mut self, all: &[SocketAddr], received: u64, now: Duration) -> Option<SocketAddr> {
        if std::mem::replace(&mut self.received.0, received) < received {
            self.received.1 = Some(now);
        }
        if all.is_empty() || is_within(self.received.1, SILENCE, now) || is_within(self.tried.1, TURN, now) {
            return None;
        }
        let turn = self.tried.0;
        self.tried = (turn + 1, Some(now));
        all.get(turn % all.len()).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    #[test]
    fn one_beacon_has_both_ends_in_contact_and_the_exchange_ends() {
        let mut ends = [Contact::default(), Contact::default()];
        let mut sent = 0;
        while ends[(sent + 1) % 2].receive(Beacon { hears: sent > 0, sees: None }, at(100)) {
            sent += 1;
            assert!(sent < 3);
        }
        assert_eq!([116, 117].map(|now| ends.iter().filter(|end| end.is_direct(at(now))).count()), [2, 0]);
    }

    #[test]
    fn a_peer_that_does_not_hear_is_not_reached() {
        let mut contact = Contact::default();
        contact.receive(Beacon { hears: false, sees: None }, at(100));
        assert!(contact.hears(at(101)) && !contact.is_direct(at(101)));
    }

    #[test]
    fn endpoints_take_turns_only_while_nothing_comes() {
        let (all, mut contact) = ([1, 2].map(|port| SocketAddr::from(([192, 0, 2, 1], port))), Contact::default());
        let steps = [(0, 0), (5, 0), (10, 0), (20, 0), (25, 92), (40, 92), (45, 92)];
        let tried = steps.map(|(now, received)| contact.next_endpoint(&all, received, at(now)).map(|one| one.port()));
        assert_eq!(tried, [Some(1), None, Some(2), Some(1), None, None, Some(2)]);
    }
}
