//! Whether a file that every machine boots sets `install.wipe`. The answer comes from the file itself: the folder may
//! have been copied away from its manifest, or be older than it.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use billet_api::arch::Arch;
use billet_api::config::{Source, parse_toml};
use billet_api::input;
use billet_api::net::netboot::Files;
use billet_api::release::CONFIG_FILE;
use object::read::pe::PeFile64;
use object::{Object, ObjectSection};

/// Whether a file can carry settings, and is not a config itself.
pub fn is_boot_file(name: &str) -> bool {
    Arch::ALL.map(Files::of).iter().any(|files| [files.uki, files.initramfs, files.script].contains(&name))
}

pub fn is_set_in(name: &str, bytes: &[u8]) -> Result<bool> {
    match name.rsplit('.').next() {
        Some("efi") => {
            let image = PeFile64::parse(bytes)?;
            let section = |name: &str| -> Result<&[u8]> {
                Ok(image.section_by_name(name).with_context(|| format!("it has no {name}"))?.data()?)
            };
            Ok(in_initramfs(section(".initrd")?)? || in_arguments(section(".cmdline")?)?)
        }
        Some("img") => in_initramfs(bytes),
        _ => in_arguments(bytes),
    }
}

/// Each word is read by itself, since a script has others that only iPXE can make sense of.
fn in_arguments(bytes: &[u8]) -> Result<bool> {
    let text = String::from_utf8_lossy(bytes);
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
fn in_initramfs(bytes: &[u8]) -> Result<bool> {
    let Some(config) = built_in_config(bytes)? else { return Ok(false) };
    let config = parse_toml(CONFIG_FILE, &input::decode(CONFIG_FILE, &config)?)?;
    let wipe = config.get("install").and_then(|install| install.get("wipe"));
    Ok(wipe.is_some_and(|wipe| wipe.as_bool() != Some(false)))
}

/// An initramfs is a series of cpio archives, plain or compressed, in which a later file replaces an earlier one.
fn built_in_config(mut rest: &[u8]) -> Result<Option<Vec<u8>>> {
    const ZSTD: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];

    let mut config = None;
    while let Some(start) = rest.iter().position(|byte| *byte != 0) {
        rest = &rest[start..];
        if rest.starts_with(&ZSTD) {
            let mut decoder = zstd::Decoder::with_buffer(rest)?.single_frame();
            let mut plain = Vec::new();
            decoder.read_to_end(&mut plain)?;
            rest = decoder.finish();
            config = built_in_config(&plain)?.or(config);
        } else {
            ensure!(rest.starts_with(b"07070"), "a part of its initramfs is neither cpio nor zstd");
            let mut file = cpio::NewcReader::new(rest)?;
            if file.entry().name().trim_start_matches(['.', '/']) == CONFIG_FILE {
                file.read_to_end(config.insert(Vec::new()))?;
            }
            rest = file.finish()?;
        }
    }
    Ok(config)
}
