//! Asks NTP servers, and keeps away from those that have said so.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use billet_sys::files;
use tokio::net::UdpSocket;
use tokio::time::{Instant, timeout};

use super::sntp::{self, Answer, SECOND, Sample};

/// For looking up a name, and for each answer.
pub const DEADLINE: Duration = Duration::from_secs(3);
const MAX_ADDRESSES: usize = 8;
/// An answer that took longer may have waited in a queue on one of its ways, and more are asked for.
const QUICK: i128 = SECOND / 50;
const MAX_SAMPLES: usize = 4;
/// Between requests to one server, as other clients leave it.
const SPACING: Duration = Duration::from_secs(2);
/// After the first request to slow down. Each further one doubles it.
const FIRST_PAUSE: Duration = Duration::from_secs(1200);
const DAY: Duration = Duration::from_secs(86_400);

#[derive(Default)]
pub struct Client {
    /// Since when, and for how long, each is not asked.
    pauses: BTreeMap<SocketAddr, (Instant, Duration)>,
}

pub fn nanoseconds() -> i128 {
    UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_nanos().cast_signed())
}

impl Client {
    /// The offset from the first address that answers and is `credible`.
    pub async fn ask_each(
        &mut self,
        addresses: impl Iterator<Item = SocketAddr>,
        mut credible: impl FnMut(i128) -> bool,
    ) -> Option<i128> {
        // Each family has its share, so that many dead addresses of one cannot crowd out the other.
        let (ipv6, ipv4): (Vec<SocketAddr>, Vec<SocketAddr>) = addresses.partition(SocketAddr::is_ipv6);
        for address in (0..MAX_ADDRESSES).flat_map(|place| [ipv6.get(place), ipv4.get(place)]).flatten() {
            if let Some(offset) = self.measure(*address).await.filter(|offset| credible(*offset)) {
                return Some(offset);
            }
        }
        None
    }

    /// Goes by the quickest of a few answers.
    async fn measure(&mut self, address: SocketAddr) -> Option<i128> {
        // The enrolment server's time may move the clock meanwhile, so each offset is kept against the monotonic one.
        let begun = Instant::now();
        let epoch = || nanoseconds() - begun.elapsed().as_nanos().cast_signed();
        let mut samples: Vec<Sample> = Vec::new();
        while let Some(sample) = self.ask(address).await {
            samples.push(Sample { offset: sample.offset + epoch(), ..sample });
            // Where the clock is far out, the delay is no reason to wait.
            if sample.delay < QUICK || sample.offset.abs() > 20 * sample.delay || samples.len() == MAX_SAMPLES {
                break;
            }
            tokio::time::sleep(SPACING).await;
        }
        Some(samples.iter().min_by_key(|sample| sample.delay)?.offset - epoch())
    }

    async fn ask(&mut self, address: SocketAddr) -> Option<Sample> {
        self.pauses.retain(|_, (since, pause)| since.elapsed() < pause.saturating_add(DAY));
        let earlier = self.pauses.get(&address).copied();
        if earlier.is_some_and(|(since, pause)| since.elapsed() < pause) {
            return None;
        }
        let pause = match timeout(DEADLINE, query(address)).await.ok()?.ok()? {
            Answer::Time(sample) => return Some(sample),
            Answer::SlowDown => earlier.map_or(FIRST_PAUSE, |(_, pause)| pause.saturating_mul(2).min(DAY)),
            Answer::GoAway => Duration::MAX,
        };
        tracing::warn!("the NTP server {address} has sent a kiss-of-death");
        self.pauses.insert(address, (Instant::now(), pause));
        None
    }
}

async fn query(address: SocketAddr) -> Result<Answer> {
    let socket = UdpSocket::bind((if address.is_ipv4() { "0.0.0.0" } else { "::" }, 0)).await?;
    socket.connect(address).await?;
    let (nonce, mut reply) = (files::random()?, [0; 128]);
    let asked = Instant::now();
    socket.send(&sntp::request(nonce)).await?;
    loop {
        let length = socket.recv(&mut reply).await?;
        // The clock may have been moved since the request left.
        let received = nanoseconds();
        let sent = received - asked.elapsed().as_nanos().cast_signed();
        if let Some(answer) = sntp::answer(reply.get(..length).unwrap_or_default(), nonce, sent, received) {
            return Ok(answer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    enum Reply {
        /// A clock that is this many seconds ahead, after the request has been on its way for so many milliseconds.
        Time(u64, u64),
        Kiss(&'static [u8; 4]),
    }

    fn server(replies: Vec<Reply>) -> SocketAddr {
        let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        let address = socket.local_addr().unwrap();
        std::thread::spawn(move || {
            for reply in replies {
                let mut request = [0; 48];
                let (_, client) = socket.recv_from(&mut request).unwrap();
                let (stratum, code, ahead, late) = match reply {
                    Reply::Time(ahead, late) => (2, &[0; 4], ahead, late),
                    Reply::Kiss(code) => (0, code, 0, 0),
                };
                std::thread::sleep(Duration::from_millis(late));
                let now = UNIX_EPOCH.elapsed().unwrap() + Duration::from_secs(ahead + 2_208_988_800);
                let time = u64::try_from((now.as_nanos() << 32) / 1_000_000_000).unwrap().to_be_bytes();
                let packet = [&[0x24, stratum][..], &[0; 10], code, &[0; 8], &request[40..], &time, &time].concat();
                socket.send_to(&packet, client).unwrap();
            }
        });
        address
    }

    /// In seconds.
    fn ask(client: &mut Client, addresses: &[SocketAddr]) -> Option<i128> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let offset = runtime.block_on(client.ask_each(addresses.iter().copied(), |offset| offset < 3600 * SECOND))?;
        Some((offset + SECOND / 2) / SECOND)
    }

    #[test]
    fn each_address_of_a_name_is_asked_until_one_gives_a_credible_answer() {
        let silent = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        let [wild, sound] = [86_400, 1000].map(|ahead| server(vec![Reply::Time(ahead, 0)]));
        assert_eq!(ask(&mut Client::default(), &[silent.local_addr().unwrap(), wild, sound]), Some(1000));
    }

    #[test]
    fn an_answer_that_was_held_up_gives_way_to_a_quicker_one() {
        let address = server(vec![Reply::Time(0, 2200), Reply::Time(0, 0)]);
        assert_eq!(ask(&mut Client::default(), &[address]), Some(0));
    }

    #[test]
    fn a_server_that_has_sent_a_kiss_of_death_is_left_alone() {
        for code in [b"RATE", b"DENY", b"RSTR"] {
            let address = server(vec![Reply::Kiss(code), Reply::Time(100, 0)]);
            let mut client = Client::default();
            assert_eq!([ask(&mut client, &[address]), ask(&mut client, &[address])], [None, None]);
            assert_eq!(ask(&mut Client::default(), &[address]), Some(100));
        }
    }
}
