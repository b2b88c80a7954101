//! From pinned inputs to Billet's artefacts. The builder mounts nothing, needs no root and never runs Cargo.

mod base;
mod elf;
mod initramfs;
pub mod inputs;
mod modules;
pub mod oci;
pub mod preload;
mod root;
mod tree;
mod uki;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use billet_api::config::Source;
use billet_api::release::Release;
use billet_disk::esp::Esp;
use billet_disk::layout::{IMAGE_SIZE, Part, Table};
use billet_disk::verity::Verity;
use data_encoding::HEXLOWER;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use self::base::Base;
use self::inputs::Inputs;

/// A site config to build in, already checked.
pub struct SiteConfig {
    pub bytes: Vec<u8>,
    pub source: Source,
}

/// Does the slow part of a build, and keeps it in the cache.
pub fn prepare(inputs: &mut Inputs) -> Result<()> {
    Base::get(inputs).map(drop)
}

/// Builds every artefact into `out`. Equal inputs give equal bytes.
pub fn build(
    inputs: &mut Inputs,
    agent: &[u8],
    config: Option<&SiteConfig>,
    images: &[preload::Archive],
    out: &Path,
) -> Result<()> {
    ensure!(elf::is_static(agent)?, "the agent must be a static program; build it for the musl target");
    fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    let (mut base, mut preloaded) = (Base::get(inputs)?, None);
    if !images.is_empty() {
        base.root.truncate(base.about.verity.data_size().try_into()?);
        preloaded = Some(preload::append(&mut base.root, images)?);
        base.about.verity = Verity::append(&mut base.root);
    }
    let release = Release {
        version: env!("CARGO_PKG_VERSION").into(),
        kubernetes: base.about.kubernetes.clone(),
        root_hash: base.about.verity.root_hash.clone(),
        root_blocks: base.about.verity.data_blocks,
        built: inputs.epoch(),
        preload: preloaded.as_ref().map(|(extent, _)| *extent),
    };
    if let Some(warning) = config.and_then(|config| release.skew(&config.source.config().cluster)) {
        eprintln!("warning: {warning}");
    }
    let initramfs = initramfs::finish(&base.boot_modules, agent, &release, config.map(|config| &config.bytes[..]))?;
    let uki = uki::build(&base.stub, &base.kernel, &initramfs)?;

    // A stale list must not vouch for a half-written set of files.
    let _ = fs::remove_file(out.join("SHA256SUMS"));
    let mut sums = vec![("billet.img", write_disk(&out.join("billet.img"), &base, &uki)?)];
    let mut files = json!({ "billet.img": { "sha256": sums[0].1, "size": IMAGE_SIZE } });
    for (name, bytes) in [("billet.efi", &uki[..]), ("root.erofs", &base.root), ("billet-agent", agent)] {
        write_file(&out.join(name), bytes, if name == "billet-agent" { 0o755 } else { 0o644 })?;
        let sum = sha256(bytes);
        files[name] = json!({ "sha256": sum, "size": bytes.len() });
        sums.push((name, sum));
    }
    let mut manifest = manifest(&release, &base, config, files);
    manifest["images"] = json!(preloaded.map(|(_, list)| list.images).unwrap_or_default());
    let manifest = format!("{manifest:#}\n");
    write_file(&out.join("manifest.json"), manifest.as_bytes(), 0o644)?;
    sums.push(("manifest.json", sha256(manifest.as_bytes())));
    let list: String = sums.iter().map(|(name, sum)| format!("{sum}  {name}\n")).collect();
    write_file(&out.join("SHA256SUMS"), list.as_bytes(), 0o644)
}

fn manifest(release: &Release, base: &Base, config: Option<&SiteConfig>, files: Value) -> Value {
    json!({
        "version": 1,
        "release": release,
        "kernel": base.about.kernel,
        "configSha256": config.map(|config| sha256(&config.bytes)),
        "files": files,
        "inputs": base.about.inputs,
    })
}

/// Writes the sparse disk image and returns its hash.
fn write_disk(path: &Path, base: &Base, uki: &[u8]) -> Result<String> {
    let root_space = Part::RootB.start() - Part::RootA.start();
    ensure!(base.root.len() as u64 <= root_space, "the root is larger than its partition of {root_space} bytes");
    let mut seed = Sha256::digest(uki);
    let mut derive = || {
        seed = Sha256::digest(seed);
        std::array::from_fn(|index| seed[index])
    };
    let mut sum = String::new();
    replace(path, 0o644, |disk| {
        disk.set_len(IMAGE_SIZE)?;
        Table::for_image(disk, &mut derive)?.write(disk)?;
        let [a, b, c, d, ..]: [u8; 16] = derive();
        let esp = Esp::format(disk, u32::from_le_bytes([a, b, c, d]))?;
        esp.write("EFI/BOOT/BOOTX64.EFI", &base.boot_loader)?;
        // No default entry: systemd-boot takes the highest number, unless that entry has used up its tries.
        esp.write("loader/loader.conf", b"timeout 0\neditor no\n")?;
        esp.write("EFI/Linux/billet-000001.efi", uki)?;
        esp.close()?;
        disk.write_all_at(&base.root, Part::RootA.start())?;
        sum = sha256_file(disk)?;
        Ok(())
    })?;
    Ok(sum)
}

/// Replaces a file whole or not at all.
fn replace(path: &Path, mode: u32, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let attempt = || -> Result<()> {
        let file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
        fill(file.as_file())?;
        file.as_file().set_permissions(fs::Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    attempt().with_context(|| format!("cannot write {}", path.display()))
}

fn write_file(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    replace(path, mode, |mut file| Ok(file.write_all(bytes)?))
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn sha256(bytes: &[u8]) -> String {
    HEXLOWER.encode(&Sha256::digest(bytes))
}

fn sha256_file(file: &File) -> std::io::Result<String> {
    let (mut hash, mut buffer, mut offset) = (Sha256::new(), vec![0; 1 << 18], 0);
    loop {
        match file.read_at(&mut buffer, offset)? {
            0 => return Ok(HEXLOWER.encode(&hash.finalize())),
            length => {
                hash.update(&buffer[..length]);
                offset += length as u64;
            }
        }
    }
}
