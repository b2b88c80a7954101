//! Which file a path means. Only Billet's own files are served, whatever else lies in the folder.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, bail, ensure};
use billet_api::arch::Arch;
use billet_api::config::{Mac, Source};
use billet_api::net::netboot::{Files, HOSTS, SITE_CONFIG};
use billet_api::release::Blob;

use super::{Site, wipe};

/// Firmware opens a file just to learn its size. Such a start is not worth a line.
const GLANCE: u64 = 256 * 1024;
const WIPES: &str =
    "any machine that netboots here could lose a disk; name the machines with --allow, or give --allow-all";

pub struct Folder {
    /// That with the configs.
    path: PathBuf,
    /// That with the image, for each architecture that is served.
    images: BTreeMap<Arch, PathBuf>,
    /// Whether someone has said which machines may boot.
    may_wipe: bool,
    /// What each boot file was last found to be, since unpacking one takes a while.
    checked: Mutex<HashMap<String, Checked>>,
}

struct Checked {
    /// The device, the inode, the size and the time of the last change.
    version: (u64, u64, u64, i64, i64),
    /// Whether it sets `install.wipe`.
    wipes: bool,
}

/// The machine that a config is for, however its address is spelt.
fn owner(name: &str) -> Option<Mac> {
    name.to_lowercase().strip_suffix(".toml")?.parse().ok()
}

impl Folder {
    /// Checks every config in it, so that a mistake shows here and not on a console far away.
    pub fn open(paths: &[PathBuf], may_wipe: bool) -> Result<Self> {
        let inner = |path: &PathBuf| Some(path.join("netboot")).filter(|inner| inner.is_dir()).unwrap_or(path.clone());
        let paths: Vec<PathBuf> = paths.iter().map(inner).collect();
        let path = paths.first().context("no folder is given")?.clone();
        let mut folder = Self { path, images: BTreeMap::new(), may_wipe, checked: Mutex::default() };
        paths.iter().try_for_each(|path| folder.add_images(path))?;
        folder.check(None)?;
        let mut owners: Vec<Mac> = Vec::new();
        for name in names(&folder.path.join(HOSTS)).unwrap_or_default().iter().filter(|name| !name.starts_with('.')) {
            let shown = folder.path.join(HOSTS).join(name).display().to_string();
            let Some(mac) = owner(name) else {
                crate::io::remark("warning", &format!("{shown} is not served: its name is not MAC.toml"));
                continue;
            };
            ensure!(!owners.contains(&mac), "{shown}: there is another config for {mac}");
            owners.push(mac);
            folder.check(Some(name))?;
        }
        Ok(folder)
    }

    fn add_images(&mut self, path: &Path) -> Result<()> {
        let shown = path.display();
        let names = names(path).with_context(|| shown.to_string())?;
        let has = |name: &str| names.iter().any(|own| own == name);
        let has_root = names.iter().any(|name| name.starts_with(Blob::ROOT[0]) && Blob::hash_in(name).is_some());
        let present = Vec::from_iter(Arch::ALL.into_iter().filter(|arch| Files::of(*arch).all().into_iter().any(has)));
        ensure!(has_root && !present.is_empty(), "{shown}: this is not a netboot folder; `billet image` makes one");
        if let Some(unread) = [SITE_CONFIG, HOSTS].into_iter().find(|name| has(name) && path != self.path) {
            bail!("{shown} has {unread}, but configs are served only from the first folder");
        }
        for arch in present {
            ensure!(self.images.insert(arch, path.into()).is_none(), "both folders have an image for {arch}");
            for name in Files::of(arch).all() {
                if has(name) {
                    self.check_boot_file(
                        name,
                        &File::open(path.join(name)).with_context(|| format!("{shown}/{name}"))?,
                    )?;
                } else {
                    crate::io::remark("warning", &format!("{shown} has no {name}, so some machines cannot boot"));
                }
            }
        }
        Ok(())
    }

    pub fn name(&self) -> String {
        let others = self.images.values().filter(|path| **path != self.path);
        billet_api::text::list([&self.path].into_iter().chain(others).map(|path| path.display()))
    }

    pub fn serves(&self, arch: Arch) -> bool {
        self.images.contains_key(&arch)
    }

    /// Where a file that all machines share belongs. A blob that no folder has gets a place too, so that the journal
    /// tells of it.
    fn find(&self, name: &str) -> Option<PathBuf> {
        let is_blob = Blob::hash_in(name).is_some();
        for (arch, folder) in &self.images {
            if Files::of(*arch).all().contains(&name) || (is_blob && folder.join(name).exists()) {
                return Some(folder.join(name));
            }
        }
        (is_blob || name == SITE_CONFIG).then(|| self.path.join(name))
    }

