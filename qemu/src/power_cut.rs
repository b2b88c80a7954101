//! A disk with a write cache that a power cut empties. QEMU reaches it by NBD.
//!
//! Killing QEMU alone proves little, because all that it has written stays in this machine's cache. Here each sector
//! that was written since the last flush is kept or lost by a seeded toss. The power fails during a flush, and a write
//! that does not wait for that flush overtakes it, as it may on any disk with a queue.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

const SECTOR: usize = 512;
const BLOCK: usize = 4096;
/// In the first block of an ext4 file system.
const SUPERBLOCK: Range<usize> = 1024..2048;
const EXT4_MAGIC: [u8; 2] = [0x53, 0xef];
/// From the start of the last flush until the power is gone.
const LAST_FLUSH: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Power {
    /// The flushes until the one that the power fails in, or 0 for no cut.
    countdown: AtomicU32,
    last_flush_began: OnceLock<Instant>,
}

impl Power {
    /// Counts a flush, and says whether it is one that ends.
    fn outlasts_flush(&self) -> bool {
        if self.countdown.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1)) == Ok(1) {
            self.last_flush_began.get_or_init(Instant::now);
        }
        !self.is_failing()
    }

    fn is_failing(&self) -> bool {
        self.last_flush_began.get().is_some()
    }

    fn has_failed(&self) -> bool {
        self.last_flush_began.get().is_some_and(|start| start.elapsed() > LAST_FLUSH)
    }
}

pub struct FragileDisk {
    pub port: u16,
    power: Arc<Power>,
    server: JoinHandle<io::Result<Option<Loss>>>,
}

/// What a cut has done to one disk.
pub struct Loss {
    pub sectors: usize,
    /// ext4 writes its superblock in place, and does not mount if only one of the two sectors gets there.
    pub torn_superblocks: usize,
}

impl FragileDisk {
    /// Serves a file to one VM.
    pub fn serve(path: &Path, seed: u64) -> Result<Self> {
        Self::on(Arc::default(), path, seed)
    }

    /// Serves another to the same VM. The flushes of both count, and both lose their power at once.
    pub fn beside(&self, path: &Path, seed: u64) -> Result<Self> {
        Self::on(self.power.clone(), path, seed)
    }

    fn on(power: Arc<Power>, path: &Path, seed: u64) -> Result<Self> {
        let (file, listener) =
            (File::options().read(true).write(true).open(path)?, TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?);
        let (port, shared) = (listener.local_addr()?.port(), power.clone());
        let server = std::thread::spawn(move || {
            let (stream, mut cache) = (listener.accept()?.0, Cache { file, unflushed: Vec::new() });
            stream.set_nodelay(true)?;
            greet(&stream, cache.file.metadata()?.len())?;
            let _ = transmit(&stream, &mut cache, &shared);
            // The VM is not told: a machine without power sees no error either.
            let mut rest = stream;
            std::thread::spawn(move || io::copy(&mut rest, &mut io::sink()));
            shared.is_failing().then(|| cache.lose(seed)).transpose()
        });
        Ok(Self { port, power, server })
    }

    /// Has the power fail during the `flushes`-th flush from now.
    pub fn cut_at(&self, flushes: u32) {
        self.power.countdown.store(flushes, Ordering::Relaxed);
    }

    pub fn has_stopped(&self) -> bool {
        self.power.has_failed() || self.server.is_finished()
    }

    /// Once the VM is gone: what the cut lost, if there was one.
    pub fn finish(self) -> Result<Option<Loss>> {
        Ok(self.server.join().map_err(|_| anyhow!("the disk's server panicked"))??)
    }
}

struct Cache {
    file: File,
    unflushed: Vec<Unflushed>,
}

struct Unflushed {
    offset: u64,
    old: Vec<u8>,
    new: Vec<u8>,
    /// Whether it came during the last flush, and reached the medium before the earlier ones.
    has_overtaken: bool,
}

impl Cache {
    fn write(&mut self, offset: u64, new: Vec<u8>, has_overtaken: bool) -> io::Result<()> {
        let mut old = vec![0; new.len()];
        self.file.read_exact_at(&mut old, offset)?;
        self.file.write_all_at(&new, offset)?;
        self.unflushed.push(Unflushed { offset, old, new, has_overtaken });
        Ok(())
    }

    /// Loses everything, or most, half or little, of what was not flushed.
    fn lose(self, seed: u64) -> io::Result<Loss> {
        let (mut random, mut lost) = (fastrand::Rng::with_seed(seed), 0);
        let chance = [0.0, 0.2, 0.5, 0.9][random.usize(..4)];
        self.unflushed.iter().rev().try_for_each(|write| self.file.write_all_at(&write.old, write.offset))?;
        for write in &self.unflushed {
            for (offset, sector) in (write.offset..).step_by(SECTOR).zip(write.new.chunks(SECTOR)) {
                if write.has_overtaken || random.f64() < chance {
                    self.file.write_all_at(sector, offset)?;
                } else {
                    lost += 1;
                }
            }
        }
        Ok(Loss { sectors: lost, torn_superblocks: self.torn_superblocks()? })
    }

