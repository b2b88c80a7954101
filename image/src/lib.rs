//! From pinned inputs to Billet's artefacts. The builder mounts nothing, needs no root and never runs Cargo.

mod artefacts;
mod base;
mod cache;
pub mod catalog;
pub mod container;
mod control_plane;
pub mod elf;
mod extras;
mod firmware;
mod initramfs;
pub mod inputs;
mod iso;
pub mod keys;
mod microcode;
mod modules;
pub mod oci;
pub mod preload;
pub mod publish;
mod root;
mod sbom;
mod signer;
pub mod signing;
mod tree;
mod uki;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use billet_api::arch::Arch;
use billet_api::config::Source;
use billet_api::release::{Extent, Release};
use billet_api::version::Version;
use billet_disk::verity::Verity;
use billet_files::{Draft, Scratch, note};
use data_encoding::HEXLOWER;
use serde_json::json;
use sha2::{Digest, Sha256};

pub use self::artefacts::Format;
use self::artefacts::{Out, Parts};
use self::base::Base;
use self::catalog::Needs;
use self::inputs::Inputs;
pub use self::root::Hardware;

/// A site config to build in, already checked.
pub struct SiteConfig {
    pub bytes: Vec<u8>,
    pub source: Source,
    /// What the paths of its files are relative to.
    pub folder: PathBuf,
}

/// What to build.
pub struct BuildRequest<'a> {
    pub agent: &'a [u8],
    /// The operator's version for the image.
    pub name: Option<&'a Version>,
    pub config: Option<&'a SiteConfig>,
    pub images: &'a [preload::Archive],
    pub formats: &'a [Format],
    pub hardware: Hardware,
    /// For [`Hardware::Chosen`].
    pub needs: Option<&'a Needs>,
    /// For a control-plane image: the `billet` that it runs.
    pub control_plane: Option<&'a Path>,
}

impl BuildRequest<'_> {
    /// Only an image for certain hosts goes by its config in this. Any other may be given another config later.
    fn unused_programs(&self) -> &'static [&'static str] {
        let has_own_proxy = self.config.is_some_and(|site| !site.source.config().cluster.runs_kube_proxy());
        if self.hardware == Hardware::Chosen && has_own_proxy { &["usr/bin/kube-proxy"] } else { &[] }
    }
}

/// Compresses the root file system into the cache, which needs no agent.
pub fn prepare_root(inputs: &mut Inputs, hardware: Hardware) -> Result<()> {
    Base::get(inputs, hardware, &[]).map(drop)
}

/// Does the slow part of a build, and fetches all that the rest needs.
pub fn prepare(inputs: &mut Inputs, request: &BuildRequest<'_>) -> Result<()> {
    let mut base = Base::get(inputs, request.hardware, request.unused_programs())?;
    extras::build(inputs, &mut base, request.config, &[], request.needs)?;
    add_microcode(inputs, &mut base, request.needs)?;
    request.control_plane.map(|_| control_plane::tools(inputs)).transpose()?;
    sbom::prepare(inputs, &base.about.shipped)?;
    keys::tools(inputs)?;
    iso::tools(inputs).map(drop)
}

