//! What a site's `[image]` and a control plane add, as a small file system of its own that a host lays over the root.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use billet_api::config::{ImageFile, RootPath};

use crate::base::Base;
use crate::firmware::Firmware;
use crate::initramfs::Drivers;
use crate::inputs::Inputs;
use crate::modules::{Form, Kernel};
use crate::root::{self, Recipe};
use crate::tree::{self, Tree};
use crate::{SiteConfig, read_file};

const MAX_FILE: u64 = 256 << 20;
/// What is left out of packages.
const UNREAD: [&str; 5] = ["doc", "info", "lintian", "locale", "man"];

/// The erofs image, if the site adds anything. Its modules also go into the base's initramfs archives.
/// `programs` are further paths, with their sources.
pub fn build(
    inputs: &mut Inputs,
    base: &mut Base,
    config: Option<&SiteConfig>,
    programs: &[(String, PathBuf)],
) -> Result<Option<Vec<u8>>> {
    let wanted = &config.map(|config| config.source.config().image.expanded()).unwrap_or_default();
    let folder = config.map_or(Path::new(""), |config| &config.folder);
    if wanted.modules.len() + wanted.packages.len() + wanted.files.len() + programs.len() == 0 {
        return Ok(None);
    }
    let mut add = |key: &str, packages: &[String]| -> Result<Vec<Vec<String>>> {
        packages.iter().map(|name| inputs.add_debian(name).with_context(|| format!("image.{key}: {name}"))).collect()
    };
    let (packages, firmware) = (add("packages", &wanted.packages)?, add("firmware", &wanted.firmware)?.concat());
    let firmware = [inputs.named("firmware"), firmware].concat();
    let mut names = [inputs.named("lib"), inputs.named("site-"), vec!["erofs-utils".into()]].concat();
    if !wanted.modules.is_empty() {
        names.extend(inputs.named("firmware").into_iter().chain(["kmod".into(), "linux".into()]));
    }
    names.extend(programs.first().map(|_| "gcc-runtime".into()));
    let unpacked = inputs.tools(&names)?;
    for name in inputs.named("site-") {
        base.about.inputs.insert(name.clone(), inputs.pin(&name)?.clone());
    }

    let scratch = tempfile::tempdir_in(inputs.cache())?;
    let tree = Tree::create(&scratch.path().join("site"))?;
    packages.iter().try_for_each(|names| add_package(&unpacked.path(&names[0]), &tree))?;
    let add_files = |executable: bool| {
        let mut files = wanted.files.iter().enumerate().filter(|(_, file)| file.executable == executable);
        files.try_for_each(|(index, file)| {
            add_file(file, folder, &base.about.paths, &tree).with_context(|| format!("image.files[{index}]"))
        })
    };
    // Only programs get libraries: firmware can look like one, for another processor.
    add_files(true)?;
    programs.iter().try_for_each(|(path, source)| tree.file(path, &read_file(source)?, 0o755))?;
    root::add_libraries(&unpacked, &tree, &base.about.paths).context("add its package to image.packages")?;
    add_files(false)?;

    if !wanted.modules.is_empty() {
        let (kernel, lists) = (
            Kernel::open(&unpacked.path("linux"))?,
            Recipe::builtin(base.about.hardware)?.modules.lists(&wanted.modules),
        );
        let folders = firmware.iter().map(|name| unpacked.path(name)).chain([tree.path().into()]);
        let firmware = Firmware::of(folders, &wanted.without_firmware);
        let own = tree::files_below(tree.path())?;
        // The indexes must cover every module, so all are installed, and those that the root has are taken out again.
        kernel.install(&lists[2], Form::Plain, &firmware, &unpacked, &tree).context("image.modules")?;
        base.drivers = Drivers::gather(&kernel, lists, &firmware, &unpacked, scratch.path())?;
        for path in base.about.paths.iter().filter(|path| !path.contains("/modules.") && !own.contains(path)) {
            let _ = fs::remove_file(tree.path().join(path));
        }
    }
    let paths = tree::files_below(tree.path())?;
    let is_shipped = |name: &String| name.starts_with("site-") || unpacked.has_any(name, &paths);
    base.about.shipped.extend(names.into_iter().filter(is_shipped));
    base.about.executables.extend(tree.executables()?);
    // Nothing here is cached, and the control plane's programs would take minutes at the root's level.
    root::compress(&tree, &unpacked, inputs.epoch(), if programs.is_empty() { root::LEVEL } else { 3 }).map(Some)
}

/// Its files, as they are. No script of the package runs.
fn add_package(package: &Path, tree: &Tree) -> Result<()> {
    for name in tree::files_below(package)? {
        let is_unread = UNREAD.iter().any(|folder| name.starts_with(&format!("usr/share/{folder}/")));
        let Some(path) = format!("/{name}").parse::<RootPath>().ok().filter(|_| !is_unread) else { continue };
        let source = package.join(&name);
        match fs::read_link(&source) {
            // `bin` and `sbin` are one folder here, so a link between them would lead to itself.
            Ok(target)
                if path.relative().starts_with("usr/bin/")
                    && target.ends_with(Path::new("bin").join(source.file_name().unwrap_or_default())) => {}
            Ok(target) => tree.link(path.relative(), &target.to_string_lossy())?,
            Err(_) => {
                let mode = if source.metadata()?.permissions().mode() & 0o100 == 0 { 0o644 } else { 0o755 };
                tree.file(path.relative(), &read_file(&source)?, mode)?;
            }
        }
    }
    Ok(())
}

fn add_file(file: &ImageFile, folder: &Path, root: &[String], tree: &Tree) -> Result<()> {
    let path = Path::new(file.path.relative());
    let clash = root
        .iter()
        .find(|other| path != Path::new(other) && (path.starts_with(other) || Path::new(other).starts_with(path)));
    ensure!(clash.is_none(), "{} would hide /{} of the root", file.path, clash.map_or("", String::as_str));
    let mut bytes = file.text.clone().unwrap_or_default().into_bytes();
    if let Some(source) = file.source.as_ref().map(|source| folder.join(source)) {
        let read = File::open(&source).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes));
        let length = read.with_context(|| format!("cannot read {}", source.display()))?;
        ensure!(length as u64 <= MAX_FILE, "{} is larger than the limit of {} MiB", source.display(), MAX_FILE >> 20);
    }
    tree.file(file.path.relative(), &bytes, if file.executable { 0o755 } else { 0o644 })
}
