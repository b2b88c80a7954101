//! Gathers records from where an operator can vouch for them: files, ESPs, and hosts on a trusted network.

use std::collections::HashMap;
use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use billet_api::identity::record::{PORT, Record};
use billet_api::input::MAX_FILE;
use billet_api::name::HostName;
use billet_disk::esp::{Esp, RECORD};
use billet_server::client::review::State;
use ipnet::IpNet;
use ureq::Timeout;

use super::{entries, folder, list, manifest};
use crate::{ClusterArgs, io};

/// The most addresses that a range may have.
const MAX_RANGE_BITS: u8 = 12;
const THREADS: usize = 256;
const WITHDRAWN: &str = "the host serves no record, which it stops doing once it is approved; see `billet host list`";
/// Notepad and some browsers add `.txt` unasked.
const ENDINGS: &[&str] = &[".yaml", ".yml", ".json", ".yaml.txt", ".yml.txt", ".json.txt"];

/// A record, and where it was.
type Found = Result<(String, Record)>;

/// The signed part of each key's record, in the order of serial numbers and names, and whatever went wrong on the way.
pub fn gather(sources: &[String]) -> (Vec<Record>, Vec<anyhow::Error>) {
    let mut records = Vec::new();
    let mut faults = Vec::new();
    let mut origins = HashMap::new();
    for found in sources.iter().flat_map(|source| from_source(source)) {
        match found {
            Ok((origin, record)) => match origins.get(&record.fingerprint()) {
                Some(first) => {
                    io::remark("note", &format!("{origin}: passed over {}, whose key is in {first} too", record.name));
                }
                None => {
                    origins.insert(record.fingerprint(), origin.clone());
                    records.push(manifest::signed_part(&origin, record));
                }
            },
            Err(error) => faults.push(error),
        }
    }
    records.sort_by_cached_key(|record| (record.statement.facts.best_serial().to_owned(), record.name.clone()));
    (records, faults)
}

fn from_source(source: &str) -> Vec<Found> {
    let path = Path::new(source);
    let found = match (source.parse::<IpAddr>(), source.parse::<IpNet>()) {
        _ if path.is_dir() => from_folder(path),
        _ if source.starts_with("http://") => vec![from_url(source)],
        (Ok(ip), _) => vec![from_url(&url_of(ip))],
        (_, Ok(range)) if range.max_prefix_len() - range.prefix_len() > MAX_RANGE_BITS => {
            vec![Err(anyhow!("{source}: a range may have at most {} addresses", 1 << MAX_RANGE_BITS))]
        }
        (_, Ok(range)) => from_range(range),
        _ if is_disk(path) => vec![from_disk(path)],
        _ => from_manifest(path),
    };
    if found.is_empty() { vec![Err(anyhow!("{source}: there is no record"))] } else { found }
}

/// A mounted ESP, a folder of them, or a folder of records.
fn from_folder(path: &Path) -> Vec<Found> {
    let listing = folder::list(path, ENDINGS);
    listing.passed_over.iter().for_each(|note| io::remark("note", note));
    let records = listing.files.iter().flat_map(|path| from_manifest(path));
    records.chain(listing.faults.into_iter().map(Err)).collect()
}

fn from_manifest(path: &Path) -> Vec<Found> {
    match manifest::records(path) {
        Ok((file, records)) => records.into_iter().map(|record| Ok((file.clone(), record?))).collect(),
        Err(error) => vec![Err(error)],
    }
}

fn is_disk(path: &Path) -> bool {
    let Ok(about) = fs::metadata(path) else { return false };
    about.file_type().is_block_device() || (about.len() > 1 << 20 && !folder::has_ending(path, ENDINGS))
}

