//! Finds the manifests below a folder, and accounts for everything else that is there.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use billet_api::text;

const MAX_DEPTH: usize = 32;
const MAX_FILES: usize = 100_000;

/// What kubectl reads in a folder.
pub const MANIFESTS: &[&str] = &[".yaml", ".yml", ".json"];

#[derive(Default)]
pub struct Listing {
    /// In the order of their names.
    pub files: Vec<PathBuf>,
    /// What is not read, and why.
    pub passed_over: Vec<String>,
    pub faults: Vec<anyhow::Error>,
    /// By device and inode, since links can lead to a folder twice.
    visited: HashSet<(u64, u64)>,
}

pub fn has_ending(path: &Path, endings: &[&str]) -> bool {
    let name = path.to_string_lossy().to_lowercase();
    endings.iter().any(|ending| name.ends_with(ending))
}

/// The files with one of these endings, apart from hidden ones.
pub fn list(folder: &Path, endings: &[&str]) -> Listing {
    let mut listing = Listing::default();
    let outcome = listing.visit(folder, endings, 0);
    listing.faults.extend(outcome.err());
    listing
}

impl Listing {
    fn visit(&mut self, folder: &Path, endings: &[&str], depth: usize) -> Result<()> {
        let shown = folder.display();
        ensure!(depth < MAX_DEPTH, "{shown}: the limit is {MAX_DEPTH} levels of folders");
        let about = fs::metadata(folder).with_context(|| shown.to_string())?;
        if !self.visited.insert((about.dev(), about.ino())) {
            self.passed_over.push(format!("{shown}: passed over, as a folder that was read under another name"));
            return Ok(());
        }
        let entries = fs::read_dir(folder).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
        let mut entries = entries.with_context(|| shown.to_string())?;
        entries.sort_by_cached_key(fs::DirEntry::file_name);

        let mut hidden = Vec::new();
        let mut others = Vec::new();
        for entry in entries {
            let path = entry.path();
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with('.') {
                hidden.push(name);
                continue;
            }
            match fs::metadata(&path).with_context(|| path.display().to_string()) {
                Ok(about) if about.is_dir() => {
                    let outcome = self.visit(&path, endings, depth + 1);
                    self.faults.extend(outcome.err());
                }
                Ok(about) if about.is_file() && has_ending(&path, endings) => {
                    ensure!(self.files.len() < MAX_FILES, "{}: the limit is {MAX_FILES} files", path.display());
                    self.files.push(path);
                }
                Ok(_) => others.push(name),
                // A link to a disk that is not mounted may stand for any number of records.
                Err(error) => self.faults.push(error),
            }
        }
        if !hidden.is_empty() {
            self.passed_over.push(format!("{shown}: passed over what is hidden: {}", text::list(hidden)));
        }
        if !others.is_empty() {
            let cause = format!("passed over what is no {} file", MANIFESTS.join(" or "));
            self.passed_over.push(format!("{shown}: {cause}: {}", text::list(others)));
        }
        Ok(())
    }
}
