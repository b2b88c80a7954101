//! Sends a log to an operator, a piece at a time.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use billet_api::enrol::control_plane::AUDIT_FOLDER;
use billet_api::ops::log_line::{self, Clock};
use billet_api::ops::{KEEP_ALIVE, LOGS, LogQuery};
use billet_api::text;
use billet_sys::{files, logs, paths, uptime};
use billet_wire::Stream;
use tokio::sync::mpsc::{self, Sender};

pub const PODS: &str = "/var/log/pods";
const PIECE: usize = 32 * 1024;
const POLL: Duration = Duration::from_millis(300);
const QUIET: Duration = Duration::from_secs(25);

enum Source {
    /// With the file before it beside it.
    Service(PathBuf),
    /// A folder with a file for each run, and how many runs to go back.
    Container(PathBuf, usize),
    /// A folder whose files sort by age.
    Audit(PathBuf),
}

impl Source {
    fn find(query: &LogQuery, pods: &Path) -> Result<Self> {
        let words: Vec<&str> = query.source.split('/').collect();
        let (namespace, pod, wanted) = match words[..] {
            ["audit"] => {
                ensure!(!query.previous, "the audit log goes on through reboots; leave out --previous");
                ensure!(Path::new(AUDIT_FOLDER).exists(), "no API server keeps an audit log on this host");
                return Ok(Self::Audit(AUDIT_FOLDER.into()));
            }
            [name] => {
                let folder = if query.previous { logs::PREVIOUS } else { paths::LOGS };
                let is_known = LOGS.contains(&name) || files::names(folder).contains(&format!("{name}.log"));
                ensure!(is_known, "there is no log {name:?}; give {}, or a pod as NAMESPACE/NAME", text::list(LOGS));
                ensure!(Path::new(folder).exists(), "DATA has no logs of an earlier boot");
                let is_timeless = name == "kernel" && query.previous && query.seconds.is_some();
                ensure!(!is_timeless, "the kernel's log of an earlier boot has no dates; leave out --since");
                return Ok(Self::Service(Path::new(folder).join(format!("{name}.log"))));
            }
            [namespace, pod] => (namespace, pod, None),
            [namespace, pod, container] => (namespace, pod, Some(container)),
            _ => bail!("a pod is given as NAMESPACE/NAME or NAMESPACE/NAME/CONTAINER"),
        };
        // No path is made of what the operator typed. A pod that was made again has a second folder for a while.
        let own = files::names(pods).into_iter().filter(|name| name.starts_with(&format!("{namespace}_{pod}_")));
        let folder = own.map(|name| pods.join(name)).max_by_key(|path| path.metadata().map(|found| found.mtime()).ok());
        let folder = folder.with_context(|| format!("this host has no log of the pod {namespace}/{pod}"))?;
        let all = files::names(&folder);
        let container = match wanted {
            Some(wanted) => all.iter().find(|name| *name == wanted),
            None => all.first().filter(|_| all.len() == 1),
        };
        let container = container.with_context(|| format!("add one of its containers: /{}", all.join(", /")))?;
        let source = Self::Container(folder.join(container), query.previous.into());
        ensure!(!source.paths().is_empty(), "the container has had no such run");
        Ok(source)
    }

    /// What only DATA has. That may hang, so it is left alone unless the operator asks for the past.
    fn earlier(&self, query: &LogQuery) -> Vec<PathBuf> {
        match self {
            Self::Service(path) if query.previous => logs::earlier(path, logs::PREVIOUS.as_ref()),
            Self::Service(path) if query.seconds.is_some() => logs::earlier(path, logs::CURRENT.as_ref()),
            _ => Vec::new(),
        }
    }

    /// The oldest first.
    fn paths(&self) -> Vec<PathBuf> {
        match self {
            Self::Service(path) => vec![path.with_extension("log.1"), path.clone()],
            Self::Audit(folder) => {
                let mut names = files::names(folder);
                names.sort();
                names.iter().filter(|name| name.starts_with("audit")).map(|name| folder.join(name)).collect()
            }
            Self::Container(folder, back) => {
                let mut runs: Vec<u64> =
                    files::names(folder).iter().filter_map(|name| name.strip_suffix(".log")?.parse().ok()).collect();
                runs.sort_unstable();
                Vec::from_iter(runs.iter().rev().nth(*back).map(|run| folder.join(format!("{run}.log"))))
            }
        }
    }
}

