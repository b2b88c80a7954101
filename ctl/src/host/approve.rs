//! `billet host approve` and `billet host replace`

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use billet_api::marks::{self, ROLE_PREFIX, Taint};
use billet_api::name::HostName;
use billet_api::pod_ranges::Pool;
use billet_api::record::{REPLACES_ANNOTATION, Record, TAINTS_ANNOTATION};
use billet_server::assign;
use billet_server::review::Review;
use clap::builder::NonEmptyStringValueParser;
use clap::error::ErrorKind;
use ipnet::IpNet;
use serde_json::{Value, json};

use super::files::Reviewed;
use super::{Selector, entries, list, many, parse_fingerprint, read_record};
use crate::{ClusterArgs, io};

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
    pub records: Vec<String>,
    /// The name to give it [default: the one in the record]
    #[arg(long, requires = "fingerprint")]
    name: Option<HostName>,
    /// Its kOps instance group
    #[arg(long, value_name = "NAME")]
    pub instance_group: Option<HostName>,
    /// A label for its Node
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = label)]
    label: Vec<(String, String)>,
    /// A role for its Node, such as worker or control-plane
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = role)]
    role: Vec<(String, String)>,
    /// A taint for its Node
    #[arg(long, value_name = "KEY[=VALUE]:EFFECT", value_delimiter = ',')]
    taint: Vec<Taint>,
    /// The range for its pods, one of each family
    #[arg(long, value_name = "CIDR", value_delimiter = ',', requires = "fingerprint")]
    pod_cidr: Vec<IpNet>,
    /// Take its pod ranges from here, in parts of this length [default: from the PodPools, if there are any]
    #[arg(long, value_name = "CIDR[=LENGTH]", value_delimiter = ',', conflicts_with = "pod_cidr")]
    pod_pool: Vec<Pool>,
    /// Take the name from the Host or Node that has it, and delete that Node; or change this key's own Host
    #[arg(long, conflicts_with = "output")]
    replace: bool,
    /// Print the Host for `kubectl apply` or a pull request, and change nothing
    #[arg(short, long, value_name = "FORMAT")]
    pub output: Option<Format>,
    /// With --output: a folder or file of the Hosts and PodPools so far, which stands in for the cluster
    #[arg(long, value_name = "PATH", requires = "output")]
    beside: Vec<PathBuf>,
}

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

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Yaml,
    Json,
}

fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    marks::check_label(key, value)?;
    if marks::is_intrinsic(key) {
        Err("the host sets this label itself".into())
    } else {
        Ok((key.into(), value.into()))
    }
}

fn role(name: &str) -> Result<(String, String), String> {
    let key = format!("{ROLE_PREFIX}{name}");
    marks::check_label(&key, "").map(|()| (key, String::new()))
}

fn is_file(word: &str) -> bool {
    let path = Path::new(word);
    let has_ending = path.extension().is_some_and(|end| ["yaml", "yml", "json"].iter().any(|known| end == *known));
    word.parse::<HostName>().is_err() || has_ending || path.is_file()
}

impl Format {
    /// As a list, a single Host is still a list.
    pub fn print(self, records: &[Record], as_list: bool) {
        match (self, records) {
            (Self::Yaml, _) => io::print(&records.iter().map(Record::to_yaml).collect::<Vec<String>>().join("---\n")),
            (Self::Json, [record]) if !as_list => say!("{:#}", record.to_value()),
            (Self::Json, _) => {
                let items: Value = records.iter().map(Record::to_value).collect();
                say!("{:#}", json!({ "apiVersion": "v1", "kind": "List", "items": items }));
            }
        }
    }
}

impl Approve {
    /// Adds what is the same for every host on a list.
    pub fn mark(&self, record: &mut Record) -> Result<()> {
        record.labels.extend(self.label.iter().chain(&self.role).cloned());
        if !self.taint.is_empty() {
            let own = record.taints().unwrap_or_default();
            let all = marks::merge_taints(own.iter().chain(&self.taint));
            record.annotations.insert(TAINTS_ANNOTATION.into(), billet_api::text::list(all));
        }
        let taint = record.taints().map(drop);
        taint.map_err(|cause| anyhow!("{}: {TAINTS_ANNOTATION}: {cause}", record.name))
    }

    /// The Hosts that `--output` would print, each with its ranges.
    pub fn on_paper(&self, records: &[Record]) -> Result<Vec<Result<Record>>> {
        let mut reviewed = Reviewed::read(&self.beside, true).into_result()?;
        if !self.pod_pool.is_empty() {
            ensure!(!self.beside.is_empty(), "--pod-pool with --output needs --beside, to know which ranges are taken");
            reviewed.pools.clone_from(&self.pod_pool);
        }
        Ok(records.iter().map(|record| reviewed.admit(record.clone())).collect())
    }

