//! The Hosts in a manifest, which may hold objects of other kinds too.

use std::path::Path;

use anyhow::{Result, ensure};
use billet_api::identity::record::{self, Record};
use billet_api::input::{self, InputError, MAX_MANIFEST};
use billet_api::text;
use billet_server::crds::objects::Unverified;
use serde_json::Value;

use crate::io;

/// A Host with a mistake in its kind must not pass for another kind of object, nor another project's Host for ours.
pub fn is_host(object: &Value) -> bool {
    let is_foreign = object["apiVersion"].as_str().is_some_and(|version| !version.starts_with("kops.k8s.io/"));
    let has_host_fields = !object["spec"]["publicKey"].is_null() || !Unverified::is_unsigned(object);
    has_host_fields || (object["kind"] == record::KIND && !is_foreign)
}

/// The note for objects that a command has no use for, if there are any.
pub fn passed_over(file: &str, objects: &[&Value]) -> Option<String> {
    let describe = |object: &&Value| match (object["kind"].as_str(), object["metadata"]["name"].as_str()) {
        (Some(kind), Some(name)) => format!("{kind} {name}"),
        (Some(kind), None) => kind.into(),
        (None, _) => "a document without a kind".into(),
    };
    let others = text::list(objects.iter().map(describe));
    (!objects.is_empty()).then(|| format!("{file}: passed over what is no Host: {others}"))
}

/// An error of a Host says which, since a file may have thousands.
pub fn in_host(object: &Value, error: InputError) -> InputError {
    match object["metadata"]["name"].as_str() {
        Some(name) => InputError { cause: format!("{}, in Host {name}", error.cause), ..error },
        None => error,
    }
}

/// The file's name and each of its Hosts, verified. Other objects are named in a note.
pub fn records(path: &Path) -> Result<(String, Vec<Result<Record>>)> {
    let (file, bytes) = io::read_up_to(MAX_MANIFEST, path)?;
    let objects = input::manifest(&file, &bytes)?;
    let (hosts, others): (Vec<&Value>, Vec<&Value>) = objects.iter().partition(|object| is_host(object));
    if let Some(note) = passed_over(&file, &others) {
        io::remark("note", &note);
    }
    let verify = |host: &Value| Ok(Record::from_file(&file, host).map_err(|error| in_host(host, error))?);
    let records = hosts.into_iter().map(verify).collect();
    Ok((file, records))
}

/// [`records`], for a file that has to have at least one and no faulty one.
pub fn sound_records(path: &Path) -> Result<(String, Vec<Record>)> {
    let (file, records) = records(path)?;
    ensure!(!records.is_empty(), "{file}: there is no record");
    Ok((file, records.into_iter().collect::<Result<_>>()?))
}

/// The record as its machine has signed it. Whoever passed the file on could have written the rest.
pub fn signed_part(origin: &str, record: Record) -> Record {
    let unsigned = record.unsigned();
    if !unsigned.is_empty() {
        io::remark("warning", &format!("{origin}: passed over what no signature covers: {}", text::list(unsigned)));
    }
    record.statement.into()
}