/// A pod that can write to the logs' folder must not be able to point a log at another file.
pub fn open_plain(path: &PathBuf) -> Option<File> {
    fs::canonicalize(path).is_ok_and(|real| real == *path && real.is_file()).then(|| File::open(path).ok())?
}

pub fn clock() -> Clock {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default();
    Clock { now, booted: now.saturating_sub(uptime()) }
}

pub fn blank(line: &str, secrets: &[String]) -> String {
    secrets.iter().fold(line.into(), |line: String, secret| line.replace(secret, "[secret]"))
}

pub fn open(query: &LogQuery, secrets: Vec<String>) -> Result<Stream> {
    let (source, query, (pieces, stream)) = (Source::find(query, PODS.as_ref())?, query.clone(), mpsc::channel(2));
    // DATA may hang, and must not take the rest of the agent with it.
    std::thread::Builder::new().spawn(move || Reader { source, secrets, pieces }.send(&query))?;
    Ok(Stream::Pieces(stream))
}

struct Reader {
    source: Source,
    secrets: Vec<String>,
    pieces: Sender<Vec<u8>>,
}

impl Reader {
    /// Ends with an error when the operator has gone.
    fn send(&self, query: &LogQuery) -> Result<()> {
        let paths = [self.source.earlier(query), self.source.paths()].concat();
        let mut all: Vec<File> = paths.iter().filter_map(open_plain).collect();
        if let Some(mut wanted) = query.lines {
            all.iter_mut().rev().try_for_each(|file| keep_last(file, &mut wanted))?;
        }
        if let Some(seconds) = query.seconds {
            skip_older(&mut all, clock(), Duration::from_secs(seconds.into()))?;
        }
        all.iter_mut().try_for_each(|file| self.drain(file).map(drop))?;
        let (mut file, mut spoke) = (all.pop(), Instant::now());
        while query.follow && !self.pieces.is_closed() {
            std::thread::sleep(POLL);
            let newest = self.source.paths().last().and_then(open_plain);
            if file.as_mut().map(|file| self.drain(file)).transpose()? == Some(true) {
                spoke = Instant::now();
            } else if spoke.elapsed() > QUIET {
                self.pieces.blocking_send(vec![KEEP_ALIVE, b'\n'])?;
                spoke = Instant::now();
            }
            let identity = |file: &Option<File>| Some(file.as_ref()?.metadata().ok()?.ino());
            if newest.is_some() && identity(&newest) != identity(&file) {
                file = newest;
            }
        }
        Ok(())
    }

    /// Sends the whole lines from where the file stands, and returns whether there were any.
    fn drain(&self, file: &mut File) -> Result<bool> {
        let (mut reader, mut line, mut piece, mut any) = (BufReader::new(file), Vec::new(), String::new(), false);
        loop {
            line.clear();
            let length = reader.by_ref().take(PIECE as u64).read_until(b'\n', &mut line)?;
            let is_whole = line.ends_with(b"\n") || length == PIECE;
            if is_whole {
                piece += &self.clean(&String::from_utf8_lossy(&line));
            }
            if piece.len() >= PIECE || (!is_whole && !piece.is_empty()) {
                any = true;
                self.pieces.blocking_send(std::mem::take(&mut piece).into_bytes())?;
            }
            if !is_whole {
                reader.seek(SeekFrom::Current(-i64::try_from(length)?))?;
                return Ok(any);
            }
        }
    }

    fn clean(&self, line: &str) -> String {
        // A runtime writes the time, the stream, and P before a part of a line or F before its end.
        let line = match (&self.source, &line.splitn(4, ' ').collect::<Vec<&str>>()[..]) {
            (Source::Service(_) | Source::Audit(_), _) => line,
            (_, [_, _, "P", part]) => part.trim_end_matches('\n'),
            (_, [_, _, "F", end]) => end,
            _ => "",
        };
        blank(line, &self.secrets)
    }
}

/// Moves on to the first line that is within this `age`.
fn skip_older(all: &mut [File], clock: Clock, age: Duration) -> io::Result<()> {
    for file in all {
        let (mut reader, mut line) = (BufReader::new(file), Vec::new());
        while reader.by_ref().take(PIECE as u64).read_until(b'\n', &mut line)? > 0 {
            if log_line::time(&String::from_utf8_lossy(&line), clock).is_some_and(|at| at + age >= clock.now) {
                return reader.seek(SeekFrom::Current(-(line.len() as i64))).map(drop);
            }
            line.clear();
        }
    }
    Ok(())
}

