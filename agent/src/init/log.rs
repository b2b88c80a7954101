//! A service's output, kept in two files of bounded size in memory.

use std::fs::{self, File};
use std::io::{self, PipeWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// The size at which `NAME.log` becomes `NAME.log.1`.
const LIMIT: u64 = 256 * 1024;

pub struct Log {
    path: PathBuf,
    /// One pipe serves every run of the service.
    pub input: PipeWriter,
}

impl Log {
    pub fn open(folder: &Path, name: &str) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let path = folder.join(format!("{name}.log"));
        let ((mut output, input), target) = (io::pipe()?, path.clone());
        std::thread::Builder::new().stack_size(64 * 1024).spawn(move || {
            let mut buffer = [0; 4096];
            loop {
                match output.read(&mut buffer) {
                    Ok(0) => return,
                    // A log that cannot be written is dropped, because a full pipe would stop the service.
                    Ok(length) => drop(append(&target, buffer.get(..length).unwrap_or_default())),
                    Err(_) => std::thread::sleep(std::time::Duration::from_millis(10)),
                }
            }
        })?;
        Ok(Self { path, input })
    }

    pub fn last_line(&self) -> Option<String> {
        let (file, mut tail) = (File::open(&self.path).ok()?, [0; 1024]);
        let length = file.read_at(&mut tail, file.metadata().ok()?.len().saturating_sub(1024)).ok()?;
        String::from_utf8_lossy(tail.get(..length)?).lines().next_back().map(String::from)
    }
}

fn append(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if fs::metadata(path).is_ok_and(|file| file.len() + bytes.len() as u64 > LIMIT) {
        fs::rename(path, path.with_extension("log.1"))?;
    }
    File::options().append(true).create(true).open(path)?.write_all(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chatty_service_fills_two_files_and_no_more() {
        let folder = tempfile::tempdir().unwrap();
        let mut log = Log::open(folder.path(), "a").unwrap();
        (0..200_000).for_each(|n| log.input.write_all(format!("line {n}\n").as_bytes()).unwrap());
        let drained = (0..3000).any(|_| {
            std::thread::sleep(std::time::Duration::from_millis(10));
            log.last_line().is_some_and(|line| line == "line 199999")
        });
        assert!(drained);
        assert_eq!(crate::files::names(folder.path()), ["a.log", "a.log.1"]);
        assert!(["a.log", "a.log.1"].iter().all(|name| folder.path().join(name).metadata().unwrap().len() <= LIMIT));
    }
}
