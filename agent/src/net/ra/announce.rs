//! When to tell a link's neighbours of the node's pod range.

use std::time::Duration;

use billet_api::config::Mac;
use ipnet::Ipv6Net;

use super::packet;

const LIFETIME: u32 = 300;
const INTERVAL: Duration = Duration::from_secs(60);
/// The least time between two advertisements (RFC 4861, 10), and how many come that quickly at the start.
const SPACING: Duration = Duration::from_secs(3);
const FIRST: u32 = 3;

#[derive(Default)]
pub struct Announcer {
    range: Option<Ipv6Net>,
    sent: u32,
    last: Duration,
    due: Duration,
}

impl Announcer {
    /// The packet to send now, if one is due. A range that is given up is withdrawn.
    pub fn poll(&mut self, range: Option<Ipv6Net>, mac: Mac, now: Duration) -> Option<Vec<u8>> {
        if range != self.range {
            (self.sent, self.due) = (0, now);
            if let Some(old) = std::mem::replace(&mut self.range, range) {
                return Some(packet::announcement(mac, old, 0));
            }
        }
        let range = range.filter(|_| now >= self.due)?;
        self.sent = self.sent.saturating_add(1);
        (self.last, self.due) = (now, now + if self.sent < FIRST { SPACING } else { INTERVAL });
        Some(packet::announcement(mac, range, LIFETIME))
    }

    /// A neighbour has asked for routers.
    pub fn solicited(&mut self) {
        self.due = self.due.min(self.last + SPACING);
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.range.map(|_| self.due)
    }
}
