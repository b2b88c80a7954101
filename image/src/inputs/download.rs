//! Downloads into the cache. A file is used only after its hash has been checked, however it got there.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use ureq::tls::{RootCerts, TlsConfig};

use crate::{cache, sha256_file};

/// Failures in a row, with nothing gained, before a download is given up.
const ATTEMPTS: u32 = 4;
const MAX_SIZE: u64 = 2 << 30;

/// The server has no such file.
#[derive(Debug, thiserror::Error)]
#[error("{0} was not found")]
pub struct Gone(String);

pub struct Downloader {
    folder: PathBuf,
    offline: bool,
    agent: ureq::Agent,
    pause: Duration,
}

impl Downloader {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, and what is downloaded is public")]
    pub fn new(folder: PathBuf, offline: bool) -> Self {
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .timeout_connect(Some(Duration::from_secs(30)))
            .timeout_recv_response(Some(Duration::from_secs(120)))
            // This ends a stalled transfer. One that is only slow resumes where it was.
            .timeout_recv_body(Some(Duration::from_secs(600)));
        Self { folder, offline, agent: config.build().into(), pause: Duration::from_secs(1) }
    }

    pub fn is_offline(&self) -> bool {
        self.offline
    }

    pub fn start_of(&self, url: &str, limit: usize) -> Result<Vec<u8>> {
        let (response, mut bytes) = (self.agent.get(url).call()?, Vec::new());
        ensure!(response.status().is_success(), "the server answers {}", response.status());
        response.into_body().into_reader().take(limit as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Fetches an index, which changes and so is not cached.
    pub fn index(&self, url: &str) -> Result<Vec<u8>> {
        ensure!(!self.offline, "--offline forbids fetching {url}");
        let mut file = tempfile::tempfile()?;
        self.transfer(url.rsplit('/').next().unwrap_or(url), url, &mut file)?;
        let mut bytes = Vec::new();
        file.rewind()?;
        file.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// The cached file with this hash. `location`, a URL or a path, is asked for only if it must be fetched.
    pub fn verified(&self, title: &str, sha256: &str, location: impl FnOnce() -> Result<String>) -> Result<PathBuf> {
        let path = self.folder.join(sha256);
        let is_good = |path: &Path| File::open(path).and_then(|file| sha256_file(&file)).is_ok_and(|sum| sum == sha256);
        if is_good(&path) {
            return Ok(path);
        }
        let location = location()?;
        let remote = location.contains("://");
        let state = if path.exists() { "damaged in" } else { "not in" };
        ensure!(!(self.offline && remote), "it is {state} the cache, and --offline forbids fetching it");

        let _lock = cache::lock(&self.folder)?;
        if is_good(&path) {
            return Ok(path);
        }
        // It outlives a break or Ctrl-C on purpose: the next build resumes it.
        let partial = path.with_extension("part");
        let mut file = File::options().read(true).append(true).create(true).open(&partial)?;
        let mut found = String::new();
        // The first round may build on a damaged start, or be damaged on the way.
        for _ in 0..2 {
            if remote {
                self.transfer(title, &location, &mut file)?;
            } else {
                io::copy(&mut File::open(&location).with_context(|| format!("cannot read {location}"))?, &mut file)?;
            }
            found = sha256_file(&file)?;
            if found == sha256 {
                cache::remove(&path)?;
                fs::rename(&partial, &path)?;
                return Ok(path);
            }
            file.set_len(0)?;
        }
        fs::remove_file(&partial)?;
        bail!("{location} has the hash {found}, not the pinned {sha256}")
    }

    /// Completes `file` from `url`, resuming after each break.
    fn transfer(&self, title: &str, url: &str, file: &mut File) -> Result<()> {
        let (mut failures, mut furthest) = (0, file.metadata()?.len());
        loop {
            let error = match self.request(title, url, file) {
                Err(error) if !error.is::<Gone>() => error,
                done => return done,
            };
            let reached = file.metadata()?.len();
            failures = if reached > furthest { 0 } else { failures + 1 };
            furthest = furthest.max(reached);
            if failures == ATTEMPTS {
                return Err(error.context(format!("cannot fetch {url}")));
            }
            billet_files::note!("Fetching {title} broke off ({error:#}); trying again");
            std::thread::sleep(self.pause * failures);
        }
    }

    fn request(&self, title: &str, url: &str, file: &mut File) -> Result<()> {
        let have = file.seek(SeekFrom::End(0))?;
        let request = self.agent.get(url);
        let response = if have > 0 { request.header("Range", format!("bytes={have}-")) } else { request }.call()?;
        let have = match response.status().as_u16() {
            206 => have,
            200 => file.set_len(0).and_then(|()| file.seek(SeekFrom::Start(0)))?,
            // We have all that there is; the hash will tell whether it is right.
            416 => return Ok(()),
            404 | 410 => return Err(Gone(url.into()).into()),
            status => return Err(anyhow!("the server answered {status}")),
        };
        let total = response.body().content_length().map(|length| have + length);
        if !io::stderr().is_terminal() {
            billet_files::note!(
                "Fetching {title}{}",
                total.map(|n| format!(" ({})", indicatif::DecimalBytes(n))).unwrap_or_default()
            );
        }
        let style =
            ProgressStyle::with_template("Fetching {msg:40!} {wide_bar} {decimal_bytes}/{decimal_total_bytes}")?;
        let bar =
            ProgressBar::new(total.unwrap_or(0)).with_style(style).with_message(title.to_owned()).with_position(have);
        let body = response.into_body().into_with_config().limit(MAX_SIZE.saturating_sub(have)).reader();
        io::copy(&mut bar.wrap_read(body), file)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;
    use std::thread::JoinHandle;

    use super::*;

    const GOOD: &str = "HTTP/1.1 200 OK\r\ncontent-length: 6\r\nconnection: close\r\n\r\nabcdef";
    const CUT: &str = "HTTP/1.1 200 OK\r\ncontent-length: 6\r\nconnection: close\r\n\r\nabc";
    const REST: &str = "HTTP/1.1 206 Partial Content\r\ncontent-length: 3\r\nconnection: close\r\n\r\ndef";
    const WRONG: &str = "HTTP/1.1 200 OK\r\ncontent-length: 6\r\nconnection: close\r\n\r\nabcdeX";
    const BUSY: &str = "HTTP/1.1 503 Busy\r\ncontent-length: 0\r\nconnection: close\r\n\r\n";
    const MISSING: &str = "HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\nconnection: close\r\n\r\n";

    /// Gives these answers in turn, and returns the range that each request asked for.
    fn serve(answers: &'static [&'static str]) -> (String, JoinHandle<Vec<String>>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/file", listener.local_addr().unwrap());
        let answer = move |answer: &&str| {
            let (mut stream, _) = listener.accept().unwrap();
            let head = BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
            let range = head.filter_map(|line| line.strip_prefix("range: ").map(String::from)).collect();
            stream.write_all(answer.as_bytes()).unwrap();
            range
        };
        (url, std::thread::spawn(move || answers.iter().map(answer).collect()))
    }

    fn get(cache: &Path, offline: bool, url: &str) -> Result<String> {
        let downloader = Downloader { pause: Duration::ZERO, ..Downloader::new(cache.into(), offline) };
        Ok(fs::read_to_string(downloader.verified("test", &crate::sha256(b"abcdef"), || Ok(url.into()))?)?)
    }

    #[test]
    fn broken_transfers_resume_or_start_again() {
        for (answers, ranges) in [
            (&[CUT, REST][..], &["", "bytes=3-"][..]),
            (&[CUT, GOOD], &["", "bytes=3-"]),
            (&[WRONG, GOOD], &["", ""]),
            (&[BUSY, BUSY, GOOD], &["", "", ""]),
        ] {
            let ((url, server), cache) = (serve(answers), tempfile::tempdir().unwrap());
            assert_eq!(get(cache.path(), false, &url).unwrap(), "abcdef");
            assert_eq!(server.join().unwrap(), ranges);
        }
    }

    #[test]
    fn a_file_that_stays_wrong_or_away_is_an_error() {
        for (answers, cause) in
            [(&[WRONG, WRONG][..], "not the pinned"), (&[MISSING], "was not found"), (&[BUSY; 4], "answered 503")]
        {
            let error = get(tempfile::tempdir().unwrap().path(), false, &serve(answers).0).unwrap_err();
            assert!(format!("{error:#}").contains(cause), "{error:#}");
        }
    }

    #[test]
    fn the_cache_serves_offline_but_never_a_damaged_file() {
        let ((url, server), cache) = (serve(&[GOOD, GOOD]), tempfile::tempdir().unwrap());
        assert!(get(cache.path(), true, &url).unwrap_err().to_string().contains("not in the cache"));
        get(cache.path(), false, &url).unwrap();
        assert_eq!(get(cache.path(), true, &url).unwrap(), "abcdef");
        fs::write(cache.path().join(crate::sha256(b"abcdef")), "abcdeX").unwrap();
        assert!(get(cache.path(), true, &url).unwrap_err().to_string().contains("damaged in the cache"));
        assert_eq!(get(cache.path(), false, &url).unwrap(), "abcdef");
        assert_eq!(server.join().unwrap().len(), 2);
    }
}