    /// The site's config, and a machine's over it.
    fn check(&self, own: Option<&str>) -> Result<()> {
        let site = Some(self.path.join(SITE_CONFIG)).filter(|path| path.exists());
        let mut sources: Vec<(String, Source)> = Vec::new();
        for path in site.into_iter().chain(own.map(|name| self.path.join(HOSTS).join(name))) {
            let (name, bytes) = crate::io::read(&path)?;
            sources.push((name.clone(), Source::parse_part(&name, &bytes)?));
        }
        let sources: Vec<(&str, &Source)> = sources.iter().map(|(name, source)| (&**name, source)).collect();
        let all = Source::stack_parts(&sources)?;
        Source::check_strictly(&sources, None)?;
        ensure!(
            self.may_wipe || own.is_some() || !all.config().install.wipe,
            "{SITE_CONFIG} sets install.wipe, so {WIPES}"
        );
        Ok(())
    }

    /// Refuses a file that could erase the disk of a machine that nobody has named. It looks at the open file, which
    /// is what will be sent even if a build replaces it meanwhile.
    fn check_boot_file(&self, name: &str, mut file: &File) -> Result<()> {
        if self.may_wipe || !wipe::is_boot_file(name) {
            return Ok(());
        }
        let about = file.metadata()?;
        let version = (about.dev(), about.ino(), about.len(), about.ctime(), about.ctime_nsec());
        let mut checked = self.checked.lock().unwrap_or_else(PoisonError::into_inner);
        if checked.get(name).is_none_or(|last| last.version != version) {
            let wipes = wipe::is_set_in(name, file).map_err(|cause| {
                anyhow!("cannot tell whether {name} sets install.wipe ({cause:#}); if it does, {WIPES}")
            })?;
            file.rewind()?;
            checked.insert(name.into(), Checked { version, wipes });
        }
        ensure!(!checked[name].wipes, "{name} sets install.wipe, so {WIPES}");
        Ok(())
    }
}

fn names(folder: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

/// A file on its way to a machine. When it is dropped, the journal hears how far it got.
pub struct Transfer {
    file: File,
    pub size: u64,
    position: u64,
    sent: u64,
    name: String,
    machine: String,
    site: Arc<Site>,
}

pub enum Refusal {
    Missing,
    /// It is there, and a host must not go on as if it were not.
    Unusable,
}

impl Transfer {
    /// A path may start with the machine's MAC address.
    pub fn open(site: &Arc<Site>, path: &str, from: IpAddr) -> Result<Self, Refusal> {
        let (Folder { path: top, .. }, path) = (&site.folder, path.trim_start_matches('/'));
        let (mac, name) = match path.split_once('/').and_then(|(first, rest)| Some((first.parse::<Mac>().ok()?, rest)))
        {
            Some((mac, rest)) => (Some(mac), rest),
            None => (None, path),
        };
        let machine = mac.map_or_else(|| from.to_canonical().to_string(), |mac| mac.to_string());
        let own = name
            .strip_prefix(HOSTS)
            .and_then(|rest| owner(rest.strip_prefix('/')?))
            .and_then(|mac| names(&top.join(HOSTS)).ok()?.into_iter().find(|name| owner(name) == Some(mac)));
        let path = match &own {
            Some(own) => top.join(HOSTS).join(own),
            None => site.folder.find(name).ok_or(Refusal::Missing)?,
        };
        let attempt = || -> Result<(File, u64)> {
            let file = File::open(&path)?;
            // The image may be built again, and configs edited, while the server runs.
            site.folder.check_boot_file(name, &file)?;
            if own.is_some() || name == SITE_CONFIG {
                site.folder.check(own.as_deref())?;
            }
            let size = file.metadata()?.len();
            Ok((file, size))
        };
        match attempt() {
            Ok((file, size)) => {
                Ok(Self { file, size, position: 0, sent: 0, name: name.into(), machine, site: site.clone() })
            }
            Err(_) if name == SITE_CONFIG && !path.exists() => Err(Refusal::Missing),
            Err(error) => {
                site.journal.note(&machine, &format!("cannot have {}: {error:#}", short(name)));
                Err(if path.exists() { Refusal::Unusable } else { Refusal::Missing })
            }
        }
    }

    pub fn skip_to(&mut self, offset: u64) -> io::Result<()> {
        self.file.seek(SeekFrom::Start(offset)).map(|position| self.position = position)
    }

    fn share(&self) -> u64 {
        (100 * self.position).checked_div(self.size).unwrap_or(100)
    }
}

fn short(name: &str) -> &str {
    match name.split('-').next() {
        Some("root") => "the root",
        Some("disk") => "the kernel for its disk",
        _ => name,
    }
}

impl Read for Transfer {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let (length, is_resumed) = (self.file.read(bytes)?, self.position > self.sent);
        let before = self.sent;
        (self.position, self.sent) = (self.position + length as u64, before + length as u64);
        if (before..self.sent).contains(&GLANCE) {
            let verb = if is_resumed { format!("goes on at {}% with", self.share()) } else { "fetches".into() };
            self.site.journal.note(&self.machine, &format!("{verb} {}", short(&self.name)));
        }
        Ok(length)
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        let is_whole = self.position == self.size;
        let verb = if is_whole { "has".into() } else { format!("stopped at {}% of", self.share()) };
        if is_whole || self.sent > GLANCE {
            self.site.journal.note(&self.machine, &format!("{verb} {}", short(&self.name)));
        }
    }
}
