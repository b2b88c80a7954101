//! Builds static programs, with the musl standard library from rustup or, failing that, from source.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::cargo::{Workspace, output, run};
use crate::packages::{self, CROSS};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Arch {
    #[value(alias = "x86_64", alias = "x86-64")]
    Amd64,
    #[value(alias = "aarch64")]
    Arm64,
}

impl Arch {
    pub const OWN: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    pub fn name(self) -> &'static str {
        if self == Self::Arm64 { "arm64" } else { "amd64" }
    }

    pub fn machine(self) -> &'static str {
        if self == Self::Arm64 { "aarch64" } else { "x86_64" }
    }

    pub fn target(self) -> String {
        format!("{}-unknown-linux-musl", self.machine())
    }
}

pub fn agent(workspace: &Workspace, arch: Arch) -> Result<PathBuf> {
    // The agent has too little to encrypt or sign for their vector code to earn its size.
    let portable = [("chacha20", "soft"), ("curve25519_dalek", "serial"), ("poly1305", "soft")];
    let portable = portable.map(|(name, backend)| format!("--cfg={name}_backend=\"{backend}\""));
    let flags = ["-Cforce-unwind-tables=no".into()].into_iter().chain(portable).collect();
    let agent = build(workspace, arch, "billet-agent", "agent", "panic_abort", flags)?;
    // The standard library brings tables for unwinding anyway. They are an eighth of a program that stays in memory.
    let objcopy = if arch == Arch::OWN { "objcopy".into() } else { format!("{}-linux-gnu-objcopy", arch.machine()) };
    run(Command::new(objcopy).args(["-R", ".eh_frame*", "-R", ".gcc_except_table"]).arg(&agent))?;
    Ok(agent)
}

/// Optimised, and with no path of the machine that built it.
pub fn billet(workspace: &Workspace, arch: Arch) -> Result<PathBuf> {
    build(workspace, arch, "billet", "release", "panic_unwind", Vec::new())
}

/// Has C compiled for arm64 by Debian's cross compiler, with musl's headers in place of its own C library's.
fn cross_compile(workspace: &Workspace, cargo: &mut Command, flags: &mut Vec<String>) -> Result<()> {
    const COMPILER: &str = "aarch64-linux-gnu-gcc";
    packages::ensure(CROSS)?;
    let musl = workspace.inputs(&["pinned", "arm64", "musl"])?.join("usr/include/aarch64-linux-musl");
    let own = output(Command::new(COMPILER).arg("-print-file-name=include"))?;
    // The outlined atomics are in a libgcc that needs glibc.
    let c_flags = format!("-nostdinc -mno-outline-atomics -isystem '{}' -isystem '{}'", musl.display(), own.trim());
    cargo.env("CC_aarch64_unknown_linux_musl", COMPILER).env("CFLAGS_aarch64_unknown_linux_musl", c_flags);
    cargo.env("CC_SHELL_ESCAPED_FLAGS", "1");
    flags.push(format!("-Clinker={COMPILER}"));
    Ok(())
}

