//! Upstream packages, pinned by version and SHA-256, and the cache that holds them.

mod choice;
mod conda;
mod debian;
mod download;
mod lock;
mod pairing;
mod pin;
mod project;
mod site_lock;
pub(crate) mod unpack;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use billet_api::arch::Arch;

pub use self::choice::{Choice, Wanted, With};
use self::download::{Downloader, Gone};
use self::lock::Lock;
pub use self::lock::Replacement;
pub use self::pin::{Archive, Pin};
pub(crate) use self::project::Project;
pub use self::unpack::{Unpacked, library_folder, loader};
use crate::{cache, sha256};

#[derive(Debug, Clone, Default)]
pub struct Options {
    /// What the inputs are to run on.
    pub arch: Arch,
    /// The default is `BILLET_CACHE`, or else `billet` in the user's cache folder.
    pub cache: Option<PathBuf>,
    /// Use only the cache.
    pub offline: bool,
    /// Refuse a successor when a pinned version has left Debian's archive.
    pub locked: bool,
}

pub struct Inputs {
    arch: Arch,
    /// Those for this machine, if it is of another architecture.
    own: Option<Box<Self>>,
    lock: Lock,
    cache: PathBuf,
    locked: bool,
    downloader: Downloader,
    debian: debian::Archives,
    /// The addresses of the archives of official releases.
    mirrors: BTreeMap<Archive, String>,
    /// Where inputs that the user replaced come from.
    replaced: BTreeMap<String, String>,
}

fn default_cache() -> Result<PathBuf> {
    let set = |name: &str| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let shared = || Some(set("XDG_CACHE_HOME").or_else(|| Some(set("HOME")?.join(".cache")))?.join("billet"));
    set("BILLET_CACHE").or_else(shared).context("there is no home folder for the cache; set BILLET_CACHE")
}

fn mirrors() -> BTreeMap<Archive, String> {
    let address = |variable: &str, default: &str| {
        env::var(variable).ok().filter(|url| !url.is_empty()).unwrap_or(default.into()).trim_end_matches('/').into()
    };
    BTreeMap::from([
        (Archive::Kubernetes, address("BILLET_KUBERNETES", "https://dl.k8s.io")),
        (Archive::Github, address("BILLET_GITHUB", "https://github.com")),
    ])
}

/// At most so many bytes of a file on the web, through this machine's proxy and under its authorities.
pub fn fetch_start(url: &str, limit: usize) -> Result<Vec<u8>> {
    Downloader::new(PathBuf::new(), false).start_of(url, limit).with_context(|| url.to_owned())
}

impl Inputs {
    /// The inputs that this release pins.
    pub fn pinned(options: &Options) -> Result<Self> {
        let cache = std::path::absolute(options.cache.clone().map_or_else(default_cache, Ok)?)?;
        fs::create_dir_all(&cache).with_context(|| format!("cannot create the cache {}", cache.display()))?;
        let lock = Lock::builtin(options.arch)?;
        let own = (options.arch != Arch::OWN).then(|| Self::pinned(&Options { arch: Arch::OWN, ..options.clone() }));
        Ok(Self {
            arch: options.arch,
            own: own.transpose()?.map(Box::new),
            mirrors: mirrors(),
            downloader: Downloader::new(cache.join("downloads"), options.offline),
            debian: debian::Archives::new(&lock.debian_suite, options.arch),
            lock,
            cache,
            locked: options.locked,
            replaced: BTreeMap::new(),
        })
    }

    /// The text of a new `inputs.lock`, with the newest version of everything in `inputs.toml`.
    pub fn refreshed_lock(&self) -> Result<String> {
        Lock::refresh(&self.downloader, self.arch)?.to_text()
    }

    pub fn arch(&self) -> Arch {
        self.arch
    }

    pub fn cache(&self) -> &Path {
        &self.cache
    }

    pub fn debian_suite(&self) -> &str {
        &self.lock.debian_suite
    }