/// Moves to where the last `wanted` lines begin, and counts off those that the file has.
fn keep_last(file: &mut File, wanted: &mut usize) -> io::Result<()> {
    let (length, mut block) = (file.metadata()?.len(), [0; 4096]);
    let mut start = length;
    while start > 0 && *wanted > 0 {
        let count = start.min(4096);
        let block = block.get_mut(..usize::try_from(count).unwrap_or(0)).unwrap_or_default();
        file.read_exact_at(block, start - count)?;
        for byte in block.iter().rev() {
            *wanted -= usize::from(*byte == b'\n' && start < length);
            if *wanted == 0 {
                break;
            }
            start -= 1;
        }
    }
    *wanted = wanted.saturating_sub((length > 0).into());
    file.seek(SeekFrom::Start(start)).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(source: Source, lines: Option<usize>) -> String {
        let (pieces, mut stream) = mpsc::channel(100);
        Reader { source, secrets: vec!["hunter2".into()], pieces }
            .send(&LogQuery { lines, ..LogQuery::default() })
            .unwrap();
        String::from_utf8(std::iter::from_fn(|| stream.try_recv().ok()).flatten().collect()).unwrap()
    }

    #[test]
    fn the_last_lines_are_counted_across_both_files() {
        let folder = tempfile::tempdir().unwrap();
        let lines: Vec<String> = (0..3000).map(|n| format!("line {n}\n")).collect();
        fs::write(folder.path().join("a.log.1"), lines[..2000].concat()).unwrap();
        fs::write(folder.path().join("a.log"), lines[2000..].concat()).unwrap();
        for wanted in [0, 1, 2, 999, 1000, 1001, 2999, 3000, 5000] {
            let text = read(Source::Service(folder.path().join("a.log")), Some(wanted));
            assert_eq!(text, lines[3000_usize.saturating_sub(wanted)..].concat(), "{wanted}");
        }
    }

    #[test]
    fn older_lines_are_skipped_with_what_goes_on_from_them() {
        let folder = tempfile::tempdir().unwrap();
        let texts = ["[1.0] a\n trace\n[5.0] b\n", " trace\n[9.0] c\n trace\n"];
        for (age, expected) in
            [(9, texts.concat()), (5, format!("[5.0] b\n{}", texts[1])), (1, texts[1][7..].into()), (0, String::new())]
        {
            let write = |(name, text)| {
                fs::write(folder.path().join(name), text).and(File::open(folder.path().join(name))).unwrap()
            };
            let mut all = [("1", texts[0]), ("2", texts[1])].map(write);
            skip_older(
                &mut all,
                Clock { now: Duration::from_secs(10), booted: Duration::ZERO },
                Duration::from_secs(age),
            )
            .unwrap();
            assert_eq!(all.map(|file| io::read_to_string(file).unwrap()).concat(), expected, "{age}");
        }
    }

    #[test]
    fn the_audit_log_is_read_in_the_order_of_its_files() {
        let folder = tempfile::tempdir().unwrap();
        for (name, line) in [("", "c\n"), ("-2027-02-01T00-00-00.000", "b\n"), ("-2027-01-01T00-00-00.000", "a\n")] {
            fs::write(folder.path().join(format!("audit{name}.log")), line).unwrap();
        }
        assert_eq!(read(Source::Audit(folder.path().into()), None), "a\nb\nc\n");
    }

    #[test]
    fn a_pods_log_is_found_by_name_and_shows_no_secret_and_no_other_file() {
        let pods = tempfile::tempdir().unwrap();
        let folder = pods.path().join("ns_web_1234/app");
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("9.log"), "t stdout F old\n").unwrap();
        fs::write(folder.join("10.log"), "t stdout P a \nt stdout F hunter2\nt stderr F unfinish").unwrap();
        let find = |source: &str, previous| {
            Source::find(&LogQuery { source: source.into(), previous, ..LogQuery::default() }, pods.path())
        };
        assert_eq!(read(find("ns/web", false).unwrap(), None), "a [secret]\n");
        assert_eq!(read(find("ns/web/app", true).unwrap(), None), "old\n");
        for wrong in ["ns/we", "ns/web/..", "../../state/identity.json", "..", ""] {
            assert!(find(wrong, false).is_err(), "{wrong}");
        }
        std::os::unix::fs::symlink(folder.join("9.log"), folder.join("11.log")).unwrap();
        assert_eq!(read(find("ns/web", false).unwrap(), None), "");
    }
}
