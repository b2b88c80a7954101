//! `billet key`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use billet_api::config::Endpoint;
use billet_api::name::HostName;
use billet_server::client::key::{self, Keyring, Spare};
use billet_server::client::rescue::RescueKey;
use billet_server::client::review::Review;
use serde_json::json;

use crate::{ClusterArgs, io};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the public keys that hosts should trust
    Show {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Give the server a new key. Hosts follow by themselves, even those that are switched off
    Rotate,
    /// Make a spare key to keep offline, in place of any earlier one. This rotates the server's key too
    Spare {
        /// The new file to write it to
        file: PathBuf,
    },
    /// After the server's key is lost: spend the spare on leading all hosts to a new one
    Recover {
        /// The file from `billet key spare` (`-` reads standard input)
        file: PathBuf,
    },
    /// Make a key by which hosts can be managed while the API server is down, in place of any of that name
    Rescue {
        /// Whose it is, for the logs
        name: HostName,
        /// The new file to write it to
        #[arg(required_unless_present = "remove")]
        file: Option<PathBuf>,
        /// Let it read hosts, and change none
        #[arg(long)]
        read_only: bool,
        /// Where its holder reaches `billet serve` [default: where hosts do]
        #[arg(long, value_name = "URL")]
        server: Vec<Endpoint>,
        /// Have the server forget it instead
        #[arg(long, conflicts_with_all = ["file", "read_only", "server"])]
        remove: bool,
    },
}

pub fn run(cluster: &ClusterArgs, command: Command) -> Result<()> {
    let keyring = match command {
        Command::Show { json } => {
            let keyring = cluster.with(key::read)?.context("the cluster has no server key; run `billet install`")?;
            if json {
                io::json(
                    &json!({ "serverKey": keyring.key().public(), "spareKey": keyring.spare, "rescueKeys": keyring.rescuers }),
                );
                return Ok(());
            }
            keyring
        }
        Command::Rotate => cluster.with(async |cluster| key::change(cluster, false, Keyring::rotate).await)?,
        Command::Spare { file } => into_file(cluster, &file, Keyring::make_spare)?,
        Command::Rescue { name, file: Some(file), read_only, server, .. } => {
            let servers = if server.is_empty() { servers_of_hosts(cluster)? } else { server };
            into_file(cluster, &file, |keyring| RescueKey::issue(keyring, name.as_str(), read_only, servers))?
        }
        Command::Rescue { name, .. } => {
            let remove = |keyring: &mut Keyring| {
                let place = keyring.rescuers.iter().position(|rescuer| rescuer.name == name.as_str());
                keyring.rescuers.remove(place.with_context(|| format!("there is no rescue key named {name}"))?);
                Ok(())
            };
            cluster.with(async |cluster| key::change(cluster, false, remove).await)?
        }
        Command::Recover { file } => {
            let (name, bytes) = io::read(&file)?;
            let spare = Spare::parse(&name, &bytes)?;
            cluster.with(async |cluster| key::change(cluster, true, |keyring| keyring.recover(&spare)).await)?
        }
    };
    print(&keyring);
    Ok(())
}

pub fn print(keyring: &Keyring) {
    say!("server key {}", keyring.key().public());
    for rescuer in &keyring.rescuers {
        let right = if rescuer.read_only { "read" } else { "read and change" };
        say!("rescue key {} may {right} hosts", billet_api::text::plain(&rescuer.name));
    }
    match keyring.spare {
        Some(key) => say!("spare key {key}"),
        None => io::remark("note", "there is no spare to recover a lost key with; `billet key spare FILE` makes one"),
    }
}

fn servers_of_hosts(cluster: &ClusterArgs) -> Result<Vec<Endpoint>> {
    let (entries, mut servers) =
        cluster.with(async |cluster| Ok((Review::read(cluster).await?.entries(), cluster.servers.clone())))?;
    for via in entries.into_iter().filter(|entry| entry.has_host).filter_map(|entry| entry.via) {
        servers.extend((!servers.contains(&via.server)).then_some(via.server));
    }
    ensure!(!servers.is_empty(), "no approved host has called the server yet, so give its address with --server");
    Ok(servers)
}

/// The file is on the disk before the server or any host hears of the key in it.
fn into_file<T: serde::Serialize>(
    cluster: &ClusterArgs,
    path: &Path,
    make: impl FnOnce(&mut Keyring) -> Result<T>,
) -> Result<Keyring> {
    ensure!(path.symlink_metadata().is_err(), "cannot create {}: it is there already", path.display());
    let mut is_written = false;
    let write = |keyring: &mut Keyring| {
        let text = serde_json::to_string_pretty(&make(keyring)?)? + "\n";
        billet_files::create(path, text.as_bytes(), 0o600)
            .with_context(|| format!("cannot create {}", path.display()))?;
        is_written = true;
        Ok(())
    };
    let changed = cluster.with(async |cluster| key::change(cluster, false, write).await);
    // A request whose answer was lost may still have been carried out, and then this file has the only such key.
    if is_written && changed.is_err() {
        let doubt = format!("{} is kept, but is of use only if `billet key show` lists its key", path.display());
        return changed.context(doubt);
    }
    changed
}
