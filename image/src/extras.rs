//! What a site's `[image]` and a control plane add, as a small file system of its own that a host lays over the root.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use billet_api::config::{Image, ImageFile, RootPath, Set};

use crate::base::Base;
use crate::catalog::Needs;
use crate::firmware::{self, Firmware};
use crate::initramfs::Drivers;
use crate::inputs::Inputs;
use crate::modules::{self, Form, Kernel, module_name};
use crate::root::{self, Recipe};
use crate::tree::{self, Tree};
use crate::{SiteConfig, elf, read_file};

const MAX_FILE: u64 = 256 << 20;
/// What is left out of packages.
const UNREAD: [&str; 5] = ["doc", "info", "lintian", "locale", "man"];
/// The root's tables, which a site may have its own of. So it may of firmware.
const REPLACEABLE: [&str; 5] = ["etc/group", "etc/localtime", "etc/nsswitch.conf", "etc/passwd", "etc/protocols"];
/// The few programs that a set takes of a large package.
const SET_PROGRAMS: [(Set, &str, &[&str]); 2] =
    [(Set::Raid, "mdadm", &["mdadm"]), (Set::Xfs, "xfsprogs", &["mkfs.xfs", "xfs_growfs", "xfs_repair"])];

/// The erofs image, if the site adds anything. Its modules also go into the base's initramfs archives.
/// `programs` are further paths, with their sources.
pub fn build(
    inputs: &mut Inputs,
    base: &mut Base,
    config: Option<&SiteConfig>,
    programs: &[(String, PathBuf)],
    needs: Option<&Needs>,
) -> Result<Option<Vec<u8>>> {
    let wanted = &mut config.map(|config| config.source.config().expanded_image()).unwrap_or_default();
    wanted.modules.extend(needs.iter().flat_map(|needs| needs.modules.iter().cloned()));
    let wanted = &*wanted;
    let folder = config.map_or(Path::new(""), |config| &config.folder);
    let programs = [programs, &programs_of_sets(inputs, wanted)?].concat();
    if wanted.modules.len() + wanted.packages.len() + wanted.files.len() + programs.len() == 0 {
        return Ok(None);
    }
    let mut add = |key: &str, packages: &[String]| -> Result<Vec<Vec<String>>> {
        packages.iter().map(|name| inputs.add_debian(name).with_context(|| format!("image.{key}: {name}"))).collect()
    };
    let packages = add("packages", &wanted.packages)?;
    let added_firmware = add("firmware", &wanted.firmware)?;
    let firmware = [inputs.named("firmware"), added_firmware.concat()].concat();
    let mut names = [inputs.named("lib"), inputs.named("site-")].concat();
    if !wanted.modules.is_empty() {
        names.extend(inputs.named("firmware").into_iter().chain(["linux".into()]));
    }
    names.extend(programs.first().map(|_| "gcc-runtime".into()));
    let (unpacked, tools) = (inputs.tools(&names)?, inputs.own_tools(&root::TOOLS)?);
    for name in inputs.named("site-") {
        base.about.inputs.insert(name.clone(), inputs.pin(&name)?.clone());
    }

    let taken: Vec<String> = base.about.paths.iter().chain(programs.iter().map(|(path, _)| path)).cloned().collect();
    let scratch = crate::scratch_in(inputs.cache())?;
    let tree = Tree::create(&scratch.path().join("site"))?;
    let mut seen = BTreeSet::new();
    for (package, names) in wanted.packages.iter().zip(&packages).filter(|(package, _)| seen.insert(*package)) {
        let mut own = base.about.shipped.iter().filter_map(|name| base.about.inputs.get(name));
        let is_in_root = own.any(|pin| pin.package == *package);
        add_package(&unpacked.path(&names[0]), is_in_root, &taken, &tree)
            .with_context(|| format!("image.packages: {package}"))?;
    }
    let add_files = |executable: bool| {
        let mut files = wanted.files.iter().enumerate().filter(|(_, file)| file.executable == executable);
        files.try_for_each(|(index, file)| {
            add_file(file, folder, &taken, &tree).with_context(|| format!("image.files[{index}]"))
        })
    };
    // Only programs get libraries: firmware can look like one, for another processor.
    add_files(true)?;
    for (index, file) in wanted.files.iter().enumerate().filter(|(_, file)| file.executable) {
        let bytes = read_file(&tree.path().join(file.path.relative()))?;
        elf::is_elf(&bytes)
            .then(|| unpacked.check(&bytes))
            .transpose()
            .with_context(|| format!("image.files[{index}]"))?;
    }
    programs.iter().try_for_each(|(path, source)| tree.file(path, &read_file(source)?, 0o755))?;
    root::add_libraries(&unpacked, &tree, &base.about.paths).context("add its package to image.packages")?;
    add_files(false)?;

    if !wanted.modules.is_empty() {
        let (kernel, recipe) = (Kernel::open(&unpacked)?, Recipe::of(inputs, base.about.hardware)?);
        let lists = recipe.modules.lists(&wanted.modules);
        let folders = firmware.iter().map(|name| unpacked.path(name)).chain([tree.path().into()]);
        let firmware =
            Firmware::of(folders, &[&recipe.modules.without_firmware[..], &wanted.without_firmware].concat());
        let own = tree::files_below(tree.path())?;
        // The indexes must cover every module, so all are installed, and those that the root has are taken out again.
        kernel.install(&lists[2], Form::Plain, &firmware, &tools, &tree).context("image.modules")?;
        let firmware_folders: Vec<PathBuf> = added_firmware.iter().map(|names| unpacked.path(&names[0])).collect();
        check_firmware_is_used(wanted, &firmware_folders, &tree::files_below(tree.path())?)?;
        base.drivers = Drivers::gather(&kernel, lists, &firmware, &tools, scratch.path())?;
        for path in base.about.paths.iter().filter(|path| !path.contains("/modules.") && !own.contains(path)) {
            let _ = fs::remove_file(tree.path().join(path));
        }
    }
    let paths = tree::files_below(tree.path())?;
    let is_shipped = |name: &String| name.starts_with("site-") || unpacked.has_any(name, &paths);
    base.about.shipped.extend(names.into_iter().filter(is_shipped));
    base.about.modules.extend(modules::among(&paths));
    base.about.executables.extend(tree.executables()?);
    // Nothing here is cached, and the Go programs would take minutes at the root's level.
    root::compress(&tree, &tools, inputs.epoch(), if programs.is_empty() { root::LEVEL } else { 3 }).map(Some)
}

