//! The spare partition: the backup of STATE's files, and the mark of a reset.
//!
//! | Offset | Holds |
//! |---|---|
//! | 0 | 24 random bytes, from which the backup's key derives. Or the mark of a reset. |
//! | 1 MiB, 32 MiB | A slot each, with the same backup: a magic line, a length, a nonce and the sealed JSON. |
//!
//! Every release writes over those 24 bytes when it resets, retires or encrypts a host, whether it knows of the backup
//! or not. That destroys the backup, so it can neither undo a reset nor outlast it. On an encrypted host the key also
//! derives from the disk's secret.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use billet_api::trust::{Digest, DiskSecret};
use billet_disk::ext4::{BLOCK, read_block};
use billet_sys::files;
use billet_sys::paths::STATE_BACKUP;
use chacha20poly1305::ChaCha20Poly1305;
use chacha20poly1305::aead::{Aead, KeyInit};
use serde::{Deserialize, Serialize};

use super::snapshot::{self, Listing, Snapshot, Stamp};
use crate::model::status;
use crate::storage::vault;

const COMPONENT: &str = "STATE backup";
const RESET_MARK: Salt = *b"billet: reset STATE, v1\n";
const MAGIC: [u8; 24] = *b"billet: STATE backup v1\n";
pub const SLOTS: [u64; 2] = [1 << 20, 32 << 20];
const MAX_SEALED: u32 = 30 << 20;
/// STATE is full for a moment while keys are purged from it, which is no problem to report.
const PATIENCE: Duration = Duration::from_secs(60);

type Salt = [u8; 24];

#[derive(Serialize, Deserialize)]
pub struct Backup {
    device: String,
    secret: Digest,
}

struct Progress {
    /// What both slots are known to hold.
    written: Option<Snapshot>,
    /// Of STATE's files, from just before they were read for that.
    stamps: Option<Vec<Stamp>>,
    failing_since: Option<Instant>,
}

/// Also keeps a backup from being written over the mark of a reset.
fn progress() -> MutexGuard<'static, Progress> {
    static PROGRESS: Mutex<Progress> = Mutex::new(Progress { written: None, stamps: None, failing_since: None });
    PROGRESS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn read_salt(device: &File) -> Option<Salt> {
    read_block(device, 0).ok()?.first_chunk().copied()
}

/// Pads to whole blocks, since the kernel cannot write a part of one that it cannot read.
fn write_synced(device: &File, bytes: &[u8], offset: u64) -> Result<()> {
    let mut blocks = bytes.to_vec();
    blocks.resize(bytes.len().next_multiple_of(BLOCK), 0);
    device.write_all_at(&blocks, offset)?;
    Ok(device.sync_data()?)
}

/// Has the next boot make STATE anew.
pub fn mark_reset(device: &str) -> Result<()> {
    let _turn = progress();
    write_synced(&vault::writable(device)?, &RESET_MARK, 0)
}

pub fn has_reset_mark(device: &str) -> bool {
    File::open(device).is_ok_and(|file| read_salt(&file) == Some(RESET_MARK))
}

impl Backup {
    pub fn new(device: &str, disk: Option<&DiskSecret>) -> Self {
        let secret = disk.map(|disk| disk.secret.derive("STATE backup")).unwrap_or_default();
        Self { device: device.into(), secret }
    }

    fn cipher(&self, salt: &Salt) -> ChaCha20Poly1305 {
        ChaCha20Poly1305::new(&Digest::of(&[&self.secret.0, salt]).0.into())
    }

    fn read_slot(&self, device: &File, salt: &Salt, offset: u64) -> Option<Snapshot> {
        let mut head = [0; 40];
        device.read_exact_at(&mut head, offset).ok()?;
        let (length, nonce) = head.strip_prefix(&MAGIC)?.split_first_chunk()?;
        let nonce: [u8; 12] = nonce.try_into().ok()?;
        let length = u32::from_le_bytes(*length);
        if length > MAX_SEALED {
            return None;
        }
        let mut sealed = vec![0; length as usize];
        device.read_exact_at(&mut sealed, offset + head.len() as u64).ok()?;
        let json = self.cipher(salt).decrypt(&nonce.into(), sealed.as_slice()).ok()?;
        let mut snapshot: Snapshot = serde_json::from_slice(&json).ok()?;
        snapshot.files.retain(|name, _| snapshot::is_backed_up(name));
        Some(snapshot)
    }

