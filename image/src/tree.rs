//! A folder that is being filled for an image, with modes that owe nothing to the builder's umask.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub struct Tree(PathBuf);

impl Tree {
    pub fn create(path: &Path) -> Result<Self> {
        let tree = Self(path.into());
        tree.folder("")?;
        Ok(tree)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn folder(&self, path: &str) -> Result<()> {
        fs::create_dir_all(self.0.join(path)).with_context(|| format!("cannot create the folder {path}"))?;
        for folder in Path::new(path).ancestors() {
            fs::set_permissions(self.0.join(folder), fs::Permissions::from_mode(0o755))?;
        }
        Ok(())
    }

    pub fn file(&self, path: &str, bytes: &[u8], mode: u32) -> Result<()> {
        let target = self.place(path)?;
        fs::write(&target, bytes).with_context(|| format!("cannot write {}", target.display()))?;
        Ok(fs::set_permissions(target, fs::Permissions::from_mode(mode))?)
    }

    pub fn link(&self, path: &str, target: &str) -> Result<()> {
        symlink(target, self.place(path)?).with_context(|| format!("cannot create the link {path}"))
    }

    /// The files that can be run. A link to one is not one more.
    pub fn executables(&self) -> Result<Vec<String>> {
        let can_run = |about: fs::Metadata| about.is_file() && about.permissions().mode() & 0o111 != 0;
        let mut files = files_below(&self.0)?;
        files.retain(|path| self.0.join(path).symlink_metadata().is_ok_and(can_run));
        Ok(files)
    }

    fn place(&self, path: &str) -> Result<PathBuf> {
        // A link may lead anywhere on this machine, so nothing is written through one.
        let link = Path::new(path).ancestors().skip(1).find(|above| self.0.join(above).is_symlink());
        ensure!(link.is_none(), "cannot put /{path} below a link");
        self.folder(path.rsplit_once('/').map_or("", |(folder, _)| folder))?;
        let _ = fs::remove_file(self.0.join(path));
        Ok(self.0.join(path))
    }
}

/// The sorted relative paths of everything below a folder that is not itself a folder.
pub fn files_below(top: &Path) -> Result<Vec<String>> {
    let (mut files, mut pending) = (Vec::new(), vec![top.to_owned()]);
    while let Some(folder) = pending.pop() {
        for entry in fs::read_dir(&folder).with_context(|| format!("cannot list {}", folder.display()))? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                pending.push(entry.path());
            } else {
                files.push(entry.path().strip_prefix(top)?.to_string_lossy().into_owned());
            }
        }
    }
    files.sort();
    Ok(files)
}
