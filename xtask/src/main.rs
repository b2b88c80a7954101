//! `cargo xtask`: builds the binaries and runs them.

mod cargo;
mod crates;
mod dist;
mod edited;
mod emulator;
mod fuzz;
mod macos;
mod musl;
mod packages;
mod released;
mod reproduce;
mod roots;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::Result;
use clap::{Parser, ValueEnum};

use self::cargo::{Workspace, output, run};
use self::musl::Arch;
use self::packages::{ARM64_LAB, BENCH, BROWSER, BUILD, DIST, LAB, TESTS};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Builds, runs and tests Billet")]
enum Verb {
    /// Build an image, boot it, approve it and run a pod on it [--exit]
    Demo(Passed),
    /// Run all default tests, VM scenarios included
    Test,
    /// Build the image [--config FILE] [--out DIR]
    Image(Passed),
    /// Build the container image of `billet serve` [--out FILE]
    ServerImage(Passed),
    /// Run VM scenarios [--list] [--all] [--soak] [--shard I/N] [NAME...]
    QemuE2e(Passed),
    /// Measure sizes, memory and boot against their budgets [--json FILE] [--only PART]
    Bench(Passed),
    /// Make the static `billet`, the images and their checksums
    Dist {
        /// Where to put them [default: target/dist, or target/dist-arm64]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        #[command(flatten)]
        target: Target,
    },
    /// Check that a second build, elsewhere and from nothing, gives the same bytes
    Reproduce(Target),
    /// Fuzz the parsers, guided by coverage
    Fuzz {
        /// Only the tests with this in their names
        #[arg(default_value = "")]
        word: String,
        /// For each
        #[arg(long, default_value_t = 60)]
        seconds: u32,
    },
    /// Check the licences, duplicates and sources of the crates
    Deny,
    /// Compile and lint `billet` for macOS, without linking it
    Macos,
    /// Compile the static agent, and print its path
    Agent(Target),
    /// Pin the newest version of every input, and list the crates for the bill of materials
    Lock {
        /// Only list the crates
        #[arg(long)]
        crates: bool,
        /// Pin only the inputs for this architecture
        #[arg(long, conflicts_with = "crates")]
        arch: Option<Arch>,
    },
}

#[derive(clap::Args)]
struct Target {
    /// What it is to run on
    #[arg(long, default_value = "amd64")]
    arch: Arch,
}

/// That of a file or folder for an architecture.
fn name_for(name: &str, arch: Arch) -> String {
    if arch == Arch::Amd64 { name.into() } else { format!("{name}-{}", arch.name()) }
}

/// Arguments for the program that does the work, `--help` among them.
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
struct Passed {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

impl Passed {
    fn has(&self, flags: &[&str]) -> bool {
        self.arguments.iter().any(|argument| flags.iter().any(|flag| argument == flag))
    }

    /// `billet` itself refuses one that is unknown.
    fn arch(&self) -> Arch {
        let words: Vec<_> = self.arguments.iter().map(|word| word.to_string_lossy()).collect();
        let mut words = words.iter().flat_map(|word| word.splitn(2, '=')).skip_while(|word| *word != "--arch");
        words.nth(1).and_then(|word| Arch::from_str(word, true).ok()).unwrap_or(Arch::Amd64)
    }

    /// Whether the bench will run this part.
    fn measures(&self, part: &str) -> bool {
        let words: Vec<_> = self.arguments.iter().map(|word| word.to_string_lossy()).collect();
        let has = |wanted: &str| words.iter().flat_map(|word| word.split(['=', ','])).any(|word| word == wanted);
        !self.only_prints() && (!has("--only") || has(part))
    }

    fn out_unless_given(&self, path: PathBuf) -> Vec<OsString> {
        let is_given = self.arguments.iter().any(|argument| argument.to_string_lossy().starts_with("--out"));
        if is_given { Vec::new() } else { vec!["--out".into(), path.into()] }
    }

