//! The slow part of an image, which neither the agent nor the site config affects. It is built once and cached.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use billet_api::net::netboot::Files;
use billet_api::release::NO_KUBERNETES;
use billet_disk::verity::Verity;
use serde::{Deserialize, Serialize};

use crate::firmware::Firmware;
use crate::inputs::{Inputs, Pin};
use crate::modules::{self, Kernel};
use crate::root::{self, Hardware, Recipe};
use crate::tree::{self, Tree};
use crate::{cache, initramfs, read_file, sha256, write_file};

/// The code that decides what a base holds. A change to it must miss the cache, as a change of input does.
const RECIPE: [&str; 9] = [
    root::RECIPE,
    include_str!("base.rs"),
    include_str!("elf.rs"),
    include_str!("firmware.rs"),
    include_str!("initramfs.rs"),
    include_str!("modules.rs"),
    include_str!("oci.rs"),
    include_str!("root.rs"),
    include_str!("tree.rs"),
];
const FILES: [&str; 8] = [
    "root.erofs",
    "vmlinuz",
    "boot-modules.cpio",
    "net-modules.cpio",
    "stub.efi",
    "boot-loader.efi",
    "ipxe.efi",
    "ipxe.kpxe",
];

pub struct Base {
    pub about: About,
    /// The erofs image with its verity tree.
    pub root: Vec<u8>,
    pub kernel: Vec<u8>,
    pub drivers: initramfs::Drivers,
    pub stub: Vec<u8>,
    pub boot_loader: Vec<u8>,
    /// For UEFI, and for a BIOS if the architecture has one.
    pub ipxe: [Vec<u8>; 2],
}

#[derive(Serialize, Deserialize)]
pub struct About {
    pub verity: Verity,
    pub kernel: String,
    pub kubernetes: String,
    pub inputs: BTreeMap<String, Pin>,
    /// Those of which the image has a part. The others only serve the builder.
    pub shipped: BTreeSet<String>,
    pub hardware: Hardware,
    /// Every file in the root.
    pub paths: Vec<String>,
    /// Those that can be run.
    pub executables: Vec<String>,
    /// The names of its modules, and of those that are built into the kernel.
    pub modules: BTreeSet<String>,
    sums: [String; 8],
}

/// Those of these inputs, and of the tools that build with them.
fn pins(inputs: &mut Inputs, names: &[String]) -> Result<BTreeMap<String, Pin>> {
    let mut all = BTreeMap::new();
    for name in root::TOOLS {
        all.insert(name.into(), inputs.own().pin(name)?.clone());
    }
    for name in names {
        all.insert(name.clone(), inputs.pin(name)?.clone());
    }
    Ok(all)
}

impl Base {
    /// `unused` are the paths of programs to leave out.
    pub fn get(inputs: &mut Inputs, hardware: Hardware, unused: &[&str]) -> Result<Self> {
        let recipe = Recipe::of(inputs, hardware)?.without(unused);
        let names = recipe.inputs(inputs);
        let folder = |inputs: &mut Inputs| -> Result<_> {
            let sums: Vec<String> = pins(inputs, &names)?.into_values().map(|pin| pin.sha256).collect();
            let (version, epoch) = (env!("CARGO_PKG_VERSION"), inputs.epoch());
            let key = format!("{version} {epoch} {hardware:?} {unused:?} {} {}", sums.concat(), RECIPE.concat());
            Ok(inputs.cache().join("bases").join(sha256(key.as_bytes())))
        };
        if let Some(base) = Self::load(&folder(inputs)?) {
            return Ok(base);
        }
        // Fetching may put a successor in the place of a pin, and so change the key.
        names.iter().try_for_each(|name| inputs.fetch(name).map(drop))?;
        root::TOOLS.iter().try_for_each(|name| inputs.own().fetch(name).map(drop))?;
        let folder = folder(inputs)?;
        if let Some(base) = Self::load(&folder) {
            return Ok(base);
        }
        let base = Self::build(inputs, &recipe, &names, hardware)?;
        base.store(&folder).context("cannot add to the cache")?;
        Ok(base)
    }

    fn build(inputs: &mut Inputs, recipe: &Recipe, names: &[String], hardware: Hardware) -> Result<Self> {
        billet_files::note!("Unpacking {} inputs", names.len());
        let scratch = crate::scratch_in(inputs.cache())?;
        let unpacked = inputs.unpack_into(names, &scratch.path().join("inputs"))?;
        let (kernel, tools) = (Kernel::open(&unpacked)?, inputs.own_tools(&root::TOOLS)?);
        let firmware = Firmware::of(
            inputs.named("firmware").iter().map(|name| unpacked.path(name)),
            &recipe.modules.without_firmware,
        );
        let drivers =
            initramfs::Drivers::gather(&kernel, recipe.modules.lists(&[]), &firmware, &tools, scratch.path())?;
        let tree = Tree::create(&scratch.path().join("root"))?;
        root::fill(recipe, &kernel, &firmware, &unpacked, &tools, &tree)?;
        billet_files::note!("Compressing the root file system; later builds reuse it");
        let mut root = root::compress(&tree, &tools, inputs.epoch(), root::LEVEL)?;
        let verity = Verity::append(&mut root);
        let (boot_loader, stub) = root::systemd_boot(&unpacked)?;
        let mut ipxe: [Vec<u8>; 2] = Default::default();
        for (bytes, name) in ipxe.iter_mut().zip(Files::of(inputs.arch()).ipxe) {
            *bytes = read_file(&unpacked.path("ipxe").join("usr/lib/ipxe").join(name))?;
        }
        let paths = tree::files_below(tree.path())?;
        let taken_from = names.iter().filter(|name| unpacked.has_any(name, &paths)).cloned();
        let mut base = Self {
            about: About {
                verity,
                kernel: kernel.release.clone(),
                kubernetes: inputs.pin("kubernetes-node").map_or(NO_KUBERNETES.into(), |pin| pin.version.clone()),
                inputs: pins(inputs, names)?,
                shipped: recipe.shipped().into_iter().chain(taken_from).collect(),
                hardware,
                executables: tree.executables()?,
                modules: modules::among(&paths).chain(kernel.built_in.iter().cloned()).collect(),
                paths,
                sums: Default::default(),
            },
            root,
            kernel: read_file(&kernel.image)?,
            drivers,
            stub,
            boot_loader,
            ipxe,
        };
        base.about.sums = base.contents().map(sha256);
        Ok(base)
    }

    fn contents(&self) -> [&[u8]; 8] {
        let Self { root, kernel, drivers, stub, boot_loader, ipxe: [ipxe_uefi, ipxe_bios], .. } = self;
        [root, kernel, &drivers.disk, &drivers.network, stub, boot_loader, ipxe_uefi, ipxe_bios]
    }

    /// The cached base, unless any of it is missing or damaged.
    fn load(folder: &Path) -> Option<Self> {
        let about: About = cache::read_note(&folder.join("about.json"))?;
        let [root, kernel, disk, network, stub, boot_loader, ipxe_uefi, ipxe_bios] =
            FILES.map(|name| fs::read(folder.join(name)).unwrap_or_default());
        let drivers = initramfs::Drivers { disk, network };
        let base = Self { about, root, kernel, drivers, stub, boot_loader, ipxe: [ipxe_uefi, ipxe_bios] };
        (base.contents().map(sha256) == base.about.sums).then_some(base)
    }

    fn store(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        for (name, bytes) in FILES.iter().zip(self.contents()) {
            write_file(&folder.join(name), bytes, 0o644)?;
        }
        cache::write_note(&folder.join("about.json"), &self.about)
    }
}
