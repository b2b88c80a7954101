//! LUKS2 headers with one fixed cipher and layout, no key slot, and a token that is the caller's.
//!
//! A header is not authentic, so nothing that it says of the cipher or the layout is believed.

use std::fs::File;
use std::io;
use std::num::NonZeroU32;
use std::os::unix::fs::FileExt;

use data_encoding::{BASE64, HEXLOWER};
use ring::pbkdf2;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

/// Where the encrypted bytes begin. What the two copies leave of it is for key slots that an operator may add.
pub const OFFSET: u64 = 1 << 20;
const COPY: usize = 16 * 1024;
const BINARY: usize = 4096;
const MAGIC: [&[u8; 8]; 2] = [b"LUKS\xba\xbe\0\x02", b"SKUL\xba\xbe\0\x02"];
const CHECKSUM: std::ops::Range<usize> = 448..480;
const CIPHER: &str = "aes-xts-plain64";
/// The least that cryptsetup takes. The key is random, so more would add nothing.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(1000).unwrap();

/// For AES-256 in XTS mode.
pub type Key = [u8; 64];

pub struct Header {
    pub uuid: String,
    label: String,
    sequence: u64,
    metadata: Value,
    /// The index of a copy that was found damaged or out of date.
    bad_copy: Option<usize>,
}

fn digest(key: &Key, salt: &[u8]) -> String {
    let mut digest = [0; 32];
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ITERATIONS, salt, key, &mut digest);
    BASE64.encode(&digest)
}

fn checksum(copy: &[u8]) -> [u8; 32] {
    let zeroed = Sha256::new().chain_update(&copy[..CHECKSUM.start]).chain_update([0; 32]);
    zeroed.chain_update(&copy[CHECKSUM.end..]).finalize().into()
}

fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|byte| *byte == 0).next().unwrap_or_default()
}

/// For device-mapper's `crypt` target. It passes trims on, which show where the free blocks are, and nothing more.
pub fn target_parameters(key: &Key, device: &str) -> String {
    format!("{CIPHER} {} 0 {device} {} 2 allow_discards sector_size:4096", HEXLOWER.encode(key), OFFSET / 512)
}