    /// Whether the program will only print something, and so needs no agent and no packages.
    fn only_prints(&self) -> bool {
        self.has(&["--help", "-h", "--list"])
    }
}

fn main() -> ExitCode {
    match perform(Verb::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn perform(verb: Verb) -> Result<()> {
    billet_files::clean_up_on_signals()?;
    let workspace = Workspace::find()?;
    match verb {
        Verb::Demo(passed) => lab(&workspace, "demo", &passed),
        Verb::QemuE2e(passed) => lab(&workspace, "qemu-e2e", &passed),
        Verb::Bench(passed) => lab(&workspace, "bench", &passed),
        Verb::Test => {
            packages::ensure(&[BUILD, LAB, TESTS].concat())?;
            workspace.build_tools()?;
            roots::compress_during(&mut roots::command(&workspace, &["all", "virtual"]), || {
                run(workspace.cargo().args(["test", "--workspace", "--locked"]))?;
                musl::agent(&workspace, Arch::Amd64)
            })?;
            lab(&workspace, "qemu-e2e", &Passed { arguments: Vec::new() })
        }
        Verb::Image(passed) => {
            let mut billet = image_builder(&workspace, &passed)?;
            billet.arg("image").args(&passed.arguments);
            Err(billet
                .args(passed.out_unless_given(workspace.target.join(name_for("image", passed.arch()))))
                .exec()
                .into())
        }
        Verb::ServerImage(passed) => {
            packages::ensure(BUILD)?;
            let mut billet = Command::new(musl::billet(&workspace, Arch::OWN)?);
            billet.arg("server-image").args(&passed.arguments);
            Err(billet.args(passed.out_unless_given(workspace.target.join("billet-server.tar"))).exec().into())
        }
        Verb::Dist { out, target: Target { arch } } => {
            packages::ensure(&[BUILD, DIST].concat())?;
            dist::build(&workspace, arch, &out.unwrap_or_else(|| workspace.target.join(name_for("dist", arch))))
        }
        Verb::Reproduce(Target { arch }) => packages::ensure(BUILD).and_then(|()| reproduce::check(&workspace, arch)),
        Verb::Fuzz { word, seconds } => packages::ensure(BUILD).and_then(|()| fuzz::run(&workspace, &word, seconds)),
        Verb::Deny => workspace.build_tools().and_then(|()| crates::deny(&workspace)),
        Verb::Macos => macos::check(&workspace),
        Verb::Agent(Target { arch }) => {
            packages::ensure(BUILD)?;
            println!("{}", musl::agent(&workspace, arch)?.display());
            Ok(())
        }
        Verb::Lock { crates, arch } => {
            std::fs::write(workspace.root.join(crates::LIST), crates::list(&workspace)?)?;
            if crates {
                return Ok(());
            }
            workspace.build_tools()?;
            for arch in arch.map_or(vec![Arch::Amd64, Arch::Arm64], |arch| vec![arch]) {
                let lock = output(Command::new(workspace.tool("billet-inputs")).args(["lock", arch.name()]))?;
                std::fs::write(workspace.root.join(format!("image/{}.lock", name_for("inputs", arch))), lock)?;
            }
            Ok(())
        }
    }
}

/// Becomes the lab program, which thereby gets signals and sets the exit status itself.
fn lab(workspace: &Workspace, verb: &str, passed: &Passed) -> Result<()> {
    if !passed.only_prints() {
        packages::ensure(BUILD)?;
    }
    workspace.build_tools()?;
    let mut scenarios = String::new();
    if verb == "qemu-e2e" && !passed.only_prints() {
        let mut list = Command::new(workspace.tool("billet-e2e"));
        scenarios = output(list.args([verb, "--plan"]).args(&passed.arguments))?;
    }
    let runs = |scenario: &str| scenarios.lines().any(|line| line == scenario);
    let more = match verb {
        _ if runs("ops-review") => BROWSER,
        "bench" => BENCH,
        _ => &[],
    };
    let mut program = Command::new(workspace.tool("billet-e2e"));
    if !passed.only_prints() {
        emulator::ensure(Arch::Amd64)?;
        packages::ensure(&[LAB, more].concat())?;
        let agent =
            roots::compress_during(&mut roots::command(workspace, &["all"]), || musl::agent(workspace, Arch::Amd64))?;
        program.env("BILLET_AGENT", agent);
    }
    if scenarios.contains("arm64-") {
        emulator::ensure(Arch::Arm64).and_then(|()| packages::ensure(ARM64_LAB))?;
        musl::agent(workspace, Arch::Arm64)?;
    }
    if runs("main-image") || runs("main-upstream") {
        // SPDX's own validator, which Debian does not have.
        packages::from_pypi(&workspace.target.join("spdx-tools"), &["spdx-tools==0.8.5"], "pyspdxtools")?;
    }
    if runs("main-package") {
        packages::ensure(DIST).and_then(|()| dist::build(workspace, Arch::Amd64, &workspace.target.join("dist")))?;
    } else if ["main-tutorial", "main-own-lab", "cluster-lab"].into_iter().any(runs)
        || (verb == "bench" && !passed.only_prints())
    {
        dist::package(workspace, Arch::Amd64, &workspace.target.join("dist"))?;
    }
    if ["update-from-release", "cluster-from-release", "trust-rotate"].into_iter().any(runs)
        || (verb == "bench" && passed.measures("boots"))
    {
        released::build(workspace)?;
    }
    if verb == "bench" && passed.measures("deltas") {
        edited::build(workspace)?;
    }
    if runs("main-git-install") {
        let (mut cargo, url) = (workspace.cargo(), format!("file://{}", workspace.root.display()));
        // Optimising would take minutes, and the package's `billet` is optimised already.
        cargo.args(["install", "--locked", "--debug", "--git", &url, "billet"]);
        let installed = workspace.target.join("installed");
        run(cargo.arg("--target-dir").arg(installed.join("build")).arg("--root").arg(installed))?;
    }
    Err(program.arg(verb).args(&passed.arguments).exec().into())
}

/// Installs and builds what an image needs, and returns the `billet` that is to build it.
fn image_builder(workspace: &Workspace, passed: &Passed) -> Result<Command> {
    if passed.only_prints() {
        workspace.build_tools()?;
        return Ok(Command::new(workspace.tool("billet")));
    }
    packages::ensure(BUILD)?;
    workspace.build_tools()?;
    let (mut billet, arch) = (Command::new(workspace.tool("billet")), passed.arch());
    if passed.has(&["--control-plane"]) {
        billet.env("BILLET_MANAGER", musl::billet(workspace, arch)?);
    }
    billet.env("BILLET_AGENT", musl::agent(workspace, arch)?);
    Ok(billet)
}
