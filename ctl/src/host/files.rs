//! A folder of reviewed Hosts, such as one in a Git repository. Before there is a cluster, it stands in for one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use billet_api::config::host_config;
use billet_api::identity::Fingerprint;
use billet_api::input::{self, InputError, MAX_DUMP};
use billet_api::pod_ranges::{POOL_KIND, Pool, Space};
use billet_api::record::{self, Record};
use billet_server::{Unverified, assign};
use ipnet::IpNet;
use serde_json::Value;

use crate::io;

const MAX_DEPTH: usize = 8;
const MAX_FILES: usize = 20_000;

struct Known {
    file: String,
    /// `None` for a Host with no statement.
    fingerprint: Option<Fingerprint>,
    pod_cidrs: Vec<IpNet>,
}

#[derive(Default)]
pub struct Reviewed {
    hosts: BTreeMap<String, Known>,
    space: Space,
    pub pools: Vec<Pool>,
    /// Those that are signed.
    pub records: Vec<Record>,
    faults: Vec<anyhow::Error>,
}

/// Manifests in the order of their names. Hidden files and folders, such as `.git`, are passed over.
fn manifests(path: &Path, depth: usize, found: &mut Vec<PathBuf>) -> Result<()> {
    let is_manifest =
        |end: &std::ffi::OsStr| ["yaml", "yml", "json"].iter().any(|known| end.eq_ignore_ascii_case(known));
    if !path.is_dir() {
        found.extend((depth == 0 || path.extension().is_some_and(is_manifest)).then(|| path.into()));
        ensure!(found.len() <= MAX_FILES, "{}: the limit is {MAX_FILES} files", path.display());
        return Ok(());
    }
    ensure!(depth < MAX_DEPTH, "{}: the limit is {MAX_DEPTH} levels of folders", path.display());
    let entries = std::fs::read_dir(path).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let mut entries = entries.with_context(|| path.display().to_string())?;
    entries.retain(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
    entries.sort_by_key(std::fs::DirEntry::file_name);
    entries.iter().try_for_each(|entry| manifests(&entry.path(), depth + 1, found))
}

impl Reviewed {
    pub fn read(paths: &[PathBuf], allow_unsigned: bool) -> Self {
        let (mut all, mut files) = (Self::default(), Vec::new());
        all.faults.extend(paths.iter().filter_map(|path| manifests(path, 0, &mut files).err()));
        for path in files {
            match io::read_up_to(MAX_DUMP, &path) {
                // The shell has just made it, for the output of this very command.
                Ok((_, bytes)) if bytes.is_empty() && !paths.contains(&path) => {}
                Ok((file, bytes)) => match input::manifest(&file, &bytes) {
                    Ok(objects) => {
                        let faults = objects.iter().filter_map(|object| all.add(&file, object, allow_unsigned).err());
                        let faults: Vec<anyhow::Error> = faults.collect();
                        all.faults.extend(faults);
                    }
                    Err(error) => all.faults.push(error.into()),
                },
                Err(error) => all.faults.push(error),
            }
        }
        all
    }

    pub fn into_result(mut self) -> Result<Self> {
        if self.faults.is_empty() { Ok(self) } else { Err(self.faults.remove(0)) }
    }

    /// Other kinds may share the folder, but a Host or a pool with a mistake in its kind must not pass for one of them.
    fn add(&mut self, file: &str, object: &Value, allow_unsigned: bool) -> Result<()> {
        if object["kind"] == POOL_KIND {
            self.pools.push(Pool::from_spec(file, &object["spec"])?);
            return Ok(());
        } else if object["apiVersion"] == host_config::API_VERSION && object["kind"] != host_config::KIND {
            let cause = format!("expected {POOL_KIND} or {}, found {}", host_config::KIND, object["kind"]);
            bail!(InputError::new(file, "kind", cause));
        } else if object["kind"] != record::KIND
            && object["spec"]["publicKey"].is_null()
            && Unverified::is_unsigned(object)
        {
            return Ok(());
        }
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let (fingerprint, pod_cidrs) = match Record::from_file(file, object) {
            Ok(record) => {
                self.records.push(record.clone());
                (Some(record.fingerprint()), record.pod_cidrs)
            }
            Err(error) if allow_unsigned && Unverified::is_unsigned(object) => {
                (None, Unverified::of(object, &error).pod_cidrs)
            }
            Err(error) => bail!(InputError { cause: format!("{}, in Host {name}", error.cause), ..error }),
        };
        let fail = |field: &'static str| move |cause: String| InputError::new(file, field, cause);
        if let Some(other) = self.hosts.get(name) {
            bail!(fail("metadata.name")(format!("{} has a Host named {name} too", other.file)));
        }
        self.check_key(name, fingerprint).map_err(fail("spec.publicKey"))?;
        self.space.check(name, &pod_cidrs).map_err(fail("spec.podCIDRs"))?;
        self.space.claim(name, &pod_cidrs);
        self.hosts.insert(name.into(), Known { file: file.into(), fingerprint, pod_cidrs });
        Ok(())
    }

    fn check_key(&self, name: &str, fingerprint: Option<Fingerprint>) -> Result<(), String> {
        let mut twins = self.hosts.iter().filter(|(other, known)| *other != name && known.fingerprint == fingerprint);
        match twins.next().filter(|_| fingerprint.is_some()) {
            Some((other, known)) => Err(format!("this key is already approved as {other}, in {}", known.file)),
            None => Ok(()),
        }
    }

    /// Gives a record its pod ranges, unless its name or its key is taken.
    pub fn admit(&mut self, mut record: Record) -> Result<Record> {
        let (name, fingerprint) = (record.name.to_string(), Some(record.fingerprint()));
        let held = self.hosts.get(&name);
        if let Some(other) = held.filter(|held| held.fingerprint != fingerprint) {
            bail!("the name {name} is approved for another key in {}; see `billet host replace`", other.file);
        }
        self.check_key(&name, fingerprint).map_err(|cause| anyhow!(cause))?;
        let set = held.map_or(&[][..], |held| &held.pod_cidrs);
        assign::choose(&mut self.space, &mut record, set, &self.pools).map_err(|cause| anyhow!(cause))?;
        Ok(record)
    }
}

/// `billet host check`
pub fn check(paths: &[PathBuf], allow_unsigned: bool, json: bool) -> Result<()> {
    io::uses_standard_input(paths.iter())?;
    let Reviewed { hosts, faults, .. } = Reviewed::read(paths, allow_unsigned);
    if json {
        let errors: Vec<String> = faults.iter().map(|fault| format!("{fault:#}")).collect();
        io::json(
            &serde_json::json!({ "valid": errors.is_empty() && !hosts.is_empty(), "hosts": hosts.len(), "errors": errors }),
        );
    }
    faults.iter().for_each(|fault| io::remark("error", &format!("{fault:#}")));
    ensure!(faults.is_empty(), "{} of the files or Hosts cannot be applied", faults.len());
    ensure!(!hosts.is_empty(), "no Host was found");
    match hosts.len() {
        _ if json => {}
        1 => say!("the Host is valid"),
        count => say!("the {count} Hosts are valid"),
    }
    Ok(())
}
