//! Scheduled snapshots as files: compressed with zstd, and encrypted with age to a key that only the operator has.

use std::io::{BufReader, Read, Write};

use age::pq::{Identity, Recipient};
use age::{Decryptor, Encryptor};
use anyhow::{Context, Result, anyhow, ensure};
use billet_api::identity::Seed;
use billet_api::text;

use crate::protocol::MAX_SNAPSHOT;

pub const MAGIC: &[u8] = b"age-encryption.org/";
const ENDING: &str = ".db.zst.age";

pub fn identity(seed: &Seed) -> Result<Identity> {
    let text = bech32::encode_upper::<bech32::Bech32>(bech32::Hrp::parse("age-secret-key-pq-")?, seed)?;
    text.parse().map_err(|cause: &str| anyhow!(cause))
}

pub fn pack(snapshot: impl Read, recipients: &[Recipient], archive: impl Write) -> Result<()> {
    let encryptor = Encryptor::with_recipients(recipients.iter().map(|one| one as &dyn age::Recipient))?;
    let mut encrypted = encryptor.wrap_output(archive)?;
    zstd::stream::copy_encode(snapshot, &mut encrypted, 3)?;
    Ok(encrypted.finish().map(drop)?)
}

pub fn unpack(archive: impl Read, identities: &[Identity], mut snapshot: impl Write) -> Result<()> {
    let decryptor = Decryptor::new_buffered(BufReader::new(archive)).context("it is damaged")?;
    let plain = decryptor.decrypt(identities.iter().map(|one| one as &dyn age::Identity));
    let plain = plain.context("these secrets do not open it; are they the cluster's, from after its last rotation?")?;
    let mut unpacked = zstd::Decoder::new(plain)?.take(MAX_SNAPSHOT + 1);
    let size = std::io::copy(&mut unpacked, &mut snapshot).context("cannot unpack it")?;
    ensure!(size <= MAX_SNAPSHOT, "it is larger than the limit of {} GiB", MAX_SNAPSHOT >> 30);
    Ok(())
}

/// It has no colon, which some file systems refuse.
pub fn name(owner: &str, time: u64) -> String {
    format!("{owner}_{}{ENDING}", text::timestamp(time).replace(':', "."))
}

/// When a file was taken, if it is one of this `owner`'s.
pub fn time(owner: &str, name: &str) -> Option<u64> {
    let stamp = name.strip_prefix(owner)?.strip_prefix('_')?.strip_suffix(ENDING)?.replace('.', ":");
    Some(humantime::parse_rfc3339(&stamp).ok()?.duration_since(std::time::UNIX_EPOCH).ok()?.as_secs())
}

/// One from far in the future was taken by a wrong clock, or the clock is wrong now.
pub fn is_due(times: &[u64], every: u64, now: u64) -> bool {
    times.iter().all(|time| time.abs_diff(now) >= every)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_archive_opens_only_whole_and_with_its_key() {
        let [own, other] = [1, 2].map(|byte| identity(&[byte; 32]).unwrap());
        let snapshot: Vec<u8> = (0..200_000_u32).flat_map(|n| n.wrapping_mul(2_654_435_761).to_le_bytes()).collect();
        let mut archive = Vec::new();
        pack(&snapshot[..], &[own.to_public()], &mut archive).unwrap();
        let open = |archive: &[u8], keys: &[Identity]| {
            let mut plain = Vec::new();
            unpack(archive, keys, &mut plain).map(|()| plain)
        };
        let both = [other, own];
        assert!(archive.starts_with(MAGIC) && open(&archive, &both).unwrap() == snapshot);
        assert!(open(&archive, &both[..1]).unwrap_err().to_string().contains("do not open it"));
        assert!(open(&archive[..archive.len() - 1], &both).is_err() && open(&archive[..30], &both).is_err());
    }

    #[test]
    fn a_host_knows_its_own_files_and_no_others() {
        let own = name("edge_cp-1", 1_800_000_000);
        assert_eq!(own, "edge_cp-1_2027-01-15T08.00.00Z.db.zst.age");
        assert_eq!(["edge_cp-1", "edge_cp", "edge"].map(|owner| time(owner, &own)), [Some(1_800_000_000), None, None]);
        assert_eq!(time("edge_cp-1", "edge_cp-1_notes.db.zst.age"), None);
    }

    #[test]
    fn a_clock_that_was_wrong_does_not_put_snapshots_off() {
        for (times, due) in [(&[][..], true), (&[941], false), (&[940], true), (&[9000], true), (&[990, 9000], false)] {
            assert_eq!(is_due(times, 60, 1000), due, "{times:?}");
        }
    }
}
