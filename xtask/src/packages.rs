//! What the verbs need of the system. Everything else is a pinned input.

use std::io::{IsTerminal, stdin};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, bail};

use crate::cargo::run;

/// A Debian package, and a program or absolute paths of which one shows that it is there.
pub type Package = (&'static str, &'static [&'static str]);

pub const BUILD: &[Package] = &[
    ("musl-tools", &["musl-gcc"]),
    ("gpgv", &["gpgv"]),
    ("debian-archive-keyring", &["/usr/share/keyrings/debian-archive-keyring.gpg"]),
];
pub const LAB: &[Package] = &[
    ("ovmf", &["/usr/share/OVMF", "/usr/share/edk2"]),
    ("ipxe-qemu", &["/usr/lib/ipxe/qemu", "/usr/share/ipxe/qemu", "/usr/share/qemu/efi-virtio.rom"]),
    ("dnsmasq-base", &["dnsmasq"]),
    ("e2fsprogs", &["debugfs"]),
    ("iproute2", &["ip"]),
    ("openssl", &["openssl"]),
    ("sbsigntool", &["sbverify"]),
    ("swtpm-tools", &["swtpm_setup"]),
    ("tpm2-tools", &["tpm2_eventlog"]),
];
pub const CROSS: &[Package] = &[("gcc-aarch64-linux-gnu", &["aarch64-linux-gnu-gcc"])];
pub const ARM64_LAB: &[Package] = &[("qemu-efi-aarch64", &["/usr/share/AAVMF"]), ("curl", &["curl"])];
pub const BROWSER: &[Package] = &[("chromium", &["chromium"]), ("chromium-driver", &["chromedriver"])];
pub const BENCH: &[Package] = &[("mmdebstrap", &["mmdebstrap"]), ("zstd", &["zstd"])];
pub const DIST: &[Package] = &[("zstd", &["zstd"])];
const PYTHON: &[Package] = &[("python3-venv", &["/usr/share/doc/python3-venv"])];
pub const TESTS: &[Package] =
    &[("cryptsetup-bin", &["veritysetup"]), ("dosfstools", &["fsck.fat"]), ("gdisk", &["sgdisk"])];

fn exists(probe: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut folders = std::env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    folders.any(|folder| folder.join(probe).exists())
}

/// Installs what is missing: at once for root, and after asking for anyone else.
pub fn ensure(packages: &[Package]) -> Result<()> {
    let missing = packages.iter().filter(|(_, probes)| !probes.iter().any(|probe| exists(probe)));
    let missing: Vec<&str> = missing.map(|(name, _)| *name).collect();
    if missing.is_empty() {
        return Ok(());
    }
    install(&missing, None)
}

/// A suite to take packages from, other than the system's own.
pub struct Suite {
    pub name: &'static str,
    /// The line to add to apt's sources, if they lack it.
    pub source: Option<String>,
}

pub fn install(packages: &[&str], suite: Option<Suite>) -> Result<()> {
    let list = packages.join(" ");
    if !exists("apt-get") {
        bail!("install what Debian calls: {list}");
    }
    let is_root = Path::new("/proc/self").metadata()?.uid() == 0;
    let sudo = if is_root { "" } else { "sudo " };
    let target = suite.as_ref().map(|suite| format!("--target-release={}", suite.name));
    let source = suite.and_then(|suite| Some((suite.source?, format!("/etc/apt/sources.list.d/{}.list", suite.name))));
    eprintln!("Some packages are missing. This installs them:");
    if let Some((line, file)) = &source {
        eprintln!("    echo '{line}' | {sudo}tee {file}");
    }
    let flag = target.as_ref().map(|flag| format!("{flag} ")).unwrap_or_default();
    eprintln!("    {sudo}apt-get install --no-install-recommends {flag}{list}");
    if !is_root && !agreed()? {
        bail!("install them, then try again");
    }
    let as_root = |words: &[&str]| {
        let mut command = Command::new(if is_root { "env" } else { "sudo" });
        command.arg("DEBIAN_FRONTEND=noninteractive").args(words).stdout(std::io::stderr());
        command
    };
    if let Some((line, file)) = &source {
        run(&mut as_root(&["sh", "-c", r#"echo "$1" > "$2""#, "sh", line, file]))?;
    }
    // One unreachable source fails the update, and need not stop the install.
    let _ = run(&mut as_root(&["apt-get", "-qq", "update"]));
    run(as_root(&["apt-get", "-qq", "install", "--yes", "--no-install-recommends"]).args(target).args(packages))
}

fn agreed() -> Result<bool> {
    let mut answer = String::new();
    if stdin().is_terminal() {
        eprint!("Run it now? [y/N] ");
        stdin().read_line(&mut answer)?;
    }
    Ok(answer.trim().eq_ignore_ascii_case("y"))
}

/// Installs them in a virtual environment, unless that has the `program`.
pub fn from_pypi(folder: &Path, packages: &[&str], program: &str) -> Result<()> {
    if folder.join("bin").join(program).exists() {
        return Ok(());
    }
    let create = || run(Command::new("python3").args(["-m", "venv", "--clear"]).arg(folder));
    create().or_else(|_| ensure(PYTHON).and_then(|()| create()))?;
    let mut pip = Command::new(folder.join("bin/pip"));
    run(pip.args(["install", "--quiet", "--disable-pip-version-check"]).args(packages))
}
