//! `billet cluster`

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use billet_api::text;
use billet_cluster::ClusterFile;
use billet_cluster::operator::{Operator, Session};
use billet_server::machines;

use crate::host::files::Reviewed;
use crate::{ClusterArgs, io, runtime};

pub const DEFAULT_FILE: &str = "cluster.toml";
/// Of the kubeconfig that `init` leaves.
const MONTH: Duration = Duration::from_secs(30 * 86_400);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the site config for the cluster's hosts. The first run makes the cluster's secrets
    Config,
    /// Start the control plane, or bring it in line with the cluster file and the reviewed Hosts
    Init(Patience),
    /// Print a kubeconfig for an administrator
    Kubeconfig {
        /// How long it works, from 10m to 3650d. It cannot be revoked by itself
        #[arg(long, value_name = "TIME", default_value = "30d", value_parser = |text: &str| crate::serve::lifetime(text, 3650))]
        lifetime: Duration,
    },
    /// Save a snapshot of etcd. It holds every Secret of the cluster
    Snapshot {
        /// A new file
        file: PathBuf,
    },
    /// Take the cluster back to a snapshot, on the hosts that the cluster file lists now
    Restore {
        /// From `billet cluster snapshot`
        file: PathBuf,
        /// Do not ask
        #[arg(short, long)]
        yes: bool,
        #[command(flatten)]
        patience: Patience,
    },
    /// Write the Cluster API provider's files, as a local repository for clusterctl
    Provider {
        /// The folder to write them in
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
}

#[derive(clap::Args)]
pub struct Patience {
    /// How long to wait for any one step
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    timeout: u32,
}

fn read(path: &Path) -> Result<ClusterFile> {
    ensure!(path != Path::new("-"), "the cluster file cannot be standard input: its secrets are kept beside it");
    let (name, bytes) = io::read(path)?;
    Ok(ClusterFile::parse(&name, &bytes)?)
}

/// For a command that has no kubeconfig.
pub fn open(path: &Path) -> Result<Operator> {
    Operator::open(path, read(path)?, false)
}

pub fn run(cluster: &ClusterArgs, command: Command) -> Result<()> {
    let path = cluster.cluster.as_deref().unwrap_or(Path::new(DEFAULT_FILE));
    let warned = |may_create: bool| {
        let file = read(path)?;
        file.warnings().iter().for_each(|warning| io::remark("warning", &format!("{}: {warning}", path.display())));
        Operator::open(path, file, may_create)
    };
    match command {
        Command::Config => io::print(&warned(true)?.site_config()?),
        Command::Kubeconfig { lifetime } => io::print(&runtime()?.block_on(open(path)?.kubeconfig(lifetime))?),
        Command::Snapshot { file } => with_hosts(path, &open(path)?, 0, async |session| session.snapshot(&file).await)?,
        Command::Init(Patience { timeout }) => {
            let operator = warned(false)?;
            with_hosts(path, &operator, timeout, async |session| session.init().await)?;
            hand_over(&operator)?;
        }
        Command::Restore { file, yes, patience } => {
            let operator = warned(false)?;
            let name = operator.file.name.as_str();
            let warning = format!("This undoes every change to {name} since the snapshot.");
            let confirm = || if yes { Ok(()) } else { io::confirm(&warning, name) };
            with_hosts(path, &operator, patience.timeout, async |session| session.restore(&file, confirm).await)?;
            hand_over(&operator)?;
        }
        Command::Provider { folder } => {
            for (path, text) in machines::repository().into_iter().map(|(name, text)| (folder.join(name), text)) {
                let written =
                    std::fs::create_dir_all(path.with_file_name("")).and_then(|()| std::fs::write(&path, text));
                written.with_context(|| format!("cannot write {}", path.display()))?;
                say!("{}", path.display());
            }
        }
    }
    Ok(())
}

fn with_hosts(
    path: &Path,
    operator: &Operator,
    seconds: u32,
    work: impl AsyncFnOnce(&Session) -> Result<()>,
) -> Result<()> {
    let folder = path.with_file_name("").join(operator.file.hosts());
    let reviewed = Reviewed::read(std::slice::from_ref(&folder), false).into_result()?;
    ensure!(
        reviewed.pools.is_empty(),
        "{}: leave out PodPools; the cluster gives each Node its ranges",
        folder.display()
    );
    let (records, report) = (reviewed.records, |line: &str| say!("{}", text::plain(line)));
    runtime()?.block_on(work(&Session::new(operator, &records, Duration::from_secs(seconds.into()), &report)?))
}

fn hand_over(operator: &Operator) -> Result<()> {
    let path = runtime()?.block_on(operator.save_kubeconfig(MONTH))?;
    say!("{} is up; a kubeconfig that works for 30 days is in {}", operator.file.name, path.display());
    Ok(())
}
