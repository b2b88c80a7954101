//! Files that the operator's tools write whole or not at all, and temporary ones that never stay behind.
//!
//! Errors do not name the path. Callers add it.

mod cleanup;

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::{Builder, NamedTempFile, TempDir};

use self::cleanup::Tracked;
pub use self::cleanup::clean_up_on_signals;

/// Temporary names are hidden, so kubelet and Billet's own readers pass over them.
const PREFIX: &str = ".billet-";

/// Prints a line to standard error. Unlike `eprintln!`, it does not panic when the reader has gone.
#[macro_export]
macro_rules! note {
    ($($argument:tt)*) => {{
        let _ = ::std::io::Write::write_fmt(&mut ::std::io::stderr(), format_args!("{}\n", format_args!($($argument)*)));
    }};
}

/// Writes a file, in place of any that is there.
pub fn write(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let mut draft = Draft::beside(path)?;
    draft.write_all(bytes)?;
    draft.replace(mode)
}

/// Writes a file, unless one is there.
pub fn create(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let mut draft = Draft::beside(path)?;
    draft.write_all(bytes)?;
    draft.create(mode)
}

fn folder_of(path: &Path) -> &Path {
    match path.parent() {
        Some(folder) if !folder.as_os_str().is_empty() => folder,
        _ => Path::new("."),
    }
}

/// A file that gets its name only once it is whole and synced. Until then only its owner can read it.
pub struct Draft {
    file: NamedTempFile,
    target: PathBuf,
    _tracked: Tracked,
}

impl Draft {
    /// Begins the file that will be `path`, or what `path` links to.
    pub fn beside(path: &Path) -> io::Result<Self> {
        let target = match fs::metadata(path) {
            Ok(found) if found.is_file() => path.canonicalize()?,
            // A rename would put a file in place of a device such as /dev/null.
            Ok(_) => return Err(io::Error::new(ErrorKind::InvalidInput, "it is there already, and is not a file")),
            Err(_) => path.into(),
        };
        let make = || Builder::new().prefix(PREFIX).tempfile_in(folder_of(&target));
        let (file, tracked) = Tracked::new(make, NamedTempFile::path)?;
        Ok(Self { file, target, _tracked: tracked })
    }

    pub fn file(&self) -> &File {
        self.file.as_file()
    }

    /// Its temporary name, for a program that writes or reads it.
    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// Gives it its name, in place of any file that has it.
    pub fn replace(self, mode: u32) -> io::Result<()> {
        self.finish(mode)?;
        self.file.persist(&self.target)?;
        File::open(folder_of(&self.target))?.sync_all()
    }

    /// Gives it its name, unless a file has it.
    pub fn create(self, mode: u32) -> io::Result<()> {
        self.finish(mode)?;
        self.file.persist_noclobber(&self.target)?;
        File::open(folder_of(&self.target))?.sync_all()
    }

    fn finish(&self, mode: u32) -> io::Result<()> {
        match self.file().set_permissions(Permissions::from_mode(mode)) {
            // FAT, as on a USB stick, has no modes.
            Err(error) if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::Unsupported) => {}
            result => result?,
        }
        self.file().sync_all()
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A folder that is removed with all that is in it, unless it has been renamed. Only its owner can enter it.
pub struct Scratch {
    folder: TempDir,
    _tracked: Tracked,
}

impl Scratch {
    pub fn inside(folder: &Path) -> io::Result<Self> {
        let make = || Builder::new().prefix(PREFIX).permissions(Permissions::from_mode(0o700)).tempdir_in(folder);
        let (folder, tracked) = Tracked::new(make, TempDir::path)?;
        Ok(Self { folder, _tracked: tracked })
    }

    /// In the system's folder for temporary files.
    pub fn new() -> io::Result<Self> {
        Self::inside(&std::env::temp_dir())
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(folder: &Path) -> Vec<String> {
        let mut names: Vec<String> =
            fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    #[test]
    fn a_file_appears_whole_with_its_mode_and_is_replaced_only_on_request() {
        let folder = Scratch::new().unwrap();
        let path = folder.path().join("key");
        create(&path, b"first", 0o640).unwrap();
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o640);
        assert_eq!(create(&path, b"second", 0o600).unwrap_err().kind(), ErrorKind::AlreadyExists);
        assert_eq!(fs::read(&path).unwrap(), b"first");
        write(&path, b"third", 0o600).unwrap();
        assert_eq!((fs::read(&path).unwrap(), names(folder.path())), (b"third".into(), vec!["key".into()]));
    }

    #[test]
    fn an_unfinished_draft_leaves_nothing() {
        let folder = Scratch::new().unwrap();
        let mut draft = Draft::beside(&folder.path().join("key")).unwrap();
        draft.write_all(b"half").unwrap();
        assert!(!folder.path().join("key").exists());
        drop(draft);
        assert_eq!(names(folder.path()), [""; 0]);
    }

    #[test]
    fn a_link_stays_a_link_and_what_is_no_file_is_left_alone() {
        let folder = Scratch::new().unwrap();
        let [real, link, socket] = ["real", "link", "socket"].map(|name| folder.path().join(name));
        fs::write(&real, "old").unwrap();
        std::os::unix::fs::symlink(&real, &link).unwrap();
        write(&link, b"new", 0o644).unwrap();
        assert!(link.is_symlink() && fs::read(&real).unwrap() == b"new");
        std::os::unix::net::UnixListener::bind(&socket).unwrap();
        assert_eq!(write(&socket, b"new", 0o644).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}