/// Paths in the root, with their sources.
fn programs_of_sets(inputs: &mut Inputs, wanted: &Image) -> Result<Vec<(String, PathBuf)>> {
    let mut programs = Vec::new();
    if wanted.sets.contains(&Set::Cni) {
        let plugins = inputs.tools(&["cni-plugins".into()])?;
        for name in Set::CNI_PLUGINS.split(' ') {
            programs.push((format!("opt/cni/bin/{name}"), plugins.program("cni-plugins", name)?));
        }
    }
    for (set, package, names) in SET_PROGRAMS {
        if wanted.sets.contains(&set) && !wanted.packages.iter().any(|whole| whole == package) {
            let added = inputs.add_debian(package).with_context(|| format!("image.sets: {}", set.name()))?;
            let unpacked = inputs.tools(&added[..1])?;
            for name in names {
                programs.push((format!("usr/bin/{name}"), unpacked.program(&added[0], name)?));
            }
        }
    }
    Ok(programs)
}

/// Refuses entries of `image.firmware` and `image.without_firmware` that made no difference to the `installed` paths.
/// `packages` are the folders of the former.
fn check_firmware_is_used(wanted: &Image, packages: &[PathBuf], installed: &[String]) -> Result<()> {
    for (name, package) in wanted.firmware.iter().zip(packages) {
        let mut files = installed.iter().filter(|path| path.starts_with(firmware::FOLDER));
        // Older packages have their files below /lib.
        let is_used = files.any(|path| package.join(path).is_file() || package.join(&path["usr/".len()..]).is_file());
        ensure!(
            is_used,
            "image.firmware: {name} has no effect, because no module names a file of it; add its driver to \
             image.modules, or name it in image.packages to add all of it"
        );
    }
    let modules: Vec<String> = modules::among(installed).collect();
    for name in &wanted.without_firmware {
        ensure!(modules.contains(&module_name(name)), "image.without_firmware: the image has no module {name}");
    }
    Ok(())
}

/// The one of the `taken` paths that a file at `path` would replace or hide.
fn clash<'a>(path: &RootPath, taken: &'a [String]) -> Option<&'a String> {
    let path = Path::new(path.relative());
    taken.iter().find(|other| path.starts_with(other) || Path::new(other).starts_with(path))
}

/// Its files, as they are. No script of the package runs. If the root has a part of the same package, the rest is
/// added.
fn add_package(package: &Path, is_in_root: bool, taken: &[String], tree: &Tree) -> Result<()> {
    let of_others = tree::files_below(tree.path())?;
    let mut has_files = false;
    for name in tree::files_below(package)? {
        let is_unread = UNREAD.iter().any(|folder| name.starts_with(&format!("usr/share/{folder}/")));
        let Some(path) = format!("/{name}").parse::<RootPath>().ok().filter(|_| !is_unread) else { continue };
        has_files = true;
        match clash(&path, taken) {
            Some(_) if is_in_root => continue,
            Some(own) if !is_replaceable(&path, own) => {
                bail!("it would replace Billet's own /{own}; add the files that you need of it with image.files")
            }
            _ => {}
        }
        let is_twice = of_others.binary_search_by(|other| other.as_str().cmp(path.relative())).is_ok();
        ensure!(!is_twice, "an earlier package in the list has {path} too");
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
    ensure!(has_files, "it has no files to add, and what it depends on is not followed; name those packages");
    Ok(())
}

/// Whether a site may put its own file in the place of one of the root's.
fn is_replaceable(path: &RootPath, own: &str) -> bool {
    path.relative() == own && (REPLACEABLE.contains(&own) || own.starts_with(firmware::FOLDER))
}

fn add_file(file: &ImageFile, folder: &Path, taken: &[String], tree: &Tree) -> Result<()> {
    if let Some(own) = clash(&file.path, taken).filter(|own| !is_replaceable(&file.path, own)) {
        bail!("{} would replace Billet's own /{own}; `--input` replaces a pinned package", file.path);
    }
    let mut bytes = file.text.clone().unwrap_or_default().into_bytes();
    if let Some(source) = file.source.as_ref().map(|source| folder.join(source)) {
        let read = File::open(&source).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes));
        let length = read.with_context(|| format!("cannot read {}", source.display()))?;
        ensure!(length as u64 <= MAX_FILE, "{} is larger than the limit of {} MiB", source.display(), MAX_FILE >> 20);
    }
    tree.file(file.path.relative(), &bytes, if file.executable { 0o755 } else { 0o644 })
}

