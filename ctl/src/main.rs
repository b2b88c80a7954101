//! `billet`: the operator's one binary.

/// Prints a line to standard output, if that still has a reader.
macro_rules! say {
    ($($argument:tt)*) => { $crate::io::print(&format!("{}\n", format_args!($($argument)*))) };
}

#[cfg(not(linux_commands))]
mod absent;
#[cfg(linux_commands)]
mod agent;
mod cluster;
mod cluster_file;
mod config;
mod connect;
mod disk;
mod flash;
mod hardware;
mod host;
#[cfg(linux_commands)]
mod image;
mod init;
mod io;
mod key;
#[cfg(linux_commands)]
mod lab;
mod net;
#[cfg(linux_commands)]
mod netboot;
mod ops;
mod reconcile;
#[cfg(all(test, linux_commands))]
mod reference;
mod release;
mod serve;
mod show;
mod trust;
mod version;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::connect::ClusterArgs;
#[cfg(not(linux_commands))]
use self::{absent as image, absent as lab, absent as netboot};

/// For one piece of work on the cluster.
const DEADLINE: Duration = Duration::from_secs(60);

const EXAMPLES: &str = "\
Examples:
  billet lab up                               try it, in VMs on this machine
  billet init                                 set up a site
  billet host list                            who waits for review
  billet host approve NAME --fingerprint FP   let one join
  billet doctor NAME                          why it is not Ready
  billet logs NAME kubelet -f                 follow a log
  billet reconcile --yes                      update the fleet

Exit status: 0 success, 1 refused or failed, 2 wrong usage.";

/// Builds Billet images, and reviews, enrols and manages the hosts that boot them.
#[derive(Parser)]
#[command(name = "billet", version, after_help = EXAMPLES)]
struct Cli {
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a cluster with Billet hosts in VMs on this machine. The lab belongs to the current folder
    Lab(lab::Args),
    /// Make a site's folder, with its config, keys and image, for a cluster that you have or for a new one
    Init(init::Args),
    /// Run a whole cluster on Billet hosts: start it, change its control plane, save and restore it
    #[command(subcommand)]
    Cluster(cluster::Command),
    /// Tend the control plane of this host. PID 1 runs this
    #[command(hide = true, name = billet_api::enrol::control_plane::MANAGER)]
    Manager,
    /// Install the CRDs, the namespace, the RBAC, the admission policies and the server's key into a cluster
    Install(serve::Install),
    /// Run the enrolment server
    Serve(serve::Args),
    /// Pack this program as a container image, for `billet install --image`
    ServerImage(serve::Pack),
    /// Show, rotate or recover the server's key, or make a rescue key
    #[command(subcommand)]
    Key(key::Command),
    /// Derive or check a site config, or show a host's
    #[command(subcommand)]
    Config(config::Command),
    /// Build an image
    Image(image::Args),
    /// Sign releases, and keep a folder of them and their channels
    #[command(subcommand)]
    Release(release::Command),
    /// Make Secure Boot keys, sign an image with them, or unlock a host whose seal has broken
    #[command(subcommand)]
    Trust(trust::Command),
    /// Take the fleet to the declared release and config; without --yes, only print the plan
    Reconcile(reconcile::Args),
    /// Reboot a host into the release that it ran before
    Rollback(ops::Target),
    /// Check a move between versions against the rules
    #[command(subcommand)]
    Version(version::Command),
    /// Write an image to a disk or a file, and read it back
    Flash(flash::Args),
    /// Boot machines from the network: proxyDHCP, TFTP and HTTP
    Netboot(netboot::Args),
    /// Review, approve, replace, revoke and retire hosts
    #[command(subcommand)]
    Host(host::Command),
    /// Show how a host is doing: its phase, its services and its problems
    Status(ops::Survey),
    /// Find the first broken step between a host's cable and its Node, and say how to fix it
    Doctor(ops::Survey),
    /// Print a log of a host or of one of its pods, even if kubelet is dead
    Logs(ops::logs::Args),
    /// Show a host's links, leases, routes and node IPs, or explain the choice for any machine
    Net(net::Args),
    /// Print a host's metrics, in Prometheus's format
    Metrics(ops::Reading),
    /// Save a host's state and logs in one archive, without its secrets
    Support(ops::support::Args),
    /// Ping, look up a name or open a connection, from a host
    #[command(subcommand)]
    Probe(ops::probe::Command),
    /// Capture a host's packets, for Wireshark or tcpdump
    Pcap(ops::pcap::Args),
    /// Restart one of a host's services. Its pods run on
    Restart(ops::power::Restart),
    /// Stop a host's pods, and reboot it; or many hosts, as few at a time as the Fleet says
    Reboot(ops::shutdown::Reboot),
    /// Stop a host's pods, and power it off. Billet cannot power it on again
    Poweroff(ops::shutdown::Args),
    /// Reboot a host with an empty DATA, or with a new identity too
    Reset(ops::power::Reset),
    /// Explain the choice of the disk to install to
    #[command(subcommand)]
    Disk(disk::Command),
    /// Explain whether an image has the drivers for a machine
    #[command(subcommand)]
    Hardware(hardware::Command),
    /// Print a script that completes commands in a shell
    #[command(after_help = "For bash: source <(billet completions bash)")]
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
}

