//! Asks whether another machine has an offered address (RFC 5227). It runs beside the lease, and does not delay it.

use std::net::Ipv4Addr;
use std::time::Duration;

use billet_api::config::Mac;

const PROBES: u32 = 3;
const INTERVAL: Duration = Duration::from_millis(400);
/// Ethernet, IPv4, and the lengths of their addresses.
const HEADER: [u8; 6] = [0, 1, 8, 0, 6, 4];

/// A request for the sender's own address, by which neighbours update their caches.
pub fn announcement(mac: Mac, address: Ipv4Addr) -> Vec<u8> {
    [&HEADER[..], &[0, 1], &mac.0, &address.octets(), &[0; 6], &address.octets()].concat()
}

pub struct Probe {
    pub address: Ipv4Addr,
    /// Who else has it.
    pub rival: Option<Mac>,
    pub due: Duration,
    sent: u32,
}

impl Probe {
    pub fn new(address: Ipv4Addr, now: Duration) -> Self {
        Self { address, rival: None, due: now, sent: 0 }
    }

    /// The packet to send now, if one is due. Its sender has no address, so it changes nobody's cache.
    pub fn poll(&mut self, mac: Mac, now: Duration) -> Option<Vec<u8>> {
        (now >= self.due && self.sent < PROBES).then(|| {
            (self.due, self.sent) = (now + INTERVAL, self.sent + 1);
            [&HEADER[..], &[0, 1], &mac.0, &[0; 10], &self.address.octets()].concat()
        })
    }

    pub fn is_over(&self, now: Duration) -> bool {
        self.sent == PROBES && now >= self.due
    }

    /// `own` are this machine's ports, any of which may answer for it.
    pub fn receive(&mut self, packet: &[u8], own: &[Mac]) {
        let sender = packet.strip_prefix(&HEADER).and_then(|rest| rest.get(2..)?.split_first_chunk::<6>());
        if let Some((mac, _)) =
            sender.filter(|(mac, rest)| rest.starts_with(&self.address.octets()) && !own.contains(&Mac(**mac)))
        {
            self.rival = Some(Mac(*mac));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_only_another_machine_that_claims_the_address_is_a_rival() {
        let (own, other) = (Mac([1; 6]), Mac([2; 6]));
        let mut probe = Probe::new([192, 0, 2, 5].into(), Duration::ZERO);
        let sent: Vec<Vec<u8>> =
            (0..20).filter_map(|tick| probe.poll(own, Duration::from_millis(100 * tick))).collect();
        assert_eq!((sent.len(), sent[0].len(), probe.is_over(Duration::from_secs(2))), (3, 28, true));
        let claim = |mac: Mac, host: u8| [&HEADER[..], &[0, 2], &mac.0, &[192, 0, 2, host], &[0; 10]].concat();
        let truncated = (0..18).map(|length| claim(other, 5)[..length].to_vec());
        for harmless in [sent[0].clone(), claim(own, 5), claim(other, 6)].into_iter().chain(truncated) {
            probe.receive(&harmless, &[own]);
            assert_eq!(probe.rival, None);
        }
        probe.receive(&claim(other, 5), &[own]);
        assert_eq!(probe.rival, Some(other));

        billet_fuzz::run_on_packets(&[claim(other, 5)], |packet| {
            probe.rival = None;
            probe.receive(packet, &[own]);
            probe.rival.inspect(|_| assert_eq!(packet[14..18], [192, 0, 2, 5])).is_some()
        });
    }
}
