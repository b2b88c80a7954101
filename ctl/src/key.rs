//! `billet key`

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use billet_server::key::{self, Keyring, Spare};
use serde_json::json;

use crate::{ClusterArgs, io};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the public keys that hosts should trust
    Show {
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
}

pub fn run(cluster: &ClusterArgs, command: Command) -> Result<()> {
    let keyring = match command {
        Command::Show { json } => {
            let keyring = cluster.with(key::read)?.context("the cluster has no server key; run `billet install`")?;
            if json {
                say!("{:#}", json!({ "serverKey": keyring.key().public(), "spareKey": keyring.spare }));
                return Ok(());
            }
            keyring
        }
        Command::Rotate => cluster.with(async |cluster| key::change(cluster, false, Keyring::rotate).await)?,
        Command::Spare { file } => spare(cluster, &file)?,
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
    match keyring.spare {
        Some(key) => say!("spare key {key}"),
        None => io::remark("note", "there is no spare to recover a lost key with; `billet key spare FILE` makes one"),
    }
}

/// The file is on the disk before any host hears of the key in it.
fn spare(cluster: &ClusterArgs, path: &Path) -> Result<Keyring> {
    let created = std::fs::File::options().write(true).create_new(true).mode(0o600).open(path);
    let mut file = created.with_context(|| format!("cannot create {}", path.display()))?;
    let write = |keyring: &mut Keyring| {
        let text = serde_json::to_string_pretty(&keyring.make_spare()?)?;
        let folder = std::path::absolute(path)?.parent().map(std::fs::File::open).context("it has no folder")?;
        let written = writeln!(file, "{text}").and_then(|()| file.sync_all()).and_then(|()| folder?.sync_all());
        written.with_context(|| format!("cannot write {}", path.display()))
    };
    let changed = cluster.with(async |cluster| key::change(cluster, false, write).await);
    // A file that may not be the spare would be a false comfort.
    changed.inspect_err(|_| drop(std::fs::remove_file(path)))
}
