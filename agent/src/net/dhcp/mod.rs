//! The DHCPv4 client (RFC 2131), with no sockets and no clock inside. Times are uptimes.

mod lease;
mod packet;

use std::net::Ipv4Addr;
use std::time::Duration;

use billet_api::config::Mac;

#[cfg(test)]
pub use self::lease::LeaseRoute;
pub use self::lease::{Held, Lease};
use self::packet::{Query, Reply};
use super::jitter::Jitter;

/// Requests for an offered address, and for a remembered one, before discovery starts afresh.
const REQUEST_TRIES: u32 = 4;
const CONFIRM_TRIES: u32 = 2;
/// The longest pause between broadcasts, which is how late a port that starts to pass traffic is noticed.
const LONGEST_PAUSE: Duration = Duration::from_secs(16);
/// Longer than the network goes without a pass.
const PROLONGED: Duration = Duration::from_secs(40);
const AFTER_DECLINE: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    Selecting,
    Requesting {
        address: Ipv4Addr,
        server: Ipv4Addr,
    },
    /// INIT-REBOOT: is the address that we had still right on this network?
    Confirming,
    Bound,
    /// With the lease's server until T2, then with any.
    Renewing,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Transmit {
    pub from: Ipv4Addr,
    pub to: Ipv4Addr,
    pub payload: Vec<u8>,
}

pub struct Client {
    mac: Mac,
    phase: Phase,
    held: Option<Held>,
    /// A lease from before the boot is not used until a server confirms it, or none answers.
    in_use: bool,
    xid: u32,
    /// When the current exchange began. A lease counts from then, to be on the safe side.
    began: Duration,
    tries: u32,
    due: Duration,
    refusals: u32,
    answers: u64,
    /// What is wrong with the last answer, if it was of no use.
    fault: Option<String>,
    jitter: Jitter,
}

impl Client {
    pub fn new(mac: Mac, seed: u64) -> Self {
        let (phase, zero) = (Phase::Selecting, Duration::ZERO);
        Self {
            mac,
            phase,
            held: None,
            in_use: false,
            xid: 0,
            began: zero,
            tries: 0,
            due: zero,
            refusals: 0,
            answers: 0,
            fault: None,
            jitter: Jitter::new(seed),
        }
    }

    /// Carries on with a saved lease: as it was if `in_use`, and otherwise by asking for it again.
    pub fn resume(&mut self, held: Held, in_use: bool, now: Duration) {
        self.enter(if in_use { Phase::Bound } else { Phase::Confirming }, if in_use { held.renews } else { now });
        (self.held, self.in_use) = (Some(held), in_use);
    }

    /// The cable was plugged in, perhaps into another network. The lease stays in use meanwhile.
    pub fn confirm(&mut self, now: Duration) {
        self.enter(if self.held.is_some() { Phase::Confirming } else { Phase::Selecting }, now);
    }

    /// Prolongs a lease that is about to end. A server that refuses the address still takes it away.
    pub fn prolong(&mut self, now: Duration) {
        if let Some(held) = self.held.as_mut().filter(|held| held.expires < now + PROLONGED) {
            held.expires = now + 3 * PROLONGED;
        }
    }

    pub fn lease(&self) -> Option<&Held> {
        self.held.as_ref().filter(|_| self.in_use)
    }

    /// An address that is being asked for and is not in use, so that nobody should answer for it.
    pub fn candidate(&self) -> Option<Ipv4Addr> {
        let Phase::Requesting { address, .. } = self.phase else { return None };
        self.lease().is_none_or(|held| held.lease.address.addr() != address).then_some(address)
    }

    /// Gives the lease back because another machine has its address, and returns the packet that says so.
    pub fn decline(&mut self, now: Duration) -> Option<Transmit> {
        let lease = self.held.take()?.lease;
        (self.in_use, self.answers) = (false, self.answers + 1);
        self.enter(Phase::Selecting, now + AFTER_DECLINE);
        let (query, from) =
            (Query::Decline { address: lease.address.addr(), server: lease.server }, Ipv4Addr::UNSPECIFIED);
        Some(Transmit {
            from,
            to: Ipv4Addr::BROADCAST,
            payload: packet::encode(self.mac, self.xid, Duration::ZERO, from, query)?,
        })
    }

    pub fn is_bound(&self) -> bool {
        self.phase == Phase::Bound
    }

    /// Goes up each time that a server grants or withdraws the lease.
    pub fn answers(&self) -> u64 {
        self.answers
    }

