//! Finds the firmware files that kernel modules name. A driver without its firmware fails only on the real machine,
//! so a file that is missing fails the build.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use wildmatch::WildMatch;

use crate::read_file;
use crate::tree::{self, Tree};

pub const FOLDER: &str = "usr/lib/firmware";

pub struct Firmware {
    /// By the name that a module uses. Of several with one name, the last counts.
    files: Vec<(String, PathBuf)>,
    excused: Vec<String>,
}

impl Firmware {
    /// The firmware in unpacked packages, and the modules that are to do without.
    pub fn of(packages: impl IntoIterator<Item = PathBuf>, excused: &[String]) -> Self {
        let folders = packages.into_iter().flat_map(|package| [package.join("lib/firmware"), package.join(FOLDER)]);
        let list = |folder: PathBuf| {
            tree::files_below(&folder)
                .unwrap_or_default()
                .into_iter()
                .map(move |name| (name.clone(), folder.join(name)))
        };
        Self {
            // A link may lead into a package that is not here.
            files: folders.flat_map(list).filter(|(_, path)| path.is_file()).collect(),
            excused: excused.iter().map(|module| module.replace('-', "_")).collect(),
        }
    }

    pub fn install(&self, module: &str, pattern: &str, tree: &Tree) -> Result<()> {
        if self.excused.iter().any(|excused| excused == module) {
            return Ok(());
        }
        let matcher = WildMatch::new(pattern);
        let found: Vec<&(String, PathBuf)> = self.files.iter().filter(|(name, _)| matcher.matches(name)).collect();
        ensure!(
            !found.is_empty(),
            "the module {module} needs the firmware {pattern}; name its Debian package in image.firmware, put it in \
             image.files as /lib/firmware/{pattern}, or list the module in image.without_firmware"
        );
        found.iter().try_for_each(|(name, path)| tree.file(&format!("{FOLDER}/{name}"), &read_file(path)?, 0o644))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pxe_4_a_driver_whose_firmware_is_missing_fails_the_build() {
        let scratch = tempfile::tempdir().unwrap();
        let [package, root] = ["package", "root"].map(|name| Tree::create(&scratch.path().join(name)).unwrap());
        package.file("usr/lib/firmware/nic/a-7.fw", b"7", 0o644).unwrap();
        package.link("usr/lib/firmware/nic/a.fw", "a-7.fw").unwrap();
        package.link("usr/lib/firmware/nic/b.fw", "elsewhere.fw").unwrap();
        let firmware = Firmware::of([package.path().into()], &["other-nic".into()]);

        firmware.install("nic", "nic/a.fw", &root).unwrap();
        firmware.install("other_nic", "nic/a-7.fw", &root).unwrap();
        assert_eq!(tree::files_below(root.path()).unwrap(), ["usr/lib/firmware/nic/a.fw"]);
        assert_eq!(read_file(&root.path().join("usr/lib/firmware/nic/a.fw")).unwrap(), b"7");
        for name in ["nic/a-8.fw", "nic/b.fw"] {
            let error = firmware.install("nic", name, &root).unwrap_err().to_string();
            assert!(error.starts_with(&format!("the module nic needs the firmware {name};")), "{error}");
        }
    }
}
