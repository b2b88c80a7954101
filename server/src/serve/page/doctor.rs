//! Asks a host for its diagnosis, as `billet doctor` would with the viewer's kubeconfig.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use billet_api::config::Endpoint;
use billet_api::identity::{PublicKey, SecretKey};
use billet_api::ops::{Call, Finding, HostCommand};
use billet_wire::{Client, LinkError};

use super::sessions::Session;
use crate::client::key::random_seed;
use crate::client::tickets;
use crate::crds::ticket::Ticket;

const DEADLINE: Duration = Duration::from_secs(25);
/// Each try at an address that replicas share may land on another.
const TRIES: usize = 3;

pub async fn ask(session: &Session, host: &str, server: &Endpoint, server_key: PublicKey) -> Result<Vec<Finding>> {
    let ask = async {
        let key = SecretKey::for_operator(&random_seed()?);
        let ticket = Ticket {
            host: host.into(),
            command: HostCommand::Doctor,
            key: key.public(),
            user: session.user.clone(),
            created: 0,
        };
        let call = Call {
            ticket: Some(tickets::create(&session.cluster, &ticket).await?),
            host: ticket.host,
            command: ticket.command,
        };
        for _ in 0..TRIES {
            let mut client =
                Client::connect(server, &key, &[server_key]).await.with_context(|| format!("cannot reach {server}"))?;
            match client.call(&call).await {
                Err(LinkError::Refused { status: 421, .. }) => {}
                answer => return Ok(serde_json::from_slice(&answer?.next(DEADLINE).await?.unwrap_or_default())?),
            }
        }
        Err(anyhow!("it is not connected to {server}"))
    };
    tokio::time::timeout(DEADLINE, ask)
        .await
        .ok()
        .with_context(|| format!("no answer within {} s", DEADLINE.as_secs()))?
}
