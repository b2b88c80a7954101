//! Gathers records from where an operator can vouch for them: files, ESPs, and hosts on a trusted network.

use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use billet_api::input::MAX_FILE;
use billet_api::record::{PORT, Record};
use billet_disk::esp::{Esp, RECORD};
use ipnet::IpNet;

use crate::io;

/// The most addresses that a range may have.
const MAX_RANGE_BITS: u8 = 12;
const THREADS: usize = 256;
const MAX_DEPTH: usize = 3;

/// Each key once, in the order of serial numbers and names, and whatever went wrong on the way.
pub fn gather(sources: &[String]) -> (Vec<Record>, Vec<anyhow::Error>) {
    let (mut records, mut faults): (Vec<Record>, _) = (Vec::new(), Vec::new());
    for found in sources.iter().flat_map(|source| from_source(source)) {
        match found {
            Ok(record) if records.iter().any(|other| other.fingerprint() == record.fingerprint()) => {}
            Ok(record) => records.push(record),
            Err(error) => faults.push(error),
        }
    }
    records.sort_by(|a, b| (a.statement.facts.best_serial(), &a.name).cmp(&(b.statement.facts.best_serial(), &b.name)));
    (records, faults)
}

fn from_source(source: &str) -> Vec<Result<Record>> {
    let path = Path::new(source);
    let found = match (source.parse::<IpAddr>(), source.parse::<IpNet>()) {
        _ if path.is_dir() => records_below(path, 0).iter().map(|path| from_file(path)).collect(),
        _ if source.starts_with("http://") => vec![from_url(source)],
        (Ok(ip), _) => vec![from_url(&url_of(ip))],
        (_, Ok(range)) if range.max_prefix_len() - range.prefix_len() > MAX_RANGE_BITS => {
            vec![Err(anyhow!("{source}: a range may have at most {} addresses", 1 << MAX_RANGE_BITS))]
        }
        (_, Ok(range)) => from_range(range),
        _ => vec![from_file(path)],
    };
    if found.is_empty() { vec![Err(anyhow!("{source}: there is no record"))] } else { found }
}

/// A mounted ESP, a folder of them, or a folder of records.
fn records_below(folder: &Path, depth: usize) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.retain(|path| path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b".")));
    paths.sort();
    let is_record = |path: &Path| {
        path.extension().is_some_and(|end| ["yaml", "yml"].iter().any(|known| end.eq_ignore_ascii_case(known)))
    };
    let expand = |path: PathBuf| match path.is_dir() {
        true if depth < MAX_DEPTH => records_below(&path, depth + 1),
        _ => Vec::from_iter((is_record(&path) && path.is_file()).then_some(path)),
    };
    paths.into_iter().flat_map(expand).collect()
}

/// A record, or a disk or disk image with one on its ESP.
fn from_file(path: &Path) -> Result<Record> {
    if !fs::metadata(path).is_ok_and(|about| about.file_type().is_block_device() || about.len() > 1 << 20) {
        let (name, bytes) = io::read(path)?;
        return Ok(Record::parse(&name, &bytes)?);
    }
    let read = || Esp::open(&File::open(path)?)?.read_up_to(MAX_FILE, RECORD);
    let bytes = read().with_context(|| format!("{}: this is no record, and no disk of Billet's", path.display()))?;
    let bytes = bytes.with_context(|| format!("{}: its ESP has no {RECORD} yet; boot it once", path.display()))?;
    Ok(Record::parse(&format!("{RECORD} on {}", path.display()), &bytes)?)
}

fn url_of(ip: IpAddr) -> String {
    format!("http://{}/{RECORD}", SocketAddr::new(ip, PORT))
}

fn fetch(url: &str) -> Result<Vec<u8>, ureq::Error> {
    // The network is what vouches for the record, so neither a proxy nor a redirect may stand in for it.
    let settings = ureq::Agent::config_builder().proxy(None).max_redirects(0);
    let settings = settings.timeout_connect(Some(Duration::from_secs(3))).timeout_global(Some(Duration::from_secs(15)));
    ureq::Agent::from(settings.build())
        .get(url)
        .call()?
        .body_mut()
        .with_config()
        .limit(MAX_FILE as u64 + 1)
        .read_to_vec()
}

fn from_url(url: &str) -> Result<Record> {
    let url = if url.trim_end_matches('/').matches('/').count() > 2 {
        url.into()
    } else {
        format!("{}/{RECORD}", url.trim_end_matches('/'))
    };
    Ok(Record::parse(&url, &fetch(&url).with_context(|| url.clone())?)?)
}

/// An address that does not answer is no fault here. A record that does not name the address it came from is.
fn from_range(range: IpNet) -> Vec<Result<Record>> {
    let (pending, found) = (Mutex::new(range.hosts()), Mutex::new(Vec::new()));
    let next = || pending.lock().ok()?.next();
    let check = |ip: IpAddr, bytes: &[u8]| {
        let record = Record::parse(&url_of(ip), bytes)?;
        let mut addresses = record.statement.facts.nics.iter().flat_map(|nic| &nic.addresses);
        ensure!(addresses.any(|own| own.addr() == ip), "{}: the record is of a host without this address", url_of(ip));
        Ok(record)
    };
    std::thread::scope(|scope| {
        for _ in 0..range.hosts().count().min(THREADS) {
            scope.spawn(|| {
                let answers = std::iter::from_fn(next).filter_map(|ip| Some(check(ip, &fetch(&url_of(ip)).ok()?)));
                let answers: Vec<Result<Record>> = answers.collect();
                found.lock().map(|mut found| found.extend(answers)).is_ok()
            });
        }
    });
    found.into_inner().unwrap_or_default()
}