/// Builds the artefacts into `out`. Equal inputs give equal bytes.
pub fn build(inputs: &mut Inputs, request: &BuildRequest<'_>, out: &Path) -> Result<()> {
    let BuildRequest { agent, name, config, images, formats, hardware, needs, control_plane } = *request;
    elf::check_machine(agent, inputs.arch()).context("the agent")?;
    ensure!(elf::is_static(agent)?, "the agent must be a static program; build it for the musl target");
    let mut base = Base::get(inputs, hardware, request.unused_programs())?;
    let (mut programs, mut built) = (Vec::new(), Vec::new());
    if let Some(billet) = control_plane {
        control_plane::Additions { programs, images: built } = control_plane::gather(inputs, billet)?;
        for name in control_plane::inputs() {
            base.about.inputs.insert(name.into(), inputs.pin(name)?.clone());
            base.about.shipped.insert(name.into());
        }
    }
    let additions = extras::build(inputs, &mut base, config, &programs, needs)?;
    let microcode = add_microcode(inputs, &mut base, needs)?;
    let (mut extension, mut preloaded) = (None, None);
    // Both lie behind the root's file system, under the same verity tree, so nothing is compressed again.
    if additions.is_some() || !images.is_empty() {
        base.root.truncate(base.about.verity.data_size().try_into()?);
        if let Some(bytes) = additions {
            extension = Some(Extent { offset: base.root.len() as u64, size: bytes.len() as u64 });
            base.root.extend(bytes);
        }
        preloaded = (images.len() + built.len() > 0)
            .then(|| preload::append(&mut base.root, inputs.arch(), images, &built))
            .transpose()?;
        base.about.verity = Verity::append(&mut base.root);
    }
    let release = Release {
        version: env!("CARGO_PKG_VERSION").into(),
        name: name.cloned(),
        kubernetes: base.about.kubernetes.clone(),
        architecture: inputs.arch(),
        root_hash: base.about.verity.root_hash.clone(),
        root_blocks: base.about.verity.data_blocks,
        built: inputs.epoch(),
        preload: preloaded.as_ref().map(|(extent, _)| *extent),
        extension,
        control_plane: control_plane.is_some(),
    };
    let settings = config.map(|config| config.source.config().clone()).unwrap_or_default();
    if let Some(warning) = release.skew(&settings.cluster) {
        note!("warning: {warning}");
    }
    let level = if hardware == Hardware::Chosen { root::LEVEL } else { initramfs::QUICK };
    let common = initramfs::agent(agent, level, &release, config.map(|config| &config.bytes[..]))?;
    let parts = Parts::new(&base, inputs.arch(), &microcode, &common, &settings.image.kernel_arguments)?;

    let (billet, images) = (control_plane.map(read_file).transpose()?, preloaded.map(|(_, list)| list.images));
    let images = &images.unwrap_or_default();
    let own = billet.iter().map(|billet| ("billet", &billet[..])).chain([("billet-agent", agent)]);
    let contents =
        sbom::Contents { release: &release, inputs: &base.about.shipped, programs: &Vec::from_iter(own), images };
    let sbom = sbom::write(inputs, &contents)?;

    let mut out = Out::open(out, inputs.arch())?;
    parts.write(formats, inputs, &mut out)?;
    out.file("billet-agent", agent, 0o755)?;
    out.file(sbom::FILE, sbom.as_bytes(), 0o644)?;
    out.close(json!({
        "version": 1,
        "release": release,
        "kernel": base.about.kernel,
        "configSha256": config.map(|config| sha256(&config.bytes)),
        "wipesDisks": settings.install.wipe,
        "inputs": base.about.inputs,
        "images": images,
        "drivers": hardware,
        "modules": base.about.modules,
        "executables": base.about.executables,
    }))
}

/// Returns its part of the initramfs, and notes the inputs. Neither a guest nor an Arm processor loads any.
fn add_microcode(inputs: &mut Inputs, base: &mut Base, needs: Option<&Needs>) -> Result<Vec<u8>> {
    if base.about.hardware == Hardware::Virtual || inputs.arch() != Arch::Amd64 {
        return Ok(Vec::new());
    }
    let names = microcode::INPUTS.map(String::from);
    let files = microcode::files(&inputs.tools(&names)?, needs.map(|needs| &needs.processors))?;
    for name in names.into_iter().filter(|_| !files.is_empty()) {
        base.about.inputs.insert(name.clone(), inputs.pin(&name)?.clone());
        base.about.shipped.insert(name);
    }
    initramfs::early(files)
}

/// Replaces a file whole or not at all.
fn replace(path: &Path, mode: u32, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let attempt = || -> Result<()> {
        let draft = Draft::beside(path)?;
        fill(draft.file())?;
        Ok(draft.replace(mode)?)
    };
    attempt().with_context(|| format!("cannot write {}", path.display()))
}

fn write_file(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    replace(path, mode, |mut file| Ok(file.write_all(bytes)?))
}

/// A temporary folder, which is removed after Ctrl-C too.
fn scratch_in(folder: &Path) -> Result<Scratch> {
    Scratch::inside(folder).with_context(|| format!("cannot write in {}", folder.display()))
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
