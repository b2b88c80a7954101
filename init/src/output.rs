//! Takes a service's output to its log.

use std::fs::{self, File};
use std::io::{self, PipeWriter, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use billet_sys::logs;

pub struct Output {
    path: PathBuf,
    /// One pipe serves every run of the service.
    pub input: PipeWriter,
}

impl Output {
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
                    Ok(length) => drop(logs::append(&target, buffer.get(..length).unwrap_or_default())),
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

#[cfg(test)]
mod tests {
    use std::io::Write;

    use billet_sys::files;

    use super::*;

    #[test]
    fn a_chatty_service_fills_two_files_and_no_more() {
        let folder = tempfile::tempdir().unwrap();
        let mut log = Output::open(folder.path(), "a").unwrap();
        (0..200_000).for_each(|n| log.input.write_all(format!("line {n}\n").as_bytes()).unwrap());
        let drained = (0..3000).any(|_| {
            std::thread::sleep(std::time::Duration::from_millis(10));
            log.last_line().is_some_and(|line| line == "line 199999")
        });
        assert!(drained);
        assert_eq!(files::names(folder.path()), ["a.log", "a.log.1"]);
        let size = |name: &&str| folder.path().join(name).metadata().unwrap().len();
        assert!(["a.log", "a.log.1"].iter().all(|name| size(name) <= logs::LIMIT));
    }
}
