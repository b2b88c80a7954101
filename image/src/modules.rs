//! Picks kernel modules with all that they depend on, and indexes them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use billet_api::arch::Arch;
use wildmatch::WildMatch;

use crate::firmware::Firmware;
use crate::inputs::Unpacked;
use crate::tree::{self, Tree};
use crate::{elf, read_file};

/// Modules that the kernel asks for by an alias of theirs, which no `depends` field shows.
const PROVIDERS: [(&str, &str); 2] = [("crc32c", "crc32c_generic"), ("crct10dif", "crct10dif_generic")];

/// An unpacked kernel package.
pub struct Kernel {
    pub release: String,
    pub image: PathBuf,
    arch: Arch,
    folder: PathBuf,
    /// Paths below `folder`, by module name.
    pub modules: BTreeMap<String, String>,
    pub built_in: BTreeSet<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// As packaged. The kernel unpacks only the few that it loads.
    Packed,
    /// For a file system that compresses by itself.
    Plain,
}

pub fn module_name(path: &str) -> String {
    let file = path.rsplit('/').next().unwrap_or(path);
    file.split('.').next().unwrap_or(file).replace('-', "_")
}

/// The names of the modules among these files.
pub fn among(paths: &[String]) -> impl Iterator<Item = String> {
    paths.iter().filter(|path| path.ends_with(".ko")).map(|path| module_name(path))
}

/// One module's file.
pub struct Module {
    packed: Vec<u8>,
    plain: Vec<u8>,
    pub info: Vec<(String, String)>,
}

impl Kernel {
    pub fn open(inputs: &Unpacked) -> Result<Self> {
        let package = &inputs.path("linux");
        let files = tree::files_below(package)?;
        let release = files.iter().find_map(|path| path.strip_prefix("boot/vmlinuz-"));
        let release = release.context("the input `linux` has no boot/vmlinuz-*")?;
        let folder = ["usr/lib/modules", "lib/modules"].map(|top| package.join(top).join(release));
        let folder = folder.into_iter().find(|folder| folder.is_dir()).context("the input `linux` has no modules")?;
        let paths = tree::files_below(&folder)?.into_iter().filter(|path| path.starts_with("kernel/"));
        Ok(Self {
            release: release.into(),
            arch: inputs.arch,
            image: package.join(format!("boot/vmlinuz-{release}")),
            modules: paths.map(|path| (module_name(&path), path)).collect(),
            built_in: fs::read_to_string(folder.join("modules.builtin"))?.lines().map(module_name).collect(),
            folder,
        })
    }

    /// Installs the listed modules and their dependencies under `usr/lib/modules`, with depmod's indexes and
    /// their firmware.
    pub fn install(
        &self,
        wanted: &[String],
        form: Form,
        firmware: &Firmware,
        tools: &Unpacked,
        tree: &Tree,
    ) -> Result<()> {
        let target = format!("usr/lib/modules/{}", self.release);
        let mut pending = self.select(wanted)?;
        let mut seen = BTreeSet::new();
        while let Some(name) = pending.pop() {
            let Some(path) = self.modules.get(&name).filter(|_| seen.insert(name.clone())) else { continue };
            let Module { packed, plain, info } = self.read(path)?;
            pending.extend(dependencies(&info));
            let mut files = info.iter().filter(|(key, _)| key == "firmware");
            files.try_for_each(|(_, file)| firmware.install(&name, file, tree))?;
            match form {
                Form::Packed => tree.file(&format!("{target}/{path}"), &packed, 0o644)?,
                Form::Plain => tree.file(&format!("{target}/{}", path.trim_end_matches(".xz")), &plain, 0o644)?,
            }
        }
        for index in ["modules.builtin", "modules.builtin.modinfo", "modules.order"] {
            tree.file(&format!("{target}/{index}"), &read_file(&self.folder.join(index))?, 0o644)?;
        }
        let top = tree.path().to_string_lossy();
        tools.run("kmod", "depmod", &["-b", &top, "-m", "/usr/lib/modules", "-C", "/dev/null", &self.release])?;
        // depmod's files have the builder's umask.
        for index in tree::files_below(&tree.path().join(&target))?.iter().filter(|path| path.starts_with("modules.")) {
            let path = format!("{target}/{index}");
            tree.file(&path, &read_file(&tree.path().join(&path))?, 0o644)?;
        }
        Ok(())
    }

    pub fn read(&self, path: &str) -> Result<Module> {
        let packed = read_file(&self.folder.join(path))?;
        let plain = if path.ends_with(".xz") { liblzma::decode_all(&packed[..])? } else { packed.clone() };
        elf::check_machine(&plain, self.arch).with_context(|| format!("{path} in the input `linux`"))?;
        Ok(Module { info: elf::module_info(&plain).with_context(|| path.to_owned())?, packed, plain })
    }

    pub fn select(&self, wanted: &[String]) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in wanted {
            let pattern = WildMatch::new(&format!("kernel/{entry}"));
            let name = entry.replace('-', "_");
            let before = names.len();
            names.extend(
                self.modules.iter().filter(|(n, path)| **n == name || pattern.matches(path)).map(|(n, _)| n.clone()),
            );
            ensure!(
                names.len() > before || self.built_in.contains(&name),
                "kernel {} has no module {entry}",
                self.release
            );
        }
        Ok(names)
    }
}

/// The modules that one needs, and those that it asks to have loaded first.
pub fn dependencies(info: &[(String, String)]) -> Vec<String> {
    let values = |key: &'static str| info.iter().filter(move |(k, _)| k == key).map(|(_, value)| value.as_str());
    let hard = values("depends").flat_map(|list| list.split(','));
    let soft = values("softdep").flat_map(|list| list.split_whitespace().take_while(|word| *word != "post:"));
    let provider = |name: &str| PROVIDERS.iter().find(|(alias, _)| *alias == name).map(|(_, module)| *module);
    hard.chain(soft).map(|name| provider(name).unwrap_or(name).replace('-', "_")).collect()
}
