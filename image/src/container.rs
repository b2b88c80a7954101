//! Container images of single programs, with the pinned libraries that they need and nothing else.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::inputs::{Inputs, Unpacked, library_folder, loader};
use crate::oci::{Entry, Image};

/// `files` are paths in the image with their sources, and `links` are paths with their targets.
pub fn bundle(
    tools: &Unpacked,
    files: &[(String, PathBuf)],
    links: &[(&str, &str)],
    entrypoint: &[&str],
    user: &str,
) -> Result<Image> {
    let (folder, (place, name)) = (library_folder(tools.arch), loader(tools.arch));
    // A program may need the loader though it names no library.
    let loader = format!("{folder}/{name}");
    let mut contents = BTreeMap::from([(loader.clone(), crate::read_file(&tools.path("libc").join(loader))?)]);
    for (path, source) in files {
        let libraries = tools.libraries_of(source)?.into_iter().map(|(name, from)| (format!("{folder}/{name}"), from));
        for (path, source) in libraries.chain([(path.clone(), source.clone())]) {
            contents.insert(path, std::fs::read(&source).with_context(|| source.display().to_string())?);
        }
    }
    let (loader, target) = (format!("{place}/{name}"), format!("/{folder}/{name}"));
    let mut entries: BTreeMap<&str, Entry> =
        contents.iter().map(|(path, bytes)| (&**path, Entry::Program(bytes))).collect();
    entries.extend(links.iter().chain(&[(&*loader, &*target)]).map(|(path, target)| (*path, Entry::Link(target))));
    let folders: Vec<&str> =
        entries.keys().flat_map(|path| path.match_indices('/').map(|(at, _)| &path[..at])).collect();
    entries.extend(folders.into_iter().map(|folder| (folder, Entry::Folder)));
    Image::for_arch(tools.arch, &entries.into_iter().collect::<Vec<(&str, Entry)>>(), entrypoint, user)
}

pub(crate) fn check_billet(tools: &Unpacked, billet: &Path) -> Result<()> {
    tools.check(&crate::read_file(billet)?).with_context(|| format!("the image cannot run {}", billet.display()))
}

/// An OCI archive whose entry point is `billet`, as an unprivileged user.
pub fn server(inputs: &mut Inputs, billet: &Path, name: &str) -> Result<Vec<u8>> {
    let tools = inputs.tools(&["libc".into(), "gcc-runtime".into()])?;
    check_billet(&tools, billet)?;
    let image = bundle(&tools, &[("bin/billet".into(), billet.into())], &[], &["/bin/billet"], "65532:65532")?;
    let mut archive = tar::Builder::new(Vec::new());
    for (path, mut bytes) in image.layout() {
        if path == "index.json" {
            let mut index: Value = serde_json::from_slice(&bytes)?;
            index["manifests"][0]["annotations"] = json!({ "org.opencontainers.image.ref.name": name });
            bytes = index.to_string().into();
        }
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(bytes.len() as u64);
        archive.append_data(&mut header, path, &bytes[..])?;
    }
    Ok(archive.into_inner()?)
}
