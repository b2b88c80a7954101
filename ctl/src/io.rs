//! Files and the terminal.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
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

/// One line on standard error. Whatever a file, a host or a cluster put in it stays text.
pub fn remark(level: &str, message: &str) {
    let _ = writeln!(io::stderr(), "{level}: {}", text::plain(message));
}
