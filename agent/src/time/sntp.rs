//! SNTP packets (RFC 4330). Times are nanoseconds since 1970.

pub const PORT: u16 = 123;
pub const SECOND: i128 = 1_000_000_000;
/// From 1900 to 1970.
const UNIX_EPOCH: i128 = 2_208_988_800;

/// The nonce stands where the time of sending would: it hides our clock, and a forger cannot guess it.
pub fn request(nonce: [u8; 8]) -> Vec<u8> {
    [&[0x23][..], &[0; 39], &nonce].concat()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Time(Sample),
    /// The kiss-of-death RATE.
    SlowDown,
    /// The kisses DENY and RSTR.
    GoAway,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sample {
    /// How far our clock is behind the server's. It is wrong by up to half of the delay.
    pub offset: i128,
    /// The time on the way there and back.
    pub delay: i128,
}

/// `None` unless the reply is a usable answer to the request.
pub fn answer(reply: &[u8], nonce: [u8; 8], sent: i128, received: i128) -> Option<Answer> {
    let [flags, stratum, ..] = *reply else { return None };
    if flags & 7 != 4 || reply.get(24..32)? != nonce {
        return None;
    }
    let (arrived, left) = (time(reply.get(32..40)?)?, time(reply.get(40..48)?)?);
    match (stratum, reply.get(12..16)?) {
        (0, b"RATE") => Some(Answer::SlowDown),
        (0, b"DENY" | b"RSTR") => Some(Answer::GoAway),
        (1..16, _) if flags >> 6 != 3 => Some(Answer::Time(Sample {
            offset: (arrived - sent + left - received) / 2,
            delay: (received - sent - (left - arrived)).max(0),
        })),
        _ => None,
    }
}

fn time(bytes: &[u8]) -> Option<i128> {
    let stamp = i128::from(u64::from_be_bytes(bytes.try_into().ok()?));
    // The seconds wrap in 2036. Values with the top bit clear are taken to come after that.
    let seconds = (stamp >> 32) + if stamp >> 63 == 0 { 1 << 32 } else { 0 } - UNIX_EPOCH;
    (stamp != 0).then_some(seconds * SECOND + (((stamp & 0xffff_ffff) * SECOND) >> 32))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NONCE: [u8; 8] = [7; 8];

    fn reply(flags: u8, stratum: u8, seconds: u32) -> Vec<u8> {
        let half_past = [seconds.to_be_bytes(), [0x80, 0, 0, 0]].concat();
        [&[flags, stratum][..], &[0; 22], &NONCE, &half_past, &half_past].concat()
    }

    fn offset(reply: &[u8], nonce: [u8; 8], sent: i128, received: i128) -> Option<i128> {
        match answer(reply, nonce, sent, received)? {
            Answer::Time(sample) => Some(sample.offset),
            Answer::SlowDown | Answer::GoAway => None,
        }
    }

    #[test]
    fn the_offset_is_right_from_1970_and_after_2036() {
        assert_eq!(offset(&reply(0x24, 2, 4_000_000_000), NONCE, 0, SECOND), Some(1_791_011_200 * SECOND));
        assert_eq!(offset(&reply(0x24, 2, 4), NONCE, 0, SECOND), Some(2_085_978_500 * SECOND));
        assert_eq!(request(NONCE).len(), 48);
    }

    #[test]
    fn fuzz_no_reply_crashes_the_parser_or_gives_a_time_outside_its_era() {
        let era = -2 * 365 * 86_400 * SECOND..135 * 365 * 86_400 * SECOND;
        billet_fuzz::run_on_packets(&[reply(0x24, 2, 4)], |bytes| {
            offset(bytes, NONCE, 0, 0).inspect(|offset| assert!(era.contains(offset))).is_some()
        });
    }

    #[test]
    fn replies_that_are_unsynchronised_unasked_or_short_are_ignored() {
        let good = reply(0x24, 2, 4);
        for bad in
            [reply(0xe4, 2, 4), reply(0x24, 0, 4), reply(0x24, 16, 4), reply(0x23, 2, 4), good[..47].into(), vec![]]
        {
            assert_eq!(offset(&bad, NONCE, 0, 0), None);
        }
        assert_eq!(offset(&good, [8; 8], 0, 0), None);
    }
}
