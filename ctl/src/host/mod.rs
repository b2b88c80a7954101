//! `billet host`

mod collect;
mod list;
mod many;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use billet_api::identity::Fingerprint;
use billet_api::name::HostName;
use billet_api::record::Record;
use billet_server::review::{Entry, Review};
use clap::builder::NonEmptyStringValueParser;
use clap::error::ErrorKind;

use crate::show::ListFormat;
use crate::{ClusterArgs, io, show};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check a record's signature, offline, and show what it says
    Verify {
        /// The record (`-` reads standard input)
        file: PathBuf,
        /// Also require the record to be that of the machine with this fingerprint
        #[arg(long, value_name = "FP")]
        fingerprint: Option<String>,
        #[arg(long)]
        json: bool,
    },
    /// List the hosts that are approved or await review
    List {
        #[arg(short, long, value_name = "FORMAT", default_value = "table")]
        output: ListFormat,
        /// The same as `--output json`
        #[arg(long, conflicts_with = "output")]
        json: bool,
    },
    /// Show one host's facts
    Show {
        #[command(flatten)]
        host: Selector,
        #[arg(long)]
        json: bool,
    },
    /// Print a list for review, as CSV: serial, fingerprint, name and group
    Collect(many::Collect),
    /// Let a host join, if its fingerprint is the one that the machine itself shows; or every host on a list
    Approve(Approve),
    /// Turn down a host that awaits review. It can still be approved later
    Reject(Selector),
}

#[derive(clap::Args)]
pub struct Selector {
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    name: String,
    /// Which machine, if several claim the name
    #[arg(long, value_name = "FP")]
    fingerprint: Option<String>,
}

#[derive(clap::Args)]
pub struct Approve {
    /// A name from `billet host list`, a record file, or a list as `billet host collect` prints it (`-` reads standard input)
    #[arg(value_name = "NAME-or-FILE", value_parser = NonEmptyStringValueParser::new())]
    host: String,
    /// The fingerprint, from the machine's console or another channel that you trust. A list has its own
    #[arg(long, value_name = "FP")]
    fingerprint: Option<String>,
    /// For a list: take the records from here, as `billet host collect` would, and not from the cluster
    #[arg(long, value_name = "SOURCE", conflicts_with = "fingerprint")]
    records: Vec<String>,
    /// The name to give it [default: the one in the record]
    #[arg(long, requires = "fingerprint")]
    name: Option<HostName>,
    /// Its kOps instance group
    #[arg(long, value_name = "NAME")]
    instance_group: Option<HostName>,
    /// Take the name from the Host or Node that has it, and delete that Node
    #[arg(long, conflicts_with = "output")]
    replace: bool,
    /// Print the Host for `kubectl apply` or a pull request, and change nothing
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Yaml,
    Json,
}

const MISMATCH: &str = "check what you typed; if it is right, this record is another machine's";

pub fn run(cluster: &ClusterArgs, command: Command) -> Result<()> {
    match command {
        Command::Verify { file, fingerprint, json } => {
            let fingerprint = fingerprint.as_deref().map(parse_fingerprint).transpose()?;
            show::record(&read_record(&file, fingerprint)?, fingerprint.is_some(), json);
        }
        Command::List { output, json } => show::list(&entries(cluster)?, if json { ListFormat::Json } else { output })?,
        Command::Show { host, json } => show::entry(&host.one_of(entries(cluster)?, |entry| entry.has_host)?, json),
        Command::Collect(args) => many::collect(cluster, args)?,
        Command::Approve(args) => approve(cluster, args)?,
        Command::Reject(host) => cluster.with(async |cluster| {
            let review = Review::read(cluster).await?;
            let Entry { name, has_host, record, .. } = host.one_of(review.entries(), |entry| !entry.has_host)?;
            let Some(record) = record.filter(|_| !has_host) else {
                bail!("{name} is approved; to revoke it, run `kubectl delete host -n kops-system {name}`");
            };
            review.mark_rejected(record.fingerprint(), true).await?;
            say!("{name} rejected");
            Ok(())
        })?,
    }
    Ok(())
}