impl Header {
    /// `key` is given the new UUID.
    pub fn new(label: &str, random: [u8; 16], key: impl FnOnce(&str) -> Key) -> Self {
        let hex = HEXLOWER.encode(&random);
        let uuid = format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..]);
        let salt = Sha256::digest(random);
        let metadata = json!({
            "keyslots": {},
            "tokens": {},
            "segments": { "0": {
                "type": "crypt", "offset": OFFSET.to_string(), "size": "dynamic", "iv_tweak": "0",
                "encryption": CIPHER, "sector_size": 4096,
            } },
            "digests": { "0": {
                "type": "pbkdf2", "keyslots": [], "segments": ["0"], "hash": "sha256", "iterations": ITERATIONS,
                "salt": BASE64.encode(&salt), "digest": digest(&key(&uuid), &salt),
            } },
            "config": {
                "json_size": (COPY - BINARY).to_string(), "keyslots_size": (OFFSET - 2 * COPY as u64).to_string(),
            },
        });
        Self { uuid, label: label.into(), sequence: 0, metadata, bad_copy: None }
    }

    /// The newer of the copies that are whole. It is an error if the device has such a header and neither is, or if
    /// neither can be read.
    pub fn read(device: &impl FileExt) -> io::Result<Option<Self>> {
        let read_copy = |index: usize| {
            let mut copy = vec![0; COPY];
            device.read_exact_at(&mut copy, (index * COPY) as u64)?;
            io::Result::Ok(copy.starts_with(MAGIC[index]).then_some(copy))
        };
        let marked = match [0, 1].map(read_copy) {
            [Err(error), Err(_)] => return Err(error),
            copies => copies.map(|copy| copy.ok().flatten()),
        };
        match marked.each_ref().map(|copy| Self::parse(copy.as_ref()?)) {
            [Some(first), Some(second)] if first.sequence == second.sequence => Ok(Some(second)),
            [Some(first), Some(second)] if first.sequence > second.sequence => {
                Ok(Some(Self { bad_copy: Some(1), ..first }))
            }
            [_, Some(second)] => Ok(Some(Self { bad_copy: Some(0), ..second })),
            [Some(first), None] => Ok(Some(Self { bad_copy: Some(1), ..first })),
            [None, None] if marked == [None, None] => Ok(None),
            [None, None] => Err(io::Error::new(io::ErrorKind::InvalidData, "its LUKS header is damaged")),
        }
    }

    fn parse(copy: &[u8]) -> Option<Self> {
        let text = |range: std::ops::Range<usize>| String::from_utf8_lossy(until_nul(&copy[range])).into_owned();
        let metadata: Value = serde_json::from_slice(until_nul(&copy[BINARY..])).ok()?;
        let sequence = u64::from_be_bytes(copy[16..24].try_into().ok()?);
        let is_whole = copy[CHECKSUM] == checksum(copy) && metadata["tokens"].is_object();
        is_whole.then(|| Self { uuid: text(168..207), label: text(24..71), sequence, metadata, bad_copy: None })
    }

    pub fn is_for(&self, key: &Key) -> bool {
        let known = &self.metadata["digests"]["0"];
        let salt = known["salt"].as_str().and_then(|salt| BASE64.decode(salt.as_bytes()).ok());
        salt.is_some_and(|salt| known["digest"] == digest(key, &salt))
    }

    pub fn token(&self) -> &Value {
        &self.metadata["tokens"]["0"]
    }

    /// It needs a `type` and a list of `keyslots`.
    pub fn set_token(&mut self, token: Value) {
        self.metadata["tokens"]["0"] = token;
    }

    /// A second token, for while the first is being replaced.
    pub fn spare_token(&self) -> &Value {
        &self.metadata["tokens"]["1"]
    }

    pub fn set_spare_token(&mut self, token: Option<Value>) {
        match (token, self.metadata["tokens"].as_object_mut()) {
            (Some(token), Some(all)) => drop(all.insert("1".into(), token)),
            (None, Some(all)) => drop(all.remove("1")),
            (_, None) => {}
        }
    }

    /// One copy after the other and a bad one first, so that a power cut leaves the old header or the new.
    pub fn write(&mut self, device: &File) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let first = self.bad_copy.take().unwrap_or(0);
        self.write_copy(device, first)?;
        self.write_copy(device, 1 - first)
    }

    /// Writes the copy that [`Header::read`] found bad, if there was one, and returns whether there was.
    pub fn repair(&self, device: &File) -> io::Result<bool> {
        self.bad_copy.map_or(Ok(false), |index| self.write_copy(device, index).map(|()| true))
    }

    fn write_copy(&self, device: &File, index: usize) -> io::Result<()> {
        let metadata = self.metadata.to_string();
        if metadata.len() >= COPY - BINARY {
            return Err(io::Error::other("the LUKS header is full"));
        }
        let offset = (index * COPY) as u64;
        let mut copy = vec![0; COPY];
        let fields: [(usize, &[u8]); 9] = [
            (0, MAGIC[index]),
            (8, &(COPY as u64).to_be_bytes()),
            (16, &self.sequence.to_be_bytes()),
            (24, &self.label.as_bytes()[..self.label.len().min(47)]),
            (72, b"sha256"),
            (104, &Sha256::digest(format!("{} {offset}", self.uuid))),
            (168, &self.uuid.as_bytes()[..self.uuid.len().min(39)]),
            (256, &offset.to_be_bytes()),
            (BINARY, metadata.as_bytes()),
        ];
        fields.into_iter().for_each(|(at, bytes)| copy[at..][..bytes.len()].copy_from_slice(bytes));
        let sum = checksum(&copy);
        copy[CHECKSUM].copy_from_slice(&sum);
        device.write_all_at(&copy, offset)?;
        device.sync_data()
    }

    /// With its header goes the UUID, and so the key.
    pub fn erase(device: &File) -> io::Result<()> {
        device.write_all_at(&vec![0; 2 * COPY], 0).and_then(|()| device.sync_data())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A device on which no read that touches this byte succeeds.
    struct BadAt<'a>(&'a File, u64);

    impl FileExt for BadAt<'_> {
        fn read_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
            if (offset..offset + bytes.len() as u64).contains(&self.1) {
                return Err(io::Error::other("a bad sector"));
            }
            self.0.read_at(bytes, offset)
        }

        fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
            self.0.write_at(bytes, offset)
        }
    }

    #[test]
    fn no_single_sector_loses_the_header_and_each_is_written_anew() {
        let device = tempfile::tempfile().unwrap();
        device.set_len(OFFSET).unwrap();
        assert!(Header::read(&BadAt(&device, 0)).unwrap().is_none());
        let mut header = Header::new("BILLET-STATE", [1; 16], |_| [7; 64]);
        header.set_token(json!({ "type": "test", "keyslots": [] }));
        header.write(&device).unwrap();
        let contents = || {
            let mut both = vec![0; 2 * COPY];
            device.read_exact_at(&mut both, 0).map(|()| both).unwrap()
        };
        let whole = contents();
        assert!(!Header::read(&device).unwrap().unwrap().repair(&device).unwrap());
        for offset in (0..2 * COPY as u64).step_by(512) {
            let unreadable = Header::read(&BadAt(&device, offset)).unwrap().unwrap();
            device.write_all_at(&[0xa5; 512], offset).unwrap();
            let garbled = Header::read(&device).unwrap().unwrap();
            assert_eq!((&unreadable.metadata, &garbled.metadata), (&header.metadata, &header.metadata), "{offset}");
            assert_eq!(unreadable.bad_copy, garbled.bad_copy);
            assert!(garbled.repair(&device).unwrap() && contents() == whole, "{offset}");
        }
    }

    /// An input is the header's fields, and from byte 256 its JSON. It is given the right checksum.
    #[test]
    fn fuzz_header() {
        let (device, mut copy) = (tempfile::tempfile().unwrap(), vec![0; COPY]);
        Header::new("BILLET-STATE", [1; 16], |_| [7; 64]).write(&device).unwrap();
        device.read_exact_at(&mut copy, 0).unwrap();
        billet_fuzz::run(&[[&copy[..256], until_nul(&copy[BINARY..])].concat()], |bytes| {
            let Some((fields, json)) = bytes.split_at_checked(256) else { return false };
            let mut copy = [fields, &[0; BINARY - 256], json].concat();
            copy.resize(COPY, 0);
            let sum = checksum(&copy);
            copy[CHECKSUM].copy_from_slice(&sum);
            let Some(mut header) = Header::parse(&copy) else { return false };
            assert!(!header.is_for(&[8; 64]));
            header.set_spare_token(Some(header.token().clone()));
            header.set_token(json!(1));
            true
        });
    }
}
