//! Logs: two files of bounded size in memory for each. DATA has a copy of those, and the files that came before them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::paths::{self, LOGS_TURNED};
use crate::{console, files, now};

/// The size at which `NAME.log` becomes `NAME.log.1`.
pub const LIMIT: u64 = 256 * 1024;
/// DATA keeps a log's files up to `NAME.log.15`.
const GENERATIONS: u32 = 15;
pub const CURRENT: &str = "/var/lib/billet/logs/current";
pub const PREVIOUS: &str = "/var/lib/billet/logs/previous";
/// Lies among the logs, and says why their boot ended.
const FAREWELL: &str = "shutdown";

pub fn append(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if fs::metadata(path).is_ok_and(|file| file.len() + bytes.len() as u64 > LIMIT) {
        fs::rename(path, path.with_extension("log.1"))?;
    }
    File::options().append(true).create(true).open(path)?.write_all(bytes)
}

/// A line of PID 1's own, for the console and the agent's log.
pub fn announce(line: &str) {
    console::line(line);
    let line = format!("{} init: {}\n", billet_api::text::timestamp(now()), billet_api::text::plain(line));
    let _ = append(&Path::new(paths::LOGS).join("agent.log"), line.as_bytes());
}

/// Notes why this boot ends, unless a cause has been given.
pub fn farewell(cause: &str) {
    let _ = File::create_new(Path::new(paths::LOGS).join(FAREWELL)).map(|mut file| file.write_all(cause.as_bytes()));
}

/// Why the last boot ended. Empty if DATA knows of none.
pub fn last_shutdown() -> String {
    match files::attribute(Path::new(PREVIOUS).join(FAREWELL)) {
        cause if !cause.is_empty() || !Path::new(PREVIOUS).exists() => cause,
        _ => "it was not shut down: a power cut, a reset, a kernel panic or the watchdog".into(),
    }
}

/// The cause that the last boot left on a DATA which is mounted at `root`, before [`turn_over`].
pub fn cause_on(root: &Path) -> String {
    files::attribute(root.join(CURRENT.trim_start_matches(files::DATA).trim_start_matches('/')).join(FAREWELL))
}

/// Makes the copy on DATA that of the previous boot.
pub fn turn_over() {
    if !Path::new(LOGS_TURNED).exists() && Path::new(CURRENT).exists() {
        let _ = (fs::remove_dir_all(PREVIOUS), fs::rename(CURRENT, PREVIOUS));
    }
    let _ = fs::write(LOGS_TURNED, "");
}

/// The inode and the size that each log had when it was last copied.
#[derive(Default)]
pub struct Copied(BTreeMap<String, (u64, u64)>);

impl Copied {
    /// Brings the copy on DATA up to date, as far as there is room.
    pub fn save(&mut self) {
        for name in files::names(paths::LOGS) {
            let log = Path::new(paths::LOGS).join(&name);
            let Ok(stamp) = log.metadata().map(|file| (file.ino(), file.len())) else { continue };
            let is_due = self.0.get(&name) != Some(&stamp) && Path::new(LOGS_TURNED).exists();
            if is_due
                && fs::create_dir_all(CURRENT).and_then(|()| mirror(&log, &Path::new(CURRENT).join(&name))).is_ok()
            {
                self.0.insert(name, stamp);
            }
        }
    }
}

/// A file is known by its first bytes.
fn begins_with(file: &File, copy: &File) -> io::Result<bool> {
    let copied = copy.metadata()?.len();
    let head = |file: &File| {
        let mut bytes = vec![0; usize::try_from(copied.min(256)).unwrap_or(0)];
        file.read_exact_at(&mut bytes, 0).ok().map(|()| bytes)
    };
    Ok(copied <= file.metadata()?.len() && head(file) == head(copy))
}

/// The files in `folder` that came before the two of this log, the oldest first.
pub fn earlier(log: &Path, folder: &Path) -> Vec<PathBuf> {
    let kept = |number: u32| folder.join(log.file_name().unwrap_or_default()).with_added_extension(number.to_string());
    let mut all: Vec<PathBuf> = (2..=GENERATIONS).rev().map(kept).collect();
    // Until the next copy is made, the one before it has this name.
    if let (Ok(file), Ok(copy)) = (File::open(log.with_added_extension("1")), File::open(kept(1))) {
        all.extend(begins_with(&file, &copy).is_ok_and(|is_copy| !is_copy).then(|| kept(1)));
    }
    all
}

/// Writes only what is new, to spare flash memory.
fn mirror(from: &Path, to: &Path) -> io::Result<()> {
    let mut source = File::open(from)?;
    if File::open(to).is_ok_and(|copy| begins_with(&source, &copy).is_ok_and(|is_copy| !is_copy)) {
        if to.extension().is_some_and(|number| number == "1") {
            let kept = |number: u32| to.with_extension(number.to_string());
            (1..GENERATIONS).rev().for_each(|number| drop(fs::rename(kept(number), kept(number + 1))));
        } else {
            fs::remove_file(to)?;
        }
    }
    let mut copy = File::options().write(true).create(true).truncate(false).open(to)?;
    let copied = copy.metadata()?.len();
    if copied < source.metadata()?.len() {
        source.seek(SeekFrom::Start(copied)).and(copy.seek(SeekFrom::Start(copied)))?;
        io::copy(&mut source, &mut copy)?;
        copy.sync_data()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_files_that_memory_gives_up_stay_on_the_disk_in_order_and_within_a_bound() {
        let (memory, disk) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (log, second) = (memory.path().join("a.log"), memory.path().join("a.log.1"));
        let kept =
            || earlier(&log, disk.path()).iter().filter_map(|path| fs::read_to_string(path).ok()).collect::<Vec<_>>();
        for number in 0..20_u32 {
            fs::write(&second, format!("{number}\n")).unwrap();
            let last = |count: u32| Vec::from_iter((number.saturating_sub(count)..number).map(|n| format!("{n}\n")));
            assert_eq!(kept(), last(GENERATIONS));
            mirror(&second, &disk.path().join("a.log.1")).unwrap();
            assert_eq!(kept(), last(GENERATIONS - 1));
        }
    }

    #[test]
    fn the_copy_follows_a_log_that_grows_and_starts_anew() {
        let folder = tempfile::tempdir().unwrap();
        let [from, to] = ["from", "to"].map(|name| folder.path().join(name));
        for text in ["", "a\n", "a\nb\n", "c\n", "d\ne\nf\n", "g\nh\ni\n"] {
            fs::write(&from, text).unwrap();
            mirror(&from, &to).unwrap();
            assert_eq!(fs::read_to_string(&to).unwrap(), text);
        }
    }
}
