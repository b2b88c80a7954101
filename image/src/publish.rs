//! Keeps a folder of signed releases and channels. What is named is always there before what names it, so the folder
//! may be served, or the work cut short, at any moment.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use billet_api::identity::succession::{MAX_CHAIN, Succession};
use billet_api::identity::{PublicKey, SecretKey};
use billet_api::name::HostName;
use billet_api::release::Release;
use billet_api::release::signed::{
    self, BLOBS, Blob, CHANNELS, Channel, KEYS_FILE, Keys, Kind, Manifest, Part, RELEASES,
};
use billet_api::stored;
use billet_api::version::{self, Version};
use billet_disk::chunks;
use billet_disk::layout::SLOT_SIZE;
use serde_json::Value;

use crate::{read_file, write_file};

pub struct Folder {
    path: PathBuf,
    keys: Keys,
    /// Keeps other publishers out.
    _lock: File,
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self> {
        let attempt = || -> Result<Self> {
            let lock = File::open(path)?;
            lock.try_lock().context("another `billet release` is at work on it")?;
            Ok(Self { path: path.into(), keys: Keys::parse(&read_file(&path.join(KEYS_FILE))?)?, _lock: lock })
        };
        attempt().with_context(|| format!("cannot open the releases in {}", path.display()))
    }