    /// Why the client has no lease although a server has answered.
    pub fn fault(&self) -> Option<&str> {
        self.fault.as_deref().filter(|_| self.phase == Phase::Selecting && self.lease().is_none())
    }

    pub fn deadline(&self) -> Duration {
        self.lease().map_or(self.due, |held| self.due.min(held.expires))
    }

    fn enter(&mut self, phase: Phase, due: Duration) {
        (self.phase, self.tries, self.due) = (phase, 0, due);
    }

    /// The packet to send now, if one is due.
    pub fn poll(&mut self, now: Duration) -> Option<Transmit> {
        if self.lease().is_some_and(|held| now >= held.expires) {
            // The address is given up, but still asked for.
            self.in_use = false;
            self.enter(Phase::Selecting, now);
        }
        if now < self.due {
            return None;
        }
        match self.phase {
            Phase::Bound => self.enter(Phase::Renewing, now),
            Phase::Requesting { .. } if self.tries >= REQUEST_TRIES => self.enter(Phase::Selecting, now),
            // With no server to ask, an unexpired lease may be used (3.2). The search for a server goes on.
            Phase::Confirming if self.tries >= CONFIRM_TRIES => {
                self.in_use = self.held.as_ref().is_some_and(|held| now < held.expires);
                self.enter(Phase::Selecting, now);
            }
            _ => {}
        }
        if self.tries == 0 {
            self.began = now;
            if !matches!(self.phase, Phase::Requesting { .. }) {
                self.xid = self.jitter.next();
            }
        }
        let backoff = Duration::from_secs(2_u64.saturating_pow(self.tries)).min(LONGEST_PAUSE);
        self.due = now + backoff + Duration::from_millis((self.jitter.next() % 500).into());
        self.tries = self.tries.saturating_add(1);

        let had = self.held.as_ref().map(|held| held.lease.address.addr());
        let (mut from, mut to) = (Ipv4Addr::UNSPECIFIED, Ipv4Addr::BROADCAST);
        let query = match (self.phase, &self.held) {
            (Phase::Requesting { address, server }, _) => {
                Query::Request { address: Some(address), server: Some(server) }
            }
            (Phase::Confirming, _) => Query::Request { address: had, server: None },
            (Phase::Renewing, Some(held)) => {
                from = held.lease.address.addr();
                let limit = if now < held.rebinds { held.rebinds } else { held.expires };
                if now < held.rebinds {
                    to = held.lease.server;
                }
                // Half of what is left (4.4.5), but sooner than the RFC's minute where leases are that short.
                self.due = (now + (limit.saturating_sub(now) / 2).max(Duration::from_secs(4))).min(limit);
                Query::Request { address: None, server: None }
            }
            _ => Query::Discover { hint: had },
        };
        let payload = packet::encode(self.mac, self.xid, now.saturating_sub(self.began), from, query)?;
        Some(Transmit { from, to, payload })
    }

    pub fn receive(&mut self, now: Duration, payload: &[u8]) {
        let Some(reply) = packet::decode(payload, self.mac, self.xid).filter(|_| self.tries > 0) else { return };
        let from_chosen = |from: Option<Ipv4Addr>| match self.phase {
            Phase::Requesting { server, .. } => from.is_none_or(|from| from == server),
            phase => matches!(phase, Phase::Confirming | Phase::Renewing),
        };
        match reply {
            Reply::Offer(lease) if self.phase == Phase::Selecting => {
                self.enter(Phase::Requesting { address: lease.address.addr(), server: lease.server }, now);
            }
            Reply::Ack(lease) if from_chosen(Some(lease.server)) => {
                // A renewal may have been on its way for hours; the answer is to one of the last tries.
                let age = now.saturating_sub(self.began).min(Duration::from_secs(4));
                self.resume(Held::new(lease, now, age), true, now);
                (self.refusals, self.answers) = (0, self.answers + 1);
                self.fault = None;
            }
            Reply::Unusable(fault) => self.fault = Some(fault),
            Reply::Nak(server) if from_chosen(server) => {
                let pause = Duration::from_secs(2_u64.saturating_pow(self.refusals) - 1).min(4 * LONGEST_PAUSE);
                (self.held, self.in_use) = (None, false);
                (self.refusals, self.answers) = (self.refusals.saturating_add(1), self.answers + 1);
                self.enter(Phase::Selecting, now + pause);
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests;