    /// Writes the Hosts, and says how each went. `failed` is given the place of a record that is not approved.
    pub fn write(
        &self,
        cluster: &ClusterArgs,
        records: &[Record],
        mut failed: impl FnMut(usize, anyhow::Error),
    ) -> Result<()> {
        // A replacement frees names that the next may want, so it starts from a fresh reading.
        let at_once = if self.replace { 1 } else { records.len().max(1) };
        cluster.within(Duration::from_secs(120 + records.len() as u64), async |cluster| {
            for (round, batch) in records.chunks(at_once).enumerate() {
                let (review, assigned) = assign::reserve(cluster, batch, &self.pod_pool, self.replace).await?;
                let mut written = Vec::new();
                for (index, record) in assigned.into_iter().enumerate() {
                    let approve = async {
                        let record = record?;
                        let created = review.approve(&record, self.replace).await?;
                        say!(
                            "{} {}{}",
                            record.name,
                            if created { "approved" } else { "was already approved" },
                            with(&record)
                        );
                        Ok(record)
                    };
                    written.extend(approve.await.map_err(|error| failed(round * at_once + index, error)));
                }
                assign::release(cluster, &written).await;
            }
            Ok(())
        })
    }
}

fn with(record: &Record) -> String {
    if record.pod_cidrs.is_empty() {
        String::new()
    } else {
        format!(", with {}", billet_api::text::list(&record.pod_cidrs))
    }
}

pub fn approve(cluster: &ClusterArgs, args: Approve) -> Result<()> {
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
    let mut record = if is_file(&args.host) {
        let record = read_record(path, Some(fingerprint))?;
        let labels = record.labels.iter().map(|(key, value)| format!("{key}={value}"));
        let unsigned: Vec<String> = labels.chain(record.pod_cidrs.iter().map(ToString::to_string)).collect();
        if !unsigned.is_empty() {
            io::remark("note", &format!("the file gives the Node {}, which no signature covers", unsigned.join(", ")));
        }
        record
    } else {
        let selector = Selector { name: args.host.clone(), fingerprint: args.fingerprint.clone() };
        let entry = selector.one_of(entries(cluster)?, |entry| entry.has_host)?;
        entry.record.with_context(|| format!("{} has no verified record", args.host))?
    };
    record.name = args.name.clone().unwrap_or(record.name);
    record.instance_group = args.instance_group.as_ref().map(ToString::to_string).or(record.instance_group);
    if !args.pod_cidr.is_empty() {
        record.pod_cidrs.clone_from(&args.pod_cidr);
    }
    args.mark(&mut record)?;
    if let Some(format) = args.output {
        format.print(&args.on_paper(&[record])?.into_iter().collect::<Result<Vec<Record>>>()?, false);
        return Ok(());
    }
    let mut outcome = Ok(());
    args.write(cluster, &[record], |_, error| outcome = Err(error))?;
    outcome
}

pub fn replace(cluster: &ClusterArgs, args: Replace) -> Result<()> {
    let fingerprint = parse_fingerprint(&args.fingerprint)?;
    let (from_file, paths) = (is_file(&args.host), [PathBuf::from(&args.host)]);
    io::uses_standard_input(paths.iter().chain(&args.record))?;
    let known = if from_file && args.record.is_some() { Vec::new() } else { entries(cluster)? };
    let new = match &args.record {
        Some(path) => read_record(path, Some(fingerprint))?,
        None => {
            let found = known.iter().filter_map(|entry| entry.record.clone()).find(|r| r.fingerprint() == fingerprint);
            found
                .context("no host with this fingerprint has announced itself; check what you typed, or give --record")?
        }
    };
    let mut heir = Record::from(new.statement);
    let old = if from_file {
        Some(read_record(&paths[0], None)?)
    } else {
        let entry = known.iter().find(|entry| entry.has_host && entry.name == args.host);
        let entry = entry.with_context(|| format!("there is no approved host named {:?} to replace", args.host))?;
        if let Some(theirs) = entry.unverified.clone() {
            heir.name = entry.name.parse().map_err(|cause| anyhow!("{cause}"))?;
            (heir.labels, heir.instance_group, heir.pod_cidrs) =
                (theirs.labels, theirs.instance_group, theirs.pod_cidrs);
        }
        entry.record.clone()
    };
    if let Some(old) = old {
        let (replaced, is_done) = (old.fingerprint(), old.fingerprint() == fingerprint);
        heir = Record { statement: heir.statement, ..old };
        heir.annotations.retain(|key, _| !marks::is_under(key, "kubectl.kubernetes.io"));
        heir.annotations.extend((!is_done).then(|| (REPLACES_ANNOTATION.into(), replaced.to_string())));
    }
    let is_twin = |record: &&Record| record.fingerprint() == fingerprint && record.name != heir.name;
    if let Some(twin) =
        known.iter().filter(|entry| entry.has_host).filter_map(|entry| entry.record.as_ref()).find(is_twin)
    {
        bail!("this key is already approved as {}; revoke that host first", twin.name);
    }
    if let Some(format) = args.output {
        format.print(&[heir], false);
        return Ok(());
    }
    cluster.with(async |cluster| {
        let review = Review::read(cluster).await?;
        // After two replacements in a row, the Node may still be that of the first key.
        let earlier = known.iter().find(|entry| entry.has_host && entry.name == heir.name.as_str());
        let earlier = earlier.and_then(|entry| entry.record.as_ref()?.replaces());
        if let Some(owner) = review.node_owner(heir.name.as_str()).filter(|owner| Some(*owner) == earlier) {
            heir.annotations.insert(REPLACES_ANNOTATION.into(), owner.to_string());
        }
        review.approve(&heir, true).await
    })?;
    say!("{} now has the fingerprint {fingerprint}{}", heir.name, with(&heir));
    Ok(())
}
