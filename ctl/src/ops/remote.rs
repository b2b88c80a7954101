//! The way to a host: a ticket from the cluster, then a call on the server at which the host waits.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use billet_api::config::Endpoint;
use billet_api::identity::{PublicKey, SecretKey};
use billet_api::ops::{Call, HostCommand, Right};
use billet_server::client::rescue::RescueKey;
use billet_server::client::review::{Entry, Review};
use billet_server::client::{Cluster, tickets};
use billet_server::crds::ticket::Ticket;
use billet_wire::{Client, Lines, LinkError};
use clap::builder::NonEmptyStringValueParser;
use serde::de::DeserializeOwned;

use crate::{ClusterArgs, answered, io};

/// For how long a host is looked for. Each try at an address that replicas share may land on another.
const SEARCH: Duration = Duration::from_secs(25);
/// The same for one of many.
const BRIEF_SEARCH: Duration = Duration::from_secs(10);
/// The same while the API server is down, when a host's every call takes longer.
const RESCUE_SEARCH: Duration = Duration::from_secs(90);
/// Longer than a followed log is ever quiet.
const SILENCE: Duration = Duration::from_secs(70);

#[derive(clap::Args)]
pub struct Target {
    /// Its name, or its fingerprint
    #[arg(value_name = "HOST", value_parser = NonEmptyStringValueParser::new())]
    pub host: String,
    #[command(flatten)]
    pub way: Way,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Reaching the host")]
pub struct Way {
    /// Where this machine reaches `billet serve` [default: what the kubeconfig says, or else where the host does]
    #[arg(long, value_name = "URL", env = "BILLET_SERVER", value_delimiter = ',')]
    server: Vec<Endpoint>,
    /// Do without the API server, by a file from `billet key rescue`
    #[arg(long, value_name = "FILE")]
    rescue_key: Option<PathBuf>,
}

pub struct Remote {
    pub host: String,
    /// Unless a rescue key stands in for the cluster.
    pub known: Option<Known>,
    key: SecretKey,
    servers: Vec<Endpoint>,
    server_keys: Vec<PublicKey>,
    /// For how long the host is looked for.
    patience: Duration,
    /// Whether to say that it is being looked for.
    is_alone: bool,
}

pub struct Known {
    pub cluster: Cluster,
    pub entry: Entry,
    pub user: String,
}

/// The host could not be given the command.
#[derive(Debug)]
pub struct Absent(pub String);

impl std::fmt::Display for Absent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Absent {}

pub struct Answer {
    lines: Lines,
    _connection: Client,
}

impl Answer {
    pub async fn line(&mut self) -> Result<Option<Vec<u8>>> {
        self.lines.next(SILENCE).await.context("the answer broke off")
    }
}

impl Remote {
    pub async fn find(cluster: &ClusterArgs, Target { host, way }: Target) -> Result<Self> {
        if let Some(path) = &way.rescue_key {
            let (name, bytes) = io::read(path)?;
            let (file, key) = RescueKey::parse(&name, &bytes)?;
            let (servers, server_keys) =
                (if way.server.is_empty() { file.servers } else { way.server }, file.server_keys);
            return Ok(Self { host, known: None, key, servers, server_keys, patience: RESCUE_SEARCH, is_alone: true });
        }
        let cluster = cluster.connect().await?;
        let read = async {
            let (user, review) = tokio::try_join!(tickets::whoami(&cluster), Review::read_about(&cluster, &host))?;
            Ok((user, review.addressee(&host)?))
        };
        let (user, entry) = answered(crate::DEADLINE, read).await?;
        Ok(Self { host, patience: SEARCH, is_alone: true, ..Self::one_of_many(Known { cluster, entry, user }, &way)? })
    }

    pub fn one_of_many(known: Known, way: &Way) -> Result<Self> {
        let mut seed = [0; 32];
        getrandom::fill(&mut seed)?;
        let (own, server_keys): (Vec<Endpoint>, _) =
            known.entry.via.iter().map(|via| (via.server.clone(), via.key)).unzip();
        let servers =
            [&way.server, &known.cluster.servers].into_iter().find(|given| !given.is_empty()).cloned().unwrap_or(own);
        let (host, key) = (known.entry.name.clone(), SecretKey::for_operator(&seed));
        Ok(Self { host, known: Some(known), key, servers, server_keys, patience: BRIEF_SEARCH, is_alone: false })
    }

    /// For a prompt.
    pub fn cluster_name(&self) -> String {
        match &self.known {
            Some(known) => format!("the cluster {}", known.cluster.name()),
            None => format!("the cluster whose server is at {}", billet_api::text::list(&self.servers)),
        }
    }

    async fn authorise(&self, command: &HostCommand) -> Result<Call> {
        let (host, command) = (self.host.clone(), command.clone());
        let Some(Known { cluster, user, .. }) = &self.known else { return Ok(Call { host, command, ticket: None }) };
        let ticket = Ticket { host, command, key: self.key.public(), user: user.clone(), created: 0 };
        let name = answered(crate::DEADLINE, tickets::create(cluster, &ticket)).await?;
        Ok(Call { host: ticket.host, command: ticket.command, ticket: Some(name) })
    }

    /// A command that may have reached the host is given again only if that can do no harm.
    pub async fn open(&self, command: &HostCommand) -> Result<Answer> {
        let (mut call, begun, mut told) = (self.authorise(command).await?, Instant::now(), false);
        if self.servers.is_empty() || self.server_keys.is_empty() {
            bail!(Absent(format!("{} has not called `billet serve`", self.host)));
        }
        let may_repeat = command.right() != Right::Change || matches!(command, HostCommand::Erase { .. });
        loop {
            let (mut faults, mut is_served) = (Vec::new(), false);
            for server in &self.servers {
                let mut client = match Client::connect(server, &self.key, &self.server_keys).await {
                    Ok(client) => client,
                    Err(error) => {
                        faults.push(format!(
                            "cannot reach `billet serve` at {server}: {error}; --server gives another address"
                        ));
                        continue;
                    }
                };
                is_served = true;
                match client.call(&call).await {
                    Ok(lines) => return Ok(Answer { lines, _connection: client }),
                    Err(LinkError::Refused { status: 421, .. }) => {
                        faults.push(format!("{} is not connected to {server}", self.host))
                    }
                    Err(LinkError::Refused { status: 502 | 504, cause } | LinkError::Unreachable(cause))
                        if may_repeat =>
                    {
                        faults.push(cause);
                        call = self.authorise(command).await?;
                    }
                    Err(LinkError::Refused { status: 502 | 504, cause } | LinkError::Unreachable(cause)) => {
                        bail!("{cause}; it may have had the command, so look before you give it again")
                    }
                    Err(LinkError::Refused { cause, .. }) => bail!("{cause}"),
                }
            }
            let patience = self.patience;
            if !is_served || begun.elapsed() > patience {
                bail!(Absent(faults.join("; ")));
            } else if self.is_alone && !std::mem::replace(&mut told, true) {
                io::remark("note", &format!("{}; trying for up to {} s", faults.join("; "), patience.as_secs()));
            }
        }
    }

    pub async fn ask<T: DeserializeOwned>(&self, command: &HostCommand) -> Result<T> {
        let line = self.open(command).await?.line().await?.unwrap_or_default();
        serde_json::from_slice(&line).context("the host's answer cannot be read")
    }
}
