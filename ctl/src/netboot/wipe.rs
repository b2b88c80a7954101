//! Whether a file that every machine boots sets `install.wipe`. The answer comes from the file itself: the folder may
//! have been copied away from its manifest, or be older than it.

use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};

use anyhow::{Context, Result, bail, ensure};
use billet_api::arch::Arch;
use billet_api::config::{Source, parse_toml};
use billet_api::input;
use billet_api::net::netboot::Files;
use billet_api::release::CONFIG_FILE;
use object::read::pe::PeFile64;
use object::{Object, ObjectSection, ReadCache};

/// Whether a file can carry settings, and is not a config itself.
pub fn is_boot_file(name: &str) -> bool {
    Arch::ALL.map(Files::of).iter().any(|files| [files.uki, files.initramfs, files.script].contains(&name))
}

/// It holds little of the file at a time, because one with firmware is tens of megabytes.
pub fn is_set_in(name: &str, mut file: impl Read + Seek) -> Result<bool> {
    match name.rsplit('.').next() {
        Some("efi") => {
            let cache = ReadCache::new(&mut file);
            let image = PeFile64::parse(&cache)?;
            let section = |name: &str| image.section_by_name(name).with_context(|| format!("it has no {name}"));
            let arguments = section(".cmdline")?.data()?.to_vec();
            let (start, size) = section(".initrd")?.file_range().context("its .initrd is empty")?;
            ensure!(start + size <= file.seek(SeekFrom::End(0))?, "it is cut short");
            file.seek(SeekFrom::Start(start))?;
            Ok(in_initramfs(file.take(size))? || in_arguments(&arguments[..])?)
        }
        Some("img") => in_initramfs(file),
        _ => in_arguments(file),
    }
}

/// Each word is read by itself, since a script has others that only iPXE can make sense of.
fn in_arguments(mut file: impl Read) -> Result<bool> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let words = lines.flat_map(|line| line.split(|c: char| c.is_whitespace() || c == '\0'));
    for word in words.filter(|word| word.contains("billet.install") && word.contains("wipe")) {
        if Source::from_kernel_arguments(word)?.config().install.wipe {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Only this one key is read, so that an image of another release can be served.
fn in_initramfs(file: impl Read) -> Result<bool> {
    let Some(config) = built_in_config(&mut BufReader::new(file))? else { return Ok(false) };
    let config = parse_toml(CONFIG_FILE, &input::decode(CONFIG_FILE, &config)?)?;
    let wipe = config.get("install").and_then(|install| install.get("wipe"));
    Ok(wipe.is_some_and(|wipe| wipe.as_bool() != Some(false)))
}

/// An initramfs is a series of cpio archives, plain or compressed, in which a later file replaces an earlier one.
fn built_in_config(rest: &mut dyn BufRead) -> Result<Option<Vec<u8>>> {
    // The first byte of each one's magic number. Its reader checks the others.
    const ZSTD: u8 = 0x28;
    const CPIO: u8 = b'0';

    let mut config = None;
    loop {
        match rest.fill_buf()?.first().copied() {
            None => return Ok(config),
            Some(0) => rest.consume(1),
            Some(ZSTD) => {
                let plain = zstd::Decoder::with_buffer(&mut *rest)?.single_frame();
                config = built_in_config(&mut BufReader::new(plain))?.or(config);
            }
            Some(CPIO) => {
                let mut file = cpio::NewcReader::new(&mut *rest)?;
                if file.entry().name().trim_start_matches(['.', '/']) == CONFIG_FILE {
                    file.read_to_end(config.insert(Vec::new()))?;
                }
                file.finish()?;
            }
            Some(_) => bail!("a part of its initramfs is neither cpio nor zstd"),
        }
    }
}
