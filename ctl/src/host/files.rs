//! A folder of reviewed Hosts, such as one in a Git repository. Before there is a cluster, it stands in for one.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use anyhow::{Result, anyhow, bail, ensure};
use billet_api::config::host_config;
use billet_api::identity::record::Record;
use billet_api::identity::{Fingerprint, PublicKey};
use billet_api::input::{self, InputError, MAX_MANIFEST};
use billet_api::net::pod_ranges::{POOL_KIND, Pool, Space};
use billet_server::client::review::assign;
use billet_server::crds::objects::Unverified;
use billet_server::crds::{DECLARED_KINDS, GENERATED_KINDS};
use ipnet::IpNet;
use serde_json::{Value, json};

use super::{folder, manifest};
use crate::io;

struct Known {
    file: String,
    /// `None` for a Host with no statement.
    fingerprint: Option<Fingerprint>,
    pod_cidrs: Vec<IpNet>,
}

#[derive(Default)]
pub struct Reviewed {
    hosts: BTreeMap<String, Known>,
    /// The name that each key has.
    names: HashMap<PublicKey, String>,
    space: Space,
    pub pools: Vec<Pool>,
    /// Those that are signed.
    pub records: Vec<Record>,
    faults: Vec<anyhow::Error>,
    passed_over: Vec<String>,
}

impl Reviewed {
    /// Names what it passes over in notes.
    pub fn read(paths: &[PathBuf], allow_unsigned: bool) -> Self {
        let mut all = Self::default();
        let mut files = Vec::new();
        for path in paths {
            if path.is_dir() {
                let listing = folder::list(path, folder::MANIFESTS);
                files.extend(listing.files);
                all.faults.extend(listing.faults);
                all.passed_over.extend(listing.passed_over);
            } else {
                files.push(path.clone());
            }
        }
        for path in files {
            let outcome = match io::read_up_to(MAX_MANIFEST, &path) {
                // The shell may have just made it, for the output of this very command.
                Ok((file, bytes)) if bytes.is_empty() && !paths.contains(&path) => {
                    all.passed_over.push(format!("{file}: passed over, as it is empty"));
                    Ok(())
                }
                Ok((file, bytes)) => all.add_file(&file, &bytes, allow_unsigned),
                Err(error) => Err(error),
            };
            all.faults.extend(outcome.err());
        }
        all.passed_over.iter().for_each(|note| io::remark("note", note));
        all
    }

    pub fn into_result(mut self) -> Result<Self> {
        if self.faults.is_empty() { Ok(self) } else { Err(self.faults.remove(0)) }
    }

    fn add_file(&mut self, file: &str, bytes: &[u8], allow_unsigned: bool) -> Result<()> {
        let objects = input::manifest(file, bytes)?;
        let mut others = Vec::new();
        for object in &objects {
            let kind = &object["kind"];
            if manifest::is_host(object) {
                let outcome = self.add_host(file, object, allow_unsigned);
                self.faults.extend(outcome.err());
            } else if kind == POOL_KIND {
                match Pool::from_spec(file, &object["spec"]) {
                    Ok(pool) => self.pools.push(pool),
                    Err(error) => self.faults.push(error.into()),
                }
            } else if object["apiVersion"] == host_config::API_VERSION
                && !DECLARED_KINDS.iter().chain(&GENERATED_KINDS).any(|known| kind == known)
            {
                // A slip must not hide a pool.
                let cause = format!("expected one of {}, found {kind}", DECLARED_KINDS.join(", "));
                self.faults.push(InputError::new(file, "kind", cause).into());
            } else {
                others.push(object);
            }
        }
        self.passed_over.extend(manifest::passed_over(file, &others));
        Ok(())
    }

    fn add_host(&mut self, file: &str, object: &Value, allow_unsigned: bool) -> Result<()> {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let (record, pod_cidrs) = match Record::from_file(file, object) {
            Ok(record) => {
                let pod_cidrs = record.pod_cidrs.clone();
                (Some(record), pod_cidrs)
            }
            Err(error) if allow_unsigned && Unverified::is_unsigned(object) => {
                (None, Unverified::of(object, &error).pod_cidrs)
            }
            Err(error) => bail!(manifest::in_host(object, error)),
        };
        let fail = |field: &'static str| move |cause: String| InputError::new(file, field, cause);
        if let Some(other) = self.hosts.get(name) {
            bail!(fail("metadata.name")(format!("{} has a Host named {name} too", other.file)));
        }
        record.iter().try_for_each(|record| self.check_key(record)).map_err(fail("spec.publicKey"))?;
        self.space.check(name, &pod_cidrs).map_err(fail("spec.podCIDRs"))?;
        self.space.claim(name, &pod_cidrs);
        let fingerprint = record.as_ref().map(Record::fingerprint);
        self.hosts.insert(name.into(), Known { file: file.into(), fingerprint, pod_cidrs });
        if let Some(record) = record {
            self.names.insert(record.statement.key, name.into());
            self.records.push(record);
        }
        Ok(())
    }

    fn check_key(&self, record: &Record) -> Result<(), String> {
        match self.names.get(&record.statement.key) {
            Some(other) if other != record.name.as_str() => {
                Err(format!("this key is already approved as {other}, in {}", self.hosts[other].file))
            }
            _ => Ok(()),
        }
    }

    /// Gives a record its pod ranges, unless its name or its key is taken.
    pub fn admit(&mut self, mut record: Record) -> Result<Record> {
        let (name, fingerprint) = (record.name.to_string(), Some(record.fingerprint()));
        let held = self.hosts.get(&name);
        if let Some(other) = held.filter(|held| held.fingerprint != fingerprint) {
            bail!("the name {name} is approved for another key in {}; see `billet host replace`", other.file);
        }
        self.check_key(&record).map_err(|cause| anyhow!(cause))?;
        let set = held.map_or(&[][..], |held| &held.pod_cidrs);
        assign::choose(&mut self.space, &mut record, set, &self.pools).map_err(|cause| anyhow!(cause))?;
        Ok(record)
    }
}

/// `billet host check`
pub fn check(paths: &[PathBuf], allow_unsigned: bool, json: bool) -> Result<()> {
    io::uses_standard_input(paths.iter())?;
    let Reviewed { hosts, faults, passed_over, .. } = Reviewed::read(paths, allow_unsigned);
    if json {
        let errors: Vec<String> = faults.iter().map(|fault| format!("{fault:#}")).collect();
        let valid = errors.is_empty() && !hosts.is_empty();
        io::json(&json!({ "valid": valid, "hosts": hosts.len(), "errors": errors, "passedOver": passed_over }));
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
