//! Files and the terminal.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use billet_api::input::MAX_FILE;
use billet_api::text;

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

pub fn print(text: &str) {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Ok(()) => {}
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(0),
        Err(error) => {
            remark("error", &format!("cannot write to standard output: {error}"));
            std::process::exit(1);
        }
    }
}

/// Whatever a host put in it stays text: what a terminal could act on is escaped, which JSON reads back as it was.
pub fn json(value: &impl serde::Serialize) {
    let escape = |c: char| match c {
        c if c.is_ascii() && c != '\x7f' || text::plain(&c.to_string()).chars().eq([c]) => c.to_string(),
        c => format!("\\u{:04x}", u32::from(c)),
    };
    say!("{}", serde_json::to_string_pretty(value).unwrap_or_default().chars().map(escape).collect::<String>());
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
    write!(io::stderr(), "{}\nType {word} to go on: ", text::plain(warning))?;
    let mut typed = String::new();
    io::stdin().read_line(&mut typed)?;
    ensure!(typed.trim() == word, "nothing was done");
    Ok(())
}

/// One line on standard error. Whatever a file, a host or a cluster put in it stays text.
pub fn remark(level: &str, message: &str) {
    let _ = writeln!(io::stderr(), "{level}: {}", text::plain(message));
}
