//! `billet probe`

use anyhow::{Result, ensure};
use billet_api::config::{HostPort, Peer};
use billet_api::ops::HostCommand;
use billet_api::ops::probe::{Attempt, Method, Probe};

use super::{Reading, with_host};
use crate::{ClusterArgs, io, show};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Send three pings from a host to each address of a machine
    Ping(Named),
    /// Look a name up as a host does
    Dns(Named),
    /// Open a connection from a host to each address of a machine
    Tcp {
        #[command(flatten)]
        from: Reading,
        /// Where to connect
        #[arg(value_name = "NAME-or-ADDRESS:PORT", help_heading = None)]
        to: HostPort,
    },
}

#[derive(clap::Args)]
pub struct Named {
    #[command(flatten)]
    from: Reading,
    /// What to ask for
    #[arg(value_name = "NAME-or-ADDRESS", help_heading = None)]
    to: Peer,
}

pub fn run(cluster: &ClusterArgs, command: Command) -> Result<()> {
    let (Reading { target, json }, method, peer, port) = match command {
        Command::Ping(Named { from, to }) => (from, Method::Ping, to, None),
        Command::Dns(Named { from, to }) => (from, Method::Dns, to, None),
        Command::Tcp { from, to: HostPort(peer, port) } => (from, Method::Tcp, peer, Some(port)),
    };
    let probe = Probe { method, target: peer.to_string(), port };
    with_host(cluster, target, async |remote| {
        let attempts: Vec<Attempt> = remote.ask(&HostCommand::Probe(probe.clone())).await?;
        let row = |Attempt { target, ok, milliseconds, detail }: &Attempt| {
            vec![target.clone(), if *ok { "ok" } else { "FAILED" }.into(), format!("{milliseconds} ms"), detail.clone()]
        };
        if json {
            io::json(&attempts)
        } else {
            show::table(&Vec::from_iter(attempts.iter().map(row)))
        }
        ensure!(attempts.iter().any(|attempt| attempt.ok), "{probe} from {} has failed", remote.host);
        Ok(())
    })
}
