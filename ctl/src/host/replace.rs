//! `billet host replace`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use billet_api::identity::record::{REPLACES_ANNOTATION, Record};
use billet_api::identity::statement::Statement;
use billet_server::client::review::assign::{Mode, Options};
use billet_server::client::review::{Entry, Review, approval};
use clap::builder::NonEmptyStringValueParser;

use super::approve::{Format, is_file};
use super::{entries, manifest, name_cluster, parse_fingerprint, read_record};
use crate::{ClusterArgs, io};

#[derive(clap::Args)]
pub struct Replace {
    /// The name of the host, or the file of its Host
    #[arg(value_name = "NAME-or-FILE", value_parser = NonEmptyStringValueParser::new())]
    host: String,
    /// The new fingerprint, from the machine's console or another channel that you trust
    #[arg(long, value_name = "FP")]
    fingerprint: String,
    /// The new record [default: the one that the machine has announced]
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// Print the Host for `kubectl apply` or a pull request, and change nothing
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

pub fn run(cluster: &ClusterArgs, args: Replace) -> Result<()> {
    let fingerprint = parse_fingerprint(&args.fingerprint)?;
    let path = PathBuf::from(&args.host);
    io::uses_standard_input([&path].into_iter().chain(&args.record))?;
    let from_file = is_file(&args.host);
    let is_offline = from_file && args.record.is_some() && args.output.is_some();
    let known = if is_offline { Vec::new() } else { entries(cluster)? };
    let new = match &args.record {
        Some(path) => {
            let (file, record) = read_record(path, Some(fingerprint))?;
            manifest::signed_part(&file, record).statement
        }
        None => {
            let found = known.iter().find(|entry| entry.has_fingerprint(fingerprint));
            let found = found.and_then(|entry| entry.record.clone());
            let cause = "no host with this fingerprint has announced itself; check what you typed, or give --record";
            found.context(cause)?.statement
        }
    };
    let mut heir = match (from_file, args.output) {
        (false, _) => approved(&known, &args.host)?.with_new_key(new)?,
        (true, None) => named_by_file(&known, &path, &new)?.with_new_key(new)?,
        (true, Some(_)) => {
            let (file, old) = read_record(&path, None)?;
            // The new machine's own record in this place would get whatever it asks for.
            ensure!(old.fingerprint() != fingerprint, "{file} has the new key already; give the Host with the old one");
            old.with_new_key(new)
        }
    };
    let is_twin = |entry: &&Entry| entry.has_fingerprint(fingerprint) && entry.name != heir.name.as_str();
    if let Some(twin) = known.iter().filter(|entry| entry.has_host).find(is_twin) {
        bail!("this key is already approved as {}; revoke that host first", twin.name);
    }
    if let Some(format) = args.output {
        format.print(&[heir], false);
        return Ok(());
    }
    let earlier = approved(&known, heir.name.as_str())?.record.as_ref().and_then(Record::replaces);
    let approval = cluster.with(async |cluster| {
        name_cluster(cluster);
        // After two replacements in a row, the Node may still be that of the first key.
        if let Some(first) = earlier
            && Review::read(cluster).await?.node_owner(heir.name.as_str()) == Some(first)
        {
            heir.annotations.insert(REPLACES_ANNOTATION.into(), first.to_string());
        }
        approval::approve(cluster, heir, Options { mode: Mode::NewKey, pools: None }).await
    })?;
    say!("{} now has the fingerprint {fingerprint} ({})", approval.host.name, approval.host.summary());
    Ok(())
}

fn approved<'a>(known: &'a [Entry], name: &str) -> Result<&'a Entry> {
    let entry = known.iter().find(|entry| entry.has_host && entry.name == name);
    entry.with_context(|| format!("there is no approved host named {name:?} to replace"))
}

/// A file only says which Host is meant. What the new key gets is what the cluster has granted to the old one.
fn named_by_file<'a>(known: &'a [Entry], path: &Path, new: &Statement) -> Result<&'a Entry> {
    let (file, old) = read_record(path, None)?;
    let entry = approved(known, old.name.as_str())?;
    let is_done = entry.has_fingerprint(new.fingerprint);
    let is_same = entry.has_fingerprint(old.fingerprint());
    ensure!(is_done || is_same, "{file}: the cluster's Host {} has another key than this file", old.name);
    io::remark("note", &format!("{file} only names the Host; {} keeps what it has in the cluster", old.name));
    Ok(entry)
}