    fn read_slots(&self) -> [Option<Snapshot>; 2] {
        let Ok(device) = File::open(&self.device) else { return [None, None] };
        let Some(salt) = read_salt(&device) else { return [None, None] };
        SLOTS.map(|offset| self.read_slot(&device, &salt, offset))
    }

    /// The newer of the slots that are whole.
    pub fn read(&self) -> Option<Snapshot> {
        self.read_slots().into_iter().flatten().max_by_key(|snapshot| snapshot.generation)
    }

    /// One slot after the other and the worse one first, so that a power cut leaves the old backup or the new. Each
    /// gets a new nonce, without which what remains of a deleted file cannot be read.
    pub fn write(&self, snapshot: &Snapshot) -> Result<()> {
        let device = vault::writable(&self.device)?;
        let [first, second] = self.read_slots().map(|slot| slot.map(|snapshot| snapshot.generation));
        let salt = match read_salt(&device) {
            Some(RESET_MARK) => return Ok(()),
            Some(salt) if first.or(second).is_some() => salt,
            _ => {
                let salt: Salt = files::random()?;
                write_synced(&device, &salt, 0)?;
                salt
            }
        };
        let json = serde_json::to_vec(snapshot)?;
        let mut offsets = SLOTS;
        if second < first {
            offsets.reverse();
        }
        let [worse, better] = offsets.map(|offset| {
            let nonce: [u8; 12] = files::random()?;
            let sealed = self.cipher(&salt).encrypt(&nonce.into(), json.as_slice()).map_err(|_| anyhow!("too long"))?;
            let length = u32::try_from(sealed.len())?;
            ensure!(length <= MAX_SEALED, "STATE's files take more than {} MiB", MAX_SEALED >> 20);
            write_synced(&device, &[&MAGIC[..], &length.to_le_bytes(), &nonce, &sealed].concat(), offset)
        });
        // A slot that takes no write any more must not leave the other one stale.
        worse.or(better).with_context(|| format!("cannot write to {}", self.device))
    }

    /// Makes the backup equal to the files in `folder`, and returns it. `written` saves reading it.
    pub fn update(&self, folder: &Path, written: Option<Snapshot>) -> Result<Snapshot> {
        let [first, second] = match written {
            Some(written) => [Some(written.clone()), Some(written)],
            None => self.read_slots(),
        };
        let are_both_whole = first == second;
        let old = [first, second].into_iter().flatten().max_by_key(|snapshot| snapshot.generation);
        let new = Listing::of(folder)?.merge(old.as_ref());
        if let Some(old) = old.filter(|old| are_both_whole && old.files == new.files) {
            return Ok(old);
        }
        snapshot::write_generation(folder, new.generation)?;
        self.write(&new)?;
        Ok(new)
    }

    /// From now on [`refresh`] copies the mounted STATE here.
    pub fn start(&self) {
        let noted = serde_json::to_vec(self)
            .map_err(Into::into)
            .and_then(|note| files::write(STATE_BACKUP, note, files::SECRET));
        match noted {
            Ok(()) => refresh(),
            Err(error) => status::problem(COMPONENT, format!("{error:#}")),
        }
    }
}

/// For before another STATE is mounted.
pub fn stop() -> Result<()> {
    let mut progress = progress();
    progress.written = None;
    if fs::exists(STATE_BACKUP)? {
        fs::remove_file(STATE_BACKUP)?;
    }
    Ok(())
}

/// Brings the backup up to date. A failure is shown and does not stop the caller, whose write to STATE has succeeded.
pub fn refresh() {
    let mut progress = progress();
    let stamps = snapshot::stamps(Path::new(files::STATE)).ok();
    if progress.written.is_some() && stamps.is_some() && stamps == progress.stamps {
        return;
    }
    let Ok(backup) = files::read_json::<Backup>(STATE_BACKUP) else { return };
    if has_reset_mark(&backup.device) {
        return;
    }
    match backup.update(Path::new(files::STATE), progress.written.take()) {
        Ok(written) => {
            *progress = Progress { written: Some(written), stamps, failing_since: None };
            status::clear(COMPONENT);
        }
        Err(error) if progress.failing_since.is_none_or(|since| since.elapsed() < PATIENCE) => {
            progress.failing_since.get_or_insert_with(Instant::now);
            tracing::warn!("cannot back up STATE: {error:#}");
        }
        Err(error) => {
            status::problem(COMPONENT, format!("{error:#}; the disk may be failing, and a reboot repairs STATE"))
        }
    }
}
