//! The root file system: the files that `root.toml` lists and the libraries that they need, as erofs.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use billet_api::arch::Arch;
use billet_api::release::{BOOT_LOADER, PAUSE_LAYOUT};
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::firmware::Firmware;
use crate::inputs::{Inputs, Unpacked, library_folder, loader};
use crate::modules::{Form, Kernel};
use crate::tree::{self, Tree};
use crate::{elf, oci, read_file};

pub const RECIPE: &str = include_str!("../root.toml");

const RUNC: &str = "usr/bin/runc";

/// The inputs of the programs that build a root.
pub const TOOLS: [&str; 2] = ["erofs-utils", "kmod"];

/// Larger extents pack better, but every page that is read costs a whole extent's unpacking. A cluster that any extent
/// fits in spares mkfs.erofs from compressing each one again and again to find how much does.
const COMPRESSION: [&str; 3] = ["-C1048576", "--max-extent-bytes=1048576", "-Eztailpacking"];
/// zstd's.
pub const LEVEL: u8 = 19;

/// What an image has drivers for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Hardware {
    All,
    Virtual,
    /// Only the commonest disk controllers. What certain hosts need is added.
    Chosen,
}

impl FromStr for Hardware {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "all" => Ok(Self::All),
            "virtual" => Ok(Self::Virtual),
            _ => Err("expected all or virtual"),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    folders: Vec<String>,
    programs: BTreeMap<String, String>,
    files: BTreeMap<String, Vec<String>>,
    links: BTreeMap<String, String>,
    text: BTreeMap<String, String>,
    pub modules: Modules,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Modules {
    boot: Vec<String>,
    disk: Vec<String>,
    netboot: Vec<String>,
    physical: Vec<String>,
    chosen: Vec<String>,
    pub without_firmware: Vec<String>,
    sets: BTreeMap<String, Vec<String>>,
    /// By the reason.
    pub left_out: BTreeMap<String, Vec<String>>,
    arm64: Arm64Modules,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Arm64Modules {
    lacking: Vec<String>,
    boot: Vec<String>,
    cloud_lacking: Vec<String>,
    cloud_boot: Vec<String>,
    sets: BTreeMap<String, Vec<String>>,
}

impl Modules {
    fn adapt_to_arm64(&mut self, is_cloud: bool) {
        let Arm64Modules { mut lacking, mut boot, cloud_lacking, cloud_boot, sets } = std::mem::take(&mut self.arm64);
        if is_cloud {
            lacking.extend(cloud_lacking);
            boot.extend(cloud_boot);
        }
        for list in self.sets.values_mut().chain([&mut self.boot]) {
            list.retain(|module| !lacking.contains(module));
        }
        self.boot.extend(boot);
        sets.into_iter().for_each(|(name, more)| self.sets.entry(name).or_default().extend(more));
    }

    /// Those of the disk's initramfs, those of a netboot's, and those of the root. Each has `extra` too.
    pub fn lists(&self, extra: &[String]) -> [Vec<String>; 3] {
        let with = |is_wanted: &dyn Fn(&String) -> bool| {
            let sets = self.sets.iter().filter(|(name, _)| is_wanted(name)).flat_map(|(_, set)| set);
            sets.chain(&self.boot).chain(extra).cloned().collect()
        };
        let is_early = |name: &String| self.disk.contains(name);
        [with(&is_early), with(&|name| is_early(name) || self.netboot.contains(name)), with(&|_| true)]
    }
}

impl Recipe {
    pub fn of(inputs: &Inputs, hardware: Hardware) -> Result<Self> {
        let mut recipe: Self = toml::from_str(RECIPE).context("root.toml")?;
        recipe.programs.retain(|_, input| input != "kubernetes-node" || inputs.has(input));
        if inputs.has("runc") {
            recipe.programs.remove("usr/bin/crun");
            recipe.links.remove(RUNC);
            recipe.programs.insert(RUNC.into(), "runc".into());
        }
        let (folder, name) = loader(inputs.arch());
        recipe.links.insert(folder.into(), format!("usr/{folder}"));
        recipe.links.insert(format!("usr/{folder}/{name}"), format!("../../{}/{name}", library_folder(inputs.arch())));
        if inputs.arch() == Arch::Arm64 {
            recipe.modules.adapt_to_arm64(hardware == Hardware::Virtual);
        }
        let Modules { physical, chosen, sets, .. } = &mut recipe.modules;
        sets.retain(|name, _| match hardware {
            Hardware::All => true,
            Hardware::Virtual => !physical.contains(name),
            Hardware::Chosen => !physical.contains(name) && !chosen.contains(name),
        });
        Ok(recipe)
    }

    /// `programs` are paths in the root.
    pub fn without(mut self, programs: &[&str]) -> Self {
        self.programs.retain(|path, _| !programs.contains(&path.as_str()));
        self
    }

    /// The inputs that an image is made from.
    pub fn inputs(&self, inputs: &Inputs) -> Vec<String> {
        let mut all = self.shipped();
        all.extend(["firmware", "lib"].into_iter().flat_map(|prefix| inputs.named(prefix)));
        all.into_iter().collect()
    }

    /// Those that every image has a part of. Which libraries and firmware it has depends on these.
    pub fn shipped(&self) -> BTreeSet<String> {
        let fixed = ["ca-certificates", "catatonit", "ipxe", "linux", "systemd-boot"].map(String::from);
        self.programs.values().chain(self.files.keys()).cloned().chain(fixed).collect()
    }
}

pub fn fill(
    recipe: &Recipe,
    kernel: &Kernel,
    firmware: &Firmware,
    inputs: &Unpacked,
    tools: &Unpacked,
    tree: &Tree,
) -> Result<()> {
    add_listed(recipe, inputs, tree)?;
    add_libraries(inputs, tree, &[])?;
    add_generated(inputs, tree)?;
    let [.., modules] = recipe.modules.lists(&[]);
    kernel.install(&modules, Form::Plain, firmware, tools, tree)
}

pub fn compress(tree: &Tree, tools: &Unpacked, epoch: u64, level: u8) -> Result<Vec<u8>> {
    let (image, method) = (tree.path().with_extension("erofs"), format!("-zzstd,level={level},dictsize=1048576"));
    let (time, target, source) = (format!("-T{epoch}"), image.to_string_lossy(), tree.path().to_string_lossy());
    let fixed = [&method, "--quiet", "--all-root", "-b4096", "-x-1", "-Uclear", &time, &target, &source];
    tools.run("erofs-utils", "mkfs.erofs", &[&COMPRESSION[..], &fixed].concat())?;
    read_file(&image)
}

fn add_listed(recipe: &Recipe, inputs: &Unpacked, tree: &Tree) -> Result<()> {
    recipe.folders.iter().try_for_each(|path| tree.folder(path))?;
    recipe.links.iter().try_for_each(|(path, target)| tree.link(path, target))?;
    recipe.text.iter().try_for_each(|(path, text)| tree.file(path, text.as_bytes(), 0o644))?;
    for (path, input) in &recipe.programs {
        let name = path.rsplit('/').next().unwrap_or(path);
        tree.file(path, &elf::without_debugging(read_file(&inputs.checked_program(input, name)?)?)?, 0o755)?;
    }
    for (input, patterns) in &recipe.files {
        let folder = inputs.path(input);
        let all = tree::files_below(&folder)?;
        for pattern in patterns {
            let matcher = WildMatch::new(pattern);
            let found: Vec<&String> = all.iter().filter(|path| matcher.matches(path)).collect();
            ensure!(!found.is_empty(), "the input `{input}` has no file {pattern}");
            found.iter().try_for_each(|path| tree.file(path, &read_file(&folder.join(path))?, 0o644))?;
        }
    }
    Ok(())
}

/// Adds every library that a file in the tree needs, directly or not, unless it is one of the paths `below` it.
pub fn add_libraries(inputs: &Unpacked, tree: &Tree, below: &[String]) -> Result<()> {
    let mut pending = tree::files_below(tree.path())?;
    let (folder, name) = loader(inputs.arch);
    let link = format!("usr/{folder}/{name}");
    // A package may keep a library in a folder of its own.
    let mut present: BTreeSet<String> = pending
        .iter()
        .chain(below)
        .filter(|path| **path != link)
        .filter_map(|path| path.rsplit('/').next())
        .map(String::from)
        .collect();
    pending.retain(|path| !tree.path().join(path).is_symlink());
    while let Some(path) = pending.pop() {
        let bytes = read_file(&tree.path().join(&path))?;
        if !elf::is_elf(&bytes) {
            continue;
        }
        for library in elf::needed(&bytes).with_context(|| path.clone())? {
            let target = format!("{}/{library}", library_folder(inputs.arch));
            if present.insert(library.clone()) {
                let source = inputs.library(&library);
                let source = source.with_context(|| format!("{path} needs {library}, which no input has"))?;
                // Only the loader is ever started as a program.
                tree.file(&target, &read_file(&source)?, if library.starts_with("ld-") { 0o755 } else { 0o644 })?;
                pending.push(target);
            }
        }
    }
    Ok(())
}

/// The boot loader, and the stub of a kernel image.
pub fn systemd_boot(inputs: &Unpacked) -> Result<(Vec<u8>, Vec<u8>)> {
    let folder = inputs.path("systemd-boot").join("usr/lib/systemd/boot/efi");
    let arch = if inputs.arch == Arch::Arm64 { "aa64" } else { "x64" };
    let read = |name: String| read_file(&folder.join(name));
    Ok((read(format!("systemd-boot{arch}.efi"))?, read(format!("linux{arch}.efi.stub"))?))
}

fn add_generated(inputs: &Unpacked, tree: &Tree) -> Result<()> {
    let version = env!("CARGO_PKG_VERSION");
    let release = format!("NAME=Billet\nID=billet\nVERSION_ID={version}\nPRETTY_NAME=\"Billet {version}\"\n");
    tree.file("etc/os-release", release.as_bytes(), 0o644)?;

    tree.file(BOOT_LOADER, &systemd_boot(inputs)?.0, 0o644)?;

    let authorities = inputs.path("ca-certificates").join("usr/share/ca-certificates/mozilla");
    let files = tree::files_below(&authorities)?;
    let bundle = files.iter().map(|file| read_file(&authorities.join(file))).collect::<Result<Vec<Vec<u8>>>>()?;
    tree.file("etc/ssl/certs/ca-certificates.crt", &bundle.join(&b'\n'), 0o644)?;

    let program = read_file(&inputs.checked_program("catatonit", "catatonit")?)?;
    ensure!(elf::is_static(&program)?, "the input `catatonit` must be a static program");
    let pause = oci::Image::for_arch(
        inputs.arch,
        &[("pause", oci::Entry::Program(&program))],
        &["/pause", "-P"],
        "65535:65535",
    )?;
    pause.layout().iter().try_for_each(|(path, bytes)| tree.file(&format!("{PAUSE_LAYOUT}/{path}"), bytes, 0o644))
}
