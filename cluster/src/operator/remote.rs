//! Calls on one host's manager. Nothing is sent before the host has proved the key in its reviewed record.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use billet_api::enrol::control_plane::{MANAGER_PORT, endpoint};
use billet_api::identity::SecretKey;
use billet_api::identity::record::Record;
use billet_wire::web::Download;
use billet_wire::{Client, ConnectError, LinkError, Stream};
use serde::de::DeserializeOwned;

use crate::protocol::{ControlPlaneRequest, REQUEST};

/// Longer than a manager takes to stop its pods and to run kubeadm.
const REQUEST_DEADLINE: Duration = Duration::from_secs(400);
/// Room for the revocations of some 100,000 hosts.
const MAX_ANSWER: usize = 8 << 20;

pub struct Remote<'a> {
    pub record: &'a Record,
    pub address: IpAddr,
    /// The operator's, the newest first.
    pub keys: Vec<SecretKey>,
}

impl Remote<'_> {
    async fn call(
        &self,
        key: &SecretKey,
        route: &str,
        body: Stream,
        deadline: Duration,
    ) -> Result<Result<(Download, Client), LinkError>> {
        let (Self { record, address, .. }, server) = (self, endpoint(self.address, MANAGER_PORT));
        let mut client = Client::connect(&server, key, &[record.statement.key]).await.map_err(|error| {
            let cause = match error {
                ConnectError::UnknownKey(_) => "another machine answers there than that of its record".into(),
                cause => format!("{cause}; is it on, with a control-plane image?"),
            };
            anyhow!("{} at {address}: {cause}", record.name)
        })?;
        Ok(client.transfer(route, body, deadline).await.map(|answer| (answer, client)))
    }

    /// The answer can be read for as long as the connection is kept. `body` is asked again for each key that is refused.
    pub async fn transfer(
        &self,
        route: &str,
        body: impl Fn() -> Result<Stream>,
        deadline: Duration,
    ) -> Result<(Download, Client)> {
        let mut refusal = None;
        for key in &self.keys {
            match self.call(key, route, body()?, deadline).await? {
                Ok(answer) => return Ok(answer),
                Err(LinkError::Refused { status: 403, cause }) => refusal = refusal.or(Some(cause)),
                Err(LinkError::Refused { cause, .. } | LinkError::Unreachable(cause)) => {
                    bail!("{}: {cause}", self.record.name)
                }
            }
        }
        bail!("{}: {}", self.record.name, refusal.unwrap_or_default())
    }

    pub async fn ask<T: DeserializeOwned>(&self, request: &ControlPlaneRequest) -> Result<T> {
        let body = || Ok(serde_json::to_vec(request)?.into());
        let (mut answer, _connection) = self.transfer(REQUEST, body, REQUEST_DEADLINE).await?;
        serde_json::from_slice(&answer.take(MAX_ANSWER).await?).with_context(|| self.record.name.to_string())
    }

    pub async fn send(&self, request: &ControlPlaneRequest) -> Result<()> {
        self.ask(request).await
    }
}
