//! Brings a release into the idle slot: what is there already stays, what the running one has is copied, and only
//! the rest is fetched. Nothing is touched before the signature and the version rules have passed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use billet_api::identity::succession;
use billet_api::input::MAX_FILE;
use billet_api::release::signed::{self, Blob, KEYS_FILE, Keys, Manifest, Part};
use billet_api::release::update::{Progress, Wanted};
use billet_api::version::Versions;
use billet_disk::chunks::{self, Chunk, MAX_INDEX, Target};
use billet_disk::layout::SLOT_SIZE;
use billet_disk::verity::Verity;
use billet_sys::trust::{self, rotation, secure_boot};

use super::slot::{self, apart};
use super::source::{self, Source};
use super::{COMPONENT, Updater};
use crate::model::status;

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
}

/// What is left to do. It outlasts a try and its source, because on a slow disk the scan is most of the work.
pub struct Plan {
    /// The files of the release.
    parts: [Part; 2],
    pieces: Vec<Piece>,
    /// The bytes that were missing after the scan.
    needed: u64,
}

/// A file of the release, and its place in the idle slot.
struct Piece {
    path: String,
    target: Arc<Target>,
    chunks: Arc<Vec<Chunk>>,
    missing: Vec<Chunk>,
}

pub async fn run(updater: &Updater<'_>, wanted: &Wanted, plan: &mut Option<Plan>) -> Result<Versions> {
    let mut failure = anyhow!("there is nowhere to fetch it from");
    for source in source::all(&updater.updates.api.config.get(), &updater.updates.signer, wanted) {
        let name = source.name();
        match (Job { updater, wanted, source }).run(plan).await {
            Ok(versions) => return Ok(versions),
            Err(_) if failure.is::<Refusal>() => {}
            Err(error) => failure = error.context(name),
        }
    }
    Err(failure)
}

impl Plan {
    fn missing(&self) -> u64 {
        self.pieces.iter().flat_map(|piece| &piece.missing).map(|chunk| chunk.length as u64).sum()
    }
}

