//! The two kernel images on the ESP, and the boot loader's entries that lead to them.
//!
//! FAT has no journal, so nothing is ever deleted. An image is overwritten only while no entry leads to it. An entry's
//! text depends on its side alone, and all else is in its name. A power cut can lose an entry that is being renamed,
//! and the one that the host would boot is never that.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

use crate::esp::Esp;

pub const FOLDER: &str = "loader/entries";
/// So that one power cut does not condemn a release.
pub const TRIES: u32 = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    A,
    B,
}

/// `billet-SEQUENCE-SIDE.conf`, with `+LEFT` or `+LEFT-DONE` before the dot while it is on trial.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    /// systemd-boot takes the highest, unless that has no tries left.
    pub sequence: u32,
    pub side: Side,
    /// None once it has proved itself.
    pub tries_left: Option<u32>,
    pub name: String,
}

impl Side {
    pub fn other(self) -> Self {
        if self == Self::A { Self::B } else { Self::A }
    }

    /// The path of its kernel image.
    pub fn image(self) -> String {
        format!("EFI/billet/{self}.efi")
    }

    fn text(self) -> String {
        format!("title Billet\nefi /{}\n", self.image())
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::A { "a" } else { "b" })
    }
}

impl Entry {
    fn new(sequence: u32, side: Side, tries_left: Option<u32>) -> Self {
        let counter = tries_left.map(|left| format!("+{left}")).unwrap_or_default();
        Self { sequence, side, tries_left, name: format!("billet-{sequence:06}-{side}{counter}.conf") }
    }

    /// Reads the name of a file, or the id that systemd-boot makes of it.
    pub fn parse(name: &str) -> Option<Self> {
        let inner = name.strip_prefix("billet-")?.strip_suffix(".conf")?;
        let (id, counter) = inner.split_once('+').map_or((inner, None), |(id, counter)| (id, Some(counter)));
        let (sequence, letter) = id.split_once('-')?;
        let side = [Side::A, Side::B].into_iter().find(|side| side.to_string() == letter)?;
        let tries_left =
            counter.map(|counter| counter.split('-').next().unwrap_or(counter).parse()).transpose().ok()?;
        Some(Self { sequence: sequence.parse().ok()?, side, tries_left, name: name.into() })
    }

    pub fn is_good(&self) -> bool {
        self.tries_left.is_none()
    }
}

/// systemd-boot's file, and its text. It has no default entry, which would be started even when its tries are spent.
/// With any timeout, a stray key would open the menu, and leave the machine waiting there. Whether to enrol Secure
/// Boot keys is for the agent to judge.
pub const LOADER_SETTINGS: (&str, &str) =
    ("loader/loader.conf", "timeout menu-disabled\neditor no\nsecure-boot-enroll off\n");

/// The entry that systemd-boot starts next.
pub fn next(entries: &[Entry]) -> Option<&Entry> {
    entries.iter().max_by_key(|entry| (entry.tries_left != Some(0), entry.sequence, entry.is_good()))
}