    /// Counts the superblocks that were being written, and are now none of the versions that they have had.
    fn torn_superblocks(&self) -> io::Result<usize> {
        let mut versions: BTreeMap<u64, Vec<&[u8]>> = BTreeMap::new();
        for write in &self.unflushed {
            let blocks = write.old.as_chunks::<BLOCK>().0.iter().zip(write.new.as_chunks::<BLOCK>().0);
            for (offset, (old, new)) in (write.offset..).step_by(BLOCK).zip(blocks) {
                let both = [&old[SUPERBLOCK], &new[SUPERBLOCK]];
                if both.iter().all(|bytes| bytes[0x38..0x3a] == EXT4_MAGIC) {
                    versions.entry(offset + SUPERBLOCK.start as u64).or_default().extend(both);
                }
            }
        }
        let mut torn = 0;
        for (offset, versions) in versions {
            let mut now = vec![0; SUPERBLOCK.len()];
            self.file.read_exact_at(&mut now, offset)?;
            torn += usize::from(!versions.contains(&now.as_slice()));
        }
        Ok(torn)
    }
}

fn number<const N: usize>(stream: &mut impl Read) -> io::Result<u64> {
    let mut bytes = [0; 8];
    stream.read_exact(&mut bytes[8 - N..]).map(|()| u64::from_be_bytes(bytes))
}

/// NBD's "fixed newstyle" handshake. Every option is turned down but the oldest, which ends it.
fn greet(mut stream: &TcpStream, size: u64) -> io::Result<()> {
    const EXPORT_NAME: u64 = 1;
    stream.write_all(b"NBDMAGICIHAVEOPT\0\x03")?;
    number::<4>(&mut stream)?;
    loop {
        let (_, option, length) = (number::<8>(&mut stream)?, number::<4>(&mut stream)?, number::<4>(&mut stream)?);
        io::copy(&mut stream.take(length), &mut io::sink())?;
        if option == EXPORT_NAME {
            // It takes flushes, and nothing else beside reads and writes.
            return stream.write_all(&[&size.to_be_bytes()[..], &[0, 5]].concat());
        }
        let unsupported = [0x80, 0, 0, 1, 0, 0, 0, 0];
        stream.write_all(
            &[&0x3_e889_0455_65a9_u64.to_be_bytes()[..], &option.to_be_bytes()[4..], &unsupported].concat(),
        )?;
    }
}

/// Until the VM goes, or its power.
fn transmit(mut stream: &TcpStream, cache: &mut Cache, power: &Power) -> Result<()> {
    const READ: u64 = 0;
    const WRITE: u64 = 1;
    const FLUSH: u64 = 3;
    let requests = &mut BufReader::new(stream);
    loop {
        ensure!(number::<4>(requests)? == 0x2560_9513, "not an NBD request");
        let (command, cookie) = (number::<4>(requests)? & 0xffff, number::<8>(requests)?);
        let (offset, mut bytes) = (number::<8>(requests)?, vec![0; number::<4>(requests)?.try_into()?]);
        match command {
            _ if power.has_failed() => return Ok(()),
            READ => cache.file.read_exact_at(&mut bytes, offset)?,
            WRITE => {
                requests.read_exact(&mut bytes)?;
                cache.write(offset, std::mem::take(&mut bytes), power.is_failing())?;
            }
            FLUSH if power.outlasts_flush() => cache.unflushed.clear(),
            FLUSH => continue,
            _ => return Ok(()),
        }
        stream.write_all(&[&0x6744_6698_0000_0000_u64.to_be_bytes()[..], &cookie.to_be_bytes(), &bytes].concat())?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_loses_sectors_that_were_not_flushed_and_no_others() {
        let outcomes = (0..40).map(|seed| {
            let mut cache = Cache { file: tempfile::tempfile().unwrap(), unflushed: Vec::new() };
            let (file, mut after) = (cache.file.try_clone().unwrap(), vec![0; 16 * SECTOR]);
            file.write_all_at(&[1; 16 * SECTOR], 0).unwrap();
            cache.write(SECTOR as u64, vec![2; 14 * SECTOR], false).unwrap();
            cache.write(15 * SECTOR as u64, vec![3; SECTOR], true).unwrap();
            let lost = cache.lose(seed).unwrap().sectors;
            file.read_exact_at(&mut after, 0).unwrap();
            assert_eq!((after[0], after.iter().filter(|byte| **byte == 1).count()), (1, (1 + lost) * SECTOR));
            assert_eq!(after[15 * SECTOR], 3);
            lost
        });
        let outcomes: Vec<usize> = outcomes.collect();
        assert!(outcomes.contains(&14) && outcomes.iter().any(|lost| (1..14).contains(lost)));
    }

    #[test]
    fn a_superblock_is_torn_only_if_one_of_its_two_sectors_is_new() {
        let block = |version| {
            let mut block = vec![version; BLOCK];
            block[1024 + 0x38..][..2].copy_from_slice(&EXT4_MAGIC);
            block
        };
        let outcomes = (0..40).map(|seed| {
            let mut cache = Cache { file: tempfile::tempfile().unwrap(), unflushed: Vec::new() };
            let (file, mut after) = (cache.file.try_clone().unwrap(), vec![0; BLOCK]);
            file.write_all_at(&[block(1), vec![1; BLOCK]].concat(), 0).unwrap();
            cache.write(0, [block(2), vec![2; BLOCK]].concat(), false).unwrap();
            let is_torn = cache.lose(seed).unwrap().torn_superblocks == 1;
            file.read_exact_at(&mut after, 0).unwrap();
            assert_eq!(is_torn, after[1024] != after[1536], "{seed}");
            is_torn
        });
        let outcomes: Vec<bool> = outcomes.collect();
        assert!(outcomes.contains(&true) && outcomes.contains(&false));
    }
}
