//! The initramfs: archives of microcode and of modules, then compressed ones with firmware, the agent and the config.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use billet_api::release::{CONFIG_FILE, MEDIUM_FILE, Medium, RELEASE_FILE, Release};
use cpio::NewcBuilder;

use crate::firmware::{self, Firmware};
use crate::inputs::Unpacked;
use crate::modules::{Form, Kernel};
use crate::read_file;
use crate::tree::{self, Tree};

/// The level of zstd at which the agent takes no noticeable time.
pub const QUICK: u8 = 9;
const FOLDER: u32 = 0o040_755;
const FILE: u32 = 0o100_644;
const PROGRAM: u32 = 0o100_755;
const LINK: u32 = 0o120_777;

/// A path, a mode, and the contents or the link's target.
type Entry = (String, u32, Vec<u8>);

/// Archives of modules and their firmware.
pub struct Drivers {
    pub disk: Vec<u8>,
    /// With those for NICs too.
    pub network: Vec<u8>,
}

impl Drivers {
    pub fn gather(
        kernel: &Kernel,
        [disk, network, _]: [Vec<String>; 3],
        firmware: &Firmware,
        tools: &Unpacked,
        scratch: &Path,
    ) -> Result<Self> {
        let pack = |name: &str, wanted: &[String]| -> Result<Vec<u8>> {
            let tree = Tree::create(&scratch.join(name))?;
            kernel.install(wanted, Form::Packed, firmware, tools, &tree)?;
            let mut entries: [Vec<Entry>; 2] = Default::default();
            for path in tree::files_below(tree.path())? {
                let is_index =
                    ["alias", "builtin", "dep", "softdep"].iter().any(|end| path.ends_with(&format!(".{end}")));
                let is_firmware = path.starts_with(firmware::FOLDER);
                if is_firmware || is_index || path.contains(".ko") {
                    entries[usize::from(is_firmware)].push((path.clone(), FILE, read_file(&tree.path().join(path))?));
                }
            }
            let [modules, mut files] = entries;
            // The kernel looks for firmware below /lib.
            files.push(("lib".into(), LINK, "usr/lib".into()));
            Ok([archive(&modules)?, compressed(&files)?].concat())
        };
        Ok(Self { disk: pack("disk", &disk)?, network: pack("network", &network)? })
    }
}

/// The part that follows the drivers. The agent is compressed by itself, so that an update can reuse it.
/// `level` is zstd's.
pub fn agent(agent: &[u8], level: u8, release: &Release, config: Option<&[u8]>) -> Result<Vec<u8>> {
    let program = [("init".into(), PROGRAM, agent.into()), ("sbin/modprobe".into(), LINK, "/init".into())];
    let mut files = vec![(RELEASE_FILE.into(), serde_json::to_vec(release)?)];
    files.extend(config.map(|config| (CONFIG_FILE.into(), config.into())));
    Ok([zstd::encode_all(&archive(&program)?[..], level.into())?, notes(files)?].concat())
}

/// The last part, for a host that has no root on a disk.
pub fn medium(medium: &Medium) -> Result<Vec<u8>> {
    notes(vec![(MEDIUM_FILE.into(), serde_json::to_vec(medium)?)])
}

/// A part with these files, which replace any of the same path in earlier parts.
pub fn notes(files: Vec<(String, Vec<u8>)>) -> Result<Vec<u8>> {
    compressed(&files.into_iter().map(|(path, bytes)| (path, FILE, bytes)).collect::<Vec<Entry>>())
}

/// The first part. The kernel reads it before it can unpack anything.
pub fn early(files: Vec<(String, Vec<u8>)>) -> Result<Vec<u8>> {
    if files.is_empty() {
        return Ok(Vec::new());
    }
    archive(&files.into_iter().map(|(path, bytes)| (path, FILE, bytes)).collect::<Vec<Entry>>())
}

fn compressed(entries: &[Entry]) -> Result<Vec<u8>> {
    Ok(zstd::encode_all(&archive(entries)?[..], QUICK.into())?)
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
