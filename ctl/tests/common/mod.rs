use std::io::Write;
use std::process::{Command, Stdio};

/// The exit status, the output and the errors.
pub fn billet(arguments: &[&str], input: &[u8]) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_billet"));
    command.args(arguments).env_clear().env("HOME", "/dev/null/home");
    command.env("BILLET_CACHE", concat!(env!("CARGO_TARGET_TMPDIR"), "/cache"));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // It may refuse before it reads.
    let _ = child.stdin.take().unwrap().write_all(input);
    let output = child.wait_with_output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}
