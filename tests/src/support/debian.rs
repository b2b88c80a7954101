//! Container images of Debian's programs.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use billet_image::elf;
use billet_image::oci::{Entry, Image};
use billet_qemu::network::DOMAIN;

use super::{Kit, registry};

const LOADER: &str = "usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2";
const USERS: &[u8] = b"root:x:0:0::/:/bin/sh\nceph:x:167:167::/:/bin/sh\npostgres:x:999:999::/:/bin/sh\n";
const GROUPS: &[u8] = b"root:x:0:\nceph:x:167:\npostgres:x:999:\n";

pub struct Recipe {
    pub name: &'static str,
    /// The libraries that they depend on come by themselves.
    pub packages: &'static [&'static str],
    /// The files and folders to take.
    pub paths: &'static [&'static str],
}

fn gather(top: &Path, folder: &Path, files: &mut BTreeMap<String, PathBuf>) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let (path, kind) = entry.and_then(|entry| Ok((entry.path(), entry.file_type()?)))?;
        if kind.is_dir() {
            gather(top, &path, files)?;
        } else if path.canonicalize().is_ok_and(|real| real.is_file() && real.starts_with(top)) {
            files.insert(path.strip_prefix(top)?.to_string_lossy().into(), path);
        }
    }
    Ok(())
}

impl Recipe {
    /// Puts the image in the registry, with the libraries that its files need and with BusyBox, and returns its name.
    pub fn push(&self, kit: &Kit) -> Result<String> {
        let mut all = BTreeMap::new();
        for input in fs::read_dir(kit.packages(self.packages)?.path(""))? {
            let top = input?.path().canonicalize()?;
            if top.is_dir() {
                gather(&top, &top, &mut all)?;
            }
        }
        let is_wanted =
            |path: &&String| *path == LOADER || self.paths.iter().any(|start| Path::new(path).starts_with(start));
        let mut pending: Vec<&String> = all.keys().filter(is_wanted).collect();
        let mut contents = BTreeMap::<&str, Vec<u8>>::new();
        while let Some(path) = pending.pop() {
            if contents.contains_key(path.as_str()) {
                continue;
            }
            let bytes = fs::read(&all[path])?;
            for library in if elf::is_elf(&bytes) { elf::needed(&bytes)? } else { Vec::new() } {
                let found = all.keys().find(|other| other.ends_with(&format!("/{library}")));
                pending.push(found.with_context(|| format!("no package has {library}, which {path} needs"))?);
            }
            contents.insert(path, bytes);
        }
        contents.insert("bin/busybox", fs::read(kit.tools.program("busybox", "busybox")?)?);
        contents.extend([("etc/passwd", USERS.into()), ("etc/group", GROUPS.into())]);

        let mut entries: BTreeMap<&str, Entry> =
            contents.iter().map(|(path, bytes)| (*path, Entry::Program(bytes))).collect();
        let loader = format!("/{LOADER}");
        entries.extend([("bin/sh", Entry::Link("busybox")), ("lib64/ld-linux-x86-64.so.2", Entry::Link(&loader))]);
        let folders: Vec<&str> =
            entries.keys().flat_map(|path| path.match_indices('/').map(|(at, _)| &path[..at])).collect();
        entries.extend(folders.into_iter().chain(["tmp"]).map(|folder| (folder, Entry::Folder)));
        let image = Image::new(&entries.into_iter().collect::<Vec<(&str, Entry)>>(), &["/bin/sh", "-c"], "0:0")?;
        registry::push(self.name, "1", &image)?;
        Ok(format!("{DOMAIN}/{}:1", self.name))
    }
}