impl Job<'_> {
    async fn run(mut self, kept: &mut Option<Plan>) -> Result<Versions> {
        let manifest = self.manifest().await?;
        let verity = Verity { root_hash: manifest.root_hash.clone(), data_blocks: manifest.root_blocks };
        let parts = [manifest.uki.clone(), manifest.root.clone()];
        kept.take_if(|plan| plan.parts != parts);
        let plan = match kept {
            Some(plan) => plan,
            None => {
                let pieces = self.scan(&manifest, &verity).await?;
                let mut plan = Plan { parts, pieces, needed: 0 };
                plan.needed = plan.missing();
                kept.insert(plan)
            }
        };
        let megabytes = |bytes: u64| format!("{}.{}", bytes / 1_000_000, bytes / 100_000 % 10);
        let size = megabytes(manifest.root.whole.size + manifest.uki.whole.size);
        let release = &self.wanted.release;
        status::waiting(COMPONENT, format!("fetching {} of the {size} MB of {release}", megabytes(plan.missing())));
        self.fetch(plan).await?;
        // If the slot fails its check, only a new scan can say what it lacks.
        for Piece { target, chunks, .. } in kept.take().into_iter().flat_map(|plan| plan.pieces) {
            let slots = self.updater.slots.clone();
            let verity = verity.clone();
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

    /// Gives up the release in the idle slot, and copies there what the running one has of the new one.
    async fn scan(&mut self, manifest: &Manifest, verity: &Verity) -> Result<Vec<Piece>> {
        let slots = self.updater.slots.clone();
        let size = manifest.root.whole.size.saturating_add(manifest.uki.whole.size);
        ensure!(size <= SLOT_SIZE, anyhow!("it is larger than a slot").context(Refusal));
        // The kernel image is put together at the slot's far end, so that a full DATA cannot stop an update.
        let mut pieces = vec![self.piece(&manifest.uki, SLOT_SIZE - manifest.uki.whole.size).await?];
        if *verity != slots.verity {
            pieces.push(self.piece(&manifest.root, 0).await?);
        }

        let idle = slots.booted.other();
        status::waiting(COMPONENT, format!("looking for what the host has of {}", self.wanted.release));
        ensure!(!self.updater.updates.is_leaving.get(), "a rollback has begun");
        self.updater.note(|ledger| drop(ledger.sides.remove(&idle)))?;
        slots.on_esp(move |esp| esp.drop_side(idle)).await?;
        for piece in &mut pieces {
            let (slots, target, chunks) = (slots.clone(), piece.target.clone(), piece.chunks.clone());
            piece.missing =
                apart(move || slots.reuse(&target, &slot::lacks(&target, &chunks)?, target.start == 0)).await?;
        }
        Ok(pieces)
    }

    async fn manifest(&mut self) -> Result<Manifest> {
        let path = signed::release_path(&self.wanted.release, self.updater.running.variant());
        let keys = Keys::parse(&self.source.read(KEYS_FILE, MAX_FILE).await?)?;
        let follow = |ledger: &mut super::ledger::Ledger| {
            ledger.keys = succession::follow(&ledger.keys, &keys.successions).into();
            ledger.keys.clone()
        };
        let (trusted, bytes) = (self.updater.note(follow)?, self.source.read(&path, MAX_FILE).await?);
        let manifest: Manifest = signed::open(&path, &bytes, &trusted).context(Refusal)?;
        // Firmware that refuses a kernel image may wait for a person, and nothing could count that as a failed try.
        let is_encrypted = self.updater.updates.volumes.get().escrow.is_some();
        let signer = rotation::unfinished().map(|rotation| rotation.former).or_else(trust::signer);
        if let Some(own) = signer.filter(|_| secure_boot::is_enforced() || is_encrypted) {
            let cause = || anyhow!("it could not boot or unseal here; `billet trust sign` it with this host's keys");
            ensure!(manifest.signer == Some(own.id()), cause().context(Refusal));
        }
        let vital = self.updater.updates.vital_modules();
        let lacking = billet_api::text::list(manifest.lacks(&vital));
        let cause =
            || anyhow!("it lacks {lacking}, which this host's disk or uplink needs; see `billet hardware explain`");
        ensure!(lacking.is_empty(), cause().context(Refusal));
        // Only the first release lists no modules.
        let splits_mirror = manifest.modules.is_empty() && self.updater.slots.is_mirrored();
        ensure!(!splits_mirror, anyhow!("it cannot use a mirrored system disk").context(Refusal));
        if !self.wanted.allow_downgrade {
            self.updater.running.check_order(&manifest.versions).context(Refusal)?;
        }
        Ok(manifest)
    }

    async fn piece(&mut self, part: &Part, start: u64) -> Result<Piece> {
        let index = self.source.read(&part.index.path(), MAX_INDEX).await?;
        let chunks = chunks::parse(&index, part.whole.size).filter(|_| Blob::of(&index) == part.index);
        let altered = || anyhow!("{}: it was altered after signing", part.index.path()).context(Refusal);
        let (target, chunks) = (self.updater.slots.target(start)?.into(), chunks.ok_or_else(altered)?.into());
        Ok(Piece { path: part.whole.path(), target, chunks, missing: Vec::new() })
    }

    async fn fetch(&mut self, plan: &mut Plan) -> Result<()> {
        let needed = plan.needed;
        let mut fetched = needed - plan.missing();
        let mut written = 0;
        let mut told = Instant::now();
        for Piece { path, target, missing, .. } in &mut plan.pieces {
            let put = async |chunk: Chunk, bytes: Vec<u8>| {
                let target = target.clone();
                let is_due = slot::count(&mut written, chunk.length);
                let write = move || {
                    ensure!(chunk.is(&bytes), anyhow!("it was altered after signing").context(Refusal));
                    target.put(&chunk, &bytes).context("cannot write the idle slot")?;
                    Ok(if is_due { slot::settle(&target.device) } else { Ok(()) }?)
                };
                apart(write).await?;
                fetched += chunk.length as u64;
                if told.elapsed() > PACE {
                    let percent = u8::try_from(fetched * 100 / needed.max(1)).unwrap_or(100);
                    self.updater.tell(self.wanted, Progress::Fetching { percent });
                    told = Instant::now();
                }
                Ok(())
            };
            self.source.fetch(path, missing, put).await.with_context(|| path.clone())?;
        }
        Ok(())
    }
}
