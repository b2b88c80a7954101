//! The drain that comes before a reboot, a power-off or a retirement.

use std::time::Duration;

use anyhow::{Context, Result};
use billet_api::text;
use billet_server::client::drain;
use billet_server::crds::fleet::Allowed;

use super::remote::Known;
use crate::{DEADLINE, answered, io};

/// Fails if the drain would lose more than is `allowed`, and otherwise says what it will lose.
pub async fn check(Known { cluster, entry, .. }: &Known, allowed: Allowed) -> Result<()> {
    let losses = answered(DEADLINE, drain::losses(cluster, &entry.name)).await?;
    allowed.check(&losses).context("nothing was done")?;
    losses.iter().for_each(|loss| io::remark("note", &format!("the drain evicts {loss}")));
    Ok(())
}

pub async fn run(Known { cluster, entry, .. }: &Known, allowed: Allowed, seconds: u32) -> Result<()> {
    let deadline = Duration::from_secs(seconds.into());
    let tell = |pods: &str| io::remark("note", &format!("waiting for {pods}"));
    answered(deadline + DEADLINE, drain::drain(cluster, &entry.name, allowed, deadline, tell)).await?;
    say!("{} is drained", text::plain(&entry.name));
    Ok(())
}