fn entries(cluster: &ClusterArgs) -> Result<Vec<Entry>> {
    cluster.with(async |cluster| Ok(Review::read(cluster).await?.entries()))
}

/// A mistyped fingerprint is a refusal like a wrong one, not a usage error.
fn parse_fingerprint(text: &str) -> Result<Fingerprint> {
    text.parse().map_err(|cause| anyhow::anyhow!("--fingerprint: {cause}"))
}

/// A mismatch does not show the record's fingerprint, which would invite pasting it in.
fn read_record(path: &Path, fingerprint: Option<Fingerprint>) -> Result<Record> {
    let (name, bytes) = io::read(path)?;
    let record = Record::parse(&name, &bytes)?;
    let matches = fingerprint.is_none_or(|fingerprint| fingerprint == record.fingerprint());
    ensure!(matches, "{name}: the fingerprint does not match this record; {MISMATCH}");
    Ok(record)
}

impl Selector {
    /// The entry of this name. Of several, the one that is `preferred` wins, if there is just one.
    fn one_of(&self, mut entries: Vec<Entry>, preferred: fn(&Entry) -> bool) -> Result<Entry> {
        let name = &self.name;
        entries.retain(|entry| entry.name == *name);
        ensure!(!entries.is_empty(), "there is no host named {name:?}; `billet host list` shows those that there are");
        if let Some(fingerprint) = self.fingerprint.as_deref().map(parse_fingerprint).transpose()? {
            entries.retain(|entry| entry.record.as_ref().is_some_and(|record| record.fingerprint() == fingerprint));
            ensure!(!entries.is_empty(), "the fingerprint does not match the record of {name}; {MISMATCH}");
        }
        if entries.iter().any(preferred) {
            entries.retain(preferred);
        }
        ensure!(entries.len() == 1, "{} machines claim the name {name}; say which with --fingerprint", entries.len());
        Ok(entries.remove(0))
    }
}

fn approve(cluster: &ClusterArgs, args: Approve) -> Result<()> {
    let path = Path::new(&args.host);
    let Some(typed) = &args.fingerprint else {
        let list = match io::read_up_to(list::MAX_SIZE, path) {
            Err(error) if list::is_list(&args.host, b"") => return Err(error),
            read => read.ok().filter(|(file, bytes)| list::is_list(file, bytes)),
        };
        let usage = "--fingerprint <FP> is required, unless a list with a column of fingerprints is given\n";
        let Some((file, bytes)) = list else { clap::Error::raw(ErrorKind::MissingRequiredArgument, usage).exit() };
        return many::approve(cluster, &args, &file, &bytes);
    };
    let fingerprint = parse_fingerprint(typed)?;
    let looks_like_file = path.extension().is_some_and(|end| ["yaml", "yml", "json"].iter().any(|known| end == *known));
    let mut record = if args.host.parse::<HostName>().is_err() || looks_like_file || path.is_file() {
        read_record(path, Some(fingerprint))?
    } else {
        let selector = Selector { name: args.host.clone(), fingerprint: args.fingerprint };
        let Some(record) = selector.one_of(entries(cluster)?, |entry| entry.has_host)?.record else {
            bail!("{} has no verified record", args.host);
        };
        record
    };
    record.name = args.name.unwrap_or(record.name);
    record.instance_group = args.instance_group.map(|group| group.to_string()).or(record.instance_group);
    match args.output {
        Some(Format::Yaml) => io::print(&record.to_yaml()),
        Some(Format::Json) => say!("{:#}", record.to_value()),
        None => {
            let created =
                cluster.with(async |cluster| Review::read(cluster).await?.approve(&record, args.replace).await)?;
            say!("{} {}", record.name, if created { "approved" } else { "was already approved" });
        }
    }
    Ok(())
}
