//! Brings a release into the idle slot: what is there already stays, what the running one has is copied, and only
//! the rest is fetched. Nothing is touched before the signature and the version rules have passed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use billet_api::input::MAX_FILE;
use billet_api::signed::{self, Blob, KEYS_FILE, Keys, Manifest, Part};
use billet_api::succession;
use billet_api::update::{Progress, Wanted};
use billet_api::version::Versions;
use billet_disk::chunks::{self, Chunk, MAX_INDEX, Target};
use billet_disk::layout::SLOT_SIZE;
use billet_disk::verity::Verity;

use super::slot::{self, apart};
use super::source::{self, Source};
use super::{PART, Updater};
use crate::node::status;
use crate::node::vault::Vault;
use crate::trust::{self, secure_boot};

/// Between reports of progress, each of which costs the cluster a write.
const PACE: Duration = Duration::from_secs(20);

/// Marks a fault that is in the release, and not on the way to it.
#[derive(Debug)]
pub struct Refusal;

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("refused")
    }
}

struct Job<'a> {
    updater: &'a Updater<'a>,
    wanted: &'a Wanted,
    source: Source,
    fetched: u64,
    told: Instant,
}

/// A file of the release, and its place in the idle slot.
struct Piece {
    path: String,
    target: Arc<Target>,
    chunks: Arc<Vec<Chunk>>,
    missing: Vec<Chunk>,
}

pub async fn run(updater: &Updater<'_>, wanted: &Wanted) -> Result<Versions> {
    let mut failure = anyhow!("there is nowhere to fetch it from");
    for source in source::all(updater.node, wanted) {
        let name = source.name();
        match (Job { updater, wanted, source, fetched: 0, told: Instant::now() }).run().await {
            Ok(versions) => return Ok(versions),
            Err(_) if failure.is::<Refusal>() => {}
            Err(error) => failure = error.context(name),
        }
    }
    Err(failure)
}

