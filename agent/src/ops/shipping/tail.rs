//! Takes the lines that the logs in memory have gained.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use billet_api::ops::log_line::{self, Clock, Severity};
use billet_sys::{files, logs};
use serde::{Deserialize, Serialize};

use super::spool::Record;
use crate::ops::logs::{blank, open_plain};

/// What rsyslog takes by default, less a header. A longer line goes as several.
const MAX_LINE: usize = 7000;

/// For each log, the inode of the file that was last read, and how far.
#[derive(Default, Serialize, Deserialize)]
pub struct Tail(BTreeMap<String, (u64, u64)>);

impl Tail {
    pub fn take(&mut self, folder: &Path, clock: Clock, secrets: &[String]) -> Vec<Record> {
        let mut records = Vec::new();
        for name in files::names(folder).iter().filter_map(|file| file.strip_suffix(".log")) {
            let mut add = |text: &str, severity: Severity, time| {
                let microseconds = u64::try_from(std::time::Duration::as_micros(&time)).unwrap_or(0);
                let mut rest = text;
                while !rest.is_empty() {
                    let (piece, after) = rest.split_at(rest.floor_char_boundary(MAX_LINE));
                    records.push(Record { microseconds, log: name.into(), severity, text: piece.into() });
                    rest = after;
                }
            };
            let (bytes, has_gap) = self.gained(folder, name);
            if has_gap {
                add("billet: lines may be missing here, because they came too fast", Severity::Warning, clock.now);
            }
            let (mut time, mut severity) = (clock.now, Severity::Info);
            for line in String::from_utf8_lossy(&bytes).lines() {
                if let Some(own) = log_line::time(line, clock) {
                    (time, severity) = (own, log_line::severity(line));
                }
                add(&blank(line, secrets), severity, time);
            }
        }
        records
    }

    /// Whole lines only. Also returns whether the file that was last read is gone.
    fn gained(&mut self, folder: &Path, name: &str) -> (Vec<u8>, bool) {
        let open = |end: &str| {
            let file = open_plain(&folder.join(format!("{name}.{end}")))?;
            Some((file.metadata().ok()?.ino(), file))
        };
        // In this order, a file that is renamed meanwhile is found twice, and not missed.
        let mut all: Vec<(u64, File)> = ["log", "log.1"].into_iter().filter_map(open).collect();
        all.dedup_by_key(|(inode, _)| *inode);
        all.reverse();
        let known = self.0.get(name).copied();
        let first = known.and_then(|(known, _)| all.iter().position(|(inode, _)| *inode == known));
        let (mut bytes, mut start) = (Vec::new(), first.and(known).map_or(0, |(_, offset)| offset));
        let mut marks = Vec::new();
        for (inode, file) in all.iter_mut().skip(first.unwrap_or(0)) {
            marks.push((bytes.len(), *inode, start));
            let _ = file
                .seek(SeekFrom::Start(std::mem::take(&mut start)))
                .and_then(|_| file.take(2 * logs::LIMIT).read_to_end(&mut bytes));
        }
        bytes.truncate(bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1));
        if let Some((from, inode, start)) = marks.into_iter().rfind(|(from, ..)| *from <= bytes.len()) {
            self.0.insert(name.into(), (inode, start + (bytes.len() - from) as u64));
        }
        (bytes, known.is_some() && first.is_none())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const CLOCK: Clock = Clock { now: Duration::from_secs(100), booted: Duration::ZERO };

    #[test]
    fn each_line_is_taken_once_however_it_is_written_and_its_file_is_turned_over() {
        // A file system on a disk gives a new file the inode of a deleted one.
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let mut random = fastrand::Rng::with_seed(25);
        let lines: Vec<String> =
            (0..9000).map(|number| format!("{number} {}", "é".repeat(random.usize(..200)))).collect();
        let (text, mut tail, mut taken) = (lines.join("\n") + "\n", Tail::default(), Vec::new());
        let mut rest = text.as_bytes();
        while !rest.is_empty() {
            let (piece, after) = rest.split_at(random.usize(1..4096).min(rest.len()));
            logs::append(&folder.path().join("a.log"), piece).unwrap();
            rest = after;
            if random.u8(..8) == 0 || rest.is_empty() {
                taken.extend(tail.take(folder.path(), CLOCK, &[]).into_iter().map(|record| record.text));
            }
        }
        assert!(taken == lines, "{} of {} lines", taken.len(), lines.len());
    }

    #[test]
    fn a_secret_is_blanked_a_trace_keeps_its_time_and_a_gap_is_told() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("a.log"), "[2.0] hunter2\n trace\nunfinished").unwrap();
        let records = Tail([("a".into(), (0, 0))].into()).take(folder.path(), CLOCK, &["hunter2".into()]);
        let found: Vec<(u64, &str)> = records.iter().map(|record| (record.microseconds, &*record.text)).collect();
        assert!(found[0].1.contains("may be missing"));
        assert_eq!(found[1..], [(2_000_000, "[2.0] [secret]"), (2_000_000, " trace")]);
    }
}
