//! The DHCPv6 client (RFC 8415), stateful and stateless, with no sockets and no clock inside. Times are uptimes.

mod packet;

use std::fmt;
use std::net::Ipv6Addr;
use std::time::Duration;

use billet_api::config::Mac;
use billet_api::name::DnsName;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use self::packet::{Answer, Kind, Query};
use super::jitter::Jitter;

/// Requests for an advertised address before soliciting starts afresh.
const REQUEST_TRIES: u32 = 4;
/// Solicitations without an answer, after which a lease from before the boot is used.
const PATIENT_TRIES: u32 = 2;
const LONGEST_PAUSE: Duration = Duration::from_secs(32);
/// The pause after an address was refused, by either side.
const AFTER_REFUSAL: Duration = Duration::from_secs(10);

/// It needs no disk and no clock, so a reservation holds however and whenever the machine boots.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Identity {
    duid: Vec<u8>,
    iaid: u32,
}

impl Identity {
    /// A DUID-LL. `tag` tells apart links that share a MAC address, and is empty for a port or a bond.
    pub fn new(mac: Mac, tag: &str) -> Self {
        let hash = Sha256::digest(tag).first_chunk().copied().map_or(0, u32::from_be_bytes);
        Self { duid: [&[0, 3, 0, 1][..], &mac.0].concat(), iaid: if tag.is_empty() { 1 } else { hash } }
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes: Vec<String> = self.duid.iter().map(|byte| format!("{byte:02x}")).collect();
        write!(f, "DUID {}, IAID {}", bytes.join(":"), self.iaid)
    }
}

/// A stateless answer is a lease without addresses.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Lease {
    pub server: Vec<u8>,
    pub addresses: Vec<Leased>,
    pub dns: Vec<Ipv6Addr>,
    pub search: Vec<DnsName>,
    pub time_servers: Vec<Ipv6Addr>,
    pub renew_seconds: u32,
    pub rebind_seconds: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leased {
    pub ip: Ipv6Addr,
    pub preferred: u32,
    pub valid: u32,
}

/// A lease that had the age `age` at the uptime `at`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Held {
    pub lease: Lease,
    pub at: Duration,
    pub age: Duration,
}

impl Held {
    fn after(&self, seconds: u32) -> Duration {
        (self.at + Duration::from_secs(seconds.into())).saturating_sub(self.age)
    }

    fn expires(&self) -> Duration {
        self.after(self.lease.addresses.iter().map(|leased| leased.valid).max().unwrap_or(u32::MAX))
    }