impl Job<'_> {
    async fn run(mut self) -> Result<Versions> {
        let (manifest, slots) = (self.manifest().await?, self.updater.slots.clone());
        let size = manifest.root.whole.size.saturating_add(manifest.uki.whole.size);
        ensure!(size <= SLOT_SIZE, anyhow!("it is larger than a slot").context(Refusal));
        let verity = Verity { root_hash: manifest.root_hash.clone(), data_blocks: manifest.root_blocks };
        // The kernel image is put together at the slot's far end, so that a full DATA cannot stop an update.
        let mut pieces = vec![self.piece(&manifest.uki, SLOT_SIZE - manifest.uki.whole.size).await?];
        if verity != slots.verity {
            pieces.push(self.piece(&manifest.root, 0).await?);
        }

        let idle = slots.booted.other();
        status::waiting(PART, format!("looking for what the host has of {}", self.wanted.release));
        ensure!(!self.updater.node.is_leaving.get(), "a rollback has begun");
        self.updater.note(|ledger| drop(ledger.sides.remove(&idle)))?;
        slots.on_esp(move |esp| esp.drop_side(idle)).await?;
        for piece in &mut pieces {
            let (slots, target, chunks) = (slots.clone(), piece.target.clone(), piece.chunks.clone());
            piece.missing =
                apart(move || slots.reuse(&target, &slot::lacks(&target, &chunks)?, target.start == 0)).await?;
        }
        let needed: u64 = pieces.iter().flat_map(|piece| &piece.missing).map(|chunk| chunk.length as u64).sum();
        let (release, megabytes) =
            (&self.wanted.release, |bytes: u64| format!("{}.{}", bytes / 1_000_000, bytes / 100_000 % 10));
        status::waiting(PART, format!("fetching {} of the {} MB of {release}", megabytes(needed), megabytes(size)));
        for piece in pieces {
            self.fetch(&piece, needed).await.with_context(|| piece.path.clone())?;
            let (slots, verity, Piece { target, chunks, .. }) = (slots.clone(), verity.clone(), piece);
            let finish = move || {
                let is_whole = slot::lacks(&target, &chunks)?.is_empty();
                ensure!(is_whole, "the idle slot gives back other bytes than were written to it");
                if target.start == 0 {
                    slots.disown(&verity)
                } else {
                    slots.install(slots.target(target.start)?, &chunks)
                }
            };
            apart(finish).await?;
        }
        Ok(manifest.versions)
    }

    async fn manifest(&mut self) -> Result<Manifest> {
        let (node, path) =
            (self.updater.node, signed::release_path(&self.wanted.release, self.updater.running.control_plane));
        let keys = Keys::parse(&self.source.read(node, KEYS_FILE, MAX_FILE).await?)?;
        let follow = |ledger: &mut super::Ledger| {
            ledger.keys = succession::follow(&ledger.keys, &keys.successions).into();
            ledger.keys.clone()
        };
        let (trusted, bytes) = (self.updater.note(follow)?, self.source.read(node, &path, MAX_FILE).await?);
        let manifest: Manifest = signed::open(&path, &bytes, &trusted).context(Refusal)?;
        // Firmware that refuses a kernel image may wait for a person, and nothing could count that as a failed try.
        if let Some(own) = trust::signer().filter(|_| secure_boot::is_enforced() || Vault::open().is_some()) {
            let cause = || anyhow!("it could not boot or unseal here; `billet trust sign` it with this host's keys");
            ensure!(manifest.signer == Some(own.id()), cause().context(Refusal));
        }
        if !self.wanted.allow_downgrade {
            self.updater.running.check_order(&manifest.versions).context(Refusal)?;
        }
        Ok(manifest)
    }

    async fn piece(&mut self, part: &Part, start: u64) -> Result<Piece> {
        let index = self.source.read(self.updater.node, &part.index.path(), MAX_INDEX).await?;
        let chunks = chunks::parse(&index, part.whole.size).filter(|_| Blob::of(&index) == part.index);
        let altered = || anyhow!("{}: it was altered after signing", part.index.path()).context(Refusal);
        let (target, chunks) = (self.updater.slots.target(start)?.into(), chunks.ok_or_else(altered)?.into());
        Ok(Piece { path: part.whole.path(), target, chunks, missing: Vec::new() })
    }

    async fn fetch(&mut self, piece: &Piece, needed: u64) -> Result<()> {
        let (mut missing, mut written) = (&piece.missing[..], 0);
        while let Some(run) = chunks::first_run(missing) {
            let mut download = self.source.open(self.updater.node, &piece.path, (run.start, Some(run.end))).await?;
            // A server that knows no ranges is read once, for all that is missing.
            while let Some((&chunk, rest)) = missing.split_first()
                && (download.is_whole || chunk.offset < run.end)
            {
                let gap = usize::try_from((chunk.offset - download.position).min(1 << 18))?;
                let bytes = download.take(if gap > 0 { gap } else { chunk.length }).await?;
                ensure!(bytes.len() == gap.max(if gap > 0 { 0 } else { chunk.length }), "it is cut short");
                if gap > 0 {
                    continue;
                }
                let (target, is_due) = (piece.target.clone(), slot::count(&mut written, chunk.length));
                let put = move || {
                    ensure!(chunk.is(&bytes), anyhow!("it was altered after signing").context(Refusal));
                    target.put(&chunk, &bytes).context("cannot write the idle slot")?;
                    Ok(if is_due { slot::settle(&target.device) } else { Ok(()) }?)
                };
                apart(put).await?;
                (missing, self.fetched) = (rest, self.fetched + chunk.length as u64);
                if self.told.elapsed() > PACE {
                    let percent = u8::try_from(self.fetched * 100 / needed.max(1)).unwrap_or(100);
                    self.updater.tell(self.wanted, Progress::Fetching { percent });
                    self.told = Instant::now();
                }
            }
        }
        Ok(())
    }
}