    /// That suite and its security updates, as lines for apt.
    pub fn apt_sources(&self) -> Result<Vec<String>> {
        let line = |(archive, end)| Ok(format!("deb {} {}{end} main", debian::address(archive)?, self.debian_suite()));
        [(Archive::Debian, ""), (Archive::DebianSecurity, "-security")].into_iter().map(line).collect()
    }

    /// When the inputs were pinned, in Unix seconds.
    pub fn epoch(&self) -> u64 {
        self.lock.epoch
    }

    pub fn pin(&self, name: &str) -> Result<&Pin> {
        let known = || billet_api::text::list(self.lock.inputs.keys());
        self.lock.inputs.get(name).with_context(|| format!("there is no input {name:?}; the inputs are {}", known()))
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.lock.inputs.contains_key(name)
    }

    /// The inputs of the programs that the builder runs.
    pub(crate) fn own(&mut self) -> &mut Self {
        match self.own {
            Some(ref mut own) => own,
            None => self,
        }
    }

    /// Those of them whose names start with one of these, and the libraries.
    pub(crate) fn own_tools(&mut self, prefixes: &[&str]) -> Result<Unpacked> {
        let own = self.own();
        let names: Vec<String> = ["lib"].iter().chain(prefixes).flat_map(|prefix| own.named(prefix)).collect();
        own.tools(&names)
    }

    /// The names of the inputs that start with `prefix`.
    pub fn named(&self, prefix: &str) -> Vec<String> {
        self.lock.inputs.keys().filter(|name| name.starts_with(prefix)).cloned().collect()
    }

    fn replace(&mut self, replacement: &Replacement) -> Result<()> {
        let (name, is_unpinned) = (&replacement.name, !self.has(&replacement.name));
        let pin = replacement.pin(if is_unpinned && Project::of_input(name).is_some() {
            name
        } else {
            &self.pin(name)?.package
        });
        self.lock.inputs.insert(replacement.name.clone(), pin);
        self.replaced.insert(replacement.name.clone(), replacement.location.clone());
        Ok(())
    }

    /// Makes `package` an input, at the newest version in conda-forge that starts with `version`.
    pub fn follow(&mut self, package: &str, version: &str) -> Result<()> {
        let version = version.trim_start_matches('v');
        if !self.pin(package).is_ok_and(|pin| conda::is_within(&pin.version, version)) {
            ensure!(!self.locked, "{package} {version} is not in the lock file, and --locked allows nothing else");
            // Offline, a version means what it meant when it was last looked up.
            let note = self.cache.join("packages").join(sha256(format!("{package} {version}").as_bytes()));
            let noted = cache::read_note(&note);
            let pin: Pin = match noted.filter(|_| self.downloader.is_offline()) {
                Some(pin) => pin,
                None => conda::Index::fetch(&self.downloader)?.newest(package, version)?,
            };
            cache::write_note(&note, &pin)?;
            self.lock.inputs.insert(package.into(), pin);
        }
        Ok(())
    }

    /// Makes a Debian package an input, with the libraries that it needs, and returns their names, its own first.
    /// The versions that the first build finds are kept in the cache, and later builds take the same.
    pub fn add_debian(&mut self, package: &str) -> Result<Vec<String>> {
        let arch = if self.arch.is_default() { String::new() } else { format!("_{}", self.arch) };
        let note = self.cache.join("packages").join(format!("{}-{package}{arch}.json", self.lock.epoch));
        let mut pins: Vec<Pin> = cache::read_note(&note).unwrap_or_default();
        let mut pending = Vec::from_iter(pins.is_empty().then(|| package.to_owned()));
        let built_in: Vec<&Pin> = self.named("lib").iter().map(|name| &self.lock.inputs[name]).collect();
        while let Some(name) = pending.pop() {
            if pins.is_empty() || !pins.iter().chain(built_in.iter().copied()).any(|pin| pin.package == name) {
                pins.push(self.debian.newest(&self.downloader, &name)?);
                pending.extend(self.debian.libraries(&name));
            }
        }
        cache::write_note(&note, &pins)?;
        let names: Vec<String> = pins.iter().map(|pin| format!("site-{}", pin.package)).collect();
        self.lock.inputs.extend(names.iter().cloned().zip(pins));
        Ok(names)
    }

