//! The lines that are yet to be shipped: numbered segments with a line of JSON for each, and a cursor for each reader.
//!
//! A cursor moves only after its lines have arrived, so a crash or a power cut can repeat lines, and skips none.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use billet_api::ops::log_line::Severity;
use billet_sys::files;
use serde::{Deserialize, Serialize};

const SEGMENT: u64 = 256 * 1024;
/// It is in the name of each file, so that another release leaves them alone.
const VERSION: &str = "v1";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// Since the epoch.
    pub microseconds: u64,
    pub log: String,
    pub severity: Severity,
    pub text: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    segment: u64,
    offset: u64,
}

pub struct Spool {
    folder: PathBuf,
    /// The most segments.
    limit: usize,
    readers: Vec<&'static str>,
    /// The segment that is written to. It is never one from before, which may end in half a line.
    open: Option<(File, u64)>,
}

impl Spool {
    pub fn new(folder: &Path, limit: usize, readers: &[&'static str]) -> Self {
        Self { folder: folder.into(), limit, readers: readers.into(), open: None }
    }

    fn path(&self, segment: u64) -> PathBuf {
        self.folder.join(format!("{VERSION}-{segment}.jsonl"))
    }

    fn cursor_path(&self, reader: &str) -> PathBuf {
        self.folder.join(format!("{VERSION}-{reader}.json"))
    }

    fn cursor(&self, reader: &str) -> Option<Cursor> {
        files::read_json(self.cursor_path(reader)).ok()
    }

    /// The oldest first.
    fn segments(&self) -> Vec<u64> {
        let number =
            |name: &String| name.strip_prefix(VERSION)?.strip_prefix('-')?.strip_suffix(".jsonl")?.parse().ok();
        let mut all: Vec<u64> = files::names(&self.folder).iter().filter_map(number).collect();
        all.sort_unstable();
        all
    }

    pub fn append(&mut self, records: &[Record]) -> Result<()> {
        let mut pending = Vec::new();
        for (index, record) in records.iter().enumerate() {
            serde_json::to_writer(&mut pending, record)?;
            pending.push(b'\n');
            if pending.len() as u64 >= SEGMENT / 4 || index + 1 == records.len() {
                self.write(&std::mem::take(&mut pending))
                    .with_context(|| format!("cannot write to {}", self.folder.display()))?;
            }
        }
        Ok(())
    }

    fn write(&mut self, lines: &[u8]) -> Result<()> {
        let (mut file, size) = match self.open.take().filter(|(_, size)| *size < SEGMENT) {
            Some(open) => open,
            None => (self.begin_segment()?, 0),
        };
        file.write_all(lines)?;
        file.sync_data()?;
        self.open = Some((file, size + lines.len() as u64));
        Ok(())
    }

    /// Also removes the segments that all have read, and the oldest ones past the limit.
    fn begin_segment(&self) -> Result<File> {
        fs::create_dir_all(&self.folder)?;
        let (all, cursors) =
            (self.segments(), self.readers.iter().map(|reader| self.cursor(reader).unwrap_or_default().segment));
        let (needed, excess) = (cursors.clone().min().unwrap_or(0), (all.len() + 1).saturating_sub(self.limit));
        let next = all.last().copied().max(cursors.max()).unwrap_or(0) + 1;
        for (index, segment) in all.into_iter().enumerate() {
            if segment < needed || index < excess {
                fs::remove_file(self.path(segment))?;
            }
        }
        let file = File::create_new(self.path(next))?;
        File::open(&self.folder)?.sync_all()?;
        Ok(file)
    }

    /// The next lines for a reader, at most a segment's, and where it stands once they have arrived.
    pub fn read(&self, reader: &str) -> Result<(Vec<Record>, Cursor)> {
        let (known, all) = (self.cursor(reader), self.segments());
        let mut cursor = known.unwrap_or_default();
        let has_gap = known.is_some() && all.first().is_some_and(|oldest| *oldest > cursor.segment);
        for segment in all.into_iter().filter(|segment| *segment >= known.unwrap_or_default().segment) {
            let start = if segment == cursor.segment { cursor.offset } else { 0 };
            let (mut file, mut bytes) = (File::open(self.path(segment))?, Vec::new());
            file.seek(SeekFrom::Start(start))?;
            file.take(2 * SEGMENT).read_to_end(&mut bytes)?;
            cursor = Cursor { segment, offset: start + bytes.len() as u64 };
            let mut records: Vec<Record> =
                bytes.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()).collect();
            let Some(microseconds) = records.first().map(|first| first.microseconds) else { continue };
            if has_gap {
                let text = "billet: lines may be missing here, because the spool was full".into();
                records.insert(0, Record { microseconds, log: "agent".into(), severity: Severity::Warning, text });
            }
            return Ok((records, cursor));
        }
        Ok((Vec::new(), cursor))
    }

    pub fn commit(&self, reader: &str, cursor: Cursor) -> Result<()> {
        files::write(self.cursor_path(reader), serde_json::to_vec(&cursor)?, files::PUBLIC)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(numbers: std::ops::Range<u64>) -> Vec<Record> {
        numbers
            .map(|microseconds| Record {
                microseconds,
                log: "a".into(),
                severity: Severity::Info,
                text: "x".repeat(900),
            })
            .collect()
    }

    fn drain(spool: &Spool, reader: &str) -> Vec<Record> {
        let mut all = Vec::new();
        loop {
            let (records, next) = spool.read(reader).unwrap();
            if records.is_empty() {
                return all;
            }
            all.extend(records);
            spool.commit(reader, next).unwrap();
        }
    }

    #[test]
    fn a_reader_that_is_away_loses_only_the_oldest_lines_and_is_told() {
        let folder = tempfile::tempdir().unwrap();
        let mut spool = Spool::new(folder.path(), 4, &["quick", "away"]);
        spool.append(&lines(0..1)).unwrap();
        assert_eq!([drain(&spool, "quick"), drain(&spool, "away")], [lines(0..1), lines(0..1)]);
        for start in (1..3001).step_by(100) {
            spool.append(&lines(start..start + 100)).unwrap();
            assert_eq!(drain(&spool, "quick"), lines(start..start + 100));
            assert!(spool.segments().len() <= 4);
        }
        let late = drain(&spool, "away");
        assert!(late[0].text.contains("the spool was full") && late.len() > 750);
        assert_eq!(late[1..], lines(late[1].microseconds..3001));
    }

    #[test]
    fn a_spool_of_version_1_goes_on_after_a_power_cut() {
        let folder = tempfile::tempdir().unwrap();
        for name in ["v1-7.jsonl", "v1-syslog.json"] {
            fs::copy(Path::new("../tests/fixtures/v2/spool").join(name), folder.path().join(name)).unwrap();
        }
        let mut spool = Spool::new(folder.path(), 4, &["syslog"]);
        spool.append(&lines(5..6)).unwrap();
        let unsent =
            Record { microseconds: 2, log: "kernel".into(), severity: Severity::Warning, text: "unsent".into() };
        assert_eq!(spool.read("syslog").unwrap().0, spool.read("syslog").unwrap().0);
        assert_eq!(drain(&spool, "syslog"), [vec![unsent], lines(5..6)].concat());
    }
}