    /// The same, but a folder that is missing or has no releases is started for this key.
    pub fn open_or_create(path: &Path, signer: PublicKey) -> Result<Self> {
        if !path.join(KEYS_FILE).exists() && !path.join(RELEASES).exists() {
            fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))?;
            write_keys(path, &Keys { version: stored::VERSION, signer, successions: Vec::new() })?;
        }
        Self::open(path)
    }

    pub fn signer(&self) -> PublicKey {
        self.keys.signer
    }

    /// Oldest first.
    pub fn releases(&self) -> Result<Vec<Manifest>> {
        let mut all: Vec<Manifest> = self.all(RELEASES, &[self.signer()])?;
        all.sort_by(|a, b| a.versions.release.cmp(&b.versions.release));
        Ok(all)
    }

    pub fn channels(&self) -> Result<Vec<Channel>> {
        self.all(CHANNELS, &[self.signer()])
    }

    fn all<T: Kind>(&self, below: &str, trusted: &[PublicKey]) -> Result<Vec<T>> {
        let entries = fs::read_dir(self.path.join(below)).into_iter().flatten().collect::<Result<Vec<_>, _>>()?;
        let mut names: Vec<String> = entries.iter().map(|entry| entry.file_name().to_string_lossy().into()).collect();
        names.retain(|name| name.ends_with(".json") && !name.starts_with('.'));
        names.sort();
        let read = |path: String| Ok(signed::open(&path, &read_file(&self.path.join(&path))?, trusted)?);
        names.iter().map(|name| read(format!("{below}/{name}"))).collect()
    }

    fn write(&self, path: &str, bytes: &[u8]) -> Result<()> {
        let target = self.path.join(path);
        let folder = target.parent().unwrap_or(&self.path);
        fs::create_dir_all(folder)?;
        write_file(&target, bytes, 0o644)
    }

    fn seal(&self, body: &impl Kind, key: &SecretKey) -> Result<()> {
        self.write(&body.path(), signed::seal(body, key).as_bytes())
    }

    fn check_key(&self, key: &SecretKey) -> Result<()> {
        let (given, own) = (key.public(), self.signer());
        ensure!(given == own, "this folder is signed by {own}, not by {given}; see `billet release rotate`");
        Ok(())
    }

    /// Adds what `billet image` has put in a folder.
    pub fn add(&self, image: &Path, key: &SecretKey) -> Result<Manifest> {
        self.check_key(key)?;
        let (about, mut blobs) = (image.join("manifest.json"), Vec::new());
        let built: Value = stored::read(&about.display().to_string(), &read_file(&about)?)?;
        let release: Release = serde_json::from_value(built["release"].clone())
            .with_context(|| format!("{}: release", about.display()))?;
        let mut part = |name: &str| -> Result<Part> {
            let bytes = read_file(&image.join(name))?;
            let index = chunks::index(&bytes[..])?;
            let part = Part { whole: Blob::of(&bytes), index: Blob::of(&index) };
            let is_as_built = built["files"][name]["sha256"] == part.whole.sha256;
            ensure!(is_as_built, "{} is not the file that manifest.json lists", image.join(name).display());
            blobs.extend([(part.whole.path(), bytes), (part.index.path(), index)]);
            Ok(part)
        };
        let manifest = Manifest {
            versions: release.versions().map_err(|cause| anyhow!("{}: release.version: {cause}", about.display()))?,
            root_hash: release.root_hash,
            root_blocks: release.root_blocks,
            root: part("root.erofs")?,
            uki: part("billet.efi")?,
            signer: serde_json::from_value(built["signer"].clone())
                .with_context(|| format!("{}: signer", about.display()))?,
            modules: Vec::from_iter(built["modules"].as_array().into_iter().flatten().filter_map(Value::as_str))
                .join(" "),
        };
        let (name, size) = (&manifest.versions.release, manifest.root.whole.size + manifest.uki.whole.size);
        ensure!(size <= SLOT_SIZE, "the root and the kernel image together are larger than a slot of 1 GiB");
        let mut namesakes = self.releases()?;
        namesakes.retain(|other| other.versions.release == *name);
        let is_taken = namesakes.iter().any(|other| other.path() == manifest.path() && *other != manifest);
        for other in namesakes.iter().filter(|other| other.path() != manifest.path()).map(|other| &other.versions) {
            let own = &manifest.versions;
            let is_either_without = own.without_kubernetes || other.without_kubernetes;
            let is_alike = own.billet == other.billet && (is_either_without || own.kubernetes == other.kubernetes);
            ensure!(is_alike, "all images of a release must have the same versions, and another is {other}");
        }
        ensure!(!is_taken, "another image is release {name} already; build this one with a new `--release`");
        blobs.iter().try_for_each(|(path, bytes)| self.write(path, bytes))?;
        self.seal(&manifest, key).map(|()| manifest)
    }

    /// A channel keeps its required release unless another is given.
    pub fn set_channel(
        &self,
        name: HostName,
        (recommended, required): (Version, Option<Version>),
        allow_downgrade: bool,
        key: &SecretKey,
    ) -> Result<Channel> {
        self.check_key(key)?;
        let (releases, old) = (self.releases()?, self.channels()?.into_iter().find(|channel| channel.name == name));
        let required = required.or_else(|| old.as_ref()?.required.clone());
        let channel = Channel { name, serial: old.as_ref().map_or(1, |old| old.serial + 1), recommended, required };
        let is_whole = |part: &Part| {
            [&part.whole, &part.index]
                .map(|blob| self.path.join(blob.path()).metadata().is_ok_and(|m| m.len() == blob.size))
                == [true; 2]
        };
        channel.check(|wanted| {
            releases.iter().any(|one| one.versions.release == *wanted && is_whole(&one.root) && is_whole(&one.uki))
        })?;
        if let Some(old) = old.filter(|_| !allow_downgrade) {
            version::check_order("release", &old.recommended, &channel.recommended)?;
        }
        self.seal(&channel, key).map(|()| channel)
    }

    /// Removes a release that no channel names, and the files that only it needs.
    pub fn remove(&self, release: &Version) -> Result<()> {
        let mut releases = self.releases()?;
        ensure!(releases.iter().any(|one| one.versions.release == *release), "there is no release {release}");
        for Channel { name, recommended, required, .. } in self.channels()? {
            ensure!(recommended != *release && required.as_ref() != Some(release), "the channel {name} names it");
        }
        let gone = releases.extract_if(.., |one| one.versions.release == *release).collect::<Vec<Manifest>>();
        gone.iter().try_for_each(|one| fs::remove_file(self.path.join(one.path())))?;
        let blobs = |all: &[Manifest]| -> Vec<String> {
            let parts = all.iter().flat_map(|one| [&one.root, &one.uki]);
            parts.flat_map(|part| [&part.whole, &part.index]).map(|blob| blob.sha256.clone()).collect()
        };
        let kept = blobs(&releases);
        for hash in blobs(&gone).iter().filter(|hash| !kept.contains(hash)) {
            let _ = fs::remove_file(self.path.join(BLOBS).join(hash));
        }
        Ok(())
    }

    /// Retires `old`, which hosts must trust, in favour of `new` and `spares`. A second call finishes a first that
    /// was cut short.
    pub fn rotate(&mut self, old: &SecretKey, new: &SecretKey, spares: &[PublicKey]) -> Result<()> {
        let (by, successors) = (old.public(), [&[new.public()], spares].concat());
        let step = Succession::sign(old, &successors);
        let chain = &mut self.keys.successions;
        if chain.last() != Some(&step) {
            let is_retired = |key: &PublicKey| *key == by || chain.iter().any(|step| step.by == *key);
            ensure!(!successors.iter().any(is_retired), "a key that has retired cannot come back");
            let is_trusted = chain.last().is_none_or(|last| last.keys.contains(&by));
            ensure!(is_trusted, "hosts no longer trust {by}; sign with the present key or a spare");
            ensure!(chain.len() < MAX_CHAIN, "the limit is {MAX_CHAIN} rotations");
            chain.push(step);
        }
        let either = [self.signer(), new.public()];
        let (releases, channels) = (self.all::<Manifest>(RELEASES, &either)?, self.all::<Channel>(CHANNELS, &either)?);
        releases.iter().try_for_each(|release| self.seal(release, new))?;
        channels.iter().try_for_each(|channel| self.seal(channel, new))?;
        self.keys.signer = new.public();
        write_keys(&self.path, &self.keys)
    }
}

fn write_keys(folder: &Path, keys: &Keys) -> Result<()> {
    write_file(&folder.join(KEYS_FILE), format!("{}\n", serde_json::to_string_pretty(keys)?).as_bytes(), 0o644)
}
