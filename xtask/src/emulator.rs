//! Gets a QEMU that is new enough for the labs.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::cargo::output;
use crate::musl::Arch;
use crate::packages::{self, Suite};

/// This version mends one of the races in which a virtual CPU runs code that another has already patched.
const OLDEST: (u32, u32) = (8, 1);
/// Debian 12 has 7.2, and a later version here.
const BACKPORTS: &str = "bookworm-backports";

pub fn ensure(arch: Arch) -> Result<()> {
    let installed = || version(&output(Command::new(format!("qemu-system-{}", arch.machine())).arg("--version")).ok()?);
    if installed() < Some(OLDEST) {
        let mut apt = Command::new("apt-get");
        apt.args(["indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE)"]);
        let package = if arch == Arch::Arm64 { "qemu-system-arm" } else { "qemu-system-x86" };
        packages::install(&[package], backports(&output(&mut apt).unwrap_or_default()))?;
    }
    ensure!(installed() >= Some(OLDEST), "the labs need QEMU {}.{} or later", OLDEST.0, OLDEST.1);
    Ok(())
}

fn version(banner: &str) -> Option<(u32, u32)> {
    let mut numbers = banner.strip_prefix("QEMU emulator version ")?.split('.');
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

/// Nothing, unless apt's sources are those of Debian 12. Vendors publish under its name too, but not in `debian`.
fn backports(sources: &str) -> Option<Suite> {
    let mirror = sources.lines().find_map(|line| line.strip_suffix("/debian/ bookworm"))?;
    let is_listed = sources.lines().any(|line| line.ends_with(BACKPORTS));
    Some(Suite { name: BACKPORTS, source: (!is_listed).then(|| format!("deb {mirror}/debian {BACKPORTS} main")) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_as_numbers() {
        assert!(version("QEMU emulator version 10.0.2 (Debian 1:10.0.2+ds-2)\n") > Some(OLDEST));
        assert!(version("QEMU emulator version 7.2.22 (Debian 1:7.2+dfsg-7)\n") < Some(OLDEST));
        assert!(version("") < Some(OLDEST));
    }

    #[test]
    fn only_debian_12_gets_backports_and_only_once() {
        let own = "https://vendor.test/apt/ bookworm\nhttp://mirror.test/debian/ bookworm\n";
        let source = |sources: &str| backports(sources).map(|suite| suite.source);
        assert_eq!(source(own), Some(Some("deb http://mirror.test/debian bookworm-backports main".into())));
        assert_eq!(source(&format!("{own}http://mirror.test/debian/ bookworm-backports\n")), Some(None));
        assert_eq!(source("http://mirror.test/debian/ trixie\n"), None);
    }
}
