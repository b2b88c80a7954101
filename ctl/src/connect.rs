//! Which cluster a command acts on: that of a kubeconfig, or that of a cluster file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use billet_cluster::operator::Operator;
use billet_server::client::Cluster;
use billet_server::client::kubeconfig::Target;
use clap::ArgMatches;
use clap::parser::ValueSource;

use crate::{DEADLINE, answered, cluster_file, runtime};

const NO_CLUSTER: &str = "no cluster is set: give --kubeconfig or --cluster, set KUBECONFIG or create ~/.kube/config";

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterArgs {
    /// The kubeconfig to use [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context to use from it
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The cluster file, whose secrets stand in for a kubeconfig [default: cluster.toml]
    #[arg(long, global = true, value_name = "FILE", env = "BILLET_CLUSTER")]
    pub cluster: Option<PathBuf>,
    #[arg(skip)]
    file_origin: Origin,
}

/// How a kubeconfig or a cluster file was named. A later one wins over an earlier one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    #[default]
    Default,
    Environment,
    Flag,
}

impl ClusterArgs {
    pub fn note_origins(&mut self, matches: &ArgMatches) {
        self.file_origin = match matches.value_source("cluster") {
            Some(ValueSource::CommandLine) => Origin::Flag,
            Some(ValueSource::EnvVariable) => Origin::Environment,
            _ => Origin::Default,
        };
    }

    fn kubeconfig_origin(&self) -> Origin {
        if self.kubeconfig.is_some() || self.context.is_some() {
            Origin::Flag
        } else if std::env::var_os("KUBECONFIG").is_some_and(|list| !list.is_empty()) {
            Origin::Environment
        } else {
            Origin::Default
        }
    }

    /// For another `billet`, in any folder.
    pub fn kubeconfig_flags(&self) -> Result<Vec<String>> {
        let file = self.kubeconfig.as_ref().map(std::path::absolute).transpose()?;
        let file = file.map(|path| format!("--kubeconfig={}", path.display()));
        Ok(file.into_iter().chain(self.context.as_ref().map(|name| format!("--context={name}"))).collect())
    }

    fn file(&self) -> &Path {
        self.cluster.as_deref().unwrap_or(Path::new(cluster_file::DEFAULT_FILE))
    }

    pub fn target(&self) -> Result<Option<Target>> {
        Target::find(self.kubeconfig.as_deref(), self.context.as_deref())
    }

    pub async fn connect(&self) -> Result<Cluster> {
        let has_file = self.cluster.is_some() || self.file().exists();
        if has_file && self.file_origin > self.kubeconfig_origin() {
            return cluster_file::open(self.file())?.connect().await;
        }
        let Some(target) = self.target()? else {
            ensure!(has_file && self.context.is_none(), NO_CLUSTER);
            return cluster_file::open(self.file())?.connect().await;
        };
        if has_file && self.file_origin == self.kubeconfig_origin() {
            match cluster_file::open(self.file()) {
                Ok(operator) => self.agree(&target, &operator)?,
                // A cluster.toml that merely lies here may be another program's, or be in a clone with no secrets.
                Err(_) if self.cluster.is_none() => {}
                Err(error) => return Err(error),
            }
        }
        Cluster::connect(target)
    }

    /// `billet cluster` goes by the cluster file alone, so a flag that means another cluster must not pass unheeded.
    pub fn refuse_other_kubeconfig(&self) -> Result<()> {
        if self.kubeconfig_origin() == Origin::Flag
            && let Ok(operator) = cluster_file::open(self.file())
        {
            self.agree(&self.target()?.context(NO_CLUSTER)?, &operator)?;
        }
        Ok(())
    }

    fn agree(&self, target: &Target, operator: &Operator) -> Result<()> {
        ensure!(
            target.has_authority(&operator.authority()),
            "two clusters are named: {} by the kubeconfig, and {} by {}; give only --context, or only --cluster",
            target.name(),
            operator.file.name,
            self.file().display()
        );
        Ok(())
    }

    /// Does one piece of work on the cluster, under a deadline.
    pub fn with<T>(&self, work: impl AsyncFnOnce(&Cluster) -> Result<T>) -> Result<T> {
        self.within(DEADLINE, work)
    }

    pub fn within<T>(&self, deadline: Duration, work: impl AsyncFnOnce(&Cluster) -> Result<T>) -> Result<T> {
        runtime()?.block_on(async {
            // Connecting has no deadline of ours: a credential plugin may be waiting for a person.
            let cluster = self.connect().await?;
            answered(deadline, work(&cluster)).await
        })
    }
}
