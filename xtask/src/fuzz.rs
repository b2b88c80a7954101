//! Runs the unit tests whose names start with `fuzz_` under libFuzzer.

use std::fs::{self, File};
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::cargo::{Workspace, output};
use crate::musl::Arch;

const PACKAGES: [&str; 6] = ["billet", "billet-agent", "billet-api", "billet-cluster", "billet-disk", "billet-tpm"];
const FLAGS: [&str; 6] = [
    "--cfg=fuzzing",
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=4",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
];

/// Returns the programs that have the tests.
fn build(workspace: &Workspace) -> Result<Vec<String>> {
    let mut cargo = workspace.cargo();
    cargo.args(["test", "--locked", "--no-run", "--lib", "--bins", "--message-format=json-render-diagnostics"]);
    cargo.args(PACKAGES.map(|name| format!("--package={name}")));
    cargo.args(["api", "disk", "tpm"].map(|name| format!("--config=profile.dev.package.billet-{name}.opt-level=1")));
    // With a target named, build scripts and macros do not get the flags.
    cargo.arg(format!("--target={}-unknown-linux-gnu", Arch::OWN.machine()));
    cargo.env("CARGO_ENCODED_RUSTFLAGS", FLAGS.join("\x1f"));
    let program = |line: &str| Some(serde_json::from_str::<Value>(line).ok()?["executable"].as_str()?.to_owned());
    Ok(output(&mut cargo)?.lines().filter_map(program).collect())
}

/// Each test whose name has `word` in it gets so many seconds. Its corpus is kept for the next run.
pub fn run(workspace: &Workspace, word: &str, seconds: u32) -> Result<()> {
    let (mut tried, mut failed) = (0, 0);
    for program in build(workspace)? {
        let listed = output(Command::new(&program).args(["--list", "--format=terse", "::fuzz_"]))?;
        for test in listed.lines().filter_map(|line| line.strip_suffix(": test")).filter(|test| test.contains(word)) {
            let folder = workspace.target.join("fuzz").join(test.replace("::", "-"));
            fs::create_dir_all(folder.join("corpus"))?;
            let mut fuzzer = Command::new(&program);
            // libFuzzer times only the main thread.
            fuzzer.args(["--exact", test, "--test-threads=1", "--nocapture"]).current_dir(&folder);
            fuzzer
                .env("BILLET_CORPUS", "corpus")
                .env("BILLET_LIBFUZZER", format!("-max_total_time={seconds}\n-timeout=5"));
            let is_clean = fuzzer.stderr(File::create(folder.join("log"))?).output()?.status.success();
            let log = String::from_utf8_lossy(&fs::read(folder.join("log"))?).into_owned();
            match log.lines().find(|line| line.starts_with("Done ")).filter(|_| is_clean) {
                Some(done) => println!("{test}: {done}"),
                None => {
                    println!("{test}: FAILED; the log and the input are in {}", folder.display());
                    failed += 1;
                }
            }
            tried += 1;
        }
    }
    ensure!(tried > 0, "no fuzz test has {word:?} in its name");
    ensure!(failed == 0, "{failed} of {tried} have found a fault");
    Ok(())
}
