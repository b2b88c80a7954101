//! In the place of the firmware and systemd-boot: chooses an entry on the ESP, counts its try, and opens its kernel image.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use billet_api::release::{CONFIG_FILE, RELEASE_FILE, Release};
use billet_disk::entries::{self, Entry};
use billet_disk::esp::Esp;
use object::{Object, ObjectSection};

const CPIO_MAGIC: &[u8] = b"070701";

type Files = BTreeMap<String, Vec<u8>>;

/// What a container takes from a kernel image.
pub struct KernelImage {
    pub entry: Entry,
    pub command_line: String,
    pub release: Release,
    pub agent: Vec<u8>,
    pub built_in_config: Option<Vec<u8>>,
}

pub fn load(disk: &Path) -> Result<KernelImage> {
    let disk = File::options().read(true).write(true).open(disk)?;
    let esp = Esp::open(&disk)?;
    let entry = entries::next(&esp.entries()?).context("the ESP has no boot entry")?.clone();
    if let (Some(left @ 1..), Some((id, _))) = (entry.tries_left, entry.name.split_once('+')) {
        let counted = format!("{id}+{}-{}.conf", left - 1, entries::TRIES - left + 1);
        esp.rename(entries::FOLDER, &entry.name, &counted)?;
    }
    let bytes = esp.read(&entry.side.image())?;
    let uki = object::read::pe::PeFile64::parse(&bytes[..])?;
    let section = |name: &str| anyhow::Ok(uki.section_by_name(name).context("a section is missing")?.data()?);
    let mut files = Files::new();
    unpack(section(".initrd")?, &mut files)?;
    Ok(KernelImage {
        entry,
        command_line: str::from_utf8(section(".cmdline")?)?.into(),
        release: serde_json::from_slice(files.get(RELEASE_FILE).context("the initramfs names no release")?)?,
        agent: files.remove("init").context("the initramfs has no agent")?,
        built_in_config: files.remove(CONFIG_FILE),
    })
}

/// An initramfs is a row of cpio archives, some of them compressed, with zeros between them.
fn unpack(mut rest: &[u8], files: &mut Files) -> Result<()> {
    while let Some(start) = rest.iter().position(|byte| *byte != 0) {
        rest = &rest[start..];
        let mut contents = Vec::new();
        if rest.starts_with(CPIO_MAGIC) {
            let mut file = cpio::NewcReader::new(rest)?;
            file.read_to_end(&mut contents)?;
            files.insert(file.entry().name().into(), contents);
            rest = file.finish()?;
        } else {
            let mut frame = zstd::Decoder::with_buffer(rest)?.single_frame();
            frame.read_to_end(&mut contents)?;
            rest = frame.finish();
            unpack(&contents, files)?;
        }
    }
    Ok(())
}
