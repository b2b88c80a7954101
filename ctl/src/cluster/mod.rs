//! `billet cluster`

mod review;
mod status;

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use billet_api::identity::{PublicKey, SecretKey};
use billet_api::text;
use billet_cluster::ClusterFile;
use billet_cluster::operator::{Change, Operator, Session};
use billet_files::note;
use billet_server::operator::provider;

use crate::cluster_file::{DEFAULT_FILE, open, read};
use crate::host::files::Reviewed;
use crate::{ClusterArgs, DEADLINE, answered, io, release, runtime};

/// Of the kubeconfig that `init` leaves.
const MONTH: Duration = Duration::from_secs(30 * 86_400);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the site config for the cluster's hosts. The first run makes the cluster's secrets
    Config {
        /// Make secrets even though the folder suggests that the cluster has some elsewhere
        #[arg(long)]
        new: bool,
    },
    /// Start the control plane, or bring it in line with the cluster file and the reviewed Hosts
    Init {
        /// Begin an empty cluster without asking, even with secrets that may have had one
        #[arg(long)]
        new: bool,
        /// That of a control-plane host which is not reviewed yet, from its console [default: ask, on a terminal]
        #[arg(long, value_name = "FP")]
        fingerprint: Vec<String>,
        #[command(flatten)]
        options: Options,
    },
    /// Print a kubeconfig for an administrator
    Kubeconfig {
        /// How long it works, from 10m to 3650d. It cannot be revoked by itself
        #[arg(long, value_name = "TIME", default_value = "30d", value_parser = |text: &str| crate::serve::lifetime(text, 3650))]
        lifetime: Duration,
    },
    /// Show each etcd member's health, size and last snapshot
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Save a snapshot of etcd. It holds every object of the cluster
    Snapshot {
        /// A new file
        file: PathBuf,
        /// Copy this scheduled snapshot, and take no new one
        #[arg(long, value_name = "NAME")]
        saved: Option<String>,
    },
    /// List the scheduled snapshots that the hosts have
    Snapshots,
    /// Replace the cluster's authorities and keys, or go on with that
    Rotate {
        /// How long pods get to read their new tokens
        #[arg(long, value_name = "SECONDS", default_value_t = 120)]
        grace: u32,
        #[command(flatten)]
        options: Options,
    },
    /// Take the cluster back to a snapshot, on the hosts that the cluster file lists now
    Restore {
        /// From `billet cluster snapshot`, or a scheduled one
        file: PathBuf,
        #[command(flatten)]
        options: Options,
    },
    /// Write the Cluster API provider's files, as a local repository for clusterctl
    Provider {
        /// The folder to write them in
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
}

#[derive(Default, clap::Args)]
pub struct Options {
    /// Print the plan, and do not ask
    #[arg(short, long)]
    yes: bool,
    /// How long to wait for any one step
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    timeout: u32,
}

/// After a command that may have revoked a host or retired a key: notes that among the secrets of the cluster file,
/// if the command acted on that cluster.
pub fn remember(arguments: &ClusterArgs) {
    let Ok(operator) = open(path_of(arguments)) else { return };
    let is_same = arguments.with(async |cluster| Ok(cluster.has_authority(&operator.authority())));
    if is_same.unwrap_or(false) {
        save_revocations(&operator);
    }
}

/// A failure is only a warning, since the command itself has worked and each control-plane host keeps a copy too.
fn save_revocations(operator: &Operator) {
    let save = || {
        operator.prepare_for_git()?;
        runtime()?.block_on(answered(DEADLINE, operator.save_revocations()))
    };
    if let Err(error) = save() {
        io::remark(
            "warning",
            &format!("cannot note the revocations of {} for a restore: {error:#}", operator.file.name),
        );
    }
}

fn path_of(arguments: &ClusterArgs) -> &Path {
    arguments.cluster.as_deref().unwrap_or(Path::new(DEFAULT_FILE))
}

/// For the commands of this file.
fn prepare(path: &Path, file: ClusterFile) -> Result<Operator> {
    let operator = Operator::open(path, file)?;
    // Secrets may be mounted read-only, as in CI.
    if let Err(error) = operator.prepare_for_git() {
        io::remark("warning", &format!("{error:#}"));
    }
    Ok(operator)
}

fn read_and_warn(path: &Path) -> Result<ClusterFile> {
    let file = read(path)?;
    for warning in file.warnings() {
        io::remark("warning", &format!("{}: {warning}", path.display()));
    }
    Ok(file)
}

fn release_keys(operator: &Operator) -> Result<Vec<PublicKey>> {
    if let Some(keys) = &operator.file.release_keys {
        return Ok(keys.clone());
    }
    let (path, seed) = operator.release_key();
    match release::ensure_key_from(&path, seed) {
        // Any copy of the secrets that can be written to gives the same key.
        Err(error) if !path.exists() => {
            io::remark("warning", &format!("{error:#}"));
            Ok(vec![SecretKey::for_release(&seed).public()])
        }
        key => Ok(vec![key?]),
    }
}

fn config(path: &Path, is_new: bool) -> Result<()> {
    let file = read_and_warn(path)?;
    if let Some(folder) = Operator::create_secrets(path, &file, is_new)? {
        io::remark("note", &format!("{} has new secrets in {}. Keep a copy, out of Git", file.name, folder.display()));
    }
    let operator = prepare(path, file)?;
    io::print(&operator.site_config(&release_keys(&operator)?)?);
    Ok(())
}