fn build(
    workspace: &Workspace,
    arch: Arch,
    package: &str,
    profile: &str,
    panic: &str,
    mut flags: Vec<String>,
) -> Result<PathBuf> {
    let (mut cargo, target) = (workspace.cargo(), arch.target());
    cargo.args(["build", "--locked", "--package", package, "--profile", profile, "--target", &target]);
    cargo.env(format!("CC_{}", Arch::OWN.target().replace('-', "_")), "musl-gcc").env("BILLET_PACKAGED", "1");
    // Source paths end up in panic messages.
    let home = env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cargo")));
    flags.extend(home.map(|home| format!("--remap-path-prefix={}=cargo", home.display())));

    if arch != Arch::OWN {
        ensure!(arch == Arch::Arm64, "programs for amd64 are compiled on amd64");
        ensure!(has_target(&target)? || add_target(&target), "compiling for arm64 needs rustup's target {target}");
        cross_compile(workspace, &mut cargo, &mut flags)?;
    } else if env::var_os("BILLET_BUILD_STD").is_some() || !(has_target(&target)? || add_target(&target)) {
        eprintln!("The standard library for {target} is built from source");
        let source = standard_library_source(workspace)?;
        flags.push(format!("-Lnative={}", c_runtime(workspace, &source)?.display()));
        flags.push(format!("--remap-path-prefix={}=rust", source.display()));
        let features = if panic == "panic_unwind" { "panic-unwind" } else { "" };
        cargo.args([format!("-Zbuild-std=std,{panic}"), format!("-Zbuild-std-features={features}")]);
        // The only way to name the source without writing into the toolchain.
        cargo.env("RUSTC_BOOTSTRAP", "1").env("__CARGO_TESTS_ONLY_SRC_ROOT", source.join("library"));
    } else if arch == Arch::Amd64 {
        // This needs musl 1.2.4, which rustup's target has and a system may not.
        flags.push("-Clink-arg=-Wl,-z,pack-relative-relocs".into());
    }
    run(cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")))?;
    Ok(workspace.target.join(target).join(profile).join(package))
}

fn has_target(target: &str) -> Result<bool> {
    Ok(Path::new(output(Command::new("rustc").args(["--print", "target-libdir", "--target", target]))?.trim()).is_dir())
}

fn add_target(target: &str) -> bool {
    run(Command::new("rustup").args(["target", "add", target]).stdout(Stdio::null())).is_ok()
}

fn standard_library_source(workspace: &Workspace) -> Result<PathBuf> {
    let banner = output(Command::new("rustc").arg("--version"))?;
    let version = banner.split_whitespace().nth(1).context("rustc did not print its version")?;
    Ok(workspace.unpack("rust-src", version)?.join("lib/rustlib/src/rust"))
}

/// Gathers the start files, libc and unwinder that rustup's target would have brought.
fn c_runtime(workspace: &Workspace, source: &Path) -> Result<PathBuf> {
    let folder = workspace.target.join("musl-runtime");
    if folder.join("libunwind.a").exists() {
        return Ok(folder);
    }
    fs::create_dir_all(&folder)?;
    for name in ["crt1.o", "crti.o", "crtn.o", "rcrt1.o", "Scrt1.o", "libc.a"] {
        let file = PathBuf::from(format!("/usr/lib/{}-linux-musl/{name}", Arch::OWN.machine()));
        fs::copy(&file, folder.join(name)).with_context(|| format!("cannot copy {}", file.display()))?;
    }
    for name in ["crtbegin.o", "crtbeginS.o", "crtend.o", "crtendS.o"] {
        fs::copy(output(Command::new("gcc").arg(format!("-print-file-name={name}")))?.trim(), folder.join(name))?;
    }
    let unwind = source.join("src/llvm-project/libunwind");
    let files = [
        "libunwind.cpp",
        "UnwindLevel1.c",
        "UnwindLevel1-gcc-ext.c",
        "UnwindRegistersRestore.S",
        "UnwindRegistersSave.S",
    ];
    for file in files {
        let mut cc = Command::new("musl-gcc");
        cc.current_dir(&folder).args([
            "-c",
            "-O2",
            "-fPIC",
            "-funwind-tables",
            "-DNDEBUG",
            "-D_LIBUNWIND_IS_NATIVE_ONLY",
        ]);
        if file.ends_with(".cpp") {
            cc.args(["-fno-exceptions", "-fno-rtti", "-nostdinc++"]);
        }
        run(cc
            .arg("-I")
            .arg(unwind.join("include"))
            .arg(unwind.join("src").join(file))
            .args(["-o", &format!("{file}.o")]))?;
    }
    run(Command::new("ar")
        .current_dir(&folder)
        .args(["crs", "libunwind.a"])
        .args(files.map(|file| format!("{file}.o"))))?;
    Ok(folder)
}