#[cfg(test)]
mod tests {
    use billet_api::config::Source;
    use billet_files::Scratch;

    use super::*;

    const ROOT: [&str; 5] =
        ["etc/passwd", "usr/bin/e2fsck", "usr/bin/mount", "usr/lib/firmware/a.fw", "usr/share/billet/a"];

    fn folder(scratch: &Scratch, name: &str, files: &[&str]) -> Tree {
        let tree = Tree::create(&scratch.path().join(name)).unwrap();
        files.iter().for_each(|path| tree.file(path, b"x", 0o755).unwrap());
        tree
    }

    fn image(keys: &str) -> Image {
        Source::parse("f", format!("version = 1\n[image]\n{keys}").as_bytes()).unwrap().config().image.clone()
    }

    #[test]
    fn a_package_replaces_nothing_of_the_root_or_of_another_package() {
        for (files, is_in_root, result) in [
            (&["usr/bin/jq"][..], false, Ok(&["usr/bin/earlier", "usr/bin/jq"][..])),
            (&["usr/sbin/e2fsck", "usr/sbin/resize2fs"], true, Ok(&["usr/bin/earlier", "usr/bin/resize2fs"])),
            (&["usr/bin/mount"], false, Err("would replace Billet's own /usr/bin/mount")),
            (&["sbin/mount"], false, Err("would replace Billet's own /usr/bin/mount")),
            (&["usr/share/billet"], false, Err("would replace Billet's own /usr/share/billet/a")),
            (&["usr/sbin/earlier"], false, Err("an earlier package in the list has /usr/bin/earlier too")),
            (&["usr/share/doc/meta/copyright"], false, Err("it has no files to add")),
        ] {
            let scratch = Scratch::new().unwrap();
            let package = folder(&scratch, "package", files);
            let tree = folder(&scratch, "site", &["usr/bin/earlier"]);
            let added = add_package(package.path(), is_in_root, &ROOT.map(String::from), &tree);
            match result {
                Ok(paths) => assert_eq!(added.and_then(|()| tree::files_below(tree.path())).unwrap(), paths),
                Err(cause) => assert!(added.unwrap_err().to_string().contains(cause), "{cause}"),
            }
        }
    }

    #[test]
    fn a_file_replaces_only_tables_and_firmware() {
        for (path, is_taken) in [
            ("/etc/motd", true),
            ("/etc/passwd", true),
            ("/lib/firmware/a.fw", true),
            ("/sbin/mount", false),
            ("/etc/passwd/a", false),
            ("/lib/firmware", false),
        ] {
            let scratch = Scratch::new().unwrap();
            let file = &image(&format!("files = [{{ path = '{path}', text = '' }}]")).files[0];
            let added = add_file(file, Path::new(""), &ROOT.map(String::from), &folder(&scratch, "site", &[]));
            assert_eq!(added.is_ok(), is_taken, "{path}");
        }
    }

    #[test]
    fn firmware_settings_that_make_no_difference_are_refused() {
        let scratch = Scratch::new().unwrap();
        let used = folder(&scratch, "used", &["usr/lib/firmware/a.fw"]);
        let unused = folder(&scratch, "unused", &["usr/lib/firmware/b.fw"]);
        let installed = ["usr/lib/firmware/a.fw", "usr/lib/modules/6/kernel/a-nic.ko"].map(String::from);
        let check = |keys: &str| {
            let packages = [used.path().into(), unused.path().into()];
            check_firmware_is_used(&image(keys), &packages, &installed).map_err(|error| error.to_string())
        };
        assert_eq!(check("firmware = ['used']\nwithout_firmware = ['a_nic']"), Ok(()));
        assert!(
            check("firmware = ['used', 'unused']").unwrap_err().starts_with("image.firmware: unused has no effect")
        );
        assert!(check("without_firmware = ['b-nic']").unwrap_err().ends_with("no module b-nic"));
    }
}