impl Esp<'_> {
    /// Puts the boot loader there, with a first kernel image for it to start.
    pub fn make_bootable(&self, loader: &[u8], uki: &[u8]) -> io::Result<()> {
        self.write(crate::esp::loader_path(loader), loader)?;
        self.write(LOADER_SETTINGS.0, LOADER_SETTINGS.1.as_bytes())?;
        self.write(&Side::A.image(), uki)?;
        self.write(&format!("{FOLDER}/{}", Entry::new(1, Side::A, None).name), Side::A.text().as_bytes())
    }

    pub fn entries(&self) -> io::Result<Vec<Entry>> {
        Ok(self.names(FOLDER)?.iter().filter_map(|name| Entry::parse(name)).collect())
    }

    /// Has this side started next, on trial.
    pub fn try_side(&self, side: Side) -> io::Result<()> {
        let last = self.entries()?.iter().map(|entry| entry.sequence).max().unwrap_or(0);
        self.retire(|entry| entry.side == side)?;
        self.add(&Entry::new(last + 1, side, Some(TRIES)))
    }

    /// Ends the trial of a side, for good.
    pub fn keep_side(&self, side: Side) -> io::Result<()> {
        let own: Vec<Entry> = self.entries()?.into_iter().filter(|entry| entry.side == side).collect();
        if !own.iter().any(Entry::is_good) {
            let last = self.entries()?.iter().map(|entry| entry.sequence).max().unwrap_or(0);
            self.add(&Entry::new(last + 1, side, None))?;
        }
        self.retire(|entry| entry.side == side && !entry.is_good())
    }

    /// Takes away every entry of a side, unless that would leave none that is good.
    pub fn drop_side(&self, side: Side) -> io::Result<()> {
        self.retire(|entry| entry.side == side)
    }

    fn add(&self, entry: &Entry) -> io::Result<()> {
        let (prefix, names) = (format!("spare-{}-", entry.side), self.names(FOLDER)?);
        let spare = names.into_iter().find(|name| name.starts_with(&prefix)).unwrap_or(format!("{prefix}0.off"));
        self.overwrite(&format!("{FOLDER}/{spare}"), &mut entry.side.text().as_bytes())?;
        self.rename(FOLDER, &spare, &entry.name)
    }

    fn retire(&self, is_meant: impl Fn(&Entry) -> bool) -> io::Result<()> {
        let (meant, rest): (Vec<Entry>, Vec<Entry>) = self.entries()?.into_iter().partition(is_meant);
        if !rest.iter().any(Entry::is_good) {
            return Err(io::Error::other("no good boot entry would be left"));
        }
        for entry in meant {
            let names = self.names(FOLDER)?;
            let free = (0..=names.len()).map(|n| format!("spare-{}-{n}.off", entry.side)).find(|n| !names.contains(n));
            self.rename(FOLDER, &entry.name, &free.unwrap_or_default())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_read_as_the_boot_loader_leaves_them() {
        let read = |name| Entry::parse(name).map(|entry| (entry.sequence, entry.side, entry.tries_left));
        assert_eq!(read("billet-000001-a.conf"), Some((1, Side::A, None)));
        assert_eq!(read("billet-000012-b+2.conf"), Some((12, Side::B, Some(2))));
        assert_eq!(read("billet-000012-b+0-2.conf"), Some((12, Side::B, Some(0))));
        for other in ["spare-a-0.off", "BILLET~1.CON", "billet-000001-c.conf", "billet-000001-a+.conf", "debian.conf"] {
            assert_eq!(read(other), None);
        }
    }

    #[test]
    fn updates_and_rollbacks_without_end_take_no_more_room_and_always_leave_a_good_entry() {
        let partition = tempfile::tempfile().unwrap();
        partition.set_len(4 << 20).unwrap();
        let esp = Esp::format_whole(&partition, 1).unwrap();
        esp.make_bootable(b"loader", b"first").and_then(|()| esp.close()).unwrap();
        let (esp, mut running) = (Esp::in_order(&partition).unwrap(), Side::A);
        let next = || next(&esp.entries().unwrap()).map(|entry| (entry.side, entry.is_good())).unwrap();
        for round in 1..30_u8 {
            let (idle, image) = (running.other(), vec![round; 600_000 + usize::from(round % 3) * 100_000]);
            esp.drop_side(idle).unwrap();
            assert!(esp.drop_side(running).is_err() && esp.try_side(running).is_err());
            esp.overwrite(&idle.image(), &mut &image[..]).unwrap();
            assert_eq!((next(), esp.read(&idle.image()).unwrap() == image), ((running, true), true));
            esp.try_side(idle).unwrap();
            assert_eq!(next(), (idle, false));
            if round % 4 != 0 {
                running = idle;
                esp.keep_side(running).unwrap();
                assert_eq!(next(), (running, true));
            }
        }
        assert!(esp.names(FOLDER).unwrap().len() <= 4);
    }
}
