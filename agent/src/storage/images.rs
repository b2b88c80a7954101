//! File systems in files, for tests that damage them. debugfs, and not Billet's own reader, says what they hold.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use billet_disk::ext4::BLOCK;
use billet_disk::layout::Part;
use nix::unistd::{Whence, lseek};
use tempfile::NamedTempFile;

/// Contents by path.
pub type Tree = BTreeMap<String, Vec<u8>>;

pub fn path() -> String {
    format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap())
}

fn run(program: &str, arguments: &[&str]) -> (bool, String) {
    let output = Command::new(program).env("PATH", path()).args(arguments).output();
    let output = output.unwrap_or_else(|error| panic!("{program}: {error}; install the package e2fsprogs"));
    (output.status.success(), String::from_utf8_lossy(&output.stdout).into_owned())
}

pub fn plant(folder: &Path, tree: &Tree) {
    for (path, bytes) in tree {
        fs::create_dir_all(folder.join(path).parent().unwrap()).unwrap();
        fs::write(folder.join(path), bytes).unwrap();
    }
}

pub fn tree(folder: &Path) -> Tree {
    let mut all = Tree::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().unwrap().is_dir() {
            all.extend(tree(&entry.path()).into_iter().map(|(path, bytes)| (format!("{name}/{path}"), bytes)));
        } else {
            all.insert(name, fs::read(entry.path()).unwrap_or_default());
        }
    }
    all
}

pub struct Image(NamedTempFile);

impl Image {
    pub fn blank(mib: u64) -> Self {
        let file = NamedTempFile::new().unwrap();
        file.as_file().set_len(mib << 20).unwrap();
        Self(file)
    }

    /// As the first release formats it: its command, with the defaults of its image's `mke2fs.conf`.
    pub fn released(part: Part, mib: u64, files: &Tree) -> Self {
        let image = Self::blank(mib);
        let seed = tempfile::tempdir().unwrap();
        plant(seed.path(), files);
        let command = ["-q", "-F", "-t", "ext4", "-b", "4096", "-m", "1", "-L", part.label()];
        let defaults = ["-O", "metadata_csum_seed,orphan_file"];
        let rest = ["-d", seed.path().to_str().unwrap(), "-E", "nodiscard,lazy_journal_init=1", image.path()];
        assert!(run("mke2fs", &[&command[..], &defaults, &rest].concat()).0);
        image
    }

    pub fn path(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    pub fn file(&self) -> &File {
        self.0.as_file()
    }

    /// The blocks that are not all zeros, by their offsets.
    pub fn blocks(&self) -> BTreeMap<u64, Vec<u8>> {
        let mut blocks = BTreeMap::new();
        let mut end = 0;
        while let Ok(start) = lseek(self.file(), end, Whence::SeekData) {
            end = lseek(self.file(), start, Whence::SeekHole).unwrap();
            for offset in (start.cast_unsigned()..end.cast_unsigned()).step_by(BLOCK) {
                let mut block = vec![0; BLOCK];
                self.file().read_exact_at(&mut block, offset).unwrap();
                if block != [0; BLOCK] {
                    blocks.insert(offset, block);
                }
            }
        }
        blocks
    }

    pub fn copy(&self) -> Self {
        let copy = Self::blank(self.file().metadata().unwrap().len() >> 20);
        self.blocks().iter().for_each(|(offset, block)| copy.write(*offset, block));
        copy
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) {
        self.file().write_all_at(bytes, offset).unwrap();
    }

    /// Noise and zeros over each sector that holds anything, and noise over each such block, as on a disk with sectors
    /// of 4 KiB.
    pub fn faults(&self) -> Vec<(u64, Vec<u8>)> {
        let mut faults = Vec::new();
        for (start, block) in self.blocks() {
            faults.push((start, noise(start, BLOCK)));
            for (offset, _) in (start..).step_by(512).zip(block.chunks(512)).filter(|(_, sector)| *sector != [0; 512]) {
                faults.extend([(offset, noise(offset, 512)), (offset, vec![0; 512])]);
            }
        }
        faults
    }

    pub fn debugfs(&self, requests: &str) -> String {
        let script = NamedTempFile::new().unwrap();
        fs::write(&script, requests).unwrap();
        run("debugfs", &["-w", "-f", script.path().to_str().unwrap(), self.path()]).1
    }

    /// The offset of the first block of a file or a folder.
    pub fn block_of(&self, path: &str) -> u64 {
        self.debugfs(&format!("bmap {path} 0")).lines().last().unwrap().parse::<u64>().unwrap() * 4096
    }

    pub fn inode_of(&self, path: &str) -> u64 {
        let answer = self.debugfs(&format!("imap {path}"));
        let (block, offset) = answer.split_once("at block ").unwrap().1.trim().split_once(", offset 0x").unwrap();
        block.parse::<u64>().unwrap() * 4096 + u64::from_str_radix(offset, 16).unwrap()
    }

    /// Copies its files into a folder, as mounting would show them.
    pub fn extract(&self) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        run("debugfs", &["-R", &format!("rdump / {}", folder.path().display()), self.path()]);
        folder
    }

    /// What e2fsck still finds, if anything.
    pub fn errors(&self) -> Option<String> {
        let (is_clean, report) = run("e2fsck", &["-f", "-n", self.path()]);
        (!is_clean).then_some(report)
    }
}

pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// A device whose block at this offset cannot be read until it is written whole, as the kernel presents a bad sector.
pub struct Unreadable<'a>(pub &'a File, pub std::cell::Cell<Option<u64>>);

impl Unreadable<'_> {
    fn is_hit(&self, offset: u64, length: usize) -> bool {
        self.1.get().is_some_and(|bad| offset < bad + BLOCK as u64 && bad < offset + length as u64)
    }
}

impl FileExt for Unreadable<'_> {
    fn read_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
        if self.is_hit(offset, bytes.len()) { Err(nix::Error::EIO.into()) } else { self.0.read_at(bytes, offset) }
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        if self.is_hit(offset, bytes.len()) {
            if !offset.is_multiple_of(BLOCK as u64) || !bytes.len().is_multiple_of(BLOCK) {
                return Err(nix::Error::EIO.into());
            }
            self.1.set(None);
        }
        self.0.write_at(bytes, offset)
    }
}