/// Shows the plan, and has the cluster's name typed. `--yes` does not cover an empty cluster in place of a lost one.
fn confirm(path: &Path, file: &ClusterFile, changes: &[Change], yes: bool, is_new: bool) -> Result<()> {
    let name = file.name.as_str();
    let addresses = text::list(file.control_plane.iter().map(|host| host.address));
    note!("{}", text::plain(&format!("Plan for the cluster {name} at {addresses}, from {}:", path.display())));
    for change in changes {
        note!("  - {}", text::plain(&change.to_string()));
    }
    let is_allowed = |change: &Change| if *change == Change::Found { is_new } else { yes };
    if changes.iter().all(is_allowed) {
        return Ok(());
    }
    if changes.contains(&Change::Found) && !is_new {
        ensure!(std::io::stdin().is_terminal(), "give --new to begin {name} with no data, or use a terminal");
    }
    io::confirm(&format!("This changes the cluster {name}."), name)
}

pub fn run(cluster: &ClusterArgs, command: Command) -> Result<()> {
    let path = path_of(cluster);
    match command {
        Command::Config { new } => config(path, new)?,
        Command::Kubeconfig { lifetime } => {
            io::print(&runtime()?.block_on(prepare(path, read(path)?)?.kubeconfig(lifetime))?);
        }
        Command::Status { json } => status::show(&reports(path)?, json)?,
        Command::Snapshots => status::list_snapshots(&reports(path)?)?,
        Command::Rotate { grace, options } => rotate(path, Duration::from_secs(grace.into()), &options)?,
        Command::Snapshot { file, saved: Some(name) } => {
            let fetch = async |session: &Session| session.fetch_saved(&name, &file).await;
            with_hosts(path, &prepare(path, read(path)?)?, &Options::default(), false, fetch)?;
        }
        Command::Snapshot { file, saved: None } => {
            let operator = prepare(path, read(path)?)?;
            with_hosts(path, &operator, &Options::default(), false, async |session| session.snapshot(&file).await)?;
            save_revocations(&operator);
        }
        Command::Init { new, fingerprint, options } => {
            let operator = prepare(path, read_and_warn(path)?)?;
            let (folder, patience) =
                (path.with_file_name("").join(operator.file.hosts()), Duration::from_secs(options.timeout.into()));
            review::missing(&folder, &operator.file, &fingerprint, patience)?;
            with_hosts(path, &operator, &options, new, async |session| session.init().await)?;
            hand_over(&operator)?;
        }
        Command::Restore { file, options } => {
            let operator = prepare(path, read_and_warn(path)?)?;
            with_hosts(path, &operator, &options, false, async |session| session.restore(&file).await)?;
            hand_over(&operator)?;
        }
        Command::Provider { folder } => {
            for (path, text) in provider::repository().into_iter().map(|(name, text)| (folder.join(name), text)) {
                let written = std::fs::create_dir_all(path.with_file_name(""))
                    .and_then(|()| billet_files::write(&path, text.as_bytes(), 0o644));
                written.with_context(|| format!("cannot write {}", path.display()))?;
                say!("{}", path.display());
            }
        }
    }
    Ok(())
}

fn reports(path: &Path) -> Result<Vec<status::Answer>> {
    with_hosts(path, &open(path)?, &Options::default(), false, async |session| Ok(session.reports().await))
}

fn rotate(path: &Path, grace: Duration, options: &Options) -> Result<()> {
    let file = read_and_warn(path)?;
    let stage = async |session: &Session| session.rotate(grace).await;
    while !with_hosts(path, &prepare(path, file.clone())?, options, false, stage)? {}
    hand_over(&prepare(path, file)?)?;
    say!("The rotation is over. What is left to you:");
    say!("  - Keep a new copy of the secrets, and destroy the earlier ones.");
    say!("  - Run `billet cluster config` for the site config of new machines.");
    say!("  - Restart the pods that call the API server or kubelet: until then they trust the old authority.");
    say!("  - Change the login for S3 and any secret among the `files`, if a host that has left had them.");
    Ok(())
}

fn with_hosts<T>(
    path: &Path,
    operator: &Operator,
    options: &Options,
    is_new: bool,
    work: impl AsyncFnOnce(&Session) -> Result<T>,
) -> Result<T> {
    let folder = path.with_file_name("").join(operator.file.hosts());
    let reviewed = Reviewed::read(std::slice::from_ref(&folder), false).into_result()?;
    ensure!(
        reviewed.pools.is_empty(),
        "{}: leave out PodPools; the cluster gives each Node its ranges",
        folder.display()
    );
    let (records, report) = (reviewed.records, |line: &str| say!("{}", text::plain(line)));
    let confirm = |changes: &[Change]| confirm(path, &operator.file, changes, options.yes, is_new);
    let patience = Duration::from_secs(options.timeout.into());
    runtime()?.block_on(work(&Session::new(operator, &records, patience, &report, &confirm)?))
}

fn hand_over(operator: &Operator) -> Result<()> {
    let path = runtime()?.block_on(operator.save_kubeconfig(MONTH))?;
    say!("{} is up; a kubeconfig that works for 30 days is in {}", operator.file.name, path.display());
    Ok(())
}