    /// The verified archive of an input, downloaded if the cache lacks it.
    pub(crate) fn fetch(&mut self, name: &str) -> Result<PathBuf> {
        let pin = self.pin(name)?.clone();
        // A successor that an earlier build took is taken again, offline too.
        let note = self.cache.join("successors").join(&pin.sha256);
        let noted = if self.locked { None } else { cache::read_note::<Pin>(&note) };
        if let Some((Ok(path), successor)) = noted.map(|successor| (self.download(name, &successor), successor)) {
            self.succeed(name, &pin, successor);
            return Ok(path);
        }
        let error = match self.download(name, &pin) {
            Err(error) if error.is::<Gone>() && pin.archive.is_debian() => error,
            result => return result.with_context(|| format!("cannot get {} {}", pin.package, pin.version)),
        };
        let gone = format!("{} {} has left Debian's archive", pin.package, pin.version);
        if self.locked {
            bail!("{gone} ({error}); drop --locked to take its successor, or run `cargo xtask lock`");
        }
        let successor = self.debian.successor(&self.downloader, &pin).with_context(|| gone.clone())?;
        let path = self.download(name, &successor)?;
        cache::write_note(&note, &successor)?;
        self.succeed(name, &pin, successor);
        Ok(path)
    }

    fn succeed(&mut self, name: &str, pin: &Pin, successor: Pin) {
        // The same version may only have moved from the security archive to the main one.
        if successor.version != pin.version {
            let Pin { package, version, .. } = pin;
            billet_files::note!(
                "warning: {package} {version} has left Debian's archive; taking its signed successor {}",
                successor.version
            );
        }
        self.lock.inputs.insert(name.into(), successor);
    }

    fn address(&self, archive: Archive) -> Result<String> {
        match archive {
            Archive::Debian | Archive::DebianSecurity => debian::address(archive),
            Archive::CondaForge => Ok(conda::address()),
            _ => self.mirrors.get(&archive).cloned().context("the lock file names no archive"),
        }
    }

    fn download(&self, name: &str, pin: &Pin) -> Result<PathBuf> {
        self.downloader.verified(&format!("{} {}", pin.package, pin.version), &pin.sha256, || {
            match self.replaced.get(name) {
                Some(location) => Ok(location.clone()),
                None => Ok(format!("{}/{}", self.address(pin.archive)?, pin.path)),
            }
        })
    }

    /// Unpacks inputs afresh from their verified archives, each into a folder of its name.
    pub(crate) fn unpack_into(&mut self, names: &[String], folder: &Path) -> Result<Unpacked> {
        for name in names {
            let archive = self.fetch(name)?;
            unpack::check_package(&archive, self.arch).with_context(|| format!("the input `{name}`"))?;
            unpack::unpack(&archive, name, &folder.join(name)).with_context(|| format!("cannot unpack {name}"))?;
        }
        Ok(Unpacked::at(folder, self.arch))
    }

    /// Unpacks inputs into the cache. A damaged copy is unpacked again.
    pub fn tools(&mut self, names: &[String]) -> Result<Unpacked> {
        // Each is unpacked under its name, so the same package by another name is another folder.
        let entry = |name: &String| Ok(format!("{name} {}\n", self.pin(name)?.sha256));
        let sums = names.iter().map(entry).collect::<Result<String>>()?;
        let folder = self.cache.join("tools").join(sha256(sums.as_bytes()));
        cache::ensure_folder(&folder, |staged| self.unpack_into(names, staged).map(drop))?;
        Ok(Unpacked::at(&folder, self.arch))
    }
}
