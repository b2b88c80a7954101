//! The initramfs: an archive of boot modules, then a compressed one with the agent and the built-in config.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use billet_api::release::{CONFIG_FILE, RELEASE_FILE, Release};
use cpio::NewcBuilder;

use crate::inputs::Unpacked;
use crate::modules::{Form, Kernel};
use crate::read_file;
use crate::tree::{self, Tree};

const FOLDER: u32 = 0o040_755;
const FILE: u32 = 0o100_644;
const PROGRAM: u32 = 0o100_755;
const LINK: u32 = 0o120_777;

/// A path, a mode, and the contents or the link's target.
type Entry = (String, u32, Vec<u8>);

pub fn modules(kernel: &Kernel, wanted: &[String], tools: &Unpacked, scratch: &Path) -> Result<Vec<u8>> {
    kernel.install(wanted, Form::Packed, tools, &Tree::create(scratch)?)?;
    let read_by_agent = |path: &String| {
        path.contains(".ko")
            || ["alias", "builtin", "dep", "softdep"].iter().any(|end| path.ends_with(&format!(".{end}")))
    };
    let paths = tree::files_below(scratch)?.into_iter().filter(read_by_agent);
    archive(&paths.map(|path| Ok((path.clone(), FILE, read_file(&scratch.join(path))?))).collect::<Result<Vec<_>>>()?)
}

pub fn finish(modules: &[u8], agent: &[u8], release: &Release, config: Option<&[u8]>) -> Result<Vec<u8>> {
    let mut entries: Vec<Entry> = vec![
        ("init".into(), PROGRAM, agent.into()),
        ("sbin/modprobe".into(), LINK, "/init".into()),
        (RELEASE_FILE.into(), FILE, serde_json::to_vec(release)?),
    ];
    entries.extend(config.map(|config| (CONFIG_FILE.into(), FILE, config.into())));
    Ok([modules, &zstd::encode_all(&archive(&entries)?[..], 9)?].concat())
}

fn archive(entries: &[Entry]) -> Result<Vec<u8>> {
    let above = entries.iter().flat_map(|(path, ..)| path.match_indices('/').map(|(end, _)| &path[..end]));
    let folders = above.collect::<BTreeSet<&str>>().into_iter().map(|path| (path, FOLDER, &[][..]));
    let files = entries.iter().map(|(path, mode, bytes)| (path.as_str(), *mode, &bytes[..]));
    let mut out = Vec::new();
    for (inode, (path, mode, bytes)) in (1..).zip(folders.chain(files)) {
        let mut writer = NewcBuilder::new(path).ino(inode).mode(mode).write(out, bytes.len().try_into()?);
        writer.write_all(bytes)?;
        out = writer.finish()?;
    }
    Ok(cpio::newc::trailer(out)?)
}