fn from_disk(path: &Path) -> Found {
    let read = || Esp::open(&File::open(path)?)?.read_up_to(MAX_FILE, RECORD);
    let bytes = read().with_context(|| format!("{}: this is no record, and no disk of Billet's", path.display()))?;
    let bytes = bytes.with_context(|| format!("{}: its ESP has no {RECORD} yet; boot it once", path.display()))?;
    let origin = format!("{RECORD} on {}", path.display());
    let record = Record::parse(&origin, &bytes)?;
    Ok((origin, record))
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

fn from_url(url: &str) -> Found {
    let url = if url.trim_end_matches('/').matches('/').count() > 2 {
        url.into()
    } else {
        format!("{}/{RECORD}", url.trim_end_matches('/'))
    };
    let bytes = match fetch(&url) {
        Err(ureq::Error::StatusCode(404)) => bail!("{url}: {WITHDRAWN}"),
        fetched => fetched.with_context(|| url.clone())?,
    };
    let record = Record::parse(&url, &bytes)?;
    Ok((url, record))
}

/// An address that does not answer is no fault here. A record that does not name the address it came from is.
fn from_range(range: IpNet) -> Vec<Found> {
    let (pending, found) = (Mutex::new(range.hosts()), Mutex::new(Vec::new()));
    let next = || pending.lock().ok()?.next();
    let check = |ip: IpAddr, bytes: &[u8]| {
        let record = Record::parse(&url_of(ip), bytes)?;
        let mut addresses = record.statement.facts.nics.iter().flat_map(|nic| &nic.addresses);
        ensure!(addresses.any(|own| own.addr() == ip), "{}: the record is of a host without this address", url_of(ip));
        Ok((url_of(ip), record))
    };
    let ask = |ip: IpAddr| match fetch(&url_of(ip)) {
        Ok(bytes) => Some(check(ip, &bytes)),
        Err(ureq::Error::StatusCode(404)) => {
            io::remark("note", &format!("passed over {ip}: {WITHDRAWN}"));
            None
        }
        Err(ureq::Error::Io(_) | ureq::Error::ConnectionFailed | ureq::Error::Timeout(Timeout::Connect)) => None,
        Err(error) => {
            io::remark("warning", &format!("passed over {ip}, which answers but not with a record: {error}"));
            None
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..range.hosts().count().min(THREADS) {
            scope.spawn(|| {
                let answers: Vec<Found> = std::iter::from_fn(next).filter_map(ask).collect();
                found.lock().map(|mut found| found.extend(answers)).is_ok()
            });
        }
    });
    found.into_inner().unwrap_or_default()
}

#[derive(clap::Args)]
pub struct Collect {
    /// A record, a folder of records or mounted ESPs, a disk, or on a network that you trust: an address, a range or a
    /// URL
    #[arg(value_name = "SOURCE", required_unless_present = "pending")]
    sources: Vec<String>,
    /// Take the hosts that await review at the server. Only if nobody else can reach that server
    #[arg(long, conflicts_with = "sources")]
    pending: bool,
    /// The instance group to fill in
    #[arg(long, value_name = "NAME")]
    group: Option<HostName>,
    /// Print JSON in place of CSV
    #[arg(long)]
    json: bool,
}

pub fn run(cluster: &ClusterArgs, args: Collect) -> Result<()> {
    let (mut records, faults) = gather(&args.sources);
    if args.pending {
        for entry in entries(cluster)?.into_iter().filter(|entry| !entry.has_host) {
            if entry.state == State::Rejected {
                io::remark("note", &format!("passed over {}, which was rejected", entry.name));
            } else {
                records.extend(entry.record);
            }
        }
    }
    for record in &mut records {
        record.instance_group = args.group.as_ref().map(ToString::to_string);
        if record.statement.facts.volatile_key {
            io::remark(
                "warning",
                &format!("{} has no disk for its key, which will change at its next boot", record.name),
            );
        }
    }
    faults.iter().for_each(|fault| io::remark("error", &format!("{fault:#}")));
    ensure!(!records.is_empty(), "no record was found");
    let row = |record: &Record| {
        let (serial, group) = (record.statement.facts.best_serial(), &record.instance_group);
        serde_json::json!({ "serial": serial, "fingerprint": record.fingerprint(), "name": record.name, "group": group })
    };
    if args.json {
        io::json(&records.iter().map(row).collect::<Vec<_>>())
    } else {
        io::print(&list::write(&records))
    }
    ensure!(faults.is_empty(), "the list has {} hosts, and lacks what the errors above name", records.len());
    Ok(())
}
