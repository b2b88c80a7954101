//! Unpacks inputs, and finds and runs the programs in them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Cursor, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use billet_api::arch::Arch;
use deb822_fast::Paragraph;

use crate::{elf, read_file};

/// How packages begin.
const DEBIAN: &[u8; 4] = b"!<ar";
const CONDA: &[u8; 4] = b"PK\x03\x04";

/// Where packages and projects' releases have their programs.
const PLACES: [&str; 10] = [
    "usr/bin",
    "usr/sbin",
    "bin",
    "sbin",
    "lib/cni",
    "usr/lib/cni",
    "usr/lib/systemd",
    "kubernetes/node/bin",
    "kubernetes/server/bin",
    "",
];

/// Where Debian's packages, and the root, keep libraries.
pub fn library_folder(arch: Arch) -> String {
    format!("usr/lib/{}-linux-gnu", arch.machine())
}

/// The folder in which programs look for the dynamic loader, and its name.
pub fn loader(arch: Arch) -> (&'static str, &'static str) {
    match arch {
        Arch::Amd64 => ("lib64", "ld-linux-x86-64.so.2"),
        Arch::Arm64 => ("lib", "ld-linux-aarch64.so.1"),
    }
}

/// etcd's are in a folder with the name of its release.
fn is_of_etcd(folder: &std::ffi::OsStr) -> bool {
    folder.as_encoded_bytes().starts_with(b"etcd-v")
}

pub type Tar<'a> = tar::Archive<Box<dyn Read + 'a>>;

fn magic(archive: &Path) -> Result<[u8; 4]> {
    let mut magic = [0; 4];
    Ok(File::open(archive)?.read_exact(&mut magic).map(|()| magic)?)
}

/// Unpacks a Debian package, a conda package or a tar archive. A bare program gets the input's name.
pub fn unpack(archive: &Path, name: &str, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let untar = |tar: &mut Tar<'_>| tar.unpack(folder).context("not a .deb, a .conda, a tar archive or a program");
    match &magic(archive)? {
        DEBIAN | CONDA => {
            with_member(archive, &["data.tar", "pkg-"], untar)?.context("the package has no data.tar or pkg-*.tar.zst")
        }
        b"\x7fELF" => {
            fs::copy(archive, folder.join(name))?;
            Ok(fs::set_permissions(folder.join(name), fs::Permissions::from_mode(0o755))?)
        }
        _ => untar(&mut open_tar(File::open(archive)?)?),
    }
}

/// Reads the tar archive in a package whose name has one of these `starts`, if there is one.
pub fn with_member<T>(
    archive: &Path,
    starts: &[&str],
    read: impl FnOnce(&mut Tar<'_>) -> Result<T>,
) -> Result<Option<T>> {
    let is_wanted = |name: &[u8]| starts.iter().any(|start| name.starts_with(start.as_bytes()));
    match &magic(archive)? {
        DEBIAN => {
            let mut members = ar::Archive::new(File::open(archive)?);
            while let Some(member) = members.next_entry().transpose()? {
                if is_wanted(member.header().identifier()) {
                    return read(&mut open_tar(member)?).map(Some);
                }
            }
            Ok(None)
        }
        CONDA => {
            let mut members = zip::ZipArchive::new(File::open(archive)?)?;
            let found = (0..members.len()).find(|n| members.by_index(*n).is_ok_and(|m| is_wanted(m.name_raw())));
            found.map(|number| read(&mut open_tar(members.by_index(number)?)?)).transpose()
        }
        _ => Ok(None),
    }
}

/// A file in the tar archive whose name in the package starts with `member`.
pub fn text(archive: &Path, member: &str, path: &str) -> Result<Option<String>> {
    let find = |tar: &mut Tar<'_>| {
        for entry in tar.entries()? {
            let (mut entry, mut bytes) = (entry?, Vec::new());
            let name = entry.path()?.into_owned();
            if name.strip_prefix(".").unwrap_or(&name) == Path::new(path) && entry.header().entry_type().is_file() {
                entry.read_to_end(&mut bytes)?;
                return Ok(Some(String::from_utf8_lossy(&bytes).into_owned()));
            }
        }
        Ok(None)
    };
    Ok(with_member(archive, &[member], find)?.flatten())
}

/// That of a Debian package.
pub fn control_file(archive: &Path) -> Result<Option<Paragraph>> {
    Ok(text(archive, "control.tar", "control")?.map(|control| control.parse()).transpose()?)
}

/// Refuses a Debian package that is for another architecture.
pub fn check_package(archive: &Path, arch: Arch) -> Result<()> {
    let control = control_file(archive)?;
    let own = control.as_ref().and_then(|control| control.get("Architecture")).unwrap_or("all");
    ensure!(own == "all" || own == arch.name(), "it is for {}, not {arch}", billet_api::text::brief(own, 20));
    Ok(())
}

