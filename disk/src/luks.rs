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

/// For device-mapper's `crypt` target.
pub fn target_parameters(key: &Key, device: &str) -> String {
    format!("{CIPHER} {} 0 {device} {} 1 sector_size:4096", HEXLOWER.encode(key), OFFSET / 512)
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
        Self { uuid, label: label.into(), sequence: 0, metadata }
    }

    /// The newer of the copies that are whole. It is an error if the device has such a header and neither is.
    pub fn read(device: &File) -> io::Result<Option<Self>> {
        let mut both = vec![0; 2 * COPY];
        device.read_exact_at(&mut both, 0)?;
        let marked: Vec<&[u8]> =
            both.chunks(COPY).zip(MAGIC).filter(|(copy, magic)| copy.starts_with(*magic)).map(|pair| pair.0).collect();
        let parse = |copy: &&[u8]| {
            let text = |range: std::ops::Range<usize>| String::from_utf8_lossy(until_nul(&copy[range])).into_owned();
            let metadata: Value = serde_json::from_slice(until_nul(&copy[BINARY..])).ok()?;
            let sequence = u64::from_be_bytes(copy[16..24].try_into().ok()?);
            let is_whole = copy[CHECKSUM] == checksum(copy) && metadata["tokens"].is_object();
            is_whole.then(|| Self { uuid: text(168..207), label: text(24..71), sequence, metadata })
        };
        match marked.iter().filter_map(parse).max_by_key(|header| header.sequence) {
            None if !marked.is_empty() => Err(io::Error::new(io::ErrorKind::InvalidData, "its LUKS header is damaged")),
            header => Ok(header),
        }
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

    /// One copy after the other, so that a power cut leaves the old header or the new.
    pub fn write(&mut self, device: &File) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let metadata = self.metadata.to_string();
        if metadata.len() >= COPY - BINARY {
            return Err(io::Error::other("the LUKS header is full"));
        }
        for (offset, magic) in [0, COPY as u64].into_iter().zip(MAGIC) {
            let mut copy = vec![0; COPY];
            let fields: [(usize, &[u8]); 9] = [
                (0, magic),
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
            device.write_all_at(&copy, offset).and_then(|()| device.sync_data())?;
        }
        Ok(())
    }

    /// With its header goes the UUID, and so the key.
    pub fn erase(device: &File) -> io::Result<()> {
        device.write_all_at(&vec![0; 2 * COPY], 0).and_then(|()| device.sync_data())
    }
}
