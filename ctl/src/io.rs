//! Files and the terminal.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use billet_api::input::MAX_FILE;
use billet_api::text;
use nix::poll::{PollFd, PollFlags, poll};
use serde::Serialize;

/// Reads a file, or standard input for `-`, and returns its name for errors. It stops just past the size limit.
pub fn read(path: &Path) -> Result<(String, Vec<u8>)> {
    read_up_to(MAX_FILE, path)
}

pub fn read_up_to(limit: usize, path: &Path) -> Result<(String, Vec<u8>)> {
    let piped = path == Path::new("-");
    let name = if piped { "standard input".into() } else { path.display().to_string() };
    let mut bytes = Vec::new();
    let source: io::Result<Box<dyn Read>> =
        if piped { Ok(Box::new(io::stdin())) } else { File::open(path).map(|file| Box::new(file) as _) };
    source.and_then(|source| source.take(limit as u64 + 1).read_to_end(&mut bytes)).with_context(|| name.clone())?;
    Ok((name, bytes))
}

/// Whether one of a command's files is standard input. It is an error if several are.
pub fn uses_standard_input<'a>(paths: impl Iterator<Item = &'a PathBuf>) -> Result<bool> {
    let piped = paths.filter(|path| *path == Path::new("-")).count();
    ensure!(piped <= 1, "only one file can be read from standard input");
    Ok(piped == 1)
}

/// Why standard output takes no more.
static OUTPUT_FAULT: OnceLock<io::Error> = OnceLock::new();

/// A failure here does not end the command, which may be halfway through changing something.
pub fn print(text: &str) {
    if is_output_closed() {
        return;
    }
    let mut out = io::stdout().lock();
    if let Err(error) = out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        let _ = OUTPUT_FAULT.set(error);
    }
}

/// For a command that does nothing but print, and would never end.
pub fn is_output_closed() -> bool {
    // A reader that has left shows without a write, as it does to `tail -f`.
    let output = io::stdout();
    let mut state = [PollFd::new(output.as_fd(), PollFlags::empty())];
    let is_gone = |flags: PollFlags| flags.intersects(PollFlags::POLLERR | PollFlags::POLLHUP);
    OUTPUT_FAULT.get().is_some() || (poll(&mut state, 0_u8).is_ok() && state[0].revents().is_some_and(is_gone))
}

/// Fails if output was lost, unless its reader left of its own accord, as `head` does.
pub fn check_output() -> Result<()> {
    match OUTPUT_FAULT.get() {
        Some(error) if error.kind() != ErrorKind::BrokenPipe => bail!("cannot write to standard output: {error}"),
        _ => Ok(()),
    }
}

pub fn json(value: &impl Serialize) {
    say!("{}", pretty_json(value));
}

/// On one line.
pub fn json_line(value: &impl Serialize) {
    say!("{}", escape_json(&serde_json::to_string(value).unwrap_or_default()));
}

pub fn pretty_json(value: &impl Serialize) -> String {
    escape_json(&serde_json::to_string_pretty(value).unwrap_or_default())
}

/// Whatever a host put in it stays text: what a terminal could act on is escaped, which JSON reads back as it was.
fn escape_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        if c == '\n' || text::is_plain(c) {
            escaped.push(c);
        } else {
            escaped.push_str(&format!("\\u{:04x}", u32::from(c)));
        }
    }
    escaped
}

/// In a colour or style, by its SGR code, if standard output is a terminal and NO_COLOR is not set.
pub fn paint(code: u8, text: &str) -> String {
    let is_off = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
    if io::stdout().is_terminal() && !is_off && !is_dumb { format!("\x1b[{code}m{text}\x1b[0m") } else { text.into() }
}

/// Has a person type a word before something that cannot be undone.
pub fn confirm(warning: &str, word: &str) -> Result<()> {
    ensure!(io::stdin().is_terminal(), "{warning} Give --yes to go on without a terminal");
    writeln!(io::stderr(), "{}", text::plain(warning))?;
    ensure!(ask(&format!("Type {word} to go on")).is_ok_and(|typed| typed == word), "nothing was done");
    Ok(())
}

/// The answer has no space at its ends.
pub fn ask(question: &str) -> Result<String> {
    write!(io::stderr(), "{}: ", text::plain(question))?;
    let mut typed = String::new();
    ensure!(io::stdin().read_line(&mut typed)? > 0, "there was no answer");
    Ok(typed.trim().into())
}

/// One line on standard error. Whatever a file, a host or a cluster put in it stays text.
pub fn remark(level: &str, message: &str) {
    let _ = writeln!(io::stderr(), "{level}: {}", text::plain(message));
}

#[cfg(test)]
mod tests {
    #[test]
    fn json_has_no_character_that_a_terminal_acts_on_and_reads_back_the_same() {
        let value = serde_json::json!({ "a\u{9b}": "\x1b[2J\x7f\u{202e}\u{85}é\n" });
        let json = super::pretty_json(&value);
        assert_eq!(json, "{\n  \"a\\u009b\": \"\\u001b[2J\\u007f\\u202e\\u0085é\\n\"\n}");
        assert_eq!(serde_json::from_str::<serde_json::Value>(&json).unwrap(), value);
    }
}
