//! `billet host approve`

mod list_file;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use billet_api::identity::Fingerprint;
use billet_api::identity::record::{Record, TAINTS_ANNOTATION};
use billet_api::labels::{self, ROLE_PREFIX, Taint};
use billet_api::name::HostName;
use billet_api::net::pod_ranges::Pool;
use billet_server::client::review::assign::{Mode, Options};
use billet_server::client::review::{Entry, approval};
use clap::builder::NonEmptyStringValueParser;
use clap::error::ErrorKind;
use ipnet::IpNet;
use serde_json::{Value, json};

use super::files::Reviewed;
use super::{Selector, entries, list, manifest, name_cluster, parse_fingerprint, read_record};
use crate::{ClusterArgs, io};

#[derive(clap::Args)]
pub struct Approve {
    /// A name from `billet host list`, a record file, or a list as `billet host collect` prints it (`-` reads standard
    /// input)
    #[arg(value_name = "NAME-or-FILE", value_parser = NonEmptyStringValueParser::new())]
    host: String,
    /// The fingerprint, from the machine's console or another channel that you trust. A list has its own
    #[arg(long, value_name = "FP")]
    fingerprint: Option<String>,
    /// For a list: take the records from here, as `billet host collect` would, and not from the cluster
    #[arg(long, value_name = "SOURCE", conflicts_with = "fingerprint")]
    pub records: Vec<String>,
    /// The name to give it [default: the one that the machine proposes]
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
    /// Give it no pod range although there are PodPools, as for a network plugin that has its own
    #[arg(long, conflicts_with_all = ["pod_cidr", "pod_pool"])]
    no_pod_cidr: bool,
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

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Yaml,
    Json,
}

fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    labels::check_label(key, value)?;
    if labels::is_intrinsic(key) {
        Err("the host sets this label itself".into())
    } else {
        Ok((key.into(), value.into()))
    }
}

fn role(name: &str) -> Result<(String, String), String> {
    let key = format!("{ROLE_PREFIX}{name}");
    labels::check_label(&key, "").map(|()| (key, String::new()))
}

pub fn is_file(word: &str) -> bool {
    let path = Path::new(word);
    let has_ending = path.extension().is_some_and(|end| ["yaml", "yml", "json"].iter().any(|known| end == *known));
    word.parse::<HostName>().is_err() || has_ending || path.is_file()
}

impl Format {
    /// As a list, a single Host is still a list.
    pub fn print(self, records: &[Record], as_list: bool) {
        match (self, records) {
            (Self::Yaml, _) => io::print(&records.iter().map(Record::to_yaml).collect::<Vec<String>>().join("---\n")),
            (Self::Json, [record]) if !as_list => io::json(&record.to_value()),
            (Self::Json, _) => {
                let items: Value = records.iter().map(Record::to_value).collect();
                io::json(&json!({ "apiVersion": "v1", "kind": "List", "items": items }));
            }
        }
        for record in records {
            io::remark("note", &format!("the output approves {} ({})", record.name, record.summary()));
        }
    }
}

impl Approve {
    /// Adds what is the same for every host on a list.
    pub fn mark(&self, record: &mut Record) -> Result<()> {
        record.labels.extend(self.label.iter().chain(&self.role).cloned());
        if !self.taint.is_empty() {
            let own = record.taints().unwrap_or_default();
            let all = labels::merge_taints(own.iter().chain(&self.taint));
            record.annotations.insert(TAINTS_ANNOTATION.into(), billet_api::text::list(all));
        }
        let taint = record.taints().map(drop);
        taint.map_err(|cause| anyhow!("{}: {TAINTS_ANNOTATION}: {cause}", record.name))
    }

    /// The pools that stand in for the PodPools, if any do.
    fn pools(&self) -> Option<&[Pool]> {
        (self.no_pod_cidr || !self.pod_pool.is_empty()).then_some(&self.pod_pool)
    }

    /// The Hosts that `--output` would print, each with its ranges.
    pub fn on_paper(&self, records: &[Record]) -> Result<Vec<Result<Record>>> {
        let mut reviewed = Reviewed::read(&self.beside, true).into_result()?;
        if let Some(pools) = self.pools() {
            let knows_taken = pools.is_empty() || !self.beside.is_empty();
            ensure!(knows_taken, "--pod-pool with --output needs --beside, to know which ranges are taken");
            reviewed.pools = pools.into();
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
        let options = Options { mode: if self.replace { Mode::Replace } else { Mode::Add }, pools: self.pools() };
        cluster.within(Duration::from_secs(120 + records.len() as u64), async |cluster| {
            if self.replace {
                name_cluster(cluster);
            }
            let report = |index, outcome| match outcome {
                Ok(approval) => say!("{approval}"),
                Err(error) => failed(index, error),
            };
            approval::approve_all(cluster, records, options, report).await
        })
    }

    /// The record of the machine that has this fingerprint and the name that was typed.
    fn announced(&self, entries: Vec<Entry>, fingerprint: Fingerprint) -> Result<Record> {
        let host = &self.host;
        let mut approved = entries.iter().filter(|entry| entry.has_host).filter_map(|entry| entry.record.as_ref());
        // The first run of the same command has taken the machine away from the name that it proposed.
        if let Some(held) = approved.find(|held| held.fingerprint() == fingerprint && held.name.as_str() != host) {
            if self.name.as_ref() == Some(&held.name) {
                return Ok(held.clone());
            } else if !entries.iter().any(|entry| entry.name == *host && entry.has_fingerprint(fingerprint)) {
                bail!("this key is already approved as {} ({})", held.name, held.summary());
            }
        }
        let claimants = entries.iter().filter(|entry| entry.name == *host && !entry.has_host).count();
        let selector = Selector { name: host.clone(), fingerprint: self.fingerprint.clone() };
        let entry = selector.one_of(entries, |entry| entry.has_host)?;
        if claimants > 1 {
            io::remark("note", &format!("{claimants} machines wait as {host}; the fingerprint has picked one of them"));
        }
        entry.record.with_context(|| format!("{host} has no verified record"))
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
        return list_file::approve(cluster, &args, &file, &bytes);
    };
    let fingerprint = parse_fingerprint(typed)?;
    let mut record = if is_file(&args.host) {
        let (file, record) = read_record(path, Some(fingerprint))?;
        manifest::signed_part(&file, record)
    } else {
        args.announced(entries(cluster)?, fingerprint)?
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
