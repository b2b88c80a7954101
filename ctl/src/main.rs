//! `billet`: the operator's one binary.

/// Prints a line to standard output, and ends quietly if its reader has gone.
macro_rules! say {
    ($($argument:tt)*) => { $crate::io::print(&format!("{}\n", format_args!($($argument)*))) };
}

mod config;
mod config_show;
mod disk;
mod flash;
mod host;
mod image;
mod io;
mod key;
mod net;
mod netboot;
mod serve;
mod show;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use billet_server::Cluster;
use clap::{Parser, Subcommand};

/// Builds Billet images, and reviews and enrols the hosts that boot them.
#[derive(Parser)]
#[command(name = "billet", version)]
struct Cli {
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
struct ClusterArgs {
    /// The kubeconfig to use [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context to use from it
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
}

#[derive(Subcommand)]
enum Command {
    /// Install the CRDs, the namespace, the RBAC, the admission policies and the server's key into a cluster
    Install(serve::Install),
    /// Run the enrolment server
    Serve(serve::Args),
    /// Pack this program as a container image, for `billet install --image`
    ServerImage(serve::Pack),
    /// Show, rotate or recover the server's key
    #[command(subcommand)]
    Key(key::Command),
    /// Derive or check a site config, or show a host's
    #[command(subcommand)]
    Config(config::Command),
    /// Build an image
    Image(image::Args),
    /// Write an image to a disk or a file, and read it back
    Flash(flash::Args),
    /// Boot machines from the network: proxyDHCP, TFTP and HTTP
    Netboot(netboot::Args),
    /// Review, approve, replace and revoke hosts
    #[command(subcommand)]
    Host(host::Command),
    /// Explain the choice of node IPs
    #[command(subcommand)]
    Net(net::Command),
    /// Explain the choice of the disk to install to
    #[command(subcommand)]
    Disk(disk::Command),
}

impl ClusterArgs {
    async fn connect(&self) -> Result<Cluster> {
        Cluster::connect(self.kubeconfig.as_deref(), self.context.as_deref()).await
    }

    /// Does one piece of work on the cluster, under a deadline.
    fn with<T>(&self, work: impl AsyncFnOnce(&Cluster) -> Result<T>) -> Result<T> {
        self.within(Duration::from_secs(60), work)
    }

    fn within<T>(&self, deadline: Duration, work: impl AsyncFnOnce(&Cluster) -> Result<T>) -> Result<T> {
        runtime()?.block_on(async {
            // Connecting has no deadline of ours: a credential plugin may be waiting for a person.
            let cluster = self.connect().await?;
            let limited = tokio::time::timeout(deadline, work(&cluster));
            limited.await.with_context(|| format!("the API server did not answer within {} s", deadline.as_secs()))?
        })
    }
}

fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

fn main() -> ExitCode {
    let Cli { cluster, command } = Cli::parse();
    let result = match command {
        Command::Install(args) => serve::install(&cluster, args),
        Command::ServerImage(args) => serve::pack(args),
        Command::Key(command) => key::run(&cluster, command),
        Command::Serve(args) => serve::run(&cluster, args),
        Command::Config(command) => config::run(&cluster, command),
        Command::Image(args) => image::run(args),
        Command::Flash(args) => flash::run(args),
        Command::Netboot(args) => netboot::run(args),
        Command::Disk(command) => disk::run(command),
        Command::Host(command) => host::run(&cluster, command),
        Command::Net(command) => net::run(command),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            io::remark("error", &format!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}
