//! `billet host`

mod approve;
pub mod collect;
pub mod files;
mod folder;
mod list;
pub mod listing;
mod manifest;
mod replace;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use billet_api::identity::Fingerprint;
use billet_api::identity::record::Record;
use billet_server::client::Cluster;
use billet_server::client::review::{self, Entry, Review};
use clap::builder::NonEmptyStringValueParser;

use crate::show;
use crate::{ClusterArgs, io, ops};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check a record's signature, offline, and show what it says
    Verify {
        /// The record (`-` reads standard input)
        file: PathBuf,
        /// Also require the record to be that of the machine with this fingerprint
        #[arg(long, value_name = "FP")]
        fingerprint: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Check files of Hosts together, offline: signatures, names, keys and pod ranges
    Check {
        /// A manifest, or a folder of them (`-` reads standard input)
        #[arg(value_name = "PATH", required = true)]
        paths: Vec<PathBuf>,
        /// Let Hosts pass that have no signed statement, such as those that kOps wrote
        #[arg(long)]
        allow_unsigned: bool,
        /// Print `valid`, `hosts`, `errors` and `passedOver` as JSON
        #[arg(long)]
        json: bool,
    },
    /// List the hosts that are approved or await review
    List(listing::Args),
    /// Show one host's facts
    Show {
        #[command(flatten)]
        host: Selector,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a list for review, as CSV: serial, fingerprint, name and group
    Collect(collect::Collect),
    /// Let a host join, if its fingerprint is the one that the machine itself shows; or every host on a list
    Approve(Box<approve::Approve>),
    /// Give a host that has a new disk, and so a new key, its old name, labels, pod ranges and config
    Replace(replace::Replace),
    /// Turn down a host that awaits review. It can still be approved later
    Reject(Selector),
    /// Take a host out of the cluster: delete its Host and its Node, and have it stop its pods. Its disk is left alone
    Revoke(Selector),
    /// Drain a host, have it erase its data and its key, revoke it and power it off
    Retire(ops::retire::Args),
}

#[derive(clap::Args)]
pub struct Selector {
    /// As `billet host list` has it
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    name: String,
    /// Which machine, if several claim the name
    #[arg(long, value_name = "FP")]
    fingerprint: Option<String>,
}

pub const MISMATCH: &str = "check what you typed; if it is right, this record is another machine's";

pub fn run(cluster: &ClusterArgs, command: Command) -> Result<()> {
    match command {
        Command::Verify { file, fingerprint, json } => {
            let fingerprint = fingerprint.as_deref().map(parse_fingerprint).transpose()?;
            show::record(&read_record(&file, fingerprint)?.1, fingerprint.is_some(), json);
        }
        Command::List(args) => listing::run(cluster, args)?,
        Command::Show { host, json } => show::entry(&cluster.with(async |cluster| host.find(cluster).await)?, json),
        Command::Collect(args) => collect::run(cluster, args)?,
        Command::Check { paths, allow_unsigned, json } => files::check(&paths, allow_unsigned, json)?,
        Command::Approve(args) => approve::approve(cluster, *args)?,
        Command::Replace(args) => replace::run(cluster, args)?,
        Command::Revoke(host) => revoke(cluster, &host)?,
        Command::Retire(args) => ops::retire::run(cluster, args)?,
        Command::Reject(host) => cluster.with(async |cluster| {
            let review = Review::read(cluster).await?;
            let Entry { name, has_host, record, .. } = host.one_of(review.entries(), |entry| !entry.has_host)?;
            let Some(record) = record.filter(|_| !has_host) else {
                bail!("{name} is approved; to revoke it, run `billet host revoke {name}`");
            };
            review::mark_rejected(cluster, record.fingerprint(), true).await?;
            say!("{name} rejected");
            Ok(())
        })?,
    }
    Ok(())
}

fn revoke(cluster: &ClusterArgs, host: &Selector) -> Result<()> {
    let (name, revoked) = (
        &host.name,
        cluster.with(async |cluster| {
            let review = Review::read(cluster).await?;
            if host.fingerprint.is_some() {
                let entry = host.one_of(review.entries(), |entry| entry.has_host)?;
                ensure!(entry.has_host, "the machine with this fingerprint is not approved; see `billet host reject`");
            }
            name_cluster(cluster);
            review.revoke(&host.name).await
        })?,
    );
    say!("{name} revoked{}", if revoked.had_node { ", and its Node deleted" } else { "" });
    if let Some(left) = revoked.usable_until.and_then(|until| until.checked_sub(billet_server::now())) {
        let left =
            if left > 7200 { format!("{} hours", left.div_ceil(3600)) } else { format!("{} min", left.div_ceil(60)) };
        io::remark("note", &format!("its client certificate cannot be renewed, and expires within {left}"));
    } else if revoked.had_node {
        io::remark("note", "if it has certificates from kops-controller, they last up to 485 days; wipe the machine");
    }
    Ok(())
}

/// For what deletes a Node or a Host, and asks nothing first.
fn name_cluster(cluster: &Cluster) {
    io::remark("note", &format!("acting on {}", cluster.name()));
}

fn entries(cluster: &ClusterArgs) -> Result<Vec<Entry>> {
    cluster.with(async |cluster| Ok(Review::read(cluster).await?.entries()))
}

/// A mistyped fingerprint is a refusal like a wrong one, not a usage error.
pub fn parse_fingerprint(text: &str) -> Result<Fingerprint> {
    text.parse().map_err(|cause| anyhow::anyhow!("--fingerprint: {cause}"))
}

/// The file's name and its record. Of several, the fingerprint picks one. A mismatch does not show the record's
/// fingerprint, which would invite pasting it in.
fn read_record(path: &Path, fingerprint: Option<Fingerprint>) -> Result<(String, Record)> {
    let (file, mut records) = manifest::sound_records(path)?;
    let count = records.len();
    records.retain(|record| fingerprint.is_none_or(|fingerprint| fingerprint == record.fingerprint()));
    ensure!(records.len() <= 1, "{file}: expected one record, found {}", records.len());
    let record =
        records.pop().with_context(|| format!("{file}: the fingerprint does not match this record; {MISMATCH}"))?;
    if count > 1 {
        io::remark("note", &format!("{file}: passed over every Host but {}, which has this fingerprint", record.name));
    }
    Ok((file, record))
}

impl Selector {
    /// A host that is well has no quarrel with any other, so those need not be read.
    async fn find(&self, cluster: &Cluster) -> Result<Entry> {
        let is_well = |entry: &Entry| entry.ready == Some(true) && entry.first_problem(billet_server::now()).is_none();
        let mut review = Review::read_about(cluster, &self.name).await?;
        if self.fingerprint.is_some() || !review.entries().iter().all(is_well) {
            review = Review::read(cluster).await?;
        }
        self.one_of(review.entries(), |entry| entry.has_host)
    }

    /// The entry of this name. Of several, the one that is `preferred` wins, if there is just one.
    fn one_of(&self, mut entries: Vec<Entry>, preferred: fn(&Entry) -> bool) -> Result<Entry> {
        let name = &self.name;
        entries.retain(|entry| entry.name == *name);
        ensure!(!entries.is_empty(), "there is no host named {name:?}; `billet host list` shows those that there are");
        if let Some(fingerprint) = self.fingerprint.as_deref().map(parse_fingerprint).transpose()? {
            entries.retain(|entry| entry.has_fingerprint(fingerprint));
            ensure!(!entries.is_empty(), "the fingerprint does not match the record of {name}; {MISMATCH}");
        }
        if entries.iter().any(preferred) {
            entries.retain(preferred);
        }
        ensure!(entries.len() == 1, "{} machines claim the name {name}; say which with --fingerprint", entries.len());
        Ok(entries.remove(0))
    }
}
