//! Work on the two roots and the ESP. All of it is slow, so it is done on another thread, a piece at a time.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use billet_disk::chunks::{Chunk, Target};
use billet_disk::entries::Side;
use billet_disk::esp::Esp;
use billet_disk::layout::Part;
use billet_disk::verity::Verity;
use billet_sys::boot::Boot;
use billet_sys::disks::partition_device;
use billet_sys::{esp, mirror};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

/// So much is written between syncs. It bounds both the memory that an update takes and what a power cut undoes.
const STRETCH: usize = 4 << 20;

#[derive(Clone)]
pub struct Slots {
    disk: String,
    pub booted: Side,
    pub verity: Verity,
    /// The devices of the root that runs, and of the other. Releases with equal roots share one.
    running: String,
    idle: String,
}

/// Work that was given up may still be running, and must end before the next begins.
pub async fn apart<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    static TURN: Mutex<()> = Mutex::new(());
    tokio::task::spawn_blocking(move || {
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        work()
    })
    .await?
}

/// Syncs, and drops the cached pages: kubelet counts them as used, and a check must read the disk itself.
pub fn settle(device: &File) -> io::Result<()> {
    device.sync_data()?;
    Ok(posix_fadvise(device, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?)
}

/// Returns whether a stretch has ended with these `bytes`.
pub fn count(written: &mut usize, bytes: usize) -> bool {
    let before = std::mem::replace(written, *written + bytes);
    before / STRETCH != *written / STRETCH
}

/// Reads a device without filling memory with it.
struct Uncached(File, usize);

impl Read for Uncached {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(bytes)?;
        if count(&mut self.1, length) || length == 0 {
            posix_fadvise(&self.0, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
        }
        Ok(length)
    }
}

/// Has dm-verity check every block, of which a boot reads only a few.
pub fn verify_root(device: &str) -> Result<()> {
    let mut reader = io::BufReader::with_capacity(1 << 18, Uncached(File::open(device)?, 0));
    io::copy(&mut reader, &mut io::sink()).map(drop).context("its root fails verification")
}

pub fn lacks(target: &Target, chunks: &[Chunk]) -> Result<Vec<Chunk>> {
    let mut missing = Vec::new();
    for some in chunks.chunks(256) {
        settle(&target.device)?;
        missing.extend(target.lacks(some).context("cannot read the idle slot")?);
    }
    Ok(missing)
}

impl Slots {
    pub fn find(boot: &Boot, disk: &str, booted: Side) -> Result<Self> {
        let devices = [Part::RootA, Part::RootB].into_iter().filter_map(|part| partition_device(disk, part));
        let idle = devices.into_iter().find(|device| *device != boot.slot).context("the disk has no second slot")?;
        let verity = Verity { root_hash: boot.release.root_hash.clone(), data_blocks: boot.release.root_blocks };
        Ok(Self { disk: disk.into(), booted, verity, running: boot.slot.clone(), idle })
    }

    /// Whether the disk is a mirror, or will be after the next boot.
    pub fn is_mirrored(&self) -> bool {
        self.disk == mirror::ARRAY || mirror::read(&self.disk).is_some()
    }

    pub async fn on_esp<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Esp<'_>) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let disk = self.disk.clone();
        apart(move || esp::with(&disk, work).context("cannot use the ESP")).await
    }

    pub fn target(&self, start: u64) -> Result<Target> {
        Ok(Target { device: File::options().read(true).write(true).open(&self.idle)?, start })
    }

    /// Copies what the running release has of `missing`, and returns the rest.
    pub fn reuse(&self, target: &Target, missing: &[Chunk], is_root: bool) -> Result<Vec<Chunk>> {
        let mut written = 0;
        let wrote = |bytes| if count(&mut written, bytes) { settle(&target.device) } else { Ok(()) };
        match is_root {
            true => {
                Ok(target.reuse(missing, Uncached(File::open(&self.running)?, 0).take(self.verity.size()), wrote)?)
            }
            false => esp::with(&self.disk, |esp| target.reuse(missing, esp.reader(&self.booted.image())?, wrote)),
        }
    }

    /// Early boot takes the first slot that seems to hold its root.
    pub fn disown(&self, new: &Verity) -> Result<()> {
        Ok(new.erase_remains(&File::options().read(true).write(true).open(&self.running)?, &self.verity)?)
    }

    /// Copies a kernel image from where it was put together to the ESP, unless it is there, and reads it back.
    pub fn install(&self, mut target: Target, chunks: &[Chunk]) -> Result<()> {
        let (path, size) = (self.booted.other().image(), chunks.last().map_or(0, Chunk::end));
        let is_there = |esp: &Esp<'_>| {
            let (mut file, mut bytes) = (esp.reader(&path)?, Vec::new());
            for chunk in chunks {
                bytes.resize(chunk.length, 0);
                if file.read_exact(&mut bytes).is_err() || !chunk.is(&bytes) {
                    return Ok(false);
                }
            }
            Ok(file.read(&mut [0])? == 0)
        };
        if !esp::with(&self.disk, is_there).unwrap_or(false) {
            target.device.seek(SeekFrom::Start(target.start))?;
            esp::with(&self.disk, |esp| esp.overwrite(&path, &mut (&target.device).take(size)))?;
            ensure!(esp::with(&self.disk, is_there)?, "the ESP gives back other bytes than were written to it");
        }
        Ok(settle(&target.device)?)
    }
}