fn open_tar<'a>(mut stream: impl Read + 'a) -> Result<Tar<'a>> {
    let mut magic = [0; 2];
    stream.read_exact(&mut magic)?;
    let whole = Cursor::new(magic).chain(stream);
    Ok(tar::Archive::new(match magic {
        [0xfd, b'7'] => Box::new(liblzma::read::XzDecoder::new(whole)),
        [0x28, 0xb5] => Box::new(zstd::Decoder::new(whole)?),
        [b'B', b'Z'] => Box::new(bzip2::read::MultiBzDecoder::new(whole)),
        [0x1f, 0x8b] => Box::new(flate2::read::GzDecoder::new(whole)),
        _ => Box::new(whole),
    }))
}

/// A folder with one unpacked input in each folder below it.
#[derive(Clone)]
pub struct Unpacked {
    folder: PathBuf,
    pub arch: Arch,
}

impl Unpacked {
    pub(super) fn at(folder: &Path, arch: Arch) -> Self {
        Self { folder: folder.into(), arch }
    }

    pub fn path(&self, input: &str) -> PathBuf {
        self.folder.join(input)
    }

    /// Whether an input has a file at any of these paths.
    pub(crate) fn has_any(&self, input: &str, paths: &[String]) -> bool {
        paths.iter().any(|path| self.path(input).join(path).is_file())
    }

    pub fn program(&self, input: &str, name: &str) -> Result<PathBuf> {
        let top = self.path(input);
        let inner = fs::read_dir(&top).into_iter().flatten().flatten();
        let of_etcd = inner.map(|entry| entry.path()).filter(|path| path.file_name().is_some_and(is_of_etcd));
        let mut places = PLACES.iter().map(|place| top.join(place)).chain(of_etcd).map(|place| place.join(name));
        places.find(|path| path.is_file()).with_context(|| format!("the input `{input}` has no program {name}"))
    }

    /// The same for one that an image is to run.
    pub(crate) fn checked_program(&self, input: &str, name: &str) -> Result<PathBuf> {
        let path = self.program(input, name)?;
        self.check(&read_file(&path)?).with_context(|| format!("{name} in the input `{input}`"))?;
        Ok(path)
    }

    /// Refuses a program that is for another processor, or for later versions of these libraries.
    pub(crate) fn check(&self, program: &[u8]) -> Result<()> {
        elf::check_machine(program, self.arch)?;
        for (name, needed) in elf::versions_needed(program)? {
            let Some(library) = self.library(&name) else { continue };
            let defined = elf::versions_defined(&read_file(&library)?)?;
            let lacking = billet_api::text::list(needed.iter().filter(|version| !defined.contains(version)));
            ensure!(lacking.is_empty(), "it needs {lacking} of {name}, and the image's is older");
        }
        Ok(())
    }

    fn library_folders(&self) -> Vec<PathBuf> {
        let inputs = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let shared = inputs.map(|input| input.path().join(library_folder(self.arch)));
        let mut folders: Vec<PathBuf> = shared.flat_map(|folder| [folder.join("systemd"), folder]).collect();
        folders.retain(|folder| folder.is_dir());
        folders.sort();
        folders
    }

    pub(crate) fn library(&self, name: &str) -> Option<PathBuf> {
        self.library_folders().into_iter().map(|folder| folder.join(name)).find(|path| path.is_file())
    }

    /// The libraries that a program needs, directly or not, by the names under which it asks for them.
    pub fn libraries_of(&self, program: &Path) -> Result<BTreeMap<String, PathBuf>> {
        let (mut found, mut pending) = (BTreeMap::new(), vec![program.to_owned()]);
        while let Some(path) = pending.pop() {
            for name in elf::needed(&read_file(&path)?)? {
                let library = self.library(&name).with_context(|| format!("no input has {name}"))?;
                if found.insert(name, library.clone()).is_none() {
                    pending.push(library);
                }
            }
        }
        Ok(found)
    }

    /// A command for a Debian program that uses the pinned loader and libraries, whatever this machine has.
    pub fn command(&self, input: &str, name: &str) -> Result<Command> {
        let mut command = Command::new(self.library(loader(self.arch).1).context("the input `libc` has no loader")?);
        command.arg("--library-path").arg(std::env::join_paths(self.library_folders())?);
        command.args(["--argv0", name]).arg(self.program(input, name)?).env_clear();
        Ok(command)
    }

    pub(crate) fn run(&self, input: &str, name: &str, arguments: &[&str]) -> Result<()> {
        let output = self.command(input, name)?.args(arguments).env("TZ", "UTC").output();
        let output = output.with_context(|| format!("cannot run {name}"))?;
        ensure!(output.status.success(), "{name} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(())
    }
}