async fn answered<T>(deadline: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let limited = tokio::time::timeout(deadline, work);
    limited.await.ok().with_context(|| format!("the API server did not answer within {} s", deadline.as_secs()))?
}

fn needs_linux() -> Result<()> {
    anyhow::ensure!(
        cfg!(linux_commands),
        "this needs a `billet` for Linux, built with its default features; run it there"
    );
    Ok(())
}

fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

fn main() -> ExitCode {
    let matches = Cli::command().get_matches();
    let mut cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    cli.cluster.note_origins(&matches);
    match run(cli).and_then(|()| io::check_output()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            io::remark("error", &format!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

fn run(Cli { cluster, command }: Cli) -> Result<()> {
    // The servers and the lab end in their own way.
    if !matches!(command, Command::Serve(_) | Command::Netboot(_) | Command::Manager | Command::Lab(_)) {
        billet_files::clean_up_on_signals()?;
    }
    let revokes = match &command {
        Command::Key(key) => !matches!(key, key::Command::Show { .. }),
        Command::Host(host) => {
            use host::Command::{Reject, Replace, Retire, Revoke};
            matches!(host, Reject(_) | Replace(_) | Retire(_) | Revoke(_))
        }
        _ => false,
    };
    let result = match command {
        Command::Cluster(command) => cluster.refuse_other_kubeconfig().and_then(|()| cluster::run(&cluster, command)),
        Command::Lab(args) => lab::run(args),
        Command::Init(args) => init::run(&cluster, args),
        #[cfg(not(linux_commands))]
        Command::Manager => needs_linux(),
        #[cfg(linux_commands)]
        Command::Manager => runtime().map_err(Into::into).and_then(|one| one.block_on(billet_cluster::manager::run())),
        Command::Install(args) => serve::install(&cluster, args),
        Command::ServerImage(args) => needs_linux().and_then(|()| serve::pack(args)),
        Command::Key(command) => key::run(&cluster, command),
        Command::Serve(args) => serve::run(&cluster, args),
        Command::Config(command) => config::run(&cluster, command),
        Command::Image(args) => image::run(args),
        Command::Release(command) => release::run(command),
        Command::Trust(command) => trust::run(&cluster, command),
        Command::Reconcile(args) => reconcile::run(&cluster, args),
        Command::Rollback(target) => ops::power::roll_back(&cluster, target),
        Command::Version(command) => version::run(command),
        Command::Flash(args) => flash::run(args),
        Command::Netboot(args) => netboot::run(args),
        Command::Disk(command) => disk::run(command),
        Command::Hardware(command) => hardware::run(command),
        Command::Host(command) => host::run(&cluster, command),
        Command::Net(args) => net::run(&cluster, args),
        Command::Status(args) => ops::status::status(&cluster, args),
        Command::Doctor(args) => ops::doctor::run(&cluster, args),
        Command::Logs(args) => ops::logs::run(&cluster, args),
        Command::Metrics(args) => ops::logs::metrics(&cluster, args),
        Command::Support(args) => ops::support::run(&cluster, args),
        Command::Probe(command) => ops::probe::run(&cluster, command),
        Command::Pcap(args) => ops::pcap::run(&cluster, args),
        Command::Restart(args) => ops::power::restart(&cluster, args),
        Command::Reboot(args) => ops::shutdown::reboot(&cluster, args),
        Command::Poweroff(args) => ops::shutdown::power_off(&cluster, args),
        Command::Reset(args) => ops::power::reset(&cluster, args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "billet", &mut script);
            io::print(&String::from_utf8_lossy(&script));
            Ok(())
        }
    };
    if revokes && result.is_ok() {
        cluster::remember(&cluster);
    }
    result
}

#[cfg(all(test, linux_commands))]
mod tests {
    use super::*;

    fn walk(command: &clap::Command, path: &str, visit: &mut dyn FnMut(&str, &clap::Command)) {
        for inner in command.get_subcommands().filter(|inner| inner.get_name() != "help" && !inner.is_hide_set()) {
            let path = format!("{path} {}", inner.get_name());
            visit(path.trim(), inner);
            walk(inner, &path, visit);
        }
    }

    #[test]
    fn every_command_and_argument_has_help_and_every_reading_has_json() {
        Cli::command().debug_assert();
        let mut with_json = Vec::new();
        walk(&Cli::command(), "", &mut |path, command| {
            assert!(command.get_about().is_some(), "{path}");
            for argument in command.get_arguments() {
                assert!(argument.get_help().is_some(), "{path} {}", argument.get_id());
                with_json.extend((argument.get_id() == "json").then(|| path.to_owned()));
            }
        });
        let readings = "lab up, lab status, cluster status, key show, config check, config show, release list, reconcile, host verify, host check, \
                        host list, host show, host collect, status, doctor, logs, net, net explain, metrics, probe ping, probe dns, probe tcp, disk explain, hardware explain";
        assert_eq!(with_json.join(", "), readings);
    }
}