    /// Those that are still valid, each with the times until which it is valid and preferred.
    pub fn addresses(&self, now: Duration) -> impl Iterator<Item = (Ipv6Addr, Duration, Duration)> {
        let all = self
            .lease
            .addresses
            .iter()
            .map(|leased| (leased.ip, self.after(leased.valid), self.after(leased.preferred)));
        all.filter(move |(_, valid, _)| *valid > now)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Phase {
    /// With the best advertisement so far, and its preference.
    Soliciting(Option<(Lease, u8)>),
    Requesting(Lease),
    Informing,
    Bound,
    Renewing,
    Rebinding,
}

pub struct Client {
    pub identity: Identity,
    pub stateful: bool,
    phase: Phase,
    held: Option<Held>,
    /// A lease from before the boot is not used until a server renews it, or none answers.
    in_use: bool,
    xid: u32,
    began: Duration,
    tries: u32,
    due: Duration,
    answers: u64,
    jitter: Jitter,
}

impl Client {
    pub fn new(identity: Identity, stateful: bool, seed: u64) -> Self {
        let (phase, zero, jitter) = (Phase::Bound, Duration::ZERO, Jitter::new(seed));
        let mut client = Self {
            identity,
            stateful,
            phase,
            held: None,
            in_use: false,
            xid: 0,
            began: zero,
            tries: 0,
            due: zero,
            answers: 0,
            jitter,
        };
        client.confirm(zero);
        client
    }

    /// Carries on with a saved lease: as it was if `in_use`, and otherwise by asking for it again.
    pub fn resume(&mut self, held: Held, in_use: bool) {
        if held.lease.addresses.is_empty() == self.stateful {
            return;
        }
        if in_use {
            self.enter(Phase::Bound, held.after(held.lease.renew_seconds));
        }
        (self.held, self.in_use) = (Some(held), in_use);
    }

    /// Starts afresh, as when the cable was plugged in. The lease stays in use meanwhile.
    pub fn confirm(&mut self, now: Duration) {
        self.enter(if self.stateful { Phase::Soliciting(None) } else { Phase::Informing }, now);
    }

    /// Gives up a lease of which another machine has an address, and returns the packet that says so.
    pub fn decline(&mut self, ip: Ipv6Addr, now: Duration) -> Option<Vec<u8>> {
        let held = self.held.take_if(|held| held.lease.addresses.iter().any(|leased| leased.ip == ip))?;
        (self.in_use, self.answers) = (false, self.answers + 1);
        self.confirm(now + AFTER_REFUSAL);
        Some(packet::encode(
            Query::Decline,
            &self.identity,
            self.jitter.next(),
            Duration::ZERO,
            &held.lease.server,
            &[ip],
        ))
    }

    pub fn lease(&self) -> Option<&Held> {
        self.held.as_ref().filter(|_| self.in_use)
    }

    /// Goes up each time that the lease is granted or withdrawn.
    pub fn answers(&self) -> u64 {
        self.answers
    }

    pub fn deadline(&self) -> Duration {
        self.lease().map_or(self.due, |held| self.due.min(held.expires()))
    }

    fn enter(&mut self, phase: Phase, due: Duration) {
        (self.phase, self.tries, self.due) = (phase, 0, due);
    }

    /// The packet to send now, if one is due.
    pub fn poll(&mut self, now: Duration) -> Option<Vec<u8>> {
        if self.lease().is_some_and(|held| now >= held.expires()) {
            self.in_use = false;
            self.confirm(now);
        }
        if now < self.due {
            return None;
        }
        let (rebinds, expires) =
            self.held.as_ref().map(|held| (held.after(held.lease.rebind_seconds), held.expires())).unwrap_or_default();
        match &self.phase {
            Phase::Bound if !self.stateful => self.confirm(now),
            Phase::Bound | Phase::Renewing if now >= rebinds => self.enter(Phase::Rebinding, now),
            Phase::Bound => self.enter(Phase::Renewing, now),
            Phase::Soliciting(Some((best, _))) => self.enter(Phase::Requesting(best.clone()), now),
            Phase::Requesting(_) if self.tries >= REQUEST_TRIES => self.confirm(now),
            Phase::Soliciting(None) | Phase::Informing if self.tries >= PATIENT_TRIES => self.in_use = now < expires,
            _ => {}
        }
        if self.tries == 0 {
            (self.began, self.xid) = (now, self.jitter.next());
        }
        let backoff = Duration::from_secs(2_u64.saturating_pow(self.tries)).min(LONGEST_PAUSE);
        // Half of what is left, so that even a short lease has several chances.
        let halfway = |limit: Duration| {
            (now + (limit.saturating_sub(now) / 2).clamp(Duration::from_secs(4), Duration::from_secs(600))).min(limit)
        };
        let later = now + backoff + Duration::from_millis((self.jitter.next() % 100).into());
        let had = self.held.as_ref().map(|held| &held.lease);
        let (query, lease, due) = match &self.phase {
            Phase::Requesting(offer) => (Query::Request, Some(offer), later),
            Phase::Renewing => (Query::Renew, had, halfway(rebinds)),
            Phase::Rebinding => (Query::Rebind, had, halfway(expires)),
            Phase::Informing => (Query::Inform, None, later),
            _ => (Query::Solicit, had, later),
        };
        let addresses: Vec<Ipv6Addr> =
            lease.iter().flat_map(|lease| &lease.addresses).map(|leased| leased.ip).collect();
        let server = lease.map_or(&[][..], |lease| &lease.server);
        let packet =
            packet::encode(query, &self.identity, self.xid, now.saturating_sub(self.began), server, &addresses);
        (self.due, self.tries) = (due, self.tries.saturating_add(1));
        Some(packet)
    }

    pub fn receive(&mut self, now: Duration, payload: &[u8]) {
        let Some(answer) = packet::decode(payload, &self.identity, self.xid).filter(|_| self.tries > 0) else { return };
        let Answer { kind, has_association, withdraws, lease } = answer;
        let granted = !lease.addresses.is_empty();
        match (&mut self.phase, kind) {
            // Advertisements are gathered until the first timeout, unless one cannot be bettered (18.2.1).
            (Phase::Soliciting(best), Kind::Advertise(preference)) if granted => {
                if best.as_ref().is_none_or(|(_, other)| preference > *other) {
                    *best = Some((lease, preference));
                }
                if preference == u8::MAX || self.tries > 1 {
                    self.due = now;
                }
            }
            (Phase::Soliciting(_), Kind::Reply { rapid: true }) if granted => self.bind(lease, now),
            (Phase::Informing, Kind::Reply { .. }) if !granted => self.bind(lease, now),
            (Phase::Requesting(_) | Phase::Renewing | Phase::Rebinding, Kind::Reply { .. }) if granted => {
                self.bind(lease, now)
            }
            (Phase::Requesting(_), Kind::Reply { .. }) if has_association => self.confirm(now + AFTER_REFUSAL),
            (Phase::Renewing | Phase::Rebinding, Kind::Reply { .. }) if withdraws => {
                (self.held, self.answers) = (None, self.answers + 1);
                self.confirm(now);
            }
            // The server has forgotten the lease. Asking afresh gets the same address, or its successor.
            (Phase::Renewing | Phase::Rebinding, Kind::Reply { .. }) if has_association => self.confirm(now),
            _ => {}
        }
    }

    fn bind(&mut self, lease: Lease, now: Duration) {
        self.resume(Held { lease, at: now, age: Duration::ZERO }, true);
        self.answers += 1;
    }
}

#[cfg(test)]
mod tests;
